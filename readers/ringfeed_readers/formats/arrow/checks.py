"""Validating Arrow data from a file, at a cost that follows the rows asked for.

The IPC reader trusts offsets, indices and lengths, and a bad one would crash whoever used it.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from pyarrow import types

_BYTES = {type.id for type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())}
_LARGE = {type.id for type in (pa.large_string(), pa.large_binary(), pa.large_list(pa.null()))}
_VIEWS = {pa.string_view().id, pa.binary_view().id}


def needs_scan(type: pa.DataType) -> bool:
    """Whether a column can be invalid though its buffers are large enough."""
    if isinstance(type, pa.BaseExtensionType):
        return needs_scan(type.storage_type)
    if types.is_struct(type) or types.is_fixed_size_list(type):
        return any(needs_scan(type.field(index).type) for index in range(type.num_fields))
    return not (
        types.is_primitive(type) or types.is_decimal(type) or types.is_fixed_size_binary(type)
    )


def check_batch(batch: pa.RecordBatch) -> None:
    """Raise unless all of a record batch is valid."""
    check_layout(batch)
    for column in batch.columns:
        if needs_scan(column.type):
            check_values(column)


def check_layout(batch: pa.RecordBatch) -> None:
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
    elif types.is_fixed_size_list(type) or is_list(type):
        _check_nulls(array.values)


def check_values(array: pa.Array) -> None:
    """Raise unless these rows are valid, given that their record batch's layout is.

    Arrow's own check of a slice covers the whole of its children, so they are sliced here.
    """
    type = array.type
    if not len(array) or not needs_scan(type):
        return
    if isinstance(type, pa.BaseExtensionType):
        check_values(array.storage)
    elif types.is_struct(type):
        for index in range(type.num_fields):
            check_values(array.field(index))
    elif types.is_fixed_size_list(type):
        size = type.list_size
        check_values(array.values.slice(array.offset * size, len(array) * size))
    elif is_list(type):
        offsets = offsets_of(array)
        start, stop, values = int(offsets[0]), int(offsets[-1]), array.values
        if start < 0 or stop > len(values) or (offsets[1:] < offsets[:-1]).any():
            raise pa.ArrowInvalid("a list's offsets are out of order or out of bounds")
        check_values(values.slice(start, stop - start))
    else:
        array.validate(full=True)


def is_list(type: pa.DataType) -> bool:
    """Whether its offsets point into a child."""
    return isinstance(type, pa.ListType | pa.LargeListType | pa.MapType)


def is_bytes(type: pa.DataType) -> bool:
    """Whether its offsets point into a buffer."""
    return type.id in _BYTES


def is_view(type: pa.DataType) -> bool:
    """Whether it holds string or binary views."""
    return type.id in _VIEWS


def offset_width(type: pa.DataType) -> int:
    """The bytes of one offset of a list, string or binary."""
    return 8 if type.id in _LARGE else 4


def offsets_of(array: pa.Array) -> npt.NDArray[Any]:
    """Where each row of a list, string or binary starts, and the last ends. It has a row."""
    width = offset_width(array.type)
    return np.frombuffer(array.buffers()[1], f"i{width}", len(array) + 1, array.offset * width)


def views_of(array: pa.Array) -> npt.NDArray[np.int32]:
    """Each view's length, prefix, buffer and offset. Those of nulls, which mean nothing, are 0."""
    views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
    if not array.null_count:
        return views.reshape(-1, 4)
    is_valid = array.is_valid().to_numpy(zero_copy_only=False)
    return np.where(is_valid[:, None], views.reshape(-1, 4), 0)


def selected(schema: pa.Schema, names: tuple[str, ...] | None) -> list[int] | None:
    """Where the named columns are in a file, in the order asked. None is all of them."""
    if names is None:
        return None
    places = (schema.get_all_field_indices(name) for name in dict.fromkeys(names))
    return [index for indices in places for index in sorted(indices)]


def checked_columns(batch: pa.RecordBatch, names: tuple[str, ...] | None) -> pa.RecordBatch:
    """The named columns of a whole record batch, which are valid."""
    if names is not None:
        batch.validate()  # with no column left, nothing would vouch for its length
        batch = batch.select(selected(batch.schema, names))
    check_batch(batch)
    return batch
