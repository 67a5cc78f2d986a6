"""Going over a source ahead of a pass: to count its rows or batches, or to find its damage."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

from ringfeed_readers.errors import ReadError

from ..job import Job
from ..order.batching import Left
from ..order.cursors import Position
from ..order.shares import Counts, Shares
from ..report.progress import ShowProgress, progress_bar
from ..runtime.functions import checking_draws
from ..workers.pool import Assignment, Pool, Reports
from ..workers.processes import open_pool
from ..workers.tasks import READ, ChunkOrigin, Failure, TaskContext
from .prefetch import SourcePass
from .read import REMOTE_READS, SplitReader, chunks_of, decoded_rows
from .scheduler import Scheduler, Work
from .timing import SourceHistory, TaskSizer
from .windows import Before, WindowStream

_MAX_STRIDE = 8  # as each worker that shares a split frames all of it
_TASK_SECONDS = 0.1  # after which a task reports, even from inside a split
_OPEN_SPLIT = -1  # read tasks, which may share the worker, number their splits from 0
_COUNT_IN_PROCESS_BYTES = 64 << 20


class RowCounts:
    """The counts of a source's rows, which are dear, and so are shared by all of its loaders."""

    def __init__(self) -> None:
        self.total: int | None = None  # once it is known
        self._known: dict[Hashable, Counts] = {}

    def of(
        self, job: Job, epoch: int, count: Callable[[int], Counts], *, eager: bool = False
    ) -> Counts:
        """The rows in a job's chunks. If they aren't known, `count` is called with an epoch."""
        (rules,) = job.rules.sources
        varies = job.counts_vary
        seed, counted = (job.rules.settings.seed, epoch) if varies else (0, 0)
        key = rules.splitting, rules.chunk_bytes, rules.permutes_rows, eager, seed, counted
        if key not in self._known:
            counts = count(counted)
            if job.counts_vary != varies:  # counting has shown that a step draws
                return self.of(job, epoch, count, eager=eager)
            if job.counts_vary:
                self._known.clear()
            self._known[key] = counts
        return self._known[key]


def is_quick_to_count(job: Job) -> bool:
    """Whether a job's only source is small, or its metadata tells its rows."""
    source = job.source
    is_listed = len(job.table) > 0 and source.count(job.table[0]) is not None
    return is_listed or (not source.steps and source.size <= _COUNT_IN_PROCESS_BYTES)


def count_all(job: Job) -> Counts:
    """Count a job's only source, on workers of its own unless that is quick without them."""
    with closing(Scheduler(open_pool(job, 0 if is_quick_to_count(job) else None))) as scheduler:
        return count_chunks(scheduler, 0, progress=True)


def count_here(job: Job) -> Counts:
    """Count a source in this process. A store's splits wait together."""
    context = TaskContext(job)

    def count(split: int) -> list[int]:
        if (listed := job.source.count(job.table[split])) is not None:
            return listed
        return [sum(map(len, batches)) for _, batches in chunks_of(context, split)]

    if not job.source.traits.is_remote:
        return [count(split) for split in range(len(job.table))]
    with ThreadPoolExecutor(REMOTE_READS) as threads:
        return list(threads.map(count, range(len(job.table))))


def count_chunks(
    scheduler: Scheduler, epoch: int, *, progress: bool = False, eager: bool = False
) -> Counts:
    """Count a job's only source: from metadata where that tells, else by reading it."""
    counts: list[list[int]] = [[] for _ in range(len(scheduler.pool.job.table))]
    with progress_bar("Counting", enabled=progress) as report:
        for surveyed in survey(scheduler, epoch, report, eager=eager):
            own = counts[surveyed.part.split]
            for chunk, rows in surveyed.rows.items():
                own += [0] * (chunk + 1 - len(own))
                own[chunk] = rows
    return counts


class _SplitPart(NamedTuple):
    """Those chunks of a split, from `next` on, whose number is `phase` modulo `stride`."""

    split: int
    phase: int = 0
    stride: int = 1
    next: int = 0


class Surveyed(NamedTuple):
    """What one task found in a part, and what it left of it."""

    part: _SplitPart
    rows: dict[int, int]  # by chunk
    skipped: list[tuple[int, ReadError]]  # each with its chunk
    rest: _SplitPart | None
    draws: tuple[bool, ...] = ()  # what is known by now of each of the source's functions


@dataclass
class _SurveyTask:
    """Goes over parts in turn until its time is up, and answers for those that it has begun."""

    parts: list[_SplitPart]
    epoch: int
    checking: bool
    eager: bool

    def run(self, context: TaskContext) -> list[Surveyed] | Failure:
        deadline, done = time.monotonic() + _TASK_SECONDS, []
        try:
            for part in self.parts:
                with checking_draws():
                    found = self._listed(context, part) or self._read(context, part, deadline)
                draws = tuple(function.draws for function in context.job.source.functions)
                done.append(found._replace(draws=draws))
                if time.monotonic() > deadline:
                    break
        except Exception as error:
            return Failure(error)
        return done

    def _listed(self, context: TaskContext, part: _SplitPart) -> Surveyed | None:
        if self.checking or part.next:
            return None
        context.enter(READ, ChunkOrigin(0, part.split))
        if (counts := context.job.source.count(context.job.table[part.split])) is None:
            return None
        ours = range(part.phase, len(counts), part.stride)
        return Surveyed(part, {chunk: counts[chunk] for chunk in ours}, [], None)

    def _read(self, context: TaskContext, part: _SplitPart, deadline: float) -> Surveyed:
        split = context.open_splits.pop(_OPEN_SPLIT, None)
        if split is None or not part.next:
            start = ChunkOrigin(0, part.split, part.next)
            split = SplitReader(context.job, start, epoch=self.epoch, eager=self.eager)
        surveyed = Surveyed(part, {}, [], None)
        while True:
            number = split.next.chunk
            context.enter(READ, split.next)
            try:
                chunk = split.read()
                if chunk and number % part.stride == part.phase:
                    batches = decoded_rows(context, self.epoch, chunk)
                    surveyed.rows[number] = sum(map(len, batches))
                    surveyed.skipped.extend((number, error) for error in chunk.skipped)
            except Exception as error:
                if not self.checking:
                    raise
                if not isinstance(error, ReadError):  # a user's reader may raise anything
                    path = context.job.table.path(part.split)
                    error = ReadError(path, f"{type(error).__name__}: {error}")
                surveyed.skipped.append((number, error))
                return surveyed
            if split.ended:
                return surveyed
            if time.monotonic() > deadline:
                context.open_splits[_OPEN_SPLIT] = split
                return surveyed._replace(rest=part._replace(next=number + 1))


def survey(
    scheduler: Scheduler,
    epoch: int,
    report: ShowProgress,
    *,
    checking: bool = False,
    eager: bool = False,
) -> Iterator[Surveyed]:
    """Go over every chunk of a job's only source in any order, and yield what is found.

    With `checking`, metadata isn't trusted, and no file's error stops the others.
    """
    job, size, rows = scheduler.pool.job, 0.0, 0
    task = partial(_SurveyTask, epoch=epoch, checking=checking, eager=eager)
    for surveyed in scheduler.results(_Survey(scheduler.pool, task)):
        for function, draws in zip(job.source.functions, surveyed.draws, strict=True):
            function.draws |= draws
        size += _bytes_done(job, surveyed)
        rows += sum(surveyed.rows.values())
        yield surveyed
        report(min(size / max(job.source.size, 1), 1), f"{rows:,} rows")


class _Survey(Work[Surveyed]):
    """A worker has one task at a time, and goes on with a split that it began.

    A split that is left open is closed by the next survey.
    """

    def __init__(self, pool: Pool, task: Callable[[list[_SplitPart]], _SurveyTask]) -> None:
        self.reports = Reports(pool.counters)
        self._pool, self._task = pool, task
        self._fresh, self._sizer = _parts(pool.job, pool.size), TaskSizer()
        self._waiting = deque(islice(self._fresh, 1))  # it is empty only if `_fresh` is too
        self._begun: dict[int, _SplitPart] = {}  # by the worker that has its split open
        self._busy: set[int] = set()
        self._results: deque[Surveyed] = deque()

    def dispatch(self, burst: int) -> None:
        for worker in self._pool.free_workers():
            if worker not in self._busy and (parts := self._parts_for(worker)):
                self._busy.add(worker)
                done = partial(self._done, worker, parts)
                self._pool.submit(worker, Assignment(self._task(parts), done, self.reports))

    def pop(self) -> Surveyed | None:
        return self._results.popleft() if self._results else None

    def is_over(self) -> bool:
        return not (self._waiting or self._begun or self._busy)

    def _parts_for(self, worker: int) -> list[_SplitPart]:
        if worker in self._begun:
            return [self._begun.pop(worker)]
        units = self._sizer.units
        self._waiting += islice(self._fresh, max(units + 1 - len(self._waiting), 0))
        return [self._waiting.popleft() for _ in range(min(len(self._waiting), units))]

    def _done(
        self, worker: int, parts: list[_SplitPart], result: list[Surveyed] | Failure, seconds: float
    ) -> None:
        self._busy.remove(worker)
        if isinstance(result, Failure):
            self.reports.fail(result.error)
            return
        self._results += result
        self._waiting += parts[len(result) :]
        self._sizer.record(len(result), seconds, 0)
        if result[-1].rest is not None:
            self._begun[worker] = result[-1].rest


def _parts(job: Job, workers: int) -> Iterator[_SplitPart]:
    """Each split's parts. A split that is several workers' share is dealt out, if that is cheap."""
    framed, total = job.source.traits.is_framed, max(job.source.size, 1)
    for index in range(len(job.table)):
        size, is_one_chunk = job.table.shape(index)
        stride = 1
        if framed and not is_one_chunk:
            file = job.table[index].file
            if file.is_seekable and not file.is_remote:
                stride = max(1, min(round(workers * size / total), _MAX_STRIDE))
        yield from (_SplitPart(index, phase, stride) for phase in range(stride))


def _bytes_done(job: Job, surveyed: Surveyed) -> float:
    """How much of its split's size a result covers. A compressed file's size is a guess."""
    size = job.table.shape(surveyed.part.split).size

    def before(part: _SplitPart | None) -> float:
        return size if part is None else min(part.next * job.table.chunk_bytes, 0.95 * size)

    return (before(surveyed.rest) - before(surveyed.part)) / surveyed.part.stride


def rehearse(scheduler: Scheduler, shares: Shares, position: Position, epoch: int) -> Left:
    """Count what any rank has left by reading just that, as a pass would."""
    rows = amount = 0
    if not position.padding:
        for found in scheduler.results(_Rehearsal(scheduler.pool, shares, position, epoch)):
            rows, amount = rows + found.rows, amount + found.amount
    return Left(rows, amount)


class _Rehearsal(Work[Left]):
    """Fills windows, counts their rows and batches, and throws them away."""

    def __init__(self, pool: Pool, shares: Shares, position: Position, epoch: int) -> None:
        self.reports: Reports = _Errors(pool.counters)
        self._pool, self._found = pool, deque[Left]()
        source_pass = SourcePass(pool, 0, shares, SourceHistory(), self.reports)
        self._stream = WindowStream(source_pass, position, epoch, Before())

    def dispatch(self, burst: int) -> None:
        stream = self._stream
        stream.fill(1)
        while stream.available:
            self._found.append(Left(stream.available, self._pool.job.batcher.ready(stream)))
            stream.take(stream.available)
            stream.fill(1)
        for worker in self._pool.free_workers():
            stream.employ(worker)
        stream.employ_own()

    def pop(self) -> Left | None:
        return self._found.popleft() if self._found else None

    def is_over(self) -> bool:
        if self._stream.failure:
            raise self._stream.failure
        return self._stream.ended

    def close(self) -> None:
        self._stream.close()


class _Errors(Reports):
    """Passes on errors alone. The rank that skips a row will count it and warn of it itself."""

    def count(self, **amounts: float) -> None:
        pass

    def warn(self, text: str, category: type[Warning] = UserWarning, once: str = "") -> None:
        pass
