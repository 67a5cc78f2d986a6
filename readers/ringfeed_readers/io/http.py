"""Reading the object at a URL: by ranges if its server has them, and otherwise by one download."""

import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from enum import IntEnum
from functools import cache
from http import HTTPStatus
from http.client import responses
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from .disk_cache import CachedObject, DiskCache, cached_object
from .spool import Spool
from .stores import Client, ListedObject, ObjectInfo, is_refusal
from .versions import ObjectVersion, resized, vanished

_Response = urllib3.BaseHTTPResponse

_TIMEOUT = urllib3.Timeout(connect=20, read=60)
_CONNECTIONS = 32  # the most that are kept open to one host
_REDIRECTS = 10
_DRAINED_BYTES = 4 << 10  # a body this short is read to its end, so that its connection is kept
_PIECE_BYTES = 2 << 20  # how much of a download is read at a time
_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(\d+|\*)")

# urllib3 logs each URL with its query, so it is silenced during our requests.
_requesting = ContextVar("requesting", default=False)
for _name in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_name).addFilter(lambda record: not _requesting.get())


class _Downloaded(IntEnum):
    """Where any process has downloaded an object to."""

    NOWHERE = 0
    CACHE = 1
    SPOOL = 2


class UrlClient(Client):
    """The client of a store that is one URL. `info` is called once, before any `read`."""

    def __init__(
        self, url: str, path: str, identity: str, spool: Spool, cache: DiskCache | None
    ) -> None:
        self._url, self._path, self._identity = url, path, identity
        self._spool, self._cache = spool, cache
        self._region, self._has_ranges = 0, False
        self._downloading = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_downloading": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _downloading=threading.Lock())

    def info(self, name: str) -> ObjectInfo | None:
        try:
            found = self._head() or self._first_byte()
        except FileNotFoundError:
            return None
        if not self._has_ranges:
            self._spool.open()  # before any worker starts, so that they all share it
        return found

    def read(self, listed: ListedObject, start: int, stop: int) -> Any:
        """A server may give only the start of a range, and is then asked for the rest."""
        parts = []
        try:
            while start < stop:
                if (data := self._read_or_download(listed, start, stop)) is None:
                    continue
                if not len(data):
                    break
                parts.append(data)
                start += len(data)
        except FileNotFoundError:
            raise vanished(listed.path) from None
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def check(self, listed: ListedObject) -> None:
        """Every response tells its version, and `read` has checked that."""

    def _head(self) -> ObjectInfo | None:
        """Look the URL up by HEAD, or return None if it takes a GET, as a signed URL does."""
        if "?" in self._url:
            return None
        try:
            with _request("HEAD", self._url) as response:
                size, version = _size(response), ObjectVersion.of(response.headers)
                self._has_ranges = response.headers.get("Accept-Ranges") == "bytes"
        except FileNotFoundError:  # some servers route only GET
            return None
        except _StatusError as error:
            if is_refusal(error):
                return None
            raise
        if not size:  # some give 0 for any HEAD
            return None
        self._region = self._spool.reserve(size)
        return ObjectInfo("file", size, version)

    def _first_byte(self) -> ObjectInfo:
        """Look the URL up by asking for one byte. If the server sends them all, they are kept."""
        with _request("GET", self._url, (0, 1)) as response:
            size, version = _size(response), ObjectVersion.of(response.headers)
            self._has_ranges = response.status != 200
            if response.status == 416:
                return ObjectInfo("file", 0, version)
            if size is not None:
                self._region = self._spool.reserve(size)
                if not self._has_ranges:
                    self._keep(response, ListedObject(self._path, "", size, version))
                return ObjectInfo("file", size, version)
            if not self._has_ranges:
                return self._keep_unsized(response)
        with _request("GET", self._url) as response:  # it has ranges, but won't tell its size
            return self._keep_unsized(response)

    def _keep_unsized(self, response: _Response) -> ObjectInfo:
        self._has_ranges = False
        self._region, size = self._spool.append(_pieces(response))
        self._spool.set_state(self._region, _Downloaded.SPOOL)
        return ObjectInfo("file", size, ObjectVersion.of(response.headers))

    def _read_or_download(self, listed: ListedObject, start: int, stop: int) -> Any:
        """Read a range, or return None if the caller is to try again, as more is known by then.

        Unless the server is known to have ranges, requests take turns, so only one downloads.
        """
        if self._has_ranges:
            with _request("GET", self._url, (start, stop)) as response:
                if response.status != 200 or stop - start == listed.size:
                    return _range(response, listed, start, stop)
            self._has_ranges = False
        spool, region, cached = self._spool, self._region, self._cached(listed)
        if spool.state(region) == _Downloaded.SPOOL:
            return spool.read(region, start, stop)
        other_ranks_out = cached.downloading() if cached else nullcontext()
        with self._downloading, spool.locked(region), other_ranks_out:
            if self._has_ranges or spool.state(region) == _Downloaded.SPOOL:
                return None
            if cached and (data := cached.read(start, stop)) is not None:
                return data
            with _request("GET", self._url, (start, stop)) as response:
                if response.status == 200:
                    self._keep(response, listed)
                    return None
                self._has_ranges = True
                return _range(response, listed, start, stop)

    def _keep(self, response: _Response, listed: ListedObject) -> None:
        """Download into the cache, or into the spool if the cache can't keep the object."""
        listed.compare(_size(response), ObjectVersion.of(response.headers))
        cached, pieces = self._cached(listed), _exactly(_pieces(response), listed)
        was_evicted = self._spool.state(self._region) == _Downloaded.CACHE
        if cached and cached.fits and not was_evicted:
            if not cached.is_whole():
                cached.fill(pieces)
            self._spool.set_state(self._region, _Downloaded.CACHE)
        else:
            self._spool.fill(self._region, pieces)
            self._spool.set_state(self._region, _Downloaded.SPOOL)

    def _cached(self, listed: ListedObject) -> CachedObject | None:
        return cached_object(self._cache, self._identity, "", listed.size, listed.version)


def _size(response: _Response) -> int | None:
    """The size of the whole object, even if the response holds only a range of it."""
    if response.status == 200:
        size = response.headers.get("Content-Length", "")
    else:
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _range(response: _Response, listed: ListedObject, start: int, stop: int) -> bytes:
    """A response's body, once it is known to start the right range of the listed version."""
    listed.compare(_size(response), ObjectVersion.of(response.headers))
    if response.status != 200:
        given = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if not given or given[1] != str(start) or not start <= int(given[2]) < stop:
            raise OSError(f"it didn't give the range {start:,} to {stop:,} that was asked for")
        stop = int(given[2]) + 1
    data = response.read(stop - start + 1)  # one more, to meet the body's end
    if len(data) != stop - start:
        raise OSError(f"it gave {len(data):,} bytes for a range of {stop - start:,}")
    return data


def _pieces(response: _Response) -> Iterator[bytes]:
    while piece := response.read(_PIECE_BYTES):
        yield piece


def _exactly(pieces: Iterator[bytes], listed: ListedObject) -> Iterator[bytes]:
    """Check a download's size, so that it can't overrun its region, or pass for whole."""
    size = 0
    for piece in pieces:
        size += len(piece)
        if size <= listed.size:
            yield piece
    if size > listed.size:
        raise resized(listed.path, listed.size, size)
    if size < listed.size:
        raise OSError(f"it gave {size:,} of {listed.size:,} bytes")


class _StatusError(OSError):
    """An answer that isn't the object. It omits the body and reason, which may repeat the query."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status} {responses.get(status, '')}")
        self.status, self.headers = status, headers


@contextmanager
def _request(method: str, url: str, span: tuple[int, int] | None = None) -> Iterator[_Response]:
    """Make a request and follow its redirects, on a connection that is kept for the next.

    The response's status is 200, 206 or 416, and its body is still unread.
    """
    headers = {"Accept-Encoding": "identity", "User-Agent": "ringfeed"}
    if span:
        headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
    for _ in range(_REDIRECTS):
        response = _send(method, url, headers)
        try:
            if location := response.get_redirect_location():
                url = _redirected(url, location)
                continue
            if response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
                raise FileNotFoundError
            if response.status not in (200, 206, 416):
                raise _StatusError(response.status, response.headers)
            yield response
            return
        finally:
            left = response.length_remaining
            if left is not None and left <= _DRAINED_BYTES:
                response.drain_conn()
            else:
                response.close()
            response.release_conn()
    raise ValueError("it redirects without end")


def _redirected(url: str, location: str) -> str:
    """Where a redirect leads. The login follows it to the same origin, and nowhere else.

    >>> _redirected("http://me:pw@a/1", "http://a/2"), _redirected("http://me:pw@a/1", "//b/2")
    ('http://me:pw@a/2', 'http://b/2')
    """
    old, new = urlsplit(url), urlsplit(urljoin(url, location))
    is_same_origin = (old.scheme, old.netloc.rpartition("@")[2]) == (new.scheme, new.netloc)
    return (new._replace(netloc=old.netloc) if is_same_origin else new).geturl()


def _send(method: str, url: str, headers: dict[str, str]) -> _Response:
    parts = urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    if user:
        headers = headers | urllib3.make_headers(basic_auth=_login(user))
    proxies = getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    pool = _pool(os.getpid(), None if not proxy or proxy_bypass(host) else proxy)
    token = _requesting.set(True)
    try:
        return pool.urlopen(
            method,
            parts._replace(netloc=host, fragment="").geturl(),
            headers=headers,
            redirect=False,
            retries=False,
            preload_content=False,
            decode_content=False,
        )
    finally:
        _requesting.reset(token)


def _login(user: str) -> str:
    """A URL's `user:password`, as the Latin-1 text that urllib3 will encode to its UTF-8 bytes.

    >>> _login("me:p%40ss"), _login("token")
    ('me:p@ss', 'token:')
    """
    login = user if ":" in user else f"{user}:"
    return unquote(login).encode().decode("latin-1")


@cache
def _pool(pid: int, proxy: str | None) -> urllib3.PoolManager:
    """A process's connections. A fork must not use its parent's, hence the `pid`."""
    if proxy is None:
        return urllib3.PoolManager(maxsize=_CONNECTIONS, timeout=_TIMEOUT)
    url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=_login(url.auth) if url.auth else None)
    address = url._replace(auth=None).url
    return urllib3.ProxyManager(
        address, proxy_headers=login, maxsize=_CONNECTIONS, timeout=_TIMEOUT
    )
