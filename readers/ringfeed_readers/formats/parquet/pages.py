"""Entering a row group in the middle, by an index of where its columns' pages start.

A page is decoded whole, so a few rows cost a page and a dictionary of each column. The columns
that are left to pyarrow are decoded from the row group's start.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...memory import Indices
from .columns import LeafColumn
from .decoding import RowGroupDecoder, decompress, kernel_columns, kernel_for
from .fetching import OpenRowGroup, open_row_groups
from .metadata import ParquetFooter, RowGroup

_OFFSET, _LEVELS, _ROWS, _USES_DICTIONARY = range(4)  # the members of parquet_leaf.h's `PageStart`
_LARGEST_PAGE_BYTES = 32 << 20
_ASSUMED_VALUE_BYTES = 16
_HEADER_BYTES = 1 << 10  # The kernel reads on into the next page's header.


class PageIndex(NamedTuple):
    """For each stored column that the kernel decodes, its pages that start a row."""

    starts: dict[int, Indices]

    def decode(
        self, footer: ParquetFooter, group: RowGroup, first: int, step: int
    ) -> Iterator[pa.RecordBatch]:
        """The rows from number `first` on. A store is asked for `step` of them at once."""
        ranges, entries = [], []
        for leaf in footer.leaves:
            start, stop = footer.ranges[group.index, leaf.index].tolist()
            if (pages := self.starts.get(leaf.index)) is not None:
                # A list's end is seen only where the next row starts.
                ends = [first, first + step - 1 + leaf.repeated]
                after_first, after_last = np.searchsorted(pages[:, _ROWS], ends, side="right")
                entries.append(entry := pages[after_first - 1].tolist())
                if entry[_USES_DICTIONARY]:
                    ranges.append((start, int(pages[0, _OFFSET]) + _HEADER_BYTES))
                start = entry[_OFFSET]
                if after_last < len(pages):
                    stop = int(pages[after_last, _OFFSET]) + _HEADER_BYTES
            ranges.append((start, stop))
        with footer.file.open_random(ranges) as stream:
            opened = OpenRowGroup(stream, 0, stream.read_at)
            yield from RowGroupDecoder(footer, group, step, opened).batches(first, entries)


def page_index(footer: ParquetFooter, group: RowGroup, most_waste: int) -> PageIndex | None:
    """Go over a row group's pages. None if entering it would decode more bytes in vain."""
    own = kernel_columns(footer, group)
    leaves = [leaf for leaf in footer.leaves if leaf.column in own]
    waste = sum(_size(footer, group, leaf) for leaf in footer.leaves if leaf.column not in own)
    if not leaves or waste > most_waste:
        return None
    with open_row_groups(footer, [group]) as opened:
        kernel = kernel_for(footer, group, footer.columns.plan(own))
        found = kernel.find_starts(_LARGEST_PAGE_BYTES, opened.source, decompress)
    if not found:
        return None
    starts = {}
    for leaf, listed in zip(leaves, found, strict=True):
        starts[leaf.index] = pages = np.array(listed, np.int64)
        dictionary = pages[0, _OFFSET] - footer.ranges[group.index, leaf.index, 0]
        uses = pages[:, _USES_DICTIONARY].sum()
        waste += (_size(footer, group, leaf) + dictionary * uses) // len(pages)
    return PageIndex(starts) if waste <= most_waste else None


def _size(footer: ParquetFooter, group: RowGroup, leaf: LeafColumn) -> int:
    """About the bytes that decoding all of a stored column goes over."""
    values, size, _ = footer.contents[group.index, leaf.index].tolist()
    return int(max(size, values * (leaf.width or _ASSUMED_VALUE_BYTES)))
