"""Arrow columns of clicks as the job's matrices, with no loop over rows."""

from typing import Any

import numpy as np
import pyarrow as pa

from ..workloads.common import DENSE, MOST_TAGS, SPARSE


def click_matrices(chunk: pa.RecordBatch) -> dict[str, np.ndarray]:
    dense, sparse = (chunk.select(names).to_tensor().to_numpy() for names in (DENSE, SPARSE))
    return {"label": chunk["label"].to_numpy(), "dense": dense, "sparse": sparse}


def ragged_matrices(chunk: pa.RecordBatch) -> dict[str, np.ndarray]:
    fills = {"label": 0} | dict.fromkeys(DENSE, 0) | dict.fromkeys(SPARSE, -1)
    filled = pa.record_batch({name: chunk[name].fill_null(fill) for name, fill in fills.items()})
    return click_matrices(filled) | {"tags": padded(chunk["tags"])}


def padded(tags: Any) -> np.ndarray:
    lengths = tags.value_lengths().fill_null(0).to_numpy()
    matrix = np.full((len(tags), MOST_TAGS), -1)
    matrix[np.arange(MOST_TAGS) < lengths[:, None]] = tags.flatten().to_numpy()
    return matrix
