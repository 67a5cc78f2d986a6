"""What a loader keeps between passes: its scheduler, and what has been learnt of the data."""

import os
from collections import deque
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa
import torch

from ringfeed_readers.arrays import Indices
from ringfeed_readers.errors import ReadError, Unavailable
from ringfeed_readers.memory import ceil_div

from .batch.cuda import Sender, open_device
from .batch.delivery import Unload, Unloader
from .engine.batches import PendingBatches
from .engine.counting import count_batches, count_chunks, count_here
from .engine.equal_steps import Agreement, Alone, Counted, EqualSteps, Uneven
from .engine.passes import Pass, PassPlan
from .engine.scheduler import Scheduler
from .engine.timing import LoaderHistory, SourceHistory
from .fingerprint import fingerprint
from .job import Job
from .order.cursors import FINISHED, Position
from .order.progress import BatchOrigins, MarkedRows, Progress, Saved
from .order.rules import digest
from .order.shares import Counts, Shares
from .order.state import VERSION, encode_rules
from .records.plan import Plan
from .report.stats import Stats, stats_of
from .report.verdict import Setup
from .runtime.blocks import wire_schema
from .runtime.ranks import RankInfo, rank_cores, warn_of_unranked_tasks
from .workers.pool import Counters
from .workers.processes import Supervision, open_pool

# A pass's batches, as the training loop's thread takes them out of their blocks one by one.

# A batch, its group's origins, and its first row and its end among the group's rows. It is always
# unpacked by name, and a named tuple would cost a tenth of the time that a small batch takes.
Delivery: TypeAlias = tuple[Any, BatchOrigins, int, int]


class Batches(Protocol):
    def next(self) -> Delivery | None:
        """None once the pass is over."""

    def close(self) -> None: ...


class Unloading:
    def __init__(self, scheduler: Scheduler, running: Pass, unload: Unload) -> None:
        self._scheduler, self._pass, self._unload = scheduler, running, unload
        self._current: Iterator[Delivery] = iter(())

    def next(self, wait: bool = True) -> Delivery | None:
        """Without `wait`, it is also None if no batch is ready."""
        while (delivery := next(self._current, None)) is None:
            if (pending := self._scheduler.next(self._pass, wait)) is None:
                return None
            self._current = _deliveries(pending, self._unload)
        self._scheduler.took_batch(self._pass)
        return delivery

    def close(self) -> None:
        self._current = iter(())
        self._scheduler.release(self._pass)


def _deliveries(pending: PendingBatches, unload: Unload) -> Iterator[Delivery]:
    origins, blocks = pending.origins, deque(pending.blocks)
    pending.blocks.clear()
    while blocks:  # each is dropped as soon as it is delivered, which frees it
        block = blocks.popleft()
        for batch, (start, stop) in zip(unload(block), block.cuts.bounds(), strict=True):
            yield batch, origins, start, stop
    if pending.failure:
        raise pending.failure.error


class CopyingAhead:
    """The next batch, if it is ready, is on its way to the GPU while this one is used."""

    def __init__(self, batches: Unloading, sender: Sender) -> None:
        self._batches, self._sender = batches, sender
        self._next: Delivery | Exception | None = None

    def next(self) -> Delivery | None:
        current, self._next = self._next or self._batches.next(), None
        if isinstance(current, Exception):
            raise current
        if current is None:
            return None
        try:
            self._next = self._batches.next(wait=False)
        except Exception as error:  # its turn comes after this batch
            self._next = error
        sent, origins, start, stop = current
        return self._sender.receive(sent), origins, start, stop

    def close(self) -> None:
        self._next = None
        self._batches.close()


class CountingSources:
    """Counts the rows that each source of an endless stream gives, and its passes."""

    def __init__(self, batches: Batches, counters: Counters) -> None:
        self._batches, self._counters = batches, counters
        self._origins: BatchOrigins | None = None
        self._parts: deque[MarkedRows] = deque()
        self._counted = 0  # rows of the first of those

    def next(self) -> Delivery | None:
        if (delivery := self._batches.next()) is None:
            return None
        _, origins, start, stop = delivery
        if origins is not self._origins:
            self._origins, self._parts, self._counted = origins, deque(origins.parts), 0
        left = stop - start
        while left:
            part = self._parts[0]
            rows = min(left, part.stop - part.start - self._counted)
            self._counters.drawn[part.source] += rows
            self._counters.passes[part.source] = part.mark.window.cursor.epoch + 1
            left, self._counted = left - rows, self._counted + rows
            if self._counted == part.stop - part.start:
                self._parts.popleft()
                self._counted = 0
        return delivery

    def close(self) -> None:
        self._batches.close()


# What is known of each row of a delivered batch: whether it is a repeat, and its place.


def rows_of(origins: BatchOrigins, start: int, stop: int) -> tuple[int, int]:
    """How many rows the batch of a group's rows `start..stop` has, and how many aren't repeats.

    The repeats come last.
    """
    first_repeat = min(max(origins.cuts.rows - origins.repeats, start), stop)

    def kept_before(end: int) -> int:
        return end - start - sum(start <= row < end for row in origins.left_out)

    return kept_before(stop), kept_before(first_repeat)


def places_of(origins: BatchOrigins, start: int, stop: int) -> Indices | None:
    """Three numbers for each of its rows, which sort into the data's order. None if shuffled."""
    places = []
    for part in origins.within(start, stop):
        if part.places is None:
            return None
        places.append(part.places.of(part.start, part.stop))
    left_out = [row - start for row in origins.left_out if start <= row < stop]
    return np.delete(np.concatenate(places), left_out, axis=0)


class Marking:
    """Adds `valid_column` to each batch."""

    def __init__(self, batches: Batches, keys: tuple[str, ...], device: Any) -> None:
        self._batches, self._keys, self._device = batches, keys, device

    def next(self) -> Delivery | None:
        if (delivery := self._batches.next()) is None:
            return None
        batch, origins, start, stop = delivery
        for key in self._keys:
            batch = self._marked(batch, key, *rows_of(origins, start, stop))
        return batch, origins, start, stop

    def close(self) -> None:
        self._batches.close()

    def _marked(self, batch: Any, key: str, rows: int, own: int) -> Any:
        if not isinstance(batch, pa.RecordBatch | MutableMapping):
            raise TypeError(
                f"valid_column can't be added to a {type(batch).__name__}. Return a dict."
            )
        if key in (batch.schema.names if isinstance(batch, pa.RecordBatch) else batch):
            raise ValueError(f'The batch has a "{key}" already. Give valid_column another name.')
        if isinstance(batch, MutableMapping):
            batch[key] = torch.arange(rows, device=self._device) < own
            return batch
        if len(batch) != rows:
            raise ValueError(
                f"The transform made {len(batch)} rows of {rows}, so valid_column can't tell "
                "which are repeats. Change the number of rows in map_batches or filter."
            )
        return batch.append_column(key, pa.array(np.arange(rows) < own))


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A loader's arguments that workers don't need."""

    drop_last: bool
    num_workers: int | None
    device: Any
    rank: int | None
    world_size: int | None
    uneven: Uneven
    steps_per_epoch: int | None
    in_order: bool
    timeout: float | None
    max_restarts: int
    valid_keys: tuple[str, ...]  # under which a batch says which of its rows aren't repeats


class Engine:
    """It never refers to its loader, so that dropping the loader stops the workers at once."""

    def __init__(
        self, plan: Plan, job: Job, settings: Settings, counters: Counters | None = None
    ) -> None:
        self.plan, self.job, self.settings = plan, job, settings
        self.counters = counters or Counters()
        self._scheduler: Scheduler | None = None
        self._sender: Sender | None = None
        self._owner = os.getpid()
        self._history = LoaderHistory([SourceHistory() for _ in job.sources])
        if plan.schema is not None:
            self._history.schema = wire_schema(plan.schema).key
        self._equal_steps = EqualSteps(settings.uneven)

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.plan, self.job, self.settings)

    @property
    def is_inherited(self) -> bool:
        return self._owner != os.getpid()

    @cached_property
    def facts(self) -> dict[str, Any]:
        return self.facts_of(self.job, VERSION)

    def facts_of(self, job: Job, version: int) -> dict[str, Any]:
        order, settings = job.rules.settings, self.settings
        return fingerprint(
            self.plan,
            job,
            {
                "batch_size": order.batch_size,
                "shuffle": "global" if order.is_global else order.shuffle,
                "seed": order.seed,
                "shuffle_buffer_bytes": order.buffer_bytes if order.reorders else None,
                "drop_last": settings.drop_last,
                "uneven": settings.uneven,
                "steps_per_epoch": settings.steps_per_epoch,
                "bucket_by": order.bucket_by,
                "max_tokens": order.max_tokens,
            },
            version,
        )

    def begin(
        self, rank: RankInfo, progress: Progress, inherited: list[Saved] | None
    ) -> tuple[Batches, Progress]:
        """A pass from `progress`, or from this rank's part of what other ranks had left."""
        self._check_sharing(rank)
        shares = self._shares(rank, inherited)
        if inherited is not None:
            progress = self.inherit(rank, progress, inherited)
        elif progress.positions is None:
            progress = replace(progress, positions=shares.start(progress.epoch))
        scheduler = self._open(self.settings.num_workers)
        agreement: Agreement = Alone()
        if rank.world_size > 1:
            facts = self.facts | {"rules": digest(encode_rules(self.job.rules))}
            agreement = self._equal_steps.agree(self.job, shares, progress, facts, self._measure)
        if isinstance(agreement, Counted):  # saved, as one rank's state can't give it again
            progress = replace(progress, limit=agreement.rows)
        ledger, device = scheduler.pool.ledger, self.settings.device
        if self.job.pins_batches:
            self._sender = self._sender or Sender(open_device(device), ledger, self.job.builder)
            batches = self._start(scheduler, shares, progress, agreement, self._sender)
            return self._watched(CopyingAhead(batches, self._sender)), progress
        unload = Unloader(ledger, self.job.builder, device)
        return self._watched(self._start(scheduler, shares, progress, agreement, unload)), progress

    def begin_in_process(self, rank: RankInfo, epoch: int) -> Batches:
        """An epoch of a copy in a DataLoader's worker, whose batches must own their memory."""
        self._check_sharing(rank)
        shares, scheduler = Shares(self.job, rank), self._open(0)
        progress = Progress(epoch, positions=shares.start(epoch))
        unload = Unloader(scheduler.pool.ledger, self.job.builder, always_copy=True)
        return self._watched(self._start(scheduler, shares, progress, Alone(), unload))

    def inherit(self, rank: RankInfo, progress: Progress, old: list[Saved]) -> Progress:
        shares = self._shares(rank, old)
        left = _positions_of(old, shares)
        positions = shares.inherit(left, rank.rank)
        limit = self._equal_steps.limit_after_resize(shares, progress, left, self._measure)
        return replace(progress, positions=positions, limit=limit, resized=True)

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
        )
        return stats_of(self.counters, setup, self.plan.given_weights)

    def close(self) -> None:
        scheduler, sender = self._scheduler, self._sender
        self._scheduler = self._sender = None
        try:
            if sender is not None and not self.is_inherited:
                sender.close()  # its copies read the rings
        finally:
            if scheduler is not None:
                scheduler.close()

    def _shares(self, rank: RankInfo, inherited: list[Saved] | None = None) -> Shares:
        are_several = rank.world_size > 1 or len(inherited or ()) > 1
        if are_several and any(source.equal_rows for source in self.job.rules.sources):
            try:
                counts = self.plan.counts.of(self.job, 0, lambda _: count_here(self.job))
                return Shares(self.job, rank, counts)
            except Unavailable:
                raise
            except ReadError:
                pass  # every rank meets that damage here, and one of them again when its turn comes
        return Shares(self.job, rank)

    def _check_sharing(self, rank: RankInfo) -> None:
        if self.settings.rank is None:
            warn_of_unranked_tasks()
        for source in self.job.sources:
            rank.within(source.scope)  # it may wait for the others, or raise, so not in a turn
            if source.scope == "rank" and rank.world_size > 1 and source.scan.source.sample_files():
                raise ValueError(
                    "Ranks can't share a list of both files and pipes. Read them apart."
                )

    def _open(self, workers: int | None) -> Scheduler:
        if self._scheduler is None:
            settings = self.settings
            supervision = Supervision(
                timeout=settings.timeout,
                max_restarts=settings.max_restarts,
                queues_tasks=settings.in_order,
            )
            self._scheduler = Scheduler(open_pool(self.job, workers, self.counters, supervision))
        return self._scheduler

    def _start(
        self,
        scheduler: Scheduler,
        shares: Shares,
        progress: Progress,
        agreement: Agreement,
        unload: Unload,
    ) -> Unloading:
        settings = self.settings
        plan = PassPlan(
            shares=shares, start=progress, drop_last=settings.drop_last, in_order=settings.in_order
        )
        return Unloading(scheduler, scheduler.start(plan, agreement, self._history), unload)

    def _watched(self, batches: Batches) -> Batches:
        """With what is done to each batch as it is delivered."""
        if self.settings.valid_keys:
            batches = Marking(batches, self.settings.valid_keys, self.settings.device)
        if self.job.rules.settings.endless:
            return CountingSources(batches, self.counters)
        self.counters.passes[0] += 1
        return batches

    def _measure(self, shares: Shares, epoch: int, positions: list[Position]) -> list[int]:
        if not self.job.batcher.counts_rows:
            scheduler = self._open(self.settings.num_workers)
            return [count_batches(scheduler, shares, position, epoch) for position in positions]
        eager = any(cursor.eager for position in positions for cursor in position.cursors)
        eager = eager and shares.rank.world_size > 1  # one rank's rows are all of them

        def count(epoch: int) -> Counts:
            return count_chunks(self._open(self.settings.num_workers), epoch, eager=eager)

        counts = self.plan.counts.of(self.job, epoch, count, eager=eager)
        return [shares.rows_left(position, counts) for position in positions]


def _positions_of(states: list[Saved], shares: Shares) -> list[tuple[Position, ...]]:
    """What each of the ranks that saved had left of the earliest epoch among them."""
    epoch, positions = min(saved.progress.epoch for saved in states), []
    for rank, saved in enumerate(states):
        if saved.progress.positions:
            positions.append(saved.progress.positions)
        elif saved.progress.epoch > epoch:
            positions.append((FINISHED,))
        else:
            positions.append(shares.start(epoch, RankInfo(rank, len(states))))
    return positions
