"""Numbering the data's splits, and putting them in an epoch's order. Pure arithmetic."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ringfeed_readers.memory import ceil_div
from ringfeed_readers.reader import Split

from .._gather import permute
from .rules import Rules

UNIT = 1 << 24  # one split's length on the line of positions, so that ranks can share a split
_PAGE = 256  # positions that are permuted at a time


class Shape(NamedTuple):
    size: int
    is_one_chunk: bool


class SplitTable:
    """A reader's splits, with each divisible one cut into chunks that are never listed."""

    def __init__(self, splits: Sequence[Split], chunk_bytes: int) -> None:
        self.chunk_bytes = chunk_bytes
        self._whole = [split for split in splits if not _is_empty(split)]
        cuts = [_chunks_in(split, chunk_bytes) for split in self._whole]
        self._first: list[int] = [0, *np.cumsum(cuts, dtype=np.int64).tolist()]
        self._sizes = [max(1, s.size // n) for s, n in zip(self._whole, cuts, strict=True)]

    def __len__(self) -> int:
        return self._first[-1]

    def __getitem__(self, index: int) -> Split:
        return self.join(index, index + 1)

    def whole(self, index: int) -> int:
        """The number of the reader's split that this one is cut from."""
        return bisect_right(self._first, index) - 1

    def join(self, first: int, stop: int) -> Split:
        """Neighbours that were cut from one split, as one again."""
        whole = self.whole(first)
        split, base = self._whole[whole], self._first[whole]
        cuts, length = self._first[whole + 1] - base, split.stop - split.start
        return replace(
            split,
            start=split.start + length * (first - base) // cuts,
            stop=split.start + length * (stop - base) // cuts,
            size=self._sizes[whole] * (stop - first),
            chunk_bytes=self.chunk_bytes,
        )

    def path(self, index: int) -> str:
        return self._whole[self.whole(index)].file.path

    def shape(self, index: int) -> Shape:
        whole = self.whole(index)
        return Shape(self._sizes[whole], self._whole[whole].divisible)

    def sizes(self, indices: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
        wholes = np.searchsorted(self._first, indices, side="right") - 1
        return np.array(self._sizes, np.int64)[wholes]


def _is_empty(split: Split) -> bool:
    """An indexed source's split names its first file, and has the rows of all of them."""
    has_range = split.divisible and split.start < split.stop
    return split.file.size == 0 and not has_range


def _chunks_in(split: Split, chunk_bytes: int) -> int:
    if not split.divisible:
        return 1
    return max(1, min(ceil_div(split.size, chunk_bytes), split.stop - split.start))


class SplitOrder:
    """The splits of one pass, laid along a line: the one at position `p` starts at `p * UNIT`."""

    def __init__(self, table: SplitTable, seed: int | None, rules: Rules) -> None:
        self.table, self.rules, self._seed = table, rules, seed
        self.length = len(table) * UNIT
        self._page_start = -1
        self._page: list[int] = []

    def __getitem__(self, position: int) -> int:
        """The number of the split at a position."""
        if self._seed is None:
            return position
        start = position - position % _PAGE
        if start != self._page_start:
            self._page = self._indices(start, min(start + _PAGE, len(self.table))).tolist()
            self._page_start = start
        return self._page[position - start]

    def weight_before(self, point: int) -> int:
        """The bytes before a point of the line, times UNIT."""
        if self._ends is None:
            return point
        position, fraction = divmod(point, UNIT)
        start = int(self._ends[position])
        if not fraction:
            return start * UNIT
        return start * UNIT + fraction * (int(self._ends[position + 1]) - start)

    def point_at(self, weight: int) -> int:
        """The inverse of `weight_before`."""
        if self._ends is None:
            return weight
        position = int(np.searchsorted(self._ends, weight // UNIT, side="right")) - 1
        if position == len(self.table):
            return self.length
        start, stop = self._ends[position : position + 2].tolist()
        return position * UNIT + int((weight - start * UNIT) // (stop - start))

    def heavier_than(self, size: int, start: int, stop: int) -> list[int]:
        """The positions from `start` up to `stop` whose splits have more bytes than that."""
        if self._ends is None:
            return []
        heavy: list[int] = (
            np.flatnonzero(np.diff(self._ends[start : stop + 1]) > size) + start
        ).tolist()
        return heavy

    @cached_property
    def _ends(self) -> npt.NDArray[np.int64] | None:
        if len(self.table) > self.rules.weighed_splits:
            return None
        return np.cumsum(np.r_[0, self.table.sizes(self._indices(0, len(self.table)))])

    def _indices(self, start: int, stop: int) -> npt.NDArray[np.int64]:
        indices = np.arange(start, stop, dtype=np.int64)
        if self._seed is not None:
            permute(self._seed, len(self.table), indices)
        return indices
