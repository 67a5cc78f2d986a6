"""Building, finding and reading caches."""

import json
import os
import pickle
import random
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pytest
import torch

from helpers.numbered_files import numbers_in, write_numbered
from ringfeed import Loader, ReadError, read
from ringfeed.records import cache_build, cache_files
from ringfeed.records.records import plan_of

# It notes each call. With an argument, it is killed, fills its disk or pauses part-way.
SCRIPT = """
import os, resource, signal, sys, time
import ringfeed
from ringfeed.records import cache_build

cache_build.all_workers = lambda: 0

def noted(batch):
    with open("calls", "a") as calls:
        calls.write(f"{batch['id'][0]}\\n")
    if batch["id"][0].as_py() > 12_000 and (trouble := sys.argv[1]):
        if trouble == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        elif trouble == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            print("paused", flush=True)
            sys.stdin.read()
    if batch["id"][0].as_py() > 19_000 and not sys.argv[1]:
        print("near the end", file=sys.stderr, flush=True)
    return batch

print(ringfeed.read("a").map_batches(noted).cache("cache").count())
"""


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(cache_build, "all_workers", lambda: 0)


def write(folder, format="jsonl", codec=""):
    write_numbered(folder / "a", format, codec, [15_000, 0, 5000], 0, 20, random.Random(0))
    return folder / "a"


def caches(folder):
    return sorted(folder.glob("ringfeed-*"))


def start(folder, trouble=""):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", SCRIPT, trouble]
    return subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, **pipes)


def files_of(folder):
    (built,) = caches(folder)
    return {path.name: path.read_bytes() for path in built.iterdir()}


@pytest.mark.parametrize(("format", "codec", "most"), [("csv", ".gz", 2), ("arrow", "", 1)])
def test_its_files_are_plain_arrow_in_order_for_any_workers(
    tmp_path, monkeypatch, format, codec, most
):
    records = read(write(tmp_path, format, codec), columns=["id", "^fill"])
    records = records.map_batches(lambda batch: {"twice": pc.add(batch[0], batch[0])}, keep=True)
    contents = []
    for workers in (0, most):
        monkeypatch.setattr(cache_build, "all_workers", lambda workers=workers: workers)
        cached = records.cache(folder := tmp_path / str(workers))
        assert "first use" in repr(cached)
        assert not folder.exists()
        assert pa.table(cached) == pa.table(records)
        contents.append(files_of(folder))
    assert contents[0] == contents[1]
    (built,) = caches(folder)
    stored = pyarrow.dataset.dataset(built, format="arrow").to_table()
    assert stored["id"].to_pylist() == list(range(20_000))
    is_empty = pc.field("fill") == ""
    assert cached.filter(is_empty).count() == len(stored.filter(is_empty))
    with Loader(cached, 999, shuffle=True, num_workers=0) as loader:
        assert len(loader) == 21
        assert sorted(n for batch in loader for n in numbers_in(batch)) == list(range(20_000))


def test_it_is_never_stale_and_a_live_loader_keeps_its_files(tmp_path, in_process):
    def cached(amount, key=None, **options):
        added = read(path, **options).map_batches(lambda batch: {"id": pc.add(batch[0], amount)})
        return added.cache(tmp_path, key=key)

    (path := tmp_path / "a.csv").write_text("id\n1\n")
    live = Loader(cached(1), 1, num_workers=0)
    assert [cached(n).head()["id"].to_pylist() for n in (1, 2)] == [[2], [3]]
    assert len(caches(tmp_path)) == 2
    assert cached(1, schema={"id": pa.float64()}).schema.types == [pa.float64()]
    cached(1, key="v2").count()
    assert len(caches(tmp_path)) == 4
    path.write_text("id\n5\n")
    os.utime(path, (time.time() + 9,) * 2)
    assert cached(1).head()["id"].to_pylist() == [6]
    assert [batch.to_pydict() for batch in live] == [{"id": [2]}]
    assert read(tmp_path).count() == 1  # the caches beside the data aren't taken for data


def test_a_folder_of_files_is_known_by_each_ones_time(tmp_path):
    (tmp_path / "photos").mkdir()
    for number, data in enumerate([b"old", b"new"]):
        (tmp_path / "photos" / "a.jpg").write_bytes(data)
        os.utime(tmp_path / "photos" / "a.jpg", (number, number))
        assert read(tmp_path / "photos").cache(tmp_path).head()["bytes"].to_pylist() == [data]


@pytest.mark.parametrize("trouble", ["kill", "full disk"])
def test_a_broken_build_passes_for_nothing_and_goes_on_from_its_parts(tmp_path, trouble):
    write(tmp_path)
    broken = start(tmp_path, trouble)
    _, errors = broken.communicate()
    assert broken.returncode
    assert trouble == "kill" or "The cache can't be written" in errors
    assert caches(tmp_path / "cache") == []
    (tmp_path / "calls").unlink()
    assert start(tmp_path).communicate()[0] == "20000\n"
    sample, *calls = map(int, (tmp_path / "calls").read_text().split())
    assert (sample, min(calls) > 5000) == (0, True)
    (built,) = caches(tmp_path / "cache")
    assert pa.table(read(built))["id"].to_pylist() == list(range(20_000))


def test_processes_share_a_build_and_finish_what_a_dead_one_left(tmp_path):
    """One builder pauses in its stretch, so that the other must do the later ones."""
    data, files = write(tmp_path), []
    for name in ("alone", "shared", "death"):
        (folder := tmp_path / name).mkdir()
        (folder / "a").symlink_to(data)
        if name != "alone":
            paused = start(folder, "pause")
            assert paused.stdout.readline() == "paused\n"
        other = start(folder)
        assert other.stderr.readline() == "near the end\n"
        if name != "alone":
            assert caches(folder / "cache") == []
            if name == "death":
                paused.kill()
            assert paused.communicate()[0].endswith("20000\n") == (name == "shared")
        assert other.communicate()[0] == "20000\n"
        files.append(files_of(folder / "cache"))
        assert not list(folder.glob("cache/*.partial"))
    assert files[1] == files[2] == files[0]
    calls = (tmp_path / "shared" / "calls").read_text()
    assert sorted(calls.split()) == sorted(
        ["0", *(tmp_path / "alone" / "calls").read_text().split()]
    )
    assert start(tmp_path / "shared").communicate() == ("20000\n", "")
    assert (tmp_path / "shared" / "calls").read_text() == calls


def test_max_errors_holds_for_a_whole_build(tmp_path):
    for number in range(20):
        (tmp_path / f"{number}.jsonl").write_text('{"id": 1}\n{"id": oops}\n')
    with pytest.warns(UserWarning, match="Skipped") as caught:
        assert read(tmp_path, on_error="skip").cache(tmp_path / ".a").count() == 20
        with pytest.raises(ReadError, match="max_errors=15"):
            read(tmp_path, on_error="skip", max_errors=15).cache(tmp_path / ".b").count()
    assert len(caught) <= 20


@pytest.mark.parametrize(
    "draw",
    [lambda: random.random(), lambda: np.random.random(), lambda: torch.rand(()).item()],
)
def test_a_step_that_draws_from_a_global_generator_is_refused(tmp_path, in_process, draw):
    def noisy(batch):
        return {"x": [draw() if n > 9000 else 0.0 for n in batch["id"].to_pylist()[-1:]]}

    with pytest.raises(ValueError, match=r"noisy draws .* after cache"):
        read(pa.table({"id": range(10_000)})).map_batches(noisy).cache(tmp_path).count()
    assert caches(tmp_path) == []


def test_draws_that_decide_no_row_and_a_generator_of_its_own_are_cached(tmp_path, in_process):
    def step(batch):
        torch.nn.Linear(2, 2)  # whose random weights a checkpoint would replace
        random.seed(3)
        return {"x": [random.random(), np.random.default_rng(0).random()]}

    cached = read(pa.table({"id": [1]})).map_batches(step).cache(tmp_path)
    assert cached.head()["x"].to_pylist() == [
        random.Random(3).random(),
        np.random.default_rng(0).random(),
    ]


@pytest.mark.parametrize("shuffle", [False, "global"])
def test_a_flipped_bit_is_an_error_even_in_a_part_that_was_checked(tmp_path, shuffle):
    records, r = read(pa.table({"text": [f"row {n}" for n in range(500)]})), random.Random(0)
    assert len(pa.table(records.cache(tmp_path))) == 500
    for _ in range(10):
        part = r.choice(sorted(tmp_path.glob("ringfeed-*/part-*")))
        sound, status = part.read_bytes(), part.stat()
        flipped = bytearray(sound)
        flipped[r.randrange(len(sound))] ^= 1 << r.randrange(8)
        part.write_bytes(flipped)
        os.utime(part, ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.raises(ReadError, match=rf"{part.name}: is damaged.*Delete"):
            list(Loader(records.cache(tmp_path), 100, shuffle=shuffle, num_workers=0))
        part.write_bytes(sound)


def test_a_check_serves_a_readers_workers_and_no_later_reader(tmp_path, monkeypatch):
    records, now = read(pa.table({"id": [1]})), time.time()
    (checked := records.cache(tmp_path)).head()
    (mark,) = tmp_path.glob(".*.checked/*")
    os.utime(mark, (now + 100, now + 100))
    monkeypatch.setattr(time, "time", lambda: now + 200)
    monkeypatch.setattr(cache_files, "crc32", lambda data: -1)  # decay, which changes no time
    assert len(pickle.loads(pickle.dumps(plan_of(checked).sources[0].reader)).piece(0).batch) == 1
    with pytest.raises(ReadError, match="checksum"):
        records.cache(tmp_path).head()


def test_no_rows_a_failing_step_and_refusals(tmp_path, in_process):
    records = read(pa.table({"id": [1]}))
    empty = records.filter(pc.field("id") > 1).cache(tmp_path)
    assert (empty.count(), empty.schema.names, list(Loader(empty, 1, num_workers=0))) == (
        0,
        ["id"],
        [],
    )
    with pytest.raises(ZeroDivisionError):
        records.filter(lambda batch: 1 / 0).cache(tmp_path).count()
    with pytest.raises(ValueError, match="takes rng"):
        records.filter(lambda batch, rng: [True]).select(["id"]).cache(tmp_path)
    with pytest.raises(ValueError, match="local"):
        records.cache("s3://bucket/cache")


def test_damage_and_a_newer_format_are_named(tmp_path):
    records = read(pa.table({"id": [1]}))
    records.cache(tmp_path).count()
    (built,) = caches(tmp_path)
    (built / "part-00000.arrow").write_bytes(b"cut")
    with pytest.raises(ReadError, match=r"has 3 bytes.*Delete .*ringfeed-"):
        records.cache(tmp_path).count()
    (built / "_manifest.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(ReadError, match="Upgrade"):
        records.cache(tmp_path).count()
