"""What `tensors=` asks for, and the plan that makes those arrays from record batches."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import pyarrow as pa

from .columns import Column, Columns, control_error
from .ids import CONTROL, MASK, VALUES, TensorId
from .layout import Layout, every_column
from .outputs import Padded
from .results import arrays_of
from .stack import Stacker
from .types import BFloat16, Output, dtype_name, plain_number

__all__ = ["BFloat16", "Pad", "Stack", "TensorPlan", "Tensors", "arrays_of"]

_SCHEMAS_KEPT = 16


@dataclass(frozen=True, init=False)
class Stack:
    """Columns side by side, as one `[B, len(columns)]` tensor.

    `fill` stands in for a null or an empty list; a list of one value counts as that value.
    Columns of mixed types need a `dtype`: NumPy's, Arrow's or torch's, or its name. A float
    `dtype` may round. Any other change to a value is an error.

    >>> Stack(["age", "income"], fill=0, dtype=pa.float32())
    Stack(columns=('age', 'income'), fill=0, dtype='float32')
    """

    columns: tuple[str | TensorId, ...]
    fill: float | None
    dtype: str | None

    def __init__(
        self, columns: Iterable[str | TensorId], *, fill: float | None = None, dtype: Any = None
    ) -> None:
        if isinstance(columns, (str, set, frozenset)) or not isinstance(columns, Iterable):
            raise TypeError(f"Stack takes a list of columns, not {columns!r}.")
        object.__setattr__(self, "columns", tuple(map(_checked_id, columns)))
        object.__setattr__(self, "fill", None if fill is None else plain_number(fill))
        object.__setattr__(self, "dtype", None if dtype is None else dtype_name(dtype))
        if not self.columns:
            raise ValueError("Stack needs at least one column.")


@dataclass(frozen=True)
class Pad:
    """A ragged column as `[B, longest]`, or `[B, length]`, with `fill` after each row's values.

    A row longer than `length` is an error unless `truncate` is set. A null row is an empty one.

    >>> Pad("token_ids", fill=0, length=512, truncate=True)
    Pad(column='token_ids', fill=0, length=512, truncate=True)
    """

    column: str | TensorId
    _: KW_ONLY
    fill: float
    length: int | None = None
    truncate: bool = False

    def __post_init__(self) -> None:
        _checked_id(self.column)
        object.__setattr__(self, "fill", plain_number(self.fill))
        if self.length is not None:
            object.__setattr__(self, "length", operator.index(self.length))
            if self.length < 1:
                raise ValueError(f"Pad's length must be at least 1, not {self.length}.")
        elif self.truncate:
            raise ValueError("Pad(truncate=True) needs a length to cut the rows to. Pass length=.")


Spec: TypeAlias = str | TensorId | Stack | Pad
Tensors: TypeAlias = bool | Iterable[str | TensorId] | Mapping[str, Spec]


def _checked_id(wanted: object) -> str | TensorId:
    if not isinstance(wanted, (str, TensorId)):
        raise TypeError(f"{wanted!r} is not a tensor id. Pass a column's name, or a TensorId.")
    if isinstance(wanted, TensorId) and wanted.index == CONTROL:
        raise control_error(wanted.name)
    return wanted


def _named_specs(tensors: Tensors) -> dict[str, Spec]:
    if isinstance(tensors, (bool, str, bytes)) or not isinstance(tensors, Iterable):
        raise TypeError(
            "tensors must be True, a list of tensor ids, or a dict of name to tensor id, Stack "
            f"or Pad, not {tensors!r}."
        )
    specs: dict[str, Spec] = {}
    if isinstance(tensors, Mapping):
        for key, spec in tensors.items():
            if not isinstance(key, str):
                raise TypeError(f"tensors: the key {key!r} must be a string.")
            specs[key] = spec if isinstance(spec, (Stack, Pad)) else _checked_id(spec)
    else:
        for wanted in tensors:
            if isinstance(wanted, (Stack, Pad)):
                raise TypeError(f"tensors: {wanted} needs a name. Pass a dict of name to tensor.")
            if str(wanted) in specs:
                raise ValueError(f"tensors: {str(wanted)!r} is listed twice. List it once.")
            specs[str(wanted)] = _checked_id(wanted)
    if not specs:
        raise ValueError("tensors is empty. Name a column, or pass True for all of them.")
    return specs


class TensorPlan:
    """Makes arrays in two steps, between which rows can be shuffled and cut into batches.

    >>> batch = pa.record_batch({"a": [1, 2], "b": [3, None]})
    >>> plan = TensorPlan({"x": Stack(["a", "b"], fill=-1)})
    >>> plan.finish(plan.prepare(batch).slice(1), batch.schema)
    {'x': array([[ 2, -1]])}
    """

    def __init__(self, tensors: Tensors, hidden: frozenset[str] = frozenset()) -> None:
        self._specs = None if tensors is True else _named_specs(tensors)
        self._hidden = hidden
        self._layouts: list[tuple[pa.Schema, Layout]] = []
        for spec in (self._specs or {}).values():
            # Any other text with a ^ may be a column's exact name, which only a schema can tell.
            if isinstance(spec, str) and spec.startswith("^") and spec[1:] in hidden:
                raise control_error(spec[1:])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_layouts": []}

    def check(self, schema: pa.Schema) -> None:
        """Raise whatever the schema alone shows to be wrong."""
        self._layout(schema)

    def prepare(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The same rows, decoded, stacked and free of nulls. Every bad value is found here.

        The result's schema depends only on the batch's.
        """
        return self._layout(batch.schema).prepare(batch)

    def finish(self, prepared: pa.RecordBatch, schema: pa.Schema) -> dict[str, Output]:
        """The outputs for any selection of prepared rows, whose input had this `schema`.

        Arrays are C-contiguous, view `prepared` where they can, and never overlap each other.
        """
        return self._layout(schema).finish(prepared)

    def is_rowwise(self, schema: pa.Schema) -> bool:
        """Whether slicing the outputs is the same as finishing a slice of the rows."""
        return self._layout(schema).is_rowwise

    def _layout(self, schema: pa.Schema) -> Layout:
        # Comparing schemas is far cheaper than hashing them.
        for known, layout in self._layouts:
            if known is schema or known.equals(schema):
                return layout
        layout = self._resolve(schema)
        self._layouts = [(schema, layout), *self._layouts[: _SCHEMAS_KEPT - 1]]
        return layout

    def _resolve(self, schema: pa.Schema) -> Layout:
        columns = Columns(schema, self._hidden)
        if self._specs is None:
            ids = every_column(columns)
            if not ids:
                raise ValueError("tensors=True, but there is no column to deliver. Read one.")
            return Layout(schema, list(ids), ids, {}, {})
        specs = self._specs.items()
        ids = {key: columns.find(spec) for key, spec in specs if isinstance(spec, (str, TensorId))}
        masked = {column.path for column, index in ids.values() if index == MASK}
        stacks, pads = {}, {}
        for key, spec in specs:
            if isinstance(spec, Stack):
                found = [_values(columns, key, wanted) for wanted in spec.columns]
                stacks[key] = Stacker(key, found, spec.fill, spec.dtype, masked)
            elif isinstance(spec, Pad):
                column = _values(columns, key, spec.column)
                pads[key] = Padded(key, column, spec.fill, spec.length, spec.truncate)
        return Layout(schema, list(self._specs), ids, stacks, pads)


def _values(columns: Columns, key: str, wanted: str | TensorId) -> Column:
    column, index = columns.find(wanted, as_list=True)
    if index != VALUES:
        raise ValueError(
            f"tensors: {key!r} takes a column's values, not {str(wanted)!r}. Pass {column.name!r}."
        )
    return column
