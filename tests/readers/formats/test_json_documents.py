"""JSON as people save it: documents, bare values, other encodings, and types that surprise."""

import gzip
import json
import random

import pyarrow as pa
import pytest

from helpers.ordinary import quietly, write
from helpers.remedies import advised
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
    whole = {"licences": [{"id": 1}], "tags": ["a"], "data": ROWS}
    path = file(json.dumps(whole, indent=indent))
    expected = [ROWS, whole["licences"], [whole]]
    assert advised(path, 'field="data" or field="licences"', sample_bytes=9) == expected


@pytest.mark.parametrize("whole", [{"a": {"0": 1, "1": 2}}, {"ok": True, "result": {"rows": ROWS}}])
def test_rows_that_no_field_reaches_are_not_taken_for_one(file, whole):
    assert advised(file(json.dumps(whole)), "one row of nested objects") == [[whole]]


def test_shards_that_wrap_many_rows_need_their_field(tmp_path):
    write(tmp_path, dict.fromkeys(["a.json", "b.json"], json.dumps({"data": ROWS * 50})))
    assert advised(tmp_path, "field=")[0] == ROWS * 100


CHAT = json.dumps({"messages": ROWS})


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": CHAT},
        {"a.json": f"[{CHAT}]"},
        {"a.json": CHAT, "b.json": CHAT},
        {"a.json": CHAT + "\n" + CHAT},
    ],
)
def test_rows_that_hold_lists_are_no_wrappers(tmp_path, files):
    write(tmp_path, files)
    assert quietly(tmp_path) == [{"messages": ROWS}] * "".join(files.values()).count(CHAT)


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
    assert advised(file(json.dumps(ROWS), "a.jsonl"), "one row") == [ROWS, [{"value": ROWS}]]
    with pytest.raises(ReadError, match="not a JSON object"):
        quietly(file('[1]\n{"a": 1}', "a.jsonl"))


def test_half_an_emoji_is_replaced(file):
    path = file(r'{"a": "cut \ud83d"}' + "\n" + r'{"a": "\ud83d\u0041\ude00\ud83d\ude00"}')
    assert quietly(path) == [{"a": "cut \ufffd"}, {"a": "\ufffdA\ufffd😀"}]
    assert len(quietly(path, schema={"a": pa.json_()})) == 2


def test_a_column_that_starts_null_is_sought_further_on(file):
    empty = '{"a": null, "b": []}\n' * 2000
    text = empty + '{"a": 1, "b": ["x"]}\n'
    assert quietly(file(text), sample_bytes=999)[-1] == {"a": 1, "b": ["x"]}
    assert len(quietly(file(empty))) == 2000


def test_a_state_that_counted_a_skipped_row_is_refused_now_that_it_is_read(file):
    from ringfeed.order.format1 import SPLITTING

    scan = open_scan(file(r'{"a": "\ud83d"}'), skip_errors=True).with_splitting(SPLITTING)
    with pytest.raises(ReadError, match="skipped other rows"):
        list(scan.read(scan.splits()[0]))
