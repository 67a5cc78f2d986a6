"""Bad input and large input, through a whole loader."""

import gzip
import json
import os
import struct

import pytest

from helpers.tfrecords import masked_crc
from helpers.writers import batches_of, flat, write_gzip, write_tfrecord
from ringfeed import Loader, ReadError, read
from ringfeed_readers.io.file import File


@pytest.fixture
def damaged(tmp_path):
    """Every hundredth line is not UTF-8."""
    lines = (b"\xff\n" if i % 100 == 99 else b"%d x\n" % i for i in range(3000))
    (tmp_path / "a.txt").write_bytes(b"".join(lines))
    return tmp_path


@pytest.mark.parametrize("workers", [0, 1])
def test_skipping_warns_and_counts(damaged, workers):
    loader = Loader(read(damaged, on_error="skip"), 64, num_workers=workers)
    with pytest.warns(UserWarning, match=r"Skipped .*a\.txt") as caught:
        assert flat(batches_of(loader)) == [i for i in range(3000) if i % 100 != 99]
    assert len(caught) == 10 and "only counted" in str(caught[-1].message)
    assert loader.stats().skipped == 30


@pytest.mark.filterwarnings("ignore:Skipped")
def test_skipping_fails_past_max_errors(damaged):
    assert (
        len(list(Loader(read(damaged, on_error="skip", max_errors=30), 3000, num_workers=0))) == 1
    )
    with pytest.raises(ReadError, match="max_errors=29"):
        list(Loader(read(damaged, on_error="skip", max_errors=29), 64, num_workers=0))


@pytest.mark.parametrize("write", [write_gzip, write_tfrecord])
def test_lost_framing_skips_only_the_rest_of_its_file(tmp_path, write):
    first = sorted(write(tmp_path, [3000, 500]).iterdir())[0]
    first.write_bytes(first.read_bytes()[:-1001])
    with pytest.warns(UserWarning, match=first.name):
        rows = flat(batches_of(Loader(read(tmp_path, on_error="skip"), 64, num_workers=1)))
    assert 0 < len(rows) - 500 < 3000
    assert rows == [*range(len(rows) - 500), *range(3000, 3500)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_first_batch_of_20000_files_opens_few_of_them(tmp_path_factory, monkeypatch, shuffle):
    folder = tmp_path_factory.getbasetemp() / "many"
    if not folder.exists():
        folder.mkdir()
        (folder / "00000.jsonl").write_text('{"id": 0}\n')
        for i in range(1, 20_000):
            os.link(f"{folder}/00000.jsonl", f"{folder}/{i:05}.jsonl")
    opened, real = set(), File.open
    monkeypatch.setattr(
        File, "open", lambda file, *a, **k: opened.add(file.path) or real(file, *a, **k)
    )
    assert len(next(iter(Loader(read(folder), 32, shuffle=shuffle, num_workers=0)))) == 32
    assert 32 <= len(opened) < (3000 if shuffle else 600)


def test_refusals_name_their_limit_under_a_memory_cap(scripts, tmp_path):
    length = struct.pack("<Q", 1 << 62)
    (tmp_path / "a.tfrecord").write_bytes(length + masked_crc(length) + b"x" * 99)
    (tmp_path / "a.rec").write_bytes(struct.pack("<II", 0xCED7230A, (1 << 29) - 1) + b"x" * 99)
    (tmp_path / "deep.jsonl").write_text('{"a":' + "[" * 100_000 + "]" * 100_000 + "}\n")
    bomb = gzip.compress(b"x" * (16 << 20)) * 512
    for name in ("a.txt.gz", "a.csv.gz", "a.jsonl.gz"):
        (tmp_path / name).write_bytes(bomb)
    names = sorted(path.name for path in tmp_path.iterdir())
    source = """
        import json, os, resource, sys, ringfeed
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        for name in sys.argv[1:]:
            try:
                list(ringfeed.Loader(ringfeed.read(name), 4, num_workers=1))
            except ringfeed.ReadError as error:
                print(json.dumps(str(error)))
    """
    errors = list(map(json.loads, scripts.output_of(tmp_path, source, *names).splitlines()))
    for name, error in zip(names, errors, strict=True):
        assert name in error and ("64" if name == "deep.jsonl" else "max_record_bytes") in error


@pytest.mark.parametrize("shuffle", [False, True])
def test_ring_use_does_not_grow_with_the_data(tmp_path, shuffle):
    (tmp_path / "a.txt").write_bytes((b"x" * 99 + b"\n") * 160_000)
    options = {"shuffle": shuffle, "shuffle_buffer_bytes": 16 << 20, "num_workers": 1}
    with Loader(read([tmp_path / "a.txt"] * 20), 4096, **options) as loader:
        assert sum(map(len, loader)) == 20 * 160_000
        assert loader.stats().peak_ring_bytes < 120 << 20  # of 320 MB
