"""The values that say where a rank is in a source.

A pass lays its splits end to end along a *line* (`SplitOrder`), on which every split is `UNIT`
long. A rank's share begins as one `Span` of the line. Reading turns it into a `Cursor`, and a
`Position` adds the windows whose rows have been read but not delivered.

A span may end inside a split. Each rank then has a `Portion` of that split, and `kept` gives every
row of it to exactly one portion, without knowing how many rows or chunks the split has.
"""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ringfeed_readers.forks import cached_property
from ringfeed_readers.memory import Indices, ceil_div
from ringfeed_readers.reader import Bookmark, Split

from .._gather import permute
from .rules import Rules, SourceRules

UNIT = 1 << 24  # one split's length on the line
GOLDEN = 10368889  # UNIT over the golden ratio, whose multiples spread evenly over 0..UNIT
_CYCLES = 8  # in a split, so that the last cycle, which may be short, matters little
_PAGE = 256  # ordinals that are permuted at a time


class Span(NamedTuple):
    """The points `start..stop` of the line."""

    start: int
    stop: int


class Portion(NamedTuple):
    """A fraction of a split or of a chunk, from `low / UNIT` to `high / UNIT`."""

    low: int = 0
    high: int = UNIT

    def rows_of(self, rows: int, chunk: int, rules: SourceRules) -> range:
        """The portion's rows, of the `rows` that a split's chunk number `chunk` has."""
        dither = chunk * GOLDEN % UNIT if rules.dithers else 0
        return range((rows * self.low + dither) // UNIT, (rows * self.high + dither) // UNIT)


class SplitCursor(NamedTuple):
    """What a rank has left of one split: the portion `low..high`, from chunk number `chunk` on."""

    ordinal: int  # how many splits lie before it on the line
    chunk: int = 0
    low: int = 0
    high: int = UNIT
    begin: int = 0  # in a timed interleaving, the time at which its chunk 0 was due
    stride: int = 0  # the time between its chunks there, or 0 until it is opened
    bookmark: Bookmark = ()  # where the reader finds chunk number `chunk`

    @property
    def portion(self) -> Portion:
        return Portion(self.low, self.high)

    @property
    def span(self) -> Span:
        return Span(self.ordinal * UNIT + self.low, self.ordinal * UNIT + self.high)


class Cursor(NamedTuple):
    """What is left of a share in one pass: the splits that have begun, and the untouched spans."""

    epoch: int
    begun: tuple[SplitCursor, ...]
    spans: tuple[Span, ...]
    eager: bool = False  # a chunk ends wherever a read does
    slots: int = 0  # of a timed interleaving, or 0 until that begins

    @property
    def key(self) -> str:
        """Text that names the chunks that are left. A window's seed is derived from it."""
        begun = [(split.ordinal, split.chunk, split.low, split.high) for split in self.begun]
        return json.dumps([self.epoch, begun, self.spans])


class OpenWindow(NamedTuple):
    """The undelivered rows `start..stop` of the window that `cursor`'s next `chunks` make."""

    cursor: Cursor
    chunks: int
    start: int
    stop: int
    digest: str = ""  # which a rebuilt window must match, unless it is empty
    batch_size: int = 0  # with `bucket_by`, the size that its rows are arranged for
    lead: int = 0  # with `bucket_by`, how many of its rows complete an earlier window's batch
    step: int | None = None  # of its first whole batch, in an order of sizes that ranks share

    @property
    def rows(self) -> int:
        return self.stop - self.start


class Position(NamedTuple):
    """All that a rank has yet to deliver from one source: its windows, then its cursors."""

    windows: tuple[OpenWindow, ...]
    cursors: tuple[Cursor, ...]
    next_pass: int  # the pass that an endless stream begins after the cursors
    padding: bool = False  # these rows are repeats, for equal steps


WHOLE = Portion()
FINISHED = Position((), (), 0)


def splits_in(spans: Sequence[Span]) -> Iterator[SplitCursor]:
    """A cursor at the start of each split that the spans touch."""
    for start, stop in spans:
        for ordinal in range(start // UNIT, ceil_div(stop, UNIT)):
            base = ordinal * UNIT
            yield SplitCursor(ordinal, 0, max(start - base, 0), min(stop - base, UNIT))


def kept(chunk: int, portion: Portion, size: int | None, rules: SourceRules) -> Portion | None:
    """The portion of a chunk that a rank keeps, if it has `portion` of a split of `size` bytes.

    A small split is shared by rows. A large one, or one of unknown size, is dealt out in whole
    chunks, so that a rank decodes only its own. With `slots`, each chunk lies in a narrow slot, and
    a portion that ends there takes some of that chunk's rows.
    """
    if slots := rules.slots:  # with an odd stride, the chunks take every slot in turn
        return _in_slot(portion, chunk * (GOLDEN * slots // UNIT | 1) % slots, slots)
    if size is not None and size <= rules.small_split_bytes:
        return portion
    if size is not None and (chunks := size // rules.chunk_bytes) < rules.cycled_chunks:
        # Whole chunks would be too coarse. Each run of `cycle` chunks is shared as one instead.
        cycle = max(1, chunks // _CYCLES)
        return _in_slot(portion, chunk % cycle, cycle)
    return WHOLE if portion.low <= chunk * GOLDEN % UNIT < portion.high else None


def _in_slot(portion: Portion, slot: int, slots: int) -> Portion | None:
    """What a portion holds of one of a split's equal slots."""
    low, high = (min(max(end * slots - slot * UNIT, 0), UNIT) for end in portion)
    return Portion(low, high) if low < high else None


class SplitShape(NamedTuple):
    size: int
    is_one_chunk: bool


class SplitTable:
    """A source's splits by number. A reader's divisible split counts as many, of a chunk each.

    Those are computed and never listed, so a huge file costs no memory.
    """

    def __init__(self, splits: Sequence[Split], chunk_bytes: int) -> None:
        self.chunk_bytes = chunk_bytes
        self._whole = [split for split in splits if not _is_empty(split)]
        cuts = [_chunks_in(split, chunk_bytes) for split in self._whole]
        self._first: list[int] = [0, *np.cumsum(cuts, dtype=np.int64).tolist()]
        self._sizes = [max(1, s.size // n) for s, n in zip(self._whole, cuts, strict=True)]
        self.largest_split_bytes = max(self._sizes, default=1)

    def __len__(self) -> int:
        return self._first[-1]

    def __getitem__(self, index: int) -> Split:
        return self.join(index, index + 1)

    def whole(self, index: int) -> int:
        """The number of the reader's split that split `index` is cut from."""
        return bisect_right(self._first, index) - 1

    def join(self, first: int, stop: int) -> Split:
        """Make one split of `first..stop`, which must all be cut from the same one."""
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

    def sizes(self, indices: Indices) -> Indices:
        wholes = np.searchsorted(self._first, indices, side="right") - 1
        return np.array(self._sizes, np.int64)[wholes]


def _is_empty(split: Split) -> bool:
    """An indexed source's split may have rows though its file, the source's first, is empty."""
    has_range = split.divisible and split.start < split.stop
    return split.file.size == 0 and not has_range


def _chunks_in(split: Split, chunk_bytes: int) -> int:
    if not split.divisible:
        return 1
    return max(1, min(ceil_div(split.size, chunk_bytes), split.stop - split.start))


class SplitOrder:
    """The line of one pass. The split with ordinal `n` covers the points from `n * UNIT` on.

    A *weight* is bytes times UNIT. With over `rules.weighed_splits` splits, each counts as a byte.
    """

    def __init__(self, table: SplitTable, seed: int | None, rules: Rules) -> None:
        self.table, self.rules, self._seed = table, rules, seed
        self.length = len(table) * UNIT
        self._page_start = -1
        self._page: list[int] = []

    def __getitem__(self, ordinal: int) -> int:
        """The number that the split with this ordinal has in the table."""
        if self._seed is None:
            return ordinal
        start = ordinal - ordinal % _PAGE
        if start != self._page_start:
            self._page = self._indices(start, min(start + _PAGE, len(self.table))).tolist()
            self._page_start = start
        return self._page[ordinal - start]

    def weight_of(self, span: Span) -> int:
        return self.weight_before(span.stop) - self.weight_before(span.start)

    def weight_before(self, point: int) -> int:
        if self._ends is None:
            return point
        ordinal, fraction = divmod(point, UNIT)
        start = int(self._ends[ordinal])
        if not fraction:
            return start * UNIT
        return start * UNIT + fraction * (int(self._ends[ordinal + 1]) - start)

    def point_at(self, weight: int) -> int:
        """The inverse of `weight_before`."""
        if self._ends is None:
            return weight
        ordinal = int(np.searchsorted(self._ends, weight // UNIT, side="right")) - 1
        if ordinal == len(self.table):
            return self.length
        start, stop = self._ends[ordinal : ordinal + 2].tolist()
        return ordinal * UNIT + int((weight - start * UNIT) // (stop - start))

    def heavier_than(self, size: int, span: Span) -> list[int]:
        """The ordinals of the splits that a span touches, and that have over `size` bytes."""
        if self._ends is None:
            return []
        first, stop = span.start // UNIT, ceil_div(span.stop, UNIT)
        sizes = np.diff(self._ends[first : stop + 1])
        return [first + int(at) for at in np.flatnonzero(sizes > size)]

    @cached_property
    def _ends(self) -> Indices | None:
        """The bytes before each ordinal, and the total. None if the splits are not weighed."""
        if len(self.table) > self.rules.weighed_splits:
            return None
        return np.cumsum(np.r_[0, self.table.sizes(self._indices(0, len(self.table)))])

    def _indices(self, start: int, stop: int) -> Indices:
        indices = np.arange(start, stop, dtype=np.int64)
        if self._seed is not None:
            permute(self._seed, len(self.table), indices)
        return indices
