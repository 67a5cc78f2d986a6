"""The classes and functions that a worker can't import, and so is sent by value.

Those are a script's or a notebook's, and those of a module that was loaded from a file by its path.
A batch names such a class by a token. Sent back by value, it would replace the methods of the
training process's own, at every batch.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle

_classes: WeakValueDictionary[int, type] = WeakValueDictionary()  # in the training process
_received: WeakKeyDictionary[type, int] | None = None  # in a worker


def token_of(kind: type) -> int | None:
    """None in a worker for a class that it wasn't sent."""
    if _received is not None:
        return _received.get(kind)
    _classes[id(kind)] = kind
    return id(kind)


def class_of(token: int) -> type:
    return _classes[token]


def receive(tokens: dict[type, Any]) -> None:
    global _received
    _received = WeakKeyDictionary(tokens)


class Unimportable:
    """While it is `noticing`, cloudpickle takes the modules that it has noticed by value."""

    def __init__(self) -> None:
        self._seen = set(cloudpickle.list_registry_pickle_by_value()) | {"__main__"}
        self._registered: list[Any] = []

    @contextmanager
    def noticing(self) -> Iterator[None]:
        try:
            yield
        finally:
            for module in self._registered:
                cloudpickle.unregister_pickle_by_value(module)

    def notice(self, name: Any) -> None:
        """Call it with the name of the module of each class and function."""
        if not isinstance(name, str) or name in self._seen:
            return
        self._seen.add(name)
        module = sys.modules.get(name)
        is_source = str(getattr(module, "__file__", "")).endswith(".py")
        if is_source and getattr(module, "__name__", None) == name and not _can_be_found(name):
            cloudpickle.register_pickle_by_value(module)
            self._registered.append(module)


def _can_be_found(name: str) -> bool:
    package, _, _ = name.partition(".")
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return any(finder.find_spec(package, None) is not None for finder in finders)
