"""The memory that a batch's stages build it in, so that its large arrays are never copied."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from ringfeed_readers.memory import Bytes

from .. import _outputs
from . import blocks
from .blocks import Field
from .dtypes import Array
from .ring import Allocator, Block, Ring, aligned

# Letting NumPy build a transform's largest result in the ring, which spares it a copy.

_WORTH_BYTES = 256 << 10


class _Slot(NamedTuple):
    block: Block
    data: Bytes
    place: int  # of the array that NumPy may build in it


class NumpyAllocator:
    """Offers NumPy a few blocks of the size that the last batches had. A process can have one.

    A block becomes a batch only once NumPy has freed its array, so an array that the transform
    keeps, to fill it again, is copied like any other.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._slots: list[_Slot | None] = [None] * _outputs.SLOTS
        # Bytes that recent batches have needed at most: their largest array, and those around it.
        self._before = self._largest = self._after = 0

    @contextmanager
    def offered(self) -> Iterator[None]:
        for slot, held in enumerate(self._slots):
            size = self._before + self._largest + self._after
            if _outputs.used(slot) or size == (len(held.data) if held else 0):
                continue
            _outputs.offer(slot, 0, 0)
            if held:
                self._ring.free(held.block)
            held = self._slots[slot] = _Slot(*self._ring.take(size), self._before) if size else None
            if held:
                _outputs.offer(slot, held.data.ctypes.data + held.place, self._largest)
        last = _outputs.set_handler(_outputs.HANDLER) if self._largest else None
        try:
            yield
        finally:
            if last is not None:
                _outputs.set_handler(last)

    def write(self, arrays: dict[str, Any]) -> tuple[Block, dict[str, Field]]:
        """Lay arrays out in one block. This empties the dict, which should be their last owner."""
        sizes = {k: v.nbytes for k, v in arrays.items() if isinstance(v, np.ndarray)}
        name = max(sizes, key=sizes.__getitem__, default=None)
        if name is None or sizes[name] < _WORTH_BYTES:
            return blocks.write_arrays(arrays, self._ring)
        fields, size = blocks.plan_arrays(arrays, {name: self._before})
        field, largest = fields[name], aligned(sizes[name])
        assert not isinstance(field, list)
        if not largest <= self._largest < 2 * largest:
            self._largest, self._after = largest, 0
        self._before, self._after = field.place, max(self._after, size - field.place - largest)
        slot = self._slot_of(arrays[name], field.place, size)
        if slot is None or (held := self._slots[slot]) is None:
            return blocks.write_arrays(arrays, self._ring)
        block, data, _ = held
        blocks.fill_arrays(data, fields, {k: v for k, v in arrays.items() if k != name})
        arrays.clear()
        if _outputs.used(slot):
            block, copy = self._ring.take(size)
            np.copyto(copy, data[:size])
            return block, fields
        _outputs.offer(slot, 0, 0)
        self._slots[slot] = None
        return self._ring.trim(block, 0, size), fields

    def _slot_of(self, array: np.ndarray[Any, Any], place: int, room: int) -> int | None:
        """The slot whose array is all of this one, if it is at that place in that much room."""
        for slot, held in enumerate(self._slots):
            if held and held.data.ctypes.data + held.place == array.ctypes.data:
                whole = array.flags.c_contiguous and array.nbytes == _outputs.used(slot)
                return slot if whole and held.place == place and room <= len(held.data) else None
        return None


_MARGIN_BYTES = 64 << 10


class BatchMemory:
    """One batch at a time is built in a block: in its middle, with a margin on either side.

    The arrays that were made elsewhere are then copied into the margins, the wide ones before and
    the narrow ones after. Where something doesn't fit, the batch is copied to another block, and
    the next one gets more room.
    """

    def __init__(self, ring: Allocator, *, widest_first: bool) -> None:
        self.allocator, self.widest_first = ring, widest_first
        self._numpy = NumpyAllocator(ring) if isinstance(ring, Ring) else None
        self._open: tuple[Block, Bytes] | None = None
        self._margin, self._middle = _MARGIN_BYTES, 0
        self._end = self._asked = 0

    def offered(self) -> AbstractContextManager[None]:
        """While it lasts, NumPy may build a large array in the ring itself."""
        return self._numpy.offered() if self._numpy else nullcontext()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """An array for this batch alone, which must be forgotten once that is stored."""
        size = aligned(math.prod(shape) * np.dtype(dtype).itemsize)
        self._asked += size
        if self._open is None:
            self._open = self.allocator.take(max(size, self._middle) + 2 * self._margin)
            self._end = self._margin
        _, data = self._open
        if self._end + size > len(data):
            return np.empty(shape, dtype)
        place, self._end = self._end, self._end + size
        return np.ndarray(shape, dtype, data, place)

    def abandon(self) -> None:
        """Forget the batch that was being built."""
        if self._open is not None:
            self.allocator.free(self._open[0])
        self._open, self._asked = None, 0

    def store(self, arrays: dict[str, Any]) -> tuple[Block, dict[str, Field]]:
        """Put a batch's arrays into one block. The dict should be their last owner."""
        if self._open is None and self._numpy:
            return self._numpy.write(arrays)
        stored = self._complete(arrays) or blocks.write_arrays(arrays, self.allocator)
        sizes = (aligned(a.nbytes) for a in arrays.values() if not isinstance(a, list))
        self._margin = _MARGIN_BYTES + 2 * max(0, sum(sizes) - self._asked)
        self._middle = self._asked
        self.abandon()
        return stored

    def _complete(self, arrays: dict[str, Any]) -> tuple[Block, dict[str, Field]] | None:
        if self._open is None:
            return None
        block, data = self._open
        numbers = {name: array for name, array in arrays.items() if not isinstance(array, list)}
        outside = {n: a for n, a in numbers.items() if blocks.place_in(a, data) is None}
        width = max((a.itemsize for n, a in numbers.items() if n not in outside), default=0)
        wide = {name: array for name, array in outside.items() if array.itemsize >= width}
        narrow = {name: array for name, array in outside.items() if name not in wide}
        start = self._margin - blocks.plan_arrays(wide)[1]
        stop = self._end + blocks.plan_arrays(narrow)[1]
        if start < 0 or stop > len(data):
            return None
        placed = arrays | _copied(wide, data[start:]) | _copied(narrow, data[self._end :])
        if self.widest_first and not blocks.is_widest_first(placed):
            return None
        fields = blocks.fields_within(placed, data[start:stop])
        if fields is None or start == stop:
            return None
        self._open = None
        return self.allocator.trim(block, start, stop), fields


def _copied(arrays: dict[str, Array], data: Bytes) -> dict[str, Array]:
    fields, _ = blocks.plan_arrays(arrays)
    blocks.fill_arrays(data, fields, arrays)
    return {
        name: blocks.array_in(data, field).view(type(arrays[name]))
        for name, field in fields.items()
        if not isinstance(field, list)
    }
