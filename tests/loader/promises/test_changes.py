"""`load_state_dict(strict=False)`, and a mix's figures by source."""

import random
from itertools import islice

import pyarrow as pa
import pytest

from helpers.resuming import stopped, stored
from helpers.sequences import in_whole_passes, write_sequences
from helpers.writers import batches_of, flat
from ringfeed import Loader, mix, read

SIZES = {"a": 300, "b": 500, "c": 200}
FIRST = {"a": 0, "b": 1000, "c": 2000}


@pytest.fixture
def sources(tmp_path):
    return {n: read(write_sequences(tmp_path / n, [SIZES[n]], FIRST[n])) for n in SIZES}


def loader_of(sources, weights, size=16, steps=20, **options):
    records = mix([sources[name] for name in weights], list(weights.values()))
    options = {"shuffle": True, "shuffle_buffer_bytes": 20_000, "num_workers": 0} | options
    return Loader(records, size, steps_per_epoch=steps, **options)


def rows_of(name, rows):
    return [row for row in rows if 0 <= row - FIRST[name] < SIZES[name]]


def is_whole_passes(name, batches):
    return in_whole_passes(batches, range(FIRST[name], FIRST[name] + SIZES[name]))


@pytest.mark.parametrize("seed", range(6))
def test_each_source_goes_on_from_its_place_through_any_changes(sources, seed):
    r = random.Random(seed)
    options = [{}, {"bucket_by": "tokens"}, {"bucket_by": "tokens", "max_tokens": 500}][seed % 3]
    options |= {"shuffle": r.random() < 0.7}
    kept, other, late = r.sample(list(SIZES), 3)
    delivered, state = [], None
    for names in ([kept, other], [late, other, kept], [kept, late], [kept]):
        weights, size = {name: r.choice([1, 2, 5]) for name in names}, r.choice([5, 16, 40])
        loader = loader_of(sources, weights, size, r.choice([200, 300]), **options)
        if state:
            loader.load_state_dict(state, strict=False)
        batches = batches_of(islice(loader, r.randrange(1, 30)))
        assert max(map(len, batches)) <= size
        delivered, state = delivered + batches, stored(loader)
        again = loader_of(sources, weights, size, len(loader), **options)
        again.load_state_dict(state)
        loader.load_state_dict(state)
        assert batches_of(islice(again, 3)) == batches_of(islice(loader, 3))
    again.load_state_dict(state)
    delivered += batches_of(islice(again, 110))
    assert all(is_whole_passes(name, delivered) for name in SIZES)
    assert len(set(rows_of(kept, flat(delivered)))) == SIZES[kept]


def test_new_weights_hold_at_once_and_a_source_is_known_whatever_types_the_mix_has(sources):
    def widen(batch):
        return batch.cast(batch.schema.set(1, pa.field("tokens", pa.list_(pa.int64()))))

    sources["c"] = sources["c"].map_batches(widen)
    before, state, _ = stopped(loader_of(sources, {"a": 1, "b": 1}), 7)
    loader = loader_of(sources, {"c": 1, "a": 2, "b": 5})
    loader.load_state_dict(state, strict=False)
    after = batches_of(loader)
    assert len(after) == 13 and [len(rows_of(name, after[0])) for name in "cab"] == [2, 4, 10]
    assert len(set(flat(before + after))) == 320


def test_a_run_over_one_source_goes_on_as_a_mix_on_other_ranks(sources):
    options = {"shuffle": True, "shuffle_buffer_bytes": 20_000, "num_workers": 0, "uneven": "allow"}
    batches, states = [], []
    for rank in range(2):
        before, state, _ = stopped(Loader(sources["b"], 10, rank=rank, world_size=2, **options), 9)
        batches, states = batches + before, [*states, state]
    loader = loader_of(sources, {"a": 1, "b": 1}, steps=100, uneven="allow")
    loader.load_state_dict(states, strict=False)
    batches += batches_of(loader)
    assert len(flat(batches)) == 180 + 1600
    assert is_whole_passes("a", batches) and is_whole_passes("b", batches)


@pytest.mark.parametrize("options", [{}, {"bucket_by": "tokens", "max_tokens": 600}])
def test_an_epoch_goes_on_with_another_batch_size(sources, options):
    options = options | {"shuffle": True, "num_workers": 0}
    _, state, after = stopped(Loader(sources["b"], 16, **options), 5)
    loader = Loader(sources["b"], 7, **options)
    loader.load_state_dict(state, strict=False)
    rest = batches_of(loader)
    assert flat(rest) == flat(after) and max(map(len, rest)) == 7


def test_a_source_that_replaces_another_is_warned_of(sources):
    state = stopped(loader_of(sources, {"a": 1, "b": 1}), 3)[1]
    with pytest.warns(UserWarning, match=r"1 of the state's sources are gone.*c/000"):
        loader_of(sources, {"a": 1, "c": 1}).load_state_dict(state, strict=False)


def test_other_changes_are_refused_and_weights_are_shown_as_given(sources):
    state = stopped(loader_of(sources, {"a": 0.7, "b": 0.3}), 3)[1]
    with pytest.raises(ValueError, match=r"is \[3, 1\] now, but \[0.7, 0.3\] in.*strict=False"):
        loader_of(sources, {"a": 3, "b": 1}).load_state_dict(state)
    with pytest.raises(ValueError, match="seed is 1 now"):
        loader_of(sources, {"a": 3, "b": 1}, seed=1).load_state_dict(state, strict=False)
    options = {"shuffle": True, "shuffle_buffer_bytes": 20_000}
    with pytest.raises(ValueError, match="Keep a steps_per_epoch"):
        Loader(sources["a"], 16, **options).load_state_dict(state, strict=False)
    with pytest.raises(ValueError, match="other data"):
        Loader(sources["b"], 8).load_state_dict(stored(Loader(sources["a"], 8)), strict=False)


def test_stats_have_each_sources_delivered_rows_and_passes(sources):
    loader = loader_of(sources, {"c": 3, "b": 0, "a": 1}, steps=100)
    rows = flat(batches_of(islice(loader, 40)))
    stats = loader.stats()
    assert (
        stats.source_rows == (len(rows_of("c", rows)), 0, len(rows_of("a", rows))) == (480, 0, 160)
    )
    assert stats.source_passes == (3, 0, 1)
    assert stats.as_dict("x/")["x/source_2_rows"] == 160 and "480 (pass 3)" in repr(stats)
    alone = Loader(sources["c"], 64, num_workers=0)
    list(alone), list(alone)
    assert (alone.stats().source_rows, alone.stats().source_passes) == ((400,), (2,))
