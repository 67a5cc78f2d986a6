"""Frameworks' checkpoints from any release resume to the same batches.

Two real ranks wrote them. Here each rank resumes in turn, in this process.
"""

import json
from types import SimpleNamespace

import pytest
import torch

from golden.checkpoints import EPOCHS, TRAINER_FILE, lightning_fit, loader_of
from golden.digests import digests
from golden.inputs import HERE
from ringfeed.frameworks import TrainerMixin


def pins_of(framework):
    pins = [
        pytest.param(name.split()[1], pin, rank, id=f"{path.stem}: {name}, rank {rank}")
        for path in sorted(HERE.glob("checkpoints_v*.json"))
        for name, pin in json.loads(path.read_text())["checkpoints"].items()
        for rank in range(2)
        if name.startswith(framework)
    ]
    return pytest.mark.parametrize(("kind", "pin", "rank"), pins)


def rest_of(loader):
    return digests(batch for _ in range(loader.state_dict()["epoch"], EPOCHS) for batch in loader)


@pins_of("lightning")
@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes(golden_inputs, tmp_path, kind, pin, rank):
    """The real fit loop, as between epochs it loads no state and the loader must find it."""
    pytest.importorskip("lightning")
    torch.save(pin["stored"] | {"state_dict": {"weight": torch.zeros(1)}}, tmp_path / "last.ckpt")
    loader = loader_of(golden_inputs.root, kind, seed=None, rank=rank, world_size=2)
    seen = lightning_fit(loader, tmp_path / "last.ckpt", devices=1, default_root_dir=tmp_path)
    assert " ".join(seen) == pin["batches"][rank]


@pins_of("accelerate")
def test_what_accelerate_stored_resumes(golden_inputs, kind, pin, rank):
    """`load_state` hands it to `load_state_dict` as it is."""
    loader = loader_of(golden_inputs.root, kind, rank=rank, world_size=2)
    loader.load_state_dict(pin["stored"])
    assert rest_of(loader) == pin["batches"][rank]


@pins_of("trainer")
def test_the_trainers_file_resumes(golden_inputs, tmp_path, kind, pin, rank):
    class Base:
        """Stands in for `transformers.Trainer`, which calls this hook when it resumes."""

        args = SimpleNamespace(ignore_data_skip=False)
        train_dataset = loader_of(golden_inputs.root, kind, rank=rank, world_size=2)

        def _load_optimizer_and_scheduler(self, checkpoint):
            pass

    class Trainer(TrainerMixin, Base):
        pass

    (tmp_path / TRAINER_FILE).write_text(pin["stored"])
    Trainer()._load_optimizer_and_scheduler(str(tmp_path))
    assert rest_of(Base.train_dataset) == pin["batches"][rank]
