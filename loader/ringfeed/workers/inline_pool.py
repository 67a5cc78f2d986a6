"""Running tasks in the training process."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext

from ..job import Job
from ..memory.leases import Ledger
from ..steps.functions import generators_kept
from ..tasks.context import TaskContext
from .counters import Counters
from .pool import Assignment
from .reports import Reports


class InlinePool:
    """A `Pool` that runs one task at a time, when asked to wait for it."""

    size = 0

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

    def pipe_worker(self, feed: int) -> int | None:
        return None if self._assigned else 0

    def submit(self, worker: int, assignment: Assignment) -> None:
        self._assigned.append(assignment)

    def poll(self, seconds: float) -> bool:
        if not seconds:
            return False
        if not self._assigned:
            self.wait(seconds)
            return False
        assignment = self._assigned.popleft()
        with generators_kept() if self.job.calls_user else nullcontext():
            result, spent = self._context.run(0, assignment.task)
        assignment.reports.count_task(spent)
        assignment.done(result, sum(spent))
        return True

    def wait(self, seconds: float) -> None:
        time.sleep(seconds)  # only another rank is left to wait for

    def close_split(self, worker: int, number: int) -> None:
        self._context.close_split(number)

    def abandon_pipe(self, feed: int) -> None:
        """Closing its split has closed it."""

    def close(self) -> None:
        self._assigned.clear()
        self._context.open_splits.clear()
