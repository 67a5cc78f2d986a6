"""Pickled messages over a socket."""

import pickle
import socket
import struct
from typing import Any, NamedTuple

from .context import Task
from .pickling import Shared
from .ring import RingBlock

_LENGTH = struct.Struct("Q")
_READ_BYTES = 1 << 16


class Greeting(NamedTuple):
    """The first message to a worker."""

    job: Shared
    files: list[int]  # the arena's
    chunks: int  # the place where its ring for chunks starts
    batches: int
    chunk_segment_bytes: int
    activity: RingBlock
    pins_batches: bool  # a GPU would go on reading the old pages, so that ring gives none back


class Instructions(NamedTuple):
    """Every later message: what the worker can let go of, then a task. Only a task is answered."""

    freed: list[RingBlock]
    finished_splits: list[int]
    owed_bytes: int  # of spare pages, to the system
    number: int
    task: Task | None


class Exit(NamedTuple):
    """A worker's last message, if Python code ends it."""

    how: str


class Channel:
    """On a socket that doesn't block, nothing here does, so two full sockets can't deadlock."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unsent = bytearray()
        self._received = bytearray()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._unsent += _LENGTH.pack(len(data))
        self._unsent += data
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except ConnectionError:  # the peer is dead, which `receive` reports
            self._unsent.clear()

    def receive(self) -> list[Any] | None:
        """Read once. The messages that are now whole, or None if nothing more can come."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except (BlockingIOError, ConnectionError):
            return None
        if not data:
            return None
        buffer, messages = self._received, []
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages.append(pickle.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages
