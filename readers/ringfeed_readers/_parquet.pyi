from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import numpy.typing as npt

_T = TypeVar("_T")

def read_footer(footer: bytes, facts: npt.NDArray[np.int64]) -> bool:
    """Fill `facts[group, column]` in the order of parquet.h's `Fact`. False if it is malformed."""

class Numbers:
    def __init__(self, columns: Sequence[tuple[int, int, int, bool, bool]], rows: int) -> None:
        """Each column is its start, stop and codec, whether it is 8 bytes wide, and optional."""

    def take(
        self,
        rows: int,
        read_at: Callable[[int, int], bytes],
        decompress: Callable[[int, bytes, int], bytes],
        importer: Callable[[int], _T],
    ) -> _T | None:
        """The next rows, imported from an ArrowArray's address. None if the kernel declines."""
