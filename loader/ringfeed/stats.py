"""What a loader has done, and what limits it."""

from dataclasses import dataclass

from .counters import Counters
from .workbench import STAGES


@dataclass(frozen=True)
class Stats:
    """Totals of this rank's loader, from `Loader.stats()`."""

    batches: int
    rows: int
    bytes: int
    seconds: float  # in passes over the loader, the training steps included
    waited_seconds: float  # of those, inside next()
    stage_seconds: dict[str, float]  # of all workers: read, map, collate and transform
    num_workers: int
    ring_bytes: int
    peak_ring_bytes: int
    restarts: int
    skipped: int  # bad records, or rests of files
    padded: int
    dropped: int


def stats_of(counters: Counters) -> Stats:
    return Stats(
        counters.batches,
        counters.rows,
        counters.bytes,
        counters.seconds,
        counters.waited,
        dict(zip(STAGES, counters.stage_seconds, strict=True)),
        counters.workers,
        counters.ring_bytes,
        counters.peak_ring_bytes,
        counters.restarts,
        counters.skipped,
        counters.padded,
        counters.dropped,
    )
