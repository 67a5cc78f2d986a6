"""Which split gives the next chunk, and which source of a mix gives the next row.

An interleaving uses integers alone, and depends only on the splits' sizes and on how many chunks
each turns out to have. So one that is made from another's cursor goes on exactly as that one would.
"""

import heapq
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from ringfeed_readers.memory import ceil_div

from .cursors import GOLDEN, UNIT, Cursor, Span, SplitCursor, SplitOrder, splits_in
from .rules import SourceRules

_LIFE = 1 << 32  # the time for which a split is usually open


class Interleaving(ABC):
    """Reads up to `width` of a cursor's splits side by side."""

    def __init__(self, cursor: Cursor, order: SplitOrder, width: int) -> None:
        self.width, self._start, self._order = width, cursor, order
        self._unopened = _Unopened(cursor.spans)

    @property
    @abstractmethod
    def cursor(self) -> Cursor:
        """What is left now."""

    @property
    @abstractmethod
    def open(self) -> int:
        """The number of splits that have begun, and not ended."""

    @property
    def ended(self) -> bool:
        return not self.open and not self._unopened.spans

    @abstractmethod
    def current(self) -> SplitCursor:
        """The split that must give the next chunk."""

    @abstractmethod
    def advance(self, rest: SplitCursor | None) -> None:
        """Move on. `rest` is what is left of the current split, or None if it had no more."""

    @abstractmethod
    def upcoming(self) -> Iterator[tuple[SplitCursor, float]]:
        """The splits that give the next chunks, soonest first, each with its fraction of them."""

    @abstractmethod
    def later(self) -> Iterator[SplitCursor]:
        """The splits that are opened as the upcoming ones end."""


def interleaving_from(cursor: Cursor, order: SplitOrder, rules: SourceRules) -> Interleaving:
    kind = _Timed if rules.timed_turns else _RoundRobin
    return kind(cursor, order, rules.open_splits)


def apportion(rows: int, weights: Sequence[int]) -> list[int]:
    """How many of a mix's first `rows` rows each source gives. No count falls as `rows` grows."""
    counts, left = [], sum(weights)
    for weight in weights:
        counts.append((2 * rows * weight + left) // (2 * left))
        rows, left = rows - counts[-1], left - weight
    return counts


class _RoundRobin(Interleaving):
    """The open splits give a chunk each in turn. When one ends, the next is opened."""

    def __init__(self, cursor: Cursor, order: SplitOrder, width: int) -> None:
        super().__init__(cursor, order, width)
        self._begun = deque(cursor.begun)

    @property
    def cursor(self) -> Cursor:
        start = self._start
        return Cursor(start.epoch, tuple(self._begun), self._unopened.spans, start.eager)

    @property
    def open(self) -> int:
        return len(self._begun)

    def current(self) -> SplitCursor:
        return self._unopened.first() if self._is_opening() else self._begun[0]

    def advance(self, rest: SplitCursor | None) -> None:
        if self._is_opening():
            self._unopened.pop()
        else:
            self._begun.popleft()
        if rest is not None and not self._order.table.shape(self._order[rest.ordinal]).is_one_chunk:
            self._begun.append(rest)

    def upcoming(self) -> Iterator[tuple[SplitCursor, float]]:
        part = 1 / min(self.width, len(self._order.table) or 1)
        for split in chain(islice(self._unopened, self._vacant()), self._begun):
            yield split, part

    def later(self) -> Iterator[SplitCursor]:
        return islice(self._unopened, self._vacant(), None)

    def _vacant(self) -> int:
        return max(0, self.width - len(self._begun))

    def _is_opening(self) -> bool:
        return len(self._begun) < self.width and bool(self._unopened.spans)


class _Due(NamedTuple):
    """An open split, and the time at which its next chunk is due."""

    time: int
    split: SplitCursor
    length: int  # the split's bytes, and at least a chunk's


class _Timed(Interleaving):
    """Each open split spreads its chunks evenly over a lifetime, and the earliest chunk goes next.

    Where all splits can be open, all last the whole pass. Otherwise only the very large do, and
    the others replace each other in the remaining *slots*. The first and the last split of a slot
    last from half a life to one and a half, so that the openings are evenly staggered, and the
    slots still begin and end together.
    """

    def __init__(self, cursor: Cursor, order: SplitOrder, width: int) -> None:
        super().__init__(cursor, order, width)
        self._chunk_bytes, self._slots = order.table.chunk_bytes, cursor.slots
        self._heap = [self._due(one, self._length(one)) for one in cursor.begun if one.stride]
        heapq.heapify(self._heap)
        # After a resize, the splits that other ranks began wait here to be opened again.
        self._waiting = deque(split for split in cursor.begun if not split.stride)
        in_spans = sum(ceil_div(stop, UNIT) - start // UNIT for start, stop in cursor.spans)
        self._to_open = len(self._waiting) + in_spans
        if not self._slots and self._to_open:
            self._begin()

    @property
    def cursor(self) -> Cursor:
        begun = (*sorted(due.split for due in self._heap), *self._waiting)
        return self._start._replace(begun=begun, spans=self._unopened.spans, slots=self._slots)

    @property
    def open(self) -> int:
        return len(self._heap)

    def current(self) -> SplitCursor:
        return self._heap[0].split

    def advance(self, rest: SplitCursor | None) -> None:
        now, _, length = heapq.heappop(self._heap)
        if rest is not None:
            heapq.heappush(self._heap, self._due(rest, length))
        elif self._to_open:
            is_last = self._to_open <= self._slots
            life = _LIFE // 2 + _LIFE * self._to_open // self._slots if is_last else _LIFE
            self._open(self._next_to_open(), now, life)

    def upcoming(self) -> Iterator[tuple[SplitCursor, float]]:
        total = sum(_rate(due.split) for due in self._heap)
        return ((due.split, _rate(due.split) / total) for due in sorted(self._heap))

    def later(self) -> Iterator[SplitCursor]:
        yield from self._waiting
        yield from self._unopened

    def _begin(self) -> None:
        large = self._take_large() if self._to_open > self.width else []
        self._slots = min(self._to_open, self.width - len(large))
        whole_pass, replaced = _LIFE * self._to_open // self._slots, self._to_open - self._slots
        for split in large:
            self._open(split, 0, whole_pass)
        for slot in range(self._slots):
            life = _LIFE // 2 + _LIFE * slot // self._slots if slot < replaced else whole_pass
            self._open(self._next_to_open(), 0, life)

    def _take_large(self) -> list[SplitCursor]:
        """Take out the splits that are worth over two slots. They are under half of `width`."""
        order, spans = self._order, self._unopened.spans
        total = sum(map(order.weight_of, [*spans, *(split.span for split in self._waiting)]))
        least = max(2 * total // self.width, 2 * self._chunk_bytes * UNIT)
        large = [split for split in self._waiting if order.weight_of(split.span) > least]
        self._waiting = deque(split for split in self._waiting if split not in large)
        rest = []
        for start, stop in spans:
            for ordinal in order.heavier_than(least // UNIT, Span(start, stop)):
                own = Span(max(start, ordinal * UNIT), min(stop, (ordinal + 1) * UNIT))
                if order.weight_of(own) > least:
                    large += splits_in([own])
                    rest.append(Span(start, own.start))
                    start = own.stop
            rest.append(Span(start, stop))
        self._unopened = _Unopened(tuple(span for span in rest if span.start < span.stop))
        self._to_open -= len(large)
        return large

    def _next_to_open(self) -> SplitCursor:
        self._to_open -= 1
        return self._waiting.popleft() if self._waiting else self._unopened.pop()

    def _open(self, split: SplitCursor, now: int, life: int) -> None:
        length, size = self._length(split), self._chunk_bytes
        stride = max(1, life * size // max(length - split.chunk * size, size))
        split = split._replace(begin=now - split.chunk * stride, stride=stride)
        heapq.heappush(self._heap, self._due(split, length))

    def _length(self, split: SplitCursor) -> int:
        shape = self._order.table.shape(self._order[split.ordinal])
        return self._chunk_bytes if shape.is_one_chunk else max(shape.size, self._chunk_bytes)

    def _due(self, split: SplitCursor, length: int) -> _Due:
        """Sizes are estimates, so a split is asked for another chunk at its end, and may go on."""
        time = split.begin + split.chunk * split.stride
        end = split.begin + split.stride * length // self._chunk_bytes
        if time < end:  # splits are due at different points of their strides
            time += (split.ordinal + 1) * GOLDEN % UNIT * min(split.stride, end - time) // UNIT
        elif time - split.stride < end:
            time = end
        return _Due(time, split, length)


def _rate(split: SplitCursor) -> float:
    """How fast a split gives this rank rows. As a float, it may only guide reading ahead."""
    return (split.high - split.low) / split.stride


class _Unopened:
    """The splits of some spans, which are listed only as far as anyone looks."""

    def __init__(self, spans: tuple[Span, ...]) -> None:
        self.spans = spans
        self._listed: deque[SplitCursor] = deque()
        self._unlisted = splits_in(spans)

    def __iter__(self) -> Iterator[SplitCursor]:
        yield from self._listed
        for split in self._unlisted:
            self._listed.append(split)
            yield split

    def first(self) -> SplitCursor:
        if not self._listed:
            self._listed.append(next(self._unlisted))
        return self._listed[0]

    def pop(self) -> SplitCursor:
        split = self.first()
        self._listed.popleft()
        start, stop, others = split.ordinal * UNIT + split.high, self.spans[0].stop, self.spans[1:]
        self.spans = (Span(start, stop), *others) if start < stop else others
        return split
