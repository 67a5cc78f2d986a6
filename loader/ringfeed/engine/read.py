"""The tasks that turn splits into chunks in a ring. A chunk is shuffled while it is in cache."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import ReadError
from ringfeed_readers.reader import Bookmark, Frame

from .._gather import Gather
from ..order.batching import Sizes
from ..order.cursors import Portion
from ..runtime import blocks
from ..runtime.blocks import Lease
from ..runtime.ring import Block
from ..workers.tasks import READ, ChunkOrigin, Failure, TaskContext
from .chunks import RawChunk, SplitReader, decoded_rows, inferred_schema

REMOTE_READS = 16  # splits of one task that wait for a store at once
_MOST_OPEN = 256

# What reading a request gives: its chunks, then None if the split has ended, or else a failure.
_Fetched: TypeAlias = Iterable[RawChunk | Failure | None]


class _Undecoded(NamedTuple):
    """What it takes, beside its block, to make a `RawChunk` again."""

    portion: Portion
    frame: tuple[int, int | None, Any] | None  # a frame's size, line and context


@dataclass(eq=False)
class Chunk:
    """Some rows of a source: where they came from, how many they are, and the block they are in.

    A chunk that has rows but no block has left them in its source, until their batch is built.
    """

    origin: ChunkOrigin
    skipped: list[ReadError]
    bookmark: Bookmark = ()  # of the chunk after it
    rows: int = 0
    weight: int = 0  # about the rows' bytes
    block: Block | None = None
    schema: bytes | None = None
    first_row: int = 0  # the chunk's rows before this one are another rank's
    sizes: Sizes | None = None  # of each row, for buckets
    undecoded: _Undecoded | None = None  # set if the block still has to go through a `DecodeTask`
    lease: Lease | None = None  # on the block, once the training process has the chunk


class Request(NamedTuple):
    """Asks for those of a split's chunks `first..stop` that go with a portion of it."""

    number: int  # by which the worker keeps the split open for the next request
    split: int
    first: int
    stop: int
    portion: Portion
    bookmark: Bookmark  # of chunk `first`, where it is known


class ReadResult(NamedTuple):
    chunks: list[Chunk | Failure]
    ended: bool


@dataclass(kw_only=True)
class ReadTask:
    """Reads some chunks of one source. It also returns the schema, if it had to infer one."""

    source: int
    epoch: int
    requests: list[Request]
    share_above: int | None  # a split of more bytes leaves its decoding to other workers
    eager: bool
    schema: bytes | None  # that an earlier task has inferred

    def run(self, context: TaskContext) -> tuple[list[ReadResult], bytes | None]:
        fetched: Iterable[_Fetched]
        if context.job.sources[self.source].traits.is_remote and len(self.requests) > 1:
            fetched = self._fetch_together(context)
        else:
            fetched = (self._fetch(context, request, watched=True) for request in self.requests)
        results = [self._result(context, chunks) for chunks in fetched]
        if len(context.open_splits) > _MOST_OPEN:  # as in a mix of very many sources
            for request in self.requests:
                if split := context.open_splits.get(request.number):
                    split.suspend()
        return results, self.schema

    def _fetch_together(self, context: TaskContext) -> Iterator[_Fetched]:
        def fetch(request: Request) -> _Fetched:
            return list(self._fetch(context, request, watched=False))

        first = self.requests[0]
        context.enter(READ, ChunkOrigin(self.source, first.split, first.first))
        with ThreadPoolExecutor(REMOTE_READS) as threads:
            yield from threads.map(fetch, self.requests)

    def _fetch(self, context: TaskContext, request: Request, *, watched: bool) -> _Fetched:
        try:
            split = context.open_splits.get(request.number) or SplitReader(
                context.job,
                ChunkOrigin(self.source, request.split, request.first),
                request.portion,
                epoch=self.epoch,
                bookmark=request.bookmark,
                eager=self.eager,
            )
            if not context.job.tables[self.source].shape(request.split).is_one_chunk:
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

    def _result(self, context: TaskContext, fetched: _Fetched) -> ReadResult:
        chunks: list[Chunk | Failure] = []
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
        shape = context.job.tables[self.source].shape(chunk.origin.split)
        has_steps = bool(context.job.sources[self.source].steps)
        has_work_left = isinstance(chunk.content, Frame) or has_steps
        return has_work_left and not shape.is_one_chunk and shape.size > self.share_above


@dataclass
class DecodeTask:
    """Finishes chunks that another worker has read."""

    epoch: int
    chunks: list[Chunk]
    schema: bytes | None

    def run(self, context: TaskContext) -> list[Chunk | Failure]:
        return [self._decode(context, chunk) for chunk in self.chunks]

    def _decode(self, context: TaskContext, chunk: Chunk) -> Chunk | Failure:
        assert chunk.undecoded is not None and chunk.block is not None
        origin, (portion, frame) = chunk.origin, chunk.undecoded
        context.enter(READ, origin)
        data = context.chunks.view(chunk.block)
        content: Frame | list[pa.RecordBatch]
        if frame is None:
            schema = blocks.schema_from_key(chunk.schema).schema
            content = [blocks.as_batch(blocks.source_in(data), schema)]
        else:
            size, line, header = frame
            file = context.job.tables[origin.source][origin.split].file
            content = Frame(file, origin.offset, data[:size], line, header)
        try:
            raw = RawChunk(origin, portion, content, list(chunk.skipped), chunk.bookmark)
            return _store(context, self.epoch, raw, self.schema)
        except Exception as error:
            return Failure(error)


def _store_undecoded(context: TaskContext, raw: RawChunk) -> Chunk:
    chunk, content, frame = Chunk(raw.origin, raw.skipped, raw.bookmark), raw.content, None
    if isinstance(content, Frame):
        chunk.block, data = context.chunks.take(len(content.data))
        np.copyto(data[: len(content.data)], content.data)
        frame = len(content.data), content.line, content.context
    else:
        wire = blocks.wire_schema(content[0].schema)
        chunk.block, _ = blocks.write(blocks.plan_copy(content, wire), context.chunks)
        chunk.schema = wire.key
    chunk.undecoded = _Undecoded(raw.portion, frame)
    return chunk


def _store(context: TaskContext, epoch: int, raw: RawChunk, schema: bytes | None) -> Chunk:
    """Decode and prepare a chunk, and gather this rank's rows of it into a block."""
    job, origin = context.job, raw.origin
    table, settings = job.tables[origin.source], job.rules.settings
    batches = decoded_rows(context, epoch, raw, schema)
    total = sum(map(len, batches))
    ours = raw.portion.rows_of(total, origin.chunk, job.rules.sources[origin.source])
    chunk = Chunk(origin, raw.skipped, raw.bookmark)
    if not ours:
        return chunk
    wire, is_cut = blocks.wire_schema(batches[0].schema), len(ours) < total
    chunk.rows, chunk.first_row, chunk.schema = len(ours), ours.start, wire.key
    is_as_read = not (settings.reorders or raw.skipped or is_cut)
    if is_as_read and job.sources[origin.source].traits.is_zero_copy:
        split = table[origin.split]
        if split.mapped:  # reading it again for its batches costs nothing
            chunk.weight = split.size
            return chunk

    prepared = [context.prepare(batch, origin) for batch in batches]
    sources = [blocks.export(batch) for batch in prepared]
    rows = blocks.all_rows(sources)
    if (sizes := job.batcher.sizes(batches, table.path(origin.split))) is not None:
        chunk.sizes = sizes[ours.start : ours.stop]  # their window will say which row comes when
    elif settings.shuffle:
        rows.shuffle(job.rules.row_order_seed(origin.source, epoch, origin.split, origin.chunk), 0)
    if is_cut:
        rows.keep(ours.start, ours.stop)
    gather = Gather(context.prepared_schema(wire.key).layout, sources, rows)
    weight = gather.weight
    if settings.reorders and (prepared[0] is not batches[0] or is_cut):
        # Windows are cut by weight, and their order must not depend on the tensors asked for.
        weight = blocks.plan_copy(batches, wire).weight * len(ours) // total
    chunk.block, _ = blocks.write(gather, context.chunks)
    chunk.weight = max(weight, len(ours))
    return chunk
