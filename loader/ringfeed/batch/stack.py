"""Makes the columns of a `Stack` into one fixed-size-list column."""

from typing import Any

import numpy as np
import pyarrow as pa

from ringfeed_readers.memory import allocate

from .. import _stack
from ..runtime.dtypes import NUMBERS, Number, number_of
from .columns import Column, take_apart, wrap, wrap_lists


class Stacker:
    """One `Stack`, resolved for one schema."""

    def __init__(
        self,
        key: str,
        columns: list[Column],
        fill: float | None,
        dtype: str | None,
        masked: set[tuple[int, ...]],
    ) -> None:
        self._owner, self._columns = f"Stack {key!r}", columns
        for column in columns:
            self._check(column)
        self.number = NUMBERS[dtype] if dtype else self._common_type()
        self._fill = None if fill is None else self.number.encode(fill, self._owner)
        self._masked = [column.path in masked for column in columns]
        self.width = len(columns)
        self._type = pa.list_(self.number.stored, self.width)
        # The batch's columns that the kernel reads as they are: all of this stack's, or none.
        self.sources = [c.path[0] for c in columns] if all(map(_is_direct, columns)) else []

    def _check(self, column: Column) -> None:
        is_number = number_of(column.leaf) or pa.types.is_null(column.leaf)
        is_wide = pa.types.is_fixed_size_list(column.type) and column.type.list_size != 1
        if not is_number or is_wide or column.shape or column.depth > 1:
            raise TypeError(
                f"{self._owner}: column {column.name!r} is {column.type}, but a Stack takes "
                "numbers and one-element lists of them. Ask for it as a tensor of its own."
            )

    def _common_type(self) -> Number:
        kinds = {c.leaf: c.name for c in reversed(self._columns) if not pa.types.is_null(c.leaf)}
        number = number_of(next(iter(kinds))) if len(kinds) == 1 else None
        if number is None:
            found = ", ".join(f"{name!r} is {kind}" for kind, name in reversed(kinds.items()))
            raise TypeError(
                f"{self._owner}: the columns have no one type ({found or 'all are null'}). "
                'Pass dtype=, such as dtype="float32".'
            )
        return number

    def stack(self, batch: pa.RecordBatch, exported: Any, places: list[int]) -> pa.Array:
        """`exported` is a batch in Arrow's C data interface that has `sources` at `places`."""
        if not self.sources:
            arrays = [_decode(batch, column) for column in self._columns]
            exported = pa.RecordBatch.from_arrays(arrays, [""] * len(arrays)).__arrow_c_array__()
            places = list(range(len(arrays)))
        rows, number = batch.num_rows, self.number
        out = allocate(rows * len(places) * number.dtype.itemsize)
        schema, array = exported
        failure = _stack.stack(schema, array, places, self._masked, number.code, self._fill, out)
        if failure:
            raise self._explain(batch, *failure)
        values = wrap(out.view(number.dtype), number.stored)
        return pa.Array.from_buffers(self._type, rows, [None], 0, children=[values])

    def _explain(self, batch: pa.RecordBatch, fault: int, place: int, row: int) -> ValueError:
        column = self._columns[place]
        cell = _decode(batch, column)[row]
        if fault == _stack.LONG:
            problem = f"has a list of {len(cell)} values, not one. Use Pad for it."
        elif fault == _stack.MISFIT:
            value = cell[0] if column.depth else cell
            problem = f"holds {value}, which {self.number.name} can't. Pass a dtype that can."
        elif cell.is_valid:
            problem = "has a list that is empty or holds a null. Pass fill= to the Stack."
        else:
            problem = (
                f"has a null. Pass fill= to the Stack, or ask for the mask '{column.name}:2' too."
            )
        return ValueError(f"{self._owner}: column {column.name!r} {problem}")


def _is_direct(column: Column) -> bool:
    kind = column.type
    if isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType)):
        kind = kind.field(0).type
    return len(column.path) == 1 and kind == column.leaf


def _decode(batch: pa.RecordBatch, column: Column) -> pa.Array:
    """The column as plain numbers, or as a large list of them."""
    parts = take_apart(batch, column)
    if not column.depth:
        return parts.leaf
    if parts.null_rows is None:
        return wrap_lists(parts.offsets[0], parts.leaf)
    validity = np.packbits(~parts.null_rows, bitorder="little")
    buffers = [pa.py_buffer(validity), pa.py_buffer(parts.offsets[0])]
    kind = pa.large_list(parts.leaf.type)
    return pa.Array.from_buffers(kind, batch.num_rows, buffers, children=[parts.leaf])
