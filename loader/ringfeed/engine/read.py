"""The tasks that turn splits into chunks in a ring, each permuted while it is in cache."""

import time
import warnings
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import ReadError
from ringfeed_readers.reader import Bookmark, Frame

from .._gather import Gather
from ..job import Feed, Job
from ..order.batching import Sizes
from ..order.cursors import Stretch
from ..order.shares import Counts
from ..runtime import blocks
from ..runtime.functions import generators_kept
from ..runtime.ring import Block
from ..workers.tasks import READ, Failure, Origin, TaskContext
from .chunks import OpenSplit, RawChunk, SkipBudget, inferred_schema, rows_of, sizes_of

REMOTE_READS = 16  # splits of one task that wait for a store at once
_MOST_OPEN = 256


class Request(NamedTuple):
    """Those of chunks `first..stop` of a split that go with a stretch of it."""

    number: int  # by which the worker keeps the split open for the next request
    split: int
    first: int
    stop: int
    stretch: Stretch
    bookmark: Bookmark  # of chunk `first`, where it is known


class StoredChunk(NamedTuple):
    """A chunk that is ready. With rows but no block, it is left in its mapped file."""

    origin: Origin
    rows: int
    weight: int
    block: Block | None
    schema: bytes | None
    skipped: list[ReadError]
    bookmark: Bookmark  # of the chunk after it
    first_row: int = 0  # where the rows before it are another rank's
    sizes: Sizes | None = None  # of each row, for buckets


class _FrameDetails(NamedTuple):
    size: int
    line: int | None
    context: Any


class UndecodedChunk(NamedTuple):
    """A chunk as it was read, for any worker to finish."""

    origin: Origin
    stretch: Stretch
    block: Block
    content: bytes | _FrameDetails  # a batch's schema, or what makes the bytes a frame again
    skipped: list[ReadError]
    bookmark: Bookmark


class ReadResult(NamedTuple):
    chunks: list[StoredChunk | UndecodedChunk | Failure]
    ended: bool


@dataclass(kw_only=True)
class ReadTask:
    feed: int
    epoch: int
    requests: list[Request]
    share_above: int | None  # a split of more bytes leaves its decoding to other workers
    eager: bool
    schema: bytes | None  # that an earlier task has inferred

    def run(self, context: TaskContext) -> tuple[list[ReadResult], bytes | None]:
        fetched: Iterable[Iterable[RawChunk | Failure | None]]
        if context.job.feeds[self.feed].is_remote and len(self.requests) > 1:
            fetched = self._fetch_together(context)
        else:
            fetched = (self._fetch(context, request, watched=True) for request in self.requests)
        results = [self._result(context, chunks) for chunks in fetched]
        if len(context.open_splits) > _MOST_OPEN:  # as in a mix of very many sources
            for request in self.requests:
                if split := context.open_splits.get(request.number):
                    split.suspend()
        return results, self.schema

    def _fetch_together(self, context: TaskContext) -> Iterator[list[RawChunk | Failure | None]]:
        def fetch(request: Request) -> list[RawChunk | Failure | None]:
            return list(self._fetch(context, request, watched=False))

        first = self.requests[0]
        context.enter(READ, Origin(self.feed, first.split, first.first))
        with ThreadPoolExecutor(REMOTE_READS) as threads:
            yield from threads.map(fetch, self.requests)

    def _fetch(
        self, context: TaskContext, request: Request, *, watched: bool
    ) -> Iterator[RawChunk | Failure | None]:
        """The request's chunks as read, then None if the split has ended."""
        try:
            split = context.open_splits.get(request.number) or OpenSplit(
                context.job,
                self.feed,
                request.split,
                request.first,
                request.stretch,
                epoch=self.epoch,
                bookmark=request.bookmark,
                eager=self.eager,
            )
            if not context.job.tables[self.feed].shape(request.split).is_one_chunk:
                context.open_splits[request.number] = split
            while not split.ended and split.next.chunk < request.stop:
                if watched:
                    context.enter(READ, split.next)
                if chunk := split.read():
                    yield chunk
        except Exception as error:
            yield Failure(error)
        else:
            if split.ended:
                yield None

    def _result(
        self, context: TaskContext, fetched: Iterable[RawChunk | Failure | None]
    ) -> ReadResult:
        chunks: list[StoredChunk | UndecodedChunk | Failure] = []
        try:
            for chunk in fetched:
                if chunk is None:
                    return ReadResult(chunks, ended=True)
                if isinstance(chunk, Failure):
                    return ReadResult([*chunks, chunk], ended=True)
                self.schema = self.schema or inferred_schema(context, chunk)
                if self._is_shared(context, chunk):
                    chunks.append(_store_undecoded(context, chunk))
                else:
                    chunks.append(_store(context, self.epoch, chunk, self.schema))
        except Exception as error:
            return ReadResult([*chunks, Failure(error)], ended=True)
        return ReadResult(chunks, ended=False)

    def _is_shared(self, context: TaskContext, chunk: RawChunk) -> bool:
        if self.share_above is None or not chunk.content:
            return False
        shape = context.job.tables[self.feed].shape(chunk.origin.split)
        has_work_left = isinstance(chunk.content, Frame) or bool(context.job.feeds[self.feed].steps)
        return has_work_left and not shape.is_one_chunk and shape.size > self.share_above


@dataclass
class DecodeTask:
    epoch: int
    chunks: list[UndecodedChunk]
    schema: bytes | None

    def run(self, context: TaskContext) -> list[StoredChunk | Failure]:
        return [self._decode(context, chunk) for chunk in self.chunks]

    def _decode(self, context: TaskContext, chunk: UndecodedChunk) -> StoredChunk | Failure:
        origin, details = chunk.origin, chunk.content
        context.enter(READ, origin)
        data = context.chunks.view(chunk.block)
        content: Frame | list[pa.RecordBatch]
        if isinstance(details, bytes):
            schema = blocks.schema_from_key(details).schema
            content = [blocks.as_batch(blocks.source_in(data), schema)]
        else:
            file = context.job.tables[origin.feed][origin.split].file
            content = Frame(
                file, origin.offset, data[: details.size], details.line, details.context
            )
        try:
            raw = RawChunk(origin, chunk.stretch, content, list(chunk.skipped), chunk.bookmark)
            return _store(context, self.epoch, raw, self.schema)
        except Exception as error:
            return Failure(error)


def _store_undecoded(context: TaskContext, chunk: RawChunk) -> UndecodedChunk:
    content = chunk.content
    if isinstance(content, Frame):
        block, data = context.chunks.take(len(content.data))
        np.copyto(data[: len(content.data)], content.data)
        details = _FrameDetails(len(content.data), content.line, content.context)
        return UndecodedChunk(
            chunk.origin, chunk.stretch, block, details, chunk.skipped, chunk.bookmark
        )
    wire = blocks.wire_schema(content[0].schema)
    block, _ = blocks.write(blocks.plan_copy(content, wire), context.chunks)
    return UndecodedChunk(
        chunk.origin, chunk.stretch, block, wire.key, chunk.skipped, chunk.bookmark
    )


def _store(context: TaskContext, epoch: int, chunk: RawChunk, schema: bytes | None) -> StoredChunk:
    job, origin = context.job, chunk.origin
    batches = rows_of(context, epoch, chunk, schema)
    total = sum(map(len, batches))
    ours = chunk.stretch.rows_of(total, origin.chunk, job.rules.sources[origin.feed])
    if not ours:
        return StoredChunk(origin, 0, 0, None, None, chunk.skipped, chunk.bookmark)
    wire, settings = blocks.wire_schema(batches[0].schema), job.rules.settings
    is_cut = len(ours) < total
    if not (settings.reorders or job.feeds[origin.feed].steps or chunk.skipped or is_cut):
        split = job.tables[origin.feed][origin.split]
        if split.mapped:
            return StoredChunk(origin, total, split.size, None, wire.key, [], ())

    path = job.tables[origin.feed].path(origin.split)
    stored = [job.as_stored(batch, origin.feed, path) for batch in batches]
    sources = [blocks.export(batch) for batch in stored]
    rows = blocks.all_rows(sources)
    sizes = None
    if settings.bucket_by is not None:  # their window will say which row comes when
        sizes = sizes_of(batches, settings.bucket_by, settings.max_tokens, path)
        sizes = sizes[ours.start : ours.stop]
    elif settings.shuffle:
        rows.shuffle(job.rules.chunk_seed(origin.feed, epoch, origin.split, origin.chunk) ^ 1, 0)
    if is_cut:
        rows.keep(ours.start, ours.stop)
    gather = Gather(context.stored_schema(wire.key).layout, sources, rows)
    weight = gather.weight
    if settings.reorders and (stored[0] is not batches[0] or is_cut):
        # Windows are cut by weight, and their order must not depend on the tensors asked for.
        weight = blocks.plan_copy(batches, wire).weight * len(ours) // total
    block, _ = blocks.write(gather, context.chunks)
    weight = max(weight, len(ours))
    return StoredChunk(
        origin, len(ours), weight, block, wire.key, chunk.skipped, chunk.bookmark, ours.start, sizes
    )


# The task that goes over chunks to count their rows, or to find their damage.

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


# Reading a source's chunks one by one, in this process, with no scheduler and no ring.


class Chunk(NamedTuple):
    batches: list[pa.RecordBatch]
    skipped: list[ReadError]


def chunks_in_order(feed: Feed) -> Generator[Chunk, None, None]:
    """A source's delivered columns, as an unshuffled first epoch has them."""
    job = Job.in_file_order(feed)
    context = TaskContext(job)
    for number in range(len(job.table)):
        split = OpenSplit(job, 0, number)
        while not split.ended:
            if chunk := split.read():
                with generators_kept() if feed.steps else nullcontext():
                    batches = rows_of(context, 0, chunk, inferred_schema(context, chunk))
                yield Chunk([job.visible(batch) for batch in batches], chunk.skipped)


def batches_in_order(feed: Feed) -> Generator[pa.RecordBatch, None, None]:
    """Those chunks' rows, with damage warned of and limited as in a loader's pass."""
    budget = SkipBudget(feed)
    with closing(chunks_in_order(feed)) as chunks:
        for batches, skipped in chunks:
            for error in skipped:
                if warning := budget.spend(error):
                    warnings.warn(warning, stacklevel=2)
            yield from batches


def count_here(job: Job) -> Counts:
    """The rows in each chunk of a small source with no steps. A store's splits wait together."""
    feed, context = job.feed, TaskContext(job)

    def count(number: int) -> list[int]:
        listed = None if feed.scan.source.skip_errors else feed.scan.count(job.table[number])
        if listed is not None:
            return listed
        split, counts = OpenSplit(job, 0, number), []
        while not split.ended:
            chunk = split.read()
            counts.append(sum(map(len, rows_of(context, 0, chunk, None))) if chunk else 0)
        return counts

    if not feed.is_remote:
        return [count(number) for number in range(len(job.table))]
    with ThreadPoolExecutor(REMOTE_READS) as threads:
        return list(threads.map(count, range(len(job.table))))
