"""A source's first rows, for which its steps run on as few rows as they can.

A step sees only the start of a chunk. So one that draws, or that looks at other rows, may give
other values than it does in a pass.
"""

import math
import time
from collections.abc import Generator
from dataclasses import replace
from functools import partial

import pyarrow as pa

from ringfeed_readers.errors import ReadError

from ..engine.read import chunks_of, read_again
from ..job import Job
from ..runtime.functions import generators_kept
from ..source import Source
from ..workers.tasks import TaskContext

_GROWTH = 4


def first_rows(
    source: Source, wanted: int, deadline: float = math.inf
) -> Generator[tuple[pa.RecordBatch | None, list[ReadError]], None, None]:
    """Each chunk's rows, with their control columns, and its damage, until there are `wanted`.

    After `deadline`, a time of `time.monotonic`, the steps are given no more of a chunk.
    """
    job = Job.in_file_order(replace(source, steps=()))
    context = TaskContext(job)
    for split in range(len(job.table)):
        for chunk, batches in chunks_of(context, split):
            seed = job.rules.chunk_seed(0, 0, split, chunk.origin.chunk)
            if chunk.skipped or not batches:
                yield None, chunk.skipped
            for number, batch in enumerate(batches):
                reread = partial(read_again, job, 0, chunk, first=number)
                given = wanted + 1  # a further row shows that the last one is whole, as in a pack
                while True:
                    start, path, skipped = batch[:given], job.table.path(split), list[ReadError]()
                    with generators_kept():
                        rows = source.apply_steps(start, seed, path, skipped, reread, shuffle=False)
                    if len(rows) > wanted or given >= len(batch) or time.monotonic() > deadline:
                        break
                    given *= _GROWTH
                yield rows[:wanted] if len(rows) else None, skipped
                if (wanted := wanted - len(rows)) <= 0:
                    return
