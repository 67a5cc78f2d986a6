"""One pass of a loader: it cuts its sources' rows into groups of batches, and queues those.

Batches depend only on the rows and on the limit that the ranks agree on. Timing decides no more
than how many of them make a group. The streams, the cutter and the queue know nothing of each
other's insides, and `Pass` alone calls one after another.
"""

from collections import deque
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

from ringfeed_readers.errors import ReadError

from ..batch.builders import BatchBlock
from ..order.shares import Shares
from ..order.state import Progress
from ..workers.pool import Assignment, Pool, Reports
from ..workers.tasks import Failure
from .collate import CollateTask
from .cutters import BucketMixCutter, Cutter, Group, PipeCutter, ShareCutter, SpreadCutter
from .equal_steps import Agreement, Spread
from .prefetch import SourcePass
from .read import SkipBudget
from .slices import blocks_at_hand, bytes_in, gaps
from .timing import TASK_BYTES, WAIT_SECONDS, LoaderHistory
from .windows import Before, PipeWindowStream, WindowStream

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

    def _new_cutter(self) -> Cutter:
        settings, streams, plan = self._pool.job.rules.settings, self._streams, self.plan
        batcher, agreement = self._pool.job.batcher, self._agreement
        if plan.spread:
            return SpreadCutter(streams[0], batcher, plan.start, copy(plan.spread))
        if len(streams) == 1:
            return (PipeCutter if agreement.holds_back else ShareCutter)(
                streams[0], batcher, plan.start, agreement, self.reports, drop_last=plan.drop_last
            )
        if not batcher.arranges:
            return Cutter(streams, settings.weights, batcher, plan.start)
        start = replace(plan.start, drawn=plan.start.drawn or (0,) * len(streams))
        return BucketMixCutter(streams, settings.weights, batcher, start)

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
        if not self._streams[0].has_slices:
            return self._history.collating.units
        # Slices cost no time, but keep their chunks in memory.
        (stream,), (need,) = self._streams, self._cutter.needs()
        return max(1, stream.rows_in(TASK_BYTES) // need)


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

    def add(self, group: Group, worker: int) -> bool:
        """Have a group made, and say whether that takes the worker."""
        cuts = group.origins.cuts
        self._history.schema = self._history.schema or group.parts[0].window.schema
        if self._job.may_slice_chunks:
            group.blocks = blocks_at_hand(group, self._pool.ledger)
            rows = sum(block.cuts.rows - block.cuts.starts[0] for block in group.blocks)
            self._reports.count(made_rows=rows, bytes=bytes_in(group, rows))
        self._making.append(group)
        self._added += len(cuts.starts)
        if not (wanted := gaps(cuts, group.blocks)):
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
            first_missing = gaps(group.origins.cuts, group.blocks)[0].starts[0]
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
