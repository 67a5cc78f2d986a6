import datetime
import decimal
import gzip
import json
import os
import pickle
import threading
from dataclasses import replace

import pyarrow as pa
import pytest

import ringfeed
from helpers.remedies import advised
from ringfeed_readers.errors import ReadError, skipping
from ringfeed_readers.json_value import JSON_VALUE
from ringfeed_readers.scan import open_scan


@pytest.fixture
def write(tmp_path):
    def write(*lines, name="a.jsonl", end=b"\n"):
        lines = [line if isinstance(line, str | bytes) else json.dumps(line) for line in lines]
        data = b"".join((line.encode() if isinstance(line, str) else line) + end for line in lines)
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path / name

    return write


def read(paths, chunk_bytes=1 << 20, **options):
    scan = open_scan(paths, **options)
    splits = [replace(split, chunk_bytes=chunk_bytes) for split in scan.reader.splits()]
    table = pa.Table.from_batches([b for split in splits for b in scan.read(split)], scan.schema)
    table.validate(full=True)
    return table


def column(*texts):
    return [f'{{"x": {text}}}' for text in texts]


@pytest.mark.parametrize(
    ("texts", "type"),
    [
        (["3", "4.0"], pa.float64()),
        (["1e2", "1E-400", "1e999", "-0.0", "5e-324"], pa.float64()),
        (["NaN", "Infinity", "-Infinity", "0.5"], pa.float64()),
        ([2**53 + 1, "null", -(2**63), 2**63 - 1], pa.int64()),
        ([2**64 - 1, "null", 0], pa.uint64()),
        ([10**20, 0.5], pa.float64()),
        (['"2020-01-01"', '"2020-01-01T00:00:00"', '"007"', '"null"', '"NA"'], pa.string()),
        (['"a\u2028b\u0085"', r'"\ud83d\ude00\u0000\/\b\f\n\r\t\"\\"', '""'], pa.string()),
        (["true", "null", "false"], pa.bool_()),
        (["null"], pa.null()),
        (["[]", "null"], pa.list_(pa.null())),
        (["[[1], [], null]", "[[null, 2]]"], pa.list_(pa.list_(pa.int64()))),
        (['[{"a": 1}, null]'], pa.list_(pa.struct({"a": pa.int64()}))),
    ],
)
def test_values_are_those_of_pythons_json(write, texts, type):
    table = read(write(*column(*texts)))
    assert table.schema == pa.schema({"x": type})
    expected = [json.loads(str(text)) for text in texts]
    if type == pa.float64():
        expected = list(map(float, expected))
    assert repr(table["x"].to_pylist()) == repr(expected)


@pytest.mark.parametrize(
    "texts",
    [
        ["1", '{"a": [1]}', '"1"'],
        ["true", "1"],
        ['"Hi"', '[{"type": "text", "text": "é"}]'],
        ['{"city": "Oslo", "limit": 2}', '{"limit": 2.5, "query": null}'],
        [str(2**64)],
        ["-1", str(2**63)],
        [str(2**53 + 1), "0.5"],
        [json.dumps(dict.fromkeys(map(str, range(1025)), 1))],
    ],
)
def test_what_no_type_holds_comes_as_python_reads_it(write, texts):
    table = read(write(*column(*texts, "null")))
    assert table.schema.types == [JSON_VALUE]
    assert repr(table["x"].to_pylist()) == repr([*map(json.loads, texts), None])


@pytest.mark.parametrize("sample_bytes", [1, 1000])
def test_numbers_among_strings_are_text(write, sample_bytes):
    path = write(*({"x": x} for x in ["Paris", 'café\n"au lait"', 42, 1.5, True, None]))
    found = read(path, sample_bytes=sample_bytes)["x"].to_pylist()
    assert found == ["Paris", 'café\n"au lait"', "42", "1.5", "true", None]


def test_objects_are_a_struct_if_one_has_every_key_or_a_struct_is_asked_for(write):
    path = write({"m": {"a": 1}}, {"m": {"b": [1]}})
    type = pa.struct({"a": pa.int64(), "b": pa.list_(pa.int64())})
    assert read(path, schema={"m": type})["m"][1].as_py() == {"a": None, "b": [1]}
    path = write({"m": {"a": 1}}, {"m": {"b": [1]}}, {"m": {"b": "s", "a": 2}})
    assert read(path)["m"].type == pa.struct({"a": pa.int64(), "b": JSON_VALUE})
    assert read(path, schema={"m": "json"})["m"].to_pylist()[:2] == [{"a": 1}, {"b": [1]}]


def test_shards_share_one_schema(write):
    paths = [
        write({"x": 3, "y": None}, {"x": 4}, name="0.jsonl"),
        write({"y": "b", "x": 4.5, "z": [1]}, name="1.ndjson"),
        write(name="2.jsonl"),
        write(name="3.jsonl.gz"),
        write({"x": 5}, name="4.json.gz"),
    ]
    assert read(paths).to_pydict() == {
        "x": [3, 4, 4.5, 5],
        "y": [None, None, "b", None],
        "z": [None, None, [1], None],
    }


def test_a_column_that_is_empty_for_a_mebibyte_gets_its_type(write):
    table = read(write(*[{"x": None, "pad": "." * 1000}] * 2200, {"x": 7}))
    assert table["x"].type == pa.int64() and table["x"].to_pylist() == [None] * 2200 + [7]


def test_a_column_that_is_not_selected_is_no_trouble(write, recwarn):
    path = write({"x": 1, "y": 1}, {"x": {"a": "\ud800"}, "y": 2, "new": 0})
    assert read(path, columns=["y"], sample_bytes=1).to_pydict() == {"y": [1, 2]}
    assert not recwarn
    with pytest.raises(ValueError, match=r"Unknown column 'z'. Known: 'x', 'y'"):
        read(path, columns=["z"])


@pytest.mark.parametrize("chunk_bytes", [1, 7, 1000])
def test_bom_crlf_blank_lines_and_no_final_newline(write, chunk_bytes):
    path = write(b'\xef\xbb\xbf{"x":1}\r\n\r\n \t\n { "x"\r: 2 } \n\n{"x":3}', end=b"")
    assert read(path, chunk_bytes).to_pydict() == {"x": [1, 2, 3]}


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_line_of_three_megabytes(write, name):
    rows = [{"x": "a"}, {"x": "é\n" * 400_000}, {"x": "b"}]
    assert read(write(*rows, name=name), 1 << 18).to_pylist() == rows
    with pytest.raises(ReadError, match="max_record_bytes"):
        read(write(*rows, name=name), max_record_bytes=1 << 20)


def test_the_last_of_a_repeated_key_wins(write):
    line = '{"a": ["x", null], "b": {"c": 1}, "a": ["y"], "\\u0062": null}'
    assert read(write(line, line)).to_pylist() == [json.loads(line)] * 2


def test_rows_with_no_keys_are_rows(write):
    assert len(read(write({}, {}))) == 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize(
    ("usual", "odd", "where", "remedy"),
    [
        (1, 4.5, "x", "pa.float64()"),
        (1, 4.0, "x", "pa.float64()"),
        (1, 2**63, "x", "pa.uint64()"),
        (2**63, -1, "x", '"json"'),
        (0.5, 2**53 + 1, "x", '"json"'),
        ("s", {"a": 1}, "x", '"json"'),
        ([1], [1, 2, 3.5], "x", "pa.list_(pa.float64())"),
        ({"a": 1}, {"a": "s"}, "x.a", "pa.struct({'a': pa.string()})"),
        ({"a": 1}, {"a": [1]}, "x.a", '"json"'),
    ],
)
def test_a_later_misfit_names_a_remedy_that_works(write, name, usual, odd, where, remedy):
    path = write(*[{"x": usual, "n": 0}] * 40, "", {"n": 1, "x": odd}, {"n": 2}, name=name)
    with pytest.raises(ReadError) as caught:
        read(path, 100, sample_bytes=1)
    assert str(caught.value).startswith(f'{path}, line 42: column "{where}" ')
    assert str(caught.value).endswith(f'Pass schema={{"x": {remedy}}}.')
    assert len(read(path, sample_bytes=1, schema={"x": eval(remedy)})) == 42
    with skipping(True) as skipped:
        table = read(path, sample_bytes=1, skip_errors=True)
    assert table.to_pydict() == {"x": [usual] * 40 + [None], "n": [0] * 40 + [2]}
    assert len(skipped) == 1


def test_a_later_key_or_a_value_where_all_were_null_is_read_as_its_error_says(write):
    rows = [{"x": 1, "y": None}, {"x": 2, "y": [0.5]}]
    assert advised(write({"x": 1}, rows[1]), '"y" first appears', sample_bytes=1) == [rows]
    path = write(*rows, name="a.jsonl.gz")
    assert advised(path, 'line 2: column "y" is null', sample_bytes=1) == [rows]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"x": "caf\xe9"}', "not UTF-8 at byte 0xe9.*encoding="),
        ('{"x": 007}', "invalid at byte 8: 07}"),
        ('{"x": 1,}', "invalid"),
        ('{"x": 1}\r{"x": 2}', "CR alone"),
        ('{"x": 1} {"x": 2}', "invalid"),
        ('{"x": "a\tb"}', "invalid"),
        ('{"x": "\\q"}', "invalid"),
        ('{"x": "cut', "cut short"),
        ("17", "not a JSON object"),
        ('{"y": ' + "[" * 64 + "]" * 64 + "}", "nested over 64"),
        pytest.param('{"y": ' + "[" * 1_000_000, "nested over 64", id="endless"),
    ],
)
@pytest.mark.parametrize("sample_bytes", [1, 1 << 22])
@pytest.mark.filterwarnings("error")
def test_a_bad_line_is_named_or_skipped(write, line, message, sample_bytes):
    path = write({"x": 1}, "", line, {"x": 2})
    with pytest.raises(ReadError, match=f"a.jsonl, line 3: .*{message}"):
        read(path, sample_bytes=sample_bytes)
    with skipping(True) as skipped:
        assert read(path, sample_bytes=sample_bytes, skip_errors=True).to_pydict() == {"x": [1, 2]}
    assert len(skipped) == 1


def test_nesting_of_64_is_read(write):
    value = read(write('{"x": ' + "[" * 63 + "]" * 63 + "}"))["x"][0].as_py()
    assert json.dumps(value) == "[" * 63 + "]" * 63


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps([{"x": 1}], indent=2), 'format="json"'),
        (json.dumps({"x": 1}, indent=2), 'format="json"'),
        ('{"x": 1}'.encode("utf-16"), "not UTF-8"),
        ('{"x": 1}'.encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_json_that_is_not_json_lines_is_explained(write, text, message):
    with pytest.raises(ReadError, match=f"a.jsonl, line 1: .*{message}"):
        open_scan(write(text))


def test_too_many_absent_values_are_refused_before_they_are_stored(write):
    path = write(dict.fromkeys(map(str, range(2000)), 1), b"{}\n" * 100_000)
    with pytest.raises(ReadError, match=r"too many absent values.*columns="):
        read(path)
    assert read(path, columns=["7"])["7"].null_count == 100_000


def test_too_many_keys_ask_for_columns(write):
    path = write({f"k{i}": i for i in range(17_000)})
    with pytest.raises(ReadError, match=r"16,384.*columns="):
        open_scan(path)
    assert read(path, columns=["k16999"]).to_pylist() == [{"k16999": 16999}]


@pytest.mark.parametrize(
    ("type", "text", "value", "refused"),
    [
        (pa.int8(), "-128", -128, "128"),
        (pa.int32(), "4.0e1", 40, "4.5"),
        (pa.list_(pa.uint16()), "[65535, 1, 2, 3]", [65535, 1, 2, 3], "[65536, 1, 2, 3]"),
        (pa.float32(), "0.1", 0.10000000149011612, "1e39"),
        (pa.float16(), "0.5", 0.5, "70000"),
        (pa.list_(pa.dictionary(pa.int8(), pa.int64())), "[7, 7]", [7, 7], "[0.5]"),
        (pa.struct([pa.field("a", pa.int8(), False)]), '{"a": 1}', {"a": 1}, "1"),
        (pa.duration("s"), "3", datetime.timedelta(seconds=3), '"3"'),
        (pa.list_(pa.float32(), 2), "[1, 2]", [1, 2], "[1, 2, 3]"),
        (pa.large_list(pa.date32()), '["2020-01-02"]', [datetime.date(2020, 1, 2)], '["x"]'),
        (pa.timestamp("s"), '"2020-01-02T03:04:05"', datetime.datetime(2020, 1, 2, 3, 4, 5), "1"),
        (pa.decimal128(5, 2), "1.10", decimal.Decimal("1.10"), "1.234"),
        (pa.map_(pa.string(), pa.int8()), '{"a": 1, "b": 2}', [("a", 1), ("b", 2)], '{"a": 0.5}'),
        (pa.fixed_shape_tensor(pa.int8(), [2]), "[1, 2]", [1, 2], "[1]"),
    ],
)
def test_declared_types(write, type, text, value, refused):
    path = write(*column(text, "null", refused, text))
    with pytest.raises(ReadError, match='line 3: column "x'):
        read(path, schema={"x": type})
    with skipping(True) as skipped:
        table = read(path, schema={"x": type}, skip_errors=True)
    assert table["x"].type == type and table["x"].to_pylist() == [value, None, value]
    assert len(skipped) == 1


@pytest.mark.parametrize(
    ("type", "text", "value"),
    [
        (pa.large_string(), "12", "12"),
        (pa.binary(), '"é"', "é".encode()),
        (pa.dictionary(pa.int32(), pa.string()), '"a"', "a"),
        (pa.string_view(), '"a"', "a"),
    ],
)
def test_declared_types_of_text(write, type, text, value):
    table = read(write(*column(text, "null")), schema={"x": type})
    assert table["x"].type == type and table["x"].to_pylist() == [value, None]


def test_a_type_that_json_cannot_fill_fails_at_once(write):
    with pytest.raises(ValueError, match="can't be read as time32"):
        open_scan(write({"x": 1}), schema={"x": pa.time32("s")})


def test_a_reader_that_has_decoded_can_be_pickled(write):
    scan = open_scan(write({"x": 1}, {"x": "s"}))
    (split,) = scan.reader.splits()
    assert list(scan.read(split)) == list(pickle.loads(pickle.dumps(scan)).read(split))


def test_workers_shuffle_nested_rows_and_json_values(write):
    rows = [
        {
            "id": 2**64 - 1 - i,
            "m": {"t": [i] * (i % 3)},
            "e": {},
            "j": [{"k": [i]}, {"k": "s"}][: i % 3],
        }
        for i in range(500)
    ]
    records = ringfeed.read(write(*rows))
    with ringfeed.Loader(records, 64, shuffle=True, num_workers=1) as loader:
        found = [row for batch in loader for row in batch.to_pylist()]
    assert found != rows and sorted(found, key=lambda row: -row["id"]) == rows


def test_json_values_survive_a_cache_and_reach_collate_fn(write, tmp_path):
    rows = [{"args": {"city": "Oslo", "n": 2}}, {"args": {"n": 2.5, "q": ["a"]}}]
    records = ringfeed.read(write(*rows)).cache(tmp_path / "cache")
    with ringfeed.Loader(records, 2, collate_fn=json.dumps, num_workers=0) as loader:
        assert list(loader) == [json.dumps(rows)]


def test_a_fifo_gets_its_schema_from_its_first_rows(tmp_path):
    path = tmp_path / "pipe.jsonl"
    os.mkfifo(path)
    writer = threading.Thread(target=path.write_text, args=('{"x": 1}\n{"x": "s"}\n',), daemon=True)
    writer.start()
    with ringfeed.Loader(ringfeed.read(path), 8, num_workers=0) as loader:
        assert [batch.to_pydict() for batch in loader] == [{"x": ["1", "s"]}]
    writer.join()


def test_a_preview_shows_json_values_as_they_were_written(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"v": "a"}\n{"v": {"b": [2]}}\n')
    lines = repr(ringfeed.read(tmp_path)).splitlines()
    assert {"json", '"a"', '{"b": [2]}'} <= {line.strip() for line in lines}
