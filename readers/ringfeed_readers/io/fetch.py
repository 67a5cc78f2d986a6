"""Reading an object in a store by ranged requests, in order or at random.

A filesystem's ranged read can't be tied to a version. But if a lookup that began after some bytes
arrived still finds the listed version, they are that version's. So bytes are used only after such
a lookup, and one lookup serves all that arrived before it.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ..errors import Unavailable
from ..forks import in_each_fork
from ..memory import Bytes, ceil_div

GAP_BYTES = 256 << 10  # reading through a gap this small is cheaper than another request

_IN_FLIGHT = 32  # the most requests that a process makes at once
_READ_AHEAD_BYTES = 48 << 20  # for all of a process's streams, fetched or on their way
_LARGEST_SHARE_BYTES = 32 << 20
_PIECE_BYTES = 2 << 20  # the size of a usual request
_SMALLEST_PIECE_BYTES = 16 << 10
_FIRST_PIECE_BYTES = 1 << 20  # a sample or a header often needs no more
_RANGE_BYTES = 8 << 20  # a range that is known to be wanted is one request up to this size
_OVERRUN_BYTES = 64 << 10  # the least that is fetched past a stream's expected stop

_moments = count(1)  # puts arrivals and lookups in an exact order, which a clock would not
_streams: "WeakValueDictionary[int, RemoteStream]" = WeakValueDictionary()
in_each_fork(_streams.clear)


class Fetcher:
    """Fetches ranges of one object in the background, and confirms their version.

    `fetch` gives the bytes of a range, and `check` raises if the object has changed.
    """

    def __init__(
        self, path: str, size: int, fetch: Callable[[int, int], Bytes], check: Callable[[], None]
    ) -> None:
        self.path, self.size, self._fetch, self._check = path, size, fetch, check
        self._running: set[int] = set()
        self._checked_at = 0
        self._checking = threading.Lock()

    def request(self, start: int, stop: int, receive: Callable[[Bytes], None]) -> Future[int]:
        """Start to fetch a range. The bytes that `receive` gets may be used after `wait`."""
        try:
            return _threads(os.getpid()).submit(self._run, start, stop, receive)
        except RuntimeError as error:  # no thread could be started
            raise Unavailable(self.path, f"can't be fetched: {error}", start) from error

    def wait(self, requests: list[Future[int]]) -> None:
        """Wait until the requests' bytes have arrived, and are known to be the listed ones."""
        self._confirm(max((request.result() for request in requests), default=0))

    def _run(self, start: int, stop: int, receive: Callable[[Bytes], None]) -> int:
        began = next(_moments)
        self._running.add(began)
        try:
            receive(self._fetch(start, stop))
        finally:
            self._running.remove(began)
        arrived = next(_moments)
        if not self._running:  # a burst's last request checks for all, so no reader has to
            self._confirm(arrived)
        return arrived

    def _confirm(self, arrived: int) -> None:
        if self._checked_at >= arrived:  # without waiting for a lookup that later bytes need
            return
        with self._checking:
            if self._checked_at < arrived:
                began = next(_moments)
                self._check()
                self._checked_at = began


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """The threads that make requests. A fork has none of its parent's, hence the `pid`."""
    return ThreadPoolExecutor(_IN_FLIGHT, "ringfeed-fetch")


class _StreamPiece(NamedTuple):
    """One request of a stream, and its bytes."""

    start: int
    stop: int
    request: Future[int]
    received: list[Bytes]  # empty until the bytes arrive


class RemoteStream:
    """A `Stream` that keeps more requests ahead of its reader the further that reader goes.

    It reads ahead by an equal share of `_READ_AHEAD_BYTES`. When streams that opened earlier hold
    too much, they drop their farthest pieces, and fetch them again in their turn.
    """

    def __init__(self, fetcher: Fetcher, start: int, stop: int | None) -> None:
        self._fetcher, self._start, self._is_range = fetcher, start, stop is not None
        self._stop = fetcher.size if stop is None else min(stop, fetcher.size)  # of what is fetched
        self._position = self._read_end = start
        self._pieces: deque[_StreamPiece] = deque()  # adjacent, and the first holds `_position`
        self._held = 0  # the bytes of those pieces
        self._taken = 0  # how many pieces have been read to their end
        # Reentrant, as the garbage collector may close the stream on a thread that is trimming it.
        self._in_use = threading.RLock()
        _streams[id(self)] = self

    def readinto(self, buffer: Any, /) -> int:
        room = memoryview(buffer).cast("B")
        if not room:
            return 0
        with self._in_use:
            end = self._end_of_read(len(room))
            if end == self._position:
                return 0
            # A reader that gets less than it asked for comes back for the rest.
            self._ask(min(self._position + len(room), end + _PIECE_BYTES, self._stop))
            pieces = [piece for piece in self._pieces if piece.start < end]
            self._fetcher.wait([piece.request for piece in pieces])
            return self._move(pieces, end, room)

    def close(self) -> None:
        _streams.pop(id(self), None)
        with self._in_use:
            self._keep(0)

    @property
    def _asked(self) -> int:
        return self._pieces[-1].stop if self._pieces else self._position

    def _end_of_read(self, wanted: int) -> int:
        """Reads come short after the first 1 MiB (8 MiB in a range), and then every 2 MiB.

        Saved states hold chunks that ended where a read did. So these places are frozen, and don't
        follow the requests, whose sizes depend on how many streams are open.
        """
        position = self._position
        if position >= self._stop:
            self._stop = min(self._fetcher.size, position + max(wanted, _OVERRUN_BYTES))
        if self._read_end == position < self._stop:
            first_step = 8 << 20 if self._is_range else 1 << 20
            step = first_step if position == self._start else 2 << 20
            self._read_end = min(position + step, self._stop)
        return min(position + wanted, self._read_end)

    def _move(self, pieces: list[_StreamPiece], end: int, room: memoryview) -> int:
        count = 0
        for piece in pieces:
            part = piece.received[0].data[self._position - piece.start : end - piece.start]
            room[count : count + len(part)] = part
            count += len(part)
            self._position += len(part)
            if self._position == piece.stop:
                self._pieces.popleft()
                self._held -= piece.stop - piece.start
                self._taken += 1
        return count

    def _ask(self, needed: int) -> None:
        """Request the bytes up to `needed`, and as many more as the stream's share allows."""
        before = self._held
        share = min(_LARGEST_SHARE_BYTES, _READ_AHEAD_BYTES // max(1, len(_streams)))
        step = max(_SMALLEST_PIECE_BYTES, min(_PIECE_BYTES, share // 2))
        while self._asked < needed:
            if self._asked > self._start:
                self._request(min(_PIECE_BYTES, max(step, needed - self._asked)))
            elif self._is_range:
                self._request(_RANGE_BYTES)
            else:
                self._request(min(_FIRST_PIECE_BYTES, max(step, needed - self._asked)))
        self._read_ahead(needed, share, step)
        if self._held > before:
            _trim_others(self, share)

    def _read_ahead(self, needed: int, share: int, step: int) -> None:
        """Request bytes past `needed`. While the network keeps up, bursts share one lookup."""
        ahead = sum(piece.stop - piece.start for piece in self._pieces if piece.stop > needed)
        if 2 * ahead > share and self._pieces[0].request.done():
            return
        depth = 1 + 2 * self._taken
        while ahead + step <= share and len(self._pieces) < depth and self._asked < self._stop:
            self._request(step)
            ahead += step

    def _request(self, size: int) -> None:
        start = self._asked
        stop = min(start + size, self._stop)
        received: list[Bytes] = []
        request = self._fetcher.request(start, stop, received.append)
        self._pieces.append(_StreamPiece(start, stop, request, received))
        self._held += stop - start

    def _keep(self, most: int) -> None:
        while self._held > most:
            piece = self._pieces.pop()
            self._held -= piece.stop - piece.start
            piece.request.cancel()


def _trim_others(asking: RemoteStream, share: int) -> None:
    """If the process is over its budget, cut every stream that isn't being read to its share."""
    streams = [stream for reference in _streams.valuerefs() if (stream := reference())]
    if sum(stream._held for stream in streams) <= _READ_AHEAD_BYTES:
        return
    for stream in streams:
        if stream is not asking and stream._held > share and stream._in_use.acquire(blocking=False):
            try:
                stream._keep(share)
            finally:
                stream._in_use.release()


class _FetchedRange(NamedTuple):
    """A range of an object. Each `_PIECE_BYTES` of `data` is filled by one of the `pieces`."""

    start: int
    stop: int
    data: Bytes
    pieces: list[Future[int]]


class Seekable:
    """The position in a file that pyarrow reads through Python."""

    closed = False

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position


class RandomAccess(Seekable):
    """A seekable file for pyarrow. It fetches the `wanted` ranges at once, and others on demand."""

    def __init__(self, fetcher: Fetcher, wanted: Iterable[tuple[int, int]], gap: int) -> None:
        super().__init__(fetcher.size)
        self._fetcher = fetcher
        self._held = [self._start(*span) for span in _coalesce(wanted, fetcher.size, gap)]

    def read(self, count: int) -> memoryview:
        start = min(self._position, self._size)
        self._position = stop = min(start + count, self._size)
        held = (span for span in self._held if span.start <= start and stop <= span.stop)
        span = next(held, None) or self._start(start, stop)
        low, high = start - span.start, stop - span.start
        self._fetcher.wait(span.pieces[low // _PIECE_BYTES : ceil_div(high, _PIECE_BYTES)])
        return span.data[low:high].data

    def close(self) -> None:
        self.closed = True
        while self._held:
            for piece in self._held.pop().pieces:
                piece.cancel()

    def _start(self, start: int, stop: int) -> _FetchedRange:
        data, pieces = np.empty(stop - start, np.uint8), []
        for at in range(start, stop, _PIECE_BYTES):
            room = data[at - start :][:_PIECE_BYTES]
            pieces.append(self._fetcher.request(at, at + len(room), partial(np.copyto, room)))
        return _FetchedRange(start, stop, data, pieces)


def _coalesce(ranges: Iterable[tuple[int, int]], size: int, gap: int) -> list[tuple[int, int]]:
    """Clip ranges to a file's size, and join those that are at most `gap` bytes apart.

    >>> _coalesce([(50, 60), (-5, 10), (900_000, 2_000_000)], 1_000_000, GAP_BYTES)
    [(0, 60), (900000, 1000000)]
    """
    spans: list[tuple[int, int]] = []
    for start, stop in sorted((max(0, start), min(stop, size)) for start, stop in ranges):
        if start >= stop:
            continue
        if spans and start <= spans[-1][1] + gap:
            last_start, last_stop = spans[-1]
            spans[-1] = last_start, max(stop, last_stop)
        else:
            spans.append((start, stop))
    return spans
