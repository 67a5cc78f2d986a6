"""DataLoader on a mapped Hugging Face data set, with each batch padded to its longest row."""

from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader

from ...workloads import Workload
from ...workloads.common import IGNORED, WORKERS, Epoch

_ROWS = 32  # about as many real tokens as a batch of buckets has


def build(workload: Workload, files: list[str]) -> Epoch:
    """The conversion to Arrow files isn't timed."""
    chats = datasets.Dataset.from_parquet(files).with_format("numpy")
    options = {"num_workers": WORKERS, "prefetch_factor": 4, "persistent_workers": True}
    loader = DataLoader(chats, _ROWS, shuffle=True, collate_fn=_padded, **options)
    return lambda: loader


def _padded(chats: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    longest, batch = max(len(chat["labels"]) for chat in chats), {}
    for name, fill in (("input_ids", 0), ("labels", IGNORED)):
        rows = np.full((len(chats), longest), fill, np.int64)
        for row, chat in zip(rows, chats, strict=True):
            row[: len(chat[name])] = chat[name]
        batch[name] = torch.from_numpy(rows)
    return batch
