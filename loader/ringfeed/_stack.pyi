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

def pad(
    offsets: npt.NDArray[np.int64],
    values: npt.NDArray[np.uint8],
    item_size: int,
    blank: bytes,
    out: npt.NDArray[np.uint8],
) -> None:
    """Write each row's items over a copy of `blank`. A longer row is cut."""
