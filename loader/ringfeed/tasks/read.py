"""The tasks that turn splits into chunks in a ring, each permuted while it is in cache."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import ReadError
from ringfeed_readers.reader import Bookmark, Frame

from .._gather import Gather
from ..memory import arrow_blocks
from ..memory.ring import Block
from ..order.batches.buckets import Sizes
from ..order.cursors import Stretch
from .chunks import OpenSplit, RawChunk, inferred_schema, rows_of
from .context import READ, Origin, TaskContext
from .failure import Failure
from .sizes import sizes_of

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
            schema = arrow_blocks.schema_from_key(details).schema
            content = [arrow_blocks.as_batch(arrow_blocks.source_in(data), schema)]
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
    wire = arrow_blocks.wire_schema(content[0].schema)
    block, _ = arrow_blocks.write(arrow_blocks.plan_copy(content, wire), context.chunks)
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
    wire, settings = arrow_blocks.wire_schema(batches[0].schema), job.rules.settings
    is_cut = len(ours) < total
    if not (settings.reorders or job.feeds[origin.feed].steps or chunk.skipped or is_cut):
        split = job.tables[origin.feed][origin.split]
        if split.mapped:
            return StoredChunk(origin, total, split.size, None, wire.key, [], ())

    path = job.tables[origin.feed].path(origin.split)
    stored = [job.as_stored(batch, origin.feed, path) for batch in batches]
    sources = [arrow_blocks.export(batch) for batch in stored]
    rows = arrow_blocks.all_rows(sources)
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
        weight = arrow_blocks.plan_copy(batches, wire).weight * len(ours) // total
    block, _ = arrow_blocks.write(gather, context.chunks)
    weight = max(weight, len(ours))
    return StoredChunk(
        origin, len(ours), weight, block, wire.key, chunk.skipped, chunk.bookmark, ours.start, sizes
    )
