"""A rank's shares of a job's sources, and what they become when the number of ranks changes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..job import Job
from ..steps.functions import derive
from .cursors import Cursor, OpenWindow, Position, divide, divide_windows, share
from .ranks import Place
from .splits import SplitOrder


@dataclass
class Shares:
    job: Job
    place: Place
    endless: bool
    _orders: dict[int, tuple[int, SplitOrder]] = field(default_factory=dict)

    def order(self, feed: int, epoch: int) -> SplitOrder:
        """The order of a source's splits in one pass, which is the same on every rank."""
        if feed not in self._orders or self._orders[feed][0] != epoch:
            shuffled = self.job.shuffle and not self.job.feeds[feed].has_pipe
            seed = derive(self.job.seed, "splits", feed, epoch) if shuffled else None
            self._orders[feed] = epoch, SplitOrder(self.job.feeds[feed].table, seed)
        return self._orders[feed][1]

    def parts(self, feed: int) -> int:
        """How many ranks share a source."""
        return self.place.within(self.job.feeds[feed].scope)[1]

    def cursor(self, feed: int, epoch: int, place: Place | None = None) -> Cursor:
        """A rank's share of one pass. Taking turns gives it another, even of a single file."""
        part, parts = (place or self.place).within(self.job.feeds[feed].scope)
        turn = epoch if self.job.shuffle or self.endless else 0
        return share(self.order(feed, epoch), epoch, (part + turn) % parts, parts)

    def start(self, epoch: int, place: Place | None = None) -> tuple[Position, ...]:
        """Each source's position before the first batch."""
        if self.endless:
            return tuple(Position((), (), 0) for _ in self.job.feeds)
        return (Position((), (self.cursor(0, epoch, place),), 0),)

    def inherit(self, old: Sequence[tuple[Position, ...]], rank: int) -> tuple[Position, ...]:
        """A rank's part of all that another number of ranks had left."""
        return tuple(
            self._inherit(feed, [p[feed] for p in old], rank) for feed in range(len(old[0]))
        )

    def _inherit(self, feed: int, old: list[Position], rank: int) -> Position:
        if self.job.feeds[feed].scope != "world":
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
                left[epoch].append(self.cursor(feed, epoch, Place(old_rank, len(old))))
        world = self.place.world_size
        cursors = (divide(self.order(feed, e), left[e], rank, world) for e in sorted(left))
        cursors_left = tuple(cursor for cursor in cursors if cursor.lanes or cursor.spans)
        return Position(divide_windows(windows, rank, world), cursors_left, next_pass)
