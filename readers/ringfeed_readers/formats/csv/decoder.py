"""Decoding CSV frames: the types that cells can take, and the error for a row that doesn't fit."""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from ... import _csv, _lines
from ..._csv import Cause, Kind
from ...errors import Doubt, ReadError, damaged
from ...framing import LF, error_in
from ...io.file import File
from ...json_value import JSON_VALUE
from ...memory import BINARY_TYPES, TEXT_TYPES, Bytes
from ...reader import Frame, Source
from ...schemas import keyed, positions, spell_schema
from ..common import offsets_of, refused_rows
from ..json_types import JsonPlan, is_json, parse_cells
from .header import CsvHeader, CsvOptions, Dialect

_NATIVE = {
    pa.int8(): Kind.INT8,
    pa.int16(): Kind.INT16,
    pa.int32(): Kind.INT32,
    pa.int64(): Kind.INT64,
    pa.uint8(): Kind.UINT8,
    pa.uint16(): Kind.UINT16,
    pa.uint32(): Kind.UINT32,
    pa.uint64(): Kind.UINT64,
    pa.float32(): Kind.FLOAT32,
    pa.float64(): Kind.FLOAT64,
    pa.bool_(): Kind.BOOL,
    pa.string(): Kind.STRING,
    pa.binary(): Kind.BINARY,
}
_NUMBERS = _csv.INTEGER | _csv.NEGATIVE | _csv.OVER_INT64 | _csv.INEXACT | _csv.REAL
_TIDY = Dialect(",", ord('"'), False)  # the dialect that `_csv.tidy` writes


class _RowFault(NamedTuple):
    """A row that was left out."""

    cause: Cause
    start: int  # the row's offset in its frame
    number: int  # the row's number of cells, or the index of the column at fault
    cell: bytes


class CsvDecoder:
    """Decodes the columns that a header and a schema share, in the schema's order."""

    def __init__(
        self, header: CsvHeader, schema: pa.Schema, options: CsvOptions, source: Source
    ) -> None:
        self._header, self._options, self._source = header, options, source
        cells = positions(header.names)
        wanted = [(cells.pop(key), field) for key, field in keyed(schema).items() if key in cells]
        self._known = len(wanted)
        if source.takes_new_columns:
            wanted += [(cell, pa.field(name, pa.binary())) for (name, _), cell in cells.items()]
        self._fields = [field for _, field in wanted]
        columns, decoded = [], []
        for cell, field in wanted:
            kind, type = _kernel_type(field.type)
            columns.append((cell, kind, field.name in source.types))
            decoded.append(pa.field(field.name, type))
        self._uncast = [index for index, (_, kind, _) in enumerate(columns) if kind is Kind.UNCAST]
        if self._uncast:
            columns.append((0, Kind.ROW_START, False))
            decoded.append(pa.field("", pa.uint32()))
        self._import = partial(pa.RecordBatch._import_from_c, schema=pa.schema(decoded))
        self._parser = CsvParser(header, options, source, columns)

    def decode(self, frame: Frame) -> tuple[pa.RecordBatch, bool]:
        """Give the rows, and whether they have text in a column that the schema lacks."""
        data = self._parser.text_of(frame)
        batch, found = self._parser.plan.decode(data, self._source.skip_errors, self._import)
        faults = [_RowFault(*fault) for fault in found]
        self._check_format1(frame.file, faults)
        if self._uncast:
            batch = self._cast(batch, faults)
        line, counted = frame.line or 1, 0
        for cause, start, number, cell in faults:
            line += _lines.count(data[counted:start], LF)
            counted = start
            if cause is Cause.EMPTY_ROW:
                remedy = "Pass skip_empty_rows=True to leave such rows out, or False to keep them."
                raise Doubt(frame.file.path, "a row is delimiters alone", line=line, remedy=remedy)
            if cause is Cause.CELL_COUNT:
                text, remedy = self._miscounted(number, data[start : start + 4096].tobytes())
            else:
                text, remedy = self._describe(cause, number, cell)
            damaged(error_in(frame, start, text, remedy, line))
        if self._known == batch.num_columns:
            return batch, False
        has_new = any(offsets_of(column)[-1] for column in batch.columns[self._known :])
        return batch.select(range(self._known)), has_new

    def _cast(self, batch: pa.RecordBatch, faults: list[_RowFault]) -> pa.RecordBatch:
        """Parse the types that the kernel left as text. Rows that fail move to `faults`."""
        *columns, starts = batch.columns
        bad: dict[int, _RowFault] = {}
        for index in self._uncast:
            text, to = self._respelled(columns[index], index), self._fields[index].type
            if to != JSON_VALUE:
                to = to.value_type if types.is_dictionary(to) else getattr(to, "storage_type", to)
            if (column := _cast_text(text, to)) is not None:
                columns[index] = column
                continue
            for row in refused_rows(text, partial(_cast_text, to=to)):
                cell = columns[index][row].as_py().encode()
                bad.setdefault(row, _RowFault(Cause.MISFIT, starts[row].as_py(), index, cell))
        if not bad:
            return pa.RecordBatch.from_arrays(columns, [field.name for field in self._fields])
        faults[:] = sorted([*faults, *bad.values()], key=lambda fault: fault.start)
        return self._cast(batch.take(np.delete(np.arange(len(batch)), list(bad))), faults)

    def _respelled(self, text: pa.Array, index: int) -> pa.Array:
        """Respell a column's numbers as Arrow parses them: with a point, and no thousands marks."""
        type, options = self._fields[index].type, self._options
        is_number = types.is_decimal(type) or types.is_floating(type)
        if not is_number or (options.decimal != "," and not options.thousands):
            return text
        import pyarrow.compute as pc

        if mark := options.thousands:
            groups = rf"^[-+]?[1-9]\d?\d?(\Q{mark}\E\d\d\d?)*\Q{mark}\E\d\d\d([.,]\d*)?$"
            is_grouped = pc.match_substring_regex(text, groups)
            text = pc.if_else(is_grouped, pc.replace_substring(text, mark, ""), text)
        if options.decimal != ",":
            return text
        # A point would be a thousands mark here, so it is doubled into something that can't parse.
        return pc.replace_substring(pc.replace_substring(text, ".", ".."), ",", ".")

    def _miscounted(self, cells: int, text: bytes) -> tuple[str, str]:
        """Give the cause and the remedy for a row with the wrong number of cells."""
        width, (row, _, _) = len(self._header.names), text.partition(b"\n")
        remedy = "Check delimiter=, quote=, column_names=, and skip_rows= for a title."
        if b"::" in row:
            remedy += ' If :: separates the cells, pass delimiter="::".'
        elif cells == 1 and len(row.split()) == width:
            remedy += ' If spaces separate the cells, pass delimiter="whitespace".'
        if cells < width:
            remedy += ' For nulls in the place of absent cells, pass short_rows="null".'
        elif re.search(rb'[,;|] +"', row):
            remedy += " If spaces precede quoted cells, pass skip_spaces=True."
        if self._header.dialect.stray_quotes:
            remedy += " If cells hold quoted line breaks, pass quote='\"'."
        return f"a row has {cells} cell{'' if cells == 1 else 's'}, not {width}", remedy

    def _describe(self, cause: Cause, number: int, cell: bytes) -> tuple[str, str]:
        """Give the cause and the remedy for a cell that can't be read."""
        if cause is Cause.ESCAPED_QUOTE:
            return "a quoted cell has a backslash before a quote", r'Pass escape="\\".'
        field = self._fields[number]
        if cause is Cause.NOT_UTF8:
            text = f'column "{field.name}" holds text that is not {self._options.encoding}'
            return text, "Pass the file's encoding=."
        seen = _csv.classify(cell, self._options.spelling)
        remedy = f"Pass {spell_schema({field.name: _wider_type(field.type, seen)})}"
        if is_json(field.type):
            remedy += ", and parse it in map_batches. Only JSON, with double quotes, is parsed here"
        elif types.is_temporal(field.type):
            remedy += ", and parse it in map_batches. Only ISO 8601, as in 2024-01-31, is read here"
        elif is_comma_numbers(seen):
            remedy += ', or decimal="," if that comma is a decimal mark, or thousands="," if not'
        elif seen == _csv.OTHER and not any(byte in cell for byte in b"0123456789"):
            remedy += ", or null_values= if that means a missing value"
        shown = cell.decode(errors="ignore")[:80]
        return f'column "{field.name}" is {field.type}, but holds "{shown}"', remedy + "."

    def _check_format1(self, file: File, faults: list[_RowFault]) -> None:
        """Refuse a state of format 1 where the release that saved it skipped other rows."""
        if self._header.ends_with_delimiter or self._header.names_rows:
            self._source.note_correction(file, "its rows have one cell more than its header")
        if any(fault.cause is Cause.ESCAPED_QUOTE for fault in faults):
            self._source.note_correction(file, "a backslash protects a quote")


class CsvParser:
    """The kernel's parser for some columns. Frames that it can't read are first rewritten."""

    def __init__(
        self,
        header: CsvHeader,
        options: CsvOptions,
        source: Source,
        columns: Sequence[tuple[int, Kind, bool]],
    ) -> None:
        self._dialect, self._width = header.dialect, len(header.names)
        self._mending = {
            "pads": options.short_rows == "null",
            "drops_last_cell": header.ends_with_delimiter,
            "drops_empty_rows": bool(options.skip_empty_rows),
        }
        self._tidies = not header.dialect.is_plain or any(self._mending.values())
        dialect = _TIDY if self._tidies else header.dialect
        cleans = source.splitting.cleans_text
        spelling = (
            options.spelling if cleans or not source.skip_errors else options.spelling_with(())
        )
        self.plan = _csv.Plan(dialect, spelling, options.text_nulls, self._width, columns)
        self.plan.refuses_empty_rows = cleans and options.skip_empty_rows is None

    def text_of(self, frame: Frame) -> Bytes:
        if not self._tidies:
            return frame.data
        try:
            tidy = _csv.tidy(frame.data, self._dialect, self._width, **self._mending)
        except ValueError as error:
            raise ReadError(frame.file.path, str(error), frame.offset, frame.line) from None
        return np.frombuffer(tidy, np.uint8)


def type_of(seen: int) -> pa.DataType:
    """Choose the type that changes none of a column's values, from the kinds of cell `seen`.

    >>> type_of(_csv.INTEGER | _csv.NULL_WORD), type_of(_csv.INTEGER | _csv.REAL)
    (DataType(int64), DataType(double))
    """
    seen &= ~_csv.NULL_WORD
    if seen == _csv.BOOLEAN:
        return pa.bool_()
    if not seen & _NUMBERS or seen & ~(_NUMBERS | _csv.NON_FINITE):
        return pa.string()
    if seen & (_csv.REAL | _csv.NON_FINITE):
        return pa.string() if seen & _csv.INEXACT else pa.float64()
    if seen & _csv.OVER_INT64:
        return pa.string() if seen & _csv.NEGATIVE else pa.uint64()
    return pa.int64()


def is_comma_numbers(seen: int) -> bool:
    """Whether a column is numbers but for their commas, which may be decimal marks or not."""
    return bool(seen & _csv.COMMA_NUMBER) and not seen & (_csv.OTHER | _csv.BOOLEAN)


def check_type(name: str, type: pa.DataType) -> None:
    """Refuse a type from `schema=` that no cell can be read as."""
    kind, _ = _kernel_type(type)
    if types.is_nested(getattr(type, "storage_type", type)):
        JsonPlan(pa.schema({name: type}), [name])  # refuses types that JSON can't fill
    elif kind is Kind.UNCAST:
        try:
            _cast_text(pa.nulls(1, pa.string()), type)
        except pa.ArrowNotImplementedError:
            raise ValueError(
                f'Column "{name}" can\'t be read from CSV as {type}. '
                "Read it as pa.string(), and parse it in map_batches."
            ) from None


def _wider_type(type: pa.DataType, seen: int) -> pa.DataType:
    """Choose the type to suggest for a column that can't hold one of its cells."""
    if types.is_floating(type):
        wider = type_of(seen | _csv.REAL)
    elif types.is_integer(type):
        wider = type_of(seen | _csv.INTEGER | (_csv.OVER_INT64 if type == pa.uint64() else 0))
    else:
        wider = type
    return pa.string() if wider == type else wider


def _kernel_type(type: pa.DataType) -> tuple[Kind, pa.DataType]:
    """Say how the kernel reads a column of this type, and which type the kernel gives."""
    if isinstance(type, pa.BaseExtensionType) and type != JSON_VALUE:
        return _kernel_type(type.storage_type)
    if types.is_dictionary(type):
        return _kernel_type(type.value_type)
    if type in TEXT_TYPES:
        type = pa.string()
    elif type in BINARY_TYPES:
        type = pa.binary()
    return (_NATIVE[type], type) if type in _NATIVE else (Kind.UNCAST, pa.string())


def _cast_text(text: pa.Array, to: pa.DataType) -> pa.Array | None:
    """Parse cells with Arrow, or as JSON for a nested type. None if any cell is refused."""
    if is_json(to):
        return parse_cells(text, to)
    if types.is_null(to):
        return pa.nulls(len(text)) if text.null_count == len(text) else None
    try:
        if types.is_time(to):  # Arrow parses a time only as part of a timestamp
            import pyarrow.compute as pc

            text = pc.utf8_replace_slice(text, 0, 0, "1970-01-01 ").cast(pa.timestamp(to.unit))
        elif types.is_duration(to):
            text = text.cast(pa.int64())
        return text.cast(to)
    except pa.ArrowInvalid:
        return None
