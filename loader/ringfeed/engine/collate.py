"""The task that turns rows of windows into batches in a ring."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ringfeed_readers.memory import Bytes

from .._gather import CArray, Gather, Rows
from ..batch.builders import Setting, stages_of
from ..batch.columns import view
from ..batch.plan import TensorPlan
from ..batch.results import Packed
from ..order.batching import Cuts, Numbers
from ..order.rules import derive
from ..runtime import blocks as array_blocks
from ..runtime import blocks as arrow_blocks
from ..runtime.allocator import BatchMemory
from ..runtime.blocks import BatchBlock
from ..runtime.ring import Block, Heap, RingBlock
from ..workers.tasks import COLLATE, Failure, Origin, TaskContext, add_note, rows_from


def unnamed(block: Block) -> Any:
    """Every task on a window names all its blocks, and a plain tuple pickles ten times as fast."""
    return tuple(block) if isinstance(block, RingBlock) else block


def _named(block: Any) -> Block:
    return RingBlock(*block) if isinstance(block, tuple) else block


class Chosen(NamedTuple):
    """Which of a window's rows come from place `start` on, where they are arranged in buckets."""

    start: int
    rows: Numbers


class WindowSpec(NamedTuple):
    """What a worker needs to take rows from a window."""

    number: int
    origin: Origin  # of its first chunk
    seed: int | None  # None for one chunk, in order
    blocks: list[Any]  # each `unnamed`; none for a chunk that was left in its mapped file
    lengths: list[int]
    epoch: int
    chosen: Chosen | None = None


@dataclass(kw_only=True)
class CollateTask:
    """Makes some of the batches of a group, whose rows are those of `parts` one after another."""

    parts: list[tuple[WindowSpec, int, int]]  # a window, and the start and end of its rows
    cuts: Cuts  # of the whole group
    wanted: list[Cuts]
    schema: bytes
    seed: int
    first_batch: int  # the number of the batch that starts at row 0

    def run(self, context: TaskContext) -> list[BatchBlock | Failure]:
        made: list[BatchBlock | Failure] = []
        try:
            first, _, _ = self.parts[0]
            context.enter(COLLATE, first.origin)
            made.extend(_Collation(self, context).blocks())
        except Exception as error:
            made.append(Failure(error))
        return made


class _SourceRows(NamedTuple):
    source: int  # the window's first, in `_Collation.sources`
    window: WindowSpec
    start: int
    stop: int


class _Collation:
    def __init__(self, task: CollateTask, context: TaskContext) -> None:
        self.task, self.context, self.job = task, context, context.job
        self.schema = arrow_blocks.schema_from_key(task.schema).schema
        self.stored = context.stored_schema(task.schema)
        self.stages = context.once("stages", lambda: stages_of(self.job))
        self.sources: list[CArray] = []
        self.mapped: dict[int, pa.RecordBatch] = {}
        self.parts = list(self._open_parts())
        self.starts = [0, *accumulate(part.stop - part.start for part in self.parts)]

    def blocks(self) -> Iterator[BatchBlock]:
        make = self._staged if self.stages else self._gathered
        for cuts in self.task.wanted:
            if self._can_share_a_block():
                yield self._gathered(cuts)._replace(first_row=cuts.starts[0])
            else:
                yield from (make(Cuts([start], stop)) for start, stop in cuts.bounds())

    def _can_share_a_block(self) -> bool:
        job = self.job
        # A dictionary's entries depend on the rows gathered with it.
        if self.stages or job.one_block_per_batch or self.stored.layout.has_dictionary:
            return False
        return job.tensors is None or job.tensors.is_rowwise(self.schema)

    def _open_parts(self) -> Iterator[_SourceRows]:
        firsts: dict[int, int] = {}
        parts = deque(self.task.parts)
        while parts:
            window, start, stop = parts[0]
            if not window.blocks:
                yield from self._open_mapped(parts)
                continue
            parts.popleft()
            if window.number not in firsts:
                firsts[window.number] = len(self.sources)
                self.sources += self._sources_of(window)
            yield _SourceRows(firsts[window.number], window, start, stop)

    def _open_mapped(self, parts: deque[tuple[WindowSpec, int, int]]) -> Iterator[_SourceRows]:
        """Neighbours in a mapped file are read as one, so a batch across them is still a view."""
        window, start, stop = parts.popleft()
        feed, first = window.origin.feed, window.origin.split
        table, last, rows = self.job.tables[feed], first, window.lengths[0]
        while parts and stop == rows:
            other, other_start, other_stop = parts[0]
            is_next = (other.origin.feed, other.origin.split, other_start) == (feed, last + 1, 0)
            if other.blocks or not is_next or table.whole(last + 1) != table.whole(first):
                break
            parts.popleft()
            last, stop, rows = last + 1, rows + other_stop, rows + other.lengths[0]
        for batch in self.job.feeds[feed].scan.read(table.join(first, last + 1)):
            if max(start, 0) < min(stop, len(batch)):
                part = self.job.as_stored(batch[max(start, 0) : stop], feed, table.path(first))
                self.mapped[len(self.sources)] = part
                yield _SourceRows(len(self.sources), window, 0, len(part))
                self.sources.append(arrow_blocks.export(part))
            start, stop = start - len(batch), stop - len(batch)
        if stop > 0:
            raise OSError(f"{table[first].file.path} has changed while it was being read.")

    def _sources_of(self, window: WindowSpec) -> list[CArray]:
        ring = self.context.chunks

        def open_all() -> list[CArray]:
            return [arrow_blocks.source_in(ring.view(_named(block))) for block in window.blocks]

        if len(window.lengths) == 1 or isinstance(ring, Heap):  # views would pin a heap
            return open_all()
        return self.context.cached(("window", window.number), open_all)

    def _within(self, start: int, stop: int) -> Iterator[_SourceRows]:
        index = bisect_right(self.starts, start) - 1
        while start < stop:
            source, window, first, last = self.parts[index]
            first += start - self.starts[index]
            last = min(last, first + stop - start)
            yield _SourceRows(source, window, first, last)
            start, index = start + last - first, index + 1

    def _plan(self, cuts: Cuts) -> Gather:
        rows = Rows()
        if self.job.rules.settings.shuffle and len(self.job.feeds) > 1:
            for start, stop in cuts.bounds():  # each batch's sources are mixed within it
                self._add(rows, start, stop)
                rows.shuffle(self._seed("mix", start), start - cuts.starts[0])
        else:
            self._add(rows, cuts.starts[0], cuts.rows)
        return Gather(self.stored.layout, self.sources, rows)

    def _add(self, rows: Rows, start: int, stop: int) -> None:
        for source, window, first, last in self._within(start, stop):
            if (chosen := window.chosen) is not None:
                wanted = chosen.rows[first - chosen.start : last - chosen.start]
                rows.add_chosen(source, window.lengths, wanted.copy())  # it may be read-only
            elif window.seed is None:
                rows.add(source, first, last - first)
            else:
                rows.add_interleaved(window.seed, source, window.lengths, first, last)

    def _seed(self, purpose: str, row: int) -> int:
        task = self.task
        return derive(task.seed, purpose, task.first_batch + task.cuts.batches_before(row))

    def _gathered(self, cuts: Cuts) -> BatchBlock:
        ring, tensors = self.context.batches, self.job.tensors
        if tensors is None:
            block, _ = arrow_blocks.write(self._plan(cuts), ring)
            return BatchBlock(block, self.stored.key, cuts, None)
        block, data, batch = self._prepared(cuts, tensors)
        arrays = tensors.outline(batch, self.schema)
        fields = array_blocks.fields_within(arrays, data)
        if fields and (not self.job.one_block_per_batch or array_blocks.is_widest_first(arrays)):
            return BatchBlock(block, fields, cuts, None)
        copy, fields = array_blocks.write_arrays(arrays, ring)
        ring.free(block)
        return BatchBlock(copy, fields, cuts, None)

    def _prepared(self, cuts: Cuts, tensors: TensorPlan) -> tuple[Block, Bytes, pa.RecordBatch]:
        """Some rows in a new block, ready to be outlined as tensors."""
        ring, filler, schema = self.context.batches, self.job.filler, self.stored.schema
        if filler is None:
            block, data = arrow_blocks.write(self._plan(cuts), ring)
            return block, data, arrow_blocks.as_batch(arrow_blocks.source_in(data), schema)
        numbers = view(arrow_blocks.copied(self._plan(cuts), schema)[0], np.dtype(np.int64))
        size = len(numbers) * filler.row_bytes()
        block, data = ring.take(size)
        try:
            return block, data, tensors.prepare(filler.fill_rows(numbers, data[:size]))
        except BaseException:
            ring.free(block)
            raise

    def _staged(self, cuts: Cuts) -> BatchBlock:
        context = self.context
        first, *others = self._within(cuts.starts[0], cuts.rows)
        if not others and first.source in self.mapped:
            batch = self.mapped[first.source][first.start : first.stop]
        else:
            batch = arrow_blocks.copied(self._plan(cuts), self.stored.schema)
        origin, memory = first.window.origin, context.once("memory", self._new_memory)
        file = self.job.tables[origin.feed].path(origin.split)
        setting = Setting(self._seed("transform", cuts.starts[0]), memory, self.schema, file)
        memory.abandon()  # whatever a batch that failed has left
        for stage in self.stages:
            context.enter(stage.timed_as, origin)
            try:
                batch = stage(batch, setting)
            except Exception as error:
                self._note_place(error, first.window)
                raise
        if isinstance(batch, Packed):
            block, fields = memory.store(batch.arrays)
            return BatchBlock(block, fields, cuts, None, batch.skeleton, batch.skipped)
        wire = arrow_blocks.wire_schema(batch.schema)
        block, _ = arrow_blocks.write(arrow_blocks.plan_copy([batch], wire), context.batches)
        return BatchBlock(block, wire.key, cuts, None)

    def _note_place(self, error: Exception, window: WindowSpec) -> None:
        which = "a batch" if len(window.lengths) == 1 else "a batch of a shuffled window"
        rows = rows_from(self.job, window.origin, window.epoch)
        add_note(error, f"It was raised on {which} that starts among {rows}.")

    def _new_memory(self) -> BatchMemory:
        return BatchMemory(self.context.batches, widest_first=self.job.one_block_per_batch)
