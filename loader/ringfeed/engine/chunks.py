"""From a split to the rows of each of its chunks: read, decode, and apply the steps."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import ReadError, skipping
from ringfeed_readers.reader import Bookmark, Frame, FramedReader

from .._gather import permute
from ..batch.columns import wrap
from ..job import ROW_NUMBERS, Feed, Job
from ..order.batching import Sizes
from ..order.cursors import WHOLE, Stretch, kept
from ..runtime.blocks import joined, schema_from_key, wire_schema
from ..workers.tasks import MAP, NO_OFFSET, READ, Origin, TaskContext, add_note, rows_from

_WARNINGS_PER_PASS = 10


class RawChunk(NamedTuple):
    """A chunk as it was read. Only `stretch` of its rows are this rank's."""

    origin: Origin
    stretch: Stretch
    content: Frame | list[pa.RecordBatch]
    skipped: list[ReadError]
    bookmark: Bookmark = ()  # of the chunk after it


class OpenSplit:
    """A split that is being read, from chunk number `first` on. An error leaves it ended."""

    def __init__(
        self,
        job: Job,
        feed: int,
        split: int,
        first: int = 0,
        stretch: Stretch = WHOLE,
        *,
        epoch: int = 0,
        bookmark: Bookmark = (),
        eager: bool = False,
    ) -> None:
        self._rows_seed = job.rules.rows_seed(feed, epoch)
        self._gives_numbers = job.filler is not None
        self._scan, self._rules = job.feeds[feed].scan, job.rules.sources[feed]
        self._split, self._stretch = replace(job.tables[feed][split], eager=eager), stretch
        offset = NO_OFFSET
        if isinstance(self._scan.reader, FramedReader) and not first:
            offset = self._split.start
        self.next = Origin(feed, split, first, offset)
        self.ended = False
        self._chunks: Iterator[Any] | None = None
        self._bookmark = bookmark

    def read(self) -> RawChunk | None:
        """Read on by one chunk. None if there was none, or if it is another rank's."""
        self.ended = True
        return self._read_whole() if self._split.divisible else self._read_next()

    def suspend(self) -> None:
        """Close the file, if the next `read` can open it at its place."""
        if self._bookmark:
            self._chunks = None

    def _read_whole(self) -> RawChunk:
        batches: list[pa.RecordBatch] = []
        with skipping(self._scan.source.skip_errors) as skipped:
            batches.extend(self._rows())
        return RawChunk(self.next, self._stretch, batches, skipped)

    def _rows(self) -> Iterator[pa.RecordBatch]:
        scan, split = self._scan, self._split
        if self._rows_seed is None and not self._gives_numbers:
            return scan.read(split)
        indices = np.arange(split.start, split.stop, dtype=np.int64)
        if self._rows_seed is not None:
            permute(self._rows_seed, scan.length, indices)
        indices = scan.rows_at(indices)
        if self._gives_numbers:
            return iter([pa.record_batch([wrap(indices, pa.int64())], ROW_NUMBERS)])
        return scan.take(split, indices)

    def _read_next(self) -> RawChunk | None:
        origin, split, chunk = self.next._replace(offset=NO_OFFSET), self._split, None
        chunks, self._chunks = self._chunks, None
        with skipping(self._scan.source.skip_errors) as skipped:
            if chunks is None:
                chunks = iter(self._scan.chunks(split, origin.chunk, self._bookmark))
            chunk = next(chunks, None)
        end, self._bookmark = NO_OFFSET, ()
        if isinstance(chunk, Frame):
            self._bookmark = chunk.bookmark
            origin, end = origin._replace(offset=chunk.offset), chunk.offset + len(chunk.data)
        self.next = Origin(origin.feed, origin.split, origin.chunk + 1, end)
        if chunk is not None:
            self._chunks, self.ended = chunks, False
            size = None if split.file.is_pipe else split.size
            if stretch := kept(origin.chunk, self._stretch, size, self._rules):
                content = chunk if isinstance(chunk, Frame) else [chunk]
                return RawChunk(origin, stretch, content, skipped, self._bookmark)
        return RawChunk(origin, WHOLE, [], skipped, self._bookmark) if skipped else None


def inferred_schema(context: TaskContext, chunk: RawChunk) -> bytes | None:
    """The key of a schema that only the first chunk could tell, as a pipe's.

    It is inferred once, as the next task may have been sent before this one's result came.
    """
    scan, content = context.job.feeds[chunk.origin.feed].scan, chunk.content
    if scan.schema is not None or not content:
        return None
    first = content if isinstance(content, Frame) else content[0]
    return context.once(("schema", chunk.origin.feed), lambda: wire_schema(scan.infer(first)).key)


def rows_of(
    context: TaskContext, epoch: int, chunk: RawChunk, schema: bytes | None
) -> list[pa.RecordBatch]:
    """All of a chunk's rows: decoded, and through the steps. Damage is added to its `skipped`."""
    job, origin = context.job, chunk.origin
    feed, split = job.feeds[origin.feed], job.tables[origin.feed][origin.split]
    scan = feed.scan
    if schema is not None:
        scan = replace(scan, schema=schema_from_key(schema).schema)
    parts = [chunk.content] if isinstance(chunk.content, Frame) else chunk.content
    batches: list[pa.RecordBatch] = []
    if split.divisible:
        batches += parts
    else:
        with skipping(scan.source.skip_errors) as skipped:
            batches.extend(scan.decode(part, split) for part in parts)
        chunk.skipped.extend(skipped)
    batches = [batch for batch in batches if len(batch)]
    if not (feed.steps and batches):
        return batches
    context.enter(MAP, origin)
    batch = batches[0] if len(batches) == 1 else joined(batches, batches[0].schema)
    seed = job.rules.chunk_seed(origin.feed, epoch, origin.split, origin.chunk)
    try:
        batch = feed.apply_steps(batch, seed, shuffle=job.rules.settings.shuffle)
    except Exception as error:
        add_note(error, f"It was raised on {rows_from(job, origin, epoch)}.")
        raise
    context.enter(READ, origin)
    return [batch] if len(batch) else []


class SkipBudget:
    """The damage that one pass over a source may leave out."""

    def __init__(self, feed: Feed) -> None:
        self._most, self._spent = feed.max_errors, 0

    def spend(self, error: ReadError) -> str | None:
        """The warning for a skip, if it gets one. Raises if it is one too many."""
        self._spent += 1
        if self._spent > self._most:
            remedy = f"That is more than max_errors={self._most} in one pass."
            raise ReadError(error.file, error.cause, error.offset, error.line, remedy)
        if self._spent == _WARNINGS_PER_PASS:
            return f"Skipped {error} Later ones are only counted."
        return f"Skipped {error}" if self._spent < _WARNINGS_PER_PASS else None


# The size of each row of a chunk, by which `bucket_by` groups them.

_LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)


def check_column(schema: pa.Schema, name: str) -> None:
    if name not in schema.names:
        raise ValueError(f'bucket_by finds no column "{name}" among {schema.names}.')
    kind = schema.field(name).type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    if not (is_number or isinstance(kind, (*_LISTS, pa.FixedSizeListType))):
        raise TypeError(
            f'bucket_by needs a column of lists or numbers, but "{name}" is {kind}. '
            "Add a column of lengths with map_batches."
        )


def sizes_of(batches: list[pa.RecordBatch], name: str, most: int | None, path: str) -> Sizes:
    """A null list has no items. Raises for a size that fits in no batch."""
    import pyarrow.compute as pc

    check_column(batches[0].schema, name)
    column = pa.chunked_array([batch[name] for batch in batches])
    if column.type.num_fields:
        column = pc.list_value_length(column).fill_null(0)
    sizes: Sizes = column.to_numpy().astype(np.float64)
    if not (np.isfinite(sizes) & (sizes >= 0)).all():
        raise ValueError(
            f'A row of {path} has a "{name}" that is null, negative or not finite, so bucket_by '
            "can't place it. Leave such rows out with filter."
        )
    if most is not None and sizes.max() > most:
        raise ValueError(
            f'A row of {path} has a "{name}" of {sizes.max():,.10g}, which is over '
            f"max_tokens={most}. Raise that, or cut such rows with map_batches, or filter them."
        )
    return sizes
