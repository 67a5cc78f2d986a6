"""`cache_dir=` and `cache_bytes=`."""

import random
import shutil
import signal
import subprocess
import sys

import pytest

import ringfeed
from helpers.stored_rows import encoded, lines, lines_for, loaded, texts_of
from ringfeed_readers.io import disk_cache
from ringfeed_readers.io.disk_cache import PAGE_BYTES, DiskCache
from ringfeed_readers.io.file import File
from ringfeed_readers.io.stores import Client, ObjectStore, StoreAddress
from ringfeed_readers.io.versions import ObjectVersion

LINES = lines(12_000)
SHUFFLED = {"shuffle": True, "shuffle_buffer_bytes": 1 << 20}


class InMemory(Client):
    """One object, which notes the ranges that are read, and can be said to have changed."""

    def __init__(self, data):
        self.data, self.fetched, self.has_changed = data, [], False

    def info(self, name):
        raise NotImplementedError

    def read(self, listed, start, stop):
        self.fetched.append((start, stop))
        return self.data[start:stop]

    def check(self, listed):
        if self.has_changed:
            raise ringfeed.ReadError(listed.path, "has changed")

    def open_through(self, cache_dir):
        store = ObjectStore(self, StoreAddress("memory"), DiskCache.open(cache_dir, None))
        file = File("a", len(self.data), filesystem=store, version=ObjectVersion(None, "tag"))
        return file.open_random()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.parquet", "a.arrow"])
def test_a_later_run_fetches_nothing_and_has_the_same_order(web, tmp_path, name, ranges):
    web.ranges = web.says_ranges = ranges
    web.files[name], url = encoded(name, lines_for(name)), f"{web.origin}/{name}"
    want = loaded(ringfeed.read(url), **SHUFFLED)
    assert loaded(ringfeed.read(url, cache_dir=tmp_path), **SHUFFLED) == want
    web.log.clear()
    assert loaded(ringfeed.read(url, cache_dir=tmp_path), **SHUFFLED) == want
    assert loaded(ringfeed.read(url, cache_dir=tmp_path)) == lines_for(name)
    assert web.sent == 0
    assert size_of(tmp_path) < 1.01 * len(web.files[name])


def test_the_workers_second_epoch_makes_no_request(web, tmp_path):
    web.files |= {f"{n}.txt": encoded(".txt", LINES[n:300:3]) for n in range(3)}
    records = ringfeed.read(web.origin + "/{0..2}.txt", cache_dir=tmp_path)
    with ringfeed.Loader(records, 500, num_workers=2, **SHUFFLED) as loader:
        assert sorted(texts_of(loader)) == LINES[:300]
        web.log.clear()
        assert sorted(texts_of(loader)) == LINES[:300]
    assert not web.log


def test_only_the_selected_column_is_kept(web, tmp_path):
    web.files["a.parquet"] = encoded(".parquet", LINES)
    ringfeed.read(f"{web.origin}/a.parquet", columns=["n"], cache_dir=tmp_path).head(len(LINES))
    assert 8 * len(LINES) < size_of(tmp_path) < len(web.files["a.parquet"]) // 10


def test_a_fresh_signature_finds_the_cache_which_holds_no_secret(web, tmp_path):
    web.files["a.txt"] = encoded(".txt", LINES[:99])
    for signature in ("0123456789abcdef", "fedcba9876543210"):
        web.log.clear()
        url = f"{web.origin}/a.txt?X-Amz-Signature={signature}"
        assert loaded(ringfeed.read(url, cache_dir=tmp_path)) == LINES[:99]
        for path in tmp_path.glob("*/*"):
            assert signature.encode() not in path.read_bytes() + bytes(path)
    assert web.sent == 1  # the byte that tells its size


def test_a_new_version_of_the_same_size_is_fetched(web, tmp_path):
    for text in ("old", "new"):
        web.files["a.txt"] = f"{text}\n".encode()
        assert loaded(ringfeed.read(f"{web.origin}/a.txt", cache_dir=tmp_path)) == [text]


def test_an_object_without_a_version_is_not_kept(web, tmp_path):
    web.tagged = False
    for text in ("old", "new"):
        web.files["a.txt"] = f"{text}\n".encode()
        with pytest.warns(UserWarning, match="left out of cache_dir"):
            assert loaded(ringfeed.read(f"{web.origin}/a.txt", cache_dir=tmp_path)) == [text]


def test_bytes_that_fail_their_check_are_not_kept(tmp_path):
    client = InMemory(b"new")
    client.has_changed = True
    with client.open_through(tmp_path) as opened:
        for _ in range(2):
            with pytest.raises(ringfeed.ReadError, match="has changed"):
                opened.read_at(3, 0)
    with InMemory(b"old").open_through(tmp_path) as opened:
        assert opened.read_at(3, 0) == b"old"


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("limit", [1, 300_000, 1_000_000])
def test_a_small_cache_stays_within_its_limit_and_keeps_the_order(web, tmp_path, limit, ranges):
    web.files |= {f"{n}.txt.gz": encoded(".gz", LINES[n::4]) for n in range(4)}
    url, got = web.origin + "/{0..3}.txt.gz", []
    want = loaded(ringfeed.read(url), **SHUFFLED)
    web.ranges = web.says_ranges = ranges
    web.log.clear()
    records = ringfeed.read(url, cache_dir=tmp_path, cache_bytes=limit)
    with ringfeed.Loader(records, 1000, num_workers=0, **SHUFFLED) as loader:
        for batch in loader:
            got += batch["text"].to_pylist()
            with DiskCache.open(tmp_path, 1 << 40).ledger():
                assert size_of(tmp_path) <= max(limit, 8)
    assert got == want
    assert ranges or web.sent <= 2 * sum(map(len, web.files.values()))


def test_data_that_fits_displaces_only_older_data(web, tmp_path):
    web.files |= {f"{n}.txt": encoded(".txt", lines(250, n)) for n in range(8)}
    options = {"cache_dir": tmp_path, "cache_bytes": 4 * len(web.files["0.txt"]) + 30_000}
    (tmp_path / "notes.txt").write_text("mine")
    loaded(ringfeed.read(web.origin + "/{0..3}.txt", **options))
    records = ringfeed.read(web.origin + "/{4..7}.txt", **options)
    first = loaded(records)
    web.log.clear()
    assert loaded(records) == first and not web.log
    ringfeed.read(web.origin + "/0.txt", cache_dir=tmp_path, cache_bytes=50_000)
    assert size_of(tmp_path) <= 50_000 and (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize("damage", ["flip", "truncate", "zero", "delete"])
def test_a_damaged_cache_is_mended(web, tmp_path, damage):
    web.files["a.txt.gz"] = encoded(".gz", LINES)
    records = ringfeed.read(f"{web.origin}/a.txt.gz", cache_dir=tmp_path)
    loaded(records)
    [segment] = tmp_path.glob("*/*-0")
    data = bytearray(segment.read_bytes())
    if damage == "flip":
        for at in [*range(3, 4000, 501), *range(0, len(data), 99_991)]:
            data[at] ^= 0x41
    elif damage == "zero":
        data[100_000:900_000] = bytes(800_000)
    segment.write_bytes(data[: len(data) // 2] if damage == "truncate" else data)
    if damage == "delete":
        shutil.rmtree(tmp_path)
    assert loaded(records) == LINES
    web.log.clear()
    assert loaded(records) == LINES and not web.log


def test_a_cache_that_cant_be_written_to_is_only_a_warning(web, tmp_path):
    web.files["a.txt"] = b"a\n"
    records = ringfeed.read(f"{web.origin}/a.txt", cache_dir=tmp_path / "c", compression=None)
    shutil.rmtree(tmp_path / "c")
    (tmp_path / "c").touch()
    with pytest.warns(UserWarning, match="can't be written to"):
        assert loaded(records) == ["a"]
    with pytest.raises(ringfeed.ReadError, match="can't be used as cache_dir"):
        ringfeed.read(f"{web.origin}/a.txt", cache_dir=tmp_path / "c")


def test_the_arguments_are_checked_and_a_local_file_is_not_copied(tmp_path):
    (tmp_path / "a.txt").write_text("a\n")
    with pytest.raises(ValueError, match="cache_dir"):
        ringfeed.read(tmp_path, cache_bytes=5)
    with pytest.raises(ValueError, match="cache_bytes"):
        ringfeed.read(tmp_path, cache_dir=tmp_path / "c", cache_bytes=-1)
    assert loaded(ringfeed.read(tmp_path, cache_dir=tmp_path / "c")) == ["a"]
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize("seed", range(5))
def test_any_ranges_come_back_and_are_fetched_once(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(disk_cache, "_SEGMENT_BYTES", 16 * PAGE_BYTES)
    rng = random.Random(seed)
    data = rng.randbytes(rng.randrange(200_000, 400_000))
    client = InMemory(data)
    with client.open_through(tmp_path) as opened:
        for _ in range(60):
            start = rng.randrange(len(data))
            stop = min(len(data), start + rng.choice([1, 5000, 70_000]))
            for _ in range(2):
                client.fetched.clear()
                assert opened.read_at(stop - start, start) == data[start:stop]
            assert not client.fetched
    assert size_of(tmp_path) < 1.01 * len(data)


RANK = """
import os, random, signal, sys
from ringfeed_readers.find.paths import find_files

url, folder, limit, seed = sys.argv[1:]
[file] = find_files(url, "lines", cache_dir=folder, cache_bytes=int(limit))[1]
rng = random.Random(seed)
want = random.Random(0).randbytes(file.size)
if seed == "killed":  # with the lock held, after it has counted bytes that it never writes
    write = os.pwrite
    os.pwrite = lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGKILL))
with file.open_random() as stream:
    for _ in range(25):
        start = rng.randrange(file.size)
        assert stream.read_at(500_000, start) == want[start : start + 500_000]
"""


@pytest.mark.parametrize("ranges", [True, False])
def test_ranks_share_a_cache_and_survive_one_that_is_killed(web, tmp_path, ranges):
    web.ranges = web.says_ranges = ranges
    web.files["a"] = random.Random(0).randbytes(18 << 20)
    limit = 10 << 20 if ranges else 20 << 20
    command = [sys.executable, "-c", RANK, f"{web.origin}/a", tmp_path, str(limit)]
    assert subprocess.run([*command, "killed"]).returncode == -signal.SIGKILL
    web.log.clear()
    ranks = [subprocess.Popen([*command, seed]) for seed in "ab"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert 1 << 20 < size_of(tmp_path) <= limit
    assert ranges or web.sent == len(web.files["a"])
