"""Finishing a `Pad`: a batch's prepared rows as one array."""

import math
from functools import partial

import numpy as np
import pyarrow as pa

from ringfeed_readers.memory import allocate, ceil_div

from .. import _stack
from ..runtime.dtypes import BFLOAT16, BOOL, BYTE, NUMBERS, Array, Number, Outline, Unwritten
from .columns import Column, Parts, bits_of, offsets_of, take_apart, view, wrap, wrap_lists
from .outputs import Dense, Spans, number_in
from .specs import Pad

# Preparing a `Pad`'s column: as plain lists with no nulls. Every bad value is found here.


class Ragged:
    """Prepared rows are lists `levels` deep, of items of one `shape`, in the type `stored`.

    A mask is stored as a byte for each item, and integers are widened only as they are padded.
    """

    def __init__(self, key: str, column: Column, pad: Pad) -> None:
        self._owner, self._column, self._pad = f"Pad {key!r}: column {column.name!r}", column, pad
        self._is_null = pa.types.is_null(column.leaf)  # as when every row of a batch is empty
        has_rows = bool(column.depth or column.shape or self._is_null)
        if has_rows == column.is_text:
            raise TypeError(
                f"{self._owner} is {column.type}, but Pad takes strings, or lists of numbers of "
                "one shape. Ask for it by its tensor ids."
            )
        fill = 0 if pad.mask or pad.fill is None else pad.fill
        self._source = _number_like(fill) if self._is_null else number_in(column)
        self.target = NUMBERS[pad.dtype or ("int64" if pad.mask else self._source.name)]
        self.fill = self.target.encode(fill, f"Pad {key!r} of column {column.name!r}")
        self._shape = column.item_shape if column.depth else column.item_shape[1:]
        self.shape = () if pad.mask else self._shape
        self.levels = 1 if pad.mask else max(1, column.depth)
        if pad.mask:
            self.stored = BYTE
        elif _widens(self._source, self.target) and self._source.bits_of(fill) is not None:
            self.stored = self._source
        else:
            self.stored = self.target
        self._null_fill = np.frombuffer(self.stored.encode(fill, self._owner), self.stored.dtype)

    def prepare(self, batch: pa.RecordBatch) -> pa.Array:
        parts = take_apart(batch, self._column)
        offsets, values, nulls = _texts(parts) if self._column.is_text else self._numbers(parts)
        self._check_length(offsets[0])
        for inner in offsets[1 : self.levels]:
            self.size_of_each(inner)
        if self._pad.mask:
            values = self._mask(offsets, nulls)
        else:
            values = self._filled(np.ascontiguousarray(values), nulls)
        array = wrap(values, self.stored.stored)
        if self.shape:
            kind = pa.list_(array.type, math.prod(self.shape))
            array = pa.Array.from_buffers(kind, len(values), [None], 0, children=[array])
        for level in reversed(offsets[: self.levels]):
            array = wrap_lists(level, array)
        return array

    def size_of_each(self, offsets: Array) -> int:
        """The one size of the lists inside the rows, which their type doesn't tell."""
        shortest, longest = _stack.extremes(offsets)
        if shortest != longest:
            raise ValueError(
                f"{self._owner} has items of {shortest} values and of {longest}, but only a row's "
                "first dimension may vary. Transpose the rows, or give their items one shape."
            )
        return longest

    def _numbers(self, parts: Parts) -> tuple[list[Array], Array, Array | None]:
        """The offsets of each level, the values as `[items, *shape]`, and which are null."""
        column, leaf, offsets = self._column, parts.leaf, parts.offsets
        if self._is_null:
            values = np.zeros(len(leaf), self._source.dtype)
        else:
            values = bits_of(leaf, 1) if self._source is BOOL else view(leaf, self._source.dtype)
        count = int(offsets[-1][-1]) if offsets else parts.rows
        axes = (0, *(axis + 1 for axis in column.axes))
        arrays = [values] if parts.null_leaves is None else [values, parts.null_leaves]
        arrays = [array.reshape(count, *column.shape).transpose(axes) for array in arrays]
        if not offsets:  # each row is a tensor, whose first dimension is the one to pad
            sizes = np.full(count, column.item_shape[0] if column.shape else 0)
            if parts.null_rows is not None:
                sizes[parts.null_rows] = 0
                arrays = [array[~parts.null_rows] for array in arrays]
            offsets = [np.concatenate([[0], np.cumsum(sizes)])]
            arrays = [array.reshape(offsets[0][-1], *self._shape) for array in arrays]
        return offsets, arrays[0], None if parts.null_leaves is None else arrays[1]

    def _check_length(self, offsets: Array) -> None:
        pad = self._pad
        option, most = ("length", pad.length) if pad.length else ("max_length", pad.max_length)
        if most is not None and not pad.truncate:
            _, longest = _stack.extremes(offsets)
            if longest > most:
                raise ValueError(
                    f"{self._owner} has a row of {longest} values, but {option}={most}. "
                    f"Raise {option}, or pass truncate=True."
                )

    def _mask(self, offsets: list[Array], nulls: Array | None) -> Array:
        count = int(offsets[0][-1])
        if nulls is None or len(offsets) > 1:
            return np.ones(count, np.uint8)
        is_null = nulls.reshape(count, math.prod(self._shape)).all(axis=1)
        return np.logical_not(is_null).astype(np.uint8)

    def _filled(self, values: Array, nulls: Array | None) -> Array:
        if self.stored.code != self._source.code:
            if nulls is not None:  # what lies under a null is arbitrary, and no misfit
                values = np.where(nulls, np.zeros(1, values.dtype), values)
            values = self._converted(np.ascontiguousarray(values))
        if nulls is not None:
            values = np.ascontiguousarray(np.where(nulls, self._null_fill, values))
        return values

    def _converted(self, values: Array) -> Array:
        flat, stored = values.reshape(-1), self.stored
        out = allocate(flat.size * stored.dtype.itemsize)
        misfit = _stack.convert_all(flat.view(np.uint8), self._source.code, stored.code, out)
        if misfit >= 0:
            raise ValueError(
                f"{self._owner} holds {flat[misfit]}, which {stored.name} can't. "
                "Pass a dtype that can."
            )
        return out.view(stored.dtype).reshape(values.shape)


def _texts(parts: Parts) -> tuple[list[Array], Array, None]:
    """A string is a list of bytes."""
    texts = parts.leaf if parts.null_leaves is None else parts.leaf.fill_null("")
    offsets = offsets_of(texts)
    start, size = int(offsets[0]), int(offsets[-1] - offsets[0])
    data = np.ndarray(size, np.uint8, texts.buffers()[2], start) if size else np.zeros(0, np.uint8)
    return [np.subtract(offsets, start, dtype=np.int64)], data, None


def _number_like(fill: float) -> Number:
    if isinstance(fill, bool):
        return BOOL
    return NUMBERS["float64" if isinstance(fill, float) else "int64"]


def _widens(source: Number, target: Number) -> bool:
    """Whether both are integers, and the target holds all of the source's values."""
    are_integers = {source.dtype.kind, target.dtype.kind} <= {"i", "u"} and target is not BFLOAT16
    return are_integers and np.can_cast(source.dtype, target.dtype)


class Padded:
    """One `Pad`, resolved for one schema."""

    def __init__(self, key: str, column: Column, pad: Pad) -> None:
        self._key, self._pad = key, pad
        self._ragged = ragged = Ragged(key, column, pad)
        self.levels, self.dense = ragged.levels, Dense(ragged.stored, ragged.shape)
        self.is_rowwise = pad.length is not None and self.levels == 1

    def prepare(self, batch: pa.RecordBatch) -> pa.Array:
        return self._ragged.prepare(batch)

    def finish(self, array: pa.Array, out: Outline, spans: Spans) -> None:
        ragged, pad, rows = self._ragged, self._pad, len(array)
        offsets = offsets_of(array)
        shortest, longest = _stack.extremes(offsets)
        kept = pad.length or min(longest, pad.max_length or longest)
        length = ceil_div(kept, pad.multiple_of) * pad.multiple_of
        items, sizes = _beneath(array, int(offsets[0]), int(offsets[-1])), []
        for _ in range(1, self.levels):
            inner = offsets_of(items)
            sizes.append(ragged.size_of_each(inner))
            items = _beneath(items, int(inner[0]), int(inner[-1]))
        shape = (rows, length, *sizes, *ragged.shape)
        if shortest == longest == kept == length and ragged.stored is ragged.target:
            out[self._key] = self.dense.finish(items, self._key, spans).reshape(shape)
            return
        write = partial(
            _stack.pad,
            offsets - offsets[0],
            self.dense.finish(items, self._key, []).reshape(-1).view(np.uint8),
            math.prod(shape[2:]),
            ragged.stored.code,
            ragged.target.code,
            ragged.fill,
            length,
            kept,
            pad.side == "left",
        )
        out[self._key] = Unwritten(ragged.target, shape, write)


def _beneath(lists: pa.Array, start: int, stop: int) -> pa.Array:
    return lists.values.slice(start, stop - start)
