"""The object at one URL: by ranges if its server has them, and otherwise by one download.

Every response tells its version, so no lookup is needed after it.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from enum import IntEnum
from typing import Any

from ...caching.folder import CacheFolder
from ...caching.objects import CachedObject, cached_object
from ...versions import ObjectVersion, resized, vanished
from ..client import Client, Info, Listed
from ..retries import is_refusal
from .requests import Response, StatusError, request
from .spool import Spool

_PIECE_BYTES = 2 << 20  # of a download
_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(\d+|\*)")


class _State(IntEnum):
    """What any process has found out about an object, or done with it."""

    UNKNOWN = 0
    HAS_RANGES = 1
    IN_CACHE = 2
    IN_SPOOL = 3


class UrlClient(Client):
    """`info` is called once, before any `read`. Both ignore the name that they are given."""

    def __init__(
        self, url: str, path: str, identity: str, spool: Spool, cache: CacheFolder | None
    ) -> None:
        self._url, self._path, self._identity = url, path, identity
        self._spool, self._cache = spool, cache
        self._region, self._has_ranges = 0, False
        self._ignored_range = False  # it has done so once, whatever it said or did before
        self._downloading = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_downloading": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _downloading=threading.Lock())

    def info(self, name: str) -> Info | None:
        try:
            found = self._head() or self._first_byte()
        except FileNotFoundError:
            return None
        if not self._has_ranges:
            self._spool.open()  # before any worker starts, so that they all share it
        return found

    def read(self, listed: Listed, start: int, stop: int) -> Any:
        try:
            return self._read(listed, start, stop)
        except FileNotFoundError:
            raise vanished(listed.path) from None

    def check(self, listed: Listed) -> None:
        pass

    def _head(self) -> Info | None:
        """None if it takes a GET to tell, as when a signature is for that method alone."""
        if "?" in self._url:
            return None
        try:
            with request("HEAD", self._url) as response:
                size, version = _size(response), ObjectVersion.of(response.headers)
                self._has_ranges = response.headers.get("Accept-Ranges") == "bytes"
        except FileNotFoundError:  # some servers route only GET
            return None
        except StatusError as error:
            if is_refusal(error):
                return None
            raise
        if not size:  # some give 0 for any HEAD
            return None
        self._region = self._spool.reserve(size)
        return Info("file", size, version)

    def _first_byte(self) -> Info:
        with request("GET", self._url, (0, 1)) as response:
            size, version = _size(response), ObjectVersion.of(response.headers)
            self._has_ranges = response.status != 200
            if response.status == 416:
                return Info("file", 0, version)
            if size is not None:
                self._region = self._spool.reserve(size)
                if not self._has_ranges:
                    self._keep(response, Listed(self._path, "", size, version))
                return Info("file", size, version)
            if not self._has_ranges:
                return self._keep_unsized(response)
        with request("GET", self._url) as response:  # it has ranges, but won't tell its size
            return self._keep_unsized(response)

    def _keep_unsized(self, response: Response) -> Info:
        self._has_ranges = False
        self._region, size = self._spool.append(_pieces(response))
        self._spool.set_state(self._region, _State.IN_SPOOL)
        return Info("file", size, ObjectVersion.of(response.headers))

    def _read(self, listed: Listed, start: int, stop: int) -> Any:
        if self._has_ranges:
            with request("GET", self._url, (start, stop)) as response:
                if response.status != 200 or stop - start == listed.size:
                    return _range(response, listed, start, stop)
            self._has_ranges, self._ignored_range = False, True
        if (data := self._read_or_download(listed, start, stop)) is not None:
            return data
        return self._read(listed, start, stop)

    def _read_or_download(self, listed: Listed, start: int, stop: int) -> Any:
        """None means that the caller is to try again, now that more is known."""
        spool, region, cached = self._spool, self._region, self._cached(listed)
        if spool.state(region) == _State.IN_SPOOL:
            return spool.read(region, start, stop)
        other_ranks_out = cached.downloading() if cached else nullcontext()
        with self._downloading, spool.locked(region), other_ranks_out:
            if spool.state(region) == _State.IN_SPOOL:
                return None
            if cached and (data := cached.read(start, stop)) is not None:
                return data
            if spool.state(region) == _State.HAS_RANGES and not self._ignored_range:
                self._has_ranges = True
                return None
            with request("GET", self._url, (start, stop)) as response:
                if response.status == 200:
                    self._keep(response, listed)
                    return None
                spool.set_state(region, _State.HAS_RANGES)
                return _range(response, listed, start, stop)

    def _keep(self, response: Response, listed: Listed) -> None:
        """Download into the cache. What that can't hold, or has evicted, goes to the spool."""
        listed.compare(_size(response), ObjectVersion.of(response.headers))
        cached, is_first = self._cached(listed), self._spool.state(self._region) != _State.IN_CACHE
        pieces = _exactly(_pieces(response), listed)
        if cached and cached.fits and is_first:
            if not cached.is_whole():
                cached.fill(pieces)
            self._spool.set_state(self._region, _State.IN_CACHE)
        else:
            self._spool.fill(self._region, pieces)
            self._spool.set_state(self._region, _State.IN_SPOOL)

    def _cached(self, listed: Listed) -> CachedObject | None:
        return cached_object(self._cache, self._identity, "", listed.size, listed.version)


def _size(response: Response) -> int | None:
    """The whole object's."""
    if response.status == 200:
        size = response.headers.get("Content-Length", "")
    else:
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _range(response: Response, listed: Listed, start: int, stop: int) -> bytes:
    listed.compare(_size(response), ObjectVersion.of(response.headers))
    if response.status != 200:
        given = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if not given or given.group(1, 2) != (str(start), str(stop - 1)):
            raise OSError(f"it didn't give the range {start:,} to {stop:,} that was asked for")
    return response.read(stop - start + 1)  # one more, to meet the body's end


def _pieces(response: Response) -> Iterator[bytes]:
    while piece := response.read(_PIECE_BYTES):
        yield piece


def _exactly(pieces: Iterator[bytes], listed: Listed) -> Iterator[bytes]:
    """A download must not run over into the next region, or pass for whole if it isn't."""
    size = 0
    for piece in pieces:
        size += len(piece)
        if size <= listed.size:
            yield piece
    if size > listed.size:
        raise resized(listed.path, listed.size, size)
    if size < listed.size:
        raise OSError(f"it gave {size:,} of {listed.size:,} bytes")
