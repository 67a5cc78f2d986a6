"""The memory that a batch's stages build it in, so that its large arrays are never copied."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ringfeed_readers.memory import Bytes

from ..tensors.types import Array
from . import array_blocks
from .array_blocks import Field
from .numpy_allocator import NumpyAllocator
from .ring import Allocator, Block, Ring, aligned

_MARGIN_BYTES = 64 << 10


class BatchMemory:
    """One batch at a time is built in a block: in its middle, with a margin on either side.

    The arrays that were made elsewhere are then copied into the margins, the wide ones before and
    the narrow ones after. Where something doesn't fit, the batch is copied to another block, and
    the next one gets more room.
    """

    def __init__(self, ring: Allocator, *, widest_first: bool) -> None:
        self._ring, self._widest_first = ring, widest_first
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
            self._open = self._ring.take(max(size, self._middle) + 2 * self._margin)
            self._end = self._margin
        _, data = self._open
        if self._end + size > len(data):
            return np.empty(shape, dtype)
        place, self._end = self._end, self._end + size
        return np.ndarray(shape, dtype, data, place)

    def abandon(self) -> None:
        """Forget the batch that was being built."""
        if self._open is not None:
            self._ring.free(self._open[0])
        self._open, self._asked = None, 0

    def store(self, arrays: dict[str, Any]) -> tuple[Block, dict[str, Field]]:
        """Put a batch's arrays into one block. The dict should be their last owner."""
        if self._open is None and self._numpy:
            return self._numpy.write(arrays)
        stored = self._complete(arrays) or array_blocks.write_arrays(arrays, self._ring)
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
        outside = {n: a for n, a in numbers.items() if array_blocks.place_in(a, data) is None}
        width = max((a.itemsize for n, a in numbers.items() if n not in outside), default=0)
        wide = {name: array for name, array in outside.items() if array.itemsize >= width}
        narrow = {name: array for name, array in outside.items() if name not in wide}
        start = self._margin - array_blocks.plan_arrays(wide)[1]
        stop = self._end + array_blocks.plan_arrays(narrow)[1]
        if start < 0 or stop > len(data):
            return None
        placed = arrays | _copied(wide, data[start:]) | _copied(narrow, data[self._end :])
        if self._widest_first and not array_blocks.is_widest_first(placed):
            return None
        fields = array_blocks.fields_within(placed, data[start:stop])
        if fields is None or start == stop:
            return None
        self._open = None
        return self._ring.trim(block, start, stop), fields


def _copied(arrays: dict[str, Array], data: Bytes) -> dict[str, Array]:
    fields, _ = array_blocks.plan_arrays(arrays)
    array_blocks.fill_arrays(data, fields, arrays)
    return {
        name: array_blocks.array_in(data, field).view(type(arrays[name]))
        for name, field in fields.items()
        if not isinstance(field, list)
    }
