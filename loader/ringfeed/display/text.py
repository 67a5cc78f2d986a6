"""A preview as plain text."""

import textwrap
from collections.abc import Iterator

from ringfeed_readers.errors import printable

from .cells import cell, counted, cut, is_number, type_text, width_of
from .preview import Preview

_GAP = "  "
_NARROWEST_CUT = 32


def as_text(preview: Preview, width: int, max_columns: int | None = None) -> str:
    """A heading and a table. Columns that don't fit in `width` go on in another table below."""
    fields = list(preview.schema)[:max_columns]
    whole = [_column(preview, index, width) for index in range(len(fields))]
    limit = _fair_limit([_width(column) for column in whole], width)
    columns = [_column(preview, index, limit) for index in range(len(fields))]
    lines = [preview.title, *preview.details]
    padded = [_padded(c, is_number(f.type)) for c, f in zip(columns, fields, strict=True)]
    for table in _tables(padded, width):
        lines += ["", *(_GAP.join(line).rstrip() for line in zip(*table, strict=True))]
    notes = [
        f"{printable(field.name)}: {type_text(field.type)}"
        for field, column in zip(fields, columns, strict=True)
        if column[:2] != [printable(field.name), type_text(field.type)]
    ]
    if max_columns is not None:
        notes = [cut(note, 4 * width) for note in notes]
    if hidden := len(preview.schema) - len(fields):
        notes.append(f"And {counted(hidden, 'more column')}: see .schema.")
    notes += preview.notes
    if preview.problem:
        notes.append(preview.problem)
    if notes:
        wrapper = textwrap.TextWrapper(
            width, subsequent_indent=_GAP, break_long_words=False, break_on_hyphens=False
        )
        lines += ["", *map(wrapper.fill, notes)]
    return "\n".join(lines)


def _column(preview: Preview, index: int, limit: int) -> list[str]:
    """The name, the type and the values."""
    field = preview.schema.field(index)
    values = ("".join(map(str, cell(row[index], limit))) for row in preview.rows)
    return [cut(printable(field.name), limit), cut(type_text(field.type), limit), *values]


def _width(column: list[str]) -> int:
    return max(map(width_of, column))


def _fair_limit(widths: list[int], width: int) -> int:
    """Narrow columns stay whole, and the wide ones share what room is left."""
    room = width - len(_GAP) * (len(widths) - 1)
    for done, own in enumerate(sorted(widths)):
        share = room // (len(widths) - done)
        if own > share:
            return min(width, max(share, _NARROWEST_CUT))
        room -= own
    return width


def _padded(column: list[str], right: bool) -> list[str]:
    width = _width(column)
    spaces = [" " * (width - width_of(text)) for text in column]
    padded = [s + text if right else text + s for text, s in zip(column, spaces, strict=True)]
    return [*padded[:2], "-" * width, *padded[2:]]


def _tables(columns: list[list[str]], width: int) -> Iterator[list[list[str]]]:
    table: list[list[str]] = []
    for column in columns:
        if table and sum(_width(c) + len(_GAP) for c in table) + _width(column) > width:
            yield table
            table = []
        table.append(column)
    if table:
        yield table
