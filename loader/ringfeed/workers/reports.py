"""What some work has to tell the training loop: counts, warnings and errors.

They are queued by whichever thread learns of them, and take effect only on the loop's, when it asks
for that work's results. So work that is thrown away has told nothing.
"""

import warnings
from collections import deque
from collections.abc import Callable
from functools import partial

from .counters import Counters


class Reports:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self.waiting: deque[Callable[[], None]] = deque()
        self.failed = False  # the work can't go on
        self.is_closed = False  # the work has ended

    def count(self, **amounts: float) -> None:
        """Add to the counters of those names."""
        self.waiting.append(partial(self._counters.add, amounts))

    def count_task(self, seconds: list[float]) -> None:
        self.waiting.append(partial(self._counters.add_task, seconds))

    def warn(self, text: str, category: type[Warning] = UserWarning, once: str = "") -> None:
        """A loader gives one warning at most with the topic `once`."""
        self.waiting.append(partial(self._warn, text, category, once))

    def fail(self, error: BaseException) -> None:
        self.failed = True
        self.waiting.append(partial(_raise, error))

    def close(self) -> None:
        self.is_closed = True

    def surface(self) -> None:
        """Only the training loop's thread may call this."""
        while self.waiting:
            self.waiting.popleft()()

    def _warn(self, text: str, category: type[Warning], once: str) -> None:
        if once in self._counters.warned:
            return
        if once:
            self._counters.warned.add(once)
        warnings.warn(text, category, stacklevel=2)


def _raise(error: BaseException) -> None:
    raise error
