"""The rate of `tokenize`, beside its library's own batch encoding."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import ringfeed

from ..harness.report import table
from ..workloads.common import WORKERS

_DOCUMENT_CHARACTERS = 3000
_DOCUMENTS_AT_ONCE = 500
_ROUNDS = 5


def tokenize_table(tokenizer: Path, text: str, megabytes: float) -> str:
    """The library gets documents that are in its processes' memory, and its ids are not fetched."""
    import tokenizers

    size = _DOCUMENT_CHARACTERS
    documents = [text[start : start + size] for start in range(0, len(text), size)]
    documents *= max(1, round(megabytes * 1e6 / len(text.encode())))
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(WORKERS) as pool:
        path = Path(folder, "text.parquet")
        pq.write_table(pa.table({"text": documents}), path, 2000, compression="none")
        records = ringfeed.read(path).tokenize("text", tokenizer)
        jobs = [(tokenizer, path, part) for part in range(WORKERS)]
        with ringfeed.Loader(records, 256, num_workers=WORKERS) as loader:
            turns = [lambda: sum(map(len, loader)), lambda: sum(pool.map(_encode_part, jobs))]
            rounds = [[_seconds(turn) for turn in turns] for _ in range(1 + _ROUNDS)]
    megabytes = sum(len(document.encode()) for document in documents) / 1e6
    ours, theirs = (
        megabytes / WORKERS / statistics.median(s[1:]) for s in zip(*rounds, strict=True)
    )
    header = ["tokenizers", "`tokenize`, MB/s a core", "The library alone", "Ratio"]
    return table(
        header, [[tokenizers.__version__, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.0%}"]]
    )


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _encode_part(job: tuple[Path, Path, int]) -> int:
    tokenizer, path, part = job
    encode, documents = _batch_encoder(tokenizer), _documents(path)[part::WORKERS]
    starts = range(0, len(documents), _DOCUMENTS_AT_ONCE)
    parts = (documents[start : start + _DOCUMENTS_AT_ONCE] for start in starts)
    return sum(len(encode(texts, add_special_tokens=False)) for texts in parts)


@cache
def _documents(path: Path) -> list[str]:
    return pq.read_table(path)["text"].to_pylist()


@cache
def _batch_encoder(path: Path) -> Callable[..., list[Any]]:
    import tokenizers

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    if not hasattr(tokenizer, "compile"):
        return tokenizer.encode_batch_fast
    tokenizers.set_max_threads(1)
    return tokenizer.compile().encode_batch
