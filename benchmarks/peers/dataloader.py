"""PyTorch's DataLoader, set up for speed."""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from ..workloads.common import WORKERS, Epoch

Read = Callable[[str], Iterator[Any]]


class _Shards(IterableDataset):
    def __init__(self, files: list[str], read: Read) -> None:
        self.files, self.read = files, read

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        pa.set_cpu_count(max(1, WORKERS // worker.num_workers))  # its share of the cores
        for path in self.files[worker.id :: worker.num_workers]:
            yield from self.read(path)


def over_shards(files: list[str], read: Read, batch_size: int | None) -> Epoch:
    workers = min(WORKERS, len(files))  # a FIFO has one reader
    return over_dataset(_Shards(files, read), batch_size, workers=workers)


def over_dataset(
    dataset: Dataset, batch_size: int | None, *, shuffle: bool = False, workers: int = WORKERS
) -> Epoch:
    loader = DataLoader(
        dataset,
        batch_size,
        shuffle,
        num_workers=workers,
        prefetch_factor=4,
        persistent_workers=True,
    )
    return lambda: loader
