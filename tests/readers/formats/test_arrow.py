import os
import pickle
import threading
import warnings
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

import ringfeed
from helpers.columnar_files import (
    batches_of,
    encode,
    manifest_rows,
    mixed_table,
    read_table,
    rows_of,
    same_values,
)
from ringfeed_readers.errors import ReadError
from ringfeed_readers.formats.arrow import ranges
from ringfeed_readers.io.file import File
from ringfeed_readers.scan import open_scan

KINDS = ["file", "stream", "zstd"]


def write(path, *args):
    path.write_bytes(encode(*args))
    return path


def test_corpus_files_give_their_rows_and_pyarrows_values(corpus):
    for path, rows in manifest_rows(corpus, "arrow-ipc").items():
        table = read_table(path)
        opened = pa.ipc.open_stream(path) if path.suffix == ".stream" else pa.ipc.open_file(path)
        assert len(table) == rows, path
        assert same_values(table, opened.read_all()), path


@pytest.mark.parametrize("kind", KINDS)
def test_unusual_types_are_read_as_stored(tmp_path, kind):
    ids, values = pa.array([0, 1, 0], pa.int8()), [pa.array([1, 2, 3]), pa.array(["a", None, "c"])]
    table = pa.table(
        {
            "null": pa.nulls(3),
            "sparse": pa.UnionArray.from_sparse(ids, values),
            "dense": pa.UnionArray.from_dense(ids, pa.array([0, 1, 2], pa.int32()), values),
            "runs": pa.RunEndEncodedArray.from_arrays([2, 3], ["a", None]),
            "map": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int8())),
            "views": pa.array([[1], None, []], pa.list_view(pa.int8())),
            "text": pa.array(["long" * 9, None, ""], pa.string_view()),
            "pairs": pa.array([["a", "b"], None, ["c", None]], pa.list_(pa.string(), 2)),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2, 2))),
        }
    )
    assert read_table(write(tmp_path / "a.arrow", table, kind, 2)).equals(table)


@pytest.mark.parametrize("batch_rows", [37, None])
def test_any_ranges_of_a_mapped_file_give_its_rows(tmp_path, monkeypatch, batch_rows):
    monkeypatch.setattr(ranges, "_CHECK_BYTES", 1000)
    table, rng = mixed_table(400), np.random.default_rng(2)
    scan = open_scan(write(tmp_path / "a.feather", table, "file", batch_rows))
    (split,) = scan.reader.splits()
    assert split.mapped and split.divisible
    for _ in range(5):
        cuts = [split.start, *sorted(rng.integers(0, 401, 12).tolist()), split.stop]
        for start, stop in rng.permutation(list(pairwise(cuts))).tolist():
            part = replace(split, start=start, stop=stop)
            assert rows_of(scan.read(part)) == table[start:stop].to_pylist()
            assert scan.reader.count(part) == [stop - start]
    assert list(map(len, scan.read(split))) == list(map(len, table.to_batches(batch_rows)))


def test_mapped_rows_are_views_that_outlive_their_reader(tmp_path):
    path = write(tmp_path / "a.arrow", {"x": np.arange(100_000), "y": np.ones(100_000, np.int8)})
    scan = pickle.loads(pickle.dumps(open_scan(path, columns=["x"])))
    (split,) = scan.reader.splits()
    assert split.size == pytest.approx(800_000, rel=0.01)
    before = pa.total_allocated_bytes()
    (one,), (two,) = scan.read(split), pickle.loads(pickle.dumps(scan)).read(split)
    assert pa.total_allocated_bytes() - before < 10_000
    assert next(scan.read(split))["x"].buffers()[1].address == one["x"].buffers()[1].address
    del scan
    path.unlink()
    assert two["x"].to_pylist() == list(range(100_000))


@pytest.mark.parametrize("kind", ["stream", "zstd"])
@pytest.mark.parametrize("batch_rows", [3, 90, None])
def test_any_chunk_size_and_start_give_the_same_rows(tmp_path, kind, batch_rows):
    table, rng = mixed_table(300), np.random.default_rng(3)
    scan = open_scan(write(tmp_path / "a.arrow", table, kind, batch_rows))
    for chunk_bytes in rng.integers(100, 20_000, 3).tolist():
        assert rows_of(batches_of(scan, chunk_bytes=chunk_bytes)) == table.to_pylist()
        split = replace(scan.reader.splits()[0], chunk_bytes=chunk_bytes)
        assert not split.divisible
        chunks = list(scan.chunks(split))
        first = int(rng.integers(len(chunks) + 1))
        assert rows_of(scan.chunks(split, first)) == rows_of(chunks[first:])


@pytest.mark.parametrize("batch_rows", [10, None])
def test_small_record_batches_are_joined_and_large_ones_sliced(tmp_path, batch_rows):
    scan = open_scan(write(tmp_path / "a.arrows", {"x": np.arange(5000)}, "stream", batch_rows))
    assert [len(chunk) for chunk in batches_of(scan, chunk_bytes=8000)] == [1000] * 5


def test_dictionaries_too_large_to_merge_stay_apart(tmp_path):
    type = pa.dictionary(pa.int8(), pa.string())
    words = [[f"{part}-{i}" for i in range(100)] for part in range(3)]
    column = pa.chunked_array([pa.array(part, type) for part in words])
    path = write(tmp_path / "a.arrow", {"w": column}, "stream")
    assert read_table(path)["w"].to_pylist() == column.to_pylist()


@pytest.mark.parametrize("kind", KINDS)
def test_a_pipe_carries_either_format(tmp_path, kind):
    table, path = mixed_table(3000), tmp_path / "a.arrow"
    os.mkfifo(path)
    scan = open_scan(path, columns=["text", "id"])
    writer = threading.Thread(target=path.write_bytes, args=[encode(table, kind, 500)], daemon=True)
    writer.start()
    (split,) = scan.reader.splits()
    chunks = list(scan.chunks(replace(split, eager=True)))
    writer.join()
    scan = replace(scan, schema=scan.infer(chunks[0]))
    assert len(chunks) == 6
    rows = rows_of(scan.decode(chunk, split) for chunk in chunks)
    assert rows == table.select(["text", "id"]).to_pylist()


def test_streams_that_follow_each_other_are_all_read(tmp_path):
    path = tmp_path / "a.arrow"
    path.write_bytes(encode({"x": [1]}, "stream") + encode({"x": [2]}, "stream"))
    assert read_table(path)["x"].to_pylist() == [1, 2]


def test_shards_of_every_kind_are_matched_by_name(tmp_path):
    write(tmp_path / "0.arrow", {"x": [1], "y": pa.array([[1]], pa.list_(pa.int32()))}, "file")
    write(tmp_path / "1.arrow", {"y": pa.array([[2]], pa.large_list(pa.int32()))}, "stream")
    write(tmp_path / "2.arrow", {"z": ["a"], "x": [2.5]}, "zstd")
    (tmp_path / "3.arrow").touch()
    expected = {"x": [1, None, 2.5], "y": [[1], [2], None], "z": [None, None, "a"]}
    assert read_table(tmp_path).to_pydict() == expected
    for names in (["z", "x"], ["y"], ["z"]):
        table = read_table(tmp_path, columns=names)
        assert list(table.to_pydict().items()) == [(name, expected[name]) for name in names]


def test_many_files_are_split_without_opening_any(tmp_path, monkeypatch):
    for number in range(130):
        write(tmp_path / f"{number:03}.arrow", {"x": [number] * 2}, KINDS[number % 3], 1)
    scan = pickle.loads(pickle.dumps(open_scan(tmp_path)))
    with monkeypatch.context() as patch:
        patch.delattr(File, "open")
        patch.delattr(File, "open_random")
        assert len(scan.reader.splits()) == 130
    assert rows_of(batches_of(scan)) == [{"x": n // 2} for n in range(260)]


@pytest.mark.parametrize("kind", ["file", "stream"])
def test_no_cut_passes_in_silence(tmp_path, kind):
    data, path = encode({"x": range(6)}, kind, 3), tmp_path / "a.arrow"
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with pytest.raises((ReadError, UserWarning), match=r"a\.arrow"):
                read_table(path)


def test_a_footer_that_lists_too_few_record_batches_loses_no_rows(tmp_path):
    data, path = encode({"x": [7] * 5}, "file", 1), tmp_path / "a.arrow"
    place = data.rindex(np.int32(5).tobytes())
    path.write_bytes(data[:place] + b"\0" + data[place + 1 :])
    assert len(read_table(path)) == 5
    path.write_bytes(data[:place] + b"\4" + data[place + 1 :])
    with pytest.raises(ReadError, match="leaves out a record batch"):
        read_table(path)


def test_a_later_stream_that_lacks_its_schema_is_refused(tmp_path):
    table, path = pa.table({"x": range(5000)}), tmp_path / "a.arrow"
    path.write_bytes(encode(table, "stream") + table.to_batches()[0].serialize().to_pybytes())
    with pytest.raises(ReadError, match="an Arrow schema can't be read"):
        read_table(path)


def test_rows_before_a_streams_damage_are_delivered(tmp_path):
    path = tmp_path / "a.arrow"
    path.write_bytes(encode({"x": range(6)}, "stream", 3)[:-20])
    scan = open_scan(path)
    chunks = scan.chunks(scan.reader.splits()[0])
    assert next(chunks)["x"].to_pylist() == [0, 1, 2]
    with pytest.raises(ReadError, match=r"offset \d+: a record batch"):
        next(chunks)


@pytest.mark.parametrize("kind", ["file", "stream"])
@pytest.mark.parametrize(
    "column",
    [
        pa.array(["a" * 77, "b", "c"]),
        pa.array([[0] * 77, [1], [2]]),
        pa.array([{"s": ["a" * 77, "b"]}, {"s": ["c"]}]),
        pa.DictionaryArray.from_arrays(pa.array([0, 77], pa.int32()), pa.array(np.zeros(99))),
    ],
    ids=["string", "list", "nested", "dictionary"],
)
def test_an_offset_or_index_out_of_bounds_is_refused(tmp_path, kind, column):
    data, (good, bad) = encode({"x": column}, kind), np.int32([[0, 77], [0, 2**30]])
    assert data.count(good.tobytes()) == 1
    path = tmp_path / "a.arrow"
    path.write_bytes(data.replace(good.tobytes(), bad.tobytes()))
    with pytest.raises(ReadError, match="record batch"):
        read_table(path)


def test_a_bitmap_that_disagrees_with_its_null_count_is_refused(tmp_path):
    data, path = encode({"x": [1, None] * 32}), tmp_path / "a.arrow"
    path.write_bytes(data.replace(b"\x55" * 8, b"\x57" * 8))
    with pytest.raises(ReadError, match="null count"):
        read_table(path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_random_damage_gives_an_error_or_valid_rows(tmp_path, kind):
    data, rng = encode(mixed_table(12), kind, 6), np.random.default_rng(4)
    path, refused = tmp_path / "a.arrow", 0
    for place in rng.integers(0, len(data), 150):
        damaged = bytearray(data)
        damaged[place] ^= 1 << rng.integers(8)
        path.unlink(missing_ok=True)
        path.write_bytes(damaged)
        try:
            table = read_table(path)
        except ReadError:
            refused += 1
        else:
            table.validate(full=True)
            assert len(table) == 12
    assert refused > 30


def test_other_data_is_refused_by_name(tmp_path):
    path = tmp_path / "a.feather"
    for data, cause in [(b"id,text\n1,a\n", "not Arrow IPC"), (b"FEA1" * 9, "Feather version 1")]:
        path.write_bytes(data)
        with pytest.raises(ReadError, match=cause):
            open_scan(path)


def test_a_file_cut_under_its_map_is_an_error(tmp_path):
    path = write(tmp_path / "a.arrow", {"x": np.arange(10_000)})
    scan = open_scan(path)
    (split,) = scan.reader.splits()
    list(scan.read(split))
    os.truncate(path, 100)
    with pytest.raises(ReadError, match="has changed"):
        list(scan.read(split))


@pytest.mark.parametrize("name", ["a.arrow", "a.arrow.gz"])
def test_a_stream_with_no_end_marker_is_refused_unless_it_is_said_to_be_whole(tmp_path, name):
    batch = pa.record_batch({"id": range(100)})
    with pa.output_stream(tmp_path / name) as file:
        file.write(batch.schema.serialize())
        file.write(batch.serialize())
    with pytest.raises(ReadError, match="end_marker=False"):
        ringfeed.read(tmp_path / name).head(200)
    assert (
        ringfeed.read(tmp_path / name, end_marker=False).head(200).to_pydict() == batch.to_pydict()
    )
