"""The real frameworks on two gloo ranks. Each is launched once, and runs all its scenarios.

A scenario gives, for each rank, the row ids of the batches that reached the model.
"""

import json
import subprocess
import sys
from importlib.util import find_spec
from itertools import product

import pytest

from helpers.launch import run_ranks
from helpers.writers import flat, write_parquet

ROWS, STEPS = 200, 5

COMMON = """
    import json, os, warnings
    for switch in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        os.environ[switch] = "1"
    os.environ["AWS_EC2_METADATA_DISABLED"] = os.environ["NO_GCE_CHECK"] = "true"
    from datetime import timedelta
    import torch, torch.distributed as dist
    from torch.utils.data import DataLoader
    import ringfeed, ringfeed.frameworks.checkpoints

    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    rank, found = dist.get_rank(), {}
    KINDS = {
        "plain": {},
        "counted": {"count": True, "size": 20},
        "endless": {"steps_per_epoch": 5},
        "alone": {"count": True, "rank": 0, "world_size": 1, "size": 40},
    }

    def make(count=False, size=16, **options):
        records = ringfeed.read("data")
        if count:
            records.count()
        defaults = {"shuffle": True, "seed": 1, "num_workers": 0, "tensors": ["id", "x"]}
        return ringfeed.Loader(records, size, **{**defaults, **options})

    def ids(batches):
        return [batch["id"].tolist() for batch in batches]

    def error_of(action):
        try:
            action()
        except (RuntimeError, ValueError, OSError) as error:
            return str(error)

    def grows(seed):  # so that a framework that kept the first length would lose rows
        loader = make(**KINDS["counted"], seed=seed)
        first = len(loader)
        loader.set_epoch(1)
        return len(loader) > first

    KINDS["counted"]["seed"] = next(filter(grows, range(100)))
    for kind, options in KINDS.items():
        loader = make(**options)
        found[f"loop {kind}"] = [ids(loader) for _ in range(3)]
"""

END = """
    with open(f"found{rank}.json", "w") as file:
        json.dump(found, file)
    dist.barrier()
    dist.destroy_process_group()
"""


def launch(folders, source, *packages):
    for package in packages:
        if find_spec(package) is None:  # importing it here too would double the cost
            pytest.skip(f"{package} is not installed")
    folder = folders.mktemp(packages[0])
    write_parquet(folder / "data", [120, 7, 73], group=30)
    run_ranks(folder, COMMON + source + END)
    ranks = [json.loads((folder / f"found{rank}.json").read_text()) for rank in range(2)]
    return {name: [rank.get(name) for rank in ranks] for name in ranks[0]}


def audit(found, name, kind):
    """Three epochs of each rank: whole, equal in steps, each in a new order, and a plain loop's."""
    first, second = found[name]
    assert [len(epoch) for epoch in first] == [len(epoch) for epoch in second]
    assert len({tuple(flat(epoch)) for epoch in first}) == 3
    if kind == "endless":
        assert [len(epoch) for epoch in first] == [STEPS] * 3
        assert set(flat(flat(first + second))) == set(range(ROWS))
    elif kind == "alone":
        assert all(sorted(flat(epoch)) == list(range(ROWS)) for epoch in first)
    else:
        for ours, theirs in zip(map(flat, first), map(flat, second), strict=True):
            assert sorted([*set(ours), *set(theirs)]) == list(range(ROWS))
            assert len(ours) == len(theirs) == max(len(set(ours)), len(set(theirs)))
    assert found[name] == found[f"loop {kind}"]


def assert_resumed(found, name, kind):
    """What was trained on after a checkpoint is just what the unbroken run had left."""
    for (step, rest), epochs in zip(found[name], found[f"loop {kind}"], strict=True):
        assert rest == flat(epochs)[step:]


def test_no_framework_is_imported():
    source = "import ringfeed, sys; ringfeed.Loader; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert "ringfeed.frameworks.trainer" in modules
    assert not {"lightning", "accelerate", "transformers", "torchdata"} & set(modules)


TORCHDATA = """
    from torchdata.stateful_dataloader import StatefulDataLoader

    def stateful(kind, state={}, **options):
        outer = StatefulDataLoader(make(**KINDS[kind], **options), batch_size=None)
        outer.load_state_dict(state)
        return outer

    for kind in ("plain", "endless"):
        outer, epochs = stateful(kind, num_workers=int(kind == "plain")), []
        states = {"unstarted": (0, 0, outer.state_dict())}
        for epoch in range(3):
            epochs.append([])
            for batch in outer:
                epochs[-1] += ids([batch])
                if epoch == 1:
                    name = "middle" if len(epochs[-1]) == 2 else "last"
                    states[name] = 1, sum(map(len, epochs)), outer.state_dict()
            if epoch == 1:
                states["finished"] = 2, sum(map(len, epochs)), outer.state_dict()
        found[kind] = epochs
        for name, (epoch, step, state) in states.items():
            outer = stateful(kind, json.loads(json.dumps(state)))
            found[f"{kind} {name}"] = step, [b for _ in range(epoch, 3) for b in ids(outer)]
"""


@pytest.fixture(scope="module")
def torchdata(tmp_path_factory):
    return launch(tmp_path_factory, TORCHDATA, "torchdata")


@pytest.mark.parametrize("kind", ["plain", "endless"])
def test_a_stateful_dataloader_runs_whole_epochs_and_resumes(torchdata, kind):
    audit(torchdata, kind, kind)
    for point in ("unstarted", "middle", "last", "finished"):
        assert_resumed(torchdata, f"{kind} {point}", kind)


LIGHTNING = """
    import logging
    import lightning as L
    from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")

    class Model(L.LightningModule):
        def __init__(self, saves=None, fail=None, estimate=False, fresh=None):
            super().__init__()
            self.layer, self.epochs, self.checked = torch.nn.Linear(1, 1), {}, []
            self.saves, self.fail, self.estimate, self.fresh = saves, fail, estimate, fresh

        def train_dataloader(self):
            return make(**self.fresh)

        def configure_optimizers(self):
            if self.estimate:
                self.trainer.estimated_stepping_batches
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

    def fit(model, loader, checkpoint=None, validate=True, **options):
        quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
        options = {"max_epochs": 3, **dict.fromkeys(quiet, False), **options}
        trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options)
        check = make(size=64, shuffle=False, uneven="allow") if validate else None
        trainer.fit(model, loader, check, ckpt_path=checkpoint and f"{checkpoint}.ckpt")
        return model

    steps = {}
    for kind, options in KINDS.items():
        model = fit(Model(saves=kind), make(**options, num_workers=int(kind == "plain")))
        found[kind], found[f"{kind} checked"] = list(model.epochs.values()), model.checked
        for point in ("middle",) if kind == "counted" else ("middle", "last", "validated", "end"):
            name = f"{kind} {point}"
            found[name] = steps[name], fit(Model(), make(**options), name).batches()

    for name in ("plain middle", "plain end", "endless middle", "endless end"):
        model = fit(Model(estimate=True), make(**KINDS[name.split()[0]]), name)
        found[f"estimated {name}"] = steps[name], model.batches()

    for kind in ("plain", "endless", "alone"):
        total = sum(map(len, found[kind]))
        for validate in (False, True):
            options = {"validate": validate, "max_epochs": -1, "max_steps": total}
            model = fit(Model(), make(**KINDS[kind]), f"{kind} end", **options)
            found[f"by steps {kind} {validate}"] = steps[f"{kind} end"], model.batches()

    model = fit(Model(fresh={}), None, validate=False, reload_dataloaders_every_n_epochs=1)
    found["reloaded"] = list(model.epochs.values())

    model = fit(Model(), make(), max_steps=3)
    model.trainer.save_checkpoint("stopped.ckpt")
    found["stopped"] = fit(Model(), make(), "stopped", max_steps=10).batches()

    saver = OnExceptionCheckpoint(".", "failed")
    options = {"callbacks": saver, "enable_checkpointing": True}
    assert error_of(lambda: fit(Model(fail=3), make(), **options)) == "out of luck"
    found["failed"] = 3, fit(Model(), make(), "failed").batches()

    class Apart(Model):
        def on_train_batch_end(self, outputs, batch, index):
            if index == 2:  # as if rank 1 had failed within this step, and rank 0 after it
                self.trainer.fit_loop.epoch_loop.batch_progress.current.processed -= rank
                raise ValueError("apart")

    saver.filename = "apart"
    assert error_of(lambda: fit(Apart(), make(), **options)) == "apart"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found["apart"] = list(fit(Model(), make(), "apart").epochs.values())
        fit(Model(saves="unordered"), make(in_order=False), max_epochs=2)
        found["unordered"] = fit(Model(), make(in_order=False), "unordered middle").batches()
    found["apart warnings"] = [str(warning.message) for warning in caught]
"""


@pytest.fixture(scope="module")
def lightning(tmp_path_factory):
    return launch(tmp_path_factory, LIGHTNING, "lightning")


KINDS = ["plain", "counted", "endless", "alone"]


@pytest.mark.parametrize("kind", KINDS)
def test_lightning_trains_and_validates_on_whole_epochs(lightning, kind):
    audit(lightning, kind, kind)
    assert sorted(flat(lightning[f"{kind} checked"])) == sorted(list(range(ROWS)) * 3)


@pytest.mark.parametrize(
    ("kind", "point"),
    [
        ("counted", "middle"),
        *product(["plain", "endless", "alone"], ["middle", "last", "validated", "end"]),
    ],
)
def test_lightning_resumes_every_rank_from_one_checkpoint(lightning, kind, point):
    assert_resumed(lightning, f"{kind} {point}", kind)


@pytest.mark.parametrize("point", ["middle", "end"])
@pytest.mark.parametrize("kind", ["plain", "endless"])
def test_lightning_resumes_after_estimating_its_steps(lightning, kind, point):
    assert_resumed(lightning, f"estimated {kind} {point}", kind)


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("kind", ["plain", "endless", "alone"])
def test_lightning_resumes_between_epochs_with_max_steps(lightning, kind, validate):
    assert_resumed(lightning, f"by steps {kind} {validate}", kind)


def test_a_new_loader_for_each_epoch_gets_lightnings_epoch(lightning):
    audit(lightning, "reloaded", "plain")


def test_a_checkpoint_after_max_steps_finishes_its_epoch(lightning):
    for rest, epochs in zip(lightning["stopped"], lightning["loop plain"], strict=True):
        assert rest == flat(epochs)[3:10]


def test_a_step_that_failed_is_trained_again(lightning):
    assert_resumed(lightning, "failed", "plain")


def test_ranks_that_failed_at_different_steps_begin_the_epoch_again(lightning):
    audit(lightning, "apart", "plain")
    for warnings in lightning["apart warnings"]:  # the other is for the loader that can't resume
        assert sum("repeats rows" in warning for warning in warnings) == 2


def test_a_loader_that_cannot_resume_does_not_stop_checkpoints(lightning):
    for rest, epochs in zip(lightning["unordered"], lightning["loop plain"], strict=True):
        assert set(flat(rest)) == set(flat(flat(epochs[1:]))) and len(rest) == len(flat(epochs[1:]))


HUGGING_FACE = """
    import transformers
    from accelerate import Accelerator, DataLoaderConfiguration
    from ringfeed.frameworks import TrainerMixin

    transformers.logging.set_verbosity_error()

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), []

        def forward(self, id, x, labels=None):
            if self.training:
                self.seen.append(id.tolist())
            return {"loss": self.layer(x.float()[:, None]).mean(), "logits": id}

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

    for kind in ("plain", "endless"):
        epochs = found[f"accelerate {kind}"] = accelerated(kind, False)
        found[f"accelerate {kind} resumed"] = len(epochs[0]) + 2, sum(accelerated(kind, True), [])

    def prepared(dataset, size, dispatch):
        config = DataLoaderConfiguration(dispatch_batches=dispatch)
        outer = DataLoader(dataset, size, collate_fn=size and (lambda batches: batches[0]))
        return ids(Accelerator(cpu=True, dataloader_config=config).prepare(outer))

    class Wrapper(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from make()

    found["dispatched"] = error_of(lambda: prepared(make(), None, True))
    found["sharded"] = error_of(lambda: prepared(make(), 1, False))
    found["wrapped"] = error_of(lambda: prepared(Wrapper(), 1, False))
    found["unsharded"] = prepared(make(rank=0, world_size=1, size=20), None, True)

    class Trainer(TrainerMixin, transformers.Trainer):
        pass

    class Saver(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step in points.values()

    def trainer(folder, loader, cls=Trainer, **options):
        quiet = {"report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
        options = {"save_strategy": "no", "label_names": ["id"], **quiet, **options}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, **options)
        made = cls(Model(), arguments, train_dataset=loader)
        made.remove_callback(transformers.PrinterCallback)
        return made

    def trained(made, checkpoint=None):
        made.train(checkpoint)
        dist.barrier()
        return made.model.seen

    for kind, options in KINDS.items():
        sizes = [len(epoch) for epoch in found[f"loop {kind}"]]
        length = {"max_steps": sum(sizes)} if kind in ("plain", "counted") else {}
        folder, points = f"trainer {kind}", {"middle": sizes[0] + 2, "end": sizes[0] + sizes[1]}
        made = trainer(folder, make(**options), **length)
        made.add_callback(Saver)
        seen = iter(trained(made))
        found[folder] = [[next(seen) for _ in range(size)] for size in sizes]
        assert not list(seen)
        for point, step in points.items():
            made = trainer(folder, make(**options), **length)
            found[f"{folder} {point}"] = step, trained(made, f"{folder}/checkpoint-{step}")

    options = {"max_steps": 6, "gradient_accumulation_steps": 3}
    saving = {"save_strategy": "steps", "save_steps": 3}
    found["accumulated"] = trained(trainer("sum", make(), **options, **saving))
    found["accumulated rest"] = trained(trainer("sum", make(), **options), "sum/checkpoint-3")
    trained(trainer("unordered", make(in_order=False), max_steps=3, **saving))
    made = trainer("unordered", make(in_order=False), max_steps=6)
    found["stateless"] = error_of(lambda: made.train("unordered/checkpoint-3"))

    found["predicted"] = made.predict(make(shuffle=False)).predictions.tolist()
    found["uneven"] = error_of(lambda: made.evaluate(make(uneven="allow")))
    found["unmixed"] = error_of(trainer("no", make(), transformers.Trainer, max_steps=3).train)

    accelerator = Accelerator(cpu=True)
    accelerator.register_for_checkpointing(make())
    if rank == 0:
        store = dist.distributed_c10d._get_default_store()
        store.set_timeout(timedelta(seconds=0.2))
        found["saved alone"] = error_of(lambda: accelerator.save_state("alone"))
        store.set_timeout(timedelta(seconds=120))
"""


@pytest.fixture(scope="module")
def hugging_face(tmp_path_factory):
    return launch(tmp_path_factory, HUGGING_FACE, "accelerate", "transformers")


@pytest.mark.parametrize("kind", ["plain", "endless"])
def test_accelerate_runs_whole_epochs_and_resumes_every_rank(hugging_face, kind):
    audit(hugging_face, f"accelerate {kind}", kind)
    assert_resumed(hugging_face, f"accelerate {kind} resumed", kind)


@pytest.mark.parametrize("way", ["dispatched", "sharded", "wrapped", "unmixed"])
def test_sharing_the_rows_out_twice_is_an_error_on_every_rank(hugging_face, way):
    assert all("loses rows" in error and "TrainerMixin" in error for error in hugging_face[way])


def test_accelerate_may_share_out_a_loader_that_does_not(hugging_face):
    assert sorted(flat(flat(hugging_face["unsharded"]))) == list(range(ROWS))


def test_saving_on_one_rank_is_an_error(hugging_face):
    assert "ranks [1]" in hugging_face["saved alone"][0]


@pytest.mark.parametrize("kind", KINDS)
def test_the_trainer_runs_whole_epochs_and_resumes_every_rank(hugging_face, kind):
    audit(hugging_face, f"trainer {kind}", kind)
    for point in ("middle", "end"):
        assert_resumed(hugging_face, f"trainer {kind} {point}", kind)


def test_the_trainer_accumulates_gradients_across_epochs(hugging_face):
    for rank, epochs in enumerate(hugging_face["loop plain"]):
        assert hugging_face["accumulated"][rank] == flat(epochs)[:18]
        assert hugging_face["accumulated rest"][rank] == flat(epochs)[9:18]


def test_the_trainer_refuses_a_checkpoint_with_no_position(hugging_face):
    assert all("ignore_data_skip" in error for error in hugging_face["stateless"])


def test_the_trainer_predicts_every_row(hugging_face):
    assert all(set(rows) == set(range(ROWS)) for rows in hugging_face["predicted"])
    assert all("uneven='allow'" in error for error in hugging_face["uneven"])
