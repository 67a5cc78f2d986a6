"""What a loader has done, and what limits it."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from importlib import import_module
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from ..workers.pool import Counters
from ..workers.tasks import STAGES
from .figures import COLOURS, Figures, as_html, as_text, time_spent
from .verdict import Period, Setup, judge

if TYPE_CHECKING:
    from matplotlib.axes import Axes


# A loader's stats as a picture. Colours for text and background come from matplotlib's style.

_LABELLED_SHARE = 0.07
_SUFFIXES = (".png", ".svg", ".pdf")


def _matplotlib(module: str) -> ModuleType:
    try:
        if getattr(import_module("matplotlib"), "__version_info__", ()) < (3, 6):
            raise ImportError("Plots need matplotlib 3.6 or later: pip install -U matplotlib")
        return import_module(f"matplotlib.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Plots need matplotlib: pip install matplotlib") from error


def draw_stats(stats: Figures, ax: "Axes | None") -> "Axes":
    if ax is None:
        ax = _matplotlib("pyplot").subplots(figsize=(7.5, 2.6), layout="constrained")[1]
    spent = time_spent(stats)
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


def check_destination(path: Path) -> None:
    """Raise what `save_sweep` would."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{path}: a plot's name must end in one of {', '.join(_SUFFIXES)}.")
    if not path.parent.is_dir():
        raise ValueError(f"{path}: there is no folder {path.parent}.")
    _matplotlib("figure")


def save_sweep(trials: Sequence[Figures], verdict: str, path: Path) -> None:
    """Rows per second by the number of workers, with each bar coloured by its limit."""
    figure = _matplotlib("figure").Figure(figsize=(7.5, 4), dpi=150, layout="constrained")
    ax = figure.subplots()
    limits = [stats.limit or "unknown" for stats in trials]
    for limit in dict.fromkeys(limits):
        places = [place for place, other in enumerate(limits) if other == limit]
        rates = [trials[place].rows_per_second for place in places]
        colour = COLOURS.get(limit, COLOURS["training step"])
        ax.bar_label(ax.bar(places, rates, 0.6, color=colour, label=limit), fmt="{:,.0f}")
    ax.set_xticks(range(len(trials)), [str(stats.num_workers) for stats in trials])
    ax.set(xlabel="num_workers", ylabel="rows/s", xlim=(-0.7, len(trials) - 0.3))
    ax.yaxis.set_major_formatter(_matplotlib("ticker").EngFormatter())
    ax.margins(y=0.1)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(title="limit", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.suptitle(textwrap.fill(verdict, 92), x=0.01, ha="left", fontsize="medium")
    figure.savefig(path)


@dataclass(frozen=True, repr=False)
class Stats(Figures):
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
        return draw_stats(self, ax)

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def stats_of(counters: Counters, setup: Setup, weights: Sequence[float] = (1,)) -> Stats:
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
    """A source of weight 0 has no number, but keeps its place."""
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
