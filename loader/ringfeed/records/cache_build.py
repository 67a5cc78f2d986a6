"""Building a cache, which any number of processes may do together.

The source's splits are cut into *stretches*. A builder claims the next one that is free, and its
workers write that stretch's chunks in order, a part at a time. Where stretches and parts end
depends on the source alone, so the files are the same whoever wrote them.

A builder that finds nothing to claim waits for the others to end or die. The first one that is then
alone does whatever they left, and makes the cache whole.
"""

import platform
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path

import pyarrow as pa
from isal.isal_zlib import crc32

from ringfeed_readers.memory import ceil_div
from ringfeed_readers.reader import Splitting

from .._gather import Gather
from ..engine.prefetch import ReadAhead, SourcePass
from ..engine.read import Chunk, SkipBudget
from ..engine.scheduler import Scheduler, Work
from ..engine.timing import SourceHistory
from ..job import Job
from ..order.cursors import UNIT, Cursor, Position, Span
from ..order.rules import digest
from ..order.shares import Shares
from ..order.state import decode_position, encode_position, encode_rules
from ..report.progress import progress_bar
from ..runtime import blocks
from ..runtime.blocks import joined, wire_schema
from ..runtime.ranks import RankInfo, own_cores, rank_cores
from ..runtime.ring import Block
from ..workers.pool import Assignment, Pool, Reports
from ..workers.processes import all_workers, open_pool
from ..workers.tasks import Failure, TaskContext
from .cache_files import CacheFolder, Entry, Journal, PartFile, part_name, written
from .cache_inputs import Input, Watch, WatchedFunction, changes, read_logs
from .plan import Plan

_PART_BYTES = 32 << 20
_STRETCH_BYTES = 128 << 20
_FEWEST_PARTS = 16  # where there are that many chunks, so that a kill loses little of a slow build
_IN_PROCESS_BYTES = 16 << 20
_FORMAT_1_SPLITTING = Splitting(cuts_unlisted=True, same_everywhere=True)


def build(store: CacheFolder, plan: Plan, version: int) -> bool:
    """Make a store whole. Returns False if another process did, whose inputs may be others."""
    with store.locked(alone=False):
        if store.is_whole:
            return False
        store.partial.mkdir(exist_ok=True)
        builder = _Builder(store, plan, version)
        builder.write(is_current=lambda log: True)
    with store.locked(alone=True):
        if store.is_whole:
            return False
        builder.write(is_current=cache(lambda log: not changes(read_logs([store.partial / log]))))
        builder.finish(plan.arranged.origin.inputs())
    return True


class _Builder:
    """One process's share of a build."""

    def __init__(self, store: CacheFolder, plan: Plan, version: int) -> None:
        self._store, self._host = store, digest(platform.node())
        self._log = f"inputs-{self._host}-{uuid.uuid4().hex}.jsonl"
        watch = Watch(store.partial / self._log, plan.functions)
        watched = plan.with_functions(lambda own: WatchedFunction(own.function, watch))
        source, self._schema = watched.settled[0]
        if version == 1:  # a state knows a cache by its parts, so they are cut as they were then
            rows = source.traits.splitting.row_multiple
            source = source.with_splitting(replace(_FORMAT_1_SPLITTING, row_multiple=rows))
        splits = [replace(split, mapped=False, viewable=False) for split in source.splits]
        source = replace(source, splits=splits, hidden=frozenset(), scope="world")
        self._job = Job.in_file_order(source)
        count = length = len(self._job.table)
        if version > 1:
            length = min(count // _FEWEST_PARTS, count * _STRETCH_BYTES // max(source.size, 1))
        starts = range(0, count, max(length, 1))
        # A release with other rules must not go on from these journals.
        name = digest([encode_rules(self._job.rules), count, length])
        self._journals = {
            Span(start * UNIT, min(start + starts.step, count) * UNIT): Journal(
                store.partial / f"{name}-{start}.jsonl"
            )
            for start in starts
        }

    def write(self, is_current: Callable[[str], bool]) -> None:
        """Write each stretch that is unfinished, and that no other builder holds."""
        with ExitStack() as stack:
            for journal in self._journals.values():
                stack.callback(journal.close)
            claims = self._claims(is_current)
            if (first := next(claims, None)) is None:
                return
            pool = open_pool(self._job, self._workers())
            scheduler = stack.enter_context(closing(Scheduler(pool)))
            report, rows = stack.enter_context(progress_bar("Caching")), 0
            work, done = _Writing(pool, chain([first], claims), self._schema), 0.0
            for journal, part in scheduler.results(work):
                place = part.after and encode_position(Position((), (part.after,), 0))
                journal.add(Entry(part.file, place, self._log))
                if journal.is_finished:
                    journal.close()
                rows, done = rows + (part.file.rows if part.file else 0), max(done, part.done)
                report(min(done, 0.99), f"{rows:,} rows")

    def finish(self, inherited: list[Input]) -> None:
        """`inherited` are the inputs of a cache that this one's rows come from."""
        folder, parts, logs = self._store.partial, {}, {self._log}
        for journal in self._journals.values():
            for number, entry in enumerate(journal.entries):
                logs.add(entry.log)
                if entry.part:
                    parts[journal.part_path(number)] = entry.part
        if not parts:
            empty = folder / part_name(0)
            parts[empty] = _write_part(empty, joined([], self._schema))
        self._store.finish(parts, [*inherited, *read_logs(folder / log for log in logs)])

    def _claims(self, is_current: Callable[[str], bool]) -> Iterator[tuple[Span, Journal]]:
        for span, journal in self._journals.items():
            if journal.claim(is_current) and not journal.is_finished:
                yield span, journal
            else:
                journal.close()

    def _workers(self) -> int:
        """A host's cores are divided among those of its ranks that have joined the build."""
        source = self._job.source
        if not source.steps and source.size <= _IN_PROCESS_BYTES:
            return 0
        ranks = ceil_div(own_cores(), rank_cores(ask_others=False))
        logs = len([*self._store.partial.glob(f"inputs-{self._host}-*")])  # killed ones' too
        return ceil_div(all_workers(), min(ranks, logs, len(self._journals)))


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
    with written(path) as file, pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)
    with pa.memory_map(str(path)) as stored:
        return PartFile(len(batch), stored.size(), crc32(stored.read_buffer()))


@dataclass
class _PendingPart:
    chunks: list[Chunk] = field(default_factory=list)
    read: int = 0  # chunks, those with no rows too
    weight: int = 0
    after: Cursor | None = None  # None for a stretch's last part, which may have no rows
    done: float = 0  # about how much of the source lies before its end
    file: PartFile | None = None


class _Stretch:
    """Reads a claimed stretch, and cuts its chunks into parts."""

    def __init__(
        self, reading: SourcePass, span: Span, journal: Journal, skips: SkipBudget
    ) -> None:
        self.journal, self._number = journal, len(journal.entries)
        cursor = Cursor(0, (), (span,))
        if journal.entries:
            cursor = decode_position(journal.entries[-1].place).cursors[0]
        self.chunks = ReadAhead(reading, cursor, skips)
        table, size = reading.pool.job.table, reading.pool.job.source.size
        self._total = max(len(table), size // table.chunk_bytes)  # about the source's chunks
        self._most_chunks = max(1, self._total // _FEWEST_PARTS)
        self.expected = self._total * (span.stop - span.start) // (len(table) * UNIT)
        self._done = span.start / (len(table) * UNIT)
        self._filling: _PendingPart | None = _PendingPart()
        self.full: deque[_PendingPart] = deque()  # until they are given out

    def fill(self, most: int) -> Iterator[tuple[_PendingPart, Path]]:
        """Take in the chunks that have come, and yield each part that is then ready to write."""
        while (part := self._filling) and len(self.full) <= most:
            if (chunk := self.chunks.pop()) is not None:
                part.read, part.weight = part.read + 1, part.weight + chunk.weight
                self._done += 1 / self._total
                if chunk.rows:
                    part.chunks.append(chunk)
            is_full = part.weight >= _PART_BYTES or part.read >= self._most_chunks
            if self.chunks.ended or (part.chunks and is_full):
                part.after = None if self.chunks.ended else self.chunks.cursor
                part.done = self._done
                self._filling = _PendingPart() if part.after else None
                self.full.append(part)
                if part.chunks:
                    yield part, self.journal.part_path(self._number)
                    self._number += 1
            if chunk is None:
                return


class _Writing(Work[tuple[Journal, _PendingPart]]):
    """Has the parts written, and gives out each stretch's in order."""

    def __init__(
        self, pool: Pool, claims: Iterator[tuple[Span, Journal]], schema: pa.Schema
    ) -> None:
        self.reports = Reports(pool.counters)
        self._pool, self._claims, self._schema = pool, claims, wire_schema(schema)
        shares = Shares(pool.job, RankInfo(0, 1))
        self._reading = SourcePass(pool, 0, shares, SourceHistory(), self.reports)
        self._skips = SkipBudget(pool.job.source.max_errors)
        self._open: list[_Stretch] = []
        self._unsent: deque[tuple[_PendingPart, Path]] = deque()

    def dispatch(self, burst: int) -> None:
        for stretch in self._open:
            self._unsent += stretch.fill(self._pool.size)
        for worker in self._pool.free_workers():
            if self._unsent:
                self._write(*self._unsent.popleft(), worker)
            elif not any(stretch.chunks.employ(worker) for stretch in self._open) and self._claim():
                self._open[-1].chunks.employ(worker)

    def pop(self) -> tuple[Journal, _PendingPart] | None:
        for stretch in self._open:
            if stretch.full and not stretch.full[0].chunks:
                part = stretch.full.popleft()
                if part.after is None:
                    self._open.remove(stretch)
                return stretch.journal, part
        return None

    def is_over(self) -> bool:
        return not (self._open or self._claim())

    def close(self) -> None:
        for stretch in self._open:
            stretch.chunks.close()

    def _claim(self) -> bool:
        """Claim no more than keeps the workers busy, so that other builders get their share."""
        ahead = sum(stretch.expected for stretch in self._open[1:])
        if self._open and ahead >= 2 * self._pool.size:
            return False
        if claim := next(self._claims, None):
            self._open.append(_Stretch(self._reading, *claim, self._skips))
        return claim is not None

    def _write(self, part: _PendingPart, path: Path, worker: int) -> None:
        held = [chunk.block for chunk in part.chunks if chunk.block is not None]
        task = _WriteTask(path, held, self._schema.key)
        self._pool.submit(worker, Assignment(task, partial(self._written, part), self.reports))

    def _written(self, part: _PendingPart, result: PartFile | Failure, seconds: float) -> None:
        if isinstance(result, Failure):
            self.reports.fail(result.error)
        else:
            part.file = result
            part.chunks.clear()
