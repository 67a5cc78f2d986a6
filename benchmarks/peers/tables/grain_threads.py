"""Grain's interleave, whose threads run the tuned pyarrow readers."""

from functools import partial
from typing import Any

import grain
from absl import flags

from ...workloads import Workload
from ...workloads.common import WORKERS, Epoch
from ..arrow_readers import batches


class _Shard(grain.IterDataset):
    def __init__(self, workload: Workload, path: str) -> None:
        super().__init__()
        self._workload, self._path = workload, path

    def __iter__(self) -> grain.DatasetIterator:
        return _Batches(self._workload, self._path)


class _Batches(grain.DatasetIterator):
    """It can't resume, which Grain allows and the job doesn't ask."""

    def __init__(self, workload: Workload, path: str) -> None:
        super().__init__()
        self._batches = batches(workload, path)

    def __next__(self) -> Any:
        return next(self._batches)

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        pass


def build(workload: Workload, files: list[str]) -> Epoch:
    flags.FLAGS.mark_as_parsed()
    shards = grain.MapDataset.source(files).map(partial(_Shard, workload))
    options = {"cycle_length": WORKERS, "iter_buffer_size": 8}
    return grain.experimental.InterleaveIterDataset(shards, **options).__iter__
