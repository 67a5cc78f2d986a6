"""Shared memory: workers take blocks from their rings, and the training process leases them.

All rings of a pool lie in one sparse file, each in a region of its own. A ring grows by segments,
so it never has to wait for room, and each process maps a segment when it first meets it.
"""

import mmap
import os
from bisect import bisect
from collections import deque
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from ringfeed_readers.memory import Bytes, allocate

from ..system import linux

# The segment's place in the file and its size, then the block's place in it and its size.
# A plain tuple, because thousands are pickled each second.
RingBlock: TypeAlias = tuple[int, int, int, int]
Block: TypeAlias = RingBlock | Bytes  # in-process, the bytes themselves

REGION_BYTES = 1 << 40
MAX_RINGS = 1 << 16
SEGMENT_BYTES = 32 << 20
ALIGNMENT = 64


class Arena:
    """One process's mappings of the file. Views keep their mapping alive after `close`."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = linux.memory_file(REGION_BYTES * MAX_RINGS) if fd is None else fd
        self._segments: dict[int, tuple[Bytes, int]] = {}

    def segment(self, place: int, size: int) -> tuple[Bytes, int]:
        """A segment's bytes and address."""
        if place not in self._segments:
            data = np.frombuffer(mmap.mmap(self.fd, size, offset=place), np.uint8)
            self._segments[place] = data, data.ctypes.data
        return self._segments[place]

    def has(self, place: int) -> bool:
        return place in self._segments

    def view(self, block: Block) -> Bytes:
        """A block's bytes. Nothing keeps the block from being reused."""
        assert isinstance(block, tuple)
        place, length, start, size = block
        return self.segment(place, length)[0][start : start + size]

    def give_back(self, block: RingBlock) -> None:
        """Free the pages of a block whose ring is gone."""
        linux.give_back(self.fd, block[0] + block[2], block[0] + block[2] + block[3])

    def give_back_between(self, start: int, stop: int, keep: Iterable[RingBlock]) -> None:
        """Free the pages of a part of the file, but for those of some blocks."""
        for place, _, offset, size in sorted(b for b in keep if start <= b[0] < stop):
            linux.give_back(self.fd, start, place + offset)
            start = place + offset + size
        linux.give_back(self.fd, start, stop)

    def forget(self, start: int, stop: int) -> None:
        """Unmap the segments in a part of the file, each as soon as it has no views."""
        self._segments = {at: s for at, s in self._segments.items() if not start <= at < stop}

    def close(self) -> None:
        self._segments.clear()
        os.close(self.fd)


class Ring:
    """A worker's allocator. It steps over held blocks, and favours pages that are already warm."""

    def __init__(self, arena: Arena, number: int, segment_bytes: int = SEGMENT_BYTES) -> None:
        self._arena, self._segment_bytes = arena, segment_bytes
        self._end = number * REGION_BYTES
        self._gaps: list[RingBlock] = []  # free blocks, sorted

    def take(self, size: int) -> tuple[Block, Bytes]:
        """A block of at least `size` bytes, and its bytes."""
        size = max(ALIGNMENT, size + -size % ALIGNMENT)
        index = next((i for i, gap in enumerate(self._gaps) if gap[3] >= size), None)
        if index is None:
            length = max(self._segment_bytes, 1 << (size - 1).bit_length())
            index = len(self._gaps)
            self._gaps.append((self._end, length, 0, length))
            self._end += length
        place, length, start, room = self._gaps[index]
        self._gaps[index : index + 1] = [(place, length, start + size, room - size)][: room > size]
        block = place, length, start, size
        return block, self._arena.view(block)

    def free(self, block: Block) -> None:
        """Give a block back, joining it to the gaps beside it."""
        assert isinstance(block, tuple)
        place, length, start, size = block
        gaps = self._gaps
        low = high = bisect(gaps, block)
        if high < len(gaps) and gaps[high][:3] == (place, length, start + size):
            size += gaps[high][3]
            high += 1
        if low and gaps[low - 1][0] == place and sum(gaps[low - 1][2:]) == start:
            low -= 1
            start, size = gaps[low][2], gaps[low][3] + size
        gaps[low:high] = [(place, length, start, size)]

    def shrink(self, block: Block, size: int) -> Block:
        """A block's first `size` bytes, an aligned number. The rest are given back."""
        assert isinstance(block, tuple)
        place, length, start, room = block
        if size < room:
            self.free((place, length, start + size, room - size))
        return place, length, start, size

    def view(self, block: Block) -> Bytes:
        """The bytes of a block from any ring."""
        return self._arena.view(block)


class Heap:
    """Stands in for a ring where no other process is to see the blocks."""

    def take(self, size: int) -> tuple[Block, Bytes]:
        data = allocate(size)
        return data, data

    def free(self, block: Block) -> None:
        """The garbage collector does it."""

    def view(self, block: Block) -> Bytes:
        assert not isinstance(block, tuple)
        return block


def ring_of(block: RingBlock) -> int:
    """The number of the ring that a block came from."""
    return block[0] // REGION_BYTES


class Lease:
    """Keeps a block from being reused. Every view of the block refers to its lease."""

    __slots__ = ("_data", "_returned", "address", "block", "size")

    def __init__(
        self, block: Block, data: Bytes, address: int, size: int, returned: deque[Any] | None
    ) -> None:
        self.block, self.address, self.size = block, address, size
        self._data, self._returned = data, returned  # `data` keeps the memory mapped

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
    """The training process's account of the blocks that it holds."""

    _LENT_BYTES = 128 << 20
    _LENT_BLOCKS = 8

    def __init__(self, arena: Arena | None) -> None:
        self.arena = arena
        self.held_bytes = 0
        self._held: set[RingBlock] = set()
        self._lent: set[RingBlock] = set()
        self._lent_bytes = 0
        self._returned: deque[RingBlock] = deque()

    def lease(self, block: Block) -> Lease:
        """Take over a block that a task has filled."""
        if not isinstance(block, tuple):
            return Lease(block, block, block.ctypes.data, len(block), None)
        assert self.arena is not None
        data, address = self.arena.segment(block[0], block[1])
        self._held.add(block)
        self.held_bytes += block[3]
        return Lease(block, data, address + block[2], block[3], self._returned)

    def lend(self, lease: Lease) -> bool:
        """Whether the user may have views of a block. One who keeps many gets copies instead."""
        block = lease.block
        if not isinstance(block, tuple) or block in self._lent:
            return True
        if self._lent_bytes > self._LENT_BYTES and len(self._lent) > self._LENT_BLOCKS:
            return False
        self._lent.add(block)
        self._lent_bytes += block[3]
        return True

    def collect(self) -> list[RingBlock]:
        """The blocks whose last view has gone since the last call."""
        blocks = [self._returned.popleft() for _ in range(len(self._returned))]
        for block in blocks:
            self._held.discard(block)
            self.held_bytes -= block[3]
            if block in self._lent:
                self._lent.remove(block)
                self._lent_bytes -= block[3]
        return blocks

    def retire(self, start: int, stop: int) -> None:
        """Free a dead worker's rings, but for the blocks that are held."""
        assert self.arena is not None
        self.arena.give_back_between(start, stop, self._held)
        self.arena.forget(start, stop)

    def close(self) -> None:
        """Free all but the user's batches. One view, or a fork, would keep the whole file."""
        assert self.arena is not None
        self.collect()
        self.arena.give_back_between(0, REGION_BYTES * MAX_RINGS, self._lent)
        self.arena.close()
