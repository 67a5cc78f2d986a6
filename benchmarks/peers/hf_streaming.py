"""Hugging Face datasets, streaming at its fastest: Arrow batches, with no shuffle or tensors."""

from collections.abc import Iterator
from typing import Any

import datasets
import pyarrow as pa
from torch.utils.data import DataLoader, IterableDataset

from ..common import WORKERS, Epoch
from ..workloads import Workload

_BUILDERS = {"lines": "text", "jsonl": "json", "csv": "csv", "parquet": "parquet"}


class _Batches(IterableDataset):
    def __init__(self, stream: Any, size: int) -> None:
        self.stream, self.size = stream, size

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        # datasets deals the shards to DataLoader's workers by itself.
        for table in self.stream.with_format("arrow").iter(batch_size=self.size):
            yield pa.concat_batches(table.to_batches())


def build(workload: Workload, files: list[str]) -> Epoch:
    builder = _BUILDERS[workload.format]
    stream = datasets.load_dataset(builder, data_files=files, streaming=True)["train"]
    batches = _Batches(stream, workload.batch_size)
    loader = DataLoader(batches, batch_size=None, num_workers=WORKERS, persistent_workers=True)
    return lambda: loader
