"""Finding the schema that a source has after its steps."""

from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from ..job import Feed
from ..memory.arrow_blocks import joined
from ..steps.filter import Filter
from ..steps.functions import generators_kept
from ..steps.map import Map, widest
from ..tasks.sequential import chunks_in_order

_SAMPLE_ROWS = 1024
_SAMPLE_CHUNKS = 64


class Settled(NamedTuple):
    feed: Feed  # with each map's schema set
    schema: pa.Schema | None  # after its steps. A pipe's may stay unknown


def settle(feed: Feed) -> Settled:
    schema, done = feed.scan.schema, replace(feed, steps=())
    for step in feed.steps:
        if isinstance(step, Map):
            if step.schema is None and not feed.has_pipe:
                step = replace(step, schema=_output_schema(step, done, schema))
            schema = step.schema
        elif schema is not None and (step.rowwise or not isinstance(step, Filter)):
            schema = step(joined([], schema), 0).schema
        done = replace(done, steps=(*done.steps, step))
    return Settled(done if feed.steps else feed, schema)


def _output_schema(step: Map, before: Feed, given: pa.Schema) -> pa.Schema:
    """From the first chunk, and from more only while a column has shown no values."""
    schemas = []
    with generators_kept(), closing(chunks_in_order(replace(before, hidden=frozenset()))) as read:
        chunks = (batch for chunk in read for batch in chunk.batches)
        for chunk in islice(chunks, _SAMPLE_CHUNKS):
            output = step(chunk[: step.batch_size or _SAMPLE_ROWS], 0)
            if len(output):
                schemas.append(output.schema)
                if not any(map(_has_null_type, widest(schemas).types)):
                    break
        return widest(schemas) if schemas else step(joined([], given), 0).schema


def _has_null_type(kind: pa.DataType) -> bool:
    members = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_null(kind) or any(map(_has_null_type, members))
