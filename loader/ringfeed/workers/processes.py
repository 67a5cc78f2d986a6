"""Running tasks on worker processes, which are replaced when they die."""

import os
import select
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import pyarrow as pa

from ringfeed_readers.errors import printable
from ringfeed_readers.memory import Bytes

from ..batch.builders import WorkerId
from ..errors import WorkerError
from ..job import Job
from ..runtime import system
from ..runtime.blocks import Ledger
from ..runtime.pickling import Shared, share
from ..runtime.ranks import own_cores, rank_cores, spare_cores
from ..runtime.ring import SEGMENT_BYTES, Account, Arena, RingBlock, ask_back_excess
from .pool import Assignment, Counters, InlinePool, Pool, Reports
from .starting import ContextProcess, FreshInterpreter, WorkerProcess, uninterrupted
from .tasks import (
    ACTIVITY,
    COLLATE,
    NO_OFFSET,
    STAGES,
    Activity,
    Exit,
    Failure,
    Greeting,
    Instructions,
    Task,
)

_IMPORT_SECONDS = 20.0  # of computing, which a worker may spend on its start with no blame
STALL_SECONDS = 60.0
_CHECK_SECONDS = 0.05  # between looks for a stall
_DEPTH = 2  # tasks sent to one worker at a time, so that it never waits for the next
_ACTIVITY_BYTES = 1 << 16
_FAILED_STARTS = 8
_ENDING_SECONDS = 5.0  # for a worker that is asked to end to finish its batch, as in DataLoader
_MOST_WORKERS = 16


@dataclass(frozen=True, kw_only=True)
class Supervision:
    """How a pool's workers are started and watched."""

    context: Any = None  # of `multiprocessing`. Without one, workers are fresh interpreters
    seed: int = 0  # for `BatchBuilder.start_worker`
    giving_up: str = "max_restarts={} is used up"  # the words for a task that is not redone again
    timeout: float | None = None
    max_restarts: int = 3
    queues_tasks: bool = True  # whether a task may wait behind a running one, which may be long


def default_workers() -> int:
    if not system.AVAILABLE:
        return 0
    return min(spare_cores(rank_cores()), _MOST_WORKERS)


def all_workers() -> int:
    """The number of workers for work that no training step runs beside."""
    return min(own_cores(), _MOST_WORKERS) if system.AVAILABLE else 0


def open_pool(
    job: Job,
    workers: int | None,
    counters: Counters | None = None,
    supervision: Supervision | None = None,
) -> Pool:
    """Start a pool of that many workers. None fits the cores, and 0 works in this process."""
    counters = counters or Counters()
    counters.workers = default_workers() if workers is None else workers
    if not counters.workers:
        return InlinePool(job, counters)
    # This process reads no more, so Arrow would keep the pages of its look at the first rows.
    pa.default_memory_pool().release_unused()
    return ProcessPool(job, counters, counters.workers, supervision or Supervision())


@dataclass(slots=True)
class _SentTask:
    number: int
    assignment: Assignment
    deaths: int = 0
    warned: bool = False


@dataclass(eq=False)
class _Worker:
    """A place in the pool, and the process that fills it now."""

    index: int
    process: WorkerProcess
    starts: dict[int, int]  # its first segment in each ring. Earlier ones are a dead worker's
    shared_activity: Bytes  # which the process writes
    restarts: int
    sent: deque[_SentTask] = field(default_factory=deque)
    freed: list[RingBlock] = field(default_factory=list)
    finished_splits: list[int] = field(default_factory=list)
    pages: Account = field(default_factory=Account)
    failed_starts: int = 0
    exit: Exit | None = None
    _last_seen: tuple[int, Activity] | None = None
    _seen_since: float = 0

    @property
    def activity(self) -> Activity:
        return Activity(*ACTIVITY.unpack_from(self.shared_activity.data))

    def instructions(self, number: int = 0, task: Task | None = None) -> Instructions:
        """What the worker can now let go of, and perhaps a task."""
        told = Instructions(self.freed, self.finished_splits, self.pages.owed, number, task)
        self.freed, self.finished_splits, self.pages.owed = [], [], 0
        return told

    def seconds_stalled(self, now: float) -> float:
        """The time since the worker, which must owe a task, was last seen to make progress."""
        task, activity = self.sent[0].number, self.activity
        if self._last_seen != (task, activity):  # a read can be torn, so only our own clock counts
            self._last_seen, self._seen_since = (task, activity), now
        seconds = now - self._seen_since
        if not activity.task:
            seconds -= min(sum(system.process_seconds(self.process.pid)), _IMPORT_SECONDS)
        return seconds

    def describe(self, job: Job) -> str:
        """Say where the worker, which must owe a task, has got to."""
        activity = self.activity
        if not activity.task:
            return "starting (importing modules, or loading your functions)"
        if activity.task != self.sent[0].number:
            return "between two tasks (it may have been stopped)"
        if not job.sources:
            return f"in the Dataset or collate_fn, on batch {activity.chunk}"
        split = job.tables[activity.source][activity.split]
        path, place = printable(split.file.path), f"offset {activity.offset}"
        if activity.offset == NO_OFFSET:
            start = f"{split.start} (a row group, row or offset)"
            place = f"chunk {activity.chunk} of its split at {start}"
        rows = "on a window that starts with" if activity.stage >= COLLATE else "on"
        return f"in the {STAGES[activity.stage]} stage, {rows} {path}, {place}"


class ProcessPool:
    """A `Pool` whose first `size` workers take any task. A pipe gets one more, as it can block."""

    def __init__(self, job: Job, counters: Counters, size: int, supervision: Supervision) -> None:
        if not system.AVAILABLE:
            raise OSError("ringfeed's workers need Linux. Pass num_workers=0.")
        self.job, self.counters, self.size = job, counters, size
        self.reports = Reports(counters)
        self._supervision = supervision
        pipes = [size + i for i, one in enumerate(job.sources) if not one.traits.is_replayable]
        # Each place has a ring for chunks, and the next for batches. File 0 holds the activities.
        self._rings = {index: 1 + 2 * i for i, index in enumerate([*range(size), *pipes])}
        self._shared = Shared([], None, ()) if supervision.context else _shared(job)
        try:
            self._arena = Arena.create(1 + 2 * len(self._rings))
        except BaseException:
            self._shared.close()
            raise
        self.ledger, self._closed = Ledger(self._arena), False
        self._pins_batches = job.pins_batches
        self._owner = os.getpid()
        self._workers: dict[int, _Worker] = {}
        self._by_fd: dict[int, _Worker] = {}
        self._by_ring: dict[int, _Worker] = {}
        self._poller = select.poll()
        self._watched: dict[int, int] = {}  # what the poller waits for, by descriptor
        self._task_numbers = count(1)
        self._next_check = 0.0
        self._dead: list[int] = []  # the places whose workers are yet to be replaced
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

    def pipe_worker(self, source: int) -> int | None:
        index = self.size + source
        if index not in self._workers:
            self._start(index)
        return index if len(self._workers[index].sent) < _DEPTH else None

    def submit(self, worker: int, assignment: Assignment) -> None:
        self._collect()
        self._hand_over(self._workers[worker], _SentTask(next(self._task_numbers), assignment))

    @property
    def is_inherited(self) -> bool:
        """A fork's copy of a pool owns nothing."""
        return os.getpid() != self._owner

    @property
    def needs_loop(self) -> bool:
        return bool(self._dead)

    @property
    def processes(self) -> list[WorkerProcess]:
        return [worker.process for worker in self._workers.values()]

    def poll(self, seconds: float, *, in_background: bool = False) -> bool:
        # A fork made beside a running step would inherit whatever locks that holds.
        may_start = not (in_background and self._supervision.context)
        while self._dead and may_start:
            self._replace(self._dead.pop())
        began = time.perf_counter()
        events = self._poller.poll(1000 * seconds)
        if seconds:
            self.counters.blocked += time.perf_counter() - began
        # A replacement may be given the descriptors of the worker that it replaces.
        senders = [self._by_fd[fd] for fd, _ in events]
        for (fd, event), worker in zip(events, senders, strict=True):
            index = worker.index
            if self._workers.get(index) is worker and not self._attend(worker, fd, event):
                if may_start:
                    self._replace(index)
                elif index not in self._dead:
                    self._dead.append(index)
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
        """The worker is told with its next message."""
        if worker in self._workers:
            self._workers[worker].finished_splits.append(number)

    def abandon_pipe(self, source: int) -> None:
        """The pipe's worker may be blocked, so it is killed."""
        if self.size + source in self._workers:
            self._stop(self.size + source)

    def close(self) -> None:
        if self._closed or self.is_inherited:
            return
        with uninterrupted():
            self._closed = True
            for worker in self._workers.values():
                self.counters.retire(worker.process.pid)
                worker.process.dismiss()
            deadline = time.monotonic() + _ENDING_SECONDS
            for index in list(self._workers):
                self._stop(index, deadline)
            self.ledger.close()
            self._shared.close()
        self.counters.ring_bytes = 0

    def _start(self, index: int, restarts: int = 0) -> _Worker:
        arena, ring = self._arena, self._rings[index]
        inherit = [*arena.files, *self._shared.inherited]
        if self._shared.file is not None:
            inherit.append(self._shared.file)
        if index >= self.size:
            inherit += self.job.sources[index - self.size].descriptors
        activity = RingBlock(0, _ACTIVITY_BYTES, ring // 2 * 64, ACTIVITY.size)
        arena.view(activity)[:] = 0
        chunks, batches = arena.end_of(ring), arena.end_of(ring + 1)
        context = self._supervision.context
        with uninterrupted():
            process: WorkerProcess
            if context:
                process = ContextProcess(context, self.job, arena.files)
            else:
                process = FreshInterpreter(inherit)
            starts = {ring: chunks, ring + 1: batches}
            worker = _Worker(index, process, starts, arena.view(activity), restarts)
            self._workers[index] = self._by_ring[ring] = self._by_ring[ring + 1] = worker
        self.counters.pids.add(process.pid)
        for fd in (process.channel.socket.fileno(), process.exit_watch):
            if fd is not None:
                self._by_fd[fd] = worker
                self._watch(fd, select.POLLIN)
        window = sum(source.window_bytes for source in self.job.rules.sources)
        segment = max(SEGMENT_BYTES, 1 << (window // 32).bit_length())  # each costs a descriptor
        identity = WorkerId(index, self.size, self._supervision.seed, restarts)
        greeting = Greeting(
            None if context else self._shared,
            identity,
            arena.files,
            chunks,
            batches,
            segment,
            activity,
            self._pins_batches,
        )
        self._send(worker, greeting)
        return worker

    def _stop(self, index: int, deadline: float = 0) -> str:
        worker = self._workers.pop(index)
        for fd in [fd for fd, owner in self._by_fd.items() if owner is worker]:
            del self._by_fd[fd], self._watched[fd]
            self._poller.unregister(fd)
        if not self._closed:
            self.counters.retire(worker.process.pid)
        ending = worker.process.close(deadline)
        for ring in worker.starts:
            del self._by_ring[ring]
            if not self._closed:
                self.ledger.retire(ring)
        return printable(worker.exit.how) if worker.exit else ending

    def _watch(self, fd: int, events: int) -> None:
        self._watched[fd] = events
        self._poller.register(fd, events)

    def _hand_over(self, worker: _Worker, sent: _SentTask) -> None:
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
            worker = self._by_ring.get(block.ring)
            if worker and block.segment >= worker.starts[block.ring]:
                worker.freed.append(block)
                if block.ring == min(worker.starts) or not self._pins_batches:
                    worker.pages.add(block.size)
            else:
                self._arena.give_back(block)

    def _shed_memory(self) -> None:
        """Call this after results have come, as only a task makes a ring grow."""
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
            if isinstance(message, Exit):
                worker.exit = message
                return False
            result, spent, noticed, surplus = message
            worker.pages.note_result(surplus)
            worker.failed_starts = 0
            assignment = worker.sent.popleft().assignment
            assignment.reports.count_task(spent)
            for category, text in noticed:
                assignment.reports.warn(text, category, once=text)
            assignment.done(result, sum(spent.stages))
        return messages is not None

    def _replace(self, index: int) -> None:
        """A death in a task is news for that task's work alone, which may yet be thrown away."""
        old, most = self._workers[index], self._supervision.max_restarts
        while self._read(old):  # what it finished before it died is good
            pass
        was_in_task = bool(old.sent) and old.activity.task == old.sent[0].number
        what = f"Worker {index} (pid {old.process.pid}) {self._stop(index)}"
        reports, is_used_up = self.reports, not most
        if was_in_task:
            what += f" {old.describe(self.job)}"
            old.sent[0].deaths += 1
            reports, is_used_up = old.sent[0].assignment.reports, old.sent[0].deaths > most
        if index >= self.size:
            raise WorkerError(f"{what}. It was reading a pipe, which can't be read again.")
        if old.failed_starts >= _FAILED_STARTS + most:
            raise WorkerError(f"{what}, like the {old.failed_starts} before it, as it started.")
        if is_used_up:
            hint = " The system may be out of memory." if "SIGKILL" in what else ""
            giving_up = self._supervision.giving_up.format(most)
            reports.fail(WorkerError(f"{what}, and {giving_up}.{hint}"))
        else:
            reports.count(restarts=1)
            reports.warn(f"{what}. A new one redoes its tasks.", RuntimeWarning)
        self._restart(old).failed_starts = 0 if was_in_task else old.failed_starts + 1

    def _restart(self, old: _Worker) -> _Worker:
        new = self._start(old.index, old.restarts + 1)
        for sent in old.sent:
            if not sent.assignment.reports.failed:
                self._hand_over(new, sent)
        return new

    def _check_stalls(self, now: float) -> None:
        timeout = self._supervision.timeout
        for index, worker in list(self._workers.items()):
            if not worker.sent:
                continue
            sent, seconds = worker.sent[0], worker.seconds_stalled(now)
            is_late = timeout is not None and seconds > timeout
            if not is_late and (seconds <= STALL_SECONDS or sent.warned):
                continue
            what = f"Worker {index} has spent {seconds:.1f} s {worker.describe(self.job)}"
            if is_late:
                error = WorkerError(f"{what}, which is past timeout={timeout:g}.")
                sent.assignment.reports.fail(error)
                self._stop(index)
                self._restart(worker)
            else:
                sent.warned = True
                self.reports.warn(f"{what}. Pass timeout= to make that an error.", RuntimeWarning)


def _shared(job: Job) -> Shared:
    try:
        return share(job)
    except (MemoryError, OSError):
        raise
    except Exception as error:
        raise TypeError(
            f"A function, Dataset or reader can't be sent to the workers: {error}. Build that "
            "object inside it, at its first use (a class as a function is built once per worker), "
            "or pass num_workers=0."
        ) from error
