"""How much of a batch of chats is padding, and how fast `tokenize` is beside its library."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from numpy.random import default_rng

import ringfeed

from .harness.report import table
from .workloads import writers
from .workloads.common import WORKERS
from .workloads.jobs import chats

_PACKED_LENGTH = 4096
_DOCUMENT_CHARACTERS = 3000
_DOCUMENTS_AT_ONCE = 500
_ROUNDS = 5


def padding_table(sizes: Iterable[int]) -> str:
    rows = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "chats.parquet")
            writers.chats_parquet(path, default_rng(0), size / 25_000)
            records, options = chats([str(path)])
            packed = records.pack("input_ids", _PACKED_LENGTH, split=False)
            loaders = [
                ringfeed.Loader(records, 32, shuffle=True, tensors=options["tensors"]),
                ringfeed.Loader(records, 32, shuffle=True, **options | {"max_tokens": None}),
                ringfeed.Loader(records, 256, shuffle=True, **options),
                ringfeed.Loader(packed, 4, shuffle=True, tensors=["input_ids"]),
            ]
            rows.append([f"{size:,}", *(f"{_padding(loader):.1%}" for loader in loaders)])
    header = ["Chats", "Batches of 32", "With `bucket_by`", "With `max_tokens`", "Packed whole"]
    return table(header, rows, left=())


def _padding(loader: ringfeed.Loader) -> float:
    real = slots = 0
    with loader:
        for batch in loader:
            real += int(batch["input_ids"].count_nonzero())
            slots += batch["input_ids"].numel()
    return 1 - real / slots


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


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sequences", description=__doc__)
    sections = parser.add_subparsers(dest="section", required=True)
    padding = sections.add_parser("padding")
    padding.add_argument("chats", nargs="*", type=int, default=[2000, 200_000])
    tokenize = sections.add_parser("tokenize")
    tokenize.add_argument("tokenizer", type=Path, help="a tokenizer.json")
    tokenize.add_argument("text", type=Path, help="a UTF-8 file, which is repeated")
    tokenize.add_argument("--megabytes", type=float, default=200)
    options = parser.parse_args(arguments)
    if options.section == "padding":
        print(padding_table(options.chats))
    else:
        text = options.text.read_text(encoding="utf-8")
        print(tokenize_table(options.tokenizer, text, options.megabytes))


if __name__ == "__main__":
    main()
