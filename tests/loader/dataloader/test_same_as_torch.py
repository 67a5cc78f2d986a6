"""torch's DataLoader is the oracle: for the batches, and for the generators afterwards."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data

import ringfeed
from helpers import torch_datasets as own

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def plain(value):
    """A value with its types and bits, in a form that `==` can compare."""
    if isinstance(value, torch.Tensor):
        bits = value.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, tuple(value.shape), value.requires_grad, bits
    if isinstance(value, np.ndarray):
        return np.ndarray, value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return type(value), value


def map_style(choose, length, options):
    kind = choose(["tuple", "dict", "named", "large", "together", "tensors", "subset"])
    if kind in ("tensors", "subset"):
        columns = torch.rand(length + 3, 70, 60).transpose(1, 2), torch.arange(length + 3)
        dataset = data.TensorDataset(*columns)
        if kind == "subset":
            dataset, _ = data.random_split(dataset, [length, 3])
    else:
        dataset = own.Together(length) if kind == "together" else own.Noisy(length, kind)
        if options["num_workers"] and choose([False, True]):
            options["worker_init_fn"] = own.shifting_init
    samplers = [
        None,
        data.WeightedRandomSampler(torch.rand(length), length + 2),
        data.RandomSampler(dataset, num_samples=2 * length, generator=options.get("generator")),
        data.DistributedSampler(dataset, 2, 1),
        own.LazySampler(length),
        list(range(-1, -length, -2)),
    ]
    if isinstance(dataset, own.Noisy):
        samplers.append(own.TextSampler(length))
    sampler = choose([None, choose(samplers)])
    if sampler is None:
        options["shuffle"] = choose([False, True])
    elif options["batch_size"] and choose([False, True]):
        size, drop_last = options.pop("batch_size"), options.pop("drop_last")
        options["batch_sampler"] = data.BatchSampler(sampler, size, drop_last)
    else:
        options["sampler"] = sampler
    return dataset


def run(kind, seed, **overrides):
    """Three epochs of a random program, which draws from the generators in every step."""
    choose = random.Random(seed).choice
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    options = {"num_workers": choose([0, 1, 2, 2, 3]), "batch_size": choose([None, 1, 3, 4, 4])}
    options |= overrides
    options["drop_last"] = bool(options["batch_size"]) and choose([False, True])
    if choose([False, True]):
        options["generator"] = torch.Generator().manual_seed(seed + 1)
    if options["num_workers"]:
        options.setdefault("persistent_workers", choose([False, True]))
        options["prefetch_factor"] = choose([None, 1, 3])
    if options["batch_size"] and choose([False, False, True]):
        options["collate_fn"] = own.noisy_collate
    length, is_iterable = choose([1, 5, 17, 24]), choose([False, False, True])
    dataset = own.NoisyStream(length) if is_iterable else map_style(choose, length, options)
    loader, seen = kind(dataset, **options), []
    # How far torch's workers get in an IterableDataset that is left early depends on timing.
    may_leave = not (is_iterable and options.get("persistent_workers"))
    for epoch in range(3):
        for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        dataset.offset = epoch
        for batch in islice(loader, choose([None, None, 2]) if may_leave else None):
            seen.append((plain(batch), random.random(), np.random.rand(), torch.rand(()).item()))
        generators = [torch.default_generator, options.get("generator", torch.default_generator)]
        seen.append([random.getstate(), plain([one.get_state() for one in generators])])
    return seen


@pytest.mark.parametrize("seed", range(32))
def test_any_program_gets_torchs_batches_and_generators(seed):
    assert run(ringfeed.DataLoader, seed) == run(data.DataLoader, seed)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_give_the_same(method):
    options = {"num_workers": 1, "persistent_workers": True}
    ours = run(ringfeed.DataLoader, 3, multiprocessing_context=method, **options)
    assert ours == run(data.DataLoader, 3, **options)


@pytest.mark.parametrize("seed", range(100, 104))
def test_a_patched_torch_gives_the_same(seed, monkeypatch):
    expected = run(data.DataLoader, seed)
    monkeypatch.setattr(data.DataLoader, "_get_iterator", data.DataLoader._get_iterator)
    ringfeed.patch_torch()
    assert type(iter(data.DataLoader([1]))).__module__.startswith("ringfeed.")
    assert run(data.DataLoader, seed) == expected
