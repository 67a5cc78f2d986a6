"""How the training loop takes its batches. It reads the clock, so it may change speed alone."""

from time import perf_counter

_STEP_SECONDS = 0.0005  # the shortest absence that counts as a training step
_LONGEST_BURST = 64


class Rhythm:
    """Only the loop's thread writes to it."""

    def __init__(self) -> None:
        self._seen = perf_counter()
        self._batches = self._batches_before = 0  # since the last step, and just before it

    @property
    def is_stepping(self) -> bool:
        """Whether the loop has been away for long enough to be in a step."""
        return perf_counter() - self._seen > _STEP_SECONDS

    @property
    def burst(self) -> int:
        """The batches that it takes at once, as for gradient accumulation."""
        bursts = self._batches, self._batches_before
        return max((burst for burst in bursts if burst <= _LONGEST_BURST), default=1)

    def arrived(self) -> bool:
        """The loop is here. Says whether it has come from a step."""
        now, seen = perf_counter(), self._seen
        self._seen = now
        if now - seen <= _STEP_SECONDS:
            return False
        if self._batches:
            self._batches, self._batches_before = 0, self._batches
        return True

    def waited(self) -> None:
        """The time since it arrived was no step."""
        self._seen = perf_counter()

    def took_batch(self) -> float | None:
        """The time, if the loop is in a hurry: it has made no step since its last batch."""
        has_stepped = self.arrived()
        self._batches += 1
        return None if has_stepped else self._seen
