"""The share of padding in batches of chats: plain, in buckets, and packed."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from numpy.random import default_rng

import ringfeed

from ..harness.report import table
from ..workloads import writers
from ..workloads.jobs import chats

_PACKED_LENGTH = 4096


def padding_table(sizes: Iterable[int]) -> str:
    rows = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "chats.parquet")
            writers.chats_parquet(path, default_rng(0), size / 25_000)
            records, options = chats([str(path)])
            packed = records.pack("input_ids", _PACKED_LENGTH, split=False)
            loaders = [
                ringfeed.Loader(records, 32, shuffle=True, seed=0, tensors=options["tensors"]),
                ringfeed.Loader(
                    records, 32, shuffle=True, seed=0, **options | {"max_tokens": None}
                ),
                ringfeed.Loader(records, 256, shuffle=True, seed=0, **options),
                ringfeed.Loader(packed, 4, shuffle=True, seed=0, tensors=["input_ids"]),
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
