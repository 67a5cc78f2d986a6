"""The spec `Pad`: a ragged column as one array."""

import math
import operator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from ringfeed_readers.memory import allocate, ceil_div

from .. import _stack
from ..runtime.dtypes import (
    BFLOAT16,
    BOOL,
    BYTE,
    NUMBERS,
    Array,
    Number,
    Output,
    Unwritten,
    bytes_of,
    dtype_name,
    plain_number,
)
from .columns import (
    ColumnParts,
    Dense,
    SchemaColumn,
    SchemaColumns,
    TensorId,
    items_of,
    offsets_from_zero,
    offsets_of,
    take_apart,
    view,
    wrap_lists,
)
from .specs import BoundSpec, BuildContext, Provenance, Spec, checked_id


@dataclass(frozen=True, repr=False)
class Pad(Spec):
    """A ragged column as `[B, longest, ...]` or `[B, length, ...]`, with `fill` on one `side`.

    A row longer than `length` or `max_length` is an error unless `truncate` is set, which keeps its
    start. `longest` is rounded up to a multiple of `multiple_of`. A null row is an empty one.
    With `mask`, the tensor has 1 for each item and 0 for padding, and needs no `fill`.

    >>> Pad("token_ids", fill=0, length=512, truncate=True)
    Pad(column='token_ids', fill=0, length=512, truncate=True)
    >>> Pad("token_ids", mask=True, side="left", dtype=bool)
    Pad(column='token_ids', side='left', dtype='bool', mask=True)
    """

    column: str | TensorId
    _: KW_ONLY
    fill: float | None = None
    length: int | None = None
    truncate: bool = False
    side: Literal["left", "right"] = "right"
    multiple_of: int = 1
    max_length: int | None = None
    dtype: Any = None
    mask: bool = False

    def __post_init__(self) -> None:
        checked_id(self.column)
        if self.fill is not None:
            object.__setattr__(self, "fill", plain_number(self.fill))
        elif not self.mask:
            raise TypeError("Pad needs fill=, the number to pad the rows with.")
        if self.dtype is not None:
            object.__setattr__(self, "dtype", dtype_name(self.dtype))
        if self.side not in ("left", "right"):
            raise ValueError(f"Pad's side must be 'left' or 'right', not {self.side!r}.")
        self._set_size("multiple_of")
        for name in ("length", "max_length"):
            if getattr(self, name) is not None:
                self._set_size(name)
        self._check_lengths()

    def bind(self, key: str, columns: SchemaColumns) -> BoundSpec:
        return _BoundPad(self, key, columns.find_values(self.column, key))

    def _set_size(self, name: str) -> None:
        if (size := operator.index(getattr(self, name))) < 1:
            raise ValueError(f"Pad's {name} must be at least 1, not {size}.")
        object.__setattr__(self, name, size)

    def _check_lengths(self) -> None:
        if self.length and self.max_length:
            raise ValueError(
                "Pad's length fixes the size, and max_length caps the longest row. Pass only one."
            )
        if self.length and self.length % self.multiple_of:
            raise ValueError(
                f"Pad's length={self.length} is no multiple of {self.multiple_of}. "
                "Pass one that is, or leave out multiple_of."
            )
        if self.truncate and not (self.length or self.max_length):
            raise ValueError(
                "Pad(truncate=True) needs a length to cut the rows to. Pass length= or max_length=."
            )


class _BoundPad(BoundSpec):
    """Prepares rows as plain lists with no nulls, and pads them straight into their block.

    The lists are `_levels` deep, and hold items of one shape in the type `_stored`. A mask is
    stored as a byte for each item, and integers are widened only as they are padded.
    """

    def __init__(self, pad: Pad, key: str, column: SchemaColumn) -> None:
        self._owner, self._column, self._pad = f"Pad {key!r}: column {column.name!r}", column, pad
        self._is_null = pa.types.is_null(column.leaf)  # as when every row of a batch is empty
        has_rows = bool(column.depth or column.shape or self._is_null)
        if has_rows == column.is_text:
            raise TypeError(
                f"{self._owner} is {column.type}, but Pad takes strings, or lists of numbers of "
                "one shape. Ask for it by its tensor ids."
            )
        fill = 0 if pad.mask or pad.fill is None else pad.fill
        self._source = source = _number_like(fill) if self._is_null else column.number()
        self._target = target = NUMBERS[pad.dtype or ("int64" if pad.mask else source.name)]
        self._fill = target.encode(fill, f"Pad {key!r} of column {column.name!r}")
        self._item_shape = column.item_shape if column.depth else column.item_shape[1:]
        self._levels = 1 if pad.mask else max(1, column.depth)
        if pad.mask:
            self._stored = BYTE
        elif _widens(source, target) and source.bits_of(fill) is not None:
            self._stored = source
        else:
            self._stored = target
        self._null_fill = np.frombuffer(self._stored.encode(fill, self._owner), self._stored.dtype)
        self._dense = Dense(self._stored, () if pad.mask else self._item_shape)
        self.is_rowwise = pad.length is not None and self._levels == 1

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.Array:
        parts = take_apart(chunk, self._column)
        offsets, values, nulls = _bytes(parts) if self._column.is_text else self._numbers(parts)
        self._check_length(offsets[0])
        for inner in offsets[1 : self._levels]:
            self._size_of_each(inner)
        values = self._mask(offsets, nulls) if self._pad.mask else self._filled(values, nulls)
        return wrap_lists(offsets[: self._levels], self._dense.to_arrow(values))

    def build(self, prepared: pa.Array, context: BuildContext) -> Output:
        pad, offsets = self._pad, offsets_from_zero(prepared)
        shortest, longest = _stack.extremes(offsets)
        kept = pad.length or min(longest, pad.max_length or longest)
        length = ceil_div(kept, pad.multiple_of) * pad.multiple_of
        items, sizes = items_of(prepared), []
        for _ in range(1, self._levels):
            sizes.append(self._size_of_each(offsets_of(items)))
            items = items_of(items)
        values = self._dense.to_numpy(items)
        shape = (len(prepared), length, *sizes, *values.shape[1:])
        if shortest == longest == kept == length and self._stored is self._target:
            return values.reshape(shape)

        def write(out: Array) -> None:
            source = offsets, bytes_of(values), math.prod(shape[2:]), self._stored.code
            is_left = pad.side == "left"
            _stack.pad(*source, self._target.code, self._fill, length, kept, is_left, bytes_of(out))

        return Unwritten(self._target.name, shape, write)

    def _size_of_each(self, offsets: Array) -> int:
        """Return the one size of the lists inside the rows, which their type doesn't tell."""
        shortest, longest = _stack.extremes(offsets)
        if shortest != longest:
            raise ValueError(
                f"{self._owner} has items of {shortest} values and of {longest}, but only a row's "
                "first dimension may vary. Transpose the rows, or give their items one shape."
            )
        return longest

    def _numbers(self, parts: ColumnParts) -> tuple[list[Array], Array, Array | None]:
        """Return each level's offsets, the values as `[items, *shape]`, and which are null."""
        column, offsets, source = self._column, parts.offsets, self._source
        values = np.zeros(len(parts.leaf), source.dtype) if self._is_null else parts.numbers(source)
        arrays = [parts.as_items(each) for each in (values, parts.null_leaves) if each is not None]
        if not offsets:  # each row is a tensor, whose first dimension is the one to pad
            sizes = np.full(parts.rows, column.item_shape[0] if column.shape else 0)
            if parts.null_rows is not None:
                sizes[parts.null_rows] = 0
                arrays = [array[~parts.null_rows] for array in arrays]
            offsets = [np.concatenate([[0], np.cumsum(sizes)])]
            arrays = [array.reshape(offsets[0][-1], *self._item_shape) for array in arrays]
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
        is_null = nulls.reshape(count, math.prod(self._item_shape)).all(axis=1)
        return np.logical_not(is_null).astype(np.uint8)

    def _filled(self, values: Array, nulls: Array | None) -> Array:
        """Return the values in the stored type, with the fill for each null."""
        if self._stored.code != self._source.code:
            if nulls is not None:  # what lies under a null is arbitrary, and no misfit
                values = np.where(nulls, np.zeros(1, values.dtype), values)
            values = self._converted(np.ascontiguousarray(values))
        return values if nulls is None else np.where(nulls, self._null_fill, values)

    def _converted(self, values: Array) -> Array:
        flat, stored = values.reshape(-1), self._stored
        out = allocate(flat.size * stored.dtype.itemsize)
        misfit = _stack.convert_all(flat.view(np.uint8), self._source.code, stored.code, out)
        if misfit >= 0:
            raise ValueError(
                f"{self._owner} holds {flat[misfit]}, which {stored.name} can't. "
                "Pass a dtype that can."
            )
        return out.view(stored.dtype).reshape(values.shape)


def _bytes(parts: ColumnParts) -> tuple[list[Array], Array, None]:
    """Open a column of strings as lists of bytes."""
    texts = parts.texts()
    return [offsets_from_zero(texts)], view(items_of(texts), np.uint8), None


def _number_like(fill: float) -> Number:
    if isinstance(fill, bool):
        return BOOL
    return NUMBERS["float64" if isinstance(fill, float) else "int64"]


def _widens(source: Number, target: Number) -> bool:
    """Whether both are integers, and the target holds all of the source's values."""
    are_integers = {source.dtype.kind, target.dtype.kind} <= {"i", "u"} and target is not BFLOAT16
    return are_integers and np.can_cast(source.dtype, target.dtype)
