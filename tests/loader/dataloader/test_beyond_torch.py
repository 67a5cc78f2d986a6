"""What a DataLoader adds to torch's: recovery, resuming, a device and stats."""

import gc
import json
import multiprocessing
import random
import time
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data

from helpers import torch_datasets as own
from ringfeed import DataLoader, WorkerError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def rows(batches):
    return [row for batch in batches for row in torch.as_tensor(batch).reshape(-1).tolist()]


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


class NumpyShuffled:
    def __iter__(self):
        return iter(np.random.permutation(23).tolist())


def distributed(dataset):
    sampler = data.DistributedSampler(dataset, 1, 0)
    sampler.set_epoch(random.randrange(1000))
    return {"sampler": sampler}


ORDERS = {
    "in order": lambda dataset: {},
    "shuffled": lambda dataset: {"shuffle": True},
    "own generator": lambda _: {
        "shuffle": True,
        "generator": torch.Generator().manual_seed(random.randrange(1000)),
    },
    "numpy": lambda dataset: {"sampler": NumpyShuffled()},
    "distributed": distributed,
    "stateful": lambda dataset: {"sampler": own.StatefulSampler(23)},
}


@pytest.mark.parametrize("workers", [(0, 0), (2, 0), (1, 2)])
@pytest.mark.parametrize("order", ORDERS)
def test_a_resume_gives_the_remaining_samples_and_fetches_no_other(order, workers):
    for steps in (0, 3, 6):
        seed_all(steps)
        first = DataLoader(range(23), 4, num_workers=workers[0], **ORDERS[order](range(23)))
        assert len(rows(first)) == 23
        batches = iter(first)
        torch.rand(3)
        delivered = rows(islice(batches, steps))
        state, rest = json.loads(json.dumps(first.state_dict())), rows(batches)

        seed_all(99)
        dataset = own.Counted(23)
        second = DataLoader(dataset, 4, num_workers=workers[1], **ORDERS[order](dataset))
        second.load_state_dict(state)
        resumed = rows(second)
        assert sorted(delivered + resumed) == list(range(23))
        assert dataset.fetched.nonzero().flatten().tolist() == sorted(resumed)
        # With no workers, nothing has been drawn before the first batch.
        assert resumed == rest or not (steps or workers[0])
        assert len(rows(second)) == 23


@pytest.mark.parametrize("persistent", [False, True])
def test_a_state_between_epochs_goes_on_with_the_loaders_generator(persistent):
    def loader(seed):
        generator = torch.Generator().manual_seed(seed)
        options = {"num_workers": 1, "persistent_workers": persistent}
        return DataLoader(range(20), 4, shuffle=True, generator=generator, **options)

    first, second = loader(1), loader(2)
    rows(first)
    second.load_state_dict(first.state_dict())
    assert [rows(second), rows(second)] == [rows(first), rows(first)]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("kind", [own.Stream, own.StatefulStream])
def test_an_iterable_dataset_resumes_after_any_batch_and_again(kind, workers):
    seed_all(0)
    first = DataLoader(kind(20), 3, num_workers=workers)
    saved = [(rows([batch]), first.state_dict()) for batch in first]
    for steps, (_, state) in enumerate(saved, 1):
        seed_all(steps)
        second, third = (DataLoader(kind(20), 3, num_workers=workers) for _ in range(2))
        second.load_state_dict(json.loads(json.dumps(state)))
        resumed = rows(islice(second, 1))
        if resumed:
            third.load_state_dict(second.state_dict())
            resumed += rows(third)
        assert resumed == [row for batch, _ in saved[steps:] for row in batch]


def test_a_dataset_with_a_state_is_not_replayed():
    first = DataLoader(own.StatefulStream(20), 3, num_workers=2)
    delivered, made = rows(islice(first, 3)), torch.zeros(20).share_memory_()
    second = DataLoader(own.StatefulStream(20, made), 3, num_workers=2)
    second.load_state_dict(first.state_dict())
    assert sorted(rows(second)) == made.nonzero().flatten().tolist()
    assert not made[delivered].any()


class WaitsForOthers(own.Counted):
    def __getitem__(self, index):
        while index == 0 and not self.fetched[-1]:
            time.sleep(0.001)
        return super().__getitem__(index)


@pytest.mark.skipif(not hasattr(data.DataLoader([]), "in_order"), reason="torch has no in_order")
def test_batches_that_came_out_of_order_are_not_repeated():
    dataset = WaitsForOthers(30)
    first = DataLoader(dataset, 2, num_workers=2, in_order=False)
    batches = iter(first)
    delivered = rows(islice(batches, 4))
    state = first.state_dict()
    dataset.fetched[-1] = 1
    assert 0 not in delivered
    second = DataLoader(range(30), 2, num_workers=2, in_order=False)
    second.load_state_dict(state)
    assert sorted(delivered + rows(second)) == list(range(30))


def test_a_resume_that_cannot_be_exact_is_an_error():
    first = DataLoader(range(20), 4, shuffle=True)
    rows(islice(first, 2))
    second = DataLoader(range(21), 4, shuffle=True)
    second.load_state_dict(first.state_dict())
    with pytest.raises(RuntimeError, match="doesn't give the order"):
        iter(second)
    with pytest.raises(ValueError, match="not a state"):
        second.load_state_dict({"epoch": 1})


def test_state_dict_never_raises_and_its_load_says_why():
    class Broken(own.StatefulSampler):
        def state_dict(self):
            raise OSError("no room")

    loader = DataLoader(range(23), 4, sampler=Broken(23))
    assert len(rows(islice(loader, 2))) == 8
    with pytest.raises(ValueError, match="no room"):
        loader.load_state_dict(loader.state_dict())


def test_a_killed_worker_loses_no_sample_and_repeats_no_draw():
    loader = DataLoader(own.Dying(40, 22, deaths=2), 4, num_workers=2)
    with pytest.warns(RuntimeWarning, match="killed by SIGKILL in the Dataset .* batch 5"):
        indices, draws = zip(*loader, strict=True)
    assert rows(indices) == list(range(40))
    assert len(set(rows(draws))) == 40
    assert loader.stats().restarts == 2


@pytest.mark.filterwarnings("ignore:Worker")
def test_a_worker_that_keeps_dying_is_an_error_and_leaves_nothing():
    batches = iter(DataLoader(own.Dying(40, 22, deaths=99), 4, num_workers=2))
    workers = batches._workers
    with pytest.raises(WorkerError, match=r"worker \(pid \d+\) is killed by signal: .* died too"):
        list(batches)
    assert not {*workers} & {*multiprocessing.active_children()}
    with pytest.raises(RuntimeError, match="Call iter"):
        next(batches)


def test_an_iterable_datasets_dead_worker_is_an_error():
    class DyingStream(data.IterableDataset):
        def __iter__(self):
            return (own.Dying(9, 5, deaths=1)[index] for index in range(9))

    with pytest.raises(WorkerError, match="can't be replaced"):
        list(DataLoader(DyingStream(), 2, num_workers=1, multiprocessing_context="fork"))


class Odd(Exception):
    def __init__(self, number, word):
        super().__init__(f"{number} is {word}")
        self.number = number


class Failing(own.Counted):
    def __getitem__(self, index):
        if index == 5:
            raise Odd(index, "bad")
        return index


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_arrives_as_itself_with_its_index_and_the_epoch_goes_on(workers):
    batches = iter(DataLoader(Failing(12), 4, num_workers=workers))
    assert rows([next(batches)]) == [0, 1, 2, 3]
    with pytest.raises(Odd, match="5 is bad") as caught:
        next(batches)
    assert caught.value.number == 5
    assert "Failing at index 5" in caught.value.__notes__[0]
    assert rows(batches) == [8, 9, 10, 11]


def test_a_dropped_iterator_ends_its_workers_and_frees_the_datasets_lock():
    class Locking(own.Counted):
        lock = multiprocessing.get_context("fork").Lock()

        def __getitem__(self, index):
            with self.lock:
                time.sleep(0.002)
            return index

    gc.disable()
    try:
        batches = iter(DataLoader(Locking(400), 4, num_workers=2, multiprocessing_context="fork"))
        workers = batches._workers
        next(batches)
        del batches
    finally:
        gc.enable()
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert Locking.lock.acquire(block=False)


def test_kept_batches_outlive_their_workers():
    columns = torch.arange(64.0).repeat(8192, 1).T
    kept = list(DataLoader(data.TensorDataset(columns), 4, num_workers=2))
    assert torch.equal(torch.cat([batch for (batch,) in kept]), columns)


@pytest.mark.parametrize("workers", [0, 1])
def test_device_moves_every_tensor(workers):
    loader = DataLoader(own.Noisy(8, "dict"), 4, num_workers=workers, device="meta")
    for batch in loader:
        assert {tensor.device.type for tensor in (batch["index"], *batch["draws"])} == {"meta"}
        assert isinstance(batch["name"][0], str)
    assert (loader.stats().batches, loader.stats().rows) == (2, 8)


class Pinnable:
    def __init__(self, samples):
        self.samples, self.is_pinned = torch.tensor(samples), False

    def pin_memory(self):
        self.is_pinned = True
        return self


@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="torch has no accelerator module")
@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory_pins_every_batch(workers, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    loader = DataLoader(range(30), 4, num_workers=workers, collate_fn=Pinnable, pin_memory=True)
    batches = list(loader)
    assert all(batch.is_pinned for batch in batches)
    assert rows(batch.samples for batch in batches) == list(range(30))


def test_a_worker_that_takes_too_long_is_torchs_timeout():
    dataset = WaitsForOthers(30)
    batches = iter(DataLoader(dataset, 2, num_workers=1, timeout=0.05))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.05 seconds"):
        next(batches)
    dataset.fetched[-1] = 1


class OwnIterator(data.IterableDataset):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        self.left = [10 * self.epoch + row for row in range(4)]
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0)

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left[:] = state["left"]


@pytest.mark.parametrize(("workers", "taken"), [(0, 0), (0, 1), (1, 1)])
def test_a_dataset_that_is_its_own_iterator_resumes_in_a_later_epoch(workers, taken):
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    loader, resumed = (DataLoader(OwnIterator(), **options) for _ in range(2))
    list(loader)
    list(islice(loader, taken))
    resumed.load_state_dict(loader.state_dict())
    assert rows(resumed) == [20, 21, 22, 23][taken:]


def test_the_profiler_sees_each_batch():
    with torch.autograd.profiler.profile() as profile:
        list(DataLoader(range(4), 2))
    assert sum("enumerate(DataLoader)" in event.name for event in profile.function_events) == 3
