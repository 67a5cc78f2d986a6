"""Hugging Face datasets, streaming at its fastest: Arrow batches, with no shuffle or tensors."""

import os
from collections.abc import Iterator
from typing import Any

import datasets
import pyarrow as pa
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..workloads import Workload
from ..workloads.common import S3_ENDPOINT, S3_KEY, S3_REGION, S3_SECRET, WORKERS, Epoch

_BUILDERS = {"lines": "text", "jsonl": "json", "csv": "csv", "parquet": "parquet"}


class _Batches(IterableDataset):
    def __init__(self, stream: Any, size: int) -> None:
        self.stream, self.size = stream, size

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        # Unlike a loop over rows, `iter` would give every worker all the shards.
        worker = get_worker_info()
        share = self.stream.shard(worker.num_workers, worker.id, contiguous=False)
        for table in share.with_format("arrow").iter(batch_size=self.size):
            yield pa.concat_batches(table.to_batches())


def build(workload: Workload, files: list[str]) -> Epoch:
    builder, options = _BUILDERS[workload.format], _options(workload)
    stream = datasets.load_dataset(builder, data_files=files, streaming=True, **options)["train"]
    batches = _Batches(stream, workload.batch_size)
    loader = DataLoader(batches, batch_size=None, num_workers=WORKERS, persistent_workers=True)
    return lambda: loader


def _options(workload: Workload) -> dict[str, Any]:
    """It is given no `features`: they halve its rate on CSV."""
    if workload.via == "s3":
        client = {"endpoint_url": os.environ[S3_ENDPOINT], "region_name": S3_REGION}
        storage = {"key": S3_KEY, "secret": S3_SECRET, "client_kwargs": client}
        # pyarrow already joins its reads, so a cache would only copy them.
        return {"storage_options": storage | {"default_cache_type": "none"}}
    return {}
