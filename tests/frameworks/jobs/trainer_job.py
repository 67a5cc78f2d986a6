"""One rank of the scenarios in test_trainer.py."""

import torch
import torch.distributed as dist
import transformers
import transformers.trainer  # before the ranks fork, as transformers loads its parts on demand
from common import KINDS, error_of, make, run
from model import Model

from ringfeed.frameworks.trainer import TrainerMixin

SAVING = {"save_strategy": "steps", "save_steps": 3}


class Trainer(TrainerMixin, transformers.Trainer):
    pass


class Saver(transformers.TrainerCallback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step in self.steps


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


def save_and_resume(found):
    for kind, options in KINDS.items():
        sizes = [len(epoch) for epoch in found[f"loop {kind}"]]
        length = {"max_steps": sum(sizes)} if kind == "plain" else {}
        folder, points = f"trainer {kind}", {"middle": sizes[0] + 2, "end": sizes[0] + sizes[1]}
        made = trainer(folder, make(**options), **length)
        made.add_callback(Saver(list(points.values())))
        seen = iter(trained(made))
        found[folder] = [[next(seen) for _ in range(size)] for size in sizes]
        assert not list(seen)
        for point, step in points.items():
            made = trainer(folder, make(**options), **length)
            found[f"{folder} {point}"] = step, trained(made, f"{folder}/checkpoint-{step}")


def resume_from_one_rank(found):
    """The rest of the saved epoch is shorter than the Trainer works out from its steps."""
    alone = make(**KINDS["counted"], rank=0, world_size=1)
    before = trained(trainer("one", alone, max_steps=3, **SAVING))
    made = trainer("one", make(**KINDS["counted"]), num_train_epochs=3)
    found["from one rank"] = before, trained(made, "one/checkpoint-3")


def accumulate(found):
    options = {"max_steps": 6, "gradient_accumulation_steps": 3}
    found["accumulated"] = trained(trainer("sum", make(), **options, **SAVING))
    found["accumulated rest"] = trained(trainer("sum", make(), **options), "sum/checkpoint-3")


def resume_a_plain_dataset(found):
    """After loaders have trained, the Trainer still skips what another data set has given."""
    rows = [{"id": number, "x": 0.0} for number in range(96)]
    options = {"max_steps": 5, "remove_unused_columns": False}
    found["listed"] = trained(trainer("listed", rows, **options, **SAVING))
    found["listed rest"] = trained(trainer("listed", rows, **options), "listed/checkpoint-3")
    found["skipper"] = transformers.trainer.skip_first_batches.__module__


def refuse_and_predict(found):
    trained(trainer("unordered", make(in_order=False), max_steps=3, **SAVING))
    made = trainer("unordered", make(in_order=False), max_steps=6)
    found["stateless"] = error_of(lambda: made.train("unordered/checkpoint-3"))

    found["predicted"] = made.predict(make(shuffle=False)).predictions.tolist()
    found["uneven"] = error_of(lambda: made.evaluate(make(uneven="allow")))
    found["unmixed"] = error_of(trainer("no", make(), transformers.Trainer, max_steps=3).train)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    # On CPU ranks, transformers 4 loads its optimizer to "cpu:0", which torch doesn't know.
    torch.serialization.register_package(99, lambda _: None, lambda storage, _: storage)
    run(
        save_and_resume,
        resume_from_one_rank,
        accumulate,
        resume_a_plain_dataset,
        refuse_and_predict,
    )
