"""One pass of a loader: cut the sources' rows into batches, and keep the workers busy."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from ..delivery.cpu import Load
from ..memory.arrow_blocks import form_named
from ..order.cursors import apportion
from ..order.shares import Shares
from ..order.state.encoding import Progress
from ..steps.functions import derive
from ..tasks.collate import CollateTask, Parcel
from ..tasks.context import Failure, stored_form
from ..workers.pool import Pool
from .chunks.stream import FeedMemory
from .equal_steps import Agreement
from .pace import TASK_BYTES, Pace
from .windows import Mark, Part, RowStream

_POLL_SECONDS = 0.002  # between looks at the workers, while batches are at hand
_WAIT_SECONDS = 0.05
_WAIT_FOR_RANKS_SECONDS = 0.002


class Trail(NamedTuple):
    """Where some consecutive batches came from, which gives the state after any of them."""

    before: Progress
    parts: list[tuple[int, Mark, int, int]]
    batch_size: int

    def progress(self, rows: int) -> Progress:
        assert self.before.positions is not None
        positions, batches, left = list(self.before.positions), -(-rows // self.batch_size), rows
        for feed, mark, start, stop in self.parts:
            if left <= 0:
                break
            positions[feed] = mark.at(min(stop, start + left))
            left -= stop - start
        before = self.before
        return replace(
            before,
            batches=before.batches + batches,
            rows=before.rows + rows,
            positions=tuple(positions),
        )


# A batch, its rows before any transform, and the trail with how many of its rows are now done.
Delivery: TypeAlias = tuple[Any, int, Trail, int]


@dataclass(slots=True, eq=False)
class _Order:
    """Consecutive batches. A load that is None stands for what a collate task is making."""

    trail: Trail
    rows: int
    loads: list[Load | Failure | None]
    ready: bool = True


@dataclass
class Memory:
    """What a loader learns as it runs, and keeps from pass to pass."""

    feeds: list[FeedMemory]
    collating: Pace = field(default_factory=Pace)
    schema: bytes | None = None  # of the rows after their steps
    stored: bytes | None = None  # of those rows in a ring


class Run:
    """Nothing happens between calls of `next`, but for the tasks that workers have been sent."""

    def __init__(
        self,
        pool: Pool,
        shares: Shares,
        start: Progress,
        memory: Memory,
        unload: Callable[[Load], Iterator[Any]],
        agreement: Agreement | None,
        *,
        drop_last: bool,
        in_order: bool,
    ) -> None:
        assert start.positions is not None
        self._pool, self._job, self._memory, self._unload = pool, pool.job, memory, unload
        self._agreement, self._drop_last, self._in_order = agreement, drop_last, in_order
        self._streams = [
            RowStream(pool, shares, feed, position, known, epoch=start.epoch, in_order=in_order)
            for feed, (position, known) in enumerate(
                zip(start.positions, memory.feeds, strict=True)
            )
        ]
        place = shares.place
        self._seed = derive(self._job.seed, "batch", -1 if shares.endless else start.epoch, *place)
        job = self._job
        # Whether a batch that lies within one stored chunk is only a slice of it.
        self._slices = not (job.shuffle or job.transform or job.tensors or len(job.feeds) > 1)
        self._slices = self._slices and not job.feeds[0].is_mapped
        self._planned = start
        self._own_rows = start.rows if start.positions[0].padding else None  # once all are known
        self._all_planned = self._needs_ranks = False
        self._orders: deque[_Order] = deque()
        self._current: Iterator[Delivery] = iter(())
        self._changed, self._polled = True, 0.0

    def next(self, wait: bool = True) -> Delivery | None:
        """The next batch. None if the pass is over or, without `wait`, if none is ready."""
        if self._pool.closed or not self._streams:
            raise RuntimeError("This pass has ended: its loader was closed, or its pipe reopened.")
        waiting_since = 0.0
        while (delivery := next(self._current, None)) is None:
            if order := self._ready_order():
                self._current, self._changed = self._deliveries(order), True
                continue
            if not wait:
                self._serve()
                if not (order := self._ready_order()):
                    return None
                self._current, self._changed = self._deliveries(order), True
                continue
            self._dispatch()
            if self._orders and self._orders[0].ready:
                continue
            if not self._orders and self._is_over():
                return None
            if self._needs_ranks and self._agreement and not self._orders:
                waiting_since = waiting_since or time.monotonic()
                self._agreement.waited(time.monotonic() - waiting_since)
                self._pool.counters.for_ranks += _WAIT_FOR_RANKS_SECONDS
            self._pool.poll(_WAIT_FOR_RANKS_SECONDS if self._needs_ranks else _WAIT_SECONDS)
        if self._pool.size and (self._changed or time.monotonic() - self._polled > _POLL_SECONDS):
            self._serve()
        return delivery

    def close(self) -> None:
        for stream in self._streams:
            stream.close()
        self._streams, self._current = [], iter(())
        self._orders.clear()

    def _serve(self) -> None:
        if self._pool.size and (self._pool.poll(0) or self._changed):
            self._dispatch()
        self._polled = time.monotonic()

    def _ready_order(self) -> _Order | None:
        for order in self._orders:
            short = order.rows % self._job.batch_size and order is not self._orders[0]
            if order.ready and not short:
                self._orders.remove(order)
                return order
            if self._in_order:
                break
        return None

    def _deliveries(self, order: _Order) -> Iterator[Delivery]:
        done, size, loads = 0, self._job.batch_size, deque(order.loads)
        order.loads = []
        while loads:  # each is dropped as soon as it is delivered, which frees its block
            load = loads.popleft()
            if isinstance(load, Failure):
                raise load.error
            assert load is not None
            for batch in self._unload(load):
                rows = min(size, order.rows - done)
                done += rows
                yield batch, rows, order.trail, done

    def _is_over(self) -> bool:
        """With no batch left to deliver: whether the pass has ended. Raises what ended it early."""
        if not self._all_planned:
            for stream, need in zip(self._streams, self._needs(1), strict=True):
                if stream.failure and stream.available < need:
                    raise stream.failure
            return False
        stream = self._streams[0]
        if not stream.padding:
            # The rest of the share is read only to be counted.
            while stream.available:
                self._pool.counters.dropped += stream.available
                stream.take(stream.available)
                stream.fill(1)
            if not (stream.ended or stream.failure or self._job.feeds[0].has_pipe):
                self._dispatch()
                return False
        if self._agreement:
            self._agreement.leave()
        return True

    def _dispatch(self) -> None:
        """Batches come first, and reading ahead fills the workers' remaining room."""
        self._changed = False
        needs = self._needs(1)
        for stream, need in zip(self._streams, needs, strict=True):
            stream.fill(need)
        streams = self._streams
        if len(streams) > 1:
            lack = [
                stream.available / (need or 0.5)
                for stream, need in zip(streams, needs, strict=True)
            ]
            streams = [streams[i] for i in sorted(range(len(lack)), key=lack.__getitem__)]
        for worker in self._pool.free_workers():
            if self._collate(worker) or (self._orders and not self._pool.size):
                continue
            any(stream.chunks and stream.chunks.employ(worker) for stream in streams)
        for stream in streams:
            if stream.chunks and (
                self._pool.size or not (self._orders or stream.available >= needs[0])
            ):
                stream.chunks.read_pipe()

    def _needs(self, batches: int) -> Sequence[int]:
        """The rows that the next batches take from each source."""
        rows, weights = self._planned.rows, self._job.weights
        if len(weights) == 1:
            return (batches * self._job.batch_size,)
        after = apportion(rows + batches * self._job.batch_size, weights)
        return [b - a for a, b in zip(apportion(rows, weights), after, strict=True)]

    def _collate(self, worker: int) -> bool:
        """Plan batches, until some need the worker. Says whether they did."""
        while len(self._orders) <= 2 * self._pool.size + bool(self._pool.size):
            parts = self._take_mixed() if len(self._streams) > 1 else self._take()
            if not parts:
                break
            submitted = self._order(worker, parts)
            for stream, need in zip(self._streams, self._needs(1), strict=True):
                stream.fill(need)
            if submitted:
                return True
        return False

    def _take(self) -> list[Part]:
        if self._all_planned:
            return []
        stream, size, planned = self._streams[0], self._job.batch_size, self._planned.rows
        if self._own_rows is None and stream.ended and not stream.failure:
            self._own_rows = planned + stream.available
        known = self._own_rows is not None
        own = planned + stream.available if self._own_rows is None else self._own_rows
        limit, final = own, known
        if self._agreement:
            limit, final = self._agreement.limit(own, known, planned + size)
            limit = max(limit, planned)  # after a resume, others may not have spoken yet
            self._needs_ranks = not final and limit < planned + size and (known or limit < own)
            if final and self._planned.limit is None:
                self._planned = replace(self._planned, limit=limit)
            wanted = limit - (limit - planned) % size if final and self._drop_last else limit
            if known and wanted > own and not stream.padding:
                stream.padding = True
                stream.fill(size)
        if final and self._drop_last:
            limit -= (limit - planned) % size
        rows = min(limit - planned, stream.available, self._batches_per_task() * size)
        if rows > size and not self._in_order:  # a short batch waits to come last, so it goes alone
            rows -= rows % size
        self._all_planned = final and planned + rows == limit
        if not self._all_planned:
            rows -= rows % size
        if known:
            self._pool.counters.padded += max(0, planned + rows - max(own, planned))
        return stream.take(rows)

    def _take_mixed(self) -> list[Part]:
        parts: list[Part] = []
        size, weights = self._job.batch_size, self._job.weights
        taken = apportion(self._planned.rows, weights)
        for batches in range(1, self._batches_per_task() + 1):
            after = apportion(self._planned.rows + batches * size, weights)
            needs = [(s, b - a) for s, a, b in zip(self._streams, taken, after, strict=True)]
            if any(stream.available < need for stream, need in needs):
                break
            parts += [part for stream, need in needs for part in stream.take(need)]
            taken = after
        return parts

    def _batches_per_task(self) -> int:
        if self._slices:  # they cost no time, but keep their chunks in memory
            return max(1, self._streams[0].rows_in(TASK_BYTES) // self._job.batch_size)
        return self._memory.collating.units

    def _order(self, worker: int, parts: list[Part]) -> bool:
        size, rows = self._job.batch_size, sum(part.stop - part.start for part in parts)
        marks = [(feed, window.mark, start, stop) for feed, window, start, stop in parts]
        order = _Order(Trail(self._planned, marks, size), rows, [])
        first_batch, self._planned = self._planned.batches, order.trail.progress(rows)
        self._orders.append(order)
        schema = self._memory.schema = self._memory.schema or parts[0].window.schema
        ranges = self._slice(order, parts, schema) if self._slices else [(0, rows)]
        if not ranges:
            return False
        order.ready = False
        windows = {part.window.spec.number: part.window for part in parts}
        slots = {number: slot for slot, number in enumerate(windows)}
        task = CollateTask(
            [window.spec for window in windows.values()],
            [(slots[window.spec.number], start, stop) for _, window, start, stop in parts],
            ranges,
            schema,
            self._seed,
            first_batch,
        )
        self._pool.submit(worker, task, partial(self._collated, order, task, windows))
        return True

    def _slice(self, order: _Order, parts: list[Part], schema: bytes) -> list[tuple[int, int]]:
        """Serve the batches within a chunk from it. The others are left for a task."""
        if self._memory.stored is None:
            self._memory.stored = stored_form(self._job, form_named(schema)).key
        size, ranges, at, served = self._job.batch_size, [], 0, 0
        for _, window, start, stop in parts:
            end = at + stop - start
            first, last = at + -at % size, end if end == order.rows else end - end % size
            if first < last and window.leases:
                if served < first:
                    ranges.append((served, first))
                    order.loads.append(None)
                shift = start - at
                order.loads.append(
                    Load(window.leases[0], self._memory.stored, first + shift, last + shift)
                )
                self._pool.counters.made_rows += last - first
                self._pool.counters.bytes += (
                    window.weight * (last - first) // window.spec.lengths[0]
                )
                served = last
            at = end
        if served < order.rows:
            ranges.append((served, order.rows))
            order.loads.append(None)
        return ranges

    def _collated(
        self,
        order: _Order,
        task: CollateTask,
        _: object,
        made: list[Parcel | Failure],
        seconds: float,
    ) -> None:
        lease, size = self._pool.ledger.lease, self._job.batch_size
        loads = deque(
            p if isinstance(p, Failure) else Load(lease(p.block), p.content, 0, p.rows)
            for p in made
        )
        weight = sum(load.lease.size for load in loads if isinstance(load, Load))
        batches = sum(-(-(stop - start) // size) for start, stop in task.ranges)
        self._pool.counters.made_rows += sum(stop - start for start, stop in task.ranges)
        self._pool.counters.bytes += weight
        self._memory.collating.record(batches, seconds, weight)
        merged: list[Load | Failure | None] = []
        ranges = iter(task.ranges)
        for slot in order.loads or [None]:
            if slot is not None:
                merged.append(slot)
                continue
            start, stop = next(ranges)
            while start < stop and loads:
                merged.append(load := loads.popleft())
                start += stop if isinstance(load, Failure) else load.stop or size
        order.loads, order.ready = merged, True
