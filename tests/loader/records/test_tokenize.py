"""`tokenize`. `make compat` runs these with tokenizers 1.x too, which transformers excludes."""

import json
import pickle
import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers.resuming import stored
from helpers.vocabularies import END, vocabulary_of, write_tokenizer
from ringfeed import Loader, read

tokenizers = pytest.importorskip("tokenizers")

WORDS = ["to", "be", "or", "not", "é", "你好"]
IDS = vocabulary_of(WORDS)
START = {"SpecialToken": {"id": END, "type_id": 0}}
TEXT = {"Sequence": {"id": "A", "type_id": 0}}
SETTINGS = {
    "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
    "padding": {
        **{"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None},
        **{"pad_id": 0, "pad_type_id": 0, "pad_token": END},
    },
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [START, TEXT],
        "pair": [START, TEXT, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {END: {"id": END, "ids": [0], "tokens": [END]}},
    },
}


@pytest.fixture
def saved(tmp_path):
    return write_tokenizer(tmp_path / "tokenizer.json", WORDS, **SETTINGS)


def records_of(folder, texts, kind=None, **options):
    table = pa.table({"id": range(len(texts)), "text": pa.array(texts, kind), "after": texts})
    pq.write_table(table, folder / "a.parquet", row_group_size=100)
    return read(folder / "a.parquet", **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_text_becomes_its_ids_and_other_columns_stay(tmp_path, saved, workers):
    r = random.Random(0)
    texts = [" ".join(r.choices([*WORDS, "?", END], k=r.randrange(9))) for _ in range(700)]
    texts = [None if r.random() < 0.1 or 200 <= n < 300 else t for n, t in enumerate(texts)]
    records = records_of(tmp_path, texts).tokenize("text", saved)
    assert records.schema.names == ["id", "input_ids", "after"]
    assert records.schema.field("input_ids").type == pa.list_(pa.int32())
    with Loader(records, 64, shuffle=True, num_workers=workers) as loader:
        table = pa.Table.from_batches(loader).sort_by("id")
    due = [None if text is None else [IDS.get(w, 1) for w in text.split()] for text in texts]
    assert table["input_ids"].to_pylist() == due and table["after"].to_pylist() == texts


@pytest.mark.parametrize("kind", [pa.large_string(), pa.dictionary(pa.int32(), pa.string())])
def test_special_tokens_are_added_if_asked_for(tmp_path, saved, kind):
    records = records_of(tmp_path, ["to be or", ""], kind, columns=["^text", "id"])
    table = records.tokenize("text", saved, into="text", add_special_tokens=True).head()
    assert table.to_pydict() == {"text": [[0, 2, 3, 4], [0]], "id": [0, 1]}


def test_every_form_of_one_tokenizer_gives_the_same_rows_and_state(tmp_path, saved):
    records, plain = records_of(tmp_path, ["not to be"]), tokenizers.Tokenizer.from_file(str(saved))
    forms = [saved, str(tmp_path), plain, *([plain.compile()] if hasattr(plain, "compile") else [])]
    before = plain.to_str()
    loaders = [Loader(records.tokenize("text", form), 1, num_workers=0) for form in forms]
    assert plain.to_str() == before
    saved.unlink()
    for loader in loaders:
        assert stored(loader) == stored(loaders[-1])
        assert next(iter(pickle.loads(pickle.dumps(loader))))["input_ids"].to_pylist() == [
            [5, 2, 3]
        ]


def test_a_transformers_tokenizer_keeps_its_choice_to_split_special_tokens(tmp_path, saved):
    transformers = pytest.importorskip("transformers")
    records = records_of(tmp_path, [f"to{END}be"])
    for splits, due in ((False, [2, 0, 3]), (True, [1])):
        fast = transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(saved), split_special_tokens=splits
        )
        assert records.tokenize("text", fast).head()["input_ids"].to_pylist() == [due]


@pytest.mark.parametrize(
    ("words", "changes", "options"),
    [
        (WORDS[::-1], {}, {}),
        (WORDS, {"pre_tokenizer": {"type": "Whitespace"}}, {}),
        (WORDS, {}, {"add_special_tokens": True}),
    ],
)
def test_a_state_notices_another_tokenizer(tmp_path, saved, words, changes, options):
    records = records_of(tmp_path, ["to be"])
    state = stored(Loader(records.tokenize("text", saved), 1))
    other = write_tokenizer(tmp_path / "other.json", words, **SETTINGS | changes)
    with pytest.raises(ValueError, match="tokenize"):
        Loader(records.tokenize("text", other, **options), 1).load_state_dict(state)


def test_a_state_knows_a_tokenizer_under_any_version_of_the_library(tmp_path, saved):
    state = stored(Loader(records_of(tmp_path, ["to be"]).tokenize("text", saved), 1))
    assert state["fingerprint"]["steps"] == [
        "tokenize(text, input_ids, tokenizer ad4cbac4ad880e95)"
    ]


def test_what_cannot_be_tokenized_says_why(tmp_path, saved, monkeypatch):
    records = records_of(tmp_path, ["to be"])
    dropping = {"type": "BPE", "vocab": {END: 0, "a": 1}, "merges": [], "dropout": 0.1}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    for arguments, options, message in [
        (("id", saved), {}, "needs text"),
        (("txt", saved), {}, 'no column "txt"'),
        (("text", saved), {"into": "id"}, "another into="),
        (("text", "gpt2"), {}, "from_pretrained"),
        (("text", tmp_path / "config.json"), {}, "config.json' can't be loaded"),
        (("text", str.split), {}, "map_batches"),
        (("text", write_tokenizer(tmp_path / "b.json", [], model=dropping)), {}, "dropout"),
    ]:
        with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
            records.tokenize(*arguments, **options).head()
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ImportError, match="pip install tokenizers"):
        records.tokenize("text", saved)
