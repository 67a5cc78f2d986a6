"""Building, finding and reading caches."""

import json
import os
import random
import subprocess
import sys
import time

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pytest

from helpers.numbered_files import numbers_in, write_numbered
from ringfeed import Loader, ReadError, read
from ringfeed.records import cache

# It notes each call. With an argument, it is killed or fills its disk part-way.
SCRIPT = """
import os, resource, signal, sys, time
import ringfeed
from ringfeed.records import cache

cache.all_workers = lambda: 0

def noted(batch):
    with open("calls", "a") as calls:
        calls.write(f"{batch['id'][0]}\\n")
    if batch["id"][0].as_py() > 12_000 and (trouble := os.environ["TROUBLE"]):
        if trouble == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    return batch

print(ringfeed.read("a").map_batches(noted).cache("cache").count())
"""


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(cache, "all_workers", lambda: 0)


def write(folder, format="jsonl", codec=""):
    write_numbered(folder / "a", format, codec, [15_000, 0, 5000], 0, 20, random.Random(0))
    return folder / "a"


def caches(folder):
    return sorted(folder.glob("ringfeed-*"))


def start(folder, trouble=""):
    environment = {**os.environ, "TROUBLE": trouble}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=folder, env=environment, **pipes)


@pytest.mark.parametrize(("format", "codec", "most"), [("csv", ".gz", 2), ("arrow", "", 1)])
def test_its_files_are_plain_arrow_in_order_for_any_workers(
    tmp_path, monkeypatch, format, codec, most
):
    records = read(write(tmp_path, format, codec), columns=["id", "^fill"])
    records = records.map_batches(lambda batch: {"twice": pc.add(batch[0], batch[0])}, keep=True)
    contents = []
    for workers in (0, most):
        monkeypatch.setattr(cache, "all_workers", lambda workers=workers: workers)
        cached = records.cache(folder := tmp_path / str(workers))
        assert "first use" in repr(cached)
        assert not folder.exists()
        assert pa.table(cached) == pa.table(records)
        (built,) = caches(folder)
        contents.append({path.name: path.read_bytes() for path in built.iterdir()})
    assert contents[0] == contents[1]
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
    assert start(tmp_path).communicate() == ("20000\n", "")
    sample, *calls = map(int, (tmp_path / "calls").read_text().split())
    assert (sample, min(calls) > 5000) == (0, True)
    (built,) = caches(tmp_path / "cache")
    assert pa.table(read(built))["id"].to_pylist() == list(range(20_000))


def test_processes_that_ask_at_once_build_it_once_and_later_ones_run_no_step(tmp_path):
    write(tmp_path)
    for processes in (2, 1):
        started = [start(tmp_path) for _ in range(processes)]
        assert [process.communicate() for process in started] == [("20000\n", "")] * processes
        _, *calls = (tmp_path / "calls").read_text().split()
        assert len(calls) == len(set(calls))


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
    (built / "_manifest.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ReadError, match="Upgrade"):
        records.cache(tmp_path).count()
