"""Making requests of an object store: each is retried alone, and no failure shows a secret.

`ObjectStore` is what a remote `File` holds. It speaks through a `Client`, of which `filesystems`
and `http` have one for each library. Passwords and signatures reach only that client: messages,
saved states and the keys of caches never hold them.
"""

import hashlib
import os
import re
import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from functools import lru_cache
from http import HTTPStatus
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import unquote

import cloudpickle
import numpy as np

from ..errors import ReadError, Unavailable
from ..forks import OwnLocks, cached_property
from ..memory import Bytes
from .disk_cache import CachedObject, DiskCache, cached_object
from .fetch import Fetcher
from .versions import ObjectVersion, resized, rewritten, vanished

RETRY_SECONDS = (0.1, 0.4, 1.6, 4.0)  # the waits between attempts
_LONGEST_WAIT_SECONDS = 60  # the most that a server's Retry-After can make us wait
_TEMPORARY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)
_REMEDIES: dict[int | None, str] = {
    HTTPStatus.UNAUTHORIZED: "Check the path and the credentials.",
    HTTPStatus.FORBIDDEN: "Check the credentials. If the URL is signed, it may have expired.",
    HTTPStatus.TOO_MANY_REQUESTS: "Lower num_workers=, or pass cache_dir=.",
}

_SECRET_OPTION = re.compile(r"secret|token|passw|passphrase|credential|authorization|key$", re.I)
# These are hidden in messages too. They can choose the store, so they stay in its identity.
_PRIVATE_OPTION = re.compile(r"key_?id|connection_?string", re.I)
_SIGNING = re.compile(
    r"x-(amz|goog|oss)-.*|(aws|oss)accesskeyid|googleaccessid|signature|expires|policy|key-pair-id",
    re.IGNORECASE,
)
_AZURE_SIGNING = re.compile(r"sig|s[eiprstv]|s(dd|ip|pr|rt)|sk\w+")
_URL_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")
_URL_LOGIN = re.compile(r"(?<=://)[^\s/]*:[^\s/]*@")
_SHORTEST_SECRET_VALUE = 12  # in a query. Hiding every "1" or "http" would garble a message

_T = TypeVar("_T")


class ObjectInfo(NamedTuple):
    """What a store says of a name."""

    kind: Literal["file", "folder", "other"]
    size: int | None
    version: ObjectVersion


class ListedObject(NamedTuple):
    """An object as it was listed."""

    path: str  # as messages show it
    name: str  # as its client knows it, which may hold a secret
    size: int
    version: ObjectVersion

    def compare(self, size: int | None, found: ObjectVersion) -> None:
        """Raise unless the size and version that the store tells now are the listed ones."""
        if size is not None and size != self.size:
            raise resized(self.path, self.size, size)
        if not self.version.matches(found):
            raise rewritten(self.path)
        if found.modified_ns is not None or self.version.modified_ns is None:
            self.version.tag = self.version.tag or found.tag  # it is the listed version's tag

    def __repr__(self) -> str:
        return f"ListedObject({self.path!r})"


class Client(ABC):
    """The requests that are made of a store, whichever library speaks to it.

    Each method makes one attempt, from any thread. A copy made by pickling shares no connection.
    `FileNotFoundError` means that the store said so, and never that it didn't answer.
    """

    lists_deep = False  # whether `entries` can list the folders below in the same request

    @abstractmethod
    def info(self, name: str) -> ObjectInfo | None:
        """Look a name up. The result is None if nothing has that name."""

    def entries(self, folder: str, deep: bool) -> dict[str, ObjectInfo]:
        """What a folder holds, by relative path. A missing folder holds nothing."""
        return {}

    @abstractmethod
    def read(self, listed: ListedObject, start: int, stop: int) -> Any:
        """The bytes of a range of an object, as a buffer."""

    @abstractmethod
    def check(self, listed: ListedObject) -> None:
        """Raise unless all that `read` has given of an object was of the listed version."""

    def find_tag(self, listed: ListedObject) -> None:  # noqa: B027
        """Add the tag to a version, if the store has one that its listings leave out."""


@dataclass(frozen=True)
class StoreAddress:
    """Where a store is. A path that users know as `label + x` is `root + x + query` in it."""

    identity: str  # tells the store from all others, in the keys of caches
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


class ObjectStore:
    """A store's address, its cache and its client.

    The client is pickled only once. Each process that gets the store unpickles one client, on its
    first request.
    """

    def __init__(
        self, client: Client | bytes, address: StoreAddress, cache: DiskCache | None
    ) -> None:
        self.address, self.cache = address, cache
        self._client, self._pid = client, os.getpid()
        self._locks = OwnLocks()

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self._pickled, self.address, self.cache)

    def __repr__(self) -> str:
        return f"ObjectStore({self.address.label or ''!r})"

    @cached_property
    def _pickled(self) -> bytes:
        own = self._client
        return own if isinstance(own, bytes) else bytes(cloudpickle.dumps(own))

    @property
    def client(self) -> Client:
        with self._locks.lock():
            if isinstance(self._client, bytes) or self._pid != os.getpid():
                self._client = cloudpickle.loads(self._pickled)  # a fork shares no connection
                self._pid = os.getpid()
            assert isinstance(self._client, Client)
            return self._client

    def ask(self, path: str, request: Callable[[Client], _T], offset: int | None = None) -> _T:
        """Make a request with retries. A failure is a `ReadError` that names `path`."""
        return retrying(path, offset, lambda: request(self.client), self.address.secrets)

    def fetcher(self, path: str, size: int, version: ObjectVersion | None) -> Fetcher:
        """What fetches the listed version of an object, through the cache if there is one."""
        stored = _Object(self, path, size, version or ObjectVersion(None))
        return Fetcher(path, size, stored.fetch, stored.check)

    def find_tag(self, path: str, size: int, version: ObjectVersion) -> None:
        """Add an object's tag to its version, if it has a tag that its listing left out."""
        _Object(self, path, size, version).find_tag()


@lru_cache(64)
def _received(pickled: bytes, address: StoreAddress, cache: DiskCache | None) -> ObjectStore:
    """All the files of a store that reach a process share one `ObjectStore`, and so one client."""
    return ObjectStore(pickled, address, cache)


class _Object:
    """The requests about one object as it was listed, with the store's cache in front of them.

    Fetched bytes are cached only once a check has shown them to be the listed version's. Cached
    bytes need no check, as their key holds the version.
    """

    def __init__(self, store: ObjectStore, path: str, size: int, version: ObjectVersion) -> None:
        self._store = store
        self._listed = ListedObject(path, store.address.name_of(path), size, version)
        self._unchecked: list[tuple[int, Bytes]] = []  # fetched pages, each run with its offset
        self._cached: CachedObject | None = None
        self._is_cache_settled = store.cache is None
        self._settling = threading.Lock()

    def fetch(self, start: int, stop: int) -> Bytes:
        cached = self._in_cache()
        if cached is None:
            return self._download(start, stop)
        origin, data, gap = cached.pages(start, stop)
        if gap.stop:
            data[gap] = self._download(origin + gap.start, origin + gap.stop)
            self._unchecked.append((origin + gap.start, data[gap]))
        return data[start - origin : stop - origin]

    def check(self) -> None:
        """Raise unless the store still has the listed version. One thread calls this at a time."""
        cached, arrived = self._in_cache(), self._unchecked[:]
        if cached is None or arrived:
            self._store.ask(self._listed.path, lambda client: self._look_up(client.check))
        if cached:
            del self._unchecked[: len(arrived)]
            for start, data in arrived:
                cached.write(start, data)

    def find_tag(self) -> None:
        if self._listed.version.tag is None:
            self._store.ask(self._listed.path, lambda client: self._look_up(client.find_tag))

    def _download(self, start: int, stop: int) -> Bytes:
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

    def _in_cache(self) -> CachedObject | None:
        """The object's place in the cache, which the first request looks for."""
        with self._settling:
            if self._is_cache_settled:
                return self._cached
            self.find_tag()  # times are coarse, so the key has the tag wherever one exists
            address, (path, _, size, version) = self._store.address, self._listed
            name = address.relative(path)
            self._cached = cached_object(self._store.cache, address.identity, name, size, version)
            if self._cached is None:
                warnings.warn(
                    "A store tells neither a tag nor a time of its objects, so a changed one "
                    "couldn't be noticed. They are left out of cache_dir.",
                    stacklevel=1,
                )
            self._is_cache_settled = True
            return self._cached

    def _look_up(self, request: Callable[[ListedObject], None]) -> None:
        try:
            request(self._listed)
        except FileNotFoundError:
            raise vanished(self._listed.path) from None


def retrying(
    path: str, offset: int | None, request: Callable[[], _T], secrets: Iterable[str] = ()
) -> _T:
    """Make a request, and make it again a few times unless it is refused.

    A library's exception may hold a password or a signed URL, so none is chained to ours.
    """
    waits = iter(RETRY_SECONDS)
    while True:
        try:
            return request()
        except ReadError as error:
            failure = error
        except FileNotFoundError:
            failure = Unavailable(path, "does not exist", remedy="Check the path.")
        except Exception as error:  # each library has exceptions of its own
            wait = next(waits, None)
            if wait is not None and not is_refusal(error):
                time.sleep(max(wait, _asked_wait(error)))
                continue
            remedy = _REMEDIES.get(
                status_of(error), "Check the network, the endpoint and the credentials."
            )
            cause = f"the store fails: {described(error, secrets)}"
            failure = Unavailable(path, cause, offset, None, remedy)
        failure.__cause__ = failure.__context__ = None
        raise failure


def is_refusal(error: BaseException) -> bool:
    """Whether the same request would fail again."""
    if (status := status_of(error)) is not None:
        is_clients_fault = 400 <= status < 500 and status not in _TEMPORARY
        return is_clients_fault or status == HTTPStatus.NOT_IMPLEMENTED
    return isinstance(error, PermissionError | ValueError | ImportError)


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an exception of ours, aiohttp's, httpx's or requests'."""
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else None


def _asked_wait(error: BaseException) -> float:
    headers = getattr(getattr(error, "response", error), "headers", None)
    asked = str(headers.get("Retry-After", "")) if isinstance(headers, Mapping) else ""
    if date := parsedate_tz(asked):
        return min(mktime_tz(date) - time.time(), _LONGEST_WAIT_SECONDS)
    return min(int(asked), _LONGEST_WAIT_SECONDS) if asked.isdecimal() else 0


def described(error: BaseException, secrets: Iterable[str]) -> str:
    """An exception as one short line, without `secrets` and any URL's password and query.

    >>> described(OSError("403 for 'https://me:pw@host/a.csv?sig=1', key abc"), ["abc"])
    "403 for 'https://host/a.csv', key ***"
    """
    text = _URL_LOGIN.sub("", _URL_QUERY.sub("", str(error)))
    forms = {form for secret in secrets for form in (secret, unquote(secret)) if form}
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, "***")
    return " ".join(text.split())[:300] or type(error).__name__


def secrets_in_uri(user: str, query: str) -> tuple[str, ...]:
    """The secrets in a URI, given the part before its `@` and the part from its `?` on."""
    values = (parameter.partition("=")[2] for parameter in query.split("&"))
    long = [value for value in values if len(value) >= _SHORTEST_SECRET_VALUE]
    return (user.partition(":")[2], query, *long)


def secrets_in_options(options: Any, is_secret: bool = False) -> Iterator[str]:
    """The passwords, keys and tokens among a filesystem's options, however they are nested."""
    if isinstance(options, Mapping):
        for name, value in options.items():
            is_hidden = _is_secret(name) or bool(_PRIVATE_OPTION.search(str(name)))
            yield from secrets_in_options(value, is_secret or is_hidden)
    elif isinstance(options, list | tuple):
        for value in options:
            yield from secrets_in_options(value, is_secret)
    elif is_secret and isinstance(options, str):
        yield options
        values = (part.partition("=")[2] for part in options.split(";"))  # of a connection string
        yield from (value for value in values if len(value) >= _SHORTEST_SECRET_VALUE)


def unsigned(query: str) -> list[str]:
    """A query's parameters without any known kind of signature. They may choose the object.

    >>> unsigned("versionId=7&X-Amz-Signature=9f&X-Amz-Expires=60"), unsigned("sv=1&sig=9f&se=2")
    (['versionId=7'], [])
    """
    parameters = query.removeprefix("?").split("&")
    named = [(parameter.partition("=")[0], parameter) for parameter in parameters]
    is_azure = {"sv", "sig"} <= {name for name, _ in named}
    signing = _AZURE_SIGNING if is_azure else _SIGNING
    return [parameter for name, parameter in named if parameter and not signing.fullmatch(name)]


def identity_of(*options: Any) -> str:
    """A digest that tells stores or objects apart, and that new credentials don't change."""
    return hashlib.sha256(ascii(_public(options)).encode()).hexdigest()[:32]


def _public(options: Any) -> Any:
    if isinstance(options, Mapping):
        shown = sorted((name for name in options if not _is_secret(name)), key=str)
        return [(name, _public(options[name])) for name in shown]
    if isinstance(options, list | tuple):
        return [_public(value) for value in options]
    return options


def _is_secret(name: object) -> bool:
    return bool(_SECRET_OPTION.search(str(name)))
