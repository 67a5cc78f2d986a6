"""One HTTP request, on a connection that is kept for the next."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from http import HTTPStatus
from http.client import responses
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

Response = urllib3.BaseHTTPResponse

_TIMEOUT = urllib3.Timeout(connect=20, read=60)
_CONNECTIONS = 32  # to one host
_REDIRECTS = 10
_DRAINED_BYTES = 4 << 10  # a body this short is read to its end, so that its connection is kept

# urllib3 logs each URL with its query.
_requesting = ContextVar("requesting", default=False)
for _name in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_name).addFilter(lambda record: not _requesting.get())


class StatusError(OSError):
    """An answer that isn't the object. Its body and its reason could repeat the query."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status} {responses.get(status, '')}")
        self.status, self.headers = status, headers


@contextmanager
def request(method: str, url: str, span: tuple[int, int] | None = None) -> Iterator[Response]:
    """The response, after any redirects and before its body. Its status is 200, 206 or 416."""
    headers = {"Accept-Encoding": "identity", "User-Agent": "ringfeed"}
    if span:
        headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
    for _ in range(_REDIRECTS):
        response = _send(method, url, headers)
        try:
            if location := response.get_redirect_location():
                url = urljoin(url, location)  # only a relative one keeps the password
                continue
            if response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
                raise FileNotFoundError
            if response.status not in (200, 206, 416):
                raise StatusError(response.status, response.headers)
            yield response
            return
        finally:
            _finish(response)
    raise ValueError("it redirects without end")


def _send(method: str, url: str, headers: dict[str, str]) -> Response:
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


def _finish(response: Response) -> None:
    left = response.length_remaining
    if left is not None and left <= _DRAINED_BYTES:
        response.drain_conn()
    else:
        response.close()
    response.release_conn()


def _login(user: str) -> str:
    """As bytes in Latin-1, which is how urllib3 encodes it.

    >>> _login("me:p%40ss"), _login("token")
    ('me:p@ss', 'token:')
    """
    login = user if ":" in user else f"{user}:"
    return unquote(login).encode().decode("latin-1")


@cache
def _pool(pid: int, proxy: str | None) -> urllib3.PoolManager:
    """Keyed by process, because a fork shares no connection."""
    if proxy is None:
        return urllib3.PoolManager(maxsize=_CONNECTIONS, timeout=_TIMEOUT)
    url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=_login(url.auth) if url.auth else None)
    address = url._replace(auth=None).url
    return urllib3.ProxyManager(
        address, proxy_headers=login, maxsize=_CONNECTIONS, timeout=_TIMEOUT
    )
