"""Types are named by the format characters of Arrow's C data interface, and "E" for bfloat16."""

import numpy as np
import numpy.typing as npt

MISSING: int
LONG: int
MISFIT: int

def stack(
    schema: object,
    array: object,
    indices: list[int],
    masked: list[bool],
    code: str,
    fill: bytes | None,
    out: npt.NDArray[np.uint8],
) -> tuple[int, int, int] | None:
    """Fill `out` from an exported batch's columns, or give (fault, place in `indices`, row)."""

def convert(value: bytes, source: str, target: str) -> bytes | None:
    """One number in another type, or None if that type can't hold it."""

def convert_all(
    values: npt.NDArray[np.uint8], source: str, target: str, out: npt.NDArray[np.uint8]
) -> int:
    """Fill `out`, and give -1. Or give the index of the first value that `target` can't hold."""

def extremes(offsets: npt.NDArray[np.int64]) -> tuple[int, int]:
    """The items in the shortest row and in the longest. Both are 0 if there is no row."""

def pad(
    offsets: npt.NDArray[np.int64],
    values: npt.NDArray[np.uint8],
    item_size: int,
    source: str,
    target: str,
    fill: bytes,
    length: int,
    kept: int,
    left: bool,
    out: npt.NDArray[np.uint8],
) -> None:
    """Write up to `kept` items of each row, of `item_size` values each, and fill it to `length`."""
