"""Samplers, which say which row of an indexed source stands at each position of an epoch.

The rest of the order knows only positions. It cuts them into chunks and shares them among ranks,
so a new sampler gets ranks, equal steps and resuming with no other change.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from ringfeed_readers.memory import Indices

from .._gather import permute


class Sampler(Protocol):
    """A function from positions to rows. Every worker and every rank must get the same answer."""

    @property
    def is_random(self) -> bool:
        """Whether the rows depend on the seed."""

    def __len__(self) -> int:
        """The number of positions in an epoch."""

    def rows_at(self, positions: Indices, seed: int) -> Indices:
        """The row at each position. The seed differs by loader, source and epoch."""


class Sampling(NamedTuple):
    """How one epoch draws from a sampler."""

    seed: int
    permutes: bool  # whether the positions are shuffled before the sampler sees them

    def rows_at(self, sampler: Sampler, positions: Indices) -> Indices:
        # Draws are in random order already, and permuting would take half of their time.
        if self.permutes and not isinstance(sampler, Weighted | Balanced):
            positions = positions.copy()
            permute(self.seed, len(sampler), positions)
        return sampler.rows_at(positions, self.seed)


@dataclass(frozen=True)
class AllRows:
    """Every row once, in the source's order."""

    rows: int
    is_random = False

    def __len__(self) -> int:
        return self.rows

    def rows_at(self, positions: Indices, seed: int) -> Indices:
        return positions


@dataclass(frozen=True)
class First:
    """The first positions of another sampler."""

    within: Sampler
    most: int

    @property
    def is_random(self) -> bool:
        return self.within.is_random

    def __len__(self) -> int:
        return min(self.most, len(self.within))

    def rows_at(self, positions: Indices, seed: int) -> Indices:
        return self.within.rows_at(positions, seed)


class Subset:
    """Some positions of another sampler. It lists the kept ones or, to save memory, the others.

    >>> Subset(AllRows(5), np.array([1, 2]), lists_kept=False).rows_at(np.arange(3), 0).tolist()
    [0, 3, 4]
    """

    def __init__(self, within: Sampler, listed: Indices, *, lists_kept: bool) -> None:
        self.is_random = within.is_random
        self._within, self._lists_kept = within, lists_kept
        self._length = len(listed) if lists_kept else len(within) - len(listed)
        # A position that is left out is stored as the number of kept positions before it.
        self._listed = listed if lists_kept else listed - np.arange(len(listed))

    def __len__(self) -> int:
        return self._length

    def rows_at(self, positions: Indices, seed: int) -> Indices:
        if self._lists_kept:
            positions = self._listed[positions]
        else:
            positions = positions + np.searchsorted(self._listed, positions, side="right")
        return self._within.rows_at(positions, seed)


@dataclass(frozen=True, eq=False)
class Weighted:
    """Draws positions of another sampler with replacement, in proportion to their weights."""

    within: Sampler
    ends: npt.NDArray[np.float64]  # for each position, the share of the weight up to and with it
    is_random = True

    def __len__(self) -> int:
        return len(self.within)

    def rows_at(self, positions: Indices, seed: int) -> Indices:
        drawn = np.searchsorted(self.ends, _uniform(positions, seed), side="right")
        return self.within.rows_at(drawn, seed)


@dataclass(frozen=True, eq=False)
class Balanced:
    """Draws as `Weighted` would if each group had the same weight, and needs no search for that."""

    within: Sampler
    members: Indices  # the positions, group after group
    starts: Indices  # of each group in `members`
    sizes: Indices
    is_random = True

    def __len__(self) -> int:
        return len(self.within)

    def rows_at(self, positions: Indices, seed: int) -> Indices:
        points = _uniform(positions, seed) * len(self.sizes)
        groups = points.astype(np.int64)
        places = ((points - groups) * self.sizes[groups]).astype(np.int64)
        return self.within.rows_at(self.members[self.starts[groups] + places], seed)


def _uniform(positions: Indices, seed: int) -> npt.NDArray[np.float64]:
    """A number from 0 up to 1 for each position, by SplitMix64. Saved states rely on these."""
    bits = positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return (bits >> np.uint64(11)).view(np.int64).astype(np.float64) * 2.0**-53
