"""Validating Arrow data from a file, at a cost that follows the rows asked for.

The IPC reader trusts offsets, indices and lengths, and a bad one would crash whoever used it.
"""

import numpy as np
import pyarrow as pa
from pyarrow import types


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
    elif types.is_fixed_size_list(type) or _has_offsets(type):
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
    elif _has_offsets(type):
        dtype = np.dtype(np.int64 if types.is_large_list(type) else np.int32)
        skip = array.offset * dtype.itemsize
        offsets = np.frombuffer(array.buffers()[1], dtype, len(array) + 1, skip)
        start, stop, values = int(offsets[0]), int(offsets[-1]), array.values
        if start < 0 or stop > len(values) or (offsets[1:] < offsets[:-1]).any():
            raise pa.ArrowInvalid("a list's offsets are out of order or out of bounds")
        check_values(values.slice(start, stop - start))
    else:
        array.validate(full=True)


def _has_offsets(type: pa.DataType) -> bool:
    return isinstance(type, pa.ListType | pa.LargeListType | pa.MapType)
