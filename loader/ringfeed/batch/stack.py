"""The spec `Stack`: number columns side by side."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ringfeed_readers.memory import allocate

from .. import _stack
from ..runtime.dtypes import NUMBERS, Number, Output, dtype_name, number_of, plain_number
from .columns import MASK, Dense, SchemaColumn, SchemaColumns, TensorId, take_apart, wrap_lists
from .specs import BoundSpec, BuildContext, Provenance, Spec, checked_ids


@dataclass(frozen=True, init=False)
class Stack(Spec):
    """Columns side by side, as one `[B, len(columns)]` tensor.

    `fill` stands in for a null or an empty list; a list of one value counts as that value.
    Columns of mixed types need a `dtype`: NumPy's, Arrow's or torch's, or its name. A float
    `dtype` may round. Any other change to a value is an error.

    >>> import pyarrow as pa
    >>> Stack(["age", "income"], fill=0, dtype=pa.float32())
    Stack(columns=('age', 'income'), fill=0, dtype='float32')
    """

    columns: tuple[str | TensorId, ...]
    fill: float | None
    dtype: str | None

    def __init__(
        self, columns: Iterable[str | TensorId], *, fill: float | None = None, dtype: Any = None
    ) -> None:
        object.__setattr__(self, "columns", checked_ids("Stack", columns))
        object.__setattr__(self, "fill", None if fill is None else plain_number(fill))
        object.__setattr__(self, "dtype", None if dtype is None else dtype_name(dtype))

    def bind(self, key: str, columns: SchemaColumns) -> BoundSpec:
        return _BoundStack(self, key, columns)


class _BoundStack(BoundSpec):
    """Stacks a whole chunk, so that the shuffle moves one wide column and not many narrow ones."""

    is_view = True

    def __init__(self, stack: Stack, key: str, columns: SchemaColumns) -> None:
        self._owner = f"Stack {key!r}"
        self._columns = found = [columns.find_values(wanted, key) for wanted in stack.columns]
        for column in found:
            self._check(column)
        self._number = number = NUMBERS[stack.dtype] if stack.dtype else self._common_type()
        self._fill = None if stack.fill is None else number.encode(stack.fill, self._owner)
        self._masked = [MASK in columns.asked_of(column) for column in found]
        self._dense, self.itemsize = Dense(number, (len(found),)), number.dtype.itemsize
        # If the kernel can read all the columns as they are, no Python runs for each of them.
        self._direct = [c.path[0] for c in found] if all(map(_is_direct, found)) else None

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.Array:
        width, number = len(self._columns), self._number
        if self._direct:
            selected = chunk.select(self._direct)
        else:
            arrays = [_decode(chunk, column) for column in self._columns]
            selected = pa.RecordBatch.from_arrays(arrays, [""] * width)
        schema, array = selected.__arrow_c_array__()
        places, out = list(range(width)), allocate(len(chunk) * width * self.itemsize)
        failure = _stack.stack(schema, array, places, self._masked, number.code, self._fill, out)
        if failure:
            raise self._explain(chunk, *failure)
        return self._dense.to_arrow(out.view(number.dtype).reshape(len(chunk), width))

    def build(self, prepared: pa.Array, context: BuildContext) -> Output:
        return self._dense.to_numpy(prepared)

    def _check(self, column: SchemaColumn) -> None:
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

    def _explain(self, chunk: pa.RecordBatch, fault: int, place: int, row: int) -> ValueError:
        column = self._columns[place]
        cell = _decode(chunk, column)[row]
        if fault == _stack.LONG:
            problem = f"has a list of {len(cell)} values, not one. Use Pad for it."
        elif fault == _stack.MISFIT:
            value = cell[0] if column.depth else cell
            problem = f"holds {value}, which {self._number.name} can't. Pass a dtype that can."
        elif cell.is_valid:
            problem = "has a list that is empty or holds a null. Pass fill= to the Stack."
        else:
            problem = (
                f"has a null. Pass fill= to the Stack, or ask for the mask '{column.name}:2' too."
            )
        return ValueError(f"{self._owner}: column {column.name!r} {problem}")


def _is_direct(column: SchemaColumn) -> bool:
    kind = column.type
    if isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType)):
        kind = kind.field(0).type
    return len(column.path) == 1 and kind == column.leaf


def _decode(chunk: pa.RecordBatch, column: SchemaColumn) -> pa.Array:
    """Return the column as plain numbers, or as a large list of them."""
    parts = take_apart(chunk, column)
    if not column.depth:
        return parts.leaf
    if parts.null_rows is None:
        return wrap_lists(parts.offsets, parts.leaf)
    validity = np.packbits(~parts.null_rows, bitorder="little")
    buffers = [pa.py_buffer(validity), pa.py_buffer(parts.offsets[0])]
    kind = pa.large_list(parts.leaf.type)
    return pa.Array.from_buffers(kind, chunk.num_rows, buffers, children=[parts.leaf])
