"""Reading ahead in pipes, which can block, and whose rows can be read only once."""

from collections.abc import Iterator

from ...order.splits import SplitOrder
from ...order.turns import Turns
from .read_ahead import ReadAhead, Reading, SplitReads


class PipeReadAhead(ReadAhead):
    """A worker of their own reads the pipes, one chunk at a time. The others decode."""

    def __init__(self, reading: Reading, turns: Turns, order: SplitOrder) -> None:
        if reading.learned.was_opened and reading.pool.job.feeds[reading.feed].descriptors:
            raise RuntimeError("Standard input and inherited pipes can be read only once.")
        reading.learned.was_opened = True
        super().__init__(reading, turns, order)

    def employ(self, worker: int) -> bool:
        return self._decode(worker)

    def employ_own(self) -> None:
        while not self._turns.ended:
            worker = self._pool.pipe_worker(self._feed)
            if worker is None or not self._read(worker, 1):
                return

    def close(self) -> None:
        is_unfinished = bool(self._open_splits())
        super().close()
        if is_unfinished:
            self._pool.abandon_pipe(self._feed)

    def _is_dealt(self, split: SplitReads) -> bool:
        return False

    def _share_above(self) -> int | None:
        return -1 if self._pool.size else None

    def _wanted_later(self, ahead: int, budget: int) -> Iterator[tuple[SplitReads, int]]:
        return iter(())
