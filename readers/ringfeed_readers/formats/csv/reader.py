"""Rows of cells, separated by commas, tabs or the like."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from ... import _csv, _lines
from ...arrays import Indices
from ...errors import ReadError, Unavailable
from ...framing import Place, cut_frames, takes_bookmarks
from ...io.file import File
from ...io.streams import Stream
from ...io.transcoding import open_utf8
from ...memory import allocate
from ...reader import Bookmark, Frame, FramedReader, Source, Split
from ..common import DecoderCache
from ..json_types import cells_plan
from ..line_frames import LF
from .decoder import Decoder, Sample, cast_text, decoding
from .header import TOP_READ, CsvCut, Header, Options, ReturnsAsFeeds, Top, read_header


class CsvFormat(FramedReader):
    r"""A column for each name in the header, typed so that no value changes.

    >>> import pathlib, tempfile
    >>> from ringfeed_readers.scan import open_scan
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "a.csv")
    ...     _ = path.write_text("id;price\n007;1,5\n008;NA\n")
    ...     scan = open_scan(path, decimal=",")
    ...     [batch.to_pydict() for batch in scan.read(scan.reader.splits()[0])]
    [{'id': ['007', '008'], 'price': [1.5, None]}]
    """

    suffixes = (".csv", ".tsv", ".tab", ".psv")

    def __init__(
        self,
        source: Source,
        *,
        delimiter: str | bytes | None = None,
        quote: str | None = "auto",
        header: bool | None = None,
        column_names: Sequence[str] | None = None,
        skip_rows: int | None = None,
        encoding: str = "utf-8",
        decimal: str | None = None,
        null_values: Sequence[str] | None = None,
        escape: str | None = None,
        skip_spaces: bool | None = None,
        skip_empty_rows: bool | None = None,
        thousands: str | None = None,
        short_rows: str = "error",
    ) -> None:
        super().__init__(source)
        if isinstance(delimiter, bytes):
            delimiter = delimiter.decode("latin-1")
        self.options = Options(
            delimiter,
            quote,
            header,
            column_names,
            skip_rows,
            encoding,
            decimal,
            null_values,
            escape,
            skip_spaces,
            skip_empty_rows,
            thousands,
            short_rows,
        )
        self._decoders: DecoderCache[Decoder] = DecoderCache()
        for name, type in source.types.items():
            _check_type(name, type)

    def frames(self, split: Split) -> Iterator[Frame]:
        file, limit, options = split.file, self.source.max_record_bytes, self.options
        stream = ReturnsAsFeeds(open_utf8(file, options.encoding))
        with closing(Top(file, stream, limit)) as top:
            found = read_header(top, options, eager=split.eager)
            if found is None:
                return
            header, start = found
            if stream.converts:
                self.source.note_correction(file, "its lines end with CR alone")
                header = replace(header, had_returns=True)
            line = top.line_number(start)
            top.start(start)
            end = yield from self._rows(split, header, lambda: top, start, line)
            if end == start:  # a header alone still names columns
                yield self._frame(split, header, Frame(file, start, allocate(0)), line, line)

    def chunks_after(
        self, split: Split, schema: pa.Schema | None, bookmark: Bookmark
    ) -> Iterator[Frame]:
        """A bookmark ends with the number of the line that follows its place."""
        *numbers, line = bookmark
        place = Place(*numbers)
        header = self._header_above(split.file, place)
        yield from self._rows(split, header, partial(place.open, split.file), place.offset, line)

    def _header_above(self, file: File, place: Place) -> Header:
        """The header was sound when the place was reached, so a fault in it now is a change."""
        with closing(Top(file, file.open(0, TOP_READ), self.source.max_record_bytes)) as top:
            try:
                found = read_header(top, self.options, eager=False)
            except Unavailable:
                raise
            except ReadError as error:
                raise place.changed(file) from error
        if found is None:
            raise place.changed(file)
        header, _ = found
        return header

    def _rows(
        self, split: Split, header: Header, open_stream: Callable[[], Stream], start: int, line: int
    ) -> Generator[Frame, None, int]:
        """The frames of a stream that begins at this offset and line. It returns their end."""
        file, limit, end = split.file, self.source.max_record_bytes, start

        def placed(frame: Frame) -> Frame:
            nonlocal line, end
            first = line
            line += _lines.count(frame.data, LF)
            end += len(frame.data)
            return self._frame(split, header, frame, first, line)

        cut, size = CsvCut(header.dialect, limit), split.chunk_bytes
        frames = cut_frames(
            file, cut, size, limit, eager=split.eager, open_stream=open_stream, start=start
        )
        try:
            with closing(frames):  # unlike a loop, `map` holds no frame while it is suspended
                yield from map(placed, frames)
        except ReadError as error:
            if not cut.lost:
                raise
            raise ReadError(file.path, error.cause, error.offset, line, error.remedy) from None
        return end

    def _frame(self, split: Split, header: Header, cut: Frame, line: int, next_line: int) -> Frame:
        bookmark: Bookmark = ()
        if takes_bookmarks(split) and not (self.options.transcodes or header.had_returns):
            bookmark = (*Place.after(cut.offset, cut.data), next_line)
        return Frame(cut.file, cut.offset, cut.data, line, header, bookmark)

    def infer(self, frames: Iterable[Frame]) -> pa.Schema:
        sample = Sample(self.source, self.options)
        for frame in frames:
            sample.add(frame)
        return sample.schema()

    def record_starts(self, frame: Frame) -> Indices:
        return np.frombuffer(_csv.starts(frame.data, frame.context.dialect), np.int64)

    def decode(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        header: Header = frame.context
        decoder = self._decoders.get(
            schema, lambda: Decoder(header, schema, self.options, self.source), key=header
        )
        return decoder.decode(frame)


def _check_type(name: str, type: pa.DataType) -> None:
    kind, _ = decoding(type)
    if pa.types.is_nested(getattr(type, "storage_type", type)):
        cells_plan(type, name)
    elif kind is _csv.Kind.UNCAST:
        try:
            cast_text(pa.nulls(1, pa.string()), type)
        except pa.ArrowNotImplementedError:
            raise ValueError(
                f'Column "{name}" can\'t be read from CSV as {type}. '
                "Read it as pa.string(), and parse it in map_batches."
            ) from None
