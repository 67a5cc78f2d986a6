"""Where batches begin and end."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple, Protocol


class Cuts(NamedTuple):
    """Consecutive batches of some `rows`, by the row at which each starts."""

    starts: Sequence[int]
    rows: int

    def bounds(self) -> Iterator[tuple[int, int]]:
        """Each batch's first row and its end."""
        return pairwise(chain(self.starts, [self.rows]))

    def batches_before(self, row: int) -> int:
        return bisect_left(self.starts, row)

    def within(self, start: int, stop: int) -> "Cuts":
        """The batches that lie wholly in rows `start..stop`. They keep their row numbers."""
        first = bisect_left(self.starts, start)
        if stop >= self.rows:
            return Cuts(self.starts[first:], self.rows)
        last = bisect_right(self.starts, stop) - 1
        return Cuts(self.starts[first:last], self.starts[last])


class Batcher(Protocol):
    """Gives the cut points in a stream of rows."""

    def rows_wanted(self) -> int:
        """How many rows it must see to cut another batch."""

    def cut(self, rows: int, most: int) -> Cuts:
        """At most `most` full batches from the start of `rows` rows."""

    def cut_last(self, rows: int) -> Cuts:
        """The batch of the rows that are left at the end, too few for a full one."""


class FixedSize:
    def __init__(self, size: int) -> None:
        self._size = size

    def rows_wanted(self) -> int:
        return self._size

    def cut(self, rows: int, most: int) -> Cuts:
        rows = min(rows // self._size, most) * self._size
        return Cuts(range(0, rows, self._size), rows)

    def cut_last(self, rows: int) -> Cuts:
        return Cuts(range(1), rows)
