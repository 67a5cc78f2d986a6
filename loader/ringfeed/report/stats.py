"""`Stats`: what a loader has done and what limits it, as numbers, text, HTML and a plot."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from html import escape
from importlib import import_module
from itertools import count
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from ringfeed_readers.errors import printable

from ..runtime.ranks import spare_cores
from ..workers.pool import Counters
from ..workers.tasks import STAGES
from . import batches_text, counted, size_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MIN_BATCHES = 10
_MIN_SECONDS = 0.5
_WORTH_MENDING = 0.05  # the loop is fed if it waits for tasks for less of its time than this
_DEAR_DELIVERY = 0.2  # the rest of next() is the limit only past this share of the loop's time
_FULL = 0.7  # workers or cores that are this busy have no real room left
_STARVED = 1 / 3  # workers are starved if they wait for a core for this much of their busy time
_HEADROOM = 1.2  # advise this many times the workers that would just keep up
_MOST_WAITING_WORKERS = 32  # waiting workers need no cores, but each takes memory

_CHEAPER = {
    "read": "read fewer columns, or store the data so that it decodes faster (Arrow is fastest)",
    "map": "make the steps cheaper, or run them once and store the result",
    "collate": "ask for fewer or narrower columns, or for larger batches",
    "transform": "make the transform cheaper, or move some of it to the GPU",
    "dataset": "make the Dataset's samples cheaper, or move some of their work to the GPU",
}

# Mid-tones, which show on light and dark pages, and differ for colour-blind readers too.
COLOURS = {
    "training step": "#7a8b99",
    "waiting": "#d55e00",
    "read": "#2f86c9",
    "map": "#009e73",
    "collate": "#cc79a7",
    "transform": "#e69f00",
    "dataset": "#e69f00",  # no loader has both
    "idle": "#88888855",
}
_BAR_CELLS = 24
_NAME_WIDTH = 100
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
    stage_seconds: dict[
        str, float
    ]  # all workers' time in read, map, collate, transform and dataset
    step_seconds: dict[str, float]  # the time in map, by each step's number and name
    ring_bytes: int
    peak_ring_bytes: int
    restarts: int
    skipped: int  # bad records, or rests of files
    padded: int
    dropped: int
    tail_ids: int  # at the ends of token files, too few for a row. No pass delivers them
    # Both are of the source that mixes worst, and are 0 unless one is shuffled in several windows.
    shuffle_correlation: float  # of a row's step with its place in its file: an estimate, up to 1
    shuffle_places: int  # the places in the data that a window draws from
    source_rows: tuple[int, ...]  # the rows delivered from each source
    source_passes: tuple[int, ...]  # the passes that each source has begun
    _period: "Period" = field(compare=False)
    _verdict: "Verdict" = field(compare=False)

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
        del values["source_rows"], values["source_passes"], values["step_seconds"]
        sources: dict[str, int] = {}
        if len(self.source_rows) > 1:
            sources |= {f"source_{n}_rows": rows for n, rows in enumerate(self.source_rows)}
            sources |= {f"source_{n}_passes": begun for n, begun in enumerate(self.source_passes)}
        return {prefix + name: value for name, value in (values | stages | sources).items()}

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw where the loop's and the workers' time went. It needs matplotlib."""
        if ax is None:
            ax = matplotlib_module("pyplot").subplots(figsize=(7.5, 2.6), layout="constrained")[1]
        titles, left = [], 0.0
        for title, name, _, share in _time_spent(self):
            if title:
                titles.append(title)
                left = 0.0
            row = len(titles) - 1
            ax.barh(row, share, 0.7, left, color=COLOURS[name], label=name)
            if share >= _LABELLED_SHARE:
                colour = None if name == "idle" else "black"  # idle shows the style's background
                middle = left + share / 2
                ax.text(middle, row, f"{share:.0%}", ha="center", va="center", color=colour)
            left += share
        ax.set_yticks(range(len(titles)), titles)
        ax.set(xlim=(0, 1), xticks=[], ylim=(max(len(titles), 1) - 0.5, -0.5))
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
        ax.set_title(
            textwrap.fill(self.verdict, 84), loc="left", fontsize="medium", parse_math=False
        )
        if titles:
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

    def __repr__(self) -> str:
        if not self.batches:
            return self.verdict
        lines = [_headline(self)]
        for title, name, seconds, share in _time_spent(self):
            bar = "#" * round(share * _BAR_CELLS)
            line = f"  {title:<11} {name:<13} {seconds:>9,.2f} s {share:>4.0%} {bar}"
            lines.append(line.rstrip())
        return "\n".join([*lines, _footnote(self), *textwrap.wrap(self.verdict, 80)])

    def _repr_html_(self) -> str:
        """The HTML sets no text or background colour, so it follows the page's theme."""
        finding, stop, advice = escape(self.verdict).partition(". ")
        verdict = f'<div style="margin-top:.5em"><b>{finding}{stop}</b>{advice}</div>'
        if not self.batches:
            return verdict
        rows = "".join(_html_row(*row) for row in _time_spent(self))
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="max-width:44em;line-height:1.45">'
            f"<div>{_headline(self)}</div>"
            f'<table style="border:0;border-collapse:collapse;margin:.4em 0;color:inherit">{rows}'
            f'</table><div style="opacity:.75">{_footnote(self)}</div>{verdict}</div>'
        )


@dataclass(frozen=True)
class Setup:
    """What advice depends on, besides the measurements."""

    cores: int  # how many this rank may use
    piped: bool = False
    remote: bool = False
    sequential: bool = False  # some splits can be read only by one worker, from their start
    shuffle: bool = False
    in_order: bool = True
    endless: bool = False
    tail_ids: int = 0
    restarts_workers: bool = False  # it is a DataLoader without persistent_workers


@dataclass(frozen=True)
class Period:
    """What was measured since the very first batch. The fields are as in `Counters`."""

    batches: int
    workers: int
    seconds: float
    waited: float
    stage_seconds: Mapping[str, float]
    first_waits: float = 0
    blocked: float = 0
    for_ranks: float = 0
    on_core: float = 0
    queued: float = 0
    step_seconds: Mapping[str, float] = field(default_factory=dict)

    @property
    def work(self) -> float:
        return sum(self.stage_seconds.values())

    @property
    def top_stage(self) -> str:
        return max(self.stage_seconds, key=self.stage_seconds.__getitem__)

    @property
    def waited_share(self) -> float:
        return self.waited / self.seconds if self.seconds else 0.0

    @property
    def busy_share(self) -> float:
        # A task counts in the period in which it ends, and a pipe has a worker of its own.
        return min(1.0, self.work / self.seconds / max(self.workers, 1)) if self.seconds else 0.0

    @property
    def for_work(self) -> float:
        """The part of `waited` that went on tasks. The rest is the training process's own."""
        return min(self.waited, self.blocked if self.workers else self.work + self.for_ranks)


class Verdict(NamedTuple):
    limit: str | None  # a stage, "training", "delivery" or "ranks"; None if it is too soon
    finding: str
    advice: str


def stats_of(counters: Counters, setup: Setup, weights: Sequence[float] = (1,)) -> Stats:
    """Turn a loader's running counters into stats. `weights` are those of a mix's sources."""
    now = counters.snapshot()
    start = now.startup or now
    stages = zip(STAGES, start.stage_seconds, now.stage_seconds, strict=True)
    period = Period(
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
        step_seconds={name: s - start.step_seconds[name] for name, s in now.step_seconds.items()},
    )
    rate = (now.rows - start.rows) / period.seconds if period.seconds else 0.0
    delivered = now.bytes * now.rows // max(now.made_rows, 1)
    mixing = list(now.mixing.values())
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
        step_seconds=dict(now.step_seconds),
        ring_bytes=now.ring_bytes,
        peak_ring_bytes=now.peak_ring_bytes,
        restarts=now.restarts,
        skipped=now.skipped,
        padded=now.padded,
        dropped=now.dropped,
        tail_ids=setup.tail_ids,
        shuffle_correlation=max((replay for replay, _ in mixing), default=0.0),
        shuffle_places=min((places for _, places in mixing), default=0),
        source_rows=_by_source(now.drawn, weights) if len(weights) > 1 else (now.rows,),
        source_passes=_by_source(now.passes, weights),
        _period=period,
        _verdict=judge(period, setup),
    )


def _by_source(counts: Counter[int], weights: Sequence[float]) -> tuple[int, ...]:
    """A count for each source of a mix. The keys of `counts` leave out sources of weight 0."""
    numbers = count()
    return tuple(counts[next(numbers)] if weight else 0 for weight in weights)


def judge(period: Period, setup: Setup) -> Verdict:
    """Find what limits a loader, by arithmetic on what was measured."""
    if period.batches + 1 < _MIN_BATCHES or period.seconds < _MIN_SECONDS:
        needed = f"It takes {_MIN_BATCHES} batches, and {_MIN_SECONDS:g} s after the first."
        return Verdict(None, "too short a run to tell", needed)
    # While workers queue for a core, they also take the loop's from it in the middle of next().
    own = period.waited - period.for_work - period.queued
    fed = period.for_work < _WORTH_MENDING * period.seconds
    full = period.workers > 0 and period.busy_share >= _FULL
    if own >= _DEAR_DELIVERY * period.seconds and (fed or (own > period.for_work and not full)):
        each = own / period.batches
        advice = (
            f"It takes {each * 1e6:,.0f} µs to hand over a batch, which more workers won't change. "
            "Try a larger batch_size, or fewer tensors and strings in a batch."
        )
        return Verdict("delivery", "the training process is the limit", advice)
    if fed:
        return Verdict("training", "the training step is the limit", "The loader keeps up.")
    if period.for_ranks > period.for_work / 2:
        advice = "This rank waits to agree on equal steps. See the other ranks' stats."
        return Verdict("ranks", "another rank is the limit", advice)
    stage, advice = _on_work(period, setup)
    if period.first_waits > period.for_work / 2 and period.workers and not setup.piped:
        advice += _on_first_waits(period, setup)
    if stage == "map" and len(steps := period.step_seconds) > 1:
        name = max(steps, key=steps.__getitem__)
        share = steps[name] / (sum(steps.values()) or 1)
        advice = f"{share:.0%} of it is {printable(name[:_NAME_WIDTH])}. {advice}"
    return Verdict(stage, f"{'the Dataset' if stage == 'dataset' else stage} is the limit", advice)


def _on_work(period: Period, setup: Setup) -> tuple[str, str]:
    """Name the stage that the loop waits for, and advise on it."""
    stage, seconds, workers = period.top_stage, period.seconds, period.workers
    if not workers:
        advised = min(_workers_needed(period), spare_cores(setup.cores))
        return stage, f"It runs in the training process. Try num_workers={advised}."
    asleep = period.work - period.on_core - period.queued  # time in tasks that needed no core
    one_reads = period.stage_seconds["read"] >= _FULL * seconds
    if setup.piped and one_reads and period.work - seconds < _FULL * workers * seconds:
        if asleep > seconds / 2:
            return "read", "The pipe's writer is slow, which more workers won't change."
        if workers > 1:
            return "read", "One worker reads all of a pipe. Decompress it earlier, or use files."
    if period.on_core >= _FULL * setup.cores * seconds and workers >= spare_cores(setup.cores):
        return stage, _on_full_cores(stage, setup)
    if period.busy_share >= _FULL:
        return stage, _on_busy_workers(period, setup, asleep)
    idle = f"Workers are idle {1 - period.busy_share:.0%} of the time"
    if period.first_waits > period.for_work / 2:
        return stage, f"{idle}."
    if period.queued > _STARVED * period.work:
        return stage, _on_contention(period)
    if setup.sequential and one_reads and workers > 1:
        advice = f"{idle}, as each file or row group is read by one. Write more and smaller ones"
        return "read", advice + ("." if setup.shuffle else ", and shuffle to read several at once.")
    if setup.in_order and workers > 1:
        advice = "Try in_order=False, if runs needn't repeat or resume."
        return stage, f"{idle}, as slow tasks hold up those behind them. {advice}"
    return stage, f"{idle}, so the work comes in bursts. To shorten them, {_CHEAPER[stage]}."


def _on_busy_workers(period: Period, setup: Setup, asleep: float) -> str:
    stage, workers = period.top_stage, period.workers
    if asleep > period.work / 2:
        cause = "inside your function"
        if stage in ("read", "collate"):  # collate reads mapped files
            cause = "for the store" if setup.remote else "for storage"
        more = min(_workers_needed(period), 4 * workers, _MOST_WAITING_WORKERS)
        if more <= workers:
            return f"Workers mostly wait {cause}, and there are many already. Shorten that wait."
        return f"Workers mostly wait {cause}, which needs no core. Try num_workers={more}."
    if workers >= spare_cores(setup.cores):
        return _on_full_cores(stage, setup)
    if period.queued > _STARVED * period.work:
        return _on_contention(period)
    return f"Try num_workers={min(_workers_needed(period), spare_cores(setup.cores))}."


def _on_full_cores(stage: str, setup: Setup) -> str:
    cores = "one core is" if setup.cores == 1 else f"{setup.cores} cores are"
    return f"This rank's {cores} in use, so more workers won't help: {_CHEAPER[stage]}."


def _on_contention(period: Period) -> str:
    return (
        f"Workers spent {period.queued:.1f} s waiting for a core, behind other programs or "
        "PyTorch's threads. More workers won't help until cores are free."
    )


def _on_first_waits(period: Period, setup: Setup) -> str:
    remedies = ["persistent_workers=True"] if setup.restarts_workers else []
    if not setup.endless:
        remedies.append("steps_per_epoch, which reads on across epochs")
    if setup.shuffle:
        remedies.append("a smaller shuffle_buffer_bytes")
    advice = f": try {', or '.join(remedies)}" if remedies else ""
    return f" Most of the wait is for each epoch's first batch{advice}."


def _workers_needed(period: Period) -> int:
    """How many workers would finish all tasks in the time that the loop needs for itself."""
    loop = max(period.seconds - period.for_work, period.seconds / 1000)
    return max(math.ceil(_HEADROOM * period.work / loop), period.workers + 1)


def _time_spent(stats: Stats) -> Iterator[tuple[str, str, float, float]]:
    """Where the loop's time and the workers' went after start-up, as the rows of a table.

    A row has a title, a part's name, its seconds and its share. Only the first row of the loop and
    the first of the workers have a title.
    """
    period, count = stats._period, stats.num_workers
    loop = {"training step": max(0, period.seconds - period.waited), "waiting": period.waited}
    work = {stage: s for stage, s in period.stage_seconds.items() if s > period.work / 200}
    if count:
        work["idle"] = max(0.0, count * period.seconds - period.work)
    workers = counted(count, "worker") if count else "in-process"
    for title, parts in (("the loop", loop), (workers, work)):
        if total := sum(parts.values()):
            for index, (name, seconds) in enumerate(parts.items()):
                yield "" if index else title, name, seconds, seconds / total


def _html_row(title: str, name: str, seconds: float, share: float) -> str:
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
    done = f"{counted(stats.rows, 'row')} in {batches_text(stats.batches)}"
    if stats.batches < 2:
        return done
    return f"{done}: {stats.rows_per_second:,.0f} rows/s, {size_text(stats.bytes_per_second)}/s"


def _footnote(stats: Stats) -> str:
    notes = [f"start-up {stats.startup_seconds:,.2f} s"]
    if stats.num_workers:
        notes.append(f"rings peaked at {size_text(stats.peak_ring_bytes)}")
    if stats.shuffle_places:
        places, replay = counted(stats.shuffle_places, "place"), stats.shuffle_correlation
        notes.append(f"shuffled from {places} (correlation {replay:.2f})")
    mishaps = ("restarts", "skipped", "padded", "dropped", "tail_ids")
    found = [f"{name} {count:,}" for name in mishaps if (count := getattr(stats, name))]
    text = ", ".join(notes + (found or ["no rows skipped, padded or dropped"]))
    if len(stats.source_rows) == 1:
        return text
    sources = zip(stats.source_rows, stats.source_passes, strict=True)
    return f"{text}; rows by source: " + ", ".join(f"{n:,} (pass {at})" for n, at in sources)


def matplotlib_module(module: str) -> ModuleType:
    """Import a module of matplotlib, or say what to install."""
    try:
        if getattr(import_module("matplotlib"), "__version_info__", ()) < (3, 6):
            raise ImportError("Plots need matplotlib 3.6 or later: pip install -U matplotlib")
        return import_module(f"matplotlib.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Plots need matplotlib: pip install matplotlib") from error
