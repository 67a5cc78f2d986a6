"""Parquet of many shapes and writers, in order: the rate beside Polars, and CPU beside pyarrow."""

import argparse
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.random import Generator, default_rng

import ringfeed

from .harness import report
from .harness.measure import measure
from .harness.trial import OFFLINE
from .workloads.common import SHARDS, VOCABULARY, WORKERS
from .workloads.writers import mixed_table, texts


class Shape(NamedTuple):
    """One file of about 60 MB decoded. The other shards are links to it."""

    table: Callable[[Generator], pa.Table]
    batch_size: int
    row_group: int
    codec: str = "snappy"
    writer: str = "pyarrow"
    is_stacked: bool = False  # into one matrix of all the columns


def _chats(rng: Generator) -> pa.Table:
    offsets = np.append(0, 2 * rng.integers(1, 5, 20_000).cumsum())
    roles = pa.array(["user", "assistant"]).take(np.arange(offsets[-1]) % 2)
    turns = pa.StructArray.from_arrays(
        [roles, texts(rng, offsets[-1], typical_words=60)], ["role", "content"]
    )
    return pa.table({"messages": pa.ListArray.from_arrays(offsets, turns)})


def _vectors(rng: Generator) -> pa.Table:
    vectors = pa.ListArray.from_arrays(np.arange(20_001) * 768, rng.random(20_000 * 768, "f4"))
    return pa.table({"id": np.arange(20_000), "vector": vectors})


def _floats(columns: int) -> Callable[[Generator], pa.Table]:
    rows = 16_000_000 // columns
    return lambda rng: pa.table({f"x{n}": rng.random(rows, "f4") for n in range(columns)})


def _documents(rng: Generator) -> pa.Table:
    return pa.table({"score": rng.random(20_000), "text": texts(rng, 20_000, typical_words=400)})


def _images(rng: Generator) -> pa.Table:
    """As Hugging Face stores them. Random bytes compress as JPEGs do."""
    sizes = rng.integers(40_000, 180_000, 600).tolist()
    images = [{"bytes": rng.bytes(size), "path": f"{n}.jpg"} for n, size in enumerate(sizes)]
    return pa.table({"image": images, "label": rng.integers(1000, size=len(sizes))})


def _ids(rng: Generator) -> pa.Table:
    sizes = rng.lognormal(np.log(300), 0.8, 40_000).astype(int).clip(8, 4096)
    ids = (rng.zipf(1.1, sizes.sum()) % VOCABULARY).astype(np.int32)
    return pa.table({"input_ids": pa.ListArray.from_arrays(np.append(0, sizes.cumsum()), ids)})


def _narrow(rng: Generator) -> pa.Table:
    rows = 2_000_000
    columns = {f"flag{n}": rng.random(rows) < 0.3 for n in range(4)}
    columns |= {f"level{n}": rng.integers(100, size=rows, dtype=np.int8) for n in range(4)}
    columns |= {f"count{n}": rng.integers(3000, size=rows, dtype=np.int16) for n in range(4)}
    columns |= {"time": np.arange(rows).astype("datetime64[ms]"), "x": rng.random(rows)}
    return pa.table(columns)


def _halves(rng: Generator) -> pa.Table:
    values = rng.random(40_000 * 768, "f4").astype(np.float16)
    return pa.table({"vector": pa.FixedSizeListArray.from_arrays(values, 768)})


def _categories(rng: Generator) -> pa.Table:
    rows, words = 1_000_000, pa.array([f"category {n}" for n in range(300)])
    picks = {f"kind{n}": rng.integers(len(words), size=rows, dtype="i4") for n in range(6)}
    columns = {name: pa.DictionaryArray.from_arrays(own, words) for name, own in picks.items()}
    return pa.table(columns | {f"x{n}": rng.random(rows) for n in range(4)})


def _decimals(rng: Generator) -> pa.Table:
    rows = 600_000
    amounts = (pa.array(rng.integers(10**7, size=rows), pa.int32()) for _ in range(4))
    columns = {f"price{n}": own.cast(pa.decimal128(15, 2)) for n, own in enumerate(amounts)}
    return pa.table(columns | {"key": np.arange(rows), "note": texts(rng, rows, typical_words=4)})


def _boxes(rng: Generator) -> pa.Table:
    offsets = np.append(0, rng.integers(1, 30, 120_000).cumsum())
    count = offsets[-1]
    corners = pa.ListArray.from_arrays(np.arange(count + 1) * 4, rng.random(count * 4, "f4"))
    items = {"boxes": corners, "labels": rng.integers(80, size=count)}
    return pa.table({name: pa.ListArray.from_arrays(offsets, own) for name, own in items.items()})


def _mixed(rng: Generator) -> pa.Table:
    return mixed_table(rng, 400_000)


SHAPES = {
    "chats": Shape(_chats, 256, 1000),
    "chats_duckdb": Shape(_chats, 256, 122_880, writer="duckdb"),
    "mixed": Shape(_mixed, 4096, 65_536, "zstd"),
    "mixed_polars": Shape(_mixed, 4096, 262_144, "zstd", "polars"),
    "mixed_duckdb": Shape(_mixed, 4096, 122_880, "zstd", "duckdb"),
    "mixed_gzip": Shape(_mixed, 4096, 1 << 20, "gzip"),
    "mixed_lz4": Shape(_mixed, 4096, 1 << 20, "lz4"),
    "categories": Shape(_categories, 4096, 1 << 20),
    "categories_polars": Shape(_categories, 4096, 125_000, "zstd", "polars"),
    "decimals": Shape(_decimals, 4096, 1 << 20),
    "boxes": Shape(_boxes, 256, 1000),
    "narrow": Shape(_narrow, 4096, 1 << 20),
    "vectors": Shape(_vectors, 256, 5000),
    "vectors_polars": Shape(_vectors, 256, 5000, "zstd", "polars"),
    "vectors_half": Shape(_halves, 256, 5000),
    "800_stacked": Shape(_floats(800), 1024, 10_000, is_stacked=True),
    "5000_columns": Shape(_floats(5000), 1024, 3200),
    "long_text": Shape(_documents, 256, 1000),
    "long_text_zstd": Shape(_documents, 256, 10_000, "zstd"),
    "images": Shape(_images, 64, 100),
    "ids": Shape(_ids, 256, 5000),
}


def write(shape: Shape, folder: Path) -> list[str]:
    paths = [folder / f"part-{number}.parquet" for number in range(SHARDS)]
    if not paths[-1].exists():
        folder.mkdir(parents=True, exist_ok=True)
        table, path = shape.table(default_rng(0)), str(paths[0])
        options: Any = {"compression": shape.codec, "row_group_size": shape.row_group}
        if shape.writer == "polars":
            pl.DataFrame(table).write_parquet(path, **options)
        elif shape.writer == "duckdb":
            import duckdb

            duckdb.from_arrow(table).write_parquet(path, **options)
        else:
            pq.write_table(table, path, **options)
        for other in paths[1:]:
            other.unlink(missing_ok=True)
            os.link(path, other)
    return list(map(str, paths))


def loader(shape: Shape, files: list[str], workers: int) -> Any:
    records = ringfeed.read(files)
    tensors = {"x": ringfeed.Stack(records.schema.names)} if shape.is_stacked else None
    return ringfeed.Loader(records, shape.batch_size, tensors=tensors, num_workers=workers)


def polars_epoch(shape: Shape, files: list[str]) -> Iterable[Any]:
    frames = pl.scan_parquet(files).collect_batches(chunk_size=shape.batch_size)
    return (frame.to_numpy(order="c") for frame in frames) if shape.is_stacked else frames


def pyarrow_epoch(files: list[str]) -> Iterator[pa.Table]:
    """Whole row groups are pyarrow's cheapest way."""
    for file in map(pq.ParquetFile, files):
        yield from (file.read_row_group(n, use_threads=False) for n in range(file.num_row_groups))


def cpu_seconds(batches: Iterable[Any]) -> float:
    start = time.process_time()
    for _ in batches:
        pass
    return time.process_time() - start


def compare(shape: Shape, files: list[str], rounds: int, seconds: float) -> list[str]:
    rates, costs = [], []
    for _ in range(rounds):
        with loader(shape, files, WORKERS) as ours:  # closed, so that it reads nothing ahead
            rate = measure(ours.__iter__, seconds, memory=False, whole_epochs=True).rows_per_second
        theirs = measure(
            lambda: polars_epoch(shape, files), seconds, memory=False, whole_epochs=True
        )
        rates.append((rate, rate / theirs.rows_per_second))
        with loader(shape, files[:2], 0) as ours:
            cpu_seconds(ours)
            costs.append(cpu_seconds(ours) / cpu_seconds(pyarrow_epoch(files[:2])))
    rate, ratio = map(median, zip(*rates, strict=True))
    return [report.compact(rate), f"{ratio:.2f}x", f"{median(costs):.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parquet", description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="*", metavar="SHAPE", help=f"default: {' '.join(SHAPES)}")
    add("--rounds", type=int, default=3, help="repeats of each timing (default: 3)")
    add("--seconds", type=float, default=1.0, help="least time measured in each (default: 1)")
    add("--data", type=Path, default=Path(__file__).parent / "data", help="where the data is kept")
    options = parser.parse_args()
    if unknown := set(options.shapes) - SHAPES.keys():
        parser.error(f"unknown shape {min(unknown)!r}. Known: {', '.join(SHAPES)}")
    os.environ.update(OFFLINE)
    print(*(f"- {key}: {value}" for key, value in report.machine().items()), sep="\n")
    rows = []
    for name in options.shapes or SHAPES:
        files = write(SHAPES[name], options.data / "parquet_shapes" / name)
        rows.append([f"`{name}`", *compare(SHAPES[name], files, options.rounds, options.seconds)])
    print(report.table(["Shape", "Rows/s", "Ratio to Polars", "CPU time, to pyarrow's"], rows))


if __name__ == "__main__":
    main()
