"""Choosing the agreement for a pass, and counting a rank's steps ahead of time."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Literal, TypeAlias

from ...job import Job
from ...order.batches.batchers import batcher_of
from ...order.cursors import Position
from ...order.ranks import RankInfo
from ...order.shares import Shares
from ...order.state.progress import Progress
from .agreements import Agreement, Alone, Counted
from .store import ThroughStore, compare_without_waiting, group_store

Uneven: TypeAlias = Literal["pad", "drop", "allow"]
# What is left at some ranks' positions in an epoch, in the batcher's unit. It may read all the
# data: a last resort.
Measure: TypeAlias = Callable[[Shares, int, list[Position]], list[int]]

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
        measure: Measure,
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
        return Counted(self.amount(shares, progress.epoch, measure), pad)

    def limit_after_resize(
        self,
        shares: Shares,
        progress: Progress,
        old: Sequence[tuple[Position, ...]],
        measure: Measure,
    ) -> int | None:
        """Where ranks can't ask each other, it must be counted while the old states are at hand."""
        rank = shares.rank
        is_alone = rank.world_size == 1 or self._uneven == "allow" or shares.repeats
        if is_alone or group_store(rank) is not None:
            return None
        done = batcher_of(shares.sources.rules.settings).amount(progress.rows, progress.batches)
        starts = [shares.inherit(old, other)[0] for other in range(rank.world_size)]
        return done + self._agreed(measure(shares, progress.epoch, starts))

    def amount(self, shares: Shares, epoch: int, measure: Measure) -> int:
        """That this rank delivers in a whole epoch."""
        world = shares.rank.world_size
        ranks = [shares.rank.rank] if self._uneven == "allow" else range(world)
        starts = [shares.start(epoch, RankInfo(rank, world))[0] for rank in ranks]
        return self._agreed(measure(shares, epoch, starts))

    def _agreed(self, amounts: list[int]) -> int:
        return min(amounts) if self._uneven == "drop" else max(amounts)

    def _compare(self, store: Any, facts: dict[str, Any], shares: Shares) -> None:
        if shares.repeats or not shares.sources.rules.settings.shuffle:
            facts["epoch"] = 0  # it doesn't decide the shares
        if self._loader is None:
            self._loader = next(_checked_loaders)
        elif facts["epoch"] != self._compared_epoch:
            self._comparison += 1
        self._compared_epoch = facts["epoch"]
        compare_without_waiting(store, f"{self._loader}/{self._comparison}", facts)
