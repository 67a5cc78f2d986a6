"""One schema for a whole run: choosing it, and giving it to every batch."""

import re
import warnings
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
from pyarrow import types

from .errors import ReadError
from .io.file import File
from .reader import Source

# The common type of two types, and casts that never change a value.

_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_NARROW = (pa.string(), pa.binary())
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


class Misfit(Exception):
    """A column, or a member of one, can't take a type."""

    def __init__(self, column: str, cause: str) -> None:
        super().__init__(column, cause)
        self.column, self.cause = column, cause


def keys_of(names: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Each name with its occurrence, since Arrow lets two fields share a name."""
    seen: Counter[str] = Counter()
    for name in names:
        yield name, seen[name]
        seen[name] += 1


def keyed(fields: Iterable[pa.Field]) -> dict[tuple[str, int], pa.Field]:
    fields = list(fields)
    return dict(zip(keys_of(field.name for field in fields), fields, strict=True))


def common_fields(a: Iterable[pa.Field], b: Iterable[pa.Field], prefix: str = "") -> list[pa.Field]:
    """The fields of both, matched by name. One that either side lacks is nullable."""
    left, right = keyed(a), keyed(b)
    fields = []
    for key, field in (left | right).items():
        if key in left and key in right:
            fields.append(_common_field(left[key], right[key], prefix + field.name))
        else:
            fields.append(field.with_nullable(True))
    return fields


def _common_field(a: pa.Field, b: pa.Field, column: str) -> pa.Field:
    common = common_type(a.type, b.type, column)
    return pa.field(a.name, common, a.nullable or b.nullable, a.metadata)


def common_type(a: pa.DataType, b: pa.DataType, column: str = "") -> pa.DataType:
    """The type for a column that is `a` in one place and `b` in another.

    >>> common_type(pa.list_(pa.int32()), pa.large_list(pa.float32()))
    LargeListType(large_list<item: double>)
    """
    if a == b or types.is_null(b):
        return a
    if types.is_null(a):
        return b
    if types.is_dictionary(a) and types.is_dictionary(b):
        values = common_type(a.value_type, b.value_type, column)
        return pa.dictionary(common_type(a.index_type, b.index_type), values)
    if _plain(a) != a or _plain(b) != b:
        return common_type(_plain(a), _plain(b), column)
    if types.is_struct(a) and types.is_struct(b):
        return pa.struct(common_fields(a, b, column + "."))
    if types.is_map(a) and types.is_map(b):
        keys = _common_field(a.key_field, b.key_field, column)
        return pa.map_(keys, _common_field(a.item_field, b.item_field, column))
    if isinstance(a, _LISTS) and isinstance(b, _LISTS):
        item = _common_field(a.value_field, b.value_field, column)
        if any(isinstance(t, pa.LargeListType | pa.LargeListViewType) for t in (a, b)):
            return pa.large_list(item)
        size = getattr(a, "list_size", -1)
        return pa.list_(item, size if size == getattr(b, "list_size", -1) else -1)
    if a in _TEXT and b in _TEXT:
        return pa.large_string()
    if a in _TEXT + _BYTES and b in _TEXT + _BYTES:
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
        raise Misfit(column, f"is {a} in one place and {b} in another") from None


def _plain(type: pa.DataType) -> pa.DataType:
    if types.is_dictionary(type):
        return type.value_type
    return type.storage_type if isinstance(type, pa.BaseExtensionType) else type


def cast(
    array: pa.Array, field: pa.Field, column: str, unknown: list[str], rounds: bool = False
) -> pa.Array:
    """The same values in the field's type. Struct members that it lacks are added to `unknown`.

    With `rounds`, a number becomes the nearest value of a float type, unless that is infinite.
    """
    if not field.nullable and array.null_count:
        raise Misfit(column, "is declared never null, but is null or absent here")
    try:
        return _cast(array, field.type, column, unknown, rounds)
    except MemoryError:  # pyarrow's is an ArrowException too, but says nothing of the values
        raise
    except pa.ArrowException as error:
        raise Misfit(column, f"is {field.type}, but is {array.type} here ({error})") from None


def _cast(
    array: pa.Array, to: pa.DataType, column: str, unknown: list[str], rounds: bool
) -> pa.Array:
    have = array.type
    if have == to:
        return array
    if isinstance(to, pa.BaseExtensionType):
        if isinstance(have, pa.BaseExtensionType):  # the same storage would mean something else
            raise Misfit(column, f"is {to}, but is {have} here")
        return pa.ExtensionArray.from_storage(
            to, _cast(array, to.storage_type, column, unknown, rounds)
        )
    if isinstance(have, pa.BaseExtensionType):
        return _cast(array.storage, to, column, unknown, rounds)
    if array.null_count == len(array):
        return pa.nulls(len(array), to)
    if types.is_dictionary(to):
        if not types.is_dictionary(have):
            array = array.dictionary_encode()
        values = _cast(array.dictionary, to.value_type, column, unknown, rounds)
        indices = array.indices.cast(to.index_type)
        return pa.DictionaryArray.from_arrays(indices, values, ordered=to.ordered)
    if types.is_dictionary(have):
        return _cast(array.dictionary_decode(), to, column, unknown, rounds)
    if types.is_struct(have) and types.is_struct(to):
        return _cast_struct(array, to, column, unknown, rounds)
    if types.is_map(have) and types.is_map(to):
        entries = array.view(pa.list_(have.field(0)))
        renamed = pa.struct([to.key_field.with_name(have.key_field.name),
                             to.item_field.with_name(have.item_field.name)])  # fmt: skip
        return _cast(
            entries, pa.list_(have.field(0).with_type(renamed)), column, unknown, rounds
        ).view(to)
    if isinstance(have, _LISTS) and isinstance(to, _LISTS):
        return _cast_list(array, to, column, unknown, rounds)
    is_number = types.is_floating(have) or types.is_integer(have) or types.is_decimal(have)
    if rounds and is_number and types.is_floating(to):
        return _round(array, to, column)
    return _cast_values(array, to, column)


def _cast_struct(
    array: pa.Array, to: pa.DataType, column: str, unknown: list[str], rounds: bool
) -> pa.Array:
    members = dict(zip(keyed(array.type), range(array.type.num_fields), strict=True))
    flat, children = array.flatten(), []
    for key, field in keyed(to).items():
        child = flat[members.pop(key)] if key in members else pa.nulls(len(array))
        if child.null_count == array.null_count:  # null only where the struct itself is
            field = field.with_nullable(True)
        children.append(cast(child, field, f"{column}.{field.name}", unknown, rounds))
    unknown += [f"{column}.{name}" for name, _ in members]
    return pa.Array.from_buffers(to, len(array), [_validity(array)], children=children)


def _cast_list(
    array: pa.Array, to: pa.DataType, column: str, unknown: list[str], rounds: bool
) -> pa.Array:
    values = cast(array.flatten(), to.value_field, column, unknown, rounds)
    lengths = array.value_lengths().fill_null(0).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    if isinstance(to, pa.ListType | pa.ListViewType):
        if len(values) >= 2**31:
            raise Misfit(column, f"is {to}, but has too many values here")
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
            raise Misfit(column, f"is {to}, but holds {str(array[index])!r} ({array.type})")
    return result


def _cast_values(array: pa.Array, to: pa.DataType, column: str) -> pa.Array:
    """Arrow's safe cast still rounds floats and turns "007" into 7, so the way back is checked."""
    have = array.type
    if (types.is_integer(have) and types.is_integer(to)) or {have, to} <= {*_TEXT, *_BYTES}:
        return array.cast(to)
    result = array.cast(to)
    back = result.cast(have, safe=False)
    if back.equals(array):
        return result
    import pyarrow.compute as pc

    if types.is_floating(have):
        array, back = array.cast(pa.float64()), back.cast(pa.float64())
    changed = pc.not_equal(array, back)
    if types.is_floating(have):
        changed = pc.and_not(changed, pc.and_(pc.is_nan(array), pc.is_nan(back)))
    if values := array.filter(changed):
        raise Misfit(column, f"is {to}, but holds {str(values[0])[:80]!r} ({have})")
    return result


def spell(type: pa.DataType) -> str:
    """A type as Python code, for a message that says what to pass.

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


_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_IN_SOME_FILES = {b"ringfeed.files": b"some"}


def settle(schema: pa.Schema, source: Source) -> pa.Schema:
    """A reader's schema, with the columns and the types that were asked for.

    >>> source = Source((), columns=("y",), types={"y": pa.float64()})
    >>> settle(pa.schema({"x": pa.string(), "y": pa.int64()}), source)
    y: double
    """
    if not schema.names:  # every file is empty, so no name can be wrong
        names = source.types if source.columns is None else source.columns
        schema = pa.schema(dict.fromkeys(names, pa.null()))
    # A reader may leave out what isn't selected, so the types of those columns go unchecked.
    check_names(source.types if source.columns is None else source.columns, schema.names)
    fields = list(schema)
    if source.columns is not None:
        places = [schema.get_all_field_indices(name) for name in dict.fromkeys(source.columns)]
        fields = [fields[index] for indices in places for index in sorted(indices)]
    fields = [
        pa.field(f.name, source.types[f.name]) if f.name in source.types else f for f in fields
    ]
    return pa.schema(fields, schema.metadata)


def check_names(asked: Iterable[str], known: Sequence[str]) -> None:
    """Refuse a column that the data doesn't have."""
    names = dict.fromkeys(known)
    for name in asked:
        if name not in names:
            raise ValueError(f"Unknown column {name!r}. Known: {', '.join(map(repr, names))}.")


def unify(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """The schema that holds them all: columns matched by name, in order of first appearance.

    >>> unify([pa.schema({"x": pa.int64()}), pa.schema({"y": pa.string(), "x": pa.float32()})])
    x: double
    y: string
    """
    common = None
    for schema in schemas:
        if common is None:
            common = schema
        elif not common.equals(schema):
            try:
                common = pa.schema(common_fields(common, schema), common.metadata)
            except Misfit as misfit:
                raise ValueError(
                    f'column "{misfit.column}" {misfit.cause}. Pass schema= with a type that '
                    "holds both, or leave the column out of columns=."
                ) from None
    return pa.schema([]) if common is None else common


def unify_files(schemas: Mapping[str, pa.Schema], source: Source) -> pa.Schema:
    """Unify stored schemas, by path. Columns that are deselected or given a type never clash."""
    distinct: dict[str, pa.Schema] = {}
    last = None
    for path, schema in schemas.items():
        if last is None or not schema.equals(last):
            distinct[path] = last = schema
    if distinct:
        known = [name for schema in distinct.values() for name in schema.names]
        check_names([*(source.columns or ()), *source.types], known)
    selected = None if source.columns is None else set(source.columns)
    common: list[pa.Schema] = []
    for path, schema in distinct.items():
        fields = [
            pa.field(field.name, source.types[field.name]) if field.name in source.types else field
            for field in schema
            if selected is None or field.name in selected
        ]
        try:
            common = [unify([*common, pa.schema(fields, schema.metadata)])]
        except ValueError as error:
            raise ReadError(path, str(error)) from None
    unified = unify(common)
    for index, field in enumerate(unified):
        is_index = _PANDAS_INDEX.fullmatch(field.name) and selected is None
        if is_index and any(field.name not in schema.names for schema in distinct.values()):
            unified = unified.set(index, field.with_metadata(_IN_SOME_FILES))
    return unified


def leftover_indexes(schema: pa.Schema) -> list[str]:
    """The columns that pandas wrote, unasked, into some files and not into others."""
    return [field.name for field in schema if field.metadata == _IN_SOME_FILES]


def conform(
    batch: pa.RecordBatch,
    schema: pa.Schema,
    file: File,
    *,
    selected: bool = False,
    named: Container[str] = (),
) -> pa.RecordBatch:
    """The batch in `schema`, with no value changed. Columns that it lacks are null.

    Columns that `schema` lacks are dropped, with a warning unless it holds only those `selected`.
    A float type may round in the columns whose type the user has `named`.
    """
    if batch.schema.equals(schema):
        return batch
    places, others = _places(tuple(batch.schema.names), tuple(schema.names))
    columns, unknown = [], list[str]()
    for place, field in zip(places, schema, strict=True):
        column = pa.nulls(len(batch)) if place is None else batch.column(place)
        try:
            columns.append(cast(column, field, field.name, unknown, field.name in named))
        except Misfit as misfit:
            raise _misfit_error(file, field, column.type, misfit) from None
    if not selected:
        unknown += others
    for name in unknown:  # the text names no file, so that Python shows it once
        warnings.warn(
            f"Column {name!r} is left out: it isn't in the schema, which was settled without it.",
            stacklevel=1,
        )
    if not columns:
        return batch.select([])  # which keeps the number of rows
    return pa.RecordBatch.from_arrays(columns, schema=schema)


@lru_cache(maxsize=16)
def _places(have: tuple[str, ...], wanted: tuple[str, ...]) -> tuple[list[int | None], list[str]]:
    """Where each wanted column is among those that a batch has, and which of those are left."""
    places = {key: index for index, key in enumerate(keys_of(have))}
    return [places.pop(key, None) for key in keys_of(wanted)], [name for name, _ in places]


def _misfit_error(file: File, field: pa.Field, found: pa.DataType, misfit: Misfit) -> ReadError:
    try:
        wider = common_type(field.type, found)
    except Misfit:
        wider = found
    if wider == field.type and not pa.types.is_null(found):
        wider = found
    remedy = f'Pass schema={{"{field.name}": {spell(wider)}}}.'
    return ReadError(file.path, f'column "{misfit.column}" {misfit.cause}', remedy=remedy)
