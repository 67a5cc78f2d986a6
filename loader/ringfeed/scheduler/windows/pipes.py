"""The rows of pipes, and the choice between that and the stream for files."""

from collections import deque

from ...order.cursors import Position
from ...order.shares import Shares
from ..chunks.pipes import PipeReadAhead
from ..chunks.read_ahead import Reading
from .stream import WindowStream
from .window import Window


class PipeWindowStream(WindowStream):
    """Reading uses a pipe up, so it reads no row that may not be wanted, and pads from memory."""

    _read_ahead = PipeReadAhead

    def __init__(self, reading: Reading, shares: Shares, position: Position, epoch: int) -> None:
        super().__init__(reading, shares, position, epoch)
        self._recent: deque[Window] = deque()

    def discard_rest(self) -> tuple[int, bool]:
        rows, _ = super().discard_rest()
        return rows, True

    def _may_read_another_pass(self) -> bool:
        return False

    def _repeat(self) -> bool:
        if not self._padding:
            return super()._repeat()
        if not self._recent:
            raise ValueError("This rank's pipe gave no rows to pad with. Use uneven='allow'.")
        for window in self._recent:
            super()._queue(window)
            self.backlog += window.weight
        return True

    def _queue(self, window: Window) -> None:
        super()._queue(window)
        if self._shares.rank.world_size > 1:
            recent, most = self._recent, self._rules.pipe_padding_bytes
            recent.append(window)
            while sum(kept.weight for kept in recent) - recent[0].weight > most:
                recent.popleft()


def open_stream(reading: Reading, shares: Shares, position: Position, epoch: int) -> WindowStream:
    kind = PipeWindowStream if reading.pool.job.feeds[reading.feed].has_pipe else WindowStream
    return kind(reading, shares, position, epoch)
