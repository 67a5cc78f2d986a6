"""Counting the batches that a rank will have, where only its windows can tell."""

from ..order.cursors import Position
from ..order.shares import Shares
from ..workers.pool import Pool
from ..workers.reports import Reports
from .chunks.read_ahead import Reading
from .pace import LearnedOfFeed
from .scheduler import Scheduler
from .windows.stream import WindowStream

_WAIT_SECONDS = 0.05


def count_batches(scheduler: Scheduler, shares: Shares, position: Position, epoch: int) -> int:
    """That are left of the only source at any rank's position, padding aside. It reads them."""
    if position.padding:
        return 0
    counts = scheduler.results(_Rehearsal(scheduler.pool, shares, position, epoch))
    return sum(counts)


class _Rehearsal:
    """A kind of `Work`, which fills windows and throws them away."""

    def __init__(self, pool: Pool, shares: Shares, position: Position, epoch: int) -> None:
        self.reports: Reports = _Errors(pool.counters)
        self._pool, self._batches = pool, 0
        reading = Reading(pool, 0, LearnedOfFeed(), self.reports, True)
        self._stream = WindowStream(reading, shares, position, epoch)

    def dispatch(self, burst: int) -> None:
        stream = self._stream
        stream.fill(1)
        while stream.available:
            self._batches += stream.arranged_batches()
            stream.take(stream.available)
            stream.fill(1)
        for worker in self._pool.free_workers():
            stream.employ(worker)
        stream.employ_own()

    def pop(self) -> int | None:
        batches, self._batches = self._batches, 0
        return batches or None

    def is_over(self) -> bool:
        if self._stream.failure:
            raise self._stream.failure
        return self._stream.ended

    def before_waiting(self) -> float:
        return _WAIT_SECONDS

    def close(self) -> None:
        self._stream.close()


class _Errors(Reports):
    """What is skipped will be counted, and warned of, by the rank that it is left out of."""

    def count(self, **amounts: float) -> None:
        pass

    def warn(self, text: str, category: type[Warning] = UserWarning, once: str = "") -> None:
        pass
