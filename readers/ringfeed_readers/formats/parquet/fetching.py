"""A row group's stored bytes. From a store, a large one's come ahead of the decoder, and go after.

The decoder reads all columns side by side, each from its start to its end. Nothing here decides
where a chunk ends.
"""

import os
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from ...files.file import File
from ...files.ownership import in_each_fork
from .footer import Footer, Group, Leaf
from .pages import Peek

AHEAD_BYTES = 128 << 20  # shared by the row groups that a process has open
_SMALLEST_PIECE_BYTES = 256 << 10
_LARGEST_PIECE_BYTES = 2 << 20
_REREAD_BYTES = 1 << 10  # the kernel reads on into the next header, and later goes back to it
_BUFFER_BYTES = 64 << 10

_open_groups: set[object] = set()
in_each_fork(_open_groups.clear)


class Opened(NamedTuple):
    stream: pa.NativeFile
    buffer_size: int  # for pyarrow: 0 has it take each column whole
    peek: Peek  # reads without telling that the decoder has come so far

    def read(self, count: int, start: int) -> Any:
        """For the kernel. Arrow's pool keeps its pages, which spares faults."""
        if isinstance(self.stream, pa.OSFile):
            return self.stream.get_stream(start, count).read_buffer(count)
        return self.stream.read_at(count, start)


@contextmanager
def open_group(footer: Footer, group: Group) -> Iterator[Opened]:
    """The selected columns of a row group."""
    file = footer.file
    if not file.is_remote:
        with file.open_random() as stream:
            yield Opened(stream, _BUFFER_BYTES, stream.read_at)
        return
    ranges = footer.ranges[group.index, [leaf.index for leaf in footer.leaves]].tolist()
    with ExitStack() as stack:
        _open_groups.add(stack)
        stack.callback(_open_groups.discard, stack)
        fits, whole, columns = group.stored <= _share(), [], []
        for leaf, (start, stop) in zip(footer.leaves, ranges, strict=True):
            if fits or _is_fetched_whole(leaf, stop - start):
                whole.append((start, stop))
            else:
                column = _Column(file, start, stop, (stop - start) / group.stored)
                columns.append(stack.enter_context(closing(column)))
        rest = stack.enter_context(file.open_random(whole))
        if not columns:
            yield Opened(rest, 0, rest.read_at)
            return
        pieces = _Pieces(file, columns, rest)
        yield Opened(pa.PythonFile(pieces, "r"), _BUFFER_BYTES, pieces.peek)


def fetched_bytes(leaf: Leaf, stored: int, stored_page: int) -> int:
    """About what is held of a column that comes from a store, however small its share."""
    if _is_fetched_whole(leaf, stored):
        return stored
    return min(stored, min(stored_page, _LARGEST_PIECE_BYTES) + _SMALLEST_PIECE_BYTES)


def _is_fetched_whole(leaf: Leaf, stored: int) -> bool:
    """Small neighbours share a request, and an INT96 column is decoded twice."""
    return stored <= 2 * _SMALLEST_PIECE_BYTES or leaf.is_int96


def _share() -> int:
    return AHEAD_BYTES // max(1, len(_open_groups))


class _Piece(NamedTuple):
    """The bytes of one request."""

    start: int
    stop: int
    stream: pa.NativeFile


class _Column:
    """A column that is fetched ahead by up to its `part` of the share, or by one page."""

    def __init__(self, file: File, start: int, stop: int, part: float) -> None:
        self.start, self.stop = start, min(stop, file.size or 0)
        self._file, self._part = file, part
        self._pieces: deque[_Piece] = deque()  # adjacent
        self._ask(start, start)

    def holds(self, start: int, stop: int) -> bool:
        pieces = self._pieces
        return bool(pieces) and pieces[0].start <= start and stop <= pieces[-1].stop

    def peek(self, start: int, stop: int) -> bytes:
        """Bytes that it `holds`."""
        return b"".join(
            piece.stream.read_at(min(stop, piece.stop) - low, low)
            for piece in self._pieces
            if (low := max(start, piece.start)) < min(stop, piece.stop)
        )

    def read(self, start: int, stop: int) -> bytes:
        if not self.holds(start, start):  # as when pyarrow starts over where the kernel declines
            self.close()
        self._ask(start, stop)
        data = self.peek(start, stop)
        while self._pieces and self._pieces[0].stop <= stop - _REREAD_BYTES:
            self._pieces.popleft().stream.close()
        return data

    def close(self) -> None:
        while self._pieces:
            self._pieces.pop().stream.close()

    def _ask(self, start: int, stop: int) -> None:
        """Request the bytes of a read, and some ahead, but never more than were read before it.

        A shuffle's first row group isn't alone for long, and a dictionary is no typical page.
        """
        before, page = start - self.start, min(stop - start, _LARGEST_PIECE_BYTES)
        ahead = min(max(int(_share() * self._part) // 2, page), before)
        step = min(max(ahead, _SMALLEST_PIECE_BYTES), _LARGEST_PIECE_BYTES)
        wanted = min(stop + ahead + 1, self.stop)
        at = self._pieces[-1].stop if self._pieces else start
        while at < wanted:
            end = min(at + step, self.stop)
            self._pieces.append(_Piece(at, end, self._file.open_random([(at, end)])))
            at = end


class _Pieces:
    """A file as pyarrow wants it. `rest` answers any read that isn't within one of `columns`."""

    closed = False

    def __init__(self, file: File, columns: Sequence[_Column], rest: pa.NativeFile) -> None:
        self._size, self._position, self._rest = file.size or 0, 0, rest
        self._columns = sorted(columns, key=lambda column: column.start)
        self._starts = [column.start for column in self._columns]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, count: int) -> bytes:
        start, stop = self._position, self._position + count
        column = self._nearest(start)
        is_within = column.start <= start and stop <= column.stop
        data = column.read(start, stop) if is_within else self.peek(count, start)
        self._position += len(data)
        return data

    def peek(self, count: int, start: int) -> bytes:
        column = self._nearest(start)
        if column.holds(start, start + count):
            return column.peek(start, start + count)
        return bytes(self._rest.read_at(count, start))

    def close(self) -> None:
        self.closed = True

    def _nearest(self, offset: int) -> _Column:
        return self._columns[max(0, bisect_right(self._starts, offset) - 1)]
