"""One rank of the scenarios in test_accelerate.py."""

from datetime import timedelta

import torch
import torch._dynamo  # before the ranks fork, as an optimizer would load it in each
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from common import KINDS, TIMEOUT, error_of, ids, make, run
from model import Model
from torch.utils.data import DataLoader


def accelerated(kind, resume):
    accelerator, model, epochs = Accelerator(cpu=True), Model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    loader = make(**KINDS[kind], device=accelerator.device)
    wrapped, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(kind)
    for epoch in range(loader.state_dict()["epoch"], 3):
        for step, batch in enumerate(loader, 1):
            accelerator.backward(wrapped(**batch)["loss"])
            optimizer.step()
            if (epoch, step, resume) == (1, 2, False):
                accelerator.save_state(kind)
        epochs.append(model.seen)
        model.seen = []
    return epochs


def save_and_resume(found):
    for kind in ("plain", "endless"):
        epochs = accelerated(kind, resume=False)
        found[f"accelerate {kind}"] = epochs
        rest = [batch for epoch in accelerated(kind, resume=True) for batch in epoch]
        found[f"accelerate {kind} resumed"] = len(epochs[0]) + 2, rest


def prepared(dataset, size, dispatch):
    config = DataLoaderConfiguration(dispatch_batches=dispatch)
    outer = DataLoader(dataset, size, collate_fn=(lambda batches: batches[0]) if size else None)
    return ids(Accelerator(cpu=True, dataloader_config=config).prepare(outer))


class Wrapper(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from make()


def share_out_again(found):
    found["dispatched"] = error_of(lambda: prepared(make(), None, True))
    found["sharded"] = error_of(lambda: prepared(make(), 1, False))
    found["wrapped"] = error_of(lambda: prepared(Wrapper(), 1, False))
    found["unsharded"] = prepared(make(rank=0, world_size=1, size=20), None, True)


def save_on_one_rank(found):
    accelerator = Accelerator(cpu=True)
    accelerator.register_for_checkpointing(make())
    if dist.get_rank() == 0:
        store = dist.distributed_c10d._get_default_store()
        store.set_timeout(timedelta(seconds=0.2))
        found["saved alone"] = error_of(lambda: accelerator.save_state("alone"))
        store.set_timeout(TIMEOUT)


if __name__ == "__main__":
    run(save_and_resume, share_out_again, save_on_one_rank)
