"""MurmurHash3 of Arrow columns. Splits rest on these values, so they never change."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ringfeed_readers.memory import allocate

from ... import _hash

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
