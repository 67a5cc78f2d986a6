"""One pass of a loader: it cuts its sources' rows into groups of batches, and queues those.

Batches depend only on the rows and on the limit that the ranks agree on. Timing decides no more
than how many of them make a group. The streams, the cutter and the queue know nothing of each
other's insides, and `Pass` alone calls one after another.
"""

import time
from collections import deque
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate

from ringfeed_readers.errors import ReadError

from ..batch.builders import BatchBlock
from ..order.batching import Batcher, Cuts
from ..order.interleave import apportion
from ..order.shares import Shares
from ..order.state import BatchOrigins, MarkedRows, Progress
from ..workers.pool import Assignment, Pool, Reports
from ..workers.tasks import Failure, prepared_schema
from .collate import CollateTask
from .equal_steps import RECOUNTED, Agreement, Spread
from .prefetch import SourcePass
from .read import SkipBudget
from .timing import TASK_BYTES, WAIT_SECONDS, LoaderHistory
from .windows import Before, PipeWindowStream, WindowRows, WindowStream

_WAIT_FOR_RANKS_SECONDS = 0.002


@dataclass(frozen=True, kw_only=True)
class PassPlan:
    """All that decides a pass's batches, but for the other ranks."""

    shares: Shares
    start: Progress
    drop_last: bool = False
    in_order: bool = True
    spread: Spread | None = None  # a guess at the next epoch takes it to have the same counts

    def is_same(self, other: "PassPlan") -> bool:
        ours, theirs = ((replace(p.start, limit=None), p.spread) for p in (self, other))
        return self.shares.rank == other.shares.rank and ours == theirs


class Pass:
    """A kind of `Work`, whose results are groups of batches."""

    def __init__(
        self, pool: Pool, history: LoaderHistory, plan: PassPlan, agreement: Agreement
    ) -> None:
        self.plan, self.reports = plan, Reports(pool.counters)
        self._pool, self._history, self._agreement = pool, history, agreement
        start, rules = plan.start, pool.job.rules
        assert start.positions is not None
        self._streams: list[WindowStream] = []
        for number, position in enumerate(start.positions):
            own = history.sources[number]
            source_pass = SourcePass(pool, number, plan.shares, own, self.reports, plan.in_order)
            kind = (
                WindowStream if pool.job.sources[number].traits.is_replayable else PipeWindowStream
            )
            self._streams.append(kind(source_pass, position, start.epoch, self._before(number)))
        self._cutter = self._new_cutter()
        seed = rules.batches_seed(start.epoch, plan.shares.rank)
        self._queue = _BatchQueue(pool, history, self.reports, seed, in_order=plan.in_order)
        self._queues = [self._queue]  # that share the room for batches
        self.pop = self._queue.pop

    def successor(self) -> "Pass | None":
        """The next epoch's pass, not yet begun, once this one has read all of its own rows."""
        has_read_all = all(stream.ended or stream.is_padding for stream in self._streams)
        if not (has_read_all and self._pool.job.is_replayable):
            return None
        shares, epoch = replace(self.plan.shares), self.plan.start.epoch + 1
        plan = replace(
            self.plan, shares=shares, start=Progress(epoch, positions=shares.start(epoch))
        )
        return Pass(self._pool, self._history, plan, self._agreement.unsettled())

    def follow(self, running: "Pass | None") -> None:
        """Until it begins, a pass has only the room for rows and batches that the other leaves."""
        self._queues = [self._queue, running._queue] if running else [self._queue]
        for number, stream in enumerate(self._streams):
            stream.share_buffer(running._streams[number].backlog if running else 0)

    def begin(self, agreement: Agreement) -> None:
        """Make a pass that `successor` prepared the running one."""
        self._agreement, self._queues = agreement, [self._queue]
        self._cutter.agree(agreement)
        for stream in self._streams:
            stream.share_buffer(None)
        if self._cutter.may_deliver():
            self._queue.publish()

    def dispatch(self, burst: int) -> None:
        """Batches come first, and reading ahead fills the workers' remaining room.

        With no workers, nothing is read while a batch is queued, as that would hold it up.
        """
        self._fill()
        streams = self._streams
        if len(streams) > 1:  # the one with the fewest batches' worth of rows first
            needs = dict(zip(streams, self._cutter.needs(), strict=True))
            streams = sorted(streams, key=lambda stream: stream.available / (needs[stream] or 0.5))
        for worker in self._pool.free_workers():
            if not self._collate(worker, burst) and (self._pool.size or not self._queue):
                any(stream.employ(worker) for stream in streams)
        for stream, need in zip(self._streams, self._cutter.needs(), strict=True):
            if self._pool.size or (not self._queue and stream.available < need):
                stream.employ_own()
        if self._cutter.may_deliver():
            self._queue.publish()

    def is_over(self) -> bool:
        return not self._queue and self._cutter.is_over()

    def before_waiting(self) -> float:
        if not self._cutter.waits_for_ranks:
            return WAIT_SECONDS
        if not self._queue or not self._cutter.may_deliver():
            self._cutter.waited()
            self.reports.count(for_ranks=_WAIT_FOR_RANKS_SECONDS)
        return _WAIT_FOR_RANKS_SECONDS

    def close(self) -> None:
        for stream in self._streams:
            stream.close()
        self._queue.close()

    def _before(self, number: int) -> Before:
        start, batcher = self.plan.start, self._pool.job.batcher
        is_split, is_mix = self.plan.spread is not None, len(self._pool.job.sources) > 1
        if not batcher.counts_rows:  # a state counts steps, and not each source's whole batches
            is_whole = self._pool.job.rules.settings.shuffle and not is_mix
            return Before(0, start.batches if is_whole else None)
        rows = start.drawn[number] if start.drawn else start.rows * (not is_mix)
        return Before(batcher.past_cut(rows) if is_split else 0, rows)

    def _new_cutter(self) -> "_Cutter":
        settings, streams, plan = self._pool.job.rules.settings, self._streams, self.plan
        batcher, agreement = self._pool.job.batcher, self._agreement
        if plan.spread:
            return _SpreadCutter(streams[0], batcher, plan.start, copy(plan.spread), self.reports)
        if len(streams) == 1:
            return _ShareCutter(
                streams[0], batcher, plan.start, agreement, self.reports, drop_last=plan.drop_last
            )
        if not batcher.arranges:
            return _Cutter(streams, settings.weights, batcher, plan.start)
        start = replace(plan.start, drawn=plan.start.drawn or (0,) * len(streams))
        return _BucketMixCutter(streams, settings.weights, batcher, start)

    def _fill(self) -> None:
        for stream, need in zip(self._streams, self._cutter.needs(), strict=True):
            stream.fill(need)

    def _collate(self, worker: int, burst: int) -> bool:
        """Cut batches until some need the worker, and say whether any did."""
        while self._has_room(burst):
            group = self._cutter.cut(self._group_size())
            is_employed = group is not None and self._queue.add(group, worker)
            self._fill()
            if group is None or is_employed:
                return is_employed
        return False

    def _has_room(self, burst: int) -> bool:
        """There is room for two groups a worker and two more, or what the loop takes at once."""
        if not self._pool.size:
            return not self._queue
        if sum(map(len, self._queues)) < 2 * self._pool.size + 2:
            return True
        return burst > 1 and sum(queue.batches for queue in self._queues) < burst

    def _group_size(self) -> int:
        if not self._queue.slices_chunks:
            return self._history.collating.units
        # Slices cost no time, but keep their chunks in memory.
        (stream,), (need,) = self._streams, self._cutter.needs()
        return max(1, stream.rows_in(TASK_BYTES) // need)


@dataclass(slots=True, eq=False)
class Group:
    """Consecutive batches, from their cutting until the loop takes them."""

    parts: list[WindowRows]  # their rows, which this keeps in the rings until the group is made
    origins: BatchOrigins
    is_short: bool = False  # it is the short batch that ends an epoch
    blocks: list[BatchBlock] = field(default_factory=list)  # in order, once it is made
    failure: Failure | None = None  # which stands for all the batches after the blocks

    @property
    def is_made(self) -> bool:
        return not self.parts


class _Cutter:
    """Cuts the endless batches of a mix, in which every source has its part of every batch."""

    def __init__(
        self,
        sources: Sequence[WindowStream],
        weights: Sequence[int],
        batcher: Batcher,
        at: Progress,
    ) -> None:
        self._sources, self._weights, self._batcher = sources, weights, batcher
        self._planned = at

    @property
    def waits_for_ranks(self) -> bool:
        return False

    def needs(self) -> Sequence[int]:
        """The rows that the next batch takes from each source."""
        return self._shares(self._planned.rows)

    def cut(self, most: int) -> Group | None:
        """Cut up to `most` more batches, if their rows are there."""
        parts: list[WindowRows] = []
        rows, size = 0, self._batcher.step
        for _ in range(most):
            shares = self._shares(self._planned.rows + rows)
            needs = list(zip(self._sources, shares, strict=True))
            if any(source.available < need for source, need in needs):
                break
            parts += [part for source, need in needs for part in source.take(need)]
            rows += size
        return self._group(parts, Cuts(range(0, rows, size), rows)) if rows else None

    def agree(self, agreement: Agreement) -> None:
        """Called when a prepared pass begins, with the way in which its ranks get equal steps."""

    def may_deliver(self) -> bool:
        """Whether the other ranks allow the batches that have been cut."""
        return True

    def waited(self) -> None:
        """Called when the training loop has nothing to do but wait for other ranks."""

    def is_over(self) -> bool:
        """Whether a pass with no batch left to deliver has ended. Raises what cut it short."""
        for source, need in zip(self._sources, self.needs(), strict=True):
            if source.failure and source.available < need:
                raise source.failure
        return False

    def _shares(self, before: int) -> list[int]:
        """Each source's rows in the batch that comes after `before` rows."""
        first = apportion(before, self._weights)
        last = apportion(before + self._batcher.step, self._weights)
        return [stop - start for start, stop in zip(first, last, strict=True)]

    def _group(self, parts: list[WindowRows], cuts: Cuts, repeats: int = 0) -> Group:
        marked = [
            MarkedRows(window.spec.origin.source, window.mark, window.places, start, stop)
            for window, start, stop in parts
        ]
        origins = BatchOrigins(self._planned, marked, cuts, repeats)
        self._planned = origins.progress(cuts.rows)
        return Group(parts, origins)


class _BucketMixCutter(_Cutter):
    """Cuts a mix in buckets. Each batch comes whole from the source that is most behind."""

    def needs(self) -> Sequence[int]:
        needs = [0] * len(self._sources)
        needs[self._most_behind(self._planned.drawn)] = self._batcher.step
        return needs

    def cut(self, most: int) -> Group | None:
        parts: list[WindowRows] = []
        starts, rows, drawn = list[int](), 0, list(self._planned.drawn)
        while len(starts) < most:
            number = self._most_behind(drawn)
            source = self._sources[number]
            if source.available < self._batcher.step:
                break
            taken = self._batcher.cut(source, self._batcher.step).rows
            parts += source.take(taken)
            starts.append(rows)
            rows += taken
            drawn[number] += taken
        return self._group(parts, Cuts(starts, rows)) if rows else None

    def _most_behind(self, drawn: Sequence[int]) -> int:
        """A source is judged at the middle of its next batch, or rare ones would all come first."""
        sources = zip(drawn, self._weights, strict=True)
        dues = [(rows + self._batcher.batch_size / 2) / weight for rows, weight in sources]
        return dues.index(min(dues))


class _ShareCutter(_Cutter):
    """Cuts the batches of one source, up to the limit that the ranks agree on."""

    def __init__(
        self,
        source: WindowStream,
        batcher: Batcher,
        at: Progress,
        agreement: Agreement,
        reports: Reports,
        *,
        drop_last: bool,
    ) -> None:
        super().__init__([source], [1], batcher, at)
        self._source, self._agreement, self._reports = source, agreement, reports
        self._drop_last = drop_last
        # What the rank delivers before any padding, once all of it is known.
        self._own_rows = at.rows if source.is_padding else None
        self._own_amount = self._amount  # until then, what it delivers at least
        self._unagreed = 0  # the amount that was cut before there was an agreement
        self._waiting_since: float | None = None
        self._waits = self._all_cut = self._all_counted = False
        self._dropped = 0

    @property
    def waits_for_ranks(self) -> bool:
        return self._waits or self._unagreed > 0

    def needs(self) -> Sequence[int]:
        return (self._batcher.step,)

    def cut(self, most: int) -> Group | None:
        if self._all_cut:
            self._discard_rest()
            return None
        limit, is_final = self._limit()
        step, ready = self._batcher.step, self._batcher.ready(self._source)
        left = limit - self._amount
        amount = min(min(left, ready) // step, most) * step
        is_short = not amount and is_final and 0 < left <= ready
        if is_short:
            amount = left
        self._all_cut = is_final and amount == left
        if not amount:
            return None
        self._waiting_since = None
        cuts, repeats = self._batcher.cut(self._source, amount), 0
        if self._own_rows is not None and self._planned.rows + cuts.rows > self._own_rows:
            repeats = min(cuts.rows, self._planned.rows + cuts.rows - self._own_rows)
            self._reports.count(padded=repeats)
        group = self._group(self._source.take(cuts.rows), cuts, repeats)
        group.is_short = is_short
        return group

    def agree(self, agreement: Agreement) -> None:
        self._agreement, self._unagreed = agreement, self._amount

    def may_deliver(self) -> bool:
        if self._unagreed:
            self._limit()
        return not self._unagreed

    def waited(self) -> None:
        self._waiting_since = self._waiting_since or time.monotonic()
        self._agreement.waited(time.monotonic() - self._waiting_since)

    def is_over(self) -> bool:
        if not self._all_cut:
            return super().is_over()
        self._discard_rest()
        if self._all_counted:
            self._reports.count(dropped=self._dropped)
            self._agreement.leave()
        return self._all_counted

    @property
    def _amount(self) -> int:
        """How much has been cut into batches so far in this epoch."""
        return self._batcher.amount(self._planned.rows, self._planned.batches)

    def _limit(self) -> tuple[int, bool]:
        """The amount that may be cut in all, and whether that is the last word."""
        source, planned, size = self._source, self._amount, self._batcher.step
        if self._own_rows is None:
            self._own_amount = planned + self._batcher.ready(source)
            if source.ended and not source.failure:
                self._own_rows = self._planned.rows + source.available
        own, is_known = self._own_amount, self._own_rows is not None
        limit, is_final = self._agreement.limit(own, is_known, planned + size)
        if limit >= self._unagreed:
            self._unagreed = 0
        limit = max(limit, planned)  # after a resume, others may not have spoken yet
        self._waits = not is_final and limit < planned + size and (is_known or limit < own)
        if is_final and self._agreement.is_saved and self._planned.limit is None:
            self._planned = replace(self._planned, limit=limit)
        if is_final and self._drop_last:
            limit -= (limit - planned) % size
        if is_known and limit > own:
            source.is_padding = True
        return limit, is_final

    def _discard_rest(self) -> None:
        if not self._all_counted:
            rows, self._all_counted = self._source.discard_rest()
            self._dropped += rows


class _SpreadCutter(_Cutter):
    """Cuts one source's counted rows into the steps that all ranks take."""

    def __init__(
        self, source: WindowStream, batcher: Batcher, at: Progress, left: Spread, reports: Reports
    ) -> None:
        super().__init__([source], [1], batcher, at)
        self._source, self._left, self._reports = source, left, reports

    def cut(self, most: int) -> Group | None:
        source, left, step = self._source, self._left, self._batcher.step
        if source.available > left.rows and not source.is_padding:
            raise RuntimeError(RECOUNTED)
        if not left.rows:
            return self._repeat()
        past = self._batcher.past_cut(self._planned.rows)
        amount = min(step - past if past else most * step, self._batcher.ready(source))
        if source.available < left.rows:  # a short batch must be the last
            amount -= (past + amount) % step
        if amount <= 0:
            return None
        whole = self._batcher.cut(source, amount).bounds()
        *starts, rows = accumulate(
            (size for a, b in whole for size in left.split(b - a)), initial=0
        )
        return self._group(source.take(rows), Cuts(starts, rows))

    def is_over(self) -> bool:
        source, left = self._source, self._left
        if source.failure:
            return super().is_over()
        if not source.is_padding and source.ended and source.available < left.rows:
            raise RuntimeError(RECOUNTED)
        return not left.steps and (source.is_padding or (source.ended and not source.available))

    def _repeat(self) -> Group | None:
        """Where the caller leaves repeats out, a rank with no row left fills a step with one."""
        source = self._source
        if not self._left.steps:
            return None
        source.is_padding |= source.ended and not source.available
        source.fill(1)
        if not (source.is_padding and source.available):
            return None
        self._left.steps -= 1
        self._reports.count(padded=1)
        return self._group(source.take(1), Cuts([0], 1), repeats=1)


class _BatchQueue:
    """Has groups of batches made, and holds them until the training loop takes them.

    One thread at a time may use it, but for `pop`. That needs no lock: only finished groups are in
    the deque that it takes from, and each of the counts has a single writer.
    """

    def __init__(
        self, pool: Pool, history: LoaderHistory, reports: Reports, seed: int, *, in_order: bool
    ) -> None:
        self._pool, self._job, self._history, self._reports = pool, pool.job, history, reports
        self._seed, self._in_order = seed, in_order
        self._making: deque[Group] = deque()
        self._ready: deque[Group] = deque()
        self._added = self._taken = 0  # batches
        self._skips = SkipBudget(max(source.max_errors for source in pool.job.sources))
        self._skipped: set[str] = set()

    def __len__(self) -> int:
        """The groups that the loop has yet to take."""
        return len(self._making) + len(self._ready)

    @property
    def batches(self) -> int:
        return self._added - self._taken

    @cached_property
    def slices_chunks(self) -> bool:
        """Whether a batch that lies within one stored chunk is only a slice of it."""
        job = self._job
        if job.rules.settings.reorders or not job.builder.delivers_rows or len(job.sources) > 1:
            return False
        return job.needs_read_task(0) and not job.source.traits.is_zero_copy

    def add(self, group: Group, worker: int) -> bool:
        """Have a group made, and say whether that takes the worker."""
        cuts = group.origins.cuts
        self._history.schema = self._history.schema or group.parts[0].window.schema
        if self.slices_chunks:
            group.blocks = self._slices(group)
        self._making.append(group)
        self._added += len(cuts.starts)
        if not (wanted := _gaps(cuts, group.blocks)):
            group.parts = []
            return False
        task = CollateTask(
            parts=[(rows.spec(), rows.start, rows.stop) for rows in group.parts],
            cuts=cuts,
            wanted=wanted,
            schema=self._history.schema,
            seed=self._seed,
            first_batch=group.origins.before.batches,
        )
        self._pool.submit(worker, Assignment(task, partial(self._collated, group), self._reports))
        return True

    def publish(self) -> None:
        """Let the loop have the groups that are made, and whose turn has come."""
        making = self._making
        while making and making[0].is_made:
            self._ready.append(making[0])  # first, so that `len` never misses it
            making.popleft()
        if not self._in_order:  # a short batch still comes last
            for group in [one for one in making if one.is_made and not one.is_short]:
                self._ready.append(group)
                making.remove(group)

    def pop(self) -> Group | None:
        try:
            group = self._ready.popleft()
        except IndexError:
            return None
        self._taken += len(group.origins.cuts.starts)
        return group

    def close(self) -> None:
        self._making.clear()
        self._ready.clear()

    @cached_property
    def _prepared_schema(self) -> bytes:
        assert self._history.schema is not None
        return prepared_schema(self._job, self._history.schema).key

    def _slices(self, group: Group) -> list[BatchBlock]:
        slices, at, rows, size = [], 0, 0, 0
        for window, start, stop in group.parts:
            cuts = group.origins.cuts.within(at, at + stop - start)
            if cuts.starts and window.leases:
                lease, schema = window.leases[0], self._prepared_schema
                slices.append(BatchBlock(lease, schema, None, (), cuts, at - start))
                rows += cuts.rows - cuts.starts[0]
                size += window.weight * (cuts.rows - cuts.starts[0]) // window.spec.lengths[0]
            at += stop - start
        self._reports.count(made_rows=rows, bytes=size)
        return slices

    def _collated(self, group: Group, made: list[BatchBlock | Failure], seconds: float) -> None:
        lease = self._pool.ledger.lease
        blocks = [
            one._replace(block=lease(one.block)) for one in made if isinstance(one, BatchBlock)
        ]
        size = sum(block.block.size for block in blocks)
        rows = sum(block.cuts.rows - block.cuts.starts[0] for block in blocks)
        self._reports.count(made_rows=rows, bytes=size)
        self._history.collating.record(sum(len(b.cuts.starts) for b in blocks), seconds, size)
        group.blocks = sorted(group.blocks + blocks, key=lambda block: block.cuts.rows)
        if isinstance(made[-1], Failure):
            group.failure = made[-1]
            first_missing = _gaps(group.origins.cuts, group.blocks)[0].starts[0]
            group.blocks = [block for block in group.blocks if block.cuts.rows <= first_missing]
        for number, block in enumerate(group.blocks):
            try:
                for row, error in block.skipped:
                    self._count_skipped(error)
                    left_out = (*group.origins.left_out, block.cuts.starts[0] + row)
                    group.origins = group.origins._replace(left_out=left_out)
            except ReadError as error:
                group.blocks, group.failure = group.blocks[:number], Failure(error)
                break
        group.parts = []

    def _count_skipped(self, error: ReadError) -> None:
        """Count a row that the builder left out. An endless stream meets it again in every pass."""
        if not (self._job.rules.settings.endless and str(error) in self._skipped):
            if warning := self._skips.spend(error):
                self._reports.warn(warning)
            self._skipped.add(str(error))
        self._reports.count(skipped=1, rows=-1)


def _gaps(cuts: Cuts, blocks: list[BatchBlock]) -> list[Cuts]:
    """The runs of batches that are in none of the blocks, which must be in order."""
    gaps, at = [], 0
    for block in blocks:
        if at < block.cuts.starts[0]:
            gaps.append(cuts.within(at, block.cuts.starts[0]))
        at = block.cuts.rows
    if at < cuts.rows:
        gaps.append(cuts.within(at, cuts.rows))
    return gaps
