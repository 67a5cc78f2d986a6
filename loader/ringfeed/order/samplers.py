"""Samplers, which say which row of an indexed source stands at each position of an epoch.

The rest of the order knows only positions. It cuts them into chunks and shares them among ranks,
so a new sampler gets ranks, equal steps and resuming with no other change.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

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
        if self.permutes:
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
