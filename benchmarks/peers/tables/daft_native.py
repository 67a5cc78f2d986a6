"""Daft's native runner. Its own shuffle is a global sort, so it isn't used."""

import daft

from ...workloads import Workload
from ...workloads.common import WORKERS, Epoch
from .blocks import batches


def build(workload: Workload, files: list[str]) -> Epoch:
    daft.set_runner_native(num_threads=WORKERS)
    read = daft.read_json if workload.format == "jsonl" else daft.read_parquet
    return lambda: batches(workload, read(files).to_arrow_iter())
