"""Arrays and the memory behind them: their types, allocation, maps of files and a bounded cache."""

import mmap
import os
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeAlias, TypeVar
from weakref import WeakSet

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from .forks import OwnLocks

Bytes: TypeAlias = npt.NDArray[np.uint8]
Indices: TypeAlias = npt.NDArray[np.int64]
Mask: TypeAlias = npt.NDArray[np.bool_]
Room: TypeAlias = Callable[[int], Bytes | None]  # lends that many bytes, if it can
_V = TypeVar("_V")

TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
# The classes of lists whose rows may differ in length. A map is a `pa.ListType` of structs.
LIST_CLASSES = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)

# Without it, a copy-on-write map of a file larger than memory is refused.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

# A map holds a descriptor while any view of it lives, and one batch may view many files.
_maps: WeakSet[mmap.mmap] = WeakSet()


def allocate(size: int) -> Bytes:
    """Uninitialised bytes, aligned to 64. Arrow's pool keeps its pages, which spares faults."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


def int64_array(values: Indices) -> pa.Array:
    """Wrap the numbers' buffer, because `pa.array` would make each worker import pandas."""
    data = pa.py_buffer(np.ascontiguousarray(values, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(values), [None, data])


def map_file(descriptor: int) -> mmap.mmap:
    """All of an open file, copy-on-write: views of it are writable, and the file never changes."""
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
    pages = mmap.mmap(descriptor, 0, flags, mmap.PROT_READ | mmap.PROT_WRITE)
    _maps.add(pages)
    return pages


def view_file(file: pa.NativeFile) -> pa.Buffer:
    """All of an open file. Past `can_map` the view is read-only, and holds no descriptor."""
    if can_map(file.size()):
        return pa.py_buffer(map_file(file.fileno()))
    with pa.memory_map(f"/dev/fd/{file.fileno()}") as pages:
        return pages.read_buffer()


def can_map(size: int) -> bool:
    """Maps of files may take a quarter of the process's descriptors, and of its `ulimit -d`."""
    if len(_maps) >= os.sysconf("SC_OPEN_MAX") // 4:
        return False
    room = _private_room()
    return room is None or size + sum(map(len, _maps)) <= room


def _private_room() -> int | None:
    """A private, writable map counts as data in full, however little of it is written."""
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    return None if limit == resource.RLIM_INFINITY else limit // 4


def blank_pages(size: int) -> mmap.mmap:
    """Zeros, which take memory only where they are written to."""
    kind = mmap.MAP_PRIVATE if _private_room() is None else mmap.MAP_SHARED
    pages = mmap.mmap(-1, size, kind | _MAP_NORESERVE)
    with suppress(AttributeError, OSError):  # each small write would take a huge page
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return pages


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up, exactly."""
    return -(-a // b)


class BoundedCache(Generic[_V]):
    """The most recently used values, up to a number of them and a total weight.

    The newest value stays, whatever it weighs. Threads may share a cache, and it pickles as
    empty, so each process has its own.

    >>> cache = BoundedCache(2)
    >>> for key in "abc":
    ...     cache.put(key, key.upper())
    >>> cache.get("a"), cache.get("c")
    (None, 'C')
    """

    def __init__(self, max_values: int = sys.maxsize, max_weight: int = sys.maxsize) -> None:
        self._max_values, self._max_weight = max_values, max_weight
        self._entries: dict[Hashable, tuple[_V, int]] = {}  # the least recently used come first
        self._weight = 0
        self._locks = OwnLocks()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._max_values, self._max_weight)

    def get(self, key: Hashable) -> _V | None:
        with self._locks.lock():
            if key not in self._entries:
                return None
            value, _ = self._entries[key] = self._entries.pop(key)
            return value

    def put(self, key: Hashable, value: _V, weight: int = 0) -> None:
        entries = self._entries
        with self._locks.lock():
            _, replaced = entries.pop(key, (None, 0))
            self._weight += weight - replaced
            while entries and (self._weight > self._max_weight or len(entries) >= self._max_values):
                _, freed = entries.pop(next(iter(entries)))
                self._weight -= freed
            entries[key] = value, weight

    def pop(self, key: Hashable) -> _V | None:
        with self._locks.lock():
            if key not in self._entries:
                return None
            value, weight = self._entries.pop(key)
            self._weight -= weight
            return value
