"""Encoding a text word by word, as looking a word up takes a fraction of the library's time.

A *word* ends before a space that follows anything but whitespace. Most tokenizers always cut there,
and encode each side by itself. Any other tokenizer is given whole texts.
"""

import json
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np
import tokenizers

from ..runtime.dtypes import Array
from .tokenize import Tokenizer

_WORD = re.compile(r".[^ ]*(?:(?<=\s) [^ ]*)*", re.DOTALL)
_WHOLE_WORDS = re.compile(r".*\S(?= )", re.DOTALL)
_KINDS = ["a", "The", "7", "2024", ".", "/", "'", "'s", "\u0301", "\u4f60", "\U0001f600", *" \t\n"]
_PROBE = "".join(f"{before} {after}" for before, after in product(_KINDS, repeat=2))
# No probe finds all that a pattern may single out, so each of its choices must have a known form.
_CHOICE = r"""
    \\s\+ (\(\?!\\S\))? | \\s\*\[\\r\\n\]\+?        # whitespace alone, or else
  | (\ \? | \[\^[^]]*\]\?)?                         # one optional character of any kind, then
    ( \\p\{[LMNPS][a-z]?\} | \\[rnS] | [\w'?*+] | \{[\d,]+\} | \(\?i:[\w'|]+\) | \[\^\\s[^]]*\]
    | \[(?!\^) (\\p\{[LMNPS][a-z]?\} | \\[-rn[\]\\] | [^] \\[])+ \]
    )+                                              # only what can't match a space
"""
_PLAIN_PATTERN = re.compile(rf"({_CHOICE})(\|({_CHOICE}))*", re.VERBOSE)
_MOST_CHARACTERS = 1 << 20  # of the words that are kept, which then take about 20 MB


class WordEncoder(dict[str, bytes]):
    """A tokenizer that adds no tokens of its own. It holds the ids of the words that it has met."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.backend = tokenizers.Tokenizer.from_str(tokenizer.saved)
        self.backend.post_processor = None  # it would add tokens and trim the offsets
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = tokenizer.splits_special_tokens
        self.cuts_words = _cuts_words(self.backend)
        self._characters = 0

    def __missing__(self, word: str) -> bytes:
        self._characters += len(word)
        if self._characters > _MOST_CHARACTERS:
            self.clear()
            self._characters = len(word)
        ids = self[word] = array("i", self.backend.encode(word).ids).tobytes()
        return ids

    def encode(self, text: str, places: Iterable[int]) -> tuple[Array, list[tuple[int, int]]]:
        """A text's ids, and each token's offsets, which are exact in the words at rising `places`.

        Any other token has the offsets of the whole stretch between two such words.
        """
        if not self.cuts_words:
            encoding = self.backend.encode(text)
            return np.array(encoding.ids, np.int32), encoding.offsets
        ids, offsets, at = array("i"), list[tuple[int, int]](), 0
        for place in (*places, len(text) - 1):
            if place >= at and (word := _WORD.match(text, place)):
                before = _WHOLE_WORDS.match(text, at, place + 1)
                start = before.end() if before else at
                ids.frombytes(b"".join(map(self.__getitem__, _WORD.findall(text, at, start))))
                offsets += [(at, start)] * (len(ids) - len(offsets))
                encoding, at = self.backend.encode(text[start : word.end()]), word.end()
                ids.extend(encoding.ids)
                offsets += [(start + first, start + last) for first, last in encoding.offsets]
        return np.frombuffer(ids, np.int32), offsets


def _cuts_words(backend: Any) -> bool:
    """Whether the tokenizer's model gets the same pieces from a text's words as from the text."""
    if backend.pre_tokenizer is None or any(p["type"] != "NFC" for p in _parts(backend.normalizer)):
        return False
    for part in _parts(backend.pre_tokenizer):
        if not all(
            p == " " or _PLAIN_PATTERN.fullmatch(p) for p in part.get("pattern", {}).values()
        ):
            return False
    for token in backend.get_added_tokens_decoder().values():
        if token.rstrip or token.single_word or _WHOLE_WORDS.match(token.content):
            return False
    cut = backend.pre_tokenizer.pre_tokenize_str
    by_word = [piece for word in _WORD.findall(_PROBE) for piece, _ in cut(word)]
    return by_word == [piece for piece, _ in cut(_PROBE)]


def _parts(stage: Any) -> Iterator[dict[str, Any]]:
    """The settings of each part of a normalizer or a pre-tokenizer, out of any sequences."""
    waiting = [] if stage is None else [json.loads(stage.__getstate__())]
    while waiting:
        part = waiting.pop()
        if part["type"] == "Sequence":
            waiting += part.get("normalizers") or part.get("pretokenizers") or ()
        else:
            yield part
