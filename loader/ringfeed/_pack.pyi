from typing import TypeAlias

import numpy as np
import numpy.typing as npt

_Numbers: TypeAlias = npt.NDArray[np.int64]
_Bytes: TypeAlias = npt.NDArray[np.uint8]

def place(sizes: _Numbers, length: int, seed: int, places: _Numbers) -> list[int]:
    """Fill `places` with where each whole document starts, and give the tokens in each row.

    A seed other than 0 changes which documents share a row, but never the number of rows.
    """

class Writer:
    """Rows in which document `i` has `sizes[i]` slots from `places[i]` on."""

    def __init__(self, places: _Numbers, sizes: _Numbers, used: _Numbers, length: int) -> None: ...
    def values(
        self, starts: _Numbers, stops: _Numbers, values: _Bytes, eos: bytes, pad: bytes, out: _Bytes
    ) -> None:
        """Each document is cut to its slots, or followed by `eos` to fill them."""

    def positions(self, out: _Bytes) -> None:
        """As int64."""

    def mask(self, out: _Bytes) -> None:
        """As int64."""
