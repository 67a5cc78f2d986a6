"""Where batches begin and end."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from .._gather import permute
from .rules import OrderSettings, derive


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


# Arranging a window's rows so that each batch holds rows of similar size.
#
# A state names a row by its place in this order, so every number and every draw here is frozen.

Sizes: TypeAlias = npt.NDArray[np.float64]
Numbers: TypeAlias = npt.NDArray[np.int64]

_JITTER = 0.02  # sizes within this share of each other come in any order, so neighbours change


class Arrangement(NamedTuple):
    rows: Numbers  # the window's, numbered through its chunks, in the order of delivery
    ends: list[int]  # of the batches, where their sizes vary


def in_fixed_batches(sizes: Sizes, seed: int, batch_size: int, lead: int) -> Arrangement:
    """The first `lead` rows complete a batch that an earlier window began."""
    lead = min(lead, len(sizes))
    full, tail = divmod(len(sizes) - lead, batch_size)
    runs = np.array([lead, *[batch_size] * full, tail], np.int64)
    places = _permutation(derive(seed, "batches"), len(runs))
    rows = _reordered(_largest_first(sizes, seed), runs[places], np.argsort(places))
    return Arrangement(rows, [])


def within_budget(sizes: Sizes, seed: int, batch_size: int, max_tokens: int) -> Arrangement:
    """A batch's rows times its largest size is at most `max_tokens`, which no size exceeds."""
    rows = _largest_first(sizes, seed)
    largest_left = np.maximum.accumulate(sizes[rows[::-1]])[::-1]
    counts: list[int] = []
    start = 0
    while start < len(rows):
        largest = float(largest_left[start])
        count = batch_size if largest * batch_size <= max_tokens else int(max_tokens // largest)
        count = min(count, len(rows) - start)
        if not start and count < len(rows):  # all later batches then begin at other rows
            count = 1 + derive(seed, "first") % count
        counts.append(count)
        start += count
    runs, turns = np.array(counts, np.int64), _permutation(derive(seed, "batches"), len(counts))
    return Arrangement(_reordered(rows, runs, turns), np.cumsum(runs[turns]).tolist())


def capped(arrangement: Arrangement, batch_size: int) -> Arrangement:
    """The same rows, with any batch of more than `batch_size` cut up."""
    ends: list[int] = []
    for start, stop in pairwise([0, *arrangement.ends]):
        ends += [*range(start + batch_size, stop, batch_size), stop]
    return arrangement._replace(ends=ends)


def _largest_first(sizes: Sizes, seed: int) -> Numbers:
    shuffled = _permutation(derive(seed, "rows"), len(sizes))
    factors = 1 + np.arange(len(sizes)) * (_JITTER / len(sizes))
    return shuffled[np.argsort(-sizes[shuffled] * factors, kind="stable")]


def _permutation(seed: int, size: int) -> Numbers:
    numbers = np.arange(size, dtype=np.int64)
    permute(seed, size, numbers)
    return numbers


def _reordered(rows: Numbers, runs: Numbers, turns: Numbers) -> Numbers:
    """`rows` lie in runs of the lengths `runs`, and `turns` says which run comes when."""
    old_starts, lengths = (np.cumsum(runs) - runs)[turns], runs[turns]
    shifts = old_starts - (np.cumsum(lengths) - lengths)
    places: Numbers = np.arange(len(rows)) + np.repeat(shifts, lengths)
    return rows[places]
