"""Data that a release read by default, and that a later one reads so only with an option."""

import io
import json
import tarfile
import tempfile
import warnings
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

import ringfeed
from golden.digests import digests


class Former(NamedTuple):
    files: dict[str, bytes | str]
    added: dict  # the options of `read` that give the release's rows
    options: dict = {}  # noqa: RUF012  (those that it was given then)
    step: Callable = lambda records: records
    step_now: Callable | None = None


def lines(row, first=""):
    return first + "".join(row.format(n=n, word="abc"[n % 3]) + "\n" for n in range(60))


def tar_of(names):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            if name.endswith(".link"):
                member.type, member.linkname = tarfile.SYMTYPE, "elsewhere"
            else:
                member.size = len(name)
            archive.addfile(member, io.BytesIO(name.encode()))
    return data.getvalue()


def stream_with_no_end():
    table = pa.table({"id": range(60)})
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 20)
    return sink.getvalue()[:-8]


def photos(*folders, suffix="jpg"):
    return {f"{folder}/{n}.{suffix}": f"{folder} {n}" for folder in folders for n in range(15)}


def part(**options):
    return lambda records: records.split([0.7, 0.3], **options)[0]


IDS = lines('{{"id": {n}}}')
CALLS = lines('{{"id": {n}, "call": {{"{word}": 1}}}}')
TOKENS = lines('{{"input_ids": [{n}, 1, 2], "labels": [{n}, 1, 2]}}')
CALL = pa.struct({name: pa.int64() for name in "abc"})

# Each is read from the folder "data", below the current one. Never change or remove a case.
CASES = {
    "header": Former({"a.csv": lines("{word},x{word}", "a,xb\n")}, {"header": True}),
    "no header": Former(
        {"a.csv": lines("{n},{word}", "id,word\n")},
        {"header": False, "schema": {"a": pa.string()}},
        {"column_names": ["a", "b"]},
    ),
    "spaces": Former({"a.csv": lines("{n}, {word}", "id, word\n")}, {"skip_spaces": False}),
    "empty rows": Former(
        {"a.csv": lines("{n},{word}", "id,word\n,\n")}, {"skip_empty_rows": False}
    ),
    "delimiter": Former({"a.csv": lines("{n}::{word}", "id::word\n")}, {"delimiter": ","}),
    "quote": Former({"a.tsv": lines('{n}\t"{word}\n{n}\t{word}"', "id\ttext\n")}, {"quote": None}),
    "unknown numbers": Former(
        {"a.csv": lines("{n},{n}", "id,x\n0,?\n")}, {"schema": {"x": pa.string()}}
    ),
    "objects": Former({"a.jsonl": CALLS}, {"schema": {"call": CALL}}),
    "dotted keys": Former(
        {"a.tar": tar_of(f"{n}.{n % 2}.txt" for n in range(60))}, {"key": "prefix"}
    ),
    "links": Former(
        {"a.tar": tar_of(f"{n}.{kind}" for n in range(60) for kind in ("txt", "link"))},
        {"skip_links": True},
    ),
    "end marker": Former({"a.arrows": stream_with_no_end()}, {"end_marker": False}),
    "short files": Former(
        {"a.bin": bytes(range(240)), "b.bin": bytes(4)},
        {"drop_short": True},
        {"format": "tokens", "dtype": "uint8", "length": 5},
    ),
    "empty class": Former(
        photos("cat", "dog") | {"bird/.keep": ""}, {"classes": ["bird", "cat", "dog"]}
    ),
    "wrapper": Former(photos("all/cat", "all/dog"), {"classes": ["all"]}),
    "suffixes": Former(photos("cat", "dog") | photos("cat", suffix="heic"), {"suffixes": ".jpg"}),
    "sidecars": Former(
        photos("cat", "dog") | photos("cat", "dog", suffix="txt"),
        {"columns": ["path", "bytes", "label"]},
        {"format": "files"},
    ),
    "root": Former({"2024/a.jsonl": IDS}, {}, {}, part(), part(root="data/2024")),
    "pack": Former({"a.jsonl": TOKENS}, {}, {}, lambda rows: rows.pack(["input_ids", "labels"], 4)),
}


def write(case, folder):
    for name, data in case.files.items():
        (path := folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return folder / "data"


def loader_of(records):
    return ringfeed.Loader(records, 7, shuffle=True, seed=7, num_workers=0, rank=0, world_size=1)


def describe():
    pins = {}
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            records = ringfeed.read(write(case, Path(folder)), **case.options)
            batches = iter(loader := loader_of(case.step(records)))
            list(islice(batches, 2))
            state = json.loads(json.dumps(loader.state_dict()))
            pins[name] = {"state": state, "batches": [digests(batches), digests(loader)]}
    return {"pins": pins}
