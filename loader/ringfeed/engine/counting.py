"""Going over every chunk of a source once, in any order, to count its rows or find its damage."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from ringfeed_readers.io.file import File
from ringfeed_readers.reader import FramedReader

from ..job import Job
from ..order.cursors import Position
from ..order.shares import Counts, Shares
from ..report.progress import Report, progress_bar
from ..workers.pool import Assignment, Pool, Reports
from ..workers.tasks import Failure
from .prefetch import Reading
from .read import Part, Surveyed, SurveyTask
from .scheduler import Scheduler
from .timing import LearnedOfFeed, Pace
from .windows import WindowStream

_MAX_STRIDE = 8  # as each worker that shares a split frames all of it
_WAIT_SECONDS = 0.05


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


def survey(
    scheduler: Scheduler, epoch: int, report: Report, *, checking: bool = False, eager: bool = False
) -> Iterator[Surveyed]:
    """The results for a job's only source, as they come.

    With `checking`, metadata isn't trusted, and no file's error stops the others.
    """
    job, size, rows = scheduler.pool.job, 0.0, 0
    task = partial(SurveyTask, epoch=epoch, checking=checking, eager=eager)
    for surveyed in scheduler.results(_Survey(scheduler.pool, task)):
        size += _bytes_done(job, surveyed)
        rows += sum(surveyed.rows.values())
        yield surveyed
        report(min(size / max(job.feed.size, 1), 1), f"{rows:,} rows")


class _Survey:
    """A kind of `Work`. A worker has one task at a time, and goes on with a split that it began."""

    def __init__(self, pool: Pool, task: Callable[[list[Part]], SurveyTask]) -> None:
        self.reports = Reports(pool.counters)
        self._pool, self._task = pool, task
        self._fresh, self._pace = _parts(pool.job, pool.size), Pace()
        self._waiting: deque[Part] = deque()
        self._begun: dict[int, Part] = {}  # by the worker that has its split open
        self._busy: set[int] = set()
        self._results: deque[Surveyed] = deque()
        self._top_up()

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

    def before_waiting(self) -> float:
        return _WAIT_SECONDS

    def close(self) -> None:
        """A split that is left open is closed by the next count."""

    def _parts_for(self, worker: int) -> list[Part]:
        if worker in self._begun:
            return [self._begun.pop(worker)]
        parts = [self._waiting.popleft() for _ in range(min(len(self._waiting), self._pace.units))]
        self._top_up()
        return parts

    def _top_up(self) -> None:
        while len(self._waiting) < self._pace.units and (parts := next(self._fresh, None)):
            self._waiting += parts

    def _done(
        self, worker: int, parts: list[Part], result: list[Surveyed] | Failure, seconds: float
    ) -> None:
        self._busy.remove(worker)
        if isinstance(result, Failure):
            self.reports.fail(result.error)
            return
        self._results += result
        self._waiting += parts[len(result) :]
        self._pace.record(len(result), seconds, 0)
        self._top_up()
        if result[-1].rest is not None:
            self._begun[worker] = result[-1].rest


def _parts(job: Job, workers: int) -> Iterator[list[Part]]:
    """Each split's parts. One that is several workers' share is dealt out, if that is cheap."""
    framed, total = isinstance(job.feed.reader, FramedReader), max(job.feed.size, 1)
    for index in range(len(job.table)):
        size, is_one_chunk = job.table.shape(index)
        stride = min(round(workers * size / total), _MAX_STRIDE)
        if is_one_chunk or not framed or stride < 2 or not _is_plain(job.table[index].file):
            stride = 1
        yield [Part(index, phase, stride) for phase in range(stride)]


def _is_plain(file: File) -> bool:
    return file.is_seekable and not file.is_remote


def _bytes_done(job: Job, surveyed: Surveyed) -> float:
    """Of a split's size, which for a compressed file is a guess."""
    size = job.table.shape(surveyed.part.split).size

    def before(part: Part | None) -> float:
        return size if part is None else min(part.next * job.table.chunk_bytes, 0.95 * size)

    return (before(surveyed.rest) - before(surveyed.part)) / surveyed.part.stride


# Counting the batches that a rank will have, where only its windows can tell.

_REHEARSAL_WAIT_SECONDS = 0.05


def count_batches(scheduler: Scheduler, shares: Shares, position: Position, epoch: int) -> int:
    """That are left of the only source at any rank's position, padding aside. It reads them."""
    if position.padding:
        return 0
    counts = scheduler.results(_Rehearsal(scheduler.pool, shares, position, epoch))
    return sum(counts)


class _Rehearsal:
    """A kind of `Work`, which fills windows and throws them away."""

    def __init__(self, pool: Pool, shares: Shares, position: Position, epoch: int) -> None:
        self.reports: Reports = _Errors(pool.counters)
        self._pool, self._batches = pool, 0
        reading = Reading(pool, 0, LearnedOfFeed(), self.reports, True)
        self._stream = WindowStream(reading, shares, position, epoch)

    def dispatch(self, burst: int) -> None:
        stream = self._stream
        stream.fill(1)
        while stream.available:
            self._batches += stream.arranged_batches()
            stream.take(stream.available)
            stream.fill(1)
        for worker in self._pool.free_workers():
            stream.employ(worker)
        stream.employ_own()

    def pop(self) -> int | None:
        batches, self._batches = self._batches, 0
        return batches or None

    def is_over(self) -> bool:
        if self._stream.failure:
            raise self._stream.failure
        return self._stream.ended

    def before_waiting(self) -> float:
        return _REHEARSAL_WAIT_SECONDS

    def close(self) -> None:
        self._stream.close()


class _Errors(Reports):
    """What is skipped will be counted, and warned of, by the rank that it is left out of."""

    def count(self, **amounts: float) -> None:
        pass

    def warn(self, text: str, category: type[Warning] = UserWarning, once: str = "") -> None:
        pass
