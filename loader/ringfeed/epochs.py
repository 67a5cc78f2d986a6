"""How the training loop's thread gets an epoch's batches.

An epoch is a pass over the data (`Epochs`), or the next steps of an endless stream
(`EndlessEpochs`). Either way its batches are taken out of their blocks one by one (`PassBatches`).
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa
import torch

from ringfeed_readers.memory import Indices

from .batch.delivery import Sender, Unload
from .engine.cutters import Group
from .engine.passes import Pass
from .engine.scheduler import Scheduler
from .order.state import BatchOrigins, EndlessTracker, MarkedRows, Progress, RankProgress, Tracker
from .runtime.ranks import RankInfo
from .workers.pool import Counters

# A batch, its group's origins, and its first row and its end among the group's rows. It is always
# unpacked by name, and a named tuple would cost a tenth of the time that a small batch takes.
Delivery: TypeAlias = tuple[Any, BatchOrigins, int, int]


class Batches(Protocol):
    def next(self) -> Delivery | None:
        """The next batch, or None once the pass is over."""

    def close(self) -> None: ...


BeginPass: TypeAlias = Callable[
    [RankInfo, Progress, list[RankProgress] | None], tuple[Batches, Progress]
]


class Epochs:
    """Each pass reads the rank's share once. Only the latest pass moves the loader's position."""

    def __init__(self) -> None:
        self.latest = 0  # the number of the latest pass

    def __reduce__(self) -> tuple[object, ...]:
        return Epochs, ()

    def new_tracker(self) -> Tracker:
        return Tracker()

    def begin(
        self, begin_pass: BeginPass, tracker: Tracker, rank: RankInfo
    ) -> tuple[Batches, float]:
        """Begin a pass. Returns its batches, and how many of them it may give."""
        self.latest += 1
        batches, progress = begin_pass(rank, *tracker.begin_pass(rank))
        tracker.begun(progress)
        return batches, math.inf

    def end(self, batches: Batches) -> None:
        """Called when a pass has ended, or the loop has left it."""
        batches.close()

    def renamed(self, tracker: Tracker) -> None:
        """Called after `set_epoch`. If that moved the position, the running pass lets go of it."""
        if tracker.delivered is None:
            self.latest += 1

    def moved(self) -> None:
        """Called when a state has replaced the position. The running pass lets go of it."""
        self.latest += 1

    def overtaken(self) -> None:
        """Called when an older iterator is resumed after a newer one began."""

    def is_running(self, batches: Batches) -> bool:
        """Whether an error in these batches is the loader's, and so should stop its workers."""
        return True

    def drop_stream(self) -> None:
        """Let go of any stream that would go on from pass to pass."""


class EndlessEpochs(Epochs):
    """One stream goes on from pass to pass, and only the latest pass may take from it."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self._steps = steps
        self._stream: Batches | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return EndlessEpochs, (self._steps,)

    def new_tracker(self) -> Tracker:
        return EndlessTracker()

    def begin(
        self, begin_pass: BeginPass, tracker: Tracker, rank: RankInfo
    ) -> tuple[Batches, float]:
        self.latest += 1
        progress, inherited = tracker.begin_pass(rank)
        if self._stream is None:
            self._stream, progress = begin_pass(rank, progress, inherited)
        tracker.begun(progress)
        return self._stream, progress.epoch_start + self._steps - progress.batches

    def end(self, batches: Batches) -> None:
        """The batches stay open, as the next pass goes on with them."""

    def renamed(self, tracker: Tracker) -> None:
        """The position doesn't depend on the epoch's name."""

    def moved(self) -> None:
        super().moved()
        self.drop_stream()

    def overtaken(self) -> None:
        raise RuntimeError("A newer pass has taken over this endless stream.")

    def is_running(self, batches: Batches) -> bool:
        return batches is self._stream

    def drop_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()


class PassBatches:
    """Takes a pass's batches out of their blocks."""

    def __init__(
        self, scheduler: Scheduler, running: Pass, unload: Unload, closed: Callable[[], None]
    ) -> None:
        self._closed: Callable[[], None] | None = closed
        self._scheduler, self._pass, self._unload = scheduler, running, unload
        self._current: Iterator[Delivery] = iter(())

    def next(self, wait: bool = True) -> Delivery | None:
        """Without `wait`, this also returns None if no batch is ready."""
        while (delivery := next(self._current, None)) is None:
            if (group := self._scheduler.next(self._pass, wait)) is None:
                return None
            self._current = _deliveries(group, self._unload)
        self._scheduler.took_batch(self._pass)
        return delivery

    def close(self) -> None:
        self._current = iter(())
        self._scheduler.release(self._pass)
        closed, self._closed = self._closed, None
        if closed is not None:
            closed()


def _deliveries(group: Group, unload: Unload) -> Iterator[Delivery]:
    origins, blocks = group.origins, deque(group.blocks)
    group.blocks.clear()
    while blocks:  # each is dropped as soon as it is delivered, which frees it
        block = blocks.popleft()
        for batch, (start, stop) in zip(unload(block), block.cuts.bounds(), strict=True):
            yield batch, origins, start, stop
    if group.failure:
        raise group.failure.error


class CopyingAhead:
    """Sends the next batch to the GPU, if it is ready, while the loop uses the current one."""

    def __init__(self, batches: PassBatches, sender: Sender) -> None:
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
        self._counted = 0  # rows of the first part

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


def rows_of(origins: BatchOrigins, start: int, stop: int) -> tuple[int, int]:
    """How many rows the batch of a group's rows `start..stop` has, and how many aren't repeats.

    The repeats come last.
    """
    first_repeat = min(max(origins.cuts.rows - origins.repeats, start), stop)

    def kept_before(end: int) -> int:
        return end - start - sum(start <= row < end for row in origins.left_out)

    return kept_before(stop), kept_before(first_repeat)


def places_of(origins: BatchOrigins, start: int, stop: int) -> Indices | None:
    """Three numbers for each row of a batch, which sort into the data's order. None if shuffled."""
    places = []
    for part in origins.within(start, stop):
        if part.places is None:
            return None
        places.append(part.places.of(part.start, part.stop))
    left_out = [row - start for row in origins.left_out if start <= row < stop]
    return np.delete(np.concatenate(places), left_out, axis=0)


class WithValidColumn:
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
        if type(batch) in (list, tuple):  # as a Dataset of tuples gives
            return type(batch)([*batch, torch.arange(rows, device=self._device) < own])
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
