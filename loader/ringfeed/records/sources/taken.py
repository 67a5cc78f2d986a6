"""The first rows of a source, after its steps, as a source of their own.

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
from ringfeed_readers.places import Choice, Mask, Places
from ringfeed_readers.reader import Reader, Split
from ringfeed_readers.scan import Scan

from ...job import Feed, Job
from ...memory.arrow_blocks import joined
from ...steps.functions import generators_kept
from ...steps.parts import ChoiceOfRows

_MOST_RECORDS = 1 << 31  # in a chunk

_Chunk: TypeAlias = Callable[[Scan], list[pa.RecordBatch]]  # decodes one, as often as it is called


class TakenReader(Reader):
    def __init__(
        self, feed: Feed, schema: pa.Schema, rows: int, later: Choice | None = None
    ) -> None:
        """Of those rows, it gives what the steps make of the records that `later` keeps."""
        super().__init__(replace(feed.scan.source, columns=None, types={}, numbers_rows=False))
        self.feed, self.wanted, self.later = feed, rows, later
        self._schema, self._job = schema, Job.in_file_order(feed)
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
        """Gives how many rows are missing."""
        table, left = self._job.table, self.wanted
        for index in range(len(table)):
            if not left:
                break
            counts = self.feed.scan.count(table[index]) if self.feed.keeps_rows else None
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
            yield lambda scan: list(scan.read(split))
            return
        for content in self.feed.scan.chunks(split):
            yield partial(_decoded, content, split)

    def _made(
        self, chunk: _Chunk, index: int, number: int, choice: Choice | None
    ) -> pa.RecordBatch:
        scan, batches = self.feed.scan, []
        if choice is not None:
            scan = replace(scan, choice=_Both(scan.choice, copy(choice)))
        with skipping(self.source.skip_errors) as skipped:
            batches = [batch for batch in chunk(scan) if len(batch)]
        for error in skipped:
            damaged(error)
        if batches:
            batch = batches[0] if len(batches) == 1 else joined(batches, batches[0].schema)
            seed = self._job.rules.chunk_seed(0, 0, index, number)
            if len(batch := self.feed.apply_steps(batch, seed, shuffle=False)):
                return batch
        return joined([], self._schema)

    def _last(self, made: Callable[[Choice | None], pa.RecordBatch]) -> list[pa.RecordBatch]:
        """With a later choice, a search tells which records gave the chunk's first rows."""
        if self.later is None:
            return [made(None)[: self._last_rows]]

        def rows_of_first(records: int) -> int:
            return len(made(_Records(0, records)))

        with skipping(self.source.skip_errors):
            most = 1
            while rows_of_first(most) < self._last_rows and most < _MOST_RECORDS:
                most *= 2
            whole = bisect_left(range(most), self._last_rows, most // 2, key=rows_of_first) - 1
            missing = self._last_rows - rows_of_first(whole)
        last = made(_Records(whole, whole + 1, self.later))
        return [made(_Records(0, whole, self.later)), last[:missing]]


def _decoded(content: object, split: Split, scan: Scan) -> list[pa.RecordBatch]:
    return [scan.decode(content, split)]


@dataclass
class _Both(ChoiceOfRows):
    first: Choice | None
    second: Choice

    def keeps(self, places: Places) -> Mask:
        mask = self.second.keeps(places)
        return mask if self.first is None else mask & self.first.keeps(places)


@dataclass
class _Records(ChoiceOfRows):
    """Those from number `start` to `stop` of all that it is asked about, if `also` keeps them."""

    start: int
    stop: int
    also: Choice | None = None
    seen: int = 0

    def keeps(self, places: Places) -> Mask:
        numbers = np.arange(self.seen, self.seen + len(places.offsets))
        self.seen += len(numbers)
        mask = (numbers >= self.start) & (numbers < self.stop)
        return mask if self.also is None else mask & self.also.keeps(places)
