"""What libraries do to DataLoader's private parts goes on working under `patch_torch`."""

import multiprocessing.context
import queue
import threading

import pytest
import torch
from torch.utils import data

import ringfeed


@pytest.fixture(autouse=True)
def _patched(monkeypatch):
    monkeypatch.setattr(data.DataLoader, "_get_iterator", data.DataLoader._get_iterator)
    ringfeed.patch_torch()


@pytest.mark.parametrize(("workers", "name"), [(0, "_dataset_fetcher"), (1, "_index_queues")])
def test_a_subclass_that_wraps_the_iterator_gets_torchs(workers, name):
    class Wrapping(data.DataLoader):
        def _get_iterator(self):
            batches = super()._get_iterator()
            getattr(batches, name)
            return batches

    assert list(Wrapping(range(3), None, num_workers=workers)) == [0, 1, 2]


def test_a_reset_that_keeps_the_first_epochs_place_is_obeyed(monkeypatch):
    base = data.dataloader._BaseDataLoaderIter
    start, reset = base.__init__, base._reset

    def skipping(self, loader):
        start(self, loader)
        next(self._sampler_iter)

    def keeping(self, loader, first_iter=False):
        if not first_iter:
            reset(self, loader)

    monkeypatch.setattr(base, "__init__", skipping)
    monkeypatch.setattr(base, "_reset", keeping)
    loader = data.DataLoader(range(3), None, num_workers=1, persistent_workers=True)
    assert [list(loader), list(loader)] == [[1, 2], [0, 1, 2]]


def test_workers_that_are_threads_are_left_to_torch(monkeypatch):
    class Threads(multiprocessing.context.SpawnContext):
        Process, Queue = threading.Thread, queue.Queue

    options = {"num_workers": 1, "multiprocessing_context": Threads()}
    monkeypatch.setattr(data.dataloader._MultiProcessingDataLoaderIter, "__init__", lambda *_: None)
    monkeypatch.setattr(data.dataloader._MultiProcessingDataLoaderIter, "__del__", lambda _: None)
    assert type(iter(data.DataLoader(range(3), **options))).__module__.startswith("torch.")
    with pytest.raises(ValueError, match="workers are processes"):
        iter(ringfeed.DataLoader(range(3), **options))


def test_workers_can_be_looked_at_after_the_epoch():
    batches = iter(data.DataLoader(range(3), num_workers=1))
    assert len(list(batches)) == 3
    assert [worker.is_alive() for worker in batches._workers] == [False]


def test_an_index_that_is_a_view_travels_without_its_whole_tensor():
    class Sizes(data.Dataset):
        def __getitem__(self, index):
            return index.item(), index.untyped_storage().nbytes()

    loader = data.DataLoader(Sizes(), 2, sampler=torch.arange(1000)[:2], num_workers=1)
    assert [column.tolist() for column in next(iter(loader))] == [[0, 1], [8, 8]]
