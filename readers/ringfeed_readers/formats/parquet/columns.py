"""A Parquet file's selected columns, as they are stored and as the kernel takes them."""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

# pyarrow.parquet exports these same classes, but loads every cloud filesystem into each worker.
from pyarrow._parquet import ParquetReader

from ... import _parquet
from ..._parquet import Content, Kind
from ...memory import TEXT_TYPES, Indices

_NUMBERS = {  # the types whose values are the low bytes of the stored ones
    "INT32": (types.is_integer, types.is_date32, types.is_time32),
    "INT64": (types.is_integer, types.is_timestamp, types.is_duration, types.is_time64),
    "FLOAT": (types.is_float32,),
    "DOUBLE": (types.is_float64,),
    "FIXED_LEN_BYTE_ARRAY": (types.is_float16, types.is_fixed_size_binary),
}
_DECIMALS = {
    "INT32": Content.DECIMALS,
    "INT64": Content.DECIMALS,
    "FIXED_LEN_BYTE_ARRAY": Content.BIG_ENDIAN_DECIMALS,
}
_OFFSET_BYTES = {pa.string(): 4, pa.binary(): 4, pa.large_string(): 8, pa.large_binary(): 8}
_LISTS = {
    pa.ListType: Kind.LIST,
    pa.MapType: Kind.LIST,
    pa.LargeListType: Kind.LARGE_LIST,
    pa.FixedSizeListType: Kind.FIXED_LIST,
}
_MOST_LEVELS = 100
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 8, "FLOAT": 4, "DOUBLE": 8}
_LEAST_WIDTHS = {"BOOLEAN": 0, "INT32": 1, "INT64": 4, "INT96": 4}

_recent: deque["Columns"] = deque(maxlen=4)


@dataclass(frozen=True, slots=True)
class LeafColumn:
    """A selected column as Parquet stores it. A nested column has several."""

    index: int
    column: str
    width: int | None  # None for strings and bytes
    repeated: bool
    is_int96: bool
    least_width: int  # the bytes of a value, whichever Arrow type it is given

    def for_kernel(self, *, is_words: bool) -> tuple[int, ...]:
        """parquet_sizes.h's `SelectedLeaf`."""
        width = -1 if self.width is None else self.width
        return self.index, width, self.least_width, self.repeated, is_words


class LeafShape(NamedTuple):
    """parquet_leaf.h's `LeafSpec`."""

    width: int
    stored: int
    content: Content
    present: int
    lists: tuple[int, ...]


@dataclass
class ColumnShape:
    """A column's type, as the tree that the kernel takes."""

    column: pa.Field
    nodes: list[tuple[Kind, int, int]] = field(default_factory=list)
    leaves: list[LeafShape] = field(default_factory=list)


class KernelPlan(NamedTuple):
    """All that the kernel needs to know of some columns, whichever row group they are in."""

    schema: pa.Schema
    nodes: list[tuple[Kind, int, int]]
    leaves: list[LeafShape]
    indices: Indices  # of the stored columns
    growth: Indices  # the bytes that each one's values have beyond the footer's estimate


class Columns:
    """The selected columns of a schema. Working them out is slow, so like files share one."""

    def __init__(self, reader: ParquetReader, schema: pa.Schema, selected: set[str] | None) -> None:
        self._stored, self._schema, self._selected = reader.metadata.schema, schema, selected
        self.leaves: list[LeafColumn] = []
        entries: dict[str, list[Any]] = {}
        for index, (name, *_) in enumerate(reader.column_paths):
            if selected is None or name in selected:
                leaf = self._stored.column(index)
                kind, repeated = leaf.physical_type, leaf.max_repetition_level > 0
                width = leaf.length if kind == "FIXED_LEN_BYTE_ARRAY" else _WIDTHS.get(kind)
                least = _LEAST_WIDTHS.get(kind, width or 0)
                self.leaves.append(LeafColumn(index, name, width, repeated, kind == "INT96", least))
                entries.setdefault(name, []).append(leaf)
        self.shapes = _shapes(schema, entries)  # of the columns whose types the kernel decodes
        self._plans: dict[frozenset[str], KernelPlan] = {}
        plan = self.plan(self.shapes)
        words = set(plan.indices[[leaf.content == Content.WORDS for leaf in plan.leaves]].tolist())
        table = [leaf.for_kernel(is_words=leaf.index in words) for leaf in self.leaves]
        self.selected_leaves = np.array(table, np.int64).reshape(-1, 5)

    @classmethod
    def of(
        cls, reader: ParquetReader, schema: pa.Schema, names: Collection[str] | None
    ) -> "Columns":
        schema, selected = schema.remove_metadata(), None if names is None else set(names)
        for known in tuple(_recent):
            is_alike = known._selected == selected and known._stored.equals(reader.metadata.schema)
            if is_alike and known._schema.equals(schema, check_metadata=True):
                return known
        _recent.appendleft(columns := cls(reader, schema, selected))
        return columns

    def plan(self, names: Collection[str]) -> KernelPlan:
        if plan := self._plans.get(key := frozenset(names)):
            return plan
        shapes = [shape for name, shape in self.shapes.items() if name in key]
        leaves = [leaf for shape in shapes for leaf in shape.leaves]
        plan = KernelPlan(
            pa.schema(shape.column for shape in shapes),
            [(Kind.STRUCT, 0, len(shapes)), *(node for shape in shapes for node in shape.nodes)],
            leaves,
            np.array([leaf.index for leaf in self.leaves if leaf.column in key], np.int64),
            np.array([max(0, leaf.width - (leaf.stored or 4)) for leaf in leaves], np.int64),
        )
        self._plans[key] = plan
        return plan


def _shapes(schema: pa.Schema, entries: dict[str, list[Any]]) -> dict[str, ColumnShape]:
    """The shapes of the columns that the kernel can decode. `entries` describes their leaves."""
    if len(set(schema.names)) < len(schema):  # A name doesn't tell which column a leaf belongs to.
        return {}
    shapes = {}
    for column in (column for column in schema if column.name in entries):
        shape, stored = ColumnShape(column), entries[column.name]
        if _add_node(shape, column, iter(stored), 0, ()) and len(shape.leaves) == len(stored):
            shapes[column.name] = shape
    return shapes


def _add_node(
    shape: ColumnShape, node: pa.Field, stored: Iterator[Any], level: int, lists: tuple[int, ...]
) -> bool:
    """Each nullable field, and each list, adds one to the definition level."""
    kind = getattr(node.type, "storage_type", node.type)
    level += node.nullable
    defined = level if node.nullable else 0
    if types.is_struct(kind):
        shape.nodes.append((Kind.STRUCT, defined, kind.num_fields))
        members = (_add_node(shape, member, stored, level, lists) for member in kind)
        return kind.num_fields > 0 and all(members)
    if type(kind) in _LISTS:
        shape.nodes.append((_LISTS[type(kind)], defined, getattr(kind, "list_size", 0)))
        return _add_node(shape, kind.field(0), stored, level + 1, (*lists, level + 1))
    leaf = next(stored, None)
    if leaf is None or level > _MOST_LEVELS or len(lists) > _parquet.MOST_LISTS:
        return False
    if (leaf.max_definition_level, leaf.max_repetition_level) != (level, len(lists)):
        return False
    if (values := _values_of(leaf, kind)) is None:
        return False
    most_words = np.iinfo(str(kind.index_type)).max + 1 if types.is_dictionary(kind) else 0
    shape.nodes.append((Kind.NULLS if types.is_null(kind) else Kind.LEAF, defined, most_words))
    shape.leaves.append(LeafShape(*values, level, lists))
    return True


def _values_of(leaf: Any, kind: pa.DataType) -> tuple[int, int, Content] | None:
    """A value's width in Arrow and in the file, and its content, if the kernel knows them."""
    physical = leaf.physical_type
    if physical == "BYTE_ARRAY" and kind in _OFFSET_BYTES:
        return _OFFSET_BYTES[kind], 0, Content.TEXT if kind in TEXT_TYPES else Content.BYTES
    if physical == "BOOLEAN" and types.is_boolean(kind):
        return 1, 0, Content.BOOLEANS
    if physical == "INT32" and types.is_null(kind):
        return 1, 4, Content.NUMBERS
    if physical == "INT96" and types.is_timestamp(kind) and kind.unit == "ns":
        return 8, 12, Content.INT96
    if physical == "BYTE_ARRAY" and types.is_dictionary(kind):
        is_known = kind.value_type == pa.string() and kind.bit_width <= 32
        return (kind.index_type.byte_width, 0, Content.WORDS) if is_known else None
    if any(is_kind(kind) for is_kind in _NUMBERS.get(physical, ())):
        content = Content.NUMBERS
    elif types.is_decimal128(kind) and physical in _DECIMALS:
        content = _DECIMALS[physical]
    else:
        return None
    width, stored = kind.byte_width, _WIDTHS.get(physical, leaf.length)
    return (width, stored, content) if _parquet.can_convert(content, stored, width) else None
