"""Warnings about a sample whose inferred types are true to it, and may still surprise."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from ..._json import Seen
from ...errors import printable
from ...schemas.json.types import is_json_text, spell_with

Shape = tuple[int, "Shape | None", dict[str, "Shape"]]


class _Place(NamedTuple):
    column: pa.Field
    name: str
    path: tuple[int, ...]  # of child indices, below the column
    field: pa.Field
    seen: int

    def declared_as(self, type: pa.DataType) -> str:
        return f'schema={{"{self.column.name}": {spell_with(self.column, self.path, type)}}}'


def has_untyped_place(type: pa.DataType) -> bool:
    """Whether somewhere in it, the sample held only nulls or empty lists."""
    children = (type.field(index).type for index in range(type.num_fields))
    return pa.types.is_null(type) or any(map(has_untyped_place, children))


def warn_of_types(columns: list[tuple[pa.Field, Shape]], *, is_whole: bool) -> None:
    """One warning for each kind of doubt. `is_whole` says that the sample was all the data."""
    places = [
        place
        for column, shape in columns
        for place in _places(_Place(column, column.name, (), column, shape[0]), shape)
    ]
    if mixed := [p for p in places if is_json_text(p.field) and p.seen & Seen.STRING]:
        _warn(
            mixed,
            "holds strings beside other values, so it is JSON text and its strings keep their "
            f"quotes. Pass {mixed[0].declared_as(pa.string())} to drop them, or "
            f"{mixed[0].declared_as(pa.json_())} to keep them",
        )
    if apart := [p for p in places if pa.types.is_struct(p.field.type) and p.seen & Seen.DISJOINT]:
        _warn(
            apart,
            "holds objects that share no keys, so each gains the others' keys as nulls. Pass "
            f"{apart[0].declared_as(pa.json_())} to keep them as they are",
        )
    if not is_whole and (empty := [p for p in places if pa.types.is_null(p.field.type)]):
        _warn(
            empty,
            "is null or empty throughout the sample, so a later value would be an error. Give it "
            f"a type, as in {empty[0].declared_as(pa.string())}, or leave it out of columns=",
        )


def warn_of_wrapped_rows(columns: list[pa.Field], *, bare: bool) -> None:
    """For files of one row each."""
    names = [
        column.name
        for column in columns
        if pa.types.is_list(column.type) and pa.types.is_struct(column.type.value_type)
    ]
    if names:
        option = 'format="json"' if bare else f'field="{names[0]}"'
        text = f'Each file is one row, whose "{names[0]}" is a list of objects'
        warnings.warn(printable(f"{text}. If those are the rows, pass {option}."), stacklevel=2)


def _places(place: _Place, shape: Shape) -> Iterator[_Place]:
    yield place
    type, (_, item, members) = place.field.type, shape
    for index in range(type.num_fields):
        child = type.field(index)
        name, inner = place.name, item
        if pa.types.is_struct(type):
            name, inner = f"{name}.{child.name}", members[child.name]
        assert inner
        yield from _places(_Place(place.column, name, (*place.path, index), child, inner[0]), inner)


def _warn(places: list[_Place], text: str) -> None:
    first, *others = (f'"{place.name}"' for place in places)
    more = f" The same goes for {', '.join(others[:8])}." if others else ""
    warnings.warn(printable(f"Column {first} {text}.{more}"), stacklevel=3)
