"""What is done to each chunk before the shuffle."""

from collections.abc import Sequence
from typing import Any, Protocol

import pyarrow as pa

from .order.rules import StepFacts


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
    def facts(self) -> StepFacts:
        """What it asks of a chunk's size, and how it bears on the order."""

    @property
    def values(self) -> Sequence[Any]:
        """The constants that decide its rows, and that its name may leave out."""

    @property
    def contents(self) -> Any:
        """Whatever else decides its output, such as a user's function. A cache's key covers it."""

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch: ...
