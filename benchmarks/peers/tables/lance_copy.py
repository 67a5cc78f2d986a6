"""Lance, on its own threads and its own copy, which is stored already stacked."""

import lance
import pyarrow as pa
import pyarrow.parquet

from ...workloads import Workload
from ...workloads.common import Epoch, copy_folder
from ..matrices import click_matrices
from .blocks import batches


def build(workload: Workload, files: list[str]) -> Epoch:
    folder = copy_folder(files, "lance")
    if not folder.exists():
        unfinished = folder.with_suffix(".partial")
        for number, path in enumerate(files):
            table = pa.Table.from_batches(
                map(_stacked, pyarrow.parquet.read_table(path).to_batches())
            )
            lance.write_dataset(table, unfinished, mode="append" if number else "overwrite")
        unfinished.rename(folder)
    data = lance.dataset(folder)
    return lambda: batches(workload, data.to_batches(batch_size=32_768))


def _stacked(block: pa.RecordBatch) -> pa.RecordBatch:
    columns = click_matrices(block)
    for name in ("dense", "sparse"):
        columns[name] = pa.FixedSizeListArray.from_arrays(
            columns[name].reshape(-1), columns[name].shape[1]
        )
    return pa.record_batch(columns)
