"""Shared memory: workers take blocks from their rings.

All rings of a pool lie in one sparse file, each in a region of its own. A ring grows by segments,
so it never has to wait for room, and each process maps a segment when it first meets it.
"""

import mmap
import os
from bisect import bisect
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from ringfeed_readers.memory import Bytes, allocate, ceil_div

from ..system import linux

REGION_BYTES = 1 << 40
MAX_RINGS = 1 << 16
SEGMENT_BYTES = 32 << 20
ALIGNMENT = 64
PAGE_BYTES = mmap.PAGESIZE


class RingBlock(NamedTuple):
    segment: int  # its place in the file
    segment_size: int
    start: int  # in the segment
    size: int

    @property
    def ring(self) -> int:
        return self.segment // REGION_BYTES

    @property
    def place(self) -> int:
        """In the file."""
        return self.segment + self.start

    def is_just_before(self, other: "RingBlock") -> bool:
        return self.segment == other.segment and self.start + self.size == other.start


Block: TypeAlias = RingBlock | Bytes  # in-process, the bytes themselves


class Segment(NamedTuple):
    data: Bytes
    address: int


class Arena:
    """One process's mappings of the file. Views keep their mapping alive after `close`."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = linux.memory_file(REGION_BYTES * MAX_RINGS) if fd is None else fd
        self._segments: dict[int, Segment] = {}

    def segment_of(self, block: RingBlock) -> Segment:
        if block.segment not in self._segments:
            mapping = mmap.mmap(self.fd, block.segment_size, offset=block.segment)
            data = np.frombuffer(mapping, np.uint8)
            self._segments[block.segment] = Segment(data, data.ctypes.data)
        return self._segments[block.segment]

    def is_mapped(self, segment: int) -> bool:
        return segment in self._segments

    def view(self, block: Block) -> Bytes:
        """A block's bytes. Nothing keeps the block from being reused."""
        assert isinstance(block, RingBlock)
        return self.segment_of(block).data[block.start : block.start + block.size]

    def give_back(self, block: RingBlock) -> None:
        """Free the whole pages within a block that nobody holds."""
        linux.give_back(self.fd, block.place, block.place + block.size)

    def give_back_between(self, start: int, stop: int, keep: Iterable[RingBlock]) -> None:
        """Free the pages of a part of the file, but for those of some blocks."""
        for block in sorted(block for block in keep if start <= block.segment < stop):
            linux.give_back(self.fd, start, block.place)
            start = block.place + block.size
        linux.give_back(self.fd, start, stop)

    def forget(self, start: int, stop: int) -> None:
        """Unmap the segments in a part of the file, each as soon as it has no views."""
        self._segments = {at: s for at, s in self._segments.items() if not start <= at < stop}

    def close(self) -> None:
        self._segments.clear()
        os.close(self.fd)


class Ring:
    """A worker's allocator. It steps over held blocks.

    It takes from its start and gives pages back from its end, so it favours pages that are warm.
    """

    def __init__(self, arena: Arena, number: int, segment_bytes: int = SEGMENT_BYTES) -> None:
        self._arena, self._segment_bytes = arena, segment_bytes
        self._end = number * REGION_BYTES
        self._gaps: list[RingBlock] = []  # free blocks, sorted
        self._resident: dict[int, bytearray] = {}  # by segment: 1 for each page that was taken
        self.spare_bytes = 0  # of those pages, and in no block
        self.largest_block = 0

    def take(self, size: int) -> tuple[Block, Bytes]:
        """A block of at least `size` bytes, and its bytes."""
        size = max(ALIGNMENT, aligned(size))
        index = next((i for i, gap in enumerate(self._gaps) if gap.size >= size), len(self._gaps))
        if index == len(self._gaps):
            self._grow(size)
        segment, segment_size, start, room = self._gaps[index]
        if room > size:
            self._gaps[index] = RingBlock(segment, segment_size, start + size, room - size)
        else:
            del self._gaps[index]
        block = RingBlock(segment, segment_size, start, size)
        self.spare_bytes += self._mark_resident(block) * PAGE_BYTES - size
        self.largest_block = max(self.largest_block, size)
        return block, self._arena.view(block)

    def free(self, block: Block) -> None:
        """Join a block to the gaps beside it. Its pages stay."""
        assert isinstance(block, RingBlock)
        self.spare_bytes += block.size
        gaps, start, size = self._gaps, block.start, block.size
        low = high = bisect(gaps, block)
        if high < len(gaps) and block.is_just_before(gaps[high]):
            size += gaps[high].size
            high += 1
        if low and gaps[low - 1].is_just_before(block):
            low -= 1
            start, size = gaps[low].start, gaps[low].size + size
        gaps[low:high] = [RingBlock(block.segment, block.segment_size, start, size)]

    def give_back(self, size: int) -> None:
        """Return that many spare bytes to the system, as far as whole pages lie in the gaps."""
        wanted = ceil_div(size, PAGE_BYTES)
        for gap in reversed(self._gaps):
            if wanted <= 0:
                return
            wanted -= self._give_back_last(gap, wanted)

    def shrink(self, block: Block, size: int) -> Block:
        """A block's first `size` bytes, an aligned number. The rest are freed."""
        assert isinstance(block, RingBlock)
        if size < block.size:
            self.free(block._replace(start=block.start + size, size=block.size - size))
        return block._replace(size=size)

    def view(self, block: Block) -> Bytes:
        """The bytes of a block from any ring."""
        return self._arena.view(block)

    def _grow(self, size: int) -> None:
        length = max(self._segment_bytes, 1 << (size - 1).bit_length())
        self._gaps.append(RingBlock(self._end, length, 0, length))
        self._resident[self._end] = bytearray(ceil_div(length, PAGE_BYTES))
        self._end += length

    def _mark_resident(self, block: RingBlock) -> int:
        """Counts the pages that weren't."""
        pages = self._resident[block.segment]
        first, stop = block.start // PAGE_BYTES, ceil_div(block.start + block.size, PAGE_BYTES)
        if fresh := pages.count(0, first, stop):
            pages[first:stop] = b"\1" * (stop - first)
        return fresh

    def _give_back_last(self, gap: RingBlock, most: int) -> int:
        """Free a gap's last resident pages, and count them."""
        pages = self._resident[gap.segment]
        first, stop = ceil_div(gap.start, PAGE_BYTES), (gap.start + gap.size) // PAGE_BYTES
        count = 0
        while count < most and (last := pages.rfind(1, first, stop)) >= 0:
            stop = last + 1
            start = max(first, stop - (most - count))
            count += pages.count(1, start, stop)
            pages[start:stop] = bytes(stop - start)
            part = gap._replace(start=start * PAGE_BYTES, size=(stop - start) * PAGE_BYTES)
            self._arena.give_back(part)
        self.spare_bytes -= count * PAGE_BYTES
        return count


class Heap:
    """Stands in for a ring where no other process is to see the blocks."""

    def take(self, size: int) -> tuple[Block, Bytes]:
        data = allocate(size)
        return data, data

    def free(self, block: Block) -> None:
        """The garbage collector does it."""

    def view(self, block: Block) -> Bytes:
        assert not isinstance(block, RingBlock)
        return block


Allocator: TypeAlias = Ring | Heap


def aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT
