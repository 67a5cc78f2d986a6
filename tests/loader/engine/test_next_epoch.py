"""The next epoch is prepared on a guess, which tells nothing unless it is right."""

import os
import signal
import threading
import warnings

import pytest

from helpers.fake_pool import faked
from helpers.processes import wait_until
from helpers.writers import batches_of, flat, ids_of, write_lines
from ringfeed import Loader, WorkerError, read


def train(loader, rig):
    batches = []
    for batch in loader:
        batches.append(ids_of(batch))
        rig.step()
    return batches


def epoch_of(records, epoch, **options):
    loader = Loader(records, 50, shuffle=True, num_workers=0, **options)
    loader.set_epoch(epoch)
    return batches_of(loader)


def first_draw(records, epoch):
    """What `rng` gives a transform for an epoch's first batch, by which it can know that batch."""
    draws = []
    epoch_of(records, epoch, transform=lambda batch, rng: draws.append(rng.random()) or batch)
    return draws[0]


@pytest.fixture
def records(tmp_path):
    return read(write_lines(tmp_path / "data", [200, 130]))


def test_set_epoch_and_a_state_discard_the_guess(records, monkeypatch):
    other = Loader(records, 50, shuffle=True, num_workers=0)
    other.set_epoch(6)
    next(iter(other))
    expected = [epoch_of(records, 0), epoch_of(records, 5), epoch_of(records, 6)[1:]]
    with faked(monkeypatch, 0) as rig:
        loader = Loader(records, 50, shuffle=True, num_workers=2)
        found = [train(loader, rig)]
        loader.set_epoch(5)
        found.append(train(loader, rig))
        loader.load_state_dict(other.state_dict())
        found.append(train(loader, rig))
    assert found == expected


@pytest.mark.parametrize("begins", [False, True])
def test_its_error_is_raised_only_if_its_epoch_begins(records, monkeypatch, begins):
    fatal, raised = first_draw(records, 1), []

    def transform(batch, rng):
        if rng.random() == fatal:
            raised.append(True)
            raise KeyError("epoch 1")
        return batch

    with faked(monkeypatch, 0) as rig:
        loader = Loader(records, 50, shuffle=True, num_workers=2, transform=transform)
        assert len(train(loader, rig)) == 7
        assert raised
        if begins:
            with pytest.raises(KeyError, match="epoch 1"):
                next(iter(loader))
        else:
            loader.set_epoch(2)
            assert len(train(loader, rig)) == 7


def test_its_warnings_and_counts_wait_for_its_epoch(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text('{"id": 0}\n{"id": \n{"id": 1}\n')
    with faked(monkeypatch, 0) as rig, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = Loader(read(tmp_path, on_error="skip"), 1, num_workers=1)
        for passes, epoch in enumerate([0, 1, 7], 1):
            loader.set_epoch(epoch)
            assert train(loader, rig) == [[0], [1]]
            assert rig.pool.finished[-1].epoch == epoch + 1
            assert loader.stats().skipped == len(caught) == passes


@pytest.mark.parametrize("begins", [False, True])
def test_the_deaths_that_it_causes_count_only_if_its_epoch_begins(records, tmp_path, begins):
    fatal, marker = first_draw(records, 1), tmp_path / "died"

    def transform(batch, rng):
        if rng.random() == fatal:
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    with Loader(
        records, 50, shuffle=True, num_workers=1, transform=transform, max_restarts=0
    ) as loader:
        for step, _ in enumerate(loader):
            if step == 6:
                wait_until(marker.exists)  # the loop is in its step, so only the thread can act
        if begins:
            with pytest.raises(WorkerError, match="SIGKILL"):
                next(iter(loader))
        else:
            loader.set_epoch(2)
            assert batches_of(loader) == epoch_of(records, 2)
            assert loader.stats().restarts == 0


def test_a_pipe_is_not_opened_for_the_next_epoch(tmp_path, monkeypatch):
    os.mkfifo(fifo := tmp_path / "pipe")
    writer = threading.Thread(target=fifo.write_text, args=["".join(f"{i}\n" for i in range(9))])
    writer.start()
    with faked(monkeypatch, 0) as rig:  # opening it again would block for ever
        assert flat(train(Loader(read(fifo, "lines"), 2, num_workers=1), rig)) == list(range(9))
        rig.step()
    writer.join()
    assert {task.epoch for task in rig.pool.finished if hasattr(task, "epoch")} == {0}


def test_the_thread_ends_with_its_loader(records):
    def threads():
        return {thread for thread in threading.enumerate() if thread.name == "ringfeed-scheduler"}

    before = threads()
    loader = Loader(records, 50, num_workers=1)
    assert len(batches_of(loader)) == 7
    assert len(threads() - before) == 1
    del loader
    assert threads() <= before
