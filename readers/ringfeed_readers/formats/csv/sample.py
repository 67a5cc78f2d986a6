"""What a sample of CSV shows: its columns' types, and the signs that an option is missing."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from operator import or_

import numpy as np
import pyarrow as pa

from ... import _csv
from ...errors import Doubt
from ...reader import Frame, Source
from ...schemas import ColumnKey, check_names, positions, refuse_unrelated, spell_schema
from .decoder import CsvDecoder, CsvParser, is_comma_numbers, type_of
from .header import HEADER_REMEDY, NUMBER, CsvHeader, CsvOptions, Dialect

_GLANCES = 4  # the files whose first rows are searched for signs of a missing option
_GLANCE_BYTES, _GLANCE_ROWS = 64 << 10, 64
_DIGITS = re.compile(rb"\d+")
_CODE = re.compile(rb"\d|^[A-Z]{1,2}$")  # such as 3+, C5363 or XL
_FILE_SUFFIX = re.compile(rb"\.[A-Za-z]\w{2,3}$")
_TOTAL = re.compile(rb'^"?(?:grand )?totals?:?"?[,;\t|].*\d.*\s*', re.IGNORECASE | re.MULTILINE)


class CsvSample:
    """Some frames, of any files. It raises a `Doubt` where they could be read in several ways."""

    def __init__(self, source: Source, options: CsvOptions) -> None:
        self._source, self._options = source, options
        self._tallies: dict[ColumnKey, _csv.Tally] = {}
        self._odd: dict[ColumnKey, str] = {}  # the first file with a cell that is no plain number
        self._headers: dict[CsvHeader, str] = {}  # each with its first file
        self._tops: dict[str, Frame] = {}  # the first frames of a few files

    def add(self, frame: Frame) -> None:
        header, source, path = frame.context, self._source, frame.file.path
        open_cells = {}  # the cells whose column is read, and has no declared type
        for key, cell in positions(header.names).items():
            name, _ = key
            tally = self._tallies.setdefault(key, _csv.Tally())
            if (source.columns is None or name in source.columns) and name not in source.types:
                open_cells[cell] = key, tally
        columns = [(cell, _csv.Kind.BINARY, False) for cell in open_cells]
        parser = CsvParser(header, self._options, source, columns)
        empty_rows = parser.plan.survey(parser.text_of(frame), [t for _, t in open_cells.values()])
        if empty_rows and parser.plan.refuses_empty_rows:  # decoding names the line
            unread = replace(source, columns=())
            CsvDecoder(header, pa.schema([]), self._options, unread).decode(frame)
        for key, tally in open_cells.values():
            if tally.seen & (_csv.COMMA_NUMBER | _csv.OTHER):
                self._odd.setdefault(key, path)
        self._headers.setdefault(header, path)
        if len(self._tops) < _GLANCES:
            self._tops.setdefault(path, frame)
        if _ends_with_totals(frame) and header.names[0] not in source.types:
            as_text = spell_schema({header.names[0]: pa.string()})
            remedy = f"Delete it, or pass {as_text} to keep it."
            raise Doubt(path, "the last row holds totals", remedy=remedy)

    def columns(self) -> pa.Schema:
        """The columns, but for the empty ones that delimiters at the rows' ends leave unnamed."""
        source = self._source
        keeps_unnamed = "" in source.types or "" in (source.columns or ())
        return pa.schema(
            (name, type_of(tally.seen))
            for (name, _), tally in self._tallies.items()
            if name or tally.seen or keeps_unnamed
        )

    def schema(self) -> pa.Schema:
        for frame in self._tops.values():
            self._check_one_column(frame)
            _check_quoted_breaks(frame)
            self._check_first_row(frame)
        self._check_letter_case()
        refuse_unrelated({path: own.names for own, path in self._headers.items()}, self._source)
        odd = {key: found for key in self._odd if (found := self._nearly_numbers(key))}
        for key, (cause, advice) in odd.items():
            as_text = spell_schema({name: pa.string() for name, _ in odd})
            remedy = f"{advice}, or pass {as_text} to get text."
            raise Doubt(self._odd[key], f'column "{key[0]}" {cause}', remedy=remedy)
        if self._tallies:
            check_names(self._source.types, [name for name, _ in self._tallies], self._source)
        return self.columns()

    def _check_letter_case(self) -> None:
        """Refuse files that write one name in two ways, which would give two half-empty columns."""
        spellings: dict[str, str] = {}
        for header, path in self._headers.items() if self._source.columns is None else ():
            for name in header.names:
                first = spellings.setdefault(name.casefold(), name)
                if first not in header.names and name not in self._source.types:
                    cause = f'column "{name}" is "{first}" in another file'
                    type = type_of(self._tallies[first, 0].seen | self._tallies[name, 0].seen)
                    remedy = f"Pass {spell_schema({first: type})} to read them as one."
                    raise Doubt(path, cause, remedy=remedy)

    def _nearly_numbers(self, key: ColumnKey) -> tuple[str, str] | None:
        """Say what keeps a column of numbers from being read as that, and what would mend it."""
        tally = self._tallies[key]
        if self._options.decimal is None and is_comma_numbers(tally.seen):
            advice = 'Pass decimal="," for decimal marks or thousands="," for groups of digits'
            return "holds numbers that are written with commas", advice
        # With no plain number beside them, prices and phone numbers are a column of text.
        has_plain = tally.seen & NUMBER
        if tally.grouping and not tally.others and (has_plain or tally.grouping != " "):
            advice = f'Pass thousands={tally.grouping!a}, with decimal="," if they have one'
            return "holds numbers whose digits are parted by spaces", advice
        if not has_plain or not _are_strays(tally):
            return None
        if tally.dressed:
            return f'holds "{tally.dressed}", which is no plain number', "Write plain numbers"
        if not tally.others:
            return None
        nulls = list(self._options.null_values or ())  # the option replaces the usual words too
        for other in self._tallies.values():
            if other.seen & NUMBER and _are_strays(other):
                nulls += [*(word.decode(errors="replace") for word in other.words()), *other.nulls]
        word = tally.words()[0].decode(errors="replace")
        advice = f"Pass null_values={[*dict.fromkeys(nulls)]!r} if those are missing values"
        return f'holds "{word}" among numbers', advice

    def _check_first_row(self, frame: Frame) -> None:
        """Refuse a header that was taken for data, or data that was taken for a header."""
        if self._options.header is not None:
            return
        path, header = frame.file.path, frame.context
        names = [name.encode() for name in header.names]
        rows = [row for row in _first_rows(frame, header.dialect) if len(row) == len(names)]
        if self._options.column_names:
            if rows and self._is_header(rows[0], rows[1:_GLANCE_ROWS], names):
                remedy = "Pass header=True to replace it by column_names=, or header=False if not."
                raise Doubt(path, "the first row looks like a header", remedy=remedy)
            return
        columns = list(zip(names, zip(*rows, strict=True), strict=False))
        if any(self._is_name(name, cells[:_GLANCE_ROWS]) for name, cells in columns):
            return
        for name, cells in columns:
            if name and (name in cells or _is_like(name, cells[:_GLANCE_ROWS])):
                cause = f'the first row may be data: "{name.decode()[:80]}" is like the cells below'
                raise Doubt(path, cause, remedy=HEADER_REMEDY)

    def _is_header(self, row: list[bytes], below: list[list[bytes]], names: list[bytes]) -> bool:
        """Whether a row has no number, and either stands above some or mostly holds the names."""
        if any(self._are_numbers([cell]) for cell in row):
            return False
        named = {cell.strip().lower() for cell in row} & {name.lower() for name in names}
        columns = zip(row, zip(*below, strict=True), strict=False)
        return 2 * len(named) > len(row) or any(self._heads_numbers(*pair) for pair in columns)

    def _is_name(self, name: bytes, cells: Sequence[bytes]) -> bool:
        """Whether a cell is unlike those below it: a word above numbers, dates or codes."""
        are_codes = all(map(_DIGITS.search, cells)) and not _DIGITS.search(name)
        return (are_codes and bool(name)) or self._heads_numbers(name, cells)

    def _heads_numbers(self, name: bytes, cells: Sequence[bytes]) -> bool:
        is_word = _csv.classify(name, self._options.spelling) == _csv.OTHER
        return is_word and self._are_numbers(cells)

    def _are_numbers(self, cells: Sequence[bytes]) -> bool:
        kinds = (_csv.classify(cell, self._options.spelling) for cell in cells)
        return bool(type_of(reduce(or_, kinds, 0)) != pa.string())

    def _check_one_column(self, frame: Frame) -> None:
        """Refuse an unnamed delimiter. Spaces count only if they line up or set off numbers."""
        header = frame.context
        if len(header.names) > 1 or self._options.delimiter or self._options.column_names:
            return
        lines = [cells[0] for cells in _first_rows(frame, header.dialect)]
        if self._options.header is not False:
            lines.insert(0, header.names[0].encode())
        for delimiter, mark in {"::": b"::", "whitespace": None}.items():
            rows = [line.split(mark) for line in lines]
            if len(rows) < 2 or len(rows[0]) < 2 or any(len(row) != len(rows[0]) for row in rows):
                continue
            has_numbers = any(map(self._are_numbers, zip(*rows[1:], strict=True)))
            if mark or has_numbers or all(b"  " in line for line in lines[1:]):
                usual = header.dialect.delimiter
                cause = f"each line has {len(rows[0])} parts, which may be cells"
                remedy = f'Pass delimiter="{delimiter}" if so, or delimiter={usual!r} if not.'
                raise Doubt(frame.file.path, cause, remedy=remedy)


def _check_quoted_breaks(frame: Frame) -> None:
    """Refuse lines that would make fewer rows, all of them sound, if quotes counted."""
    dialect, width = frame.context.dialect, len(frame.context.names)
    rows = _first_rows(frame, dialect._replace(stray_quotes=False)) if dialect.stray_quotes else []
    has_breaks = any(b"\n" in cell for row in rows for cell in row)
    if has_breaks and all(len(row) == width for row in rows):
        remedy = "Pass quote='\"' if they are in cells, or quote=None if quotes are plain text."
        raise Doubt(frame.file.path, "quotes enclose line breaks", remedy=remedy)


def _are_strays(tally: _csv.Tally) -> bool:
    """Whether a column's words are few beside its numbers. Many, or codes, may well be meant."""
    words = tally.words()
    may_be_meant = len(words) > 4 or any(map(_CODE.search, words))
    return not tally.is_text and tally.others * (100 if may_be_meant else 3) <= tally.numbers


def _ends_with_totals(frame: Frame) -> bool:
    """Whether a file's last row is "Total" and numbers, as none just above it does."""
    total = _TOTAL.search(end := frame.data[-4096:].tobytes())
    is_last = frame.offset + len(frame.data) == frame.file.size
    return is_last and total is not None and total.start() > 0 and total.end() == len(end)


def _is_like(name: bytes, cells: Sequence[bytes]) -> bool:
    """Whether a name and its cells are codes of one form, files of one kind, or sentences.

    >>> _is_like(b"a-01.wav", [b"a-02.wav"]), _is_like(b"It rained.", [b"We left early."])
    (True, True)
    """
    if _DIGITS.search(name) and len({_DIGITS.sub(b"0", cell) for cell in (name, *cells)}) == 1:
        return True
    if (suffix := _FILE_SUFFIX.search(name)) and all(cell.endswith(suffix[0]) for cell in cells):
        return True
    is_question = name.endswith((b"?", b":"))  # as a survey names its columns
    return (
        not is_question and _is_sentence(name) and 2 * sum(map(_is_sentence, cells)) >= len(cells)
    )


def _is_sentence(cell: bytes) -> bool:
    return len(cell.split()) >= (2 if cell.endswith((b".", b"!", b"?")) else 5)


def _first_rows(frame: Frame, dialect: Dialect) -> list[list[bytes]]:
    """Split a frame's first records into cells, up to where the framing is lost."""
    end, _ = _csv.cut(frame.data, _GLANCE_BYTES, True, _csv.MAX_FRAME_BYTES, dialect)
    data = frame.data[:end]
    starts = np.frombuffer(_csv.starts(data, dialect), np.int64).tolist()
    text = data.tobytes()
    return [_csv.cells(text[start:stop], dialect) for start, stop in pairwise([*starts, end])]
