"""One pass of a loader: its streams of rows, their cutting, and the queue of its batches.

Those parts know nothing of each other's insides. This module alone calls one after another.
"""

from dataclasses import dataclass, replace

from ..order.progress import Progress
from ..order.shares import Shares
from ..workers.pool import Pool, Reports
from .batches import BatchQueue, BucketMixCutter, Cutter, ShareCutter
from .equal_steps import Agreement
from .prefetch import SourcePass
from .timing import TASK_BYTES, WAIT_SECONDS, LoaderHistory
from .windows import open_stream

_WAIT_FOR_RANKS_SECONDS = 0.002


@dataclass(frozen=True, kw_only=True)
class PassPlan:
    """All that decides a pass's batches, but for the other ranks."""

    shares: Shares
    start: Progress
    drop_last: bool = False
    in_order: bool = True

    def following(self) -> "PassPlan":
        """The plan of the next epoch."""
        shares, epoch = replace(self.shares), self.start.epoch + 1
        return replace(self, shares=shares, start=Progress(epoch, positions=shares.start(epoch)))

    def is_same(self, other: "PassPlan") -> bool:
        starts = [replace(plan.start, limit=None) for plan in (self, other)]
        return self.shares.rank == other.shares.rank and starts[0] == starts[1]


class Pass:
    """A kind of `Work`, whose results are groups of batches."""

    def __init__(
        self, pool: Pool, history: LoaderHistory, plan: PassPlan, agreement: Agreement
    ) -> None:
        self.plan, self.reports = plan, Reports(pool.counters)
        self._pool, self._history, self._agreement = pool, history, agreement
        start, rules = plan.start, pool.job.rules
        assert start.positions is not None
        self._streams = []
        for number, position in enumerate(start.positions):
            own = history.sources[number]
            source_pass = SourcePass(pool, number, plan.shares, own, self.reports, plan.in_order)
            self._streams.append(open_stream(source_pass, position, start.epoch))
        self._cutter = self._new_cutter()
        seed = rules.batches_seed(start.epoch, plan.shares.rank)
        self._queue = BatchQueue(pool, history, self.reports, seed, in_order=plan.in_order)
        self._queues = [self._queue]  # that share the room for batches
        self.pop = self._queue.pop
        self._burst = 1

    def successor(self) -> "Pass | None":
        """The next epoch's pass, not yet begun, once this one has read all of its own rows."""
        has_read_all = all(stream.ended or stream.is_padding for stream in self._streams)
        if not (has_read_all and self._pool.job.is_replayable):
            return None
        return Pass(self._pool, self._history, self.plan.following(), self._agreement.unsettled())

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

    def dispatch(self, burst: int) -> None:
        """Batches come first, and reading ahead fills the workers' remaining room."""
        self._burst = burst
        self._fill()
        streams = self._streams
        if len(streams) > 1:  # the one with the fewest batches' worth of rows first
            needs = dict(zip(streams, self._cutter.needs(), strict=True))
            streams = sorted(streams, key=lambda stream: stream.available / (needs[stream] or 0.5))
        for worker in self._pool.free_workers():
            if not self._collate(worker) and self._may_read():
                any(stream.employ(worker) for stream in streams)
        for stream, need in zip(self._streams, self._cutter.needs(), strict=True):
            if self._pool.size or (self._may_read() and stream.available < need):
                stream.employ_own()
        self.publish()

    def publish(self) -> None:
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

    def _new_cutter(self) -> Cutter:
        settings, streams, plan = self._pool.job.rules.settings, self._streams, self.plan
        batcher, agreement = self._pool.job.batcher, self._agreement
        if len(streams) == 1:
            return ShareCutter(
                streams[0], batcher, plan.start, agreement, self.reports, drop_last=plan.drop_last
            )
        if not batcher.arranges:
            return Cutter(streams, settings.weights, batcher, plan.start)
        return BucketMixCutter(streams, settings.weights, batcher, plan.start, settings.batch_size)

    def _may_read(self) -> bool:
        """In the training process, reading would hold up the batches that are being made."""
        return self._pool.size > 0 or not self._queue

    def _fill(self) -> None:
        for stream, need in zip(self._streams, self._cutter.needs(), strict=True):
            stream.fill(need)

    def _collate(self, worker: int) -> bool:
        """Cut batches until some need the worker, and say whether any did."""
        while self._has_room():
            group = self._cutter.cut(self._group_size())
            is_employed = group is not None and self._queue.add(group, worker)
            self._fill()
            if group is None or is_employed:
                return is_employed
        return False

    def _has_room(self) -> bool:
        """There is room for two groups a worker and two more, or what the loop takes at once."""
        if not self._pool.size:
            return not self._queue
        if sum(map(len, self._queues)) < 2 * self._pool.size + 2:
            return True
        return self._burst > 1 and sum(queue.batches for queue in self._queues) < self._burst

    def _group_size(self) -> int:
        if not self._queue.slices_chunks:
            return self._history.collating.units
        # Slices cost no time, but keep their chunks in memory.
        (stream,), (need,) = self._streams, self._cutter.needs()
        return max(1, stream.rows_in(TASK_BYTES) // need)
