"""A sampler that is defined here alone gets workers, ranks and resuming from the engine."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

from helpers.fake_pool import faked
from ringfeed import Loader, ReadError, Records, read, register
from ringfeed.engine.read import ReadTask
from ringfeed.order.samplers import AllRows, First, Sampling, Subset
from ringfeed.records.records import plan_of
from ringfeed_readers import IndexedReader

ROWS = 1000


@dataclass(frozen=True)
class EvenTwiceOddByLot:
    """Each even row twice, and then a hundred odd rows that the seed draws."""

    is_random = True

    def __len__(self):
        return ROWS + 100

    def rows_at(self, positions, seed):
        drawn = np.random.default_rng(seed).integers(0, ROWS // 2, 100) * 2 + 1
        return np.concatenate([np.arange(ROWS) // 2 * 2, drawn])[positions]


def sampled():
    plan = plan_of(read(pa.table({"id": range(ROWS)})))
    return Records(plan.after(lambda source: source.with_sampler(EvenTwiceOddByLot())))


def ids(batches):
    return [row for batch in batches for row in batch["id"].to_pylist()]


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_a_new_sampler_decides_each_epochs_rows_on_all_ranks(shuffle):
    loaders = [
        Loader(sampled(), 32, shuffle=shuffle, num_workers=rank, rank=rank, world_size=2)
        for rank in range(2)
    ]
    assert [len(loader) for loader in loaders] == [18, 18]
    epochs = [Counter(row for loader in loaders for row in ids(loader)) for _ in range(2)]
    for counts in epochs:
        assert [counts[row] for row in range(0, ROWS, 2)] == [2] * (ROWS // 2)
        assert sum(counts[row] for row in range(1, ROWS, 2)) == 100
    assert epochs[0] != epochs[1]


def test_a_new_sampler_resumes():
    first, second = (Loader(sampled(), 32, shuffle="global", num_workers=0) for _ in range(2))
    batches = iter(first)
    assert len(ids(islice(batches, 7))) == 7 * 32
    second.load_state_dict(first.state_dict())
    assert ids(second) == ids(batches)


@pytest.mark.parametrize("seed", range(5))
def test_subsets_of_subsets_give_the_rows_that_masks_do(seed):
    random = np.random.default_rng(seed)
    sampler, rows = AllRows(300), np.arange(300)
    for lists_kept in (False, True, False):
        mask = random.random(len(rows)) < 0.7
        sampler = Subset(sampler, np.flatnonzero(mask == lists_kept), lists_kept=lists_kept)
        rows = rows[mask]
    sampler, rows = First(sampler, 50), rows[:50]
    positions = np.arange(len(sampler))
    assert Sampling(seed, False).rows_at(sampler, positions).tolist() == rows.tolist()
    shuffled = Sampling(seed, True).rows_at(sampler, positions).tolist()
    assert sorted(shuffled) == rows.tolist() != shuffled


@pytest.mark.parametrize(
    ("options", "has_read_tasks"),
    [({}, False), ({"shuffle": "global"}, False), ({"bucket_by": "id"}, True)],
)
def test_an_indexed_source_has_read_tasks_only_for_windows(monkeypatch, options, has_read_tasks):
    with faked(monkeypatch, 0) as rig:
        loader = Loader(read(pa.table({"id": range(ROWS)})), 32, num_workers=2, **options)
        assert sorted(ids(loader)) == list(range(ROWS))
        assert any(isinstance(task, ReadTask) for task in rig.pool.finished) == has_read_tasks


class Numbers(IndexedReader):
    def __init__(self, source, fails_at=-1, drops=-1):
        super().__init__(source)
        self.fails_at, self.drops = fails_at, drops

    def schema(self):
        return pa.schema({"id": pa.int64()})

    def __len__(self):
        return ROWS

    def take(self, indices):
        if self.fails_at in indices:
            raise ReadError("numbers", "a row is bad")
        return pa.record_batch({"id": indices[indices != self.drops]})


def numbers(tmp_path, **options):
    register("numbers")(Numbers)
    (tmp_path / "numbers").write_bytes(bytes(8 * ROWS))
    return read(tmp_path / "numbers", "numbers", **options)


@pytest.mark.parametrize("seed", range(4))
def test_a_bad_row_fails_its_own_batch_however_batches_are_grouped(tmp_path, monkeypatch, seed):
    delivered = []
    with faked(monkeypatch, seed), pytest.raises(ReadError, match="a row is bad"):
        for batch in Loader(numbers(tmp_path, fails_at=777), 10, num_workers=2):
            delivered += ids([batch])
    assert delivered == list(range(770))


def test_a_reader_that_drops_a_row_in_silence_is_an_error(tmp_path):
    with pytest.raises(ReadError, match="gave 9 rows for 10 indices"):
        list(Loader(numbers(tmp_path, drops=500), 10, num_workers=0))
