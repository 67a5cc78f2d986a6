"""Rows that cost a set time each, for `benchmarks.waiting` and `benchmarks.overheads`.

Workers import this, so it must not import torch.
"""

import json
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from . import SHARDS

TOKENS = 62
ROW_BYTES = 512  # about, both as JSON and decoded
SLEEP_PER_ROW = 25e-6  # seconds
SCHEMA = pa.schema({"id": pa.int64(), "tokens": pa.list_(pa.int64())})


def tokens(rows: int) -> np.ndarray:
    """With its separator, a token of six digits takes as many bytes in JSON as in int64."""
    return np.random.default_rng(0).integers(100_000, 1_000_000, size=(rows, TOKENS))


def write(folder: Path, rows: int) -> list[Path]:
    """Shards of JSON lines, whose ids count from 0."""
    lines = [
        json.dumps({"id": number, "tokens": row}) + "\n"
        for number, row in enumerate(tokens(rows).tolist())
    ]
    paths = [folder / f"part-{shard}.jsonl" for shard in range(SHARDS)]
    for shard, path in enumerate(paths):
        path.write_text("".join(lines[shard::SHARDS]))
    return paths


def spend(cpu_seconds: float) -> None:
    """Compute by this thread's CPU clock, so that time spent waiting for a core does no work."""
    end = time.thread_time() + cpu_seconds
    while time.thread_time() < end:
        sum(range(200))


def prepare(batch: pa.RecordBatch, *, cpu_seconds_per_row: float) -> pa.RecordBatch:
    spend(batch.num_rows * cpu_seconds_per_row)
    return batch


def sleep_for_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    time.sleep(len(batch) * SLEEP_PER_ROW)
    return batch


class SleepyDataset:
    def __init__(self, rows: int) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> int:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[int]:
        time.sleep(len(indices) * SLEEP_PER_ROW)
        return indices
