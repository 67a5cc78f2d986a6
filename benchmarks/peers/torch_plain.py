"""A DataLoader fed one record at a time, as tutorials teach. It doesn't even shuffle."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from ..common import DENSE, SPARSE, Epoch, decode
from ..workloads import Workload
from .dataloader import over_shards


def build(workload: Workload, files: list[str]) -> Epoch:
    return over_shards(files, _READERS[workload.format], workload.batch_size)


def _lines(path: str) -> Iterator[str]:
    with open(path, encoding="utf-8") as file:
        for line in file:
            yield line[:-1]


def _jsonl(path: str) -> Iterator[Any]:
    with open(path, "rb") as file:
        yield from map(json.loads, file)


def _csv(path: str) -> Iterator[Any]:
    with open(path, encoding="utf-8") as file:
        file.readline()
        for line in file:
            cells = line.split(",")
            yield _click(cells[0], cells[1:14], cells[14:])


def _parquet(path: str) -> Iterator[Any]:
    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(4096):
        for row in batch.to_pylist():
            yield _click(row["label"], [row[n] for n in DENSE], [row[n] for n in SPARSE])


def _tfrecord(path: str) -> Iterator[Any]:
    from tfrecord.reader import tfrecord_loader

    for row in tfrecord_loader(path, index_path=None):
        yield _click(row["label"][0], [row[n][0] for n in DENSE], [row[n][0] for n in SPARSE])


def _arrow(path: str) -> Iterator[Any]:
    file = pa.ipc.open_file(pa.memory_map(path))
    for batch in map(file.get_batch, range(file.num_record_batches)):
        yield from ({"image": ~pixels} for pixels in batch["image"].to_numpy_ndarray())


def _tar(path: str) -> Iterator[Any]:
    from webdataset import WebDataset

    for sample in WebDataset(path, shardshuffle=False, workersplitter=None):
        yield {"image": decode(sample["jpg"]), "label": int(sample["cls"])}


def _click(label: Any, dense: list[Any], sparse: list[Any]) -> dict[str, Any]:
    return {
        "label": int(label),
        "dense": np.array(dense, np.float32),
        "sparse": np.array(sparse, np.int64),
    }


_READERS = {
    "lines": _lines,
    "jsonl": _jsonl,
    "csv": _csv,
    "parquet": _parquet,
    "tfrecord": _tfrecord,
    "arrow": _arrow,
    "tar": _tar,
}
