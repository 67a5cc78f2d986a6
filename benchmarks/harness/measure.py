"""The timing rule, the same for every contender.

One epoch warms up, and whole epochs are then timed until `seconds` have passed. A contender whose
first epoch outlasts twice that is timed on this part of it, from its first batch on. Memory is
sampled afterwards, because reading it slows the processes that are read.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..workloads.common import Epoch
from . import process_usage

SAMPLE_SECONDS = 0.05
PAGE_BYTES = 4096


@dataclass(frozen=True)
class Measurement:
    rows_per_second: float
    cpu_seconds_per_million_rows: float
    own_cpu_microseconds_per_batch: float
    first_batch_seconds: float
    peak_bytes: int | None
    peak_bytes_without_files: int | None
    whole_epochs: bool
    epoch_rows: int | None


def measure(
    epoch: Epoch, seconds: float, *, memory: bool = True, whole_epochs: bool = False
) -> Measurement:
    """With `whole_epochs`, even a long first epoch is finished, and only warms up."""
    start = time.perf_counter()
    batches = iter(epoch())
    first_rows = consume(next(batches))
    first_batch_seconds = time.perf_counter() - start

    lap = _Lap()
    ended = lap.run(batches, limit=None if whole_epochs else 2 * seconds)
    epoch_rows = first_rows + lap.rows if ended else None
    if ended:
        lap = _Lap()
        while not lap.batches or lap.elapsed() < seconds:
            lap.run(epoch())
    elapsed = lap.elapsed()
    own_cpu = time.process_time() - lap.own_cpu
    cpu = process_usage.cpu_seconds() - lap.cpu

    peak = without_files = None
    if memory:
        peak, without_files = _peak_memory(epoch() if ended else batches, limit=seconds)
    return Measurement(
        rows_per_second=lap.rows / elapsed,
        cpu_seconds_per_million_rows=cpu / lap.rows * 1e6,
        own_cpu_microseconds_per_batch=own_cpu / lap.batches * 1e6,
        first_batch_seconds=first_batch_seconds,
        peak_bytes=peak,
        peak_bytes_without_files=without_files,
        whole_epochs=ended,
        epoch_rows=epoch_rows,
    )


def consume(batch: Any) -> int:
    """Count a batch's rows. Every page of its images is touched, as a copy to a GPU would."""
    if not isinstance(batch, dict):
        if getattr(batch, "ndim", 0) == 4:
            _touch(batch)
        return len(batch)
    if "image" in batch:
        _touch(batch["image"])
    return len(next(iter(batch.values())))


def _touch(images: Any) -> None:
    """In the order of its memory, as any other would copy a channels-last batch."""
    np.asarray(images).ravel("K").view(np.uint8)[::PAGE_BYTES].sum()


class _Lap:
    """What has been consumed since its creation, and the clocks at that moment."""

    def __init__(self) -> None:
        self.rows = self.batches = 0
        self.cpu = process_usage.cpu_seconds()
        self.own_cpu = time.process_time()
        self._start = time.perf_counter()

    def elapsed(self) -> float:
        return time.perf_counter() - self._start

    def run(self, batches: Iterable[Any], limit: float | None = None) -> bool:
        """Consume batches, and say whether they ended within the limit."""
        for rows in map(consume, batches):
            self.rows += rows
            self.batches += 1
            if limit is not None and self.elapsed() > limit:
                return False
        return True


def _peak_memory(batches: Iterable[Any], limit: float) -> process_usage.Memory:
    samples = [process_usage.memory()]
    start = sampled = time.perf_counter()
    for _ in map(consume, batches):
        if time.perf_counter() - sampled > SAMPLE_SECONDS:
            samples.append(process_usage.memory())
            sampled = time.perf_counter()
            if sampled - start > limit:
                break
    samples.append(process_usage.memory())
    return process_usage.Memory(
        total=max(sample.total for sample in samples),
        without_files=max(sample.without_files for sample in samples),
    )
