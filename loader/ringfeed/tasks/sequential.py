"""Reading a source's chunks one by one, in this process: for previews, `head` and streams."""

import warnings
from collections.abc import Generator
from contextlib import closing, nullcontext
from typing import NamedTuple

import pyarrow as pa

from ringfeed_readers.errors import ReadError

from ..job import Feed, Job
from ..steps.functions import generators_kept
from .chunks import OpenSplit, SkipBudget, inferred_schema, rows_of
from .context import TaskContext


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
