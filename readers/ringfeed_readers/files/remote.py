"""Files in an object store: every read is a ranged request, and each is retried alone."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from functools import cache, cached_property, lru_cache
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import pyarrow as pa

from ..errors import ReadError, Unavailable
from ..memory import Bytes
from .fetching.random_access import RandomAccess
from .fetching.ranges import Ranges
from .fetching.stream import RemoteStream
from .versions import ObjectVersion, resized, rewritten, vanished

RETRY_SECONDS = (0.1, 0.4, 1.6, 4.0)  # the waits between attempts
HANDLES = 128  # that a process keeps open, over all stores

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
            raise Unavailable(path, "does not exist", remedy="Check the path.") from error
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
                self._pid = os.getpid()
            return self._filesystem

    def inner(self, path: str) -> str:
        """The filesystem's own name for a path."""
        return self.root + path[len(self.label) :]

    def open(
        self, path: str, size: int, version: ObjectVersion | None, start: int, stop: int | None
    ) -> RemoteStream:
        return RemoteStream(self._ranges(path, size, version), start, stop)

    def open_random(
        self,
        path: str,
        size: int,
        version: ObjectVersion | None,
        wanted: Iterable[tuple[int, int]],
        gap: int,
    ) -> pa.NativeFile:
        return pa.PythonFile(RandomAccess(self._ranges(path, size, version), wanted, gap), "r")

    def _ranges(self, path: str, size: int, version: ObjectVersion | None) -> Ranges:
        listed = _Object(self, path, size, version or ObjectVersion(None))
        return Ranges(path, size, listed.fetch, listed.check)


@lru_cache(64)
def _received(pickled: bytes, label: str, root: str) -> Store:
    return Store(pickled, label, root)


class _Handles:
    """pyarrow's open files. Opening costs a request, so the latest are kept while they work."""

    def __init__(self) -> None:
        self._open: dict[Hashable, pa.NativeFile] = {}  # least recently used first
        self._lock = threading.Lock()

    def get(self, key: Hashable, open_file: Callable[[], pa.NativeFile]) -> pa.NativeFile:
        handle = self._open.get(key)
        if handle is None:
            handle = open_file()
        with self._lock:
            self._open.pop(key, None)
            self._open[key] = handle
            if len(self._open) > HANDLES:
                del self._open[next(iter(self._open))]  # it closes once no request is using it
        return handle

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._open.pop(key, None)


@cache
def _handles(pid: int) -> _Handles:
    """Keyed by process, because a fork shares no connection."""
    return _Handles()


class _Object:
    """The requests about one object, as it was listed."""

    def __init__(self, store: Store, path: str, size: int, version: ObjectVersion) -> None:
        self._store, self._path, self._size, self._version = store, path, size, version
        self._inner = store.inner(path)
        self._key = store, path, size, version.modified_ns

    def fetch(self, start: int, stop: int) -> Bytes:
        """Exactly these bytes."""

        def request() -> Bytes:
            filesystem = self._store.filesystem
            try:
                if hasattr(filesystem, "cat_file"):
                    data = filesystem.cat_file(self._inner, start=start, end=stop)
                else:
                    data = self._handle().read_at(stop - start, start)
                if len(data) != stop - start:
                    raise OSError(f"it gave {len(data):,} bytes for a range of {stop - start:,}")
            except ReadError:
                raise
            except Exception:
                _handles(os.getpid()).drop(self._key)
                self._look_up()  # a change is the better explanation, and no retry mends it
                raise
            return np.frombuffer(data, np.uint8)

        return retrying(self._path, start, request)

    def check(self) -> None:
        """Raise unless the store still has the listed version."""
        retrying(self._path, None, self._look_up)

    def _handle(self) -> pa.NativeFile:
        return _handles(os.getpid()).get(self._key, self._open)

    def _open(self) -> pa.NativeFile:
        handle = self._store.filesystem.open_input_file(self._inner)
        self._compare(handle.size(), ObjectVersion.of(handle.metadata()))
        return handle

    def _look_up(self) -> None:
        filesystem = self._store.filesystem
        try:
            if hasattr(filesystem, "cat_file"):
                filesystem.invalidate_cache(self._inner)
                info = filesystem.info(self._inner)
                self._compare(info["size"], ObjectVersion.of(info))
            elif self._version.tag is not None:  # which pyarrow tells only of an open file
                self._open().close()
            else:
                info = filesystem.get_file_info(self._inner)
                if not info.is_file:
                    raise vanished(self._path)
                self._compare(info.size, ObjectVersion(info.mtime_ns))
        except FileNotFoundError as error:
            raise vanished(self._path) from error

    def _compare(self, size: int | None, found: ObjectVersion) -> None:
        if size is not None and size != self._size:
            raise resized(self._path, self._size, size)
        if not self._version.matches(found):
            raise rewritten(self._path)
        if found.modified_ns is not None or self._version.modified_ns is None:
            self._version.tag = self._version.tag or found.tag  # it is the listed version's
