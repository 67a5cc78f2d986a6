"""`ringfeed bench`: the loader's speed on some files, for several numbers of workers."""

import argparse
import textwrap
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..loader import Loader
from ..records.records import Records, plan_of
from ..report import counted, size_text
from ..report.progress import progress_bar
from ..report.stats import COLOURS, Stats, matplotlib_module
from ..workers.processes import default_workers
from . import records_from, show, show_json

_AS_FAST = 0.95  # this near the top rate is a tie, which fewer workers win by leaving more cores
_REPORT_SECONDS = 0.1


def run(options: argparse.Namespace) -> int:
    if plot := options.plot:  # a plot that can't be saved must fail before the timing
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"{plot}: a plot's name must end in one of .png, .svg, .pdf.")
        if not plot.parent.is_dir():
            raise ValueError(f"{plot}: there is no folder {plot.parent}.")
        matplotlib_module("figure")
    records = records_from(options)
    if plan_of(records).has_pipe:
        raise ValueError("A pipe can be read only once. Save some of it to a file, and time that.")
    counts = options.workers or _worker_counts()
    settings = {name: getattr(options, name) for name in ("batch_size", "shuffle", "tensors")}
    trials: list[Stats] = []
    with progress_bar("Timing") as report:

        def advance(share: float) -> None:
            report((len(trials) + share) / len(counts), f"num_workers={counts[len(trials)]}")

        for count in counts:
            trials.append(_trial(records, options.seconds, advance, num_workers=count, **settings))
    best, verdict = _conclude(trials)
    if options.json:
        results = [{**stats.as_dict(), "limit": stats.limit} for stats in trials]
        choice = {"num_workers": best.num_workers, "limit": best.limit, "verdict": verdict}
        show_json({**settings, "trials": results, **choice})
    else:
        show(f"{_table(trials)}\n\n{textwrap.fill(verdict, 80)}")
    if plot:
        _save_plot(trials, verdict, plot)
    return 0


def _worker_counts() -> list[int]:
    """0, the powers of two below the loader's default, and the default."""
    most = default_workers()
    return sorted({0, most, *(1 << power for power in range(most.bit_length()))})


def _trial(
    records: Records, seconds: float, report: Callable[[float], Any], **options: Any
) -> Stats:
    """Take batches for `seconds` after the first, over as many epochs as that needs.

    `report` is told the share of that time that has passed.
    """
    start = due = None
    # A launcher's variables must not make this one rank of several.
    with Loader(records, rank=0, world_size=1, **options) as loader:
        while True:
            for _ in loader:
                now = time.perf_counter()
                if start is None or due is None:
                    start = due = now
                elif now >= due:
                    if now - start >= seconds:
                        return loader.stats()
                    report((now - start) / seconds)
                    due = min(now + _REPORT_SECONDS, start + seconds)
            if start is None:
                raise ValueError("These files have no rows, so there is nothing to time.")


def _conclude(trials: Sequence[Stats]) -> tuple[Stats, str]:
    """The trial with the fewest workers among the fastest, and the verdict in words."""
    top = max(stats.rows_per_second for stats in trials)
    fastest = [stats for stats in trials if stats.rows_per_second >= _AS_FAST * top]
    best = min(fastest, key=lambda stats: stats.num_workers)
    choice = f"num_workers={best.num_workers} gives {best.rows_per_second:,.0f} rows/s"
    _, finding, advice = best._verdict
    if best.limit is None:
        return best, f"{choice}; {finding} what limits it. Raise --seconds."
    if best.limit == "training":  # there is no training step here, but the loop itself takes time
        return best, f"{choice}, which is as fast as an empty loop takes batches."
    most = max(stats.num_workers for stats in trials)
    if best.num_workers < most and best.limit != "delivery":
        advice = f"Up to {counted(most, 'worker')} did no better."
        if not best.num_workers:
            advice += " In training, workers still load while the step runs."
    return best, f"{choice}; {finding}. {advice}"


def _table(trials: list[Stats]) -> str:
    row = "{:>7}  {:>13}  {:>10}  {:>8}  {:>4}  {}".format
    lines = [row("workers", "rows/s", "bytes/s", "start-up", "busy", "limit")]
    lines += (
        row(
            stats.num_workers,
            f"{stats.rows_per_second:,.0f}",
            size_text(stats.bytes_per_second),
            f"{stats.startup_seconds:.2f} s",
            f"{stats.busy_share:.0%}",
            stats.limit or "-",
        )
        for stats in trials
    )
    return "\n".join(lines)


def _save_plot(trials: Sequence[Stats], verdict: str, path: Path) -> None:
    """Plot rows per second by the number of workers, with each bar coloured by its limit."""
    figure = matplotlib_module("figure").Figure(figsize=(7.5, 4), dpi=150, layout="constrained")
    ax = figure.subplots()
    limits = [stats.limit or "unknown" for stats in trials]
    for limit in dict.fromkeys(limits):
        places = [place for place, other in enumerate(limits) if other == limit]
        rates = [trials[place].rows_per_second for place in places]
        colour = COLOURS.get(limit, COLOURS["training step"])
        ax.bar_label(ax.bar(places, rates, 0.6, color=colour, label=limit), fmt="{:,.0f}")
    ax.set_xticks(range(len(trials)), [str(stats.num_workers) for stats in trials])
    ax.set(xlabel="num_workers", ylabel="rows/s", xlim=(-0.7, len(trials) - 0.3))
    ax.yaxis.set_major_formatter(matplotlib_module("ticker").EngFormatter())
    ax.margins(y=0.1)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(title="limit", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.suptitle(textwrap.fill(verdict, 92), x=0.01, ha="left", fontsize="medium")
    figure.savefig(path)
