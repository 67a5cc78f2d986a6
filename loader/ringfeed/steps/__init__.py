"""What is done to each chunk before the shuffle."""

from typing import Protocol

import pyarrow as pa


class Step(Protocol):
    """Something done to each chunk before the shuffle. It may change the number of rows."""

    @property
    def name(self) -> str:
        """What a saved state remembers it by."""

    @property
    def rowwise(self) -> bool:
        """Whether its rows are the same wherever chunks are cut."""

    @property
    def random(self) -> bool:
        """Whether it asks for `rng`."""

    @property
    def packed_row_bytes(self) -> int:
        """The size of the rows that it fills from a chunk, or 0."""

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch: ...
