"""The columns that tell where a row is, and choosing rows by their places.

`__file__` and `__offset__` give a row's place. Hive's `key=value` folders give partition keys.
"""

import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from .errors import ReadError, skipping
from .io.file import File
from .memory import Indices, Mask, int64_array

FILE, OFFSET = "__file__", "__offset__"
PLACE_TYPES = {FILE: pa.large_string(), OFFSET: pa.int64()}
_ROW = "__ringfeed_row__"  # a reader's last column, under `Source.numbers_rows`

_KEY = re.compile(r"([^=]+)=(.*)", re.DOTALL)
_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")  # only what prints back as it was written


class Places(NamedTuple):
    """The file and offset that each row of a chunk came from."""

    paths: Sequence[str | None]  # None for rows that are in no file
    owners: Indices  # for each row, the index of its file in `paths`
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

    Damaged and blank records give no row. `read` tells how many rows a range of records gives.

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


def keys_of(path: str, root: str | None, *, above: bool) -> tuple[tuple[str, str | None], ...]:
    """The partition keys in the folders of `path` below `root`, the folder that was searched.

    With `above`, the unbroken run of `key=value` folders that ends at `root` counts too.

    >>> keys_of("/lr=3/logs/year=2024/city=S%C3%A3o/a.parquet", "/lr=3/logs/year=2024", above=True)
    (('year', '2024'), ('city', 'São'))
    """
    if "=" not in path:
        return ()
    folders = path.replace(os.sep, "/").split("/")[:-1]
    if root is None:
        start = len(folders)
    elif root:
        start = len(root.rstrip("/").split("/"))
    else:
        start = 0
    while above and start and _KEY.fullmatch(folders[start - 1]):
        start -= 1
    keys: dict[str, str | None] = {}
    for key in filter(None, map(_KEY.fullmatch, folders[start:])):
        try:
            name, value = (unquote(text, errors="strict") for text in key.groups())
            (name + value).encode()
        except UnicodeError:
            cause = f"the partition folder {key[0]!r} is not UTF-8"
            raise ReadError(path, cause, remedy="Rename it.") from None
        keys[name] = None if value == _NULL else value
    return tuple(keys.items())


def key_types(files: Iterable[File]) -> dict[str, pa.DataType]:
    """Each key's type: int64 if every value is written as one, and string otherwise."""
    types: dict[str, pa.DataType] = {}
    for name, text in dict.fromkeys(key for file in files for key in file.keys):
        types.setdefault(name, pa.int64())
        if text is not None and not (_INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63):
            types[name] = pa.string()
    return types


class PartitionKeys:
    """Adds partition columns to batches. It keeps each key's value as a typed array of one."""

    def __init__(self, files: Iterable[File], schema: pa.Schema) -> None:
        self._values: dict[tuple[str, str | None], pa.Array] = {}
        types = {field.name: field.type for field in schema}
        for (name, text), path in {key: file.path for file in files for key in file.keys}.items():
            if name in types and text is not None:
                try:
                    self._values[name, text] = _parse(text, types[name])
                except pa.ArrowException:
                    cause = f'column "{name}" is {types[name]}, but its folder says {text!r}'
                    remedy = f'Pass schema={{"{name}": pa.string()}}.'
                    raise ReadError(path, cause, remedy=remedy) from None

    def add_to(self, batch: pa.RecordBatch, file: File) -> pa.RecordBatch:
        """The batch with its file's keys. Values that the file itself stores are kept."""
        for name, text in file.keys:
            if (value := self._values.get((name, text))) is None:
                continue
            index = batch.schema.get_field_index(name)
            if index < 0:
                batch = batch.append_column(name, pa.repeat(value[0], len(batch)))
            elif batch.column(index).null_count == len(batch):
                batch = batch.set_column(index, name, pa.repeat(value[0], len(batch)))
        return batch


def _parse(text: str, type: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(type):
        return _parse(text, type.value_type).dictionary_encode().cast(type)
    data = text.encode()
    offsets = pa.py_buffer(struct.pack("=ii", 0, len(data)))
    array = pa.Array.from_buffers(pa.string(), 1, [None, offsets, pa.py_buffer(data)])
    return array if type == pa.string() else array.cast(type)
