"""Which split gives the next chunk.

The turns depend only on the splits' sizes and on how many chunks each has, so a cursor restarts
them anywhere. They use integers alone.
"""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

from ringfeed_readers.memory import ceil_div

from .cursors import GOLDEN, UNIT, Cursor, Span, SplitCursor, SplitOrder, splits_in
from .rules import SourceRules

_LIFE = 1 << 32  # the time for which a split is usually open


class Interleaving(Protocol):
    width: int  # how many splits are open at most

    @property
    def cursor(self) -> Cursor: ...

    @property
    def ended(self) -> bool: ...

    @property
    def open(self) -> int:
        """The number of splits that have begun, and not ended."""

    def current(self) -> SplitCursor:
        """The split whose turn it is."""

    def advance(self, rest: SplitCursor | None) -> None:
        """End the current turn. `rest` is what is left of its split, or None if it gave nothing."""

    def upcoming(self) -> Iterator[tuple[SplitCursor, float]]:
        """The splits that give the next chunks, the soonest first, each with its part of them."""

    def later(self) -> Iterator[SplitCursor]:
        """The splits that are opened as those end."""

    def largest_part(self) -> float:
        """Of the next chunks, the most that one split gives."""


def interleaving_from(cursor: Cursor, order: SplitOrder, rules: SourceRules) -> Interleaving:
    kind = TimedInterleaving if rules.timed_turns else RoundRobin
    return kind(cursor, order, rules.open_splits)


class _Unopened:
    """The splits of some spans, which are listed only as far as anyone looks."""

    def __init__(self, spans: tuple[Span, ...]) -> None:
        self.spans = spans
        self._listed: deque[SplitCursor] = deque()
        self._unlisted = splits_in(spans)

    def __iter__(self) -> Iterator[SplitCursor]:
        yield from self._listed
        for lane in self._unlisted:
            self._listed.append(lane)
            yield lane

    def first(self) -> SplitCursor:
        if not self._listed:
            self._listed.append(next(self._unlisted))
        return self._listed[0]

    def pop(self) -> SplitCursor:
        lane = self.first()
        self._listed.popleft()
        start, stop, others = lane.ordinal * UNIT + lane.high, self.spans[0].stop, self.spans[1:]
        self.spans = (Span(start, stop), *others) if start < stop else others
        return lane


class RoundRobin:
    """The open splits give a chunk each in turn. When one ends, the next is opened."""

    def __init__(self, cursor: Cursor, order: SplitOrder, width: int) -> None:
        self.width, self._start, self._order = width, cursor, order
        self._lanes, self._unopened = deque(cursor.begun), _Unopened(cursor.spans)
        self._part = 1 / min(width, len(order.table) or 1)

    @property
    def cursor(self) -> Cursor:
        start = self._start
        return Cursor(start.epoch, tuple(self._lanes), self._unopened.spans, start.eager)

    @property
    def ended(self) -> bool:
        return not self._lanes and not self._unopened.spans

    @property
    def open(self) -> int:
        return len(self._lanes)

    def current(self) -> SplitCursor:
        return self._unopened.first() if self._is_opening() else self._lanes[0]

    def advance(self, rest: SplitCursor | None) -> None:
        if self._is_opening():
            self._unopened.pop()
        else:
            self._lanes.popleft()
        if rest is not None and not self._order.table.shape(self._order[rest.ordinal]).is_one_chunk:
            self._lanes.append(rest)

    def upcoming(self) -> Iterator[tuple[SplitCursor, float]]:
        for lanes in (islice(self._unopened, self._vacant()), self._lanes):
            for lane in lanes:
                yield lane, self._part

    def later(self) -> Iterator[SplitCursor]:
        return islice(self._unopened, self._vacant(), None)

    def largest_part(self) -> float:
        return self._part

    def _vacant(self) -> int:
        return max(0, self.width - len(self._lanes))

    def _is_opening(self) -> bool:
        return len(self._lanes) < self.width and bool(self._unopened.spans)


class _Turn(NamedTuple):
    due: int
    lane: SplitCursor
    length: int  # its split's bytes, and at least a chunk's


class TimedInterleaving:
    """Each open split spreads its chunks over a time to last, so it gives them by its size.

    Where all splits can be open, all last the whole pass. Otherwise only the very large do, and
    the others replace each other in the remaining *slots*. The first and the last split of a slot
    last from half a life to one and a half, so that the openings are evenly staggered, and the
    slots still begin and end together.
    """

    def __init__(self, cursor: Cursor, order: SplitOrder, width: int) -> None:
        self.width, self._start, self._order = width, cursor, order
        self._chunk_bytes, self._slots = order.table.chunk_bytes, cursor.slots
        self._turns = [self._turn(lane, self._length(lane)) for lane in cursor.begun if lane.stride]
        heapq.heapify(self._turns)
        self._waiting = deque(lane for lane in cursor.begun if not lane.stride)  # after a resize
        self._unopened = _Unopened(cursor.spans)
        in_spans = sum(ceil_div(stop, UNIT) - start // UNIT for start, stop in cursor.spans)
        self._left = len(self._waiting) + in_spans
        if not self._slots and self._left:
            self._begin()

    @property
    def cursor(self) -> Cursor:
        lanes = (*sorted(turn.lane for turn in self._turns), *self._waiting)
        return self._start._replace(begun=lanes, spans=self._unopened.spans, slots=self._slots)

    @property
    def ended(self) -> bool:
        return not self._turns

    @property
    def open(self) -> int:
        return len(self._turns)

    def current(self) -> SplitCursor:
        return self._turns[0].lane

    def advance(self, rest: SplitCursor | None) -> None:
        now, _, length = heapq.heappop(self._turns)
        if rest is not None:
            heapq.heappush(self._turns, self._turn(rest, length))
        elif self._left:
            is_last = self._left <= self._slots
            life = _LIFE // 2 + _LIFE * self._left // self._slots if is_last else _LIFE
            self._open(self._next_unopened(), now, life)

    def upcoming(self) -> Iterator[tuple[SplitCursor, float]]:
        total = sum(_rate(turn.lane) for turn in self._turns)
        return ((turn.lane, _rate(turn.lane) / total) for turn in sorted(self._turns))

    def later(self) -> Iterator[SplitCursor]:
        yield from self._waiting
        yield from self._unopened

    def largest_part(self) -> float:
        rates = [_rate(turn.lane) for turn in self._turns]
        return max(rates) / sum(rates)

    def _begin(self) -> None:
        large = self._take_large() if self._left > self.width else []
        self._slots = min(self._left, self.width - len(large))
        whole_pass, replaced = _LIFE * self._left // self._slots, self._left - self._slots
        for lane in large:
            self._open(lane, 0, whole_pass)
        for slot in range(self._slots):
            life = _LIFE // 2 + _LIFE * slot // self._slots if slot < replaced else whole_pass
            self._open(self._next_unopened(), 0, life)

    def _take_large(self) -> list[SplitCursor]:
        """The splits that are worth over two slots each, so there are under half as many."""
        order, spans = self._order, self._unopened.spans
        every = [*spans, *(lane.span for lane in self._waiting)]
        total = sum(order.weight_before(stop) - order.weight_before(start) for start, stop in every)
        least = max(2 * total // self.width, 2 * self._chunk_bytes * UNIT)

        def is_large(span: Span) -> bool:
            return order.weight_before(span.stop) - order.weight_before(span.start) > least

        large = [lane for lane in self._waiting if is_large(lane.span)]
        self._waiting = deque(lane for lane in self._waiting if lane not in large)
        rest = []
        for start, stop in spans:
            for position in order.heavier_than(least // UNIT, start // UNIT, ceil_div(stop, UNIT)):
                own = Span(max(start, position * UNIT), min(stop, (position + 1) * UNIT))
                if is_large(own):
                    large += splits_in([own])
                    rest.append(Span(start, own.start))
                    start = own.stop
            rest.append(Span(start, stop))
        self._unopened = _Unopened(tuple(span for span in rest if span.start < span.stop))
        self._left -= len(large)
        return large

    def _next_unopened(self) -> SplitCursor:
        self._left -= 1
        return self._waiting.popleft() if self._waiting else self._unopened.pop()

    def _open(self, lane: SplitCursor, now: int, life: int) -> None:
        length, size = self._length(lane), self._chunk_bytes
        stride = max(1, life * size // max(length - lane.chunk * size, size))
        lane = lane._replace(begin=now - lane.chunk * stride, stride=stride)
        heapq.heappush(self._turns, self._turn(lane, length))

    def _length(self, lane: SplitCursor) -> int:
        shape = self._order.table.shape(self._order[lane.ordinal])
        return self._chunk_bytes if shape.is_one_chunk else max(shape.size, self._chunk_bytes)

    def _turn(self, lane: SplitCursor, length: int) -> _Turn:
        """Sizes are estimates. A split is asked for one more chunk at its end, and may go on."""
        at = lane.begin + lane.chunk * lane.stride
        end = lane.begin + lane.stride * length // self._chunk_bytes
        if at < end:  # splits are due at different points of their strides
            at += (lane.ordinal + 1) * GOLDEN % UNIT * min(lane.stride, end - at) // UNIT
        elif at - lane.stride < end:
            at = end
        return _Turn(at, lane, length)


def _rate(lane: SplitCursor) -> float:
    """For reading ahead, and never for the order."""
    return (lane.high - lane.low) / lane.stride


def apportion(rows: int, weights: Sequence[int]) -> list[int]:
    """How many of a mix's first `rows` rows each source gives. No count falls as `rows` grows."""
    counts, left = [], sum(weights)
    for weight in weights:
        counts.append((2 * rows * weight + left) // (2 * left))
        rows, left = rows - counts[-1], left - weight
    return counts
