"""A map-style Dataset gives what DataLoader gives, and has the loader's promises too."""

import collections
import os
import random
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from helpers.datasets import Numbers, Samples, plain
from helpers.processes import children
from helpers.resuming import stored
from ringfeed import Loader

Pair = collections.namedtuple("Pair", "left right")


def everything(index):
    rng = np.random.default_rng(index)
    return {
        "large": rng.random((3, 50, 50), np.float32),
        "strided": torch.from_numpy(rng.integers(0, 255, (90, 80, 3), np.uint8)).permute(2, 0, 1),
        "wide": torch.full((3000,), index, dtype=torch.int64),
        "half": torch.full((9000,), index, dtype=torch.bfloat16),
        "small": Pair(rng.random(3), torch.tensor([index > 4])),
        "scalars": (index, index / 3, np.int16(index), True, f"sample {index}", b"\0"),
        "mixed": np.zeros(20_000, np.float32 if index % 2 else np.float64),
        "nested": [{"empty": torch.zeros(0, 4)}],
    }


def ids(batches):
    return [index for batch in batches for index in batch[0].tolist()]


@pytest.mark.parametrize(("workers", "drop_last"), [(0, False), (0, True), (1, False)])
def test_unshuffled_it_gives_what_dataloader_gives(workers, drop_last):
    dataset = Samples(53, everything)
    expected = DataLoader(dataset, 10, drop_last=drop_last)
    with Loader(dataset, 10, drop_last=drop_last, num_workers=workers) as loader:
        assert (len(loader), loader.dataset) == (len(expected), dataset)
        assert plain(list(loader)) == plain(list(expected))


class Together(Numbers):
    def __getitems__(self, indices):
        return [(index, len(indices), type(index) is int) for index in indices]


@pytest.mark.parametrize(
    "dataset",
    [
        Together(7),
        TensorDataset(torch.arange(14.0).view(7, 2), torch.arange(7)),
        torch.utils.data.Subset(Together(9), [8, 1, 1, 5]),
        np.arange(21).reshape(7, 3),
        ["a", "b", "c", "d"],
        range(5),
        [],
    ],
    ids=lambda dataset: type(dataset).__name__,
)
@pytest.mark.parametrize("collate_fn", [None, default_collate, tuple])
def test_any_kind_of_dataset_and_collate_fn(dataset, collate_fn):
    expected = list(DataLoader(dataset, 3, collate_fn=collate_fn))
    assert plain(list(Loader(dataset, 3, collate_fn=collate_fn, num_workers=0))) == plain(expected)


def test_a_handler_added_to_default_collate_reaches_the_workers(monkeypatch):
    handlers = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(handlers, Path, lambda batch, *, collate_fn_map: [p.name for p in batch])
    with Loader([Path("a/b"), Path("c")], 2, num_workers=1) as loader:
        assert list(loader) == [["b", "c"]]


def test_samples_of_different_shapes_fail_as_under_dataloader():
    for make in (np.zeros, torch.zeros):
        dataset = Samples(4, lambda index, make=make: make(20_000 + index))
        with pytest.raises(RuntimeError, match="equal size"):
            list(Loader(dataset, 4, num_workers=0))


def test_augmentation_is_the_same_for_any_workers_and_differs_by_epoch_and_seed():
    def epochs(**options):
        with Loader(Numbers(200), 16, shuffle=True, **options) as loader:
            return [list(loader), list(loader)]

    first, second = epochs(num_workers=0)
    assert plain(epochs(num_workers=1)) == plain([first, second])
    other, _ = epochs(num_workers=0, seed=1)
    assert sorted(ids(first)) == sorted(ids(second)) == list(range(200))
    assert len({tuple(ids(epoch)) for epoch in (first, second, other)}) == 3
    draws = [torch.cat(batch[1:]) for epoch in (first, second, other) for batch in epoch]
    assert len(set(torch.cat(draws).tolist())) == 3 * 3 * 200


def test_the_shuffle_is_uniform_over_all_samples():
    order = np.array(ids(Loader(Samples(20_000, lambda i: (i,)), 500, shuffle=True, num_workers=0)))
    cells, _, _ = np.histogram2d(order, np.arange(len(order)), bins=10)
    assert ((cells - 200) ** 2 / 200).sum() < 140  # chi-squared on 81 degrees
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.03


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_resume_fetches_no_sample_again_and_refuses_another_length(shuffle):
    fetched = []
    dataset = Samples(300, lambda index: (fetched.append(index), Numbers(300)[index])[1])
    make = partial(Loader, dataset, 32, shuffle=shuffle, num_workers=0)
    loader = make()
    batches = iter(loader)
    for _ in range(5):
        next(batches)
    state, rest = stored(loader), list(batches)
    fetched.clear()
    (resumed := make()).load_state_dict(state)
    assert plain(list(resumed)) == plain(rest) and fetched == ids(rest)
    with pytest.raises(ValueError, match="301 samples"):
        Loader(Numbers(301), 32, shuffle=shuffle).load_state_dict(state)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2), (4, 1)])
def test_ranks_have_equal_steps_and_resize_exactly(shuffle, before, after):
    dataset = [(index,) for index in range(1001)]

    def loaders(world_size):
        options = {"shuffle": shuffle, "world_size": world_size, "num_workers": 0}
        return [Loader(dataset, 16, rank=rank, **options) for rank in range(world_size)]

    whole = [ids(loader) for loader in loaders(before)]
    assert {len(share) for share in whole} == {-(-1001 // before)}
    assert {len(loader) for loader in loaders(before)} == {-(-len(whole[0]) // 16)}
    old, new, seen = loaders(before), loaders(after), []
    for loader in old:
        batches = iter(loader)
        seen += ids(next(batches) for _ in range(5))
    states = [loader.state_dict() for loader in old]
    for loader in new:
        loader.load_state_dict(states)
    rests = [ids(loader) for loader in new]
    seen += [index for rest in rests for index in rest]
    assert len(set(map(len, rests))) == 1 and set(seen) == set(range(1001))
    assert len(seen) - 1001 == sum(loader.stats().padded for loader in new) <= 2 * after


def test_dead_workers_leave_the_batches_unchanged():
    """A worker that needs no torch starts far sooner, so this `collate_fn` stands in."""
    make = partial(Loader, range(3000), 8, shuffle=True, collate_fn=lambda s: (s, random.random()))
    expected, found = list(make(num_workers=0)), []
    with make(num_workers=1) as loader:
        with pytest.warns(RuntimeWarning, match="A new one redoes"):
            for batch in loader:
                found.append(batch)
                if len(found) == 1:
                    os.kill(children()[0], signal.SIGKILL)
        assert found == expected and loader.stats().restarts == 1


def test_a_samples_exception_arrives_as_itself_after_the_batches_before_it():
    class Reciprocals:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            return 1 / (index - 55)

    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(Loader(Reciprocals(), 10, collate_fn=list, num_workers=1))
    assert len(seen) == 5


def test_a_dataset_whose_length_has_changed_is_refused():
    loader = Loader(dataset := [1, 2, 3], 2, num_workers=0)
    dataset.append(4)
    with pytest.raises(RuntimeError, match="had 3 samples"):
        list(loader)


class Stream(IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        yield 0


@pytest.mark.parametrize(
    "given", ["data/", b"x", Path("data"), {0: 1}, pa.table({"a": [1]}), Stream(), iter([]), None]
)
def test_what_is_no_dataset_is_pointed_to_read(given):
    with pytest.raises(TypeError, match=r"ringfeed\.read\(\)"):
        Loader(given, 2)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("sampler", "Subset"),
        ("batch_sampler", "batch_size="),
        ("pin_memory", "device="),
        ("generator", "seed="),
        ("worker_init_fn", "seeded"),
        ("persistent_workers", "Leave it out"),
        ("prefetch_factor", "Leave it out"),
        ("multiprocessing_context", "Leave it out"),
        ("shufle", "unexpected keyword"),
    ],
)
def test_dataloaders_other_arguments_say_what_to_do(name, advice):
    with pytest.raises(TypeError, match=advice):
        Loader([1], 1, **{name: True})


@pytest.mark.parametrize("option", [{"tensors": True}, {"transform": len}])
def test_a_dataset_has_no_columns(option):
    with pytest.raises(ValueError, match="no columns"):
        Loader([1], 1, **option)
