"""`max_record_bytes`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from helpers.columnar_files import read_table
from ringfeed_readers.errors import ReadError
from ringfeed_readers.formats.parquet import decoding
from ringfeed_readers.formats.parquet.metadata import load_footer, pages_in
from ringfeed_readers.scan import open_scan

LARGE = 33 << 20
TEXT = ["a", None, "b" * 1000, ""]
THIRD_ROWS_OF_1000_BYTES = {
    "string": pa.array(TEXT),
    "large": pa.array(TEXT, pa.large_string()),
    "view": pa.array(TEXT, pa.string_view()),
    "dictionary": pa.array(TEXT).dictionary_encode(),
    "json": pa.array(TEXT, pa.json_()),
    "list": pa.array([[1], None, [2] * 125, []]),
    "strings": pa.array([["a"], None, ["b" * 496] * 2, []]),
    "pairs": pa.array([["", ""], ["a", ""], ["b" * 496] * 2, ["", ""]], pa.list_(pa.string(), 2)),
    "struct": pa.array([{"n": 1, "s": "a"}, None, {"n": 2, "s": "b" * 992}, {"n": 3, "s": None}]),
    "map": pa.array([[], None, [("k" * 988, 1)], []], pa.map_(pa.string(), pa.int64())),
}


@pytest.mark.parametrize("kind", THIRD_ROWS_OF_1000_BYTES)
def test_a_row_at_the_limit_is_read_and_one_byte_over_is_refused(tmp_path, kind):
    table = pa.table({"v": THIRD_ROWS_OF_1000_BYTES[kind], "id": range(4)})
    pq.write_table(table, tmp_path / "a.parquet")
    assert read_table(tmp_path, max_record_bytes=1008).to_pylist() == table.to_pylist()
    with pytest.raises(ReadError, match=r"max_record_bytes \(1,007\), in row 2 of row group 0"):
        read_table(tmp_path, max_record_bytes=1007)
    assert len(read_table(tmp_path, columns=["id"], max_record_bytes=8)) == 4


def test_skipping_leaves_out_the_long_rows_alone(tmp_path):
    texts = ["x" * (2000 if n in (0, 150, 151, 399) else n) for n in range(400)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=100)
    records = ringfeed.read(tmp_path, max_record_bytes=1000, on_error="skip")
    with ringfeed.Loader(records, 1000, num_workers=0) as loader, pytest.warns(match="Skipped"):
        (batch,) = loader
        assert loader.stats().skipped == 4
    assert batch["text"].to_pylist() == [text for text in texts if len(text) < 1000]


def large_values(kind):
    if kind == "list":
        return pa.ListArray.from_arrays([0, LARGE // 4], np.zeros(LARGE // 4, np.float32))
    return pa.array([bytes(LARGE)])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bytes", {}),
        ("bytes", {"write_statistics": False}),
        ("bytes", {"write_statistics": False, "use_dictionary": False}),
        ("bytes", {"write_statistics": False, "use_dictionary": False, "data_page_version": "2.0"}),
        ("list", {}),
    ],
)
def test_a_huge_row_is_refused_undecoded_and_a_near_miss_is_read(
    tmp_path, monkeypatch, kind, options
):
    table = pa.table({"v": large_values(kind)})
    pq.write_table(table, tmp_path / "a.parquet", compression="zstd", **options)
    assert read_table(tmp_path, max_record_bytes=LARGE)["v"].equals(table["v"])
    monkeypatch.delattr(decoding, "ParquetReader")
    with pytest.raises(ReadError, match=r"max_record_bytes \(1,048,576\), in row group 0"):
        read_table(tmp_path, max_record_bytes=1 << 20)


def test_a_large_page_of_short_rows_is_read(tmp_path):
    table = pa.table({"v": pa.repeat(bytes(1 << 20), 40)})
    one_page = {"use_dictionary": False, "data_page_size": 1 << 30}
    pq.write_table(table, tmp_path / "a.parquet", compression="zstd", **one_page)
    assert read_table(tmp_path, max_record_bytes=1 << 20).equals(table)


def test_the_page_headers_of_corpus_files_add_up_to_their_footers(corpus):
    checked = 0
    for path in sorted((corpus / "parquet").glob("*.parquet")):
        if path.name == "nation.dict-malformed.parquet":  # its footer leaves out a header
            continue
        footer, metadata = load_footer(*open_scan(path).source.files, None), pq.read_metadata(path)
        with pa.OSFile(str(path)) as file:
            for group, column in np.ndindex(metadata.num_row_groups, metadata.num_columns):
                pages = pages_in(file.read_at, *footer.ranges[group, column].tolist())
                values = sum(page.values for page in pages if not page.is_dictionary)
                assert values == metadata.row_group(group).column(column).num_values, path
                checked += 1
    assert checked
