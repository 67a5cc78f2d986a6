"""Cutting files into frames of whole records, and finding a frame's place in its file again.

A format says only where its records end, with a `Cut`. A cut begins anew at each frame's end, so
the later frames depend only on the later bytes, and a bookmark can reopen a plain file there.
Lines can also be framed from any byte range, because a delimiter shows where one starts.

Frames pass through `map` and not through loops, here and in the formats. A loop's variable would
hold a frame's memory for as long as its generator is suspended.
"""

import os
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from . import _lines
from .errors import ReadError, Unavailable, damaged
from .io.file import File, LocalStream
from .io.streams import Stream, read_fully, shrank
from .memory import Bytes, allocate
from .reader import CHUNK_BYTES, MAX_RECORD_BYTES, Bookmark, Frame, Split

LF = ord("\n")
BOM = b"\xef\xbb\xbf"
READ_SIZE = 64 << 10
_GATHER_SECONDS = 0.005  # how long an eager reading of a pipe waits for more
_CHECKED_BYTES = 2 << 10  # more than the zeros that pad a tar's member
_OVERHANG = 4 << 10  # read past a byte range, in the hope that its last line ends there
_MAX_RECOUNT = 1 << 30  # the most that is read again to give an error its line number
_MAX_REMOTE_RECOUNT = 32 << 20
_RECORD_READER_BYTES = 256 << 10

# cut(data, target, final) -> end. `data` starts at a record. The result is the end of the first
# record that ends at or past `target` or, if none does, of the last whole one (0 if none).
# `final` says that no more data follows, so that an unfinished record is whole or is damage.
# A cut raises `too_long` for any record over the limit, finished or not. After a result of 0, the
# next call gets the same data with more behind it, so a cut may remember how far it has looked.
Cut: TypeAlias = Callable[[Bytes, int, bool], int]
_R = TypeVar("_R", bound="RecordReader")


def cut_frames(
    split: Split,
    cut: Cut,
    max_record_bytes: int,
    *,
    read_size: int | None = None,
    open_stream: Callable[[], Stream] | None = None,
    start: int = 0,
) -> Generator[Frame, None, None]:
    """Cut a split's file into frames of about `chunk_bytes`, which never depend on read sizes.

    In an `eager` split, every read ends a frame if it can, so a slow pipe's records don't wait.
    No read asks for more than `read_size`. `open_stream` stands in for `file.open`, and its first
    byte has the offset `start`.
    """
    file, target, eager = split.file, max(1, split.chunk_bytes), split.eager
    longest = max_record_bytes + READ_SIZE  # a record may have headers that the limit leaves out
    offset = start
    with closing((open_stream or file.open)()) as stream:
        ahead = _Unframed(stream, read_size)
        while ahead.held or not ahead.ended:
            end, lost = 0, None
            try:
                if ahead.held:
                    end = cut(ahead.data(), target, ahead.ended and not ahead.failure)
            except LostFraming as error:
                end, lost = error.offset, error
            if not lost and end < target and ahead.held - end > longest:
                lost = too_long(end, max_record_bytes)
            # An unavailable file ends no frame, because a later try would get a longer one.
            is_last = ahead.ended and not isinstance(ahead.failure, Unavailable)
            if end and (end >= target or lost or is_last or eager):
                yield Frame(file, offset, ahead.take(end, keep_buffer=eager))
                offset += end
            elif not lost and not ahead.ended:
                # Growth is geometric, so a long record is copied and scanned a few times only.
                # It skips the last steps to the limit, whose fresh pages would delay a refusal.
                unfinished = ahead.held - end
                room = longest if 8 * unfinished > longest else 2 * unfinished
                ahead.fill(max(target, end + room) + READ_SIZE, once=eager)
            elif not lost:
                if ahead.failure:
                    break
                lost = LostFraming(0, "the file ends inside a record", "Copy it again.")
            if lost:
                raise ReadError(file.path, lost.cause, offset, remedy=lost.remedy)
    if ahead.failure:
        raise ahead.failure


class LostFraming(Exception):
    """Raised by a `Cut`: the records before `offset` are whole, and the next can't be found."""

    def __init__(self, offset: int, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.offset, self.cause, self.remedy = offset, cause, remedy


def too_long(offset: int, limit: int) -> LostFraming:
    """Make the refusal of a record over `max_record_bytes`."""
    cause = f"a record is longer than max_record_bytes ({limit:,})"
    return LostFraming(offset, cause, "Check the format, or raise max_record_bytes=.")


class _Unframed:
    """The bytes that are read and not yet framed. What `take` returns is never written again."""

    def __init__(self, stream: Stream, read_size: int | None) -> None:
        self._stream, self._read_size = stream, read_size
        self._buffer, self._start = allocate(0), 0
        self.held = 0
        self.ended = False
        self.failure: ReadError | None = None  # raised after the whole records before it

    def data(self) -> Bytes:
        return self._buffer[self._start : self._start + self.held]

    def take(self, count: int, *, keep_buffer: bool) -> Bytes:
        taken = self.data()[:count]
        self._start += count
        self.held -= count
        if count > self.held and not keep_buffer:  # so that a suspended reader pins no frame
            self._buffer, self._start = self.data().copy(), 0
        return taken

    def fill(self, size: int, *, once: bool) -> None:
        """Read until the buffer is full, or only `once`. A full buffer is first grown to `size`."""
        if self._start + self.held == len(self._buffer):
            buffer = allocate(size)
            buffer[: self.held] = self.data()
            self._buffer, self._start = buffer, 0
        deadline = time.monotonic() + _GATHER_SECONDS
        try:
            while self._start + self.held < len(self._buffer):
                room = self._buffer[self._start + self.held :]
                count = self._stream.readinto(room[: self._read_size])
                self.held += count
                self.ended = count == 0
                if self.ended or (once and not self._has_more_by(deadline)):
                    break
        except ReadError as error:
            self.failure, self.ended = error, True

    def _has_more_by(self, deadline: float) -> bool:
        """Wait briefly for a pipe. One read gives only what it holds, too little for a chunk."""
        stream, left = self._stream, deadline - time.monotonic()
        return isinstance(stream, LocalStream) and stream.is_pipe and left > 0 and stream.wait(left)


def marked_frames(
    split: Split, cut: Cut, max_record_bytes: int, after: Bookmark = ()
) -> Generator[Frame, None, None]:
    """Cut a file from its start or `after` a `FrameEnd`. Each frame's bookmark is its own end."""

    def marked(frame: Frame) -> Frame:
        return replace(frame, bookmark=tuple(FrameEnd.of(frame)))

    start, open_stream = 0, None
    if after:
        end = FrameEnd(*after)
        start, open_stream = end.offset, partial(end.open, split.file)
    frames = cut_frames(split, cut, max_record_bytes, open_stream=open_stream, start=start)
    with closing(frames):
        yield from map(marked, frames) if takes_bookmarks(split) else frames


def takes_bookmarks(split: Split) -> bool:
    """Whether a split's file can be opened at an offset, and its data alone ends its frames."""
    return split.file.is_seekable and not split.eager


class FrameEnd(NamedTuple):
    """The end of a frame, with a checksum of the last `checked` bytes before it.

    A bookmark is these three numbers, and then whatever a format carries from frame to frame.
    """

    offset: int
    checked: int
    checksum: int

    @classmethod
    def of(cls, frame: Frame) -> "FrameEnd":
        last = frame.data[-_CHECKED_BYTES:]
        return cls(frame.offset + len(frame.data), len(last), zlib.crc32(last.data))

    def open(self, file: File) -> Stream:
        """Open the file at this offset, if the bytes before it are still the same."""
        if self.offset > (file.size or 0):
            raise self.changed(file)
        stream, last = file.open(self.offset - self.checked), bytearray(self.checked)
        try:
            if read_fully(stream, last) < len(last) or zlib.crc32(last) != self.checksum:
                raise self.changed(file)
        except BaseException:
            stream.close()
            raise
        return stream

    def changed(self, file: File) -> Unavailable:
        cause = "the file has changed since it was read up to here"
        remedy = "Put back the file as it was, or begin a new run without the saved state."
        return Unavailable(file.path, cause, self.offset, remedy=remedy)


def line_frames(
    split: Split,
    delimiter: int,
    limit: int,
    *,
    read_size: int | None = None,
    open_stream: Callable[[], Stream] | None = None,
) -> Iterator[Frame]:
    """Frame the lines whose first byte lies in the split. They keep their delimiters.

    A line over `limit` is `damaged` in a seekable file, and ends any other file. With
    `open_stream`, that stream is framed whole in place of the file's own bytes.
    """
    if split.file.is_seekable and not open_stream:
        for part in byte_ranges(split):
            yield from _short_lines(
                _read_range(part, delimiter, limit, read_size), delimiter, limit
            )
        return
    line = 1  # a stream can't be read again cheaply, so its lines are counted as they pass

    def numbered(frame: Frame) -> Frame:
        nonlocal line
        first = line
        line += _lines.count(frame.data, delimiter)
        return replace(frame, line=first)

    cut = LineCut(delimiter, limit)
    frames = cut_frames(split, cut, limit, read_size=read_size, open_stream=open_stream)
    yield from map(numbered, frames)


class LineCut:
    """The `Cut` of one stream of lines. It never searches an unfinished line twice."""

    def __init__(self, delimiter: int, max_record_bytes: int) -> None:
        self._delimiter, self._limit = delimiter, max_record_bytes
        self._searched = 0  # this many of the data's first bytes hold no delimiter

    def __call__(self, data: Bytes, target: int, final: bool) -> int:
        found = _lines.find(data, self._delimiter, max(target - 1, self._searched))
        reach = min(found + 1, len(data))
        long = _lines.find_long(data[:reach], self._delimiter, self._limit)
        if long < reach:
            raise too_long(long, self._limit)
        if found < len(data) or final:
            end = reach
        else:
            end = _lines.last_end(data[self._searched :], self._delimiter)
            if end:
                end += self._searched
        self._searched = 0 if end else len(data)
        return end


def byte_ranges(split: Split) -> Iterator[Split]:
    """Cut a seekable file's split into even parts of under twice `chunk_bytes`."""
    size = split.stop - split.start
    parts = max(1, size // split.chunk_bytes) if size else 0
    for part in range(parts):
        start, stop = (split.start + size * n // parts for n in (part, part + 1))
        yield replace(split, start=start, stop=stop)


def _read_range(split: Split, delimiter: int, limit: int, read_size: int | None) -> Frame:
    """Read the lines that start in a byte range. A line over `limit` may be cut short."""
    file, start, stop = split.file, split.start, split.stop
    assert file.size is not None
    base = max(0, start - 1)  # the byte before the range tells whether a line starts with it
    own, available = stop - base, file.size - base
    with closing(file.open(base, stop + _OVERHANG)) as stream:
        data = allocate(min(own + _OVERHANG, available))
        read_exactly(file, stream, base, data, read_size)
        first = _lines.find(data[:own], delimiter) + 1 if start else 0
        if first >= own:
            return Frame(file, stop, data[:0])
        last = _lines.find(data, delimiter, own - 1)
        most = min(available, own + limit)  # a line that hasn't ended by then is too long
        while last == len(data) and len(data) < most:
            grown = allocate(min(most, last + max(READ_SIZE, 3 * (last - own))))
            grown[:last] = data
            read_exactly(file, stream, base + last, grown[last:], read_size)
            data, last = grown, _lines.find(grown, delimiter, last)
    return Frame(file, base + first, data[first : last + 1])


def read_exactly(file: File, stream: Stream, at: int, room: Bytes, read_size: int | None) -> None:
    """Fill `room` from a stream that stands at offset `at`. Too few bytes mean the file shrank."""
    count = read_fully(stream, room, read_size)
    if count < len(room):
        raise shrank(file.path, file.size or 0, at + count)


def _short_lines(frame: Frame, delimiter: int, limit: int) -> Iterator[Frame]:
    """Report the lines that are too long, and yield the runs of lines between them."""
    file, offset, data = frame.file, frame.offset, frame.data
    while len(data):
        long = _lines.find_long(data, delimiter, limit)
        if long:
            yield Frame(file, offset, data[:long])
        if long < len(data):
            refusal = too_long(offset + long, limit)
            damaged(ReadError(file.path, refusal.cause, refusal.offset, remedy=refusal.remedy))
        resume = _lines.find(data, delimiter, long) + 1
        offset, data = offset + resume, data[resume:]


def without_bom(frame: Frame) -> Frame:
    """Drop the UTF-8 byte order mark that may start a file's first frame."""
    if frame.offset == 0 and frame.data[: len(BOM)].tobytes() == BOM:
        return replace(frame, offset=len(BOM), data=frame.data[len(BOM) :])
    return frame


def error_in(
    frame: Frame, position: int, cause: str, remedy: str, line: int | None = None
) -> ReadError:
    """Make the error for a fault at `frame.data[position]`."""
    return ReadError(frame.file.path, cause, frame.offset + position, line, remedy)


def line_number(frame: Frame, index: int, *, recount: bool, delimiter: int = LF) -> int | None:
    """The number in its file, from 1, of the frame's line at `index`. None if it is unknown.

    A frame from a byte range doesn't know its first line, so `recount` reads the file up to it.
    That suits an error that ends the run, and is too slow for errors that are skipped.
    """
    first = frame.line
    if first is None and recount:
        first = line_at(frame.file, frame.offset, delimiter)
    return None if first is None else first + index


def line_at(file: File, offset: int, delimiter: int = LF) -> int | None:
    """Read a file up to an offset, to number the line there. None if that is too slow, or fails."""
    if file.is_pipe or offset > (_MAX_REMOTE_RECOUNT if file.is_remote else _MAX_RECOUNT):
        return None
    buffer, left, line = allocate(min(offset, CHUNK_BYTES)), offset, 1
    with suppress(ReadError), closing(file.open()) as stream:  # the first error matters more
        while left and (count := stream.readinto(buffer[:left])):
            line += _lines.count(buffer[:count], delimiter)
            left -= count
    return None if left else line


class RecordReader(ABC):
    """The base of the readers that give a file's or a FIFO's records one at a time.

    A damaged record raises in its turn, and the next read goes on after it. Once the framing is
    lost every read raises, so that damage is never taken for the end.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        file_creation_timeout: float = 120,
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> None:
        if max_record_bytes < 1:
            raise ValueError(f"max_record_bytes must be at least 1, not {max_record_bytes!r}.")
        self.max_record_bytes = max_record_bytes
        file = File(os.fspath(path), None, creation_timeout=file_creation_timeout)
        self._split = replace(Split.whole(file), chunk_bytes=_RECORD_READER_BYTES, eager=True)
        self._frames: Generator[Frame, None, None] | None = None
        self._records: Iterator[bytes | ReadError] = iter(())
        self._failure: BaseException | None = None

    @abstractmethod
    def _open(self, split: Split) -> Generator[Frame, None, None]:
        """Cut the file into frames. The first read calls this."""

    @abstractmethod
    def _unpack(self, frame: Frame) -> Sequence[bytes | ReadError]:
        """List a frame's records, with an error in the place of each damaged one."""

    def read_record(self) -> bytes | None:
        """Return the next record, or None at the end."""
        while (record := next(self._records, None)) is None:
            if self._failure:
                raise self._failure
            self._frames = self._frames or self._open(self._split)
            try:
                frame = next(self._frames, None)
                if frame is None:
                    return None
                self._records = iter(self._unpack(frame))
            except BaseException as error:  # a generator that has raised looks finished
                self.close()
                self._failure = error
                raise
        if isinstance(record, ReadError):
            raise record
        return record

    def close(self) -> None:
        """Close the file. Reading after this is an error."""
        if self._frames:
            self._frames.close()
        self._records = iter(())
        self._failure = ValueError(f"The reader of {self._split.file.path} is closed.")

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.read_record, None)

    def __enter__(self: _R) -> _R:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
