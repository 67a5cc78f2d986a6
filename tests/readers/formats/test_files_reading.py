"""The files' bytes: failures, limits, stores, and what is shown of them."""

import errno
import json
import os
import shutil
import threading

import numpy as np
import pyarrow as pa
import pytest

from helpers.class_folders import walked, write_classes, write_files
from helpers.resuming import read_as_store
from helpers.web_server import serving
from ringfeed import Loader, ReadError, read
from ringfeed.cli import main
from ringfeed_readers.scan import open_scan

PETS = ["cat/0.jpg", "cat/1.jpg", "dog/0.jpg"]
ANYWHERE = pytest.mark.parametrize("read", [read, read_as_store])


def loaded(records, **options):
    with Loader(records, 16, num_workers=0, **options) as loader:
        return [row for batch in loader for row in batch.to_pylist()]


def test_take_gives_any_rows_whatever_the_sample_foretold(tmp_path):
    write_classes(tmp_path, 100)
    (tmp_path / "cat" / "1.jpg").write_bytes(os.urandom(3 << 20))
    (tmp_path / "dog" / "7.jpg").write_bytes(b"")
    rows, reader = walked(tmp_path), open_scan(tmp_path).reader
    assert reader.row_bytes() < 2000
    for indices in ([], [299, 0, 0, 1, 5], range(300)):
        batch = reader.take(np.array(indices, np.int64))
        batch.validate(full=True)
        assert batch.to_pylist() == [rows[index] for index in indices]


@ANYWHERE
def test_paths_and_labels_need_no_file(tmp_path, read):
    expected = [
        {"label": r["label"], "path": r["path"]} for r in walked(write_classes(tmp_path, 9))
    ]
    records = read(tmp_path, columns=["label", "path"])
    shutil.rmtree(tmp_path)
    assert loaded(records) == expected and records.schema.names == ["label", "path"]


@ANYWHERE
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_file_over_the_limit_is_named_or_skipped(tmp_path, read, shuffle):
    (write_classes(tmp_path, 20) / "cow" / "5.jpg").write_bytes(bytes(2001))
    message = r"cow/5\.jpg: has 2,001 bytes.*max_record_bytes"
    with pytest.raises(ReadError, match=message):
        loaded(read(tmp_path, max_record_bytes=2000), shuffle=shuffle)
    records = read(tmp_path, max_record_bytes=2000, on_error="skip")
    with pytest.warns(Warning, match=message):
        rows = sorted(loaded(records, shuffle=shuffle), key=lambda row: row["path"])
    assert rows == [row for row in walked(tmp_path) if row["path"] != "cow/5.jpg"]


def test_a_file_that_is_not_text_or_not_a_file_is_named_or_skipped(tmp_path):
    write_files(tmp_path, ["a/0.txt", "b/2.txt"])
    os.mkfifo(tmp_path / "a" / "1.txt")
    (tmp_path / "b" / "1.txt").write_bytes(b"\xff")
    with pytest.warns(Warning) as caught:
        rows = loaded(read(tmp_path, "files", schema={"bytes": pa.string()}, on_error="skip"))
    assert [tuple(row.values()) for row in rows] == [
        ("a/0.txt",) * 2 + (0,),
        ("b/2.txt",) * 2 + (1,),
    ]
    assert "a/1.txt: is not a regular file" in str(caught[0].message)
    assert "b/1.txt: is not UTF-8" in str(caught[1].message)


@ANYWHERE
def test_a_file_that_vanishes_is_never_skipped(tmp_path, read, monkeypatch):
    records = read(write_files(tmp_path, PETS), on_error="skip")
    (tmp_path / "cat" / "1.jpg").unlink()
    with pytest.raises(ReadError, match=r"cat/1\.jpg: .*does not exist any more"):
        loaded(records)


def test_a_link_to_nothing_is_never_skipped(tmp_path):
    (write_files(tmp_path, PETS) / "cat" / "2.jpg").symlink_to("unmounted")
    with pytest.raises(ReadError, match=r"cat/2\.jpg: is a link to nothing"):
        loaded(read(tmp_path, on_error="skip"))


@pytest.mark.parametrize(("call", "number"), [("open", errno.EMFILE), ("readv", errno.EIO)])
def test_a_shortage_is_never_skipped_and_leaves_nothing_open(tmp_path, monkeypatch, call, number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    records = read(write_files(tmp_path, PETS), on_error="skip")
    records.head()
    before = len(os.listdir("/proc/self/fd"))
    with monkeypatch.context() as patch, pytest.raises(ReadError, match=r"cat/0\.jpg") as caught:
        patch.setattr(os, call, fail)
        records.head()
    assert os.strerror(number) in str(caught.value)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_folder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if path.endswith("dog"):
            raise OSError(errno.EMFILE, "Too many open files", path)
        return real(path)

    write_files(tmp_path, PETS)
    monkeypatch.setattr(os, "scandir", scandir)
    for format in (None, "files"):
        with pytest.raises(ReadError, match="dog: can't be read: Too many open files"):
            read(tmp_path, format)


def test_short_reads_are_completed(tmp_path, monkeypatch):
    records, readv = read(write_classes(tmp_path, 3)), os.readv
    monkeypatch.setattr(os, "readv", lambda file, places: readv(file, [places[0][:100]]))
    assert pa.table(records).to_pylist() == walked(tmp_path)


@pytest.mark.parametrize(("size", "verb"), [(2, "shrunk"), (20, "grown")])
def test_a_file_that_changes_while_it_is_read_is_an_error(tmp_path, monkeypatch, size, verb):
    def readv(file, places, real=os.readv):
        os.truncate(tmp_path / "cat" / "0.jpg", size)
        return real(file, places)

    records = read(write_files(tmp_path, PETS), on_error="skip")
    monkeypatch.setattr(os, "readv", readv)
    with pytest.raises(ReadError, match=rf"cat/0\.jpg: .*{verb} from 9 bytes to {size}"):
        records.head()


def test_urls_are_fetched_side_by_side_and_only_once_with_a_cache(tmp_path, monkeypatch):
    """The server answers no download until it has been asked for all six."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    rows, together = walked(write_classes(tmp_path / "root", 2)), threading.Barrier(6)

    def wait_for_the_others(request, answer):
        together.wait(20)

    with serving() as web:
        web.files = {f"root/{row['path']}": row["bytes"] for row in rows}
        urls = web.origin + "/root/{cat,cow,dog}/{0,1}.jpg"
        reader = open_scan(urls, cache_dir=tmp_path / "cache").reader
        web.intercept = wait_for_the_others
        assert reader.take(np.arange(6)).to_pylist() == rows
        web.intercept, sent = None, web.sent
        assert reader.take(np.arange(6)).to_pylist() == rows and web.sent == sent
        with pytest.raises(ValueError, match="on a disk and some in a store"):
            read([urls, tmp_path / "root"])


def test_previews_count_the_files_and_say_when_the_size_is_estimated(tmp_path, capsys):
    assert "files, 3 files, 27 B, 3 rows" in repr(read(write_files(tmp_path / "few", PETS)))
    records = read(write_classes(tmp_path / "many", 50))
    assert "150 files, about " in repr(records) and "cat/0.jpg" in records._repr_html_()
    assert records.head(60).to_pylist() == walked(tmp_path / "many")[:60]
    assert main(["peek", str(tmp_path / "many"), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["format"], shown["files"], shown["total_rows"]) == ("files", 150, 150)


def test_check_lists_each_bad_file_in_order(tmp_path, capsys):
    write_classes(tmp_path, 50)
    bad = [tmp_path / name for name in ("cat/3.jpg", "cat/30.jpg", "dog/1.jpg")]
    for path in bad:
        path.write_bytes(bytes(3000))
    assert main(["check", str(tmp_path), "-w0", "-o", "max_record_bytes=2000", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert [entry["file"] for entry in found["damaged"]] == list(map(str, bad))
    assert (found["files"], found["rows"]) == (150, 147)
