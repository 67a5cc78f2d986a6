"""The Arrow type for what a JSON field holds, and the one to suggest when a value doesn't fit."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from .. import _json
from .._json import Kind, Seen
from ..schemas import spell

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


# A schema as the native parser takes it: a tree of the kinds that JSON has.


class Place(NamedTuple):
    """Where a node lies in the schema."""

    name: str  # such as "a.b"
    path: tuple[int, ...]  # the column's index, then child indices
    type: pa.DataType


class Plan:
    """`parsed` is what the parser gives for `schema`. `casts` has the types to cast it to."""

    def __init__(
        self, schema: pa.Schema, declared: Container[str], selective: bool, bare: bool = False
    ) -> None:
        self.schema = schema
        self.places = [Place("", (), pa.null())]
        columns: list[int] = []
        self._nodes = [(Kind.STRUCT, 0, False, "", columns)]
        self.parsed = pa.schema(
            self._add(field, field.name, (index,), field.name in declared, columns)
            for index, field in enumerate(schema)
        )
        wanted = map(_loosened, schema.types)
        self.casts = {i: type for i, type in enumerate(wanted) if type != self.parsed[i].type}
        self.native = _json.Plan(self._nodes, selective, bare)

    def import_batch(self, address: int) -> pa.RecordBatch:
        return pa.RecordBatch._import_from_c(address, self.parsed)

    def in_schema(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """A parsed batch, with its `casts` made."""
        columns = batch.columns
        for index, type in self.casts.items():
            columns[index] = columns[index].cast(type)
        fields = [field.with_type(c.type) for field, c in zip(self.parsed, columns, strict=True)]
        return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))

    def _add(
        self, field: pa.Field, name: str, path: tuple[int, ...], declared: bool, siblings: list[int]
    ) -> pa.Field:
        """Adds the nodes of a field, and gives the field that they fill."""
        type = getattr(field.type, "storage_type", field.type)
        if types.is_dictionary(type):
            type = type.value_type
        kind, size, parsed = (Kind.JSON, 0, pa.string()) if is_json_text(field) else _kind(type)
        if kind is None:
            raise ValueError(f'JSON can\'t be read as {type}. Give "{name}" another type.')
        children: list[int] = []
        siblings.append(len(self._nodes))
        self._nodes.append((kind, size, declared, field.name, children))
        self.places.append(Place(name, path, field.type))
        inner = []
        for index in range(type.num_fields):
            child = type.field(index)
            child_name = f"{name}.{child.name}" if kind is Kind.STRUCT else name
            inner.append(self._add(child, child_name, (*path, index), declared, children))
        if kind is Kind.STRUCT:
            parsed = pa.struct(inner)
        elif kind is Kind.MAP:
            key, item = inner[0].type
            parsed = pa.map_(key.with_nullable(False), item)
        elif inner:
            parsed = pa.list_(inner[0], size if kind is Kind.FIXED_LIST else -1)
        return pa.field(field.name, parsed, metadata=field.metadata)


def _loosened(type: pa.DataType) -> pa.DataType:
    """Without dictionaries and `not null`. Arrow's cast mishandles them, and `conform` doesn't."""
    if types.is_dictionary(type):
        return type.value_type
    if isinstance(type, pa.BaseExtensionType):
        return type
    children = [_loosened(type.field(i).type) for i in range(type.num_fields)]
    return with_children(type, children)


def _kind(type: pa.DataType) -> tuple[Kind | None, int, pa.DataType | None]:
    """A node's kind and size and, unless it has children, the type that it is parsed as."""
    if types.is_null(type):
        return Kind.NULL, 0, type
    if types.is_boolean(type):
        return Kind.BOOL, 0, type
    if types.is_integer(type):
        return Kind.INT if types.is_signed_integer(type) else Kind.UINT, type.byte_width, type
    if types.is_floating(type):
        return Kind.FLOAT, type.byte_width, pa.float32() if types.is_float16(type) else type
    if types.is_duration(type):
        return Kind.INT, 8, pa.int64()
    if types.is_struct(type):
        return Kind.STRUCT, 0, None
    if types.is_map(type):
        key_kind, _, _ = _kind(type.key_type)
        return (Kind.MAP if key_kind is Kind.STRING else None), 0, None
    if types.is_fixed_size_list(type):
        return Kind.FIXED_LIST, type.list_size, None
    if types.is_list(type) or types.is_large_list(type):
        return Kind.LIST, 0, None
    if types.is_nested(type) or types.is_time(type) or types.is_interval(type):
        return None, 0, None
    return Kind.STRING, 0, pa.string()  # Arrow parses dates, timestamps and decimals from text


# Cells of text that each hold a JSON value, as in a CSV file or a tar.


def cells_plan(type: pa.DataType, name: str = "") -> Plan:
    """It refuses a type that JSON can't fill."""
    return Plan(pa.schema({name: type}), [name], False, bare=True)


def parse_cells(cells: pa.Array, type: pa.DataType) -> pa.Array | None:
    r"""None if any isn't JSON of this type. Members that a struct lacks are left out.

    >>> parse_cells(pa.array(["[3,\n0]", None]), pa.list_(pa.int8())).to_pylist()
    [[3, 0], None]
    """
    import pyarrow.compute as pc

    plan = cells_plan(type)
    # A CR is white space between tokens, and as wrong as a line feed inside one.
    texts = pc.replace_substring(cells.cast(pa.large_binary()), "\n", "\r").fill_null(b"null")
    nothing, feed = (pa.scalar(text, texts.type) for text in (b"", b"\n"))
    lines = pc.binary_join_element_wise(texts, nothing, feed)
    size = pc.sum(pc.binary_length(lines)).as_py() or 0
    data = np.frombuffer(lines.buffers()[2] or b"", np.uint8, size)
    batch, faults, *_ = plan.native.decode(data, False, plan.import_batch)
    if faults or len(batch) != len(cells):
        return None
    try:
        return plan.in_schema(batch).column(0)
    except pa.ArrowInvalid:
        return None
