"""A DataLoader fed one record at a time, as tutorials teach. It shuffles only a Dataset."""

import csv
import gzip
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from ..workloads import Workload
from ..workloads.common import DENSE, MOST_TAGS, SPARSE, Epoch, decode, s3_filesystem
from ..workloads.samples import Samples
from .dataloader import over_dataset, over_shards

# A click's cells in a line of CSV.
_LABEL = 0
_COUNTS = slice(1, 1 + len(DENSE))
_REST = slice(1 + len(DENSE), None)


def build(workload: Workload, files: list[str]) -> Epoch:
    if workload.format is None:
        return over_dataset(Samples(*files), workload.batch_size, shuffle=workload.shuffled)
    read = _READERS.get(workload.name) or _READERS[workload.format]
    return over_shards(files, read, workload.batch_size)


def _lines(path: str, opener: Callable[..., Any] = open) -> Iterator[str]:
    with opener(path, "rt", encoding="utf-8") as file:
        for line in file:
            yield line[:-1]


def _jsonl(path: str, opener: Callable[..., Any] = open) -> Iterator[Any]:
    with opener(path, "rb") as file:
        yield from map(json.loads, file)


def _zstd_jsonl(path: str) -> Iterator[Any]:
    import zstandard

    with zstandard.open(path, "rt", encoding="utf-8") as file:
        yield from map(json.loads, file)


def _messy_csv(path: str) -> Iterator[Any]:
    with open(path, encoding="utf-8", newline="") as file:
        file.readline()
        for cells in csv.reader(file):
            dense = np.array([cell or "nan" for cell in cells[_COUNTS]], np.float32)
            yield {"label": int(cells[_LABEL]), "dense": dense, "strings": cells[_REST]}


def _csv(path: str) -> Iterator[Any]:
    with open(path, encoding="utf-8") as file:
        file.readline()
        for line in file:
            cells = line.split(",")
            yield _click(cells[_LABEL], cells[_COUNTS], cells[_REST])


def _parquet(path: Any) -> Iterator[Any]:
    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(4096):
        for row in batch.to_pylist():
            yield _click(row["label"], [row[n] for n in DENSE], [row[n] for n in SPARSE])


def _remote_parquet(path: str) -> Iterator[Any]:
    return _parquet(s3_filesystem().open_input_file(path.removeprefix("s3://")))


def _ragged_parquet(path: str) -> Iterator[Any]:
    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(4096):
        for row in batch.to_pylist():
            dense = [row[n] or 0 for n in DENSE]
            sparse = [-1 if row[n] is None else row[n] for n in SPARSE]
            yield _click(row["label"], dense, sparse) | _tags(row["tags"] or [])


def _ragged_tfrecord(path: str) -> Iterator[Any]:
    from tfrecord.reader import tfrecord_loader

    for row in tfrecord_loader(path, index_path=None):
        dense = [row[n][0] if n in row else 0 for n in DENSE]
        sparse = [row[n][0] if n in row else -1 for n in SPARSE]
        yield _click(row["label"][0], dense, sparse) | _tags(row.get("tags", []))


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


def _tags(tags: Any) -> dict[str, Any]:
    padded = np.full(MOST_TAGS, -1)
    padded[: len(tags)] = tags
    return {"tags": padded}


# By workload, or else by format.
_READERS = {
    "lines": _lines,
    "jsonl": _jsonl,
    "csv": _csv,
    "parquet": _parquet,
    "tfrecord": _tfrecord,
    "arrow": _arrow,
    "tar": _tar,
    "messy_csv": _messy_csv,
    "ragged_tfrecord": _ragged_tfrecord,
    "ragged_parquet": _ragged_parquet,
    "lines_gzip": partial(_lines, opener=gzip.open),
    "docs_gzip": partial(_jsonl, opener=gzip.open),
    "docs_zstd": _zstd_jsonl,
    "clicks_s3": _remote_parquet,
}
