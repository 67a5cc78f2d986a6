"""SPDL has no table reader, so its threads run the tuned pyarrow readers."""

from collections.abc import Iterator
from typing import Any

from spdl.pipeline import PipelineBuilder

from ...workloads import Workload
from ...workloads.common import WORKERS, Epoch
from ..arrow_readers import batches


def build(workload: Workload, files: list[str]) -> Epoch:
    def read(path: str) -> Iterator[Any]:
        yield from batches(workload, path)

    def epoch() -> Iterator[Any]:
        steps = PipelineBuilder().add_source(files).pipe(read, concurrency=WORKERS)
        pipeline = steps.add_sink(8).build(num_threads=WORKERS)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch
