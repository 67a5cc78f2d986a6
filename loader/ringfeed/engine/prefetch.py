"""One share of one pass as a stream of chunks, which workers read ahead of their turn.

Chunks come from the workers in any order, and leave here in the order of the interleaving. So this
module decides when a chunk is read and by whom, but never the order.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import NamedTuple

from ..order.cursors import UNIT, Cursor, SplitCursor, SplitOrder
from ..order.interleave import interleaving_from
from ..order.shares import Shares
from ..runtime.blocks import wire_schema
from ..workers.pool import Assignment, Pool, Reports
from ..workers.tasks import ChunkOrigin, Failure
from .read import REMOTE_READS, Chunk, DecodeTask, ReadResult, ReadTask, Request, SkipBudget
from .timing import TASK_BYTES, SourceHistory

_MOST_LATER_SPLITS = 256
_LONG_CHUNKS = 2
_VIEW_BYTES = 2 << 20  # planned for a chunk that takes no memory, so that a task has a few
_BEGUN_BYTES = 48 << 20  # of a store's splits, for each worker. It decodes them in about 0.1 s
_split_numbers = count()


class SourcePass(NamedTuple):
    """What everything that reads one source for one pass has in common."""

    pool: Pool
    number: int  # of the source in its job
    shares: Shares
    history: SourceHistory
    reports: Reports
    in_order: bool = True


class ChunkStream(ABC):
    """The chunks that a cursor has left, in their order."""

    def __init__(self, source_pass: SourcePass, cursor: Cursor) -> None:
        self._pool, self._number, shares, self._history, self._reports, self._in_order = source_pass
        job = self._pool.job
        self._source, self._rules = job.sources[self._number], job.rules.sources[self._number]
        self._order = shares.order(self._number, cursor.epoch)
        self._splits_in_turn = interleaving_from(cursor, self._order, self._rules)
        self._most_bytes = max(self._pool.size, 1) * 2 * TASK_BYTES // len(job.sources)
        self.room = self._most_bytes  # the bytes that the consumer can soon take, which it sets

    @property
    def cursor(self) -> Cursor:
        """What is left, after the chunks that have been popped."""
        return self._splits_in_turn.cursor

    @property
    def ended(self) -> bool:
        return self._splits_in_turn.ended

    @abstractmethod
    def pop(self) -> Chunk | None:
        """Return the next chunk, if it is ready. Raises what reading it raised."""

    def employ(self, worker: int) -> bool:
        """Give a worker a task, if there is one for it."""
        return False

    def employ_own(self) -> None:  # noqa: B027
        """Give tasks to the workers that only this source has."""

    def close(self) -> None:  # noqa: B027
        """Let go of the open splits. Tasks that are under way finish, and are ignored."""


class ListedChunks(ChunkStream):
    """For an indexed source whose chunks are ranges of positions, and so need no reading."""

    def pop(self) -> Chunk | None:
        if self.ended:
            return None
        left = self._splits_in_turn.current()
        self._splits_in_turn.advance(None)
        index = self._order[left.ordinal]
        split = self._order.table[index]
        total = split.stop - split.start
        ours = left.portion.rows_of(total, 0, self._rules)
        return Chunk(
            ChunkOrigin(self._number, index),
            skipped=[],
            rows=len(ours),
            weight=max(split.size * len(ours) // total, len(ours)),
            schema=wire_schema(self._source.scan.schema).key,
            first_row=ours.start,
        )


class _SplitReads:
    """A split's chunks that were asked for, and those that have come."""

    def __init__(self, left: SplitCursor, order: SplitOrder) -> None:
        self.number, self.split = next(_split_numbers), order[left.ordinal]
        self.portion = left.portion
        self.size, self.is_one_chunk = order.table.shape(self.split)
        chunks = 1 if self.is_one_chunk else self.size / order.table.chunk_bytes
        self.expected, self.is_long = max(1, int(chunks + 0.5)), chunks >= _LONG_CHUNKS
        self.chunks: deque[Chunk | Failure] = deque()
        self.asked = left.chunk  # the number of the next chunk to ask for
        self.pending = 0  # chunks that were asked for, and have not come
        self.worker: int | None = None  # that has the split open
        self.bookmark = left.bookmark  # of the next chunk to ask for, where it is known
        self.ended = self.is_one_chunk and left.chunk > 0
        self.is_begun = False  # its worker has been told of it

    @property
    def has_ready(self) -> bool:
        """Whether the first chunk has come, and needs no more decoding."""
        if not self.chunks:
            return False
        return isinstance(self.chunks[0], Failure) or self.chunks[0].undecoded is None

    def room(self, allowance: int) -> int:
        """How many chunks to ask for: no more than expected, until it has proved longer."""
        if self.ended:
            return 0
        room = allowance - len(self.chunks) - self.pending
        if self.asked < self.expected:
            return min(room, self.expected - self.asked)
        has_proved = self.asked > self.expected + 1
        if self.is_one_chunk or self.pending >= (self.asked // 2 if has_proved else 1):
            return 0
        return room

    def receive(self, result: ReadResult, wanted: int) -> None:
        """Take in the answer to a request for `wanted` chunks."""
        self.chunks += result.chunks
        self.pending -= wanted
        self.ended = self.ended or result.ended
        # With a bookmark, a dead worker's replacement needn't read the split from its start.
        if self.chunks and isinstance(last := self.chunks[-1], Chunk):
            self.bookmark = last.bookmark if last.origin.chunk + 1 == self.asked else ()

    def request(self, chunks: int, *, is_pipe: bool) -> Request:
        """Ask for about that many of this rank's chunks, which lie among the other ranks'.

        A request for the last one looks a chunk further, or it would take a task to find the end.
        """
        first, width = self.asked, self.portion.high - self.portion.low
        self.asked += 1 if self.is_one_chunk else chunks * UNIT // width
        if self.asked == self.expected and not (self.is_one_chunk or is_pipe):
            self.asked += 1
        self.pending += chunks
        self.is_begun = True
        bookmark, self.bookmark = self.bookmark, ()
        return Request(self.number, self.split, first, self.asked, self.portion, bookmark)


class ReadAhead(ChunkStream):
    """For files, which any worker can open. The streams of one pass may share their `skips`."""

    def __init__(
        self, source_pass: SourcePass, cursor: Cursor, skips: SkipBudget | None = None
    ) -> None:
        super().__init__(source_pass, cursor)
        self._epoch, self._eager = cursor.epoch, cursor.eager
        self._is_remote = self._source.traits.is_remote
        self._skips = skips or SkipBudget(self._source.max_errors)
        self._splits: dict[tuple[int, int], _SplitReads] = {}
        self._undecoded: deque[tuple[_SplitReads, Chunk]] = deque()
        self._idle: set[int] = set()  # workers for which there was nothing, until something changes
        self._long_splits = [0] * self._pool.size  # that each worker has open
        self._outstanding = 0  # chunks that were asked for, and not yet popped
        self._chunk_bytes = self._order.table.chunk_bytes
        if self._source.traits.is_replayable:  # a pipe's size is unknown
            self._chunk_bytes = min(self._chunk_bytes, self._order.table.largest_split_bytes)

    def pop(self) -> Chunk | None:
        in_turn = self._splits_in_turn
        while not in_turn.ended:
            left = in_turn.current()
            split = self._reads_of(left)
            if split.ended and not split.chunks:
                in_turn.advance(None)
                self._forget(left)
                continue
            if not split.has_ready:
                others = () if self._in_order else self._splits.values()
                ready = next((other for other in others if other.has_ready), None)
                return self._take(ready) if ready else None
            chunk = self._take(split)
            in_turn.advance(left._replace(chunk=chunk.origin.chunk + 1, bookmark=chunk.bookmark))
            if split.is_one_chunk:
                self._forget(left)
            return chunk
        return None

    def employ(self, worker: int) -> bool:
        return self._decode(worker) or self._read(worker, self._quota())

    def close(self) -> None:
        for split in self._splits.values():
            if split.worker is not None and not split.ended:
                self._pool.close_split(split.worker, split.number)
        self._splits.clear()
        self._undecoded.clear()

    @property
    def _held_bytes(self) -> int:
        """The room to plan for a chunk. One that is left in its mapped file takes none."""
        are_views = self._source.traits.is_zero_copy and 0 < self._history.reading.bytes <= 1
        return min(self._chunk_bytes, _VIEW_BYTES) if are_views else self._chunk_bytes

    def _quota(self) -> int:
        """Return how many chunks one task may read, so that the other workers have some too."""
        reading, planned = self._history.reading, self._order.table.chunk_bytes
        quota = min(reading.units, TASK_BYTES // self._held_bytes)
        if 2 * reading.bytes > TASK_BYTES:  # two large chunks would take another worker's room
            quota = 1
        if self._chunk_bytes < planned:  # each split is one chunk, and only so many are in view
            quota = min(quota, _MOST_LATER_SPLITS // (2 * self._pool.size or 1))
        if self._is_remote:  # a task's chunks wait for the store at once
            quota = max(quota, min(REMOTE_READS, TASK_BYTES // planned))
        return max(quota, 1)

    def _reads_of(self, left: SplitCursor) -> _SplitReads:
        key = left.ordinal, left.low
        if key not in self._splits:
            self._splits[key] = _SplitReads(left, self._order)
        return self._splits[key]

    def _take(self, split: _SplitReads) -> Chunk:
        self._outstanding -= 1
        self._idle.clear()
        chunk = split.chunks.popleft()
        if isinstance(chunk, Failure):
            raise chunk.error
        for error in chunk.skipped:
            warning = self._skips.spend(error)
            self._reports.count(skipped=1)
            if warning:
                self._reports.warn(warning)
        return chunk

    def _forget(self, left: SplitCursor) -> None:
        del self._splits[left.ordinal, left.low]
        self._idle.clear()

    def _open_splits(self) -> list[_SplitReads]:
        return [split for split in self._splits.values() if not (split.is_one_chunk or split.ended)]

    def _decode(self, worker: int) -> bool:
        size = min(self._history.decoding.units, len(self._undecoded))
        if not size:
            return False
        held = [self._undecoded.popleft() for _ in range(size)]
        chunks = [replace(chunk, lease=None) for _, chunk in held]
        task = DecodeTask(self._epoch, chunks, self._history.inferred_schema)
        self._pool.submit(worker, Assignment(task, partial(self._decoded, held), self._reports))
        return True

    def _read(self, worker: int, quota: int) -> bool:
        if worker in self._idle:
            return False
        ahead = self._most_chunks()
        # A busy worker can wait for a task that is worth its messages.
        is_small = 2 * (ahead - self._outstanding) < quota
        one_by_one = self._splits_in_turn.width == 1 and self._splits_in_turn.open
        if is_small and self._pool.is_busy(worker) and not one_by_one:
            return False
        asked, requests = [], []
        for split, room in self._wanted(ahead):
            if not self._claim(split, worker):
                continue
            chunks = min(room, quota)
            asked.append((split, chunks))
            requests.append(split.request(chunks, is_pipe=not self._source.traits.is_replayable))
            self._outstanding += chunks
            quota -= chunks
            if not quota:
                break
        if not requests:
            self._idle.add(worker)
            return False
        task = ReadTask(
            source=self._number,
            epoch=self._epoch,
            requests=requests,
            upcoming=list(self._upcoming(worker)),
            share_above=self._share_above(),
            eager=self._eager,
            schema=self._history.inferred_schema,
        )
        self._pool.submit(worker, Assignment(task, partial(self._came, asked), self._reports))
        return True

    def _upcoming(self, worker: int) -> Iterator[Request]:
        """The splits of a store that a worker should begin to fetch, so that it waits for none."""
        if not (self._is_remote and self._pool.size):
            return
        opened = [left for left, _ in self._splits_in_turn.upcoming()]
        later = list(islice(self._splits_in_turn.later(), _MOST_LATER_SPLITS))
        # A worker takes no more than its share of the last few, as their steps may be slow.
        room = _BEGUN_BYTES // len(self._pool.job.sources)
        most = min(REMOTE_READS // 2, len(later) // self._pool.size)
        for place, left in enumerate([*opened, *later]):
            is_later = place >= len(opened)
            if is_later and min(room, most) <= 0:
                return
            if (split := self._reads_of(left)).ended or split.asked > left.chunk:
                continue
            if not self._claim(split, worker):
                self._claim(split, self._long_splits.index(min(self._long_splits)))
                continue
            if not split.is_begun:
                split.is_begun = True
                yield Request(split.number, split.split, left.chunk, 0, left.portion, left.bookmark)
            if is_later:
                room, most = room - split.size, most - 1

    def _claim(self, split: _SplitReads, worker: int) -> bool:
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

    def _is_dealt(self, split: _SplitReads) -> bool:
        return split.is_long and self._in_order and self._pool.size > 0

    def _share_above(self) -> int | None:
        """Where too few splits are open to keep all workers busy, they share the decoding."""
        workers, table = self._pool.size, self._order.table
        if workers < 2 or not (self._source.traits.is_framed or self._source.steps):
            return None
        are_few = max(self._splits_in_turn.open, len(table)) < 2 * workers
        parts = (part for _, part in self._splits_in_turn.upcoming())
        if not (are_few or any(part * workers > 1 for part in parts)):
            return None
        # A compressed split's size is a guess, and a step may be slow on however few rows.
        return 0 if self._source.steps else 2 * table.chunk_bytes

    def _most_chunks(self) -> int:
        """How many chunks may be outstanding."""
        # A map, or a poor estimate, can make chunks far larger than planned.
        history = self._history
        size = max(self._held_bytes, history.reading.bytes, history.decoding.bytes)
        least = self._most_bytes if self._is_remote else self._most_bytes // 8
        room = min(max(self.room, least), self._most_bytes)
        in_hand = self._pool.size if size < 2 * TASK_BYTES else 1  # so that no worker is left idle
        return max(self._pool.size + max(in_hand, 1), int(room / size))

    def _wanted(self, ahead: int) -> Iterator[tuple[_SplitReads, int]]:
        """The splits to read from, the soonest needed first, and how many chunks each may add."""
        width, budget = self._splits_in_turn.width, ahead
        for left, part in self._splits_in_turn.upcoming():
            split, each = self._reads_of(left), max(1, int(ahead * part))
            if (room := split.room(min(each, budget))) > 0:
                yield split, room
            budget -= min(each, len(split.chunks) + split.pending)
            if budget <= 0:
                if width > 1 or split.is_one_chunk:
                    return
                break
        yield from self._wanted_later(ahead, budget)

    def _wanted_later(self, ahead: int, budget: int) -> Iterator[tuple[_SplitReads, int]]:
        """Unopened splits have a budget of their own, or they would starve the open ones."""
        workers = self._pool.size
        if not workers:
            return
        opened, spare = 0, ahead
        most_opened = workers // len(self._pool.job.sources)  # the sources share them
        are_plenty = self._splits_in_turn.width >= 2 * workers and not self._is_remote
        later = islice(self._splits_in_turn.later(), _MOST_LATER_SPLITS if self._in_order else None)
        for split in map(self._reads_of, later):
            if are_plenty or not split.is_long:  # the open splits can keep the workers busy
                spare = min(spare, budget)
            if split.is_long and not split.ended:
                opened += 1
            if spare <= 0 or opened > most_opened:
                return
            if split.is_one_chunk and split.asked:  # the usual case, where there are many
                spare -= 1
                continue
            if (room := split.room(spare)) > 0:
                yield split, room
            spare -= len(split.chunks) + split.pending

    def _came(
        self,
        asked: list[tuple[_SplitReads, int]],
        answer: tuple[list[ReadResult], bytes | None],
        seconds: float,
    ) -> None:
        results, schema = answer
        self._history.inferred_schema = self._history.inferred_schema or schema
        self._idle.clear()
        chunks: list[Chunk | Failure] = []
        for (split, wanted), result in zip(asked, results, strict=True):
            split.receive(result, wanted)
            chunks += result.chunks
            self._outstanding += len(result.chunks) - wanted
            for chunk in result.chunks:
                if isinstance(chunk, Chunk) and chunk.undecoded:
                    self._undecoded.append((split, chunk))
            if split.ended and not split.pending and not split.is_one_chunk:
                assert split.worker is not None
                self._pool.close_split(split.worker, split.number)
                if self._is_dealt(split):
                    self._long_splits[split.worker] -= 1
        self._history.reading.record(len(chunks), seconds, self._lease(chunks))

    def _decoded(
        self, held: list[tuple[_SplitReads, Chunk]], chunks: list[Chunk | Failure], seconds: float
    ) -> None:
        for (split, undecoded), chunk in zip(held, chunks, strict=True):
            split.chunks[split.chunks.index(undecoded)] = chunk
        self._history.decoding.record(len(chunks), seconds, self._lease(chunks))

    def _lease(self, chunks: list[Chunk | Failure]) -> int:
        """Take over the blocks of chunks that have come, and return their bytes."""
        size = 0
        for chunk in chunks:
            if isinstance(chunk, Chunk) and chunk.block is not None:
                chunk.lease = self._pool.ledger.lease(chunk.block)
                size += chunk.lease.size
        return size


class PipeReadAhead(ReadAhead):
    """Pipes can block, so a worker of their own reads them chunk by chunk. The others decode."""

    def __init__(self, source_pass: SourcePass, cursor: Cursor) -> None:
        super().__init__(source_pass, cursor)
        if self._history.was_opened and self._source.descriptors:
            raise RuntimeError("Standard input and inherited pipes can be read only once.")
        self._history.was_opened = True

    def employ(self, worker: int) -> bool:
        return self._decode(worker)

    def employ_own(self) -> None:
        while not self.ended:
            worker = self._pool.pipe_worker(self._number)
            if worker is None or not self._read(worker, 1):
                return

    def close(self) -> None:
        is_unfinished = bool(self._open_splits())
        super().close()
        if is_unfinished:
            self._pool.abandon_pipe(self._number)

    def _is_dealt(self, split: _SplitReads) -> bool:
        return False

    def _share_above(self) -> int | None:
        return -1 if self._pool.size else None

    def _wanted_later(self, ahead: int, budget: int) -> Iterator[tuple[_SplitReads, int]]:
        return iter(())
