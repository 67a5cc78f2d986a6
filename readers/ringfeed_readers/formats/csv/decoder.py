"""The frames of files with one header, as batches, and the message for a row that doesn't fit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ... import _csv, _lines
from ..._csv import Cause, Kind
from ...errors import ReadError, damaged
from ...framing.lines import LF
from ...reader import Frame, Source
from ...schemas.casts import keyed, spell
from .header import Header
from .options import Options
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


def make_plan(
    header: Header, options: Options, columns: Sequence[tuple[int, Kind, bool]]
) -> _csv.Plan:
    null_text = options.null_values is not None
    return _csv.Plan(header.dialect, *options.spelling, null_text, len(header.names), columns)


class Decoder:
    """Decodes the columns that a header and the schema share, in the schema's order."""

    def __init__(self, header: Header, schema: pa.Schema, options: Options, source: Source) -> None:
        self._header, self._options = header, options
        self._skip = source.skip_errors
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
        self._plan = make_plan(header, options, columns)

    def decode(self, frame: Frame) -> pa.RecordBatch:
        batch, found = self._plan.decode(frame.data, self._skip, self._import)
        faults = [_Fault(*fault) for fault in found]
        if self._uncast:
            batch = self._cast(batch, faults)
        line, counted = frame.line or 1, 0
        for cause, start, number, cell in faults:
            line += _lines.count(frame.data[counted:start], LF)
            counted = start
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
            to = to.value_type if pa.types.is_dictionary(to) else to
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
        type = self._fields[index].type
        if self._options.decimal != "," or pa.types.is_temporal(type):
            return text
        import pyarrow.compute as pc

        # A point would be a thousands mark here, so it is doubled into something that can't parse.
        return pc.replace_substring(pc.replace_substring(text, ".", ".."), ",", ".")

    def _describe(self, cause: Cause, number: int, cell: bytes) -> tuple[str, str]:
        if cause is Cause.CELL_COUNT:
            remedy = "Check delimiter=, quote=, column_names=, and skip_rows= for a title."
            if self._header.dialect.stray_quotes:
                remedy += " If cells hold quoted line breaks, pass quote='\"'."
            cells = "1 cell" if number == 1 else f"{number} cells"
            return f"a row has {cells}, not {len(self._header.names)}", remedy
        field = self._fields[number]
        if cause is Cause.NOT_UTF8:
            text = f'column "{field.name}" holds text that is not {self._options.encoding}'
            return text, "Pass the file's encoding=."
        seen = _csv.classify(cell, *self._options.spelling)
        remedy = f'Pass schema={{"{field.name}": {spell(wider_type(field.type, seen))}}}'
        if is_comma_numbers(seen):
            remedy += ', or decimal="," if that comma is a decimal mark'
        elif seen == _csv.OTHER and not any(byte in cell for byte in b"0123456789"):
            remedy += ", or null_values= if that means a missing value"
        shown = cell.decode(errors="ignore")[:80]
        return f'column "{field.name}" is {field.type}, but holds "{shown}"', remedy + "."
