"""A pool whose workers live in this process, finish in random order, and sometimes die."""

import random
from collections import deque
from contextlib import contextmanager

from ringfeed import feeder
from ringfeed.engine.scheduler import Scheduler
from ringfeed.runtime.blocks import Ledger
from ringfeed.workers.pool import Counters, Reports
from ringfeed.workers.tasks import TaskContext

DEPTH = 2


class FakePool:
    """Each worker does its own tasks in order, as a real one does.

    A worker that dies loses its open splits and the task that it had just done, which its
    replacement does again.
    """

    needs_loop = False
    wait = None  # only the background thread calls it, and none runs

    def __init__(self, job, size, seed, deaths=0.0, counters=None):
        self.job, self.size, self.counters = job, size, counters or Counters()
        self.ledger, self.reports = Ledger(None), Reports(self.counters)
        self.random, self.deaths = random.Random(seed), deaths
        self.workers = [Worker(job) for _ in range(size + len(job.sources))]
        self.finished, self.lost, self.waits = [], 0, 0

    @property
    def has_tasks(self):
        return any(worker.assigned for worker in self.workers)

    def free_workers(self):
        for load in range(DEPTH):
            for index in range(self.size):
                if len(self.workers[index].assigned) == load:
                    yield index

    def is_busy(self, worker):
        return bool(self.workers[worker].assigned)

    def pipe_worker(self, source):
        index = self.size + source
        return index if len(self.workers[index].assigned) < DEPTH else None

    def submit(self, worker, assignment):
        assert len(self.workers[worker].assigned) < DEPTH
        self.workers[worker].assigned.append(assignment)

    def poll(self, seconds, in_background=False):
        """A wait ends with one task's result. A look finds one half of the time."""
        busy = [worker for worker in self.workers if worker.assigned]
        if seconds:
            assert busy, "The loop waits, but no worker has a task."
            self.waits += 1
        elif not busy or self.random.random() < 0.5:
            return False
        worker = self.random.choice(busy)
        assignment = worker.assigned[0]
        result, _ = worker.context.run(0, assignment.task)
        if self.random.random() < self.deaths and worker in self.workers[: self.size]:
            worker.context = TaskContext(self.job)
            self.lost += 1
            return False
        worker.assigned.popleft()
        self.finished.append(assignment.task)
        assignment.done(result, self.random.choice([1e-5, 1e-3, 0.02, 1]))  # tasks vary in size
        return True

    def close_split(self, worker, number):
        self.workers[worker].context.close_split(number)

    def abandon_pipe(self, source):
        self.workers[self.size + source] = Worker(self.job)

    def close(self):
        for worker in self.workers:
            worker.assigned.clear()


class Worker:
    def __init__(self, job):
        self.context, self.assigned = TaskContext(job), deque()


class Rig:
    """The fake pool and the scheduler of the last loader that began. No thread runs."""

    pool = scheduler = None

    def step(self, turns=None):
        """A training step: some turns, or as many as it takes for the workers to fall idle."""
        for _ in range(100_000 if turns is None else turns):
            if not self.scheduler.serve():
                return
        assert turns is not None, "The workers never fall idle."


@contextmanager
def faked(monkeypatch, seed, deaths=0.0):
    rig = Rig()

    def open_pool(job, workers, counters, supervision):
        rig.pool = FakePool(job, workers, seed, deaths, counters)
        return rig.pool

    def scheduler(pool, guesses):
        rig.scheduler = Scheduler(pool, guesses=guesses)
        return rig.scheduler

    with monkeypatch.context() as patch:
        patch.setattr(feeder, "open_pool", open_pool)
        patch.setattr(feeder, "Scheduler", scheduler)
        patch.setattr("ringfeed.engine.scheduler._Background", lambda *_: None)
        yield rig
