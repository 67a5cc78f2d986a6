"""`max_record_bytes` for Arrow data. A row's size is that of its values in the selected columns.

No row is larger than its record batch, so an ordinary batch is never measured.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from pyarrow import types

from ...errors import ReadError, damaged
from ...io.file import File
from ...reader import Source
from .checks import is_bytes, is_list, is_view, needs_scan, offsets_of, selected, views_of
from .footer import Message

_LARGE_BYTES = 16 << 20  # a smaller buffer is decoded, so that only its long rows are lost
_BEST_RATIO = 1 << 15  # Zstandard's: 4 bytes stand for 128 KiB

_Numbers: TypeAlias = npt.NDArray[np.int64]


def too_long(file: File, offset: int, limit: int) -> ReadError:
    """The refusal of a row in the record batch at `offset`."""
    cause = f"a record is longer than max_record_bytes ({limit:,})"
    remedy = "Leave its column out of columns=, or raise max_record_bytes=."
    return ReadError(file.path, cause, offset, remedy=remedy)


def may_hold_too_much(body_bytes: int, limit: int) -> bool:
    """Whether a record batch's body is large enough for `states_too_much` to be worth asking."""
    return body_bytes * _BEST_RATIO > max(limit, _LARGE_BYTES)


def states_too_much(
    message: Message,
    schema: pa.Schema,
    columns: list[int] | None,
    limit: int,
    read_body: Callable[[int, int], bytes],
) -> bool:
    """Whether a buffer is so large that some row must be too long. Nothing is decompressed.

    `read_body` takes a size and an offset. It is called only if the body is compressed.
    """
    rows, compressed = message.header()
    most, body = max(rows * limit + 64, _LARGE_BYTES), message.body_bytes()  # 64 for padding
    ratio = _BEST_RATIO if compressed else 1
    if not rows or body * ratio <= most:
        return False
    for offset, size, is_shared in message.buffers(schema, columns) or ():
        if is_shared or size * ratio <= most or not 0 <= offset <= body - size:
            continue
        stated = int.from_bytes(read_body(8, offset), "little", signed=True) if compressed else size
        if stated > most:
            return True
    return False


class RowLimit:
    """The limit, for the rows of one file that have one schema."""

    def __init__(self, file: File, schema: pa.Schema, limit: int) -> None:
        self._file, self._schema, self._limit = file, schema, limit

    @classmethod
    def of_columns(cls, file: File, stored: pa.Schema, source: Source) -> "RowLimit":
        """For the columns that a source selects of a file's."""
        if (columns := selected(stored, source.columns)) is not None:
            stored = pa.schema([stored.field(index) for index in columns])
        return cls(file, stored, source.max_record_bytes)

    @property
    def is_always_passed(self) -> bool:
        return self._fixed_bytes > self._limit

    @cached_property
    def _varying(self) -> list[int]:
        return [index for index, type in enumerate(self._schema.types) if needs_scan(type)]

    @cached_property
    def _fixed_bytes(self) -> int:
        return sum(_bits(type) for type in self._schema.types if not needs_scan(type)) // 8

    def could_be_passed(self, batch_bytes: int) -> bool:
        """Whether a record batch of this size, with its dictionaries, must be measured."""
        if batch_bytes <= self._limit:
            return False
        return bool(self._varying) or self.is_always_passed

    def long_rows(self, batch: pa.RecordBatch) -> list[int]:
        """The rows that pass the limit. Only offsets, views and indices are read."""
        if self._sizes(batch, np.array([0, len(batch)]))[0] <= self._limit:
            return []
        sizes = self._sizes(batch, np.arange(len(batch) + 1))
        rows: list[int] = np.flatnonzero(sizes > self._limit).tolist()
        return rows

    def parts(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch | None]:
        """The runs of rows within the limit, and None in place of each other row."""
        start = 0
        for row in self.long_rows(batch):
            if row > start:
                yield batch.slice(start, row - start)
            yield None
            start = row + 1
        if start < len(batch):
            yield batch.slice(start)

    def kept(self, batch: pa.RecordBatch, offset: int) -> Iterator[pa.RecordBatch]:
        """The runs of rows within the limit. Each other row is reported as damage."""
        for part in self.parts(batch):
            if part is None:
                damaged(too_long(self._file, offset, self._limit))
            else:
                yield part

    def _sizes(self, batch: pa.RecordBatch, bounds: _Numbers) -> _Numbers:
        """The bytes of the rows between each two bounds."""
        sizes = np.diff(bounds) * self._fixed_bytes
        for index in self._varying:
            sizes += _between(batch.column(index), bounds[:-1], bounds[1:])
        return sizes


def within_limit(
    batch: pa.RecordBatch, file: File, offset: int, limit: int
) -> Iterator[pa.RecordBatch]:
    """A whole record batch's rows, less those that are too long, which are reported as damage."""
    if batch.get_total_buffer_size() <= limit:
        return iter([batch])
    return RowLimit(file, batch.schema, limit).kept(batch, offset)


def _bits(type: pa.DataType) -> int:
    """Of one value of a fixed size."""
    if isinstance(type, pa.BaseExtensionType):
        return _bits(type.storage_type)
    if types.is_struct(type):
        return sum(_bits(field.type) for field in type)
    if types.is_fixed_size_list(type):
        return int(type.list_size) * _bits(type.value_type)
    return 0 if types.is_null(type) else int(type.bit_width)


def _between(array: pa.Array, starts: _Numbers, stops: _Numbers) -> _Numbers:
    """The bytes of the values from each start to its stop. Both may come from damaged offsets."""
    if not len(starts):
        return starts
    starts, stops = starts.clip(0, len(array)), stops.clip(0, len(array))
    first, last = int(min(starts.min(), stops.min())), int(max(starts.max(), stops.max()))
    if first == last:
        return np.zeros_like(starts)
    array, starts, stops = array.slice(first, last - first), starts - first, stops - first
    type = array.type
    if not needs_scan(type):
        return (stops - starts) * _bits(type) // 8
    if isinstance(type, pa.BaseExtensionType):
        return _between(array.storage, starts, stops)
    if types.is_struct(type):
        members = [_between(array.field(i), starts, stops) for i in range(type.num_fields)]
        return sum(members, np.zeros_like(starts))
    if types.is_fixed_size_list(type):
        size, skip = type.list_size, array.offset
        return _between(array.values, (starts + skip) * size, (stops + skip) * size)
    if is_bytes(type) or is_list(type):
        offsets = offsets_of(array)
        starts, stops = offsets[starts].astype(np.int64), offsets[stops].astype(np.int64)
        return stops - starts if is_bytes(type) else _between(array.values, starts, stops)
    ends = np.concatenate([[0], np.cumsum(_each(array), dtype=np.int64)])
    sizes: _Numbers = ends[stops] - ends[starts]
    return sizes


def _each(array: pa.Array) -> _Numbers:
    """The bytes of each value, for the types whose values don't lie in order."""
    type, rows = array.type, np.arange(len(array))
    if is_view(type):
        return views_of(array)[:, 0].astype(np.int64)
    if types.is_dictionary(type):
        indices = array.indices.cast(pa.int64(), safe=False).fill_null(-1).to_numpy()
        return _between(array.dictionary, indices, indices + 1)
    if types.is_run_end_encoded(type):
        runs = np.searchsorted(array.run_ends.to_numpy(), rows + array.offset, side="right")
        return _between(array.values, runs, runs + 1)
    if types.is_union(type):
        codes = np.frombuffer(array.buffers()[1], np.int8, len(array), array.offset)
        if type.mode == "dense":
            rows = np.frombuffer(array.buffers()[2], np.int32, len(array), 4 * array.offset).astype(
                np.int64
            )
        sizes = np.zeros(len(array), np.int64)
        for index, code in enumerate(type.type_codes):
            own = codes == code
            sizes[own] = _between(array.field(index), rows[own], rows[own] + 1)
        return sizes
    if types.is_list_view(type) or types.is_large_list_view(type):
        starts = array.offsets.to_numpy().astype(np.int64)
        return _between(array.values, starts, starts + array.sizes.to_numpy())
    return np.zeros(len(array), np.int64)
