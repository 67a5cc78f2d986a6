"""Checking that Arrow rows from a file are valid, and within `max_record_bytes`.

The IPC reader trusts offsets, indices and lengths, and a bad one would crash whoever used it. The
cost of each check follows the rows that were asked for, and not their record batch.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from pyarrow import types

from ...errors import damaged
from ...io.file import File
from ...memory import LIST_CLASSES, Indices
from ..common import BYTES_TYPES, VIEW_TYPES, offsets_of, row_too_long
from .metadata import IpcLayout, IpcMessage

OFFSET_LISTS = (pa.ListType, pa.LargeListType)  # and so maps, but not list views

_LARGE_BYTES = 16 << 20  # A smaller buffer is decoded, so that only its long rows are lost.
_BEST_RATIO = 1 << 15  # In Zstandard, 4 bytes can stand for 128 KiB.


def column_indices(schema: pa.Schema, names: tuple[str, ...] | None) -> list[int] | None:
    """Where the named columns are in a file, in the order asked. None stands for all columns."""
    if names is None:
        return None
    found = (schema.get_all_field_indices(name) for name in dict.fromkeys(names))
    return [index for indices in found for index in sorted(indices)]


def select(batch: pa.RecordBatch, columns: list[int] | None) -> pa.RecordBatch:
    if columns is None:
        return batch
    batch.validate()  # If no column were left, nothing would vouch for the batch's length.
    return batch.select(columns)


def check_batch(batch: pa.RecordBatch) -> None:
    """Raise unless all of a record batch is valid."""
    check_buffers(batch)
    for column in batch.columns:
        check_values(column)


def check_buffers(batch: pa.RecordBatch) -> None:
    """Raise unless the buffers are large enough and the null counts true. No value is read."""
    batch.validate()
    for column in batch.columns:
        _check_nulls(column)


def _check_nulls(array: pa.Array) -> None:
    type = array.type
    if isinstance(type, pa.BaseExtensionType):
        return _check_nulls(array.storage)
    if array.null_count and not types.is_null(type):
        # An array made without a null count takes it from the bitmap.
        bitmap = array.buffers()[0]
        counted = pa.Array.from_buffers(pa.bool_(), len(array), [bitmap, bitmap], -1, array.offset)
        if counted.null_count != array.null_count:
            raise pa.ArrowInvalid("a null count disagrees with its validity bitmap")
    if types.is_struct(type):
        for index in range(type.num_fields):
            _check_nulls(array.field(index))
    elif types.is_fixed_size_list(type) or isinstance(type, OFFSET_LISTS):
        _check_nulls(array.values)


def check_values(array: pa.Array) -> None:
    """Raise unless these rows are valid. Their record batch must have passed `check_buffers`."""
    if not len(array) or not needs_scan(array.type):
        return
    children = children_of(array)  # Arrow's own check of a slice covers its children whole.
    if children is None:
        array.validate(full=True)
    for child in children or ():
        check_values(child)


def needs_scan(type: pa.DataType) -> bool:
    """Whether a column can be invalid though its buffers are large enough."""
    if isinstance(type, pa.BaseExtensionType):
        return needs_scan(type.storage_type)
    if types.is_struct(type) or types.is_fixed_size_list(type):
        return any(needs_scan(type.field(index).type) for index in range(type.num_fields))
    return not (
        types.is_primitive(type) or types.is_decimal(type) or types.is_fixed_size_binary(type)
    )


def children_of(array: pa.Array) -> list[pa.Array] | None:
    """The slices of its children that an extension, struct or list uses. Other types give None."""
    type = array.type
    if isinstance(type, pa.BaseExtensionType):
        return [array.storage]
    if types.is_struct(type):
        return [array.field(index) for index in range(type.num_fields)]
    if types.is_fixed_size_list(type):
        return [array.values.slice(array.offset * type.list_size, len(array) * type.list_size)]
    if not isinstance(type, OFFSET_LISTS):
        return None
    offsets = offsets_of(array)
    start, stop, values = int(offsets[0]), int(offsets[-1]), array.values
    if start < 0 or stop > len(values) or (offsets[1:] < offsets[:-1]).any():
        raise pa.ArrowInvalid("a list's offsets are out of order or out of bounds")
    return [values.slice(start, stop - start)]


def views_of(array: pa.Array) -> npt.NDArray[np.int32]:
    """Each view's length, prefix, buffer and offset. A null's view means nothing, and is zeroed."""
    views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
    if not array.null_count:
        return views.reshape(-1, 4)
    is_valid = array.is_valid().to_numpy(zero_copy_only=False)
    return np.where(is_valid[:, None], views.reshape(-1, 4), 0)


def may_hold_too_much(body_bytes: int, limit: int) -> bool:
    """Whether a record batch's body is large enough for `states_too_much` to be worth asking."""
    return body_bytes * _BEST_RATIO > max(limit, _LARGE_BYTES)


def states_too_much(
    message: IpcMessage,
    schema: pa.Schema,
    names: tuple[str, ...] | None,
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
    for offset, size, is_shared in message.buffers(schema, column_indices(schema, names)) or ():
        if is_shared or size * ratio <= most or not 0 <= offset <= body - size:
            continue
        stated = int.from_bytes(read_body(8, offset), "little", signed=True) if compressed else size
        if stated > most:
            return True
    return False


def within_limit(
    batch: pa.RecordBatch, file: File, offset: int, limit: int
) -> Iterable[pa.RecordBatch]:
    """Leave out the long rows of a whole record batch, and report each as damage."""
    if batch.get_total_buffer_size() <= limit:
        return [batch]
    return RowLimit(file, batch.schema, limit).kept(batch, offset)


class RowLimit:
    """Measures rows that have one schema. A row's size is the size of its selected values."""

    def __init__(self, file: File, schema: pa.Schema, limit: int) -> None:
        self._file, self._schema, self._limit = file, schema, limit

    @classmethod
    def of_columns(cls, layout: IpcLayout, columns: list[int] | None, limit: int) -> "RowLimit":
        stored: pa.Schema = layout.schema
        schema = stored if columns is None else pa.schema(map(stored.field, columns))
        return cls(layout.file, schema, limit)

    @cached_property
    def varying(self) -> list[int]:
        """The columns whose values may differ in size."""
        return [index for index, type in enumerate(self._schema.types) if needs_scan(type)]

    @cached_property
    def _fixed_bytes(self) -> int:
        return sum(_bits(type) for type in self._schema.types if not needs_scan(type)) // 8

    def must_measure(self, layout: IpcLayout, index: int) -> bool:
        """No row is larger than its record batch, so an ordinary batch is never measured."""
        if layout.extents[index].body + layout.dictionary_bytes <= self._limit:
            return False
        return bool(self.varying) or self._fixed_bytes > self._limit

    def long_rows(self, batch: pa.RecordBatch) -> list[int]:
        """The rows that pass the limit. Only offsets, views and indices are read."""
        if self._sizes(batch, np.array([0, len(batch)]))[0] <= self._limit:
            return []
        sizes = self._sizes(batch, np.arange(len(batch) + 1))
        rows: list[int] = np.flatnonzero(sizes > self._limit).tolist()
        return rows

    def kept(self, batch: pa.RecordBatch, offset: int) -> Iterator[pa.RecordBatch]:
        """Yield the runs of rows within the limit, and report each other row as damage."""
        start = 0
        for row in self.long_rows(batch):
            if row > start:
                yield batch.slice(start, row - start)
            damaged(row_too_long(self._file, offset, self._limit))
            start = row + 1
        if start < len(batch):
            yield batch.slice(start)

    def _sizes(self, batch: pa.RecordBatch, bounds: Indices) -> Indices:
        """The bytes of the rows between each two bounds."""
        sizes = np.diff(bounds) * self._fixed_bytes
        for index in self.varying:
            sizes += _bytes_between(batch.column(index), bounds[:-1], bounds[1:])
        return sizes


def _bits(type: pa.DataType) -> int:
    """The bits of one value of a type with a fixed size."""
    if isinstance(type, pa.BaseExtensionType):
        return _bits(type.storage_type)
    if types.is_struct(type):
        return sum(_bits(field.type) for field in type)
    if types.is_fixed_size_list(type):
        return int(type.list_size) * _bits(type.value_type)
    return 0 if types.is_null(type) else int(type.bit_width)


def _bytes_between(array: pa.Array, starts: Indices, stops: Indices) -> Indices:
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
        return _bytes_between(array.storage, starts, stops)
    if types.is_struct(type):
        members = [_bytes_between(array.field(i), starts, stops) for i in range(type.num_fields)]
        return sum(members, np.zeros_like(starts))
    if types.is_fixed_size_list(type):
        size, skip = type.list_size, array.offset
        return _bytes_between(array.values, (starts + skip) * size, (stops + skip) * size)
    if isinstance(type, OFFSET_LISTS) or (type in BYTES_TYPES and type not in VIEW_TYPES):
        offsets = offsets_of(array)
        starts, stops = offsets[starts].astype(np.int64), offsets[stops].astype(np.int64)
        if type in BYTES_TYPES:
            return stops - starts
        return _bytes_between(array.values, starts, stops)
    ends = np.concatenate([[0], np.cumsum(_bytes_of_each(array), dtype=np.int64)])
    sizes: Indices = ends[stops] - ends[starts]
    return sizes


def _bytes_of_each(array: pa.Array) -> Indices:
    """The bytes of each value, for the types whose values don't lie in order."""
    type, rows = array.type, np.arange(len(array))
    if type in VIEW_TYPES:
        return views_of(array)[:, 0].astype(np.int64)
    if types.is_dictionary(type):
        indices = array.indices.cast(pa.int64(), safe=False).fill_null(-1).to_numpy()
        return _bytes_between(array.dictionary, indices, indices + 1)
    if types.is_run_end_encoded(type):
        runs = np.searchsorted(array.run_ends.to_numpy(), rows + array.offset, side="right")
        return _bytes_between(array.values, runs, runs + 1)
    if types.is_union(type):
        codes = np.frombuffer(array.buffers()[1], np.int8, len(array), array.offset)
        if type.mode == "dense":
            offsets = np.frombuffer(array.buffers()[2], np.int32, len(array), 4 * array.offset)
            rows = offsets.astype(np.int64)
        sizes = np.zeros(len(array), np.int64)
        for index, code in enumerate(type.type_codes):
            own = codes == code
            sizes[own] = _bytes_between(array.field(index), rows[own], rows[own] + 1)
        return sizes
    if isinstance(type, LIST_CLASSES):  # a list view
        starts = array.offsets.to_numpy().astype(np.int64)
        return _bytes_between(array.values, starts, starts + array.sizes.to_numpy())
    return np.zeros(len(array), np.int64)
