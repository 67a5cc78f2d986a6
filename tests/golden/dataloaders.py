"""The DataLoaders whose states are pinned. Add cases freely, but never change or remove one."""

from itertools import islice

import torch
from torch.utils import data

import ringfeed
from golden.digests import digests, through_json
from golden.indexed import Samples


class Stream(data.IterableDataset):
    def __iter__(self):
        return ({"id": n} for n in range(61))


class StatefulStream(data.IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 61:
            self.at += 1
            yield {"id": self.at}
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def with_own_generator():
    return {"shuffle": True, "generator": torch.Generator().manual_seed(3)}


def on_a_rank():
    sampler = data.DistributedSampler(Samples(61), num_replicas=2, rank=1, seed=3)
    return {"sampler": sampler}


CASES = {
    "in order": dict,
    "shuffled": lambda: {"shuffle": True},
    "own generator": with_own_generator,
    "distributed": on_a_rank,
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, 62), 40)},
    "workers": lambda: {"shuffle": True, "num_workers": 2},
    "replayed stream": lambda: {"dataset": Stream()},
    "stateful stream": lambda: {"dataset": StatefulStream()},
}


def loader_of(name, seed):
    torch.manual_seed(seed)
    return ringfeed.DataLoader(**{"dataset": Samples(61), "batch_size": 7, **CASES[name]()})


def resumed(name, state):
    """The global generator has another seed than the saving run's, so only the state can tell."""
    (loader := loader_of(name, 2)).load_state_dict(state)
    return digests(loader)


def pin(name):
    batches = iter(loader := loader_of(name, 1))
    list(islice(batches, 2))
    state, rest = through_json(loader.state_dict()), digests(batches)
    assert resumed(name, state) == rest, "The resumed run differs from the unbroken one."
    return {"state": state, "batches": rest}


def describe():
    return {"pins": {name: pin(name) for name in CASES}}
