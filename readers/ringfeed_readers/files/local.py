"""The stored bytes of a local file or pipe. Every failure is a `ReadError`."""

import os
import select
import stat
import time
from contextlib import suppress
from typing import Any

from ..errors import Unavailable, read_error
from .streams import shrank
from .versions import LocalVersion, opening_failed


class LocalStream:
    """A `Stream` of a file from `start` on, of a FIFO, or of an inherited `descriptor`.

    With a `version`, the file must still be that one, and bytes appended since are left unread.
    """

    def __init__(
        self,
        path: str,
        size: int | None,
        start: int = 0,
        descriptor: int | None = None,
        version: LocalVersion | None = None,
    ) -> None:
        self._path, self._size, self._offset, self._locked = path, size, start, False
        self._end = version.size if version else None
        try:
            self._file = open(path if descriptor is None else os.dup(descriptor), "rb", 0)  # noqa: SIM115
        except OSError as error:
            raise opening_failed(error, path) from error
        try:
            if version:
                version.check(path, self._file.fileno())
            if start:
                self._file.seek(start)
        except (OSError, Unavailable) as error:
            self._file.close()
            raise read_error(error, path, "can't be opened") from None
        if size is None and descriptor is None:
            self._claim_fifo()

    @property
    def is_pipe(self) -> bool:
        return self._size is None

    def readinto(self, buffer: Any, /) -> int:
        if self._end is not None:
            buffer = memoryview(buffer).cast("B")[: max(0, self._end - self._offset)]
        try:
            while (count := self._file.readinto(buffer)) is None:  # inherited as non-blocking
                self.wait(None)
        except OSError as error:
            raise read_error(error, self._path, "can't be read", self._offset) from error
        if not count and len(buffer) and self._offset < (self._size or 0):
            raise shrank(self._path, self._size or 0, self._offset)
        self._offset += count
        return count

    def wait(self, seconds: float | None) -> bool:
        """Whether a read would return at once, after waiting this long for it."""
        poll = select.poll()
        poll.register(self._file, select.POLLIN)
        return bool(poll.poll(None if seconds is None else 1000 * seconds))

    def close(self) -> None:
        if self._locked:  # closing alone would leave the lock with any process forked since
            import fcntl

            self._locked = False
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()

    def _claim_fifo(self) -> None:
        if not stat.S_ISFIFO(os.fstat(self._file.fileno()).st_mode):
            return
        import fcntl

        with suppress(OSError):  # not every system can lock a FIFO
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                cause = "another reader has this FIFO open, and each would get a part of its bytes"
                remedy = "Give each rank and each loader a FIFO of its own."
                raise Unavailable(self._path, cause, remedy=remedy) from None
            self._locked = True


def wait_for(path: str, timeout: float) -> None:
    """Wait up to `timeout` seconds for a local file or FIFO to be created."""
    deadline = time.monotonic() + timeout
    while not os.path.exists(path):
        if time.monotonic() >= deadline:
            cause = f"did not appear within {timeout:g} s" if timeout else "does not exist"
            remedy = "Check the path, or raise file_creation_timeout=."
            raise Unavailable(path, cause, remedy=remedy)
        time.sleep(0.01)
