"""One schema for a whole run: choosing it, and casting every batch to it with no value changed."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import types

from .errors import Doubt, ReadError
from .io.file import File
from .json_value import JSON_VALUE
from .memory import BINARY_TYPES, LIST_CLASSES, TEXT_TYPES
from .reader import SAMPLE_FILES, Source

_STRINGS = TEXT_TYPES + BINARY_TYPES
_NARROW = (pa.string(), pa.binary())  # their offsets are int32
_LISTS = (*LIST_CLASSES, pa.FixedSizeListType)
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_IN_SOME_FILES = {b"ringfeed.files": b"some"}
_CLASH_REMEDY = "Pass schema= with a type that holds both, or leave the column out of columns=."

# A name and the count of its earlier uses, since Arrow lets fields share a name.
ColumnKey: TypeAlias = tuple[str, int]
_Fields: TypeAlias = pa.Schema | pa.StructType


def declared_types(schema: pa.Schema | Mapping[str, Any]) -> dict[str, pa.DataType]:
    """Read what a user passed as `schema=`. Beside Arrow's own aliases, it may hold "json"."""
    if isinstance(schema, Mapping):
        schema = {name: JSON_VALUE if type == "json" else type for name, type in schema.items()}
    return {field.name: field.type for field in pa.schema(schema)}


def settle(schema: pa.Schema, source: Source) -> pa.Schema:
    """Give a reader's schema the columns and the types that the user asked for.

    >>> source = Source((), columns=("y",), types={"y": pa.float64()})
    >>> settle(pa.schema({"x": pa.string(), "y": pa.int64()}), source)
    y: double
    """
    if not schema.names:  # every file is empty, so no name can be wrong
        names = source.types if source.columns is None else source.columns
        schema = pa.schema(dict.fromkeys(names, pa.null()))
    # A reader may leave out what isn't selected, so the types of those columns go unchecked.
    asked = source.types if source.columns is None else source.columns
    check_names(asked, schema.names, source)
    fields = [*schema, *(pa.field(name, pa.null()) for name in asked if name not in schema.names)]
    if source.columns is not None:
        order = {name: place for place, name in enumerate(dict.fromkeys(source.columns))}
        fields = sorted((f for f in fields if f.name in order), key=lambda f: order[f.name])
    return pa.schema(_retyped(fields, source), schema.metadata)


def unify_files(schemas: Mapping[str, pa.Schema], source: Source) -> pa.Schema:
    """Find the schema that holds the stored schemas of some files, which are given by path.

    Columns that are deselected or given a type never clash.
    """
    if not schemas:
        return pa.schema([])
    distinct: dict[str, pa.Schema] = {}
    last = None
    for path, schema in schemas.items():
        if last is None or not schema.equals(last):
            distinct[path] = last = schema
    known = [name for schema in distinct.values() for name in schema.names]
    check_names([*(source.columns or ()), *source.types], known, source)
    refuse_unrelated({path: schema.names for path, schema in distinct.items()}, source)
    selected = None if source.columns is None else set(source.columns)
    unified = None
    for path, schema in distinct.items():
        fields = [field for field in schema if selected is None or field.name in selected]
        own = pa.schema(_retyped(fields, source), schema.metadata)
        if unified is None:
            unified = own
        elif not unified.equals(own):
            try:
                unified = pa.schema(_common_fields(unified, own), unified.metadata)
            except _Misfit as misfit:
                raise ReadError(path, f"{misfit}. {_CLASH_REMEDY}") from None
    assert unified is not None
    for index, field in enumerate(unified):
        is_index = _PANDAS_INDEX.fullmatch(field.name) and selected is None
        if is_index and any(field.name not in schema.names for schema in distinct.values()):
            unified = unified.set(index, field.with_metadata(_IN_SOME_FILES))
    return unified


def refuse_unrelated(columns: Mapping[str, Sequence[str]], source: Source) -> None:
    """Refuse files, given by path, whose columns have no link, unless some of each are named."""
    tables = {
        path: own
        for path, names in columns.items()
        if (own := {name for name in names if name and not _PANDAS_INDEX.fullmatch(name)})
    }
    first = next(iter(tables), "")
    linked = tables.get(first, set())
    while more := [own for own in tables.values() if own & linked and own - linked]:
        linked = linked.union(*more)
    named = {*(source.columns or ()), *source.types}
    for path, own in tables.items():
        if not own & linked and not (own & named and linked & named):
            every = [*dict.fromkeys(name for names in columns.values() for name in names if name)]
            remedy = f"Read each table by itself, or pass columns={every} to fill in nulls."
            raise Doubt(path, f"has no column in common with {first!r}", remedy=remedy)


def leftover_indexes(schema: pa.Schema) -> list[str]:
    """List the index columns that pandas wrote, unasked, into some files and not into others."""
    return [field.name for field in schema if field.metadata == _IN_SOME_FILES]


def conform(batch: pa.RecordBatch, schema: pa.Schema, file: File, source: Source) -> pa.RecordBatch:
    """Cast a batch to `schema`, with no value changed. Columns that the batch lacks are null.

    Where the user has named a column's type, a float may round and a struct may leave members out.
    """
    if batch.schema.equals(schema):
        return batch
    indices = positions(batch.schema.names)
    columns = []
    for key, field in keyed(schema).items():
        column = batch.column(indices.pop(key)) if key in indices else pa.nulls(len(batch))
        caster = _Caster(rounds=field.name in source.types)
        try:
            columns.append(caster.cast(column, field, field.name))
        except _Misfit as misfit:
            remedy = f"Pass {spell_schema({field.name: _wider(field.type, column.type)})}."
            raise ReadError(file.path, str(misfit), remedy=remedy) from None
        for member in caster.dropped:
            refuse_new_member(member, field.name, _wider(field.type, column.type), file, source)
    if indices and source.takes_new_columns:
        refuse_new_columns(batch.schema, schema, file)
    if not columns:
        return batch.select([])  # unlike a new batch, this keeps the number of rows
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def refuse_new_columns(found: pa.Schema, schema: pa.Schema, file: File) -> None:
    """Refuse the columns that a chunk has and the sample lacked, so that none is lost unseen."""
    known = positions(schema.names)
    new = {
        field.name: field.type
        for key, field in keyed(found).items()
        if not (key in known or types.is_null(field.type) or _PANDAS_INDEX.fullmatch(field.name))
    }
    if new:
        raise _late(file, next(iter(new)), new)


def refuse_new_member(
    member: str, column: str, wider: pa.DataType, file: File, source: Source
) -> None:
    """Refuse a new member inside a column, unless nothing would have delivered it."""
    if column not in source.types and (source.used is None or column in source.used):
        raise _late(file, member, {column: wider})


def check_names(asked: Iterable[str], known: Sequence[str], source: Source) -> None:
    """Refuse a column that the data doesn't have. A declared one may be in an unsampled file."""
    names = dict.fromkeys(known)
    unseen = source.types if len(source.files) > SAMPLE_FILES else ()
    for name in asked:
        if name not in names and name not in unseen:
            raise ValueError(f"Unknown column {name!r}. Known: {', '.join(map(repr, names))}.")


def positions(names: Iterable[str]) -> dict[ColumnKey, int]:
    """Give each name's index, under a key that tells repeated names apart.

    >>> positions("aba")
    {('a', 0): 0, ('b', 0): 1, ('a', 1): 2}
    """
    seen: Counter[str] = Counter()
    indices = {}
    for index, name in enumerate(names):
        indices[name, seen[name]] = index
        seen[name] += 1
    return indices


def keyed(fields: _Fields) -> dict[ColumnKey, pa.Field]:
    return dict(zip(positions(fields.names), fields, strict=True))


def spell_schema(columns: Mapping[str, pa.DataType]) -> str:
    """Write the `schema=` that gives columns these types.

    >>> spell_schema({"x": pa.int8(), "y": pa.list_(JSON_VALUE)})
    'schema={"x": pa.int8(), "y": "json"}'
    """
    pairs = []
    for name, type in columns.items():
        has_json = type == JSON_VALUE or JSON_VALUE.extension_name in str(type)
        code = '"json"' if has_json else spell(type)
        pairs.append(f"{json.dumps(name, ensure_ascii=False)}: {code}")
    return f"schema={{{', '.join(pairs)}}}"


def spell(type: pa.DataType) -> str:
    """Write a type as Python code, for a message that says what to pass.

    >>> spell(pa.list_(pa.float32(), 3))
    'pa.list_(pa.float32(), 3)'
    """
    if types.is_struct(type):
        return f"pa.struct({{{', '.join(f'{f.name!r}: {spell(f.type)}' for f in type)}}})"
    if types.is_map(type):
        return f"pa.map_({spell(type.key_type)}, {spell(type.item_type)})"
    if types.is_fixed_size_list(type):
        return f"pa.list_({spell(type.value_type)}, {type.list_size})"
    if isinstance(type, _LISTS):
        return f"pa.{'list_' if types.is_list(type) else 'large_list'}({spell(type.value_type)})"
    if types.is_timestamp(type):
        return f"pa.timestamp({type.unit!r}{f', {type.tz!r}' if type.tz else ''})"
    if types.is_decimal(type):
        return f"pa.decimal{type.bit_width}({type.precision}, {type.scale})"
    if types.is_floating(type):
        return f"pa.float{type.bit_width}()"
    if types.is_dictionary(type):
        return f"pa.dictionary({spell(type.index_type)}, {spell(type.value_type)})"
    name = "bool_" if types.is_boolean(type) else str(type)
    return f"pa.{name}()" if name.isidentifier() else f"<{name}>"


class _Misfit(Exception):
    """A column, or a member of one, can't take a type."""

    def __init__(self, column: str, cause: str) -> None:
        super().__init__(f'column "{column}" {cause}')


def _retyped(fields: Iterable[pa.Field], source: Source) -> list[pa.Field]:
    return [pa.field(f.name, source.types[f.name]) if f.name in source.types else f for f in fields]


def _late(file: File, name: str, columns: Mapping[str, pa.DataType]) -> Doubt:
    cause = f'"{name}" first appears here, after the sample that settled the schema'
    remedy = f"Pass {spell_schema(columns)} to read it, or list what you need in columns=."
    return Doubt(file.path, cause, remedy=remedy)


def _wider(have: pa.DataType, found: pa.DataType) -> pa.DataType:
    """Choose the type to suggest for a column that can't hold what was found."""
    try:
        wider = _common_type(have, found)
    except _Misfit:
        return found
    return found if wider == have and not types.is_null(found) else wider


def _common_fields(a: _Fields, b: _Fields, prefix: str = "") -> list[pa.Field]:
    """Match fields by name, in order of first appearance. One that a side lacks is nullable."""
    left, right = keyed(a), keyed(b)
    fields = []
    for key, field in (left | right).items():
        if key in left and key in right:
            fields.append(_common_field(left[key], right[key], prefix + field.name))
        else:
            fields.append(field.with_nullable(True))
    return fields


def _common_field(a: pa.Field, b: pa.Field, column: str) -> pa.Field:
    common = _common_type(a.type, b.type, column)
    return pa.field(a.name, common, a.nullable or b.nullable, a.metadata)


def _common_type(a: pa.DataType, b: pa.DataType, column: str = "") -> pa.DataType:
    """Find the type for a column that is `a` in one place and `b` in another.

    >>> _common_type(pa.list_(pa.int32()), pa.large_list(pa.float32()))
    LargeListType(large_list<item: double>)
    """
    if a == b or types.is_null(b):
        return a
    if types.is_null(a):
        return b
    if types.is_dictionary(a) and types.is_dictionary(b):
        values = _common_type(a.value_type, b.value_type, column)
        return pa.dictionary(_common_type(a.index_type, b.index_type), values)
    if _unwrapped(a) != a or _unwrapped(b) != b:
        return _common_type(_unwrapped(a), _unwrapped(b), column)
    if types.is_struct(a) and types.is_struct(b):
        return pa.struct(_common_fields(a, b, column + "."))
    if types.is_map(a) and types.is_map(b):
        keys = _common_field(a.key_field, b.key_field, column)
        return pa.map_(keys, _common_field(a.item_field, b.item_field, column))
    if isinstance(a, _LISTS) and isinstance(b, _LISTS):
        item = _common_field(a.value_field, b.value_field, column)
        if any(isinstance(t, pa.LargeListType | pa.LargeListViewType) for t in (a, b)):
            return pa.large_list(item)
        size = getattr(a, "list_size", -1)
        return pa.list_(item, size if size == getattr(b, "list_size", -1) else -1)
    if a in TEXT_TYPES and b in TEXT_TYPES:
        return pa.large_string()
    if a in _STRINGS and b in _STRINGS:
        return pa.binary() if a in _NARROW and b in _NARROW else pa.large_binary()
    for one, other in ((a, b), (b, a)):
        if types.is_integer(one) and types.is_floating(other):
            return pa.float64()
        if types.is_uint64(one) and types.is_integer(other):
            return one  # no integer type holds both, and a negative value is refused when read
    try:
        pair = [pa.schema({"": a}), pa.schema({"": b})]
        return pa.unify_schemas(pair, promote_options="permissive").field(0).type
    except pa.ArrowException:
        raise _Misfit(column, f"is {a} in one place and {b} in another") from None


def _unwrapped(type: pa.DataType) -> pa.DataType:
    if types.is_dictionary(type):
        return type.value_type
    return type.storage_type if isinstance(type, pa.BaseExtensionType) else type


class _Caster:
    """Gives arrays other types with no value changed, and lists the members it has `dropped`.

    With `rounds`, a number becomes the nearest value of a float type, unless that is infinite.
    """

    def __init__(self, rounds: bool) -> None:
        self._rounds, self.dropped = rounds, list[str]()

    def cast(self, array: pa.Array, field: pa.Field, column: str) -> pa.Array:
        if not field.nullable and array.null_count:
            raise _Misfit(column, "is declared never null, but is null or absent here")
        try:
            return self._cast(array, field.type, column)
        except MemoryError:  # pyarrow's MemoryError is also an ArrowException, but is no misfit
            raise
        except pa.ArrowException as error:
            raise _Misfit(column, f"is {field.type}, but is {array.type} here ({error})") from None

    def _cast(self, array: pa.Array, to: pa.DataType, column: str) -> pa.Array:
        have = array.type
        if have == to:
            return array
        if isinstance(to, pa.BaseExtensionType):
            if isinstance(have, pa.BaseExtensionType):  # its storage would take on another meaning
                raise _Misfit(column, f"is {to}, but is {have} here")
            storage = self._cast(array, to.storage_type, column)
            return pa.ExtensionArray.from_storage(to, storage)
        if isinstance(have, pa.BaseExtensionType):
            return self._cast(array.storage, to, column)
        if array.null_count == len(array):
            return pa.nulls(len(array), to)
        if types.is_dictionary(to):
            if not types.is_dictionary(have):
                array = array.dictionary_encode()
            values = self._cast(array.dictionary, to.value_type, column)
            indices = array.indices.cast(to.index_type)
            return pa.DictionaryArray.from_arrays(indices, values, ordered=to.ordered)
        if types.is_dictionary(have):
            return self._cast(array.dictionary_decode(), to, column)
        if types.is_struct(have) and types.is_struct(to):
            return self._cast_struct(array, to, column)
        if types.is_map(have) and types.is_map(to):
            entries = array.view(pa.list_(have.field(0)))
            key = to.key_field.with_name(have.key_field.name)
            item = to.item_field.with_name(have.item_field.name)
            as_list = pa.list_(have.field(0).with_type(pa.struct([key, item])))
            return self._cast(entries, as_list, column).view(to)
        if isinstance(have, _LISTS) and isinstance(to, _LISTS):
            return self._cast_list(array, to, column)
        is_number = types.is_floating(have) or types.is_integer(have) or types.is_decimal(have)
        if self._rounds and is_number and types.is_floating(to):
            return _round(array, to, column)
        return _cast_values(array, to, column)

    def _cast_struct(self, array: pa.Array, to: pa.DataType, column: str) -> pa.Array:
        members = positions(array.type.names)
        flat, children = array.flatten(), []
        for key, field in keyed(to).items():
            child = flat[members.pop(key)] if key in members else pa.nulls(len(array))
            if child.null_count == array.null_count:  # the member is null only where its struct is
                field = field.with_nullable(True)
            children.append(self.cast(child, field, f"{column}.{field.name}"))
        lost = (name for (name, _), at in members.items() if flat[at].null_count < len(array))
        self.dropped += [f"{column}.{name}" for name in lost]
        return pa.Array.from_buffers(to, len(array), [_validity(array)], children=children)

    def _cast_list(self, array: pa.Array, to: pa.DataType, column: str) -> pa.Array:
        values = self.cast(array.flatten(), to.value_field, column)
        lengths = array.value_lengths().fill_null(0).to_numpy()
        offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        if isinstance(to, pa.ListType | pa.ListViewType):
            if len(values) >= 2**31:
                raise _Misfit(column, f"is {to}, but has too many values here")
            offsets = offsets.astype(np.int32)
        buffers = [_validity(array), pa.py_buffer(offsets)]
        if isinstance(to, pa.ListViewType | pa.LargeListViewType):
            buffers.append(pa.py_buffer(np.diff(offsets)))
        if types.is_fixed_size_list(to):
            ragged = pa.large_list(to.value_field)
            return pa.Array.from_buffers(ragged, len(array), buffers, children=[values]).cast(to)
        return pa.Array.from_buffers(to, len(array), buffers, children=[values])


def _validity(array: pa.Array) -> pa.Buffer | None:
    return array.is_valid().buffers()[1] if array.null_count else None


def _round(array: pa.Array, to: pa.DataType, column: str) -> pa.Array:
    wide = array if types.is_floating(array.type) else array.cast(pa.float64(), safe=False)
    result = wide.cast(to, safe=False)
    infinite = np.isinf(result.to_numpy(zero_copy_only=False))
    if infinite.any():
        for index in np.flatnonzero(infinite & ~np.isinf(wide.to_numpy(zero_copy_only=False))):
            raise _Misfit(column, f"is {to}, but holds {str(array[index])!r} ({array.type})")
    return result


def _cast_values(array: pa.Array, to: pa.DataType, column: str) -> pa.Array:
    """Cast there and back, because Arrow's safe cast still rounds floats and makes 7 of "007"."""
    have = array.type
    result = array.cast(to)
    if (types.is_integer(have) and types.is_integer(to)) or {have, to} <= {*_STRINGS}:
        return result
    back = result.cast(have, safe=False)
    if back.equals(array):
        return result
    import pyarrow.compute as pc

    if types.is_floating(have):
        array, back = array.cast(pa.float64()), back.cast(pa.float64())
        both_nan = pc.and_(pc.is_nan(array), pc.is_nan(back))
        changed = pc.and_not(pc.not_equal(array, back), both_nan)
    else:
        changed = pc.not_equal(array, back)
    if values := array.filter(changed):
        raise _Misfit(column, f"is {to}, but holds {str(values[0])[:80]!r} ({have})")
    return result
