from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

_T = TypeVar("_T")
# A descriptor and the size of the smallest page to map, or what reads a count at an offset.
_Source = tuple[int, int] | Callable[[int, int], Any]
# It is given a codec, a page, and room for a byte more than the page should inflate to. It returns
# the page's bytes, which needn't be in that room, and must keep neither view.
_Decompress = Callable[[int, memoryview, memoryview], Any]

def read_footer(
    footer: bytes, selected: npt.NDArray[np.int64], chunks: npt.NDArray[np.int64]
) -> list[tuple[int, int, int, int, int, bool]] | None:
    """Fill `chunks[group, column]`, and return each row group's sizes. None if it is malformed.

    The members are those of parquet_sizes.h's `SelectedLeaf`, `StoredChunk` and `GroupSizes`.
    """

class Kind(Enum):
    LEAF = 0
    STRUCT = 1
    LIST = 2
    LARGE_LIST = 3
    FIXED_LIST = 4
    NULLS = 5

class Content(Enum):
    NUMBERS = 0
    BOOLEANS = 1
    BYTES = 2
    TEXT = 3
    DECIMALS = 4
    BIG_ENDIAN_DECIMALS = 5
    INT96 = 6
    WORDS = 7

MOST_LISTS: int

def can_convert(content: Content, stored: int, width: int, /) -> bool:
    """Whether values of `stored` bytes can become Arrow's of `width`."""

class Columns:
    def __init__(
        self,
        nodes: Sequence[tuple[Kind, int, int]],
        leaves: Sequence[tuple[int, int, Content, int, tuple[int, ...]]],
        stored: npt.NDArray[np.int64],
        rows: Sequence[int],
    ) -> None:
        """Read row groups of these `rows` as one.

        `stored[group, leaf]` is a column's entry in the `chunks` that `read_footer` filled.
        """

    def take(
        self,
        rows: int,
        source: _Source,
        decompress: _Decompress,
        importer: Callable[[int], _T],
        room: npt.NDArray[np.uint8] | None = None,
    ) -> _T | None:
        """The next rows, imported from an ArrowArray's address. None if the kernel declines.

        Their buffers lie in `room`, as far as they fit. Nothing keeps that memory alive.
        """

    def find_starts(
        self,
        largest: int,
        source: _Source,
        decompress: _Decompress,
    ) -> list[list[tuple[int, int, int, int]]]:
        """Each leaf's pages that start a row, as parquet_leaf.h's `PageStart`.

        The list is empty if the kernel declines, as it does for a page of over `largest` bytes.
        """

    def enter(
        self,
        row: int,
        starts: Sequence[Sequence[int]],
        source: _Source,
        decompress: _Decompress,
    ) -> None:
        """Move to a row, given each leaf's start at or before it. A failure shows in `take`."""
