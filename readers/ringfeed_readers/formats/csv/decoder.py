"""The frames of files with one header, as batches, and the message for a row that doesn't fit."""

import re
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from ... import _csv, _lines
from ..._csv import Cause, Kind
from ...errors import ReadError, damaged, printable
from ...memory import Bytes
from ...reader import Frame, Source
from ...schemas import check_names, keyed, spell
from ..common import refused_rows
from ..json_types import parse_cells
from ..line_frames import LF
from .header import COMMAS, Dialect, Header, Options

# A CSV column's type from what its cells hold, and how each type is decoded.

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


def type_of(seen: int) -> pa.DataType:
    """The type that changes none of a column's values.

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


def wider_type(type: pa.DataType, seen: int) -> pa.DataType:
    """The type to suggest for a column that holds a cell it can't."""
    if types.is_floating(type):
        wider = type_of(seen | _csv.REAL)
    elif types.is_integer(type):
        wider = type_of(seen | _csv.INTEGER | (_csv.OVER_INT64 if type == pa.uint64() else 0))
    else:
        wider = type
    return pa.string() if wider == type else wider


def decoding(type: pa.DataType) -> tuple[Kind, pa.DataType]:
    """How the kernel reads a column, and the type that it gives."""
    if isinstance(type, pa.BaseExtensionType):
        return decoding(type.storage_type)
    if types.is_dictionary(type):
        return decoding(type.value_type)
    if type in (pa.large_string(), pa.string_view()):
        type = pa.string()
    elif type in (pa.large_binary(), pa.binary_view()):
        type = pa.binary()
    return (_NATIVE[type], type) if type in _NATIVE else (Kind.UNCAST, pa.string())


def cast_text(text: pa.Array, to: pa.DataType) -> pa.Array | None:
    """The cells in a type that Arrow parses, or that JSON fills. None if any is refused."""
    if types.is_nested(to):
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


def misfits(text: pa.Array, to: pa.DataType) -> Iterator[int]:
    """The rows that `cast_text` refuses."""
    return refused_rows(text, lambda part: cast_text(part, to) is not None)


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


# What a sample of CSV holds: its columns' types, and the signs that an option is missing.

_GLANCE_BYTES = 64 << 10
_GLANCES = 4
_NUMBERS_TO_A_WORD = 3
_NUMBER = _csv.INTEGER | _csv.REAL


class Sample:
    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options = source, options
        self._tallies: dict[tuple[str, int], _csv.Tally] = {}
        self._commas: dict[tuple[str, int], str] = {}  # the first file with such a number
        self._tops: dict[str, Frame] = {}  # the first frames of a few files
        self._with_empty_rows: str | None = None

    def add(self, frame: Frame) -> None:
        header: Header = frame.context
        declared, selected = self._source.types, self._source.columns
        open_cells = {}  # whose type more rows could still change
        for cell, key in enumerate(header_keys(header)):
            name, _ = key
            tally = self._tallies.setdefault(key, _csv.Tally())
            if (selected is None or name in selected) and name not in declared:
                open_cells[cell] = key, tally
        parser = Parser(header, self._options, [(c, _csv.Kind.BINARY, False) for c in open_cells])
        tallies = [tally for _, tally in open_cells.values()]
        if parser.plan.survey(parser.text_of(frame), tallies):
            self._with_empty_rows = self._with_empty_rows or frame.file.path
        for key, tally in open_cells.values():
            if tally.seen & _csv.COMMA_NUMBER:
                self._commas.setdefault(key, frame.file.path)
        if len(self._tops) < _GLANCES:
            self._tops.setdefault(frame.file.path, frame)

    def schema(self) -> pa.Schema:
        tallies = self._tallies
        for key, path in self._commas.items():
            if self._options.decimal is None and is_comma_numbers(tallies[key].seen):
                name, _ = key
                cause = f'column "{name}" holds numbers that are written with commas'
                remedy = (
                    'Pass decimal="," if they are decimal marks, thousands="," if they part '
                    'groups of digits, or decimal="." to get text.'
                )
                error = ReadError(path, cause, remedy=remedy)
                raise ValueError(str(error)) if self._source.skip_errors else error  # not damage
        if tallies:
            check_names(self._source.types, [name for name, _ in tallies])
        for text in self._doubts():
            warnings.warn(printable(text), stacklevel=2)
        return pa.schema([(name, type_of(tally.seen)) for (name, _), tally in tallies.items()])

    def _doubts(self) -> Iterator[str]:
        """One of each kind."""
        for sign in (self._missing_header, self._spaces, self._one_column, self._quoted_breaks):
            found = ((path, sign(frame)) for path, frame in self._tops.items())
            yield from [f"{path}: {text}" for path, text in found if text][:1]
        if self._with_empty_rows and self._options.skip_empty_rows is None:
            yield (
                f"{self._with_empty_rows}: some rows are delimiters alone, and are read as rows of "
                "empty cells. Pass skip_empty_rows=True to leave them out, or False to keep them."
            )
        yield from [
            f'Column "{name}" is text, as spaces part digits. Pass thousands={tally.grouping!a} '
            'for numbers, with decimal="," if they have one, or give it pa.string() in schema=.'
            for (name, _), tally in self._tallies.items()
            if tally.grouping and not tally.others
        ][:1]
        nearly_numbers = [
            (name, [word.decode(errors="replace") for word in tally.words()])
            for (name, _), tally in self._tallies.items()
            if not tally.is_text and 0 < _NUMBERS_TO_A_WORD * tally.others <= tally.numbers
        ]
        if nearly_numbers:
            (name, words), *others = nearly_numbers
            every_word = list(dict.fromkeys(word for _, own in nearly_numbers for word in own))
            more = f" The same goes for {len(others)} more column(s)." if others else ""
            yield (
                f'Column "{name}" is nearly all numbers, but "{words[0]}" makes it text.{more} '
                f"Pass null_values={every_word[:16]!r} if such cells are missing values, or give "
                "the column pa.string() in schema=."
            )

    def _missing_header(self, frame: Frame) -> str | None:
        """A word above a column of numbers is surely a name."""
        header: Header = frame.context
        types = {type_of(self._tallies[key].seen) for key in header_keys(header)}
        if not header.is_assumed or types != {pa.string()}:
            return None
        names = [name.encode() for name in header.names]
        for row in _first_rows(frame, header.dialect):
            for name, cell in zip(names, row, strict=False):
                if name and name == cell:
                    return (
                        f'the name "{name.decode()}" is also a value of its column, so the first '
                        "row may be data. Pass header=False or column_names= if it is, or "
                        "header=True if not."
                    )
        return None

    def _spaces(self, frame: Frame) -> str | None:
        header: Header = frame.context
        is_spaced = {name[:1] for name in header.names[1:]} == {" "}
        if not is_spaced or self._options.skip_spaces is not None or self._options.column_names:
            return None
        return (
            "a space follows each delimiter, and stays in the names and the text. Pass "
            "skip_spaces=True to drop it, or False to keep it."
        )

    def _one_column(self, frame: Frame) -> str | None:
        """Plain text has spaces too, so those count only if they line up or set off numbers."""
        header: Header = frame.context
        if len(header.names) > 1 or self._options.delimiter or self._options.column_names:
            return None
        lines = [cells[0] for cells in _first_rows(frame, header.dialect)]
        if header.is_assumed or self._options.header:
            lines.insert(0, header.names[0].encode())
        for delimiter, mark in {"::": b"::", "whitespace": None}.items():
            rows = [line.split(mark) for line in lines]
            if len(rows) < 2 or len(rows[0]) < 2 or any(len(row) != len(rows[0]) for row in rows):
                continue
            has_numbers = any(map(self._are_numbers, zip(*rows[1:], strict=True)))
            if mark or has_numbers or all(b"  " in line for line in lines[1:]):
                return (
                    f"it is read as one column, though each line has {len(rows[0])} parts. Pass "
                    f'delimiter="{delimiter}" if those are cells, or delimiter="," if not.'
                )
        return None

    def _are_numbers(self, cells: tuple[bytes, ...]) -> bool:
        return all(_csv.classify(cell, self._options.spelling) & _NUMBER for cell in cells)

    def _quoted_breaks(self, frame: Frame) -> str | None:
        """Whether lines that are taken for rows would make fewer, sound rows if quotes counted."""
        header: Header = frame.context
        if not header.dialect.stray_quotes:
            return None
        rows = _first_rows(frame, header.dialect._replace(stray_quotes=False))
        has_breaks = any(b"\n" in cell for row in rows for cell in row)
        if not has_breaks or any(len(row) != len(header.names) for row in rows):
            return None
        return (
            "each line is read as a row, though quotes enclose line breaks. Pass quote='\"' if "
            "they are in cells, or quote=None if quotes are plain text."
        )


def _first_rows(frame: Frame, dialect: Dialect) -> list[list[bytes]]:
    """The cells of its first records, less any after lost framing."""
    end, _ = _csv.cut(frame.data, _GLANCE_BYTES, True, _csv.MAX_FRAME_BYTES, dialect)
    data = frame.data[:end]
    starts = np.frombuffer(_csv.starts(data, dialect), np.int64).tolist()
    text = data.tobytes()
    return [
        _csv.cells(text[a:b], dialect) for a, b in zip(starts, [*starts[1:], end], strict=False)
    ]
