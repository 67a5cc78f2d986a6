"""Jobs that strain memory. Their files are mostly links to one, so they are quick to write.

They have their full size from a scale of 0.5 on, as they must outgrow their buffers.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import ringfeed

from .common import WORKERS

_SOURCES = 100
_SHARDS_OF_A_SOURCE = 16
_EXPANSION = 100


class Strain(NamedTuple):
    write: Callable[[Path, float], list[str]]
    loader: Callable[[list[str]], Any]
    epochs: int


def _rows(full: int, scale: float) -> int:
    return max(1, round(full * min(1, 2 * scale)))


def _write_sources(folder: Path, scale: float) -> list[str]:
    rng, shard = np.random.default_rng(0), folder / "shard"
    lines = (f'{{"text":"{rng.bytes(50).hex()}"}}\n' for _ in range(_rows(160_000, scale)))
    shard.write_bytes(pa.compress("".join(lines).encode(), "zstd", asbytes=True))
    sources = [folder / str(number) for number in range(_SOURCES)]
    for source in sources:
        source.mkdir()
        for number in range(_SHARDS_OF_A_SOURCE):
            os.link(shard, source / f"{number}.jsonl.zst")
    return list(map(str, sources))


def _mix(paths: list[str]) -> Any:
    """Its two epochs last through several windows of each source."""
    mixed = ringfeed.mix([ringfeed.read(path) for path in paths], weights=[1] * len(paths))
    steps = max(1, os.path.getsize(Path(paths[0], "0.jsonl.zst")) // 8192)
    return ringfeed.Loader(
        mixed, 4096, shuffle=True, seed=0, steps_per_epoch=steps, num_workers=WORKERS
    )


def _write_numbers(folder: Path, scale: float) -> list[str]:
    paths = [str(folder / f"{number}.parquet") for number in range(64)]
    pq.write_table(pa.table({"x": np.arange(_rows(1_000_000, scale))}), paths[0])
    for path in paths[1:]:
        os.link(paths[0], path)
    return paths


def _expand(batch: pa.RecordBatch) -> dict[str, np.ndarray]:
    return {"x": np.repeat(batch["x"].to_numpy(), _EXPANSION)}


def _expanding_map(paths: list[str]) -> Any:
    """A whole pass would be 51 GB, so an epoch is as much as a fifth of one file gives."""
    records = ringfeed.read(paths).map_batches(_expand, batch_size=100)
    steps = max(1, pq.read_metadata(paths[0]).num_rows * _EXPANSION // 5 // 4096)
    return ringfeed.Loader(
        records,
        4096,
        shuffle=True,
        seed=0,
        shuffle_buffer_bytes=16 << 20,
        steps_per_epoch=steps,
        num_workers=WORKERS,
    )


def _write_uneven(folder: Path, scale: float) -> list[str]:
    """One file of 150 MB, which lands on another worker each epoch, and ten of 10 MB."""
    paths = [str(folder / f"{number}.parquet") for number in range(11)]
    value = pa.scalar(bytes(1024), pa.binary(1024))
    for path, rows in zip(paths, [150_000] + [10_000] * 10, strict=True):
        pq.write_table(pa.table({"x": pa.repeat(value, _rows(rows, scale))}), path)
    return paths


def _eight_workers(paths: list[str]) -> Any:
    records = ringfeed.read(paths)
    return ringfeed.Loader(
        records, 256, shuffle=True, seed=0, shuffle_buffer_bytes=64 << 20, num_workers=8
    )


STRAINS = {
    "mix_of_100": Strain(_write_sources, _mix, epochs=2),
    "expanding_map": Strain(_write_numbers, _expanding_map, epochs=2),
    "eight_workers": Strain(_write_uneven, _eight_workers, epochs=50),
}
