"""One rank of the scenarios in test_lightning.py."""

import logging
import warnings

import lightning as L
import torch
import torch._dynamo  # before the ranks fork, as an optimizer would load it in each
import torch.distributed as dist
from common import KINDS, error_of, ids, make, run, workers_for
from lightning.pytorch.callbacks import OnExceptionCheckpoint

POINTS = ("middle", "last", "validated", "end")
steps = {}  # by checkpoint: the step at which it was saved


class Model(L.LightningModule):
    def __init__(self, saves=None, fail=None, estimate=False, fresh=None):
        super().__init__()
        self.layer, self.epochs, self.checked = torch.nn.Linear(1, 1), {}, []
        self.saves, self.fail, self.estimate, self.fresh = saves, fail, estimate, fresh

    def train_dataloader(self):
        return make(**self.fresh)

    def configure_optimizers(self):
        if self.estimate:
            self.trainer.estimated_stepping_batches  # noqa: B018 (it sets the loader up early)
        return torch.optim.SGD(self.parameters(), lr=1e-6)

    def training_step(self, batch):
        if self.global_step == self.fail:
            raise ValueError("out of luck")
        self.epochs.setdefault(self.current_epoch, []).extend(ids([batch]))
        return self.layer(batch["x"].float()[:, None]).mean()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.checked += batch["id"].tolist()

    def save(self, point):
        if self.saves and self.current_epoch == 1:
            self.trainer.save_checkpoint(f"{self.saves} {point}.ckpt")
            steps[f"{self.saves} {point}"] = self.global_step

    def on_train_batch_end(self, outputs, batch, index):
        if index == 1 or self.trainer.is_last_batch:
            self.save("middle" if index == 1 else "last")

    def on_validation_end(self):
        self.save("validated")

    def on_train_epoch_end(self):
        self.save("end")

    def batches(self):
        return [batch for epoch in self.epochs.values() for batch in epoch]


class Apart(Model):
    def on_train_batch_end(self, outputs, batch, index):
        if index == 2:  # as if rank 1 had failed within this step, and rank 0 after it
            self.trainer.fit_loop.epoch_loop.batch_progress.current.processed -= dist.get_rank()
            raise ValueError("apart")


class Measuring(L.LightningModule):
    def validation_step(self, batch):
        own = batch["id"][batch["valid"]].double()
        mean = own.sum() / max(len(own), 1)
        self.log("mean", mean, batch_size=len(own), sync_dist=True)


def measure_exactly(found):
    quiet = dict.fromkeys(("logger", "enable_progress_bar"), False)
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", **quiet)
    loader = make(shuffle=False, size=7, valid_column="valid")
    (metrics,) = trainer.validate(Measuring(), loader, verbose=False)
    found["measured"] = metrics["mean"], loader.stats().padded


def fit(model, loader, checkpoint=None, validate=True, **options):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    options = {"max_epochs": 3, **dict.fromkeys(quiet, False), **options}
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options)
    check = make(size=64, shuffle=False, uneven="allow") if validate else None
    trainer.fit(model, loader, check, ckpt_path=checkpoint and f"{checkpoint}.ckpt")
    return model


def save_and_resume(found):
    for kind, options in KINDS.items():
        model = fit(Model(saves=kind), make(**options, num_workers=workers_for(kind)))
        found[kind], found[f"{kind} checked"] = list(model.epochs.values()), model.checked
        found[f"{kind} estimate"] = model.trainer.estimated_stepping_batches
        for point in ("middle", "end") if kind == "counted" else POINTS:
            name = f"{kind} {point}"
            found[name] = steps[name], fit(Model(), make(**options), name).batches()


def resume_after_estimating(found):
    for name in ("plain middle", "plain end", "endless middle", "endless end"):
        model = fit(Model(estimate=True), make(**KINDS[name.split()[0]]), name)
        found[f"estimated {name}"] = steps[name], model.batches()


def resume_by_steps(found):
    for kind in ("plain", "endless", "alone"):
        total = sum(map(len, found[kind]))
        for validate in (False, True):
            options = {"validate": validate, "max_epochs": -1, "max_steps": total}
            model = fit(Model(), make(**KINDS[kind]), f"{kind} end", **options)
            found[f"by steps {kind} {validate}"] = steps[f"{kind} end"], model.batches()


def reload_each_epoch(found):
    model = fit(Model(fresh={}), None, validate=False, reload_dataloaders_every_n_epochs=1)
    found["reloaded"] = list(model.epochs.values())


def stop_early(found):
    model = fit(Model(), make(), max_steps=3)
    model.trainer.save_checkpoint("stopped.ckpt")
    found["stopped"] = fit(Model(), make(), "stopped", max_steps=10).batches()


def saving_on_failure(name):
    return {"callbacks": OnExceptionCheckpoint(".", name), "enable_checkpointing": True}


def fail_in_a_step(found):
    options = saving_on_failure("failed")
    assert error_of(lambda: fit(Model(fail=3), make(), **options)) == "out of luck"
    found["failed"] = 3, fit(Model(), make(), "failed").batches()


def lose_the_position(found):
    options = saving_on_failure("apart")
    assert error_of(lambda: fit(Apart(), make(), **options)) == "apart"
    fit(Model(saves="unordered"), make(in_order=False), max_epochs=2)
    found["no position"] = [
        error_of(lambda: fit(Model(), make(), "apart")),
        error_of(lambda: fit(Model(), make(in_order=False), "unordered middle")),
    ]
    found["apart"] = list(fit(Model(), named(make()), "apart").epochs.values())
    found["unordered"] = fit(Model(), named(make(in_order=False)), "unordered middle").batches()


def named(loader):
    loader.set_epoch(0)
    return loader


def resume_inside_a_dataloader(found):
    def wrapped():
        return torch.utils.data.DataLoader(make(), batch_size=None)

    fit(Model(saves="wrapped"), wrapped(), validate=False, max_epochs=2)
    model = fit(Model(), wrapped(), "wrapped middle", validate=False)
    found["wrapped"] = steps["wrapped middle"], model.batches()


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    run(
        save_and_resume,
        resume_after_estimating,
        resume_by_steps,
        reload_each_epoch,
        stop_early,
        fail_in_a_step,
        lose_the_position,
        resume_inside_a_dataloader,
        measure_exactly,
    )
