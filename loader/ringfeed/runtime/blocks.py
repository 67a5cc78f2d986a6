"""Blocks: copying Arrow batches into them, and the training process's leases on them."""

import os
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakSet

import cloudpickle
import pyarrow as pa

from ringfeed_readers.memory import Bytes, Indices

from .._gather import CArray, Gather, Layout, Rows, unpack, write_around
from . import system
from .ring import Allocator, Arena, Block, Heap, RingBlock, Segment

# A user who keeps views of more than both of these is given copies.
_LENT_BYTES = 128 << 20
_LENT_BLOCKS = 8


class WireSchema(NamedTuple):
    """A schema, the bytes that stand for it in messages, and its layout for the gather."""

    key: bytes
    schema: pa.Schema
    layout: Layout


_recent: deque[WireSchema] = deque(maxlen=8)


def wire_schema(schema: pa.Schema) -> WireSchema:
    """Return a schema with its key and its layout."""
    # Comparing schemas is far cheaper than hashing or pickling them.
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
    """Make a batch a source for the gather."""
    array = CArray()
    batch._export_to_c(array.address)
    return array


def source_in(data: Bytes) -> CArray:
    """Open the batch in a block as a source for the gather."""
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
    """Plan a gather of all the rows of some batches."""
    sources = [export(batch) for batch in batches]
    return Gather(wire.layout, sources, all_rows(sources))


def weight_of(batches: Sequence[pa.RecordBatch], wire: WireSchema) -> int:
    """The bytes of some batches' values. Numbers alone need no plan to tell that."""
    row_bytes = _row_bytes(wire.key)
    return row_bytes * sum(map(len, batches)) if row_bytes else plan_copy(batches, wire).weight


@lru_cache(maxsize=32)
def _row_bytes(key: bytes) -> int:
    widths = list(map(known_width, schema_from_key(key).schema.types))
    return sum(widths) if all(widths) else 0


def known_width(type: pa.DataType) -> int:
    """The bytes of each value, for a number or a time. Any other type gives 0."""
    is_number = pa.types.is_integer(type) or pa.types.is_floating(type)
    return type.byte_width if is_number or pa.types.is_temporal(type) else 0


def copied(gather: Gather, schema: pa.Schema) -> pa.RecordBatch:
    """Carry a gather out into private memory."""
    _, data = write(gather, Heap())
    return as_batch(source_in(data), schema)


def rows_at(batch: pa.RecordBatch, numbers: Indices) -> pa.RecordBatch:
    """Select the rows with these increasing numbers. Unlike Arrow's `take`, it takes any type."""
    if len(numbers) == len(batch):
        return batch
    rows = Rows()
    rows.add_each(0, numbers)
    return copied(Gather(wire_schema(batch.schema).layout, [export(batch)], rows), batch.schema)


def joined(batches: Sequence[pa.RecordBatch], schema: pa.Schema) -> pa.RecordBatch:
    """Copy batches of any Arrow types into one compact batch, in private memory."""
    return copied(plan_copy(batches, wire_schema(schema)), schema)


class ChunkRoom:
    """Lends a reader a block to decode a chunk into, which then needs no copy."""

    def __init__(self, allocator: Allocator, layout: Layout) -> None:
        self._allocator, self._header_size = allocator, layout.header_size
        self._lent: Block | None = None

    def __call__(self, size: int) -> Bytes | None:
        if self._lent is not None:
            return None
        self._lent, data = self._allocator.take(self._header_size + size)
        return data[self._header_size :]

    def keep(self, layout: Layout, batch: CArray) -> Block | None:
        """Take the block for good, if all of the batch lies in it."""
        if self._lent is None:
            return None
        if not (size := write_around(layout, batch, self._allocator.view(self._lent))):
            return None
        block, self._lent = self._allocator.trim(self._lent, 0, size), None
        return block

    def take_back(self) -> None:
        """Call this once the chunk is no longer used."""
        if self._lent is not None:
            self._allocator.free(self._lent)
        self._lent = None


_ledgers: WeakSet["Ledger"] = WeakSet()
_newest_forks: dict[int, "_Fork"] = {}  # by the thread that is forking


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
        self._forks: list[tuple[_Fork, frozenset[RingBlock]]] = []  # with what was lent at each
        _ledgers.add(self)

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
        """Return the blocks whose last view has gone, in this process and in its forks."""
        blocks = [self._returned.popleft() for _ in range(len(self._returned))]
        with self._lending:
            if self._forks and blocks:
                self._forks = [(fork, lent) for fork, lent in self._forks if fork.is_alive()]
                seen = {block for _, lent in self._forks for block in lent.intersection(blocks)}
                self._returned += seen
                blocks = [block for block in blocks if block not in seen]
            for block in blocks:
                self._held.discard(block)
                self.held_bytes -= block.size
                if block in self._lent:
                    self._lent.remove(block)
                    self._lent_bytes -= block.size
        return blocks

    def retire(self, ring: int) -> None:
        """Free a dead worker's ring, except for the blocks that are held."""
        assert self.arena is not None
        self.arena.give_back_ring(ring, self._held)
        self.arena.forget(ring)

    def close(self) -> None:
        """Free the pages of all but the user's batches, as one view or a fork keeps a file open."""
        assert self.arena is not None
        self.collect()
        for ring in range(len(self.arena.files)):
            self.arena.give_back_ring(ring, self._lent)
        self.arena.close()


class _Fork:
    """Tells whether a fork lives, by a pipe that it holds open until it ends or runs a program."""

    def __init__(self) -> None:
        self._ours, self.theirs = os.pipe()
        weakref.finalize(self, os.close, self._ours)

    def is_alive(self) -> bool:
        return not system.wait_readable(self._ours, 0)


def _before_fork() -> None:
    """A fork sees every batch that the user holds, so those blocks must outlast it."""
    if lending := [ledger for ledger in _ledgers if ledger._lent]:
        fork = _newest_forks[threading.get_ident()] = _Fork()
        for ledger in lending:
            with ledger._lending:
                lent = frozenset(ledger._lent).difference(ledger._returned.copy())
                ledger._forks.append((fork, lent))


def _after_fork() -> None:
    if fork := _newest_forks.pop(threading.get_ident(), None):
        os.close(fork.theirs)


def _in_fork() -> None:
    """The pipes stay open, even after a fork of this fork."""
    _ledgers.clear()
    _newest_forks.clear()


if system.AVAILABLE:
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_fork)
