"""How ranks settle on one number of rows, and check that they read the same data.

Ranks talk through the process group's store, never a collective. A rank publishes how many rows
it has, at least, before it delivers any of them. So whatever another rank needs to know for a
step is there before this one can block in that step's all-reduce.
"""

import json
import time
import warnings
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Literal, NamedTuple, TypeAlias

from ..job import Job
from ..order.batching import batcher_of
from ..order.cursors import Position
from ..order.shares import Shares
from ..order.state import Progress, differences
from ..runtime.ranks import RankInfo, group_store, process_group

WARN_SECONDS = 30.0
_ASK_SECONDS = 0.002
_ONE_RANK = "If only one rank uses this loader, give it rank=0, world_size=1."

Uneven: TypeAlias = Literal["pad", "drop", "allow"]
# What is left at some ranks' positions in an epoch, in the batcher's unit. It may read all the
# data: a last resort.
Measure: TypeAlias = Callable[[Shares, int, list[Position]], list[int]]

_checked_loaders = count()


class Agreement:
    """How a rank learns how many rows it may deliver. A batch of varying size counts as one.

    This base holds in an epoch that hasn't begun, whatever the ranks will then settle on: only a
    rank that pads is sure to deliver its own rows.
    """

    is_saved = True  # a state must hold the final limit, as the rank's own rows don't tell it

    def __init__(self, pad: bool = False) -> None:
        self._pad = pad

    def unsettled(self) -> "Agreement":
        """The agreement for the next epoch, until that begins."""
        return Agreement(self._pad)

    def limit(self, own: int, final: bool, wanted: int) -> tuple[int, bool]:
        """How many rows every rank delivers at least, and whether that is all. Never blocks.

        This rank has at least `own` rows, or just that many if `final`.
        """
        return own if self._pad else 0, False

    def waited(self, seconds: float) -> None:
        """Called with the time that the training loop has waited for a higher limit."""

    def leave(self) -> None:
        """Called when the pass is over."""


class Alone(Agreement):
    """For a rank that delivers just its own rows."""

    is_saved = False

    def unsettled(self) -> Agreement:
        return self

    def limit(self, own: int, final: bool, wanted: int) -> tuple[int, bool]:
        return own, final


class Counted(Agreement):
    """The limit is known from a count of every rank's rows."""

    def __init__(self, rows: int, pad: bool) -> None:
        super().__init__(pad)
        self.rows = rows

    def limit(self, own: int, final: bool, wanted: int) -> tuple[int, bool]:
        if (own > self.rows) if self._pad else (final and own < self.rows):
            raise RuntimeError(
                "This rank's rows differ from those that were counted. A map or filter must "
                "draw its randomness from `rng`, or the ranks need a process group."
            )
        return self.rows, not self._pad or final


class _Rows(NamedTuple):
    rows: int  # a rank has at least this many
    final: bool  # it has exactly that many


class _ThroughStore(Agreement):
    """One pass's agreement. As with collectives, all ranks must begin their passes in one order."""

    def __init__(self, store: Any, rank: RankInfo, pad: bool, facts: dict[str, Any]) -> None:
        super().__init__(pad)
        self._store, self._rank, self._facts = store, rank.rank, facts
        self._process = process_group().get_rank()
        self._pass = store.add(f"turn/{self._process}", 1)
        self._keys = [f"{self._pass}/rows/{other}" for other in range(rank.world_size)]
        self._published = _Rows(0, False)
        self._known: list[_Rows] = []  # empty until every rank has begun
        self._ask_after, self._warned, self._settled = 0.0, False, False
        store.set(f"{self._pass}/facts/{self._rank}", json.dumps(facts))
        store.compare_set(self._keys[self._rank], "", json.dumps(self._published))

    def limit(self, own: int, final: bool, wanted: int) -> tuple[int, bool]:
        rows, ended = self._published
        if final != ended or rows < min(own, wanted):
            self._published = _Rows(own, final)
            self._store.set(self._keys[self._rank], json.dumps(self._published))
        limit, settled = self._decide()
        may_ask = not self._known or final or not self._pad
        if limit < wanted and not settled and may_ask and time.monotonic() >= self._ask_after:
            self._ask()
            limit, settled = self._decide()
        if settled and not self._settled:
            self._settled = True
            self._store.add(f"{self._pass}/settled", 1)
        return limit, settled

    def _decide(self) -> tuple[int, bool]:
        if not self._known:
            return 0, False
        self._known[self._rank] = self._published
        if self._pad:
            return max(self._known).rows, all(final for _, final in self._known)
        fewest = min(self._known).rows
        return fewest, (fewest, True) in self._known

    def _ask(self) -> None:
        began = time.monotonic()
        if not self._known and self._store.check(self._keys):
            keys = [key.replace("/rows/", "/facts/") for key in self._keys]
            for other, facts in enumerate(self._store.multi_get(keys)):
                _compare(self._facts, json.loads(facts), f"rank {other}")
            self._known = [_Rows(0, False)] * len(keys)
        if self._known:
            self._known = [_Rows(*json.loads(value)) for value in self._store.multi_get(self._keys)]
        self._ask_after = time.monotonic() + max(_ASK_SECONDS, 4 * (time.monotonic() - began))

    def waited(self, seconds: float) -> None:
        timeout = self._store.timeout.total_seconds()
        if seconds > timeout or (seconds > WARN_SECONDS and not self._warned):
            if self._known:
                late = [r for r, (rows, final) in enumerate(self._known) if not final]
            else:
                late = [r for r, key in enumerate(self._keys) if not self._store.check([key])]
            others = [rank for rank in late if rank != self._rank][:8]
            what = f"Rank {self._rank} has waited {seconds:.0f} s for ranks {others} to iterate."
            if seconds > timeout:
                raise TimeoutError(f"{what} {_ONE_RANK}")
            self._warned = True
            warnings.warn(f"{what} {_ONE_RANK}", RuntimeWarning, stacklevel=2)

    def leave(self) -> None:
        """The store may live in the first process, which must not exit while others need it."""
        deadline = time.monotonic() + WARN_SECONDS
        while self._process == 0 and time.monotonic() < deadline:
            if self._store.add(f"{self._pass}/settled", 0) >= len(self._keys):
                return
            time.sleep(_ASK_SECONDS)


def _compare(ours: dict[str, Any], theirs: dict[str, Any], who: str) -> None:
    if found := differences(ours, theirs, "here", f"on {who}"):
        raise RuntimeError(
            f"The ranks disagree, so they would repeat and lose rows: {found}. Give every rank the "
            f"same files, seed and epoch, and begin their loaders in the same order. {_ONE_RANK}"
        )


class EqualSteps:
    """Chooses each pass's agreement, and counts a rank's steps ahead of time."""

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
        """Choose the agreement for a pass that begins at `progress`."""
        rank, pad = shares.rank, self._uneven == "pad"
        store = group_store(rank)
        facts = {**facts, "epoch": progress.epoch, "world_size": rank.world_size}
        sees_all = job.is_replayable and all(scope == "world" for scope in job.scopes)
        if not sees_all:  # each host or rank has files of its own
            own = ("files", "split", "columns", "types", "rules")
            facts = {name: fact for name, fact in facts.items() if not name.startswith(own)}
        if self._uneven == "allow" or shares.repeats:
            if store is not None:
                self._compare_with_first(store, facts, shares)
            return Alone()
        if store is not None:
            return _ThroughStore(store, rank, pad, {**facts, "step": progress.batches})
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
        """Where ranks can't ask each other, count the limit while the old states are at hand."""
        rank = shares.rank
        is_alone = rank.world_size == 1 or self._uneven == "allow" or shares.repeats
        if is_alone or group_store(rank) is not None:
            return None
        done = batcher_of(shares.sources.rules.settings).amount(progress.rows, progress.batches)
        starts = [shares.inherit(old, other)[0] for other in range(rank.world_size)]
        return done + self._agreed(measure(shares, progress.epoch, starts))

    def amount(self, shares: Shares, epoch: int, measure: Measure) -> int:
        """How much this rank delivers in a whole epoch, in the batcher's unit."""
        world = shares.rank.world_size
        ranks = [shares.rank.rank] if self._uneven == "allow" else range(world)
        starts = [shares.start(epoch, RankInfo(rank, world))[0] for rank in ranks]
        return self._agreed(measure(shares, epoch, starts))

    def _agreed(self, amounts: list[int]) -> int:
        return min(amounts) if self._uneven == "drop" else max(amounts)

    def _compare_with_first(self, store: Any, facts: dict[str, Any], shares: Shares) -> None:
        """Check this rank against whichever came first, which takes no waiting."""
        if shares.repeats or not shares.sources.rules.settings.shuffle:
            facts["epoch"] = 0  # it doesn't decide the shares
        if self._loader is None:
            self._loader = next(_checked_loaders)
        elif facts["epoch"] != self._compared_epoch:
            self._comparison += 1
        self._compared_epoch = facts["epoch"]
        key = f"first/{self._loader}/{self._comparison}"
        try:
            first = store.compare_set(key, "", json.dumps(facts))
        except RuntimeError:  # the store went with a rank that has finished
            return
        _compare(facts, json.loads(first), "another rank")
