"""Memory for kernels to fill."""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Bytes: TypeAlias = npt.NDArray[np.uint8]


def allocate(size: int) -> Bytes:
    """Uninitialised bytes, aligned to 64. Arrow's pool keeps its pages, which spares faults."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)
