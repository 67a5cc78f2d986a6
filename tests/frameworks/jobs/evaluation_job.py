"""One rank of the scenarios in test_evaluation.py."""

import json
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers
import transformers.models.llama.modeling_llama
import transformers.trainer  # before the ranks fork, as transformers loads its parts on demand
from accelerate import Accelerator
from common import make, run

import ringfeed
from helpers.sequences import length_of, tiny_llama, write_sequences
from ringfeed.frameworks.trainer import TrainerMixin


class Trainer(TrainerMixin, transformers.Trainer):
    pass


class Echo(torch.nn.Module):
    """It predicts each row's id, and its loss is their mean."""

    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Linear(1, 1)

    def forward(self, id, x=None):
        return {"loss": id.double().mean(), "logits": id}


def trainer(model, compute_metrics=None, **options):
    quiet = {"report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments("out", use_cpu=True, **quiet, **options)
    made = Trainer(model, arguments, compute_metrics=compute_metrics)
    made.remove_callback(transformers.PrinterCallback)
    return made


def loaders():
    rank, records = dist.get_rank(), ringfeed.read("data")
    options = {"num_workers": 0, "tensors": ["id"]}
    few = records.filter(lambda batch: [i < 60 or i % 50 == 0 for i in batch["id"].to_pylist()])
    own = [{"id": number} for number in range(rank, 200, 2)]
    return {
        "files": make(shuffle=False),
        "sequential": ringfeed.Loader(ringfeed.read("rows.csv"), 16, **options),
        "dataset": ringfeed.Loader([{"id": number} for number in range(101)], 8, num_workers=0),
        "filtered": ringfeed.Loader(few, 16, **options),
        "one row": ringfeed.Loader([{"id": 7}], 8, num_workers=0),
        "shuffled": make(),
        "copies": make(shuffle=False, rank=0, world_size=1),
        "shared by hand": ringfeed.Loader(own, 16, rank=0, world_size=1, num_workers=0),
    }


def predict(found):
    def metrics(prediction):
        return {"seen": json.dumps([prediction.label_ids.tolist(), len(prediction.losses)])}

    made = trainer(Echo(), metrics, label_names=["id"], include_for_metrics=["loss"])
    for name, loader in loaders().items():
        output = made.predict(loader)
        found[name] = output.predictions.tolist(), output.metrics, made.evaluate(loader)
    found["restored"] = made.compute_metrics is metrics and "prediction_step" not in vars(made)


def measure_by_batch(found):
    seen = []

    def metrics(prediction, compute_result):
        seen.extend(prediction.predictions.tolist())
        return {"seen": json.dumps(sorted(seen))} if compute_result else None

    made = trainer(Echo(), metrics, label_names=["id"], batch_eval_metrics=True)
    found["by batch"] = made.evaluate(make(shuffle=False))["eval_seen"]


def label(batch):
    """The first token is never predicted, and versions of the Trainer differ on counting it."""
    rows = batch["tokens"].to_pylist()
    return {"tokens": rows, "labels": [[-100, *row[1:]] for row in rows]}


def measure_tokens(found):
    model = tiny_llama(vocabulary=64)
    ids = ringfeed.Pad("tokens", fill=0, dtype="int64")
    tensors = {"input_ids": ids, "labels": ringfeed.Pad("labels", fill=-100, dtype="int64")}
    options = {"bucket_by": "tokens", "max_tokens": 300, "tensors": tensors, "num_workers": 0}
    output = trainer(model).predict(
        ringfeed.Loader(ringfeed.read("sequences").map_batches(label), 16, **options)
    )
    rows = [torch.full((1, length_of(row)), row) for row in range(61) if length_of(row) > 1]
    weights = [row.numel() - 1 for row in rows]
    losses = [model(row, labels=row).loss.item() for row in rows]
    found["token loss"] = output.metrics["test_loss"], np.average(losses, weights=weights)
    found["token rows"] = [labels[labels >= 0].tolist() for labels in output.label_ids]


def gather_with_accelerate(found):
    accelerator, kept = Accelerator(cpu=True), []
    for batch in make(shuffle=False, valid_column="valid"):
        kept += accelerator.gather_for_metrics(
            batch["id"][batch["valid"]].tolist(), use_gather_object=True
        )
    found["accelerate"] = sorted(kept)


def write_files(found):
    if dist.get_rank() == 0:
        with open("rows.csv", "w") as file:
            file.write("id,text\n" + "".join(f"{n},{'x' * 500}\n" for n in range(301)))
        write_sequences(Path("sequences"), [40, 21])
    dist.barrier()


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    run(write_files, predict, measure_by_batch, measure_tokens, gather_with_accelerate)
