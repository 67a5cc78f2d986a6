"""The loaders whose states are pinned. Add cases freely, but never change or remove one.

A state knows a step by its function's name, so those names are pinned too.
"""

import copy
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs

import ringfeed

# When a state is taken.
START = "start"  # before the first batch
FIRST = "first"  # after it
MIDDLE = "middle"
PADDING = "padding"  # before the last batch, while some rank is repeating rows
LAST = "last"  # after the last batch, inside the loop
BETWEEN = "between"  # after the loop
LATER = "later"  # in the middle of the second epoch
EVERY = (START, FIRST, MIDDLE, LAST, BETWEEN, LATER)

SHUFFLED = {"shuffle": True, "seed": 7, "shuffle_buffer_bytes": 6000}


@dataclass(frozen=True)
class Case:
    records: Callable[[Path], "ringfeed.Records"]
    options: dict  # of `Loader`
    moments: tuple[str, ...]
    # The world size of each run. All but the last save a state, and the last is the one pinned.
    ranks: tuple[int, ...]
    workers: int  # on resuming

    def loader(self, records, rank, world_size, workers=0):
        place = {"rank": rank, "world_size": world_size}
        return ringfeed.Loader(records, **self.options, **place, num_workers=workers)


def case(records, moments=(MIDDLE,), ranks=(1, 1), workers=0, batch_size=53, **options):
    records = disk(records) if isinstance(records, str) else records
    return Case(records, {"batch_size": batch_size, **options}, moments, ranks, workers)


def disk(folder, *format, **options):
    return lambda root: ringfeed.read(root / folder, *format, **options)


def store(folder):
    def records(root):
        filesystem = pyarrow.fs.SubTreeFileSystem(str(root), pyarrow.fs.LocalFileSystem())
        return ringfeed.read(folder, filesystem=filesystem)

    return records


def then(folder, step):
    return lambda root: step(ringfeed.read(root / folder))


def raw_draws(rng, count):
    """NumPy keeps a bit generator's stream from version to version, but not a distribution's."""
    return (rng.bit_generator.random_raw(count) >> np.uint64(40)).astype(np.int64)


def with_chunk(batch):
    """Shows where each call's rows begin and end."""
    ids = batch["id"].to_pylist()
    return {"id": ids, "first": [ids[0]] * len(ids), "rows": [len(ids)] * len(ids)}


def with_noise(batch, rng):
    return {"id": batch["id"].to_numpy().copy(), "noise": raw_draws(rng, len(batch))}


def with_global_noise(batch):
    """The legacy global generator's stream is frozen too."""
    return {"id": batch["id"].to_numpy().copy(), "noise": np.random.randint(1000, size=len(batch))}


def not_thirds(batch):
    return batch["id"].to_numpy() % 3 != 0


def by_chance(batch, rng):
    return raw_draws(rng, len(batch)) % 4 != 0


def mixed(root):
    folders = ("parquet", "jsonl-zstd", "csv")
    sources = [ringfeed.read(root / folder, columns=["id", "text"]) for folder in folders]
    return ringfeed.mix(sources, weights=[5, 2, 1.5])


def chained(root):
    records = ringfeed.read(root / "jsonl", columns=["id", "^x"])
    return records.filter(pc.field("x") > 9).map_batches(with_noise).filter(by_chance)


class Words(ringfeed.Reader):
    def schema(self):
        return pa.schema({"id": pa.int64(), "word": pa.string()})

    def read(self, split, schema):
        rows = [line.split(",")[:2] for line in Path(split.file.path).read_text().splitlines()[1:]]
        for start in range(0, len(rows), 70):
            ids, words = zip(*rows[start : start + 70], strict=True)
            yield pa.record_batch([list(map(int, ids)), list(words)], schema=self.schema())


class FewWords(Words):
    def __init__(self, source, *, most=2):
        super().__init__(source)
        self.most = most

    def max_open(self):
        return self.most


@contextmanager
def registered(**readers):
    """The registry has no way to remove a format, and other tests list its names."""
    ringfeed.registry.names()
    before = copy.deepcopy(vars(ringfeed.registry))
    try:
        for name, reader in readers.items():
            ringfeed.register(name)(reader)
        yield
    finally:
        vars(ringfeed.registry).update(before)


def own_format(folder, reader, **options):
    def records(root):
        with registered(words=reader):
            return ringfeed.read(root / folder, "words", **options)

    return records


CASES = {}

# Every format and codec, in both orders. Two ranks share the largest file.
PLAIN = ("lines", "csv", "jsonl", "parquet", "arrow", "arrow-stream", "npy", "tfrecord")
ENCODED = (
    *("lines-gzip", "lines-bz2", "csv-lz4", "jsonl-zstd", "arrow-zstd", "arrow-stream-gzip"),
    *("npy-fortran", "npy-gzip", "tfrecord-zlib", "recordio-zstd"),
)
FORMATS = {name: (disk(name), 53) for name in PLAIN + ENCODED}
FORMATS["recordio"] = disk("recordio", payload="mxnet"), 53
FORMATS |= {name: (disk(name), 9) for name in ("tar", "tar-gzip")}
for name, (records, size) in FORMATS.items():
    CASES[name] = case(records, batch_size=size)
    CASES[f"{name} shuffled"] = case(records, batch_size=size, **SHUFFLED)
    if name not in ENCODED:
        CASES[f"{name} shuffled 2"] = case(records, ranks=(2, 2), batch_size=size, **SHUFFLED)
for name in ("lines", "csv", "lines-gzip", "parquet", "arrow", "npy", "tfrecord"):
    CASES[f"{name} 2"] = case(name, ranks=(2, 2))

ALLOW = {"uneven": "allow", "batch_size": 23}
ENDLESS = {"steps_per_epoch": 7}
SKIP = {"on_error": "skip"}
LOPSIDED = then("parquet", lambda records: records.filter(pc.field("id") >= 130))
PACKED = then("jsonl-20", lambda records: records.pack("tokens", 8, eos=1, attention_mask=True))
TENSORS = {"id": "id", "tokens": "tokens", "offsets": "tokens:1"}

CASES |= {
    # Every kind of moment.
    "moments": case("csv", EVERY),
    "moments shuffled": case("jsonl", EVERY, **SHUFFLED),
    "moments shuffled 2": case("parquet", EVERY, (2, 2), **SHUFFLED),
    "default window": case("parquet", (START, MIDDLE), shuffle=True),
    "chunks sized by data": case("lines-400kib", shuffle=True),
    "chunks sized by window": case("lines-400kib", shuffle=True, shuffle_buffer_bytes=180_000),
    # Equal steps.
    "pad": case(LOPSIDED, (MIDDLE, PADDING), (2, 2), batch_size=23),
    "pad shuffled": case(LOPSIDED, (PADDING,), (2, 2), batch_size=11, **SHUFFLED),
    "drop": case(LOPSIDED, ranks=(2, 2), uneven="drop", batch_size=23),
    "drop shuffled": case("csv", (MIDDLE, LAST), (2, 2), uneven="drop", **SHUFFLED),
    "allow": case("jsonl-zstd", ranks=(2, 2), **ALLOW),
    "allow shuffled": case("tfrecord", ranks=(2, 2), **ALLOW, **SHUFFLED),
    "drop_last": case("lines", (MIDDLE, LAST), drop_last=True),
    "drop_last shuffled 2": case("arrow", ranks=(2, 2), drop_last=True, **SHUFFLED),
    # Another number of ranks. With three runs, the pinned states hold inherited rows.
    "parquet 2 to 3": case("parquet", ranks=(2, 3), **ALLOW),
    "lines-gzip 2 to 3": case("lines-gzip", ranks=(2, 3), **ALLOW),
    "csv shuffled 2 to 3": case("csv", (MIDDLE, BETWEEN), (2, 3), **ALLOW, **SHUFFLED),
    "padded shuffled 2 to 3": case("arrow", ranks=(2, 3), batch_size=23, **SHUFFLED),
    "jsonl shuffled 1 to 2": case("jsonl", (START, MIDDLE), (1, 2), **ALLOW, **SHUFFLED),
    "lines-gzip shuffled 1 to 2": case("lines-gzip", ranks=(1, 2), **ALLOW, **SHUFFLED),
    "parquet shuffled 2 to 3 to 3": case("parquet", ranks=(2, 3, 3), **ALLOW, **SHUFFLED),
    "lines shuffled 1 to 2 to 3": case("lines", ranks=(1, 2, 3), **ALLOW, **SHUFFLED),
    # A store.
    "store csv-20 shuffled": case(store("csv-20"), batch_size=131, **SHUFFLED),
    "store jsonl-20 shuffled": case(store("jsonl-20"), batch_size=131, **SHUFFLED),
    "store csv": case(store("csv")),
    "store parquet": case(store("parquet")),
    "store parquet shuffled 2": case(store("parquet"), ranks=(2, 2), **SHUFFLED),
    "store arrow": case(store("arrow")),
    "store arrow shuffled": case(store("arrow"), **SHUFFLED),
    "store npy shuffled": case(store("npy"), **SHUFFLED),
    # Many files.
    "jsonl-gzip-20 shuffled": case("jsonl-gzip-20", batch_size=131, **SHUFFLED),
    "csv-131 shuffled": case("csv-131", batch_size=401, **SHUFFLED),
    "parquet-131 2": case(disk("parquet-131", columns=["id"]), ranks=(2, 2), batch_size=401),
    "parquet-131 shuffled": case("parquet-131", batch_size=401, **SHUFFLED),
    "arrow-131": case("arrow-131", batch_size=401),
    "arrow-131 shuffled": case("arrow-131", batch_size=401, **SHUFFLED),
    "lines-2060 shuffled": case("lines-2060", (BETWEEN,), batch_size=401, shuffle=True),
    "hive-parquet shuffled": case("hive-parquet", **SHUFFLED),
    "hive-arrow shuffled 2": case("hive-arrow", ranks=(2, 2), **SHUFFLED),
    "hive-csv": case("hive-csv"),
    # Unshuffled on one rank, each read of a stream ends a chunk, and the state counts chunks.
    "gzip-9mib": case("gzip-9mib", batch_size=997),
    "gzip-17mib": case("gzip-17mib", batch_size=1999),
    "zstd-9mib": case("zstd-9mib", batch_size=997),
    "csv-1mib": case("csv-1mib", (FIRST, MIDDLE), batch_size=101),
    # Steps.
    "map": case(then("csv", lambda r: r.map_batches(with_chunk))),
    "map shuffled 2": case(
        then("parquet", lambda r: r.map_batches(with_chunk)), ranks=(2, 2), **SHUFFLED
    ),
    "map rng": case(then("arrow", lambda r: r.map_batches(with_noise))),
    "map rng shuffled": case(then("jsonl-zstd", lambda r: r.map_batches(with_noise)), **SHUFFLED),
    "map batch_size": case(then("parquet", lambda r: r.map_batches(with_chunk, batch_size=5))),
    "map rng batch_size shuffled": case(
        then("csv", lambda r: r.map_batches(with_noise, batch_size=7)), **SHUFFLED
    ),
    "map global generator": case(then("csv", lambda r: r.map_batches(with_global_noise))),
    "filter expression": case(then("csv-lz4", lambda r: r.filter(pc.field("x") > 20))),
    "filter expression shuffled": case(LOPSIDED, **SHUFFLED),
    "filter function": case(then("csv", lambda r: r.filter(not_thirds))),
    "filter function shuffled": case(then("arrow", lambda r: r.filter(not_thirds)), **SHUFFLED),
    "chain shuffled 2": case(chained, ranks=(2, 2), batch_size=23, **SHUFFLED),
    "pack": case(PACKED),
    "pack shuffled": case(PACKED, **SHUFFLED),
    # Endless streams.
    "mix": case(mixed, (MIDDLE,), **ENDLESS),
    "mix shuffled": case(mixed, (START, BETWEEN, LATER), steps_per_epoch=13, **SHUFFLED),
    "mix shuffled 2": case(mixed, (LATER,), (2, 2), **ENDLESS, **SHUFFLED),
    "steps_per_epoch": case("lines-gzip", (MIDDLE, LAST, LATER), **ENDLESS),
    "steps_per_epoch shuffled 2": case("csv", (BETWEEN, LATER), (2, 2), **ENDLESS, **SHUFFLED),
    # What a batch is made into.
    "transform rng": case("parquet", transform=with_noise),
    "transform rng shuffled 2": case("csv", ranks=(2, 2), transform=with_noise, **SHUFFLED),
    "transform rng endless": case("arrow", (LATER,), transform=with_noise, **ENDLESS),
    "tensors shuffled": case("jsonl", tensors=TENSORS, **SHUFFLED),
    "tensors stacked shuffled": case(
        "parquet", tensors={"both": ringfeed.Stack(["id", "x"], dtype="float32")}, **SHUFFLED
    ),
    "tensors padded": case("arrow", tensors={"tokens": ringfeed.Pad("tokens", fill=-1)}),
    # Options of `read`.
    "columns shuffled": case(disk("arrow", columns=["text", "id"]), **SHUFFLED),
    "buffer_capacity": case(disk("lines-gzip", buffer_capacity=300)),
    "buffer_capacity shuffled": case(disk("lines", buffer_capacity=300), **SHUFFLED),
    "buffer_capacity gzip shuffled": case(disk("lines-gzip", buffer_capacity=300), **SHUFFLED),
    "skip jsonl shuffled": case(disk("jsonl-damaged", **SKIP), **SHUFFLED),
    "skip tfrecord": case(disk("tfrecord-damaged", **SKIP)),
    "skip tfrecord shuffled 2": case(disk("tfrecord-damaged", **SKIP), ranks=(2, 2), **SHUFFLED),
    # A user's own format.
    "own format": case(own_format("csv", Words)),
    "own format shuffled": case(own_format("csv-20", Words), batch_size=131, **SHUFFLED),
    "own max_open shuffled": case(own_format("csv-20", FewWords, most=3), **SHUFFLED),
    # Saved with no workers, and resumed with two.
    "workers": case("lines-gzip", workers=2),
    "workers shuffled": case("parquet", workers=2, **SHUFFLED),
    "workers chain shuffled": case(chained, workers=2, **SHUFFLED),
}
