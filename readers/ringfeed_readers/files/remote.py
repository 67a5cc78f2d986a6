"""Files in an object store: every read is a ranged request, and each is retried alone."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple, TypeVar
from weakref import WeakSet

import cloudpickle
import numpy as np
import pyarrow as pa

from ..errors import ReadError, Unavailable
from ..memory import Bytes, ceil_div
from .streams import Leftover

RETRY_SECONDS = (0.1, 0.4, 1.6, 4.0)  # the waits between attempts
PIECE_BYTES = 2 << 20

_FIRST_PIECE_BYTES = 1 << 20  # a sample or a header often needs no more
_RANGE_BYTES = 8 << 20  # a range that is known to be wanted is one request up to this size
_OVERRUN_BYTES = 64 << 10
_GAP_BYTES = 256 << 10  # reading through a gap this small is cheaper than another request
_IN_FLIGHT = 32  # requests in a process, shared by its open streams
_HANDLES = 128

_T = TypeVar("_T")


def retrying(path: str, offset: int | None, request: Callable[[], _T]) -> _T:
    """The request's result, after a bounded number of attempts."""
    waits = iter(RETRY_SECONDS)
    while True:
        try:
            return request()
        except ReadError:
            raise
        except FileNotFoundError as error:
            raise ReadError(path, "does not exist", remedy="Check the path.") from error
        except Exception as error:  # each fsspec filesystem has exceptions of its own
            refused = isinstance(error, PermissionError | ValueError)
            wait = next(waits, None)
            if refused or wait is None:
                detail = " ".join(str(error).split())[:300] or type(error).__name__
                remedy = "Check the network, the endpoint and the credentials."
                raise Unavailable(
                    path, f"the store fails: {detail}", offset, None, remedy
                ) from error
        time.sleep(wait)


class Store:
    """A pyarrow or fsspec filesystem. A path that users know as `label + x` is `root + x` in it.

    It is pickled once, and a process that is sent it makes one client, on its first request.
    """

    def __init__(self, filesystem: Any, label: str = "", root: str = "") -> None:
        self.label, self.root = label, root
        self._filesystem, self._pid = filesystem, os.getpid()
        self._handles: dict[tuple[str, int], pa.NativeFile] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self._pickled, self.label, self.root)

    @cached_property
    def _pickled(self) -> bytes:
        own = self._filesystem
        return own if isinstance(own, bytes) else bytes(cloudpickle.dumps(own))

    @property
    def filesystem(self) -> Any:
        with self._lock:
            if isinstance(self._filesystem, bytes) or self._pid != os.getpid():
                self._filesystem = cloudpickle.loads(self._pickled)  # a fork shares no connection
                self._pid, self._handles = os.getpid(), {}
            return self._filesystem

    def inner(self, path: str) -> str:
        """The filesystem's own name for a path."""
        return self.root + path[len(self.label) :]

    def open(self, path: str, size: int, start: int, stop: int | None) -> "RemoteStream":
        return RemoteStream(self, path, size, start, stop)

    def open_random(self, path: str, size: int, ranges: Iterable[tuple[int, int]]) -> pa.NativeFile:
        return pa.PythonFile(_RandomAccess(self, path, size, ranges), "r")

    def fetch(self, path: str, size: int, start: int, stop: int) -> Bytes:
        """Exactly these bytes of a file that was listed with `size`."""

        def request() -> Bytes:
            filesystem = self.filesystem
            if hasattr(filesystem, "cat_file"):
                data = filesystem.cat_file(self.inner(path), start=start, end=stop)
            else:
                data = self._read_at(filesystem, path, size, start, stop)
            if len(data) != stop - start:
                raise OSError(f"it gave {len(data):,} bytes for a range of {stop - start:,}")
            return np.frombuffer(data, np.uint8)

        return retrying(path, start, request)

    def _read_at(self, filesystem: Any, path: str, size: int, start: int, stop: int) -> Any:
        """Opening costs a request, so a handle is kept for as long as it works."""
        handle = self._handles.get((path, size))
        if handle is None:
            handle = filesystem.open_input_file(self.inner(path))
            if handle.size() != size:
                cause = "has changed since it was listed"
                raise ReadError(path, cause, remedy="Call read() again.")
            with self._lock:
                self._handles[path, size] = handle
                if len(self._handles) > _HANDLES:
                    self._handles.pop(next(iter(self._handles)))
        data = b""
        try:
            data = handle.read_at(stop - start, start)
        finally:
            if len(data) != stop - start:
                with self._lock:
                    self._handles.pop((path, size), None)
        return data


@lru_cache(64)
def _received(pickled: bytes, label: str, root: str) -> Store:
    return Store(pickled, label, root)


@cache
def _requests(pid: int) -> ThreadPoolExecutor:
    """Keyed by process, because a fork has none of its parent's threads."""
    return ThreadPoolExecutor(_IN_FLIGHT, "ringfeed-fetch")


class RemoteStream:
    """A `Stream` that keeps more requests ahead of its reader the further that reader goes."""

    _open: ClassVar["WeakSet[RemoteStream]"] = WeakSet()

    def __init__(self, store: Store, path: str, size: int, start: int, stop: int | None) -> None:
        self._store, self._path, self._size = store, path, size
        self._asked, self._stop = start, size if stop is None else min(stop, size)
        self._step = _FIRST_PIECE_BYTES if stop is None else _RANGE_BYTES
        self._pending: deque[Future[Bytes]] = deque()
        self._ready = Leftover()
        self._taken = 0
        self._open.add(self)

    def readinto(self, buffer: Any, /) -> int:
        wanted = memoryview(buffer).nbytes
        if wanted and not self._ready:
            if self._asked >= self._stop and not self._pending:
                self._stop = min(self._size, self._asked + max(wanted, _OVERRUN_BYTES))
            fair_share = max(2, _IN_FLIGHT // max(2, len(self._open)))
            self._ask(min(1 + 2 * self._taken, fair_share))
            if not self._pending:
                return 0
            piece = self._pending[0].result()  # a failure stays for any later read
            self._pending.popleft()
            self._ready = Leftover(piece.data)
            self._taken += 1
        return self._ready.move_to(buffer)

    def close(self) -> None:
        self._open.discard(self)
        while self._pending:
            self._pending.pop().cancel()
        self._ready = Leftover()

    def _ask(self, depth: int) -> None:
        while len(self._pending) < depth and self._asked < self._stop:
            start, self._asked = self._asked, min(self._asked + self._step, self._stop)
            piece = self._path, self._size, start, self._asked
            self._pending.append(_requests(os.getpid()).submit(self._store.fetch, *piece))
            self._step = PIECE_BYTES


class _Span(NamedTuple):
    """A run of a file's bytes. Each `PIECE_BYTES` of it is there once its request is done."""

    start: int
    data: Bytes
    pieces: list[Future[None]]

    def covers(self, start: int, stop: int) -> bool:
        return self.start <= start and stop <= self.start + len(self.data)


class _RandomAccess:
    """A file as pyarrow wants it. `ranges` are fetched side by side, and the rest on demand."""

    closed = False

    def __init__(
        self, store: Store, path: str, size: int, ranges: Iterable[tuple[int, int]]
    ) -> None:
        self._store, self._path, self._size, self._position = store, path, size, 0
        self._spans = [self._start(*span) for span in _coalesce(ranges, size)]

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
        for piece in span.pieces[low // PIECE_BYTES : ceil_div(high, PIECE_BYTES)]:
            piece.result()
        return span.data[low:high].data

    def close(self) -> None:
        self.closed = True
        while self._spans:
            for piece in self._spans.pop().pieces:
                piece.cancel()

    def _start(self, start: int, stop: int) -> _Span:
        data = np.empty(stop - start, np.uint8)

        def fill(at: int) -> None:
            end = min(at + PIECE_BYTES, stop)
            data[at - start : end - start] = self._store.fetch(self._path, self._size, at, end)

        pool = _requests(os.getpid())
        return _Span(start, data, [pool.submit(fill, at) for at in range(start, stop, PIECE_BYTES)])


def _coalesce(ranges: Iterable[tuple[int, int]], size: int) -> list[tuple[int, int]]:
    """The ranges within a file, with near neighbours joined.

    >>> _coalesce([(50, 60), (-5, 10), (900_000, 2_000_000)], 1_000_000)
    [(0, 60), (900000, 1000000)]
    """
    spans: list[tuple[int, int]] = []
    for start, stop in sorted((max(0, start), min(stop, size)) for start, stop in ranges):
        if start >= stop:
            continue
        if spans:
            last_start, last_stop = spans[-1]
            if start <= last_stop + _GAP_BYTES:
                spans[-1] = last_start, max(stop, last_stop)
                continue
        spans.append((start, stop))
    return spans
