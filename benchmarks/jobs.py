"""ringfeed's job on each workload: two workers, and default settings otherwise."""

from typing import Any

import numpy as np
import pyarrow as pa

import ringfeed

from .common import DENSE, SPARSE, WORKERS, decode


def text(files: list[str], batch_size: int) -> Any:
    return ringfeed.Loader(ringfeed.read(files), batch_size, num_workers=WORKERS)


def clicks_csv(files: list[str], batch_size: int) -> Any:
    return _clicks(ringfeed.read(files, schema=dict.fromkeys(DENSE, pa.float32())), batch_size)


def clicks_parquet(files: list[str], batch_size: int) -> Any:
    return _clicks(ringfeed.read(files), batch_size)


def clicks_tfrecord(files: list[str], batch_size: int) -> Any:
    schema = dict.fromkeys(["label", *SPARSE], pa.int64()) | dict.fromkeys(DENSE, pa.float32())
    return _clicks(ringfeed.read(files, schema=schema), batch_size)


def tensors(files: list[str], batch_size: int) -> Any:
    return ringfeed.Loader(ringfeed.read(files), batch_size, num_workers=WORKERS, transform=_invert)


def images(files: list[str], batch_size: int) -> Any:
    return ringfeed.Loader(ringfeed.read(files), batch_size, num_workers=WORKERS, transform=_decode)


def _clicks(records: Any, batch_size: int) -> Any:
    layout = {"label": "label", "dense": ringfeed.Stack(DENSE), "sparse": ringfeed.Stack(SPARSE)}
    return ringfeed.Loader(records, batch_size, num_workers=WORKERS, shuffle=True, tensors=layout)


def _invert(batch: pa.RecordBatch) -> dict[str, np.ndarray]:
    return {"image": ~batch["image"].to_numpy_ndarray()}


def _decode(batch: pa.RecordBatch) -> dict[str, np.ndarray]:
    return {
        "image": np.stack([decode(jpeg) for jpeg in batch["jpg"].to_pylist()]),
        "label": np.array([int(digits) for digits in batch["cls"].to_pylist()], np.int64),
    }
