from collections.abc import Sequence
from enum import Enum

import numpy as np
import numpy.typing as npt

_Bytes = npt.NDArray[np.uint8]

class Kind(Enum):
    TEXT = 0
    LARGE_TEXT = 1
    SIGNED = 2
    UNSIGNED = 3

def fill(
    columns: Sequence[tuple[Kind, _Bytes, _Bytes, _Bytes]],
    seed: int,
    buckets: int,
    out: npt.NDArray[np.int64],
) -> None:
    """A column is its offsets or 8-byte integers, its text, and which rows are null, if any."""
