"""Loaders that run in one process, on several threads, leave each other's generators alone."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from helpers.writers import write_lines
from ringfeed import Loader, read


def draw():
    return [random.random(), np.random.rand(), torch.rand(1).item()]


def seed_all():
    random.seed(1), np.random.seed(2), torch.manual_seed(3)


@pytest.mark.parametrize("as_step", [False, True])
def test_two_threads_draw_what_each_would_alone(tmp_path, as_step):
    write_lines(tmp_path, [10] * 20)
    pause = threading.Event()

    def augment(batch):
        before = draw()
        pause.wait(0.001)  # lets go of the GIL, as decoding an image does
        return {"noise": np.array([sum(before) + sum(draw())] * len(batch))}

    def epoch(seed):
        records = read(tmp_path).map_batches(augment) if as_step else read(tmp_path)
        loader = Loader(
            records, 10, seed=seed, num_workers=0, transform=None if as_step else augment
        )
        return [np.asarray(batch["noise"]).tolist() for batch in loader]

    alone = [epoch(0), epoch(1)]
    seed_all()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(epoch, [0, 1])) == alone
    after = draw()
    seed_all()
    assert after == draw()


def test_a_transform_can_run_a_loader_of_its_own(tmp_path):
    records = read(write_lines(tmp_path, [10]))

    def noise(batch):
        return {"noise": np.array(draw())}

    def nested(batch):
        list(Loader(records, 5, seed=9, num_workers=0, transform=noise))
        return noise(batch)

    def epoch(transform):
        return [b["noise"].tolist() for b in Loader(records, 5, num_workers=0, transform=transform)]

    assert epoch(nested) == epoch(noise)
