"""One input file, and the two ways to open it."""

import os
import time
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from .errors import ReadError


class Stream(Protocol):
    """Bytes in order. `readinto` may fill less than it is given, and returns 0 only at the end."""

    def readinto(self, buffer: Any, /) -> int: ...

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class File:
    """A file to read. It holds nothing open, so it can be sent to a worker."""

    path: str
    size: int | None  # as stored; None for a pipe
    compression: str | None = None
    filesystem: Any = None  # None for a local file
    creation_timeout: float = 0

    @property
    def is_pipe(self) -> bool:
        return self.size is None

    @property
    def is_remote(self) -> bool:
        return self.filesystem is not None

    @property
    def is_seekable(self) -> bool:
        return self.size is not None and self.compression is None

    def open(self, start: int = 0) -> Stream:
        """The file's bytes, decompressed. Only a seekable file can start past 0."""
        wait_for(self.path, self.creation_timeout)
        try:
            stream = open(self.path, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise ReadError(self.path, f"can't be opened: {error.strerror}") from error
        if start:
            stream.seek(start)
        return stream

    def open_random(self) -> pa.NativeFile:
        """Random access to a seekable file."""
        try:
            return pa.OSFile(self.path)
        except OSError as error:
            raise ReadError(self.path, f"can't be opened: {error}") from error


def wait_for(path: str, timeout: float) -> None:
    """Wait up to `timeout` seconds for a local file or FIFO to be created."""
    deadline = time.monotonic() + timeout
    while not os.path.exists(path):
        if time.monotonic() >= deadline:
            cause = f"did not appear within {timeout:g} s" if timeout else "does not exist"
            raise ReadError(path, cause, remedy="Check the path, or raise file_creation_timeout=.")
        time.sleep(0.01)
