"""CSV as people write it: each kind of file gives the right rows, or says what to pass."""

import csv
import gzip
import json
import math
import os
import pickle
import threading
from dataclasses import replace
from datetime import date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pyarrow.csv
import pytest

import ringfeed
from ringfeed_readers.errors import ReadError, skipping
from ringfeed_readers.scan import open_scan

CLEAN = {"name": ["ann", "bob"], "n": [1, 2], "x": [1.5, 2.25]}


def table_of(path, chunk_bytes=1 << 20, **options):
    scan = open_scan(path, **options)
    splits = [replace(split, chunk_bytes=chunk_bytes) for split in scan.reader.splits()]
    table = pa.Table.from_batches([b for split in splits for b in scan.read(split)], scan.schema)
    table.validate(full=True)
    return table


@pytest.fixture
def read(tmp_path):
    def read(text, name="a.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return table_of(tmp_path / name, **options)

    return read


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("name,n,x\nann,1,1.5\nbob,2,2.25", {}),
        ("\ufeffname,n,x\r\nann,1,1.5\r\nbob,2,2.25\r\n", {}),
        ('\ufeff"name";"n";"x"\n"ann";"1";"1.5"\nbob;2;2.25\n', {}),
        ("name\tn\tx\nann\t1\t1.5\nbob\t2\t2.25\n", {}),
        ('name,n,x\r\r\nann,1,1.5\r\r\nbob,2,"2.25"\r\r\n', {}),
        ('name, n, x\n"ann", 1, 1.5\nbob, 2, "2.25"\n', {}),
        ('n,name,x\n1, "ann", 1.5\n2, bob, 2.25\n', {}),
        ('n, name, x\n1,"ann", 1.5\n2, bob, 2.25\n', {}),
        ("name ,n ,x \nann,1,1.5\nbob,2,2.25\n", {}),
        ("Name,N,x\nann,1,1.5\nbob,2,2.25\n", {"columns": list(CLEAN)}),
        ("name,n,x,,\nann,1,1.5,,\nbob,2,2.25,,\n", {}),
        ("name,n,x\r\nann,1,1.5\r\nbob,2,2.25\r\n,,\r\n\r\n, ,\r\n,,", {}),
        ("name\tn\tx\nann\t1\t1.5\nbob\t2\t2.25\n" + "\t\t\n" * 50_000, {}),
        ("name|n|x\nann|1|1.5\nbob|2|2.25\n", {}),
        ("name:n:x\nann:1:1.5\nbob:2:2.25\n", {"delimiter": ":"}),
        ("sep=;\nname;n;x\nann;1;1.5\nbob;2;2.25\n", {}),
        ("\n,,\nname,n,x\n\r\nann, 1, 1.5\n  \nbob,2 ,2.25\n\n", {}),
        ('# a "note\n# by me, today\n\nname,n,x\nann,1,1.5\nbob,2,2.25\n', {}),
        ('Sales "24\n\nname;n;x\nann;1;1.5\nbob;2;2.25\n', {"skip_rows": 1}),
        ("name;n;x\nann;1;1,5\nbob;2;2,25\n", {"decimal": ","}),
        ("ann;1;1,5\nbob;2;2,25\n", {"decimal": ",", "column_names": list(CLEAN)}),
        ("name,n,x\nann,1,1.5\nbob,2,2.25\n", {"column_names": list(CLEAN)}),
        ("a,b,c\nann,1,1.5\nbob,2,2.25\n", {"column_names": list(CLEAN), "header": True}),
        ("name,n,x\n'ann',1,1.5\nbob,2,2.25\n", {"quote": "'"}),
        ("name,n,x\nann,1,1.5\nbob,2,2.25\n".encode("utf-16"), {"encoding": "utf-16"}),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_other_spellings_give_the_clean_result(read, text, options):
    assert read(text, **options).to_pydict() == CLEAN
    assert read(text, chunk_bytes=1, **options).to_pydict() == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Sales\nby day\n\na;b\n1;2\n", "line 1: .* one cell.*skip_rows=3"),
        ("Sales,,\na,b,c\n1,2,3\n", "line 1: .*title.*skip_rows="),
        ("Who,,What,\na,b,c,d\nx,y,1,2\n", "line 1: .*empty names.*skip_rows="),
        ("Sales, by day\na,b,c\n1,2,3\n", "line 2: a row has 3 cells, not 2.*skip_rows="),
        ("# a,b\nx,y\nz,w\n", "line 1: .*#.*skip_rows=1.*skip_rows=0"),
        ("a;b\nx;1,5\n", 'column "b".*decimal=","'),
        ('a,b\nx,"1,234.5"\n', 'column "b".*decimal='),
        ("a,b;c\nx,y;z\n", "',' or ';'.*delimiter="),
        ("1,2\n3,4\n", "line 1: .*column_names="),
        ("0.5\n0.7\n", "line 1: .*column_names="),
        ("ann,007\nbob,008\n", "line 1: .*column_names="),
        ("nan,NA\n1,2\n", "line 1: .*column_names="),
        ("a,b\r1,2\r\n", "CR alone"),
        ('a,b\n"x\ny",2\n3\n', "line 4: a row has 1 cell, not 2"),
        ('a,b\n1,2\n3,"x\n4,y\n', "line 3: .*never closed.*quote=None"),
        ('a,b\n1,"x\n2,"y"\n', "line 2: a quote opens here.*quote=None"),
        ('"a,b\n1,2\n', "line 1: .*never closed"),
        (b"a,b\n1,x\n2,\xe9\n", 'line 3: column "b".*encoding='),
        (b"a,\xe9\n1,x\n", "line 1: .*encoding="),
        ("a,b\n1,2\n".encode("utf-16"), "line 1: .*encoding="),
    ],
)
def test_unclear_or_damaged_files_say_what_to_pass(read, text, message):
    with pytest.raises(ReadError, match=message):
        read(text)


def test_a_first_row_is_data_or_header_as_told(read):
    assert read("1,2\n3,4\n", header=False).to_pydict() == {"f0": [1, 3], "f1": [2, 4]}
    assert read("1,2\n3,4\n", header=True).to_pydict() == {"1": [3], "2": [4]}
    assert read("#,name\n1,x\n").to_pydict() == {"#": [1], "name": ["x"]}
    assert read("#f00,red\nnone,x\n", header=False)["f0"].to_pylist() == ["#f00", "none"]
    assert read("a,b\n").to_pydict() == {"a": [], "b": []}
    assert read("a\nx;y\nz\n#w\n").to_pydict() == {"a": ["x;y", "z", "#w"]}


def test_a_stray_quote_in_a_tsv_swallows_no_row(read):
    rows = [['"so', "k"], ["c", 'd"'], ['"e" f', '"'], ['"g', 'h"'], ["i", "j"]]
    text = "a\tb\n" + "".join("\t".join(row) + "\n" for row in rows)
    assert [list(row.values()) for row in read(text, "a.tsv").to_pylist()] == rows
    assert read('a\tb\n"x\t""y"""\tz\n', "a.tsv")["a"].to_pylist() == ['x\t"y"']
    assert read('a\tb\n"x"\tz\n', "a.tsv", quote=None)["a"].to_pylist() == ['"x"']
    broken = 'a\tb\n"x\ny"\tz\n'
    assert read(broken, "a.tsv", quote='"')["a"].to_pylist() == ["x\ny"]
    with pytest.raises(ReadError, match=r"quote='.'"):
        read(broken, "a.tsv")


@pytest.mark.parametrize(
    ("cells", "type", "values"),
    [
        (["007", "8"], pa.string(), None),
        (["12345e67", "00ab3456"], pa.string(), None),
        (["12345e67", "12345678"], pa.string(), None),
        (["+4930123", "1"], pa.string(), None),
        (["0x1F", "1"], pa.string(), None),
        (["null", "NA", "", "x"], pa.string(), None),
        (["2020-01-01"], pa.string(), None),
        (["a\u2028b\x85c\rd", "e"], pa.string(), None),
        ([str(2**64), "1"], pa.string(), None),
        ([str(2**64 - 1), "-1"], pa.string(), None),
        ([str(2**53 + 1), "0.5"], pa.string(), None),
        (["1e999", "1"], pa.string(), None),
        ([str(2**53 + 1), "", str(-(2**63))], pa.int64(), [2**53 + 1, None, -(2**63)]),
        ([str(2**64 - 1), "NA", "null"], pa.uint64(), [2**64 - 1, None, None]),
        (["3", "4.0", "1e-05", ".5", "-inf"], pa.float64(), [3, 4, 1e-5, 0.5, -math.inf]),
        (["?", "#N/A", "#DIV/0!", "7"], pa.int64(), [None, None, None, 7]),
        (["?", "x"], pa.string(), None),
        (["True", "false", "", "NA"], pa.bool_(), [True, False, None, None]),
    ],
)
def test_inferred_types_change_no_value(read, cells, type, values):
    column = read("a,b\n" + "".join(f"{cell},x\n" for cell in cells))["a"]
    assert (column.type, column.to_pylist()) == (type, values or cells)


def test_given_null_values_hold_in_every_column(read):
    table = read("a,b\n?,?\n-999,NA\n,\n3,x\n", null_values=["?", "-999"], skip_empty_rows=False)
    assert table.to_pydict() == {"a": [None, None, None, 3], "b": [None, "NA", "", "x"]}


@pytest.mark.parametrize(
    ("type", "cell", "value", "misfit"),
    [
        (pa.int8(), "-128", -128, "128"),
        (pa.uint16(), "007", 7, "-1"),
        (pa.float32(), "0.5", 0.5, "1e39"),
        (pa.float16(), "0.5", 0.5, "x"),
        (pa.bool_(), "1", True, "2"),
        (pa.date32(), "2024-02-29", date(2024, 2, 29), "01/02/2024"),
        (pa.timestamp("s"), "2024-02-29 01:02:03", datetime(2024, 2, 29, 1, 2, 3), "2024"),
        (pa.time32("s"), "01:02:03", time(1, 2, 3), "25:00:00"),
        (pa.decimal128(5, 2), "1.10", Decimal("1.10"), "1.111"),
        (pa.dictionary(pa.int32(), pa.int64()), "5", 5, "x"),
    ],
)
def test_declared_types_are_parsed_and_a_misfit_is_placed(read, type, cell, value, misfit):
    text = f"first_column,a\nx,{cell}\ny,{misfit}\nz,NA\nw,{cell}\n"
    with pytest.raises(ReadError, match=f'line 3: column "a" .* holds "{misfit}".*schema='):
        read(text, schema={"a": type})
    with skipping(True) as skipped:
        table = read(text, schema={"a": type}, skip_errors=True)
    assert table.to_pydict() == {"first_column": ["x", "z", "w"], "a": [value, None, value]}
    assert table["a"].type == type
    assert [error.line for error in skipped] == [3]


@pytest.mark.parametrize(
    ("cell", "wider"), [("4.5", "float64"), ("007", "string"), (str(2**63), "uint64")]
)
def test_a_misfit_past_the_sample_names_the_schema_to_pass(read, cell, wider):
    text = "I1,I2\n" + "1,2\n" * 100 + f"1,{cell}\n"
    with pytest.raises(ReadError) as caught:
        read(text, sample_bytes=64, chunk_bytes=50)
    assert str(caught.value).endswith(
        f'a.csv, line 102: column "I2" is int64, but holds "{cell}". '
        f'Pass schema={{"I2": pa.{wider}()}}.'
    )
    assert len(read(text, sample_bytes=64, schema={"I2": getattr(pa, wider)()})) == 101
    assert len(read(text, sample_bytes=64, columns=["I1"])) == 101


def test_shards_are_matched_by_name(tmp_path):
    for name, text in enumerate(["x,y\n3,a\n", "y;x;z\nb;4.5;1\n", "", "x\n4\n", "y,x\n"]):
        (tmp_path / f"{name}.csv").write_text(text)
    expected = {"x": [3, 4.5, 4], "y": ["a", "b", None], "z": [None, 1, None]}
    assert table_of(tmp_path).to_pydict() == expected
    assert table_of(tmp_path, columns=["z"]).to_pydict() == {"z": expected["z"]}


def test_repeated_names_keep_both_columns(read):
    assert [c.to_pylist() for c in read("a,b,a\n1,x,2.5\n").columns] == [[1], ["x"], [2.5]]


def test_a_long_record_is_read_up_to_the_limit(read):
    cell = "x\n" * 1_500_000
    text = f'a,b\n1,2\n3,"{cell}"\n5,6\n'
    assert read(text, chunk_bytes=1024)["b"].to_pylist() == ["2", cell, "6"]
    with pytest.raises(ReadError, match=r"line 3: .*max_record_bytes \(1,000\)"):
        read(text, max_record_bytes=1000)
    with pytest.raises(ReadError, match=r"line 1: .*max_record_bytes"):
        read("x" * 100_000, max_record_bytes=1000)


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": ""},
        {"delimiter": r"\s+"},
        {"escape": "ab"},
        {"thousands": "1"},
        {"short_rows": True},
        {"quote": "\n"},
        {"decimal": ";"},
        {"skip_rows": -1},
        {"header": 0},
        {"column_names": "ab"},
        {"encoding": "hex"},
    ],
)
def test_a_bad_option_is_named(read, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        read("a,b\n1,2\n", **options)


def test_a_type_that_text_cannot_hold_is_refused_at_once(read):
    with pytest.raises(ValueError, match="map_batches"):
        read("a,b\n1,2\n", schema={"a": pa.month_day_nano_interval()})


def test_another_process_decodes_a_frame(tmp_path):
    (tmp_path / "a.csv").write_text("a;b\n1;x\n")
    scan = open_scan(tmp_path / "a.csv")
    [split] = scan.reader.splits()
    [frame] = scan.chunks(split)
    batch = scan.decode(frame, split)
    scan, frame = pickle.loads(pickle.dumps((scan, frame)))
    assert scan.decode(frame, split) == batch


def test_a_slow_pipe_gives_its_rows_as_they_come(tmp_path):
    os.mkfifo(pipe := tmp_path / "a.csv")
    taken = threading.Event()

    def write():
        with open(pipe, "wb", buffering=0) as out:
            out.write(b'a,b\n1,x\n2,"y\n')
            taken.wait(60)
            out.write(b'z"\n')

    threading.Thread(target=write, daemon=True).start()
    reader = open_scan(pipe).reader
    frames = reader.frames(replace(reader.splits()[0], eager=True))
    first = next(frames)
    taken.set()
    schema = reader.infer([first])
    rows = [reader.decode(frame, schema).to_pylist() for frame in [first, *frames]]
    assert rows == [[{"a": 1, "b": "x"}], [{"a": 2, "b": "y\nz"}]]


def test_the_loader_delivers_every_row_once(tmp_path):
    rows = [f'{i},"line\n{i}"\n' for i in range(6000)]
    (tmp_path / "a.csv").write_text("id,text\n" + "".join(rows[:4000]))
    (tmp_path / "b.csv").write_text("id,text\n")
    (tmp_path / "c.csv.gz").write_bytes(
        gzip.compress(("id,text\n" + "".join(rows[4000:])).encode())
    )
    with ringfeed.Loader(ringfeed.read(tmp_path), 500, shuffle=True, num_workers=2) as loader:
        found = sorted((r["id"], r["text"]) for batch in loader for r in batch.to_pylist())
    assert found == [(i, f"line\n{i}") for i in range(6000)]


def test_the_corpus_gives_what_pyarrow_gives(corpus):
    needs = {
        "xgb_train.csv": {"header": False},
        "catboost_train.tsv": {"header": False},
        "mlio_iso8859_5.csv": {"encoding": "iso8859-5"},
    }
    with open(corpus / "MANIFEST.tsv") as manifest:
        entries = list(csv.DictReader(manifest, delimiter="\t", quoting=csv.QUOTE_NONE))
    entries = [entry for entry in entries if entry["format"].startswith(("csv", "tsv"))]
    assert entries
    for entry in entries:
        path = corpus / entry["path"]
        options = needs.get(path.name, {})
        if options:
            with pytest.raises(ReadError, match=f"{next(iter(options))}="):
                table_of(path)
        table = table_of(path, 4096, **options)
        expected = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(
                autogenerate_column_names="header" in options,
                encoding=options.get("encoding", "utf8"),
                skip_rows=4 if "mtcars" in path.name else 0,
            ),
            pyarrow.csv.ParseOptions(delimiter="\t" if path.suffix == ".tsv" else ","),
            pyarrow.csv.ConvertOptions(column_types=table.schema),
        )
        assert len(table) == int(entry["rows"]), path
        assert table.equals(expected), path
        if (twin := path.with_suffix(".json")).exists():
            text = table_of(path, schema=dict.fromkeys(table.schema.names, pa.string()))
            assert text.to_pylist() == json.loads(twin.read_bytes()), path
