"""Tasks that turn splits into chunks: read, decode, map, permute, and store in a ring."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import ReadError, skipping
from ringfeed_readers.reader import Frame, FramedReader, Split
from ringfeed_readers.scan import Scan

from .._gather import Gather
from ..memory import arrow_blocks as blocks
from ..memory.ring import Block
from ..order.cursors import kept, row_range
from ..order.splits import UNIT
from .context import MAP, READ, Failure, Origin, Workbench

_WHOLE = (0, UNIT)
_REMOTE_READS = 16


class Request(NamedTuple):
    """Those of chunks `first..stop` of a split that go with its stretch `low..high`."""

    lane: int
    split: int
    first: int
    stop: int
    low: int
    high: int


class Made(NamedTuple):
    """A chunk that is ready. With rows but no block, it is left in its mapped file."""

    origin: Origin
    rows: int
    weight: int
    block: Block | None
    schema: bytes | None
    skipped: list[ReadError]


class Raw(NamedTuple):
    """A chunk as it was read, for any worker to finish."""

    origin: Origin
    stretch: tuple[int, int]
    block: Block
    form: bytes | tuple[int, int | None, Any]  # a schema, or a frame's size, line and context
    skipped: list[ReadError]


class Answer(NamedTuple):
    chunks: list[Made | Raw | Failure]
    ended: bool


class _Piece(NamedTuple):
    origin: Origin
    stretch: tuple[int, int]
    content: Frame | list[pa.RecordBatch]
    skipped: list[ReadError]


class _Lane:
    """A split that stays open between tasks."""

    def __init__(self, scan: Scan, split: Split, first: int) -> None:
        self.next = first
        self.offset = 0 if isinstance(scan.reader, FramedReader) and not first else -1
        self.chunks: Iterator[Any] | None = _chunks(scan, split, first)

    def close(self) -> None:
        self.chunks = None


def _chunks(scan: Scan, split: Split, first: int) -> Iterator[Any]:
    yield from scan.chunks(split, first)


@dataclass
class ReadTask:
    feed: int
    epoch: int
    requests: list[Request]
    share_decoding: bool = False  # too few splits are open to keep all workers busy
    eager: bool = False
    schema: bytes | None = None  # a pipe's, once it is known

    def run(self, bench: Workbench) -> tuple[list[Answer], bytes | None]:
        fetched: Any = (self._fetch(bench, request, watched=True) for request in self.requests)
        if bench.job.feeds[self.feed].is_remote and len(self.requests) > 1:
            fetched = self._fetch_together(bench)
        answers = [
            self._answer(bench, request, pieces)
            for request, pieces in zip(self.requests, fetched, strict=True)
        ]
        return answers, self.schema

    def _fetch_together(self, bench: Workbench) -> Iterator[Iterator[_Piece | Failure | None]]:
        """Many splits wait for a remote store at once. One split's requests stay in order."""
        bench.enter(READ, (self.feed, self.requests[0].split, self.requests[0].first, -1))
        with ThreadPoolExecutor(_REMOTE_READS) as threads:
            for pieces in threads.map(lambda r: list(self._fetch(bench, r, False)), self.requests):
                yield iter(pieces)

    def _answer(
        self, bench: Workbench, request: Request, pieces: Iterator[_Piece | Failure | None]
    ) -> Answer:
        chunks: list[Made | Raw | Failure] = []
        try:
            for piece in pieces:
                if piece is None:
                    return Answer(chunks, True)
                if isinstance(piece, Failure):
                    return Answer([*chunks, piece], True)
                chunks.append(self._store(bench, request, piece))
        except Exception as error:
            return Answer([*chunks, Failure(error)], True)
        return Answer(chunks, False)

    def _store(self, bench: Workbench, request: Request, piece: _Piece) -> Made | Raw:
        feed = bench.job.feeds[self.feed]
        content = piece.content
        if feed.scan.schema is None and self.schema is None and content:
            first = content if isinstance(content, Frame) else content[0]
            self.schema = blocks.form_of(_pipe_schema(bench, self.feed, first)).key
        size, single = feed.table.shape(request.split)
        worth_sharing = isinstance(content, Frame) or (feed.steps and content)
        large = feed.has_pipe or (not single and size > 2 * feed.table.chunk_bytes)
        if self.share_decoding and worth_sharing and large:
            return _store_raw(bench, piece)
        return _finish(bench, self.epoch, piece, self.schema)

    def _fetch(
        self, bench: Workbench, request: Request, watched: bool
    ) -> Iterator[_Piece | Failure | None]:
        """The request's chunks as read, then None if the split has ended."""
        try:
            yield from self.pieces(bench, request, watched)
        except Exception as error:
            yield Failure(error)

    def pieces(
        self, bench: Workbench, request: Request, watched: bool = True
    ) -> Iterator[_Piece | None]:
        feed = bench.job.feeds[self.feed]
        scan, split = feed.scan, feed.table[request.split]
        skip = scan.source.skip_errors
        if split.divisible:
            offset = split.start if isinstance(scan.reader, FramedReader) else -1
            origin = self.feed, request.split, 0, offset
            if watched:
                bench.enter(READ, origin)
            batches: list[pa.RecordBatch] = []
            with skipping(skip) as skipped:
                batches.extend(scan.read(split))
            yield _Piece(origin, (request.low, request.high), batches, skipped)
            yield None
            return
        lane = bench.lanes.get(request.lane)
        if lane is None:
            lane = _Lane(scan, replace(split, eager=self.eager), request.first)
            bench.lanes[request.lane] = lane
        size = 1 << 62 if split.file.is_pipe else split.size
        while lane.chunks is not None and lane.next < request.stop:
            if watched:
                bench.enter(READ, (self.feed, request.split, lane.next, lane.offset))
            chunks, lane.chunks, chunk = lane.chunks, None, None  # an error leaves it ended
            with skipping(skip) as skipped:
                chunk = next(chunks, None)
            lane.chunks = None if chunk is None else chunks
            start = chunk.offset if isinstance(chunk, Frame) else -1
            origin = self.feed, request.split, lane.next, start
            stretch = kept(lane.next, request.low, request.high, size, split.chunk_bytes)
            lane.next += 1
            if isinstance(chunk, Frame):
                lane.offset = start + len(chunk.data)
            if stretch and chunk is not None:
                yield _Piece(
                    origin, stretch, chunk if isinstance(chunk, Frame) else [chunk], skipped
                )
            elif skipped:
                yield _Piece(origin, _WHOLE, [], skipped)
        if lane.chunks is None:
            yield None


@dataclass
class DecodeTask:
    epoch: int
    chunks: list[Raw]
    schema: bytes | None

    def run(self, bench: Workbench) -> list[Made | Failure]:
        return [self._decode(bench, raw) for raw in self.chunks]

    def _decode(self, bench: Workbench, raw: Raw) -> Made | Failure:
        bench.enter(READ, raw.origin)
        feed, split, _, offset = raw.origin
        data = bench.chunks.view(raw.block)
        content: Frame | list[pa.RecordBatch]
        if isinstance(raw.form, bytes):
            content = [blocks.as_batch(blocks.source_in(data), blocks.form_named(raw.form).schema)]
        else:
            size, line, context = raw.form
            file = bench.job.feeds[feed].table[split].file
            content = Frame(file, offset, data[:size], line, context)
        try:
            piece = _Piece(raw.origin, raw.stretch, content, list(raw.skipped))
            return _finish(bench, self.epoch, piece, self.schema)
        except Exception as error:
            return Failure(error)


def _pipe_schema(bench: Workbench, feed: int, first: Frame | pa.RecordBatch) -> pa.Schema:
    """Inferred once, as the next task may have been sent before this one's answer came."""
    return bench.cached(("pipe", feed), lambda: bench.job.feeds[feed].scan.infer(first))


def _store_raw(bench: Workbench, piece: _Piece) -> Raw:
    content = piece.content
    if isinstance(content, Frame):
        block, data = bench.chunks.take(len(content.data))
        np.copyto(data[: len(content.data)], content.data)
        details = len(content.data), content.line, content.context
        return Raw(piece.origin, piece.stretch, block, details, piece.skipped)
    form = blocks.form_of(content[0].schema)
    block, _ = blocks.write(blocks.plan_copy(content, form), bench.chunks)
    return Raw(piece.origin, piece.stretch, block, form.key, piece.skipped)


def _rows(
    bench: Workbench, epoch: int, piece: _Piece, pipe_schema: bytes | None
) -> list[pa.RecordBatch]:
    """A chunk's rows: decoded, and through the steps."""
    number, index, chunk, _ = piece.origin
    feed = bench.job.feeds[number]
    scan, split = feed.scan, feed.table[index]
    if pipe_schema is not None:
        scan = replace(scan, schema=blocks.form_named(pipe_schema).schema)
    batches: list[pa.RecordBatch] = []
    if split.divisible:
        batches = list(piece.content)  # type: ignore[arg-type]
    else:
        with skipping(scan.source.skip_errors) as skipped:
            content = [piece.content] if isinstance(piece.content, Frame) else piece.content
            batches.extend(scan.decode(part, split) for part in content)
        piece.skipped.extend(skipped)
    batches = [batch for batch in batches if len(batch)]
    if feed.steps and batches:
        bench.enter(MAP, piece.origin)
        batch = batches[0] if len(batches) == 1 else blocks.joined(batches, batches[0].schema)
        batch = feed.apply_steps(batch, bench.job.chunk_seed(number, epoch, index, chunk))
        batches = [batch] if len(batch) else []
        bench.enter(READ, piece.origin)
    return batches


def _finish(bench: Workbench, epoch: int, piece: _Piece, pipe_schema: bytes | None) -> Made:
    job = bench.job
    number, index, chunk, _ = piece.origin
    batches = _rows(bench, epoch, piece, pipe_schema)
    total = sum(map(len, batches))
    start, stop = row_range(total, piece.stretch)
    if start == stop:
        return Made(piece.origin, 0, 0, None, None, piece.skipped)
    form, feed = blocks.form_of(batches[0].schema), job.feeds[number]
    if not (job.shuffle or feed.steps or piece.skipped) and stop - start == total:
        split = feed.table[index]
        if split.mapped:
            return Made(piece.origin, total, split.size, None, form.key, [])

    stored = [job.as_stored(batch) for batch in batches]
    sources = [blocks.export(batch) for batch in stored]
    rows = blocks.all_rows(sources)
    if job.shuffle:
        rows.shuffle(job.chunk_seed(number, epoch, index, chunk) ^ 1, 0)
    if stop - start < total:
        rows.keep(start, stop)
    gather = Gather(bench.stored_form(form.key).layout, sources, rows)
    weight = gather.weight
    if job.shuffle and (stored[0] is not batches[0] or stop - start < total):
        # Windows are cut by weight, and their order must not depend on the tensors asked for.
        weight = blocks.plan_copy(batches, form).weight * (stop - start) // total
    block, _ = blocks.write(gather, bench.chunks)
    return Made(
        piece.origin, stop - start, max(weight, stop - start), block, form.key, piece.skipped
    )
