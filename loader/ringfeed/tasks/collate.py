"""The task that turns rows of windows into batches: gather, transform, and lay out tensors."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa

from .._gather import CArray, Gather, Rows
from ..memory import arrow_blocks as blocks
from ..memory.arrow_blocks import Field
from ..memory.ring import Block, Heap
from ..steps.functions import derive
from ..tensors.specs import arrays_of
from .context import COLLATE, TRANSFORM, Failure, Origin, Workbench


class WindowSpec(NamedTuple):
    """What a worker needs to take rows from a window."""

    number: int
    origin: Origin  # of its first chunk
    seed: int | None  # None for one chunk, in order
    blocks: list[Block]  # none for a chunk that was left in its mapped file
    lengths: list[int]


class Parcel(NamedTuple):
    """A block that holds one batch or, if `rows` is set, several to be cut apart."""

    block: Block
    content: bytes | dict[str, Field]  # a schema, or tensors
    rows: int | None


@dataclass
class CollateTask:
    """Its rows are those of `parts`, one after another. Of them, it makes `ranges` into batches."""

    windows: list[WindowSpec]
    parts: list[tuple[int, int, int]]  # window, start, stop
    ranges: list[tuple[int, int]]
    schema: bytes
    seed: int
    first_batch: int  # the number of the batch that starts at row 0

    def run(self, bench: Workbench) -> list[Parcel | Failure]:
        parcels: list[Parcel | Failure] = []
        try:
            bench.enter(COLLATE, self.windows[0].origin)
            parcels.extend(_Collation(self, bench).parcels())
        except Exception as error:
            parcels.append(Failure(error))
        return parcels


class _Stretch(NamedTuple):
    source: int  # the window's first, in `_Collation.sources`
    window: WindowSpec
    start: int
    stop: int


class _Collation:
    def __init__(self, task: CollateTask, bench: Workbench) -> None:
        self.task, self.bench, self.job = task, bench, bench.job
        self.schema = blocks.form_named(task.schema).schema
        self.form = bench.stored_form(task.schema)
        self.sources: list[CArray] = []
        self.mapped: dict[int, pa.RecordBatch] = {}
        self.stretches = list(self._stretches())
        self.starts = [0, *accumulate(s.stop - s.start for s in self.stretches)]

    def parcels(self) -> Iterator[Parcel]:
        job, size = self.job, self.job.batch_size
        # A dictionary's entries depend on the rows gathered with it, so those go batch by batch.
        together = not (job.transform or job.one_block_per_batch or self.form.layout.has_dictionary)
        together = together and (job.tensors is None or job.tensors.is_rowwise(self.schema))
        for start, stop in self.task.ranges:
            if together:
                yield self._gathered(start, stop)._replace(rows=stop - start)
                continue
            for at in range(start, stop, size):
                make = self._transformed if job.transform else self._gathered
                yield make(at, min(at + size, stop))

    def _stretches(self) -> Iterator[_Stretch]:
        firsts: dict[int, int] = {}
        parts = self.task.parts
        at = 0
        while at < len(parts):
            slot, start, stop = parts[at]
            window = self.task.windows[slot]
            at += 1
            if window.blocks:
                if slot not in firsts:
                    firsts[slot] = len(self.sources)
                    self.sources += self._sources_of(window)
                yield _Stretch(firsts[slot], window, start, stop)
                continue
            # Neighbours in a mapped file are read as one, so a batch across them is still a view.
            feed, first = window.origin[:2]
            table, last, rows = self.job.feeds[feed].table, first, window.lengths[0]
            while at < len(parts) and stop == rows and parts[at][1] == 0:
                other = self.task.windows[parts[at][0]]
                if other.blocks or other.origin[:2] != (feed, last + 1):
                    break
                if table.whole(last + 1) != table.whole(first):
                    break
                last, stop, rows = last + 1, rows + parts[at][2], rows + other.lengths[0]
                at += 1
            for batch in self.job.feeds[feed].scan.read(table.join(first, last + 1)):
                if max(start, 0) < min(stop, len(batch)):
                    part = self.job.as_stored(batch[max(start, 0) : stop])
                    self.mapped[len(self.sources)] = part
                    yield _Stretch(len(self.sources), window, 0, len(part))
                    self.sources.append(blocks.export(part))
                start, stop = start - len(batch), stop - len(batch)
            if stop > 0:
                raise OSError(f"{table[first].file.path} has changed while it was being read.")

    def _sources_of(self, window: WindowSpec) -> list[CArray]:
        def open_all() -> list[CArray]:
            return [blocks.source_in(self.bench.chunks.view(block)) for block in window.blocks]

        if len(window.blocks) == 1 or isinstance(self.bench.chunks, Heap):  # views would pin a heap
            return open_all()
        sources: list[CArray] = self.bench.cached(("window", window.number), open_all)
        return sources

    def _within(self, start: int, stop: int) -> Iterator[_Stretch]:
        index = bisect_right(self.starts, start) - 1
        while start < stop:
            source, window, first, last = self.stretches[index]
            first += start - self.starts[index]
            last = min(last, first + stop - start)
            yield _Stretch(source, window, first, last)
            start, index = start + last - first, index + 1

    def _plan(self, start: int, stop: int) -> Gather:
        rows = Rows()
        mixed = self.job.shuffle and len(self.job.feeds) > 1
        step = self.job.batch_size if mixed else stop - start
        for at in range(start, stop, step):
            for source, window, first, last in self._within(at, min(at + step, stop)):
                if window.seed is None:
                    rows.add(source, first, last - first)
                else:
                    rows.add_interleaved(window.seed, source, window.lengths, first, last)
            if mixed:
                rows.shuffle(self._seed("mix", at), at - start)
        return Gather(self.form.layout, self.sources, rows)

    def _seed(self, purpose: str, row: int) -> int:
        return derive(self.task.seed, purpose, self.task.first_batch + row // self.job.batch_size)

    def _gathered(self, start: int, stop: int) -> Parcel:
        ring, tensors = self.bench.batches, self.job.tensors
        block, data = blocks.write(self._plan(start, stop), ring)
        if tensors is None:
            return Parcel(block, self.form.key, None)
        batch = blocks.as_batch(blocks.source_in(data), self.form.schema)
        arrays = tensors.finish(batch, self.schema)
        if (fields := blocks.fields_within(arrays, data)) is not None:
            return Parcel(block, fields, None)
        parcel = Parcel(*blocks.write_arrays(arrays, ring), None)
        ring.free(block)
        return parcel

    def _transformed(self, start: int, stop: int) -> Parcel:
        assert self.job.transform is not None
        first, *others = self._within(start, stop)
        if not others and first.source in self.mapped:
            batch = self.mapped[first.source][first.start : first.stop]
        else:
            data = blocks.write(self._plan(start, stop), Heap())[1]
            batch = blocks.as_batch(blocks.source_in(data), self.form.schema)
        outputs, ring = self.bench.outputs, self.bench.batches
        self.bench.enter(TRANSFORM, first.window.origin)
        with outputs.offered() if outputs else nullcontext():
            result = self.job.transform(batch, self._seed("transform", start))
        self.bench.enter(COLLATE, first.window.origin)
        result = self._delivered(result)
        if isinstance(result, dict):
            block, fields = outputs.write(result) if outputs else blocks.write_arrays(result, ring)
            return Parcel(block, fields, None)
        form = blocks.form_of(result.schema)
        return Parcel(blocks.write(blocks.plan_copy([result], form), ring)[0], form.key, None)

    def _delivered(self, result: Any) -> Any:
        """A transform's result as a RecordBatch, or as a new dict of arrays."""
        job = self.job
        if isinstance(result, pa.Table):
            result = blocks.joined(result.to_batches(), result.schema)
        if isinstance(result, Mapping):
            if job.tensors is not None and not job.tensors_unless_dict:
                raise TypeError(
                    "The transform returned a dict, which is delivered as it is. "
                    "Leave out tensors=, or return a RecordBatch."
                )
            return arrays_of({k: v for k, v in result.items() if k not in job.hidden})
        if not isinstance(result, pa.RecordBatch):
            raise TypeError(
                "A transform must return a RecordBatch or a dict of arrays, "
                f"not {type(result).__name__}."
            )
        if job.tensors is None:
            return job.visible(result)
        return job.tensors.finish(job.tensors.prepare(result), result.schema)
