"""Which failures of a request are worth another attempt, and the error once none is left."""

import time
from collections.abc import Callable, Iterable, Mapping
from http import HTTPStatus
from typing import TypeVar

from ...errors import ReadError, Unavailable
from .secrets import scrubbed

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
