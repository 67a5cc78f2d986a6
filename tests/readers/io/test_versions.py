"""A file that changes after it is listed is an error in every format, and never a splice."""

import os
import shutil
from contextlib import closing
from functools import cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import fsspec
import pytest
from pyarrow import fs

from helpers.writers import WRITERS, batches_of, flat, ids_of, write_lines
from ringfeed import Loader, ReadError, read
from ringfeed_readers.find.paths import find_files
from ringfeed_readers.scan import open_scan

ROWS = 3000
PLACES = {
    "disk": lambda: None,
    "pyarrow": lambda: fs.SubTreeFileSystem("/", fs.LocalFileSystem()),
    "fsspec": lambda: fsspec.filesystem("file"),
}
every_format = pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)
everywhere = pytest.mark.parametrize("place", PLACES)


@cache
def last_shard(write, *sizes):
    with TemporaryDirectory() as folder:
        path = max(write(Path(folder), list(sizes)).iterdir())
        return path.name, path.read_bytes()


def written(write, folder, sizes):
    """The last of the shards, dated so that any later write has another time."""
    name, data = last_shard(write, *sizes)
    folder.mkdir()
    (folder / name).write_bytes(data)
    os.utime(folder / name, (1e9, 1e9))
    return folder / name


def name_in(place, path):
    return str(path).lstrip("/") if place == "pyarrow" else str(path)


def overwrite(new, path):
    path.write_bytes(new.read_bytes())


def empty(new, path):
    os.truncate(path, 0)


def delete(new, path):
    path.unlink()


@every_format
@everywhere
@pytest.mark.parametrize("change", [os.replace, overwrite, empty, delete])
def test_a_change_during_a_pass_is_an_error_even_if_errors_are_skipped(
    tmp_path, write, place, change
):
    """The new rows have as many digits as the old ones, so most formats keep their size."""
    path = written(write, tmp_path / "old", [1000, ROWS])
    new = written(write, tmp_path / "new", [1000 + 7 * 500, ROWS])
    if place != "disk":
        os.utime(new)  # a store dates an object by its upload
    records = read(name_in(place, path), filesystem=PLACES[place](), on_error="skip")
    got = []
    with Loader(records, 10, num_workers=0) as loader, pytest.raises(ReadError) as caught:
        for _ in range(2):  # a small file may be wholly read before its first batch is out
            for batch in loader:
                got += ids_of(batch)
                if len(got) == 10:
                    change(new, path)
    assert "has changed since it was listed" in str(caught.value)
    assert got == list(range(1000, 1000 + ROWS))[: len(got)]
    assert loader.stats().skipped == 0


@every_format
def test_a_rewrite_under_an_open_split_stops_its_next_chunk(tmp_path, write):
    path = written(write, tmp_path / "old", [1000, ROWS])
    scan = open_scan(path)
    chunks = scan.read(scan.reader.splits()[0])
    next(chunks)
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"?")
    with pytest.raises(ReadError, match="has changed"):
        next(chunks, None)


def test_workers_refuse_a_file_that_was_replaced(tmp_path):
    path = written(write_lines, tmp_path / "old", [1000, ROWS])
    with Loader(read(path), 100, num_workers=1) as loader:
        assert flat(batches_of(loader)) == list(range(1000, 1000 + ROWS))
        os.replace(written(write_lines, tmp_path / "new", [4500, ROWS]), path)
        with pytest.raises(ReadError, match="has changed"):
            batches_of(loader), batches_of(loader)  # the second epoch may have been read ahead


@pytest.mark.parametrize("suffix", ["lines", "csv", "jsonl", "tfrecord", "rec"])
def test_an_append_is_no_change_and_is_not_read(tmp_path, suffix):
    [write] = [write for write in WRITERS if write.__name__ == f"write_{suffix}"]
    path = written(write, tmp_path / "old", [ROWS])
    records = read(path)
    with open(path, "ab") as file:
        file.write(written(write, tmp_path / "new", [ROWS, 10]).read_bytes())
    assert flat(batches_of(Loader(records, 100, num_workers=0))) == list(range(ROWS))


def test_a_rewrite_to_a_greater_length_is_no_append(tmp_path):
    path = written(write_lines, tmp_path / "old", [ROWS])
    records = read(path)
    overwrite(written(write_lines, tmp_path / "new", [1, 2 * ROWS]), path)
    with pytest.raises(ReadError, match="has grown"):
        records.head()


def test_permissions_and_links_are_no_change(tmp_path):
    path = written(write_lines, tmp_path / "old", [ROWS])
    records = read(path)
    path.chmod(0o400)
    os.link(path, tmp_path / "link")
    assert flat(batches_of(Loader(records, 100, num_workers=0))) == list(range(ROWS))


@every_format
def test_a_state_resumes_on_a_copy(tmp_path, write):
    path = written(write, tmp_path / "old", [ROWS])
    loader = Loader(read(path), 100, num_workers=0)
    before = flat(batches_of(islice(loader, 7)))
    copy = Loader(read(shutil.copy(path, tmp_path)), 100, num_workers=0)
    copy.load_state_dict(loader.state_dict())
    assert before + flat(batches_of(copy)) == list(range(ROWS))


def test_an_fsspec_store_is_known_by_its_tags(tmp_path):
    class Tagged(type(fsspec.filesystem("file"))):
        """As s3fs, it gives an ETag and no `mtime`."""

        def info(self, path, **options):
            info = super().info(path, **options)
            tag = self.cat_file(info["name"]).hex() if info["type"] == "file" else None
            return {key: info[key] for key in ("name", "size", "type")} | {"ETag": tag}

    (tmp_path / "a.txt").write_text("old\n")
    [file] = find_files(tmp_path, filesystem=Tagged())[1]
    (tmp_path / "a.txt").write_text("new\n")
    with closing(file.open()) as stream, pytest.raises(ReadError, match="has changed"):
        stream.readinto(bytearray(4))
