"""One rank of the scenarios in test_dataloader.py."""

import json
import logging
import warnings

import accelerate
import lightning as L
import torch
import torch._dynamo  # before the ranks fork, as an optimizer would load it in each
import torch.distributed as dist
import transformers
import transformers.trainer  # likewise, as transformers loads its parts on demand
from common import TIMEOUT

import ringfeed
import ringfeed.dataloader.loader

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return {"id": index, "x": torch.randn(2) + index / 24}


class Model(L.LightningModule):
    def __init__(self, saves=None, estimates=False):
        super().__init__()
        self.layer, self.saves, self.steps = torch.nn.Linear(2, 1), saves, {}
        self.seen, self.losses, self.estimates = [], [], estimates

    def forward(self, id, x):
        loss = self.layer(torch.nn.functional.dropout(x)).square().mean()
        self.seen.append(id.tolist())
        self.losses.append(loss.item())
        return {"loss": loss}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        if self.estimates:
            self.trainer.estimated_stepping_batches  # noqa: B018 (it sets the loader up early)
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def save(self, point):
        if self.saves and self.current_epoch == 1:
            self.trainer.save_checkpoint(f"{self.saves} {point}.ckpt")
            self.steps[point] = self.global_step

    def on_train_batch_end(self, outputs, batch, index):
        if index == 1 or self.trainer.is_last_batch:
            self.save("middle" if index == 1 else "last")

    def on_train_epoch_end(self):
        self.save("end")


def fit(model, loader, epochs=2, checkpoint=None):
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "enable_checkpointing": False}
    L.Trainer(max_epochs=epochs, **options, **QUIET).fit(model, loader, ckpt_path=checkpoint)
    return model


def on_lightning(model):
    fit(model, torch.utils.data.DataLoader(Noisy(), 3, shuffle=True, num_workers=1))


def on_accelerate(model):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = torch.utils.data.DataLoader(Noisy(), 3, shuffle=True, num_workers=1)
    model, optimizer, loader = accelerator.prepare(model, model.configure_optimizers(), loader)
    for batch in (batch for _ in range(2) for batch in loader):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()


def on_trainer(model):
    options = {"per_device_train_batch_size": 3, "num_train_epochs": 2, "dataloader_num_workers": 1}
    options |= {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments("out", **options)
    transformers.Trainer(model, arguments, train_dataset=Noisy()).train()


def losses(found, name):
    for train in (on_lightning, on_accelerate, on_trainer):
        ringfeed.dataloader.loader.watched = watched = {}
        torch.manual_seed(0)
        train(model := Model())
        batches = sum(counters.batches for counters, _ in watched.values())
        found[f"{name} {train.__name__}"] = model.losses, batches


def resuming(found, workers):
    def make():
        return ringfeed.DataLoader(Noisy(), 3, shuffle=True, num_workers=workers)

    whole = fit(Model(saves=f"workers {workers}"), make(), 3)
    found[f"whole {workers}"] = whole.seen
    found[f"rebuilt {workers}"] = repr(type(whole.trainer.train_dataloader))
    for point, step in whole.steps.items():
        for estimates in (False, True):
            rest = fit(Model(estimates=estimates), make(), 3, f"{whole.saves} {point}.ckpt").seen
            found[f"{point} {workers} {estimates}"] = step, rest


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    dist.init_process_group("gloo", timeout=TIMEOUT)
    found = {}
    resuming(found, 0)
    resuming(found, 1)
    losses(found, "plain")
    ringfeed.patch_torch()
    losses(found, "patched")
    with open(f"found{dist.get_rank()}.json", "w") as file:
        json.dump(found, file)
    dist.barrier()
    dist.destroy_process_group()
