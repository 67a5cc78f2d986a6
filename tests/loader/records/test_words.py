"""Encoding word by word gives what the library gives for the whole text."""

import random

import pytest

tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("transformers")  # which holds `tokenizers` to the versions that chats use

from tokenizers import AddedToken, Regex, normalizers  # noqa: E402
from tokenizers import pre_tokenizers as pre  # noqa: E402

from ringfeed.records import words  # noqa: E402
from ringfeed.records.tokenize import tokenizer_of  # noqa: E402

BITS = [
    "a",
    "To",
    "be",
    "'s",
    "12",
    "3",
    ".",
    "?!",
    "e\u0301",
    "\u0301",
    "你",
    "😀",
    "<e>",
    "<e> a",
]
BITS += [" "] * 8 + ["\n", "\r\n", "\t", "\u00a0", "\u3000", "\x1f", "\u200b"]
BYTES = pre.ByteLevel(add_prefix_space=False)


def split_by(pattern):
    bytewise = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre.Sequence([pre.Split(Regex(pattern), "isolated"), bytewise])


# Each has a normalizer, a pre-tokenizer and an added token, and may be cut into words or not.
KINDS = {
    "bytes": (None, BYTES, "<e>", True),
    "digits, and a token that takes the spaces before it": (
        None,
        pre.Sequence([pre.Digits(individual_digits=True), BYTES]),
        AddedToken("<e>", lstrip=True),
        True,
    ),
    "a pattern": (
        normalizers.NFC(),
        split_by(r"[^\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s+(?!\S)|\s+"),
        "<e>",
        True,
    ),
    "a pattern that joins words": (None, split_by(r"[\p{L} ]+|."), "<e>", False),
    "a pattern that joins a phrase": (None, split_by(r"To be| ?\S+|\s+"), "<e>", False),
    "a pattern that looks back": (None, split_by(r"(?<=!) | ?\S+|\s+"), "<e>", False),
    "a token that takes the spaces after it": (None, BYTES, AddedToken("<e>", rstrip=True), False),
    "a token of two words": (None, BYTES, "<e> a", False),
    "a normalizer": (normalizers.Prepend("_"), BYTES, "<e>", False),
    "no cuts": (None, pre.Metaspace(split=False), "<e>", False),
}


@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_the_offsets_that_are_asked_for_are_the_librarys(kind, monkeypatch):
    monkeypatch.setattr(words, "_MOST_CHARACTERS", 500)
    r, whole = random.Random(0), tokenizers.Tokenizer(tokenizers.models.BPE())
    texts = ["".join(r.choices(BITS, k=r.randrange(60))) for _ in range(200)]
    whole.normalizer, whole.pre_tokenizer, token, is_cut = KINDS[kind]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False)
    whole.train_from_iterator(texts, trainer)
    whole.add_special_tokens([token])
    encoder = words.WordEncoder(tokenizer_of(whole, False))
    for text in texts:
        places = sorted(r.choices(range(len(text) + 1), k=r.randrange(4)))
        (ids, offsets), due = encoder.encode(text, places), whole.encode(text)
        assert ids.tolist() == due.ids
        for place in places:
            assert [(start < place, stop > place) for start, stop in offsets] == [
                (start < place, stop > place) for start, stop in due.offsets
            ]
    assert bool(encoder) == is_cut and sum(map(len, encoder)) <= 500
