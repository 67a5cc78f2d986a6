"""Timing a loader with no training step, for several numbers of workers."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from ..loader import Loader
from ..records.records import Records, plan_of
from ..report.cells import counted
from ..report.stats import Stats
from ..workers.processes import default_workers

_AS_FAST = 0.95  # closer than this is noise, and fewer workers leave more cores for training
_REPORT_SECONDS = 0.1


def worker_counts() -> list[int]:
    """0, the powers of two below the loader's default, and the default."""
    most = default_workers()
    return sorted({0, most, *(1 << power for power in range(most.bit_length()))})


def trial(
    records: Records, seconds: float, report: Callable[[float], Any], **options: Any
) -> Stats:
    """Take batches for `seconds` after the first, over as many epochs as that needs.

    `report` is told the share of that time that has passed.
    """
    if plan_of(records).has_pipe:
        raise ValueError("A pipe can be read only once. Save some of it to a file, and time that.")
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


def conclude(trials: Sequence[Stats]) -> tuple[Stats, str]:
    """The trial with the fewest workers among the fastest, and the verdict in words."""
    top = max(stats.rows_per_second for stats in trials)
    fastest = [stats for stats in trials if stats.rows_per_second >= _AS_FAST * top]
    best = min(fastest, key=lambda stats: stats.num_workers)
    choice = f"num_workers={best.num_workers} gives {best.rows_per_second:,.0f} rows/s"
    _, finding, advice = best._verdict
    if best.limit is None:
        return best, f"{choice}; {finding} what limits it. Raise --seconds."
    if best.limit == "training":  # there is none here, but the loop itself takes time
        return best, f"{choice}, which is as fast as an empty loop takes batches."
    most = max(stats.num_workers for stats in trials)
    if best.num_workers < most and best.limit != "delivery":
        advice = f"Up to {counted(most, 'worker')} did no better."
        if not best.num_workers:
            advice += " In training, workers still load while the step runs."
    return best, f"{choice}; {finding}. {advice}"
