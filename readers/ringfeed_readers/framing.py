"""Cutting a stream into frames of whole records. A format says only where a record ends."""

import os
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from . import _lines
from .arrays import Indices
from .errors import ReadError, Unavailable
from .io.file import File, LocalStream
from .io.streams import Stream, read_fully
from .memory import Bytes, allocate
from .reader import MAX_RECORD_BYTES, Bookmark, Frame, Split

READ_SIZE = 64 << 10
_GATHER_SECONDS = 0.005  # for which an eager reading of a pipe waits for more

# cut(data, target, final) -> end. `data` starts at a record. The result is the end of the first
# record that ends at or past `target` or, if none does, of the last whole one (0 if none).
# `final` says that no more data follows, so that an unfinished record is whole or is damage.
# A cut raises `too_long` for any record over the limit, finished or not. After a result of 0, the
# next call gets the same data with more behind it, so a cut may remember how far it has looked.
Cut: TypeAlias = Callable[[Bytes, int, bool], int]


class LostFraming(Exception):
    """Raised by a `Cut`: the records before `offset` are whole, and the next can't be found."""

    def __init__(self, offset: int, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.offset, self.cause, self.remedy = offset, cause, remedy


def too_long(offset: int, limit: int) -> LostFraming:
    """The refusal of a record over `max_record_bytes`."""
    cause = f"a record is longer than max_record_bytes ({limit:,})"
    return LostFraming(offset, cause, "Check the format, or raise max_record_bytes=.")


def cut_frames(
    file: File,
    cut: Cut,
    target: int,
    max_record_bytes: int,
    *,
    eager: bool = False,
    read_size: int | None = None,
    open_stream: Callable[[], Stream] | None = None,
    start: int = 0,
) -> Generator[Frame, None, None]:
    """Frames of about `target` bytes, whose ends depend on the data and never on read sizes.

    With `eager`, every read ends a frame if it can, so a slow pipe's records don't wait.
    No read asks for more than `read_size`. `open_stream` stands in for `file.open`, and its first
    byte has the offset `start`.
    """
    target = max(1, target)
    longest = max_record_bytes + READ_SIZE  # a record may have headers that the limit leaves out
    offset = start
    with closing((open_stream or file.open)()) as stream:
        ahead = _ReadAhead(stream, read_size)
        while ahead.held or not ahead.ended:
            end, lost = 0, None
            try:
                if ahead.held:
                    end = cut(ahead.data(), target, ahead.ended and not ahead.failure)
            except LostFraming as error:
                end, lost = error.offset, error
            if not lost and end < target and ahead.held - end > longest:
                lost = too_long(end, max_record_bytes)
            # Another reading may get the bytes that this one couldn't, and so a longer frame.
            is_last = ahead.ended and not isinstance(ahead.failure, Unavailable)
            if end and (end >= target or lost or is_last or eager):
                yield Frame(file, offset, ahead.take(end, keep_buffer=eager))
                offset += end
            elif not lost and not ahead.ended:
                # Growth is geometric, so a long record is copied and scanned a few times only.
                # It skips the last steps to the limit, whose fresh pages would delay a refusal.
                unfinished = ahead.held - end
                room = longest if 8 * unfinished > longest else 2 * unfinished
                size = max(target, end + room) + READ_SIZE
                ahead.fill(size, once=eager)
            elif not lost:
                if ahead.failure:
                    break
                lost = LostFraming(0, "the file ends inside a record", "Copy it again.")
            if lost:
                raise ReadError(file.path, lost.cause, offset, remedy=lost.remedy)
    if ahead.failure:
        raise ahead.failure


class _ReadAhead:
    """Bytes that are read and not yet framed. What `take` gives out is never written again."""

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
        """Read to the buffer's end, or `once`. A full buffer gives way to one of `size` bytes."""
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
        """One read gives at most what a pipe holds, which makes a fast pipe's chunks small."""
        stream, left = self._stream, deadline - time.monotonic()
        return isinstance(stream, LocalStream) and stream.is_pipe and left > 0 and stream.wait(left)


# Going on in a plain file from a frame's end, without reading up to it.
#
# A cut begins anew at each frame's end, so the frames that follow depend only on the bytes that do.
# A bookmark is a `Place`, and then whatever else the format carries from frame to frame.

_CHECKED_BYTES = 2 << 10  # more than the zeros that pad a tar's member


class Place(NamedTuple):
    """The end of a frame, with a checksum of its last bytes."""

    offset: int
    checked: int
    checksum: int

    @classmethod
    def after(cls, offset: int, data: Bytes) -> "Place":
        """The end of `data`, which starts at `offset`."""
        last = data[-_CHECKED_BYTES:]
        return cls(offset + len(data), len(last), zlib.crc32(last.data))

    def open(self, file: File) -> Stream:
        """The file from here on, if it still has the same bytes before this place."""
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


def takes_bookmarks(split: Split) -> bool:
    """Whether its file can be opened at an offset, and its frames end where the data says."""
    return split.file.is_seekable and not split.eager


def marked_frames(
    split: Split, cut: Cut, max_record_bytes: int, after: Bookmark = ()
) -> Generator[Frame, None, None]:
    """A file's frames, from its start or `after` a place. Each one's bookmark is its own place."""
    file, start, open_stream = split.file, 0, None
    if after:
        place = Place(*after)
        start, open_stream = place.offset, partial(place.open, file)
    frames = cut_frames(
        file,
        cut,
        split.chunk_bytes,
        max_record_bytes,
        eager=split.eager,
        open_stream=open_stream,
        start=start,
    )
    with closing(frames):  # unlike a loop, `map` holds no frame while it is suspended
        yield from map(_marked, frames) if takes_bookmarks(split) else frames


def _marked(frame: Frame) -> Frame:
    bookmark = tuple(Place.after(frame.offset, frame.data))
    return Frame(frame.file, frame.offset, frame.data, bookmark=bookmark)


# What the plain readers of binary records share: one record at a time, from a file or FIFO.

_FRAME_BYTES = 256 << 10
_R = TypeVar("_R", bound="RecordReader")


class RecordReader(ABC):
    """An iterable context manager. A subclass says where records end, and unpacks them.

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
        self._file = File(os.fspath(path), None, creation_timeout=file_creation_timeout)
        self._frames: Generator[Frame, None, None] | None = None
        self._records: Iterator[bytes | ReadError] = iter(())
        self._failure: BaseException | None = None

    @abstractmethod
    def _cut(self, data: Bytes, target: int, final: bool) -> int:
        """The format's `frames.Cut`."""

    @abstractmethod
    def _unpack(self, frame: Frame) -> Sequence[bytes | ReadError]:
        """A frame's records, with an error in the place of each damaged one."""

    def read_record(self) -> bytes | None:
        """The next record, or None at the end."""
        while (record := next(self._records, None)) is None:
            if self._failure:
                raise self._failure
            self._frames = self._frames or self._open()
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
        self._failure = ValueError(f"The reader of {self._file.path} is closed.")

    def _open(self) -> Generator[Frame, None, None]:
        limit = self.max_record_bytes
        frames: Any = cut_frames(self._file, self._cut, _FRAME_BYTES, limit, eager=True)
        with closing(frames):
            yield from frames

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.read_record, None)

    def __enter__(self: _R) -> _R:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


# Decoding a frame so that each row's offset is known, and leaving unwanted records undecoded.

_CR = ord("\r")


def line_starts(data: Bytes, delimiter: int, first: int, *, with_empty: bool) -> Indices:
    """Of the lines from offset `first` on.

    >>> line_starts(np.frombuffer(b"a\\n\\r\\nb", np.uint8), 10, 0, with_empty=False).tolist()
    [0, 4]
    """
    starts = np.concatenate([[first], np.frombuffer(_lines.ends(data, delimiter), np.int64)])
    starts = starts[starts < len(data)]
    if with_empty:
        return starts
    sizes = np.diff(starts, append=len(data))
    is_empty = (data[starts] == delimiter) | ((sizes == 2) & (data[starts] == _CR))
    kept: Indices = starts[~is_empty]
    return kept
