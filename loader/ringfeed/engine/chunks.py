"""From a split to the rows of each of its chunks: read, decode, and apply the steps.

Everything that goes over a source's chunks does so through `SplitReader` and `decoded_rows`.
"""

import warnings
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from ringfeed_readers.errors import ReadError, skipping
from ringfeed_readers.reader import Bookmark, Frame

from ..errors import add_note
from ..job import Job
from ..order.cursors import WHOLE, Portion, kept
from ..runtime.blocks import joined, schema_from_key, wire_schema
from ..runtime.functions import generators_kept
from ..source import Source
from ..workers.tasks import MAP, NO_OFFSET, READ, ChunkOrigin, TaskContext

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
    ) -> None:
        number = start.source
        self._source, self._rules = job.sources[number], job.rules.sources[number]
        self._sampling = job.rules.sampling(number, epoch)
        self._split, self._portion = replace(job.tables[number][start.split], eager=eager), portion
        if self._source.traits.is_framed and not start.chunk:
            start = start._replace(offset=self._split.start)
        self.next = start
        self.ended = False
        self._chunks: Iterator[Any] | None = None
        self._bookmark = bookmark

    def read(self) -> RawChunk | None:
        """Read on by one chunk. Returns None if there was none, or if it is another rank's."""
        self.ended = True
        return self._read_whole() if self._split.divisible else self._read_next()

    def suspend(self) -> None:
        """Close the file, if the next `read` can open it again at the same place."""
        if self._bookmark:
            self._chunks = None

    def _read_whole(self) -> RawChunk:
        batches: list[pa.RecordBatch] = []
        with skipping(self._source.traits.skips_damage) as skipped:
            batches.extend(self._source.read(self._split, self._sampling))
        return RawChunk(self.next, self._portion, batches, skipped)

    def _read_next(self) -> RawChunk | None:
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


def inferred_schema(context: TaskContext, chunk: RawChunk) -> bytes | None:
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
        if schema := schema or inferred_schema(context, chunk):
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
        batch = source.apply_steps(batch, seed, shuffle=job.rules.settings.shuffle)
    except Exception as error:
        add_note(error, f"It was raised on {origin.describe(job, epoch)}.")
        raise
    context.enter(READ, origin)
    return [batch] if len(batch) else []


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
