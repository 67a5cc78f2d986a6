"""JSON values as Arrow types: inferring a type, parsing into one, and suggesting a better one."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from .. import _json
from .._json import Kind, Seen
from ..json_value import JSON_VALUE, JsonValueType
from ..memory import Bytes

_MIXED = {b"ringfeed.content": b"text"}  # marks strings that the sample had numbers or bools among
_RANGES = Seen.NOT_INT64 | Seen.NOT_UINT64 | Seen.NOT_DOUBLE
_PLAIN: dict[int, pa.DataType] = {
    0: pa.null(),
    Seen.BOOL: pa.bool_(),
    Seen.FLOAT: pa.float64(),
    Seen.STRING: pa.string(),
}


def infer_field(name: str, shape: _json._Shape) -> pa.Field:
    """Choose the field that holds all that a survey saw, unchanged."""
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
    if kinds == Seen.OBJECT and not seen & Seen.DISJOINT:
        return pa.field(name, pa.struct([infer_field(*member) for member in members.items()]))
    if kinds & Seen.STRING and not kinds & (Seen.ARRAY | Seen.OBJECT | Seen.UNWIELDY):
        return pa.field(name, pa.string(), metadata=_MIXED)
    return pa.field(name, JSON_VALUE)


def infer_columns(data: Bytes) -> pa.Schema:
    """Infer the columns of some lines, of which the broken ones have no say."""
    survey = _json.Survey(None)
    survey.add(data, True)
    _, _, shapes = survey.shape()
    return pa.schema(infer_field(*column) for column in shapes.items())


def has_untyped_member(type: pa.DataType) -> bool:
    """Whether the sample held only nulls or empty lists somewhere in an inferred type."""
    return types.is_null(type) or any(has_untyped_member(child.type) for child in _children(type))


class JsonPlan:
    """A schema as the kernel takes it: a tree of nodes, of the kinds that JSON has.

    The kernel gives batches of the schema `parsed`. `casts` has the type that a column must then
    be cast to, by the column's index. `members` says what each node is, except for the row's.
    A type that JSON can't fill raises `ValueError`. With `strict`, a number is a misfit among
    strings, unless the sample had one there too.
    """

    def __init__(
        self,
        schema: pa.Schema,
        declared: Container[str],
        selective: bool = False,
        bare: bool = False,
        strict: bool = False,
    ) -> None:
        self.schema, self._strict = schema, strict
        self.members: dict[int, JsonMember] = {}
        columns: list[int] = []
        self._nodes = [(Kind.STRUCT, 0, False, "", columns)]
        self.parsed = pa.schema(
            self._add(JsonMember.whole(field), field.name in declared, columns) for field in schema
        )
        wanted = map(_loosened, schema.types)
        self.casts = {i: type for i, type in enumerate(wanted) if type != self.parsed[i].type}
        self.native = _json.Plan(self._nodes, selective, bare)
        self.import_batch = partial(pa.RecordBatch._import_from_c, schema=self.parsed)

    def in_schema(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Make the `casts` in a parsed batch."""
        columns = batch.columns
        for index, type in self.casts.items():
            columns[index] = columns[index].cast(type)
        fields = [field.with_type(c.type) for field, c in zip(self.parsed, columns, strict=True)]
        return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))

    def _add(self, member: JsonMember, declared: bool, siblings: list[int]) -> pa.Field:
        """Add the nodes of a member, and return the field that they fill."""
        field = member.field
        type = getattr(field.type, "storage_type", field.type)
        if types.is_dictionary(type):
            type = type.value_type
        kind, size, parsed = _kind(type)
        if isinstance(field.type, pa.JsonType | JsonValueType):
            kind, parsed = Kind.JSON, JSON_VALUE if field.type == JSON_VALUE else pa.string()
        elif (
            kind is Kind.STRING and not declared and (not self._strict or field.metadata == _MIXED)
        ):
            kind = Kind.TEXT
        if kind is None:
            raise ValueError(f'JSON can\'t be read as {type}. Give "{member.name}" another type.')
        children: list[int] = []
        siblings.append(len(self._nodes))
        self.members[len(self._nodes)] = member
        self._nodes.append((kind, size, declared, field.name, children))
        inner = [self._add(child, declared, children) for child in member.children(type)]
        if kind is Kind.STRUCT:
            parsed = pa.struct(inner)
        elif kind is Kind.MAP:
            key, item = inner[0].type
            parsed = pa.map_(key.with_nullable(False), item)
        elif inner:
            parsed = pa.list_(inner[0], size if kind is Kind.FIXED_LIST else -1)
        return pa.field(field.name, parsed, metadata=field.metadata)


def is_json(type: pa.DataType) -> bool:
    """Whether text is parsed as JSON to give this type."""
    return bool(types.is_nested(type) or type == JSON_VALUE)


def parse_cells(cells: pa.Array, type: pa.DataType) -> pa.Array | None:
    r"""Parse cells that each hold a JSON value, as in a CSV file or a tar.

    None means that some cell isn't JSON of this type. Keys that a struct lacks are left out.

    >>> parse_cells(pa.array(["[3,\n0]", None]), pa.list_(pa.int8())).to_pylist()
    [[3, 0], None]
    """
    import pyarrow.compute as pc

    plan = JsonPlan(pa.schema({"": type}), [""], bare=True)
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


class JsonMember(NamedTuple):
    """A column, or a field at any depth inside one."""

    column: pa.Field
    name: str  # such as "a.b". A list's items have the name of the list
    path: tuple[int, ...]  # the child indices that lead from the column to the field
    field: pa.Field

    @classmethod
    def whole(cls, column: pa.Field) -> JsonMember:
        return cls(column, column.name, (), column)

    def children(self, type: pa.DataType) -> Iterator[JsonMember]:
        """Yield the fields of this member, whose values are stored as `type`."""
        for index, child in enumerate(_children(type)):
            name = f"{self.name}.{child.name}" if types.is_struct(type) else self.name
            yield JsonMember(self.column, name, (*self.path, index), child)

    def column_type_for(self, value: bytes) -> pa.DataType:
        """Choose a type for the column, under which this member can hold a JSON value.

        >>> JsonMember.whole(pa.field("x", pa.int64())).column_type_for(b"4.5")
        DataType(double)
        """
        found = infer_columns(np.frombuffer(b'{"":%b}' % value, np.uint8)).types
        return _widen(self.column.type, self.path, found[0]) if found else JSON_VALUE


def _kind(type: pa.DataType) -> tuple[Kind | None, int, pa.DataType | None]:
    """Give a node's kind, its size and, unless it has children, the type that it is parsed as."""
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


def _loosened(type: pa.DataType) -> pa.DataType:
    """Drop dictionaries and `not null`. Arrow's cast mishandles them, so `conform` adds them."""
    if types.is_dictionary(type):
        return type.value_type
    if isinstance(type, pa.BaseExtensionType):
        return type
    return _with_children(type, [_loosened(child.type) for child in _children(type)])


def _widen(have: pa.DataType, path: Sequence[int], found: pa.DataType) -> pa.DataType:
    """Change the type at the end of a path of child indices, so that it holds `found` too."""
    have = getattr(have, "storage_type", have)
    if path and have.num_fields:
        children = [child.type for child in _children(have)]
        children[path[0]] = _widen(children[path[0]], path[1:], found)
        return _with_children(have, children)
    numbers = (pa.int64(), pa.uint64(), pa.float64())
    if types.is_null(have):
        return found
    if types.is_fixed_size_list(have) and types.is_list(found):
        return pa.list_(have.value_type)
    if types.is_integer(have) and found in numbers and (have, found) != (pa.uint64(), pa.int64()):
        return found
    if have in (pa.float16(), pa.float32()) and found in numbers:
        return pa.float64()
    if pa.string() in (have, found) and not (types.is_nested(have) or types.is_nested(found)):
        return pa.string()
    return JSON_VALUE


def _children(type: pa.DataType) -> list[pa.Field]:
    return [type.field(index) for index in range(type.num_fields)]


def _with_children(type: pa.DataType, children: list[pa.DataType]) -> pa.DataType:
    """Make a struct, map or list like `type`, whose children have these types and are nullable."""
    if not children:
        return type
    if types.is_struct(type):
        return pa.struct(zip(type.names, children, strict=True))
    if types.is_map(type):
        return pa.map_(type.key_type, children[0].field(1).type)
    if types.is_large_list(type):
        return pa.large_list(children[0])
    return pa.list_(children[0], getattr(type, "list_size", -1))
