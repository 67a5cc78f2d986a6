"""A frame's samples as Arrow columns."""

import warnings
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa

from ... import _tar
from ...errors import ReadError, damaged, printable
from ...memory import allocate, ceil_div
from ...reader import Frame, Source
from ...schemas.json.cells import parse_cells
from ..common import no_columns, refused_rows

KEY = "__key__"

_FAULTS = {
    "repeated": ("has field {!r} twice", "Give each member a name of its own."),
    "utf8": ("has a member whose name isn't UTF-8", "Rename the member."),
    "sparse": ("has field {!r} as a sparse file", "Write the archive again without --sparse."),
}
_UNLINK = "Write the archive again with tar --dereference --hard-dereference."


def fields_of(frame: Frame, by_stem: bool) -> _tar.Columns:
    columns = _tar.Columns(frame.data, by_stem)
    for fault, offset, key, field in columns.faults():
        cause, remedy = _FAULTS[fault]
        cause = f"sample {shown(key)!r} {cause.format(shown(field))}"
        damaged(ReadError(frame.file.path, cause, frame.offset + offset, remedy=remedy))
    return columns


def decode(
    frame: Frame, columns: _tar.Columns, schema: pa.Schema, source: Source
) -> pa.RecordBatch:
    _check_links(frame, columns, schema, source)
    sizes = columns.sizes()
    arrays = {f.name: _array(columns, f, sizes.get(f.name, 0)) for f in schema}
    if source.columns is None:  # the caller warns of these, and drops them
        unknown = (name for name in sizes if name not in arrays)
        arrays |= {name: pa.nulls(columns.rows) for name in islice(unknown, 16)}
    if not arrays:
        return no_columns(columns.rows)
    batch = pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays))
    nested = [field for field in schema if pa.types.is_nested(field.type)]
    if nested:
        keys = _array(columns, pa.field(KEY, pa.large_string()), sizes.get(KEY, 0))
        batch = _with_json_parsed(frame, batch, keys, nested)
    return batch


def warn_of_dotted_keys(frame: Frame, columns: _tar.Columns) -> bool:
    """Whether a field seems to start with the end of a number. `0.jpg` in every sample doesn't."""
    for name, size in columns.sizes().items():
        start, dot, _ = name.partition(".")
        if not dot or not start[:1].isdigit():
            continue
        if not start.isdigit() or _array(columns, pa.field(name, pa.binary()), size).null_count:
            text = (
                f"{frame.file.path}: a key ends at its name's first dot, which gives the field "
                f'{name!r}. Pass key="stem" to end it at the last dot, or key="prefix" to keep it.'
            )
            warnings.warn(printable(text), stacklevel=2)
            return True
    return False


def _check_links(frame: Frame, columns: _tar.Columns, schema: pa.Schema, source: Source) -> None:
    """A link's bytes are elsewhere, perhaps gigabytes back."""
    for kind, offset, key, field in columns.links():
        if shown(field) not in schema.names:
            continue
        if kind == "hard" and not source.skip_errors:
            cause = f"the member {shown(key + b'.' + field)!r} is a hard link, and has no bytes"
            raise ReadError(frame.file.path, cause, frame.offset + offset, remedy=_UNLINK)
        text = f"Members of the field {shown(field)!r} that are {kind} links are left out."
        warnings.warn(f"{text} {_UNLINK}", stacklevel=1)


def _array(columns: _tar.Columns, field: pa.Field, size: int) -> pa.Array:
    rows = columns.rows
    validity, values = allocate(ceil_div(rows, 8)), allocate(size)
    offsets = allocate(8 * (rows + 1)).view(np.int64)
    nulls = columns.fill(field.name, validity, offsets, values)
    buffers = [pa.py_buffer(validity) if nulls else None, *map(pa.py_buffer, (offsets, values))]
    type = pa.large_string() if field.name == KEY else pa.large_binary()
    array = pa.Array.from_buffers(type, rows, buffers, nulls)
    if pa.types.is_integer(field.type) or pa.types.is_floating(field.type):
        with suppress(pa.ArrowInvalid):  # numbers are cast from text; the caller refuses the rest
            return array.cast(pa.large_string())
    return array


def _with_json_parsed(
    frame: Frame, batch: pa.RecordBatch, keys: pa.Array, fields: list[pa.Field]
) -> pa.RecordBatch:
    for field in fields:
        index, type = batch.schema.get_field_index(field.name), field.type

        def parses(cells: pa.Array, type: pa.DataType = type) -> bool:
            return parse_cells(cells, type) is not None

        if (parsed := parse_cells(batch[index], type)) is None:
            refused = list(refused_rows(batch[index], parses))
            for row in refused:
                cause = f"field {field.name!r} of sample {keys[row].as_py()!r} is no JSON {type}"
                remedy = "Mend it, or change its type in schema=."
                damaged(ReadError(frame.file.path, cause, frame.offset, remedy=remedy))
            kept = np.delete(np.arange(len(batch)), refused)
            batch, keys = batch.take(kept), keys.take(kept)
            parsed = parse_cells(batch[index], type)
        batch = batch.set_column(index, field.name, parsed)
    return batch


def shown(name: bytes) -> str:
    return name[:300].decode(errors="backslashreplace")
