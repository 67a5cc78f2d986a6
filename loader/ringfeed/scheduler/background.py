"""The thread that keeps the workers busy while the training step runs.

It acts only while the loop is away. A loop that takes batch after batch serves the workers itself,
as a second thread would only fight it for the GIL. With no task under way, the thread sleeps until
it is woken, so an idle loader takes no CPU.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from .rhythm import Rhythm

_SHORTEST_NAP = 0.001
_LONGEST_NAP = 0.016
_WAIT_SECONDS = 0.005  # for a worker, after which the loop may have made room for another task


class Background:
    def __init__(
        self, rhythm: Rhythm, serve: Callable[[], bool | None], wait: Callable[[float], None]
    ) -> None:
        """`serve` says whether tasks are under way, or None if the loop's thread is serving."""
        self._rhythm, self._serve, self._wait = rhythm, serve, wait
        self._calls: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe in a finalizer
        self._stops: SimpleQueue[None] = SimpleQueue()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="ringfeed-scheduler", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        if self._calls.empty():
            self._calls.put(None)

    def stop(self) -> None:
        self._is_stopped = True
        self._stops.put(None)
        self.wake()

    def join(self) -> None:
        if self._thread is not threading.current_thread():  # a collection may run on any thread
            self._thread.join()

    def _run(self) -> None:
        nap = _SHORTEST_NAP
        while not self._is_stopped:
            while not self._calls.empty():
                self._calls.get()
            has_tasks = self._serve() if self._rhythm.is_stepping else None
            if has_tasks is None:
                with suppress(Empty):
                    self._stops.get(timeout=nap)
                nap = min(2 * nap, _LONGEST_NAP)
                continue
            nap = _SHORTEST_NAP
            if has_tasks:
                self._wait(_WAIT_SECONDS)
            elif not self._is_stopped:
                self._calls.get()
