"""An object read at random, with the ranges that are known to be wanted fetched side by side."""

import os
from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from ...memory import Bytes, ceil_div
from .ranges import PIECE_BYTES, Ranges

GAP_BYTES = 256 << 10  # reading through a gap this small is cheaper than another request


class _Span(NamedTuple):
    """A run of a file's bytes. Each `PIECE_BYTES` of it is there once its request is done."""

    start: int
    data: Bytes
    pieces: list[Future[int]]

    def covers(self, start: int, stop: int) -> bool:
        return self.start <= start and stop <= self.start + len(self.data)


class RandomAccess:
    """A file as pyarrow wants it. The `wanted` ranges are fetched now, the rest on demand."""

    closed = False

    def __init__(
        self, ranges: Ranges, wanted: Iterable[tuple[int, int]], gap: int = GAP_BYTES
    ) -> None:
        self._ranges, self._size, self._position = ranges, ranges.size, 0
        self._spans = [self._start(*span) for span in _coalesce(wanted, ranges.size, gap)]

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, count: int) -> memoryview:
        start = min(self._position, self._size)
        self._position = stop = min(start + count, self._size)
        held = (span for span in self._spans if span.covers(start, stop))
        span = next(held, None) or self._start(start, stop)
        low, high = start - span.start, stop - span.start
        self._ranges.wait(span.pieces[low // PIECE_BYTES : ceil_div(high, PIECE_BYTES)])
        return span.data[low:high].data

    def close(self) -> None:
        self.closed = True
        while self._spans:
            for piece in self._spans.pop().pieces:
                piece.cancel()

    def _start(self, start: int, stop: int) -> _Span:
        data, pieces = np.empty(stop - start, np.uint8), []
        for at in range(start, stop, PIECE_BYTES):
            room = data[at - start :][:PIECE_BYTES]
            pieces.append(self._ranges.request(at, at + len(room), partial(np.copyto, room)))
        return _Span(start, data, pieces)


def _coalesce(ranges: Iterable[tuple[int, int]], size: int, gap: int) -> list[tuple[int, int]]:
    """The ranges within a file, with near neighbours joined.

    >>> _coalesce([(50, 60), (-5, 10), (900_000, 2_000_000)], 1_000_000, GAP_BYTES)
    [(0, 60), (900000, 1000000)]
    """
    spans: list[tuple[int, int]] = []
    for start, stop in sorted((max(0, start), min(stop, size)) for start, stop in ranges):
        if start >= stop:
            continue
        if spans:
            last_start, last_stop = spans[-1]
            if start <= last_stop + gap:
                spans[-1] = last_start, max(stop, last_stop)
                continue
        spans.append((start, stop))
    return spans
