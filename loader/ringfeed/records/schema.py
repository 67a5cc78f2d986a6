"""Trying a source's steps on its first rows, to find their schemas and sizes."""

from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from ringfeed_readers.errors import ReadError, Unavailable
from ringfeed_readers.reader import Frame

from ..job import Feed, Job
from ..memory.arrow_blocks import joined, plan_copy, wire_schema
from ..order.rules import SPLITTING, RowSizes
from ..steps.filter import Filter
from ..steps.functions import generators_kept
from ..steps.map import Map, widest
from ..tasks.chunks import OpenSplit, rows_of
from ..tasks.context import TaskContext
from ..tasks.sequential import chunks_in_order

_SAMPLE_ROWS = 1024
_SAMPLE_CHUNKS = 64
_SAMPLE_BYTES = 64 << 10


class Settled(NamedTuple):
    feed: Feed  # with each map's schema set
    schema: pa.Schema | None  # after its steps. A pipe's may stay unknown


def settle(feed: Feed) -> Settled:
    if not feed.steps:
        return Settled(feed, feed.scan.schema)
    rows = feed.steps[0].facts.call_rows
    schema, done = feed.scan.schema, replace(feed, steps=())
    done = done.split_by(replace(SPLITTING, row_multiple=rows or 1))
    if not (feed.rowwise or feed.has_pipe or feed.row_sizes):
        done = replace(done, row_sizes=_row_sizes(done))
    for step in feed.steps:
        if isinstance(step, Map):
            if step.schema is None and not feed.has_pipe:
                step = _tried(step, done, schema)
            schema = step.schema_after(schema)
        elif schema is not None and (step.rowwise or not isinstance(step, Filter)):
            schema = step(joined([], schema), 0).schema
        done = replace(done, steps=(*done.steps, step))
    return Settled(done, schema)


def _row_sizes(feed: Feed) -> RowSizes | None:
    """From the first rows. None if there are none, or if they are damaged."""
    job = Job.in_file_order(feed, chunk_bytes=_SAMPLE_BYTES)
    context, rows, stored, decoded = TaskContext(job), 0, 0, 0
    try:
        for number in range(min(len(job.table), _SAMPLE_CHUNKS)):
            if (chunk := OpenSplit(job, 0, number).read()) is None:
                continue
            batches = rows_of(context, 0, chunk, None)
            size, is_one_chunk = job.table.shape(number)
            weight = sum(map(_weight, batches))
            if isinstance(chunk.content, Frame):
                size = len(chunk.content.data)
            elif not is_one_chunk:
                size = weight
            rows, stored, decoded = rows + sum(map(len, batches)), stored + size, decoded + weight
            if rows and 2 * stored >= _SAMPLE_BYTES:
                break
    except Unavailable:
        raise
    except ReadError:
        pass  # it is raised when its turn comes
    return RowSizes(max(stored / rows, 1), decoded / rows) if rows else None


def _tried(step: Map, before: Feed, given: pa.Schema) -> Map:
    """On the first chunk, and on more only while a column has shown no values."""
    schemas, taken, made = [], 0, 0
    with generators_kept(), closing(chunks_in_order(replace(before, hidden=frozenset()))) as read:
        chunks = (batch for chunk in read for batch in chunk.batches)
        for chunk in islice(chunks, _SAMPLE_CHUNKS):
            sample = chunk[: step.batch_size or _SAMPLE_ROWS]
            output = step.output(sample, 0)
            if len(output):
                taken, made = taken + _weight(sample), made + _weight(output)
                schemas.append(output.schema)
                if not any(map(_has_null_type, widest(schemas).types)):
                    break
        schema = widest(schemas) if schemas else step.output(joined([], given), 0).schema
    return replace(step, schema=schema, growth=made / taken if taken else None)


def _weight(batch: pa.RecordBatch) -> int:
    """Its rows' bytes, however its buffers are laid out."""
    return plan_copy([batch], wire_schema(batch.schema)).weight


def _has_null_type(kind: pa.DataType) -> bool:
    members = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_null(kind) or any(map(_has_null_type, members))
