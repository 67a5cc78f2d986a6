"""A preview as HTML. All text from data goes through `escape`."""

from html import escape

import pyarrow as pa

from ringfeed_readers.errors import printable

from .cells import Image, Part, cell, counted, cut, is_number, plain, type_text
from .preview import Preview
from .thumbnails import thumbnail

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
