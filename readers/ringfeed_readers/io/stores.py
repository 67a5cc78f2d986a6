"""`Client`: all that is asked of a store, whichever library speaks to it."""

import hashlib
import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from http import HTTPStatus
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import unquote

from ..errors import ReadError, Unavailable
from .streams import in_each_fork
from .versions import ObjectVersion, resized, rewritten


class Info(NamedTuple):
    """What a store says of a name."""

    kind: Literal["file", "folder", "other"]
    size: int | None
    version: ObjectVersion


class Listed(NamedTuple):
    """An object as it was listed."""

    path: str  # as messages show it
    name: str  # as its client knows it, which may hold a secret
    size: int
    version: ObjectVersion

    def compare(self, size: int | None, found: ObjectVersion) -> None:
        """Raise unless this is what the store has now."""
        if size is not None and size != self.size:
            raise resized(self.path, self.size, size)
        if not self.version.matches(found):
            raise rewritten(self.path)
        if found.modified_ns is not None or self.version.modified_ns is None:
            self.version.tag = self.version.tag or found.tag  # it is the listed version's

    def __repr__(self) -> str:
        return f"Listed({self.path!r})"


class Client(ABC):
    """Each method is one attempt, from any thread. A copy made by pickling shares no connection.

    `FileNotFoundError` means that the store said so, and never that it didn't answer.
    """

    lists_deep = False  # `entries` can take in the folders below

    @abstractmethod
    def info(self, name: str) -> Info | None:
        """None if there is nothing of that name."""

    def entries(self, folder: str, deep: bool) -> dict[str, Info]:
        """What a folder holds, by relative path. A missing folder holds nothing."""
        return {}

    @abstractmethod
    def read(self, listed: Listed, start: int, stop: int) -> Any:
        """A range of an object, as a buffer."""

    @abstractmethod
    def check(self, listed: Listed) -> None:
        """Raise unless all that `read` has given of an object was of the listed version."""

    def find_tag(self, listed: Listed) -> None:  # noqa: B027
        """Add the tag to a version, if the store has one that its listings leave out."""


def below(folder: str, name: str) -> str:
    """A listed name, relative to its folder.

    >>> below("/data/", "data/a/b.txt"), below("", "/a"), below("data", "data/")
    ('a/b.txt', 'a', '')
    """
    return name.strip("/")[len(folder.strip("/")) :].lstrip("/")


def turn(is_thread_safe: bool) -> AbstractContextManager[Any]:
    """What to hold during a request.

    All filesystems that aren't thread-safe share one lock, as two may wrap the same connection.
    """
    return nullcontext() if is_thread_safe else _locks[os.getpid()]


_locks = {os.getpid(): threading.RLock()}
in_each_fork(lambda: _locks.update({os.getpid(): threading.RLock()}))


# Telling a store's address from its passwords and signatures, which nothing may show or keep.

_SECRET_OPTION = re.compile(r"secret|token|passw|passphrase|credential|authorization|key$", re.I)
_SIGNING = re.compile(
    r"x-(amz|goog|oss)-.*|(aws|oss)accesskeyid|googleaccessid|signature|expires|policy|key-pair-id",
    re.IGNORECASE,
)
_AZURE_SIGNING = re.compile(r"sig|s[eiprstv]|s(dd|ip|pr|rt)|sk\w+")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")
_USER = re.compile(r"(?<=://)[^\s/]*:[^\s/]*@")
_SHORTEST_SECRET_VALUE = 12  # of a query. Hiding every "1" or "http" would garble a message


def scrubbed(text: str, secrets: Iterable[str] = ()) -> str:
    """A library's message, less these secrets and any URL's password and query.

    >>> scrubbed("403 for 'https://me:pw@host/a.csv?sig=1', key abc", ["abc"])
    "403 for 'https://host/a.csv', key ***"
    """
    text = _USER.sub("", _QUERY.sub("", text))
    forms = {form for secret in secrets for form in (secret, unquote(secret)) if form}
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, "***")
    return text


def secrets_in_uri(user: str, query: str) -> tuple[str, ...]:
    """Of what stands before a URI's `@`, and from its `?` on."""
    values = (parameter.partition("=")[2] for parameter in query.split("&"))
    long = [value for value in values if len(value) >= _SHORTEST_SECRET_VALUE]
    return (user.partition(":")[2], query, *long)


def secrets_in_options(options: Any, is_secret: bool = False) -> Iterator[str]:
    """The passwords, keys and tokens among a filesystem's options, however they are nested."""
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from secrets_in_options(value, is_secret or _is_secret(name))
    elif isinstance(options, list | tuple):
        for value in options:
            yield from secrets_in_options(value, is_secret)
    elif is_secret and isinstance(options, str):
        yield options


def unsigned(query: str) -> list[str]:
    """The parameters that may choose the object. An unknown kind of signature is among them.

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


# Which failures of a request are worth another attempt, and the error once none is left.

RETRY_SECONDS = (0.1, 0.4, 1.6, 4.0)  # the waits between attempts
_LONGEST_WAIT_SECONDS = 60  # that a server can ask for
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)
_REMEDIES: dict[int | None, str] = {
    HTTPStatus.UNAUTHORIZED: "Check the path and the credentials.",
    HTTPStatus.FORBIDDEN: "Check the credentials. If the URL is signed, it may have expired.",
    HTTPStatus.TOO_MANY_REQUESTS: "Lower num_workers=, or pass cache_dir=.",
}

_T = TypeVar("_T")


def retrying(
    path: str, offset: int | None, request: Callable[[], _T], secrets: Iterable[str] = ()
) -> _T:
    """The request's result, after a bounded number of attempts.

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


def described(error: BaseException, secrets: Iterable[str]) -> str:
    return " ".join(scrubbed(str(error), secrets).split())[:300] or type(error).__name__


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an exception of ours, aiohttp's, httpx's or requests'."""
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else None


def is_refusal(error: BaseException) -> bool:
    """Whether the same request would fail again."""
    if (status := status_of(error)) is not None:
        is_clients_fault = 400 <= status < 500 and status not in _PASSING
        return is_clients_fault or status == HTTPStatus.NOT_IMPLEMENTED
    return isinstance(error, PermissionError | ValueError | ImportError)


def _asked_wait(error: BaseException) -> float:
    headers = getattr(getattr(error, "response", error), "headers", None)
    asked = str(headers.get("Retry-After", "")) if isinstance(headers, Mapping) else ""
    return min(int(asked), _LONGEST_WAIT_SECONDS) if asked.isdecimal() else 0
