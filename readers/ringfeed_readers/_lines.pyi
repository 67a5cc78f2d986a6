from enum import Enum

import numpy as np
import numpy.typing as npt

from .memory import Bytes

class Simd(Enum):
    """The widest instructions that a kernel may use. The processor may allow less."""

    PORTABLE = 0
    AVX2 = 1
    AVX512 = 2

class TooManyLines(ValueError):
    """`split` ran out of offsets."""

def find(data: Bytes, delimiter: int, start: int = 0) -> int:
    """The offset of the first delimiter at or past `start`, or `len(data)`."""

def ends(data: Bytes, delimiter: int) -> bytes:
    """As int64, the offset just past each delimiter."""

def last_end(data: Bytes, delimiter: int) -> int:
    """The offset just past the last delimiter, or 0."""

def find_long(data: Bytes, delimiter: int, limit: int) -> int:
    """The offset of the first line of over `limit` bytes, or `len(data)`."""

def count(data: Bytes, delimiter: int, widest: Simd = ...) -> int:
    """The number of delimiters."""

def split(
    data: Bytes,
    delimiter: int,
    strip_cr: bool,
    validate: bool,
    offsets: npt.NDArray[np.int32],
    values: Bytes,
    rows: int = 0,
    widest: Simd = ...,
) -> tuple[int, list[tuple[int, int]]]:
    """Append after `rows`. Gives the new total, and each invalid line's index and bad byte."""

def is_utf8(data: Bytes, widest: Simd = ...) -> bool:
    """Whether Python's strict decoder would take the data."""
