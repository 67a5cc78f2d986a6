"""What a loader keeps between passes: its workers, and what they have learnt of the data."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Literal, TypeAlias

from ..delivery.cpu import Load, Unloader
from ..delivery.cuda import Ahead, Sender, moved, open_device
from ..job import Job
from ..memory.arrow_blocks import form_of
from ..order.cursors import Position
from ..order.ranks import Place
from ..order.shares import Shares
from ..order.state.encoding import Progress, Saved, fingerprint
from ..records.records import Records
from ..scheduler.chunks.stream import FeedMemory
from ..scheduler.counting import count_chunks, rows_left
from ..scheduler.equal_steps import (
    Agreement,
    Counted,
    ThroughStore,
    compare_without_waiting,
    group_store,
)
from ..scheduler.scheduler import Memory, Run
from ..workers.counters import Counters
from ..workers.pool import InlinePool, Pool, ProcessPool, default_workers

Pass: TypeAlias = Run | Ahead

_checked_loaders = count()


@dataclass(frozen=True)
class Settings:
    """A loader's arguments that workers don't need."""

    shuffle_buffer_bytes: int
    drop_last: bool
    num_workers: int | None
    device: Any
    rank: int | None
    world_size: int | None
    uneven: Literal["pad", "drop", "allow"]
    steps_per_epoch: int | None
    in_order: bool
    timeout: float | None
    max_restarts: int


class Engine:
    """It never refers to its loader, so that dropping the loader stops the workers at once."""

    def __init__(self, records: Records, job: Job, settings: Settings) -> None:
        self.records, self.job, self.settings = records, job, settings
        self.counters = Counters()
        self.pool: Pool | None = None
        self._sender: Sender | None = None
        self._piped: Run | None = None
        self._owner = os.getpid()
        self._memory = Memory([FeedMemory() for _ in job.feeds])
        self._facts: dict[str, Any] | None = None
        self._checks: tuple[int, int, int] | None = None  # loader, check, and its epoch

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.records, self.job, self.settings)

    @property
    def is_inherited(self) -> bool:
        return self._owner != os.getpid()

    @property
    def endless(self) -> bool:
        return self.settings.steps_per_epoch is not None

    @property
    def facts(self) -> dict[str, Any]:
        if self._facts is None:
            job, settings = self.job, self.settings
            self._facts = fingerprint(
                job,
                {
                    "batch_size": job.batch_size,
                    "shuffle": job.shuffle,
                    "seed": job.seed,
                    "shuffle_buffer_bytes": settings.shuffle_buffer_bytes if job.shuffle else None,
                    "drop_last": settings.drop_last,
                    "uneven": settings.uneven,
                    "steps_per_epoch": settings.steps_per_epoch,
                },
            )
        return self._facts

    def begin(
        self, place: Place, progress: Progress, inherited: list[Saved] | None, *, is_copy: bool
    ) -> tuple[Pass, Progress]:
        """A run from `progress`, or from this rank's part of what other ranks had left."""
        settings, shares = self.settings, Shares(self.job, place, self.endless)
        if self._memory.schema is None and (schema := self.records._full_schema) is not None:
            self._memory.schema = form_of(schema).key
        for feed in self.job.feeds:
            if feed.scope == "rank" and place.world_size > 1 and feed.scan.source.sample_files():
                raise ValueError(
                    "Ranks can't share a list of both files and pipes. Read them apart."
                )
        if inherited is not None:
            progress = self.inherit(shares, progress, inherited)
        elif progress.positions is None:
            progress = replace(progress, positions=shares.start(progress.epoch))
        if self._piped is not None:  # a pipe has one reader at a time
            self._piped.close()
        pool = self._pool(0 if is_copy else settings.num_workers)
        agreement = None if is_copy else self._agree(shares, progress, inherited)
        if isinstance(agreement, Counted):  # saved, as one rank's state can't give it again
            progress = replace(progress, limit=agreement.rows)
        unload: Callable[[Load], Iterator[Any]]
        unload = Unloader(pool.ledger, self.job.batch_size, always_copy=is_copy)
        if self.job.one_block_per_batch:
            unload = self._sender = self._sender or Sender(
                open_device(settings.device), pool.ledger
            )
        elif settings.device is not None:
            unload = moved(unload, settings.device)
        run = Run(
            pool,
            shares,
            progress,
            self._memory,
            unload,
            agreement,
            drop_last=settings.drop_last,
            in_order=settings.in_order,
        )
        self._piped = run if any(feed.has_pipe for feed in self.job.feeds) else None
        return Ahead(run, self._sender) if self._sender else run, progress

    def inherit(self, shares: Shares, progress: Progress, old: list[Saved]) -> Progress:
        positions = shares.inherit(self._old_positions(shares, old), shares.place.rank)
        return replace(progress, positions=positions, limit=None, resized=True)

    def steps(self, place: Place, epoch: int) -> int:
        """The batches in a whole epoch, once the records have been counted."""
        assert self.records._total is not None
        feed, rows = self.job.feeds[0], self.records._total
        if place.world_size > 1 or any(step.random for step in feed.steps):
            shares = Shares(self.job, place, False)
            ranks = [place.rank] if self.settings.uneven == "allow" else range(place.world_size)
            starts = [shares.start(epoch, Place(rank, place.world_size))[0] for rank in ranks]
            rows = self._agreed_rows(shares, epoch, starts)
        size = self.job.batch_size
        return rows // size if self.settings.drop_last else -(-rows // size)

    def close(self) -> None:
        pool, sender, self.pool, self._sender = self.pool, self._sender, None, None
        try:
            if sender is not None and not self.is_inherited:
                sender.close()  # its copies read the rings
        finally:
            if pool is not None:
                pool.close()

    def _pool(self, workers: int | None) -> Pool:
        if self.pool is None:
            settings, size = self.settings, default_workers() if workers is None else workers
            self.counters.workers = size
            if size:
                self.pool = ProcessPool(
                    self.job,
                    self.counters,
                    size,
                    timeout=settings.timeout,
                    max_restarts=settings.max_restarts,
                    depth=2 if settings.in_order else 1,  # else a task could wait for a slow one
                )
            else:
                self.pool = InlinePool(self.job, self.counters)
        return self.pool

    def _old_positions(self, shares: Shares, old: list[Saved]) -> list[tuple[Position, ...]]:
        epoch = min(saved.progress.epoch for saved in old)
        done = (Position((), (), 0),)
        return [
            saved.progress.positions
            or (
                done if saved.progress.epoch > epoch else shares.start(epoch, Place(rank, len(old)))
            )
            for rank, saved in enumerate(old)
        ]

    def _agree(
        self, shares: Shares, progress: Progress, inherited: list[Saved] | None
    ) -> Agreement | None:
        place, uneven = shares.place, self.settings.uneven
        if place.world_size == 1:
            return None
        store = group_store(place)
        facts = {**self.facts, "epoch": progress.epoch, "world_size": place.world_size}
        if any(feed.scope != "world" or feed.has_pipe for feed in self.job.feeds):
            own = ("files", "splits", "columns")  # each host or rank has files of its own
            facts = {name: fact for name, fact in facts.items() if not name.startswith(own)}
        if uneven == "allow" or self.endless:
            if store is not None:
                self._compare(store, facts, progress.epoch)
            return None
        if store is not None:
            return ThroughStore(store, place, uneven == "pad", {**facts, "step": progress.batches})
        limit = progress.limit
        if limit is None:
            limit = self._counted_limit(shares, progress, inherited)
        return Counted(limit, uneven == "pad")

    def _compare(self, store: Any, facts: dict[str, Any], epoch: int) -> None:
        if self.endless or not self.job.shuffle:
            facts["epoch"] = epoch = 0  # it doesn't decide the shares
        loader, check, last = self._checks or (next(_checked_loaders), 0, epoch)
        self._checks = loader, check + (epoch != last), epoch
        compare_without_waiting(store, f"{loader}/{self._checks[1]}", facts)

    def _counted_limit(
        self, shares: Shares, progress: Progress, inherited: list[Saved] | None
    ) -> int:
        feed, ranks = self.job.feeds[0], range(shares.place.world_size)
        if feed.has_pipe or feed.scope != "world" or (progress.resized and inherited is None):
            raise RuntimeError(
                f"Equal steps (uneven={self.settings.uneven!r}) need the other ranks' row counts, "
                "which can't be counted here. Call torch.distributed.init_process_group() first, "
                "or pass steps_per_epoch=, or uneven='allow'."
            )
        if inherited is None:
            starts = [shares.start(progress.epoch, Place(r, len(ranks)))[0] for r in ranks]
            return self._agreed_rows(shares, progress.epoch, starts)
        old = self._old_positions(shares, inherited)
        starts = [shares.inherit(old, rank)[0] for rank in ranks]
        return progress.rows + self._agreed_rows(shares, progress.epoch, starts)

    def _agreed_rows(self, shares: Shares, epoch: int, starts: list[Position]) -> int:
        feed = self.job.feeds[0]
        random = any(step.random for step in feed.steps)
        key = (feed.table.chunk_bytes, *((self.job.seed, epoch) if random else (0, 0)))
        counted = self.records._counts
        if key not in counted:
            counts = count_chunks(self._pool(self.settings.num_workers), key[2])
            if random:
                counted.clear()
            counted[key] = counts
        rows = [rows_left(start, shares, counted[key]) for start in starts]
        return min(rows) if self.settings.uneven == "drop" else max(rows)
