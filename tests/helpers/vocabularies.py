"""Tokenizers written as JSON, which every version of `tokenizers` loads."""

import json

END = "<|endoftext|>"
_ADDED = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


def vocabulary_of(words):
    return {word: number for number, word in enumerate([END, "<unk>", *dict.fromkeys(words)])}


def write_tokenizer(path, words, **changes):
    """One id for each word between spaces, after the ids of `END` and of an unknown word."""
    saved = {
        "version": "1.0",
        **dict.fromkeys(["truncation", "padding", "normalizer", "post_processor", "decoder"]),
        "added_tokens": [{"id": 0, "content": END, "special": True, **_ADDED}],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary_of(words), "unk_token": "<unk>"},
    }
    path.write_text(json.dumps(saved | changes))
    return path
