"""The scheduler against a pool that finishes tasks in random order, and loses some."""

import random
from itertools import islice

import pyarrow.compute as pc
import pytest
from fsspec.implementations.local import LocalFileSystem

from helpers.fake_pool import faked
from helpers.writers import (
    WRITERS,
    batches_of,
    flat,
    ids_of,
    write_gzip,
    write_lines,
    write_parquet,
)
from ringfeed import Loader, mix, read
from ringfeed.engine.collate import CollateTask
from ringfeed.engine.read import ReadTask
from ringfeed.engine.timing import TaskSizer


def draw_loader(r, folder):
    sizes = [r.choice([0, 1, r.randrange(40), r.randrange(900)]) for _ in range(r.randrange(1, 7))]
    sizes.append(r.randrange(1, 300))
    records = read(r.choice(WRITERS)(folder, sizes))
    if r.random() < 0.3:
        records = records.map_batches(lambda batch: batch)
    options = {
        "batch_size": r.choice([size for size in (1, 7, 31, 64, 500) if sum(sizes) < 60 * size]),
        "shuffle": r.random() < 0.6,
        "shuffle_buffer_bytes": r.choice([1, 3000, 1 << 20]),
        "seed": r.randrange(100),
    }
    return records, options, sum(sizes)


def train(loader, rig, r):
    """An epoch's batches and the state after each, with steps of random lengths."""
    seen = []
    for batch in loader:
        seen.append((ids_of(batch), loader.state_dict()))
        if rig:
            rig.step(r.choice([0, 0, 1, 5, None]))
    return seen


@pytest.mark.parametrize("seed", range(40))
def test_timing_and_deaths_change_no_batch_and_no_state(tmp_path, monkeypatch, seed):
    r = random.Random(seed)
    records, options, rows = draw_loader(r, tmp_path)
    alone = Loader(records, num_workers=0, **options)
    expected = [train(alone, None, r) for _ in range(3)]
    with faked(monkeypatch, seed, deaths=r.choice([0, 0.2])) as rig:
        loader = Loader(records, num_workers=r.randrange(1, 6), **options)
        found = [train(loader, rig, r) for _ in range(3)]
    for epoch in found:
        assert sorted(flat(ids for ids, _ in epoch)) == list(range(rows))
    assert found == expected


class Store(LocalFileSystem):
    """A folder that is read as a store is."""

    protocol, cachable = "distant", False


@pytest.mark.parametrize("seed", range(12))
def test_a_stores_splits_are_begun_once_and_early_and_give_a_disks_rows(
    tmp_path, monkeypatch, seed
):
    r = random.Random(seed)
    paths = r.choice([write_gzip, write_parquet])(tmp_path, [r.randrange(400) for _ in range(40)])
    options = {"batch_size": 64, "shuffle": "window" if seed % 2 else False, "seed": seed}
    expected = train(Loader(read(paths), num_workers=0, **options), None, r)
    with faked(monkeypatch, seed, deaths=0.2 * (seed % 3 == 0)) as rig:
        loader = Loader(read(paths, filesystem=Store()), num_workers=r.randrange(1, 4), **options)
        found = train(loader, rig, r)
    assert [ids for ids, _ in found] == [ids for ids, _ in expected]
    tasks = [task for task in rig.pool.finished if isinstance(task, ReadTask)]
    begun = [(request.number, request.first) for task in tasks for request in task.upcoming]
    assert len(set(begun)) == len(begun) > 10 and not any(first for _, first in begun)
    loader.close()


@pytest.mark.parametrize("seed", range(16))
def test_ranks_get_equal_steps_whatever_the_timing(tmp_path, monkeypatch, seed):
    r = random.Random(seed)
    records, options, _ = draw_loader(r, tmp_path)
    options |= {"world_size": 3, "uneven": ("pad", "drop")[seed % 2], "drop_last": seed % 3 == 0}
    steps = []
    for rank in range(3):
        alone = Loader(records, num_workers=0, rank=rank, **options)
        expected = [train(alone, None, r) for _ in range(3)]
        with faked(monkeypatch, seed, deaths=0.1) as rig:
            loader = Loader(records, num_workers=2, rank=rank, **options)
            assert [train(loader, rig, r) for _ in range(3)] == expected
        for name in ("padded", "dropped"):
            assert getattr(loader.stats(), name) == getattr(alone.stats(), name)
        steps.append([len(epoch) for epoch in expected])
    assert steps[0] == steps[1] == steps[2]


@pytest.mark.parametrize("seed", range(4))
def test_a_mix_is_the_same_whatever_the_timing(tmp_path, monkeypatch, seed):
    first = read(write_parquet(tmp_path / "a", [300, 50]))
    second = read(write_parquet(tmp_path / "b", [900])).filter(pc.field("id") >= 400)
    records, r = mix([first, second], [1, 3]), random.Random(seed)
    options = {"shuffle": seed % 2, "shuffle_buffer_bytes": 6000, "steps_per_epoch": 30}
    alone = Loader(records, 32, num_workers=0, **options)
    expected = [train(alone, None, r) for _ in range(2)]
    with faked(monkeypatch, seed, deaths=0.1) as rig:
        loader = Loader(records, 32, num_workers=3, **options)
        assert [train(loader, rig, r) for _ in range(2)] == expected
    assert rig.pool.lost


@pytest.mark.parametrize("seed", range(8))
def test_out_of_order_batches_hold_every_row_and_end_on_the_short_one(tmp_path, monkeypatch, seed):
    records = read(write_gzip(tmp_path, [700, 30, 900, 1]))
    with faked(monkeypatch, seed, deaths=0.1):
        batches = batches_of(Loader(records, 50, shuffle=seed % 2, num_workers=3, in_order=False))
    assert sorted(flat(batches)) == list(range(1631))
    assert [len(batch) for batch in batches] == [50] * 32 + [31]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_loop_with_long_steps_waits_only_for_its_first_batch(
    tmp_path, monkeypatch, shuffle, world_size
):
    records = read(write_parquet(tmp_path, [900, 400, 700]))
    options = {"shuffle": shuffle, "shuffle_buffer_bytes": 12_000, "world_size": world_size}
    with faked(monkeypatch, 0) as rig:
        loader, waits = Loader(records, 64, num_workers=2, rank=0, **options), []
        for _ in range(3):
            for _ in loader:
                waits.append(rig.pool.waits)
                rig.step()
    assert len(waits) > 45
    assert waits[0] > 0
    assert rig.pool.waits == waits[0]


@pytest.mark.parametrize("away, is_step", [(0.1, True), (0.005, False), (0, False)])
def test_as_many_batches_are_prepared_as_a_step_takes_at_once(tmp_path, monkeypatch, away, is_step):
    now = 0
    monkeypatch.setattr("ringfeed.engine.timing.perf_counter", lambda: now)
    monkeypatch.setattr("ringfeed.engine.timing._MAX_UNITS", 1)  # as when batches are slow
    records = read(write_parquet(tmp_path, [2000]))
    with faked(monkeypatch, 0) as rig:
        batches = iter(Loader(records, 10, shuffle=True, num_workers=1))
        waits = set()
        for turn in range(1, 4):
            assert len(list(islice(batches, 16))) == 16
            waits.add(rig.pool.waits)
            now += away
            rig.step()
            ahead = sum(isinstance(task, CollateTask) for task in rig.pool.finished) - 16 * turn
            assert ahead == (16 if is_step else 4)
    assert (len(waits) == 1) == is_step  # only the first step waits


@pytest.mark.parametrize("last", [3, 30_000])
def test_quick_small_files_keep_every_worker_reading(tmp_path, monkeypatch, last):
    monkeypatch.setattr("ringfeed.order.rules.MIN_CHUNK_BYTES", 4 << 20)  # as for large data
    monkeypatch.setattr(TaskSizer, "record", lambda sizer, *_: setattr(sizer, "units", 1024))
    records = read(write_lines(tmp_path, [3] * 600 + [last], width=200))
    with faked(monkeypatch, 0) as rig:
        batches = iter(Loader(records, 500, num_workers=4))
        next(batches)
        assert sum(bool(worker.assigned) for worker in rig.pool.workers) == 4


def test_an_idle_loop_has_only_a_few_batches_prepared(tmp_path, monkeypatch):
    monkeypatch.setattr("ringfeed.engine.timing._MAX_UNITS", 1)
    records = read(write_parquet(tmp_path, [2000]))
    with faked(monkeypatch, 0) as rig:
        next(batches := iter(Loader(records, 10, shuffle=True, num_workers=2)))
        rig.step()
        assert 5 <= sum(isinstance(task, CollateTask) for task in rig.pool.finished) <= 7
        assert len(list(batches)) == 199
