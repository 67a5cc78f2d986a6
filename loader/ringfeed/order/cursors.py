"""Which rows are whose, and how much of them is left. Pure arithmetic.

A pass lays its splits along a line (`SplitOrder`), and a rank's share is a stretch of that line.
Where a stretch ends inside a split, the ranks on either side share it by `kept`.
"""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ringfeed_readers.memory import ceil_div
from ringfeed_readers.reader import Bookmark, Split

from .._gather import permute
from .rules import Rules, SourceRules

# Numbering the data's splits, and putting them in an epoch's order. Pure arithmetic.

UNIT = 1 << 24  # one split's length on the line of positions, so that ranks can share a split
_PAGE = 256  # positions that are permuted at a time


class SplitShape(NamedTuple):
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

    def shape(self, index: int) -> SplitShape:
        whole = self.whole(index)
        return SplitShape(self._sizes[whole], self._whole[whole].divisible)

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


GOLDEN = 10368889  # UNIT over the golden ratio: its multiples fill any stretch evenly
_CYCLES = 8  # in a split, so that the last, which may be short, matters little


class Portion(NamedTuple):
    """A part of a split or of a chunk's rows, in UNITs."""

    low: int = 0
    high: int = UNIT

    def rows_of(self, rows: int, chunk: int, rules: SourceRules) -> range:
        """Its rows, of the `rows` in a split's chunk number `chunk`."""
        dither = chunk * GOLDEN % UNIT if rules.dithers else 0
        return range((rows * self.low + dither) // UNIT, (rows * self.high + dither) // UNIT)


WHOLE = Portion()


class Span(NamedTuple):
    """A part of the line."""

    start: int
    stop: int


class SplitCursor(NamedTuple):
    """The stretch `low..high` of the split at `position`, from chunk number `chunk` on."""

    ordinal: int
    chunk: int = 0
    low: int = 0
    high: int = UNIT
    begin: int = 0  # in timed turns, when its chunk 0 was due
    stride: int = 0  # and the time for each chunk. 0 until it is opened
    bookmark: Bookmark = ()  # at which the reader finds chunk number `chunk`

    @property
    def portion(self) -> Portion:
        return Portion(self.low, self.high)

    @property
    def span(self) -> Span:
        return Span(self.ordinal * UNIT + self.low, self.ordinal * UNIT + self.high)


class Cursor(NamedTuple):
    """What is left of a share of one pass: splits being read in turn, and stretches not begun."""

    epoch: int
    begun: tuple[SplitCursor, ...]
    spans: tuple[Span, ...]
    eager: bool = False  # a chunk ends wherever a read does
    slots: int = 0  # in timed turns, the open splits that others replace. 0 until they begin

    @property
    def key(self) -> str:
        """Its chunks, in the words that a window's seed is derived from."""
        lanes = [(lane.ordinal, lane.chunk, lane.low, lane.high) for lane in self.begun]
        return json.dumps([self.epoch, lanes, self.spans])


class OpenWindow(NamedTuple):
    """Rows `start..stop` of the window made of the next `chunks` chunks at `cursor`."""

    cursor: Cursor
    chunks: int
    start: int
    stop: int
    digest: str = ""  # of what the window must be when it is rebuilt, where that is known
    batch_size: int = 0  # for which its rows are arranged in buckets, if they are
    lead: int = 0  # the first of those rows, which complete an earlier window's batch

    @property
    def rows(self) -> int:
        return self.stop - self.start


class Position(NamedTuple):
    """All that a rank has yet to deliver from one source, in order."""

    windows: tuple[OpenWindow, ...]
    cursors: tuple[Cursor, ...]
    next_pass: int  # of an endless stream, once those are done
    padding: bool = False  # these rows are repeats, for equal steps


FINISHED = Position((), (), 0)


def kept(chunk: int, stretch: Portion, size: int | None, rules: SourceRules) -> Portion | None:
    """The stretch of a chunk's rows that goes with a stretch of its split, if any.

    A large split, or one of unknown `size`, is dealt out in whole chunks, so that a rank decodes
    only its own.
    """
    if size is not None and size <= rules.small_split_bytes:
        return stretch
    if size is not None and (chunks := size // rules.chunk_bytes) < rules.cycled_chunks:
        # Whole chunks would be too coarse. Each run of `cycle` chunks is shared as one instead.
        cycle = max(1, chunks // _CYCLES)
        low, high = (min(max(end * cycle - chunk % cycle * UNIT, 0), UNIT) for end in stretch)
        return Portion(low, high) if low < high else None
    return WHOLE if stretch.low <= chunk * GOLDEN % UNIT < stretch.high else None


def splits_in(spans: Sequence[Span]) -> Iterator[SplitCursor]:
    """The splits that stretches of the line touch."""
    for start, stop in spans:
        for position in range(start // UNIT, ceil_div(stop, UNIT)):
            base = position * UNIT
            yield SplitCursor(position, 0, max(start - base, 0), min(stop - base, UNIT))


def cursor_over(span: Span, epoch: int) -> Cursor:
    return Cursor(epoch, (), (span,) if span.start < span.stop else ())
