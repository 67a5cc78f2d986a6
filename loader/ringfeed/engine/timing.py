"""What is learnt of the work as it is done. Timings may change the speed, but never the order."""

from dataclasses import dataclass, field
from time import perf_counter

TASK_BYTES = 16 << 20
# Workers that last one epoch fill new rings, and a fresh page costs ten times what a used one does.
BRIEF_TASK_BYTES = 4 << 20
WAIT_SECONDS = 0.05  # the longest that the loop sleeps for a worker before it looks again
_TASK_SECONDS = 0.04
_MAX_UNITS = 1024
_STEP_SECONDS = 0.002  # the shortest absence that counts as a training step
_LEAVING_SECONDS = 0.0003  # in which a loop that has its batch gets out of the loader's code
_LONGEST_BURST = 64


class TaskSizer:
    """Finds how many chunks or batches make a task worth its messages, yet quick to run."""

    def __init__(self, most_bytes: int = TASK_BYTES) -> None:
        self.units, self._most_bytes = 1, most_bytes
        self._seconds = self.bytes = 0.0  # of one unit

    def record(self, units: int, seconds: float, size: int) -> None:
        if units:
            keep = 0.5 if self._seconds else 0
            self._seconds = keep * self._seconds + (1 - keep) * max(seconds / units, 1e-7)
            self.bytes = keep * self.bytes + (1 - keep) * max(size / units, 1)
            fit = min(_TASK_SECONDS / self._seconds, self._most_bytes / self.bytes + 0.5)
            self.units = max(1, min(int(fit), 4 * self.units, _MAX_UNITS))


@dataclass
class SourceHistory:
    """What a loader learns of a source as it reads, and keeps from pass to pass."""

    reading: TaskSizer = field(default_factory=TaskSizer)
    decoding: TaskSizer = field(default_factory=TaskSizer)
    inferred_schema: bytes | None = None  # where only the first chunk could tell it
    was_opened: bool = False


@dataclass
class LoaderHistory:
    """What a loader learns as it runs, and keeps from pass to pass."""

    sources: list[SourceHistory]
    collating: TaskSizer = field(default_factory=TaskSizer)
    schema: bytes | None = None  # of the rows after their steps


class LoopWatch:
    """Watches how the training loop takes its batches. Only the loop's thread writes to it."""

    def __init__(self) -> None:
        self._seen = perf_counter()
        self._has_stepped = False
        self._batches = 0  # since the last step
        self._last_burst = 1

    @property
    def is_stepping(self) -> bool:
        """Whether the loop is in a step. One that has just made one will likely make more."""
        return perf_counter() - self._seen > (
            _LEAVING_SECONDS if self._has_stepped else _STEP_SECONDS
        )

    @property
    def burst(self) -> int:
        """How many batches the loop takes at once, as it does for gradient accumulation."""
        return max(self._last_burst, self._burst_before(perf_counter() - self._seen))

    def _burst_before(self, step_seconds: float) -> int:
        """Count the batches just taken that a step this long can have used. A pause uses few."""
        if self._batches > _LONGEST_BURST:
            return 1
        return max(1, min(self._batches, int(step_seconds / _STEP_SECONDS)))

    def arrived(self) -> bool:
        """Note that the loop has called the loader, and say whether it has come from a step."""
        now, seen = perf_counter(), self._seen
        self._seen = now
        self._has_stepped = now - seen > _STEP_SECONDS
        if self._has_stepped and self._batches:
            self._batches, self._last_burst = 0, self._burst_before(now - seen)
        return self._has_stepped

    def waited(self) -> None:
        """Note that the time since the loop arrived was spent in the loader, and not in a step."""
        self._seen = perf_counter()

    def took_batch(self) -> float | None:
        """Return the time if the loop is in a hurry, having made no step since its last batch."""
        has_stepped = self.arrived()
        self._batches += 1
        return None if has_stepped else self._seen
