"""Loaders as the Hugging Face Trainer's data sets."""

import inspect
import json
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ringfeed_readers.forks import cached_property

from ..records.pack import IGNORED
from ..runtime.ranks import Members
from .causal_lm import CausalBatches, for_causal_lm, is_causal_lm, is_packed
from .detect import check_version, gather

_STATE_FILE = "ringfeed_state.json"


class BatchRows(NamedTuple):
    """What a loader tells of a batch's rows, as they were before any transform."""

    rows: int
    own: int  # how many are real. Those come first, and the rest are repeats that pad a step
    places: Any  # int64 [rows, 3], which sort into the data's order. None if shuffled or endless


class LoaderTraits(NamedTuple):
    """What `TrainerMixin` needs to know of a loader."""

    has_one_length: bool  # `len()` works, and holds for every epoch, resumed ones too
    has_equal_steps: bool
    can_resume: bool
    rank: int
    members: Members


class TrainerMixin:
    """Lets a `transformers.Trainer` take loaders as data sets, and resume and evaluate exactly.

    >>> import transformers  # doctest: +SKIP
    >>> class Trainer(TrainerMixin, transformers.Trainer):  # doctest: +SKIP
    ...     pass
    >>> Trainer(model, arguments, train_dataset=loader).train()  # doctest: +SKIP
    """

    args: Any
    train_dataset: Any
    _ringfeed_epochs: "_EpochAfterEpoch | None" = None

    def __init_subclass__(cls, **options: Any) -> None:
        check_version("transformers")
        super().__init_subclass__(**options)

    def train(self, *args: Any, **options: Any) -> Any:
        if hasattr(super(), "get_resumed_dataloader") or not _is_loader(self.train_dataset):
            return super().train(*args, **options)  # type: ignore[misc]
        # An older Trainer skips with a function of its module, which takes only a DataLoader.
        module = sys.modules["transformers.trainer"]
        skip = module.skip_first_batches

        def skip_unless_loader(dataloader: Any, *args: Any, **options: Any) -> Any:
            if _is_loader(dataloader) or isinstance(dataloader, _EpochAfterEpoch):
                return self.get_resumed_dataloader(dataloader, *args, **options)
            return skip(dataloader, *args, **options)

        with _replaced(module, skip_first_batches=skip_unless_loader):
            return super().train(*args, **options)  # type: ignore[misc]

    def _get_dataloader(self, dataset: Any, *args: Any, **options: Any) -> Any:
        if not _is_loader(dataset):
            return super()._get_dataloader(dataset, *args, **options)  # type: ignore[misc]
        traits: LoaderTraits = dataset._ringfeed_traits()
        if options.get("is_training"):
            kind = _EqualEpochs if traits.has_one_length else _EpochAfterEpoch
            self._ringfeed_epochs = kind(dataset)
            return self._ringfeed_epochs
        if not traits.has_equal_steps:
            raise ValueError(
                "The Trainer gathers every rank's results at each step of an evaluation, so "
                "uneven='allow' would hang. Leave it out, and every row still counts once."
            )
        return _WithoutLength(dataset)

    def get_batch_samples(self, batches: Iterator[Any], *args: Any, **options: Any) -> Any:
        """The Trainer counts labels here, so packed rows must have theirs by then."""
        if _is_loader(self.train_dataset):
            batches = map(self._ringfeed_layout(self.train_dataset), batches)
        return super().get_batch_samples(batches, *args, **options)  # type: ignore[misc]

    def _ringfeed_layout(self, loader: Any) -> Callable[[Any], Any]:
        """What makes a loader's batch into the model's arguments."""
        model = self.model  # type: ignore[attr-defined]
        applies = is_causal_lm(model) and loader._ringfeed_has_packed_rows
        return lambda batch: (
            self._ringfeed_causal.tensors(batch) if applies and is_packed(batch) else batch
        )

    @cached_property
    def _ringfeed_causal(self) -> CausalBatches:
        """It is made at the first batch, when a sharded model is ready to run."""
        return for_causal_lm(self.model)  # type: ignore[attr-defined]

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        loop = super().evaluation_loop  # type: ignore[misc]
        if not isinstance(dataloader, _WithoutLength):
            return loop(dataloader, *args, **options)
        given = inspect.signature(loop).bind(dataloader, *args, **options).arguments
        prefix = given.get("metric_key_prefix", options.get("metric_key_prefix", "eval"))
        evaluation = _Evaluation(self, dataloader.loader)
        return evaluation.run(lambda batches: loop(batches, *args, **options), prefix)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """A loader has no batches to skip: its state has been loaded."""
        if isinstance(dataloader, _EpochAfterEpoch):
            dataloader.trained = num_batches
        if _is_loader(self.train_dataset):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]

    def _save_rng_state(self, output_dir: str) -> None:
        """Save the loader's state. Unlike the Trainer's other savers, this runs on every rank."""
        super()._save_rng_state(output_dir)  # type: ignore[misc]
        loader = self.train_dataset
        if _is_loader(loader) and (traits := loader._ringfeed_traits()).can_resume:
            states = gather(loader.state_dict(), traits.members)
            if self.args.should_save:
                Path(output_dir, _STATE_FILE).write_text(json.dumps(states))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        if checkpoint and _is_loader(self.train_dataset) and not self.args.ignore_data_skip:
            path = Path(checkpoint, _STATE_FILE)
            if not path.exists():
                raise FileNotFoundError(
                    f"{path} is missing, so the loader's position is unknown. To begin the data "
                    "again, set ignore_data_skip=True."
                )
            self.train_dataset.load_state_dict(json.loads(path.read_text()))
            if self._ringfeed_epochs is not None:
                self._ringfeed_epochs.is_resumed = True


def _is_loader(dataset: Any) -> bool:
    return hasattr(type(dataset), "_ringfeed_traits")


class _WithoutLength:
    """Hides a loader's length, from which the Trainer would guess a number of rows."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader


class _EpochAfterEpoch(_WithoutLength):
    """Chains a loader's epochs: given no length, the Trainer resumes as if there were just one."""

    is_resumed = False
    trained = 0  # the batches that the Trainer takes its resumed epoch to have had

    def __iter__(self) -> Iterator[Any]:
        empty = 0
        while empty < 2:  # what a resume has left of an epoch can be empty
            empty += 1
            for batch in self.loader:
                empty = 0
                yield batch


class _EqualEpochs(_EpochAfterEpoch):
    """Cuts the chained epochs into the Trainer's, which it works out from its count of steps.

    They are the loader's own, unless the run was saved with epochs of another length.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.dataset, self._length = getattr(loader, "dataset", None), len(loader)
        self._batches = super().__iter__()

    def __len__(self) -> int:
        return self._length

    def set_epoch(self, epoch: int) -> None:
        if not self.is_resumed:
            self.loader.set_epoch(epoch)
            self._batches = super().__iter__()

    def __iter__(self) -> Iterator[Any]:
        trained, self.trained = self.trained, 0
        return islice(self._batches, self._length - trained)


class _Evaluation:
    """One run of `Trainer.evaluation_loop`, which iterates over this object as its data loader.

    It sees each row once, and in the data's order. The Trainer gathers from every process at each
    step, so a rank may have to pad its share with repeats. The repeats are cut off before the model
    sees them, and only the rest is gathered.
    """

    def __init__(self, trainer: Any, loader: Any) -> None:
        self._trainer, self._loader = trainer, loader
        self._step = BatchRows(0, 0, None)
        self._is_last = False
        self._loss: Any = None  # this step's loss, until the Trainer has gathered it
        self._weighted_losses: list[tuple[float, float]] = []
        self._rows = 0  # how many real rows all processes have seen
        self._places: list[Any] = []  # where each of them lies in the data, in the order gathered

    def run(self, loop: Callable[[Any], Any], prefix: str) -> Any:
        """Call the Trainer's `loop`, and correct the loss and the order in its output."""
        trainer = self._trainer
        changes: dict[str, Any] = {
            "gather_function": self._gather,
            "prediction_step": partial(self._predict, trainer.prediction_step),
        }
        if trainer.compute_metrics is not None:
            changes["compute_metrics"] = partial(self._metrics, trainer.compute_metrics)
        with (
            _replaced(trainer, **changes),
            _replaced(self._loader, _ringfeed_may_pad=True),
            _replaced(trainer.args, average_tokens_across_devices=False),
        ):
            output = loop(self)
        if (loss := self._mean_loss()) is not None:
            output.metrics[f"{prefix}_loss"] = loss
        predictions, labels = self._in_order((output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=labels, num_samples=self._rows)

    def __iter__(self) -> Iterator[Any]:
        steps = ((batch, self._loader._ringfeed_last_rows()) for batch in self._loader)
        step = next(steps, None)
        lay_out = self._trainer._ringfeed_layout(self._loader)
        is_copy = step is not None and self._is_copy(lay_out(step[0]))
        while step is not None:
            (batch, rows), step = step, next(steps, None)
            self._step = rows._replace(own=0) if is_copy else rows
            self._is_last = step is None
            _, own, places = self._step
            for count, theirs in _from_all((own, None if places is None else places[:own])):
                self._rows += count
                self._places.append(theirs)
            yield lay_out(_without_repeats(batch, self._step))

    def _is_copy(self, first_batch: Any) -> bool:
        """Whether an earlier process reads the same rows, as under tensor parallelism."""
        import torch
        from accelerate.utils import recursively_apply

        checksums = []

        def add(tensor: Any) -> None:
            data = tensor.cpu().contiguous().view(-1).view(torch.uint8)
            checksums.append(zlib.crc32(data.numpy()))

        recursively_apply(add, dict(first_batch))
        key = self._loader._ringfeed_traits().rank, checksums
        return bool(_from_all(key).index(key) < self._trainer.accelerator.process_index)

    def _predict(self, predict: Any, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        weight = self._weight_of(inputs) if self._step.own else 0
        self._loss, logits, labels = predict(model, inputs, *args, **options)
        if self._loss is not None and weight:
            self._weighted_losses.append((float(self._loss.mean()), weight))
        return self._loss, logits, labels

    def _weight_of(self, inputs: Any) -> float:
        """How many terms a batch's loss is the mean of: its labels, or else its rows."""
        import torch

        count = self._trainer._get_num_items_in_batch([inputs], self._trainer.args.device)
        if count is not None:
            return float(torch.as_tensor(count).sum())
        labels = inputs.get("labels")
        if isinstance(labels, torch.Tensor) and not labels.is_floating_point():
            return float((labels != IGNORED).sum())
        return self._step.own

    def _mean_loss(self) -> float | None:
        pairs = [pair for theirs in _from_all(self._weighted_losses) for pair in theirs]
        if self._trainer.args.logging_nan_inf_filter:
            pairs = [(loss, weight) for loss, weight in pairs if np.isfinite(loss)] or pairs
        if not pairs:
            return None
        losses, weights = zip(*pairs, strict=True)
        return float(np.average(losses, weights=weights))

    def _gather(self, value: Any) -> Any:
        """Gather a result of the step. The loss comes first, repeated for a guessed row count."""
        from accelerate.utils import recursively_apply

        if self._loss is not None:
            loss, self._loss = self._loss.mean(), None
            return self._gather_rows(loss.repeat(self._step.rows))
        if self._trainer.args.eval_use_gather_object:
            own = value if self._step.own else []
            return self._trainer.accelerator.gather_for_metrics(own, use_gather_object=True)
        return recursively_apply(self._gather_rows, value)

    def _gather_rows(self, tensor: Any) -> Any:
        """Join every process's tensor, without the rows of repeats."""
        import torch

        accelerator, (rows, own, _) = self._trainer.accelerator, self._step
        tensor = torch.atleast_1d(tensor)
        kept = own if own == 0 or len(tensor) == rows else len(tensor)
        counts = accelerator.gather(torch.tensor([kept], device=tensor.device)).tolist()
        padded = accelerator.pad_across_processes(tensor, dim=0)
        parts = accelerator.gather(padded).split(len(padded))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    def _metrics(self, compute: Callable[..., Any], prediction: Any, **options: Any) -> Any:
        if self._trainer.args.batch_eval_metrics:
            return compute(prediction, **options | {"compute_result": self._is_last})
        names = ("predictions", "label_ids", "inputs", "losses")
        parts = self._in_order({name: getattr(prediction, name, None) for name in names})
        return compute(type(prediction)(**parts), **options)

    def _in_order(self, results: Any) -> Any:
        """Sort into the data's order each array in `results` that has an entry for every row."""
        from accelerate.utils import recursively_apply

        if not self._places or any(places is None for places in self._places):
            return results
        order = np.lexsort(np.concatenate(self._places).T[::-1])
        if not self._trainer.args.eval_do_concat_batches or (np.diff(order) == 1).all():
            return results

        def has_all_rows(value: Any) -> bool:
            return isinstance(value, np.ndarray) and value.shape[:1] == order.shape

        return recursively_apply(lambda array: array[order], results, test_type=has_all_rows)


def _without_repeats(batch: Any, step: BatchRows) -> Any:
    """Cut off a batch's repeats. A batch of nothing else still runs, as other ranks may wait."""
    if step.own in (0, step.rows):
        return batch
    if isinstance(batch, pa.RecordBatch):
        return batch[: step.own]
    if isinstance(batch, Mapping):
        lengths = {len(value) for value in batch.values() if _has_rows(value)}
        if lengths == {step.rows}:
            return {k: v[: step.own] if _has_rows(v) else v for k, v in batch.items()}
    raise ValueError(
        f"A batch of {step.rows} rows holds values of another length, so its "
        f"{step.rows - step.own} repeated rows can't be cut off, and would count in the loss. Give "
        "this loader no shuffle=, uneven=, drop_last= or valid_column=, so that it repeats none."
    )


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping) or getattr(value, "ndim", 0) > 0


def _from_all(value: Any) -> list[Any]:
    """Gather `value` from every process, in the order of their ranks."""
    from accelerate.utils import gather_object

    return list(gather_object([value]))


@contextmanager
def _replaced(owner: Any, **changes: Any) -> Iterator[None]:
    """Set attributes for a while. They go on the instance, so they hide a subclass's too."""
    own = vars(owner)
    before = {name: own[name] for name in changes if name in own}
    own.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del own[name]
        own.update(before)
