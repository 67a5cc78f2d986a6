"""A rank's shares of the sources, and what they become when the number of ranks changes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from .cursors import (
    FINISHED,
    Cursor,
    OpenWindow,
    Position,
    divide,
    divide_windows,
    kept,
    lanes_in,
    share,
)
from .ranks import RankInfo, Scope
from .rules import Rules
from .splits import SplitOrder, SplitTable

Counts: TypeAlias = Sequence[Sequence[int]]  # rows by split, then by chunk


class Sources(Protocol):
    @property
    def rules(self) -> Rules: ...

    @property
    def tables(self) -> Sequence[SplitTable]: ...

    @property
    def scopes(self) -> Sequence[Scope]: ...


@dataclass
class Shares:
    sources: Sources
    rank: RankInfo
    _orders: dict[int, tuple[int, SplitOrder]] = field(default_factory=dict, init=False)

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

    def is_eager(self, source: int) -> bool:
        """Whether a chunk ends wherever a read does."""
        return self.sources.rules.sources[source].eager_alone and self.parts(source) == 1

    def cursor(self, source: int, epoch: int, rank: RankInfo | None = None) -> Cursor:
        """A rank's share of one pass. Taking turns gives it another, even of a single file."""
        part, parts = (rank or self.rank).within(self.sources.scopes[source])
        if self.sources.rules.settings.shuffle or self.repeats:
            part = (part + epoch) % parts
        return share(self.order(source, epoch), epoch, part, parts)

    def start(self, epoch: int, rank: RankInfo | None = None) -> tuple[Position, ...]:
        """Each source's position before the first batch."""
        if self.repeats:
            return tuple(FINISHED for _ in self.sources.tables)
        return (Position((), (self.cursor(0, epoch, rank),), 0),)

    def inherit(self, old: Sequence[tuple[Position, ...]], rank: int) -> tuple[Position, ...]:
        """A rank's part of all that another number of ranks had left."""
        by_source = zip(*old, strict=True)
        return tuple(self._inherit(source, own, rank) for source, own in enumerate(by_source))

    def rows_left(self, position: Position, counts: Counts) -> int:
        """The rows that are left of the only source at a position, padding aside."""
        if position.padding:
            return 0
        rows, (rules,) = sum(window.rows for window in position.windows), self.sources.rules.sources
        for cursor in position.cursors:
            order = self.order(0, cursor.epoch)
            for lane in (*cursor.lanes, *lanes_in(cursor.spans)):
                split = order[lane.position]
                shape = order.table.shape(split)
                size = 0 if shape.is_one_chunk else shape.size
                for chunk in range(lane.chunk, len(counts[split])):
                    if stretch := kept(chunk, lane.stretch, size, rules):
                        rows += len(stretch.rows_of(counts[split][chunk]))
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
        cursors_left = tuple(cursor for cursor in cursors if cursor.lanes or cursor.spans)
        return Position(divide_windows(windows, rank, world), cursors_left, next_pass)
