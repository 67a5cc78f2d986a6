"""The task that goes over chunks to count their rows, or to find their damage."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from ringfeed_readers.errors import ReadError

from .chunks import OpenSplit, inferred_schema, rows_of
from .context import READ, Origin, TaskContext
from .failure import Failure

_TASK_SECONDS = 0.1  # after which a task reports, even from inside a split
_OPEN_SPLIT = -1  # read tasks, which may share the worker, number theirs from 0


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

    parts: list[Part]
    epoch: int
    checking: bool
    eager: bool

    def run(self, context: TaskContext) -> list[Surveyed] | Failure:
        deadline, done = time.monotonic() + _TASK_SECONDS, []
        try:
            for part in self.parts:
                done.append(self._listed(context, part) or self._read(context, part, deadline))
                if time.monotonic() > deadline:
                    break
        except Exception as error:
            return Failure(error)
        return done

    def _listed(self, context: TaskContext, part: Part) -> Surveyed | None:
        feed = context.job.feed
        if self.checking or part.next or not feed.keeps_rows:
            return None
        context.enter(READ, Origin(0, part.split))
        if (counts := feed.scan.count(context.job.table[part.split])) is None:
            return None
        ours = range(part.phase, len(counts), part.stride)
        return Surveyed(part, {chunk: counts[chunk] for chunk in ours}, [], None)

    def _read(self, context: TaskContext, part: Part, deadline: float) -> Surveyed:
        split = context.open_splits.pop(_OPEN_SPLIT, None)
        if split is None or not part.next:
            split = OpenSplit(
                context.job, 0, part.split, part.next, epoch=self.epoch, eager=self.eager
            )
        surveyed = Surveyed(part, {}, [], None)
        while True:
            number = split.next.chunk
            context.enter(READ, split.next)
            try:
                chunk = split.read()
                if chunk and number % part.stride == part.phase:
                    batches = rows_of(context, self.epoch, chunk, inferred_schema(context, chunk))
                    surveyed.rows[number] = sum(map(len, batches))
                    surveyed.skipped.extend((number, error) for error in chunk.skipped)
            except Exception as error:
                if not self.checking:
                    raise
                path = context.job.table[part.split].file.path
                surveyed.skipped.append((number, _as_damage(error, path)))
                return surveyed
            if split.ended:
                return surveyed
            if time.monotonic() > deadline:
                context.open_splits[_OPEN_SPLIT] = split
                return surveyed._replace(rest=part._replace(next=number + 1))


def _as_damage(error: Exception, path: str) -> ReadError:
    """A user's reader may raise anything at a bad file."""
    if isinstance(error, ReadError):
        return error
    return ReadError(path, f"{type(error).__name__}: {error}")
