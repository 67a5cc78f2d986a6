"""Folders and archives as people have them."""

import gzip
import io
import json
import lzma
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from helpers.advice import doubt, paths_in
from helpers.ordinary import quietly, write
from ringfeed_readers import ReadError

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def parquet(**columns):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return sink.getvalue()


def texts(rows):
    return [row["text"] for row in rows]


@pytest.mark.parametrize(
    ("train", "held"),
    [
        (["train.txt"], ["test.txt"]),
        (["train/data-0.txt"], ["test/data-0.txt", "Validation/data-0.txt"]),
        (["d/train-0-a9f.txt", "d/train-1-b3c.txt"], ["d/validation-0-c4e.txt"]),
        (["trainData/a.txt"], ["testData/a.txt"]),
        (["de/myTrain.txt", "en/myTrain.txt"], ["de/myDev.txt", "en/myDev.txt"]),
        (["train_big_0.txt", "train_big_1.txt"], ["test_small.txt"]),
    ],
)
@pytest.mark.parametrize("is_zipped", [False, True])
def test_held_out_files_are_never_read_with_training_files(tmp_path, place, train, held, is_zipped):
    files = {name: name for name in train + held}
    path = write(tmp_path, {"a.zip": zipped(files)} if is_zipped else files)
    remedy = doubt("several parts", ringfeed.read, path if is_zipped else tmp_path, **place)
    assert texts(quietly(paths_in(remedy), **place)) == train
    assert sorted(texts(quietly(paths_in(remedy, 1), **place))) == sorted(files)


def test_names_that_only_resemble_splits_stay_quiet(tmp_path):
    names = ["train-0.txt", "latest.txt", "device.txt", "train_test.txt", "value.txt"]
    names += ["TESTAMENT.txt", "turing-test.txt", "test_tube.txt", "contest/a.txt"]
    write(tmp_path / "test", dict.fromkeys(names, "a"))
    assert len(quietly(tmp_path / "test")) == len(names)


@pytest.mark.parametrize(
    "name", ["a.csv", "a.txt", "a.parquet", "a.jsonl.gz", "a.zip", "cat/a.jpg"]
)
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    write(tmp_path, {name: POINTER})
    with pytest.raises(ReadError, match="git lfs pull"):
        ringfeed.read(tmp_path, on_error="skip")


def test_text_about_git_lfs_is_text(tmp_path):
    assert len(quietly(write(tmp_path, {"a.txt": "A " + POINTER}))) == 3


def test_only_known_markers_are_passed_over(tmp_path, place):
    data = ["_2023/a.jsonl", "_DSC1.jsonl", "license/a.jsonl", "readme.jsonl", "state.json"]
    markers = ["_SUCCESS", "_temporary/b.jsonl", "_manifest.json", "_committed_12", "LICENSE"]
    markers += ["README.txt", "dataset_info.json", "load.py", "paper.pdf", "SHA256SUMS"]
    markers += ["AUTHORS", "LICENSE-MIT", "iris.names", "logo.svg"]
    write(tmp_path, {"DONE": ""})
    write(tmp_path, {name: json.dumps({"text": name}) + "\n" for name in data + markers})
    assert texts(quietly(tmp_path, **place)) == texts(quietly(tmp_path, "jsonl", **place)) == data


def test_code_is_data_when_its_lines_are_asked_for(tmp_path):
    write(tmp_path, {name: name for name in ("a.py", "b.txt", "c.png")})
    assert texts(quietly(tmp_path, "lines")) == ["a.py", "b.txt"]


@pytest.mark.parametrize("folder", ["[v2] set", "{a,b}", "what?"])
def test_a_folder_that_exists_is_no_pattern(tmp_path, place, folder):
    write(tmp_path, {f"top/{folder}/a.txt": "a"})
    assert texts(quietly(f"{tmp_path}/top/{folder}/*.txt", **place)) == ["a"]
    assert texts(quietly(f"{tmp_path}/top/{folder}/{{a..a}}.txt", **place)) == ["a"]


def test_a_zips_members_are_read_as_a_folders_files(tmp_path, place):
    members = {
        "d/b.txt.gz": gzip.compress(b"b"),
        "d/a.txt": "a",
        "__MACOSX/d/._a.txt": "?",
        "d/": "",
    }
    path = write(tmp_path, {"data.zip": zipped(members | {"README.md": "?"})})
    assert texts(quietly(path, **place)) == texts(quietly(tmp_path, **place)) == ["a", "b"]
    write(tmp_path, {"c.txt": "c", "e.txt.bgz": gzip.compress(b"e")})
    assert texts(quietly(tmp_path, **place)) == ["c", "a", "b", "e"]
    with pytest.raises(ReadError, match=r"holds no data file at 'x\.txt'"):
        quietly(path / "x.txt", **place)


def test_a_member_that_was_written_twice_is_read_as_last_written(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive, pytest.warns(match="Duplicate"):
        for name, text in [("a.txt", "old"), ("b.txt", "b"), ("a.txt", "new")]:
            archive.writestr(name, text)
    assert texts(quietly(tmp_path)) == ["new", "b"]


def test_a_zip_reaches_workers(tmp_path):
    path = write(tmp_path, {"train.csv.zip": zipped({"train": "x\n1\n2\n"})})
    with ringfeed.Loader(ringfeed.read(path), 2, num_workers=1) as loader:
        assert [batch.to_pydict() for batch in loader] == [{"x": [1, 2]}]


@pytest.mark.parametrize(
    "packed",
    [
        {"a.zip": zipped({"a.txt": "old"})},
        {"a.txt.xz": lzma.compress(b"old")},
        {"a.txt.gz": gzip.compress(b"old")},
    ],
    ids=["zip", "xz", "gz"],
)
def test_a_file_beside_its_packed_namesake_asks_which_to_read(tmp_path, place, packed):
    write(tmp_path, packed | {"d/b.txt": "b"})
    assert texts(quietly(tmp_path, **place)) == ["old", "b"]
    write(tmp_path, {"a.txt": "a"})
    remedy = doubt("another form", ringfeed.read, tmp_path, **place)
    globs = [paths_in(remedy), paths_in(remedy, 1)]
    assert [texts(quietly(glob, **place)) for glob in globs] == [["a", "b"], ["old"]]
    assert texts(quietly(globs, **place)) == ["a", "b", "old"]


def test_archives_may_have_members_of_one_name(tmp_path):
    write(tmp_path, {f"{month}.zip": zipped({"a.txt": month}) for month in ("feb", "jan")})
    assert texts(quietly(tmp_path)) == ["feb", "jan"]


@pytest.mark.parametrize(
    ("other", "format"), [("c.txt", "csv"), ("c.txt", None), ("c.json", None), ("part-7", None)]
)
def test_files_of_two_formats_ask_for_a_glob(tmp_path, place, other, format):
    write(tmp_path, {"a.csv": "x\n1\n", "d/b.csv.gz": gzip.compress(b"x\n2\n"), other: "x\n3\n"})
    remedy = doubt(f"several formats.*{other}", ringfeed.read, tmp_path, format, **place)
    assert quietly(paths_in(remedy), format, **place) == [{"x": 1}, {"x": 2}]
    assert sorted(row["x"] for row in quietly(paths_in(remedy, 1), "csv", **place)) == [1, 2, 3]


@pytest.mark.parametrize("name", ["", "a.zip"])
@pytest.mark.parametrize(("other", "words"), [("b.txt", "formats"), ("a.csv.gz", "another form")])
def test_the_glob_that_is_advised_may_lead_into_an_archive(tmp_path, place, name, other, words):
    write(tmp_path, {"a.zip": zipped({"d/a.csv": "x\n1\n", f"d/{other}": gzip.compress(b"")})})
    remedy = doubt(words, ringfeed.read, tmp_path / name, **place)
    assert quietly(paths_in(remedy), **place) == [{"x": 1}]


@pytest.mark.parametrize(
    ("search", "names", "is_glob"),
    [
        ("b*", ["b1.csv", "b2.csv", "b3.txt"], True),
        ("b*", ["b1/d/1.csv", "b2/2.csv", "b2/3.txt"], True),
        ("b", ["b/part-1.csv", "b/part-2.csv", "b/part-3"], False),
        ("b*v", ["b1.csv", "b2.csv", "b3.v"], False),
    ],
)
def test_the_advice_reads_each_file_of_the_search_once(tmp_path, search, names, is_glob):
    write(tmp_path, {name: f"x\n{number}\n" for number, name in enumerate([*names, "a.csv"])})
    remedy = doubt("several formats", ringfeed.read, tmp_path / search)
    assert quietly(paths_in(remedy)) == [{"x": 0}, {"x": 1}]
    assert quietly(paths_in(remedy, 1), "csv") == [{"x": 0}, {"x": 1}, {"x": 2}]
    assert isinstance(paths_in(remedy, 1), str) == is_glob


def test_a_folder_may_be_named_like_an_archive(tmp_path, place):
    write(tmp_path, {"a.zip/b.txt": "b", "a.zip/c.zip": zipped({"b.txt.0": "c"})})
    assert texts(quietly(tmp_path / "a.zip/*.txt", **place)) == ["b"]


def test_a_name_that_tells_no_format_is_of_the_one_asked_for(tmp_path):
    write(tmp_path, {"a.csv": "x\n1\n", "b.dat": "x\n2\n"})
    assert quietly(tmp_path, "csv") == [{"x": 1}, {"x": 2}]


def test_a_users_format_may_claim_npz_and_zip(tmp_path):
    @ringfeed.register("sizes")
    class Sizes(ringfeed.Reader):
        suffixes = (".npz", ".model.zip")

        def schema(self):
            return pa.schema({"size": pa.int64()})

        def read(self, split, schema):
            with split.file.open_binary() as file:
                yield pa.record_batch({"size": [len(file.read())]})

    data = zipped({"a.txt": "a"})
    write(tmp_path, {"a.npz": data, "b.model.zip": data})
    assert quietly(tmp_path) == [{"size": len(data)}] * 2


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (zipped({"a.txt": "abc"})[:-9], "can't be read as zip"),
        (zipped({"a.txt": "abc"}, zipfile.ZIP_STORED).replace(b"abc", b"abd"), "CRC"),
        (zipped({"a.txt": "abc"}, zipfile.ZIP_BZIP2), "another method"),
        (zipped({"a.txt": "a" * 2_000_000}), "max_record_bytes"),
        (zipped({"a.parquet": parquet(x=[1])}), "plain file"),
        (zipped({"a.jpg": "a"}), "Unpack a folder of images"),
    ],
    ids=range(6),
)
def test_a_zip_that_cannot_be_read_says_why(tmp_path, data, words):
    with pytest.raises((ReadError, ValueError), match=words):
        quietly(write(tmp_path, {"a.zip": data}), max_record_bytes=1 << 20)
