"""How ranks settle on one number of steps.

A rank publishes how many rows it has, at least, before it delivers any of them. So whatever another
rank needs to know for a step is there before this one can block in that step's all-reduce.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from ringfeed_readers.memory import ceil_div

from ..job import Job
from ..order.batching import Batcher, Left
from ..order.cursors import Position
from ..order.shares import Shares
from ..order.state import Progress
from ..runtime.ranks import Members, RankInfo, group_store, process_group
from .peers import ASK_SECONDS, Meeting, NeedsCount, Patience, compare

_CHOOSE = (
    "To train, pass uneven='pad', which repeats rows. To evaluate, pass valid_column=, which marks "
    "the repeats, or uneven='allow'."
)
RECOUNTED = (
    "This rank's rows differ from those that were counted. A map or filter must draw its "
    "randomness from `rng`, or the ranks need uneven='pad' and a process group."
)

# With None, a rank that is short of rows makes smaller batches.
Uneven: TypeAlias = Literal["pad", "drop", "allow"] | None
# What is left at some ranks' positions in an epoch. It may read all the data: a last resort.
Measure: TypeAlias = Callable[[Shares, int, list[Position]], list[Left]]


class Agreement:
    """How a rank learns how many rows it may deliver. A batch of varying size counts as one.

    This base holds in an epoch that hasn't begun, whatever the ranks will then settle on: only a
    rank that pads is sure to deliver its own rows.
    """

    is_saved = True  # a state must hold the final limit, as the rank's own rows don't tell it
    known_limit: int | None = None  # if it is settled before the pass begins
    holds_back = False  # a rank that is short keeps its last rows for the limit's steps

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
        self._rows = self.known_limit = rows

    def limit(self, own: int, final: bool, wanted: int) -> tuple[int, bool]:
        if (own > self._rows) if self._pad else (final and own < self._rows):
            raise RuntimeError(RECOUNTED)
        return self._rows, not self._pad or final


@dataclass(kw_only=True)
class Spread(Agreement):
    """All ranks take `steps` more steps, and this one spreads what it has left over them."""

    rows: int
    batches: int  # that those rows would make, if none were split
    steps: int
    known_limit: int  # the steps in the whole epoch

    def unsettled(self) -> Agreement:
        return self

    def split(self, rows: int) -> list[int]:
        """Take the next batch, and return the sizes of the steps that it is delivered in.

        A batch is split only into pieces of about the mean size that is left, or larger. Each piece
        depends on nothing but what is left, so a resume finds the same ones.
        """
        sizes = []
        while rows:
            size = rows
            if self.steps > self.batches:
                pieces = max(1, rows * self.steps // self.rows)
                size = max(1, min(ceil_div(rows, pieces), self.rows - self.steps + 1))
            sizes.append(size)
            rows, self.rows, self.steps = rows - size, self.rows - size, self.steps - 1
        self.batches -= 1
        return sizes


class _Rows(NamedTuple):
    rows: int  # a rank has at least this many
    final: bool  # it has exactly that many


class _ThroughStore(Agreement):
    """The ranks tell each other their rows as they read them, so nothing is counted first."""

    def __init__(self, meeting: Meeting, pad: bool, facts: dict[str, Any], steady: int | None):
        """`steady` is what every epoch delivers, if the shares were cut by counted rows."""
        super().__init__(pad)
        self._meeting, self._store, self._rank = meeting, meeting.store, meeting.rank.rank
        self._keys, self._steady = meeting.keys("rows"), steady
        self._known = [_Rows(0, False)] * len(self._keys)
        self._published = _Rows(0, False)
        self._ask_after, self._settled = 0.0, False
        self._patience = Patience(self._store, self._late, "iterate")
        # Another process may be the same rank, and may have published more already.
        self._store.compare_set(self._keys[self._rank], "", json.dumps(self._published))
        meeting.exchange(facts)

    def limit(self, own: int, final: bool, wanted: int) -> tuple[int, bool]:
        if self._steady is not None and self._pad:
            own = max(own, self._steady)
        elif self._steady is not None and own >= self._steady:
            own, final = self._steady, True
        rows, ended = self._published
        if final != ended or rows < min(own, wanted):
            self._published = _Rows(own, final)
            self._store.set(self._keys[self._rank], json.dumps(self._published))
        limit, settled = self._decide()
        may_ask = final or not self._pad
        if limit < wanted and not settled and may_ask and time.monotonic() >= self._ask_after:
            self._ask()
            limit, settled = self._decide()
        if settled and not self._settled:
            self._settled = True
            self._meeting.reach("settled")
        return limit, settled

    def _decide(self) -> tuple[int, bool]:
        self._known[self._rank] = self._published
        if self._pad:
            return max(self._known).rows, all(final for _, final in self._known)
        fewest = min(self._known).rows
        return fewest, (fewest, True) in self._known

    def _ask(self) -> None:
        began = time.monotonic()
        self._known = [_Rows(*json.loads(value)) for value in self._store.multi_get(self._keys)]
        self._ask_after = time.monotonic() + max(ASK_SECONDS, 4 * (time.monotonic() - began))

    def _late(self) -> list[int]:
        known = zip(self._meeting.processes, self._known, strict=True)
        return [
            process for process, told in known if not told.final and told is not self._published
        ]

    def waited(self, seconds: float) -> None:
        self._patience.waited(seconds)

    def leave(self) -> None:
        self._meeting.outstay("settled")


class EqualSteps:
    """Chooses each pass's agreement, and counts a rank's steps ahead of time."""

    def __init__(self, job: Job, uneven: Uneven, members: Members) -> None:
        self._job, self._uneven, self._members = job, uneven, members
        self._loader: int | None = None  # its number among those that compare themselves
        self._comparison, self._compared_epoch = 0, 0

    def agree(
        self,
        shares: Shares,
        progress: Progress,
        facts: dict[str, Any],
        measure: Measure,
        may_pad: bool,
    ) -> Agreement:
        """Choose the agreement for a pass that begins at `progress`."""
        job, rank, pad = self._job, shares.rank, self._uneven != "drop"
        store = group_store(rank.world_size, self._members)
        facts = {**facts, "epoch": progress.epoch, "world_size": rank.world_size}
        if not job.is_seen_by_all:  # each host or rank has files of its own
            own = ("files", "split", "columns", "types", "rules")
            facts = {name: fact for name, fact in facts.items() if not name.startswith(own)}
        if self._uneven == "allow" or shares.repeats:
            if store is not None:
                self._compare_with_first(store, facts, shares)
            return Alone()
        is_countable = job.is_seen_by_all and not progress.resized
        if store is None and progress.limit is None and not is_countable:
            raise RuntimeError(
                "Equal steps need the other ranks' row counts, which can't be counted here. Call "
                "torch.distributed.init_process_group() first, with any backend but 'mpi', or "
                "pass steps_per_epoch=, or uneven='allow'."
            )
        facts["step"] = progress.batches
        if self._uneven is None and job.is_replayable:
            try:
                return self._spread(shares, progress, facts, measure)
            except NeedsCount:
                if not may_pad:
                    raise
        if store is not None:
            steady = None if progress.resized else shares.steady_rows(fewest=not pad)
            agreement = _ThroughStore(Meeting(rank, self._members), pad, facts, steady)
            agreement.holds_back = self._uneven is None and not job.is_replayable
            if agreement.holds_back and not job.batcher.counts_rows:
                raise ValueError(f"A pipe's batches can't be counted, for equal steps. {_CHOOSE}")
            return agreement
        if progress.limit is not None:
            return Counted(progress.limit, pad)
        return Counted(self.amount(shares, progress.epoch, measure), pad)

    def limit_after_resize(
        self,
        shares: Shares,
        progress: Progress,
        old: Sequence[tuple[Position, ...]],
        measure: Measure,
    ) -> int | None:
        """Where ranks can't ask each other, count the limit while the old states are at hand."""
        rank, batcher = shares.rank, self._job.batcher
        is_alone = rank.world_size == 1 or self._uneven == "allow" or shares.repeats
        if is_alone or group_store(rank.world_size, self._members) is not None:
            return None
        starts = [shares.inherit(old, other)[0] for other in range(rank.world_size)]
        lefts = measure(shares, progress.epoch, starts)
        if self._uneven is None:
            return progress.batches + max(_batches(batcher, progress, left) for left in lefts)
        return batcher.amount(progress.rows, progress.batches) + self._agreed(lefts)

    def amount(self, shares: Shares, epoch: int, measure: Measure) -> int:
        """How much this rank delivers in a whole epoch, in the batcher's unit."""
        if self._uneven == "allow":
            return self._agreed(measure(shares, epoch, list(shares.start(epoch))))
        steady = shares.steady_rows(fewest=self._uneven == "drop")
        if steady is not None:
            return steady
        return self._agreed(measure(shares, epoch, _starts(shares, epoch)))

    def _agreed(self, lefts: list[Left]) -> int:
        return (min if self._uneven == "drop" else max)(left.amount for left in lefts)

    def _spread(
        self, shares: Shares, progress: Progress, facts: dict[str, Any], measure: Measure
    ) -> Spread:
        """A rank must hold rows back before it runs short, so all count their rows first."""
        rank, batcher, epoch = shares.rank, self._job.batcher, progress.epoch
        store = group_store(rank.world_size, self._members)
        counts_all = store is None and progress.limit is None
        positions = _starts(shares, epoch) if counts_all else list(progress.positions or ())
        told = [
            (left.rows, _batches(batcher, progress, left))
            for left in measure(shares, epoch, positions)
        ]
        rows, batches = told[rank.rank if counts_all else 0]
        if store is not None:
            told = Meeting(rank, self._members).exchange(facts, (rows, batches))
        steps = max(theirs for _, theirs in told)
        if store is None and progress.limit is not None:
            steps = progress.limit - progress.batches
        if (fewest := min(told)[0]) < steps:
            resume = "Resume on the number of ranks that saved the state, or call set_epoch."
            raise too_few(fewest, steps, resume if progress.resized else _CHOOSE)
        return Spread(rows=rows, batches=batches, steps=steps, known_limit=progress.batches + steps)

    def _compare_with_first(self, store: Any, facts: dict[str, Any], shares: Shares) -> None:
        """Check this rank against whichever came first, which takes no waiting."""
        if shares.repeats or not shares.sources.rules.settings.shuffle:
            facts["epoch"] = 0  # it doesn't decide the shares
        if self._loader is not None and facts["epoch"] != self._compared_epoch:
            self._comparison += 1
        self._compared_epoch = facts["epoch"]
        try:
            self._loader = self._loader or store.add(f"loaders/{process_group().get_rank()}", 1)
            key = f"first/{self._loader}/{self._comparison}"
            first = store.compare_set(key, "", json.dumps(facts))
        except RuntimeError:  # the store went with a rank that has finished
            return
        compare(facts, json.loads(first), "another rank")


def too_few(rows: int, steps: int, remedy: str = _CHOOSE) -> NeedsCount:
    return NeedsCount(
        f"A rank has {rows:,} rows for {steps:,} steps, so ranks can't take equal steps with no "
        f"row repeated. {remedy}"
    )


def _starts(shares: Shares, epoch: int) -> list[Position]:
    world = shares.rank.world_size
    return [shares.start(epoch, RankInfo(rank, world))[0] for rank in range(world)]


def _batches(batcher: Batcher, progress: Progress, left: Left) -> int:
    """How many batches are left, if the first is what remains of one that was split."""
    return left.amount and ceil_div(batcher.past_cut(progress.rows) + left.amount, batcher.step)
