"""Writing a batch's arrays into one block of an `Allocator`, with as few copies as can be.

The widest types come first in a block. On a GPU a batch's tensors share one storage, and
`torch.compile` compares their offsets in items: in any other order it takes them to overlap, and
refuses a write.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ringfeed_readers.memory import Bytes

from .. import _outputs
from .dtypes import BFLOAT16, Array, BFloat16, Output, Unwritten
from .ring import Allocator, Block, Ring, aligned

_WORTH_A_SLOT_BYTES = 256 << 10


class ArrayField(NamedTuple):
    """Where an array lies in its block."""

    dtype: str  # a name that NumPy knows, or "bfloat16"
    shape: tuple[int, ...]
    place: int


Fields: TypeAlias = dict[str, ArrayField | list[Any]]  # strings travel in the message


class BlockWriter:
    """Writes one batch after another. With `widest_first`, no block may be in another order."""

    def __init__(self, allocator: Allocator, *, widest_first: bool = False) -> None:
        self.allocator, self._widest_first = allocator, widest_first
        # Most batches have the layout of the one before, and a message then holds it only once.
        self._forms: list[Any] = []
        self._layout = _lay_out({})
        self._slots = _NumpySlots(allocator) if isinstance(allocator, Ring) else None

    def offered(self) -> AbstractContextManager[None]:
        """Within this context, NumPy may build a large array in a block that `write` can keep."""
        return self._slots.offered() if self._slots else nullcontext()

    def write(self, arrays: dict[str, Output], source: Block | None = None) -> tuple[Block, Fields]:
        """Put arrays into one block. The dict may be emptied, and should be their last owner.

        `source` is a block that some of them view. It is the result if it holds them all as they
        should lie, and is freed otherwise.
        """
        if source is None:
            kept = self._slots.write(arrays) if self._slots else None
            return kept or self._write_new(arrays)
        data = self.allocator.view(source)
        if fields := fields_within(arrays, data, widest_first=self._widest_first):
            return source, fields
        try:
            return self._write_new(arrays)
        finally:
            self.allocator.free(source)

    def _write_new(self, arrays: Mapping[str, Output]) -> tuple[Block, Fields]:
        forms = [_form_of(name, array) for name, array in arrays.items()]
        if forms != self._forms:
            self._forms, self._layout = forms, _lay_out(arrays)
        fields, size = self._layout
        block, data = self.allocator.take(size)
        try:
            _fill(data, fields, arrays)
        except BaseException:
            self.allocator.free(block)
            raise
        return block, fields


def fields_within(
    arrays: Mapping[str, Output], data: Bytes, *, widest_first: bool = False
) -> Fields | None:
    """Return where the arrays lie in a block, unless one is outside it or overlaps another."""
    fields: Fields = {}
    spans, address = [], data.ctypes.data
    for name, array in arrays.items():
        if isinstance(array, list):
            fields[name] = array
            continue
        if isinstance(array, Unwritten) or not array.flags.c_contiguous:
            return None
        place = array.ctypes.data - address
        if not 0 <= place <= len(data) - array.nbytes:
            return None
        fields[name] = ArrayField(_dtype_name(array), array.shape, place)
        if array.size:
            spans.append((place, place + array.nbytes, array.itemsize))
    for (_, stop, width), (next_start, _, next_width) in pairwise(sorted(spans)):
        if next_start < stop or (widest_first and next_width > width):
            return None
    return fields


def array_in(data: Bytes, field: ArrayField) -> Array:
    """View one array of a block."""
    dtype, shape, place = field
    if dtype == BFLOAT16.name:
        return BFloat16(shape, BFLOAT16.dtype, data, place)
    return np.ndarray(shape, dtype, data, place)


def arrays_in(data: Bytes, fields: Fields) -> dict[str, Array | list[Any]]:
    return {k: f if isinstance(f, list) else array_in(data, f) for k, f in fields.items()}


def _lay_out(
    arrays: Mapping[str, Any], earliest: Mapping[str, int] | None = None
) -> tuple[Fields, int]:
    """Return each array's place in a block, no less than its `earliest`, and the block's size."""
    fields: Fields = dict(arrays)
    names = [name for name, array in arrays.items() if not isinstance(array, list)]
    size = 0
    for name in sorted(names, key=lambda name: -arrays[name].itemsize):
        array, place = arrays[name], max(size, (earliest or {}).get(name, 0))
        fields[name] = ArrayField(_dtype_name(array), array.shape, place)
        size = place + aligned(array.nbytes)
    return fields, size


def _form_of(name: str, array: Output) -> Any:
    """Return all that decides an array's field. A list is its own field, so none is like it."""
    return object() if isinstance(array, list) else (name, type(array), array.dtype, array.shape)


def _fill(data: Bytes, fields: Fields, arrays: Mapping[str, Output]) -> None:
    for name, array in arrays.items():
        if isinstance(field := fields[name], list):
            continue
        if isinstance(array, Unwritten):
            array.write(array_in(data, field))
        else:
            np.copyto(array_in(data, field), array)


def _dtype_name(array: Array | Unwritten) -> str:
    if isinstance(array, Unwritten):
        return array.dtype
    return BFLOAT16.name if isinstance(array, BFloat16) else array.dtype.str


class _Slot(NamedTuple):
    block: Block
    data: Bytes
    place: int  # of the array that NumPy may build in it


class _NumpySlots:
    """Offers NumPy a few blocks of the size that the last batches had. A process can have one.

    A block becomes a batch only once NumPy has freed its array, so an array that the transform
    keeps, to fill it again, is copied like any other.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._slots: list[_Slot | None] = [None] * _outputs.SLOTS
        # The most bytes that recent batches needed for their largest array, and on either side.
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

    def write(self, arrays: dict[str, Any]) -> tuple[Block, Fields] | None:
        """If the largest array is in a slot, put the others around it and empty the dict."""
        sizes = {k: v.nbytes for k, v in arrays.items() if not isinstance(v, list)}
        name = max(sizes, key=sizes.__getitem__, default=None)
        if name is None or sizes[name] < _WORTH_A_SLOT_BYTES or type(arrays[name]) is Unwritten:
            return None
        fields, size = _lay_out(arrays, {name: self._before})
        field, largest = fields[name], aligned(sizes[name])
        assert not isinstance(field, list)
        if not largest <= self._largest < 2 * largest:
            self._largest, self._after = largest, 0
        self._before, self._after = field.place, max(self._after, size - field.place - largest)
        slot = self._slot_of(arrays[name], field.place, size)
        if slot is None or (held := self._slots[slot]) is None:
            return None
        block, data, _ = held
        _fill(data, fields, {k: v for k, v in arrays.items() if k != name})
        arrays.clear()
        if _outputs.used(slot):
            block, copy = self._ring.take(size)
            np.copyto(copy, data[:size])
            return block, fields
        _outputs.offer(slot, 0, 0)
        self._slots[slot] = None
        return self._ring.trim(block, 0, size), fields

    def _slot_of(self, array: Array, place: int, room: int) -> int | None:
        """Find the slot whose whole array this is, if that lies at `place` in `room` bytes."""
        for slot, held in enumerate(self._slots):
            if held and held.data.ctypes.data + held.place == array.ctypes.data:
                whole = array.flags.c_contiguous and array.nbytes == _outputs.used(slot)
                return slot if whole and held.place == place and room <= len(held.data) else None
        return None
