"""Memory for kernels to fill, maps of files, and the arithmetic of sizes."""

import mmap
import os
import sys
from contextlib import suppress
from typing import TypeAlias
from weakref import WeakSet

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Bytes: TypeAlias = npt.NDArray[np.uint8]

# Without it, a copy-on-write map of a file larger than memory is refused.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

# A map holds a descriptor while any view of it lives, and one batch may view many files.
_maps: WeakSet[mmap.mmap] = WeakSet()


def allocate(size: int) -> Bytes:
    """Uninitialised bytes, aligned to 64. Arrow's pool keeps its pages, which spares faults."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


def map_file(descriptor: int) -> mmap.mmap:
    """All of an open file, copy-on-write: views of it are writable, and the file never changes."""
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
    pages = mmap.mmap(descriptor, 0, flags, mmap.PROT_READ | mmap.PROT_WRITE)
    _maps.add(pages)
    return pages


def can_map() -> bool:
    """False while maps of files hold a quarter of the descriptors that the process may have."""
    return len(_maps) < os.sysconf("SC_OPEN_MAX") // 4


def blank_pages(size: int) -> mmap.mmap:
    """Zeros, which take memory only where they are written to."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    with suppress(AttributeError, OSError):  # each small write would take a huge page
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return pages


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up, exactly."""
    return -(-a // b)
