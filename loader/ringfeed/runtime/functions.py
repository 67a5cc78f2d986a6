"""Calling users' functions, with every source of randomness seeded."""

import inspect
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from ringfeed_readers.io.streams import in_each_fork

_keeps_generators = ContextVar("keeps_generators", default=False)
_generators_in_use = threading.RLock()  # a user's function may itself run a loader


def _renew_lock() -> None:
    """Replace the lock in a fork, which lacks the thread that may be holding it."""
    global _generators_in_use
    _generators_in_use = threading.RLock()


in_each_fork(_renew_lock)


def takes_rng(function: Callable[..., Any]) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # some built-ins have no signature
        return False


class UserFunction:
    """A function, or a class (or `partial` of one) that is built once per process."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"Expected a function or a class, not {function!r}.")
        self.function = function
        self._bare = function.func if isinstance(function, partial) else function
        is_class = inspect.isclass(self._bare)
        self.takes_rng = takes_rng(self._bare.__call__ if is_class else function)  # type: ignore[operator]
        self._built = None if is_class else function

    @property
    def name(self) -> str:
        """The function's name. A saved state holds it, so it is the same in every run."""
        return str(getattr(self._bare, "__name__", type(self._bare).__name__))

    def __reduce__(self) -> tuple[Any, ...]:
        return UserFunction, (self.function,)

    def __call__(self, batch: Any, seed: int) -> Any:
        """Call the function with Python's, NumPy's and torch's global generators seeded."""
        if self._built is None:
            self._built = call_seeded(0, self.function)  # every worker builds the same object
        built = self._built
        if self.takes_rng:
            return call_seeded(seed, lambda: built(batch, rng=np.random.default_rng([seed, 1])))
        return call_seeded(seed, lambda: built(batch))


def call_seeded(seed: int, call: Callable[[], Any]) -> Any:
    """Seed the global generators, and call a user's code, which may draw from them."""
    if not _keeps_generators.get():
        return _seeded(seed, call)
    with _generators_in_use, _generators_restored():
        return _seeded(seed, call)


def _seeded(seed: int, call: Callable[[], Any]) -> Any:
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.default_generator.manual_seed(seed)
        return call()
    result = call()
    # A call that imported torch and drew from it did so unseeded, so it is made again.
    torch = sys.modules.get("torch")
    if torch is not None:
        untouched = torch.Generator().manual_seed(torch.initial_seed()).get_state()
        if not torch.equal(untouched, torch.get_rng_state()):
            return _seeded(seed, call)
    return result


@contextmanager
def generators_kept() -> Iterator[None]:
    """Protect the global generators of the training process, which all its threads share.

    Each `call_seeded` in this context has them to itself, and restores them afterwards.
    Only the calls take turns, so that a thread that waits for a file holds up no other.
    """
    token = _keeps_generators.set(True)
    try:
        yield
    finally:
        _keeps_generators.reset(token)


@contextmanager
def _generators_restored() -> Iterator[None]:
    torch = sys.modules.get("torch")
    python, numpy = random.getstate(), np.random.get_state()
    torch_state = torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if torch is not None:
            torch.set_rng_state(torch_state)
