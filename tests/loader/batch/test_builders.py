"""A Dataset's large samples are stacked straight into their batch's block."""

from collections import OrderedDict, UserDict, namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from helpers.datasets import plain
from ringfeed import DataLoader, Loader

Pair = namedtuple("Pair", "image label")


class Clamped(Pair):
    def __new__(cls, image, label):
        return super().__new__(cls, image.clamp(max=1), label)


def test_large_samples_are_delivered_where_they_were_stacked(monkeypatch):
    def noting(stack):
        def call(samples, *arguments, out=None):
            addresses.append(None if out is None else torch.as_tensor(out).data_ptr())
            return stack(samples, *arguments, out=out)

        return call

    addresses = []
    for library in (np, torch):
        monkeypatch.setattr(library, "stack", noting(library.stack))
    pair = Pair(np.ones(500_000, np.uint8), torch.ones(90_000, dtype=torch.complex64))
    sample = {"pair": pair, "rest": (OrderedDict(half=torch.ones(200_000).bfloat16()), 7)}
    (batch,) = Loader([sample] * 2, 2, num_workers=0)
    assert addresses == [t.data_ptr() for t in (*batch["pair"], batch["rest"][0]["half"])]


@pytest.mark.parametrize("make", [Pair, Clamped, lambda image, label: UserDict(a=[image, label])])
def test_any_container_of_large_samples_is_collated_as_torch_does(make):
    samples = [make(torch.full((200_000,), float(number)), number) for number in range(3)]
    (batch,) = Loader(samples, 3, num_workers=0)
    assert plain(batch) == plain(default_collate(samples))


def test_an_added_handler_is_given_real_tensors_by_torchs_collate(monkeypatch):
    def summed(pairs, *, collate_fn_map):
        return collate.collate([pair.image for pair in pairs], collate_fn_map=collate_fn_map).sum()

    collate = torch.utils.data._utils.collate
    monkeypatch.setitem(collate.default_collate_fn_map, Pair, summed)
    (batch,) = Loader([[Pair(torch.ones(200_000), 0)]] * 2, 2, num_workers=0)
    assert batch == [400_000]


@pytest.mark.parametrize(
    "samples", [[1, -2], [0.1, 1e300], [1, 2.5], [2.5, 1], [1, True], [True, 2], [2**63 - 1, 0]]
)
def test_numbers_are_collated_as_torch_does(samples):
    (batch,) = Loader(samples, 2, num_workers=0)
    assert plain(batch) == plain(default_collate(samples))


def test_a_number_that_no_tensor_holds_fails_as_under_dataloader():
    with pytest.raises((RuntimeError, ValueError), match="Overflow"):
        list(Loader([1, 2**63], 2, num_workers=0))


def test_numbers_and_arrays_go_to_torchs_default_device():
    batches = iter(DataLoader([(1, 0.5, np.ones(3))] * 2, 2))
    with torch.device("meta"):
        batch = next(batches)
    assert [tensor.device.type for tensor in batch] == ["meta"] * 3


def test_lists_of_different_lengths_fail_as_under_dataloader():
    with pytest.raises(RuntimeError, match="equal size"):
        list(Loader([[1], [1, 2]], 2, num_workers=0))
