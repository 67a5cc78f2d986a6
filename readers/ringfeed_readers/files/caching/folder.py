"""The cache's folder: its limit, the count of its bytes, and eviction.

Files grow and go only under one lock, which the kernel frees when its holder dies. The count rises
before a file grows and falls after one goes, so a kill can only leave it too high, and the next
search for files to evict counts again.
"""

import heapq
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ...errors import Unavailable
from ...memory import ceil_div

PAGE_BYTES = 4 << 10  # a file takes a whole number of these

_SUBFOLDER = "ringfeed-1"  # a new layout takes a new name
_LEDGER = "usage"
_SEGMENT = re.compile(r"[0-9a-f]{32}-\d+")
_SHARE_OF_DISK = 0.8
_CANDIDATES = 4096  # that one search remembers


class _Candidate(NamedTuple):
    used_ns: int
    path: str


@dataclass(frozen=True)
class CacheFolder:
    path: str
    limit: int

    @classmethod
    def open(cls, folder: str | os.PathLike[str], limit: int | None) -> "CacheFolder":
        """Make the folder, and bring it within the limit. None is most of the room on its disk."""
        path = os.path.join(os.path.abspath(os.path.expanduser(folder)), _SUBFOLDER)
        try:
            if limit is None:
                with cls(path, 0).ledger() as ledger:
                    limit = int((shutil.disk_usage(path).free + ledger.used) * _SHARE_OF_DISK)
            with cls(path, limit).ledger() as ledger:
                ledger.reserve(0)
        except OSError as error:
            cause = f"can't be used as cache_dir: {error.strerror}"
            remedy = "Name a folder on a local disk that you can write to."
            raise Unavailable(os.fspath(folder), cause, remedy=remedy) from error
        return cls(path, limit)

    @contextmanager
    def ledger(self) -> Iterator["Ledger"]:
        """The sole right to change the folder's files."""
        with self.locked(_LEDGER) as descriptor:
            yield Ledger(self, descriptor)

    @contextmanager
    def locked(self, name: str) -> Iterator[int]:
        """A file of the folder, held against all other threads and processes."""
        import fcntl

        os.makedirs(self.path, exist_ok=True)  # the user may delete it at any time
        descriptor = os.open(os.path.join(self.path, name), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            try:
                yield descriptor
            finally:  # closing alone would leave the lock with any process forked since
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        finally:
            os.close(descriptor)


class Ledger:
    """The count of a folder's bytes, while its lock is held."""

    def __init__(self, folder: CacheFolder, descriptor: int) -> None:
        self._folder, self._descriptor = folder, descriptor
        self._candidates = _candidates(os.getpid(), folder.path)
        stored = os.pread(descriptor, 8, 0)
        self.used = int.from_bytes(stored, "little")
        if len(stored) < 8:
            self._search(None)

    def reserve(self, count: int, sparing: str | None = None) -> bool:
        """Whether `count` more bytes fit, once the files that were used longest ago have gone."""
        limit = self._folder.limit
        if count and count + PAGE_BYTES > limit:
            return False
        while self.used + count > limit:
            if self._candidates:
                self._evict(self._candidates.pop(), sparing)
                continue
            self._search(sparing)
            if not self._candidates:
                break
        fits = self.used + count <= limit
        if fits:
            self.used += count
        os.pwrite(self._descriptor, self.used.to_bytes(8, "little"), 0)
        return fits

    def _evict(self, candidate: _Candidate, sparing: str | None) -> None:
        with suppress(FileNotFoundError):
            status = os.stat(candidate.path)
            if status.st_mtime_ns == candidate.used_ns and candidate.path != sparing:
                os.unlink(candidate.path)
                self.used = max(PAGE_BYTES, self.used - on_disk(status.st_size))

    def _search(self, sparing: str | None) -> None:
        """Count the bytes again, and note the files that were used longest ago."""
        self.used, found = PAGE_BYTES, []
        with os.scandir(self._folder.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if _SEGMENT.fullmatch(entry.name):
                        status = entry.stat()
                        self.used += on_disk(status.st_size)
                        if entry.path != sparing:
                            found.append(_Candidate(status.st_mtime_ns, entry.path))
        self._candidates[:] = reversed(heapq.nsmallest(_CANDIDATES, found))


@cache
def _candidates(pid: int, folder: str) -> list[_Candidate]:
    """What this process will evict next is last."""
    return []


def on_disk(size: int) -> int:
    return ceil_div(size, PAGE_BYTES) * PAGE_BYTES
