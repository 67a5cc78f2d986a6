"""peek, check and formats, and what all commands share."""

import base64
import fcntl
import gzip
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers.tfrecords import example, record
from helpers.writers import WRITERS, write_lines, write_parquet
from ringfeed import Reader, registry
from ringfeed.cli import main

COMMAND = [sys.executable, "-m", "ringfeed"]


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def ringfeed(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return Done(status, *capsys.readouterr())

    return run


@pytest.mark.parametrize("write_files", WRITERS)
def test_peek_and_check_take_every_format(ringfeed, tmp_path, write_files):
    write_files(tmp_path, [2, 700])
    rows = ringfeed("peek", ".", "-n", 3, "--json").json["rows"]
    firsts = [next(iter(row.values())) for row in rows]
    firsts = map(base64.b64decode, firsts) if "record" in rows[0] else firsts
    assert [re.search(r"\d+", str(first))[0] for first in firsts] == list("012")
    done = ringfeed("check", ".", "-w", 0)
    assert done.status == 0
    assert re.fullmatch(r"Checked 2 files .*, 702 good rows: no damage\.\n", done.out)


def test_format_columns_schema_and_options_reach_the_reader(ringfeed, tmp_path):
    (tmp_path / "a.dat").write_bytes(gzip.compress("junk\n1\t2\té\n".encode("latin-1")))
    options = [r"delimiter=\t", "skip-rows=1", "encoding=latin-1", "compression=gzip"]
    options.append("column_names=['a', 'b', 'c']")
    arguments = ["-f", "csv", "-c", "c,a", "-s", "a=pa.float32()", *(f"-o{o}" for o in options)]
    found = ringfeed("peek", "a.dat", "--json", *arguments).json
    assert found["rows"] == [{"c": "é", "a": 1.0}]
    assert found["schema"][1] == {"name": "a", "type": "float32", "nullable": True}


def test_json_has_whole_values_and_is_strict(ringfeed):
    columns = {"f": [float("nan")], "b": [b"\xff" * 999], "s": [{"l": [2**62 + 1, None]}]}
    pq.write_table(pa.table(columns | {"t": pa.array([86400], pa.timestamp("s"))}), "a.parquet")
    found = ringfeed("peek", "a.parquet", "--json").json
    row = {"f": "nan", "b": "/" * 1332, "s": columns["s"][0], "t": "1970-01-02 00:00:00"}
    assert (found["rows"], found["total_rows"]) == ([row], 1)


def test_peek_says_when_its_types_are_from_a_smaller_sample(ringfeed, tmp_path):
    (tmp_path / "a.csv").write_text("x,pad\n" + f"1,{'p' * 999}\n" * 3000 + "1.5,p\n")
    quick, full = ringfeed("peek", "a.csv").out, ringfeed("peek", "a.csv", "--full-sample").out
    assert "int64" in quick and "sample of 1 MiB" in quick
    assert "float64" in full and "sample" not in full


def test_peek_shows_the_rows_before_damage_and_fails(ringfeed, tmp_path):
    (tmp_path / "0.rec").write_bytes(struct.pack("<II", 0xCED7230A, 4) + b"good")
    (tmp_path / "1.rec").write_bytes(b"not a record")
    done = ringfeed("peek", ".")
    assert done.status == 1
    assert "b'good'" in done.out
    assert "1.rec, offset 0" in done.err


def test_peek_leaves_a_named_fifo_alone(ringfeed):
    os.mkfifo("fifo")  # with no writer, opening it would block
    done = ringfeed("peek", "fifo", "-f", "lines")
    assert done.status == 0
    assert "would use them up" in done.out


@pytest.mark.parametrize(("command", "expected"), [("peek", '2  "b"'), ("check", "2 good rows")])
def test_standard_input_is_read_and_torch_is_not_imported(command, expected):
    arguments = [sys.executable, "-X", "importtime", "-m", "ringfeed", command, "-", "-f", "csv"]
    done = subprocess.run(arguments, input="x,y\n1,a\n2,b\n", capture_output=True, text=True)
    assert done.returncode == 0
    assert expected in done.stdout
    assert re.search(r"\| +pyarrow$", done.stderr, re.MULTILINE)
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("workers", [0, 2])
def test_check_lists_each_damaged_file_and_place_in_order(ringfeed, tmp_path, workers):
    records = [record(example({"id": 1000 + i})) for i in range(3000)]
    size = len(records[0])
    data = bytearray(b"".join(records))
    (tmp_path / "a.tfrecord").write_bytes(data[: 10 * size + 5])
    (tmp_path / "b.tfrecord").write_bytes(data[: 20 * size])
    (tmp_path / "d.tfrecord").write_bytes(gzip.compress(data[:size]))
    (tmp_path / "e.tfrecord").touch()
    flipped = [3, 4, *range(100, 3000, 333)]
    for index in flipped:
        data[index * size + 14] ^= 1
    (tmp_path / "c.tfrecord").write_bytes(data[:-1])
    done = ringfeed("check", ".", "--json", "-w", workers)
    places = [(d["file"][-10], [p["offset"] for p in d["places"]]) for d in done.json["damaged"]]
    offsets = [index * size for index in (*flipped, 2999)]
    assert places == [("a", [10 * size]), ("c", offsets), ("d", [None])]
    assert (done.status, done.json["ok"], done.json["files"]) == (1, False, 5)
    assert done.json["rows"] == 10 + 20 + 2999 - len(flipped)
    assert done.json["empty"] == [str(tmp_path / "e.tfrecord")]


def test_check_counts_the_places_that_it_does_not_list(ringfeed, tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n" + "1,2\n3\n" * 500)
    done = ringfeed("check", "a.csv", "-w", 0, "--max-places", 2, "-o", "on_error=raise")
    assert re.findall(r"a\.csv, line (\d+)", done.out) == ["3", "5"]
    assert "and 498 more places" in done.out
    assert "500 good rows: 1 damaged, in 500 places" in done.out


def test_check_does_not_trust_metadata(ringfeed, tmp_path):
    path = write_parquet(tmp_path, [300]) / "part-000.parquet"
    start = pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset
    data = bytearray(path.read_bytes())
    data[start : start + 40] = b"\xff" * 40
    path.write_bytes(data)
    found = ringfeed("check", path, "-w", 0, "--json").json
    assert found["rows"] == 200
    assert "row group 1" in found["damaged"][0]["places"][0]["cause"]


def test_check_lists_files_of_which_none_gives_a_schema(ringfeed, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.parquet").write_text("not Parquet")
    done = ringfeed("check", ".")
    assert done.status == 1
    assert re.findall(r"(\w)\.parquet", done.out) == ["a", "b"]


def test_an_added_format_is_listed_and_its_own_errors_are_damage(ringfeed, tmp_path, monkeypatch):
    class Numbers(Reader):
        suffixes = (".num",)

        def __init__(self, source, base=10):
            super().__init__(source)

        def schema(self):
            return pa.schema({"n": pa.int64()})

        def read(self, split, schema):
            with open(split.file.path) as text:
                yield pa.record_batch({"n": [int(text.read())]})

    monkeypatch.setitem(registry._creators(), "numbers", [Numbers])
    formats = {format["name"]: format for format in ringfeed("formats", "--json").json["formats"]}
    assert formats["numbers"]["readers"][0]["options"] == {"base": "10"}
    assert ".tsv" in formats["csv"]["suffixes"]
    assert re.search(r"numbers +\.num\n.*Numbers\)\s+base=10", ringfeed("formats").out, re.DOTALL)
    (tmp_path / "a.num").write_text("one"), (tmp_path / "b.num").write_text("2")
    assert re.search(r"a\.num: ValueError.*\n.* 1 good row:", ringfeed("check", ".", "-w", 0).out)


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ("", 2, "required"),
        ("peek missing.csv", 1, "does not exist"),
        ("check missing.csv", 1, "does not exist"),
        ("peek a.dat", 2, "format= is --format NAME"),
        ("peek ragged.csv", 1, "delimiter= is -o delimiter=VALUE"),
        ("peek a.csv -f nope", 2, "Known: arrow"),
        ("peek a.csv -c nope", 2, "Known: 'x'"),
        ("peek a.csv -n -1", 2, "whole number"),
        ("peek a.csv -o nope=1", 2, "Its own are: delimiter"),
        ("peek a.csv -o skip_rows", 2, "NAME=VALUE"),
        ("peek a.csv -o format=csv", 2, "use --format"),
        ("peek a.csv -s x", 2, "COLUMN=TYPE"),
        ("peek a.csv -s x=exit(3)", 2, "is not a type"),
        ("peek a.csv -s x=int8", 1, "--schema COLUMN=TYPE"),
        ("peek a.csv -f parquet", 1, "Parquet"),
    ],
)
def test_bad_input_gets_a_message_and_a_status(ringfeed, tmp_path, arguments, status, expected):
    (tmp_path / "a.csv").write_text("x\n1.5\n"), (tmp_path / "a.dat").write_text("x\n")
    (tmp_path / "ragged.csv").write_text("x,y\n1,2\n3\n")
    done = ringfeed(*arguments.split())
    assert done.status == status
    assert expected in done.err


def test_control_characters_never_reach_the_terminal(ringfeed, tmp_path):
    evil = "\x1b]0;title\x07\x9b\x7f\u202e"
    (tmp_path / "data").mkdir()
    (tmp_path / f"data/{evil}.csv").write_text(f"x,{evil}\n1,{evil}\n")
    (tmp_path / f"data/{evil}2.csv").touch()
    (tmp_path / f"data/{evil}.other").touch()
    misfit = ["-s", f"{evil}=int64"]
    for command in (["peek"], ["check", "-w0"]):
        for more in ([], ["--json"], misfit, [*misfit, "--json"], [f"--{evil}"], [evil]):
            done = ringfeed(*command, "data", *more)
            assert (done.out + done.err).replace("\n", "").isprintable()
            assert re.search(r"\\(x|u00)1b]0;title", done.out + done.err)


def test_help_and_version(ringfeed):
    assert ringfeed("--version").out.startswith("ringfeed ")
    for command in ("peek", "check", "bench", "formats", "demo"):
        assert re.search(rf"^ +{command} ", ringfeed("--help").out, re.MULTILINE)
        assert ringfeed(command, "--help").out.startswith(f"usage: ringfeed {command}")


def test_a_closed_pipe_ends_the_command_quietly(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [*COMMAND, "peek", write_lines(tmp_path, [9]), "--json"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_only_a_terminal_gets_a_progress_bar(ringfeed, tmp_path, monkeypatch):
    monkeypatch.setattr("ringfeed.report.progress.DELAY_SECONDS", 0)
    monkeypatch.setattr("ringfeed.report.progress._REDRAW_SECONDS", 0)
    assert ringfeed("check", write_lines(tmp_path, [500]), "-w0").err == ""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        assert ringfeed("check", ".", "-w0", "--json").json["rows"] == 500
    drawn = b""
    with open(ours, "rb", 0) as screen, suppress(OSError):  # which is how a terminal ends
        while some := screen.read(4096):
            drawn += some
    assert re.search(rb"Checking 100%.*500 rows.*\r +\r$", drawn)
