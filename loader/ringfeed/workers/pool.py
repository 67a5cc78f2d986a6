"""What the scheduler asks of a pool of workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from ..job import Job
from ..memory.leases import Ledger
from ..tasks.context import Task
from .counters import Counters
from .reports import Reports

Callback: TypeAlias = Callable[[Any, float], None]  # a task's result, and its seconds


@dataclass(slots=True)
class Assignment:
    """A task, and whom to tell of it."""

    task: Task
    done: Callback  # it also holds the leases of the blocks that the task reads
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
        """Each worker once for each task that it has room for, the idlest first."""

    def is_busy(self, worker: int) -> bool: ...

    def pipe_worker(self, feed: int) -> int | None:
        """The worker for a source's pipes, if it has room."""

    def submit(self, worker: int, assignment: Assignment) -> None: ...

    def poll(self, seconds: float) -> bool:
        """Take in the results that have come, waiting up to that long for the first."""

    def wait(self, seconds: float) -> None:
        """Sleep until `poll` may have something to take in. It changes nothing."""

    def close_split(self, worker: int, number: int) -> None: ...

    def abandon_pipe(self, feed: int) -> None:
        """Close a pipe before its end."""

    def close(self) -> None: ...
