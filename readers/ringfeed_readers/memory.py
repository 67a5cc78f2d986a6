"""Memory for kernels to fill, maps of files, and the arithmetic of sizes."""

import mmap
import sys
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Bytes: TypeAlias = npt.NDArray[np.uint8]

# Without it, a copy-on-write map of a file larger than memory is refused.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def allocate(size: int) -> Bytes:
    """Uninitialised bytes, aligned to 64. Arrow's pool keeps its pages, which spares faults."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


def map_file(descriptor: int) -> mmap.mmap:
    """All of an open file, copy-on-write: views of it are writable, and the file never changes."""
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
    return mmap.mmap(descriptor, 0, flags, mmap.PROT_READ | mmap.PROT_WRITE)


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up, exactly."""
    return -(-a // b)
