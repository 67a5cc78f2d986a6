"""What is shown of some records: where they come from, their schema and their first rows."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from typing import NamedTuple

import pyarrow as pa

from ringfeed_readers.errors import ReadError, printable

from .cells import Image, Part, cell, counted, cut, is_number, plain, type_text, width_of


@dataclass
class Preview:
    """Its text is printable, but for what is in `schema` and `rows`."""

    title: str
    details: list[str]
    total: int | None = None
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    rows: list[list[pa.Scalar]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: Exception | None = None  # that stopped the reading

    @property
    def problem(self) -> str | None:
        if self.error is None:
            return None
        kind = "" if isinstance(self.error, ReadError) else f"{type(self.error).__name__}: "
        return printable(f"Can't be read: {kind}{self.error}"[:1000])


# A preview as plain text.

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


# Small copies of images, to put in a page. The data's own bytes never get there.

_SIDE = 80
_MAX_PIXELS = 1 << 25  # decoded; a small file can claim far more


class Size(NamedTuple):
    width: int
    height: int


class Thumbnail(NamedTuple):
    uri: str
    shown: Size
    original: Size


def thumbnail(image: Image) -> Thumbnail | None:
    """None if the image can't be decoded."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _thumbnail(image)
    except Exception:  # Pillow's decoders raise errors of many kinds
        return None


def _thumbnail(image: Image) -> Thumbnail | None:
    import PIL.Image

    with PIL.Image.open(io.BytesIO(image.data), formats=[image.format]) as opened:
        original = Size(*opened.size)
        opened.draft("RGB", (2 * _SIDE, 2 * _SIDE))
        if opened.width * opened.height > _MAX_PIXELS:
            return None
        # Converting would clip 16-bit values.
        source = opened.point(lambda value: value / 257) if opened.mode == "I;16" else opened
        clear = "A" in opened.getbands() or "transparency" in opened.info
        small = source.convert("RGBA" if clear else "RGB")
    small.thumbnail((_SIDE, _SIDE))
    small.info.clear()  # a colour profile can outweigh the pixels
    kind = "png" if clear or max(original) <= _SIDE else "jpeg"
    out = io.BytesIO()
    small.save(out, kind)
    zoom = max(1, min(2, _SIDE // max(small.size)))
    uri = f"data:image/{kind};base64,{base64.b64encode(out.getvalue()).decode()}"
    return Thumbnail(uri, Size(small.width * zoom, small.height * zoom), original)


# A preview as HTML. All text from data goes through `escape`.

_VALUE_WIDTH = 100
_NAME_WIDTH = 60
_WRAPPED_WIDTH = 32
_MAX_THUMBNAILS = 8  # in a row

# Text has the page's own colour, and the rest is grey, so that any theme suits.
_STYLE = """
.ringfeed p{margin:0 0 .3em;overflow-wrap:anywhere}
.ringfeed .dim{opacity:.7;font-weight:normal}
.ringfeed .rows{overflow-x:auto;margin:.5em 0;scrollbar-color:#888 transparent}
.ringfeed table{border-collapse:collapse;table-layout:auto;width:auto;margin:0;color:inherit}
.ringfeed .rows th,.ringfeed .rows td{padding:.3em .7em;text-align:left;vertical-align:middle;\
white-space:pre;max-width:none;font-size:13px;border-bottom:1px solid #8884}
.ringfeed .rows th{vertical-align:top;border-bottom-color:#888}
.ringfeed .rows .number{text-align:right;font-variant-numeric:tabular-nums}
.ringfeed .rows .long{white-space:pre-wrap;overflow-wrap:anywhere;min-width:16em;max-width:30em}
.ringfeed img{display:inline;vertical-align:middle;margin:0;max-width:none;background:#ccc}
.ringfeed .problem{border-left:3px solid #e5534b;padding-left:.6em}
"""


def as_html(preview: Preview, max_columns: int) -> str:
    fields = list(preview.schema)[:max_columns]
    notes = list(preview.notes)
    if hidden := len(preview.schema) - len(fields):
        notes.insert(0, f"And {counted(hidden, 'more column')}: see .schema.")
    parts = [f"<p><b>Records</b>: {escape(preview.title)}</p>", *map(_note, preview.details)]
    if fields:
        head = "".join(map(_heading, fields))
        body = "".join(_row(row[: len(fields)]) for row in preview.rows)
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        parts.append(f'<div class="rows">{table}</div>')
    parts += map(_note, notes)
    if preview.problem:
        parts.append(f'<p class="problem">{escape(preview.problem)}</p>')
    # Without the last two classes, a notebook would set text between dollar signs as a formula.
    classes = "ringfeed tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}"><style>{_STYLE}</style>{"".join(parts)}</div>'


def _note(text: str) -> str:
    return f'<p class="dim">{escape(text)}</p>'


def _heading(field: pa.Field) -> str:
    name, kind = cut(printable(field.name), _NAME_WIDTH), cut(type_text(field.type), _VALUE_WIDTH)
    look = _look(field.type, max(len(name), len(kind)))
    return f'<th{look}>{escape(name)}<br><span class="dim">{escape(kind)}</span></th>'


def _look(kind: pa.DataType, width: int) -> str:
    if is_number(kind):
        return ' class="number"'
    return ' class="long"' if width > _WRAPPED_WIDTH else ""


def _row(values: list[pa.Scalar]) -> str:
    cells, images = [], 0
    for value in values:
        parts = cell(value, _VALUE_WIDTH)
        shown = []
        for part in parts:
            if isinstance(part, Image):
                images += 1
            shown.append(_part(part) if images <= _MAX_THUMBNAILS else escape(str(part)))
        content = "".join(shown) if plain(value).is_valid else '<i class="dim">null</i>'
        look = _look(value.type, sum(len(str(part)) for part in parts))
        cells.append(f"<td{look}>{content}</td>")
    return f"<tr>{''.join(cells)}</tr>"


def _part(part: Part) -> str:
    small = thumbnail(part) if isinstance(part, Image) else None
    if small is None:
        return escape(str(part))
    label = escape(f"{str(part)[1:-1]}, {small.original.width} x {small.original.height}")
    size = f'width="{small.shown.width}" height="{small.shown.height}"'
    return f'<img src="{small.uri}" {size} alt="{label}" title="{label}">'
