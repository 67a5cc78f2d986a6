"""Requests for the ranges of one object, and the proof that their bytes are the listed version's.

A filesystem's ranged read can't be tied to a version. But if a lookup that began after some bytes
arrived still finds the listed version, they are that version's. So bytes are used only after such
a lookup, and one lookup serves all that arrived before it.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import count

from ...errors import Unavailable
from ...memory import Bytes

PIECE_BYTES = 2 << 20

_IN_FLIGHT = 32  # requests in a process
_moments = count(1)  # which order arrivals and lookups, as a clock could only roughly


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """Keyed by process, because a fork has none of its parent's threads."""
    return ThreadPoolExecutor(_IN_FLIGHT, "ringfeed-fetch")


class Ranges:
    """An open object. `fetch` gives a range of it, and `check` raises if it has changed."""

    def __init__(
        self, path: str, size: int, fetch: Callable[[int, int], Bytes], check: Callable[[], None]
    ) -> None:
        self.path, self.size, self._fetch, self._check = path, size, fetch, check
        self._running: set[int] = set()
        self._checked_at = 0
        self._checking = threading.Lock()

    def request(self, start: int, stop: int, receive: Callable[[Bytes], None]) -> Future[int]:
        """Fetch a range in the background. What `receive` gets may be used after `wait`."""
        try:
            return _threads(os.getpid()).submit(self._run, start, stop, receive)
        except RuntimeError as error:  # no thread could be started
            raise Unavailable(self.path, f"can't be fetched: {error}", start) from error

    def wait(self, requests: list[Future[int]]) -> None:
        """Return once these have arrived, and are known to be of the listed version."""
        self._confirm(max((request.result() for request in requests), default=0))

    def _run(self, start: int, stop: int, receive: Callable[[Bytes], None]) -> int:
        began = next(_moments)
        self._running.add(began)
        try:
            receive(self._fetch(start, stop))
        finally:
            self._running.remove(began)
        arrived = next(_moments)
        if not self._running:  # the last of a burst looks up for all, so the reader needn't wait
            self._confirm(arrived)
        return arrived

    def _confirm(self, arrived: int) -> None:
        if self._checked_at >= arrived:
            return
        with self._checking:
            if self._checked_at < arrived:
                began = next(_moments)
                self._check()
                self._checked_at = began
