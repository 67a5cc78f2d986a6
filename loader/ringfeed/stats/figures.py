"""The numbers in a loader's stats, and the verdict on them."""

from dataclasses import dataclass, field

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
