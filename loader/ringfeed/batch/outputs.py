"""How each kind of output is prepared from a batch, and then finished from prepared rows.

Prepared columns hold no nulls and no encodings, so finishing mostly takes views.
"""

import math

import numpy as np
import pyarrow as pa

from ..runtime.dtypes import BFLOAT16, BOOL, BYTE, Array, BFloat16, Number, Outline, number_of
from .columns import (
    Column,
    Parts,
    bits_of,
    null_rows,
    offsets_of,
    take_apart,
    view,
    wrap,
    wrap_lists,
)
from .ids import MASK, OFFSETS, VALUES

Spans = list[tuple[int, int, str]]  # the addresses that each view covers, and its key


class Dense:
    """Views prepared items of one shape as `[items, *shape]`."""

    def __init__(self, number: Number, shape: tuple[int, ...] = ()) -> None:
        self.number, self.shape, self.size = number, shape, math.prod(shape)
        self._dtype, self._item_size = number.dtype, number.dtype.itemsize * self.size

    def finish(self, array: pa.Array, key: str, spans: Spans) -> Array:
        count = len(array)
        size = count * self._item_size
        if size:
            data, start = array.buffers()[-1], array.offset * self._item_size
            # Items that end where the buffer does leave no room for an offset in the child.
            if self.shape and start + size != data.size:
                start += array.values.offset * self._dtype.itemsize
            out: Array = np.ndarray((count, *self.shape), self._dtype, data, start)
            start += data.address
            spans.append((start, start + size, key))
        else:
            out = np.empty((count, *self.shape), self._dtype)
        return out.view(BFloat16) if self.number is BFLOAT16 else out


def prepare_mask(batch: pa.RecordBatch, column: Column) -> pa.Array:
    nulls = null_rows(batch, column)
    return wrap(np.ones(batch.num_rows, bool) if nulls is None else ~nulls, BOOL.stored)


def number_in(column: Column) -> Number:
    """The type of a column's values in a tensor."""
    number = BYTE if column.is_text else number_of(column.leaf)
    if number is None:
        remedy = "Cast it in map_batches, or leave it out."
        if pa.types.is_struct(column.leaf) and column.leaf.num_fields:
            remedy = f"Name a member, such as '{column.name}.{column.leaf.field(0).name}'."
        raise TypeError(
            f"tensors: column {column.name!r} holds {column.leaf}, which a tensor can't. {remedy}"
        )
    return number


def _level_of(index: int) -> int:
    """The level of lists whose offsets a tensor id names. Its indices skip the mask's."""
    return 0 if index == OFFSETS else index - MASK


class Values:
    """A column's values and offsets. `keys` maps each output's key to its tensor id's index."""

    def __init__(self, column: Column, keys: dict[str, int], masked: bool) -> None:
        self.column, self.dense = column, Dense(number_in(column), column.item_shape)
        self.levels = column.depth
        if column.is_text:  # a string is a list of bytes
            self.levels += 1
        self._masked = masked
        self._value_keys = [key for key, index in keys.items() if index == VALUES]
        self._offset_keys = {
            key: _level_of(index) for key, index in keys.items() if index != VALUES
        }
        for key, level in self._offset_keys.items():
            if level >= self.levels:
                last = self.levels + 1 if self.levels > 1 else MASK
                known = [i for i in range(last + 1) if i != OFFSETS or self.levels]
                raise ValueError(
                    f"tensors: column {column.name!r} is {column.type}, which has no offsets "
                    f"'{column.name}:{keys[key]}'. Its indices are {', '.join(map(str, known))}."
                )
        self._as_list = column.is_text and column.depth not in self._offset_keys.values()
        self._is_ready = column.type == self.dense.number.stored
        self.is_rowwise = not column.depth and not self._offset_keys

    def prepare(self, batch: pa.RecordBatch) -> pa.Array:
        column = self.column
        if self._is_ready:
            array = batch.column(column.path[0])
            if not array.null_count:
                return array
        parts = take_apart(batch, column)
        if parts.null_rows is not None and not self._masked:
            raise ValueError(
                f"tensors: column {column.name!r} has a null. Ask for its mask "
                f"'{column.name}:2' too, or fill it: {self._how_to_fill()}."
            )
        if parts.has_null_lists or (parts.has_null_items and self._value_keys):
            raise ValueError(
                f"tensors: column {column.name!r} has a null inside a row, which the mask "
                f"'{column.name}:2' can't show. Fill it: {self._how_to_fill()}."
            )
        return self._assemble(parts)

    def _how_to_fill(self) -> str:
        column = self.column
        if column.is_text or column.depth > 1 or (not column.depth and len(column.shape) > 1):
            return "use fill_null in map_batches"
        if column.depth or column.shape:
            return f"Pad({column.name!r}, fill=...)"
        return f"Stack([{column.name!r}], fill=...)"

    def finish(self, array: pa.Array, out: Outline, spans: Spans) -> None:
        levels = self.levels - 1 if self._as_list else self.levels  # strings stay unopened
        offsets, array = self._open(array, levels)
        for key, level in self._offset_keys.items():
            out[key] = offsets[level].copy()  # two keys may name one level
        for key in self._value_keys:
            out[key] = array.to_pylist() if self._as_list else self.dense.finish(array, key, spans)

    def _assemble(self, parts: Parts) -> pa.Array:
        array = self._texts(parts) if self.column.is_text else self._numbers(parts)
        for offsets in reversed(parts.offsets):
            array = wrap_lists(offsets, array)
        return array

    def _texts(self, parts: Parts) -> pa.Array:
        return parts.leaf if parts.null_leaves is None else parts.leaf.fill_null("")

    def _numbers(self, parts: Parts) -> pa.Array:
        column, dense, leaf = self.column, self.dense, parts.leaf
        number = dense.number
        values = bits_of(leaf, 1) if number is BOOL else view(leaf, number.dtype)
        if parts.null_leaves is not None:
            values = np.where(parts.null_leaves, np.zeros(1, number.dtype), values)
        if not column.shape:
            return wrap(values, number.stored)
        count = int(parts.offsets[-1][-1]) if parts.offsets else parts.rows
        items = values.reshape(count, *column.shape).transpose(0, *(a + 1 for a in column.axes))
        flat = wrap(np.ascontiguousarray(items), number.stored)
        kind = pa.list_(number.stored, dense.size)
        return pa.Array.from_buffers(kind, count, [None], 0, children=[flat])

    def _open(self, array: pa.Array, levels: int) -> tuple[list[Array], pa.Array]:
        """The offsets of the first `levels` levels, from 0, and what lies beneath them.

        Offsets are always copies: as views, two neighbouring batches would share one.
        """
        offsets = []
        for level in range(levels):
            stored = offsets_of(array)
            start, count = int(stored[0]), int(stored[-1] - stored[0])
            offsets.append(np.subtract(stored, start, dtype=np.int64))
            if level < self.column.depth:
                array = array.values.slice(start, count)
            else:
                data = array.buffers()[2] if count else pa.py_buffer(b"")
                offset = start if count else 0
                array = pa.Array.from_buffers(pa.uint8(), count, [None, data], 0, offset)
        return offsets, array
