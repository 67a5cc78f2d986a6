"""SPDL, on two threads of the training process. It shuffles only the shards."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from spdl.io import iter_tarfile
from spdl.pipeline import PipelineBuilder

from ...workloads import Workload
from ...workloads.common import WORKERS, Epoch
from .common import Crop, crop_of


def build(workload: Workload, files: list[str], library: str) -> Epoch:
    collate = partial(_collate, crop_of(workload, library))

    def epoch() -> Iterator[Any]:
        builder = PipelineBuilder().add_source(_photos(random.sample(files, len(files))))
        builder = builder.aggregate(workload.batch_size).pipe(collate, concurrency=WORKERS)
        pipeline = builder.add_sink(4 * WORKERS).build(num_threads=WORKERS)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def _photos(files: list[str]) -> Iterator[tuple[bytes, int]]:
    for path in files:
        with open(path, "rb") as file:
            contents = (bytes(content) for _, content in iter_tarfile(file))
            for jpeg in contents:
                yield jpeg, int(next(contents))


def _collate(crop: Crop, photos: list[tuple[bytes, int]]) -> dict[str, np.ndarray]:
    jpegs, labels = zip(*photos, strict=True)
    return {"image": np.stack([crop(jpeg) for jpeg in jpegs]), "label": np.array(labels)}
