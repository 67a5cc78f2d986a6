"""A format whose rows can be fetched by number, so that a shuffle of it needs no window."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Protocol, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from .memory import Bytes, allocate
from .reader import Reader, Split

Indices: TypeAlias = npt.NDArray[np.int64]


class IndexedReader(Reader):
    """It has a length, and gives any of its rows. A shuffle of it is uniform over all of them.

    >>> class Squares(IndexedReader):
    ...     def schema(self):
    ...         return pa.schema({"square": pa.int64()})
    ...     def __len__(self):
    ...         return 1000
    ...     def take(self, indices):
    ...         return pa.record_batch({"square": indices**2})
    """

    @abstractmethod
    def __len__(self) -> int:
        """The rows in all the files."""

    @abstractmethod
    def take(self, indices: Indices) -> pa.RecordBatch:
        """Those rows, in that order, less any that it has reported as `damaged`."""

    def row_bytes(self) -> int:
        """About the bytes of a row, which decide how many are taken at a time."""
        return sum(file.size or 0 for file in self.source.files) // max(len(self), 1)

    def identity(self) -> str | None:
        """What a saved state knows the rows by, if the files' names and sizes don't tell."""
        return None

    def splits(self) -> list[Split]:
        """One range of positions. The caller cuts it, and maps positions to rows."""
        if not (rows := len(self)):
            return []
        size = rows * max(self.row_bytes(), 1)
        return [Split(self.source.files[0], 0, rows, size, divisible=True)]

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        yield self.take(np.arange(split.start, split.stop, dtype=np.int64))

    def count(self, split: Split) -> list[int]:
        return [split.stop - split.start]


class Subset(Protocol):
    """Some of an indexed source's rows, in their order."""

    def __len__(self) -> int: ...

    def rows_at(self, positions: Indices) -> Indices: ...


class FillingReader(IndexedReader):
    """Its rows are of one size, and it can write them where it is told to, as into a batch."""

    @abstractmethod
    def fill(self, indices: Indices, data: Bytes) -> pa.RecordBatch:
        """All of those rows, as a view of `data`, which has `row_bytes` for each."""

    def take(self, indices: Indices) -> pa.RecordBatch:
        return self.fill(indices, allocate(len(indices) * self.row_bytes()))


class ViewingReader(IndexedReader):
    """A run of its rows is a view, and far cheaper than `take`. So `shuffle=True` uses windows."""
