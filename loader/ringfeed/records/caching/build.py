"""Building a cache: a source's chunks in order, which workers write a part at a time.

Where a part ends depends on the chunks alone, so the files are the same for any number of workers.
"""

import json
from collections import deque
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa

from ...display.progress import progress_bar
from ...job import Feed, Job
from ...memory.arrow_blocks import joined, wire_schema
from ...order.cursors import Cursor, Position
from ...order.ranks import RankInfo
from ...order.shares import Shares
from ...order.state.encoding import decode_position, encode_position, encode_rules
from ...scheduler.chunks.read_ahead import ReadAhead, Reading
from ...scheduler.chunks.stream import ChunkStream, LeasedChunk
from ...scheduler.pace import LearnedOfFeed
from ...scheduler.scheduler import Scheduler
from ...tasks.failure import Failure
from ...workers.opening import all_workers, open_pool
from ...workers.pool import Assignment, Pool
from ...workers.reports import Reports
from .parts import WriteTask, write_part
from .store import PartFile, Store, part_name

_PART_BYTES = 32 << 20
_FEWEST_PARTS = 16  # where there are that many chunks, so that a kill loses little of a slow build
_IN_PROCESS_BYTES = 16 << 20
_WAIT_SECONDS = 0.05


def build(store: Store, feed: Feed, schema: pa.Schema) -> None:
    """The caller holds the store's lock."""
    splits = [replace(split, mapped=False, viewable=False) for split in feed.splits]
    job = Job.in_file_order(replace(feed, splits=splits, hidden=frozenset(), scope="world"))
    shares = Shares(job, RankInfo(0, 1))
    parts, place = store.resume(json.loads(json.dumps([encode_rules(job.rules), len(job.table)])))
    cursor = decode_position(place).cursors[0] if place else shares.cursor(0, 0)
    is_quick = not feed.steps and feed.size <= _IN_PROCESS_BYTES
    with (
        closing(Scheduler(open_pool(job, 0 if is_quick else all_workers()))) as scheduler,
        progress_bar("Caching") as report,
    ):
        work = _Writing(scheduler.pool, shares, cursor, store, schema, len(parts))
        rows = sum(part.rows for part in parts)
        for written in scheduler.results(work):
            assert written.file is not None
            store.note(written.file, encode_position(Position((), (written.after,), 0)))
            parts.append(written.file)
            rows += written.file.rows
            report(_share_done(shares, written.after, feed.size), f"{rows:,} rows")
    store.finish(parts or [write_part(store.partial / part_name(0), joined([], schema))])


def _share_done(shares: Shares, left: Cursor, size: int) -> float:
    """A compressed file's size is a guess."""
    order = shares.order(0, 0)
    spans = [*left.spans, *(lane.span for lane in left.lanes)]
    weight = sum(order.weight_before(stop) - order.weight_before(start) for start, stop in spans)
    begun = sum(lane.chunk for lane in left.lanes) * order.table.chunk_bytes
    share = 1 - weight / max(order.weight_before(order.length), 1)
    return min(share + begun / max(size, 1), 0.99)


@dataclass
class _Part:
    after: Cursor
    chunks: list[LeasedChunk] = field(default_factory=list)
    read: int = 0  # chunks, those with no rows too
    weight: int = 0
    file: PartFile | None = None


class _Writing:
    """A kind of `Work`, whose results are the parts, in order."""

    def __init__(
        self, pool: Pool, shares: Shares, cursor: Cursor, store: Store, schema: pa.Schema, done: int
    ) -> None:
        self.reports = Reports(pool.counters)
        self._pool, self._store, self._schema, self._number = pool, store, wire_schema(schema), done
        reading = Reading(pool, 0, LearnedOfFeed(), self.reports, True)
        self._chunks = ChunkStream(reading, shares, cursor, ReadAhead)
        table = pool.job.table
        chunks = max(len(table), pool.job.feed.size // table.chunk_bytes)
        self._most_chunks = max(1, chunks // _FEWEST_PARTS)
        self._filling = _Part(cursor)
        self._full: deque[_Part] = deque()  # until they are given out
        self._unsent: deque[_Part] = deque()
        self._failure: Exception | None = None

    def dispatch(self, burst: int) -> None:
        self._fill()
        for worker in self._pool.free_workers():
            if self._unsent:
                self._write(self._unsent.popleft(), worker)
            elif not self._failure:
                self._chunks.reads.employ(worker)

    def pop(self) -> _Part | None:
        return self._full.popleft() if self._full and self._full[0].file else None

    def is_over(self) -> bool:
        if self._failure and not self._full:
            raise self._failure
        return self._chunks.ended and not (self._full or self._filling.chunks)

    def before_waiting(self) -> float:
        return _WAIT_SECONDS

    def close(self) -> None:
        self._chunks.reads.close()

    def _fill(self) -> None:
        try:
            while len(self._full) <= self._pool.size and not self._failure:
                chunk, part = self._chunks.pop(), self._filling
                if chunk is not None:
                    part.read, part.weight = part.read + 1, part.weight + chunk.stored.weight
                    if chunk.stored.rows:
                        part.chunks.append(chunk)
                is_full = part.weight >= _PART_BYTES or part.read >= self._most_chunks
                if part.chunks and (is_full or self._chunks.ended):
                    part.after = self._chunks.cursor
                    self._filling = _Part(part.after)
                    self._full.append(part)
                    self._unsent.append(part)
                if chunk is None:
                    return
        except Exception as error:  # the parts before it are still written
            self._failure = error

    def _write(self, part: _Part, worker: int) -> None:
        blocks = [chunk.stored.block for chunk in part.chunks if chunk.stored.block is not None]
        task = WriteTask(self._store.partial / part_name(self._number), blocks, self._schema.key)
        self._number += 1
        self._pool.submit(worker, Assignment(task, partial(self._written, part), self.reports))

    def _written(self, part: _Part, result: PartFile | Failure, seconds: float) -> None:
        part.chunks.clear()
        if isinstance(result, Failure):
            self.reports.fail(result.error)
        else:
            part.file = result
