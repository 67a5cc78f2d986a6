"""`File`, which names one input file and opens it, and the opening of local files and pipes."""

import io
import os
import select
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ..errors import Unavailable, read_error
from .compression import Decompressed
from .fetch import GAP_BYTES, RandomAccess, RemoteStream
from .streams import RawFile, Stream, shrank
from .versions import LocalVersion, ObjectVersion, opening_failed

POLL_SECONDS = 0.01

_BUFFER_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class File:
    """A file to read. It holds nothing open, so it can be sent to a worker."""

    path: str
    size: int | None  # in stored bytes, or None for a pipe
    compression: str | None = None
    filesystem: Any = None  # a `stores.ObjectStore`, or None for a local file
    creation_timeout: float = 0
    descriptor: int | None = None  # an inherited pipe, which is read in place of `path`
    keys: tuple[tuple[str, str | None], ...] = ()  # its Hive partition's names and values
    # What the file was when it was listed. A copy has another version, and still compares equal.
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
        stored = self._open_stored(start, stop)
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
            fetcher = self.filesystem.fetcher(self.path, self.size, self.version)
            return pa.PythonFile(RandomAccess(fetcher, ranges, gap), "r")
        try:
            opened = pa.OSFile(self.path)
        except OSError as error:
            raise opening_failed(error, self.path) from error
        if isinstance(self.version, LocalVersion):
            self.version.check(self.path, opened.fileno())
        return opened

    def _open_stored(self, start: int, stop: int | None) -> Stream:
        if self.is_remote:
            fetcher = self.filesystem.fetcher(self.path, self.size, self.version)
            return RemoteStream(fetcher, start, stop)
        if isinstance(self.version, LocalVersion):
            return LocalStream(self.path, self.size, start, version=self.version)
        timeout = self.creation_timeout
        if self.descriptor is None and not appears(self.path, timeout):
            cause = f"did not appear within {timeout:g} s" if timeout else "does not exist"
            remedy = "Check the path, or raise file_creation_timeout=."
            raise Unavailable(self.path, cause, remedy=remedy)
        return LocalStream(self.path, self.size, start, self.descriptor)


class LocalStream:
    """A `Stream` of a local file from `start` on, of a FIFO, or of an inherited `descriptor`.

    Given a `version`, it refuses a file that has changed, and leaves appended bytes unread. Every
    failure is a `ReadError`.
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
        """Wait up to `seconds` for bytes, and return whether a read would now return at once."""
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


def appears(path: str, timeout: float) -> bool:
    """Wait up to `timeout` seconds for a local file or FIFO, and return whether it exists."""
    deadline = time.monotonic() + timeout
    while not os.path.exists(path):
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


@contextmanager
def locked(path: str | os.PathLike[str]) -> Iterator[int]:
    """Open or create a file, lock it against all threads and processes, and give its descriptor."""
    import fcntl

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield descriptor
        finally:  # closing alone would leave the lock with any process forked since
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)
