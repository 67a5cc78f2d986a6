"""One share of one pass as a stream of chunks: read ahead in any order, handed on in one."""

import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count

from ringfeed_readers.errors import ReadError

from ...memory.ring import Lease
from ...order.cursors import Cursor, Lane, lanes_in
from ...order.splits import UNIT, SplitOrder
from ...tasks.context import Failure
from ...tasks.read import Answer, DecodeTask, Made, Raw, ReadTask, Request
from ...workers.pool import Pool
from ..pace import TASK_BYTES, Pace

_MAX_UPCOMING = 256
_WARNINGS_PER_PASS = 10
_lane_numbers = count()


@dataclass(slots=True)
class Chunk:
    content: Made | Raw | Failure
    lease: Lease | None


@dataclass
class FeedMemory:
    """What a loader learns of a source as it reads, and keeps from pass to pass."""

    reading: Pace = field(default_factory=Pace)
    decoding: Pace = field(default_factory=Pace)
    pipe_schema: bytes | None = None
    warned_of_places: bool = False
    passes: int = 0


class _Reading:
    """A split: the chunks that were asked for, and those that have come."""

    __slots__ = (
        "asked", "chunks", "ended", "expected", "lane", "number", "pending", "single", "split",
        "worker",
    )  # fmt: skip

    def __init__(self, lane: Lane, order: SplitOrder) -> None:
        self.lane, self.number, self.split = lane, next(_lane_numbers), order[lane.position]
        size, self.single = order.table.shape(self.split)
        self.expected = 1 if self.single else size // order.table.chunk_bytes + 2
        self.chunks: deque[Chunk] = deque()
        self.asked = lane.chunk
        self.pending = 0  # chunks asked for that have not come
        self.worker: int | None = None
        self.ended = False

    @property
    def is_long(self) -> bool:
        return self.expected >= 4


class ChunkStream:
    """Takes a chunk from each open split in turn, and opens the next when one ends.

    The order depends only on how many chunks each split has, so `cursor` can restart it anywhere.
    """

    def __init__(
        self,
        pool: Pool,
        feed: int,
        order: SplitOrder,
        cursor: Cursor,
        memory: FeedMemory,
        *,
        in_order: bool,
        eager: bool,
    ) -> None:
        self._pool, self._number, self._feed = pool, feed, pool.job.feeds[feed]
        self._order, self._memory, self._in_order, self._eager = order, memory, in_order, eager
        self._epoch, self._spans = cursor.epoch, cursor.spans
        self._lanes = deque(_Reading(lane, order) for lane in cursor.lanes)
        self._upcoming: deque[_Reading] = deque()
        self._unseen: Iterator[Lane] = lanes_in(cursor.spans)
        self._undecoded: deque[Chunk] = deque()
        self._idle: set[int] = set()  # workers for which there was nothing, until something changes
        self._errors = 0
        balanced = in_order and not self._feed.has_pipe
        self._held = [0] * pool.size * balanced  # the long splits that each worker has open
        interleaved = pool.job.shuffle and not self._feed.has_pipe
        self._width = self._feed.scan.reader.max_open() if interleaved else 1
        self._most_ahead = max(pool.size, 1) * 2 * TASK_BYTES // len(pool.job.feeds)
        self._outstanding = 0  # chunks that were asked for, and not yet handed on
        self.room = self._most_ahead  # bytes that its consumer can soon take

    @property
    def cursor(self) -> Cursor:
        return Cursor(self._epoch, tuple([reading.lane for reading in self._lanes]), self._spans)

    @property
    def ended(self) -> bool:
        return not self._lanes and not self._spans

    def pop(self) -> Chunk | None:
        """The next chunk, if it is ready. Raises what reading it raised."""
        while not self.ended:
            opening = len(self._lanes) < self._width and bool(self._spans)
            if opening and not self._upcoming:
                self._upcoming.append(_Reading(next(self._unseen), self._order))
            queue = self._upcoming if opening else self._lanes
            reading = queue[0]
            if not (_has_ready(reading) or (reading.ended and not reading.chunks)):
                other = None if self._in_order else self._any_ready()
                return self._checked(other.chunks.popleft()) if other else None
            queue.popleft()
            self._idle.clear()
            if opening:
                self._pass_over(reading.lane)
            if not reading.chunks:
                continue
            chunk = reading.chunks.popleft()
            if not reading.single and isinstance(chunk.content, Made):
                reading.lane = reading.lane._replace(chunk=chunk.content.origin[2] + 1)
                self._lanes.append(reading)
            return self._checked(chunk)
        return None

    def _pass_over(self, lane: Lane) -> None:
        start, stop = lane.position * UNIT + lane.high, self._spans[0][1]
        self._spans = (((start, stop),) if start < stop else ()) + self._spans[1:]

    def _any_ready(self) -> _Reading | None:
        self._idle.clear()
        return next(filter(_has_ready, chain(self._lanes, self._upcoming)), None)

    def _checked(self, chunk: Chunk) -> Chunk:
        self._outstanding -= 1
        if isinstance(chunk.content, Failure):
            raise chunk.content.error
        for error in chunk.content.skipped:
            self._errors += 1
            if self._errors > self._feed.max_errors:
                remedy = f"That is more than max_errors={self._feed.max_errors} in one pass."
                raise ReadError(error.file, error.cause, error.offset, error.line, remedy)
            self._pool.counters.skipped += 1
            if self._errors <= _WARNINGS_PER_PASS:
                last = " Later ones are only counted." * (self._errors == _WARNINGS_PER_PASS)
                warnings.warn(f"Skipped {error}{last}", stacklevel=2)
        return chunk

    def employ(self, worker: int) -> bool:
        """Give a worker a task, if there is one for it."""
        if self._undecoded:
            size = min(self._memory.decoding.units, len(self._undecoded))
            chunks = [self._undecoded.popleft() for _ in range(size)]
            raws = [chunk.content for chunk in chunks if isinstance(chunk.content, Raw)]
            task = DecodeTask(self._epoch, raws, self._memory.pipe_schema)
            self._pool.submit(worker, task, partial(self._decoded, chunks))
            return True
        return not self._feed.has_pipe and self._read(worker)

    def read_pipe(self) -> None:
        while self._feed.has_pipe and not self.ended:
            worker = self._pool.pipe_worker(self._number)
            if worker is None or not self._read(worker):
                return

    def _read(self, worker: int) -> bool:
        if worker in self._idle:
            return False
        quota = 1 if self._feed.has_pipe else self._memory.reading.units
        if self._feed.is_remote:  # a task's splits wait for the store together
            quota = max(quota, min(16, TASK_BYTES // self._order.table.chunk_bytes))
        ahead = self._ahead()
        # A busy worker can wait for a task that is worth its messages.
        one_by_one = self._width == 1 and bool(self._lanes)
        if (
            2 * (ahead - self._outstanding) < quota
            and self._pool.is_busy(worker)
            and not one_by_one
        ):
            return False
        readings, requests, sizes = [], [], []
        for reading, room in self._wanted(ahead):
            if reading.worker not in (None, worker):
                continue
            if reading.worker is None and reading.is_long and self._held:
                if self._held[worker] > min(self._held):  # it will stay with its worker
                    continue
                self._held[worker] += 1
                self._idle.clear()
            _, _, low, high = reading.lane
            size = min(room, quota)
            stop = reading.asked + (1 if reading.single else size * UNIT // (high - low))
            requests.append(Request(reading.number, reading.split, reading.asked, stop, low, high))
            readings.append(reading)
            sizes.append(size)
            reading.worker, reading.asked = worker, stop
            reading.pending += size
            self._outstanding += size
            quota -= size
            if not quota:
                break
        if not requests:
            self._idle.add(worker)
            return False
        few = (
            len(self._lanes) < 2 * self._pool.size and len(self._order.table) < 2 * self._pool.size
        )
        few = few or self._width < self._pool.size
        share = (self._pool.size > 1 and few) or (self._pool.size > 0 and self._feed.has_pipe)
        schema = self._memory.pipe_schema
        task = ReadTask(self._number, self._epoch, requests, share, self._eager, schema)
        self._pool.submit(worker, task, partial(self._answered, readings, sizes))
        return True

    def _ahead(self) -> int:
        """How many chunks may be outstanding."""
        # A map, or a poor estimate, can make chunks far larger than planned.
        size = max(
            self._order.table.chunk_bytes, self._memory.reading.bytes, self._memory.decoding.bytes
        )
        least = self._most_ahead // (1 if self._feed.is_remote else 8)
        return max(self._pool.size + 1, int(min(max(self.room, least), self._most_ahead) / size))

    def _wanted(self, ahead: int) -> Iterator[tuple[_Reading, int]]:
        """The splits to read from, the soonest needed first, and how many chunks each may add."""
        budget = ahead
        each = max(1, budget // min(self._width, len(self._order.table) or 1))
        vacant = max(0, self._width - len(self._lanes))
        upcoming = self._each_upcoming()
        in_turn = chain((r for _, r in zip(range(vacant), upcoming, strict=False)), self._lanes)
        for reading in in_turn:
            yield from _room(reading, min(each, budget))
            budget -= min(each, len(reading.chunks) + reading.pending)
            if budget <= 0:
                if self._width > 1 or reading.single:
                    return
                break
        if self._feed.has_pipe or not self._pool.size:
            return
        # Later splits can't take from the budget of those in turn, or they would starve them.
        opened, spare = 0, ahead
        plenty = self._width >= 2 * self._pool.size and not self._feed.is_remote
        for reading in upcoming:
            if plenty or not reading.is_long:  # those in turn can keep the workers busy
                spare = min(spare, budget)
            opened += reading.is_long and not reading.ended
            if spare <= 0 or opened > self._pool.size:
                return
            yield from _room(reading, spare)
            spare -= len(reading.chunks) + reading.pending

    def _each_upcoming(self) -> Iterator[_Reading]:
        yield from list(self._upcoming)
        while len(self._upcoming) < _MAX_UPCOMING or not self._in_order:
            lane = next(self._unseen, None)
            if lane is None:
                return
            self._upcoming.append(_Reading(lane, self._order))
            yield self._upcoming[-1]

    def _answered(
        self,
        readings: list[_Reading],
        sizes: list[int],
        result: tuple[list[Answer], bytes | None],
        seconds: float,
    ) -> None:
        answers, schema = result
        self._memory.pipe_schema = self._memory.pipe_schema or schema
        self._idle.clear()
        units = size = 0
        for reading, asked, answer in zip(readings, sizes, answers, strict=True):
            reading.pending -= asked
            self._outstanding += len(answer.chunks) - asked
            reading.ended = reading.ended or answer.ended
            for content in answer.chunks:
                chunk = Chunk(content, self._lease(content))
                reading.chunks.append(chunk)
                size += chunk.lease.size if chunk.lease else 0
                if isinstance(content, Raw):
                    self._undecoded.append(chunk)
            units += len(answer.chunks)
            if reading.ended and not reading.pending and not reading.single:
                assert reading.worker is not None
                self._pool.close_lane(reading.worker, reading.number)
                if reading.is_long and self._held:
                    self._held[reading.worker] -= 1
        self._memory.reading.record(units, seconds, size)

    def _decoded(self, chunks: list[Chunk], made: list[Made | Failure], seconds: float) -> None:
        for chunk, content in zip(chunks, made, strict=True):
            chunk.content, chunk.lease = content, self._lease(content)
        size = sum(chunk.lease.size for chunk in chunks if chunk.lease)
        self._memory.decoding.record(len(chunks), seconds, size)

    def _lease(self, content: Made | Raw | Failure) -> Lease | None:
        if isinstance(content, Failure) or content.block is None:
            return None
        return self._pool.ledger.lease(content.block)

    def close(self) -> None:
        """Let go of the open splits. Tasks that are under way finish, and are ignored."""
        readings = [r for r in chain(self._lanes, self._upcoming) if not (r.single or r.ended)]
        for reading in readings:
            if reading.worker is not None:
                self._pool.close_lane(reading.worker, reading.number)
        if self._feed.has_pipe and readings:
            self._pool.abandon_pipe(self._number)
        self._lanes.clear()
        self._upcoming.clear()
        self._undecoded.clear()


def _has_ready(reading: _Reading) -> bool:
    return bool(reading.chunks) and not isinstance(reading.chunks[0].content, Raw)


def _room(reading: _Reading, allowance: int) -> tuple[tuple[_Reading, int], ...]:
    """A split isn't asked for much more than it is likely to hold, until it has proved longer."""
    room = allowance - len(reading.chunks) - reading.pending
    left = reading.expected - reading.asked
    if left > 0:
        room = min(room, left)
    elif reading.single or reading.pending >= max(reading.asked // 2, 1):
        room = 0
    return ((reading, room),) if room > 0 and not reading.ended else ()
