from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from .memory import Bytes

_T = TypeVar("_T")
_Fault: TypeAlias = tuple[str, int, int, int]  # cause, offset, column, what was found

LIST: int
LARGE_LIST: int
MAX_BATCH_BYTES: int

def crc32c(data: Bytes | bytes, portable: bool = False) -> int: ...
def cut(data: Bytes, target: int, limit: int, /) -> tuple[int, bool, bool]:
    """The end of whole records, and whether the next has a bad header, or is too long."""

def starts(frame: Bytes, /) -> bytes:
    """As int64, where each record starts."""

def count(frame: Bytes, /) -> int: ...
def records(frame: Bytes, /) -> list[bytes | int]:
    """Each payload or, where its CRC is wrong, the record's offset."""

def copy_payloads(
    frame: Bytes, offsets: npt.NDArray[np.int64], values: Bytes
) -> tuple[int, list[int]]:
    """The number of payloads copied, and the offsets of records whose CRC is wrong."""

def survey(
    frame: Bytes, sequences: bool, /
) -> tuple[list[tuple[int, str, list[int]]], list[_Fault], int]:
    """(part, key, first offset by kind) for each key; faults; the first foreign record, or -1."""

class Plan:
    def __init__(
        self,
        columns: Sequence[tuple[int, bool, bool, Sequence[int]]],
        context: Mapping[str, int],
        feature_lists: Mapping[str, int] | None,
    ) -> None: ...
    def decode(
        self, frame: Bytes, importer: Callable[[int], _T], /
    ) -> tuple[_T, list[_Fault], list[str]]:
        """What `importer` makes of an ArrowArray's address; faults; keys with no column."""
