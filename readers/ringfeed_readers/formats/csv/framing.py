"""Where a CSV stream's records end: a few at its top, then a frame at a time."""

from typing import Any

import numpy as np

from ... import _csv, _lines
from ...errors import ReadError
from ...files.file import File
from ...files.streams import Leftover, Stream
from ...framing.frames import LostFraming, too_long
from ...framing.lines import LF
from ...memory import Bytes
from .options import Dialect

TOP_READ = 16 << 10
_QUOTE_REMEDY = (
    r'Mend the quote, or pass quote=None if quotes are plain text here, or escape="\\" if a '
    "backslash protects them."
)


class CsvCut:
    """The `Cut` of one stream. It looks at a long record again only when that may have ended."""

    def __init__(self, dialect: Dialect, max_record_bytes: int) -> None:
        self._dialect = dialect
        self._limit = min(max_record_bytes, _csv.MAX_FRAME_BYTES // 2)
        self._searched, self._awaited = 0, LF
        self.lost = False

    def __call__(self, data: Bytes, target: int, final: bool) -> int:
        size = len(data)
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


class Top:
    """A `Stream` whose first records can be looked at before `start` says where it begins."""

    def __init__(self, file: File, stream: Stream, max_record_bytes: int) -> None:
        self.file, self._stream, self._limit = file, stream, max_record_bytes
        self._held = bytearray()  # the stream's top, until `start`
        self._ready = Leftover()  # and from then on
        self._ended = False
        self._failure: ReadError | None = None  # belongs after the bytes that are held

    def record(self, at: int, dialect: Dialect, *, wait: bool = True) -> tuple[bytes, int] | None:
        """The record at an offset, less its line end, and the next one's offset.

        None is the stream's end or, without `wait`, a record that hasn't been read yet.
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

    def skip(self, prefix: bytes) -> int:
        """The prefix's length if the stream starts with it, or else 0."""
        while len(self._held) < len(prefix) and prefix.startswith(self._held) and not self._ended:
            self._read(TOP_READ)
        return len(prefix) if self._held.startswith(prefix) else 0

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
