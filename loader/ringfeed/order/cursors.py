"""Which rows are whose, and how much of them is left. Pure arithmetic.

A pass lays its splits along a line (`SplitOrder`), and a rank's share is a stretch of that line.
Where a stretch ends inside a split, the ranks on either side share it by `kept`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .splits import UNIT, SplitOrder

_GOLDEN = 10368889  # UNIT over the golden ratio: its multiples fill any stretch evenly
_FEW_CHUNKS = 8
_FEW_BYTES = 64 << 10
_SLACK = 400  # a cut moves to a split's end if that changes a share by less than 1 in this


class Lane(NamedTuple):
    """The stretch `low..high` of the split at `position`, from chunk number `chunk` on."""

    position: int
    chunk: int = 0
    low: int = 0
    high: int = UNIT


class Cursor(NamedTuple):
    """What is left of a share of one pass: splits being read in turn, and stretches not begun."""

    epoch: int
    lanes: tuple[Lane, ...]
    spans: tuple[tuple[int, int], ...]


class OpenWindow(NamedTuple):
    """Rows `start..stop` of the window made of the next `chunks` chunks at `cursor`."""

    cursor: Cursor
    chunks: int
    start: int
    stop: int


class Position(NamedTuple):
    """All that a rank has yet to deliver from one source, in order."""

    windows: tuple[OpenWindow, ...]
    cursors: tuple[Cursor, ...]
    next_pass: int  # of an endless stream, once those are done
    padding: bool = False  # these rows are repeats, for equal steps


def kept(chunk: int, low: int, high: int, size: int, chunk_bytes: int) -> tuple[int, int] | None:
    """The stretch of a chunk's rows that goes with a stretch of its split, if any.

    A large split is dealt out in whole chunks, so that a rank decodes only its own.
    """
    if size <= max(_FEW_CHUNKS * chunk_bytes, _FEW_BYTES):
        return low, high
    return (0, UNIT) if low <= chunk * _GOLDEN % UNIT < high else None


def row_range(rows: int, stretch: tuple[int, int]) -> tuple[int, int]:
    return rows * stretch[0] // UNIT, rows * stretch[1] // UNIT


def lanes_in(spans: Sequence[tuple[int, int]]) -> Iterator[Lane]:
    """The splits that stretches of the line touch."""
    for start, stop in spans:
        for position in range(start // UNIT, -(-stop // UNIT)):
            base = position * UNIT
            yield Lane(position, 0, max(start - base, 0), min(stop - base, UNIT))


def share(order: SplitOrder, epoch: int, part: int, parts: int) -> Cursor:
    """One of `parts` shares of a whole pass, equal in bytes."""
    whole = Cursor(epoch, (), ((0, order.length),) if order.length else ())
    return whole if parts == 1 else divide(order, [whole], part, parts)


def divide(order: SplitOrder, cursors: Sequence[Cursor], part: int, parts: int) -> Cursor:
    """One of `parts` equal shares of all that some cursors of one pass have left."""
    stretches = [
        (lane.position * UNIT + lane.low, lane.position * UNIT + lane.high, lane.chunk)
        for cursor in cursors
        for lane in cursor.lanes
    ]
    stretches += [(start, stop, -1) for cursor in cursors for start, stop in cursor.spans]
    weights = [_weight_left(order, *stretch) for stretch in stretches]
    total = sum(weights)
    lanes, spans, before = [], [], 0
    for (start, stop, chunk), weight in zip(stretches, weights, strict=True):
        low, high = (
            _cut(order, start, stop, total * at // parts - before, weight, total // parts // _SLACK)
            for at in (part, part + 1)
        )
        before += weight
        if low < high and chunk < 0:
            spans.append((low, high))
        elif low < high:
            position = start // UNIT
            lanes.append(Lane(position, chunk, low - position * UNIT, high - position * UNIT))
    return Cursor(cursors[0].epoch, tuple(lanes), tuple(spans))


def _weight_left(order: SplitOrder, start: int, stop: int, chunk: int) -> int:
    weight = order.weight_before(stop) - order.weight_before(start)
    if chunk > 0:  # sizes are estimates, so a split that seems finished still counts a little
        size = order.table.shape(order[start // UNIT])[0]
        weight = weight * max(size - chunk * order.table.chunk_bytes, size // 16) // size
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
    total = sum(window.stop - window.start for window in windows)
    low, high = total * part // parts, total * (part + 1) // parts
    mine = []
    for window in windows:
        rows = window.stop - window.start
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
