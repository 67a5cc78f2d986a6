"""What a loader counts as it runs."""

from dataclasses import dataclass, field

from .workbench import STAGES


@dataclass
class Counters:
    """Totals since the loader was made."""

    batches: int = 0
    rows: int = 0
    bytes: int = 0
    seconds: float = 0  # in passes over the loader, the training steps included
    waited: float = 0  # of those, inside next()
    passes: int = 0
    first_waits: float = 0  # of those, for each pass's first batch
    workers: int = 0
    stage_seconds: list[float] = field(default_factory=lambda: [0.0] * len(STAGES))
    ring_bytes: int = 0
    peak_ring_bytes: int = 0
    restarts: int = 0
    skipped: int = 0
    padded: int = 0
    dropped: int = 0

    def add_task(self, seconds: list[float]) -> None:
        self.stage_seconds = [a + b for a, b in zip(self.stage_seconds, seconds, strict=True)]
