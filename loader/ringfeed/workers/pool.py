"""Running tasks: on worker processes that are replaced when they die, or in-process."""

import os
import select
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeAlias

import cloudpickle

from ringfeed_readers.errors import printable

from ..job import Job
from ..memory.ring import REGION_BYTES, SEGMENT_BYTES, Arena, Heap, Ledger, RingBlock, ring_of
from ..steps.functions import generators_kept
from ..system import linux
from ..tasks.context import ACTIVITY, STAGES, Activity, Failure, Task, Workbench, WorkerError
from ..worker import Greeting
from .counters import Counters
from .process import WorkerProcess

STALL_SECONDS = 60.0
_DEPTH = 2  # tasks sent to one worker at a time, so that it never waits for the next
_ACTIVITY_BYTES = 1 << 16
_FAILED_STARTS = 8

Callback: TypeAlias = Callable[[Any, float], None]  # a task's result, and its seconds


@dataclass(slots=True)
class _Sent:
    number: int
    task: Task
    done: Callback  # it also holds the leases of the blocks that the task reads
    deaths: int = 0
    warned: bool = False


class InlinePool:
    """Runs one task at a time, when asked to wait for it."""

    size = 0

    def __init__(self, job: Job, counters: Counters) -> None:
        self.job, self.counters, self.ledger = job, counters, Ledger(None)
        self.closed = False
        self._bench = Workbench(job, Heap(), Heap())
        self._sent: deque[_Sent] = deque()

    def free_workers(self) -> Iterator[int]:
        if not self._sent:
            yield 0

    def is_busy(self, worker: int) -> bool:
        return bool(self._sent)

    def pipe_worker(self, feed: int) -> int | None:
        return None if self._sent else 0

    def submit(self, worker: int, task: Task, done: Callback) -> None:
        self._sent.append(_Sent(0, task, done))

    def poll(self, wait: float) -> bool:
        if self._sent and wait:
            sent = self._sent.popleft()
            with generators_kept() if self.job.calls_user else nullcontext():
                result, seconds = self._bench.run(0, sent.task)
            self.counters.add_task(seconds)
            sent.done(result, sum(seconds))
            return True
        time.sleep(wait)  # only another rank is left to wait for
        return False

    def close_lane(self, worker: int, lane: int) -> None:
        self._bench.close_lane(lane)

    def abandon_pipe(self, feed: int) -> None:
        """Closing its lane has closed it."""

    def close(self) -> None:
        self.closed = True
        self._sent.clear()
        self._bench.lanes.clear()


class _Worker:
    """A place in the pool, and the process that fills it now."""

    def __init__(self, process: WorkerProcess, ring: int, activity: RingBlock) -> None:
        self.process, self.ring, self.activity = process, ring, activity
        self.sent: deque[_Sent] = deque()
        self.freed: list[RingBlock] = []
        self.finished_lanes: list[int] = []
        self.failed_starts = 0
        self.seen: tuple[Activity | None, float] = None, 0.0

    def message(self, sent: _Sent) -> tuple[Any, ...]:
        """A task, with what the worker can now free and close."""
        freed, self.freed = self.freed, []
        lanes, self.finished_lanes = self.finished_lanes, []
        return sent.number, sent.task, freed, lanes


class ProcessPool:
    """Workers 0 to `size - 1` take any task. A pipe gets one more, as reading it can block."""

    def __init__(
        self,
        job: Job,
        counters: Counters,
        size: int,
        *,
        timeout: float | None = None,
        max_restarts: int = 3,
        depth: int = _DEPTH,
    ) -> None:
        if not linux.AVAILABLE:
            raise OSError("ringfeed's workers need Linux. Pass num_workers=0.")
        self.job, self.counters, self.size = job, counters, size
        self._timeout, self._max_restarts, self._depth = timeout, max_restarts, depth
        self._pickled = _pickled(job)
        self._arena = Arena()
        self.ledger, self.closed = Ledger(self._arena), False
        self._owner = os.getpid()
        self._workers: dict[int, _Worker] = {}
        self._by_fd: dict[int, int] = {}
        self._by_ring: dict[int, _Worker] = {}
        self._poller = select.poll()
        self._task_numbers, self._ring_numbers = count(1), count(2, 2)
        self._warned: set[str] = set()
        self._next_check = 0.0
        try:
            for index in range(size):
                self._start(index)
        except BaseException:
            self.close()
            raise

    def free_workers(self) -> Iterator[int]:
        """Each worker once for each task that it has room for, the idlest first."""
        for load in range(self._depth):
            for index in range(self.size):
                if len(self._workers[index].sent) == load:
                    yield index

    def is_busy(self, worker: int) -> bool:
        return bool(self._workers[worker].sent)

    def pipe_worker(self, feed: int) -> int | None:
        """The worker for a source's pipes, if it has room."""
        index = self.size + feed
        if index not in self._workers:
            self._start(index)
        return index if len(self._workers[index].sent) < _DEPTH else None

    def submit(self, worker: int, task: Task, done: Callback) -> None:
        self._collect()
        sent = _Sent(next(self._task_numbers), task, done)
        self._workers[worker].sent.append(sent)
        self._send(self._workers[worker], self._workers[worker].message(sent))

    def poll(self, wait: float) -> bool:
        """Take in the results that have come, waiting up to `wait` seconds for the first."""
        events = self.counters.block(self._poller, wait) if wait else self._poller.poll(0)
        ready = [(fd, event, self._by_fd[fd]) for fd, event in events]
        for fd, event, index, worker in [(*r, self._workers[r[2]]) for r in ready]:
            if self._workers.get(index) is not worker:
                continue
            channel = worker.process.channel
            if event & select.POLLOUT:
                channel.flush()
                if not channel.has_unsent:
                    self._poller.modify(fd, select.POLLIN)
            if fd == worker.process.exit_watch or (
                event & ~select.POLLOUT and not self._read(worker)
            ):
                self._replace(index)
        if wait and (now := time.monotonic()) > self._next_check:
            self._next_check = now + 0.05
            self._check_stalls(now)
        return bool(ready)

    def close_lane(self, worker: int, lane: int) -> None:
        """Only queued, for the worker's next task: the garbage collector may be the caller."""
        if worker in self._workers:
            self._workers[worker].finished_lanes.append(lane)

    def abandon_pipe(self, feed: int) -> None:
        """Close a pipe before its end. Its reader may be blocked, so it is killed."""
        if self.size + feed in self._workers and os.getpid() == self._owner:
            self._stop(self.size + feed)

    def close(self) -> None:
        if self.closed or os.getpid() != self._owner:  # a fork's copy owns nothing
            return
        self.closed = True
        for worker in self._workers.values():
            worker.process.kill()
        for index in list(self._workers):
            self._stop(index)
        self.ledger.close()

    def _start(self, index: int) -> _Worker:
        inherit = [self._arena.fd]
        if index >= self.size:
            inherit += self.job.feeds[index - self.size].descriptors
        activity = 0, _ACTIVITY_BYTES, index * 64, ACTIVITY.size
        self._arena.view(activity)[:] = 0
        worker = _Worker(WorkerProcess(inherit), next(self._ring_numbers), activity)
        self._workers[index] = self._by_ring[worker.ring] = worker
        self.counters.pids.add(worker.process.pid)
        for fd in (worker.process.channel.socket.fileno(), worker.process.exit_watch):
            if fd is not None:
                self._by_fd[fd] = index
                self._poller.register(fd, select.POLLIN)
        window = sum(feed.window_bytes or 0 for feed in self.job.feeds)
        segment = max(SEGMENT_BYTES, 1 << (window // 32).bit_length())  # each costs a descriptor
        self._send(worker, Greeting(self._pickled, self._arena.fd, worker.ring, segment, activity))
        return worker

    def _stop(self, index: int) -> str:
        worker = self._workers.pop(index)
        del self._by_ring[worker.ring]
        for fd in [fd for fd, owner in self._by_fd.items() if owner == index]:
            del self._by_fd[fd]
            self._poller.unregister(fd)
        self.counters.retire(worker.process.pid)
        ending = worker.process.close()
        if not self.closed:
            self.ledger.retire(worker.ring * REGION_BYTES, (worker.ring + 2) * REGION_BYTES)
        return ending

    def _send(self, worker: _Worker, message: Any) -> None:
        worker.process.channel.send(message)
        if worker.process.channel.has_unsent:
            self._poller.modify(worker.process.channel.socket, select.POLLIN | select.POLLOUT)

    def _collect(self) -> None:
        counters = self.counters
        counters.ring_bytes = self.ledger.held_bytes
        counters.peak_ring_bytes = max(counters.peak_ring_bytes, counters.ring_bytes)
        for block in self.ledger.collect():
            if worker := self._by_ring.get(ring_of(block) & ~1):
                worker.freed.append(block)
            else:
                self._arena.give_back(block)

    def _read(self, worker: _Worker) -> bool:
        messages = worker.process.channel.receive()
        for message in messages or ():
            if isinstance(message, Failure):  # it couldn't load the job
                raise message.error
            result, seconds, noticed = message
            worker.failed_starts = 0
            self.counters.add_task(seconds)
            worker.sent.popleft().done(result, sum(seconds))
            for category, text in noticed:
                if text not in self._warned:
                    self._warned.add(text)
                    warnings.warn(text, category, stacklevel=2)
        return messages is not None

    def _replace(self, index: int) -> None:
        old = self._workers[index]
        while self._read(old):  # what it finished before it died is good
            pass
        activity = self._activity(old)
        what = f"Worker {index} (pid {old.process.pid}) {self._stop(index)}"
        if activity:
            what += f" {self._describe(activity)}"
            old.sent[0].deaths += 1
        if index >= self.size:
            raise WorkerError(f"{what}. It was reading a pipe, which can't be read again.")
        if old.failed_starts >= _FAILED_STARTS + self._max_restarts:
            raise WorkerError(f"{what}, like the {old.failed_starts} before it, as it started.")
        if not self._max_restarts or (activity and old.sent[0].deaths > self._max_restarts):
            hint = " The system may be out of memory." if "SIGKILL" in what else ""
            raise WorkerError(f"{what}, and max_restarts={self._max_restarts} is used up.{hint}")
        new = self._start(index)
        new.sent, new.failed_starts = old.sent, 0 if activity else old.failed_starts + 1
        for sent in new.sent:
            self._send(new, new.message(sent))
        self.counters.restarts += 1
        warnings.warn(f"{what}. A new one redoes its tasks.", RuntimeWarning, stacklevel=2)

    def _activity(self, worker: _Worker) -> Activity | None:
        """What a worker is doing, if it has begun the first of its tasks."""
        activity = Activity(*ACTIVITY.unpack_from(self._arena.view(worker.activity).data))
        return activity if worker.sent and activity.task == worker.sent[0].number else None

    def _describe(self, activity: Activity) -> str:
        split = self.job.feeds[activity.feed].table[activity.split]
        path, place = printable(split.file.path), f"offset {activity.offset}"
        if activity.offset < 0:
            place = (
                f"chunk {activity.chunk} of its split at {split.start} (a row group, row or offset)"
            )
        rows = "on a window that starts with" if activity.stage > 1 else "on"
        return f"in the {STAGES[activity.stage]} stage, {rows} {path}, {place}"

    def _check_stalls(self, now: float) -> None:
        for index, worker in self._workers.items():
            activity = self._activity(worker)
            if activity is None:
                continue
            if worker.seen[0] != activity:  # a read can be torn, so only our own clock counts
                worker.seen = activity, now
            seconds = now - worker.seen[1]
            late = self._timeout is not None and seconds > self._timeout
            if late or (seconds > STALL_SECONDS and not worker.sent[0].warned):
                what = f"Worker {index} has spent {seconds:.1f} s {self._describe(activity)}"
                if late:
                    raise WorkerError(f"{what}, which is past timeout={self._timeout:g}.")
                worker.sent[0].warned = True
                advice = "Pass timeout= to make that an error."
                warnings.warn(f"{what}. {advice}", RuntimeWarning, stacklevel=2)


Pool: TypeAlias = InlinePool | ProcessPool


def default_workers() -> int:
    """This rank's part of the machine's cores, less one for training where there are plenty."""
    if not linux.AVAILABLE:
        return 0
    cores = rank_cores()
    return min(cores - (cores > 2), 16)


def rank_cores() -> int:
    cores = linux.usable_cores()
    if cores * 2 > (os.cpu_count() or 1) or cores < len(os.sched_getaffinity(0)):
        cores //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # unless ranks are pinned apart
    return max(cores, 1)


def _pickled(job: Job) -> bytes:
    try:
        pickled: bytes = cloudpickle.dumps(job)
    except Exception as error:
        raise TypeError(
            f"A function or reader can't be sent to the workers: {error}. Build that object "
            "inside it (a class is built once per worker), or pass num_workers=0."
        ) from error
    return pickled
