"""litdata's loader of tokens, on a copy in its own format. Writing that isn't timed."""

import tempfile

import litdata
import numpy as np
import torch
from litdata.streaming import Cache, TokensLoader

from ...workloads import Workload
from ...workloads.common import WINDOW, WORKERS, Epoch

_ITEM_IDS = 64 * WINDOW


def build(workload: Workload, files: list[str], backend: str) -> Epoch:
    folder = tempfile.mkdtemp()
    _convert(files, folder)
    windows = litdata.StreamingDataset(folder, item_loader=TokensLoader(WINDOW), shuffle=True)
    loader = litdata.StreamingDataLoader(
        windows,
        batch_size=workload.batch_size,
        collate_fn=_widened,
        backend=backend,
        num_workers=WORKERS,
        prefetch_factor=4,
        persistent_workers=True,
    )
    return lambda: loader


def _convert(files: list[str], folder: str) -> None:
    cache, number = Cache(folder, chunk_bytes="64MB", item_loader=TokensLoader()), 0
    for path in files:
        ids = np.fromfile(path, np.uint16)
        for start in range(0, len(ids), _ITEM_IDS):
            cache[number] = ids[start : start + _ITEM_IDS]
            number += 1
    cache.done()
    cache.merge()


def _widened(rows: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.stack(rows).astype(np.int64))
