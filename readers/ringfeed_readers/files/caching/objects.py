"""One version of an object in the cache, and reading a store through it."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from ...memory import Bytes
from ..versions import ObjectVersion
from .folder import PAGE_BYTES, CacheFolder, on_disk
from .segments import SEGMENT_BYTES, Segment

_OVERHEAD = 1.01  # segments' slots, with room to spare


class CachedObject:
    """The cache never fails a read: what it can't give or take is left to the store."""

    def __init__(self, folder: CacheFolder, key: str, size: int) -> None:
        self._folder, self._key, self._size = folder, key, size

    @property
    def fits(self) -> bool:
        return self._size * _OVERHEAD + 3 * PAGE_BYTES <= self._folder.limit

    def pages(self, start: int, stop: int) -> tuple[int, Bytes, slice]:
        """The pages around a range: their start, their bytes, and the part that is yet to fill."""
        start, stop = start - start % PAGE_BYTES, min(on_disk(stop), self._size)
        data = np.empty(stop - start, np.uint8)
        found = [segment.read(at, part) for segment, at, part in self._parts(start, data)]
        missing = (np.flatnonzero(~np.concatenate(found)) * PAGE_BYTES).tolist()
        if not missing:
            return start, data, slice(0, 0)
        return start, data, slice(missing[0], min(missing[-1] + PAGE_BYTES, len(data)))

    def read(self, start: int, stop: int) -> Bytes | None:
        """A range, if all of it is there."""
        origin, data, gap = self.pages(start, stop)
        return None if gap.stop else data[start - origin : stop - origin]

    def is_whole(self) -> bool:
        starts = range(0, self._size, SEGMENT_BYTES)
        return all(self.read(start, start + SEGMENT_BYTES) is not None for start in starts)

    def write(self, start: int, data: Bytes) -> None:
        """Keep whole pages."""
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
        """Keep all of the object, from pieces of any sizes."""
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

    def _parts(self, start: int, data: Bytes) -> Iterator[tuple[Segment, int, Bytes]]:
        while len(data):
            number, at = divmod(start, SEGMENT_BYTES)
            size = min(SEGMENT_BYTES, self._size - number * SEGMENT_BYTES)
            yield Segment(self._folder, f"{self._key}-{number}", size), at, data[: size - at]
            start, data = start + size - at, data[size - at :]


def cached_object(
    folder: CacheFolder | None, store: str, name: str, size: int, version: ObjectVersion
) -> CachedObject | None:
    """None without a folder, or if nothing would tell this version of the object from the next."""
    if folder is None or (version.tag is None and version.modified_ns is None):
        return None
    facts = ascii((store, name, size, version.tag or version.modified_ns))
    return CachedObject(folder, hashlib.sha256(facts.encode()).hexdigest()[:32], size)


class ThroughCache:
    """`fetch` and `check` as `Ranges` wants them, for an object that is partly in the cache.

    Fetched bytes are kept only once a check has shown them to be the listed version's. Cached
    bytes need no check, as their key holds the version.
    """

    def __init__(
        self,
        find: Callable[[], CachedObject | None],
        fetch: Callable[[int, int], Bytes],
        check: Callable[[], None],
    ) -> None:
        self._find, self._fetch, self._check = find, fetch, check
        self._unchecked: list[tuple[int, Bytes]] = []

    def fetch(self, start: int, stop: int) -> Bytes:
        cached = self._find()
        if cached is None:
            return self._fetch(start, stop)
        origin, data, gap = cached.pages(start, stop)
        if gap.stop:
            data[gap] = self._fetch(origin + gap.start, origin + gap.stop)
            self._unchecked.append((origin + gap.start, data[gap]))
        return data[start - origin : stop - origin]

    def check(self) -> None:
        """One thread at a time."""
        cached, arrived = self._find(), self._unchecked[:]
        if cached is None or arrived:
            self._check()
        if cached:
            del self._unchecked[: len(arrived)]
            for start, data in arrived:
                cached.write(start, data)
