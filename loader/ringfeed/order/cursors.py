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


GOLDEN = 10368889  # UNIT over the golden ratio: its multiples fill any stretch evenly
_CYCLES = 8  # in a split, so that the last, which may be short, matters little


class Stretch(NamedTuple):
    """A part of a split or of a chunk's rows, in UNITs."""

    low: int = 0
    high: int = UNIT

    def rows_of(self, rows: int, chunk: int, rules: SourceRules) -> range:
        """Its rows, of the `rows` in a split's chunk number `chunk`."""
        dither = chunk * GOLDEN % UNIT if rules.dithers else 0
        return range((rows * self.low + dither) // UNIT, (rows * self.high + dither) // UNIT)


WHOLE = Stretch()


class Span(NamedTuple):
    """A part of the line."""

    start: int
    stop: int


class Lane(NamedTuple):
    """The stretch `low..high` of the split at `position`, from chunk number `chunk` on."""

    position: int
    chunk: int = 0
    low: int = 0
    high: int = UNIT
    begin: int = 0  # in timed turns, when its chunk 0 was due
    stride: int = 0  # and the time for each chunk. 0 until it is opened
    bookmark: Bookmark = ()  # at which the reader finds chunk number `chunk`

    @property
    def stretch(self) -> Stretch:
        return Stretch(self.low, self.high)

    @property
    def span(self) -> Span:
        return Span(self.position * UNIT + self.low, self.position * UNIT + self.high)


class Cursor(NamedTuple):
    """What is left of a share of one pass: splits being read in turn, and stretches not begun."""

    epoch: int
    lanes: tuple[Lane, ...]
    spans: tuple[Span, ...]
    eager: bool = False  # a chunk ends wherever a read does
    slots: int = 0  # in timed turns, the open splits that others replace. 0 until they begin

    @property
    def place(self) -> str:
        """Its chunks, in the words that a window's seed is derived from."""
        lanes = [(lane.position, lane.chunk, lane.low, lane.high) for lane in self.lanes]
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


def kept(chunk: int, stretch: Stretch, size: int | None, rules: SourceRules) -> Stretch | None:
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
        return Stretch(low, high) if low < high else None
    return WHOLE if stretch.low <= chunk * GOLDEN % UNIT < stretch.high else None


def lanes_in(spans: Sequence[Span]) -> Iterator[Lane]:
    """The splits that stretches of the line touch."""
    for start, stop in spans:
        for position in range(start // UNIT, ceil_div(stop, UNIT)):
            base = position * UNIT
            yield Lane(position, 0, max(start - base, 0), min(stop - base, UNIT))


def cursor_over(span: Span, epoch: int) -> Cursor:
    return Cursor(epoch, (), (span,) if span.start < span.stop else ())


def share(order: SplitOrder, epoch: int, part: int, parts: int) -> Cursor:
    """One of `parts` shares of a whole pass, equal in bytes."""
    whole = cursor_over(Span(0, order.length), epoch)
    return whole if parts == 1 else divide(order, [whole], part, parts)


def divide(order: SplitOrder, cursors: Sequence[Cursor], part: int, parts: int) -> Cursor:
    """One of `parts` equal shares of all that some cursors of one pass have left."""
    parts_left: list[Lane | Span] = [lane for cursor in cursors for lane in cursor.lanes]
    parts_left += [span for cursor in cursors for span in cursor.spans]
    weights = [_weight_left(order, left) for left in parts_left]
    total = sum(weights)
    slack = total // parts // order.rules.slack_divisor
    lanes, spans, before = [], [], 0
    for left, weight in zip(parts_left, weights, strict=True):
        start, stop = left.span if isinstance(left, Lane) else left
        low = _cut(order, start, stop, total * part // parts - before, weight, slack)
        high = _cut(order, start, stop, total * (part + 1) // parts - before, weight, slack)
        before += weight
        if low >= high:
            continue
        if isinstance(left, Lane):
            base = left.position * UNIT
            lanes.append(left._replace(low=low - base, high=high - base, begin=0, stride=0))
        else:
            spans.append(Span(low, high))
    return Cursor(cursors[0].epoch, tuple(lanes), tuple(spans), cursors[0].eager)


def _weight_left(order: SplitOrder, left: Lane | Span) -> int:
    start, stop = left.span if isinstance(left, Lane) else left
    weight = order.weight_before(stop) - order.weight_before(start)
    if isinstance(left, Lane) and left.chunk:
        # Sizes are estimates, so a split that seems finished still counts a little.
        size = order.table.shape(order[left.position]).size
        weight = weight * max(size - left.chunk * order.table.chunk_bytes, size // 16) // size
    return max(weight, 1)


def _cut(order: SplitOrder, start: int, stop: int, amount: int, weight: int, slack: int) -> int:
    """The point that has `amount` of a stretch's `weight` before it."""
    if not 0 < amount < weight:
        return start if amount <= 0 else stop
    base = order.weight_before(start)
    target = base + (order.weight_before(stop) - base) * amount // weight
    point = order.point_at(target)
    nearest = (point + UNIT // 2) // UNIT * UNIT
    if abs(order.weight_before(nearest) - target) <= slack:
        point = nearest
    return min(max(point, start), stop)


def divide_windows(windows: Sequence[OpenWindow], part: int, parts: int) -> tuple[OpenWindow, ...]:
    """One of `parts` equal shares of the rows that some windows have left."""
    total = sum(window.rows for window in windows)
    low, high = total * part // parts, total * (part + 1) // parts
    mine = []
    for window in windows:
        rows = window.rows
        if max(low, 0) < min(high, rows):
            start, stop = window.start + max(low, 0), window.start + min(high, rows)
            mine.append(window._replace(start=start, stop=stop))
        low, high = low - rows, high - rows
    return tuple(mine)


def apportion(rows: int, weights: Sequence[int]) -> list[int]:
    """How many of a mix's first `rows` rows each source gives. No count falls as `rows` grows."""
    counts, left = [], sum(weights)
    for weight in weights:
        counts.append((2 * rows * weight + left) // (2 * left))
        rows, left = rows - counts[-1], left - weight
    return counts
