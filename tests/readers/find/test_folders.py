"""Which files are rows, in what order and with what labels, on a disk and in a store."""

import glob
import os
import random
import threading

import pyarrow as pa
import pytest

import ringfeed
from helpers.advice import classes, column
from helpers.class_folders import walked, write_classes, write_files
from ringfeed import ReadError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PETS = ["cat/0.jpg", "cat/1.jpg", "dog/0.jpg"]


@pytest.mark.parametrize("seed", range(2))
def test_rows_and_labels_are_those_of_image_folder(read, root, seed):
    rng = random.Random(seed)
    folders = ["a", "a-b", "a b", "a.b", "B", "_b", "é", "10", "9", "k=1", "[c]"]
    files = ["0.jpg", "10.jpg", "9.JPG", "_DSC0001.JPG", "Z.png", "a.b.Png", "猫.jpg", "x{1,2}.jpg"]
    paths = [[*rng.choices(folders, k=rng.randint(1, 3)), rng.choice(files)] for _ in range(60)]
    write_files(root, map("/".join, paths))
    for name in ("root", "root/", "root/*", "root/**", "root/*/*", "root/**/*.*[gG]"):
        records = read(name, columns=["path", "label"])
        assert column(records, "path") == [row["path"] for row in walked(root)], name
        assert classes(records) == sorted(os.listdir(root))
    assert pa.table(read("root")).to_pylist() == walked(root)


@pytest.mark.parametrize(
    "pattern", ["*/", "**/", "*/**", "**/0.jpg", "**/b/*", "?/[01].jpg", "*/*/*", "a*", "*/.*/*"]
)
def test_a_glob_gives_its_files_and_those_in_its_folders(root, pattern):
    names = ["0.jpg", "a.jpg", "a/0.jpg", "a/2.jpg", "a/b/0.jpg", "a/b/b/1.jpg", "a/.c/0.jpg"]
    write_files(root, [*names, "b/1.jpg", "ab/0.jpg"])
    matches = glob.glob(pattern, root_dir=root, recursive=True)
    if pattern == "**/":
        matches.append("")
    for match in list(matches):
        matches += glob.glob(os.path.join(match, "**"), root_dir=root, recursive=True)
    expected = sorted({name for name in matches if os.path.isfile(f"{root}/{name}")})
    assert sorted(column(ringfeed.read(f"{root}/{pattern}", columns=["path"]), "path")) == expected


def test_links_are_followed_but_not_in_circles(tmp_path, root):
    write_files(root, PETS), write_files(tmp_path / "elsewhere", ["0.jpg", "deep/1.jpg"])
    (root / "cow").symlink_to(tmp_path / "elsewhere")
    (root / "dog" / "more").symlink_to(root / "cat")
    (root / "dog" / "1.jpg").symlink_to(root / "cat" / "0.jpg")
    expected = walked(root)
    (root / "cat" / "up").symlink_to(root)
    assert pa.table(ringfeed.read(root)).to_pylist() == expected and len(expected) == 8


@pytest.mark.parametrize("name", ["root", "root/*", "root/**/*"])
@pytest.mark.parametrize("format", [None, "files"])
def test_clutter_is_no_row_and_no_class(read, root, name, format):
    clutter = [".DS_Store", "cat/._0.jpg", "cat/Thumbs.db", "dog/desktop.ini", "README.txt"]
    clutter += [".ipynb_checkpoints/0.jpg", "__MACOSX/cat/._0.jpg", "cat/@eaDir/0.jpg", "LICENSE"]
    write_files(root, PETS + clutter)
    records = read(name, format)
    assert column(records, "path") == PETS and classes(records) == ["cat", "dog"]


def test_a_flat_folder_of_audio_or_of_a_cameras_names_has_no_label(read, tmp_path):
    for names in (["_DSC0001.JPG", "_DSC0002.JPG"], ["a.WAV", "b.flac", "c.mp3"]):
        write_files(tmp_path / names[0][:2], names)
        rows = pa.table(read(names[0][:2])).to_pylist()
        assert rows == [{"path": name, "bytes": name.encode()} for name in names]


def test_lists_and_braces_keep_their_order_below_their_common_folder(read, root):
    write_files(root, [*PETS, "cow/0.jpg", "cow/notes.xyz"])
    records = read("root/{dog,cat}")
    assert column(records, "path") == ["dog/0.jpg", "cat/0.jpg", "cat/1.jpg"]
    assert column(records, "label") == [1, 0, 0] and classes(records) == ["cat", "dog"]
    assert column(read(["root/cat/1.jpg", "root/cat/0.jpg"]), "path") == ["1.jpg", "0.jpg"]
    assert column(read("root/cat/1.jpg"), "bytes") == [b"cat/1.jpg"]
    named = ["root/cow/notes.xyz", "root/cat/0.jpg"]
    assert column(read(named, "files"), "path") == ["cow/notes.xyz", "cat/0.jpg"]
    with pytest.raises(ValueError, match=r"notes\.xyz' doesn't tell its format"):
        read(named)
    with pytest.raises(ReadError, match=r"7\.jpg: does not exist"):
        read("root/cat/{0,7}.jpg")


def test_a_users_format_keeps_its_suffix(root):
    class Sizes(ringfeed.Reader):
        suffixes = (".jpg",)

        def schema(self):
            return pa.schema({"size": pa.int64()})

        def read(self, split, schema):
            yield pa.record_batch({"size": [split.file.size]})

    write_files(root, PETS)
    ringfeed.register("sizes")(Sizes)
    assert column(ringfeed.read(root), "size") == [9, 9, 9]


def test_suffixes_choose_the_files_and_without_media_all_are_rows(read, root):
    write_files(root, ["neg/0.txt", "neg/1", "pos/0.TXT", "pos/0.txt.gz", "README.md", "_SUCCESS"])
    records = read("root", "files")
    assert column(records, "bytes") == [b"neg/0.txt", b"neg/1", b"pos/0.TXT", b"pos/0.txt.gz"]
    assert column(read("root", "files", suffixes=[".Txt"]), "path") == ["neg/0.txt", "pos/0.TXT"]
    assert read("root", "files", suffixes="", columns=["path"]).count() == 6
    with pytest.raises(ValueError, match=r"no file whose name ends with \.jpg, but 6 such as"):
        read("root", "files", suffixes=".jpg")
    for wrong in ([], 3, [b".jpg"]):
        with pytest.raises(ValueError, match="suffixes must be like"):
            read("root", "files", suffixes=wrong)
    with pytest.raises(ValueError, match="Leave compression= out"):
        read("root", "files", compression="gzip")


def test_a_file_beside_the_classes_is_refused_and_both_remedies_work(read, root):
    write_files(root, [*PETS, "cover.jpg"])
    with pytest.raises(ReadError, match=r"1 of the 4 files .*root/cover\.jpg.*root/\*/\*"):
        read("root")
    assert pa.table(read("root/*/*")).to_pylist() == walked(root)
    assert column(read("root", columns=["path", "bytes"]), "path") == ["cover.jpg", *PETS]


def test_a_name_that_is_not_utf8_is_read_and_shown_escaped(root):
    write_files(root, [os.fsdecode(b"caf\xe9/\xff.jpg")])
    records = ringfeed.read(root)
    expected = {"path": r"caf\xe9/\xff.jpg", "bytes": b"caf\xe9/\xff.jpg", "label": 0}
    assert pa.table(records).to_pylist() == [expected] and classes(records) == [r"caf\xe9"]


def test_a_folder_with_nothing_to_read_says_so(read, root):
    write_files(root, ["cat/.DS_Store"])
    for format in (None, "files"):
        with pytest.raises(ReadError, match="holds no data files"):
            read("root", format)


def test_a_named_format_waits_for_its_files(read, root):
    root.mkdir()
    writer = threading.Timer(0.05, write_files, (root, ["0.jpg"]))
    writer.start()
    assert read("root", "files", file_creation_timeout=2).count() == 1
    writer.join()


def test_only_a_sample_of_the_files_is_looked_up(root, monkeypatch):
    write_classes(root, 400)
    looked_up, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **kw: looked_up.append(path) or stat(path, **kw))
    for paths in (root, root / "*" / "*.jpg"):
        looked_up.clear()
        assert ringfeed.read(paths).count() == 1200
        assert 128 <= len(looked_up) < 200
