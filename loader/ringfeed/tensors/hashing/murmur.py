"""MurmurHash3 of Arrow columns. Splits rest on these values, so they never change."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ringfeed_readers.memory import Bytes, allocate

from ... import _hash
from ..columns import bits_of, offsets_of, view

WHOLE = 1 << 32  # as many buckets as there are hashes
_NOTHING = np.zeros(0, np.uint8)


def hashes(columns: Sequence[pa.Array], buckets: int, seed: int = 0) -> npt.NDArray[np.int64]:
    """`[rows, columns]`, for text, bytes and integers.

    >>> hashes([pa.array(["7", ""]), pa.array([7, None])], WHOLE).tolist()
    [[602572328, 602572328], [0, 0]]
    """
    shape = len(columns[0]), len(columns)
    out = allocate(8 * shape[0] * shape[1]).view(np.int64).reshape(shape)
    _hash.fill(list(map(_described, columns)), seed, min(buckets, WHOLE), out)
    return out


def _described(array: pa.Array) -> tuple[_hash.Kind, Bytes, Bytes, Bytes]:
    if pa.types.is_null(array.type):
        array = pa.nulls(len(array), pa.string())
    nulls = (~bits_of(array, 0)).view(np.uint8) if array.null_count else _NOTHING
    if pa.types.is_integer(array.type):
        if pa.types.is_signed_integer(array.type):
            kind, values = _hash.Kind.SIGNED, view(array, f"i{array.type.byte_width}")
            return kind, values.astype(np.int64, copy=False).view(np.uint8), _NOTHING, nulls
        kind, values = _hash.Kind.UNSIGNED, view(array, f"u{array.type.byte_width}")
        return kind, values.astype(np.uint64, copy=False).view(np.uint8), _NOTHING, nulls
    offsets, text = offsets_of(array), array.buffers()[2]
    kind = _hash.Kind.TEXT if offsets.itemsize == 4 else _hash.Kind.LARGE_TEXT
    return kind, offsets.view(np.uint8), np.frombuffer(text or b"", np.uint8), nulls
