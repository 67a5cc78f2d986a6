"""Frameworks and process groups, with a model on the GPU."""

import pytest
import torch

from helpers.launch import run_ranks
from helpers.sequences import tiny_llama
from helpers.writers import write_parquet
from ringfeed import Loader, read

pytestmark = pytest.mark.gpu


JOB = """
    import sys
    import torch, torch.distributed as dist
    import ringfeed

    dist.init_process_group(sys.argv[1])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
    seen = torch.zeros(1001, device="cuda")
    options = {"shuffle": True, "valid_column": "valid", "num_workers": 1, "device": "cuda"}
    with ringfeed.Loader(ringfeed.read("data"), 32, **options) as loader:
        for batch in loader:
            model(batch["x"].float()[:, None]).sum().backward()
            seen[batch["id"][batch["valid"]]] += 1
        loader.load_state_dict(loader.state_dict())
    dist.all_reduce(seen)
    assert seen.eq(1).all()
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(("backend", "world"), [("nccl", 1), ("gloo", 2)])
def test_ranks_train_on_each_row_once(tmp_path, backend, world):
    """NCCL refuses two ranks on one GPU."""
    write_parquet(tmp_path / "data", [700, 301])
    variables = {"CUDA_VISIBLE_DEVICES": "0", "NCCL_SOCKET_IFNAME": "lo"}
    run_ranks(tmp_path, JOB, backend, world=world, variables=variables)


@pytest.mark.parametrize("device", [None, "cuda"])
def test_lightning_trains_on_each_row_once(tmp_path, device):
    lightning, seen = pytest.importorskip("lightning"), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            seen.append(batch["id"])
            return self.linear(batch["x"].float()[:, None]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.001)

    records = read(write_parquet(tmp_path / "data", [1000]))
    trainer = lightning.Trainer(max_epochs=2, devices=1, default_root_dir=tmp_path, logger=False)
    with Loader(records, 32, shuffle=True, tensors=True, num_workers=2, device=device) as loader:
        trainer.fit(Model(), loader)
    assert torch.cat(seen).is_cuda and torch.cat(seen).bincount().tolist() == [2] * 1000


def test_the_trainer_reaches_the_same_loss_wherever_its_batches_arrive(tmp_path):
    transformers = pytest.importorskip("transformers")
    from ringfeed.frameworks import TrainerMixin

    class Trainer(TrainerMixin, transformers.Trainer):
        pass

    def as_tokens(batch):
        ids = [[1 + row % 7] * (2 + row % 5) for row in batch["id"].to_pylist()]
        return {"input_ids": ids, "labels": ids}

    def losses(device):
        torch.manual_seed(0)
        chats = read(write_parquet(tmp_path / "data", [200])).map_batches(as_tokens)
        packed = chats.pack(["input_ids", "labels"], 32, split=False)
        arguments = transformers.TrainingArguments(tmp_path, max_steps=4, report_to="none")
        with Loader(packed, 4, tensors=True, num_workers=1, device=device) as loader:
            trainer = Trainer(tiny_llama(8), arguments, train_dataset=loader)
            assert trainer.model.device.type == "cuda"
            return trainer.train().training_loss, trainer.evaluate(loader)["eval_loss"]

    assert losses("cuda") == pytest.approx(losses(None), rel=1e-4)
