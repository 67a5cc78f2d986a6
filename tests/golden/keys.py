"""The caches whose keys are pinned. Add recipes freely, but never change or remove one.

A key holds its files' paths and times, its code's bytecode, and the versions of the libraries that
the code names. `same_everywhere` fixes all but the bytecode, which is that of one Python version.
"""

import os
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import ringfeed
from golden import user_code
from golden.cases import disk, own_format
from golden.indexed import after, table
from golden.inputs import unpack

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
ROOT = Path("/proc/self/cwd")
FOLDERS = ("csv", "jsonl-zstd", "parquet", "hive-parquet", "images", "tokens", "slots*")


def over_cache(records):
    return records.cache(ROOT / "inner").take(9)


def captures(value):
    return table(lambda records: records.map_batches(user_code.capturing(value)))


WITHOUT_CODE = {
    "table": table(),
    "table columns": lambda root: ringfeed.read(pa.table({"a": [1], "b": ["x"]}), columns=["b"]),
    "select": table(lambda r: r.select(["seconds", "id"])),
    "filter": table(lambda r: r.filter(pc.field("id") > 9)),
    "split": table(lambda r: r.split([0.7, 0.3], seed=3)[1]),
    "split twice": table(lambda r: r.split([0.7, 0.3])[0].split([0.5, 0.5], seed=1)[1]),
    "split by": table(lambda r: r.split([0.7, 0.3], by="id")[0]),
    "take": table(lambda r: r.take(9)),
    "pack": table(lambda r: r.pack("tokens", 16, eos=1, attention_mask=True)),
    "pack whole": table(
        lambda r: r.pack(["tokens"], 32, pad={"tokens": -1}, split=False, attention_mask=True)
    ),
    "cache of a cache": table(over_cache),
    "csv": disk("csv"),
    "csv options": disk("csv", columns=["id", "^x"], schema={"id": pa.int32()}, delimiter=","),
    "csv split take": after(disk("csv"), lambda r: r.split([0.7, 0.3])[0].take(9)),
    "jsonl-zstd skip": disk("jsonl-zstd", on_error="skip"),
    "parquet filter": after(disk("parquet"), lambda r: r.filter(pc.field("id") > 9)),
    "parquet offsets": disk("parquet", columns=["id", "__offset__"]),
    "hive-parquet": disk("hive-parquet"),
    "images": disk("images"),
    "images split": after(disk("images"), lambda r: r.split([0.7, 0.3])[1]),
    "tokens": disk("tokens", "tokens", dtype="uint16", length=9, overlap=1),
}
WITH_CODE = {
    "Reader": own_format("slots", user_code.Lengths),
    "FramedReader": own_format("slots-damaged", user_code.Numbers, on_error="skip"),
    "IndexedReader": own_format("slots", user_code.Slots),
    "IndexedReader damaged": own_format("slots-damaged", user_code.CheckedSlots, on_error="skip"),
    "IndexedReader options": own_format("slots", user_code.WideSlots, width=200),
    "IndexedReader offsets": own_format("slots", user_code.Slots, columns=["id", "__offset__"]),
    "map": table(lambda r: r.map_batches(user_code.doubled)),
    "map options": table(lambda r: r.map_batches(user_code.doubled, batch_size=7, keep=True)),
    "map partial": table(lambda r: r.map_batches(partial(user_code.doubled))),
    "filter function": table(lambda r: r.filter(user_code.is_even)),
    "captures Hash": captures(ringfeed.Hash(["id"], buckets=100)),
    "captures Pad": captures(ringfeed.Pad("tokens", fill=-1)),
    "captures Stack": captures(ringfeed.Stack(["id", "seconds"], dtype="float32")),
    "captures Image": captures(ringfeed.Image("bytes", 4, crop="random", mean=0.5, std=0.25)),
    "captures TensorId": captures(ringfeed.TensorId("tokens", 1)),
    "captures classes": captures([ringfeed.Pad, ringfeed.ReadError, ringfeed.WorkerError]),
    "captures the module": captures(ringfeed),
}
RECIPES = WITHOUT_CODE | WITH_CODE


def set_times(root):
    for pattern in FOLDERS:
        for path in root.glob(f"{pattern}/**/*"):
            os.utime(path, (1_700_000_000, 1_700_000_000))


@contextmanager
def same_everywhere(root, versions):
    """Makes `ROOT` lead to `root`, and gives the libraries the versions that a fixture had."""
    before = Path.cwd()
    os.chdir(root)
    try:
        with (
            mock.patch.object(np, "__version__", versions["numpy"]),
            mock.patch.object(pa, "__version__", versions["pyarrow"]),
        ):
            yield
    finally:
        os.chdir(before)


def cached(name, folder):
    key = {"revision": 3} if name == "take" else None
    return RECIPES[name](ROOT).cache(folder, key=key)


def describe():
    versions, keys = {"numpy": np.__version__, "pyarrow": pa.__version__}, {}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        unpack(root)
        set_times(root)
        with same_everywhere(root, versions):
            for number, name in enumerate(RECIPES):
                print(name, file=sys.stderr)
                pa.table(cached(name, root / f"cache-{number}"))
                (built,) = (root / f"cache-{number}").glob("ringfeed-*")
                keys[name] = built.name
    return {"python": PYTHON, "versions": versions, "keys": keys}
