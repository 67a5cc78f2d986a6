"""`Spool`: a temporary file with no name, for what is downloaded or unpacked once."""

import errno
import os
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..errors import Unavailable
from ..forks import OwnLocks
from ..memory import Bytes
from .file import POLL_SECONDS

_SpoolAddress = tuple[str, int, int]  # a path that other processes can open, a device and an inode
_TOKEN_BYTES = 16  # a spool starts with a random token, by which other processes know it

_spools: "weakref.WeakValueDictionary[bytes, Spool]" = weakref.WeakValueDictionary()


class NoRoom(Unavailable):
    """The temporary folder can't take what has to be written there."""


class Spool:
    """A temporary file, which the workers share with the process that listed.

    Each object has a region: a byte that tells its state, and then room for its bytes. The file is
    sparse, and has no name, so nothing is left of it however the processes end. A process that
    can't reach the file, such as one on another host, makes its own.
    """

    def __init__(self, token: bytes | None = None, address: _SpoolAddress | None = None) -> None:
        self._token, self._address = token or uuid.uuid4().bytes, address
        self._descriptor: int | None = None
        self._end = _TOKEN_BYTES
        self._opening, self._growing = OwnLocks(), OwnLocks()
        _spools[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _received_spool, (self._token, self._address)

    def reserve(self, size: int) -> int:
        """Set a region aside, and return its start. Only the listing process may call this."""
        with self._growing.lock():
            region, self._end = self._end, self._end + 1 + size
        return region

    def append(self, pieces: Iterable[bytes]) -> tuple[int, int]:
        """Store a download of an unknown size in a new region, and return its start and size."""
        with self._growing.lock():
            region = self._end
            self._end += 1
            for piece in pieces:  # the room that a broken download has soiled is never used again
                self._end += len(piece)
                self._write(piece, self._end - len(piece))
            return region, self._end - region - 1

    def fill(self, region: int, pieces: Iterable[bytes]) -> None:
        offset = region + 1
        for piece in pieces:
            self._write(piece, offset)
            offset += len(piece)

    def read(self, region: int, start: int, stop: int) -> bytes:
        return os.pread(self.open(), stop - start, region + 1 + start)

    def fills(self, region: int, room: Bytes) -> bool:
        """Read a region into `room`. False if this process can't reach the file that has it."""
        return os.preadv(self.open(), [room.data], region + 1) == len(room)

    def state(self, region: int) -> int:
        return int.from_bytes(os.pread(self.open(), 1, region), "little")

    def set_state(self, region: int, state: int) -> None:
        self._write(bytes([state]), region)

    @contextmanager
    def locked(self, region: int) -> Iterator[None]:
        """Keep other processes, but not other threads, out of a region.

        It polls, because the kernel takes two processes whose threads wait for a deadlock.
        """
        import fcntl

        while True:
            try:
                fcntl.lockf(self.open(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, region)
                break
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
            time.sleep(POLL_SECONDS)
        try:
            yield
        finally:
            fcntl.lockf(self.open(), fcntl.LOCK_UN, 1, region)

    def open(self) -> int:
        """The file's descriptor. Copies that are pickled after the first call share the file."""
        with self._opening.lock():
            if self._descriptor is None:
                shared = self._open_shared()
                self._descriptor = self._create() if shared is None else shared
                weakref.finalize(self, os.close, self._descriptor).atexit = False
            return self._descriptor

    def _open_shared(self) -> int | None:
        if self._address is None:
            return None
        path, device, inode = self._address
        with suppress(OSError):
            status = os.stat(path)
            if (status.st_dev, status.st_ino) == (device, inode):
                descriptor = os.open(path, os.O_RDWR)
                if os.pread(descriptor, _TOKEN_BYTES, 0) == self._token:
                    return descriptor
                os.close(descriptor)
        return None

    def _create(self) -> int:
        with _writing(), tempfile.TemporaryFile(buffering=0) as file:
            file.write(self._token)
            descriptor = os.dup(file.fileno())
        status = os.fstat(descriptor)
        self._address = f"/proc/{os.getpid()}/fd/{descriptor}", status.st_dev, status.st_ino
        return descriptor

    def _write(self, data: bytes, offset: int) -> None:
        descriptor, done = self.open(), 0
        with _writing():
            while done < len(data):
                done += os.pwrite(descriptor, memoryview(data)[done:], offset + done)


def _received_spool(token: bytes, address: _SpoolAddress | None) -> Spool:
    return _spools.get(token) or Spool(token, address)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"can't hold a download from a server without ranges: {error.strerror}"
        remedy = "Set TMPDIR to a folder with room, or pass cache_dir=."
        raise NoRoom(tempfile.gettempdir(), cause, remedy=remedy) from None
