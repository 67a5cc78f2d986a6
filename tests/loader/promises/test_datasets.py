"""A map-style Dataset gives what DataLoader gives, and has the loader's promises too."""

import collections
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from helpers.datasets import Numbers, Samples, plain
from helpers.processes import ring_bytes
from helpers.resuming import stored
from helpers.torch_datasets import Inherited
from ringfeed import Loader, read

Pair = collections.namedtuple("Pair", "left right")
SETTING = "as imported"


def everything(index):
    rng = np.random.default_rng(index)
    return {
        "large": rng.random((3, 100, 100), np.float32),
        "strided": torch.from_numpy(rng.integers(0, 255, (250, 240, 3), np.uint8)).permute(2, 0, 1),
        "wide": torch.full((9000,), index, dtype=torch.int64),
        "half": torch.full((40_000,), index, dtype=torch.bfloat16),
        "small": Pair(rng.random(3), torch.tensor([index > 4])),
        "scalars": (index, index / 3, np.int16(index), True, f"sample {index}", b"\0"),
        "mixed": np.zeros(200_000, np.float32 if index % 2 else np.float64),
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
        Subset(Together(9), [8, 1, 1, 5]),
        Subset(Subset(range(9), [8, 1, 1, 5]), [3, 0, 2, 1]),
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
        dataset = Samples(4, lambda index, make=make: make(200_000 + index))
        with pytest.raises(RuntimeError, match="equal size"):
            list(Loader(dataset, 4, num_workers=0))


def test_augmentation_is_the_same_for_any_workers_and_differs_by_epoch_and_seed():
    def epochs(seed=0, **options):
        with Loader(Numbers(200), 16, shuffle=True, seed=seed, **options) as loader:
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
        options = {"shuffle": shuffle, "world_size": world_size, "uneven": "pad", "num_workers": 0}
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


def test_dead_workers_leave_the_batches_unchanged(tmp_path):
    def sample(index):
        if index == 77 and get_worker_info() and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index, random.random()

    make = partial(Loader, Samples(300, sample), 8, shuffle=True, seed=0, collate_fn=list)
    expected = list(make(num_workers=0))
    with make(num_workers=1) as loader:
        with pytest.warns(RuntimeWarning, match="A new one redoes"):
            found = list(loader)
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


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, partial(Subset, indices=range(2, 9))])
def test_an_exception_names_the_one_index_that_raised_it(wrap):
    dataset = wrap(Samples(9, lambda index: 1 / (index - 5)))
    with pytest.raises(ZeroDivisionError) as caught:
        list(Loader(dataset, 9, num_workers=1))
    index = 3 if isinstance(dataset, Subset) else 5
    assert any(f"at index {index}." in note for note in caught.value.__notes__)


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_in_a_sample_is_an_error_and_not_the_epochs_end(workers):
    dataset = Samples(8, lambda index: next(iter(range(index, 5))))
    with pytest.raises(RuntimeError, match="Samples raised StopIteration"):
        list(Loader(dataset, 2, num_workers=workers))


@pytest.mark.parametrize("steps", [None, 3])
def test_changes_between_epochs_arrive(steps):
    dataset, found = Samples(12, None), []
    with Loader(dataset, 2, steps_per_epoch=steps, collate_fn=list, num_workers=2) as loader:
        for epoch in range(3):
            dataset.sample = lambda index, epoch=epoch: (epoch, index)
            found += [sample for batch in loader for sample in batch]
    rows = 2 * steps if steps else 12
    assert found == [(row // rows, row % 12) for row in range(3 * rows)]


def test_edits_in_place_do_not_compound():
    rows = torch.ones(8, 2)
    with Loader(Samples(8, lambda index: rows[index].mul_(2)), 4, num_workers=2) as loader:
        assert torch.cat([*loader, *loader]).unique().tolist() == [2]
    assert rows.unique().tolist() == [1]


def test_the_scripts_settings_and_an_open_file_hold_in_the_workers(tmp_path, monkeypatch):
    def sample(index):
        with lock:
            return SETTING, torch.tensor(0.1).dtype, os.pread(file.fileno(), 1, index)

    (tmp_path / "letters").write_bytes(b"ab")
    lock = threading.Lock()
    loader = Loader(Samples(2, sample), 2, collate_fn=list, num_workers=1)
    monkeypatch.setattr(sys.modules[__name__], "SETTING", "changed")
    torch.set_default_dtype(torch.float64)
    try:
        with open(tmp_path / "letters", "rb") as file:
            (batch,) = loader
    finally:
        torch.set_default_dtype(torch.float32)
    assert batch == [("changed", torch.float64, b"a"), ("changed", torch.float64, b"b")]


class Noise(Numbers):
    def __init__(self, length):
        super().__init__(length)
        self.python, self.torch = random.Random(), torch.Generator()
        self.nested = {"numpy": [np.random.default_rng(), np.random.RandomState()]}

    def __getitem__(self, index):
        draws = [generator.random() for generator in (self.python, *self.nested["numpy"])]
        return [*draws, torch.rand((), dtype=torch.float64, generator=self.torch).item()]


def test_generators_that_it_holds_never_repeat_and_draw_the_same_for_any_workers():
    def draws(workers):
        dataset = Subset(Noise(24), range(24))
        with Loader(dataset, 4, seed=0, collate_fn=list, num_workers=workers) as loader:
            return np.ravel([*loader, *loader]).tolist()

    expected = draws(0)
    assert len(set(expected)) == 2 * 24 * 4
    assert draws(1) == draws(2) == expected


def test_get_worker_info_describes_each_worker():
    def sample(_):
        info = get_worker_info()
        return info and (os.getpid(), info.id, info.seed, info.num_workers, info.dataset is dataset)

    dataset = Samples(40, sample)
    with Loader(dataset, 1, collate_fn=list, num_workers=2) as loader:
        first, second = ({info for (info,) in loader} for _ in range(2))
    for workers in (first, second):
        assert len(workers) == len({info[0] for info in workers})
        assert len(workers) == len({info[1] for info in workers} & {0, 1})
        assert {info[3:] for info in workers} == {(2, True)}
    assert len({info[2] for info in first | second}) == len(first) + len(second)
    assert list(Loader(dataset, 40, collate_fn=set, num_workers=0)) == [{None}]


def test_valid_column_marks_the_repeats_in_dicts_and_tuples():
    def rows(sample, key):
        options = {"world_size": 2, "valid_column": "valid", "num_workers": 0}
        loaders = [Loader(Samples(5, sample), 2, rank=rank, **options) for rank in range(2)]
        batches = [batch for loader in loaders for batch in loader]
        assert sum(len(batch[0]) for batch in batches) == 6
        return sorted(torch.cat([batch[0][batch[key]] for batch in batches]).tolist())

    assert rows(lambda index: {0: index}, "valid") == list(range(5))
    assert rows(lambda index: (index,), -1) == list(range(5))


def test_multiprocessing_context_chooses_how_workers_start(monkeypatch):
    monkeypatch.setattr(os, "is_inherited", True, raising=False)
    dataset = Inherited()
    for context, expected in [(multiprocessing.get_context("fork"), True), ("spawn", False)]:
        with Loader(dataset, 1, num_workers=1, multiprocessing_context=context) as loader:
            assert [batch.item() for batch in loader] == [expected]
    with pytest.raises(ValueError, match="is for a Dataset"):
        Loader(read(pa.table({"a": [1]})), 1, multiprocessing_context="fork")


def test_two_iterators_at_once_each_give_a_whole_epoch():
    make = partial(Loader, Numbers(200), 4, shuffle=True, seed=0)
    alone = make(num_workers=0)
    with make(num_workers=1) as loader:
        first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert plain([list(first), list(second)]) == plain([list(alone), list(alone)])


@pytest.mark.parametrize("batches", [None, 1])
def test_no_worker_is_left_once_an_epoch_ends_or_is_left(batches):
    loader = Loader(Samples(64, lambda _: os.getpid()), 2, num_workers=2)
    pids = set(torch.cat(list(islice(loader, batches))).tolist())
    assert os.getpid() not in pids
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


def test_a_forked_worker_needs_no_copy_of_the_data():
    data, before = torch.arange(1 << 22), ring_bytes()
    with Loader(Samples(2, lambda _: data.data_ptr()), 1, num_workers=1) as loader:
        for address in loader:
            assert address.item() == data.data_ptr() and ring_bytes() - before < 16 << 20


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
        ("sampler", "shuffle=True.*ringfeed.DataLoader"),
        ("batch_sampler", "batch_size="),
        ("pin_memory", "device="),
        ("generator", "seed="),
        ("worker_init_fn", "seeded"),
        ("persistent_workers", "start in each epoch"),
        ("prefetch_factor", "as far ahead"),
        ("multiprocessing_context", "a context or its name"),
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


def test_a_fork_imports_no_library_that_the_program_has_not():
    script = """
        import sys, ringfeed
        new = lambda _: sorted({name.partition(".")[0] for name in set(sys.modules) - before})
        for kind in (ringfeed.Loader, ringfeed.DataLoader):
            loader = kind(range(4), 4, num_workers=1, shuffle=True, collate_fn=new)
            before = set(sys.modules)
            assert not {"pandas", "numpy"} & set(next(iter(loader))), kind
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_that_are_almost_alike_keep_their_own_form(workers):
    bits = torch.arange(6, dtype=torch.int16)
    forms = [bits, bits, bits.view(2, 3), bits.view(torch.uint16), bits.view(torch.bfloat16)]
    forms += [[bits], (bits,), {"0": bits}, {"1": bits}, {"1": ["a"]}, {"1": ["b"]}, bits[0]]
    loader = Loader(range(len(forms)), 1, num_workers=workers, collate_fn=lambda i: forms[i[0]])
    assert list(map(repr, loader)) == list(map(repr, forms))


class Fetched:
    """The samples of a list, fetched by the user's own code."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


MEMBERS = [
    lambda i: i,
    lambda i: i / 2,
    lambda i: i > 3,
    lambda i: f"sample {i}",
    lambda i: np.int16(i),
    lambda i: np.float64(i),
    lambda i: np.full(3, i, np.float32),
    lambda i: np.full((2, 3), i, np.uint8).T,
    lambda i: np.full(3, i, np.float64),
    lambda i: np.zeros(0),
    lambda i: torch.tensor(i),
    lambda i: torch.full((3,), i / 3),
    lambda i: torch.full((3,), i / 3, dtype=torch.float64),
    lambda i: torch.full((3,), i, dtype=torch.bfloat16),
    lambda i: torch.full((1,), i / 3),
    lambda i: torch.full((2, 3), i / 3).T,
]
HOLDERS = [
    lambda one, other: one,
    lambda one, other: (one,),
    lambda one, other: (one, other),
    lambda one, other: [one, other],
    lambda one, other: {"0": one, "1": other},
    lambda one, other: {"1": other, "0": one},
    lambda one, other: {0: one},
    Pair,
]


@pytest.mark.parametrize("wrap", [list, Fetched])
def test_small_samples_whose_form_changes_between_batches_collate_as_under_dataloader(wrap):
    rng, samples = random.Random(0), []
    form = [rng.choice(kinds) for kinds in (HOLDERS, MEMBERS, MEMBERS)]
    for _ in range(600):
        changed = rng.randrange(3)
        form[changed] = rng.choice(MEMBERS if changed else HOLDERS)
        for index in range(2 * rng.randint(1, 4)):
            samples.append(form[0](form[1](index), form[2](index + 1)))
    expected = list(map(repr, DataLoader(samples, 2)))
    # A task gives up sharing a block at its first change, so short Datasets try the most changes.
    for start in range(0, len(expected), 12):
        part = wrap(samples[2 * start : 2 * start + 24])
        assert list(map(repr, Loader(part, 2, num_workers=0))) == expected[start : start + 12]
    assert list(map(repr, Loader(wrap(samples), 2, num_workers=2))) == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_that_share_a_block_stay_whole_and_apart(workers):
    samples = [(torch.full((4000,), float(i)), i) for i in range(3001)]
    batches = list(Loader(Fetched(samples), 8, num_workers=workers))
    batches[100][0].zero_()
    for number, (values, labels) in enumerate(batches):
        assert labels.tolist() == list(range(8 * number, min(8 * number + 8, 3001)))
        assert torch.equal(values, labels[:, None].float().expand(-1, 4000) * (number != 100))
        assert values.untyped_storage().nbytes() == values.nbytes


def test_a_bad_index_of_a_subset_fails_its_own_batch():
    indices = [*range(700), 5000, *range(99)]
    batches = iter(Loader(Subset(TensorDataset(torch.arange(1000)), indices), 10))
    assert ids(islice(batches, 70)) == indices[:700]
    with pytest.raises(IndexError):
        next(batches)


@pytest.mark.parametrize(
    "dataset, options, has_workers",
    [
        ([(torch.zeros(3), 1)] * 10, {}, False),
        (Subset(TensorDataset(torch.zeros(20, 3)), range(10)), {}, False),
        ([(torch.zeros(3), 1)] * 10, {"num_workers": 1}, True),
        ([(torch.zeros(3), 1)] * 10, {"collate_fn": len}, True),
        (Fetched([(torch.zeros(3), 1)] * 10), {}, True),
        ([torch.zeros(100_000)] * 1000, {}, True),
        ([1] * 1_000_000, {}, True),
    ],
)
def test_only_a_few_stored_samples_do_without_workers(monkeypatch, dataset, options, has_workers):
    monkeypatch.setattr("ringfeed.workers.processes.default_workers", lambda: 1)
    with Loader(dataset, 2, **options) as loader:
        next(iter(loader))
        assert loader.stats().num_workers == has_workers
