"""Samples of several files: sidecars, metadata and pairs. Each file holds its own name."""

import csv
import json
import os
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from helpers.advice import column, doubt, options_in
from helpers.class_folders import write_files
from helpers.ordinary import write
from ringfeed import ReadError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PETS = ["cat/0.jpg", "cat/1.jpg", "dog/0.jpg"]


def rows(records):
    return pa.table(records).to_pylist()


@pytest.mark.parametrize("kind", ["jpg", "flac"])
def test_sidecars_are_columns_named_for_their_suffixes(read, root, kind):
    expected = [
        {"path": f"a/0.5s.{kind}", "json": None, "norm.txt": None, "txt": "a/0.5s.TXT"},
        {"path": f"a/1.{kind}", "json": "a/1.json", "norm.txt": "a/1.norm.txt", "txt": "a/1.txt"},
        {"path": f"b/1.{kind}", "json": "b/1.json", "norm.txt": None, "txt": None},
    ]
    write_files(root, [name for row in expected for name in row.values() if name] + ["b/2.txt"])
    records = read("root", schema=dict.fromkeys(["json", "norm.txt", "txt"], pa.string()))
    assert records.schema.names == ["path", "bytes", "label", "json", "norm.txt", "txt"]
    assert rows(records.select(list(expected[0]))) == expected
    assert column(read("root"), "json") == [None, b"a/1.json", b"b/1.json"]


def test_a_sidecar_takes_a_type_and_a_bad_one_is_named_or_skipped(root):
    for number, (label, box) in enumerate(
        [("7", '{"w": 1}'), ("x", "{}"), ("9", "{"), ("3", "{}")]
    ):
        write(root, {f"{number}.jpg": "", f"{number}.cls": label, f"{number}.json": box})
    types = {"cls": pa.int64(), "json": pa.struct({"w": pa.int8()})}
    with pytest.raises(ReadError, match=r"1\.cls: doesn't hold exactly one int64"):
        ringfeed.read(root, schema=types).head()
    with pytest.warns(Warning, match=r"1\.cls|2\.json"):
        kept = rows(ringfeed.read(root, schema=types, on_error="skip").select(["path", *types]))
    assert kept == [
        {"path": "0.jpg", "cls": 7, "json": {"w": 1}},
        {"path": "3.jpg", "cls": 3, "json": {"w": None}},
    ]


def test_other_media_are_sidecars_only_when_they_are_asked_for(read, root):
    write_files(root, ["0.mp3", "0.png", "1.mp3", "1.png"])
    remedy = doubt("holds images and audio", read, "root")
    assert rows(read("root", **options_in(remedy)))[0] == {"path": "0.png", "bytes": b"0.png"}
    records = read("root", **options_in(remedy, 1), columns=["bytes", "png"])
    assert rows(records)[1] == {"bytes": b"1.mp3", "png": b"1.png"}


def test_stray_files_are_passed_over(read, root):
    write_files(root, [*PETS, "notes.txt", "cat/get.sh", "README.md"])
    assert column(read("root"), "path") == PETS


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ({"dog/labels.csv": "a,b\n1,2\n"}, [{"a": 1, "b": 2}]),
        ({"cat/0.csv": "a,b\n1,2\n"}, [{"a": 1, "b": 2}]),
        ({"metadata.csv": "a,b\n1,2\n"}, [{"a": 1, "b": 2}]),
        ({"book.txt": "a" * 99}, [{"text": "a" * 99}]),
        ({f"{name}.txt": "a" for name in "abc"}, [{"text": "a"}] * 3),
    ],
)
def test_other_data_beside_photos_asks_for_the_format(read, root, others, expected):
    write(write_files(root, PETS), others)
    remedy = doubt("holds images, and other data", read, "root")
    assert column(read("root", **options_in(remedy)), "path") == PETS
    assert rows(read("root", **options_in(remedy, 1))) == expected


def test_the_figures_of_a_readme_are_no_data_beside_a_table(read, root):
    write(root, {"README.md": "![](assets/a.png)", "assets/a.png": "a", "load.py": "a"})
    assert column(read("root"), "path") == ["assets/a.png"]
    write(root, {"data/train.jsonl": '{"x": 1}'})
    assert rows(read("root")) == [{"x": 1}]
    write(root, {"assets/b.png": "b"})
    doubt("holds images, and other data", read, "root")


def write_metadata(folder, format, entries):
    folder.mkdir(parents=True, exist_ok=True)
    if format == "parquet":
        return pq.write_table(pa.Table.from_pylist(entries), folder / "metadata.parquet")
    with open(folder / f"metadata.{format}", "w", newline="") as file:
        if format == "jsonl":
            return file.writelines(json.dumps(entry) + "\n" for entry in entries)
        writer = csv.DictWriter(file, list(entries[0]))
        writer.writeheader()
        return writer.writerows(entries)


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_each_entry_of_the_metadata_is_a_row(read, root, format):
    write_files(root, ["clips/a.wav", "clips/b.wav"])
    names = ["./clips/b.wav", "clips/a.wav", "clips\\b.wav"]
    entries = [
        {"text": f'"{n}",\nit is', "file_name": name, "path": n} for n, name in enumerate(names)
    ]
    write_metadata(root, format, entries)
    assert rows(read("root")) == [
        {"path": name, "bytes": name.encode(), "text": f'"{n}",\nit is', "metadata.path": n}
        for name, n in [("clips/a.wav", 1), ("clips/b.wav", 0), ("clips/b.wav", 2)]
    ]


def test_metadata_may_lie_in_subfolders_and_give_the_labels(read, root):
    write_files(root, PETS)
    write(root, {"cat/metadata.csv": "file_name,id\n1.jpg,1\n0.jpg,07\n"})
    write(root, {"dog/metadata.csv": "id,file_name\n2,0.jpg\n"})
    records = read("root", columns=["id", "label"], schema={"id": pa.string()})
    assert pa.table(records).to_pydict() == {"id": ["07", "1", "2"], "label": [0, 0, 1]}
    write(root, {"cat/metadata.csv": "file_name,label\n1.jpg,manx\n0.jpg,rex\n"})
    write(root, {"dog/metadata.csv": "file_name,label\n0.jpg,pug\n"})
    assert column(read("root"), "label") == ["rex", "manx", "pug"]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["a.wav"], r"b\.wav: has no entry"),
        (["a.wav", "b.wav", "../c.wav"], r"c\.wav: has an entry"),
    ],
)
def test_a_file_or_an_entry_without_the_other_is_refused(read, root, names, words):
    write_files(root, ["a.wav", "b.wav"])
    write_metadata(root, "csv", [{"file_name": name, "text": name} for name in names])
    records = read("root", **options_in(doubt(words, read, "root")))
    assert column(records, "path") == column(records, "text") == names[:2]
    assert read("root", columns=["bytes"]).count() == 2


def test_files_are_paired_by_their_paths_without_the_suffix(read, root):
    write_files(root, ["a/x/1.jpg", "a/x/1.5.jpg", "a/y/1.jpeg", "a/notes.txt"])
    write_files(
        root, ["b/y/1.png", "b/x/1.5.png", "b/x/1.png", "c/x/1.txt", "c/y/1.txt", "c/z.txt"]
    )
    pairs = {"photo": "root/a", "mask": "root/b"}
    assert rows(read(pairs)) == [
        {"path": name[: name.rindex(".")], "photo": f"a/{name}".encode(), "mask": mask.encode()}
        for name, mask in [
            ("x/1.5.jpg", "b/x/1.5.png"),
            ("x/1.jpg", "b/x/1.png"),
            ("y/1.jpeg", "b/y/1.png"),
        ]
    ]
    assert column(read(pairs, classes=["y", "x"]), "label") == [1, 1, 0]
    pairs["text"] = "root/c"
    remedy = doubt(r"a/x/1\.5\.jpg: has no partner in '.*root/c'", read, pairs)
    records = read(pairs, **options_in(remedy), schema={"text": pa.string()})
    assert column(records, "text") == ["c/x/1.txt", "c/y/1.txt"]
    assert column(records, "mask") == [b"b/x/1.png", b"b/y/1.png"]


def test_patterns_and_endings_pair_the_files_of_one_folder(read, root):
    write_files(root, ["1.jpg", "1.png", "1_mask.gif"])
    doubt("has a namesake", read, {"photo": "root", "mask": "root/*.gif"})
    records = read({"photo": "root/*.jpg", "mask": "root/*.gif"}, suffixes=[".jpg", "_mask.gif"])
    assert rows(records) == [{"path": "1", "photo": b"1.jpg", "mask": b"1_mask.gif"}]
    for wrong in ({}, {"path": "root/*.jpg"}, {1: "root/*.jpg"}):
        with pytest.raises(ValueError, match=r"A dict pairs|keys name columns"):
            read(wrong)


def test_videos_on_a_disk_come_as_paths_whatever_their_size(root):
    names = ["run/1.mp4", "sit/1.webm"]
    write_files(root, [*names, "sit/1.txt"])
    records = ringfeed.read(root, max_record_bytes=9)
    assert column(records, "bytes") == [{"bytes": None, "path": f"{root}/{n}"} for n in names]
    assert column(records, "label") == [0, 1] and column(records, "txt") == [None, b"sit/1.txt"]
    for options in ({"load": True}, {"format": "files"}, {"schema": {"bytes": pa.binary()}}):
        assert column(ringfeed.read(root, **options), "bytes") == [n.encode() for n in names]


def test_a_file_that_is_not_loaded_still_has_its_bytes_in_a_store(read, root):
    write_files(root, ["1.wav"])
    (value,) = column(read("root", load=False), "bytes")
    assert value["path"].endswith("root/1.wav")
    assert value["bytes"] == b"1.wav" or os.path.isfile(value["path"])


@pytest.mark.parametrize("name", ["1.jpg", "1.txt"])
@pytest.mark.parametrize("how", ["written", "renamed"])
@pytest.mark.parametrize("load", [True, False])
def test_a_file_that_is_replaced_is_never_read(tmp_path, root, name, how, load):
    write_files(tmp_path, ["older"]), write_files(root, ["1.jpg", "1.txt"])
    records = ringfeed.read(root, on_error="skip", load=load)
    if how == "written":
        (root / name).write_bytes(b"other")
    else:
        (tmp_path / "older").rename(root / name)
    with pytest.raises(ReadError, match=f"{name}: has changed since it was listed"):
        records.head()


def test_permissions_links_and_clocks_change_no_file(tmp_path, root, monkeypatch):
    os.utime(write_files(root, PETS) / PETS[2], (2**32, 2**32))
    records = ringfeed.read(root)
    (root / PETS[0]).chmod(0o600), os.link(root / PETS[1], tmp_path / "link")
    assert column(records, "bytes") == [name.encode() for name in PETS]
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)  # as if the files' server were years ahead
    assert column(ringfeed.read(root), "bytes") == [name.encode() for name in PETS]


def test_a_cache_follows_the_sidecars_and_the_metadata(tmp_path, root):
    write(root, {"1.jpg": ""})
    for caption, text in [("a", "b"), ("aa", "b"), (None, "bb")]:
        if caption:
            write(root, {"1.txt": caption})
        if caption != "aa":
            write(root, {"metadata.csv": f"file_name,text\n1.jpg,{text}\n"})
        (row,) = rows(ringfeed.read(root).cache(tmp_path))
        assert (row["txt"], row["text"]) == ((root / "1.txt").read_bytes(), text)
