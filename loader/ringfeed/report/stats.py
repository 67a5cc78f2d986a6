"""`Stats`: what a loader has done, as numbers, as text, as HTML and as a plot."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from html import escape
from importlib import import_module
from itertools import count
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from ..workers.pool import Counters
from ..workers.tasks import STAGES
from .cells import counted, size_text
from .verdict import Period, Setup, Verdict, judge

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
_LABELLED_SHARE = 0.07  # a narrower part of a plotted bar has no room for its percentage


@dataclass(frozen=True, repr=False)
class Stats:
    """What this rank's loader has done so far, from `Loader.stats()`. Print it for a verdict.

    Totals cover everything. Rates, shares and the verdict leave out `startup_seconds`.

    >>> from ringfeed import Loader, read
    >>> _ = (tmp_path / "words.txt").write_text("to\\nbe\\nor\\n")
    >>> loader = Loader(read(tmp_path), batch_size=2, num_workers=0)
    >>> batches = list(loader)
    >>> loader.stats().as_dict("loader/")["loader/rows"]
    3
    >>> loader.stats().verdict
    'Too short a run to tell. It takes 10 batches, and 0.5 s after the first.'
    """

    batches: int
    rows: int
    bytes: int
    rows_per_second: float
    bytes_per_second: float
    seconds: float  # in passes over the loader, the training steps included
    waited_seconds: float  # the part of `seconds` that was spent inside next()
    startup_seconds: float  # the wait for the very first batch
    waited_share: float
    num_workers: int
    busy_share: float  # the part of the workers' time that was spent in tasks
    stage_seconds: dict[str, float]  # all workers' time in read, map, collate and transform
    ring_bytes: int
    peak_ring_bytes: int
    restarts: int
    skipped: int  # bad records, or rests of files
    padded: int
    dropped: int
    source_rows: tuple[int, ...]  # the rows delivered from each source
    source_passes: tuple[int, ...]  # the passes that each source has begun
    _period: Period = field(compare=False)
    _verdict: Verdict = field(compare=False)

    @property
    def limit(self) -> str | None:
        """The slowest part: a stage, "training", "delivery" or "ranks". None if it is too soon."""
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

    def as_dict(self, prefix: str = "") -> dict[str, float]:
        """Every number, for a logger. A loader's keys never vary, and start with `prefix`."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        stages = {f"{stage}_seconds": time for stage, time in values.pop("stage_seconds").items()}
        del values["source_rows"], values["source_passes"]
        sources: dict[str, int] = {}
        if len(self.source_rows) > 1:
            sources |= {f"source_{n}_rows": rows for n, rows in enumerate(self.source_rows)}
            sources |= {f"source_{n}_passes": begun for n, begun in enumerate(self.source_passes)}
        return {prefix + name: value for name, value in (values | stages | sources).items()}

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw where the loop's and the workers' time went. It needs matplotlib."""
        return _draw(self, ax)

    def __repr__(self) -> str:
        return _as_text(self)

    def _repr_html_(self) -> str:
        return _as_html(self)


def stats_of(counters: Counters, setup: Setup, weights: Sequence[float] = (1,)) -> Stats:
    """Turn a loader's running counters into stats. `weights` are those of a mix's sources."""
    now = counters.snapshot()
    start = now.startup or now
    period = _between(start, now)
    rate = (now.rows - start.rows) / period.seconds if period.seconds else 0.0
    delivered = now.bytes * now.rows // max(now.made_rows, 1)
    return Stats(
        batches=now.batches,
        rows=now.rows,
        bytes=delivered,
        rows_per_second=rate,
        bytes_per_second=rate * delivered / max(now.rows, 1),
        seconds=now.seconds,
        waited_seconds=now.waited,
        startup_seconds=start.waited,
        waited_share=period.waited_share,
        num_workers=now.workers,
        busy_share=period.busy_share,
        stage_seconds=dict(zip(STAGES, now.stage_seconds, strict=True)),
        ring_bytes=now.ring_bytes,
        peak_ring_bytes=now.peak_ring_bytes,
        restarts=now.restarts,
        skipped=now.skipped,
        padded=now.padded,
        dropped=now.dropped,
        source_rows=_by_source(now.drawn, weights) if len(weights) > 1 else (now.rows,),
        source_passes=_by_source(now.passes, weights),
        _period=period,
        _verdict=judge(period, setup),
    )


def _by_source(counts: Counter[int], weights: Sequence[float]) -> tuple[int, ...]:
    """A count for each source of a mix. The keys of `counts` leave out sources of weight 0."""
    numbers = count()
    return tuple(counts[next(numbers)] if weight else 0 for weight in weights)


def _between(start: Counters, now: Counters) -> Period:
    stages = zip(STAGES, start.stage_seconds, now.stage_seconds, strict=True)
    return Period(
        batches=now.batches - start.batches,
        workers=now.workers,
        seconds=now.seconds - start.seconds,
        waited=now.waited - start.waited,
        stage_seconds={stage: after - before for stage, before, after in stages},
        first_waits=now.first_waits - start.first_waits,
        blocked=now.blocked - start.blocked,
        for_ranks=now.for_ranks - start.for_ranks,
        on_core=now.on_core - start.on_core,
        queued=now.queued - start.queued,
    )


class _TimeSpent(NamedTuple):
    name: str
    seconds: float
    share: float


def _time_spent(stats: Stats) -> dict[str, list[_TimeSpent]]:
    """Where the loop's time and the workers' went, after start-up."""
    period, count = stats._period, stats.num_workers
    loop = {"training step": period.seconds - period.waited, "waiting": period.waited}
    work = {stage: s for stage, s in period.stage_seconds.items() if s > period.work / 200}
    if count:
        work["idle"] = max(0.0, count * period.seconds - period.work)
    workers = counted(count, "worker") if count else "in-process"
    return {
        title: [
            _TimeSpent(name, max(0, seconds), max(0, seconds) / total)
            for name, seconds in parts.items()
        ]
        for title, parts in (("the loop", loop), (workers, work))
        if (total := sum(parts.values())) > 0
    }


def _as_text(stats: Stats) -> str:
    if not stats.batches:
        return stats.verdict
    lines = [_headline(stats)]
    for title, parts in _time_spent(stats).items():
        for index, (name, seconds, share) in enumerate(parts):
            bar = "#" * round(share * _BAR_CELLS)
            label = "" if index else title
            lines.append(
                f"  {label:<11} {name:<13} {seconds:>9,.2f} s {share:>4.0%} {bar}".rstrip()
            )
    return "\n".join([*lines, _footnote(stats), *textwrap.wrap(stats.verdict, _WIDTH)])


def _as_html(stats: Stats) -> str:
    """The HTML sets no text or background colour, so it follows the page's theme."""
    finding, stop, advice = escape(stats.verdict).partition(". ")
    verdict = f'<div style="margin-top:.5em"><b>{finding}{stop}</b>{advice}</div>'
    if not stats.batches:
        return verdict
    rows = "".join(
        _html_row("" if index else title, part)
        for title, parts in _time_spent(stats).items()
        for index, part in enumerate(parts)
    )
    return (
        f'<div style="max-width:44em;line-height:1.45"><div>{_headline(stats)}</div>'
        f'<table style="border:0;border-collapse:collapse;margin:.4em 0;color:inherit">{rows}'
        f'</table><div style="opacity:.75">{_footnote(stats)}</div>{verdict}</div>'
    )


def _html_row(title: str, part: _TimeSpent) -> str:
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


def _headline(stats: Stats) -> str:
    batches = "1 batch" if stats.batches == 1 else f"{stats.batches:,} batches"
    done = f"{counted(stats.rows, 'row')} in {batches}"
    if stats.batches < 2:
        return done
    return f"{done}: {stats.rows_per_second:,.0f} rows/s, {size_text(stats.bytes_per_second)}/s"


def _footnote(stats: Stats) -> str:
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


def _draw(stats: Stats, ax: "Axes | None") -> "Axes":
    """Colours for text and background come from matplotlib's style."""
    if ax is None:
        ax = matplotlib_module("pyplot").subplots(figsize=(7.5, 2.6), layout="constrained")[1]
    spent = _time_spent(stats)
    for row, parts in enumerate(spent.values()):
        left = 0.0
        for name, _, share in parts:
            ax.barh(row, share, 0.7, left, color=COLOURS[name], label=name)
            if share >= _LABELLED_SHARE:
                colour = None if name == "idle" else "black"  # idle shows the background
                middle = left + share / 2
                ax.text(middle, row, f"{share:.0%}", ha="center", va="center", color=colour)
            left += share
    ax.set_yticks(range(len(spent)), list(spent))
    ax.set(xlim=(0, 1), xticks=[], ylim=(max(len(spent), 1) - 0.5, -0.5))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.set_title(textwrap.fill(stats.verdict, 84), loc="left", fontsize="medium")
    if spent:
        ax.legend(
            loc="upper left",
            bbox_to_anchor=(0, 0),
            ncols=len(COLOURS),
            frameon=False,
            borderaxespad=0,
            handlelength=1,
            handletextpad=0.4,
            columnspacing=1.2,
        )
    return ax


def matplotlib_module(module: str) -> ModuleType:
    """Import a module of matplotlib, or say what to install."""
    try:
        if getattr(import_module("matplotlib"), "__version_info__", ()) < (3, 6):
            raise ImportError("Plots need matplotlib 3.6 or later: pip install -U matplotlib")
        return import_module(f"matplotlib.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Plots need matplotlib: pip install matplotlib") from error
