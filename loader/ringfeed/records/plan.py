"""What `Records` holds: its sources, and what is known of their rows."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from ringfeed_readers.reader import Splitting

from ..job import Feed, Job
from ..order.shares import Counts
from ..steps import Step
from .schema import Settled, settle

_COUNT_IN_PROCESS_BYTES = 64 << 20


class _CountedFor(NamedTuple):
    splitting: Splitting
    chunk_bytes: int
    eager: bool
    permuted: bool
    seed: int = 0
    epoch: int = 0


class RowCounts:
    """The counts of a source's rows, which are dear, and so are shared by all of its loaders."""

    def __init__(self) -> None:
        self.total: int | None = None  # once `Records.count` has been called
        self._known: dict[_CountedFor, Counts] = {}

    def of(
        self, job: Job, epoch: int, count: Callable[[int], Counts], *, eager: bool = False
    ) -> Counts:
        """The rows in a job's chunks. `count` is called with an epoch, if they aren't known."""
        (rules,) = job.rules.sources
        key = _CountedFor(rules.splitting, rules.chunk_bytes, eager, rules.permutes_rows)
        if job.counts_vary:
            key = key._replace(seed=job.rules.settings.seed, epoch=epoch)
        if key not in self._known:
            counts = count(key.epoch)
            if job.counts_vary:
                self._known.clear()
            self._known[key] = counts
        return self._known[key]


@dataclass(frozen=True)
class Plan:
    feeds: tuple[Feed, ...]  # as they were described
    mix: tuple[int, ...] | None = None  # their weights, if they are mixed
    given_weights: tuple[float, ...] = (1,)  # as the user wrote them, those of 0 too
    counts: RowCounts = field(default_factory=RowCounts, compare=False)

    @property
    def weights(self) -> tuple[int, ...]:
        return self.mix or (1,)

    @property
    def hidden(self) -> frozenset[str]:
        """The control columns, which are the same for all sources."""
        return self.feeds[0].hidden

    @property
    def has_pipe(self) -> bool:
        return any(feed.has_pipe for feed in self.feeds)

    @cached_property
    def settled(self) -> list[Settled]:
        """Finding a map's schema runs it, so that waits until it is needed."""
        return [settle(feed) for feed in self.feeds]

    @property
    def ready(self) -> tuple[Feed, ...]:
        """The sources, with their maps' schemas known."""
        return tuple(source.feed for source in self.settled)

    @property
    def schema(self) -> pa.Schema | None:
        """With the control columns. None until a pipe is read."""
        return self.settled[0].schema

    @property
    def delivered_schema(self) -> pa.Schema:
        schema = self.schema
        if schema is None:
            schema = pa.schema(self.feeds[0].scan.source.types.items())
        return pa.schema([f for f in schema if f.name not in self.hidden], schema.metadata)

    def then(self, step: Step, **changes: Any) -> "Plan":
        """With one more step for every source."""
        feeds = self.ready if "settled" in vars(self) else self.feeds
        steps = (replace(feed, steps=(*feed.steps, step), **changes) for feed in feeds)
        return Plan(tuple(steps), self.mix, self.given_weights)

    def count(self) -> int:
        if self.counts.total is None:
            (feed,) = self.ready
            job = Job.in_file_order(feed)
            self.counts.total = sum(map(sum, self.counts.of(job, 0, lambda _: _count(job))))
        return self.counts.total


def _count(job: Job) -> Counts:
    from ..scheduler.counting import count_chunks
    from ..scheduler.scheduler import Scheduler
    from ..workers.opening import open_pool

    feed = job.feed
    is_listed = len(job.table) > 0 and feed.reader.count(job.table[0]) is not None
    is_quick = not feed.steps and (is_listed or feed.size <= _COUNT_IN_PROCESS_BYTES)
    with closing(Scheduler(open_pool(job, 0 if is_quick else None))) as scheduler:
        return count_chunks(scheduler, 0, progress=True)
