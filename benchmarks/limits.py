"""Times and sizes that must not grow with the data: `python -m benchmarks.limits`."""

import gzip
import io
import json
import lzma
import os
import resource
import struct
import tempfile
import time
import tracemalloc
import zipfile
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from crc32c import crc32c
from numpy.lib.format import write_array_header_1_0

import ringfeed
from ringfeed import Loader
from ringfeed.order.cursors import SplitOrder, SplitTable
from ringfeed.order.rules import OrderSettings, Rules
from ringfeed.order.shares import share
from ringfeed_readers.io.file import File
from ringfeed_readers.reader import Split

from .harness import process_usage
from .harness.measure import measure
from .workloads.common import WORKERS


def first_batch(make: Callable[[], Any]) -> float:
    """Seconds from `read` to the first batch, the start of the workers included."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        with make() as loader:
            next(iter(loader))
            seconds.append(time.perf_counter() - start)
    return median(seconds)


def many_files(folder: Path) -> None:
    for i in range(20_000):
        (folder / f"{i:05}.jsonl").write_text(f'{{"id": {i}, "text": "row"}}\n' * 20)
    for shuffle in (False, True):
        seconds = first_batch(
            lambda s=shuffle: Loader(
                ringfeed.read(folder), 32, shuffle=s, seed=0, num_workers=WORKERS
            )
        )
        print(f"First batch of 20,000 files, shuffle={shuffle}: {seconds:.2f} s")


def _shuffled_lines(folder: Path, copies: int) -> Loader:
    """64 MB a copy, with a 64 MiB buffer."""
    if not (path := folder / "lines.txt").exists():
        path.write_bytes((b"x" * 127 + b"\n") * 500_000)
    options = {"shuffle": True, "shuffle_buffer_bytes": 64 << 20, "num_workers": WORKERS}
    return Loader(ringfeed.read([path] * copies), 4096, seed=0, **options)


def flat_memory(folder: Path) -> None:
    """Both sizes are sampled as many times. Mapped files are left out."""
    for copies in (16, 160):
        with _shuffled_lines(folder, copies) as loader:
            sampled = islice(loader, 0, None, copies * 2)
            peak = max(process_usage.memory().without_files for _ in sampled)
        print(f"Peak memory on {copies * 64 / 1000:.0f} GB, shuffled: {peak / 1e6:.0f} MB")


def late_resume(folder: Path) -> None:
    with _shuffled_lines(folder, 40) as loader:
        batches = 40 * 500_000 // 4096
        next(islice(loader, batches * 9 // 10, None))
        state = loader.state_dict()

    def resumed() -> Loader:
        loader = _shuffled_lines(folder, 40)
        loader.load_state_dict(state)
        return loader

    fresh = first_batch(lambda: _shuffled_lines(folder, 40))
    print(f"First batch, fresh: {fresh:.2f} s; resumed at 90%: {first_batch(resumed):.2f} s")


def json_array(folder: Path) -> None:
    """The same rows as lines and as one array, for whole epochs that follow a first."""
    rng = np.random.default_rng(0)
    words = [rng.bytes(3).hex() for _ in range(999)] + ['"so"\n']
    rows = [
        json.dumps(
            {
                "id": i,
                "instruction": " ".join(rng.choice(words, 20)),
                "output": " ".join(rng.choice(words, 80)),
            }
        )
        for i in range(1000)
    ]
    for name, size in [("a.jsonl", 5e8), ("a.json", 5e8), ("a.jsonl", 5e9), ("a.json", 5e9)]:
        path, is_array = folder / name, name == "a.json"
        run = "".join(row + (",\n" if is_array else "\n") for row in rows)
        with path.open("w") as file:
            file.write("[" if is_array else "")
            file.writelines([run] * int(size // len(run)))
            file.write(rows[0] + "]" if is_array else rows[0])
        os.sync()  # or the disk's writes would share the cores with the timing
        with Loader(ringfeed.read(path), 256, num_workers=WORKERS) as loader:
            lap = measure(lambda: loader, 3, whole_epochs=True)
        path.unlink()
        figures = (
            f"{lap.rows_per_second:,.0f} rows/s, {(lap.peak_bytes_without_files or 0) / 1e6:.0f} MB"
        )
        print(f"{name} of {size / 1e9:g} GB: {figures}")


def _zipped(name: str, start: bytes) -> bytes:
    """A member of 1 GiB."""
    sink = io.BytesIO()
    with (
        zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(name, "w") as member,
    ):
        member.writelines([start, *[b"x" * (16 << 20)] * 64])
    return sink.getvalue()


def schedule(_: Path) -> None:
    sizes = np.random.default_rng(0).lognormal(0, 0.8, 100_000)
    files = [File(str(i), int(size)) for i, size in enumerate(sizes * 1e14 / sizes.sum())]
    for divisible in (False, True):

        def plan(divisible: bool = divisible) -> None:
            splits = [Split.whole(file, divisible=divisible) for file in files]
            share(
                SplitOrder(SplitTable(splits, 2 << 20), 0, Rules(OrderSettings(), ())), 0, 511, 1024
            )

        start = time.perf_counter()
        plan()
        seconds = time.perf_counter() - start
        tracemalloc.start()
        plan()
        _current, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        what = f"One of 1,024 ranks' share of 100 TB in 100,000 files, {divisible=}"
        print(f"{what}: {seconds:.2f} s, {peak / 1e6:.0f} MB")


def refusals(folder: Path) -> None:
    """It caps this process's memory for good, so it comes last."""
    length = struct.pack("<Q", 1 << 62)
    crc = crc32c(length)
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
    endless = gzip.compress(b"x" * (16 << 20)) * 512
    wide_row = io.BytesIO()
    write_array_header_1_0(wide_row, {"descr": "u1", "fortran_order": False, "shape": (1, 1 << 30)})
    inputs = {
        "deep.json": b"[" * 100_000 + b"]" * 100_000,
        "endless-line.txt.xz": lzma.compress(b"x" * (16 << 20), preset=0) * 512,
        "endless-line.csv.zip": _zipped("a.csv", b""),
        "wide-row.npz": _zipped("x.npy", wide_row.getvalue()),
        "length-2^62.tfrecord": length + struct.pack("<I", masked),
        "length-2^29.rec": struct.pack("<II", 0xCED7230A, (1 << 29) - 1),
        "deep.jsonl": b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}\n",
        **{f"endless-line.{suffix}.gz": endless for suffix in ("txt", "csv", "jsonl")},
    }
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    for name, data in inputs.items():
        (folder / name).write_bytes(data)
        start = time.perf_counter()
        with suppress(ringfeed.ReadError):
            list(Loader(ringfeed.read(folder / name), 4, num_workers=WORKERS))
            raise SystemExit(f"{name} was not refused")
        print(f"Refusing {name} under a 4 GB cap: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    for section in (many_files, flat_memory, late_resume, json_array, schedule, refusals):
        with tempfile.TemporaryDirectory() as scratch:
            section(Path(scratch))
