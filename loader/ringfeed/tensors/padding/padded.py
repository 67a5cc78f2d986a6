"""Finishing a `Pad`: a batch's prepared rows as one array."""

import math
from functools import partial

import numpy as np
import pyarrow as pa

from ringfeed_readers.memory import ceil_div

from ... import _stack
from ..columns import Column, offsets_of
from ..outputs import Dense, Spans
from ..specs import Pad
from ..types import Outline, Unwritten
from .ragged import Ragged


class Padded:
    """One `Pad`, resolved for one schema."""

    def __init__(self, key: str, column: Column, pad: Pad) -> None:
        self._key, self._pad = key, pad
        self._ragged = ragged = Ragged(key, column, pad)
        self.levels, self.dense = ragged.levels, Dense(ragged.stored, ragged.shape)
        self.is_rowwise = pad.length is not None and self.levels == 1

    def prepare(self, batch: pa.RecordBatch) -> pa.Array:
        return self._ragged.prepare(batch)

    def finish(self, array: pa.Array, out: Outline, spans: Spans) -> None:
        ragged, pad, rows = self._ragged, self._pad, len(array)
        offsets = offsets_of(array)
        shortest, longest = _stack.extremes(offsets)
        kept = pad.length or min(longest, pad.max_length or longest)
        length = ceil_div(kept, pad.multiple_of) * pad.multiple_of
        items, sizes = _beneath(array, int(offsets[0]), int(offsets[-1])), []
        for _ in range(1, self.levels):
            inner = offsets_of(items)
            sizes.append(ragged.size_of_each(inner))
            items = _beneath(items, int(inner[0]), int(inner[-1]))
        shape = (rows, length, *sizes, *ragged.shape)
        if shortest == longest == kept == length and ragged.stored is ragged.target:
            out[self._key] = self.dense.finish(items, self._key, spans).reshape(shape)
            return
        write = partial(
            _stack.pad,
            offsets - offsets[0],
            self.dense.finish(items, self._key, []).reshape(-1).view(np.uint8),
            math.prod(shape[2:]),
            ragged.stored.code,
            ragged.target.code,
            ragged.fill,
            length,
            kept,
            pad.side == "left",
        )
        out[self._key] = Unwritten(ragged.target, shape, write)


def _beneath(lists: pa.Array, start: int, stop: int) -> pa.Array:
    return lists.values.slice(start, stop - start)
