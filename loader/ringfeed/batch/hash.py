"""The spec `Hash`, and MurmurHash3 of Arrow columns.

`Records.split` rests on the hashes too, so their values never change.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ringfeed_readers.memory import allocate

from .. import _hash
from ..errors import require_int
from ..runtime.dtypes import NUMBERS, Output
from .columns import Dense, SchemaColumn, SchemaColumns, TensorId, take_apart
from .specs import BoundSpec, BuildContext, Provenance, Spec, checked_ids

WHOLE = 1 << 32  # as many buckets as there are hashes


@dataclass(frozen=True, init=False)
class Hash(Spec):
    """Columns of text or integers, as one int64 `[B, len(columns)]` tensor of buckets.

    A value is the MurmurHash3 of the text's UTF-8, as scikit-learn's
    `murmurhash3_32(text, positive=True)`, modulo `buckets`. An integer is hashed as its decimal
    text, and a null as "".

    >>> Hash(["site", "device"], 100_000)
    Hash(columns=('site', 'device'), buckets=100000)
    """

    columns: tuple[str | TensorId, ...]
    buckets: int

    def __init__(self, columns: Iterable[str | TensorId], buckets: int) -> None:
        object.__setattr__(self, "columns", checked_ids("Hash", columns))
        object.__setattr__(self, "buckets", require_int("buckets", buckets, 1))

    def bind(self, key: str, columns: SchemaColumns) -> BoundSpec:
        found = [columns.find_values(wanted, key) for wanted in self.columns]
        return _BoundHash(key, found, self.buckets)


class _BoundHash(BoundSpec):
    """Hashes a whole chunk, so that the shuffle moves one column of numbers and no text."""

    is_view = True

    def __init__(self, key: str, columns: list[SchemaColumn], buckets: int) -> None:
        self._owner, self._columns, self._buckets = f"Hash {key!r}", columns, buckets
        self._dense = Dense(NUMBERS["int64"], (len(columns),))
        # If the kernel can read all the columns as they are, no Python runs for each of them.
        is_direct = all(len(c.path) == 1 and c.type == c.leaf for c in columns)
        self._direct = [column.path[0] for column in columns] if is_direct else None
        for column in columns:
            is_id = column.is_text or pa.types.is_integer(column.leaf) or column.leaf == pa.null()
            if not is_id or column.shape or column.depth > 1:
                raise TypeError(
                    f"{self._owner}: column {column.name!r} is {column.type}, but a Hash takes "
                    f"text and integers. Read it as text: schema={{{column.name!r}: pa.string()}}."
                )

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.Array:
        if self._direct:
            ids = _hashes_of(chunk.select(self._direct), self._buckets)
        else:
            ids = hashes([self._ids(chunk, column) for column in self._columns], self._buckets)
        return self._dense.to_arrow(ids)

    def build(self, prepared: pa.Array, context: BuildContext) -> Output:
        return self._dense.to_numpy(prepared)

    def _ids(self, chunk: pa.RecordBatch, column: SchemaColumn) -> pa.Array:
        """Return one value for each row. An empty list counts as a null."""
        parts = take_apart(chunk, column)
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


def hashes(columns: Sequence[pa.Array], buckets: int, seed: int = 0) -> npt.NDArray[np.int64]:
    """Hash columns of text, bytes or integers into a `[rows, columns]` array.

    >>> hashes([pa.array(["7", ""]), pa.array([7, None])], WHOLE).tolist()
    [[602572328, 602572328], [0, 0]]
    """
    return _hashes_of(pa.RecordBatch.from_arrays(columns, [""] * len(columns)), buckets, seed)


def _hashes_of(batch: pa.RecordBatch, buckets: int, seed: int = 0) -> npt.NDArray[np.int64]:
    rows, width = batch.shape
    out = allocate(8 * rows * width).view(np.int64).reshape(rows, width)
    schema, array = batch.__arrow_c_array__()
    _hash.fill(schema, array, range(width), seed, min(buckets, WHOLE), out)
    return out
