"""Having groups of batches made, and holding them until the training loop takes them.

One thread at a time may use the queue, but for `pop`. That needs no lock: only finished groups are
in the deque that it takes from, and each of the counts has a single writer.
"""

from collections import deque
from dataclasses import dataclass
from functools import cached_property, partial

from ringfeed_readers.errors import ReadError

from ...memory.leases import BatchBlock
from ...order.batches.batchers import Cuts
from ...order.state.progress import BatchOrigins
from ...tasks.chunks import SkipBudget
from ...tasks.collate import CollateTask
from ...tasks.context import stored_schema
from ...tasks.failure import Failure
from ...workers.pool import Assignment, Pool
from ...workers.reports import Reports
from ..pace import Learned
from .cutting import Group


@dataclass(slots=True, eq=False)
class PendingBatches:
    """A group's blocks, in order once it is made. A failure stands for all the batches after it."""

    origins: BatchOrigins
    is_short: bool
    blocks: list[BatchBlock]
    failure: Failure | None = None
    is_made: bool = False


class BatchQueue:
    def __init__(
        self, pool: Pool, learned: Learned, reports: Reports, seed: int, *, in_order: bool
    ) -> None:
        self._pool, self._job, self._learned, self._reports = pool, pool.job, learned, reports
        self._seed, self._in_order = seed, in_order
        self._making: deque[PendingBatches] = deque()
        self._ready: deque[PendingBatches] = deque()
        self._added = self._taken = 0  # batches
        self._skips = SkipBudget(max(pool.job.feeds, key=lambda feed: feed.max_errors))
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
        if job.rules.settings.reorders or not job.delivers_rows or len(job.feeds) > 1:
            return False
        return not job.feed.is_mapped

    def add(self, group: Group, worker: int) -> bool:
        """Have a group made, and say whether that takes the worker."""
        cuts = group.origins.cuts
        self._learned.schema = self._learned.schema or group.parts[0].window.schema
        slices = self._slices(group) if self.slices_chunks else []
        pending = PendingBatches(group.origins, group.is_short, slices)
        self._making.append(pending)
        self._added += len(cuts.starts)
        wanted = _gaps(cuts, slices)
        if not wanted:
            pending.is_made = True
            return False
        task = CollateTask(
            parts=[
                (window.spec_of(start, stop), start, stop) for window, start, stop in group.parts
            ],
            cuts=cuts,
            wanted=wanted,
            schema=self._learned.schema,
            seed=self._seed,
            first_batch=group.origins.before.batches,
        )
        done = partial(self._collated, pending, group)
        self._pool.submit(worker, Assignment(task, done, self._reports))
        return True

    def publish(self) -> None:
        """Let the loop have the groups that are made, and whose turn has come."""
        making = self._making
        while making and making[0].is_made:
            self._ready.append(making[0])  # first, so that `len` never misses it
            making.popleft()
        if not self._in_order:  # a short batch still comes last
            for pending in [one for one in making if one.is_made and not one.is_short]:
                self._ready.append(pending)
                making.remove(pending)

    def pop(self) -> PendingBatches | None:
        try:
            pending = self._ready.popleft()
        except IndexError:
            return None
        self._taken += len(pending.origins.cuts.starts)
        return pending

    def close(self) -> None:
        self._making.clear()
        self._ready.clear()

    @cached_property
    def _stored_schema(self) -> bytes:
        assert self._learned.schema is not None
        return stored_schema(self._job, self._learned.schema).key

    def _slices(self, group: Group) -> list[BatchBlock]:
        slices, at, rows, size = [], 0, 0, 0
        for window, start, stop in group.parts:
            cuts = group.origins.cuts.within(at, at + stop - start)
            if cuts.starts and window.leases:
                slices.append(BatchBlock(window.leases[0], self._stored_schema, cuts, at - start))
                rows += cuts.rows - cuts.starts[0]
                size += window.weight * (cuts.rows - cuts.starts[0]) // window.spec.lengths[0]
            at += stop - start
        self._reports.count(made_rows=rows, bytes=size)
        return slices

    def _collated(
        self,
        pending: PendingBatches,
        group: Group,  # until now, it has kept the task's windows in their rings
        made: list[BatchBlock | Failure],
        seconds: float,
    ) -> None:
        lease = self._pool.ledger.lease
        blocks = [
            one._replace(block=lease(one.block)) for one in made if isinstance(one, BatchBlock)
        ]
        size = sum(block.block.size for block in blocks)
        rows = sum(block.cuts.rows - block.cuts.starts[0] for block in blocks)
        self._reports.count(made_rows=rows, bytes=size)
        self._learned.collating.record(sum(len(b.cuts.starts) for b in blocks), seconds, size)
        pending.blocks = sorted(pending.blocks + blocks, key=lambda block: block.cuts.rows)
        if isinstance(made[-1], Failure):
            pending.failure = made[-1]
            first_missing = _gaps(group.origins.cuts, pending.blocks)[0].starts[0]
            pending.blocks = [block for block in pending.blocks if block.cuts.rows <= first_missing]
        for number, block in enumerate(pending.blocks):
            try:
                for row, error in block.skipped:
                    self._count_skipped(error)
                    left_out = (*pending.origins.left_out, block.cuts.starts[0] + row)
                    pending.origins = pending.origins._replace(left_out=left_out)
            except ReadError as error:
                pending.blocks, pending.failure = pending.blocks[:number], Failure(error)
                break
        pending.is_made = True

    def _count_skipped(self, error: ReadError) -> None:
        """A row that a stage has left out. An endless stream meets each again and again."""
        if not (self._job.rules.settings.endless and str(error) in self._skipped):
            if warning := self._skips.spend(error):
                self._reports.warn(warning)
            self._skipped.add(str(error))
        self._reports.count(skipped=1, rows=-1)


def _gaps(cuts: Cuts, blocks: list[BatchBlock]) -> list[Cuts]:
    """The runs of batches that none of some blocks, in order, holds."""
    gaps, at = [], 0
    for block in blocks:
        if at < block.cuts.starts[0]:
            gaps.append(cuts.within(at, block.cuts.starts[0]))
        at = block.cuts.rows
    if at < cuts.rows:
        gaps.append(cuts.within(at, cuts.rows))
    return gaps
