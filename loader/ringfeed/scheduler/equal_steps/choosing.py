"""Choosing the agreement for a pass, and counting a rank's steps ahead of time."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Literal, TypeAlias

from ...job import Job
from ...order.cursors import Position
from ...order.ranks import RankInfo
from ...order.shares import Counts, Shares
from ...order.state.progress import Progress
from .agreements import Agreement, Alone, Counted
from .store import ThroughStore, compare_without_waiting, group_store

Uneven: TypeAlias = Literal["pad", "drop", "allow"]
# From an epoch, and whether chunks end where reads do. It may read all the data: a last resort.
CountsOf: TypeAlias = Callable[[int, bool], Counts]

_checked_loaders = count()


class EqualSteps:
    def __init__(self, uneven: Uneven) -> None:
        self._uneven = uneven
        self._loader: int | None = None  # its number among those that compare themselves
        self._comparison, self._compared_epoch = 0, 0

    def agree(
        self,
        job: Job,
        shares: Shares,
        progress: Progress,
        facts: dict[str, Any],
        counts_of: CountsOf,
    ) -> Agreement:
        """For a pass from `progress`."""
        rank, pad = shares.rank, self._uneven == "pad"
        store = group_store(rank)
        facts = {**facts, "epoch": progress.epoch, "world_size": rank.world_size}
        sees_all = job.can_read_again and all(scope == "world" for scope in job.scopes)
        if not sees_all:  # each host or rank has files of its own
            own = ("files", "split", "columns", "types", "rules")
            facts = {name: fact for name, fact in facts.items() if not name.startswith(own)}
        if self._uneven == "allow" or shares.repeats:
            if store is not None:
                self._compare(store, facts, shares)
            return Alone()
        if store is not None:
            return ThroughStore(store, rank, pad, {**facts, "step": progress.batches})
        if progress.limit is not None:
            return Counted(progress.limit, pad)
        if not sees_all or progress.resized:
            raise RuntimeError(
                f"Equal steps (uneven={self._uneven!r}) need the other ranks' row counts, "
                "which can't be counted here. Call torch.distributed.init_process_group() first, "
                "with any backend but 'mpi', or pass steps_per_epoch=, or uneven='allow'."
            )
        return Counted(self.rows(shares, progress.epoch, counts_of(progress.epoch, False)), pad)

    def limit_after_resize(
        self,
        shares: Shares,
        progress: Progress,
        old: Sequence[tuple[Position, ...]],
        counts_of: CountsOf,
    ) -> int | None:
        """Where ranks can't ask each other, it must be counted while the old states are at hand."""
        rank = shares.rank
        is_alone = rank.world_size == 1 or self._uneven == "allow" or shares.repeats
        if is_alone or group_store(rank) is not None:
            return None
        is_eager = any(cursor.eager for (position,) in old for cursor in position.cursors)
        starts = [shares.inherit(old, other) for other in range(rank.world_size)]
        return progress.rows + self._agreed(shares, starts, counts_of(progress.epoch, is_eager))

    def rows(self, shares: Shares, epoch: int, counts: Counts) -> int:
        """The rows that this rank delivers in a whole epoch."""
        world = shares.rank.world_size
        ranks = [shares.rank.rank] if self._uneven == "allow" else range(world)
        starts = [shares.start(epoch, RankInfo(rank, world)) for rank in ranks]
        return self._agreed(shares, starts, counts)

    def _agreed(self, shares: Shares, starts: list[tuple[Position, ...]], counts: Counts) -> int:
        rows = [shares.rows_left(position, counts) for (position,) in starts]
        return min(rows) if self._uneven == "drop" else max(rows)

    def _compare(self, store: Any, facts: dict[str, Any], shares: Shares) -> None:
        if shares.repeats or not shares.sources.rules.settings.shuffle:
            facts["epoch"] = 0  # it doesn't decide the shares
        if self._loader is None:
            self._loader = next(_checked_loaders)
        elif facts["epoch"] != self._compared_epoch:
            self._comparison += 1
        self._compared_epoch = facts["epoch"]
        compare_without_waiting(store, f"{self._loader}/{self._comparison}", facts)
