"""The least that NumPy needs: random windows of one mapped file at a time, in the loop itself."""

from collections.abc import Iterator

import numpy as np
import torch

from ...workloads import Workload
from ...workloads.common import WINDOW, Epoch


def build(workload: Workload, files: list[str]) -> Epoch:
    maps = [np.asarray(np.memmap(path, np.uint16, "r")) for path in files]
    shards = [ids[: len(ids) // WINDOW * WINDOW].reshape(-1, WINDOW) for ids in maps]
    rng, size = np.random.default_rng(0), workload.batch_size

    def epoch() -> Iterator[torch.Tensor]:
        orders = [rng.permutation(len(windows)) for windows in shards]
        for start in range(0, len(shards[0]), size):
            for windows, order in zip(shards, orders, strict=True):
                yield torch.from_numpy(windows[order[start : start + size]].astype(np.int64))

    return epoch
