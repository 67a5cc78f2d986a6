"""The stages of a collate task: what happens to a batch between its gather and its block.

Each is given the batch, a seed and an allocator of ring memory, and returns the next one's batch.
The last returns a RecordBatch, or something `Packed`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from ..job import Job
from ..runtime import blocks
from ..runtime.allocator import BatchMemory
from ..runtime.functions import UserFunction
from ..workers.tasks import COLLATE, TRANSFORM
from .encoded import Provenance
from .plan import TensorPlan
from .results import Packed, arrays_of, batch_of, pack
from .samples import Collator


class Setting(NamedTuple):
    """What a stage is given beside its batch."""

    seed: int
    memory: BatchMemory
    schema: pa.Schema  # of the rows after their steps
    file: str  # of the first rows of the batch's window


class Stage(Protocol):
    @property
    def timed_as(self) -> int:
        """One of `context.STAGES`."""

    def __call__(self, batch: Any, setting: Setting, /) -> Any: ...


def stages_of(job: Job) -> list[Stage]:
    """With none, rows are gathered straight into the block that is delivered."""
    if job.collator is not None:
        return [_Collate(job.collator)]
    if job.transform is not None:
        return [_Transform(job.transform), _LayOut(job)]
    if job.tensors is not None and job.tensors.images:
        return [_Finish(job.tensors)]
    return []


class _Collate:
    timed_as = TRANSFORM

    def __init__(self, collator: Collator) -> None:
        self._collator = collator

    def __call__(self, batch: pa.RecordBatch, setting: Setting) -> Packed:
        result = self._collator(batch, setting.seed, setting.memory.empty)
        return pack(result, keeps_numpy=self._collator.keeps_numpy)


class _Transform:
    timed_as = TRANSFORM

    def __init__(self, function: UserFunction) -> None:
        self._function = function

    def __call__(self, batch: pa.RecordBatch, setting: Setting) -> Any:
        with setting.memory.offered():
            return self._function(batch, setting.seed)


class _Finish:
    """Makes the tensors of rows that were prepared for them."""

    timed_as = COLLATE

    def __init__(self, tensors: TensorPlan) -> None:
        self._tensors = tensors

    def __call__(self, prepared: pa.RecordBatch, setting: Setting) -> Packed:
        tensors, schema = self._tensors, setting.schema
        if not tensors.images:
            return Packed(tensors.outline(prepared, schema))
        from .pixels import finish_with_images

        return finish_with_images(tensors, prepared, schema, setting.seed, setting.memory.empty)


class _LayOut:
    """Makes a transform's result ready for its block."""

    timed_as = COLLATE

    def __init__(self, job: Job) -> None:
        self._job = job
        self._skips = all(feed.scan.source.skip_errors for feed in job.feeds)

    def __call__(self, result: Any, setting: Setting) -> pa.RecordBatch | Packed:
        job, tensors = self._job, self._job.tensors
        if isinstance(result, pa.Table):
            result = blocks.joined(result.to_batches(), result.schema)
        if isinstance(result, Mapping) and tensors is not None and not job.tensors_unless_dict:
            result = batch_of({k: v for k, v in result.items() if k not in job.hidden})
        if not isinstance(result, pa.RecordBatch):
            return self._as_it_is(result)
        if tensors is None:
            return job.visible(result)
        prepared = tensors.prepare(result, Provenance(f"{setting.file} or nearby", self._skips))
        return _Finish(tensors)(prepared, setting._replace(schema=result.schema))

    def _as_it_is(self, result: Any) -> Packed:
        job = self._job
        if job.tensors is not None and not job.tensors_unless_dict:
            raise TypeError(
                f"The transform returned a {type(result).__name__}, which is delivered as it is. "
                "Leave out tensors=, or return a RecordBatch or a dict of columns."
            )
        if isinstance(result, Mapping):
            result = arrays_of({k: v for k, v in result.items() if k not in job.hidden})
        return pack(result)
