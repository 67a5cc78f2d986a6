"""JSON values as Arrow types: inferring a type, parsing into one, and suggesting a better one."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from .. import _json
from .._json import Kind, Seen
from ..errors import printable
from ..schemas import spell

# The metadata of a string field whose values are JSON text, in which a string keeps its quotes.
_JSON_TEXT = {b"ringfeed.content": b"json"}
_RANGES = Seen.NOT_INT64 | Seen.NOT_UINT64 | Seen.NOT_DOUBLE
_PLAIN: dict[int, pa.DataType] = {
    0: pa.null(),
    Seen.BOOL: pa.bool_(),
    Seen.FLOAT: pa.float64(),
    Seen.STRING: pa.string(),
}


def infer_field(name: str, shape: _json._Shape) -> pa.Field:
    """Choose the field that holds all that a survey saw, unchanged. JSON text holds anything."""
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
    return pa.field(name, pa.string(), metadata=_JSON_TEXT)


def is_json_text(field: pa.Field) -> bool:
    """Whether a field was inferred or declared to hold JSON text."""
    marked = _JSON_TEXT.items() <= (field.metadata or {}).items()
    return marked or isinstance(field.type, pa.JsonType)


def has_untyped_member(type: pa.DataType) -> bool:
    """Whether the sample held only nulls or empty lists somewhere in an inferred type."""
    return types.is_null(type) or any(has_untyped_member(child.type) for child in _children(type))


class JsonPlan:
    """A schema as the kernel takes it: a tree of nodes, of the kinds that JSON has.

    The kernel gives batches of the schema `parsed`. `casts` has the type that a column must then
    be cast to, by the column's index. `members` says what each node is, except for the row's.
    A type that JSON can't fill raises `ValueError`.
    """

    def __init__(
        self,
        schema: pa.Schema,
        declared: Container[str],
        selective: bool = False,
        bare: bool = False,
    ) -> None:
        self.schema = schema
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
        kind, size, parsed = (Kind.JSON, 0, pa.string()) if is_json_text(field) else _kind(type)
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

    def declared_as(self, type: pa.DataType) -> str:
        """Write the `schema=` that gives this member another type."""
        return self._declared(lambda _: type)

    def declared_for(self, value: bytes) -> str:
        """Write a `schema=` under which this member can hold a JSON value.

        >>> JsonMember.whole(pa.field("x", pa.int64())).declared_for(b"4.5")
        'schema={"x": pa.float64()}'
        """
        survey = _json.Survey(None)
        survey.add(np.frombuffer(b'{"":%b}' % value, np.uint8), False)
        _, _, members = survey.shape()
        shape = members.get("")
        found = _declarable(infer_field("", shape)) if shape else pa.json_()
        return self._declared(lambda have: _widen(have, found))

    def _declared(self, change: Callable[[pa.DataType], pa.DataType]) -> str:
        type = _replace(_declarable(self.column), self.path, change)
        code = spell(type).replace(spell(pa.json_()), "pa.json_()")
        return f'schema={{"{self.column.name}": {code}}}'


def warn_of_types(columns: list[tuple[pa.Field, _json._Shape]], *, is_whole: bool) -> None:
    """Warn of inferred types that may surprise. `is_whole` says that all the data was sampled."""
    found = [pair for column, shape in columns for pair in _walk(JsonMember.whole(column), shape)]
    if mixed := [m for m, seen in found if is_json_text(m.field) and seen & Seen.STRING]:
        _warn(
            mixed,
            "holds strings beside other values, so it is JSON text and its strings keep their "
            f"quotes. Pass {mixed[0].declared_as(pa.string())} to drop them, or "
            f"{mixed[0].declared_as(pa.json_())} to keep them",
        )
    if apart := [m for m, seen in found if types.is_struct(m.field.type) and seen & Seen.DISJOINT]:
        _warn(
            apart,
            "holds objects that share no keys, so each gains the others' keys as nulls. Pass "
            f"{apart[0].declared_as(pa.json_())} to keep them as they are",
        )
    if not is_whole and (empty := [m for m, _ in found if types.is_null(m.field.type)]):
        _warn(
            empty,
            "is null or empty throughout the sample, so a later value would be an error. Give it "
            f"a type, as in {empty[0].declared_as(pa.string())}, or leave it out of columns=",
        )


def _walk(member: JsonMember, shape: _json._Shape) -> Iterator[tuple[JsonMember, int]]:
    """Yield a member and all those inside it, each with the kinds of value that a survey saw."""
    type, (seen, item, keys) = member.field.type, shape
    yield member, seen
    for child in member.children(type):
        inner = keys[child.field.name] if types.is_struct(type) else item
        assert inner
        yield from _walk(child, inner)


def _warn(members: list[JsonMember], text: str) -> None:
    first, *others = (f'"{member.name}"' for member in members)
    more = f" The same goes for {', '.join(others[:8])}." if others else ""
    warnings.warn(printable(f"Column {first} {text}.{more}"), stacklevel=3)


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


def _declarable(field: pa.Field) -> pa.DataType:
    """Return a field's type with `pa.json_()` for JSON text, since `schema=` takes no metadata."""
    if is_json_text(field):
        return pa.json_()
    type = getattr(field.type, "storage_type", field.type)
    return _with_children(type, [_declarable(child) for child in _children(type)])


def _replace(
    type: pa.DataType, path: Sequence[int], change: Callable[[pa.DataType], pa.DataType]
) -> pa.DataType:
    """Change the type at the end of a path of child indices."""
    if not path or not type.num_fields:
        return change(type)
    children = [child.type for child in _children(type)]
    children[path[0]] = _replace(children[path[0]], path[1:], change)
    return _with_children(type, children)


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
