import gzip
import os
import time
from collections import Counter
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from helpers.fake_pool import faked
from helpers.writers import batches_of, flat, ids_of, write_gzip, write_lines, write_parquet
from ringfeed import Loader, mix, read

SHUFFLED = {"shuffle": True, "shuffle_buffer_bytes": 5000}


@pytest.fixture
def records(tmp_path):
    return read(write_parquet(tmp_path / "data", [700, 300]))


@pytest.mark.parametrize(
    ("condition", "workers"),
    [
        (pc.bit_wise_and(pc.field("id"), 3) == 1, 1),
        (lambda batch: batch["id"].to_numpy() % 4 == 1, 1),
        (lambda batch: [i % 4 == 1 or None for i in batch["id"].to_pylist()], 0),
    ],
)
def test_a_filter_leaves_full_batches(records, condition, workers):
    kept, expected = records.filter(condition), list(range(1, 1000, 4))
    assert batches_of(Loader(kept, 100, num_workers=workers)) == [
        expected[i : i + 100] for i in (0, 100, 200)
    ]
    assert kept.schema == records.schema and kept.head(2)["id"].to_pylist() == [1, 5]


def test_a_filter_on_a_control_column_and_one_that_keeps_nothing(tmp_path):
    records = read(write_parquet(tmp_path, [50]), columns=["id", "^x"])
    assert records.filter(pc.field("x") >= 24).head().to_pydict() == {"id": [48, 49]}
    nothing = records.filter(pc.field("x") < 0).map_batches(lambda batch: batch)
    assert list(Loader(nothing, 4, num_workers=0)) == []


@pytest.mark.parametrize(
    ("condition", "message"),
    [(lambda b: True, "a bool for each"), (lambda b: b["id"], "int64"), (pc.field("no") > 1, "no")],
)
def test_a_bad_filter_says_why(records, condition, message):
    with pytest.raises((TypeError, ValueError), match=message):
        records.filter(condition).head()


def test_a_map_adds_rows_alike_for_any_workers_and_ranks(records, monkeypatch):
    def twice(batch, rng):
        ids = np.repeat(batch["id"].to_numpy(), 2)
        return {"id": ids * 10**6 + rng.integers(10**6, size=len(ids))}

    mapped = records.map_batches(twice)
    batches = batches_of(Loader(mapped, 150, num_workers=0, **SHUFFLED))
    assert Counter(i // 10**6 for i in flat(batches)) == dict.fromkeys(range(1000), 2)
    with faked(monkeypatch, 0):
        loader = Loader(mapped, 150, num_workers=2, **SHUFFLED)
        assert batches_of(loader) == batches
        assert len(set(flat(batches_of(loader))) & set(flat(batches))) < 5
    options = {"world_size": 3, "uneven": "allow", "num_workers": 0}
    shares = [flat(batches_of(Loader(mapped, 150, rank=rank, **options))) for rank in range(3)]
    assert sorted(flat(shares)) == sorted(flat(batches))
    assert mapped.count() == 2000


def test_a_class_is_built_once_per_worker_and_all_work_on_one_gzip_file(tmp_path):
    class Heavy:
        def __init__(self):
            self.name = os.urandom(8).hex()

        def __call__(self, batch):
            assert len(batch) <= 40
            time.sleep(0.005)
            return {"who": [f"{os.getpid()} {self.name}"] * len(batch)}

    records = read(write_gzip(tmp_path, [20_000])).map_batches(Heavy, batch_size=40)
    who = Counter(flat(b["who"].to_pylist() for b in Loader(records, 999, num_workers=2)))
    assert len(who) == len({name.split()[0] for name in who}) == 2 and who.total() == 20_000


def test_a_class_takes_arguments_through_partial(records):
    class Shift:
        def __init__(self, by):
            self.by = by

        def __call__(self, batch, rng):
            return {"id": batch["id"].to_numpy() + self.by + rng.integers(1)}

    assert records.map_batches(partial(Shift, 7)).head(2)["id"].to_pylist() == [7, 8]


def test_a_maps_schema_holds_for_the_whole_run(records):
    def sparse(batch):
        return {"tags": [[i] if 300 < i < 305 else [] for i in batch["id"].to_pylist()]}

    def changing(batch):
        return {"v": [i + 0.5 if i > 900 else i for i in batch["id"].to_pylist()]}

    tagged = records.map_batches(sparse)
    assert tagged.schema == pa.schema({"tags": pa.list_(pa.int64())})
    assert flat(tagged.head(1000)["tags"].to_pylist()) == [301, 302, 303, 304]
    with pytest.raises(TypeError, match=r"(?s)v: double.*v: int64.*schema="):
        list(Loader(records.map_batches(changing), 10, num_workers=0))
    declared = records.map_batches(changing, schema={"v": pa.float64()})
    assert declared.head(1000)["v"].to_pylist()[899:902] == [899, 900, 901.5]
    with pytest.raises(TypeError, match='Column "v"'):
        records.map_batches(changing, schema={"v": pa.int64()}).head(1000)


def test_a_map_may_give_matrices(records):
    mapped = records.map_batches(
        lambda b: {"m": np.ones((len(b), 2, 3)), "v": np.ones((len(b), 4))}
    )
    batch = next(iter(Loader(mapped, 5, tensors=True, num_workers=0)))
    assert (batch["m"].shape, batch["v"].shape) == ((5, 2, 3), (5, 4))


@pytest.mark.parametrize("eos", [None, 1])
@pytest.mark.parametrize("length", [1, 7, 64])
def test_pack_keeps_every_token_in_order(tmp_path, length, eos):
    rng = np.random.default_rng(length)
    documents = [rng.integers(2, 999, rng.integers(0, 90)).tolist() for _ in range(200)]
    ids = pa.array([*documents, None], pa.list_(pa.int32()))
    pq.write_table(pa.table({"ids": ids, "other": np.arange(201)}), tmp_path / "a.parquet")
    packed = read(tmp_path).pack("ids", length, eos=eos, pad=-5, attention_mask=True)
    assert packed.schema.names == ["ids", "position_ids", "attention_mask"]
    tokens = [(token, at == 0) for d in documents for at, token in enumerate(d + [eos] * bool(eos))]
    for batch in Loader(packed, 16, tensors=True, num_workers=0):
        for row, positions, mask in zip(*(value.tolist() for value in batch.values()), strict=True):
            real, expected = sum(mask), []
            assert mask == [1] * real + [0] * (length - real) and real
            assert row == [token for token, _ in tokens[:real]] + [-5] * (length - real)
            for _, starts in tokens[:real]:
                expected.append(0 if starts or not expected else expected[-1] + 1)
            assert positions[:real] == expected
            del tokens[:real]
    assert not tokens


def test_packing_text_pads_under_one_percent_at_length_4096(tmp_path):
    sizes = np.random.default_rng(0).integers(1, 900, 10_000)
    (tmp_path / "a.txt.gz").write_bytes(
        gzip.compress(b"".join(b"word " * n + b"\n" for n in sizes), 1)
    )

    def tokenise(batch):
        ends = np.cumsum(np.r_[0, pc.binary_length(batch["text"]).to_numpy() // 5])
        return {"ids": pa.LargeListArray.from_arrays(ends, np.ones(ends[-1], np.int32))}

    packed = read(tmp_path).map_batches(tokenise).pack("ids", 4096, attention_mask=True)
    masks = [batch["attention_mask"] for batch in Loader(packed, 64, tensors=True, num_workers=0)]
    assert sum(int(mask.sum()) for mask in masks) == sizes.sum()
    assert sizes.sum() > 0.99 * sum(mask.numel() for mask in masks)


def test_pack_refuses_what_it_would_change(records, tmp_path):
    with pytest.raises(TypeError, match="lists of integers"):
        records.pack("name", 4).head()
    small = records.map_batches(lambda b: {"t": pa.array([[1]], pa.list_(pa.uint8()))})
    with pytest.raises(ValueError, match="eos=300 does not fit"):
        small.pack("t", 4, eos=300).head()


@pytest.fixture
def sources(tmp_path):
    def numbered(first, rows):
        shifted = lambda batch: {"id": batch["id"].to_numpy() + first}  # noqa: E731
        return read(write_parquet(tmp_path / str(first), [rows])).map_batches(shifted)

    return numbered(0, 900), numbered(1000, 23), numbered(2000, 200)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_holds_its_weights_and_repeats_whole_passes(sources, monkeypatch, shuffle):
    mixed, options = (
        mix(sources, [5, 3, 2]),
        {**SHUFFLED, "shuffle": shuffle, "steps_per_epoch": 24},
    )
    batches = batches_of(Loader(mixed, 50, num_workers=0, **options))
    with faked(monkeypatch, 0):
        assert batches_of(Loader(mixed, 50, num_workers=2, **options)) == batches
    assert all(Counter(i // 1000 for i in batch) == {0: 25, 1: 15, 2: 10} for batch in batches)
    for step in range(1, 25):
        small = Counter(i for i in flat(batches[:step]) if i // 1000 == 1)
        assert max(small.values()) - min(small.values()) <= 1
    large = [i for i in flat(batches) if i < 1000]
    assert len(set(large)) == 600 and (large != sorted(large)) == shuffle
    assert (batches[0] != sorted(batches[0])) == shuffle


def test_a_weight_below_one_row_a_batch_still_holds(sources):
    mixed = mix([mix(sources[:2], [1, 0]), sources[2]], [0.99, 0.01])
    rows = flat(batches_of(Loader(mixed, 4, steps_per_epoch=500, num_workers=0)))
    assert Counter(i // 1000 for i in rows) == {0: 1980, 2: 20}


@pytest.mark.parametrize("world", [1, 3])
def test_a_source_with_no_rows_is_an_error(sources, world):
    mixed = mix([sources[0], sources[1].filter(pc.field("id") < 0)], [1, 1])
    with pytest.raises(ValueError, match=r"1000/part-000\.parquet has no rows"):
        list(Loader(mixed, 4, steps_per_epoch=2, num_workers=0, rank=0, world_size=world))


def test_a_mix_checks_its_arguments_and_widens_types(sources, tmp_path):
    with pytest.raises(ValueError, match="steps_per_epoch"):
        Loader(mix(sources, [1, 1, 1]), 4)
    for weights in ([1, 1], [1, -1, 1], [0, 0, 0], [1, float("nan"), 1]):
        with pytest.raises(ValueError, match="eights"):
            mix(sources, weights)
    with pytest.raises(ValueError, match="same columns"):
        mix([sources[0], read(write_lines(tmp_path / "text", [3]))], [1, 1])
    narrow = sources[1].map_batches(lambda batch: batch, schema={"id": pa.int16()})
    (batch,) = Loader(mix([narrow, sources[0]], [1, 1]), 4, steps_per_epoch=1, num_workers=0)
    assert batch["id"].type == pa.int64() and ids_of(batch) == [1000, 1001, 0, 1]
