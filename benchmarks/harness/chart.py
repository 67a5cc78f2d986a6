"""The ratios as an SVG bar chart.

It has no background and only middle tones, since an image can't know its page's theme.
"""

from collections.abc import Iterator
from xml.sax.saxutils import escape

from .report import Result
from .trial import RINGFEED

_INK, _AHEAD, _BEHIND = "#777f89", "#3b8ad9", "#d9822b"
_NAMES, _PANEL, _BAR = 130, 290, 225  # widths
_TOP, _ROW = 46, 21


def svg(results: list[Result]) -> str:
    rows = [r for r in results if RINGFEED in r.rounds and r.fastest(loader=False)]
    width, height = _NAMES + 2 * _PANEL, _TOP + _ROW * len(rows) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="{_INK}">',
        "<title>ringfeed's rows per second, as a multiple of its fastest peer's</title>",
        *(_text(_NAMES - 10, _line(n), r.workload, "end") for n, r in enumerate(rows)),
        *_panel(rows, _NAMES, "Rate over the fastest loader's", loader=True),
        *_panel(rows, _NAMES + _PANEL, "Rate over the fastest of any kind", loader=False),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _panel(rows: list[Result], left: int, title: str, *, loader: bool) -> Iterator[str]:
    ratios = {n: r.ratio(peer) for n, r in enumerate(rows) if (peer := r.fastest(loader=loader))}
    unit = _BAR / max([1, *ratios.values()])
    yield f'<g font-weight="bold">{_text(left, 16, title)}</g>'
    for n, ratio in ratios.items():
        yield (
            f'<rect x="{left}" y="{_line(n) - 11}" width="{ratio * unit:.1f}" height="13" '
            f'fill="{_AHEAD if ratio >= 1 else _BEHIND}"/>'
        )
        label = f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.1f}x"
        yield _text(left + max(ratio, 1) * unit + 6, _line(n), label)
    yield _text(left + unit, _TOP - 10, "1x", "middle")
    yield f'<path d="M{left + unit:.1f} {_TOP - 5}v{_ROW * len(rows) + 7}" stroke="{_INK}"/>'


def _line(row: int) -> int:
    return _TOP + _ROW * row + 14


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'
