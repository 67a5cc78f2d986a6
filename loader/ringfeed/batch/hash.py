"""Makes the columns of a `Hash` into one fixed-size-list column."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ringfeed_readers.memory import allocate

from .. import _hash
from ..runtime.dtypes import NUMBERS
from .columns import Column, take_apart, wrap

# MurmurHash3 of Arrow columns. Splits rest on these values, so they never change.

WHOLE = 1 << 32  # as many buckets as there are hashes


def hashes(columns: Sequence[pa.Array], buckets: int, seed: int = 0) -> npt.NDArray[np.int64]:
    """`[rows, columns]`, for text, bytes and integers.

    >>> hashes([pa.array(["7", ""]), pa.array([7, None])], WHOLE).tolist()
    [[602572328, 602572328], [0, 0]]
    """
    batch = pa.RecordBatch.from_arrays(columns, [""] * len(columns))
    return hashes_in(batch.__arrow_c_array__(), range(len(columns)), len(batch), buckets, seed)


def hashes_in(
    exported: Any, places: Sequence[int], rows: int, buckets: int, seed: int = 0
) -> npt.NDArray[np.int64]:
    """The same, of some columns of a batch in Arrow's C data interface."""
    out = allocate(8 * rows * len(places)).view(np.int64).reshape(rows, len(places))
    schema, array = exported
    _hash.fill(schema, array, places, seed, min(buckets, WHOLE), out)
    return out


class Hasher:
    """One `Hash`, resolved for one schema. A layout uses it as it does a `Stacker`."""

    number = NUMBERS["int64"]

    def __init__(self, key: str, columns: list[Column], buckets: int) -> None:
        self._owner, self._columns, self._buckets = f"Hash {key!r}", columns, buckets
        self.width = len(columns)
        self._type = pa.list_(pa.int64(), self.width)
        # The batch's columns that the kernel reads as they are: all of this hash's, or none.
        self.sources = [c.path[0] for c in columns] if all(map(_is_direct, columns)) else []
        for column in columns:
            is_id = column.is_text or pa.types.is_integer(column.leaf) or column.leaf == pa.null()
            if not is_id or column.shape or column.depth > 1:
                raise TypeError(
                    f"{self._owner}: column {column.name!r} is {column.type}, but a Hash takes "
                    f"text and integers. Read it as text: schema={{{column.name!r}: pa.string()}}."
                )

    def stack(self, batch: pa.RecordBatch, exported: Any, places: list[int]) -> pa.Array:
        if self.sources:
            ids = hashes_in(exported, places, len(batch), self._buckets)
        else:
            ids = hashes([self._ids(batch, column) for column in self._columns], self._buckets)
        values = wrap(ids, pa.int64())
        return pa.Array.from_buffers(self._type, len(batch), [None], 0, children=[values])

    def _ids(self, batch: pa.RecordBatch, column: Column) -> pa.Array:
        """One for each row. An empty list counts as a null."""
        parts = take_apart(batch, column)
        if not column.depth:
            return parts.leaf
        sizes = np.diff(parts.offsets[0])
        if (longest := sizes.max(initial=0)) > 1:
            raise ValueError(
                f"{self._owner}: column {column.name!r} has a list of {longest} values, not one."
            )
        is_present = pa.py_buffer(np.packbits(sizes > 0, bitorder="little"))
        buffers = [is_present, pa.py_buffer(parts.offsets[0])]
        return parts.leaf.take(pa.Array.from_buffers(pa.int64(), len(sizes), buffers))


def _is_direct(column: Column) -> bool:
    return len(column.path) == 1 and column.type == column.leaf
