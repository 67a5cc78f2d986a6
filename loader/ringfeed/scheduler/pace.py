"""What is learnt of the work as it is done. Its timings may change speed, and nothing else."""

from dataclasses import dataclass, field

TASK_BYTES = 16 << 20
_TASK_SECONDS = 0.04
_MAX_UNITS = 1024


class Pace:
    """How many chunks or batches make a task worth its messages, yet short enough to share out."""

    def __init__(self) -> None:
        self.units = 1
        self._seconds = self.bytes = 0.0  # of one unit

    def record(self, units: int, seconds: float, size: int) -> None:
        if units:
            keep = 0.5 if self._seconds else 0
            self._seconds = keep * self._seconds + (1 - keep) * max(seconds / units, 1e-7)
            self.bytes = keep * self.bytes + (1 - keep) * max(size / units, 1)
            fit = min(_TASK_SECONDS / self._seconds, TASK_BYTES / self.bytes + 0.5)
            self.units = max(1, min(int(fit), 4 * self.units, _MAX_UNITS))


@dataclass
class LearnedOfFeed:
    """What a loader learns of a source as it reads, and keeps from pass to pass."""

    reading: Pace = field(default_factory=Pace)
    decoding: Pace = field(default_factory=Pace)
    inferred_schema: bytes | None = None  # where only the first chunk could tell it
    was_opened: bool = False


@dataclass
class Learned:
    """What a loader learns as it runs, and keeps from pass to pass."""

    feeds: list[LearnedOfFeed]
    collating: Pace = field(default_factory=Pace)
    schema: bytes | None = None  # of the rows after their steps
