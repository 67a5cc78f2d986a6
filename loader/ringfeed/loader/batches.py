"""A pass's batches, as the training loop's thread takes them out of their blocks one by one."""

from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias

from ..delivery.cpu import Unload
from ..delivery.cuda import Sender
from ..order.state.progress import BatchOrigins, MarkedRows
from ..scheduler.batches.collating import PendingBatches
from ..scheduler.passes import Pass
from ..scheduler.scheduler import Scheduler
from ..workers.counters import Counters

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
