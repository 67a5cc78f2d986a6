"""`ringfeed bench`: the loader's speed on some files, for several numbers of workers."""

import argparse
import math
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .arguments import (
    Commands,
    add_command,
    add_json_argument,
    add_read_arguments,
    natural,
    positive,
    records_from,
    show,
    show_json,
)

if TYPE_CHECKING:
    from ..report.stats import Stats


def add_parser(commands: Commands) -> None:
    parser = add_command(commands, "bench", "time the loader for several numbers of workers")
    add_read_arguments(parser)
    parser.add_argument(
        "-w",
        "--workers",
        metavar="N,M",
        type=lambda text: sorted({natural(count.strip()) for count in text.split(",")}),
        help="the numbers of workers to try; default: 0, 1, 2, 4, ... up to the loader's default",
    )
    parser.add_argument(
        "-b", "--batch-size", metavar="N", type=positive, default=1024, help="default: %(default)s"
    )
    parser.add_argument("--shuffle", action="store_true", help="default: file order")
    parser.add_argument("--tensors", action="store_true", help="default: Arrow batches")
    parser.add_argument(
        "--seconds",
        metavar="S",
        type=_seconds,
        default=3,
        help="how long to time each number of workers; default: %(default)s",
    )
    parser.add_argument(
        "--plot", metavar="FILE", type=Path, help="draw the results in a .png, .svg or .pdf file"
    )
    add_json_argument(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..report import stats as stats_plot
    from ..report.progress import progress_bar
    from . import sweep

    if options.plot:
        stats_plot.check_destination(options.plot)  # now, and not after the sweep
    records = records_from(options)
    counts = options.workers or sweep.worker_counts()
    settings = {name: getattr(options, name) for name in ("batch_size", "shuffle", "tensors")}
    trials: list[Stats] = []
    with progress_bar("Timing") as report:

        def advance(share: float) -> None:
            report((len(trials) + share) / len(counts), f"num_workers={counts[len(trials)]}")

        for count in counts:
            stats = sweep.trial(records, options.seconds, advance, num_workers=count, **settings)
            trials.append(stats)
    best, verdict = sweep.conclude(trials)
    if options.json:
        results = [{**stats.as_dict(), "limit": stats.limit} for stats in trials]
        document: dict[str, Any] = {"trials": results, "num_workers": best.num_workers}
        show_json({**settings, **document, "limit": best.limit, "verdict": verdict})
    else:
        show(f"{_table(trials)}\n\n{textwrap.fill(verdict, 80)}")
    if options.plot:
        stats_plot.save_sweep(trials, verdict, options.plot)
    return 0


def _table(trials: "list[Stats]") -> str:
    from ..report.cells import size_text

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


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
