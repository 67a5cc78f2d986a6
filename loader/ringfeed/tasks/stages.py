"""The stages of a collate task: what happens to a batch between its gather and its block.

Each is given the batch, a seed and an allocator of ring memory, and returns the next one's batch.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import pyarrow as pa

from ..job import Job
from ..memory import array_blocks, arrow_blocks
from ..memory.array_blocks import Field
from ..memory.numpy_allocator import NumpyAllocator
from ..memory.ring import Allocator, Block, Ring
from ..steps.functions import UserFunction
from ..tensors.results import arrays_of
from .context import COLLATE, TRANSFORM


class BatchMemory:
    """The ring that batches are delivered in."""

    def __init__(self, ring: Allocator) -> None:
        self._ring = ring
        self._numpy = NumpyAllocator(ring) if isinstance(ring, Ring) else None

    def offered(self) -> AbstractContextManager[None]:
        """While it lasts, NumPy may build a large array in the ring itself."""
        return self._numpy.offered() if self._numpy else nullcontext()

    def store(self, batch: Any) -> tuple[Block, bytes | dict[str, Field]]:
        """Put a RecordBatch, or a dict that is its arrays' last owner, into one block."""
        if not isinstance(batch, dict):
            wire = arrow_blocks.wire_schema(batch.schema)
            block, _ = arrow_blocks.write(arrow_blocks.plan_copy([batch], wire), self._ring)
            return block, wire.key
        if self._numpy:
            return self._numpy.write(batch)
        return array_blocks.write_arrays(batch, self._ring)


class Stage(Protocol):
    @property
    def timed_as(self) -> int:
        """One of `context.STAGES`."""

    def __call__(self, batch: Any, seed: int, memory: BatchMemory) -> Any: ...


def stages_of(job: Job) -> list[Stage]:
    """With none, rows are gathered straight into the block that is delivered."""
    if job.transform is None:
        return []
    return [_Transform(job.transform), _LayOut(job)]


class _Transform:
    timed_as = TRANSFORM

    def __init__(self, function: UserFunction) -> None:
        self._function = function

    def __call__(self, batch: Any, seed: int, memory: BatchMemory) -> Any:
        with memory.offered():
            return self._function(batch, seed)


class _LayOut:
    """Makes a transform's result a RecordBatch, or a new dict of arrays."""

    timed_as = COLLATE

    def __init__(self, job: Job) -> None:
        self._job = job

    def __call__(self, batch: Any, seed: int, memory: BatchMemory) -> Any:
        job = self._job
        if isinstance(batch, pa.Table):
            batch = arrow_blocks.joined(batch.to_batches(), batch.schema)
        if isinstance(batch, Mapping):
            if job.tensors is not None and not job.tensors_unless_dict:
                raise TypeError(
                    "The transform returned a dict, which is delivered as it is. "
                    "Leave out tensors=, or return a RecordBatch."
                )
            return arrays_of({k: v for k, v in batch.items() if k not in job.hidden})
        if not isinstance(batch, pa.RecordBatch):
            raise TypeError(
                "A transform must return a RecordBatch or a dict of arrays, "
                f"not {type(batch).__name__}."
            )
        if job.tensors is None:
            return job.visible(batch)
        return job.tensors.finish(job.tensors.prepare(batch), batch.schema)
