"""The task that finds the rows of some batches, and has the job's builder put them in a ring."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import ReadError
from ringfeed_readers.forks import cached_property
from ringfeed_readers.memory import Indices, int64_array

from .._gather import CArray, Gather, Rows
from ..batch import columns
from ..batch.builders import BatchBlock, Build, Built
from ..batch.shelves import Shelf
from ..batch.specs import Provenance
from ..errors import add_note
from ..order.batching import Cuts
from ..order.rules import derive
from ..runtime import blocks
from ..runtime.ring import Allocator, Block, Heap, RingBlock
from ..source import IndexedSource
from ..workers.tasks import COLLATE, READ, STAGES, ChunkOrigin, Failure, TaskContext


class WindowSpec(NamedTuple):
    """What a worker needs to take rows from a window."""

    number: int
    origin: ChunkOrigin  # of its first chunk
    seed: int | None  # None for one chunk, in order
    blocks: list[Any]  # each one `plain`. It is empty if the rows were left in their source
    lengths: list[int]
    epoch: int
    first_row: int  # of its first chunk
    # In buckets: a place in the window, and which of its rows come from that place on.
    arranged: tuple[int, Indices] | None = None


def plain(block: Block) -> Any:
    """Every task on a window names all its blocks, and a plain tuple pickles ten times as fast."""
    return tuple(block) if isinstance(block, RingBlock) else block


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
            for cuts in self.wanted:
                self._build(context, cuts, made)
        except Exception as error:
            made.append(Failure(error))
        return made

    def _build(self, context: TaskContext, cuts: Cuts, made: list[Any]) -> None:
        rows = _GroupRows(self, context, cuts)
        try:
            rows.build(made)
        except Exception:
            if not rows.fails_together or len(cuts.starts) == 1:
                raise
            # Timing decides a group's size, so it must not decide which batch a bad row fails.
            for start, stop in cuts.bounds():
                _GroupRows(self, context, Cuts([start], stop)).build(made)

    def seed_at(self, purpose: str, row: int) -> int:
        """A seed for the batch that starts at a row of the group."""
        return derive(self.seed, purpose, self.first_batch + self.cuts.batches_before(row))

    @cached_property
    def part_starts(self) -> list[int]:
        return [0, *accumulate(stop - start for _, start, stop in self.parts)]


class _Run(NamedTuple):
    """Rows `start..stop` of a window in a ring, or of one batch that a source has given."""

    window: WindowSpec
    start: int
    stop: int
    array: int = 0  # the window's first, or the batch, in `_GroupRows.arrays`


def _within(runs: list[Any], starts: list[int], start: int, stop: int) -> Iterator[_Run]:
    """Cut rows `start..stop` out of some runs, each of which begins at its row in `starts`."""
    index = bisect_right(starts, start) - 1
    while start < stop:
        window, first, last, *array = runs[index]
        first += start - starts[index]
        last = min(last, first + stop - start)
        yield _Run(window, first, last, *array)
        start, index = start + last - first, index + 1


class _GroupRows:
    """The rows of consecutive batches. Those that were left in a source are read at first use."""

    def __init__(self, task: CollateTask, context: TaskContext, cuts: Cuts) -> None:
        self.task, self.context, self.job, self.cuts = task, context, context.job, cuts
        self.schema = blocks.schema_from_key(task.schema).schema
        self.parts = list(_within(task.parts, task.part_starts, cuts.starts[0], cuts.rows))
        context.enter(COLLATE, self.parts[0].window.origin)
        self.prepared_schema = context.prepared_schema(task.schema)
        self.arrays: list[CArray] = []
        self.sliceable: dict[int, pa.RecordBatch] = {}  # the arrays whose runs need no gather
        self.is_opening = self._is_together = False
        self._runs: list[_Run] = []
        self._starts: list[int] = []

    @property
    def fails_together(self) -> bool:
        """Whether what has just failed was done for all the batches at once."""
        return self.is_opening or self._is_together

    def build(self, made: list[BatchBlock]) -> None:
        """Add the batches to `made`, which keeps those before one that fails."""
        job, cuts = self.job, self.cuts
        # A dictionary's entries depend on the rows that are gathered with it.
        may_share = not (job.pins_batches or self.prepared_schema.layout.has_dictionary)
        build: Build = job.builder.build
        self._is_together = may_share and job.builder.builds_together(self.schema)
        if self._is_together:
            made.append(self._built(build, cuts).holding(cuts, cuts.starts[0]))
            return
        if may_share:
            build = job.builder.build_in_turn(cuts.rows - cuts.starts[0], self.context.writer)
        first, shelf = 0, None
        for number, (start, stop) in enumerate(cuts.bounds()):
            built = self._built(build, one := Cuts([start], stop))
            if built is shelf:
                made.pop()
            elif isinstance(built, Shelf):
                first, shelf = number, built
            else:
                made.append(built.holding(one, None))
                continue
            starts = cuts.starts[first : number + 1]
            made.append(Built(*built).holding(Cuts(starts, stop), starts[0]))

    def runs(self, start: int, stop: int) -> Iterator[_Run]:
        if not self._runs:
            self.is_opening = True
            self._runs = list(self._open())
            lengths = (run.stop - run.start for run in self._runs)
            self._starts = list(accumulate(lengths, initial=self.cuts.starts[0]))
            self.is_opening = False
        return _within(self._runs, self._starts, start, stop)

    @cached_property
    def numbers(self) -> list[int]:
        # pyarrow's own conversion would import pandas, in every worker of every epoch.
        column = _BatchRows(self, self.cuts).view().column(0)
        numbers: list[int] = columns.view(column, np.int64).tolist()
        return numbers

    def positions(self, part: _Run) -> Indices:
        """The positions in an indexed source's epoch of some rows that had no read task."""
        window, rules = part.window, self.job.rules
        number, index, chunk, _ = window.origin
        split = self.job.tables[number][index]
        start, stop = window.first_row + part.start, window.first_row + part.stop
        if not rules.settings.shuffle:
            return np.arange(split.start + start, split.start + stop)
        seed = rules.row_order_seed(number, window.epoch, index, chunk)
        key = "positions", window.number
        return self.context.cached(key, lambda: _shuffled(split.start, split.stop, seed))[
            start:stop
        ]

    def _built(self, build: Build, cuts: Cuts) -> Any:
        context, rows = self.context, _BatchRows(self, cuts)
        context.enter(COLLATE, rows.window.origin)
        try:
            return build(rows, context.writer)
        except Exception as error:
            if not self.is_opening:
                add_note(error, f"It was raised on a batch {rows.describe()}.")
            raise

    def _open(self) -> Iterator[_Run]:
        taken, firsts = self._take_indexed(), dict[int, int]()
        parts = deque(self.parts)
        while parts:
            window = parts[0].window
            if (given := taken.get((window.origin.source, window.epoch))) is not None:
                yield from _next_rows(given, parts.popleft())
            elif not window.blocks:
                yield from self._open_mapped(parts)
            else:
                if window.number not in firsts:
                    firsts[window.number] = len(self.arrays)
                    self.arrays += self._arrays_of(window)
                yield parts.popleft()._replace(array=firsts[window.number])

    def _arrays_of(self, window: WindowSpec) -> list[CArray]:
        ring = self.context.chunks

        def open_all() -> list[CArray]:
            named = (RingBlock(*one) if isinstance(one, tuple) else one for one in window.blocks)
            return [blocks.source_in(ring.view(block)) for block in named]

        if len(window.lengths) == 1 or isinstance(ring, Heap):  # views would pin a heap
            return open_all()
        return self.context.cached(("window", window.number), open_all)

    def _add(self, batch: pa.RecordBatch, window: WindowSpec) -> _Run:
        """Prepare rows that a source has given, and keep them for the gather."""
        prepared, job = self.context.prepare(batch, window.origin), self.job
        number = window.origin.source
        is_mapped = job.sources[number].traits.is_zero_copy and not job.rules.settings.shuffle
        is_taken = len(job.sources) == 1 and not job.needs_read_task(number)  # in the batch's order
        if is_mapped or (is_taken and not self.prepared_schema.layout.has_dictionary):
            self.sliceable[len(self.arrays)] = prepared
        self.arrays.append(blocks.export(prepared))
        return _Run(window, 0, len(prepared), len(self.arrays) - 1)

    def _open_mapped(self, parts: deque[_Run]) -> Iterator[_Run]:
        """Neighbours in a mapped file are read as one, so a batch across them is still a view."""
        window, start, stop, _ = parts.popleft()
        number, first = window.origin.source, window.origin.split
        table, last, rows = self.job.tables[number], first, window.lengths[0]
        while parts and stop == rows:
            other, other_start, other_stop, _ = parts[0]
            is_next = other.origin[:2] == (number, last + 1) and other_start == 0
            if other.blocks or not is_next or table.whole(last + 1) != table.whole(first):
                break
            parts.popleft()
            last, stop, rows = last + 1, rows + other_stop, rows + other.lengths[0]
        sampling = self.job.rules.sampling(number, window.epoch)
        for batch in self.job.sources[number].read(table.join(first, last + 1), sampling):
            if max(start, 0) < min(stop, len(batch)):
                yield self._add(batch[max(start, 0) : stop], window)
            start, stop = start - len(batch), stop - len(batch)
        if stop > 0:
            raise OSError(f"{table[first].file.path} has changed while it was being read.")

    def _take_indexed(self) -> dict[tuple[int, int], deque[_Run]]:
        """Ask each source that has no read task for all its rows at once, by source and epoch."""
        wanted: dict[tuple[int, int], list[_Run]] = defaultdict(list)
        for part in self.parts:
            number = part.window.origin.source
            if not (part.window.blocks or self.job.needs_read_task(number)):
                wanted[number, part.window.epoch].append(part)
        taken = {}
        for key, parts in wanted.items():
            window = parts[0].window
            self.context.enter(READ, window.origin)
            batches = [batch for batch in self._read_indexed(*key, parts) if len(batch)]
            asked, given = sum(part.stop - part.start for part in parts), sum(map(len, batches))
            if given != asked:
                cause = f"its reader gave {given:,} rows for {asked:,} indices"
                remedy = "A reader may leave out only the rows that it reports as damaged."
                raise ReadError(self.job.sources[key[0]].name, cause, remedy=remedy)
            taken[key] = deque(self._add(batch, window) for batch in batches)
            self.context.enter(COLLATE, window.origin)
        return taken

    def _read_indexed(self, number: int, epoch: int, parts: list[_Run]) -> Iterator[pa.RecordBatch]:
        source, sampling = self.job.sources[number], self.job.rules.sampling(number, epoch)
        assert isinstance(source, IndexedSource)
        if self.job.rules.settings.shuffle:
            yield from source.take(np.concatenate(list(map(self.positions, parts))), sampling)
            return
        ranges: list[list[int]] = []  # neighbours are joined, as a run of rows may be a view
        for window, start, stop, _ in parts:
            first = self.job.tables[number][window.origin.split].start + window.first_row
            if ranges and ranges[-1][1] == first + start:
                ranges[-1][1] = first + stop
            else:
                ranges.append([first + start, first + stop])
        for start, stop in ranges:
            yield from source.read(replace(source.splits[0], start=start, stop=stop), sampling)


def _next_rows(given: deque[_Run], part: _Run) -> Iterator[_Run]:
    """Use up as many of the rows that a source has given as a part has."""
    rows = part.stop - part.start
    while rows:
        _, start, stop, array = run = given.popleft()
        if stop - start > rows:
            stop = start + rows
            given.appendleft(run._replace(start=stop))
        yield _Run(part.window, start, stop, array)
        rows -= stop - start


def _shuffled(start: int, stop: int, seed: int) -> Indices:
    """A range of positions, in the order that a read task would give a chunk of their rows."""
    batch = pa.record_batch([int64_array(np.arange(start, stop))], ["position"])
    arrays = [blocks.export(batch)]
    rows = blocks.all_rows(arrays)
    rows.shuffle(seed, 0)
    gather = Gather(blocks.wire_schema(batch.schema).layout, arrays, rows)
    _, values = blocks.copied(gather, batch.schema).column(0).buffers()
    return np.frombuffer(values, np.int64, stop - start)


class _BatchRows:
    """What a builder is given: the `PreparedRows` of one batch, or of several built together."""

    def __init__(self, group: _GroupRows, cuts: Cuts) -> None:
        self._group, self._cuts, self._job = group, cuts, group.job
        self._start, task = cuts.starts[0], group.task
        self.schema, self.prepared_schema = group.schema, group.prepared_schema
        self.window = task.parts[bisect_right(task.part_starts, self._start) - 1][0]

    @property
    def seed(self) -> int:
        return self._group.task.seed_at("transform", self._start)

    @property
    def shares_draws(self) -> bool:
        return self._job.rules.shares_draws

    @property
    def provenance(self) -> Provenance:
        job, origin = self._job, self.window.origin
        path = job.tables[origin.source].path(origin.split)
        return Provenance(f"{path} or nearby", all(s.traits.skips_damage for s in job.sources))

    def describe(self) -> str:
        """Words for all the places that the rows came from, as any row may be at fault."""
        job, places = self._job, []
        for (number, epoch), parts in self._parts().items():
            source = job.sources[number]
            if isinstance(source, IndexedSource) and not job.needs_read_task(number):
                places.append(source.describe_rows(self._indices(source, parts)))
            elif any(len(part.window.lengths) > 1 for part in parts):
                places.append(f"a window of chunks of {source.describe_all()}")
            else:
                places += [part.window.origin.describe(job, epoch) for part in parts]
        rows = self._cuts.rows - self._start
        return f"of {rows:,} rows, from {' and '.join(dict.fromkeys(places))}"

    def _parts(self) -> dict[tuple[int, int], list[_Run]]:
        """The rows' parts, by source and epoch."""
        task, parts = self._group.task, defaultdict(list)
        for part in _within(task.parts, task.part_starts, self._start, self._cuts.rows):
            parts[part.window.origin.source, part.window.epoch].append(part)
        return parts

    def _indices(self, source: IndexedSource, parts: list[_Run]) -> Indices:
        """The numbers in their source of some rows of one epoch that had no read task."""
        window = parts[0].window
        sampling = self._job.rules.sampling(window.origin.source, window.epoch)
        positions = np.concatenate(list(map(self._group.positions, parts)))
        return sampling.rows_at(source.sampler, positions)

    def calling_user(self) -> AbstractContextManager[None]:
        return self

    def __enter__(self) -> None:
        self._group.context.enter(STAGES.index(self._job.builder.user_stage), self.window.origin)

    def __exit__(self, raised: object, *_: object) -> None:
        if raised is None:  # a worker that exits is reported in the stage that it was in
            self._group.context.enter(COLLATE, self.window.origin)

    def numbers(self) -> list[int]:
        first = self._group.cuts.starts[0]
        return self._group.numbers[self._start - first : self._cuts.rows - first]

    def view(self) -> pa.RecordBatch:
        first, *others = self._group.runs(self._start, self._cuts.rows)
        if not others and first.array in self._group.sliceable:
            return self._group.sliceable[first.array].slice(first.start, first.stop - first.start)
        return blocks.copied(self._gather(), self.prepared_schema.schema)

    def write(self, allocator: Allocator) -> Block:
        block, _ = blocks.write(self._gather(), allocator)
        return block

    def place(self, allocator: Allocator) -> tuple[Block, pa.RecordBatch]:
        job, source = self._job, self._job.sources[0]
        if source.traits.fills_blocks and len(job.sources) == 1 and not job.needs_read_task(0):
            return self._filled(allocator)
        block, data = blocks.write(self._gather(), allocator)
        return block, blocks.as_batch(blocks.source_in(data), self.prepared_schema.schema)

    def _filled(self, allocator: Allocator) -> tuple[Block, pa.RecordBatch]:
        """Have the source write each row once, straight into the batch's block."""
        group, source = self._group, self._job.source
        assert isinstance(source, IndexedSource)
        indices = [self._indices(source, parts) for parts in self._parts().values()]
        size = (self._cuts.rows - self._start) * source.reader.row_bytes()
        block, data = allocator.take(size)
        try:
            batch = source.reader.fill_rows(np.concatenate(indices), data[:size])
            return block, group.context.prepare(batch, self.window.origin)
        except BaseException:
            allocator.free(block)
            raise

    def _gather(self) -> Gather:
        rows = Rows()
        if self._job.rules.settings.shuffle and len(self._job.sources) > 1:
            for start, stop in self._cuts.bounds():  # each batch's sources are mixed within it
                self._add(rows, start, stop)
                rows.shuffle(self._group.task.seed_at("mix", start), start - self._start)
        else:
            self._add(rows, self._start, self._cuts.rows)
        return Gather(self.prepared_schema.layout, self._group.arrays, rows)

    def _add(self, rows: Rows, start: int, stop: int) -> None:
        for window, first, last, array in self._group.runs(start, stop):
            if window.arranged is not None:
                place, chosen = window.arranged
                wanted = chosen[first - place : last - place].copy()  # it may be read-only
                rows.add_chosen(array, window.lengths, wanted)
            elif window.seed is None:
                rows.add(array, first, last - first)
            else:
                rows.add_interleaved(window.seed, array, window.lengths, first, last)
