"""Sizing tasks. This reads the clock, so it may change speed and nothing else."""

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
