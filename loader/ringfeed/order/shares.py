"""Sharing the sources among ranks, and sharing out again what is left when their number changes.

Every rank computes the same cuts, with no talk between them, and each cut is the end of one share
and the start of the next. So every row is in exactly one share.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Protocol, TypeAlias

from ringfeed_readers.memory import ceil_div

from ..runtime.ranks import RankInfo, Scope
from .cursors import (
    FINISHED,
    UNIT,
    Cursor,
    OpenWindow,
    Position,
    Span,
    SplitCursor,
    SplitOrder,
    SplitShape,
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
            line = self._row_line(epoch)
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

    def steady_rows(self, *, fewest: bool) -> int | None:
        """The most rows that a share has in any epoch, or the fewest. None without `slots`."""
        if self.counts is None or not (slots := self.sources.rules.sources[0].slots):
            return None
        # A cut falls on a point of the line, and a point of a huge split holds several rows.
        on_a_point = max(
            ceil_div(len(chunks), slots) * ceil_div(max(chunks, default=0) * slots, UNIT)
            for chunks in (*self.counts, [1])
        )
        rows, ranks, error = sum(map(sum, self.counts)), self.rank.world_size, on_a_point - 1
        return max(0, rows // ranks - error) if fewest else ceil_div(rows, ranks) + error

    def rows_left(self, position: Position, counts: Counts) -> int:
        """How many rows the only source has left at a position, not counting padding."""
        if position.padding:
            return 0
        rows, (rules,) = sum(window.rows for window in position.windows), self.sources.rules.sources
        for cursor in position.cursors:
            order = self.order(0, cursor.epoch)
            for left in (*cursor.begun, *splits_in(cursor.spans)):
                split = order[left.ordinal]
                rows += _rows_left(left, order.table.shape(split), counts[split], rules)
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
        world, total = self.rank.world_size, sum(window.rows for window in windows)
        low, high = (total * part // world for part in (rank, rank + 1))
        if self.counts is not None and self.sources.rules.sources[0].slots:
            cursors = [self._row_line(e).divide(left[e], rank, world) for e in left]
            # The first ranks get the cursors' odd rows, so the last ones get the windows'.
            low, high = (total - _rows_before(total, world - n, world) for n in (rank, rank + 1))
        else:
            cursors = [divide(self.order(source, e), left[e], rank, world) for e in sorted(left)]
        cursors_left = tuple(cursor for cursor in cursors if cursor.begun or cursor.spans)
        return Position(_rows_of_windows(windows, low, high), cursors_left, next_pass)

    def _row_line(self, epoch: int) -> "_RowLine":
        if epoch not in self._row_lines:
            assert self.counts is not None
            (rules,) = self.sources.rules.sources
            self._row_lines = {epoch: _RowLine(self.order(0, epoch), self.counts, rules)}
        return self._row_lines[epoch]


def share(order: SplitOrder, epoch: int, part: int, parts: int) -> Cursor:
    """Share number `part` of a whole pass, of `parts` that are equal in bytes."""
    whole = _cursor_over(Span(0, order.length), epoch)
    return whole if parts == 1 else divide(order, [whole], part, parts)


def divide(order: SplitOrder, cursors: Sequence[Cursor], part: int, parts: int) -> Cursor:
    """Share number `part` of all that some cursors of one pass have left, of `parts` equal ones."""
    weights = [_weight_left(order, *piece) for piece in _pieces_of(cursors)]
    total = sum(weights)
    slack = total // parts // order.rules.slack_divisor
    ends = total * part // parts, total * (part + 1) // parts
    return _between(cursors, weights, ends, partial(_cut, order, slack))


class _Piece(NamedTuple):
    """A stretch of the line that is left."""

    span: Span
    begun: SplitCursor | None  # if it lies in a split that has begun


def _pieces_of(cursors: Sequence[Cursor]) -> list[_Piece]:
    begun = [_Piece(split.span, split) for cursor in cursors for split in cursor.begun]
    return begun + [_Piece(span, None) for cursor in cursors for span in cursor.spans]


def _between(
    cursors: Sequence[Cursor],
    weights: list[int],
    ends: tuple[int, int],
    cut: Callable[[_Piece, int, int], int],
) -> Cursor:
    """What lies between two weights. `cut` finds the point for an amount of a piece's weight."""

    def point(piece: _Piece, amount: int, weight: int) -> int:
        if 0 < amount < weight:
            return cut(piece, amount, weight)
        return piece.span.start if amount <= 0 else piece.span.stop

    begun, spans, before = [], [], 0
    for piece, weight in zip(_pieces_of(cursors), weights, strict=True):
        low, high = (point(piece, end - before, weight) for end in ends)
        split, before = piece.begun, before + weight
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


def _cut(order: SplitOrder, slack: int, piece: _Piece, amount: int, weight: int) -> int:
    """The point with `amount` of a piece's `weight` before it, or a split's end in `slack`."""
    span = piece.span
    target = order.weight_before(span.start) + order.weight_of(span) * amount // weight
    point = order.point_at(target)
    nearest = (point + UNIT // 2) // UNIT * UNIT
    if abs(order.weight_before(nearest) - target) <= slack:
        point = nearest
    return min(max(point, span.start), span.stop)


def _rows_before(total: int, part: int, parts: int) -> int:
    """The rows in the shares before number `part`, if the first shares get the odd ones."""
    return total // parts * part + min(part, total % parts)


def _rows_of_windows(windows: Sequence[OpenWindow], low: int, high: int) -> tuple[OpenWindow, ...]:
    """Rows `low..high` of all that some windows have left."""
    ours = []
    for window in windows:
        start, stop = window.start + max(low, 0), window.start + min(high, window.rows)
        if start < stop:
            ours.append(window._replace(start=start, stop=stop))
        low, high = low - window.rows, high - window.rows
    return tuple(ours)


def _rows_left(
    left: SplitCursor, shape: SplitShape, counts: Sequence[int], rules: SourceRules
) -> int:
    """The rows that a cursor has left of its split, whose chunks have `counts` rows."""
    rows = 0
    for chunk in range(left.chunk, len(counts)):
        own = left.portion if shape.is_one_chunk else kept(chunk, left.portion, shape.size, rules)
        rows += len(own.rows_of(counts[chunk], chunk, rules)) if own else 0
    return rows


class _RowLine:
    """A pass's line, measured in rows. Its splits have slots, or are all shared by rows."""

    def __init__(self, order: SplitOrder, counts: Counts, rules: SourceRules) -> None:
        self._order, self._rules = order, rules
        self._chunks = [counts[order[ordinal]] for ordinal in range(len(order.table))]
        self._rows_before = [0, *accumulate(map(sum, self._chunks))]

    def cut(self, part: int, parts: int) -> int:
        """The point at which share number `part` of `parts` begins."""
        if part in (0, parts) or not self._rows_before[-1]:
            return self._order.length if part else 0
        rows = self._rows_before[-1] * part // parts
        ordinal = bisect_right(self._rows_before, rows) - 1
        start, inside = ordinal * UNIT, rows - self._rows_before[ordinal]
        return self._point(_Piece(Span(start, start + UNIT), SplitCursor(ordinal)), inside)

    def divide(self, cursors: Sequence[Cursor], part: int, parts: int) -> Cursor:
        """Share number `part` of the rows that some cursors have left, of `parts` equal ones."""
        rows = [self._rows_in(piece, piece.span.stop) for piece in _pieces_of(cursors)]
        low, high = (_rows_before(sum(rows), n, parts) for n in (part, part + 1))
        return _between(cursors, rows, (low, high), lambda piece, n, _: self._point(piece, n))

    def _point(self, piece: _Piece, rows: int) -> int:
        """The first point that has `rows` of a piece's rows before it."""
        points = range(*piece.span)
        return points.start + bisect_left(points, rows, key=partial(self._rows_in, piece))

    def _rows_in(self, piece: _Piece, stop: int) -> int:
        """How many of a piece's rows lie before the point `stop`."""
        if (left := piece.begun) is None:
            return self._rows_up_to(stop) - self._rows_up_to(piece.span.start)
        return self._rows_of(left._replace(high=stop - left.ordinal * UNIT))

    def _rows_up_to(self, point: int) -> int:
        ordinal, high = divmod(point, UNIT)
        return self._rows_before[ordinal] + (
            high and self._rows_of(SplitCursor(ordinal, high=high))
        )

    def _rows_of(self, left: SplitCursor) -> int:
        shape = self._order.table.shape(self._order[left.ordinal])
        return _rows_left(left, shape, self._chunks[left.ordinal], self._rules)
