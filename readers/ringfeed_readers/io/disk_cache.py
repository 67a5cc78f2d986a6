"""`cache_dir=`: the bytes that were fetched from stores, kept in a folder of a bounded size.

An object is cached page by page, in a file for each segment of it. Eviction removes whole files.
"""

import hashlib
import heapq
import os
import re
import shutil
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from ..errors import Unavailable
from ..memory import Bytes, ceil_div
from .file import locked
from .versions import ObjectVersion

PAGE_BYTES = 4 << 10  # the unit of caching, and of the room that a file takes on disk

_SUBFOLDER = "ringfeed-1"  # a new layout takes a new name
_LEDGER = "usage"
_SEGMENT_NAME = re.compile(r"[0-9a-f]{32}-\d+")
_SEGMENT_BYTES = 8 << 20
_SLOT = np.dtype([("place", "<u4"), ("checksum", "<u4")])  # place 0 is a page that isn't there
_OVERHEAD = 1.01  # allows for the segments' slots, with room to spare
_SHARE_OF_DISK = 0.8
_CANDIDATES = 4096  # how many files one search notes for eviction

# For each folder, the time of use and the path of the files to evict, with the oldest at the end.
_candidates: dict[str, list[tuple[int, str]]] = {}


@dataclass(frozen=True)
class DiskCache:
    """The folder of a `cache_dir=`, and the most bytes that it may hold."""

    path: str
    limit: int

    @classmethod
    def open(cls, folder: str | os.PathLike[str], limit: int | None) -> "DiskCache":
        """Make the folder, and bring it within `limit`, which defaults to most of the free room."""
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
    def ledger(self) -> Iterator["_CacheLedger"]:
        """Take the lock under which alone the folder's files may grow or go."""
        with self.locked(_LEDGER) as descriptor:
            yield _CacheLedger(self, descriptor)

    def locked(self, name: str) -> AbstractContextManager[int]:
        os.makedirs(self.path, exist_ok=True)  # the user may delete the folder at any time
        return locked(os.path.join(self.path, name))


class CachedObject:
    """One version of an object in the cache.

    The cache never fails a read: what it can't give or keep is left to the store.
    """

    def __init__(self, folder: DiskCache, key: str, size: int) -> None:
        self._folder, self._key, self._size = folder, key, size

    @property
    def fits(self) -> bool:
        return self._size * _OVERHEAD + 3 * PAGE_BYTES <= self._folder.limit

    def pages(self, start: int, stop: int) -> tuple[int, Bytes, slice]:
        """Read the pages that cover a range.

        The result is their offset, their bytes, and the slice of those bytes that is still to be
        fetched.
        """
        start, stop = start - start % PAGE_BYTES, min(_on_disk(stop), self._size)
        data = np.empty(stop - start, np.uint8)
        found = [segment.read(at, part) for segment, at, part in self._parts(start, data)]
        missing = (np.flatnonzero(~np.concatenate(found)) * PAGE_BYTES).tolist()
        if not missing:
            return start, data, slice(0, 0)
        return start, data, slice(missing[0], min(missing[-1] + PAGE_BYTES, len(data)))

    def read(self, start: int, stop: int) -> Bytes | None:
        """The bytes of a range, or None unless all of them are cached."""
        origin, data, gap = self.pages(start, stop)
        return None if gap.stop else data[start - origin : stop - origin]

    def is_whole(self) -> bool:
        starts = range(0, self._size, _SEGMENT_BYTES)
        return all(self.read(start, start + _SEGMENT_BYTES) is not None for start in starts)

    def write(self, start: int, data: Bytes) -> None:
        """Keep `data`, which must be whole pages."""
        try:
            for segment, at, part in self._parts(start, data):
                segment.write(at, part)
        except OSError as error:
            warnings.warn(
                f"The cache in {self._folder.path!r} can't be written to: {error.strerror}. "
                "What it lacks will be fetched each time. Free some room, or lower cache_bytes=.",
                stacklevel=1,
            )

    def fill(self, pieces: Iterable[bytes]) -> None:
        """Keep the whole object, which comes in pieces of any sizes."""
        start, rest = 0, b""
        for piece in pieces:
            rest += piece
            whole = len(rest) - len(rest) % PAGE_BYTES
            self.write(start, np.frombuffer(rest, np.uint8, whole))
            start, rest = start + whole, rest[whole:]
        self.write(start, np.frombuffer(rest, np.uint8))

    @contextmanager
    def downloading(self) -> Iterator[None]:
        """Wait for any other process that is downloading the object whole."""
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(self._folder.locked(f"download-{self._key[:2]}"))
            yield

    def _parts(self, start: int, data: Bytes) -> Iterator[tuple["_SegmentFile", int, Bytes]]:
        while len(data):
            number, at = divmod(start, _SEGMENT_BYTES)
            size = min(_SEGMENT_BYTES, self._size - number * _SEGMENT_BYTES)
            yield _SegmentFile(self._folder, f"{self._key}-{number}", size), at, data[: size - at]
            start, data = start + size - at, data[size - at :]


def cached_object(
    folder: DiskCache | None, store: str, name: str, size: int, version: ObjectVersion
) -> CachedObject | None:
    """An object's place in the cache, or None if there is no cache or the object has no version."""
    if folder is None or (version.tag is None and version.modified_ns is None):
        return None
    facts = ascii((store, name, size, version.tag or version.modified_ns))
    return CachedObject(folder, hashlib.sha256(facts.encode()).hexdigest()[:32], size)


class _CacheLedger:
    """The count of a folder's bytes, while its lock is held.

    The kernel frees the lock when its holder dies. The count rises before a file grows and falls
    after one goes, so a kill can only leave it too high, and the next search counts again.
    """

    def __init__(self, folder: DiskCache, descriptor: int) -> None:
        self._folder, self._descriptor = folder, descriptor
        self._candidates = _candidates.setdefault(folder.path, [])
        stored = os.pread(descriptor, 8, 0)
        self.used = int.from_bytes(stored, "little")
        if len(stored) < 8:
            self._search(None)

    def reserve(self, count: int, sparing: str | None = None) -> bool:
        """Make room for `count` more bytes, and return whether they fit.

        The files that were used longest ago are evicted, but never the path `sparing`.
        """
        limit = self._folder.limit
        if count and count + PAGE_BYTES > limit:
            return False
        while self.used + count > limit:
            if self._candidates:
                self._evict(*self._candidates.pop(), sparing)
                continue
            self._search(sparing)
            if not self._candidates:
                break
        fits = self.used + count <= limit
        if fits:
            self.used += count
        os.pwrite(self._descriptor, self.used.to_bytes(8, "little"), 0)
        return fits

    def _evict(self, used_ns: int, path: str, sparing: str | None) -> None:
        with suppress(FileNotFoundError):
            status = os.stat(path)
            if status.st_mtime_ns == used_ns and path != sparing:
                os.unlink(path)
                self.used = max(PAGE_BYTES, self.used - _on_disk(status.st_size))

    def _search(self, sparing: str | None) -> None:
        """Count the bytes again, and note the files that were used longest ago."""
        self.used, found = PAGE_BYTES, []
        with os.scandir(self._folder.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if _SEGMENT_NAME.fullmatch(entry.name):
                        status = entry.stat()
                        self.used += _on_disk(status.st_size)
                        if entry.path != sparing:
                            found.append((status.st_mtime_ns, entry.path))
        self._candidates[:] = reversed(heapq.nsmallest(_CANDIDATES, found))


def _on_disk(size: int) -> int:
    return ceil_div(size, PAGE_BYTES) * PAGE_BYTES


class _SegmentFile:
    """The file that holds the cached pages of 8 MiB of an object.

    It starts with a slot for each page: where the page lies in the file, and its checksum. Pages
    are appended in the order that they come, and never moved. A page counts only if it has its
    checksum, so a reader needs no lock, and whatever a kill or a power cut has torn is only a miss.

    The methods take whole pages. Only the object's last page may be short.
    """

    def __init__(self, folder: DiskCache, name: str, size: int) -> None:
        self._folder, self._path = folder, os.path.join(folder.path, name)
        self._slots_bytes = ceil_div(size, PAGE_BYTES) * _SLOT.itemsize

    def read(self, start: int, room: Bytes) -> npt.NDArray[np.bool_]:
        """Fill `room` with the pages that are there, and tell which those are."""
        first, found = start // PAGE_BYTES, np.zeros(ceil_div(len(room), PAGE_BYTES), bool)
        with suppress(OSError), open(self._path, "rb", 0) as file:
            slots = np.zeros(len(found), _SLOT)
            os.preadv(file.fileno(), [slots.view(np.uint8).data], first * _SLOT.itemsize)
            places, expected = slots["place"].astype(np.int64), slots["checksum"]
            for low, high in _runs(places):
                run = room[low * PAGE_BYTES : high * PAGE_BYTES]
                if os.preadv(file.fileno(), [run.data], int(places[low])) == len(run):
                    found[low:high] = expected[low:high] == _checksums(run, first + low)
            _mark_used(file.fileno())
        return found

    def write(self, start: int, data: Bytes) -> None:
        """Add the pages that aren't there, if the folder has room."""
        first = start // PAGE_BYTES
        checksums = _checksums(data, first)
        with self._folder.ledger() as ledger:
            missing = ~self.read(start, np.empty_like(data))
            for low, high in _runs(missing * np.arange(1, len(missing) + 1) * PAGE_BYTES):
                run = data[low * PAGE_BYTES : high * PAGE_BYTES]
                size = os.path.getsize(self._path) if os.path.exists(self._path) else 0
                place = max(size, self._slots_bytes)
                if not ledger.reserve(_on_disk(place + len(run)) - _on_disk(size), self._path):
                    return
                slots = np.empty(high - low, _SLOT)
                slots["place"] = place + PAGE_BYTES * np.arange(high - low)
                slots["checksum"] = checksums[low:high]
                with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
                    file.seek(place)
                    file.write(run.data)
                    file.seek((first + low) * _SLOT.itemsize)
                    file.write(slots.tobytes())
                    file.flush()
                    _mark_used(file.fileno())


def _mark_used(descriptor: int) -> None:
    """Set the time that eviction goes by. The kernel's own is too coarse to put files in order."""
    now = time.time_ns()
    with suppress(PermissionError):  # the file is another user's
        os.utime(descriptor, ns=(now, now))


def _runs(places: npt.NDArray[np.int64]) -> list[tuple[int, int]]:
    """The ranges of page numbers whose pages lie one after another in a segment's file.

    >>> _runs(np.array([0, 8, 8 + PAGE_BYTES, 99, 0]))
    [(1, 3), (3, 4)]
    """
    is_absent = places == 0
    follows = (np.diff(places) == PAGE_BYTES) & ~is_absent[:-1]
    breaks = np.flatnonzero(~(follows | (is_absent[:-1] & is_absent[1:]))) + 1
    bounds = pairwise([0, *breaks.tolist(), len(places)])
    return [(low, high) for low, high in bounds if places[low]]


def _checksums(data: Bytes, first: int) -> npt.NDArray[np.uint32]:
    """Each page's CRC. It is seeded with the page's number, so a misplaced page fails too."""
    view, starts = data.data, enumerate(range(0, len(data), PAGE_BYTES), first)
    return np.array([zlib.crc32(view[at : at + PAGE_BYTES], n) for n, at in starts], np.uint32)
