"""A shard's finished batches through pyarrow's C++ readers, as an expert would make them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet
import torch
from pyarrow import csv

from ..common import DENSE, SPARSE
from ..workloads import Workload

MIB = 2**20


def batches(workload: Workload, path: str) -> Iterator[Any]:
    return _READERS[workload.format](path, workload.batch_size)


def _lines(path: str, size: int) -> Iterator[Any]:
    chunks = csv.open_csv(
        path,
        read_options=csv.ReadOptions(use_threads=False, block_size=MIB, column_names=["text"]),
        parse_options=csv.ParseOptions(delimiter="\x01", quote_char=False),
    )
    return _cut(chunks, size)


def _jsonl(path: str, size: int) -> Iterator[Any]:
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=MIB)
    return _cut(pyarrow.json.open_json(path, read_options=options), size)


def _csv(path: str, size: int) -> Iterator[Any]:
    chunks = csv.open_csv(
        path,
        read_options=csv.ReadOptions(use_threads=False, block_size=8 * MIB),
        convert_options=csv.ConvertOptions(column_types=dict.fromkeys(DENSE, pa.float32())),
    )
    return _shuffled_clicks(chunks, size)


def _parquet(path: str, size: int) -> Iterator[Any]:
    file = pyarrow.parquet.ParquetFile(path)
    return _shuffled_clicks(file.iter_batches(2**15, use_threads=False), size)


def _arrow(path: str, size: int) -> Iterator[Any]:
    """The stored batches already have the job's size."""
    file = pa.ipc.open_file(pa.memory_map(path))
    for batch in map(file.get_batch, range(file.num_record_batches)):
        yield {"image": torch.from_numpy(~batch["image"].to_numpy_ndarray())}


def _cut(chunks: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """Compact copies, since pickling a slice sends all of its chunk."""
    for chunk in chunks:
        for start in range(0, chunk.num_rows, size):
            yield pa.concat_batches([chunk.slice(start, size)])


def _shuffled_clicks(chunks: Iterable[pa.RecordBatch], size: int) -> Iterator[Any]:
    rng = np.random.default_rng(0)
    for chunk in chunks:
        label = chunk["label"].to_numpy()
        dense, sparse = (chunk.select(names).to_tensor().to_numpy() for names in (DENSE, SPARSE))
        order = rng.permutation(chunk.num_rows)
        for start in range(0, chunk.num_rows, size):
            rows = order[start : start + size]
            yield {
                "label": torch.from_numpy(label.take(rows)),
                "dense": torch.from_numpy(dense.take(rows, axis=0)),
                "sparse": torch.from_numpy(sparse.take(rows, axis=0)),
            }


_READERS = {"lines": _lines, "jsonl": _jsonl, "csv": _csv, "parquet": _parquet, "arrow": _arrow}
