"""`Client`: all that is asked of a store, whichever library speaks to it."""

import os
import threading
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

from ..ownership import in_each_fork
from ..versions import ObjectVersion, resized, rewritten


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
