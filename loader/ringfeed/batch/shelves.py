"""Stacking the samples of consecutive batches into one block, of which each batch is a slice.

A block of its own costs a small batch more than its samples do. The values are those of torch's
`default_collate`, and only plain samples are taken, so none of the user's code runs here.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from ..runtime.allocator import BlockWriter, Fields, arrays_in
from ..runtime.dtypes import TENSOR_DTYPES, Array, Output, Unwritten
from ..runtime.ring import Block
from .results import LIST, TENSOR
from .samples import IN_PLACE_BYTES, NUMBER_TYPES

_SHELF_BYTES = 4 << 20  # at most
# How NumPy and torch refuse other shapes, a gradient, a device, or a number or type out of range.
_REFUSALS = (KeyError, ValueError, RuntimeError, TypeError, OverflowError)


class Shelf(NamedTuple):
    """A block that is filled batch by batch. It reads as one batch of all that it has room for."""

    block: Block
    fields: Fields
    skeleton: bytes | None


class Shelves:
    """Takes the batches of `rows` samples in turn, until one is unlike the first."""

    def __init__(self, writer: BlockWriter, rows: int) -> None:
        self._writer, self._rows_left = writer, rows
        self._shelf: Shelf | None = None
        self._arrays: dict[str, Any] = {}  # of the shelf
        self._filled = self._room = 0

    def add(self, samples: Any) -> Shelf | None:
        """Stack a batch after the one before, and return its shelf. None leaves it to torch."""
        rows_left, self._rows_left = self._rows_left, 0
        if not rows_left or (batch := _stacked(samples)) is None:
            return None
        arrays, skeleton = batch
        if self._filled + len(samples) > self._room:
            fit = _SHELF_BYTES // max(1, sum(array.nbytes for array in arrays.values()))
            self._open(arrays, skeleton, min(rows_left, max(fit, 1) * len(samples)))
        assert self._shelf is not None
        if skeleton != self._shelf.skeleton or list(arrays) != list(self._arrays):
            return None
        rows = slice(self._filled, self._filled + len(samples))
        for array, out in zip(arrays.values(), self._arrays.values(), strict=True):
            if array.dtype != out.dtype or array.shape[1:] != out.shape[1:]:
                return None
            out[rows] = array
        self._filled, self._rows_left = rows.stop, rows_left - len(samples)
        return self._shelf

    def _open(self, like: dict[str, Array], skeleton: bytes | None, room: int) -> None:
        empty: dict[str, Output] = {
            name: Unwritten(array.dtype.str, (room, *array.shape[1:]), lambda out: None)
            for name, array in like.items()
        }
        block, fields = self._writer.write(empty)
        self._shelf, self._filled, self._room = Shelf(block, fields, skeleton), 0, room
        self._arrays = arrays_in(self._writer.allocator.view(block), fields)


def sample_bytes(sample: Any) -> int | None:
    """The size of a sample of the kind that a shelf takes, or None for any other."""
    batch = _stacked([sample])
    return batch and sum(array.nbytes for array in batch[0].values())


def _stacked(samples: Any) -> tuple[dict[str, Array], bytes | None] | None:
    """The arrays and the skeleton of a small batch of plain values, or of flat groups of them."""
    if type(samples) is not list or len(kinds := set(map(type, samples))) != 1:
        return None
    first, skeleton = samples[0], None
    columns: Iterable[tuple[Any, Sequence[Any]]]
    if kinds <= {list, tuple}:
        columns, skeleton = enumerate(zip(*samples, strict=True)), LIST
    elif kinds == {dict} and set(map(type, first)) == {str}:
        columns = ((key, list(map(itemgetter(key), samples))) for key in first)
    else:
        columns, skeleton = [(0, samples)], TENSOR
    try:
        arrays = {str(key): _stack(values) for key, values in columns}
    except _REFUSALS:
        return None
    return (arrays, skeleton) if arrays else None


def _stack(values: Sequence[Any]) -> Array:
    """Stack values of one plain kind. Any others raise one of `_REFUSALS`."""
    import torch

    (kind,) = set(map(type, values))
    if kind in NUMBER_TYPES:
        return np.array(values, NUMBER_TYPES[kind])
    is_array = kind in (np.ndarray, np.memmap) or issubclass(kind, np.number)
    if (is_array or kind is torch.Tensor) and len(values) * values[0].nbytes < IN_PLACE_BYTES:
        if kind is torch.Tensor:
            stacked: Array = torch.stack(tuple(values)).numpy()
            return stacked
        (dtype,) = set(map(attrgetter("dtype"), values))
        if dtype in TENSOR_DTYPES:
            return np.array(values)
    raise TypeError(kind)
