"""What the real frameworks store of a loader, on two ranks, and the batches that followed.

Run as a module, this is one of the two ranks.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import ringfeed
from golden.cases import SHUFFLED
from golden.digests import digest
from golden.inputs import HERE, unpack
from ringfeed.frameworks import TrainerMixin

EPOCHS, SAVED_STEP = 3, 2  # checkpoints are taken in the second epoch
KINDS = {"epochs": {}, "endless": {"steps_per_epoch": 4}}
TRAINER_FILE = "ringfeed_state.json"


def loader_of(root, kind, **place):
    options = {**SHUFFLED, **KINDS[kind], **place, "num_workers": 0, "tensors": ["id"]}
    return ringfeed.Loader(ringfeed.read(root / "parquet"), 53, **options)


def lightning_fit(loader, checkpoint=None, save=None, **options):
    """The digests of the batches that were trained on. `save` is offered each moment."""
    import lightning

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

        def training_step(self, batch):
            seen.append(digest(batch))
            return self.weight.sum()

        def on_train_batch_end(self, outputs, batch, index):
            if save and (self.current_epoch, index + 1) == (1, SAVED_STEP):
                save(self.trainer, "middle", len(seen))

        def on_train_epoch_end(self):
            if save and self.current_epoch == 1:
                save(self.trainer, "between", len(seen))

    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    options |= dict.fromkeys(quiet, False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, **options)
    trainer.fit(Model(), loader, ckpt_path=checkpoint)
    return seen


def _lightning(root, kind):
    steps = {}

    def save(trainer, moment, step):
        trainer.save_checkpoint(root / f"{kind} {moment}.ckpt")
        steps[moment] = step

    seen = lightning_fit(loader_of(root, kind), save=save, devices=2, strategy="ddp")
    for moment, step in steps.items():
        checkpoint = torch.load(root / f"{kind} {moment}.ckpt")
        checkpoint["state_dict"] = {}  # its one weight, the only thing that JSON can't hold
        yield f"lightning {kind} {moment}", checkpoint, seen[step:]


def _accelerate(root, kind):
    from accelerate import Accelerator

    accelerator, loader, seen = Accelerator(cpu=True), loader_of(root, kind), []
    accelerator.register_for_checkpointing(loader)
    for epoch in range(EPOCHS):
        for step, batch in enumerate(loader, 1):
            seen.append(digest(batch))
            if (epoch, step) == (1, SAVED_STEP):
                accelerator.save_state(root / kind)
                seen.clear()
    accelerator.wait_for_everyone()
    yield f"accelerate {kind}", torch.load(root / kind / "custom_checkpoint_0.pkl"), seen


def _trainer(root, kind):
    import transformers

    seen, loader = [], loader_of(root, kind)
    lengths = [sum(1 for _ in loader) for _ in range(EPOCHS)]

    class Model(torch.nn.Linear):
        def forward(self, id):
            seen.append(digest({"id": id}))
            return {"loss": self.weight.sum() + self.bias.sum()}

    class Trainer(TrainerMixin, transformers.Trainer):
        pass

    step, folder = lengths[0] + SAVED_STEP, root / f"trainer {kind}"
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, report_to="none", max_steps=sum(lengths), save_steps=step
    )
    Trainer(Model(1, 1), arguments, train_dataset=loader_of(root, kind)).train()
    torch.distributed.barrier()
    yield f"trainer {kind}", (folder / f"checkpoint-{step}" / TRAINER_FILE).read_text(), seen[step:]


def _run_rank(root, rank):
    torch.distributed.init_process_group("gloo", f"file://{root}/group", world_size=2, rank=rank)
    runs = (run(root, kind) for run in (_lightning, _accelerate, _trainer) for kind in KINDS)
    found = {name: [stored, " ".join(seen)] for run in runs for name, stored, seen in run}
    (root / f"rank{rank}.json").write_text(json.dumps(found))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def describe():
    switches = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")
    shared = {**os.environ, **dict.fromkeys(switches, "1")}
    shared |= dict.fromkeys(("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"), "true")
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with tempfile.TemporaryDirectory() as folder:
        unpack(Path(folder))
        command = [sys.executable, "-m", "golden.checkpoints", folder]
        ranks = [
            subprocess.Popen(command, cwd=HERE.parent, env=shared | {"RANK": r, "LOCAL_RANK": r})
            for r in "01"
        ]
        try:
            assert [rank.wait(300) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
        first, second = (json.loads(Path(folder, f"rank{r}.json").read_text()) for r in "01")
    pinned = {n: {"stored": first[n][0], "batches": [first[n][1], second[n][1]]} for n in first}
    return {"checkpoints": pinned}


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]), int(os.environ["RANK"]))
