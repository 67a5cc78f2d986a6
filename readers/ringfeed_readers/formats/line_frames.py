"""Frames of whole lines, from any byte range or from a stream, and the place of a fault in one."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace

from .. import _lines
from ..errors import ReadError, damaged
from ..framing import READ_SIZE, cut_frames, too_long
from ..io.file import File
from ..io.streams import Stream, read_fully, shrank
from ..memory import Bytes, allocate
from ..reader import CHUNK_BYTES, Frame, Split

LF = ord("\n")
BOM = b"\xef\xbb\xbf"
PIECE_BYTES = 512 << 10
PIECE_OVERHANG = 16 << 10

_OVERHANG = 4 << 10  # read past a range in the hope that its last line ends there
_MAX_RECOUNT = 1 << 30  # an error doesn't wait for more than this to be read again
_MAX_REMOTE_RECOUNT = 32 << 20


def line_frames(
    split: Split,
    delimiter: int,
    max_record_bytes: int,
    *,
    read_size: int | None = None,
    open_stream: Callable[[], Stream] | None = None,
) -> Iterator[Frame]:
    """The lines whose first byte lies in the split, with their delimiters, untouched.

    A line over `max_record_bytes` is `damaged` in a seekable file, and ends any other. With
    `open_stream`, that stream is framed whole in place of the file's own bytes.
    """
    if open_stream or not split.file.is_seekable:
        yield from _stream_frames(split, delimiter, max_record_bytes, read_size, open_stream)
        return
    for part in byte_ranges(split):
        offset, data = _read_range(
            split.file, part.start, part.stop, delimiter, max_record_bytes, read_size
        )
        yield from _short_lines(Frame(split.file, offset, data), delimiter, max_record_bytes)


def byte_ranges(split: Split) -> Iterator[Split]:
    """A seekable file's split, in even parts of under twice `chunk_bytes`."""
    size = split.stop - split.start
    parts = max(1, size // split.chunk_bytes) if size else 0
    for part in range(parts):
        start, stop = (split.start + size * n // parts for n in (part, part + 1))
        yield replace(split, start=start, stop=stop)


def line_pieces(split: Split, delimiter: int) -> Iterator[Bytes | None]:
    """A byte range's lines, a few at a time through one buffer, which so stays in the cache.

    Each piece is overwritten by the next. Together they take at most `PIECE_OVERHANG` more than
    the range, which must be larger than `PIECE_BYTES`. None says that lines are too long for this.
    """
    file, buffer = split.file, allocate(PIECE_BYTES)
    assert file.size is not None
    base, held = max(0, split.start - 1), 0  # the buffer holds the file's bytes from `base`
    reach = min(split.stop + PIECE_OVERHANG, file.size)
    with closing(file.open(base, reach)) as stream:
        while True:
            data = buffer[: reach - base]
            _read_exactly(file, stream, base + held, data[held:], None)
            first = _lines.find(data, delimiter) + 1 if base < split.start else 0
            last = _lines.find(data, delimiter, split.stop - 1 - base)
            if last < len(data) or base + len(data) == file.size:
                yield data[first : last + 1]
                return
            end = _lines.last_end(data, delimiter)
            held = len(data) - end
            if base + len(data) == reach or max(first, held) > PIECE_OVERHANG:
                yield None
                return
            yield data[first:end]
            buffer[:held] = data[end:]
            base += end


def without_bom(frame: Frame) -> Frame:
    """The frame, less the UTF-8 byte order mark that may start its file."""
    if frame.offset == 0 and frame.data[: len(BOM)].tobytes() == BOM:
        return replace(frame, offset=len(BOM), data=frame.data[len(BOM) :])
    return frame


def line_number(frame: Frame, position: int, delimiter: int = LF) -> int | None:
    """The line, from 1, that holds `frame.data[position]`. None if it is too dear to find out.

    A frame from a byte range doesn't know its line, so this reads the file up to it. Call it for
    an error that ends the run, and give only the offset of one that is skipped.
    """
    within = _lines.count(frame.data[:position], delimiter)
    if frame.line is not None:
        return frame.line + within
    file, line = frame.file, 1 + within
    if file.is_pipe or frame.offset > (_MAX_REMOTE_RECOUNT if file.is_remote else _MAX_RECOUNT):
        return None
    buffer, left = allocate(min(frame.offset, CHUNK_BYTES)), frame.offset
    with suppress(ReadError), closing(file.open()) as stream:  # the first error matters more
        while left and (count := stream.readinto(buffer[:left])):
            line += _lines.count(buffer[:count], delimiter)
            left -= count
    return None if left else line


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


def _stream_frames(
    split: Split,
    delimiter: int,
    limit: int,
    read_size: int | None,
    open_stream: Callable[[], Stream] | None,
) -> Iterator[Frame]:
    """A stream can't be read again cheaply, so its lines are counted as they pass."""
    line = 1

    def numbered(frame: Frame) -> Frame:
        nonlocal line
        first = line
        line += _lines.count(frame.data, delimiter)
        return replace(frame, line=first)

    frames = cut_frames(
        split.file,
        LineCut(delimiter, limit),
        split.chunk_bytes,
        limit,
        eager=split.eager,
        read_size=read_size,
        open_stream=open_stream,
    )
    return map(numbered, frames)  # unlike a loop, this holds no frame while it is suspended


def _read_range(
    file: File, start: int, stop: int, delimiter: int, limit: int, read_size: int | None
) -> tuple[int, Bytes]:
    """The offset and bytes of the lines that start in a range. One over `limit` may be cut."""
    assert file.size is not None
    base = max(0, start - 1)  # the byte before the range tells whether a line starts with it
    own, available = stop - base, file.size - base
    with closing(file.open(base, stop + _OVERHANG)) as stream:
        data = allocate(min(own + _OVERHANG, available))
        _read_exactly(file, stream, base, data, read_size)
        first = _lines.find(data[:own], delimiter) + 1 if start else 0
        if first >= own:
            return stop, data[:0]
        last = _lines.find(data, delimiter, own - 1)
        most = min(available, own + limit)  # a line that hasn't ended by then is too long
        while last == len(data) and len(data) < most:
            grown = allocate(min(most, last + max(READ_SIZE, 3 * (last - own))))
            grown[:last] = data
            _read_exactly(file, stream, base + last, grown[last:], read_size)
            data, last = grown, _lines.find(grown, delimiter, last)
    return base + first, data[first : last + 1]


def _read_exactly(file: File, stream: Stream, at: int, room: Bytes, read_size: int | None) -> None:
    """Fill `room` from a stream that stands at offset `at`, with bytes that the file once had."""
    count = read_fully(stream, room, read_size)
    if count < len(room):
        raise shrank(file.path, file.size or 0, at + count)


def _short_lines(frame: Frame, delimiter: int, limit: int) -> Iterator[Frame]:
    """The runs of lines between those that are too long."""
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
