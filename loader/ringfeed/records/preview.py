"""A preview of some records: reading their first rows, and showing them as text or HTML.

Nothing from the data may steer a terminal or a page. All of its text goes through `printable`, and
in HTML through `escape` too.
"""

import os
import re
import textwrap
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from html import escape

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import ReadError, printable
from ringfeed_readers.find.folders import count_files, is_size_estimated
from ringfeed_readers.json_value import JSON_VALUE
from ringfeed_readers.memory import TEXT_TYPES

from ..order.interleave import apportion
from ..report import counted, size_text
from ..report.media import MediaFile
from ..source import Source
from .first_rows import first_rows
from .plan import Plan, Take
from .steps import Map

_SEARCH_SECONDS = 1.0  # how long to look for rows, as a filter may let few through
_NAME_WIDTH = 60  # this and all other widths are in terminal columns

# In plain text.
_GAP = "  "
_NARROWEST_CUT = 32

# In HTML.
_VALUE_WIDTH = 100
_WRAPPED_WIDTH = 32
_MAX_MEDIA = 8  # files that are shown in one row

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
.ringfeed audio{vertical-align:middle;height:36px}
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


def preview_of(plan: Plan, rows: int = 5, *, use_pipes: bool = False) -> Preview:
    """Read the first rows in this process. An error is kept in the preview, and not raised."""
    if folder := plan.arranged.origin.unbuilt_cache():
        return Preview(printable(f"a cache in {folder}, which is built at its first use"), [])
    parent, last = plan.parent, plan.operations and plan.operations[-1]
    try:
        # Finding where a take ends would run the user's functions on whole chunks.
        if isinstance(last, Take) and parent and parent.functions and parent.total is None:
            preview = preview_of(parent, min(rows, last.rows), use_pipes=use_pipes)
            return replace(preview, details=[*preview.details, f"then {last.recipe}"])
        sources, weights = plan.sources, plan.weights
    except Exception as error:  # a take has read some rows
        return Preview("rows that can't be found", [], error=error)
    total, details = plan.total, _details(sources[0])
    if plan.mix:
        details = [
            f"{weight / sum(weights):.0%} {_title(source)}: {'; '.join(_details(source))}"
            for source, weight in zip(sources, weights, strict=True)
        ]
    preview = Preview(_plan_title(plan), details, total)
    try:
        if plan.has_pipe and not use_pipes:
            preview.schema = plan.delivered_schema
            preview.notes.append("No rows are shown, as reading a pipe would use them up.")
            return preview
        # Finding a map's schema would run it on far more rows than are shown.
        steps = (step for source in sources for step in source.steps)
        if not any(isinstance(step, Map) and step.schema is None for step in steps):
            preview.schema = plan.delivered_schema
        for source, share in zip(sources, apportion(rows, weights), strict=True):
            _add_rows(preview, source, share)
    except Exception as error:
        preview.error = error
    return preview


def _add_rows(preview: Preview, source: Source, wanted: int) -> None:
    if not wanted:
        return
    deadline, skipped = time.monotonic() + _SEARCH_SECONDS, False
    with closing(first_rows(source, wanted, deadline)) as chunks:
        for batch, errors in chunks:
            if errors and not skipped:
                skipped = True
                preview.notes.append(f"Skipped {errors[0]}")
            if batch is not None:
                batch = batch.drop_columns(list(source.hidden & set(batch.schema.names)))
                if not preview.rows:
                    preview.schema = batch.schema
                if batch.schema.names != preview.schema.names:
                    batch = batch.select(preview.schema.names)
                preview.rows += map(list, zip(*batch.columns, strict=True))
                wanted -= len(batch)
            if wanted and source.steps and time.monotonic() > deadline:
                preview.notes.append("No more rows came within a second. head() searches on.")
                return
    if not preview.rows:
        preview.notes.append("There are no rows.")


def source_text(plan: Plan) -> str:
    """A plan's files, format and rows, in a few printable words."""
    title = _plan_title(plan)
    return title if plan.mix else f"{_details(plan.sources[0])[0]} ({title})"


def _plan_title(plan: Plan) -> str:
    if plan.mix:
        return f"an endless mix of {counted(len(plan.sources), 'source')}"
    length = "" if plan.total is None else f", {counted(plan.total, 'row')}"
    return _title(plan.sources[0]) + length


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
    """The files' names, without the folders that they share, and the steps' names."""
    files = source.files
    many = len(files) > 3
    paths = [file.path for file in ((files[0], files[-1]) if many else files)]
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071  (they may be URIs)
    names = [cut(printable(path[start:]), _NAME_WIDTH) for path in paths]
    steps = [cut(printable(" ".join(name.split())), _NAME_WIDTH) for name in source.step_names]
    details = [(" … " if many else ", ").join(dict.fromkeys(names))]
    if steps:
        details.append(f"then {' → '.join(steps)}")
    return details


def as_text(preview: Preview, width: int, max_columns: int | None = None) -> str:
    """A heading and a table. Columns that don't fit in `width` go on in another table below."""
    fields = list(preview.schema)[:max_columns]
    whole = [_text_column(preview, index, width) for index in range(len(fields))]
    limit = _fair_limit([_width(column[0]) for column in whole], width)
    columns = [_text_column(preview, index, limit) for index in range(len(fields))]
    lines = [preview.title, *preview.details]
    for table in _tables(columns, width):
        lines += ["", *(line.rstrip() for line in table)]
    headings = [(printable(field.name), type_text(field.type)) for field in fields]
    notes = [  # a heading that was cut is given in full
        f"{name}: {kind}" for name, kind in headings if max(_width(name), _width(kind)) > limit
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


def _text_column(preview: Preview, index: int, limit: int) -> list[str]:
    """A column's name, its type, a rule and its values, as lines of one width up to `limit`."""
    field = preview.schema.field(index)
    lines = [cut(printable(field.name), limit), cut(type_text(field.type), limit)]
    lines += ("".join(map(str, _cell(row[index], limit))) for row in preview.rows)
    width = max(map(_width, lines))
    lines.insert(2, "-" * width)
    if _is_number(field.type):
        return [" " * (width - _width(line)) + line for line in lines]
    return [line + " " * (width - _width(line)) for line in lines]


def _fair_limit(widths: list[int], width: int) -> int:
    """The width to cut columns to, so that narrow ones stay whole and wide ones share the rest."""
    room = width - len(_GAP) * (len(widths) - 1)
    for done, own in enumerate(sorted(widths)):
        share = room // (len(widths) - done)
        if own > share:
            return min(width, max(share, _NARROWEST_CUT))
        room -= own
    return width


def _tables(columns: list[list[str]], width: int) -> list[list[str]]:
    """Set the columns side by side, and return the lines of each table that fits in `width`."""
    tables: list[list[str]] = []
    for column in columns:
        if tables and _width(tables[-1][0] + _GAP + column[0]) <= width:
            tables[-1] = [_GAP.join(pair) for pair in zip(tables[-1], column, strict=True)]
        else:
            tables.append(column)
    return tables


def as_html(preview: Preview, max_columns: int, lead: str = "Records: ") -> str:
    fields = list(preview.schema)[:max_columns]
    head = list(map(_html_field, fields))
    body = [_html_row(row[: len(fields)]) for row in preview.rows]
    notes = _notes(preview, len(fields))
    return html_page(lead + preview.title, preview.details, head, body, notes, preview.problem)


def html_page(
    title: str,
    details: list[str],
    head: list[str],
    body: list[str],
    notes: list[str],
    problem: str | None = None,
) -> str:
    """`head` holds the HTML of each heading, and `body` that of each row. The others are text."""
    parts = [f"<p><b>{escape(title)}</b></p>"]
    parts += (f'<p class="dim">{escape(detail)}</p>' for detail in details)
    if head:
        rows = "".join(f"<tr>{row}</tr>" for row in body)
        table = f"<table><thead><tr>{''.join(head)}</tr></thead><tbody>{rows}</tbody></table>"
        parts.append(f'<div class="rows">{table}</div>')
    parts += (f'<p class="dim">{escape(note)}</p>' for note in notes)
    if problem:
        parts.append(f'<p class="problem">{escape(problem)}</p>')
    # Without the `_ignore` classes, a notebook would set text between dollar signs as a formula.
    classes = "ringfeed tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}"><style>{_STYLE}</style>{"".join(parts)}</div>'


def html_heading(name: str, kind: str, look: str = "") -> str:
    return f'<th{look}>{escape(name)}<br><span class="dim">{escape(kind)}</span></th>'


def _html_field(field: pa.Field) -> str:
    name, kind = cut(printable(field.name), _NAME_WIDTH), cut(type_text(field.type), _VALUE_WIDTH)
    return html_heading(name, kind, _class_attribute(field.type, max(len(name), len(kind))))


def _class_attribute(kind: pa.DataType, width: int) -> str:
    if _is_number(kind):
        return ' class="number"'
    return ' class="long"' if width > _WRAPPED_WIDTH else ""


def _html_row(values: list[pa.Scalar]) -> str:
    cells, files = [], 0
    for value in values:
        parts = _cell(value, _VALUE_WIDTH)
        shown = []
        for part in parts:
            if isinstance(part, MediaFile) and files < _MAX_MEDIA:
                files += 1
                shown.append(part.html())
            else:
                shown.append(escape(str(part)))
        content = "".join(shown) if plain(value).is_valid else '<i class="dim">null</i>'
        look = _class_attribute(value.type, sum(len(str(part)) for part in parts))
        cells.append(f"<td{look}>{content}</td>")
    return "".join(cells)


def _notes(preview: Preview, shown_columns: int) -> list[str]:
    if hidden := len(preview.schema) - shown_columns:
        return [f"And {counted(hidden, 'more column')}: see .schema.", *preview.notes]
    return preview.notes


def _is_number(kind: pa.DataType) -> bool:
    return any(f(kind) for f in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def _cell(value: pa.Scalar, limit: int) -> list[str | MediaFile]:
    """Show a value in at most `limit` terminal columns. Each media file in it is a part of its own.

    Only what is shown gets converted, so a huge value costs no more than a small one.

    >>> "".join(_cell(pa.scalar(list(range(1000))), 30))
    '[0, 1, 2, 3, 4,… (1,000 items)'
    """
    parts, is_whole = _fitting(_parts(value, limit), limit)
    if is_whole:
        return parts
    value, extent = plain(value), ""
    if isinstance(value, pa.BinaryScalar):
        extent = size_text(len(value.as_buffer()))
    elif isinstance(value, pa.ListScalar):
        extent = counted(len(value.values), "item")
    ending = f"… ({extent})" if extent and len(extent) + 12 <= limit else "…"
    parts, _ = _fitting(parts, limit - len(ending))
    return [*parts, ending]


def _fitting(parts: Iterable[str | MediaFile], room: int) -> tuple[list[str | MediaFile], bool]:
    """As much of `parts` as fits in `room` terminal columns, and whether that is all of them."""
    kept: list[str | MediaFile] = []
    for part in parts:
        if _width(str(part)) > room:
            if isinstance(part, str):
                kept.append(_start(part, room))
            return kept, False
        kept.append(part)
        room -= _width(str(part))
    return kept, True


def _parts(value: pa.Scalar, limit: int) -> Iterator[str | MediaFile]:
    is_json, value = value.type == JSON_VALUE, plain(value)
    if not value.is_valid:
        yield "null"
    elif is_json:  # a character has at most four bytes
        yield printable(
            bytes(memoryview(value.as_buffer())[: 4 * limit + 4]).decode(errors="ignore")
        )
    elif isinstance(value, pa.BinaryScalar):
        yield _bytes_part(value, limit)
    elif file := _named_file(value):
        yield file
    elif isinstance(value, pa.StructScalar):
        yield "{"
        for index, member in enumerate(value.type):
            separator = ", " if index else ""
            yield f"{separator}{printable(member.name)}: "
            yield from _parts(value[index], limit)
        yield "}"
    elif isinstance(value, pa.ListScalar):
        is_map = pa.types.is_map(value.type)
        yield "{" if is_map else "["
        for index, item in enumerate(value.values):
            yield ", " if index else ""
            if is_map:
                yield from _parts(item[0], limit)
                yield ": "
                yield from _parts(item[1], limit)
            else:
                yield from _parts(item, limit)
        yield "}" if is_map else "]"
    else:
        yield printable(leaf_text(value))


def _bytes_part(value: pa.BinaryScalar, limit: int) -> str | MediaFile:
    data = value.as_buffer()
    start = data[: min(len(data), 4 * limit + 16)].to_pybytes()  # a character has up to 4 bytes
    if value.type in TEXT_TYPES:
        # The padding makes `cell` cut an incomplete string, however narrow its characters are.
        more = "…" * limit if len(start) < len(data) else ""
        text = start.decode(errors="replace").replace("\\", "\\\\").replace('"', '\\"')
        return f'"{printable(text)}{more}"'
    return MediaFile.of(data) or repr(start)


def _named_file(value: pa.Scalar) -> MediaFile | None:
    """The file of a `struct<bytes, path>` that has only a path, as in a folder of videos."""
    if not (isinstance(value, pa.StructScalar) and value.type.names == ["bytes", "path"]):
        return None
    has_path = value["path"].is_valid and value["path"].type in TEXT_TYPES
    return MediaFile.of(value["path"].as_py()) if has_path and not value["bytes"].is_valid else None


def plain(value: pa.Scalar) -> pa.Scalar:
    """Unwrap a dictionary, extension, union or run-end value to the value that it stands for."""
    wrappers = pa.DictionaryScalar | pa.ExtensionScalar | pa.UnionScalar | pa.RunEndEncodedScalar
    while isinstance(value, wrappers) and value.is_valid and value.type != pa.uuid():
        value = value.value
    return value


def leaf_text(value: pa.Scalar) -> str:
    """The text of a value that is neither nested, a string nor bytes.

    Arrow formats the times, because Python's own types can't hold every time that Arrow can.
    """
    kind = value.type
    if pa.types.is_floating(kind):
        return str(np.dtype(f"float{kind.bit_width}").type(value.as_py()))
    if pa.types.is_boolean(kind):
        return "true" if value.as_py() else "false"
    if pa.types.is_duration(kind):
        return f"{value.value} {kind.unit}"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
        try:
            return re.sub(r"\.0+(?!\d)", "", value.cast(pa.string()).as_py())
        except pa.ArrowException:  # such as a time zone that this machine doesn't know
            return str(value.value)
    return str(value.as_py())


def type_text(kind: pa.DataType) -> str:
    """Arrow's name for a type, without noise such as the name of a list's items.

    >>> type_text(pa.list_(pa.float32(), 4)), type_text(pa.fixed_shape_tensor(pa.uint8(), [2, 3]))
    ('list<float32>[4]', 'tensor<uint8>[2, 3]')
    """
    if pa.types.is_floating(kind):
        return f"float{kind.bit_width}"
    if isinstance(kind, pa.FixedShapeTensorType):
        return f"tensor<{type_text(kind.value_type)}>{kind.shape}"
    if pa.types.is_fixed_size_list(kind):
        return f"list<{type_text(kind.value_type)}>[{kind.list_size}]"
    if pa.types.is_dictionary(kind):
        return f"dictionary<{type_text(kind.value_type)}>"
    if pa.types.is_map(kind):
        return f"map<{type_text(kind.key_type)}, {type_text(kind.item_type)}>"
    if pa.types.is_struct(kind):
        return f"struct<{', '.join(f'{printable(f.name)}: {type_text(f.type)}' for f in kind)}>"
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return f"{str(kind).partition('<')[0]}<{type_text(kind.value_type)}>"
    return printable(str(kind))


def _width(text: str) -> int:
    """The number of columns that printable text takes in a terminal."""
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth  # its tables are slow to import

    return wcswidth(text)


def cut(text: str, limit: int) -> str:
    """Shorten text to `limit` terminal columns, and mark the cut with an ellipsis."""
    return text if _width(text[: 4 * limit + 1]) <= limit else f"{_start(text, limit - 1)}…"


def _start(text: str, room: int) -> str:
    """The longest start of `text` that fits in `room` terminal columns."""
    lengths = range(1, len(text) + 1)
    return text[: bisect_right(lengths, room, key=lambda length: _width(text[:length]))]
