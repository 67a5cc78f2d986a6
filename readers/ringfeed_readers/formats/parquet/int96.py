"""Parquet's INT96 timestamps, which Spark and Hive write."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa

_GIGA = 10**9
_DAY = 86_400
_UNIX_EPOCH_DAY = 2_440_588
_NEGATIVE_DAYS = (2**31 - _UNIX_EPOCH_DAY) * _DAY  # pyarrow reads the day as unsigned.
_WRAP_SECONDS, _WRAP_NANOS = divmod(2**64, _GIGA)


def exact_int96(nanos: pa.Array, seconds: pa.Array) -> pa.Array:
    """An INT96 column's true values: in nanoseconds if all of them fit, else in microseconds.

    INT96 holds more years than 64 bits of nanoseconds do, and pyarrow wraps such values in silence.
    Decoding it twice, as nanoseconds and as seconds, gives the low and the high digits.
    """
    type = nanos.type
    if type == seconds.type:
        return nanos
    if pa.types.is_timestamp(type):
        return _timestamps(nanos, seconds)
    if isinstance(type, pa.BaseExtensionType):
        storage = exact_int96(nanos.storage, getattr(seconds, "storage", seconds))
        return nanos if storage.type == type.storage_type else storage
    if pa.types.is_struct(type):
        members = [exact_int96(nanos.field(i), seconds.field(i)) for i in range(type.num_fields)]
        fields = [field.with_type(m.type) for field, m in zip(type, members, strict=True)]
        if pa.struct(fields) == type:
            return nanos
        # pyarrow 25 aborts on a map whose entries have a validity buffer.
        mask = nanos.is_null() if nanos.null_count else None
        return pa.StructArray.from_arrays(members, fields=fields, mask=mask)
    values = exact_int96(nanos.values, seconds.values)
    if values.type == nanos.values.type:
        return nanos
    buffers = nanos.buffers()[: type.num_buffers]
    return pa.Array.from_buffers(
        _holding(type, values.type), len(nanos), buffers, offset=nanos.offset, children=[values]
    )


def _holding(type: pa.DataType, values: pa.DataType) -> pa.DataType:
    """The same kind of list or map, with another type of values."""
    if pa.types.is_map(type):
        return pa.map_(values.field(0), values.field(1))
    item = type.value_field.with_type(values)
    if pa.types.is_fixed_size_list(type):
        return pa.list_(item, type.list_size)
    if pa.types.is_list_view(type):
        return pa.list_view(item)
    if pa.types.is_large_list_view(type):
        return pa.large_list_view(item)
    return pa.large_list(item) if pa.types.is_large_list(type) else pa.list_(item)


def _timestamps(nanos: pa.Array, seconds: pa.Array) -> pa.Array:
    low, whole = _integers(nanos), _integers(seconds)
    if np.array_equal(low // _GIGA, whole):
        return nanos
    fraction = low - whole * _GIGA  # Both sides wrap alike.
    # Spark's own sum overflows in its last years. It then writes a negative day and time of day,
    # which wrap back to the right microsecond.
    negative_day = whole >= _NEGATIVE_DAYS
    negative_time = negative_day & (fraction % 1000 == _WRAP_NANOS % 1000)
    whole = np.where(negative_day, whole - 2**32 * _DAY, whole)
    whole = np.where(negative_time, whole - _WRAP_SECONDS, whole)
    fraction = np.where(negative_time, fraction - _WRAP_NANOS, fraction)
    too_far = (whole >= 2**63 // 10**6) | (whole < -(2**63 // 10**6) - _UNIX_EPOCH_DAY * _DAY)
    if too_far.any() or (fraction % 1000).any():
        raise pa.ArrowInvalid("its INT96 timestamps fit neither nanoseconds nor microseconds")
    buffers = [nanos.is_valid().buffers()[1], pa.py_buffer(whole * 10**6 + fraction // 1000)]
    return pa.Array.from_buffers(pa.timestamp("us", nanos.type.tz), len(nanos), buffers)


def _integers(array: pa.Array) -> npt.NDArray[np.int64]:
    """The values, with 0 for a null."""
    if not len(array):
        return np.zeros(0, np.int64)
    validity, data = array.buffers()
    stop = array.offset + len(array)
    values = np.frombuffer(data, np.int64, stop)
    if array.null_count:
        valid = np.unpackbits(np.frombuffer(validity, np.uint8), count=stop, bitorder="little")
        values = np.where(valid, values, 0)
    return values[array.offset :]
