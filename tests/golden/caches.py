"""A stored cache with a state on it, and what held-out data rests on: the hashes of `split`."""

import base64
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.compute as pc

import ringfeed
from golden.digests import digests
from golden.inputs import text_of, unpack
from golden.keys import PYTHON

FOLDERS = (
    "lines",
    "csv-lz4",
    "jsonl-zstd",
    "parquet",
    "arrow",
    "npy",
    "tfrecord",
    "recordio",
    "tar",
)


def table():
    ids = range(60)
    return pa.table({"id": ids, "text": [text_of(i) for i in ids], "x": [i / 4 for i in ids]})


def cached(folder):
    """Its key holds no path, time or bytecode, so it is the same everywhere."""
    return ringfeed.read(table()).filter(pc.field("id") != 7).select(["id", "text"]).cache(folder)


def with_inputs(batch):
    return {
        "id": batch["id"],
        "text": [Path("suffix.txt").read_text() + os.environ["SUFFIX"]] * len(batch),
    }


def part_with_inputs(folder):
    """The current folder must have `suffix.txt`. Its key holds bytecode, but no path or time."""
    return ringfeed.read(table()).map_batches(with_inputs).cache(folder).split([0.7, 0.3])[0]


@contextmanager
def inputs_in(folder, text="a"):
    before = Path.cwd()
    (folder / "suffix.txt").write_text(text)
    os.chdir(folder)
    try:
        with mock.patch.dict(os.environ, SUFFIX="b"):
            yield
    finally:
        os.chdir(before)


def loader_of(records):
    return ringfeed.Loader(records, 8, shuffle="global", num_workers=0, rank=0, world_size=1)


def files_in(folder):
    found = sorted(folder.glob("ringfeed-*/*"))
    return {str(p.relative_to(folder)): base64.b64encode(p.read_bytes()).decode() for p in found}


def describe_cache():
    with tempfile.TemporaryDirectory() as name:
        with inputs_in(Path(name)):
            part = _stored(part_with_inputs, Path(name, "part"))
        return _stored(cached, Path(name, "whole")) | {"python": PYTHON, "part": part}


def _stored(records_in, folder):
    with loader_of(records_in(folder)) as loader:
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        return {"files": files_in(folder), "state": state, "batches": digests(batches)}


def held_out(root):
    """A digest of each kind of split's smaller part."""
    rows = ringfeed.read(table())
    parts = {name: ringfeed.read(root / name).split([0.8, 0.2], seed=5)[1] for name in FOLDERS}
    parts["below root"] = ringfeed.read(root / "lines").split([0.8, 0.2], root=root)[1]
    parts["table"] = rows.split([0.7, 0.3])[1]
    parts["twice"] = rows.split([0.3, 0.7])[1].split([0.6, 0.4])[1]
    parts |= {f"by {name}": rows.split([0.7, 0.3], by=name)[1] for name in rows.schema.names}
    return {name: digests([pa.table(part)]) for name, part in parts.items()}


def describe_splits():
    with tempfile.TemporaryDirectory() as folder:
        unpack(Path(folder))
        return {"parts": held_out(Path(folder))}
