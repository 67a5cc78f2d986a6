"""One schema for a whole run: choosing it, and giving it to every batch."""

import re
import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import lru_cache

import pyarrow as pa

from ..errors import ReadError
from ..files.file import File
from ..reader import Source
from .casts import Misfit, cast, common_fields, common_type, keys_of, spell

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
