"""A shard's finished batches through pyarrow's C++ readers, as an expert would make them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet
import torch
from pyarrow import csv

from ..workloads import Workload
from ..workloads.common import DENSE, SPARSE, s3_filesystem
from .matrices import click_matrices, ragged_matrices

MIB = 2**20


def batches(workload: Workload, path: str) -> Iterator[Any]:
    if workload.oracle == "stored_parquet":
        return pyarrow.parquet.ParquetFile(path).iter_batches(
            workload.batch_size, use_threads=False
        )
    read = _READERS.get(workload.name) or _READERS[workload.format]
    return read(path, workload.batch_size)


def _lines(path: str, size: int) -> Iterator[Any]:
    return _cut(_line_chunks(path, MIB), size)


def _shuffled_lines(path: str, size: int) -> Iterator[Any]:
    return _shuffled(_line_chunks(path, 4 * MIB), size)


def _line_chunks(path: str, block_size: int) -> Iterable[pa.RecordBatch]:
    options = csv.ReadOptions(use_threads=False, block_size=block_size, column_names=["text"])
    return csv.open_csv(path, options, csv.ParseOptions(delimiter="\x01", quote_char=False))


def _jsonl(path: str, size: int) -> Iterator[Any]:
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=MIB)
    return _cut(pyarrow.json.open_json(path, read_options=options), size)


def _piped_jsonl(path: str, size: int) -> Iterator[Any]:
    """One worker has the pipe, so it parses on threads. pyarrow can't open a FIFO by name."""
    options = pyarrow.json.ReadOptions(use_threads=True, block_size=MIB)
    with open(path, "rb") as pipe:
        yield from _cut(pyarrow.json.open_json(pipe, read_options=options), size)


def _csv(path: str, size: int) -> Iterator[Any]:
    chunks = csv.open_csv(
        path,
        read_options=csv.ReadOptions(use_threads=False, block_size=8 * MIB),
        convert_options=csv.ConvertOptions(column_types=dict.fromkeys(DENSE, pa.float32())),
    )
    return _shuffled_clicks(chunks, size)


def _messy_csv(path: str, size: int) -> Iterator[Any]:
    types = dict.fromkeys(DENSE, pa.float32()) | dict.fromkeys(SPARSE, pa.string())
    chunks = csv.open_csv(
        path,
        read_options=csv.ReadOptions(use_threads=False, block_size=2 * MIB),
        convert_options=csv.ConvertOptions(column_types=types),
    )
    return _shuffled(chunks, size)


def _parquet(path: str, size: int) -> Iterator[Any]:
    file = pyarrow.parquet.ParquetFile(path)
    return _shuffled_clicks(file.iter_batches(2**15, use_threads=False), size)


def _ragged_parquet(path: str, size: int) -> Iterator[Any]:
    chunks = pyarrow.parquet.ParquetFile(path).iter_batches(2**16, use_threads=False)
    return _shuffled_clicks(chunks, size, ragged_matrices)


def _remote_parquet(path: str, size: int) -> Iterator[Any]:
    return _shuffled_clicks(_remote_chunks(path), size)


def _remote_chunks(path: str) -> Iterator[pa.RecordBatch]:
    """A row group is one request, and the next two are on their way while it is used."""
    source = _client().open_input_file(path.removeprefix("s3://"))
    metadata = pyarrow.parquet.read_metadata(source)
    opened = partial(pyarrow.parquet.ParquetFile, source, metadata=metadata, pre_buffer=True)

    def read(group: int) -> pa.Table:
        return opened().read_row_group(group, use_threads=False)

    with ThreadPoolExecutor(2) as pool:
        coming: deque[Any] = deque()
        for group in range(metadata.num_row_groups):
            coming.append(pool.submit(read, group))
            if len(coming) > 2:
                yield from coming.popleft().result().to_batches(2**15)
        while coming:
            yield from coming.popleft().result().to_batches(2**15)


_client = cache(s3_filesystem)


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


def _shuffled(chunks: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    for chunk, picks in _draws(chunks, size):
        yield from map(chunk.take, picks)


def _shuffled_clicks(
    chunks: Iterable[pa.RecordBatch],
    size: int,
    matrices: Callable[[pa.RecordBatch], dict[str, np.ndarray]] = click_matrices,
) -> Iterator[Any]:
    for chunk, picks in _draws(chunks, size):
        whole = matrices(chunk)
        for rows in picks:
            yield {name: torch.from_numpy(whole[name].take(rows, axis=0)) for name in whole}


def _draws(chunks: Iterable[pa.RecordBatch], size: int) -> Iterator[Any]:
    """Each chunk, with the row numbers of its shuffled batches."""
    rng = np.random.default_rng(0)
    for chunk in chunks:
        order = rng.permutation(chunk.num_rows)
        yield chunk, [order[start : start + size] for start in range(0, chunk.num_rows, size)]


# By workload, or else by format. pyarrow decompresses what a path's suffix says is compressed.
_READERS = {
    "lines": _lines,
    "jsonl": _jsonl,
    "csv": _csv,
    "parquet": _parquet,
    "arrow": _arrow,
    "messy_csv": _messy_csv,
    "ragged_parquet": _ragged_parquet,
    "lines_shuffled": _shuffled_lines,
    "docs_fifo": _piped_jsonl,
    "clicks_s3": _remote_parquet,
}
