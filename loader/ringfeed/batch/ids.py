"""The spec of a column's id: its values, its offsets or its mask, as they are."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..runtime.dtypes import BOOL, Output
from .columns import (
    MASK,
    OFFSETS,
    VALUES,
    Dense,
    SchemaColumn,
    SchemaColumns,
    TensorId,
    items_of,
    null_rows,
    offsets_from_zero,
    take_apart,
    wrap_lists,
)
from .specs import BoundSpec, BuildContext, Provenance, Spec

_BOOLS = Dense(BOOL)


@dataclass(frozen=True)
class IdSpec(Spec):
    """What a `TensorId` or its text stands for in `tensors=`."""

    wanted: str | TensorId

    def delivered_ids(self) -> Iterable[str | TensorId]:
        return [self.wanted]

    def bind(self, key: str, columns: SchemaColumns) -> BoundSpec:
        column, index = columns.find(self.wanted)
        if index == MASK:
            return _BoundMask(column)
        return _BoundId(column, index, columns.asked_of(column))


def bind_every_column(columns: SchemaColumns) -> dict[str, BoundSpec]:
    """Bind each column's values and, since flat values alone lose their rows, its offsets."""
    bound: dict[str, BoundSpec] = {}
    for column in columns.leaves():
        indices = [VALUES, *map(_index_of, range(column.depth))]
        for index in indices:
            key = f"{column.name}:{index}" if index else column.name
            if key in bound:
                raise ValueError(f"tensors: two outputs are named {key!r}. Rename a column.")
            bound[key] = _BoundId(column, index, set(indices))
    return bound


def _index_of(level: int) -> int:
    """Return the index of the id of one level's offsets. The indices step over the mask's."""
    return MASK + level if level else OFFSETS


class _BoundMask(BoundSpec):
    is_view, itemsize = True, 1

    def __init__(self, column: SchemaColumn) -> None:
        self._column = column

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.Array:
        nulls = null_rows(chunk, self._column)
        return _BOOLS.to_arrow(np.ones(len(chunk), bool) if nulls is None else ~nulls)

    def build(self, prepared: pa.Array, context: BuildContext) -> Output:
        return _BOOLS.to_numpy(prepared)


class _BoundId(BoundSpec):
    """A column's values, or one level of its offsets. `asked` has the indices of all its ids.

    They share one prepared array, which has no nulls and no encodings, so values are mostly views.
    """

    def __init__(self, column: SchemaColumn, index: int, asked: set[int]) -> None:
        self._column, self._asked, self._number = column, asked, column.number()
        self._dense = Dense(self._number, column.item_shape)
        self._is_ready = column.type == self._number.stored
        levels = column.depth + column.is_text  # a string is a list of bytes
        offset_ids = [_index_of(level) for level in range(levels)]
        self._gives_offsets = index != VALUES
        if self._gives_offsets and index not in offset_ids:
            known = ", ".join(map(str, sorted([VALUES, MASK, *offset_ids])))
            raise ValueError(
                f"tensors: column {column.name!r} is {column.type}, which has no offsets "
                f"'{column.name}:{index}'. Its indices are {known}."
            )
        self._gives_strings = column.is_text and offset_ids[-1] not in asked
        if self._gives_offsets:
            self._levels_above = offset_ids.index(index)
        else:
            self._levels_above = column.depth if self._gives_strings else levels
        self.is_rowwise = not (self._gives_offsets or self._levels_above)
        self.is_view = self.is_rowwise and not self._gives_strings
        self.shares = _BoundId, column.path
        if not levels:
            self.itemsize = self._number.dtype.itemsize

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.Array:
        column = self._column
        if self._is_ready and not (array := chunk.column(column.path[0])).null_count:
            return array
        parts = take_apart(chunk, column)
        if parts.null_rows is not None and MASK not in self._asked:
            raise ValueError(
                f"tensors: column {column.name!r} has a null. Ask for its mask "
                f"'{column.name}:2' too, or fill it: {self._how_to_fill()}."
            )
        if parts.has_null_lists or (parts.has_null_items and VALUES in self._asked):
            raise ValueError(
                f"tensors: column {column.name!r} has a null inside a row, which the mask "
                f"'{column.name}:2' can't show. Fill it: {self._how_to_fill()}."
            )
        if column.is_text:
            return wrap_lists(parts.offsets, parts.texts())
        values = parts.numbers(self._number)
        if parts.null_leaves is not None:
            values = np.where(parts.null_leaves, np.zeros(1, values.dtype), values)
        return wrap_lists(parts.offsets, self._dense.to_arrow(parts.as_items(values)))

    def build(self, prepared: pa.Array, context: BuildContext) -> Output:
        for _ in range(self._levels_above):
            prepared = items_of(prepared)
        if self._gives_offsets:
            # As views, the offsets of two neighbouring batches would share an entry.
            return offsets_from_zero(prepared)
        return prepared.to_pylist() if self._gives_strings else self._dense.to_numpy(prepared)

    def _how_to_fill(self) -> str:
        column = self._column
        if column.is_text or column.depth > 1 or (not column.depth and len(column.shape) > 1):
            return "use fill_null in map_batches"
        if column.depth or column.shape:
            return f"Pad({column.name!r}, fill=...)"
        return f"Stack([{column.name!r}], fill=...)"
