"""One share of one pass as a stream of chunks.

Chunks come from the workers in any order, and leave here in the order of the turns.
"""

from typing import NamedTuple

from ...memory.leases import Lease
from ...order.cursors import Cursor
from ...order.shares import Shares
from ...order.turns import turns_from
from ...tasks.chunks import SkipBudget
from ...tasks.failure import Failure
from ...tasks.read import StoredChunk
from .read_ahead import Chunk, ReadAhead, Reading


class LeasedChunk(NamedTuple):
    stored: StoredChunk
    lease: Lease | None


class ChunkStream:
    def __init__(
        self, reading: Reading, shares: Shares, cursor: Cursor, read_ahead: type[ReadAhead]
    ) -> None:
        job, feed = reading.pool.job, reading.feed
        self._reports, self._in_order = reading.reports, reading.in_order
        order = shares.order(feed, cursor.epoch)
        self._turns = turns_from(cursor, order, job.rules.sources[feed])
        self._skips = SkipBudget(job.feeds[feed])
        self.reads = read_ahead(reading, self._turns, order)

    @property
    def cursor(self) -> Cursor:
        """What is left, after the chunks that have been popped."""
        return self._turns.cursor

    @property
    def ended(self) -> bool:
        return self._turns.ended

    def pop(self) -> LeasedChunk | None:
        """The next chunk, if it is ready. Raises what reading it raised."""
        turns, reads = self._turns, self.reads
        while not turns.ended:
            lane = turns.current()
            split = reads.of(lane)
            if split.is_used_up:
                turns.advance(None)
                reads.forget(lane)
                continue
            if not split.has_ready:
                other = None if self._in_order else reads.any_ready()
                return self._checked(reads.take(other)) if other else None
            chunk = self._checked(reads.take(split))
            origin, bookmark = chunk.stored.origin, chunk.stored.bookmark
            turns.advance(lane._replace(chunk=origin.chunk + 1, bookmark=bookmark))
            if split.is_one_chunk:
                reads.forget(lane)
            return chunk
        return None

    def _checked(self, chunk: Chunk) -> LeasedChunk:
        if isinstance(chunk.content, Failure):
            raise chunk.content.error
        assert isinstance(chunk.content, StoredChunk)
        for error in chunk.content.skipped:
            warning = self._skips.spend(error)
            self._reports.count(skipped=1)
            if warning:
                self._reports.warn(warning)
        return LeasedChunk(chunk.content, chunk.lease)
