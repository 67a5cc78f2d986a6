"""The step behind `tokenize`, which replaces a column of text by its token ids."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ringfeed_readers.forks import cached_property
from ringfeed_readers.memory import TEXT_TYPES

from ..order.rules import StepFacts
from ..runtime.dtypes import Array

# This text's ids show what a vocabulary doesn't: normalising, splitting, and added tokens.
_PROBE = (
    " The Caf\u00e9's  cafe\u0301 costs $1234.50,\r\n\tisn't\u00a0\ufb01ne \u4f60\u597d\U0001f600 "
)

_Encode: TypeAlias = Callable[[list[str]], list[Any]]


@dataclass(frozen=True)
class Tokenize:
    column: str
    into: str
    tokenizer: "Tokenizer"

    rowwise, random = True, False
    facts = StepFacts(keeps_rows=True, uses=())
    values = ()

    @property
    def name(self) -> str:
        return f"tokenize({self.column}, {self.into}, tokenizer {self.tokenizer.digest})"

    @property
    def contents(self) -> object:
        return self.tokenizer.saved, self.tokenizer.adds_special_tokens

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        self._check(batch.schema)
        texts = batch[self.column].to_pylist()
        present = [text for text in texts if text is not None]
        ids = _loaded(self.tokenizer)(present) if present else []
        is_present = np.array([text is not None for text in texts], bool)
        place = batch.schema.get_field_index(self.column)
        return batch.set_column(place, self.into, lists_of(ids, pa.int32(), is_present))

    def _check(self, schema: pa.Schema) -> None:
        if self.column not in schema.names:
            raise ValueError(f'tokenize finds no column "{self.column}" among {schema.names}.')
        if self.into != self.column and self.into in schema.names:
            raise ValueError(
                f'There is a column "{self.into}" already. Pass tokenize another into=.'
            )
        kind = schema.field(self.column).type
        values = kind.value_type if pa.types.is_dictionary(kind) else kind
        if values not in (*TEXT_TYPES, pa.null()):
            raise TypeError(
                f'tokenize needs text, but "{self.column}" is {kind}. Make it a string, with '
                "schema= or map_batches."
            )


def lists_of(ids: list[Array], kind: pa.DataType, is_present: Array | None = None) -> pa.Array:
    """Build the lists from buffers, as `pa.array` would make each worker import pandas."""
    is_present = np.ones(len(ids), bool) if is_present is None else is_present
    sizes = np.zeros(len(is_present) + 1, np.int32)
    sizes[1:][is_present] = np.fromiter(map(len, ids), np.int32, len(ids))
    flat = np.concatenate(ids or [np.zeros(0, np.int32)], dtype=str(kind))
    values = pa.Array.from_buffers(kind, len(flat), [None, pa.py_buffer(flat)])
    valid = None if is_present.all() else pa.py_buffer(np.packbits(is_present, bitorder="little"))
    offsets = pa.py_buffer(np.cumsum(sizes, dtype=np.int32))
    return pa.Array.from_buffers(
        pa.list_(kind), len(is_present), [valid, offsets], children=[values]
    )


@dataclass(frozen=True, repr=False)
class Tokenizer:
    """A Hugging Face tokenizer, as text that workers load with `tokenizers` 0.2x or 1.x."""

    saved: str  # as in a tokenizer.json
    adds_special_tokens: bool
    splits_special_tokens: bool  # special tokens in the text are encoded as any other text

    @cached_property
    def digest(self) -> str:
        """A digest of what decides the ids, as the saved text differs by the library's version."""
        saved = json.loads(self.saved)
        model = saved["model"]
        vocabulary = model.get("vocab", {})
        if isinstance(vocabulary, dict):
            vocabulary = sorted(vocabulary.items())
        else:  # pieces, with scores whose last digits differ by version
            vocabulary = [piece for piece, _ in vocabulary]
        merges = [m if isinstance(m, str) else " ".join(m) for m in model.get("merges", ())]
        added = sorted((token["id"], token["content"]) for token in saved.get("added_tokens", ()))
        probed = None
        with suppress(Exception):  # no token for unknown text; the library has no narrower class
            probed = [int(token) for token in _loaded(self)([_PROBE])[0]]
        facts = [vocabulary, merges, added, self.splits_special_tokens, probed]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def tokenizer_of(given: Any, add_special_tokens: bool) -> Tokenizer:
    splits = getattr(given, "split_special_tokens", getattr(given, "encode_special_tokens", False))
    tokenizer = Tokenizer(_saved_text(given), add_special_tokens, bool(splits))
    _library()
    try:
        dropout = json.loads(tokenizer.saved)["model"].get("dropout")
        _loaded(tokenizer)
    except Exception as error:
        name = repr(os.fspath(given)) if isinstance(given, str | os.PathLike) else "The tokenizer"
        raise ValueError(f"{name} can't be loaded as a tokenizer.json: {error!r}") from error
    if dropout:
        raise ValueError(
            "This tokenizer has BPE dropout, which can't be seeded, so no run could be repeated "
            "or resumed. Set its dropout to None."
        )
    return tokenizer


def _saved_text(given: Any) -> str:
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        path = path / "tokenizer.json" if path.is_dir() else path
        if not path.exists():
            raise FileNotFoundError(
                f"{str(path)!r} does not exist. Pass a tokenizer.json or, for a model on the Hub, "
                "what AutoTokenizer.from_pretrained gives."
            )
        return path.read_text(encoding="utf-8-sig")
    backend = getattr(given, "backend_tokenizer", given)
    if hasattr(backend, "to_str"):
        return str(backend.to_str())
    if type(backend).__name__ == "CompiledTokenizer":  # only its pickle tells what it is made of
        _, (saved, *_) = backend.__reduce__()
        return str(saved.decode())
    raise TypeError(
        "tokenize takes a tokenizer.json, a tokenizers object or a fast transformers tokenizer, "
        f"not a {type(given).__name__}. Call any other in map_batches."
    )


def _library() -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise ImportError("tokenize needs tokenizers. Run: pip install tokenizers") from error
    return tokenizers


@lru_cache(maxsize=4)  # the sources of a mix often share one
def _loaded(tokenizer: Tokenizer) -> _Encode:
    library = _library()
    loaded = library.Tokenizer.from_str(tokenizer.saved)
    if hasattr(loaded, "compile"):
        return _compiled(library, loaded.compile(), tokenizer)
    loaded.no_padding()
    loaded.no_truncation()
    loaded.encode_special_tokens = tokenizer.splits_special_tokens
    adds = tokenizer.adds_special_tokens

    def encode(texts: list[str]) -> list[Array]:
        if len(texts) == 1:  # a batch starts threads, of which the library then warns at each fork
            encodings = [loaded.encode(texts[0], add_special_tokens=adds)]
        else:
            encodings = loaded.encode_batch_fast(texts, add_special_tokens=adds)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    return encode


def _compiled(library: Any, compiled: Any, tokenizer: Tokenizer) -> _Encode:
    """Version 1 gives ids as arrays, and ignores the variable that limits a worker's threads."""
    if os.environ.get("RAYON_NUM_THREADS") == "1":
        library.set_max_threads(1)

    def encode(texts: list[str]) -> list[Array]:
        encodings = compiled.encode_batch(
            texts,
            add_special_tokens=tokenizer.adds_special_tokens,
            encode_special_tokens=tokenizer.splits_special_tokens,
            padding=None,
            truncation=None,
        )
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    return encode
