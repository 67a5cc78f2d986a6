import csv
import os
import pickle
from dataclasses import replace
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers.columnar_files import (
    batches_of,
    manifest_rows,
    mixed_table,
    read_table,
    rows_of,
    same_values,
)
from ringfeed_readers.errors import ReadError
from ringfeed_readers.io.file import File
from ringfeed_readers.scan import open_scan, scan_source, source_for


def write(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


def test_corpus_files_give_their_rows_and_pyarrows_values(corpus):
    for path, rows in manifest_rows(corpus, "parquet").items():
        scan = open_scan(path)
        table = pa.Table.from_batches(batches_of(scan, chunk_bytes=4096), scan.schema)
        assert len(table) == rows, path
        assert sum(sum(scan.reader.count(split)) for split in scan.reader.splits()) == rows, path
        if path.name != "int96_from_spark.parquet":
            assert same_values(table, pq.ParquetFile(path).read()), path


@pytest.mark.parametrize("name", ["delta_binary_packed", "delta_byte_array"])
def test_corpus_delta_encodings_give_the_published_values(corpus, name):
    with open(corpus / f"parquet/expected/{name}_expect.csv", encoding="utf-8") as text:
        expected = list(csv.reader(text))[1:]
    rows = read_table(corpus / f"parquet/{name}.parquet").to_pylist()
    assert [["" if v is None else str(v) for v in row.values()] for row in rows] == expected


def test_sparks_int96_values_are_not_wrapped(corpus):
    column = read_table(corpus / "parquet/int96_from_spark.parquet").column(0)
    times = ["2024-01-01T20:34:56.123456", "2024-01-01T01", "9999-12-31T03", "2024-12-30T23"]
    expected = np.array([*times, "NaT", "290000-12-30T23"], "datetime64[us]")
    assert column.type == pa.timestamp("us")
    np.testing.assert_array_equal(column.to_numpy(), expected)


def test_nested_int96_values_outside_the_nanosecond_range_are_exact(tmp_path):
    times = [datetime(1, 1, 1), None, datetime(2020, 5, 5, 1, 2, 3, 4), datetime(9999, 12, 31)]
    pairs = pa.array([[("k", t)] for t in times], pa.map_(pa.string(), pa.timestamp("us")))
    nested = [{"n": 1, "at": [t, t]} if t else None for t in times]
    table = pa.table({"t": times, "nested": nested, "pairs": pairs})
    path = write(tmp_path / "a.parquet", table, use_deprecated_int96_timestamps=True)
    assert read_table(path).to_pylist() == table.to_pylist()


def test_int96_keeps_nanoseconds_and_a_late_overflow_names_the_type_to_pass(tmp_path):
    old = {"use_deprecated_int96_timestamps": True, "row_group_size": 1}
    fine = pa.array([-1, 2**63 - 1], pa.timestamp("ns"))
    assert read_table(write(tmp_path / "a.parquet", {"t": fine}, **old))["t"].equals(
        pa.chunked_array([fine])
    )
    times = [datetime(2020, 1, 1), datetime(9999, 1, 1)]
    path = write(tmp_path / "b.parquet", {"t": times}, **old)
    with pytest.raises(ReadError, match=r"""schema=\{"t": pa.timestamp\('us'\)\}"""):
        read_table(path, sample_bytes=1)
    assert read_table(path, schema={"t": pa.timestamp("us")})["t"].to_pylist() == times


@pytest.mark.parametrize("files", [1, 130])
def test_any_chunk_size_and_start_give_the_rows_that_count_promised(tmp_path, files):
    table, rng = mixed_table(700), np.random.default_rng(1)
    path = write(tmp_path / "0.parquet", table, row_group_size=300, data_page_size=256)
    for number in range(1, files):
        os.link(path, tmp_path / f"{number}.parquet")
    scan = open_scan(tmp_path)
    splits = [split for split in scan.reader.splits() if split.file.path == str(path)]
    assert len(splits) == (3 if files == 1 else 1)
    for chunk_bytes in rng.integers(200, 30_000, 6).tolist():
        chunks = []
        for split in (replace(split, chunk_bytes=chunk_bytes) for split in splits):
            own = list(scan.chunks(split))
            assert [len(chunk) for chunk in own] == scan.reader.count(split)
            first = int(rng.integers(len(own) + 1))
            assert rows_of(scan.chunks(split, first)) == rows_of(own[first:])
            chunks += own
        assert rows_of(chunks) == table.to_pylist()


def test_many_files_are_split_without_opening_any(tmp_path, monkeypatch):
    path = write(tmp_path / "0.parquet", {"x": [1]})
    for number in range(1, 129):
        os.link(path, tmp_path / f"{number}.parquet")
    reader = pickle.loads(pickle.dumps(open_scan(tmp_path).reader))
    monkeypatch.delattr(File, "open_random")
    assert len(reader.splits()) == 129


def test_size_is_the_decoded_size_of_the_selected_columns(tmp_path):
    columns = {"n": np.zeros(5000, np.int64), "text": ["a", "b" * 400, "c", "d"] * 1250}
    path = write(tmp_path / "a.parquet", columns)
    for name in columns:
        (split,) = open_scan(path, columns=[name]).reader.splits()
        assert split.size == pytest.approx(pa.array(columns[name]).nbytes, rel=0.1)


def test_a_huge_row_group_is_never_held_whole(tmp_path):
    rows = 12_000_000
    scan = open_scan(write(tmp_path / "a.parquet", {"x": pa.repeat(7, rows)}, row_group_size=rows))
    (split,) = scan.reader.splits()
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in scan.chunks(split)]
    assert len(held) > 40 and max(held) < rows * 8 / 3
    assert scan.reader.open_bytes(fetching=False) <= 128 << 20  # so that a shuffle opens eight


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_a_flipped_bit_is_found_only_where_it_is_read(tmp_path):
    values = np.random.default_rng(0).integers(0, 2**60, 200)
    plain = {"compression": None, "use_dictionary": False, "write_page_checksum": True}
    path = write(tmp_path / "0.parquet", {"x": values, "y": -values}, row_group_size=100, **plain)
    start = pq.read_metadata(path).row_group(0).column(0).data_page_offset
    flip(path, start + 400)
    with pytest.raises(ReadError, match=rf"0.parquet, offset {start}: row group 0 .*CRC"):
        read_table(path)
    assert read_table(path, columns=["y"])["y"].to_pylist() == (-values).tolist()
    scan = open_scan([path] * 129)
    (rest,) = scan.chunks(scan.reader.splits()[0], 1)
    assert rest["x"].to_pylist() == values[100:].tolist()


def test_a_damaged_footer_never_crashes_or_loses_rows(tmp_path):
    path = write(tmp_path / "a.parquet", mixed_table(12), row_group_size=6, store_schema=False)
    data, rng, refused = path.read_bytes(), np.random.default_rng(5), 0
    for place in rng.integers(len(data) - pq.read_metadata(path).serialized_size, len(data), 200):
        damaged = bytearray(data)
        damaged[place] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            assert len(read_table(path)) == 12
        except ReadError:
            refused += 1
    assert refused > 50


def test_a_footer_of_many_row_groups_gives_each_ones_rows(tmp_path):
    path = write(tmp_path / "a.parquet", mixed_table(599), row_group_size=3)
    assert pq.read_metadata(path).serialized_size > 64 << 10
    reader = open_scan(path).reader
    assert [reader.count(split) for split in reader.splits()] == [[3]] * 199 + [[2]]


def test_text_that_is_not_utf8_is_refused(tmp_path):
    text = pa.array([b"ok", b"\xff\xfe"]).view(pa.string())
    with pytest.raises(ReadError, match="UTF8"):
        read_table(write(tmp_path / "a.parquet", {"text": text}))


def test_a_cut_file_fails_at_once_or_in_its_turn_when_skipping(tmp_path):
    good = write(tmp_path / "a.parquet", {"x": [1, 2]})
    (tmp_path / "b.parquet").write_bytes(good.read_bytes()[:-3])
    with pytest.raises(ReadError, match=r"b\.parquet: its Parquet footer"):
        open_scan(tmp_path)
    scan = open_scan(tmp_path, skip_errors=True)
    first, second = scan.reader.splits()
    assert rows_of(scan.read(first)) == [{"x": 1}, {"x": 2}]
    assert scan.reader.count(second) is None
    with pytest.raises(ReadError, match=r"b\.parquet"):
        list(scan.read(second))


def test_shards_that_differ_are_matched_by_name(tmp_path):
    write(tmp_path / "0.parquet", {"x": [3], "y": [{"a": 1}]})
    write(tmp_path / "1.parquet", {"y": [{"b": "s", "a": 2}], "x": [4.5], "z": [True]})
    (tmp_path / "2.parquet").touch()
    write(tmp_path / "3.parquet", {"x": [5, 6]})
    assert read_table(tmp_path).to_pydict() == {
        "x": [3.0, 4.5, 5.0, 6.0],
        "y": [{"a": 1, "b": None}, {"a": 2, "b": "s"}, None, None],
        "z": [None, True, None, None],
    }
    assert read_table(tmp_path, columns=["z"])["z"].to_pylist() == [None, True, None, None]
    assert len(read_table(tmp_path, columns=[])) == 4
    with pytest.raises(ValueError, match=r"'w'\. Known: 'x', 'y', 'z'"):
        open_scan(tmp_path, columns=["x", "w"])


def test_clashing_types_matter_only_if_selected_and_untyped(tmp_path):
    write(tmp_path / "0.parquet", {"x": [1], "y": [1]})
    write(tmp_path / "1.parquet", {"x": [2], "y": ["b"]})
    with pytest.raises(ReadError, match=r'1\.parquet: column "y" is int64 .* string .*schema='):
        open_scan(tmp_path)
    assert read_table(tmp_path, columns=["x"]).to_pydict() == {"x": [1, 2]}
    assert read_table(tmp_path, schema={"y": pa.string()})["y"].to_pylist() == ["1", "b"]


def test_a_dotted_name_is_not_taken_for_a_member(tmp_path):
    path = write(tmp_path / "a.parquet", {"a": [{"b": 1}], "a.b": [2], "c": [3]})
    assert read_table(path, columns=["c", "a.b"]).to_pylist() == [{"c": 3, "a.b": 2}]


def test_a_rewritten_file_is_never_read_with_its_old_footer(tmp_path):
    path = write(tmp_path / "a.parquet", {"x": [1], "y": [2]})
    listed = open_scan(path)
    scan = scan_source("parquet", source_for([File(str(path), os.path.getsize(path))]), {})
    os.replace(write(tmp_path / "new", {"y": [1], "x": [2]}), path)
    with pytest.raises(ReadError, match="has changed"):
        batches_of(listed)
    assert rows_of(batches_of(scan)) == [{"x": 2, "y": 1}]
    write(path, {"x": range(100)})
    with pytest.raises(ReadError, match="has changed"):
        batches_of(scan)
    assert len(read_table(path)) == 100


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "a.parquet")
    with pytest.raises(ReadError, match="can't be piped"):
        open_scan(tmp_path / "a.parquet")
