"""Partition folders become columns, and no value changes on the way."""

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import ringfeed

TABLE = pa.table(
    {
        "x": range(6),
        "year": [2023, 2023, -4, 2024, None, 2024],
        "code": ["007", "7", "12", "007", "7", "12"],
        "city": ["São Paulo", "a/b=c", "50%", None, "x", "x"],
    }
)


def rows(records, **options):
    options = {"num_workers": 0, **options}
    with ringfeed.Loader(records, 4, **options) as loader:
        return [row for batch in loader for row in batch.to_pylist()]


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


@pytest.fixture(params=["parquet", "arrow"])
def folder(request, tmp_path):
    root, keys = tmp_path / "lr=3" / "data", TABLE.column_names[1:]
    ds.write_dataset(
        TABLE, root, format=request.param, partitioning=keys, partitioning_flavor="hive"
    )
    return root


def test_what_pyarrow_partitions_comes_back_equal(folder):
    records = ringfeed.read(folder)
    assert records.schema == TABLE.schema and records.count() == 6
    got = rows(records, shuffle=True, num_workers=1)
    assert sorted(got, key=lambda row: row["x"]) == TABLE.to_pylist()


def test_keys_can_be_selected_ordered_and_typed(folder):
    year = folder / "year=2023"
    assert rows(ringfeed.read(year, columns=["code"])) == [{"code": "007"}, {"code": "7"}]
    types = {"code": pa.int8(), "city": pa.dictionary(pa.int8(), pa.string())}
    records = ringfeed.read(year, columns=["code", "x", "city"], schema=types)
    assert records.schema == pa.schema(
        [("code", pa.int8()), ("x", pa.int64()), ("city", types["city"])]
    )
    assert [tuple(row.values()) for row in rows(records)] == [(7, 0, "São Paulo"), (7, 1, "a/b=c")]
    with pytest.raises(ringfeed.ReadError, match='"city" is int64, but its folder says'):
        ringfeed.read(folder, schema={"city": pa.int64()})
    with pytest.raises(ValueError, match="Unknown column 'town'"):
        ringfeed.read(folder, columns=["town", "year"])


def test_a_file_has_the_same_keys_however_it_is_named(tmp_path):
    write(tmp_path / "day=1" / "a.parquet", x=[5])
    for name in ["", "day=1", "day={1..1}/*.parquet", "*/*", "day=1/a.parquet"]:
        assert rows(ringfeed.read(tmp_path / name)) == [{"x": 5, "day": 1}]


def test_a_stored_column_wins_and_an_absent_key_is_null(tmp_path):
    write(tmp_path / "day=1" / "a.parquet", x=[1], day=[1.5])
    write(tmp_path / "day=2" / "a.parquet", x=[2])
    write(tmp_path / "z.parquet", x=[3])
    for columns in (None, ["day"]):
        got = rows(ringfeed.read(tmp_path, columns=columns))
        assert [row["day"] for row in got] == [1.5, 2.0, None]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.txt", "a\nb\n"), ("a.csv", "text\na\nb\n"), ("a.jsonl", '{"text":"a"}\n{"text":"b"}')],
)
def test_other_formats_take_the_keys_below_a_searched_folder(tmp_path, name, text):
    (tmp_path / "n=9223372036854775808").mkdir()
    (path := tmp_path / "n=9223372036854775808" / name).write_text(text)
    assert rows(ringfeed.read(tmp_path)) == [{"text": t, "n": str(2**63)} for t in "ab"]
    assert rows(ringfeed.read(tmp_path, columns=["n"])) == [{"n": str(2**63)}] * 2
    assert ringfeed.read(path).schema.names == ["text"]
