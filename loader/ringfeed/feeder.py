"""`Feeder` begins a loader's passes, and keeps its workers and its history between them."""

import os
import warnings
from contextlib import closing
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from ringfeed_readers.errors import ReadError, Unavailable
from ringfeed_readers.forks import cached_property
from ringfeed_readers.memory import ceil_div

from .arguments import Settings
from .batch.delivery import Sender, Unload, Unloader, open_device
from .engine.counting import count_chunks, count_here, is_quick_to_count, rehearse
from .engine.equal_steps import Agreement, Alone, EqualSteps, Spread
from .engine.passes import PassPlan
from .engine.scheduler import Scheduler
from .engine.timing import BRIEF_TASK_BYTES, LoaderHistory, SourceHistory, TaskSizer
from .epochs import Batches, CopyingAhead, CountingSources, PassBatches, WithValidColumn
from .job import Job
from .order.batching import Left
from .order.cursors import FINISHED, Position
from .order.rules import derive, digest
from .order.shares import Counts, Shares
from .order.state import Progress, RankProgress, encode_rules
from .records.plan import Plan
from .report.stats import Setup, Stats, stats_of
from .resume import fingerprint
from .runtime.blocks import wire_schema
from .runtime.captures import Snapshot
from .runtime.ranks import (
    RankInfo,
    claim_input,
    group_store,
    process_group,
    rank_cores,
    refuse_unranked_tasks,
)
from .workers.pool import Counters
from .workers.processes import Supervision, open_pool
from .workers.starting import uninterrupted

_COUNTED_SPLITS = 1 << 18  # with more, listing each one's rows would delay every epoch
_USUAL_CHUNKS = 1024  # in a split. One rank needs no count, but may resume as several
_SLOW_COUNT_BYTES = 1 << 30


class _Workers:
    """A pool with its scheduler. Once it is retired, it closes when its last pass does."""

    def __init__(self, scheduler: Scheduler, sent: Snapshot | None) -> None:
        self.scheduler = scheduler
        self.sent = sent  # the users' code as the workers have it, if they could fall behind it
        self.sender: Sender | None = None
        self.passes, self.is_retired = 0, False
        self._owner = os.getpid()

    def end_pass(self) -> None:
        self.passes -= 1
        if self.is_retired:
            self.retire()

    def retire(self) -> None:
        self.is_retired = True
        if not self.passes:
            self.close()

    def close(self) -> None:
        sender, self.sender = self.sender, None
        try:
            if sender is not None and self._owner == os.getpid():
                sender.close()  # its copies read the rings
        finally:
            self.scheduler.close()


class Feeder:
    """It never refers to its loader, so that dropping the loader stops the workers at once."""

    def __init__(
        self, plan: Plan, job: Job, settings: Settings, counters: Counters | None = None
    ) -> None:
        self.plan, self.job, self.settings = plan, job, settings
        self.counters = counters or Counters()
        self._workers: _Workers | None = None  # for the next pass
        self._retired: WeakSet[_Workers] = WeakSet()  # each is kept by the passes that use it
        self._owner = os.getpid()
        self._history = LoaderHistory([SourceHistory() for _ in job.sources])
        if settings.forks_each_epoch:
            self._history.collating = TaskSizer(BRIEF_TASK_BYTES)
        if plan.schema is not None:
            self._history.schema = wire_schema(plan.schema).key
        self._equal_steps = EqualSteps(job, settings.uneven, settings.members)
        # The counts of whole shares, which hold while the users' code stays as it was.
        self._rehearsed: dict[RankInfo, tuple[Left, Snapshot]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Feeder, (self.plan, self.job, self.settings)

    @property
    def is_inherited(self) -> bool:
        return self._owner != os.getpid()

    @cached_property
    def facts(self) -> dict[str, Any]:
        return fingerprint(self.plan, self.job, self.settings)

    def begin(
        self,
        rank: RankInfo,
        progress: Progress,
        inherited: list[RankProgress] | None,
        *,
        may_pad: bool,
    ) -> tuple[Batches, Progress]:
        """Begin a pass from `progress`, or from this rank's part of what other ranks had left.

        With `may_pad`, the caller leaves repeats out, so a rank with fewer rows than steps pads.
        """
        self._check_sharing(rank)
        shares = self._shares(rank, inherited)
        if inherited is not None:
            progress = self.inherit(rank, progress, inherited)
        elif progress.positions is None:
            progress = replace(progress, positions=shares.start(progress.epoch))
        workers = self._open(self.settings.num_workers, progress.epoch, rank.rank)
        agreement: Agreement = Alone()
        if rank.world_size > 1:
            rules = self.job.rules
            facts = self.facts | {
                "counted": bool(rules.sources[0].slots),
                "rules": digest(encode_rules(rules)),
            }
            agreement = self._equal_steps.agree(shares, progress, facts, self._measure, may_pad)
        if agreement.known_limit is not None:  # saved, as one rank's state can't give it again
            progress = replace(progress, limit=agreement.known_limit)
        ledger, device = workers.scheduler.pool.ledger, self.settings.device
        batches: Batches
        if self.job.pins_batches:
            sender = workers.sender or Sender(open_device(device), ledger, self.job.builder)
            workers.sender = sender
            batches = CopyingAhead(self._start(shares, progress, agreement, sender), sender)
        else:
            unload = Unloader(ledger, self.job.builder, device)
            batches = self._start(shares, progress, agreement, unload)
        if self.settings.forks_each_epoch:
            self.retire_workers()
        return self._watched(batches), progress

    def needs_new_workers(self) -> bool:
        """Whether workers that have started might not see what the program sees now."""
        if self.settings.forks_each_epoch:
            return True
        workers = self._workers
        if workers is None or workers.sent is None or not workers.sent.has_changed():
            return False
        can_resume = self.job.is_replayable and self.settings.in_order
        if can_resume or self.settings.steps_per_epoch is None:
            return True
        if workers.scheduler.pool.size:
            raise RuntimeError(
                "What a function refers to has changed, but with a pipe or in_order=False, an "
                "endless stream can't move to new workers, which would see that. Leave it as it "
                "was, or make a new Loader."
            )
        return False

    def retire_workers(self) -> None:
        """Have the next pass start new workers. A pass that is running keeps its own."""
        workers, self._workers = self._workers, None
        if workers is not None:
            self._retired.add(workers)
            workers.retire()

    def begin_alone(self, rank: RankInfo, epoch: int, workers: int | None = 0) -> Batches:
        """Begin an epoch without equal steps, whose batches own their memory."""
        self._check_sharing(rank)
        shares, scheduler = Shares(self.job, rank), self._open(workers, epoch, rank.rank).scheduler
        progress = Progress(epoch, positions=shares.start(epoch))
        unload = Unloader(scheduler.pool.ledger, self.job.builder, always_copy=True)
        return self._watched(self._start(shares, progress, Alone(), unload))

    def first_batch(self, rank: RankInfo, epoch: int) -> Any:
        """An epoch's first batch on the CPU, or None. Making it counts nothing, and asks no rank.

        It has workers of its own, as a Dataset that was used in this process might open a file,
        which later workers would share.
        """
        own = Feeder(self.plan, self.job, self.settings)
        with closing(own), closing(own.begin_alone(rank, epoch, self.settings.num_workers)) as made:
            return (delivery := made.next()) and delivery[0]

    def inherit(self, rank: RankInfo, progress: Progress, old: list[RankProgress]) -> Progress:
        shares = self._shares(rank, old)
        left = _positions_of(old, shares)
        positions = shares.inherit(left, rank.rank)
        limit = self._equal_steps.limit_after_resize(shares, progress, left, self._measure)
        return replace(progress, positions=positions, limit=limit, resized=True)

    def with_steady_shares(self, rank: RankInfo, *, must_count: bool = False) -> Job:
        """A new run's job. If its rows are known, each epoch has shares of equal rows."""
        job, settings = self.job, self.settings
        rules = job.rules.sources[0]
        if job.rules.settings.shuffle:
            needs_slots = settings.uneven != "allow" and (rules.shuffles_splits or rules.equal_rows)
        else:
            needs_slots = settings.uneven is None and rank.world_size > 1
        if not (needs_slots and self._has_steady_rows()):
            return job
        # Ranks with no store count all the rows anyway, and couldn't check that all had done so.
        must_count |= rank.world_size > 1 and not group_store(rank.world_size, settings.members)
        if not (must_count or rules.equal_rows or self.plan.total is not None):
            return job
        chunks = _USUAL_CHUNKS
        if rank.world_size > 1 and (counts := self._counts_unless_damaged()):
            chunks = max(1, *map(len, counts))
        if (slots := 1 << (chunks - 1).bit_length()) == rules.slots:
            return job
        rules = replace(rules, equal_rows=True, slots=slots)
        return replace(job, rules=replace(job.rules, sources=(rules,)))

    def has_one_length(self, rank: RankInfo) -> bool:
        """Whether `steps` gives the same for every epoch."""
        job = self.job
        if self.plan.total is None or not job.batcher.counts_rows or job.counts_vary:
            return False
        # Unless the splits are shuffled, the ranks only swap their shares.
        is_steady = bool(job.rules.sources[0].slots) or not job.rules.sources[0].shuffles_splits
        is_equal = self.settings.uneven != "allow"
        return rank.world_size == 1 or (is_steady and is_equal and self._has_steady_rows())

    def _has_steady_rows(self) -> bool:
        """Whether one count of the chunks would tell every rank's steps in every epoch."""
        job = self.job
        if job.rules.settings.endless or not job.batcher.counts_rows or job.counts_vary:
            return False
        return job.is_seen_by_all and len(job.table) <= _COUNTED_SPLITS

    def steps(self, rank: RankInfo, epoch: int) -> int:
        """The batches in a whole epoch, once the records have been counted."""
        rows, size = self.plan.total, self.job.rules.settings.batch_size
        assert rows is not None
        if rank.world_size > 1 or not self.job.source.rowwise:  # its rows depend on its chunks
            rows = self._equal_steps.amount(self._shares(rank), epoch, self._measure)
        return rows // size if self.settings.drop_last else ceil_div(rows, size)

    def stats(self) -> Stats:
        sources, order = self.job.sources, self.job.rules.settings
        setup = Setup(
            cores=rank_cores(ask_others=False),
            piped=not self.job.is_replayable,
            remote=any(source.traits.is_remote for source in sources),
            sequential=any(not split.divisible for one in sources for split in one.splits),
            shuffle=order.shuffle,
            in_order=self.settings.in_order,
            endless=order.endless,
            tail_ids=sum(source.scan.reader.tail_ids for source in sources),
        )
        return stats_of(self.counters, setup, self.plan.given_weights)

    def close(self) -> None:
        with uninterrupted():
            self.retire_workers()
            for workers in list(self._retired):
                workers.close()

    def _shares(self, rank: RankInfo, inherited: list[RankProgress] | None = None) -> Shares:
        are_several = rank.world_size > 1 or len(inherited or ()) > 1
        is_by_rows = are_several and any(source.equal_rows for source in self.job.rules.sources)
        return Shares(self.job, rank, self._counts_unless_damaged() if is_by_rows else None)

    def _counts_unless_damaged(self) -> Counts | None:
        try:
            return self._counts(0)
        except Unavailable:
            raise
        except ReadError:
            return None  # every rank meets that here, and one of them again when its turn comes

    def _check_sharing(self, rank: RankInfo) -> None:
        if self.settings.rank is None:
            refuse_unranked_tasks()
        members, dist = self.settings.members, process_group()
        for source in self.job.sources:
            if source.scope == "host" and members and len(members) < dist.get_world_size():
                raise ValueError(
                    "This host has data of its own, which only all of its processes can share "
                    "out. With group=, give every host the same data."
                )
            for descriptor in source.descriptors if dist or rank.world_size > 1 else ():
                claim_input(descriptor)
            rank.within(source.scope)  # it may wait for the others, or raise, so not in a turn
            if source.scope == "rank" and rank.world_size > 1 and source.scan.source.sample_files():
                raise ValueError(
                    "Ranks can't share a list of both files and pipes. Read them apart."
                )

    def _open(self, count: int | None, epoch: int, rank: int = 0) -> _Workers:
        if self._workers is None:
            settings = self.settings
            supervision = Supervision(
                context=settings.worker_context(),
                seed=derive(self.job.rules.settings.seed, "workers", epoch, rank),
                timeout=settings.timeout,
                max_restarts=settings.max_restarts,
                queues_tasks=settings.in_order,
            )
            # Even in this process, an endless stream has rows made ahead of an epoch's start.
            works_ahead = count != 0 or settings.steps_per_epoch is not None
            is_watched = works_ahead and self.job.calls_user and not settings.forks_each_epoch
            sent = Snapshot(self.job.user_code) if is_watched else None
            with uninterrupted():
                pool = open_pool(self.job, count, self.counters, supervision)
                scheduler = Scheduler(pool, guesses=not settings.forks_each_epoch)
                self._workers = _Workers(scheduler, sent)
        return self._workers

    def _start(
        self, shares: Shares, progress: Progress, agreement: Agreement, unload: Unload
    ) -> PassBatches:
        settings, workers = self.settings, self._workers
        assert workers is not None
        plan = PassPlan(
            shares=shares,
            start=progress,
            drop_last=settings.drop_last,
            in_order=settings.in_order,
            spread=agreement if isinstance(agreement, Spread) else None,
        )
        running = workers.scheduler.start(plan, agreement, self._history)
        workers.passes += 1
        return PassBatches(workers.scheduler, running, unload, workers.end_pass)

    def _watched(self, batches: Batches) -> Batches:
        """Add what is done to each batch as it is delivered."""
        if self.settings.valid_keys:
            batches = WithValidColumn(batches, self.settings.valid_keys, self.settings.device)
        if self.job.rules.settings.endless:
            return CountingSources(batches, self.counters)
        self.counters.passes[0] += 1
        return batches

    def _measure(self, shares: Shares, epoch: int, positions: list[Position]) -> list[Left]:
        """What is left at every rank's position, or at this rank's alone."""
        job, is_own = self.job, len(positions) < shares.rank.world_size
        if not job.batcher.counts_rows:
            return [self._rehearse(shares, epoch, position) for position in positions]
        is_counted = self.plan.total is not None or shares.counts is not None
        if is_own and (job.counts_vary or not is_counted):
            return [self._rehearse(shares, epoch, positions[0])]
        eager = any(cursor.eager for position in positions for cursor in position.cursors)
        # One rank's rows are all of them, however its chunks end.
        counts = self._counts(epoch, eager=eager and shares.rank.world_size > 1)
        rows = [shares.rows_left(position, counts) for position in positions]
        return [Left(own, own) for own in rows]

    def _counts(self, epoch: int, *, eager: bool = False) -> Counts:
        job = self.job

        def count(epoch: int) -> Counts:
            is_plain = not (eager or epoch)  # it has the chunks of a first epoch
            if not job.needs_read_task(0) or (is_plain and is_quick_to_count(job)):
                return count_here(job)
            scheduler = self._open(self.settings.num_workers, epoch).scheduler
            return count_chunks(scheduler, epoch, eager=eager)

        return self.plan.counts.of(job, epoch, count, eager=eager)

    def _rehearse(self, shares: Shares, epoch: int, position: Position) -> Left:
        job, rank = self.job, shares.rank
        is_fixed = job.source.rowwise and not (job.rules.settings.shuffle or job.counts_vary)
        is_kept = is_fixed and (position,) == shares.start(epoch)
        if is_kept and rank in self._rehearsed:
            left, code = self._rehearsed[rank]
            if not code.has_changed():
                return left
        if self.settings.uneven is None and job.source.size > rank.world_size * _SLOW_COUNT_BYTES:
            warnings.warn(
                "Each rank reads its share twice, as it must count its rows before it can take "
                "equal steps with none repeated. To start at once, pass uneven='pad'.",
                stacklevel=2,
            )
        scheduler = self._open(self.settings.num_workers, epoch).scheduler
        left = rehearse(scheduler, shares, position, epoch)
        if is_kept:
            self._rehearsed[rank] = left, Snapshot(job.user_code)
        return left


def _positions_of(states: list[RankProgress], shares: Shares) -> list[tuple[Position, ...]]:
    """What each of the ranks that saved a state had left of the earliest epoch among them."""
    epoch, positions = min(saved.progress.epoch for saved in states), []
    for rank, saved in enumerate(states):
        if saved.progress.positions:
            positions.append(saved.progress.positions)
        elif saved.progress.epoch > epoch:
            positions.append((FINISHED,))
        else:
            positions.append(shares.start(epoch, RankInfo(rank, len(states))))
    return positions
