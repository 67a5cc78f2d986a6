"""Calling users' functions, with every source of randomness seeded."""

import inspect
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from ringfeed_readers.forks import OwnLocks

_TRIALS = 8  # the most calls that a process adds, to learn whether a function's draws matter
_OTHER_SEED = 0x9E3779B97F4A7C15  # it changes both halves of a seed, as NumPy gets only one

_keeps_generators = ContextVar("keeps_generators", default=False)
_checks_draws = ContextVar("checks_draws", default=False)
_generators_in_use = OwnLocks(threading.RLock)  # a user's function may itself run a loader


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
        self.draws = False  # it was seen to give what the global generators decide
        self._trials = _TRIALS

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
        if _checks_draws.get() and self._trials and not self.draws:
            return self._checked(lambda: built(batch), seed)
        return call_seeded(seed, lambda: built(batch))

    def _checked(self, call: Callable[[], Any], seed: int) -> Any:
        """Call it, and if it draws, call it again under other seeds.

        A draw alone proves nothing. The function may have seeded the generator itself, or built a
        model whose random weights it then replaced.
        """
        result, drew = call_seeded(seed, partial(_with_draws, call))
        while drew and self._trials and not self.draws:
            self._trials -= 1
            seed = (seed + _OTHER_SEED) % (1 << 64)
            other, drew = call_seeded(seed, partial(_with_draws, call))
            self.draws = drew and not _are_alike(result, other)
        return result


def _with_draws(call: Callable[[], Any]) -> tuple[Any, bool]:
    """A call's result, and whether it moved a global generator."""
    torch = sys.modules.get("torch")

    def states() -> tuple[Any, ...]:
        torch_state = torch and torch.get_rng_state().numpy().tobytes()
        return random.getstate(), pickle.dumps(np.random.get_state()), torch_state

    before = states()
    return call(), states() != before


def _are_alike(one: Any, other: Any) -> bool:
    with suppress(Exception):  # whatever pickle makes of a user's result
        return pickle.dumps(one) == pickle.dumps(other)
    return False


def checking_draws() -> AbstractContextManager[None]:
    """In this context, a `UserFunction` finds out whether it `draws`."""
    return _switched_on(_checks_draws)


@contextmanager
def _switched_on(switch: ContextVar[bool]) -> Iterator[None]:
    token = switch.set(True)
    try:
        yield
    finally:
        switch.reset(token)


def call_seeded(seed: int, call: Callable[[], Any]) -> Any:
    """Seed the global generators, and call a user's code, which may draw from them."""
    if not _keeps_generators.get():
        return _seeded(seed, call)
    with _generators_in_use.lock(), _generators_restored():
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


def generators_kept() -> AbstractContextManager[None]:
    """Protect the global generators of the training process, which all its threads share.

    Each `call_seeded` in this context has them to itself, and restores them afterwards.
    Only the calls take turns, so that a thread that waits for a file holds up no other.
    """
    return _switched_on(_keeps_generators)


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
