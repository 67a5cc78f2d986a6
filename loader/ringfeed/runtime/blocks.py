"""Putting Arrow batches into blocks, and viewing them there."""

import pickle
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import cloudpickle
import numpy as np
import pyarrow as pa

from ringfeed_readers.memory import Bytes, Indices

from .._gather import CArray, Gather, Layout, Rows, unpack
from .dtypes import BFloat16, Unwritten
from .ring import Allocator, Arena, Block, Heap, RingBlock, Segment, aligned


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


# Putting arrays into blocks, and viewing them there.
#
# The widest types come first. On a GPU a batch's tensors share one storage, and `torch.compile`
# compares their offsets in items: in any other order it takes them to overlap, and refuses a write.

BFLOAT16 = "bfloat16"


class ArrayField(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    place: int  # in its block


Field: TypeAlias = ArrayField | list[Any]  # strings travel in the message


def fields_within(arrays: Mapping[str, Any], data: Bytes) -> dict[str, Field] | None:
    """Where the arrays lie in a block, if they all do."""
    fields = dict[str, Field]()
    for name, array in arrays.items():
        if isinstance(array, list):
            fields[name] = array
            continue
        if isinstance(array, Unwritten) or (place := place_in(array, data)) is None:
            return None
        fields[name] = ArrayField(_dtype_name(array), array.shape, place)
    return fields


def place_in(array: np.ndarray[Any, Any], data: Bytes) -> int | None:
    place: int = array.ctypes.data - data.ctypes.data
    return place if array.flags.c_contiguous and 0 <= place <= len(data) - array.nbytes else None


def write_arrays(arrays: Mapping[str, Any], ring: Allocator) -> tuple[Block, dict[str, Field]]:
    """Copy arrays into one new block, and make the `Unwritten` ones there."""
    fields, size = plan_arrays(arrays)
    block, data = ring.take(size)
    fill_arrays(data, fields, arrays)
    return block, fields


def plan_arrays(
    arrays: Mapping[str, Any], earliest: Mapping[str, int] | None = None
) -> tuple[dict[str, Field], int]:
    """Where each array goes in a block, and the block's size. Some may have an `earliest` place."""
    fields: dict[str, Field] = dict(arrays)
    names = [name for name, array in arrays.items() if not isinstance(array, list)]
    size = 0
    for name in sorted(names, key=lambda name: -arrays[name].itemsize):
        array, place = arrays[name], max(size, (earliest or {}).get(name, 0))
        fields[name] = ArrayField(_dtype_name(array), array.shape, place)
        size = place + aligned(array.nbytes)
    return fields, size


def is_widest_first(arrays: Mapping[str, Any]) -> bool:
    """Of arrays that lie in one block."""
    placed = (array for array in arrays.values() if not isinstance(array, list) and array.size)
    widths = [array.itemsize for array in sorted(placed, key=lambda array: array.ctypes.data)]
    return widths == sorted(widths, reverse=True)


def fill_arrays(data: Bytes, fields: Mapping[str, Field], arrays: Mapping[str, Any]) -> None:
    for name, array in arrays.items():
        if isinstance(field := fields[name], list):
            continue
        if isinstance(array, Unwritten):
            array.write(data[field.place : field.place + array.nbytes])
        else:
            np.copyto(array_in(data, field), array)


def array_in(data: Bytes, field: ArrayField) -> np.ndarray[Any, Any]:
    """A view of one array of a block. NumPy has no bfloat16, so that comes as its bits."""
    dtype, shape, place = field
    return np.ndarray(shape, "u2" if dtype == BFLOAT16 else dtype, data, place)


def _dtype_name(array: np.ndarray[Any, Any] | Unwritten) -> str:
    if isinstance(array, Unwritten):
        return BFLOAT16 if array.number.name == BFLOAT16 else array.number.dtype.str
    return BFLOAT16 if isinstance(array, BFloat16) else array.dtype.str


# The training process's holds on the blocks that workers have filled.

_LENT_BYTES = 128 << 20
_LENT_BLOCKS = 8


class Lease:
    """Keeps a block from being reused. Every view of the block refers to its lease."""

    __slots__ = ("_returned", "address", "block", "segment", "size")

    def __init__(self, block: Block, segment: Segment, returned: deque[Any] | None) -> None:
        self.block, self.size, self._returned = block, block.size, returned
        self.segment = segment  # it keeps the memory mapped
        self.address = segment.address + (block.start if isinstance(block, RingBlock) else 0)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "typestr": "|u1",
            "shape": (self.size,),
            "data": (self.address, False),
        }

    def __del__(self) -> None:
        # This runs on any thread at any moment, so it only queues. A fork queues to its own copy.
        if self._returned is not None:
            self._returned.append(self.block)


class Ledger:
    """The account of the blocks that the training process holds. Any thread may use it."""

    def __init__(self, arena: Arena | None) -> None:
        self.arena = arena
        self.held_bytes = 0
        self._held: set[RingBlock] = set()
        self._lent: set[RingBlock] = set()
        self._lent_bytes = 0
        self._returned: deque[RingBlock] = deque()
        self._lending = threading.RLock()

    def lease(self, block: Block) -> Lease:
        """Take over a block that a task has filled."""
        if not isinstance(block, RingBlock):
            return Lease(block, Segment(block, block.ctypes.data), None)
        assert self.arena is not None
        self._held.add(block)
        self.held_bytes += block.size
        return Lease(block, self.arena.segment_of(block), self._returned)

    def lend(self, lease: Lease) -> bool:
        """Whether the user may have views of a block. One who keeps many gets copies instead."""
        block = lease.block
        with self._lending:
            if not isinstance(block, RingBlock) or block in self._lent:
                return True
            if self._lent_bytes > _LENT_BYTES and len(self._lent) > _LENT_BLOCKS:
                return False
            self._lent.add(block)
            self._lent_bytes += block.size
        return True

    def collect(self) -> list[RingBlock]:
        """The blocks whose last view has gone since the last call."""
        blocks = [self._returned.popleft() for _ in range(len(self._returned))]
        with self._lending:
            for block in blocks:
                self._held.discard(block)
                self.held_bytes -= block.size
                if block in self._lent:
                    self._lent.remove(block)
                    self._lent_bytes -= block.size
        return blocks

    def retire(self, ring: int) -> None:
        """Free a dead worker's ring, but for the blocks that are held."""
        assert self.arena is not None
        self.arena.give_back_ring(ring, self._held)
        self.arena.forget(ring)

    def close(self) -> None:
        """Free all but the user's batches. One view, or a fork, would keep a whole file."""
        assert self.arena is not None
        self.collect()
        for ring in range(len(self.arena.files)):
            self.arena.give_back_ring(ring, self._lent)
        self.arena.close()
