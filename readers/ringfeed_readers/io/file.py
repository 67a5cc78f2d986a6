"""One input file, and the ways to open it."""

import io
import os
import select
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ..errors import Unavailable, read_error
from .compression import Decompressed
from .fetch import GAP_BYTES
from .streams import RawFile, Stream, shrank
from .versions import LocalVersion, ObjectVersion, opening_failed

# The stored bytes of a local file or pipe. Every failure is a `ReadError`.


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


_BUFFER_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class File:
    """A file to read. It holds nothing open, so it can be sent to a worker."""

    path: str
    size: int | None  # as stored; None for a pipe
    compression: str | None = None
    filesystem: Any = None  # a `remote.Store`, or None for a local file
    creation_timeout: float = 0
    descriptor: int | None = None  # of an inherited pipe, which is read in place of `path`
    keys: tuple[tuple[str, str | None], ...] = ()  # its Hive partition's names and values
    # What it was when it was listed. Equal files may differ in this, as a copy's does.
    version: LocalVersion | ObjectVersion | None = field(
        default=None, compare=False, repr=False, kw_only=True
    )

    @property
    def is_pipe(self) -> bool:
        return self.size is None

    @property
    def is_remote(self) -> bool:
        return self.filesystem is not None

    @property
    def is_seekable(self) -> bool:
        return self.size is not None and self.compression is None

    def check_version(self) -> None:
        """Raise if a local file has changed since it was listed. A store checks every read."""
        if isinstance(self.version, LocalVersion):
            self.version.check(self.path)

    def open(self, start: int = 0, stop: int | None = None) -> Stream:
        """The file's bytes, decompressed. Only a seekable file can start past 0.

        `stop` is where the caller expects to stop. A store fetches past it only on demand.
        """
        stored: Stream
        if self.is_remote:
            stored = self.filesystem.open(self.path, self.size, self.version, start, stop)
        elif isinstance(self.version, LocalVersion):
            stored = LocalStream(self.path, self.size, start, version=self.version)
        else:
            if self.descriptor is None:
                wait_for(self.path, self.creation_timeout)
            stored = LocalStream(self.path, self.size, start, self.descriptor)
        if self.compression is None:
            return stored
        return Decompressed(self.path, self.compression, stored, piped=self.is_pipe)

    def open_binary(self, start: int = 0, stop: int | None = None) -> io.BufferedReader:
        r"""What `open` gives, as a standard binary file object. It can't seek.

        >>> import gzip
        >>> size = (tmp_path / "a.gz").write_bytes(gzip.compress(b"one\ntwo\n"))
        >>> with File(str(tmp_path / "a.gz"), size, "gzip").open_binary() as file:
        ...     file.readlines()
        [b'one\n', b'two\n']
        """
        return io.BufferedReader(RawFile(self.open(start, stop)), _BUFFER_BYTES)

    def open_random(
        self, ranges: Iterable[tuple[int, int]] = (), gap: int = GAP_BYTES
    ) -> pa.NativeFile:
        """Random access to a seekable file. A store fetches `ranges` at once, and holds them.

        Ranges that are up to `gap` bytes apart take one request.
        """
        if self.is_remote:
            return self.filesystem.open_random(self.path, self.size, self.version, ranges, gap)
        try:
            opened = pa.OSFile(self.path)
        except OSError as error:
            raise opening_failed(error, self.path) from error
        if isinstance(self.version, LocalVersion):
            self.version.check(self.path, opened.fileno())
        return opened
