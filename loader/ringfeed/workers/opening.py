"""Choosing a pool."""

from ..job import Job
from ..system import linux
from ..system.cores import own_cores, rank_cores, spare_cores
from .counters import Counters
from .inline_pool import InlinePool
from .pool import Pool
from .process_pool import ProcessPool, Supervision

_MOST_WORKERS = 16


def default_workers() -> int:
    if not linux.AVAILABLE:
        return 0
    return min(spare_cores(rank_cores()), _MOST_WORKERS)


def all_workers() -> int:
    """For work that no training step runs beside."""
    return min(own_cores(), _MOST_WORKERS) if linux.AVAILABLE else 0


def open_pool(
    job: Job,
    workers: int | None,
    counters: Counters | None = None,
    supervision: Supervision | None = None,
) -> Pool:
    """A pool of that many workers. None fits the cores, and 0 works in this process."""
    counters = counters or Counters()
    counters.workers = default_workers() if workers is None else workers
    if not counters.workers:
        return InlinePool(job, counters)
    return ProcessPool(job, counters, counters.workers, supervision or Supervision())
