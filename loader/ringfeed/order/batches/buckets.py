"""Arranging a window's rows so that each batch holds rows of similar size.

A state names a row by its place in this order, so every number and every draw here is frozen.
"""

from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from ..._gather import permute
from ..seeds import derive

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
