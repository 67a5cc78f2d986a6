import os
import threading
from pathlib import Path

import pytest

from ringfeed_readers.errors import ReadError
from ringfeed_readers.find.paths import find_files


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(b"abc")


def found(paths, format=None, **options):
    return [os.path.relpath(file.path) for file in find_files(paths, format, **options)[1]]


def test_a_file_has_an_absolute_path_and_its_size(tmp_path):
    make("a.parquet")
    format, (file,) = find_files(Path("a.parquet"))
    assert (format, file.path, file.size) == ("parquet", str(tmp_path / "a.parquet"), 3)


@pytest.mark.parametrize("paths", ["d", "d/", "d/*", "d/**"])
def test_a_search_gives_only_the_data_files_in_order(paths):
    data = ["d/a/z.arrow", "d/a.arrow", "d/b.arrow"]
    markers = ["_SUCCESS", ".a.arrow.crc", "a.idx", "state.json", "dataset_info.json", "README.md"]
    make(*reversed(data), *(f"d/{name}" for name in markers), "d/_temporary/0/c.arrow")
    assert found(paths) == found(paths, "arrow") == data


def test_cached_results_of_a_map_are_not_data():
    make("d/data-00000-of-00001.arrow", "d/cache-0123456789abcdef.arrow")
    assert found("d") == found("d/*.arrow") == ["d/data-00000-of-00001.arrow"]


def test_a_pattern_for_nothing_but_odd_names_gets_them():
    make("d/_a.txt")
    assert found("d/*.txt") == ["d/_a.txt"]


def test_lists_and_braces_keep_their_order():
    make("08.txt", "09.txt", "10.txt", "x/a.txt", "y/a.txt")
    assert found(["{10..08}.txt", Path("08.txt")]) == ["10.txt", "09.txt", "08.txt", "08.txt"]
    assert found("{y,x}/*.txt") == ["y/a.txt", "x/a.txt"]
    with pytest.raises(ReadError, match=r"11\.txt: does not exist"):
        found("{08..11}.txt")


@pytest.mark.parametrize("name", ["a[1].txt", "a{1,2}.txt", "a*.txt", "a{.txt"])
def test_a_name_that_exists_is_never_a_pattern(name):
    make(name, "a1.txt", "a2.txt")
    assert found(name) == [name]


def test_links_are_followed_but_not_in_circles():
    make("d/a.txt", "e/b.txt")
    os.symlink("../e", "d/e")
    os.symlink("../d", "e/back")
    assert found("d") == ["d/a.txt", "d/e/b.txt"]
    os.symlink("gone", "d/c.txt")
    with pytest.raises(ReadError, match=r"c\.txt"):
        found("d")


def test_a_fifo_is_not_opened():
    os.mkfifo("pipe")
    assert find_files("pipe", "lines")[1][0].size is None


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("A.PARQUET", "parquet"),
        ("part-0.snappy.parquet", "parquet"),
        ("a.txt.Feather", "arrow"),
        ("data_tfrecord-00000-of-00012", "tfrecord"),
        ("train.tfrecord-00003-of-00012", "tfrecord"),
    ],
)
def test_the_name_tells_the_format(name, format):
    make(name)
    assert find_files(name)[0] == format


def test_names_that_settle_nothing_ask_for_the_format():
    make("a.bin", "b.txt", "c.arrow", "live_stream")
    for paths in ("a.bin", "live_stream", ["b.txt", "a.bin"], ["b.txt", "c.arrow"]):
        with pytest.raises(ValueError, match="format="):
            find_files(paths)
    assert found(["c.arrow", "a.bin"], "lines") == ["c.arrow", "a.bin"]


def test_nothing_to_read_fails_at_once():
    make("d/_SUCCESS")
    for paths, cause in [("a", "does not exist"), ("*.txt", "matches no"), ("d", "no data files")]:
        with pytest.raises(ReadError, match=cause):
            find_files(paths)
    with pytest.raises(ValueError, match="empty"):
        find_files([])
    with pytest.raises(TypeError, match="not int"):
        find_files(3)


def test_a_missing_file_is_waited_for():
    with pytest.raises(ReadError, match=r"after a wait of 0\.02 s"):
        find_files("a.txt", creation_timeout=0.02)
    maker = threading.Timer(0.05, os.mkfifo, ["a.txt"])
    maker.start()
    assert found("a.txt", creation_timeout=60) == ["a.txt"]
    maker.join()
