"""Putting Arrow batches into blocks, and viewing them there."""

import pickle
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cloudpickle
import pyarrow as pa

from ringfeed_readers.indexed import Indices
from ringfeed_readers.memory import Bytes

from .._gather import CArray, Gather, Layout, Rows, unpack
from .ring import Allocator, Block, Heap


class WireSchema(NamedTuple):
    """A schema, the bytes that stand for it in messages, and its layout for the gather."""

    key: bytes
    schema: pa.Schema
    layout: Layout


_recent: deque[WireSchema] = deque(maxlen=8)


def wire_schema(schema: pa.Schema) -> WireSchema:
    """Comparing schemas is far cheaper than hashing or pickling them."""
    for wire in tuple(_recent):
        if wire.schema.equals(schema, check_metadata=True):
            return wire
    wire = WireSchema(cloudpickle.dumps(schema), schema, Layout(schema.__arrow_c_schema__()))
    _recent.appendleft(wire)
    return wire


@lru_cache(maxsize=32)
def schema_from_key(key: bytes) -> WireSchema:
    schema = pickle.loads(key)
    return WireSchema(key, schema, Layout(schema.__arrow_c_schema__()))


def export(batch: pa.RecordBatch) -> CArray:
    """A batch as a source for the gather."""
    array = CArray()
    batch._export_to_c(array.address)
    return array


def source_in(data: Bytes) -> CArray:
    """The batch in a block, as a source for the gather."""
    return unpack(data, data.ctypes.data, len(data))


def as_batch(array: CArray, schema: pa.Schema) -> pa.RecordBatch:
    """Hand an array over to pyarrow, with no copy."""
    return pa.RecordBatch._import_from_c(array.address, schema)


def all_rows(sources: Sequence[CArray]) -> Rows:
    rows = Rows()
    for index, source in enumerate(sources):
        rows.add(index, 0, source.rows)
    return rows


def write(gather: Gather, ring: Allocator) -> tuple[Block, Bytes]:
    """Carry a gather out into a new block."""
    block, data = ring.take(gather.size)
    gather.write(data)
    return block, data


def plan_copy(batches: Sequence[pa.RecordBatch], wire: WireSchema) -> Gather:
    """A gather of all the rows of some batches."""
    sources = [export(batch) for batch in batches]
    return Gather(wire.layout, sources, all_rows(sources))


def copied(gather: Gather, schema: pa.Schema) -> pa.RecordBatch:
    """Carry a gather out into private memory."""
    _, data = write(gather, Heap())
    return as_batch(source_in(data), schema)


def rows_at(batch: pa.RecordBatch, numbers: Indices) -> pa.RecordBatch:
    """The rows with these increasing numbers. Any Arrow type will do."""
    if len(numbers) == len(batch):
        return batch
    rows = Rows()
    rows.add_each(0, numbers)
    return copied(Gather(wire_schema(batch.schema).layout, [export(batch)], rows), batch.schema)


def joined(batches: Sequence[pa.RecordBatch], schema: pa.Schema) -> pa.RecordBatch:
    """A compact copy of some batches as one, in private memory. Any Arrow type will do."""
    return copied(plan_copy(batches, wire_schema(schema)), schema)
