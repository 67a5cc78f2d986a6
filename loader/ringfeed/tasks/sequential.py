"""Reading chunks one by one, with no shuffle and no ring: for previews, counts and streams."""

import warnings
from collections.abc import Generator
from contextlib import closing, nullcontext
from itertools import count
from typing import NamedTuple

import pyarrow as pa

from ringfeed_readers.errors import ReadError
from ringfeed_readers.reader import Frame

from ..job import Feed, Job
from ..memory.arrow_blocks import form_of
from ..memory.ring import Heap
from ..order.splits import UNIT
from ..steps.functions import generators_kept
from .context import Workbench
from .read import ReadTask, Request, _pipe_schema, _rows

LANE = -1  # a loader's scheduler, which may share the worker, numbers its lanes from 0
_WARNINGS = 10


class Chunk(NamedTuple):
    batches: list[pa.RecordBatch]
    skipped: list[ReadError]


def read_chunk(
    bench: Workbench, epoch: int, split: int, number: int, *, decode: bool = True
) -> tuple[Chunk | None, bool]:
    """A chunk of the first source, as a loader would get it, and whether its split has ended.

    The split stays open for the next chunk, until one with number 0 is read.
    """
    if not number:
        bench.close_lane(LANE)
    request = Request(LANE, split, number, number + 1, 0, UNIT)
    chunk, ended, schema = None, False, None
    for piece in ReadTask(0, epoch, [request]).pieces(bench, request):
        if piece is None:
            ended = True
        elif decode:
            if bench.job.feeds[0].scan.schema is None and (content := piece.content):
                first = content if isinstance(content, Frame) else content[0]
                schema = form_of(_pipe_schema(bench, 0, first)).key
            chunk = Chunk(_rows(bench, epoch, piece, schema), piece.skipped)
    return chunk, ended


def chunks_in_order(feed: Feed) -> Generator[Chunk, None, None]:
    """A source's delivered columns as an unshuffled first epoch has them, read in this process."""
    job = Job((feed,), hidden=feed.hidden)
    bench = Workbench(job, Heap(), Heap())
    try:
        for split in range(len(feed.table)):
            for number in count():
                with generators_kept() if feed.steps else nullcontext():
                    chunk, ended = read_chunk(bench, 0, split, number)
                if chunk is not None:
                    yield Chunk([job.visible(batch) for batch in chunk.batches], chunk.skipped)
                if ended:
                    break
    finally:
        bench.close_lane(LANE)


def batches_in_order(feed: Feed) -> Generator[pa.RecordBatch, None, None]:
    """Those chunks' rows, with damage warned of and limited as in a loader's pass."""
    errors = 0
    with closing(chunks_in_order(feed)) as chunks:
        for batches, skipped in chunks:
            for error in skipped:
                if (errors := errors + 1) > feed.max_errors:
                    remedy = f"That is more than max_errors={feed.max_errors} in one pass."
                    raise ReadError(error.file, error.cause, error.offset, error.line, remedy)
                if errors <= _WARNINGS:
                    warnings.warn(f"Skipped {error}", stacklevel=2)
            yield from batches
