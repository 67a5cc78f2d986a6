"""Some of an indexed source's rows, which are then an indexed source of their own."""

from dataclasses import dataclass

import numpy as np

from ringfeed_readers.indexed import IndexedReader, Indices, Subset
from ringfeed_readers.places import Choice, places_of
from ringfeed_readers.scan import Scan

_BLOCK = 1 << 16


@dataclass(frozen=True)
class First:
    rows: int
    within: Subset | None

    def __len__(self) -> int:
        return self.rows

    def rows_at(self, positions: Indices) -> Indices:
        return positions if self.within is None else self.within.rows_at(positions)


@dataclass(frozen=True)
class _Chosen:
    """It lists the positions that it keeps or, if those are most of them, the others."""

    rows: int
    listed: Indices  # for one that is left out: how many are kept before it
    lists_kept: bool
    within: Subset | None

    def __len__(self) -> int:
        return self.rows

    def rows_at(self, positions: Indices) -> Indices:
        if self.lists_kept:
            positions = self.listed[positions]
        else:
            positions = positions + np.searchsorted(self.listed, positions, side="right")
        return positions if self.within is None else self.within.rows_at(positions)


def chosen(scan: Scan, choice: Choice, *, keeps_few: bool) -> Subset:
    assert isinstance(scan.reader, IndexedReader)
    blocks = [np.zeros(0, np.int64)]
    for start in range(0, scan.length, _BLOCK):
        rows = scan.rows_at(np.arange(start, min(start + _BLOCK, scan.length)))
        blocks.append(
            start + np.flatnonzero(choice.keeps(places_of(scan.reader, rows)) == keeps_few)
        )
    listed = np.concatenate(blocks)
    if keeps_few:
        return _Chosen(len(listed), listed, True, scan.subset)
    return _Chosen(scan.length - len(listed), listed - np.arange(len(listed)), False, scan.subset)
