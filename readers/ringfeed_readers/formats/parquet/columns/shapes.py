"""Which columns the kernel can decode, and each one's type as the tree that it takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import types

from ...._parquet import Kind

_NUMBERS = {  # the types whose values are stored bit for bit
    "INT32": (types.is_int32, types.is_uint32, types.is_date32),
    "INT64": (types.is_int64, types.is_uint64, types.is_timestamp, types.is_duration),
    "FLOAT": (types.is_float32,),
    "DOUBLE": (types.is_float64,),
}
_OFFSET_BYTES = {pa.string(): 4, pa.binary(): 4, pa.large_string(): 8, pa.large_binary(): 8}
_LISTS = {
    pa.ListType: Kind.LIST,
    pa.LargeListType: Kind.LARGE_LIST,
    pa.FixedSizeListType: Kind.FIXED_LIST,
}
_MOST_LEVELS = 100


class LeafShape(NamedTuple):
    """As the end of parquet_leaf.h's `LeafSpec`."""

    width: int
    has_bytes: bool
    is_text: bool
    present: int
    in_list: int


@dataclass
class Shape:
    """Of one column."""

    column: pa.Field
    nodes: list[tuple[Kind, int, int]] = field(default_factory=list)
    leaves: list[LeafShape] = field(default_factory=list)


def shape_of(column: pa.Field, stored: Sequence[Any]) -> Shape | None:
    """None if it is for pyarrow. `stored` has the Parquet schema's entry for each of its leaves."""
    shape = Shape(column)
    is_usual = _add(shape, column, iter(stored), 0, 0)
    return shape if is_usual and len(shape.leaves) == len(stored) else None


def _add(shape: Shape, node: pa.Field, stored: Iterator[Any], level: int, in_list: int) -> bool:
    """Each nullable field, and each list, adds one to the definition level."""
    kind = getattr(node.type, "storage_type", node.type)
    level += node.nullable
    defined = level if node.nullable else 0
    if types.is_struct(kind):
        shape.nodes.append((Kind.STRUCT, defined, kind.num_fields))
        members = (_add(shape, member, stored, level, in_list) for member in kind)
        return kind.num_fields > 0 and all(members)
    if type(kind) in _LISTS:
        shape.nodes.append((_LISTS[type(kind)], defined, getattr(kind, "list_size", 0)))
        return not in_list and _add(shape, kind.value_field, stored, level + 1, level + 1)
    leaf = next(stored, None)
    if leaf is None or level > _MOST_LEVELS:
        return False
    if (leaf.max_definition_level, leaf.max_repetition_level) != (level, 1 if in_list else 0):
        return False
    shape.nodes.append((Kind.LEAF, defined, 0))
    if leaf.physical_type == "BYTE_ARRAY" and kind in _OFFSET_BYTES:
        is_text = kind in (pa.string(), pa.large_string())
        shape.leaves.append(LeafShape(_OFFSET_BYTES[kind], True, is_text, level, in_list))
    elif any(is_kind(kind) for is_kind in _NUMBERS.get(leaf.physical_type, ())):
        shape.leaves.append(LeafShape(kind.byte_width, False, False, level, in_list))
    else:
        return False
    return True
