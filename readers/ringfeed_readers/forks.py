"""A fork has none of its parent's other threads, so it must wait for nothing that they hold."""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

_T = TypeVar("_T")
_Lock: TypeAlias = AbstractContextManager[Any]


def in_each_fork(call: Callable[[], None]) -> None:
    """Run `call` in each forked child, so that it can let go of what is its parent's."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=call)


class OwnLocks:
    """Numbered locks for the threads of one process. A fork has its own, which are all free."""

    def __init__(self, make: Callable[[], _Lock] = threading.Lock) -> None:
        self._make = make
        self._locks: dict[tuple[int, int], _Lock] = {}

    def lock(self, number: int = 0) -> _Lock:
        return self._locks.setdefault((os.getpid(), number), self._make())


class cached_property(functools.cached_property[_T]):  # noqa: TID251
    """As in Python 3.12. Before that, all instances of a class share a lock, which forks inherit.

    Two threads may both compute the value.
    """

    def __init__(self, function: Callable[[Any], _T]) -> None:
        super().__init__(function)
        self.lock = nullcontext()
