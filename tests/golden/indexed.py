"""More pinned loaders: sources with random access, buckets, splits and takes.

Add cases freely, but never change or remove one. A chunk holds about 1 KiB here, so a source has
several, and batches straddle them. A step gets at least 1,024 rows, so it needs the long table.
"""

import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

import ringfeed
from golden.cases import (
    BETWEEN,
    EVERY,
    LAST,
    LATER,
    MIDDLE,
    SHUFFLED,
    START,
    case,
    disk,
    not_thirds,
    own_format,
    store,
    then,
    with_chunk,
    with_global_noise,
    with_noise,
)
from golden.inputs import text_of
from golden.user_code import CheckedSlots, Numbers, Slots, WideSlots


class Samples:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"id": index}


class NoisySamples(Samples):
    """Shows the seed of each global generator, and the order in which samples are fetched."""

    def __getitem__(self, index):
        return {
            "id": index,
            "python": random.getrandbits(20),
            "numpy": np.random.randint(1000),
            "torch": int(torch.randint(1000, ())),
        }


class BatchedSamples(Samples):
    """Shows where each call's samples begin and end."""

    def __getitems__(self, indices):
        return [{"id": i, "first": indices[0], "rows": len(indices)} for i in indices]


def ids_of(rows):
    return {"id": np.array([row["id"] for row in rows])}


def noisy_ids_of(rows):
    return ids_of(rows) | {"noise": np.random.randint(1000, size=len(rows))}


def dataset(length=701, kind=Samples):
    return lambda root: kind(length)


def rows(count):
    ids = range(count)
    tokens = [list(range(i % 5, i % 5 + 1 + i * 7 % 13)) for i in ids]
    seconds = [1 + i * 37 % 101 / 8 for i in ids]
    return pa.table({"id": ids, "tokens": tokens, "seconds": seconds})


def table(step=lambda records: records, count=401):
    return lambda root: step(ringfeed.read(rows(count)))


def cache_in(folder):
    ids = range(301)
    return ringfeed.read(pa.table({"id": ids, "text": [text_of(i) for i in ids]})).cache(folder)


def stored_cache(step=lambda records: records):
    """Its files are among the inputs, as a state knows a cache by their checksums."""
    return lambda root: step(cache_in(root / "stored-cache"))


def after(records, step):
    return lambda root: step(records(root))


def smaller(records):
    return records.split([0.7, 0.3], seed=3)[1]


def larger(records):
    return records.split([0.7, 0.3], seed=3)[0]


def mix_of(*sources):
    def records(root):
        ids = [source(root).select(["id"]) for source in sources]
        return ringfeed.mix(ids, weights=[3, 2, 1.5][: len(ids)])

    return records


RANDOM = {"shuffle": True, "seed": 7}
GLOBAL = {"shuffle": "global", "seed": 7}
ALLOW = {"uneven": "allow"}
SKIP = {"on_error": "skip"}

IMAGES = disk("images")
TOKENS = disk("tokens", "tokens", dtype="uint16", length=9, overlap=1)
SLOTS = own_format("slots", Slots)
DAMAGED = own_format("slots-damaged", CheckedSlots, **SKIP)
NOISY = dataset(301, NoisySamples)

CASES = {}

# Each source in file order and permuted, alone, on two ranks and over a resize.
SOURCES = {
    "dataset": (dataset(), RANDOM, 53),
    "images": (IMAGES, RANDOM, 7),
    "tokens": (TOKENS, RANDOM, 19),
    "slots": (SLOTS, RANDOM, 53),
    "table": (table(), GLOBAL, 37),
    "cache": (stored_cache(), GLOBAL, 37),
}
for name, (records, order, size) in SOURCES.items():
    CASES[name] = case(records, batch_size=size)
    CASES[f"{name} permuted"] = case(records, batch_size=size, **order)
    CASES[f"{name} permuted 2"] = case(records, ranks=(2, 2), batch_size=size, **order)
    CASES[f"{name} permuted 2 to 3"] = case(records, ranks=(2, 3), batch_size=size, **order)

# Each of these on a Dataset, and on a source whose rows are its data.
for name, records, order in (("dataset", dataset(), RANDOM), ("table", table(), GLOBAL)):
    CASES |= {
        f"{name} moments": case(records, EVERY, batch_size=97, **order),
        f"{name} 3": case(records, ranks=(3, 3)),
        f"{name} 2 to 3": case(records, ranks=(2, 3), **ALLOW),
        f"{name} pad 3": case(records, (MIDDLE, LAST), (3, 3), batch_size=19, **order),
        f"{name} drop 3": case(records, ranks=(3, 3), batch_size=19, uneven="drop", **order),
        f"{name} drop_last 2": case(records, (MIDDLE, LAST), (2, 2), drop_last=True, **order),
        f"{name} 3 to 1": case(records, (MIDDLE, BETWEEN), (3, 1), **order),
        f"{name} 1 to 2 to 3": case(records, ranks=(1, 2, 3), **ALLOW, **order),
        f"{name} 2 to 3 to 3": case(records, ranks=(2, 3, 3), batch_size=23, **order),
        f"{name} endless 2": case(records, (MIDDLE, LATER), (2, 2), steps_per_epoch=5, **order),
        f"{name} collate_fn": case(records, collate_fn=noisy_ids_of, **order),
    }

BUCKETS = {"bucket_by": "tokens", "batch_size": 23}
BUDGET = {"bucket_by": "tokens", "max_tokens": 200}
FLIP = ringfeed.Image("bytes", 4, crop="random", scale=(0.25, 0.25), ratio=(1, 1), flip=True)

CASES |= {
    # Datasets.
    "dataset batches of 3": case(dataset(301), batch_size=3, **RANDOM),
    "dataset batches over chunks": case(dataset(1301), batch_size=293, **RANDOM),
    "dataset large": case(dataset(40_009), batch_size=9001, collate_fn=ids_of, **RANDOM),
    "dataset tiny 4": case(dataset(3), (START, LAST), (4, 4), batch_size=2, **RANDOM),
    "dataset padded 2": case(dataset(257), (MIDDLE, LAST), (2, 2), batch_size=32, **RANDOM),
    "dataset global": case(dataset(), **GLOBAL),
    "dataset small buffer": case(dataset(), **SHUFFLED),
    "dataset endless in order": case(dataset(), (LATER,), steps_per_epoch=9),
    "dataset seeds": case(NOISY),
    "dataset seeds permuted 2": case(NOISY, (MIDDLE, LATER), (2, 2), **RANDOM),
    "dataset seeds endless": case(NOISY, (LATER,), steps_per_epoch=4, **RANDOM),
    "dataset getitems": case(dataset(kind=BatchedSamples), **RANDOM),
    "dataset workers": case(NOISY, workers=2, **RANDOM),
    # Folders and token files.
    "images 2": case(IMAGES, ranks=(2, 2), batch_size=7),
    "images labels": case(disk("images", columns=["path", "label"]), batch_size=7, **RANDOM),
    "images cropped": case(IMAGES, batch_size=7, tensors={"y": "label", "x": FLIP}, **RANDOM),
    "images store": case(store("images"), batch_size=7, **RANDOM),
    "tokens 2": case(TOKENS, ranks=(2, 2), batch_size=19),
    "tokens tensors": case(TOKENS, (MIDDLE, LATER), batch_size=19, tensors=True, **RANDOM),
    "tokens over chunks": case(TOKENS, batch_size=101, tensors=True, drop_last=True, **RANDOM),
    "tokens int32": case(
        disk("tokens", "tokens", dtype="uint16", length=16, schema={"input_ids": pa.int32()}),
        batch_size=19,
        **RANDOM,
    ),
    # Windows over views, and a global shuffle of mapped files.
    "table shuffled": case(table(), **RANDOM),
    "table windows 2": case(table(), ranks=(2, 2), **SHUFFLED),
    "table windows 2 to 3": case(table(), ranks=(2, 3), **ALLOW, **SHUFFLED),
    "cache windows": case(stored_cache(), **SHUFFLED),
    "arrow global": case("arrow", **GLOBAL),
    "npy global 2": case("npy", ranks=(2, 2), **GLOBAL),
    # A user's own formats.
    "slots wide": case(own_format("slots", WideSlots, width=200), **RANDOM),
    "slots skip": case(DAMAGED),
    "slots skip permuted 2": case(DAMAGED, ranks=(2, 2), **RANDOM),
    "framed skip shuffled": case(own_format("slots-damaged", Numbers, **SKIP), **SHUFFLED),
    # Steps and batch builders on an indexed source.
    "slots map": case(after(SLOTS, lambda r: r.map_batches(with_chunk)), **RANDOM),
    "slots map rng 2": case(
        after(SLOTS, lambda r: r.map_batches(with_noise)), ranks=(2, 2), **SHUFFLED
    ),
    "slots filter function": case(after(SLOTS, lambda r: r.filter(not_thirds)), **RANDOM),
    "slots transform rng 2": case(SLOTS, ranks=(2, 2), transform=with_noise, **RANDOM),
    "slots transform global generator": case(SLOTS, transform=with_global_noise, **RANDOM),
    "slots valid_column 3": case(SLOTS, ranks=(3, 3), batch_size=50, valid_column="ok", **RANDOM),
    "long table map 2": case(
        table(lambda r: r.map_batches(with_chunk), 3501), ranks=(2, 2), batch_size=401, **GLOBAL
    ),
    "long table map rng windows": case(
        table(lambda r: r.map_batches(with_noise), 3501), batch_size=401, **SHUFFLED
    ),
    "long table pack": case(
        table(lambda r: r.pack("tokens", 16, attention_mask=True), 3501), batch_size=301, **GLOBAL
    ),
    "table repeats rows 2": case(table(), (MIDDLE, LAST), (2, 2), batch_size=50, **GLOBAL),
    "table filter 2": case(table(lambda r: r.filter(pc.field("id") > 99)), ranks=(2, 2), **GLOBAL),
    "table select": case(table(lambda r: r.select(["seconds", "id"])), **GLOBAL),
    "table offsets": case(
        lambda root: ringfeed.read(rows(401), columns=["id", "__offset__"]), **GLOBAL
    ),
    "table pack": case(
        table(lambda r: r.pack("tokens", 16, eos=1, attention_mask=True)), batch_size=19, **GLOBAL
    ),
    "table pack whole": case(
        table(lambda r: r.pack("tokens", 32, split=False, attention_mask=True)),
        batch_size=11,
        **RANDOM,
    ),
    "table padded": case(table(), tensors={"tokens": ringfeed.Pad("tokens", fill=0)}, **GLOBAL),
    "csv collate_fn shuffled": case("csv", collate_fn=noisy_ids_of, **SHUFFLED),
    # Buckets.
    "buckets": case("parquet", **BUCKETS),
    "buckets shuffled": case("jsonl", (MIDDLE, LATER), **BUCKETS, **SHUFFLED),
    "buckets shuffled 2": case("parquet", ranks=(2, 2), **BUCKETS, **SHUFFLED),
    "buckets 2 to 3": case("parquet", ranks=(2, 3), **BUCKETS, **ALLOW, **SHUFFLED),
    "buckets of numbers": case(table(), bucket_by="seconds", batch_size=23, **RANDOM),
    "buckets global 2": case(table(), ranks=(2, 2), shuffle_buffer_bytes=9000, **BUCKETS, **GLOBAL),
    "max_tokens": case(table(), **BUDGET),
    "max_tokens shuffled 2": case(table(), (MIDDLE, LAST), (2, 2), **BUDGET, **SHUFFLED),
    "max_tokens 2 to 3": case(table(), ranks=(2, 3), **BUDGET, **ALLOW, **GLOBAL),
    "max_tokens of files": case("jsonl", bucket_by="tokens", max_tokens=60, **SHUFFLED),
    "max_tokens mix": case(
        lambda root: ringfeed.mix(table()(root).split([0.6, 0.4]), weights=[1, 2]),
        (LATER,),
        steps_per_epoch=9,
        **BUDGET,
        **SHUFFLED,
    ),
    # The parts of a split, and takes.
    "part of csv": case(then("csv", larger)),
    "part of jsonl shuffled 2": case(then("jsonl", smaller), ranks=(2, 2), **SHUFFLED),
    "part of lines-gzip shuffled": case(then("lines-gzip", smaller), **SHUFFLED),
    "part of parquet 2 to 3": case(then("parquet", larger), ranks=(2, 3), **ALLOW, **SHUFFLED),
    "part of arrow global": case(then("arrow", larger), **GLOBAL),
    "part by column": case(then("csv", lambda r: r.split([0.6, 0.4], by="id")[0]), **SHUFFLED),
    "part of table": case(table(smaller), batch_size=23),
    "part of table shuffled": case(table(larger), **SHUFFLED),
    "part of table global 2": case(table(larger), ranks=(2, 2), **GLOBAL),
    "part of table by column": case(table(lambda r: r.split([0.6, 0.4], by="id")[0]), **GLOBAL),
    "part of images": case(after(IMAGES, larger), batch_size=7, **RANDOM),
    "part of tokens": case(after(TOKENS, smaller), batch_size=19, tensors=True, **RANDOM),
    "part of a part of slots": case(after(after(SLOTS, larger), larger), **RANDOM),
    "part of cache": case(stored_cache(larger), **GLOBAL),
    "take of csv": case(then("csv", lambda r: r.take(301))),
    "take of parquet 2": case(then("parquet", lambda r: r.take(301)), ranks=(2, 2), **SHUFFLED),
    "take after map": case(then("csv", lambda r: r.map_batches(with_noise).take(301)), **SHUFFLED),
    "take of slots 2": case(after(SLOTS, lambda r: r.take(301)), ranks=(2, 2), **RANDOM),
    "take after filter": case(after(SLOTS, lambda r: r.filter(not_thirds).take(201)), **RANDOM),
    "take of a part": case(table(lambda r: larger(r).take(201)), **GLOBAL),
    "part of a take": case(then("jsonl", lambda r: larger(r.take(301))), **SHUFFLED),
    # Mixes.
    "mix indexed": case(mix_of(SLOTS, table()), (LATER,), steps_per_epoch=11),
    "mix indexed global 2": case(
        mix_of(SLOTS, table(), stored_cache()), (LATER,), (2, 2), steps_per_epoch=7, **GLOBAL
    ),
    "mix indexed and files": case(
        mix_of(SLOTS, disk("parquet"), table()), (MIDDLE, LATER), steps_per_epoch=13, **SHUFFLED
    ),
}
