"""Putting arrays into blocks, and viewing them there.

The widest types come first. On a GPU a batch's tensors share one storage, and `torch.compile`
compares their offsets in items: in any other order it takes them to overlap, and refuses a write.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ringfeed_readers.memory import Bytes

from ..tensors.types import BFloat16, Unwritten
from .ring import Allocator, Block, aligned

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
