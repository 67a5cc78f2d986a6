"""Where rows are in their files: the columns `__file__` and `__offset__`, and choosing by them."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from .errors import skipping
from .files.file import File
from .folder import Folder
from .indexed import IndexedReader, Indices
from .reader import Reader, Split

FILE, OFFSET = "__file__", "__offset__"
PLACE_TYPES = {FILE: pa.large_string(), OFFSET: pa.int64()}
_ROW = "__ringfeed_row__"  # a reader's last column, under `Source.numbers_rows`

Mask: TypeAlias = npt.NDArray[np.bool_]


class Places(NamedTuple):
    """Of some rows."""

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
    """Which rows are read, by their places."""

    def keeps(self, places: Places) -> Mask: ...

    def kept(self, batch: pa.RecordBatch, mask: Mask) -> pa.RecordBatch:
        """The rows where a mask is true. pyarrow can't filter every type."""


class NumberingReader(Reader):
    """Under `Source.numbers_rows`, each of its batches is `numbered`."""


class PlacedReader(IndexedReader):
    """It knows which of its files a row is in."""

    @abstractmethod
    def places(self, indices: Indices) -> Places: ...


class Renumbered(NumberingReader):
    """Any other reader. Only counting tells a row's number, so a file is read from its start."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(replace(reader.source, numbers_rows=True))
        self.reader = reader
        by_file = groupby(reader.splits(), lambda split: split.file)
        self._files = [list(splits) for _, splits in by_file]

    def schema(self) -> pa.Schema:
        return self.reader.schema()

    def splits(self) -> list[Split]:
        return [
            Split(splits[0].file, number, number + 1, sum(split.size for split in splits))
            for number, splits in enumerate(self._files)
        ]

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        parts = (self.reader.read(own, schema) for own in self._files[split.start])
        return counted(batch for batches in parts for batch in batches)

    def open_bytes(self, *, fetching: bool) -> int:
        return self.reader.open_bytes(fetching=fetching)


def int64_array(values: Indices) -> pa.Array:
    """From its buffer, as `pa.array` would make each worker import pandas."""
    data = pa.py_buffer(np.ascontiguousarray(values, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(values), [None, data])


def with_numbers(batch: pa.RecordBatch, numbers: Indices) -> pa.RecordBatch:
    return batch.append_column(_ROW, int64_array(numbers))


def numbered(batch: pa.RecordBatch, first: int) -> pa.RecordBatch:
    """With the number in its file of each row, from `first` on."""
    return with_numbers(batch, np.arange(first, first + len(batch)))


def counted(batches: Iterable[pa.RecordBatch], first: int = 0) -> Iterator[pa.RecordBatch]:
    """Consecutive batches, each `numbered`."""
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


def places_of(reader: IndexedReader, indices: Indices) -> Places:
    if isinstance(reader, PlacedReader):
        return reader.places(indices)
    files = reader.source.files
    return Places.within(files[0].path if len(files) == 1 else None, indices)


def common_folder(files: Sequence[File]) -> str:
    """What all their paths begin with, up to a slash.

    >>> common_folder([File("s3://data/day=1/a.csv", 1), File("s3://data/day=2/a.csv", 1)])
    's3://data/'
    """
    paths = [file.path for file in files]
    if files and isinstance(folder := files[0], Folder):
        import pyarrow.compute as pc

        ends = pc.min_max(folder.entries.column("name")).as_py().values()
        paths = [folder.path_of(name) for name in ends]
    start = os.path.commonprefix(paths)  # noqa: RUF071  (they may be URIs)
    return start[: start.rfind("/") + 1]
