"""How a CSV file is laid out: what the options say, and what its first lines show of the rest."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ... import _csv, _lines
from ...errors import Doubt, ReadError, ignoring_damage
from ...framing import BOM, LF, LostFraming, too_long
from ...io.file import File, needs_transcoding
from ...io.streams import Leftover, Stream
from ...memory import Bytes
from ...reader import Source

TOP_READ = 16 << 10
HEADER_REMEDY = "Pass header=False or column_names= if it is data, or header=True if not."
_NULL_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N")
_ERROR_WORDS = ("?", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")
_DELIMITERS = ",;\t|"
_BY_SUFFIX = {"tsv": "\t", "tab": "\t", "psv": "|"}
_MAX_COMMENTS = 10_000
_TITLE_ROWS = 16
NUMBER = _csv.INTEGER | _csv.REAL | _csv.COMMA_NUMBER
_QUOTE_REMEDY = (
    r'Mend the quote, or pass quote=None if quotes are plain text here, or escape="\\" if a '
    "backslash protects them."
)


class Dialect(NamedTuple):
    """How one file's records and cells are marked."""

    delimiter: str  # "" is any run of spaces and tabs
    quote: int
    stray_quotes: bool  # every LF ends a record, and a quote that encloses no whole cell is text
    escape: int = _csv.NO_ESCAPE
    skip_spaces: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether the fast parser can read this dialect as it is."""
        is_one_byte = len(self.delimiter.encode()) == 1
        skips_delimiter = self.skip_spaces and self.delimiter == " "
        return is_one_byte and self.escape == _csv.NO_ESCAPE and not skips_delimiter


_LINES = Dialect(",", _csv.NO_QUOTE, True)  # each line is a record, whatever quotes it has


@dataclass(kw_only=True, eq=False)
class CsvOptions:
    """The options of `CsvFormat`, checked once. None leaves a choice to the file."""

    delimiter: str | None = None
    quote: str | None = "auto"
    header: bool | None = None
    column_names: Sequence[str] | None = None
    skip_rows: int | None = None
    encoding: str = "utf-8"
    decimal: str | None = None
    null_values: Sequence[str] | None = None
    escape: str | None = None
    skip_spaces: bool | None = None
    skip_empty_rows: bool | None = None
    thousands: str | None = None
    short_rows: str = "error"

    def __post_init__(self) -> None:
        if isinstance(self.delimiter, bytes):
            self.delimiter = self.delimiter.decode("latin-1")
        self._check_marks()
        self._check_numbers()
        if self.short_rows not in ("error", "null"):
            raise ValueError(f'short_rows must be "error" or "null", not {self.short_rows!r}.')
        if self.header is not None and not isinstance(self.header, bool):
            raise ValueError(
                f"header must be True or False, not {self.header!r}. "
                "skip_rows= passes over lines above it."
            )
        rows = self.skip_rows
        if rows is not None and (not isinstance(rows, int) or rows < 0):
            raise ValueError(f"skip_rows must be a number of lines, 0 or more, not {rows!r}.")
        for name in ("column_names", "null_values"):
            if (words := getattr(self, name)) is not None:
                if isinstance(words, str) or not all(isinstance(word, str) for word in words):
                    raise ValueError(f"{name} must be a list of strings, not {words!r}.")
                setattr(self, name, tuple(words))
        if self.column_names == ():
            raise ValueError("column_names is empty. Pass header=False to number the columns.")
        self.transcodes = needs_transcoding(self.encoding)
        absent = [_csv.ABSENT] if self.short_rows == "null" else []
        self.text_nulls = [*(self.null_values or ()), *absent]  # these are null even among text
        self.spelling = self.spelling_with(_ERROR_WORDS)

    def spelling_with(self, more_nulls: Sequence[str]) -> tuple[int, list[str], str]:
        """The decimal mark, the null values and the thousands mark, as the kernels take them."""
        usual = [*_NULL_WORDS, *more_nulls] if self.null_values is None else []
        return ord(self.decimal or "."), [*usual, *self.text_nulls], self.thousands or ""

    def _check_marks(self) -> None:
        quote, delimiter = '"' if self.quote == "auto" else self.quote, self.delimiter
        for name, mark in {"quote": quote, "escape": self.escape}.items():
            single = isinstance(mark, str) and len(mark) == 1 and mark.isascii()
            if mark is not None and (not single or mark in "\r\n"):
                raise ValueError(f"{name} must be one ASCII character, not CR or LF: {mark!r}.")
            if mark and isinstance(delimiter, str) and mark in delimiter:
                raise ValueError(f"delimiter and {name} must differ, but both have {mark!r}.")
        is_text = isinstance(delimiter, str) and delimiter and not {"\r", "\n"} & set(delimiter)
        if delimiter is not None and (not is_text or delimiter in (r"\t", r"\s+")):
            raise ValueError(
                "delimiter must be the characters between two cells, not CR or LF or a pattern, "
                f'or "whitespace": {delimiter!r}.'
            )
        if self.escape == quote:  # quotes that are doubled are always read
            self.escape = None

    def _check_numbers(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", not {self.decimal!r}.')
        mark = self.thousands
        if mark is not None and (not isinstance(mark, str) or len(mark) != 1 or mark.isalnum()):
            raise ValueError(f'thousands must be one mark, such as "," or " ", not {mark!r}.')
        if mark == "." and self.decimal is None:
            self.decimal = ","
        if mark is not None and mark == self.decimal:
            raise ValueError(f"decimal and thousands must differ, but both are {mark!r}.")

    def dialect(self, delimiter: str) -> Dialect:
        # Most tab-separated files are written with no quoting at all.
        stray_quotes = self.quote == "auto" and delimiter == "\t"
        quote = '"' if self.quote == "auto" else self.quote
        return Dialect(
            "" if delimiter == "whitespace" else delimiter,
            ord(quote) if quote else _csv.NO_QUOTE,
            stray_quotes,
            ord(self.escape) if self.escape else _csv.NO_ESCAPE,
            bool(self.skip_spaces),
        )


@dataclass(frozen=True, slots=True)
class CsvHeader:
    """All that decoding needs to know of a frame's file."""

    dialect: Dialect
    names: tuple[str, ...]
    ends_with_delimiter: bool = False  # each row has an empty last cell, which has no name
    names_rows: bool = False  # each row starts with a label, which has no name
    had_returns: bool = False  # the file's lines end with CR, which its frames have as LF


class FileTop:
    """A `Stream` whose first records can be looked at before `start` says where it begins."""

    def __init__(self, file: File, stream: Stream, max_record_bytes: int) -> None:
        self.file, self._stream, self._limit = file, stream, max_record_bytes
        self._held = bytearray()  # the bytes read so far, until `start` is called
        self._ready = Leftover()  # the held bytes from `start` on, which are read first
        self._ended = False
        self._failure: ReadError | None = None  # raised after the held bytes

    def record(self, at: int, dialect: Dialect, *, wait: bool = True) -> tuple[bytes, int] | None:
        """Return the record at an offset, without its line end, and the next record's offset.

        None means the stream's end or, without `wait`, a record that hasn't been read yet.
        """
        cut = CsvCut(dialect, self._limit)
        while True:
            try:
                size = cut(np.frombuffer(self._held, np.uint8)[at:], 1, self._ended)
            except LostFraming as lost:
                raise self.error(at, lost.cause, lost.remedy) from None
            if size:
                text = bytes(self._held[at : at + size])
                return text.removesuffix(b"\n").rstrip(b"\r"), at + size
            if self._ended or not wait:
                return None
            self._read(max(TOP_READ, min(len(self._held) - at, 4 << 20)))

    def line_number(self, at: int) -> int:
        return 1 + self._held.count(b"\n", 0, at)

    def error(self, at: int, cause: str, remedy: str | None) -> ReadError:
        return ReadError(self.file.path, cause, line=self.line_number(at), remedy=remedy)

    def doubt(self, at: int, cause: str, remedy: str) -> Doubt:
        return Doubt(self.file.path, cause, line=self.line_number(at), remedy=remedy)

    def bom_size(self) -> int:
        """The length of the byte order mark that starts the stream, or 0."""
        while len(self._held) < len(BOM) and BOM.startswith(self._held) and not self._ended:
            self._read(TOP_READ)
        return len(BOM) if self._held.startswith(BOM) else 0

    def start(self, at: int) -> None:
        self._ready = Leftover(self._held[at:])
        self._held = bytearray()

    def readinto(self, buffer: Any, /) -> int:
        if self._ready:
            return self._ready.move_to(buffer)
        if self._failure:
            raise self._failure
        return 0 if self._ended else self._stream.readinto(buffer)

    def close(self) -> None:
        self._stream.close()

    def _read(self, size: int) -> None:
        if self._failure:
            raise self._failure
        piece = bytearray(size)
        try:
            count = self._stream.readinto(piece)
        except ReadError as error:
            self._failure = error
            raise
        try:
            self._held += memoryview(piece)[:count]
        except BufferError:  # an error's traceback still holds a view
            self._held = self._held + piece[:count]
        self._ended = not count


class _TopRow(NamedTuple):
    start: int
    end: int
    text: bytes
    dialect: Dialect

    @property
    def cells(self) -> list[bytes]:
        return _csv.cells(self.text, self.dialect)


class HeaderSearch:
    """Reads down a file's top to its first row. It refuses what could be read in two ways."""

    def __init__(self, top: FileTop, options: CsvOptions, source: Source, *, eager: bool) -> None:
        self._top, self._options, self._eager = top, options, eager
        self._asked = [*source.types, *(source.columns or ())]
        self._names = options.column_names
        self._headed = self._names is None if options.header is None else options.header
        suffix = re.search(r"\.(tsv|tab|psv)(\.\w+)?(#\d+)?$", top.file.path.lower())
        self._usual = _BY_SUFFIX[suffix[1]] if suffix else ","
        self._delimiter = options.delimiter

    def run(self) -> tuple[CsvHeader, int] | None:
        """Return the header, and the offset of the rows below it. None if the file has neither."""
        at = self._top.bom_size()
        comments: list[_TopRow] = []
        if self._options.skip_rows is None:
            at, comments = self._pass_comments(at)
        for _ in range(self._options.skip_rows or 0):
            record = self._top.record(at, _LINES)
            if record is None:
                return None
            _, at = record
        line = next(self._rows(at, _LINES), None)
        if line is None:
            return None
        self._check_line(line)
        dialect = self._options.dialect(self._delimiter or self._find_delimiter(line))
        at = self._first_content(comments, line, dialect)
        if self._options.skip_spaces is None and self._is_spaced(at, dialect):
            dialect = dialect._replace(skip_spaces=True)
        rows = self._rows(at, dialect)
        first = next((row for row in rows if not self._headed or any(row.cells)), None)
        if first is None:
            return None
        if self._names is None:
            self._check_title(first)
        names = self._names_of(first)
        # Names that the first row repeats are a header that the user didn't mention.
        repeats = self._options.header is None and first.cells == [n.encode() for n in names]
        start = first.end if self._headed or repeats else first.start
        return self._fitted(CsvHeader(dialect, names), start), start

    def _is_spaced(self, at: int, dialect: Dialect) -> bool:
        """Whether a space follows each delimiter of the first rows, unless a quote does."""
        mark = dialect.delimiter.encode()
        wait = not self._eager or self._top.file.is_pipe
        rows = self._peek(at, dialect, 2, wait)
        if len(mark) != 1 or mark == b" " or not rows or mark + b" " not in _outline(rows[-1].text):
            return False
        rows = self._peek(at, dialect._replace(skip_spaces=True), _TITLE_ROWS, not self._eager)
        # Beside one other column, text may start with a space on purpose, as a completion does.
        if self._headed and len(rows) > 1 and len(rows[0].cells) > 2:
            del rows[0]
        bare = re.compile(b'%b[^ "%b]' % (re.escape(mark), re.escape(mark)))
        return not any(bare.search(_outline(row.text)) for row in rows)

    def _fitted(self, header: CsvHeader, start: int) -> CsvHeader:
        """Adjust a header whose rows all have one cell too many, if the reason is clear."""
        wait = not self._eager or self._top.file.is_pipe  # reads can end an eager file's chunks
        width, dialect = len(header.names), header.dialect
        if [len(row.cells) for row in self._peek(start, dialect, 1, wait)] != [width + 1]:
            return header
        rows = self._peek(start, dialect, _TITLE_ROWS, not self._eager)
        table = [row.cells for row in rows]
        if any(len(cells) != width + 1 for cells in table):
            return header
        if not any(cells[-1] for cells in table):
            return replace(header, ends_with_delimiter=True)
        labels = [cells[0] for cells in table]
        # R labels its rows. With commas, an unquoted 1,5 could also have made the extra cell.
        counts_rows = labels == [b"%d" % (number + 1) for number in range(max(2, len(rows)))]
        is_quoted = all(row.text.startswith(b'"') for row in rows)
        is_spaced = dialect.delimiter in ("\t", " ", "") and len(rows) > 1 and width > 1
        is_like_r = len(set(labels)) == len(labels) and (counts_rows or is_quoted or is_spaced)
        if is_like_r and self._names is None and self._headed:
            return replace(header, names=("", *header.names), names_rows=True)
        return header

    def _rows(self, at: int, dialect: Dialect, wait: bool = True) -> Iterator[_TopRow]:
        while record := self._top.record(at, dialect, wait=wait):
            text, end = record
            if text.strip(b" \r"):
                yield _TopRow(at, end, text, dialect)
            at = end

    def _peek(self, at: int, dialect: Dialect, count: int, wait: bool = True) -> list[_TopRow]:
        """Read some rows as evidence. Damage among them is reported when their turn comes."""
        rows: list[_TopRow] = []
        with ignoring_damage():
            rows.extend(islice(self._rows(at, dialect, wait), count))
        return rows

    def _pass_comments(self, at: int) -> tuple[int, list[_TopRow]]:
        """Return the offset past the lines that start with #, and those lines."""
        comments: list[_TopRow] = []
        for line in islice(self._rows(at, _LINES), _MAX_COMMENTS):
            if not comments and re.fullmatch(rb"sep=[,;\t|]", line.text):  # as Excel writes it
                self._delimiter = self._delimiter or chr(line.text[-1])
                at = line.end
            elif line.text.startswith(b"#"):
                comments.append(line)
            else:
                return line.start, comments
        return at, []

    def _first_content(self, comments: list[_TopRow], below: _TopRow, dialect: Dialect) -> int:
        """Find the table's start. A line with # that is as wide as the table may belong to it."""
        if not comments:
            return below.start
        width = len(next(self._rows(below.start, dialect)).cells)
        for line in comments:
            cells = _csv.cells(line.text, dialect)
            if len(cells) != width or (width > 1 and not any(cells[1:])):
                continue
            prose = line.text.startswith((b"# ", b"##"))
            if not prose and width > 1:
                return line.start
            if not prose or not self._headed or line.end == below.start:
                skip = self._top.line_number(line.start) - 1
                past = self._top.line_number(below.start) - 1
                cause = "this line starts with #, but is as wide as the table"
                remedy = f"Pass skip_rows={past} if it is a comment, or skip_rows={skip} if not."
                raise self._top.doubt(line.start, cause, remedy)
        return below.start

    def _check_line(self, line: _TopRow) -> None:
        if b"\0" in line.text and self._headed:
            cause = "the header has a zero byte, as UTF-16 and binary files do"
            raise self._top.error(line.start, cause, "Pass the file's encoding= or format=.")
        if b"\r" in _outline(line.text) and not self._peek(line.end, _LINES, 1):
            cause = "lines end with CR alone"
            raise self._top.error(line.start, cause, "Convert the line ends to LF or CRLF.")

    def _find_delimiter(self, line: _TopRow) -> str:
        """Find the mark that gives the first two rows equal widths, or a cell for each name."""
        if self._usual != "," and self._usual.encode() in line.text:
            return self._usual
        marks = [mark for mark in _DELIMITERS if mark.encode() in line.text or b'"' in line.text]
        widths, fitting = {}, []
        for mark in marks:
            rows = self._peek(line.start, self._options.dialect(mark), 1 if self._names else 2)
            counts = [len(row.cells) for row in rows]
            if counts and counts[0] > 1 and mark != self._options.quote:
                widths[mark] = counts[0]
                if counts[0] == (len(self._names) if self._names else counts[-1]):
                    fitting.append(mark)
        if self._options.decimal == "," and len(fitting) > 1 and "," in fitting:
            fitting.remove(",")
        if len(fitting) > 1:
            cause = f"cells could be separated by {' or '.join(map(repr, fitting))}"
            raise self._top.doubt(line.start, cause, "Pass delimiter=.")
        if fitting:
            return fitting[0]
        if not widths or (self._names and len(self._names) == 1):
            return self._usual
        return max(widths, key=widths.__getitem__)

    def _check_title(self, first: _TopRow) -> None:
        """Refuse a first row that is narrower or emptier than a header, but could pass for one."""
        cells = first.cells
        named = "".join("x" if cell else " " for cell in cells)
        sparse = named.rstrip() == "x" or (" " in named.strip() and named.lstrip().count(" ") > 1)
        unguided = self._options.header is None and self._options.skip_rows is None
        if len(cells) > 1 and sparse and unguided:
            cause = "the header has empty names, as a title or a row of groups would"
            remedy = "Pass skip_rows= to pass over a title, or header=True."
            raise self._top.doubt(first.start, cause, remedy)
        if len(cells) > 1 or self._delimiter or self._options.skip_rows is not None:
            return
        rows = self._peek(first.end, first.dialect, _TITLE_ROWS, wait=not self._eager)
        for mark in _DELIMITERS:
            widths = [len(_csv.cells(row.text, Dialect(mark, ord('"'), True))) for row in rows]
            wide = [row for row, width in zip(rows, widths, strict=True) if width > 1]
            if len(rows) > 1 and min(widths[-2:]) > 1 and len(set(widths[-len(wide) :])) == 1:
                skip = self._top.line_number(wide[0].start) - 1
                cause = f"this line has one cell, above rows of {widths[-1]} separated by {mark!r}"
                remedy = f"Pass skip_rows={skip} if it is a title, or else delimiter=."
                raise self._top.doubt(first.start, cause, remedy)

    def _names_of(self, first: _TopRow) -> tuple[str, ...]:
        if self._names:
            return tuple(self._names)
        cells = first.cells
        if not self._headed:
            return tuple(f"f{index}" for index in range(len(cells)))
        try:
            names = tuple(cell.decode() for cell in cells)
        except UnicodeDecodeError:
            cause = f"the header is not {self._options.encoding}"
            raise self._top.error(first.start, cause, "Pass the file's encoding=.") from None
        if self._options.header is None and (value := self._value_among(cells)):
            cause = f'the first row holds "{value.decode()[:80]}", so it may not be a header'
            raise self._top.doubt(first.start, cause, HEADER_REMEDY)
        if self._options.skip_spaces is not False:
            names = tuple(name.strip(" ") for name in names)
        # A name that the user asked for may be written in another letter case here.
        asked = {name.strip().casefold(): name for name in self._asked if name not in names}
        return tuple(n if n in self._asked else asked.get(n.casefold(), n) for n in names)

    def _value_among(self, cells: list[bytes]) -> bytes | None:
        """Find a cell that looks like data: a number, or any cell if none is an ordinary word."""
        seen = [_csv.classify(cell, self._options.spelling) for cell in cells]
        for cell, kind in zip(cells, seen, strict=True):
            if kind & NUMBER or cell.strip(b" +-").replace(b".", b"", 1).isdigit():
                return cell
        return None if _csv.OTHER in seen else max(cells)


def _outline(text: bytes) -> bytes:
    """Leave out what quotes enclose."""
    return re.sub(rb'"[^"]*"', b'""', text)


class CsvCut:
    """The `Cut` of one CSV stream. It scans a long record again only when that may have ended.

    If it `trims`, the last rows of delimiters alone are a frame apart, which `is_trailing`.
    """

    def __init__(self, dialect: Dialect, max_record_bytes: int, *, trims: bool = False) -> None:
        self._dialect, self._trims = dialect, trims
        self._limit = min(max_record_bytes, _csv.MAX_FRAME_BYTES // 2)
        self._searched, self._awaited = 0, LF
        self.lost = self.is_trailing = False

    def __call__(self, data: Bytes, target: int, final: bool) -> int:
        size = _csv.rows_end(data, self._dialect.delimiter) if self._trims else len(data)
        if final and not size:
            self.is_trailing = True
            return len(data)
        data = data[:size]
        waiting = self._searched and not final and size <= self._limit
        if waiting and _lines.find(data, self._awaited, self._searched) == size:
            self._searched = size
            return 0
        end, stop = _csv.cut(data, target, final, self._limit, self._dialect)
        in_quote = stop is _csv.Stop.IN_QUOTE
        if stop is _csv.Stop.NONE or (in_quote and not final):
            self._searched = 0 if end else size
            self._awaited = self._dialect.quote if in_quote else LF
            return end
        self.lost = True
        if in_quote:
            raise LostFraming(end, "a quote opens here and is never closed", _QUOTE_REMEDY)
        if stop is _csv.Stop.RUNAWAY:
            cause = "a quote opens here, and the next is inside a cell on a later line"
            raise LostFraming(end, cause, _QUOTE_REMEDY)
        remedy = "Look for a quote that is never closed, or raise max_record_bytes=."
        raise LostFraming(end, too_long(end, self._limit).cause, remedy)
