"""Running tasks on worker processes, which are replaced when they die."""

import os
import select
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import cloudpickle

from ringfeed_readers.errors import printable

from ..errors import WorkerError
from ..job import Job
from ..memory.leases import Ledger
from ..memory.ring import REGION_BYTES, SEGMENT_BYTES, Arena, RingBlock
from ..memory.spare_pages import Account, ask_back_excess
from ..system import linux
from ..tasks.context import ACTIVITY, COLLATE, NO_OFFSET, STAGES, Activity, Task
from ..tasks.failure import Failure
from .channel import Greeting, Instructions
from .counters import Counters
from .pool import Assignment
from .process import WorkerProcess
from .reports import Reports

STALL_SECONDS = 60.0
_CHECK_SECONDS = 0.05  # between looks for a stall
_DEPTH = 2  # tasks sent to one worker at a time, so that it never waits for the next
_ACTIVITY_BYTES = 1 << 16
_FAILED_STARTS = 8


@dataclass(frozen=True, kw_only=True)
class Supervision:
    timeout: float | None = None
    max_restarts: int = 3
    queues_tasks: bool = True  # behind a running one, for which they may have to wait long


@dataclass(slots=True)
class _Sent:
    number: int
    assignment: Assignment
    deaths: int = 0
    warned: bool = False


class _Worker:
    """A place in the pool, and the process that fills it now."""

    def __init__(self, process: WorkerProcess, ring: int, activity: RingBlock) -> None:
        self.process, self.ring, self.activity = process, ring, activity
        self.sent: deque[_Sent] = deque()
        self.freed: list[RingBlock] = []
        self.finished_splits: list[int] = []
        self.pages = Account()
        self.failed_starts = 0
        self.last_seen: Activity | None = None
        self.seen_since = 0.0

    def instructions(self, number: int = 0, task: Task | None = None) -> Instructions:
        """What the worker can now let go of, and perhaps a task."""
        told = Instructions(self.freed, self.finished_splits, self.pages.owed, number, task)
        self.freed, self.finished_splits, self.pages.owed = [], [], 0
        return told


class ProcessPool:
    """A `Pool` whose first `size` workers take any task. A pipe gets one more, as it can block."""

    def __init__(self, job: Job, counters: Counters, size: int, supervision: Supervision) -> None:
        if not linux.AVAILABLE:
            raise OSError("ringfeed's workers need Linux. Pass num_workers=0.")
        self.job, self.counters, self.size = job, counters, size
        self.reports = Reports(counters)
        self._supervision = supervision
        self._pickled = _pickled(job)
        self._arena = Arena()
        self.ledger, self._closed = Ledger(self._arena), False
        self._pins_batches = job.one_block_per_batch
        self._owner = os.getpid()
        self._workers: dict[int, _Worker] = {}
        self._by_fd: dict[int, int] = {}
        self._by_ring: dict[int, _Worker] = {}
        self._poller = select.poll()
        self._watched: dict[int, int] = {}  # what the poller waits for, by descriptor
        self._task_numbers, self._ring_numbers = count(1), count(2, 2)
        self._next_check = 0.0
        try:
            for index in range(size):
                self._start(index)
        except BaseException:
            self.close()
            raise

    @property
    def has_tasks(self) -> bool:
        return any(worker.sent for worker in self._workers.values())

    def free_workers(self) -> Iterator[int]:
        for load in range(_DEPTH if self._supervision.queues_tasks else 1):
            for index in range(self.size):
                if len(self._workers[index].sent) == load:
                    yield index

    def is_busy(self, worker: int) -> bool:
        return bool(self._workers[worker].sent)

    def pipe_worker(self, feed: int) -> int | None:
        index = self.size + feed
        if index not in self._workers:
            self._start(index)
        return index if len(self._workers[index].sent) < _DEPTH else None

    def submit(self, worker: int, assignment: Assignment) -> None:
        self._collect()
        self._hand_over(self._workers[worker], _Sent(next(self._task_numbers), assignment))

    def poll(self, seconds: float) -> bool:
        began = time.perf_counter()
        events = self._poller.poll(1000 * seconds)
        if seconds:
            self.counters.blocked += time.perf_counter() - began
        # A replacement may be given the descriptors of the worker that it replaces.
        senders = [(self._by_fd[fd], self._workers[self._by_fd[fd]]) for fd, _ in events]
        for (fd, event), (index, worker) in zip(events, senders, strict=True):
            if self._workers.get(index) is worker and not self._attend(worker, fd, event):
                self._replace(index)
        # Only a stall that the loop waits for is one: a pipe may be dry for as long as it likes.
        if seconds and (now := time.monotonic()) > self._next_check:
            self._next_check = now + _CHECK_SECONDS
            self._check_stalls(now)
        if events:
            self._shed_memory()
        return bool(events)

    def wait(self, seconds: float) -> None:
        poller = select.poll()  # two threads can't wait on one
        for fd, events in self._watched.copy().items():
            poller.register(fd, events)
        poller.poll(1000 * seconds)

    def close_split(self, worker: int, number: int) -> None:
        """It goes with the worker's next message."""
        if worker in self._workers:
            self._workers[worker].finished_splits.append(number)

    def abandon_pipe(self, feed: int) -> None:
        """Its reader may be blocked, so it is killed."""
        if self.size + feed in self._workers:
            self._stop(self.size + feed)

    def close(self) -> None:
        if self._closed or os.getpid() != self._owner:  # a fork's copy owns nothing
            return
        self._closed = True
        for worker in self._workers.values():
            worker.process.kill()
        for index in list(self._workers):
            self._stop(index)
        self.ledger.close()
        self.counters.ring_bytes = 0

    def _start(self, index: int) -> _Worker:
        inherit = [self._arena.fd]
        if index >= self.size:
            inherit += self.job.feeds[index - self.size].descriptors
        activity = RingBlock(0, _ACTIVITY_BYTES, index * 64, ACTIVITY.size)
        self._arena.view(activity)[:] = 0
        worker = _Worker(WorkerProcess(inherit), next(self._ring_numbers), activity)
        self._workers[index] = worker
        self._by_ring[worker.ring] = self._by_ring[worker.ring + 1] = worker
        self.counters.pids.add(worker.process.pid)
        for fd in (worker.process.channel.socket.fileno(), worker.process.exit_watch):
            if fd is not None:
                self._by_fd[fd] = index
                self._watch(fd, select.POLLIN)
        window = sum(source.window_bytes for source in self.job.rules.sources)
        segment = max(SEGMENT_BYTES, 1 << (window // 32).bit_length())  # each costs a descriptor
        greeting = Greeting(
            self._pickled, self._arena.fd, worker.ring, segment, activity, self._pins_batches
        )
        self._send(worker, greeting)
        return worker

    def _stop(self, index: int) -> str:
        worker = self._workers.pop(index)
        del self._by_ring[worker.ring], self._by_ring[worker.ring + 1]
        for fd in [fd for fd, owner in self._by_fd.items() if owner == index]:
            del self._by_fd[fd], self._watched[fd]
            self._poller.unregister(fd)
        self.counters.retire(worker.process.pid)
        ending = worker.process.close()
        if not self._closed:
            self.ledger.retire(worker.ring * REGION_BYTES, (worker.ring + 2) * REGION_BYTES)
        return ending

    def _watch(self, fd: int, events: int) -> None:
        self._watched[fd] = events
        self._poller.register(fd, events)

    def _hand_over(self, worker: _Worker, sent: _Sent) -> None:
        worker.sent.append(sent)
        worker.pages.note_task()
        self._send(worker, worker.instructions(sent.number, sent.assignment.task))

    def _send(self, worker: _Worker, message: Greeting | Instructions) -> None:
        channel = worker.process.channel
        channel.send(message)
        if channel.has_unsent:
            self._watch(channel.socket.fileno(), select.POLLIN | select.POLLOUT)

    def _collect(self) -> None:
        counters = self.counters
        counters.ring_bytes = self.ledger.held_bytes
        counters.peak_ring_bytes = max(counters.peak_ring_bytes, counters.ring_bytes)
        for block in self.ledger.collect():
            if worker := self._by_ring.get(block.ring):
                worker.freed.append(block)
                if block.ring == worker.ring or not self._pins_batches:
                    worker.pages.add(block.size)
            else:
                self._arena.give_back(block)

    def _shed_memory(self) -> None:
        """Call it after results have come, as only a task makes a ring grow."""
        self._collect()
        workers, counters = self._workers.values(), self.counters
        room = counters.peak_ring_bytes - self.ledger.held_bytes
        ask_back_excess([worker.pages for worker in workers], room)
        for worker in workers:
            if not worker.sent and (worker.pages.owed or worker.finished_splits):
                self._send(worker, worker.instructions())  # its next task may be long in coming

    def _attend(self, worker: _Worker, fd: int, event: int) -> bool:
        """Act on an event, and say whether the worker lives."""
        if fd == worker.process.exit_watch:
            return False
        if event & select.POLLOUT:
            worker.process.channel.flush()
            if not worker.process.channel.has_unsent:
                self._watch(fd, select.POLLIN)
        return event == select.POLLOUT or self._read(worker)

    def _read(self, worker: _Worker) -> bool:
        messages = worker.process.channel.receive()
        for message in messages or ():
            if isinstance(message, Failure):  # it couldn't load the job
                raise message.error
            result, seconds, noticed, surplus = message
            worker.pages.note_result(surplus)
            worker.failed_starts = 0
            assignment = worker.sent.popleft().assignment
            assignment.reports.count_task(seconds)
            for category, text in noticed:
                assignment.reports.warn(text, category, once=text)
            assignment.done(result, sum(seconds))
        return messages is not None

    def _replace(self, index: int) -> None:
        """A death in a task is news for that task's work alone, which may yet be thrown away."""
        old, most = self._workers[index], self._supervision.max_restarts
        while self._read(old):  # what it finished before it died is good
            pass
        activity = self._activity(old)
        what = f"Worker {index} (pid {old.process.pid}) {self._stop(index)}"
        reports, is_used_up = self.reports, not most
        if activity:
            what += f" {self._describe(activity)}"
            old.sent[0].deaths += 1
            reports, is_used_up = old.sent[0].assignment.reports, old.sent[0].deaths > most
        if index >= self.size:
            raise WorkerError(f"{what}. It was reading a pipe, which can't be read again.")
        if old.failed_starts >= _FAILED_STARTS + most:
            raise WorkerError(f"{what}, like the {old.failed_starts} before it, as it started.")
        if is_used_up:
            hint = " The system may be out of memory." if "SIGKILL" in what else ""
            reports.fail(WorkerError(f"{what}, and max_restarts={most} is used up.{hint}"))
        else:
            reports.count(restarts=1)
            reports.warn(f"{what}. A new one redoes its tasks.", RuntimeWarning)
        self._restart(index, old).failed_starts = 0 if activity else old.failed_starts + 1

    def _restart(self, index: int, old: _Worker) -> _Worker:
        new = self._start(index)
        for sent in old.sent:
            if not sent.assignment.reports.failed:
                self._hand_over(new, sent)
        return new

    def _activity(self, worker: _Worker) -> Activity | None:
        """What a worker is doing, if it has begun the first of its tasks."""
        activity = Activity(*ACTIVITY.unpack_from(self._arena.view(worker.activity).data))
        return activity if worker.sent and activity.task == worker.sent[0].number else None

    def _describe(self, activity: Activity) -> str:
        split = self.job.tables[activity.feed][activity.split]
        path, place = printable(split.file.path), f"offset {activity.offset}"
        if activity.offset == NO_OFFSET:
            place = (
                f"chunk {activity.chunk} of its split at {split.start} (a row group, row or offset)"
            )
        rows = "on a window that starts with" if activity.stage >= COLLATE else "on"
        return f"in the {STAGES[activity.stage]} stage, {rows} {path}, {place}"

    def _check_stalls(self, now: float) -> None:
        timeout = self._supervision.timeout
        for index, worker in list(self._workers.items()):
            activity = self._activity(worker)
            if activity is None:
                continue
            if worker.last_seen != activity:  # a read can be torn, so only our own clock counts
                worker.last_seen, worker.seen_since = activity, now
            seconds, sent = now - worker.seen_since, worker.sent[0]
            is_late = timeout is not None and seconds > timeout
            if not is_late and (seconds <= STALL_SECONDS or sent.warned):
                continue
            what = f"Worker {index} has spent {seconds:.1f} s {self._describe(activity)}"
            if is_late:
                error = WorkerError(f"{what}, which is past timeout={timeout:g}.")
                sent.assignment.reports.fail(error)
                self._stop(index)
                self._restart(index, worker)
            else:
                sent.warned = True
                self.reports.warn(f"{what}. Pass timeout= to make that an error.", RuntimeWarning)


def _pickled(job: Job) -> bytes:
    try:
        pickled: bytes = cloudpickle.dumps(job)
    except Exception as error:
        raise TypeError(
            f"A function or reader can't be sent to the workers: {error}. Build that object "
            "inside it (a class is built once per worker), or pass num_workers=0."
        ) from error
    return pickled
