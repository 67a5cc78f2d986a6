"""`bucket_by` and `max_tokens`: little padding, with every promise intact."""

import random
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from helpers.fake_pool import faked
from helpers.resuming import resumed, stored, unbroken
from helpers.sequences import in_whole_passes, length_of, write_sequences
from helpers.writers import batches_of, flat, ids_of
from ringfeed import Loader, Pad, mix, read

BUCKETS = {"bucket_by": "tokens", "num_workers": 0}


def padding(batches, lengths):
    slots = sum(len(batch) * max(map(lengths, batch)) for batch in batches)
    return 1 - sum(map(lengths, flat(batches))) / slots


def draw(r, folder):
    sizes = [r.choice([0, 1, r.randrange(300)]) for _ in range(r.randrange(4))] + [
        r.randrange(1, 400)
    ]
    records, rows = read(write_sequences(folder, sizes)), list(range(sum(sizes)))
    if r.random() < 0.4:
        records = records.filter(pc.bit_wise_and(pc.field("id"), 3) != 1)
        rows = [row for row in rows if row % 4 != 1]
    options = BUCKETS | {
        "max_tokens": r.choice([None, 100, 700]),
        "shuffle": r.random() < 0.7,
        "shuffle_buffer_bytes": r.choice([4000, 30_000, 1 << 20]),
        "seed": r.randrange(100),
    }
    return records, r.choice([7, 32]), options, rows


@pytest.mark.parametrize(("rows", "most"), [(25_000, 0.03), (2000, 0.05)])
def test_chats_are_barely_padded_in_no_order_of_length_and_among_new_neighbours(
    tmp_path, rows, most
):
    lengths = np.random.default_rng(0).lognormal(np.log(300), 0.8, rows).astype(int).clip(8, 4096)
    pq.write_table(pa.table({"id": np.arange(rows), "length": lengths}), tmp_path / "a.parquet")
    options = {"bucket_by": "length", "max_tokens": 16_384, "num_workers": 0}
    loader = Loader(read(tmp_path), 256, shuffle=True, **options)
    first, second = batches_of(loader), batches_of(loader)
    assert sorted(flat(first)) == list(range(rows))
    assert padding(first, lengths.__getitem__) < most
    longest = np.array([lengths[batch].max() for batch in first])
    assert 0.85 < np.mean(longest * [len(batch) for batch in first]) / 16_384 <= 1
    assert abs(np.corrcoef(np.arange(len(first)), np.log(longest))[0, 1]) < 3 / len(first) ** 0.5
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 10


@pytest.mark.parametrize("seed", range(8))
def test_batches_fit_and_are_the_same_for_any_timing_and_after_any_resume(
    tmp_path, monkeypatch, seed
):
    r = random.Random(seed)
    records, size, options, rows = draw(r, tmp_path)
    batches, states = unbroken(Loader(records, size, **options))
    assert sorted(flat(batches)) == rows
    if budget := options["max_tokens"]:
        assert all(len(b) <= size and len(b) * max(map(length_of, b)) <= budget for b in batches)
    else:
        assert {len(batch) for batch in batches[:-1]} <= {size}
    with faked(monkeypatch, seed, deaths=0.1):
        assert unbroken(Loader(records, size, **options | {"num_workers": 3})) == (batches, states)
    for step in r.sample(range(len(states)), min(len(states), 3)):
        assert batches_of(resumed(records, states[step], size, **options)) == batches[step:]


@pytest.mark.parametrize("seed", range(8))
def test_ranks_take_equal_steps_and_resize_exactly(tmp_path, seed):
    r = random.Random(seed)
    records, size, options, rows = draw(r, tmp_path)
    before, after = r.sample([1, 2, 3], 2)

    def loaders(world):
        marked = options | {"world_size": world, "valid_column": "valid"}
        return [Loader(records, size, rank=rank, **marked) for rank in range(world)]

    def own(batches):
        return flat(ids_of(batch.filter(batch["valid"])) for batch in batches)

    epochs = [list(loader) for loader in loaders(before)]
    assert len(set(map(len, epochs))) == 1 and sorted(own(flat(epochs))) == rows
    steps, seen, states = r.randrange(len(epochs[0]) + 1), [], []
    for loader in loaders(before):
        seen += own(islice(loader, steps))
        states.append(stored(loader))
    rests = []
    for loader in loaders(after):
        loader.load_state_dict(states)
        rests.append(list(loader))
    assert len(set(map(len, rests))) == 1 and sorted(seen + own(flat(rests))) == rows


def test_ranks_that_drop_take_the_fewest_steps_and_count_the_rest(tmp_path):
    records = read(write_sequences(tmp_path, [500, 200]))
    options = BUCKETS | {"max_tokens": 300, "world_size": 3, "shuffle": True}
    own = [len(list(Loader(records, 32, rank=r, uneven="allow", **options))) for r in range(3)]
    loaders = [Loader(records, 32, rank=r, uneven="drop", **options) for r in range(3)]
    epochs = [batches_of(loader) for loader in loaders]
    assert [len(epoch) for epoch in epochs] == [min(own)] * 3 != own
    assert len(set(flat(flat(epochs)))) + sum(one.stats().dropped for one in loaders) == 700


def test_fixed_batches_stay_in_buckets_across_windows_and_have_a_length(tmp_path):
    records = read(write_sequences(tmp_path, [3001]))
    loader = Loader(records, 8, shuffle=True, shuffle_buffer_bytes=100_000, **BUCKETS)
    assert records.count() == 3001 and len(loader) == len(batches := batches_of(loader)) == 376
    assert padding(batches, length_of) < 0.05


def test_unshuffled_every_epoch_is_the_same_and_workers_pad_the_right_tokens(tmp_path):
    records, tensors = (
        read(write_sequences(tmp_path, [600])),
        {"x": Pad("tokens", fill=-1), "id": "id"},
    )
    options = {"bucket_by": "seconds", "max_tokens": 50}
    expected = batches_of(Loader(records, 64, num_workers=0, **options))
    with Loader(records, 64, tensors=tensors, num_workers=1, **options) as loader:
        first, second = list(loader), list(loader)
    assert [b["id"].tolist() for b in first] == [b["id"].tolist() for b in second] == expected
    for batch in first:
        assert batch["x"].numel() <= 400
        for row, tokens in zip(batch["id"].tolist(), batch["x"], strict=True):
            assert tokens[tokens >= 0].tolist() == [row] * length_of(row)


@pytest.mark.parametrize("max_tokens", [None, 400])
def test_a_mix_keeps_its_weights_by_rows(tmp_path, max_tokens):
    short = read(write_sequences(tmp_path / "a", [300], lengths=lambda row: 1 + row % 9))
    both = mix([short, read(write_sequences(tmp_path / "b", [900], first=300))], [1, 3])
    options = BUCKETS | {"max_tokens": max_tokens, "shuffle": True, "steps_per_epoch": 200}
    batches = batches_of(Loader(both, 16, **options))
    rows = np.array(flat(batches))
    assert np.mean(rows < 300) == pytest.approx(0.25, abs=0.01)
    assert set(rows) == set(range(1200))
    assert all(in_whole_passes(batches, ids) for ids in (range(300), range(300, 1200)))


def test_an_indexed_source_is_bucketed_after_its_permutation(tmp_path):
    for row in range(90):
        (tmp_path / f"{row}.wav").write_bytes(bytes(length_of(row)))

    def measure(batch):
        ids = [int(path.split(".")[0]) for path in batch["path"].to_pylist()]
        return {"id": ids, "tokens": pc.binary_length(batch["bytes"])}

    records, options = read(tmp_path).map_batches(measure), BUCKETS | {"max_tokens": 200}
    batches = batches_of(Loader(records, 8, shuffle=True, **options))
    assert sorted(flat(batches)) == list(range(90))
    assert padding(batches, length_of) < 0.1


def test_a_budget_of_seconds_may_be_a_float():
    seconds = np.random.default_rng(0).uniform(0.05, 0.7, 300)
    records = read(pa.table({"id": range(300), "seconds": seconds}))
    options = {"bucket_by": "seconds", "max_tokens": np.float32(2.5), "num_workers": 0}
    batches, states = unbroken(Loader(records, 64, **options))
    assert sorted(flat(batches)) == list(range(300))
    assert 2.4 < max(len(batch) * seconds[batch].max() for batch in batches) <= 2.5
    assert batches_of(resumed(records, states[3], 64, **options)) == batches[3:]
    for bad in (0, -0.5, float("nan"), float("inf"), "2", True):
        with pytest.raises((TypeError, ValueError), match="max_tokens must be"):
            Loader(records, 64, bucket_by="seconds", max_tokens=bad)


def test_null_and_empty_lists_are_rows_of_no_length(tmp_path):
    table = pa.table({"id": range(5), "tokens": [None, [], [1, 2], None, [3, 4]]})
    pq.write_table(table, tmp_path / "a.parquet")
    batches = batches_of(Loader(read(tmp_path), 8, max_tokens=2, **BUCKETS))
    assert sorted(map(sorted, batches)) == [[0, 1, 3], [2], [4]]


def test_what_cannot_be_bucketed_is_refused_with_its_cause(tmp_path):
    records = read(write_sequences(tmp_path, [200]))
    with pytest.raises(ValueError, match=r"000\.parquet.*over max_tokens=50"):
        list(Loader(records, 8, max_tokens=50, **BUCKETS))
    with pytest.raises(ValueError, match="needs bucket_by"):
        Loader(records, 8, max_tokens=50)
    with pytest.raises(ValueError, match='no column "ids"'):
        Loader(records, 8, bucket_by="ids")
    with pytest.raises(TypeError, match="lists or numbers"):
        Loader(records.map_batches(lambda batch: {"tokens": ["a"]}), 8, **BUCKETS)
    with pytest.raises(ValueError, match="null, negative"):
        list(Loader(records.map_batches(lambda batch: {"tokens": [1, None]}), 8, **BUCKETS))
    with pytest.raises(ValueError, match="Dataset has no columns"):
        Loader([1, 2], 8, **BUCKETS)
    with pytest.raises(TypeError, match="steps_per_epoch"):
        len(Loader(records, 8, max_tokens=100, **BUCKETS))
    with pytest.raises(ValueError, match="max_tokens is 200 now, but 100"):
        state = stored(Loader(records, 8, max_tokens=100, **BUCKETS))
        resumed(records, state, 8, max_tokens=200, **BUCKETS)
