"""Polars' streaming engine: a very fast parser, with no shuffle, ranks or resume."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import polars as pl

from ..workloads import Workload
from ..workloads.common import (
    BUCKETS,
    DENSE,
    S3_ENDPOINT,
    S3_KEY,
    S3_REGION,
    S3_SECRET,
    SPARSE,
    Epoch,
)

_FLOATS = dict.fromkeys(DENSE, pl.Float32)


def build(workload: Workload, files: list[str]) -> Epoch:
    scan = _SCANS.get(workload.name) or _SCANS[workload.format]

    def epoch() -> Iterator[Any]:
        frames = scan(files).collect_batches(chunk_size=workload.batch_size)
        if workload.name == "ragged_parquet":
            return map(_ragged_matrices, frames)
        if workload.name.startswith("clicks") or workload.name == "messy_hashed":
            return map(_matrices, frames)
        return iter(frames)

    return epoch


def _matrices(frame: pl.DataFrame) -> dict[str, Any]:
    return {
        "dense": frame.select(DENSE).to_numpy(order="c"),
        "sparse": frame.select(SPARSE).to_numpy(order="c"),
    }


def _ragged_matrices(frame: pl.DataFrame) -> dict[str, Any]:
    from .matrices import padded

    return _matrices(frame) | {"tags": padded(frame["tags"].to_arrow())}


def _filled_parquet(files: list[str]) -> pl.LazyFrame:
    fills = pl.col(DENSE).fill_null(0), pl.col(SPARSE).fill_null(-1)
    return pl.scan_parquet(files).with_columns(*fills)


def _hashed_csv(files: list[str]) -> pl.LazyFrame:
    """With Polars' own hash, which may change with its version."""
    hashed = (pl.col(SPARSE).hash() % BUCKETS).reinterpret(signed=True)
    return _SCANS["messy_csv"](files).select("label", pl.col(DENSE).fill_null(0), hashed)


def _piped_jsonl(files: list[str]) -> pl.LazyFrame:
    """Polars can't stream a pipe, so it is given all the bytes at once."""
    with open(files[0], "rb") as pipe:
        return pl.scan_ndjson(pipe.read())


def _remote_parquet(files: list[str]) -> pl.LazyFrame:
    options = {
        "aws_endpoint_url": os.environ[S3_ENDPOINT],
        "aws_allow_http": "true",
        "aws_region": S3_REGION,
        "aws_access_key_id": S3_KEY,
        "aws_secret_access_key": S3_SECRET,
    }
    return pl.scan_parquet(files, storage_options=options, credential_provider=None)


# By workload, or else by format. Polars decompresses what it finds compressed.
_SCANS = {
    "lines": partial(pl.scan_csv, has_header=False, separator="\x01", quote_char=None),
    "jsonl": pl.scan_ndjson,
    "csv": partial(pl.scan_csv, schema_overrides=_FLOATS),
    "parquet": pl.scan_parquet,
    "messy_csv": partial(pl.scan_csv, schema_overrides=_FLOATS | dict.fromkeys(SPARSE, pl.String)),
    "messy_hashed": _hashed_csv,
    "ragged_parquet": _filled_parquet,
    "docs_fifo": _piped_jsonl,
    "clicks_s3": _remote_parquet,
}
