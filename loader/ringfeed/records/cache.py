"""`cache`: a plan whose source is built from another's rows at its first use.

Workers write the chunks in order, a part at a time. Where a part ends depends on the chunks alone,
so the files are the same for any number of workers.
"""

import json
import os
import zlib
from collections import deque
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from ringfeed_readers.scan import scan_of

from .._gather import Gather
from ..engine.prefetch import ReadAhead, SourcePass
from ..engine.read import Chunk
from ..engine.scheduler import Scheduler, Work
from ..engine.timing import SourceHistory
from ..job import Job
from ..order.cursors import Cursor, Position
from ..order.shares import Shares
from ..order.state import decode_position, encode_position, encode_rules
from ..report.progress import progress_bar
from ..runtime import blocks
from ..runtime.blocks import joined, wire_schema
from ..runtime.ranks import RankInfo
from ..runtime.ring import Block
from ..source import Source
from ..workers.pool import Assignment, Pool, Reports
from ..workers.processes import all_workers, open_pool
from ..workers.tasks import Failure, TaskContext
from .cache_files import CacheFolder, CacheReader, PartFile, part_name, written
from .cache_key import digest_of
from .plan import Origin, Plan

_PART_BYTES = 32 << 20
_FEWEST_PARTS = 16  # where there are that many chunks, so that a kill loses little of a slow build
_IN_PROCESS_BYTES = 16 << 20


def cached(plan: Plan, folder: str | os.PathLike[str], key: Any) -> Plan:
    if plan.mix:
        raise TypeError("A mix is endless. Cache its sources.")
    if plan.random_step:
        raise ValueError(
            f"{plan.random_step} takes rng, so a cache would repeat one draw in every epoch. "
            "Put that step after cache()."
        )
    if "://" in os.fspath(folder):
        raise ValueError("A cache is mapped into memory, so it needs a local or mounted folder.")
    by_column = tuple((seed, is_by) for seed, is_by in plan.splits if is_by)
    origin = _Cached(plan, Path(folder).expanduser().absolute(), key)
    return Plan(origin, plan.hidden, scope=plan.scope, splits=by_column)


@dataclass(frozen=True)
class _Cached(Origin):
    parent: Plan
    folder: Path
    key: Any

    def sources(self) -> tuple[Source, ...]:
        if not self._store.is_whole:
            with self._store.locked():
                if not self._store.is_whole:  # another rank may have built it meanwhile
                    _build(self._store, *self.parent.settled[0])
        scan = scan_of("cache", CacheReader(self._store))
        return Plan.of(scan, self.parent.hidden, scope=self.parent.scope).sources

    def recipe(self) -> str:
        return self._store.key

    def unbuilt_cache(self) -> str | None:
        return None if self._store.is_whole else str(self.folder)

    @cached_property
    def _store(self) -> CacheFolder:
        """The key is made when the steps would run, as what they capture may change until then."""
        return CacheFolder(self.folder, digest_of((self.parent.recipe(), self.key)))


@dataclass
class _WriteTask:
    """Writes some chunks as one part of a cache."""

    path: Path
    blocks: list[Block]
    schema: bytes

    def run(self, context: TaskContext) -> PartFile | Failure:
        try:
            wire = blocks.schema_from_key(self.schema)
            sources = [blocks.source_in(context.chunks.view(block)) for block in self.blocks]
            gather = Gather(wire.layout, sources, blocks.all_rows(sources))
            return _write_part(self.path, blocks.copied(gather, wire.schema))
        except Exception as error:
            return Failure(error)


def _write_part(path: Path, batch: pa.RecordBatch) -> PartFile:
    with written(path) as file:
        summing = _Summing(file)
        with pa.ipc.new_file(summing, batch.schema) as writer:
            writer.write_batch(batch)
    return PartFile(len(batch), summing.size, summing.crc)


class _Summing:
    """A file for pyarrow to write to, which keeps the size and CRC-32 of what it is given."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size, self.crc = file, 0, 0

    def write(self, data: bytes) -> None:
        self.size += self._file.write(data)
        self.crc = zlib.crc32(data, self.crc)


def _build(store: CacheFolder, source: Source, schema: pa.Schema) -> None:
    """Write a source's rows into a store, whose lock the caller must hold."""
    splits = [replace(split, mapped=False, viewable=False) for split in source.splits]
    job = Job.in_file_order(replace(source, splits=splits, hidden=frozenset(), scope="world"))
    shares = Shares(job, RankInfo(0, 1))
    parts, place = store.resume(json.loads(json.dumps([encode_rules(job.rules), len(job.table)])))
    cursor = decode_position(place).cursors[0] if place else shares.cursor(0, 0)
    is_quick = not source.steps and source.size <= _IN_PROCESS_BYTES
    with (
        closing(Scheduler(open_pool(job, 0 if is_quick else all_workers()))) as scheduler,
        progress_bar("Caching") as report,
    ):
        work = _Writing(scheduler.pool, shares, cursor, store, schema, len(parts))
        rows = sum(part.rows for part in parts)
        for part in scheduler.results(work):
            assert part.file is not None
            store.note(part.file, encode_position(Position((), (part.after,), 0)))
            parts.append(part.file)
            rows += part.file.rows
            report(_share_done(shares, part.after, source.size), f"{rows:,} rows")
    store.finish(parts or [_write_part(store.partial / part_name(0), joined([], schema))])


def _share_done(shares: Shares, left: Cursor, size: int) -> float:
    """About how much of the source has been written. A compressed file's size is a guess."""
    order = shares.order(0, 0)
    spans = [*left.spans, *(split.span for split in left.begun)]
    weight = sum(map(order.weight_of, spans))
    begun = sum(split.chunk for split in left.begun) * order.table.chunk_bytes
    share = 1 - weight / max(order.weight_before(order.length), 1)
    return min(share + begun / max(size, 1), 0.99)


@dataclass
class _PendingPart:
    after: Cursor
    chunks: list[Chunk] = field(default_factory=list)
    read: int = 0  # chunks, those with no rows too
    weight: int = 0
    file: PartFile | None = None


class _Writing(Work[_PendingPart]):
    """Has the parts written, and gives them out in order."""

    def __init__(
        self,
        pool: Pool,
        shares: Shares,
        cursor: Cursor,
        store: CacheFolder,
        schema: pa.Schema,
        done: int,
    ) -> None:
        self.reports = Reports(pool.counters)
        self._pool, self._store, self._schema, self._number = pool, store, wire_schema(schema), done
        self._chunks = ReadAhead(SourcePass(pool, 0, shares, SourceHistory(), self.reports), cursor)
        table = pool.job.table
        chunks = max(len(table), pool.job.source.size // table.chunk_bytes)
        self._most_chunks = max(1, chunks // _FEWEST_PARTS)
        self._filling = _PendingPart(cursor)
        self._full: deque[_PendingPart] = deque()  # until they are given out
        self._unsent: deque[_PendingPart] = deque()
        self._failure: Exception | None = None

    def dispatch(self, burst: int) -> None:
        self._fill()
        for worker in self._pool.free_workers():
            if self._unsent:
                self._write(self._unsent.popleft(), worker)
            elif not self._failure:
                self._chunks.employ(worker)

    def pop(self) -> _PendingPart | None:
        return self._full.popleft() if self._full and self._full[0].file else None

    def is_over(self) -> bool:
        if self._failure and not self._full:
            raise self._failure
        return self._chunks.ended and not (self._full or self._filling.chunks)

    def close(self) -> None:
        self._chunks.close()

    def _fill(self) -> None:
        try:
            while len(self._full) <= self._pool.size and not self._failure:
                chunk, part = self._chunks.pop(), self._filling
                if chunk is not None:
                    part.read, part.weight = part.read + 1, part.weight + chunk.weight
                    if chunk.rows:
                        part.chunks.append(chunk)
                is_full = part.weight >= _PART_BYTES or part.read >= self._most_chunks
                if part.chunks and (is_full or self._chunks.ended):
                    part.after = self._chunks.cursor
                    self._filling = _PendingPart(part.after)
                    self._full.append(part)
                    self._unsent.append(part)
                if chunk is None:
                    return
        except Exception as error:  # the parts before it are still written
            self._failure = error

    def _write(self, part: _PendingPart, worker: int) -> None:
        held = [chunk.block for chunk in part.chunks if chunk.block is not None]
        task = _WriteTask(self._store.partial / part_name(self._number), held, self._schema.key)
        self._number += 1
        self._pool.submit(worker, Assignment(task, partial(self._written, part), self.reports))

    def _written(self, part: _PendingPart, result: PartFile | Failure, seconds: float) -> None:
        part.chunks.clear()
        if isinstance(result, Failure):
            self.reports.fail(result.error)
        else:
            part.file = result
