"""The job's batches from a library's Arrow blocks."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ...workloads import Workload
from ..matrices import click_matrices


def batches(workload: Workload, blocks: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    size, rng = workload.batch_size, np.random.default_rng(0)
    for block in blocks:
        starts = range(0, len(block), size)
        if not workload.shuffled:
            yield from (block.slice(start, size) for start in starts)
            continue
        whole, order = _matrices(block), rng.permutation(len(block))
        for start in starts:
            rows = order[start : start + size]
            yield {name: torch.from_numpy(whole[name].take(rows, axis=0)) for name in whole}


def _matrices(block: pa.RecordBatch) -> dict[str, np.ndarray]:
    if "dense" not in block.schema.names:
        return click_matrices(block)
    names = ("dense", "sparse")
    stacked = {name: block[name].flatten().to_numpy().reshape(len(block), -1) for name in names}
    return stacked | {"label": block["label"].to_numpy()}
