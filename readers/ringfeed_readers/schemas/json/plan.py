"""A schema as the native parser takes it: a tree of the kinds that JSON has."""

from collections.abc import Container
from typing import NamedTuple

import pyarrow as pa
from pyarrow import types

from ... import _json
from ..._json import Kind
from .types import is_json_text, with_children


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
