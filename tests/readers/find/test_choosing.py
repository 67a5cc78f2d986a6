"""Folders and archives as people have them."""

import gzip
import io
import json
import lzma
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from helpers.ordinary import quietly, with_warning, write
from ringfeed_readers import ReadError

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
OLD, NEW = (f"{n * 8}-0000-0000-0000-{n * 12}-0_0-1-2_2024.parquet" for n in "ab")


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


@pytest.fixture(params=["disk", "store"])
def place(request):
    return {} if request.param == "disk" else {"filesystem": fsspec.filesystem("file")}


def delta(*actions):
    lines = [json.dumps({action: {"path": path}}) for action, path in actions]
    return {f"_delta_log/{version:020}.json": line for version, line in enumerate(lines)}


def iceberg(*operations):
    snapshots = [{"summary": {"operation": operation}} for operation in operations]
    return {"metadata/v10.metadata.json": json.dumps({"snapshots": snapshots})}


BOTH = [("add", f"data/{OLD}"), ("add", f"data/{NEW}")]
CHECKPOINT = {"_delta_log/01.checkpoint.parquet": parquet(add=[{"path": f"data/{NEW}"}])}


@pytest.mark.parametrize(
    ("log", "name"),
    [
        (delta(*BOTH, ("remove", f"data/{OLD}")), "Delta"),
        (CHECKPOINT, "Delta"),
        (iceberg("append", "overwrite"), "Iceberg"),
        ({".hoodie/1.replacecommit": ""}, "Hudi"),
        (delta(*BOTH), None),
        (CHECKPOINT | {"_delta_log/02.json": json.dumps({"add": {"path": f"data/{OLD}"}})}, None),
        (iceberg("append", "append"), None),
        ({".hoodie/1.commit": ""}, None),
    ],
)
def test_a_table_with_dead_files_is_refused_and_one_of_appends_is_read(tmp_path, place, log, name):
    write(tmp_path, log | {f"data/{OLD}": parquet(x=[1]), f"data/{NEW}": parquet(x=[2])})
    for paths in ("data", "**/*.parquet"):
        if name:
            with pytest.raises(ReadError, match=f"{name} table.*live files"):
                quietly(tmp_path / paths, **place)
        else:
            assert quietly(tmp_path / paths, **place) == [{"x": 1}, {"x": 2}]
    assert quietly([tmp_path / "data" / NEW], **place) == [{"x": 2}]


@pytest.mark.parametrize(
    ("names", "train"),
    [
        (["train/data-0.txt", "test/data-0.txt"], "train"),
        (["d/train-0.txt", "d/validation-0.txt"], "d/train*"),
    ],
)
def test_held_out_files_among_the_training_files_are_one_warning(tmp_path, place, names, train):
    write(tmp_path, {name: name for name in names})
    words = [*(name.replace("d/", "")[:4] for name in names), repr(f"{tmp_path}/{train}")]
    assert len(with_warning(words, tmp_path, **place)) == 2
    assert texts(quietly(tmp_path / train, **place)) == names[:1]
    assert texts(quietly([tmp_path / name for name in names], **place)) == names


def test_names_that_only_resemble_splits_stay_quiet(tmp_path):
    names = ["train-0.txt", "latest.txt", "device.txt", "train_test.txt", "value.txt"]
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


def test_a_name_with_an_underscore_counts_where_no_other_does(tmp_path, place):
    write(
        tmp_path, {"_DSC1.txt": "a", "_SUCCESS": "", "_temporary/b.txt": "b", "_manifest.json": ""}
    )
    assert texts(quietly(tmp_path, **place)) == ["a"]
    write(tmp_path, {"c.txt": "c"})
    assert texts(with_warning(["_DSC1.txt", "underscore"], tmp_path, **place)) == ["c"]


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
    write(tmp_path, {"c.txt": "c"})
    assert texts(with_warning(["data.zip"], tmp_path, **place)) == ["c"]


def test_a_zip_reaches_workers(tmp_path):
    path = write(tmp_path, {"train.csv.zip": zipped({"train": "x\n1\n2\n"})})
    with ringfeed.Loader(ringfeed.read(path), 2, num_workers=1) as loader:
        assert [batch.to_pydict() for batch in loader] == [{"x": [1, 2]}]


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.txt.zip", zipped({"a.txt": "a"})), ("a.txt.xz", lzma.compress(b"a"))],
    ids=["zip", "xz"],
)
def test_a_file_beside_its_own_archive_is_read_once(tmp_path, name, data):
    write(tmp_path, {name: data, "b.txt": "b"})
    assert texts(quietly(tmp_path)) == ["a", "b"]
    write(tmp_path, {"a.txt": "a"})
    assert texts(with_warning([name], tmp_path)) == ["a", "b"]


def test_side_files_are_left_out_beside_other_data(tmp_path):
    write(tmp_path, {"a.txt": "a", "b.txt.bgz": gzip.compress(b"b"), "c.npz": zipped({})})
    assert texts(with_warning(["Left out 2"], tmp_path)) == ["a"]


def test_a_json_file_beside_another_format_is_refused_unless_it_is_known_metadata(tmp_path):
    write(tmp_path, {"a.csv": "x\n1\n", "dataset_info.json": '{"x": 2}'})
    assert quietly(tmp_path) == [{"x": 1}]
    write(tmp_path, {"more.json": '{"x": 3}'})
    with pytest.raises(ValueError, match=r"several formats.*more\.json"):
        quietly(tmp_path)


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
