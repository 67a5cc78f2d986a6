"""Asking workers for the chunks that will soon have their turn, and holding those that have come.

It only looks at the turns. So it decides when a chunk is read and by whom, and never the order.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import NamedTuple

from ..order.cursors import UNIT, Cursor, Lane, SplitOrder
from ..order.interleave import Turns, turns_from
from ..order.shares import Shares
from ..runtime.blocks import Lease
from ..workers.pool import Assignment, Pool, Reports
from ..workers.tasks import Failure
from .chunks import SkipBudget
from .read import (
    REMOTE_READS,
    DecodeTask,
    ReadResult,
    ReadTask,
    Request,
    StoredChunk,
    UndecodedChunk,
)
from .timing import TASK_BYTES, LearnedOfFeed

_MOST_LATER_SPLITS = 256
_LONG_CHUNKS = 4
_split_numbers = count()


class Reading(NamedTuple):
    """What all the parts that read one source for one pass have in common."""

    pool: Pool
    feed: int
    learned: LearnedOfFeed
    reports: Reports
    in_order: bool


@dataclass(slots=True)
class Chunk:
    content: StoredChunk | UndecodedChunk | Failure
    lease: Lease | None


class SplitReads:
    """A split's chunks that were asked for, and those that have come."""

    __slots__ = (
        "asked", "bookmark", "chunks", "ended", "expected", "is_long", "is_one_chunk", "number",
        "pending", "split", "stretch", "worker",
    )  # fmt: skip

    def __init__(self, lane: Lane, order: SplitOrder) -> None:
        self.number, self.split = next(_split_numbers), order[lane.position]
        self.stretch = lane.stretch
        size, self.is_one_chunk = order.table.shape(self.split)
        self.expected = 1 if self.is_one_chunk else size // order.table.chunk_bytes + 2
        self.is_long = self.expected >= _LONG_CHUNKS
        self.chunks: deque[Chunk] = deque()
        self.asked = lane.chunk  # the number of the next chunk to ask for
        self.pending = 0  # chunks asked for that have not come
        self.worker: int | None = None  # that has it open
        self.bookmark = lane.bookmark  # of that chunk, where it is known
        self.ended = self.is_one_chunk and lane.chunk > 0

    @property
    def has_ready(self) -> bool:
        return bool(self.chunks) and not isinstance(self.chunks[0].content, UndecodedChunk)

    @property
    def is_used_up(self) -> bool:
        return self.ended and not self.chunks

    def room(self, allowance: int) -> int:
        """It isn't asked for much more than it is likely to hold, until it has proved longer."""
        if self.ended:
            return 0
        room = allowance - len(self.chunks) - self.pending
        if self.asked < self.expected:
            return min(room, self.expected - self.asked)
        if self.is_one_chunk or self.pending >= max(self.asked // 2, 1):
            return 0
        return room

    def note_bookmark(self) -> None:
        """With it, the replacement of a worker that dies needn't read the split from its start."""
        if self.chunks and not isinstance(last := self.chunks[-1].content, Failure):
            self.bookmark = last.bookmark if last.origin.chunk + 1 == self.asked else ()

    def request(self, chunks: int) -> Request:
        """For about that many of this rank's chunks, which lie among the other ranks'."""
        first, width = self.asked, self.stretch.high - self.stretch.low
        self.asked += 1 if self.is_one_chunk else chunks * UNIT // width
        self.pending += chunks
        bookmark, self.bookmark = self.bookmark, ()
        return Request(self.number, self.split, first, self.asked, self.stretch, bookmark)


class ReadAhead:
    """For files, which any worker can open."""

    def __init__(self, reading: Reading, turns: Turns, order: SplitOrder) -> None:
        self._pool, self._feed, self._learned, self._reports, self._in_order = reading
        self._turns, self._order = turns, order
        self._epoch, self._eager = turns.cursor.epoch, turns.cursor.eager
        self._is_remote = self._pool.job.feeds[self._feed].is_remote
        self._splits: dict[tuple[int, int], SplitReads] = {}
        self._undecoded: deque[Chunk] = deque()
        self._idle: set[int] = set()  # workers for which there was nothing, until something changes
        self._long_splits = [0] * self._pool.size  # that each worker has open
        self._outstanding = 0  # chunks that were asked for, and not yet taken
        self._most_bytes = max(self._pool.size, 1) * 2 * TASK_BYTES // len(self._pool.job.feeds)
        self._room = self._most_bytes

    def of(self, lane: Lane) -> SplitReads:
        key = lane.position, lane.low
        if key not in self._splits:
            self._splits[key] = SplitReads(lane, self._order)
        return self._splits[key]

    def any_ready(self) -> SplitReads | None:
        return next((split for split in self._splits.values() if split.has_ready), None)

    def take(self, split: SplitReads) -> Chunk:
        self._outstanding -= 1
        self._idle.clear()
        return split.chunks.popleft()

    def forget(self, lane: Lane) -> None:
        """A split has had its last turn."""
        del self._splits[lane.position, lane.low]
        self._idle.clear()

    def expect(self, room: int) -> None:
        """The consumer can soon take that many bytes."""
        self._room = room

    def employ(self, worker: int) -> bool:
        """Give a worker a task, if there is one for it."""
        return self._decode(worker) or self._read(worker, self._task_chunks())

    def employ_own(self) -> None:
        """Give tasks to the workers that only this source has."""

    def close(self) -> None:
        """Let go of the open splits. Tasks that are under way finish, and are ignored."""
        for split in self._open_splits():
            if split.worker is not None:
                self._pool.close_split(split.worker, split.number)
        self._splits.clear()
        self._undecoded.clear()

    def _open_splits(self) -> list[SplitReads]:
        return [split for split in self._splits.values() if not (split.is_one_chunk or split.ended)]

    def _decode(self, worker: int) -> bool:
        size = min(self._learned.decoding.units, len(self._undecoded))
        if not size:
            return False
        chunks = [self._undecoded.popleft() for _ in range(size)]
        contents = [chunk.content for chunk in chunks if isinstance(chunk.content, UndecodedChunk)]
        task = DecodeTask(self._epoch, contents, self._learned.inferred_schema)
        self._pool.submit(worker, Assignment(task, partial(self._decoded, chunks), self._reports))
        return True

    def _task_chunks(self) -> int:
        if not self._is_remote:
            return self._learned.reading.units
        together = min(REMOTE_READS, TASK_BYTES // self._order.table.chunk_bytes)
        return max(self._learned.reading.units, together)  # they wait for the store at once

    def _read(self, worker: int, quota: int) -> bool:
        if worker in self._idle:
            return False
        ahead = self._most_chunks()
        # A busy worker can wait for a task that is worth its messages.
        is_small = 2 * (ahead - self._outstanding) < quota
        one_by_one = self._turns.width == 1 and self._turns.open
        if is_small and self._pool.is_busy(worker) and not one_by_one:
            return False
        asked, requests = [], []
        for split, room in self._wanted(ahead):
            if not self._claim(split, worker):
                continue
            chunks = min(room, quota)
            asked.append((split, chunks))
            requests.append(split.request(chunks))
            self._outstanding += chunks
            quota -= chunks
            if not quota:
                break
        if not requests:
            self._idle.add(worker)
            return False
        task = ReadTask(
            feed=self._feed,
            epoch=self._epoch,
            requests=requests,
            share_above=self._share_above(),
            eager=self._eager,
            schema=self._learned.inferred_schema,
        )
        self._pool.submit(worker, Assignment(task, partial(self._came, asked), self._reports))
        return True

    def _claim(self, split: SplitReads, worker: int) -> bool:
        """A split stays with the worker that opens it, so the long ones are dealt out evenly."""
        if split.worker is not None:
            return split.worker == worker
        if self._is_dealt(split):
            if self._long_splits[worker] > min(self._long_splits):
                return False
            self._long_splits[worker] += 1
            self._idle.clear()
        split.worker = worker
        return True

    def _is_dealt(self, split: SplitReads) -> bool:
        return split.is_long and self._in_order and self._pool.size > 0

    def _share_above(self) -> int | None:
        """Where too few splits are open to keep all workers busy, they share the decoding."""
        workers, table = self._pool.size, self._order.table
        are_few = max(self._turns.open, len(table)) < 2 * workers
        is_uneven = self._turns.largest_part() * workers > 1
        if workers < 2 or not (are_few or is_uneven):
            return None
        # A compressed split's size is a guess, and a step may be slow on however few rows.
        return 0 if self._pool.job.feeds[self._feed].steps else 2 * table.chunk_bytes

    def _most_chunks(self) -> int:
        """How many chunks may be outstanding."""
        # A map, or a poor estimate, can make chunks far larger than planned.
        learned = self._learned
        size = max(self._order.table.chunk_bytes, learned.reading.bytes, learned.decoding.bytes)
        least = self._most_bytes if self._is_remote else self._most_bytes // 8
        room = min(max(self._room, least), self._most_bytes)
        return max(self._pool.size + 1, int(room / size))

    def _wanted(self, ahead: int) -> Iterator[tuple[SplitReads, int]]:
        """The splits to read from, the soonest needed first, and how many chunks each may add."""
        width, budget = self._turns.width, ahead
        for lane, part in self._turns.in_turn():
            split, each = self.of(lane), max(1, int(ahead * part))
            if (room := split.room(min(each, budget))) > 0:
                yield split, room
            budget -= min(each, len(split.chunks) + split.pending)
            if budget <= 0:
                if width > 1 or split.is_one_chunk:
                    return
                break
        yield from self._wanted_later(ahead, budget)

    def _wanted_later(self, ahead: int, budget: int) -> Iterator[tuple[SplitReads, int]]:
        """These can't take from the budget of the splits in turn, or they would starve them."""
        workers = self._pool.size
        if not workers:
            return
        opened, spare = 0, ahead
        most_opened = workers // len(self._pool.job.feeds)  # the sources share them
        are_plenty = self._turns.width >= 2 * workers and not self._is_remote
        lanes = islice(self._turns.later(), _MOST_LATER_SPLITS if self._in_order else None)
        for split in map(self.of, lanes):
            if are_plenty or not split.is_long:  # those in turn can keep the workers busy
                spare = min(spare, budget)
            if split.is_long and not split.ended:
                opened += 1
            if spare <= 0 or opened > most_opened:
                return
            if split.is_one_chunk and split.asked:  # the usual case, of many
                spare -= 1
                continue
            if (room := split.room(spare)) > 0:
                yield split, room
            spare -= len(split.chunks) + split.pending

    def _came(
        self,
        asked: list[tuple[SplitReads, int]],
        answer: tuple[list[ReadResult], bytes | None],
        seconds: float,
    ) -> None:
        results, schema = answer
        self._learned.inferred_schema = self._learned.inferred_schema or schema
        self._idle.clear()
        chunks: list[Chunk] = []
        for (split, wanted), result in zip(asked, results, strict=True):
            came = [Chunk(content, self._lease(content)) for content in result.chunks]
            chunks += came
            split.chunks += came
            split.pending -= wanted
            split.ended = split.ended or result.ended
            split.note_bookmark()
            self._outstanding += len(came) - wanted
            if split.ended and not split.pending and not split.is_one_chunk:
                assert split.worker is not None
                self._pool.close_split(split.worker, split.number)
                if self._is_dealt(split):
                    self._long_splits[split.worker] -= 1
        self._undecoded += (chunk for chunk in chunks if isinstance(chunk.content, UndecodedChunk))
        self._learned.reading.record(len(chunks), seconds, _bytes_of(chunks))

    def _decoded(
        self, chunks: list[Chunk], stored: list[StoredChunk | Failure], seconds: float
    ) -> None:
        for chunk, content in zip(chunks, stored, strict=True):
            chunk.content, chunk.lease = content, self._lease(content)
        self._learned.decoding.record(len(chunks), seconds, _bytes_of(chunks))

    def _lease(self, content: StoredChunk | UndecodedChunk | Failure) -> Lease | None:
        if isinstance(content, Failure) or content.block is None:
            return None
        return self._pool.ledger.lease(content.block)


def _bytes_of(chunks: list[Chunk]) -> int:
    return sum(chunk.lease.size for chunk in chunks if chunk.lease)


# Reading ahead in pipes, which can block, and whose rows can be read only once.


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


# One share of one pass as a stream of chunks.
#
# Chunks come from the workers in any order, and leave here in the order of the turns.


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
