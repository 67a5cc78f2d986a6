"""Cutting a stream into frames of whole records. A format says only where a record ends."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeAlias

from ..errors import ReadError, Unavailable
from ..files.file import File
from ..files.local import LocalStream
from ..files.streams import Stream
from ..memory import Bytes, allocate
from ..reader import Frame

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
