"""What a loader counts as it runs."""

from collections import Counter
from dataclasses import dataclass, field, replace

from ..system import linux
from ..tasks.context import STAGES


@dataclass
class Counters:
    """Totals since the loader was made."""

    batches: int = 0
    rows: int = 0
    bytes: int = 0  # of the batches that were made, some of them ahead of the loop
    made_rows: int = 0  # in those
    seconds: float = 0  # in passes over the loader, the training steps included
    waited: float = 0  # of those, inside next()
    first_waits: float = 0  # of those, for each pass's first batch
    blocked: float = 0  # of `waited`, asleep until a worker or another rank answered
    for_ranks: float = 0  # of those, with nothing left to do but wait for another rank
    workers: int = 0
    stage_seconds: list[float] = field(default_factory=lambda: [0.0] * len(STAGES))
    ring_bytes: int = 0
    peak_ring_bytes: int = 0
    restarts: int = 0
    skipped: int = 0
    padded: int = 0
    dropped: int = 0
    drawn: Counter[int] = field(default_factory=Counter)  # rows, by source of an endless stream
    passes: Counter[int] = field(default_factory=Counter)  # that each source has begun
    pids: set[int] = field(default_factory=set)  # of the live workers
    on_core: float = 0  # the seconds for which ended workers ran
    queued: float = 0  # and for which they could have, had a core been free
    warned: set[str] = field(default_factory=set)  # the topics that are warned of only once
    startup: "Counters | None" = None  # the totals at the very first batch

    def add(self, amounts: dict[str, float]) -> None:
        for name, amount in amounts.items():
            setattr(self, name, getattr(self, name) + amount)

    def add_task(self, seconds: list[float]) -> None:
        self.stage_seconds = [a + b for a, b in zip(self.stage_seconds, seconds, strict=True)]

    def add_first_wait(self, seconds: float) -> None:
        """Call it for a pass's first batch, once that is counted."""
        self.first_waits += seconds
        self.startup = self.startup or self.snapshot()

    def retire(self, pid: int) -> None:
        """Call it before a worker is reaped, while the kernel still has its account."""
        self.pids.discard(pid)
        self._add_process(pid)

    def snapshot(self) -> "Counters":
        """A copy, in which `on_core` and `queued` cover the live workers too."""
        copy = replace(self, pids=set(), stage_seconds=list(self.stage_seconds))
        for pid in list(self.pids):  # a logger's thread may be the caller
            copy._add_process(pid)
        return copy

    def _add_process(self, pid: int) -> None:
        on_core, queued = linux.process_seconds(pid)
        self.on_core += on_core
        self.queued += queued
