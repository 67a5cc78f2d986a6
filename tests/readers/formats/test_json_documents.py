"""JSON as people save it: documents, bare values, other encodings, and types that surprise."""

import gzip
import json
import random

import pyarrow as pa
import pytest

from helpers.ordinary import quietly, read, with_warning, write
from ringfeed_readers import ReadError
from ringfeed_readers.scan import open_scan

ROWS = [{"q": 'a\\"], {', "n": [1, 2]}, {"q": "é\n\\", "n": []}]
DOCUMENTS = {
    "on one line": json.dumps(ROWS),
    "indented": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "from Windows": "\ufeff" + json.dumps(ROWS, indent="\t").replace("\n", "\r\n") + "\r\n",
    "objects in a row": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "objects with nothing between": "".join(map(json.dumps, ROWS)),
}


@pytest.fixture
def file(tmp_path):
    return lambda text, name="a.json": write(tmp_path, {name: text})


@pytest.mark.parametrize("text", DOCUMENTS.values(), ids=DOCUMENTS)
def test_a_document_gives_its_rows(file, text):
    assert quietly(file(text)) == quietly(file(text), chunk_bytes=1) == ROWS
    assert quietly(file(gzip.compress(text.encode()), "a.json.gz")) == ROWS
    assert quietly(file(text.lstrip("\ufeff").encode("utf-16")), encoding="utf-16") == ROWS


def test_files_of_one_object_of_an_empty_array_and_of_lines_are_read_together(tmp_path):
    one, two = (json.dumps(row, indent=1) for row in ROWS)
    write(tmp_path, {"a.json": one, "b.json": "[]", "c.json": two, "d.jsonl": json.dumps(ROWS[0])})
    assert quietly(tmp_path) == [*ROWS, ROWS[0]]


@pytest.mark.parametrize("seed", range(8))
def test_any_document_equals_pythons_reading(file, seed):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices('a\\"[]{},:\n é😀', k=rng.choice([0, 3, 70, 200])))

    rows = [
        {"s": text(), "o": {"l": [text() for _ in range(rng.randrange(3))]}} for _ in range(300)
    ]
    whole = {text(): rows[:9], "n": 1, "dé": rows, "z": {"dé": rows[:1]}}
    style = {"indent": rng.choice([None, 0, 3]), "ensure_ascii": seed % 2}
    assert quietly(file(json.dumps(rows, **style)), chunk_bytes=999) == rows
    assert quietly(file(json.dumps(whole, **style)), field="dé", sample_bytes=20_000) == rows


def test_a_row_knows_its_offset_in_the_document(file):
    text = DOCUMENTS["indented"].encode()
    found = quietly(file(text), columns=["__offset__"])
    decoder = json.JSONDecoder()
    assert [decoder.raw_decode(text[row["__offset__"] :].decode())[0] for row in found] == ROWS


@pytest.mark.parametrize("first", ['{"a": 1}', '{"a": 1', "a"])
def test_json_lines_named_json_keep_their_format_even_if_the_first_is_broken(file, first):
    scan = open_scan(file(first + '\n{"a": 2}\n'), skip_errors=True)
    assert scan.format == "jsonl" and scan.splits()[0].divisible


@pytest.mark.parametrize("indent", [None, 1])
def test_wrapped_rows_need_their_field(file, indent):
    path = file(json.dumps({"version": 1, "data": ROWS}, indent=indent))
    assert with_warning(['field="data"'], path) == [{"version": 1, "data": ROWS}]
    assert quietly(path, field="data") == ROWS
    assert len(quietly(file(2 * (json.dumps({"data": ROWS}) + "\n")))) == 2


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("[5, 6]\n[7]", {}, 'format="jsonl"'),
        ('[{"a": 1}, {"a": 2}', {}, "ends inside"),
        ('[\n{"a": 1},\n{"a": x}\n]', {}, "line 3: the JSON is invalid"),
        ('[\n{"a": "1},\n{"a": "2"}\n]', {}, "invalid"),
        ('[{"a": 1}\n{"a": 2}]', {}, "invalid"),
        ("[" * 100_000, {}, "nested over 64"),
        ('{"a": [1]}', {"field": "b"}, 'no object with the key "b"'),
        ('{"a": 1}', {"field": "a"}, "not an array"),
        ('[{"a": 1}]'.encode("utf-16"), {}, "encoding="),
        ('{"a": 1}'.encode("utf-16-le"), {}, "encoding="),
    ],
    ids=range(10),
)
def test_a_refusal_names_its_cause(file, text, options, words):
    with pytest.raises(ReadError, match=words):
        quietly(file(text), **options)


def test_lines_that_are_no_objects_make_one_column(file):
    assert quietly(file("[5, 6]\n\n[7]", "a.jsonl")) == [{"value": [5, 6]}, {"value": [7]}]
    assert quietly(file('"a"\nnull\n', "a.jsonl")) == [{"value": "a"}, {"value": None}]
    assert quietly(file('["a", "b"]')) == [{"value": "a"}, {"value": "b"}]
    assert len(with_warning(['format="json"'], file(json.dumps(ROWS), "a.jsonl"))) == 1
    with pytest.raises(ReadError, match="not a JSON object"):
        quietly(file('[1]\n{"a": 1}', "a.jsonl"))


def test_strings_that_keep_their_quotes_are_one_warning_whose_remedies_work(file):
    path = file('{"a": "Oslo"}\n{"a": 4}')
    rows = with_warning(['"a"', "pa.string()", "pa.json_()"], path)
    assert rows == quietly(path, schema={"a": pa.json_()}) == [{"a": '"Oslo"'}, {"a": "4"}]
    path = file('{"m": [{"content": "Hi"}]}\n{"m": [{"content": ["Yo"]}]}')
    _, (said,) = read(path)
    remedy = eval(said.split("schema=")[1].partition(" to drop")[0])
    assert quietly(path, schema=remedy)[0] == {"m": [{"content": "Hi"}]}
    assert len(quietly(file('{"a": [1]}\n{"a": 4}'))) == 2


def test_objects_that_share_no_keys_are_one_warning(file):
    with_warning(['"a"', "pa.json_()"], file('{"a": {"city": "Oslo"}}\n{"a": {"x": 1}}'))
    assert len(quietly(file('{"a": {"x": 1}}\n{"a": {}}\n{"a": {"x": 1, "y": 2}}\n{"b": 1}'))) == 4


def test_half_an_emoji_is_replaced(file):
    path = file(r'{"a": "cut \ud83d"}' + "\n" + r'{"a": "\ud83d\u0041\ude00\ud83d\ude00"}')
    assert with_warning(["U+FFFD"], path) == [{"a": "cut \ufffd"}, {"a": "\ufffdA\ufffd😀"}]
    assert len(quietly(path, schema={"a": pa.json_()})) == 2


def test_a_column_that_starts_null_is_sought_further_on_or_warned_of(file):
    empty = '{"a": null, "b": []}\n' * 2000
    text = empty + '{"a": 1, "b": ["x"]}\n'
    assert quietly(file(text), sample_bytes=999)[-1] == {"a": 1, "b": ["x"]}
    with_warning(['"a"', '"b"', "schema="], file(empty), sample_bytes=999)
    assert len(quietly(file(empty))) == 2000


def test_a_state_that_counted_a_skipped_row_is_refused_now_that_it_is_read(file):
    from ringfeed.order.format1 import SPLITTING

    scan = open_scan(file(r'{"a": "\ud83d"}'), skip_errors=True).with_splitting(SPLITTING)
    with pytest.raises(ReadError, match="skipped other rows"):
        list(scan.read(scan.splits()[0]))
