"""Polars' streaming engine: a very fast parser, with no shuffle, ranks or resume."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import polars as pl

from ..common import DENSE, SPARSE, Epoch
from ..workloads import Workload

_SCANS = {
    "lines": partial(pl.scan_csv, has_header=False, separator="\x01", quote_char=None),
    "jsonl": pl.scan_ndjson,
    "csv": partial(pl.scan_csv, schema_overrides=dict.fromkeys(DENSE, pl.Float32)),
    "parquet": pl.scan_parquet,
}


def build(workload: Workload, files: list[str]) -> Epoch:
    def epoch() -> Iterator[Any]:
        frames = _SCANS[workload.format](files).collect_batches(chunk_size=workload.batch_size)
        return map(_matrices, frames) if workload.name.startswith("clicks") else iter(frames)

    return epoch


def _matrices(frame: pl.DataFrame) -> dict[str, Any]:
    return {
        "dense": frame.select(DENSE).to_numpy(order="c"),
        "sparse": frame.select(SPARSE).to_numpy(order="c"),
    }
