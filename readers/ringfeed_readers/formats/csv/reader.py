"""The `csv` format: cutting a file into frames, and inferring a schema from a sample of them."""

import re
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from ... import _csv, _lines
from ...errors import ReadError, ignoring_damage, printable
from ...framing import LF, FrameEnd, cut_frames, takes_bookmarks
from ...io.file import open_utf8
from ...io.streams import Stream
from ...memory import Indices, allocate
from ...reader import Bookmark, Frame, FramedReader, Source, Split
from ...schemas import ColumnKey, check_names, positions
from ..common import DecoderCache
from .decoder import CsvDecoder, CsvParser, check_type, is_comma_numbers, type_of
from .header import TOP_READ, CsvCut, CsvHeader, CsvOptions, Dialect, FileTop, HeaderSearch

_CR, _QUOTE = ord("\r"), ord('"')
_GLANCES = 4  # the files whose first rows are searched for signs of a missing option
_GLANCE_BYTES = 64 << 10
_NUMBERS_TO_A_WORD = 3  # with this many numbers for each word, a column is nearly all numbers
_NUMBER = _csv.INTEGER | _csv.REAL


@dataclass(eq=False)
class CsvFormat(CsvOptions, FramedReader):
    r"""A column for each name in the header, typed so that no value changes.

    >>> import ringfeed
    >>> _ = (tmp_path / "a.csv").write_text("id;price\n007;1,5\n008;NA\n")
    >>> ringfeed.read(tmp_path / "a.csv", decimal=",").head().to_pydict()
    {'id': ['007', '008'], 'price': [1.5, None]}
    """

    suffixes = (".csv", ".tsv", ".tab", ".psv")
    source: Source

    def __post_init__(self) -> None:
        super().__post_init__()
        self._decoders: DecoderCache[CsvDecoder] = DecoderCache()
        for name, type in self.source.types.items():
            check_type(name, type)

    def frames(self, split: Split) -> Iterator[Frame]:
        file, limit = split.file, self.source.max_record_bytes
        stream = _ReturnsAsFeeds(open_utf8(file, self.encoding))
        with closing(FileTop(file, stream, limit)) as top:
            found = HeaderSearch(top, self, eager=split.eager).run()
            if found is None:
                return
            header, start = found
            if stream.converts:
                self.source.note_correction(file, "its lines end with CR alone")  # state format 1
                header = replace(header, had_returns=True)
            line = top.line_number(start)
            top.start(start)
            end = yield from self._rows(split, header, lambda: top, start, line)
            if end == start:  # a header alone still names columns
                yield self._marked(split, Frame(file, start, allocate(0), line, header), line)

    def chunks_after(
        self, split: Split, schema: pa.Schema | None, bookmark: Bookmark
    ) -> Iterator[Frame]:
        """Go on from a bookmark, which ends with the number of the next line."""
        *numbers, line = bookmark
        file, end, found = split.file, FrameEnd(*numbers), None
        top = FileTop(file, file.open(0, TOP_READ), self.source.max_record_bytes)
        with closing(top), ignoring_damage():
            found = HeaderSearch(top, self, eager=False).run()
        if found is None:  # the header was sound when the bookmark was made
            raise end.changed(file)
        header, _ = found
        yield from self._rows(split, header, partial(end.open, file), end.offset, line)

    def infer(self, frames: Iterable[Frame]) -> pa.Schema:
        sample = _CsvSample(self.source, self)
        for frame in frames:
            sample.add(frame)
        return sample.schema()

    def record_starts(self, frame: Frame) -> Indices:
        return np.frombuffer(_csv.starts(frame.data, frame.context.dialect), np.int64)

    def decode(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        make = partial(CsvDecoder, frame.context, schema, self, self.source)
        return self._decoders.get(schema, make, key=frame.context).decode(frame)

    def _rows(
        self,
        split: Split,
        header: CsvHeader,
        open_stream: Callable[[], Stream],
        start: int,
        line: int,
    ) -> Generator[Frame, None, int]:
        """Frame a stream that begins at this offset and line, and return the offset of its end."""
        limit, end = self.source.max_record_bytes, start

        def numbered(frame: Frame) -> Frame:
            nonlocal line, end
            frame = replace(frame, line=line, context=header)
            line += _lines.count(frame.data, LF)
            end += len(frame.data)
            return self._marked(split, frame, line)

        cut = CsvCut(header.dialect, limit)
        frames = cut_frames(split, cut, limit, open_stream=open_stream, start=start)
        try:
            with closing(frames):
                yield from map(numbered, frames)
        except ReadError as error:
            if not cut.lost:
                raise
            raise ReadError(error.file, error.cause, error.offset, line, error.remedy) from None
        return end

    def _marked(self, split: Split, frame: Frame, next_line: int) -> Frame:
        """Give a frame a bookmark, if its bytes are the ones that the file stores."""
        if not takes_bookmarks(split) or self.transcodes or frame.context.had_returns:
            return frame
        return replace(frame, bookmark=(*FrameEnd.of(frame), next_line))


class _ReturnsAsFeeds:
    """A `Stream` that turns the line ends of Excel's "CSV (Macintosh)" from CR into LF.

    It does so if the lines of its first read all end with CR alone. A CR in quotes stays.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream, self._in_quotes = stream, False
        self.converts: bool | None = None  # the first read decides

    def readinto(self, buffer: Any, /) -> int:
        count = self._stream.readinto(buffer)
        if self.converts is None:
            unquoted = re.sub(rb'"[^"]*("|$)', b"x", bytes(memoryview(buffer)[:count]))
            self.converts = b"\n" not in unquoted and b"\r" in unquoted.rstrip(b"\r")
        if self.converts and count:
            data = np.frombuffer(buffer, np.uint8, count)
            in_quotes = np.logical_xor.accumulate(data == _QUOTE) ^ self._in_quotes
            data[(data == _CR) & ~in_quotes] = LF
            self._in_quotes = bool(in_quotes[-1])
        return count

    def close(self) -> None:
        self._stream.close()


class _CsvSample:
    """What some frames hold: their columns' types, and the signs that an option is missing."""

    def __init__(self, source: Source, options: CsvOptions) -> None:
        self._source, self._options = source, options
        self._tallies: dict[ColumnKey, _csv.Tally] = {}
        self._commas: dict[ColumnKey, str] = {}  # the first file with a comma in a number
        self._tops: dict[str, Frame] = {}  # the first frames of a few files
        self._with_empty_rows: str | None = None

    def add(self, frame: Frame) -> None:
        header: CsvHeader = frame.context
        declared, selected = self._source.types, self._source.columns
        open_cells = {}  # the cells whose column is read, and has no declared type
        for key, cell in positions(header.names).items():
            name, _ = key
            tally = self._tallies.setdefault(key, _csv.Tally())
            if (selected is None or name in selected) and name not in declared:
                open_cells[cell] = key, tally
        columns = [(cell, _csv.Kind.BINARY, False) for cell in open_cells]
        parser = CsvParser(header, self._options, columns)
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
                # This is no damage, so it must not be skipped as a `ReadError` would be.
                raise ValueError(str(error)) if self._source.skip_errors else error
        if tallies:
            check_names(self._source.types, [name for name, _ in tallies])
        for text in self._doubts():
            warnings.warn(printable(text), stacklevel=2)
        return pa.schema([(name, type_of(tally.seen)) for (name, _), tally in tallies.items()])

    def _doubts(self) -> Iterator[str]:
        """Yield at most one warning for each sign that an option is missing."""
        for sign in (self._missing_header, self._spaces, self._one_column, self._quoted_breaks):
            found = ((path, sign(frame, frame.context)) for path, frame in self._tops.items())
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

    def _missing_header(self, frame: Frame, header: CsvHeader) -> str | None:
        """Look for a name among the values. Above a column of numbers, a word is surely a name."""
        types = {type_of(self._tallies[key].seen) for key in positions(header.names)}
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

    def _spaces(self, frame: Frame, header: CsvHeader) -> str | None:
        is_spaced = {name[:1] for name in header.names[1:]} == {" "}
        if not is_spaced or self._options.skip_spaces is not None or self._options.column_names:
            return None
        return (
            "a space follows each delimiter, and stays in the names and the text. Pass "
            "skip_spaces=True to drop it, or False to keep it."
        )

    def _one_column(self, frame: Frame, header: CsvHeader) -> str | None:
        """Look for an unnamed delimiter. Spaces count only if they line up or set off numbers."""
        if len(header.names) > 1 or self._options.delimiter or self._options.column_names:
            return None
        lines = [cells[0] for cells in _first_rows(frame, header.dialect)]
        if header.is_assumed or self._options.header:
            lines.insert(0, header.names[0].encode())
        for delimiter, mark in {"::": b"::", "whitespace": None}.items():
            rows = [line.split(mark) for line in lines]
            if len(rows) < 2 or len(rows[0]) < 2 or any(len(row) != len(rows[0]) for row in rows):
                continue
            has_numbers = any(
                all(_csv.classify(cell, self._options.spelling) & _NUMBER for cell in column)
                for column in zip(*rows[1:], strict=True)
            )
            if mark or has_numbers or all(b"  " in line for line in lines[1:]):
                return (
                    f"it is read as one column, though each line has {len(rows[0])} parts. Pass "
                    f'delimiter="{delimiter}" if those are cells, or delimiter="," if not.'
                )
        return None

    def _quoted_breaks(self, frame: Frame, header: CsvHeader) -> str | None:
        """Look for lines that would make fewer rows, all of them sound, if quotes counted."""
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
    """Split a frame's first records into cells, up to where the framing is lost."""
    end, _ = _csv.cut(frame.data, _GLANCE_BYTES, True, _csv.MAX_FRAME_BYTES, dialect)
    data = frame.data[:end]
    starts = np.frombuffer(_csv.starts(data, dialect), np.int64).tolist()
    text = data.tobytes()
    return [_csv.cells(text[start:stop], dialect) for start, stop in pairwise([*starts, end])]
