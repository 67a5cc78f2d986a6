"""Where rows are in their files: the columns `__file__` and `__offset__`, and choosing by them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from .arrays import Indices, Mask, int64_array
from .errors import skipping

FILE, OFFSET = "__file__", "__offset__"
PLACE_TYPES = {FILE: pa.large_string(), OFFSET: pa.int64()}
_ROW = "__ringfeed_row__"  # a reader's last column, under `Source.numbers_rows`


class Places(NamedTuple):
    """The file and offset that each row of a chunk came from."""

    paths: Sequence[str | None]  # None where they are in no file
    owners: Indices  # for each row, its file's place in `paths`
    offsets: Indices

    @classmethod
    def within(cls, path: str | None, offsets: Indices) -> "Places":
        return cls([path], np.zeros(len(offsets), np.int64), offsets)

    def only(self, rows: Mask | Indices) -> "Places":
        return Places(self.paths, self.owners[rows], self.offsets[rows])

    def column(self, name: str) -> pa.Array:
        if name == OFFSET:
            return int64_array(self.offsets)
        texts = [
            path and os.fsencode(path).decode(errors="backslashreplace") for path in self.paths
        ]
        return pa.array(texts, PLACE_TYPES[FILE]).take(int64_array(self.owners))


class Choice(Protocol):
    """Decides from their places which rows are read."""

    def keeps(self, places: Places) -> Mask: ...

    def kept(self, batch: pa.RecordBatch, mask: Mask) -> pa.RecordBatch:
        """The rows where a mask is true. pyarrow can't filter every type."""


class _Both(NamedTuple):
    first: Choice
    second: Choice

    def keeps(self, places: Places) -> Mask:
        return self.first.keeps(places) & self.second.keeps(places)

    def kept(self, batch: pa.RecordBatch, mask: Mask) -> pa.RecordBatch:
        return self.second.kept(batch, mask)


def both(earlier: Choice | None, later: Choice) -> Choice:
    """A choice of the rows that two choices keep."""
    return later if earlier is None else _Both(earlier, later)


def with_numbers(batch: pa.RecordBatch, numbers: Indices) -> pa.RecordBatch:
    return batch.append_column(_ROW, int64_array(numbers))


def numbered(batch: pa.RecordBatch, first: int) -> pa.RecordBatch:
    """Add a column with the number that each row has in its file, from `first` on."""
    return with_numbers(batch, np.arange(first, first + len(batch)))


def counted(batches: Iterable[pa.RecordBatch], first: int = 0) -> Iterator[pa.RecordBatch]:
    """Number the rows of consecutive batches."""
    for batch in batches:
        yield numbered(batch, first)
        first += len(batch)


def without_numbers(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, Indices]:
    last = batch.num_columns - 1
    if last < 0 or batch.schema.field(last).name != _ROW:
        raise TypeError("This reader changes a built-in one's batches, so they have no places.")
    return batch.select(range(last)), batch.column(last).to_numpy()


def survivors(rows: int, records: int, read: Callable[[int, int], int]) -> Indices:
    """For each of the `rows` that some records gave, the number of its record.

    Damaged and blank ones give none. `read` tells how many rows a range of them gives.

    >>> survivors(3, 4, lambda start, stop: len({0, 1, 3} & {*range(start, stop)})).tolist()
    [0, 1, 3]
    """

    def search(start: int, stop: int, rows: int) -> Indices:
        if rows == stop - start:
            return np.arange(start, stop)
        if rows <= 0 or stop - start == 1:
            return np.full(max(rows, 0), start)
        middle, first = (start + stop) // 2, 0
        with skipping(True):  # the damage has been reported
            first = read(start, middle)
        return np.concatenate([search(start, middle, first), search(middle, stop, rows - first)])

    return search(0, records, rows)
