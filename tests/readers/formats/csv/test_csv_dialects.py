"""CSV as other programs save it: the clean result, or a message that names the option."""

import csv
import io
import random
from decimal import Decimal

import pyarrow as pa
import pytest

from helpers.ordinary import quietly, write
from helpers.remedies import advised
from ringfeed_readers import ReadError
from ringfeed_readers.errors import skipping
from ringfeed_readers.reader import Splitting
from ringfeed_readers.scan import open_scan

INTS = pa.list_(pa.int64())


@pytest.fixture
def file(tmp_path):
    return lambda text, name="a.csv": write(tmp_path, {name: text})


@pytest.mark.parametrize(
    ("text", "options", "rows"),
    [
        (
            'a,b\n1,"a \\"big\\" dog"\n2,C:\\dir\n',
            {"escape": "\\"},
            [[1, 'a "big" dog'], [2, "C:\\dir"]],
        ),
        ('a,b\n1,"C:\\"\n2,"x \\""y"\n', {}, [[1, "C:\\"], [2, 'x \\"y']]),
        ('a, b\n1, "oak, red"\n2,  ash\n', {"skip_spaces": True}, [[1, "oak, red"], [2, "ash"]]),
        ("a,b\n1,x\n,\n,,,\n2,\n", {"skip_empty_rows": True}, [[1, "x"], [2, ""]]),
        ("a,b\n1,2\n,\n", {"skip_empty_rows": False}, [[1, 2], [None, None]]),
        (
            'a,b\n"2,288","1,000"\n"-1,234,567",x\n',
            {"thousands": ","},
            [[2288, "1,000"], [-1234567, "x"]],
        ),
        ("a;b\n1.234,5;1.23\n2;12.345\n", {"thousands": "."}, [[1234.5, "1.23"], [2, "12.345"]]),
        ("a;b\n1\xa0234;2\n", {"thousands": "\xa0"}, [[1234, 2]]),
        (
            'a,b\n"1,234.50",1\n',
            {"thousands": ",", "schema": {"a": pa.decimal128(9, 2)}},
            [[Decimal("1234.50"), 1]],
        ),
        ("a,b\n1,2,\r\n3,,\r\n", {}, [[1, 2], [3, None]]),
        ("1|x|\n2|y|\n", {"column_names": ["a", "b"], "delimiter": "|"}, [[1, "x"], [2, "y"]]),
        ("a,b\n1,x\n2,\n3\n", {"short_rows": "null"}, [[1, "x"], [2, ""], [3, None]]),
        ('a,b\r1,"x\ry\nz"\r\r2,w', {}, [[1, "x\ry\nz"], [2, "w"]]),
        ("a::b\n1::x:y, z\n", {"delimiter": "::"}, [[1, "x:y, z"]]),
        ("a¦b\n1¦é\n", {"delimiter": "¦"}, [[1, "é"]]),
        ('  a   b\n  1 \t "x y" \n\n 20 z\n', {"delimiter": "whitespace"}, [[1, "x y"], [20, "z"]]),
        (
            'a,b\n"[3, 0,\n7]",1\n,2\n[],3\n',
            {"schema": {"a": INTS}},
            [[[3, 0, 7], 1], [None, 2], [[], 3]],
        ),
        ("a,b\n1.5,x\n?,y\n", {"null_values": ["?"]}, [[1.5, "x"], [None, "y"]]),
    ],
)
def test_an_option_gives_the_clean_result(file, text, options, rows):
    expected = [dict(zip("ab", row, strict=True)) for row in rows]
    assert quietly(file(text), **options) == expected
    assert quietly(file(text), chunk_bytes=1, **options) == expected


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ('"a","b"\n"x",1,2\n"y",3,4\n', "xy"),
        ("a\tb\nx\t1\t2\ny\t3\t4\n", "xy"),
        ("a,b\n1,1,2\n2,3,4\n", [1, 2]),
    ],
)
def test_the_row_labels_of_r_get_the_name_that_it_gives_them_elsewhere(file, text, labels):
    assert quietly(file(text)) == [{"": labels[0], "a": 1, "b": 2}, {"": labels[1], "a": 3, "b": 4}]


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ('a,b\n1,"a \\"big\\" dog"\n', {}, r"line 2: .*escape="),
        ('a,b\n1,"big\\""\n', {}, "escape="),
        ('a,b\n"2,288",1\n', {}, 'decimal=",".*thousands=","'),
        ("a,b,c\n1,2,3\n4,5\n", {}, 'line 3: .*short_rows="null"'),
        ("a,b\n1,2,3\n", {"short_rows": "null"}, "3 cells, not 2"),
        ("name,price\napple,1,5\npear,2,5\n", {}, "3 cells, not 2"),
        ("a,b\n" + "1,2,\n" * 20 + "1,2,3\n", {}, "line 22: .*3 cells, not 2"),
        ("a\n01/02/2024\n", {"schema": {"a": pa.date32()}}, "line 2: .*01/02/2024.*ISO 8601"),
        ("1::20::5\n", {"column_names": ["a", "b", "c"]}, 'delimiter="::"'),
        ("1  20  5\n", {"column_names": ["a", "b", "c"]}, 'delimiter="whitespace"'),
        ("a,b\n[1],1\n['x'],2\n", {"schema": {"a": INTS}}, "line 3: .*holds \"\\['x'\\]\".*JSON"),
    ],
)
def test_a_refusal_names_the_option(file, text, options, words):
    with pytest.raises(ReadError, match=words):
        quietly(file(text), **options)


SPEECH = [["a-1", "It rained."], ["a-2", "We left early."]]
FEW = [[1], [2], [3]]


@pytest.mark.parametrize(
    ("text", "options", "words", "readings"),
    [
        ("ham,a\nham,b\n", {}, "header=", [[["ham", "a"], ["ham", "b"]], [["ham", "b"]]]),
        ("a-1|It rained.\na-2|We left early.\n", {}, "header=", [SPEECH, SPEECH[1:]]),
        ("x,It rained.\ny,We left.\n", {}, "header=", [[["x", "It rained."], ["y", "We left."]]]),
        ("a3.jpg,x\nfb.jpg,y\n", {}, "header=", [[["a3.jpg", "x"], ["fb.jpg", "y"]]]),
        ("1,2\n3,4\n", {}, "header=", [[[1, 2], [3, 4]], [[3, 4]]]),
        ("Age\n31\n", {"column_names": ["a"]}, "a header", [[[31]], [["Age"], ["31"]]]),
        ("A,B\nx,y\n", {"column_names": ["a", "b"]}, "a header", [[["x", "y"]]]),
        ("Sales\n\na,b\n1,2\n3,4\n", {}, "title", [[[1, 2], [3, 4]]]),
        ("a,b\n,\n1,2\n", {}, "line 2: .*skip_empty_rows=", [[[1, 2]]]),
        (
            "a,b\n1,2\n, \n3,4",
            {"sample_bytes": 1, "skip_spaces": True},
            "line 3",
            [[[1, 2], [3, 4]]],
        ),
        ("a\n1\n2\n3\nNA\n-\n", {}, '"-" among', [[*FEW, [None], [None]]]),
        ("a\n" + "1\n" * 100 + "1..5\n", {}, "null_values=", [[[1]] * 100 + [[None]]]),
        ("a\n$1234.5\n-2\n", {}, r'"\$1234.5"', [[["$1234.5"], ["-2"]]]),
        ("a\n1\n(4.5)\n", {}, "no plain number", [[["1"], ["(4.5)"]]]),
        ("a;b\n1,500;x\n", {}, "commas", [[[1.5, "x"]], [[1500, "x"]], [["1,500", "x"]]]),
        ("a,b\nx,1\nTotal,1\n", {}, "totals", [[["x", 1], ["Total", 1]]]),
        ("1::20\n2::21\n", {"header": False}, "::", [[[1, 20], [2, 21]], [["1::20"], ["2::21"]]]),
        ("x y\n1 2.5\n", {}, "whitespace", [[[1, 2.5]], [["1 2.5"]]]),
        ('t\n"a\nb"\n', {"delimiter": "\t"}, "quote=", [[["a\nb"]], [['"a'], ['b"']]]),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_doubt_is_an_error_whose_advice_gives_the_rows(file, text, options, words, readings):
    found = [[list(row.values()) for row in rows] for rows in advised(file(text), words, **options)]
    assert found[: len(readings)] == readings


def test_spaces_between_digits_name_their_mark(file):
    path = file("a;b\n1\xa0200,5;x\n")
    with pytest.raises(ReadError, match=r"thousands='\\xa0'.*decimal="):
        quietly(path)
    assert quietly(path, thousands="\xa0", decimal=",") == [{"a": 1200.5, "b": "x"}]


def test_files_that_write_a_name_in_two_cases_give_one_column(tmp_path):
    write(tmp_path, {"a.csv": "id,label\n1,0\n", "b.csv": "id,Label\n2,1\n"})
    assert advised(tmp_path, '"Label"') == [[{"id": 1, "label": 0}, {"id": 2, "label": 1}]]


@pytest.mark.parametrize("delimiter", ["|", "::"])
def test_a_cell_that_starts_with_a_quoted_word_is_as_written(file, delimiter):
    cells = ['"Stop" was all she said.', '"A ""b"""c', "plain"]
    text = "".join(f"{n}{delimiter}{cell}\n" for n, cell in enumerate(cells))
    assert [row["f1"] for row in quietly(file(text), header=False, delimiter=delimiter)] == cells


@pytest.mark.parametrize("seed", range(4))
def test_spaces_after_delimiters_equal_pythons(file, seed):
    rng = random.Random(seed)
    cells = ["x", "a b ", '"c, d"', '"e\n""f"""', '" g"', 'h"i', "j" * 70]
    text = "a, b, c\n" + "".join(", ".join(rng.choices(cells, k=3)) + "\n" for _ in range(200))
    expected = list(csv.DictReader(io.StringIO(text), skipinitialspace=True))
    assert quietly(file(text), chunk_bytes=300) == expected


def test_a_completion_keeps_its_first_space(file):
    assert quietly(file("prompt,end\nHi, there\n")) == [{"prompt": "Hi", "end": " there"}]


def test_a_cell_may_be_declared_as_json(file):
    assert quietly(file('a,b\n"[1, {}]",1\n,2\n'), schema={"a": "json"}) == [
        {"a": [1, {}], "b": 1},
        {"a": None, "b": 2},
    ]


@pytest.mark.parametrize(
    "text",
    [
        "word\tcount\nword\t3\nof\t9\n",
        't\n"stray\nand "so" on\n',
        "id, kind,size\n1,oak,2\n",
        "a,b\n1,\n,2\n",
        "zip\n10001\n20002\n30003\n00501\n",
        "street\n12 345\nMain\n",
        "rooms\n1\n2\n3\n4+\n",
        "a\n1\n2\nx\ny\n",
        "full name\nAda King\nAlan Turing\n",
        "Name,How did you like the course?\nAda,It was very good.\n",
        "when,Tell us what you thought of it.\n2024-01-02,It was very good.\n",
        "sentence1,sentence2\nIt rained.,We left early.\n",
        "sex,n\nTotal,3\nmale,1\nTotal,4\n",
        "code\n12A\n5G\n7\n",
        "path\nstd::vector\nstd::map\n",
    ],
)
def test_a_near_miss_stays_quiet(file, text):
    name = "a.tsv" if text.startswith(("word", "t\n")) else "a.csv"
    assert len(quietly(file(text, name))) == text.count("\n") - 1


@pytest.mark.parametrize(
    "cells",
    [
        ["$12.50", "$3.00"],
        ["Free", "$2.99", "$4.99", "$1.00"],
        ["95%", "N/A", "80%"],
        ["142 min", "175 min"],
        ["(2019)", "(2020)"],
        ["555 123 456", "555 987 654"],
        [*"123456789", "X", "Y", "MT"],
        ["A/5 21171", "113803", "373450", "330877"],
        ["Shell", "BP", "Total"],
    ],
    ids=lambda cells: cells[0],
)
def test_prices_and_codes_are_text_as_written(file, cells):
    text = "a,b\n" + "".join(f"{cell},x\n" for cell in cells)
    assert [row["a"] for row in quietly(file(text))] == cells


@pytest.mark.parametrize("seed", range(6))
def test_escapes_equal_pythons(file, seed):
    rng, text = random.Random(seed), io.StringIO()
    rows = [["x" + "".join(rng.choices('a ,"\\\né', k=5)) for _ in "ab"] for _ in range(60)]
    quoting = [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE][seed % 3]
    writer = csv.writer(text, escapechar="\\", doublequote=False, quoting=quoting)
    writer.writerows([["a", "b"], *rows])
    read = quietly(file(text.getvalue()), escape="\\", chunk_bytes=50)
    assert [list(row.values()) for row in read] == rows


def test_text_with_cr_alone_gives_its_lines(file):
    assert quietly(file("\ufeffa\r\rb\r", "a.txt")) == [{"text": line} for line in ("a", "", "b")]
    found = quietly(file("a\rb", "a.txt"), chunk_bytes=1, columns=["text", "__offset__"])
    assert found == [{"text": "a", "__offset__": 0}, {"text": "b", "__offset__": 2}]
    assert len(quietly(file("a\rb\nc\n", "a.txt"))) == 2


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [("a.csv", "a,b\n1,2\n,\n", 2), ("a.csv", "a\n1\n2\n?\n", 2), ("a.txt", "a\rb", 1)],
)
def test_the_rules_of_an_older_state_keep_its_rows(file, name, text, rows):
    scan = open_scan(file(text, name), skip_errors=True).with_splitting(Splitting())
    with skipping(True):
        assert sum(len(batch) for split in scan.splits() for batch in scan.read(split)) == rows
