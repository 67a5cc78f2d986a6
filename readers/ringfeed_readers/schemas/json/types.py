"""The Arrow type for what a JSON field holds, and the one to suggest when a value doesn't fit."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from pyarrow import types

from ... import _json
from ..._json import Seen
from ..casts import spell

# On a string field whose values are JSON text, where a string keeps its quotes.
JSON_TEXT = {b"ringfeed.content": b"json"}

_RANGES = Seen.NOT_INT64 | Seen.NOT_UINT64 | Seen.NOT_DOUBLE
_PLAIN: dict[int, pa.DataType] = {
    0: pa.null(),
    Seen.BOOL: pa.bool_(),
    Seen.FLOAT: pa.float64(),
    Seen.STRING: pa.string(),
}


def is_json_text(field: pa.Field) -> bool:
    """Whether a field was inferred or declared to hold JSON text."""
    marked = JSON_TEXT.items() <= (field.metadata or {}).items()
    return marked or isinstance(field.type, pa.JsonType)


def infer_field(name: str, shape: _json._Shape) -> pa.Field:
    """The field that holds all that a survey saw, unchanged. JSON text holds anything."""
    seen, item, members = shape
    kinds = seen & ~(_RANGES | Seen.DISJOINT)
    if kinds in _PLAIN:
        return pa.field(name, _PLAIN[kinds])
    if kinds == Seen.INTEGER and not seen & Seen.NOT_INT64:
        return pa.field(name, pa.int64())
    if kinds == Seen.INTEGER and not seen & Seen.NOT_UINT64:
        return pa.field(name, pa.uint64())
    if kinds == Seen.INTEGER | Seen.FLOAT and not seen & Seen.NOT_DOUBLE:
        return pa.field(name, pa.float64())
    if kinds == Seen.ARRAY and item:
        return pa.field(name, pa.list_(infer_field("item", item)))
    if kinds == Seen.OBJECT:
        return pa.field(name, pa.struct([infer_field(*member) for member in members.items()]))
    return pa.field(name, pa.string(), metadata=JSON_TEXT)


def suggest(column: pa.Field, path: Sequence[int], value: bytes) -> str:
    """As code, a type for the column that takes `value` at the given path of child indices.

    >>> suggest(pa.field("x", pa.list_(pa.int64())), [0], b"4.5")
    'pa.list_(pa.float64())'
    """
    survey = _json.Survey(None)
    survey.add(np.frombuffer(b'{"":%b}' % value, np.uint8), False)
    _, _, members = survey.shape()
    shape = members.get("")
    found = _declarable(infer_field("", shape)) if shape else pa.json_()
    return _spell(_replace(_declarable(column), path, lambda have: _widen(have, found)))


def spell_with(column: pa.Field, path: Sequence[int], type: pa.DataType) -> str:
    """As code, the column's type with another at the given path of child indices."""
    return _spell(_replace(_declarable(column), path, lambda _: type))


def _spell(type: pa.DataType) -> str:
    return spell(type).replace(spell(pa.json_()), "pa.json_()")


def _declarable(field: pa.Field) -> pa.DataType:
    """The field's type, with JSON text said by the type, as code can spell it."""
    if is_json_text(field):
        return pa.json_()
    type = getattr(field.type, "storage_type", field.type)
    return with_children(type, [_declarable(type.field(i)) for i in range(type.num_fields)])


def _replace(
    type: pa.DataType, path: Sequence[int], change: Callable[[pa.DataType], pa.DataType]
) -> pa.DataType:
    if not path or not type.num_fields:
        return change(type)
    children = [type.field(i).type for i in range(type.num_fields)]
    children[path[0]] = _replace(children[path[0]], path[1:], change)
    return with_children(type, children)


def with_children(type: pa.DataType, children: list[pa.DataType]) -> pa.DataType:
    """A struct, map or list like `type`, of other types that are all nullable."""
    if not children:
        return type
    if types.is_struct(type):
        return pa.struct(zip(type.names, children, strict=True))
    if types.is_map(type):
        return pa.map_(type.key_type, children[0].field(1).type)
    if types.is_large_list(type):
        return pa.large_list(children[0])
    return pa.list_(children[0], getattr(type, "list_size", -1))


def _widen(have: pa.DataType, found: pa.DataType) -> pa.DataType:
    numbers = (pa.int64(), pa.uint64(), pa.float64())
    if types.is_null(have):
        return found
    if types.is_fixed_size_list(have) and types.is_list(found):
        return pa.list_(have.value_type)
    if types.is_integer(have) and found in numbers and (have, found) != (pa.uint64(), pa.int64()):
        return found
    if have in (pa.float16(), pa.float32()) and found in numbers:
        return pa.float64()
    if found == pa.string() and (types.is_temporal(have) or types.is_decimal(have)):
        return found
    return pa.json_()
