"""Rings: the shared memory from which workers take blocks.

Each ring has a sparse file. A pool's files make up its arena, in which ring `n` starts at the place
`n * _REGION_BYTES`. A ring grows by segments, so it never has to wait for room, and each process
maps a segment when it first meets it.

A page is *spare* if it is resident but under no block. A fresh page costs a fault, and a whole
window is freed only to be filled again, so spare pages stay for as long as the pool could use them
all. But the load moves between workers, so each ring would come to keep a peak of its own. Hence
one rule: the rings hold no more than was ever in use together, plus an allowance for each worker.
A worker's *surplus* is its spare bytes less that allowance, and may be negative.
"""

import errno
import mmap
import os
from bisect import bisect
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ringfeed_readers.memory import Bytes, allocate, ceil_div

from . import system

SEGMENT_BYTES = 32 << 20

_REGION_BYTES = 1 << 40
_ALIGNMENT = 64
_PAGE_BYTES = mmap.PAGESIZE
_LEAST_FILE_BYTES = 1 << 20
_ALLOWANCE_BYTES = 32 << 20  # what two tasks fill, unless their blocks are larger
_LEAST_POOL_ALLOWANCE_BYTES = 128 << 20  # among few workers, the load swings by more
_WORTH_A_MESSAGE_BYTES = 4 << 20


class RingBlock(NamedTuple):
    """Where a block lies, in terms that hold in every process."""

    segment: int  # where the block's segment starts in the arena
    segment_size: int
    start: int  # where the block starts in its segment
    size: int

    @property
    def ring(self) -> int:
        return self.segment // _REGION_BYTES

    @property
    def offset(self) -> int:
        """Where the block starts in its ring's file."""
        return self.segment % _REGION_BYTES + self.start

    def is_just_before(self, other: "RingBlock") -> bool:
        return self.segment == other.segment and self.start + self.size == other.start


Block: TypeAlias = RingBlock | Bytes  # a block from the heap is its own bytes


class Ring:
    """A worker's allocator of shared memory. Blocks may be freed in any order.

    It takes the first gap that fits and gives pages back from its end, so it reuses warm pages.
    """

    def __init__(self, arena: "Arena", start: int, segment_bytes: int = SEGMENT_BYTES) -> None:
        self._arena, self._segment_bytes = arena, segment_bytes
        self._end = start
        self._gaps: list[RingBlock] = []  # free blocks, sorted
        self._resident: dict[int, bytearray] = {}  # by segment: 1 for each page that was taken
        self.spare_bytes = 0  # bytes of the resident pages that are in no block
        self.largest_block = 0

    def take(self, size: int) -> tuple[Block, Bytes]:
        """A block of at least `size` bytes, and its bytes."""
        size = max(_ALIGNMENT, aligned(size))
        index = next((i for i, gap in enumerate(self._gaps) if gap.size >= size), len(self._gaps))
        if index == len(self._gaps):
            self._grow(size)
        segment, segment_size, start, room = self._gaps[index]
        if room > size:
            self._gaps[index] = RingBlock(segment, segment_size, start + size, room - size)
        else:
            del self._gaps[index]
        block = RingBlock(segment, segment_size, start, size)
        pages = self._resident[segment]
        first, stop = start // _PAGE_BYTES, ceil_div(start + size, _PAGE_BYTES)
        if fresh := pages.count(0, first, stop):
            pages[first:stop] = b"\1" * (stop - first)
        self.spare_bytes += fresh * _PAGE_BYTES - size
        self.largest_block = max(self.largest_block, size)
        return block, self._arena.view(block)

    def free(self, block: Block) -> None:
        """Join a block to the gaps beside it. Its pages stay resident."""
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
        """Return `size` spare bytes to the system, as far as whole pages lie in the gaps."""
        wanted = ceil_div(size, _PAGE_BYTES)
        for gap in reversed(self._gaps):
            pages = self._resident[gap.segment]
            first, stop = ceil_div(gap.start, _PAGE_BYTES), (gap.start + gap.size) // _PAGE_BYTES
            while wanted > 0 and (last := pages.rfind(1, first, stop)) >= 0:
                stop = last + 1
                start = max(first, stop - wanted)
                freed = pages.count(1, start, stop)
                pages[start:stop] = bytes(stop - start)
                part = gap._replace(start=start * _PAGE_BYTES, size=(stop - start) * _PAGE_BYTES)
                self._arena.give_back(part)
                self.spare_bytes -= freed * _PAGE_BYTES
                wanted -= freed
            if wanted <= 0:
                return

    def trim(self, block: Block, start: int, stop: int) -> Block:
        """Keep the part of a block between two aligned offsets, and free the rest."""
        assert isinstance(block, RingBlock)
        if start:
            self.free(block._replace(size=start))
        if stop < block.size:
            self.free(block._replace(start=block.start + stop, size=block.size - stop))
        return block._replace(start=block.start + start, size=stop - start)

    def view(self, block: Block) -> Bytes:
        """The bytes of a block from any ring."""
        return self._arena.view(block)

    def _grow(self, size: int) -> None:
        ring, offset = divmod(self._end, _REGION_BYTES)
        wanted = max(self._segment_bytes, 1 << (size - 1).bit_length())
        length = min(wanted, os.fstat(self._arena.files[ring]).st_size - offset)
        if length < size:
            raise _no_room(offset + wanted)
        self._gaps.append(RingBlock(self._end, length, 0, length))
        self._resident[self._end] = bytearray(ceil_div(length, _PAGE_BYTES))
        self._end += length


class Heap:
    """Stands in for a ring where no other process is to see the blocks."""

    def take(self, size: int) -> tuple[Block, Bytes]:
        data = allocate(size)
        return data, data

    def free(self, block: Block) -> None:
        """Do nothing: the garbage collector frees a block of the heap."""

    def trim(self, block: Block, start: int, stop: int) -> Block:
        return self.view(block)[start:stop]

    def view(self, block: Block) -> Bytes:
        assert not isinstance(block, RingBlock)
        return block


Allocator: TypeAlias = Ring | Heap


class Segment(NamedTuple):
    """A segment as this process has mapped it."""

    data: Bytes
    address: int


class Arena:
    """One process's mappings of a pool's rings. Views keep their mapping alive after `close`."""

    def __init__(self, files: Sequence[int]) -> None:
        self.files = list(files)
        self._segments: dict[int, Segment] = {}
        self._ends = [ring * _REGION_BYTES for ring in range(len(files))]

    @classmethod
    def create(cls, rings: int) -> "Arena":
        """Make a file for each ring. One file would do, but `ulimit -f` bounds a file's size."""
        size = min(_REGION_BYTES, system.largest_file()) // _PAGE_BYTES * _PAGE_BYTES
        if size < _LEAST_FILE_BYTES:
            raise _no_room(_LEAST_FILE_BYTES)
        files: list[int] = []
        try:
            while len(files) < rings:
                files.append(system.memory_file(size))
        except BaseException:
            cls(files).close()
            raise
        return cls(files)

    def end_of(self, ring: int) -> int:
        """The place after the last of a ring's segments that this process has ever mapped."""
        return self._ends[ring]

    def segment_of(self, block: RingBlock) -> Segment:
        if block.segment not in self._segments:
            ring, offset = divmod(block.segment, _REGION_BYTES)
            mapping = mmap.mmap(self.files[ring], block.segment_size, offset=offset)
            self._ends[ring] = max(self._ends[ring], block.segment + block.segment_size)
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
        system.give_back(self.files[block.ring], block.offset, block.offset + block.size)

    def give_back_ring(self, ring: int, keep: Iterable[RingBlock]) -> None:
        """Free the pages of a ring's file, except for the pages under the blocks in `keep`."""
        start = 0
        for block in sorted(block for block in keep if block.ring == ring):
            system.give_back(self.files[ring], start, block.offset)
            start = block.offset + block.size
        system.give_back(self.files[ring], start, _REGION_BYTES)

    def forget(self, ring: int) -> None:
        """Unmap a ring's segments, each as soon as it has no views."""
        self._segments = {at: s for at, s in self._segments.items() if at // _REGION_BYTES != ring}

    def close(self) -> None:
        self._segments.clear()
        for file in self.files:
            os.close(file)


class SparePages:
    """The spare pages of a worker's rings. Leave out any ring that may be pinned for a GPU."""

    def __init__(self, rings: Sequence[Ring]) -> None:
        self._rings = rings

    @property
    def surplus(self) -> int:
        allowance = max(_ALLOWANCE_BYTES, *(2 * ring.largest_block for ring in self._rings))
        return sum(ring.spare_bytes for ring in self._rings) - allowance

    def give_back(self, size: int) -> None:
        """Give back `size` bytes, or less if tasks have since drawn on the surplus."""
        kept = max(0, self.surplus - size)
        for ring in sorted(self._rings, key=lambda ring: ring.spare_bytes, reverse=True):
            ring.give_back(self.surplus - kept)


class Account:
    """The training process's reckoning of what a worker's surplus will be after all its messages.

    A worker states its surplus with each result. That figure is out of date by whatever has been
    freed or asked back since the task was sent.
    """

    def __init__(self) -> None:
        self.surplus = 0
        self.owed = 0  # bytes that the worker is yet to be asked for
        self._changes = 0  # the sum of all that was ever added or asked back
        self._changes_by_task: deque[int] = deque()  # `_changes` as each unanswered task left

    def add(self, size: int) -> None:
        self.surplus += size
        self._changes += size

    def ask_back(self, size: int) -> None:
        self.owed += size
        self.add(-size)

    def note_task(self) -> None:
        self._changes_by_task.append(self._changes)

    def note_result(self, surplus: int) -> None:
        self.surplus = surplus + self._changes - self._changes_by_task.popleft()


def ask_back_excess(accounts: Sequence[Account], room: int) -> None:
    """Bring the sum of the surpluses within `room` bytes, taking from the largest first."""
    room += max(0, _LEAST_POOL_ALLOWANCE_BYTES - len(accounts) * _ALLOWANCE_BYTES)
    excess = sum(account.surplus for account in accounts) - room
    if excess < _WORTH_A_MESSAGE_BYTES:
        return
    for account in sorted(accounts, key=lambda account: account.surplus, reverse=True):
        size = min(excess, account.surplus)
        if size <= 0:
            return
        account.ask_back(size)
        excess -= size


def aligned(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT


def _no_room(size: int) -> OSError:
    return OSError(
        errno.EFBIG,
        f"A worker needs a file of shared memory of {size >> 20:,} MiB or more, which is past the "
        "limit on a file's size. Raise `ulimit -f`, or pass a smaller shuffle_buffer_bytes or "
        "num_workers=0.",
    )
