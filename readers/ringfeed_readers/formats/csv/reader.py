"""The `csv` format: cutting a file into frames of whole records, below its header."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ... import _csv, _lines
from ...errors import ReadError, ignoring_damage
from ...framing import LF, FrameEnd, cut_frames, takes_bookmarks
from ...io.file import open_utf8
from ...io.streams import Stream
from ...memory import Indices, allocate
from ...reader import Bookmark, Frame, FramedReader, Source, Split
from ...schemas import refuse_new_columns
from ..common import DecoderCache
from .decoder import CsvDecoder, check_type
from .header import TOP_READ, CsvCut, CsvHeader, CsvOptions, FileTop, HeaderSearch
from .sample import CsvSample

_CR, _QUOTE = ord("\r"), ord('"')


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
            found = HeaderSearch(top, self, self.source, eager=split.eager).run()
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
            found = HeaderSearch(top, self, self.source, eager=False).run()
        if found is None:  # the header was sound when the bookmark was made
            raise end.changed(file)
        header, _ = found
        yield from self._rows(split, header, partial(end.open, file), end.offset, line)

    def infer(self, frames: Iterable[Frame]) -> pa.Schema:
        sample = CsvSample(self.source, self)
        for frame in frames:
            sample.add(frame)
        return sample.schema()

    def record_starts(self, frame: Frame) -> Indices:
        return np.frombuffer(_csv.starts(frame.data, frame.context.dialect), np.int64)

    def decode(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        make = partial(CsvDecoder, frame.context, schema, self, self.source)
        key = frame.context, self.source.splitting.cleans_text
        batch, has_new = self._decoders.get(schema, make, key).decode(frame)
        if has_new and self.source.takes_new_columns:
            sample = CsvSample(self.source, self)
            sample.add(frame)
            refuse_new_columns(sample.columns(), schema, frame.file)
        return batch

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
            frame = self._marked(split, frame, line)
            return replace(frame, data=allocate(0)) if cut.is_trailing else frame

        trims = self.skip_empty_rows is None and self.source.splitting.cleans_text
        cut = CsvCut(header.dialect, limit, trims=trims and len(header.names) > 1)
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
