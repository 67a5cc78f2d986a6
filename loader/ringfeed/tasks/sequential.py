"""Reading a source's chunks one by one, in this process, with no scheduler and no ring."""

import warnings
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from typing import NamedTuple

import pyarrow as pa

from ringfeed_readers.errors import ReadError

from ..job import Feed, Job
from ..order.shares import Counts
from ..steps.functions import generators_kept
from .chunks import OpenSplit, SkipBudget, inferred_schema, rows_of
from .context import TaskContext
from .read import REMOTE_READS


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
