"""What only a real GPU can show of `ringfeed.DataLoader`."""

import os
import random
import signal

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import ringfeed
from helpers.torch_datasets import Noisy, OnGpu

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:The rings")]


def tensors_of(kind, dataset, **options):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    loader = kind(dataset, 8, shuffle=True, **options)
    leaves = tree_leaves([batch for _ in range(2) for batch in loader])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


@pytest.mark.parametrize("form", ["dict", "large"])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_pinned_and_delivered_batches_are_torchs(form, options):
    def tensors(kind, **more):
        return tensors_of(kind, Noisy(100, form), **options, **more)

    theirs = tensors(torch.utils.data.DataLoader, pin_memory=True)
    pinned = tensors(ringfeed.DataLoader, pin_memory=True)
    delivered = tensors(ringfeed.DataLoader, device="cuda")
    assert all(tensor.is_pinned() for tensor in pinned)
    assert all(tensor.is_cuda for tensor in delivered)
    for ours in (pinned, delivered):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


def test_a_late_copy_from_a_pinned_batch_finds_its_values():
    rows = torch.arange(400.0)[:, None].expand(-1, 1 << 14)
    loader = ringfeed.DataLoader(rows, 4, num_workers=2, pin_memory=True)
    moved = []
    for batch in loader:
        torch.cuda._sleep(10_000_000)
        moved.append(batch.to("cuda", non_blocking=True))
    assert torch.equal(torch.cat(moved).cpu(), rows)


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_spawned_worker_may_make_cuda_tensors(device):
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "device": device}
    batches = list(ringfeed.DataLoader(OnGpu(12), 4, **options))
    assert torch.equal(torch.cat(batches), torch.arange(12, device="cuda"))


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_dataset_that_lies_on_the_gpu_needs_no_workers(device):
    rows = torch.arange(40, device="cuda")
    loader = ringfeed.DataLoader(torch.utils.data.TensorDataset(rows), 8, device=device)
    assert torch.equal(torch.cat([batch for (batch,) in loader]), rows)


@pytest.mark.filterwarnings("ignore:Worker")
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}], ids=str)
def test_a_worker_is_replaced_beside_pinned_memory(options):
    rows = torch.arange(400.0)[:, None].expand(-1, 1 << 16)
    running, batches = iter(ringfeed.DataLoader(rows, 4, num_workers=2, **options)), []
    for batch in running:
        batches.append(batch)
        if len(batches) in (10, 40):
            os.kill(running._workers[0].pid, signal.SIGKILL)
    assert torch.equal(torch.cat(batches).cpu(), rows)
