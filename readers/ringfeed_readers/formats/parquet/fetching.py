"""The stored bytes of a Parquet row group's selected columns.

From a store, a large row group's bytes arrive ahead of the decoder and are dropped behind it.
"""

import os
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...forks import in_each_fork
from ...io.fetch import Seekable
from ...io.file import File
from ...io.streams import owner
from ..common import ReadAt
from .columns import LeafColumn
from .metadata import ParquetFooter, RowGroup

_AHEAD_BYTES = 128 << 20  # shared by the row groups that a process has open
_SMALLEST_PIECE_BYTES = 256 << 10
_LARGEST_PIECE_BYTES = 2 << 20
_REREAD_BYTES = 1 << 10  # The kernel reads on into the next header, and later goes back to it.
_BUFFER_BYTES = 64 << 10
_MAPPED_BYTES = 1 << 20  # A smaller page is quicker to copy.

_open_groups: set[object] = set()
in_each_fork(_open_groups.clear)


class OpenRowGroup(NamedTuple):
    """The stored bytes of a row group's selected columns."""

    stream: pa.NativeFile
    buffer_size: int  # With 0, pyarrow reads each column whole.
    peek: ReadAt  # A peek, unlike a read, doesn't move the read-ahead on.

    @property
    def source(self) -> Any:
        """What the kernel reads from. Only a worker maps pages, as a file's cut would kill it."""
        if not isinstance(self.stream, pa.OSFile):
            return self.stream.read_at
        return self.stream.fileno(), sys.maxsize if owner() == os.getpid() else _MAPPED_BYTES


@contextmanager
def open_row_groups(footer: ParquetFooter, groups: Sequence[RowGroup]) -> Iterator[OpenRowGroup]:
    file = footer.file
    if not file.is_remote:
        with file.open_random() as stream:
            yield OpenRowGroup(stream, _BUFFER_BYTES, stream.read_at)
        return
    own = np.ix_([group.index for group in groups], [leaf.index for leaf in footer.leaves])
    ranges, stored = footer.ranges[own].reshape(-1, 2).tolist(), sum(g.stored for g in groups)
    with ExitStack() as stack:
        _open_groups.add(stack)
        stack.callback(_open_groups.discard, stack)
        fits, whole, columns = are_fetched_whole(groups), [], []
        for leaf, (start, stop) in zip(footer.leaves * len(groups), ranges, strict=True):
            if fits or _is_fetched_whole(leaf, stop - start):
                whole.append((start, stop))
            else:
                column = _FetchedColumn(file, start, stop, (stop - start) / stored)
                columns.append(stack.enter_context(closing(column)))
        rest = stack.enter_context(file.open_random(whole))
        if not columns:
            yield OpenRowGroup(rest, 0, rest.read_at)
            return
        pieces = _FetchedFile(file, columns, rest)
        yield OpenRowGroup(pa.PythonFile(pieces, "r"), _BUFFER_BYTES, pieces.peek)


def are_fetched_whole(groups: Sequence[RowGroup]) -> bool:
    return sum(group.stored for group in groups) <= _share()


def least_fetched(leaf: LeafColumn, stored: int, stored_page: int) -> int:
    """The bytes of a column that are held, however small its share of the read-ahead is."""
    pieces = min(stored_page, _LARGEST_PIECE_BYTES) + _SMALLEST_PIECE_BYTES
    return stored if _is_fetched_whole(leaf, stored) else min(stored, pieces)


def _is_fetched_whole(leaf: LeafColumn, stored: int) -> bool:
    """Small neighbours share a request, and an INT96 column is decoded twice."""
    return stored <= 2 * _SMALLEST_PIECE_BYTES or leaf.is_int96


def _share() -> int:
    return _AHEAD_BYTES // max(1, len(_open_groups))


class _ColumnRequest(NamedTuple):
    start: int
    stop: int
    stream: pa.NativeFile


class _FetchedColumn:
    """A column that is fetched ahead by up to its `part` of the share, or by one page."""

    def __init__(self, file: File, start: int, stop: int, part: float) -> None:
        self.start, self.stop = start, min(stop, file.size or 0)
        self._file, self._part = file, part
        self._pieces: deque[_ColumnRequest] = deque()  # adjacent
        self._ask(start, start)

    def holds(self, start: int, stop: int) -> bool:
        pieces = self._pieces
        return bool(pieces) and pieces[0].start <= start and stop <= pieces[-1].stop

    def peek(self, start: int, stop: int) -> bytes:
        """Return bytes that the column already `holds`."""
        return b"".join(
            piece.stream.read_at(min(stop, piece.stop) - low, low)
            for piece in self._pieces
            if (low := max(start, piece.start)) < min(stop, piece.stop)
        )

    def read(self, start: int, stop: int) -> bytes:
        if not self.holds(start, start):  # pyarrow starts over if the kernel declines.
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
            self._pieces.append(_ColumnRequest(at, end, self._file.open_random([(at, end)])))
            at = end


class _FetchedFile(Seekable):
    """A file as pyarrow wants it. `rest` answers any read that isn't within one of `columns`."""

    def __init__(self, file: File, columns: Sequence[_FetchedColumn], rest: pa.NativeFile) -> None:
        super().__init__(file.size or 0)
        self._rest = rest
        self._columns = sorted(columns, key=lambda column: column.start)
        self._starts = [column.start for column in self._columns]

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

    def _nearest(self, offset: int) -> _FetchedColumn:
        return self._columns[max(0, bisect_right(self._starts, offset) - 1)]
