"""Where batches begin and end."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple, Protocol

from ..rules import OrderSettings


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


class Supply(Protocol):
    """The rows that are ready to be cut. `WindowStream` documents each member."""

    available: int

    def arranged_batches(self) -> int: ...

    def next_arranged(self, batches: int) -> Cuts: ...


class Batcher(Protocol):
    """Gives the cut points in a stream of rows.

    It measures the stream in a unit of its own, so that equal *amounts* are equal steps.
    """

    @property
    def step(self) -> int:
        """The amount in a full batch. That many rows are enough to cut one."""

    def amount(self, rows: int, batches: int) -> int:
        """Of so many rows in so many batches."""

    def ready(self, supply: Supply) -> int:
        """The amount that could be cut now."""

    def cut(self, supply: Supply, amount: int) -> Cuts:
        """The batches of the next amount, of which the last may be short."""


class FixedSize:
    """It measures in rows."""

    def __init__(self, size: int) -> None:
        self.step = size

    def amount(self, rows: int, batches: int) -> int:
        return rows

    def ready(self, supply: Supply) -> int:
        return supply.available

    def cut(self, supply: Supply, amount: int) -> Cuts:
        return Cuts(range(0, amount, self.step), amount)


class AsArranged:
    """Each window says where its batches end. It measures in batches."""

    step = 1

    def amount(self, rows: int, batches: int) -> int:
        return batches

    def ready(self, supply: Supply) -> int:
        return supply.arranged_batches()

    def cut(self, supply: Supply, amount: int) -> Cuts:
        return supply.next_arranged(amount)


def batcher_of(settings: OrderSettings) -> Batcher:
    return FixedSize(settings.batch_size) if settings.max_tokens is None else AsArranged()
