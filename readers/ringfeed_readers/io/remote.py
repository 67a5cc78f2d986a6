"""Files in a store: every read is a ranged request, and each is retried alone."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import pyarrow as pa

from ..errors import ReadError
from ..memory import Bytes
from .disk_cache import CachedObject, CacheFolder, ThroughCache, cached_object
from .fetch import RandomAccess, Ranges, RemoteStream
from .stores import Client, Listed, retrying
from .versions import ObjectVersion, vanished

_T = TypeVar("_T")


@dataclass(frozen=True)
class Address:
    """Where a store is. A path that users know as `label + x` is `root + x + query` in it."""

    identity: str  # tells it from other stores, in a cache's keys
    label: str | None = ""  # None if the store is one object, which needs no name
    root: str = field(default="", repr=False)
    query: str = field(default="", repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    def relative(self, path: str) -> str:
        return "" if self.label is None else path[len(self.label) :]

    def name_of(self, path: str) -> str:
        name = self.root + self.relative(path)
        is_top_of_host = not name and self.label and not self.label.endswith("/")
        return ("/" if is_top_of_host else name) + self.query


class Store:
    """It is pickled once, and a process that is sent it makes one client, on its first request."""

    def __init__(self, client: Client | bytes, address: Address, cache: CacheFolder | None) -> None:
        self.address, self.cache = address, cache
        self._client, self._pid = client, os.getpid()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self._pickled, self.address, self.cache)

    def __repr__(self) -> str:
        return f"Store({self.address.label or ''!r})"

    @cached_property
    def _pickled(self) -> bytes:
        own = self._client
        return own if isinstance(own, bytes) else bytes(cloudpickle.dumps(own))

    @property
    def client(self) -> Client:
        with self._lock:
            if isinstance(self._client, bytes) or self._pid != os.getpid():
                self._client = cloudpickle.loads(self._pickled)  # a fork shares no connection
                self._pid = os.getpid()
            assert isinstance(self._client, Client)
            return self._client

    def ask(self, path: str, request: Callable[[Client], _T], offset: int | None = None) -> _T:
        """A request's result, or a `ReadError` that names `path` and shows no secret."""
        return retrying(path, offset, lambda: request(self.client), self.address.secrets)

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

    def find_tag(self, path: str, size: int, version: ObjectVersion) -> None:
        """Add an object's tag to its version, if it was listed without and has one."""
        _Object(self, Listed(path, self.address.name_of(path), size, version)).find_tag()

    def _ranges(self, path: str, size: int, version: ObjectVersion | None) -> Ranges:
        listed = Listed(path, self.address.name_of(path), size, version or ObjectVersion(None))
        stored = _Object(self, listed)
        if self.cache is None:
            return Ranges(path, size, stored.fetch, stored.check)
        through = ThroughCache(stored.cached, stored.fetch, stored.check)
        return Ranges(path, size, through.fetch, through.check)


@lru_cache(64)
def _received(pickled: bytes, address: Address, cache: CacheFolder | None) -> Store:
    return Store(pickled, address, cache)


class _Object:
    """The requests about one object, as it was listed."""

    def __init__(self, store: Store, listed: Listed) -> None:
        self._store, self._listed = store, listed
        self._found: list[CachedObject | None] = []  # empty until `cached` is first called
        self._finding = threading.Lock()

    def fetch(self, start: int, stop: int) -> Bytes:
        """Exactly these bytes."""

        def request(client: Client) -> Bytes:
            try:
                data = client.read(self._listed, start, stop)
                if len(data) != stop - start:
                    raise OSError(f"it gave {len(data):,} bytes for a range of {stop - start:,}")
            except ReadError:
                raise
            except Exception:
                self._look_up(client.check)  # a change is the better explanation, and is final
                raise
            return np.frombuffer(data, np.uint8)

        return self._store.ask(self._listed.path, request, start)

    def check(self) -> None:
        """Raise unless the store still has the listed version."""
        self._store.ask(self._listed.path, lambda client: self._look_up(client.check))

    def find_tag(self) -> None:
        if self._listed.version.tag is None:
            self._store.ask(self._listed.path, lambda client: self._look_up(client.find_tag))

    def cached(self) -> CachedObject | None:
        """Its place in the cache. Times are coarse, so the key has the tag wherever one exists."""
        with self._finding:
            if not self._found:
                self._found.append(self._find_cached())
            return self._found[0]

    def _find_cached(self) -> CachedObject | None:
        store, (path, _, size, version) = self._store, self._listed
        self.find_tag()
        address = store.address
        cached = cached_object(store.cache, address.identity, address.relative(path), size, version)
        if cached is None:
            warnings.warn(
                "A store tells neither a tag nor a time of its objects, so a changed one couldn't "
                "be noticed. They are left out of cache_dir.",
                stacklevel=1,
            )
        return cached

    def _look_up(self, request: Callable[[Listed], None]) -> None:
        try:
            request(self._listed)
        except FileNotFoundError:
            raise vanished(self._listed.path) from None
