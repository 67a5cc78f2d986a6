"""The numbers in a loader's stats, and the verdict on them."""

import textwrap
from dataclasses import dataclass, field
from html import escape
from typing import NamedTuple

from .cells import counted, size_text
from .verdict import Period, Verdict


@dataclass(frozen=True, repr=False)
class Figures:
    batches: int
    rows: int
    bytes: int
    rows_per_second: float
    bytes_per_second: float
    seconds: float  # in passes over the loader, the training steps included
    waited_seconds: float  # of those, inside next()
    startup_seconds: float  # of those, for the very first batch
    waited_share: float
    num_workers: int
    busy_share: float  # of the workers' time
    stage_seconds: dict[str, float]  # of all workers: read, map, collate and transform
    ring_bytes: int
    peak_ring_bytes: int
    restarts: int
    skipped: int  # bad records, or rests of files
    padded: int
    dropped: int
    source_rows: tuple[int, ...]  # for each source of a mix, or for the only one
    source_passes: tuple[int, ...]  # that each has begun
    _period: Period = field(compare=False)
    _verdict: Verdict = field(compare=False)

    @property
    def limit(self) -> str | None:
        """A stage's name, "training", "delivery" or "ranks". None if it is too soon to tell."""
        return self._verdict.limit

    @property
    def verdict(self) -> str:
        """What the limit is and what to try, in words."""
        limit, finding, advice = self._verdict
        if not self.batches:
            return "No batch has been delivered in this process yet."
        if limit is None:
            return f"{finding.capitalize()}. {advice}"
        return f"The loop waited {self.waited_share:.0%} of the time; {finding}. {advice}"


# A loader's stats as text and as HTML.

# Mid-tones, which show on light and dark pages, and differ for colour-blind readers too.
COLOURS = {
    "training step": "#7a8b99",
    "waiting": "#d55e00",
    "read": "#2f86c9",
    "map": "#009e73",
    "collate": "#cc79a7",
    "transform": "#e69f00",
    "idle": "#88888855",
}
_BAR_CELLS = 24
_WIDTH = 80


class Part(NamedTuple):
    name: str
    seconds: float
    share: float


def time_spent(stats: Figures) -> dict[str, list[Part]]:
    """Where the loop's time and the workers' went, after start-up."""
    period, count = stats._period, stats.num_workers
    loop = {"training step": period.seconds - period.waited, "waiting": period.waited}
    work = {stage: s for stage, s in period.stage_seconds.items() if s > period.work / 200}
    if count:
        work["idle"] = max(0.0, count * period.seconds - period.work)
    workers = counted(count, "worker") if count else "in-process"
    return {
        title: [
            Part(name, max(0, seconds), max(0, seconds) / total) for name, seconds in parts.items()
        ]
        for title, parts in (("the loop", loop), (workers, work))
        if (total := sum(parts.values())) > 0
    }


def as_text(stats: Figures) -> str:
    if not stats.batches:
        return stats.verdict
    lines = [_headline(stats)]
    for title, parts in time_spent(stats).items():
        for index, (name, seconds, share) in enumerate(parts):
            bar = "#" * round(share * _BAR_CELLS)
            label = "" if index else title
            lines.append(
                f"  {label:<11} {name:<13} {seconds:>9,.2f} s {share:>4.0%} {bar}".rstrip()
            )
    return "\n".join([*lines, _footnote(stats), *textwrap.wrap(stats.verdict, _WIDTH)])


def as_html(stats: Figures) -> str:
    """It sets no text or background colour, and so follows the page's theme."""
    finding, stop, advice = escape(stats.verdict).partition(". ")
    verdict = f'<div style="margin-top:.5em"><b>{finding}{stop}</b>{advice}</div>'
    if not stats.batches:
        return verdict
    rows = "".join(
        _html_row("" if index else title, part)
        for title, parts in time_spent(stats).items()
        for index, part in enumerate(parts)
    )
    return (
        f'<div style="max-width:44em;line-height:1.45"><div>{_headline(stats)}</div>'
        f'<table style="border:0;border-collapse:collapse;margin:.4em 0;color:inherit">{rows}'
        f'</table><div style="opacity:.75">{_footnote(stats)}</div>{verdict}</div>'
    )


def _html_row(title: str, part: Part) -> str:
    name, seconds, share = part
    bar = f"background:{COLOURS[name]};height:.9em;width:{share * 16:.1f}em;min-width:1px"
    cells = [
        ("left", f"<b>{title}</b>"),
        ("left", name),
        ("right", f"{seconds:,.2f}&nbsp;s"),
        ("right", f"{share:.0%}"),
        ("left;width:16em", f'<div style="{bar}"></div>'),
    ]
    rule = "border-top:1px solid #88888855" if title else "border:0"
    style = "border:0;padding:.15em 1em .15em 0;text-align"
    row = "".join(f'<td style="{style}:{align}">{cell}</td>' for align, cell in cells)
    return f'<tr style="background:none;{rule}">{row}</tr>'


def _headline(stats: Figures) -> str:
    batches = "1 batch" if stats.batches == 1 else f"{stats.batches:,} batches"
    done = f"{counted(stats.rows, 'row')} in {batches}"
    if stats.batches < 2:
        return done
    return f"{done}: {stats.rows_per_second:,.0f} rows/s, {size_text(stats.bytes_per_second)}/s"


def _footnote(stats: Figures) -> str:
    notes = [f"start-up {stats.startup_seconds:,.2f} s"]
    if stats.num_workers:
        notes.append(f"rings peaked at {size_text(stats.peak_ring_bytes)}")
    mishaps = ("restarts", "skipped", "padded", "dropped")
    found = [f"{name} {count:,}" for name in mishaps if (count := getattr(stats, name))]
    text = ", ".join(notes + (found or ["no rows skipped, padded or dropped"]))
    if len(stats.source_rows) == 1:
        return text
    sources = zip(stats.source_rows, stats.source_passes, strict=True)
    return f"{text}; rows by source: " + ", ".join(f"{n:,} (pass {at})" for n, at in sources)
