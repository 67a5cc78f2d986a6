"""The training process's holds on the blocks that workers have filled."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from ringfeed_readers.errors import ReadError

from ..order.batches.batchers import Cuts
from .array_blocks import Field
from .ring import Arena, Block, RingBlock, Segment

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


class BatchBlock(NamedTuple):
    """A block of one batch or of several. In the training process, `block` is its lease."""

    block: Any
    content: bytes | dict[str, Field]  # a schema, or tensors
    cuts: Cuts  # its batches, by their rows among those of their group
    first_row: int | None  # of the group, at the block's start. None for one batch as it is
    skeleton: bytes | None = None  # of one batch that is more than a dict of tensors
    skipped: Sequence[tuple[int, ReadError]] = ()  # each row that one batch lacks, and why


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
