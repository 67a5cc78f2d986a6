"""Datasets and samplers for comparing DataLoaders. A spawned worker can import them."""

import os
import random
import signal
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info


class Pair(NamedTuple):
    index: int
    noise: torch.Tensor


class Noisy:
    """Each sample draws from all three global generators."""

    def __init__(self, length, form="tuple"):
        self.length, self.form, self.offset = length, form, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if isinstance(index, str):
            index = int(index)
        info, index = get_worker_info(), int(index) + self.offset
        draws = random.random(), np.random.rand(2), torch.rand(3)
        if self.form == "dict":
            return {
                "index": index,
                "draws": draws,
                "name": str(index),
                "seed": info.seed if info else 0,
            }
        if self.form == "named":
            return Pair(index, draws[2].to(torch.bfloat16))
        if self.form == "large":
            return torch.rand(8, 64, 64), np.full((200, 100), index, np.float32), index
        return index, *draws, info.id if info else -1


class OnGpu(Noisy):
    def __getitem__(self, index):
        return torch.tensor(index, device="cuda")


class Together(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class Stream(IterableDataset):
    """Each worker's share has another length, and is shuffled by that worker's generator."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        info = get_worker_info()
        rows = list(range(self.length))
        if info:
            rows = [row for row in rows if row * row % 7 % info.num_workers == info.id]
        random.shuffle(rows)
        return iter(rows)


class NoisyStream(Stream):
    def __iter__(self):
        return ((row, torch.rand(2)) for row in super().__iter__())


class StatefulStream(IterableDataset):
    """It forgets its place when it ends, and can say how many rows it has made."""

    def __init__(self, length, made=None):
        self.length, self.next, self.made = length, 0, made

    def __iter__(self):
        info = get_worker_info()
        rows = range(info.id, self.length, info.num_workers) if info else range(self.length)
        while self.next < len(rows):
            self.next += 1
            if self.made is not None:
                self.made[rows[self.next - 1]] += 1
            yield rows[self.next - 1]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Counted:
    """Counts in shared memory how often each sample is fetched."""

    def __init__(self, length):
        self.fetched = torch.zeros(length, dtype=torch.int64).share_memory_()

    def __len__(self):
        return len(self.fetched)

    def __getitem__(self, index):
        self.fetched[index] += 1
        return index


class Dying(Counted):
    """The worker that fetches one sample is killed, the first few times."""

    def __init__(self, length, fatal, deaths):
        super().__init__(length)
        self.fatal, self.deaths = fatal, deaths

    def __getitem__(self, index):
        super().__getitem__(index)
        if index == self.fatal and self.fetched[index] <= self.deaths:
            os.kill(os.getpid(), signal.SIGKILL)
        return index, torch.rand(())


class Inherited:
    """Its one sample says whether its process has an attribute that the test has set."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return hasattr(os, "is_inherited")


class LazySampler:
    """It draws from the global generators for every index, as the training step does."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        for _ in range(self.length):
            yield (random.randrange(self.length) + int(torch.randint(9, ()))) % self.length


class TextSampler:
    """Its indices are no numbers, and it shuffles as soon as `iter` is called."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter([str(index) for index in np.random.permutation(self.length)])


class StatefulSampler:
    def __init__(self, length):
        self.length, self.next = length, 0

    def __iter__(self):
        while self.next < self.length:
            self.next += 1
            yield self.next * 7 % self.length
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def noisy_collate(samples):
    return torch.utils.data.default_collate(samples), np.random.rand(2), [random.random()] * 9000


def shifting_init(worker):
    get_worker_info().dataset.offset = 1000 * worker + random.randrange(100)
