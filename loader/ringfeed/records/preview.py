"""Reading what is shown of some records."""

import base64
import io
import os
import textwrap
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from html import escape

import pyarrow as pa

from ringfeed_readers.errors import ReadError, printable
from ringfeed_readers.find.folders import count_files, is_size_estimated

from ..engine.chunks import chunks_in_order
from ..order.interleave import apportion
from ..report.cells import (
    CellPart,
    ImageBytes,
    cell,
    counted,
    cut,
    plain,
    size_text,
    type_text,
    width_of,
)
from ..source import Source
from .plan import Plan

# A preview of some records, as plain text and as HTML.

# In plain text. Widths are in terminal columns.
_GAP = "  "
_NARROWEST_CUT = 32

# In HTML.
_VALUE_WIDTH = 100
_NAME_WIDTH = 60
_WRAPPED_WIDTH = 32
_MAX_THUMBNAILS = 8  # in one row
_THUMBNAIL_SIDE = 80
_MAX_PIXELS = 1 << 25  # that are decoded for a thumbnail; a small file can claim far more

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


@dataclass
class Preview:
    """Where some records come from, their schema and their first rows.

    `title`, `details` and `notes` must be printable already. `schema` and `rows` are as read.
    """

    title: str
    details: list[str]
    total: int | None = None
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    rows: list[list[pa.Scalar]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: Exception | None = None  # what stopped the reading

    @property
    def problem(self) -> str | None:
        """The error as printable text."""
        if self.error is None:
            return None
        kind = "" if isinstance(self.error, ReadError) else f"{type(self.error).__name__}: "
        return printable(f"Can't be read: {kind}{self.error}"[:1000])


def as_text(preview: Preview, width: int, max_columns: int | None = None) -> str:
    """A heading and a table. Columns that don't fit in `width` go on in another table below."""
    fields = list(preview.schema)[:max_columns]
    whole = [_text_column(preview, index, width) for index in range(len(fields))]
    limit = _fair_limit([_width(column) for column in whole], width)
    columns = [_text_column(preview, index, limit) for index in range(len(fields))]
    lines = [preview.title, *preview.details]
    padded = [_padded(c, _is_number(f.type)) for c, f in zip(columns, fields, strict=True)]
    for table in _tables(padded, width):
        lines += ["", *(_GAP.join(line).rstrip() for line in zip(*table, strict=True))]
    notes = [  # a heading that was cut is given in full
        f"{printable(field.name)}: {type_text(field.type)}"
        for field, column in zip(fields, columns, strict=True)
        if column[:2] != [printable(field.name), type_text(field.type)]
    ]
    if max_columns is not None:
        notes = [cut(note, 4 * width) for note in notes]
    notes += _notes(preview, len(fields))
    if preview.problem:
        notes.append(preview.problem)
    if notes:
        wrapper = textwrap.TextWrapper(
            width, subsequent_indent=_GAP, break_long_words=False, break_on_hyphens=False
        )
        lines += ["", *map(wrapper.fill, notes)]
    return "\n".join(lines)


def as_html(preview: Preview, max_columns: int) -> str:
    fields = list(preview.schema)[:max_columns]
    parts = [f"<p><b>Records</b>: {escape(preview.title)}</p>", *map(_html_note, preview.details)]
    if fields:
        head = "".join(map(_html_heading, fields))
        body = "".join(_html_row(row[: len(fields)]) for row in preview.rows)
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        parts.append(f'<div class="rows">{table}</div>')
    parts += map(_html_note, _notes(preview, len(fields)))
    if preview.problem:
        parts.append(f'<p class="problem">{escape(preview.problem)}</p>')
    # Without the `_ignore` classes, a notebook would set text between dollar signs as a formula.
    classes = "ringfeed tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}"><style>{_STYLE}</style>{"".join(parts)}</div>'


def _notes(preview: Preview, shown_columns: int) -> list[str]:
    if hidden := len(preview.schema) - shown_columns:
        return [f"And {counted(hidden, 'more column')}: see .schema.", *preview.notes]
    return preview.notes


def _is_number(kind: pa.DataType) -> bool:
    return any(f(kind) for f in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def _text_column(preview: Preview, index: int, limit: int) -> list[str]:
    """A column's name, type and values as lines of text, each cut to `limit`."""
    field = preview.schema.field(index)
    values = ("".join(map(str, cell(row[index], limit))) for row in preview.rows)
    return [cut(printable(field.name), limit), cut(type_text(field.type), limit), *values]


def _width(column: list[str]) -> int:
    return max(map(width_of, column))


def _fair_limit(widths: list[int], width: int) -> int:
    """The width to cut columns to, so that narrow ones stay whole and wide ones share the rest."""
    room = width - len(_GAP) * (len(widths) - 1)
    for done, own in enumerate(sorted(widths)):
        share = room // (len(widths) - done)
        if own > share:
            return min(width, max(share, _NARROWEST_CUT))
        room -= own
    return width


def _padded(column: list[str], right: bool) -> list[str]:
    """Align a column's lines, and put a rule under its heading."""
    width = _width(column)
    spaces = [" " * (width - width_of(text)) for text in column]
    padded = [s + text if right else text + s for text, s in zip(column, spaces, strict=True)]
    return [*padded[:2], "-" * width, *padded[2:]]


def _tables(columns: list[list[str]], width: int) -> Iterator[list[list[str]]]:
    """Group the columns into tables that each fit in `width`."""
    table: list[list[str]] = []
    for column in columns:
        if table and sum(_width(c) + len(_GAP) for c in table) + _width(column) > width:
            yield table
            table = []
        table.append(column)
    if table:
        yield table


def _html_note(text: str) -> str:
    return f'<p class="dim">{escape(text)}</p>'


def _html_heading(field: pa.Field) -> str:
    name, kind = cut(printable(field.name), _NAME_WIDTH), cut(type_text(field.type), _VALUE_WIDTH)
    look = _class_attribute(field.type, max(len(name), len(kind)))
    return f'<th{look}>{escape(name)}<br><span class="dim">{escape(kind)}</span></th>'


def _class_attribute(kind: pa.DataType, width: int) -> str:
    if _is_number(kind):
        return ' class="number"'
    return ' class="long"' if width > _WRAPPED_WIDTH else ""


def _html_row(values: list[pa.Scalar]) -> str:
    cells, images = [], 0
    for value in values:
        parts = cell(value, _VALUE_WIDTH)
        shown = []
        for part in parts:
            if isinstance(part, ImageBytes):
                images += 1
            shown.append(_html_part(part) if images <= _MAX_THUMBNAILS else escape(str(part)))
        content = "".join(shown) if plain(value).is_valid else '<i class="dim">null</i>'
        look = _class_attribute(value.type, sum(len(str(part)) for part in parts))
        cells.append(f"<td{look}>{content}</td>")
    return f"<tr>{''.join(cells)}</tr>"


def _html_part(part: CellPart) -> str:
    """Escaped text, or a thumbnail if the part is an image that can be decoded."""
    if isinstance(part, ImageBytes):
        # Pillow's decoders raise errors of many kinds.
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _html_thumbnail(part)
    return escape(str(part))


def _html_thumbnail(image: ImageBytes) -> str:
    import PIL.Image

    with PIL.Image.open(io.BytesIO(image.data), formats=[image.format]) as opened:
        width, height = opened.size
        opened.draft("RGB", (2 * _THUMBNAIL_SIDE, 2 * _THUMBNAIL_SIDE))
        if opened.width * opened.height > _MAX_PIXELS:
            return escape(str(image))
        # Converting would clip 16-bit values.
        source = opened.point(lambda value: value / 257) if opened.mode == "I;16" else opened
        has_alpha = "A" in opened.getbands() or "transparency" in opened.info
        small = source.convert("RGBA" if has_alpha else "RGB")
    small.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    small.info.clear()  # a colour profile can outweigh the pixels
    kind = "png" if has_alpha or max(width, height) <= _THUMBNAIL_SIDE else "jpeg"
    encoded = io.BytesIO()
    small.save(encoded, kind)
    uri = f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
    zoom = max(1, min(2, _THUMBNAIL_SIDE // max(small.size)))
    size = f'width="{small.width * zoom}" height="{small.height * zoom}"'
    label = escape(f"{str(image)[1:-1]}, {width} x {height}")
    return f'<img src="{uri}" {size} alt="{label}" title="{label}">'


_SEARCH_SECONDS = 1.0  # for rows, as a filter may let few through
_NAME_WIDTH = 60


def preview_of(plan: Plan, rows: int = 5, *, use_pipes: bool = False) -> Preview:
    """It reads in this process. An error from the data or a user's function is only kept."""
    if folder := plan.origin.unbuilt_cache():
        return Preview(printable(f"a cache in {folder}, which is built at its first use"), [])
    try:
        sources, weights = plan.sources, plan.weights
    except Exception as error:  # a take has read some rows
        return Preview("rows that can't be found", [], error=error)
    if not plan.mix:
        (source,) = sources
        total = plan.total
        length = "" if total is None else f", {counted(total, 'row')}"
        preview = Preview(_title(source) + length, _details(source), total)
    else:
        details = [
            f"{weight / sum(weights):.0%} {_title(source)}: {'; '.join(_details(source))}"
            for source, weight in zip(sources, weights, strict=True)
        ]
        preview = Preview(f"an endless mix of {counted(len(sources), 'source')}", details)
    try:
        preview.schema = plan.delivered_schema
        if plan.has_pipe and not use_pipes:
            preview.notes.append("No rows are shown, as reading a pipe would use them up.")
        else:
            for source, share in zip(plan.ready, apportion(rows, weights), strict=True):
                _add_rows(preview, source, share)
    except Exception as error:
        preview.error = error
    return preview


def _add_rows(preview: Preview, source: Source, wanted: int) -> None:
    if not wanted:
        return
    deadline, skipped = time.monotonic() + _SEARCH_SECONDS, False
    with closing(chunks_in_order(source)) as chunks:
        for batches, errors in chunks:
            if errors and not skipped:
                skipped = True
                preview.notes.append(f"Skipped {errors[0]}")
            for batch in batches:
                if source.scan.schema is None:
                    preview.schema = batch.schema
                preview.rows += _rows(batch[:wanted])
                wanted -= min(wanted, len(batch))
            if not wanted:
                return
            if source.steps and time.monotonic() > deadline:
                preview.notes.append("No more rows came within a second. head() searches on.")
                return
    if not preview.rows:
        preview.notes.append("There are no rows.")


def _rows(batch: pa.RecordBatch) -> Iterator[list[pa.Scalar]]:
    columns = batch.columns
    return ([column[row] for column in columns] for row in range(len(batch)))


def _title(source: Source) -> str:
    files = source.files
    sizes = [file.size for file in files if file.size is not None]
    codecs = sorted({file.compression for file in files if file.compression})
    facts = [source.scan.format + (f" ({', '.join(codecs)})" if codecs else "")]
    pipes = len(files) - len(sizes)
    if source.scan.format == "table":
        facts.append(size_text(sum(sizes)))
    elif sizes:
        about = "about " if is_size_estimated(files) else ""
        facts += [counted(count_files(files) - pipes, "file"), about + size_text(sum(sizes))]
    if pipes:
        facts.append(counted(pipes, "pipe"))
    return printable(", ".join(facts))


def _details(source: Source) -> list[str]:
    files = source.files
    many = len(files) > 3
    names = _short_names(file.path for file in ((files[0], files[-1]) if many else files))
    steps = [cut(printable(" ".join(name.split())), _NAME_WIDTH) for name in source.step_names]
    details = [(" … " if many else ", ").join(names)]
    if steps:
        details.append(f"then {' → '.join(steps)}")
    return details


def _short_names(paths: Iterable[str]) -> list[str]:
    """Without the folders that they share."""
    paths = list(paths)
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071  (they may be URIs)
    return [cut(printable(path[start:]), _NAME_WIDTH) for path in paths]
