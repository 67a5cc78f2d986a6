"""Which rows are whose, and how much of them is left. Pure arithmetic.

A pass lays its splits along a line (`SplitOrder`), and a rank's share is a stretch of that line.
Where a stretch ends inside a split, the ranks on either side share it by `kept`.
"""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ringfeed_readers.memory import ceil_div
from ringfeed_readers.reader import Bookmark

from .rules import SourceRules
from .splits import UNIT, SplitOrder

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
