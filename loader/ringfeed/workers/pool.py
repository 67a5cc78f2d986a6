"""What the scheduler asks of a pool of workers, what a pool reports, and the pool of none."""

import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from ..job import Job
from ..runtime import system
from ..runtime.blocks import Ledger
from ..runtime.functions import generators_kept
from .tasks import STAGES, Spent, Task, TaskContext


@dataclass
class Counters:
    """What a loader has counted since it was made."""

    batches: int = 0
    rows: int = 0
    bytes: int = 0  # of the batches that were made, some of them ahead of the loop
    made_rows: int = 0  # in the batches that were made
    seconds: float = 0  # in passes over the loader, the training steps included
    waited: float = 0  # the part of `seconds` that was spent inside next()
    first_waits: float = 0  # the part of `waited` that was for each pass's first batch
    blocked: float = 0  # the part of `waited` asleep, until a worker or another rank answered
    for_ranks: float = 0  # the part of `blocked` with nothing to do but wait for another rank
    workers: int = 0
    stage_seconds: list[float] = field(default_factory=lambda: [0.0] * len(STAGES))
    step_seconds: Counter[str] = field(default_factory=Counter)
    ring_bytes: int = 0
    peak_ring_bytes: int = 0
    restarts: int = 0
    skipped: int = 0
    padded: int = 0
    dropped: int = 0
    drawn: Counter[int] = field(default_factory=Counter)  # rows, by source of an endless stream
    passes: Counter[int] = field(default_factory=Counter)  # that each source has begun
    # By source that outgrows a window: the correlation of its shuffle, and a window's places.
    mixing: dict[int, tuple[float, int]] = field(default_factory=dict)
    pids: set[int] = field(default_factory=set)  # of the live workers
    on_core: float = 0  # the seconds for which ended workers ran
    queued: float = 0  # the seconds for which they waited for a free core
    warned: set[str] = field(default_factory=set)  # the topics that are warned of only once
    startup: "Counters | None" = None  # the totals at the very first batch

    def add(self, amounts: dict[str, float]) -> None:
        for name, amount in amounts.items():
            setattr(self, name, getattr(self, name) + amount)

    def add_task(self, spent: Spent) -> None:
        self.stage_seconds = [a + b for a, b in zip(self.stage_seconds, spent.stages, strict=True)]
        if spent.steps:  # a new Counter, as snapshots share the old one
            self.step_seconds = self.step_seconds + Counter(spent.steps)

    def add_first_wait(self, seconds: float) -> None:
        """Call this for a pass's first batch, once that batch is counted."""
        self.first_waits += seconds
        self.startup = self.startup or self.snapshot()

    def retire(self, pid: int) -> None:
        """Call this before a worker is reaped, while the kernel still has its account."""
        self.pids.discard(pid)
        self._add_process(pid)

    def snapshot(self) -> "Counters":
        """A copy, in which `on_core` and `queued` cover the live workers too."""
        copy = replace(self, pids=set(), stage_seconds=list(self.stage_seconds))
        for pid in list(self.pids):  # a logger's thread may be the caller
            copy._add_process(pid)
        return copy

    def _add_process(self, pid: int) -> None:
        on_core, queued = system.process_seconds(pid)
        self.on_core += on_core
        self.queued += queued


class Reports:
    """What some work has to tell the training loop: counts, warnings and errors.

    They are queued by whichever thread learns of them, and take effect only on the loop's, when it
    asks for that work's results. So work that is thrown away has told nothing.
    """

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._waiting: deque[Callable[[], None]] = deque()
        self.failed = False  # the work can't go on
        self.is_closed = False  # the work has ended

    def count(self, **amounts: float) -> None:
        """Add to the counters of those names."""
        self._waiting.append(partial(self._counters.add, amounts))

    def count_task(self, spent: Spent) -> None:
        self._waiting.append(partial(self._counters.add_task, spent))

    def warn(self, text: str, category: type[Warning] = UserWarning, once: str = "") -> None:
        """A loader gives one warning at most with the topic `once`."""
        self._waiting.append(partial(self._warn, text, category, once))

    def fail(self, error: BaseException) -> None:
        self.failed = True
        self._waiting.append(partial(_raise, error))

    def surface(self) -> None:
        """Only the training loop's thread may call this."""
        while self._waiting:
            self._waiting.popleft()()

    def _warn(self, text: str, category: type[Warning], once: str) -> None:
        if once in self._counters.warned:
            return
        if once:
            self._counters.warned.add(once)
        warnings.warn(text, category, stacklevel=2)


def _raise(error: BaseException) -> None:
    raise error


@dataclass(slots=True)
class Assignment:
    """A task, and whom to tell of it."""

    task: Task
    # It is called with the result and its seconds, and holds the leases of the blocks to be read.
    done: Callable[[Any, float], None]
    reports: Reports


class Pool(Protocol):
    """One thread at a time may use it, but for `wait`. A worker does its tasks in order."""

    job: Job
    counters: Counters
    ledger: Ledger
    reports: Reports  # of what belongs to no task
    size: int  # 0 if tasks run in this process, and only while it waits for them

    @property
    def has_tasks(self) -> bool: ...

    def free_workers(self) -> Iterator[int]:
        """Yield each worker once for each task that it has room for, the idlest first."""

    def is_busy(self, worker: int) -> bool: ...

    def pipe_worker(self, source: int) -> int | None:
        """The worker for a source's pipes, if it has room."""

    def submit(self, worker: int, assignment: Assignment) -> None: ...

    @property
    def needs_loop(self) -> bool:
        """Whether a worker has died that only a `poll` on the loop's thread may replace."""

    def poll(self, seconds: float, *, in_background: bool = False) -> bool:
        """Take in the results that have come, waiting up to that long for the first."""

    def wait(self, seconds: float) -> None:
        """Sleep until `poll` may have something to take in. It changes nothing."""

    def close_split(self, worker: int, number: int) -> None: ...

    def abandon_pipe(self, source: int) -> None:
        """Close a pipe before its end."""

    def close(self) -> None: ...


class InlinePool:
    """A `Pool` that runs one task at a time, when asked to wait for it."""

    size = 0
    needs_loop = False

    def __init__(self, job: Job, counters: Counters) -> None:
        self.job, self.counters, self.ledger = job, counters, Ledger(None)
        self.reports = Reports(counters)
        self._context = TaskContext(job)
        self._assigned: deque[Assignment] = deque()

    @property
    def has_tasks(self) -> bool:
        return bool(self._assigned)

    def free_workers(self) -> Iterator[int]:
        if not self._assigned:
            yield 0

    def is_busy(self, worker: int) -> bool:
        return self.has_tasks

    def pipe_worker(self, source: int) -> int | None:
        return None if self._assigned else 0

    def submit(self, worker: int, assignment: Assignment) -> None:
        self._assigned.append(assignment)

    def poll(self, seconds: float, *, in_background: bool = False) -> bool:
        if not seconds:
            return False
        if not self._assigned:
            self.wait(seconds)
            return False
        assignment = self._assigned.popleft()
        with generators_kept() if self.job.calls_user else nullcontext():
            result, spent = self._context.run(0, assignment.task)
        assignment.reports.count_task(spent)
        assignment.done(result, sum(spent.stages))
        return True

    def wait(self, seconds: float) -> None:
        time.sleep(seconds)  # only another rank is left to wait for

    def close_split(self, worker: int, number: int) -> None:
        self._context.close_split(number)

    def abandon_pipe(self, source: int) -> None:
        """Closing its split has closed it."""

    def close(self) -> None:
        self._assigned.clear()
        self._context.open_splits.clear()
