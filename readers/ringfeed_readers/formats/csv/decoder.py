"""The frames of files with one header, as batches, and the message for a row that doesn't fit."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ... import _csv, _lines
from ..._csv import Cause, Kind
from ...errors import ReadError, damaged
from ...framing.lines import LF
from ...memory import Bytes
from ...reader import Frame, Source
from ...schemas.casts import keyed, spell
from .header import Header
from .options import COMMAS, Options
from .types import cast_text, decoding, is_comma_numbers, misfits, wider_type


class _Fault(NamedTuple):
    """A row that was left out."""

    cause: Cause
    start: int  # the row's offset in its frame
    number: int  # its number of cells, or the column at fault
    cell: bytes


def header_keys(header: Header) -> list[tuple[str, int]]:
    """Each cell's name and occurrence, by which the columns of different files are matched."""
    return list(keyed(pa.field(name, pa.null()) for name in header.names))


class Parser:
    """The fast parser for some cells of a header's rows. What it doesn't take is tidied first."""

    def __init__(
        self, header: Header, options: Options, columns: Sequence[tuple[int, Kind, bool]]
    ) -> None:
        self._dialect, self._width = header.dialect, len(header.names)
        self._mending = {
            "pads": options.short_rows == "null",
            "drops_last_cell": header.ends_with_delimiter,
            "drops_empty_rows": bool(options.skip_empty_rows),
        }
        self._tidies = not header.dialect.is_plain or any(self._mending.values())
        dialect = COMMAS if self._tidies else header.dialect
        self.plan = _csv.Plan(dialect, options.spelling, options.text_nulls, self._width, columns)

    def text_of(self, frame: Frame) -> Bytes:
        if not self._tidies:
            return frame.data
        try:
            tidy = _csv.tidy(frame.data, self._dialect, self._width, **self._mending)
        except ValueError as error:
            raise ReadError(frame.file.path, str(error), frame.offset, frame.line) from None
        return np.frombuffer(tidy, np.uint8)


class Decoder:
    """Decodes the columns that a header and the schema share, in the schema's order."""

    def __init__(self, header: Header, schema: pa.Schema, options: Options, source: Source) -> None:
        self._header, self._options = header, options
        self._source = source
        cells = {key: cell for cell, key in enumerate(header_keys(header))}
        wanted = [(cells.pop(key), field) for key, field in keyed(schema).items() if key in cells]
        if source.columns is None:  # the caller warns of these as it drops them
            wanted += [(cell, pa.field(name, pa.binary())) for (name, _), cell in cells.items()]
        self._fields = [field for _, field in wanted]
        columns, decoded = [], []
        for cell, field in wanted:
            kind, type = decoding(field.type)
            columns.append((cell, kind, field.name in source.types))
            decoded.append(pa.field(field.name, type))
        self._uncast = [index for index, (_, kind, _) in enumerate(columns) if kind is Kind.UNCAST]
        if self._uncast:
            columns.append((0, Kind.ROW_START, False))
            decoded.append(pa.field("", pa.uint32()))
        self._decoded = pa.schema(decoded)
        self._parser = Parser(header, options, columns)

    def decode(self, frame: Frame) -> pa.RecordBatch:
        source, data = self._source, self._parser.text_of(frame)
        if self._header.ends_with_delimiter or self._header.names_rows:
            source.note_correction(frame.file, "its rows have one cell more than its header")
        batch, found = self._parser.plan.decode(data, source.skip_errors, self._import)
        faults = [_Fault(*fault) for fault in found]
        if self._uncast:
            batch = self._cast(batch, faults)
        line, counted = frame.line or 1, 0
        for cause, start, number, cell in faults:
            line += _lines.count(data[counted:start], LF)
            counted = start
            if cause is Cause.ESCAPED_QUOTE:
                source.note_correction(frame.file, "a backslash protects a quote")
            if cause is Cause.CELL_COUNT:
                text, remedy = self._miscounted(number, data[start : start + 4096].tobytes())
            else:
                text, remedy = self._describe(cause, number, cell)
            damaged(ReadError(frame.file.path, text, frame.offset + start, line, remedy))
        return batch

    def _import(self, address: int) -> pa.RecordBatch:
        return pa.RecordBatch._import_from_c(address, self._decoded)

    def _cast(self, batch: pa.RecordBatch, faults: list[_Fault]) -> pa.RecordBatch:
        """Parse the types that the kernel left as text. Rows that fail move to `faults`."""
        *columns, starts = batch.columns
        bad: dict[int, _Fault] = {}
        for index in self._uncast:
            text, to = self._pointed(columns[index], index), self._fields[index].type
            to = to.value_type if pa.types.is_dictionary(to) else getattr(to, "storage_type", to)
            if (column := cast_text(text, to)) is not None:
                columns[index] = column
                continue
            for row in misfits(text, to):
                cell = columns[index][row].as_py().encode()
                bad.setdefault(row, _Fault(Cause.MISFIT, starts[row].as_py(), index, cell))
        if not bad:
            return pa.RecordBatch.from_arrays(columns, [field.name for field in self._fields])
        faults[:] = sorted([*faults, *bad.values()], key=lambda fault: fault.start)
        return self._cast(batch.take(np.delete(np.arange(len(batch)), list(bad))), faults)

    def _pointed(self, text: pa.Array, index: int) -> pa.Array:
        """Numbers as Arrow spells them."""
        type, options = self._fields[index].type, self._options
        is_number = pa.types.is_decimal(type) or pa.types.is_floating(type)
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
        if cause is Cause.ESCAPED_QUOTE:
            return "a quoted cell has a backslash before a quote", r'Pass escape="\\".'
        field = self._fields[number]
        if cause is Cause.NOT_UTF8:
            text = f'column "{field.name}" holds text that is not {self._options.encoding}'
            return text, "Pass the file's encoding=."
        seen = _csv.classify(cell, self._options.spelling)
        remedy = f'Pass schema={{"{field.name}": {spell(wider_type(field.type, seen))}}}'
        if is_comma_numbers(seen):
            remedy += ', or decimal="," if that comma is a decimal mark, or thousands="," if not'
        elif seen == _csv.OTHER and not any(byte in cell for byte in b"0123456789"):
            remedy += ", or null_values= if that means a missing value"
        shown = cell.decode(errors="ignore")[:80]
        return f'column "{field.name}" is {field.type}, but holds "{shown}"', remedy + "."
