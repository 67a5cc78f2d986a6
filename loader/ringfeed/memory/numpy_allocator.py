"""Letting NumPy build a transform's largest result in the ring, which spares it a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ringfeed_readers.memory import Bytes

from .. import _outputs
from . import array_blocks
from .array_blocks import Field
from .ring import Block, Ring, aligned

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
            return array_blocks.write_arrays(arrays, self._ring)
        fields, size = array_blocks.plan_arrays(arrays, {name: self._before})
        field, largest = fields[name], aligned(sizes[name])
        assert not isinstance(field, list)
        if not largest <= self._largest < 2 * largest:
            self._largest, self._after = largest, 0
        self._before, self._after = field.place, max(self._after, size - field.place - largest)
        slot = self._slot_of(arrays[name], field.place, size)
        if slot is None or (held := self._slots[slot]) is None:
            return array_blocks.write_arrays(arrays, self._ring)
        block, data, _ = held
        array_blocks.fill_arrays(data, fields, {k: v for k, v in arrays.items() if k != name})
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
