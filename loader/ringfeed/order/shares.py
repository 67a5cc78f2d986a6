"""Sharing the sources among ranks, and sharing out again what is left when their number changes.

Every rank computes the same cuts, with no talk between them, and each cut is the end of one share
and the start of the next. So every row is in exactly one share.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol, TypeAlias

from ..runtime.ranks import RankInfo, Scope
from .cursors import (
    FINISHED,
    UNIT,
    Cursor,
    OpenWindow,
    Portion,
    Position,
    Span,
    SplitCursor,
    SplitOrder,
    SplitTable,
    kept,
    splits_in,
)
from .rules import Rules, SourceRules

Counts: TypeAlias = Sequence[Sequence[int]]  # rows by split, then by chunk


class SharedSources(Protocol):
    """What sharing needs to know of a `Job`."""

    @property
    def rules(self) -> Rules: ...

    @property
    def tables(self) -> Sequence[SplitTable]: ...

    @property
    def scopes(self) -> Sequence[Scope]: ...


@dataclass
class Shares:
    """One rank's view of how the sources are shared. It can work out any rank's share."""

    sources: SharedSources
    rank: RankInfo
    counts: Counts | None = None  # of the only source, if its shares are to be equal in rows
    _orders: dict[int, tuple[int, SplitOrder]] = field(default_factory=dict, init=False)
    _row_lines: dict[int, "_RowLine"] = field(default_factory=dict, init=False)

    @property
    def repeats(self) -> bool:
        """Whether a source that has ended begins another pass."""
        return self.sources.rules.settings.endless

    def order(self, source: int, epoch: int) -> SplitOrder:
        """The order of a source's splits in one pass, which is the same on every rank."""
        known_epoch, order = self._orders.get(source, (None, None))
        if order is None or known_epoch != epoch:
            rules = self.sources.rules
            order = SplitOrder(self.sources.tables[source], rules.splits_seed(source, epoch), rules)
            self._orders[source] = epoch, order
        return order

    def parts(self, source: int) -> int:
        """How many ranks share a source."""
        _, parts = self.rank.within(self.sources.scopes[source])
        return parts

    def is_eager(self, source: int, rank: RankInfo | None = None) -> bool:
        """Whether a rank's chunks end wherever a read does. No shared source's chunks may."""
        _, parts = (rank or self.rank).within(self.sources.scopes[source])
        return parts == 1 and self.sources.rules.sources[source].eager_alone

    def cursor(self, source: int, epoch: int, rank: RankInfo | None = None) -> Cursor:
        """A rank's share of one pass. Shares rotate, so even one file's rows change ranks."""
        part, parts = (rank or self.rank).within(self.sources.scopes[source])
        if self.sources.rules.settings.shuffle or self.repeats:
            part = (part + epoch) % parts
        if self.counts is None or parts == 1:
            cursor = share(self.order(source, epoch), epoch, part, parts)
        else:
            if epoch not in self._row_lines:
                (rules,) = self.sources.rules.sources
                self._row_lines = {epoch: _RowLine(self.order(0, epoch), self.counts, rules)}
            line = self._row_lines[epoch]
            cursor = _cursor_over(Span(line.cut(part, parts), line.cut(part + 1, parts)), epoch)
        return cursor._replace(eager=self.is_eager(source, rank))

    def start(self, epoch: int, rank: RankInfo | None = None) -> tuple[Position, ...]:
        """Each source's position before the first batch."""
        if self.repeats:
            return tuple(FINISHED for _ in self.sources.tables)
        return (Position((), (self.cursor(0, epoch, rank),), 0),)

    def inherit(self, old: Sequence[tuple[Position, ...]], rank: int) -> tuple[Position, ...]:
        """A rank's share of what another number of ranks had left, given each one's positions."""
        by_source = zip(*old, strict=True)
        return tuple(self._inherit(source, own, rank) for source, own in enumerate(by_source))

    def rows_left(self, position: Position, counts: Counts) -> int:
        """How many rows the only source has left at a position, not counting padding."""
        if position.padding:
            return 0
        rows, (rules,) = sum(window.rows for window in position.windows), self.sources.rules.sources
        for cursor in position.cursors:
            order = self.order(0, cursor.epoch)
            for left in (*cursor.begun, *splits_in(cursor.spans)):
                split = order[left.ordinal]
                shape = order.table.shape(split)
                size = 0 if shape.is_one_chunk else shape.size  # one chunk is shared by rows
                for chunk in range(left.chunk, len(counts[split])):
                    if portion := kept(chunk, left.portion, size, rules):
                        rows += len(portion.rows_of(counts[split][chunk], chunk, rules))
        return rows

    def _inherit(self, source: int, old: Sequence[Position], rank: int) -> Position:
        if self.sources.scopes[source] != "world":
            raise ValueError("Data that differs from host to host can't resume on other ranks.")
        next_pass = max(position.next_pass for position in old)
        left: dict[int, list[Cursor]] = defaultdict(list)
        windows: list[OpenWindow] = []
        for old_rank, position in enumerate(old):
            if position.padding:
                continue
            windows += position.windows
            for cursor in position.cursors:
                left[cursor.epoch].append(cursor)
            for epoch in range(position.next_pass, next_pass):  # passes that others have begun
                left[epoch].append(self.cursor(source, epoch, RankInfo(old_rank, len(old))))
        world = self.rank.world_size
        cursors = (divide(self.order(source, e), left[e], rank, world) for e in sorted(left))
        cursors_left = tuple(cursor for cursor in cursors if cursor.begun or cursor.spans)
        return Position(_divide_windows(windows, rank, world), cursors_left, next_pass)


def share(order: SplitOrder, epoch: int, part: int, parts: int) -> Cursor:
    """Share number `part` of a whole pass, of `parts` that are equal in bytes."""
    whole = _cursor_over(Span(0, order.length), epoch)
    return whole if parts == 1 else divide(order, [whole], part, parts)


def divide(order: SplitOrder, cursors: Sequence[Cursor], part: int, parts: int) -> Cursor:
    """Share number `part` of all that some cursors of one pass have left, of `parts` equal ones."""
    pieces: list[tuple[Span, SplitCursor | None]]
    pieces = [(split.span, split) for cursor in cursors for split in cursor.begun]
    pieces += [(span, None) for cursor in cursors for span in cursor.spans]
    weights = [_weight_left(order, span, split) for span, split in pieces]
    total = sum(weights)
    slack = total // parts // order.rules.slack_divisor
    begun, spans, before = [], [], 0
    for (span, split), weight in zip(pieces, weights, strict=True):
        low = _cut(order, span, total * part // parts - before, weight, slack)
        high = _cut(order, span, total * (part + 1) // parts - before, weight, slack)
        before += weight
        if low >= high:
            continue
        if split is None:
            spans.append(Span(low, high))
        else:
            base = split.ordinal * UNIT
            begun.append(split._replace(low=low - base, high=high - base, begin=0, stride=0))
    return Cursor(cursors[0].epoch, tuple(begun), tuple(spans), cursors[0].eager)


def _cursor_over(span: Span, epoch: int) -> Cursor:
    return Cursor(epoch, (), (span,) if span.start < span.stop else ())


def _weight_left(order: SplitOrder, span: Span, begun: SplitCursor | None) -> int:
    weight = order.weight_of(span)
    if begun is not None and begun.chunk:
        # Sizes are estimates, so a split that seems finished still counts a little.
        size = order.table.shape(order[begun.ordinal]).size
        weight = weight * max(size - begun.chunk * order.table.chunk_bytes, size // 16) // size
    return max(weight, 1)


def _cut(order: SplitOrder, span: Span, amount: int, weight: int, slack: int) -> int:
    """The point with `amount` of a span's `weight` before it, or a split's end within `slack`."""
    if not 0 < amount < weight:
        return span.start if amount <= 0 else span.stop
    target = order.weight_before(span.start) + order.weight_of(span) * amount // weight
    point = order.point_at(target)
    nearest = (point + UNIT // 2) // UNIT * UNIT
    if abs(order.weight_before(nearest) - target) <= slack:
        point = nearest
    return min(max(point, span.start), span.stop)


def _divide_windows(windows: Sequence[OpenWindow], part: int, parts: int) -> tuple[OpenWindow, ...]:
    """Share number `part` of the rows that some windows have left, of `parts` equal ones."""
    total = sum(window.rows for window in windows)
    low, high = total * part // parts, total * (part + 1) // parts
    ours = []
    for window in windows:
        start, stop = window.start + max(low, 0), window.start + min(high, window.rows)
        if start < stop:
            ours.append(window._replace(start=start, stop=stop))
        low, high = low - window.rows, high - window.rows
    return tuple(ours)


class _RowLine:
    """A pass's line, measured in rows. All of its splits must be small enough to share by rows."""

    def __init__(self, order: SplitOrder, counts: Counts, rules: SourceRules) -> None:
        self._length, self._rules = order.length, rules
        self._chunks = [counts[order[ordinal]] for ordinal in range(len(order.table))]
        self._rows_before = [0, *accumulate(map(sum, self._chunks))]

    def cut(self, part: int, parts: int) -> int:
        """The point at which share number `part` of `parts` begins."""
        if part in (0, parts) or not self._rows_before[-1]:
            return self._length if part else 0
        rows = self._rows_before[-1] * part // parts
        ordinal = bisect_right(self._rows_before, rows) - 1
        chunks = list(enumerate(self._chunks[ordinal]))

        def rows_below(high: int) -> int:
            below = Portion(0, high)
            return sum(len(below.rows_of(count, chunk, self._rules)) for chunk, count in chunks)

        inside = rows - self._rows_before[ordinal]
        return ordinal * UNIT + bisect_left(range(UNIT), inside, key=rows_below)
