"""Going over every chunk of a source once, in any order, to count its rows or find its damage."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ringfeed_readers.errors import ReadError
from ringfeed_readers.reader import FramedReader

from ..display.progress import Report
from ..job import Feed
from ..scheduler.pace import Pace
from ..workers.pool import Pool
from .context import READ, Failure, Workbench
from .sequential import LANE, read_chunk

_TASK_SECONDS = 0.1  # after which a task reports, even from inside a split
_MAX_STRIDE = 8  # as each worker that shares a split frames all of it


class Part(NamedTuple):
    """From chunk `next` on, those of a split whose number is `phase` modulo `stride`."""

    split: int
    phase: int = 0
    stride: int = 1
    next: int = 0


class Surveyed(NamedTuple):
    """What one task did of a part."""

    part: Part
    rows: dict[int, int]  # by chunk
    skipped: list[tuple[int, ReadError]]  # each with its chunk
    rest: Part | None


@dataclass
class SurveyTask:
    """It does parts in turn until its time is up, and answers for those that it has begun."""

    epoch: int
    parts: list[Part]
    checking: bool

    def run(self, bench: Workbench) -> list[Surveyed] | Failure:
        deadline, done = time.monotonic() + _TASK_SECONDS, []
        try:
            for part in self.parts:
                done.append(self._listed(bench, part) or self._read(bench, part, deadline))
                if time.monotonic() > deadline:
                    break
        except Exception as error:
            return Failure(error)
        return done

    def _listed(self, bench: Workbench, part: Part) -> Surveyed | None:
        feed = bench.job.feeds[0]
        if self.checking or part.next or feed.steps or feed.scan.source.skip_errors:
            return None
        bench.enter(READ, (0, part.split, 0, -1))
        if (counts := feed.scan.reader.count(feed.table[part.split])) is None:
            return None
        return Surveyed(part, dict(list(enumerate(counts))[part.phase :: part.stride]), [], None)

    def _read(self, bench: Workbench, part: Part, deadline: float) -> Surveyed:
        surveyed, number = Surveyed(part, {}, [], None), part.next
        while True:
            ours = number % part.stride == part.phase
            try:
                chunk, ended = read_chunk(bench, self.epoch, part.split, number, decode=ours)
            except Exception as error:
                if not self.checking:
                    raise
                path = bench.job.feeds[0].table[part.split].file.path
                surveyed.skipped.append((number, _as_damage(error, path)))
                chunk, ended = None, True
            if chunk is not None:
                surveyed.rows[number] = sum(map(len, chunk.batches))
                surveyed.skipped.extend((number, error) for error in chunk.skipped)
            number += 1
            if ended:
                bench.close_lane(LANE)
                return surveyed
            if time.monotonic() > deadline:
                return surveyed._replace(rest=part._replace(next=number))


def _as_damage(error: Exception, path: str) -> ReadError:
    """A user's reader may raise anything at a bad file."""
    if isinstance(error, ReadError):
        return error
    return ReadError(path, f"{type(error).__name__}: {error}")


def survey(pool: Pool, epoch: int, report: Report, *, checking: bool = False) -> Iterator[Surveyed]:
    """The results for a job's only source, as they come.

    With `checking`, metadata isn't trusted, and no file's error stops the others.
    """
    feed = pool.job.feeds[0]
    total = max(1, sum(split.size for split in feed.splits))
    fresh, pace = _parts(feed, pool.size, total), Pace()
    waiting: deque[Part] = deque()
    begun: dict[int, Part] = {}  # by the worker that has its split open
    busy: set[int] = set()
    answers: deque[Surveyed | Failure] = deque()
    size, rows, more = 0.0, 0, True

    def done(
        worker: int, parts: list[Part], result: list[Surveyed] | Failure, seconds: float
    ) -> None:
        busy.remove(worker)
        if isinstance(result, Failure):
            answers.append(result)
            return
        answers.extend(result)
        waiting.extend(parts[len(result) :])
        pace.record(len(result), seconds, 0)
        if result[-1].rest is not None:
            begun[worker] = result[-1].rest

    while more or waiting or begun or busy:
        for worker in pool.free_workers():
            if worker in busy:
                continue
            while more and len(waiting) < pace.units:
                waiting.extend(part := next(fresh, ()))
                more = bool(part)
            if worker in begun:
                parts = [begun.pop(worker)]
            else:
                parts = [waiting.popleft() for _ in range(min(len(waiting), pace.units))]
            if parts:
                busy.add(worker)
                pool.submit(
                    worker, SurveyTask(epoch, parts, checking), partial(done, worker, parts)
                )
        if busy or more or waiting or begun:
            pool.poll(0.05)
        while answers:
            if isinstance(surveyed := answers.popleft(), Failure):
                raise surveyed.error
            size += _bytes_done(feed, surveyed)
            rows += sum(surveyed.rows.values())
            yield surveyed
        report(min(size / total, 1), f"{rows:,} rows")


def _parts(feed: Feed, workers: int, total: int) -> Iterator[list[Part]]:
    """Each split's parts. One that is several workers' share is dealt out, if that is cheap."""
    framed = isinstance(feed.scan.reader, FramedReader)
    for index in range(len(feed.table)):
        size, single = feed.table.shape(index)
        stride = 1 if single or not framed else min(round(workers * size / total), _MAX_STRIDE)
        if stride < 2 or not (file := feed.table[index].file).is_seekable or file.is_remote:
            stride = 1
        yield [Part(index, phase, stride) for phase in range(stride)]


def _bytes_done(feed: Feed, surveyed: Surveyed) -> float:
    """Of a split's size, which for a compressed file is a guess."""
    size, _ = feed.table.shape(surveyed.part.split)

    def before(part: Part | None) -> float:
        return size if part is None else min(part.next * feed.table.chunk_bytes, 0.95 * size)

    return (before(surveyed.rest) - before(surveyed.part)) / surveyed.part.stride
