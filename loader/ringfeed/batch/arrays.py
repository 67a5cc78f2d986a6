"""Making Arrow arrays of the columns that a user's function returns."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..runtime.dtypes import Array, BFloat16, array_of, is_tensor


def to_arrow(values: Any, kind: pa.DataType | None) -> pa.Array:
    """Convert a column. `kind` is used only if the values' own type can't be told.

    >>> print(to_arrow([np.zeros((5, 80), "f4"), np.zeros((3, 80), "f4")], None).type)
    list<item: fixed_size_list<item: float>[80]>
    """
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    if isinstance(values, pa.Array):
        return values
    values = _without_torch(values)
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return _fixed_rows(values)
    # Given an integer type, pyarrow would cut 1.5 in a list to 1. A cast refuses to.
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        if isinstance(values, (list, tuple, np.ndarray)) and any(map(_is_foreign, values)):
            return _of_arrays(values, kind)
        if kind is None:
            raise
        return pa.array(values, kind)


def stream_of(value: Any) -> pa.RecordBatchReader | None:
    """Return the rows of a table or frame, or None for anything else, such as a column of text."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame):
        is_named = any(name is not None for name in value.index.names)
        table = pa.Table.from_pandas(value, preserve_index=is_named, nthreads=1)
        return table.replace_schema_metadata().to_reader()
    if isinstance(value, pa.RecordBatch):
        value = pa.Table.from_batches([value])
    if isinstance(value, pa.Table):
        return value.to_reader()
    if not hasattr(value, "__arrow_c_stream__"):
        return None
    try:
        return pa.RecordBatchReader.from_stream(value)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # its items aren't structs, or have no Arrow type
        return None


def _without_torch(value: Any) -> Any:
    """Make a tensor a NumPy array. Arrow has no bfloat16, and float32 holds all its values."""
    if not is_tensor(value):
        return value
    array = array_of(value)
    return array_of(value.float()) if isinstance(array, BFloat16) else array


def _is_foreign(row: Any) -> bool:
    """Whether a row is, or starts with, an array or tensor that pyarrow doesn't take."""
    if isinstance(row, (list, tuple)):
        return bool(row) and _is_foreign(row[0])
    return is_tensor(row) or (isinstance(row, np.ndarray) and row.ndim > 1)


def _fixed_rows(values: Array) -> pa.Array:
    """Make a row of each entry of the first dimension, keeping the others as its shape."""
    flat = pa.array(values.reshape(-1))
    rows = pa.FixedSizeListArray.from_arrays(flat, int(np.prod(values.shape[1:])))
    if values.ndim == 2:
        return rows
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(flat.type, values.shape[1:]), rows)


def _of_arrays(values: Sequence[Any] | Array, kind: pa.DataType | None) -> pa.Array:
    """Make a row of each array, as a list along its first dimension. None is a null row."""
    rows = [None if row is None else _as_array(row) for row in values]
    given = [row for row in rows if row is not None]
    if all(row.ndim == 0 for row in given):
        return to_arrow([None if row is None else row[()] for row in rows], kind)
    # An empty row, such as [], needn't show the others' type and shape.
    full = [row for row in given if row.shape[:1] != (0,)]
    like = full[0] if full else max(given, key=np.ndim)
    for row in full:
        if (row.ndim, row.shape[1:], row.dtype) != (like.ndim, like.shape[1:], like.dtype):
            raise pa.ArrowInvalid(
                f"one row is {like.dtype} {list(like.shape)}, and another {row.dtype} "
                f"{list(row.shape)}. Only their first dimension may differ: transpose or cast them."
            )
    offsets = np.cumsum([0, *(0 if row is None else len(row) for row in rows)])
    joined = np.empty((offsets[-1], *like.shape[1:]), like.dtype.newbyteorder("="))
    if full:
        np.concatenate(full, out=joined)
    items = pa.array(joined.reshape(-1))
    for axis in reversed(range(1, joined.ndim)):
        count, item = int(np.prod(joined.shape[:axis])), pa.list_(items.type, joined.shape[axis])
        items = pa.Array.from_buffers(item, count, [None], children=[items])
    nulls = None if len(given) == len(rows) else pa.array([row is None for row in rows])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=nulls)


def _as_array(row: Any) -> Array:
    if isinstance(row, (list, tuple)) and _is_foreign(row):
        row = [_as_array(item) for item in row]
        if len({item.shape for item in row}) > 1:
            raise pa.ArrowInvalid("a row is a list of arrays of different shapes. Give them one.")
    if np.ma.is_masked(row):
        raise pa.ArrowInvalid("a row has masked values. Fill them.")
    return np.asarray(_without_torch(row))
