"""How well one epoch mixes sorted data, by the layout of its files.

python -m benchmarks.shuffle [--mebibytes 512]
"""

import argparse
import json
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import ringfeed

from .harness.report import table

ROW_BYTES = 256
WINDOWS = 32  # in the data, as 8 GiB has with the default buffer
CLASSES = 1000
BATCH_ROWS = 256


class Layout(NamedTuple):
    name: str
    suffix: str
    files: int
    row_groups: int = 1  # in each file
    is_cached: bool = False  # and then shuffled globally


LAYOUTS = (
    Layout("JSON Lines, 1 file", ".jsonl", 1),
    Layout("Arrow, 1 file", ".arrow", 1),
    Layout("Parquet, 32 files of 32 row groups", ".parquet", 32, 32),
    Layout("Parquet, 256 files of 4 row groups", ".parquet", 256, 4),
    Layout("Parquet, 32 files of 1 row group", ".parquet", 32),
    Layout("CSV, 1,024 files", ".csv", 1024),
    Layout("CSV, 256 files", ".csv", 256),
    Layout("CSV, 32 files", ".csv", 32),
    Layout("CSV, 1 file", ".csv", 1),
    Layout("CSV in zstd, 256 files", ".csv.zst", 256),
    Layout("CSV in gzip, 8 files", ".csv.gz", 8),
    Layout('The same, with `cache` and `"global"`', ".csv.gz", 8, is_cached=True),
)


class Quality(NamedTuple):
    classes: float  # in a batch, on average
    correlation: float  # of a row's step with its place in its file


def write(folder: Path, layout: Layout, rows: int) -> None:
    """The rows are numbered through all the files. Their text compresses about as prose does."""
    rng = np.random.default_rng(0)
    texts = pa.array([rng.bytes(40).hex() * 3 for _ in range(1 << 14)])
    for number, ids in enumerate(np.split(np.arange(rows), layout.files)):
        path = folder / f"{number:04}{layout.suffix}"
        part = pa.table({"id": ids, "text": texts.take(ids % len(texts))})
        if layout.suffix == ".jsonl":
            with path.open("w") as file:
                for batch in part.to_batches(1 << 16):
                    file.writelines(f"{json.dumps(row)}\n" for row in batch.to_pylist())
        elif layout.suffix == ".arrow":
            with pa.ipc.new_file(path, part.schema) as writer:
                writer.write_table(part, max_chunksize=1 << 16)
        elif layout.suffix == ".parquet":
            group = len(ids) // layout.row_groups
            pq.write_table(part, path, row_group_size=group, use_dictionary=False)
        else:
            with pa.output_stream(path) as stream:
                pyarrow.csv.write_csv(part, stream)


def quality_of(order: np.ndarray, files: int) -> Quality:
    batches = (order * CLASSES // len(order)).reshape(-1, BATCH_ROWS)
    classes = np.mean([len(np.unique(batch)) for batch in batches])
    places = order % (len(order) // files)
    return Quality(float(classes), np.corrcoef(np.arange(len(order)), places)[0, 1])


def epoch_of(folder: Path, rows: int, is_cached: bool) -> tuple[np.ndarray, bool, float]:
    """The rows' numbers as they come, whether the loader warned, and the time to make it."""
    options = {"shuffle": True, "shuffle_buffer_bytes": rows * ROW_BYTES // WINDOWS}
    records = ringfeed.read(folder)
    if is_cached:
        records, options["shuffle"] = records.cache(folder), "global"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        make = ringfeed.Loader  # which imports torch
        began = time.perf_counter()
        with make(records, 1 << 14, seed=0, **options) as loader:
            seconds = time.perf_counter() - began
            order = np.concatenate([batch["id"].to_numpy().copy() for batch in loader])
    if not np.array_equal(np.sort(order), np.arange(rows)):
        raise SystemExit("The epoch lost or repeated a row.")
    return order, any(warning.category is UserWarning for warning in caught), seconds


def results(rows: int) -> Iterator[list[str]]:
    def cells(name: str, quality: Quality, warned: bool, seconds: float) -> list[str]:
        figures = f"{quality.classes:.0f}", f"{abs(quality.correlation):.2f}"
        return [name, *figures, "Yes" if warned else "No", f"{seconds:.2f}"]

    uniform = np.random.default_rng(0).permutation(rows)
    yield cells("A uniform shuffle", quality_of(uniform, 1), warned=False, seconds=0)
    for layout in LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), layout, rows)
            order, warned, seconds = epoch_of(Path(folder), rows, layout.is_cached)
        yield cells(layout.name, quality_of(order, layout.files), warned, seconds)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=512, help="of rows, in each layout")
    rows = (parser.parse_args(arguments).mebibytes << 20) // ROW_BYTES
    names = ["Layout", "Classes in a batch", "Correlation", "Warns", "Making the loader, s"]
    print(table(names, results(rows)))


if __name__ == "__main__":
    main()
