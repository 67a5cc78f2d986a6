"""From a split to its chunks: reading, decoding and the steps, in this process or as tasks.

Everything that goes over a source's chunks does so through `SplitReader` and `decoded_rows`. A
task then stores each chunk in a ring, and shuffles it while it is in cache.
"""

import warnings
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import ReadError, skipping
from ringfeed_readers.memory import Room
from ringfeed_readers.reader import Bookmark, Frame
from ringfeed_readers.scan import Scan

from .._gather import Gather
from ..batch.builders import Content
from ..errors import add_note
from ..job import Job
from ..order.batching import Sizes
from ..order.cursors import WHOLE, Portion, kept
from ..runtime import blocks
from ..runtime.blocks import ChunkRoom, Lease, joined, schema_from_key, wire_schema
from ..runtime.functions import generators_kept
from ..runtime.ring import Block
from ..source import Source
from ..workers.tasks import MAP, NO_OFFSET, READ, ChunkOrigin, Failure, TaskContext

REMOTE_READS = 16  # splits of one task that wait for a store at once
_MOST_OPEN = 256
_WARNINGS_PER_PASS = 10


class RawChunk(NamedTuple):
    """A chunk as it was read. Only `portion` of its rows are this rank's."""

    origin: ChunkOrigin
    portion: Portion
    content: Frame | list[pa.RecordBatch]
    skipped: list[ReadError]
    bookmark: Bookmark = ()  # of the chunk after it


class SplitReader:
    """Reads a split chunk by chunk, from the chunk that `start` names. An error ends it."""

    def __init__(
        self,
        job: Job,
        start: ChunkOrigin,
        portion: Portion = WHOLE,
        *,
        epoch: int = 0,
        bookmark: Bookmark = (),
        eager: bool = False,
        room: Room | None = None,
    ) -> None:
        number = start.source
        self._source, self._rules = job.sources[number], job.rules.sources[number]
        self._sampling = job.rules.sampling(number, epoch)
        self._split = replace(job.tables[number][start.split], eager=eager, room=room)
        self._portion = portion
        if self._source.traits.is_framed and not start.chunk:
            start = start._replace(offset=self._split.start)
        self.next = start
        self.ended = False
        self._chunks: Iterator[Any] | None = None
        self._bookmark = bookmark

    def read(self) -> RawChunk | None:
        """Read on by one chunk. Returns None if there was none, or if it is another rank's."""
        self.ended = True
        if self._split.divisible:
            batches: list[pa.RecordBatch] = []
            with skipping(self._source.traits.skips_damage) as skipped:
                batches.extend(self._source.read(self._split, self._sampling))
            return RawChunk(self.next, self._portion, batches, skipped)

        origin, split, chunk = self.next._replace(offset=NO_OFFSET), self._split, None
        chunks, self._chunks = self._chunks, None
        with skipping(self._source.traits.skips_damage) as skipped:
            if chunks is None:
                chunks = iter(self._source.scan.chunks(split, origin.chunk, self._bookmark))
            chunk = next(chunks, None)
        end, self._bookmark = NO_OFFSET, ()
        if isinstance(chunk, Frame):
            self._bookmark = chunk.bookmark
            origin, end = origin._replace(offset=chunk.offset), chunk.offset + len(chunk.data)
        self.next = ChunkOrigin(origin.source, origin.split, origin.chunk + 1, end)
        if chunk is not None:
            self._chunks, self.ended = chunks, False
            size = None if split.file.is_pipe else split.size
            if portion := kept(origin.chunk, self._portion, size, self._rules):
                content = chunk if isinstance(chunk, Frame) else [chunk]
                return RawChunk(origin, portion, content, skipped, self._bookmark)
        return RawChunk(origin, WHOLE, [], skipped, self._bookmark) if skipped else None

    def suspend(self) -> None:
        """Close the file, if the next `read` can open it again at the same place."""
        if self._bookmark:
            self._chunks = None


def _inferred_schema(context: TaskContext, chunk: RawChunk) -> bytes | None:
    """The key of a schema that only the first chunk could tell, as is the case for a pipe.

    It is inferred once, as the next task may have been sent before this one's result came.
    """
    number, content = chunk.origin.source, chunk.content
    scan = context.job.sources[number].scan
    if scan.schema is not None or not content:
        return None
    first = content if isinstance(content, Frame) else content[0]
    return context.once(("schema", number), lambda: wire_schema(scan.infer(first)).key)


def decoded_rows(
    context: TaskContext, epoch: int, chunk: RawChunk, schema: bytes | None = None
) -> list[pa.RecordBatch]:
    """Decode a chunk and apply the steps. Damage that is left out is added to its `skipped`."""
    job, origin = context.job, chunk.origin
    source, table = job.sources[origin.source], job.tables[origin.source]
    parts = [chunk.content] if isinstance(chunk.content, Frame) else chunk.content
    batches: list[pa.RecordBatch] = []
    if table.shape(origin.split).is_one_chunk:
        batches += parts
    else:
        scan, split = source.scan, table[origin.split]
        if schema := schema or _inferred_schema(context, chunk):
            scan = replace(scan, schema=schema_from_key(schema).schema)
        with skipping(source.traits.skips_damage) as skipped:
            batches.extend(scan.decode(part, split) for part in parts)
        chunk.skipped.extend(skipped)
    batches = [batch for batch in batches if len(batch)]
    if not (source.steps and batches):
        return batches
    context.enter(MAP, origin)
    batch = batches[0] if len(batches) == 1 else joined(batches, batches[0].schema)
    seed = job.rules.chunk_seed(origin.source, epoch, origin.split, origin.chunk)
    try:
        path, shuffle = table.path(origin.split), job.rules.settings.shuffle
        reread = partial(read_again, job, epoch, chunk)
        batch = source.apply_steps(
            batch, seed, path, chunk.skipped, reread, shuffle=shuffle, seconds=context.step_seconds
        )
    except Exception as error:
        add_note(error, f"It was raised on {origin.describe(job, epoch)}.")
        raise
    context.enter(READ, origin)
    return [batch] if len(batch) else []


def read_again(
    job: Job, epoch: int, chunk: RawChunk, scan: Scan, first: int = 0
) -> list[pa.RecordBatch]:
    """A chunk's batches from the `first` on, before the steps, as another scan gives them."""
    number, content = chunk.origin.source, chunk.content
    source, split = replace(job.sources[number], scan=scan), job.tables[number][chunk.origin.split]
    with skipping(True):  # its damage has been reported
        if split.divisible:
            return list(filter(len, source.read(split, job.rules.sampling(number, epoch))))[first:]
        if isinstance(content, Frame):
            return [scan.decode(content, split)]
        if not split.file.is_pipe:
            return [scan.decode(next(scan.chunks(split, chunk.origin.chunk)), split)]
    return []


def chunks_of(context: TaskContext, split: int) -> Iterator[tuple[RawChunk, list[pa.RecordBatch]]]:
    """Each chunk of a split of the job's only source, with its rows, read in this process."""
    reader = SplitReader(context.job, ChunkOrigin(0, split))
    while not reader.ended:
        if chunk := reader.read():
            with generators_kept() if context.job.calls_user else nullcontext():
                batches = decoded_rows(context, 0, chunk)
            yield chunk, batches


def chunks_in_order(
    source: Source,
) -> Generator[tuple[list[pa.RecordBatch], list[ReadError]], None, None]:
    """Each chunk's delivered columns and its damage, as an unshuffled first epoch has them."""
    context = TaskContext(Job.in_file_order(source))
    for split in range(len(context.job.table)):
        for chunk, batches in chunks_of(context, split):
            yield [context.prepare(batch, chunk.origin) for batch in batches], chunk.skipped


def batches_in_order(source: Source) -> Generator[pa.RecordBatch, None, None]:
    """A source's rows in file order, with damage warned of and limited as in a loader's pass."""
    budget = SkipBudget(source.max_errors)
    with closing(chunks_in_order(source)) as chunks:
        for batches, skipped in chunks:
            for error in skipped:
                if warning := budget.spend(error):
                    warnings.warn(warning, stacklevel=2)
            yield from batches


class SkipBudget:
    """Counts the damage that one pass over a source leaves out, up to `max_errors`."""

    def __init__(self, max_errors: int) -> None:
        self._most, self._spent = max_errors, 0

    def spend(self, error: ReadError) -> str | None:
        """Return the warning for a skip, if it gets one. Raises if it is one too many."""
        self._spent += 1
        if self._spent > self._most:
            remedy = f"That is more than max_errors={self._most} in one pass."
            raise ReadError(error.file, error.cause, error.offset, error.line, remedy)
        if self._spent == _WARNINGS_PER_PASS:
            return f"Skipped {error} Later ones are only counted."
        return f"Skipped {error}" if self._spent < _WARNINGS_PER_PASS else None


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
    content: Content | None = None  # set if slices of the block are batches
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


class _Begun(NamedTuple):
    """A split of a store, whose first chunk another thread is waiting for."""

    reader: SplitReader
    first: Future[RawChunk | None]


class ReadResult(NamedTuple):
    chunks: list[Chunk | Failure]
    ended: bool


@dataclass(kw_only=True)
class ReadTask:
    """Reads some chunks of one source. It also returns the schema, if it had to infer one."""

    source: int
    epoch: int
    requests: list[Request]
    upcoming: list[Request]  # whose first chunks are fetched meanwhile, for later tasks
    share_above: int | None  # a split of more bytes leaves its decoding to other workers
    eager: bool
    schema: bytes | None  # that an earlier task has inferred

    def run(self, context: TaskContext) -> tuple[list[ReadResult], bytes | None]:
        fetched: Iterable[_Fetched]
        for request in self.upcoming:
            threads = context.once("threads", lambda: ThreadPoolExecutor(REMOTE_READS))
            reader = self._reader(context, request)
            context.open_splits[request.number] = _Begun(reader, threads.submit(reader.read))
        if len(self.requests) > 1 and self._may_wait(context):
            fetched = self._fetch_together(context)
        else:
            fetched = (self._fetch(context, request, watched=True) for request in self.requests)
        results = [self._result(context, chunks) for chunks in fetched]
        if room := _room(context, self.source):
            room.take_back()
        if len(context.open_splits) > _MOST_OPEN:  # as in a mix of very many sources
            for request in self.requests:
                if split := context.open_splits.get(request.number):
                    split.suspend()
        return results, self.schema

    def _may_wait(self, context: TaskContext) -> bool:
        """Whether a store may keep a request waiting. A few open splits are fetched far ahead."""
        if not context.job.sources[self.source].traits.is_remote:
            return False
        are_open = all(request.number in context.open_splits for request in self.requests)
        return not are_open or len(context.open_splits) > REMOTE_READS

    def _reader(self, context: TaskContext, request: Request) -> SplitReader:
        return SplitReader(
            context.job,
            ChunkOrigin(self.source, request.split, request.first),
            request.portion,
            epoch=self.epoch,
            bookmark=request.bookmark,
            eager=self.eager,
            room=_room(context, self.source),
        )

    def _fetch_together(self, context: TaskContext) -> Iterator[_Fetched]:
        def fetch(request: Request) -> _Fetched:
            return list(self._fetch(context, request, watched=False))

        first = self.requests[0]
        context.enter(READ, ChunkOrigin(self.source, first.split, first.first))
        with ThreadPoolExecutor(REMOTE_READS) as threads:
            yield from threads.map(fetch, self.requests)

    def _fetch(self, context: TaskContext, request: Request, *, watched: bool) -> _Fetched:
        room = _room(context, self.source)
        try:
            split = context.open_splits.pop(request.number, None) or self._reader(context, request)
            if isinstance(split, _Begun):
                if watched:
                    context.enter(READ, ChunkOrigin(self.source, request.split, request.first))
                yield from filter(None, [split.first.result()])
                split = split.reader
            if not context.job.tables[self.source].shape(request.split).is_one_chunk:
                context.open_splits[request.number] = split
            while not split.ended and split.next.chunk < request.stop:
                if watched:
                    context.enter(READ, split.next)
                if room:
                    room.take_back()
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
                self.schema = self.schema or _inferred_schema(context, chunk)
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
            schema = schema_from_key(chunk.schema).schema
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


def _room(context: TaskContext, number: int) -> ChunkRoom | None:
    """Where a source's reader may decode, if its chunks are delivered just as they are read."""

    def make() -> ChunkRoom | None:
        job, source = context.job, context.job.sources[number]
        if not (source.traits.uses_room and job.builder.delivers_rows):
            return None
        if job.rules.settings.reorders:
            return None
        return ChunkRoom(context.chunks, wire_schema(source.scan.schema).layout)

    return context.once(("room", number), make)


def _store_undecoded(context: TaskContext, raw: RawChunk) -> Chunk:
    chunk, content, frame = Chunk(raw.origin, raw.skipped, raw.bookmark), raw.content, None
    if isinstance(content, Frame):
        chunk.block, data = context.chunks.take(len(content.data))
        np.copyto(data[: len(content.data)], content.data)
        frame = len(content.data), content.line, content.context
    else:
        wire = wire_schema(content[0].schema)
        chunk.block, _ = blocks.write(blocks.plan_copy(content, wire), context.chunks)
        chunk.schema = wire.key
    chunk.undecoded = _Undecoded(raw.portion, frame)
    return chunk


def _store(context: TaskContext, epoch: int, raw: RawChunk, schema: bytes | None) -> Chunk:
    """Decode and prepare a chunk, and gather this rank's rows of it into a block."""
    job, origin = context.job, raw.origin
    source, table = job.sources[origin.source], job.tables[origin.source]
    settings = job.rules.settings
    batches = decoded_rows(context, epoch, raw, schema)
    total = sum(map(len, batches))
    ours = raw.portion.rows_of(total, origin.chunk, job.rules.sources[origin.source])
    chunk = Chunk(origin, raw.skipped, raw.bookmark)
    if not ours:
        return chunk
    wire, is_cut = wire_schema(batches[0].schema), len(ours) < total
    chunk.rows, chunk.first_row, chunk.schema = len(ours), ours.start, wire.key
    is_as_read = not (settings.reorders or raw.skipped or is_cut)
    if is_as_read and source.traits.is_zero_copy:
        split = table[origin.split]
        if split.mapped:  # reading it again for its batches costs nothing
            chunk.weight = split.size
            return chunk

    prepared = [context.prepare(batch, origin) for batch in batches]
    sources = [blocks.export(batch) for batch in prepared]
    stored, room = context.prepared_schema(wire.key), _room(context, origin.source)
    if room and is_as_read and len(sources) == 1:
        chunk.block = room.keep(stored.layout, sources[0])
        if chunk.block is not None:
            chunk.weight = max(chunk.block.size, total)
            chunk.content = stored.key if job.may_slice_chunks else None
            return chunk
    rows = blocks.all_rows(sources)
    if (sizes := job.batcher.sizes(batches, table.path(origin.split))) is not None:
        chunk.sizes = sizes[ours.start : ours.stop]  # their window will say which row comes when
    elif settings.shuffle:
        rows.shuffle(job.rules.row_order_seed(origin.source, epoch, origin.split, origin.chunk), 0)
    if is_cut:
        rows.keep(ours.start, ours.stop)
    gather = Gather(stored.layout, sources, rows)
    weight = gather.weight
    if settings.reorders and (prepared[0] is not batches[0] or is_cut):
        # Windows are cut by weight, and their order must not depend on the tensors asked for.
        weight = blocks.weight_of(batches, wire) + source.unread_row_bytes * total
        weight = weight * len(ours) // total
    chunk.block, data = blocks.write(gather, context.chunks)
    chunk.weight = max(weight, len(ours))
    if job.may_slice_chunks:
        chunk.content = job.builder.content_of(data, stored, wire.schema)
    return chunk
