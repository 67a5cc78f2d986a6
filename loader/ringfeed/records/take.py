"""`take`: the first rows of a source, after its steps, as a source of their own.

It reads that source's chunks as an unshuffled first epoch does, whatever comes after it. So the
steps always give the same rows, and the chunk in which they reach the number is found once.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import damaged, skipping
from ringfeed_readers.memory import Mask
from ringfeed_readers.places import Choice, Places, both
from ringfeed_readers.reader import Reader, Split
from ringfeed_readers.scan import Scan

from ..job import Job
from ..runtime.blocks import joined
from ..runtime.functions import generators_kept
from ..source import Source
from .split import GatheringChoice

_MOST_RECORDS = 1 << 31  # in a chunk

_Chunk: TypeAlias = Callable[[Scan], list[pa.RecordBatch]]  # decodes one, as often as it is called


@dataclass(frozen=True, kw_only=True)
class TakenSource(Source):
    taken: "_TakenReader"

    @classmethod
    def of(cls, source: Source, schema: pa.Schema, rows: int) -> Source:
        """The first rows of a source whose steps give this schema. Finding them reads it."""
        reader = _TakenReader(source, schema, rows)
        scan = Scan(source.scan.format, reader, source.scan.options, schema)
        source = replace(source, steps=(), row_sizes=None, narrowed_by=tuple(source.step_names))
        return cls(scan=scan, splits=scan.splits(), taken=reader, **source.settings())

    def listed_rows(self) -> int | None:
        return self.taken.rows if self.keeps_rows and self.taken.later is None else None

    def only(self, choice: Choice, *, keeps_few: bool) -> Source:
        taken, inner = self.taken, self.taken.inner
        if isinstance(inner, TakenSource):
            raise ValueError("split can't follow two takes. Pass by=, or put a cache before it.")
        inner = inner.with_scan(inner.scan.telling_places())
        reader = _TakenReader(inner, taken.schema(), taken.wanted, both(taken.later, choice))
        return replace(self, taken=reader).with_scan(replace(self.scan, reader=reader))


class _TakenReader(Reader):
    def __init__(
        self, inner: Source, schema: pa.Schema, rows: int, later: Choice | None = None
    ) -> None:
        """With a `later` choice, it gives only the rows that come of the records that one keeps."""
        super().__init__(replace(inner.scan.source, columns=None, types={}, numbers_rows=False))
        self.inner, self.wanted, self.later = inner, rows, later
        self._schema, self._job = schema, Job.in_file_order(inner)
        self._sizes: list[int] = []  # of each split that has any of the rows
        self._last_chunk, self._last_rows = -1, 0  # of the last one, unless it is taken whole
        with generators_kept():
            self.rows = rows - self._find_end()

    def schema(self) -> pa.Schema:
        return self._schema

    def splits(self) -> list[Split]:
        table = self._job.table
        return [Split(table[n].file, n, n + 1, size) for n, size in enumerate(self._sizes)]

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        is_last = split.stop == len(self._sizes)
        for number, chunk in enumerate(self._chunks(split.start)):
            made = partial(self._made, chunk, split.start, number)
            if is_last and number == self._last_chunk:
                yield from self._last(made)
                return
            yield made(self.later)

    def _find_end(self) -> int:
        """Find the chunk in which the rows reach their number, and return how many are missing."""
        table, left = self._job.table, self.wanted
        for index in range(len(table)):
            if not left:
                break
            counts = self.inner.count(table[index])
            if counts is not None and sum(counts) < left:
                self._sizes.append(table[index].size)
                left -= sum(counts)
                continue
            self._sizes.append(1)
            with skipping(self.source.skip_errors):  # damage is counted in each pass
                for number, chunk in enumerate(self._chunks(index)):
                    batch = self._made(chunk, index, number, None)
                    rows = min(left, len(batch))
                    self._sizes[-1] += batch.get_total_buffer_size() * rows // max(len(batch), 1)
                    left -= rows
                    if not left:
                        self._last_chunk, self._last_rows = number, rows
                        break
        return left

    def _chunks(self, index: int) -> Iterator[_Chunk]:
        split = self._job.table[index]
        if split.divisible:
            sampling = self._job.rules.sampling(0, 0)
            yield lambda scan: list(replace(self.inner, scan=scan).read(split, sampling))
            return
        for content in self.inner.scan.chunks(split):
            yield partial(_decoded, content, split)

    def _made(
        self, chunk: _Chunk, index: int, number: int, choice: Choice | None
    ) -> pa.RecordBatch:
        scan, batches = self.inner.scan, []
        if choice is not None:
            scan = replace(scan, choice=both(scan.choice, copy(choice)))
        with skipping(self.source.skip_errors) as skipped:
            batches = [batch for batch in chunk(scan) if len(batch)]
        for error in skipped:
            damaged(error)
        if batches:
            batch = batches[0] if len(batches) == 1 else joined(batches, batches[0].schema)
            seed = self._job.rules.chunk_seed(0, 0, index, number)
            if len(batch := self.inner.apply_steps(batch, seed, shuffle=False)):
                return batch
        return joined([], self._schema)

    def _last(self, made: Callable[[Choice | None], pa.RecordBatch]) -> list[pa.RecordBatch]:
        """With a later choice, a search tells which records gave the chunk's first rows."""
        if self.later is None:
            return [made(None)[: self._last_rows]]

        def rows_of_first(records: int) -> int:
            return len(made(_RecordRange(0, records)))

        with skipping(self.source.skip_errors):
            most = 1
            while rows_of_first(most) < self._last_rows and most < _MOST_RECORDS:
                most *= 2
            whole = bisect_left(range(most), self._last_rows, most // 2, key=rows_of_first) - 1
            missing = self._last_rows - rows_of_first(whole)
        last = made(_RecordRange(whole, whole + 1, self.later))
        return [made(_RecordRange(0, whole, self.later)), last[:missing]]


def _decoded(content: object, split: Split, scan: Scan) -> list[pa.RecordBatch]:
    return [scan.decode(content, split)]


@dataclass
class _RecordRange(GatheringChoice):
    """Keeps records `start..stop` of all that it is asked about, if `also` keeps them too."""

    start: int
    stop: int
    also: Choice | None = None
    seen: int = 0

    def keeps(self, places: Places) -> Mask:
        numbers = np.arange(self.seen, self.seen + len(places.offsets))
        self.seen += len(numbers)
        mask = (numbers >= self.start) & (numbers < self.stop)
        return mask if self.also is None else mask & self.also.keeps(places)
