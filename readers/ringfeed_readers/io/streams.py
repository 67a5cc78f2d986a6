"""`Stream`, which every way of opening a file gives, and what streams share."""

import os
from typing import Any, Protocol

from ..errors import Unavailable

_NOTHING = memoryview(b"")

_owner: int | None = None


class Stream(Protocol):
    """Bytes in order. `readinto` may fill less than it is given, and returns 0 only at the end."""

    def readinto(self, buffer: Any, /) -> int: ...

    def close(self) -> None: ...


def read_fully(stream: Stream, buffer: Any, read_size: int | None = None) -> int:
    """Fill the buffer, at most `read_size` at a time. The count is short only at the end."""
    room, filled = memoryview(buffer), 0
    while filled < len(room):
        count = stream.readinto(room[filled:][:read_size])
        if not count:
            break
        filled += count
    return filled


class Leftover:
    """Bytes that a stream has in hand, and that no read has taken yet.

    >>> leftover, buffer = Leftover(b"abc"), bytearray(2)
    >>> leftover.move_to(buffer), buffer, len(leftover)
    (2, bytearray(b'ab'), 1)
    """

    def __init__(self, data: bytes | bytearray | memoryview = _NOTHING) -> None:
        self._data = memoryview(data)

    def __len__(self) -> int:
        return len(self._data)

    def move_to(self, buffer: Any) -> int:
        """Move as many bytes as fit into the buffer, and return their number."""
        room = memoryview(buffer).cast("B")
        count = min(len(room), len(self._data))
        room[:count] = self._data[:count]
        self._data = self._data[count:] or _NOTHING  # an empty slice would still pin the bytes
        return count


def shrank(path: str, size: int, offset: int) -> Unavailable:
    """The error for a file that has no byte at `offset`, though it had when it was listed."""
    cause = f"the file has shrunk since it was listed with {size:,} bytes"
    return Unavailable(path, cause, offset, remedy="Don't change files while they are read.")


def read_for(pid: int) -> None:
    """Make this process, a worker, read on behalf of the training process `pid`."""
    global _owner
    _owner = pid


def owner() -> int:
    """The process on whose behalf this one reads. A pipe's rows can have only one owner."""
    return os.getpid() if _owner is None else _owner
