import enum
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from .memory import Bytes

MAX_HEADER_BYTES: int

class Stop(enum.Enum):
    FINE = 0
    CUT = 1
    BAD_HEADER = 2
    LONG_HEADER = 3
    TOO_LONG = 4
    NO_END = 5
    AFTER_END = 6

def cut(
    data: Bytes, target: int, final: bool, limit: int, concatenated: bool, stem: bool, /
) -> tuple[int, Stop]:
    """The end of whole samples, as a `frames.Cut` gives it, and what is wrong after it."""

def starts(frame: Bytes, stem: bool, /) -> bytes:
    """As int64, where each sample starts."""

class Keys:
    """The keys that one archive has had so far."""

    def __init__(self, fields: Sequence[str], stem: bool, /) -> None: ...
    def add(self, frame: Bytes, /) -> tuple[int, bytes, bool]:
        """The offset (or -1) and key of a sample seen before, and whether any lacks a field."""

class Columns:
    """Where the values of a frame's samples lie."""

    def __init__(self, frame: Bytes, stem: bool) -> None: ...
    @property
    def rows(self) -> int: ...
    def faults(self) -> list[tuple[str, int, bytes, bytes]]:
        """The cause, offset, key and field for each sample that is left out."""

    def links(self) -> list[tuple[str, int, bytes, bytes]]:
        """The same for each link that is named like a field, which is "hard" or "symbolic"."""

    def sizes(self) -> dict[str, int]:
        """The bytes in each column that has a value."""

    def fill(
        self, name: str, validity: Bytes, offsets: npt.NDArray[np.int64], values: Bytes
    ) -> int:
        """Fill the buffers of a large_binary array, and count its nulls."""
