"""An evaluation under the Hugging Face Trainer that sees each row once, and in the data's order.

The Trainer gathers equally many rows from every process at each step, so ranks pad their shares
with repeats. The repeats are cut off before the model sees them, and only the rest is gathered.
"""

import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

_IGNORED_LABEL = -100


class BatchRows(NamedTuple):
    """What a loader tells of a batch's rows, as they were before any transform."""

    rows: int
    own: int  # how many are real. Those come first, and the rest are repeats that pad a step
    places: Any  # int64 [rows, 3], which sort into the data's order. None if shuffled or endless


class Evaluation:
    """One run of `Trainer.evaluation_loop`, which iterates over this object as its data loader."""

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
        with ExitStack() as stack:
            stack.enter_context(_replaced(trainer.args, "average_tokens_across_devices", False))
            for name, value in changes.items():
                stack.enter_context(_replaced(trainer, name, value))
            output = loop(self)
        if (loss := self._mean_loss()) is not None:
            output.metrics[f"{prefix}_loss"] = loss
        predictions, labels = self._in_order((output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=labels, num_samples=self._rows)

    def __iter__(self) -> Iterator[Any]:
        steps = ((batch, self._loader._ringfeed_last_rows()) for batch in self._loader)
        step = next(steps, None)
        is_copy = step is not None and self._is_copy(step[0])
        while step is not None:
            (batch, rows), step = step, next(steps, None)
            self._step = rows._replace(own=0) if is_copy else rows
            self._is_last = step is None
            self._note_rows()
            yield _without_repeats(batch, self._step)

    def _is_copy(self, first_batch: Any) -> bool:
        """Whether an earlier process reads the same rows, as under tensor parallelism."""
        key = self._loader._ringfeed_traits().rank, _checksum(first_batch)
        return bool(_from_all(key).index(key) < self._trainer.accelerator.process_index)

    def _note_rows(self) -> None:
        _, own, places = self._step
        for count, theirs in _from_all((own, None if places is None else places[:own])):
            self._rows += count
            self._places.append(theirs)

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
            return float((labels != _IGNORED_LABEL).sum())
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
    if isinstance(batch, Mapping):
        lengths = {len(value) for value in batch.values() if _has_rows(value)}
        if lengths == {step.rows}:
            return {k: v[: step.own] if _has_rows(v) else v for k, v in batch.items()}
    warnings.warn(
        f"A batch of {step.rows} rows holds values of another length, so its "
        f"{step.rows - step.own} repeated rows can't be cut off, and count in the loss. Change "
        "the number of rows in map_batches or filter, and not in a transform or collate_fn.",
        RuntimeWarning,
        stacklevel=2,
    )
    return batch


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping) or getattr(value, "ndim", 0) > 0


def _checksum(batch: Any) -> list[int]:
    import torch
    from accelerate.utils import recursively_apply

    sums = []

    def add(tensor: Any) -> None:
        sums.append(zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()))

    recursively_apply(add, dict(batch))
    return sums


def _from_all(value: Any) -> list[Any]:
    """Gather `value` from every process, in the order of their ranks."""
    from accelerate.utils import gather_object

    return list(gather_object([value]))


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for a while. It goes on the instance, so it hides a subclass's too."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
