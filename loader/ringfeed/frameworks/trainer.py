"""Loaders as the Hugging Face Trainer's data sets."""

import inspect
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from .checkpoints import gather
from .detect import refuse_if_old, warn_if_old
from .evaluation import Evaluation

_STATE_FILE = "ringfeed_state.json"


class Traits(NamedTuple):
    """What `TrainerMixin` needs to know of a loader."""

    has_one_length: bool  # `len()` works, and holds for every epoch, resumed ones too
    has_equal_steps: bool
    can_resume: bool
    rank: int


class TrainerMixin:
    """Lets a `transformers.Trainer` take loaders as data sets, and resume and evaluate exactly.

    >>> import transformers  # doctest: +SKIP
    >>> class Trainer(TrainerMixin, transformers.Trainer):  # doctest: +SKIP
    ...     pass
    >>> Trainer(model, arguments, train_dataset=loader).train()  # doctest: +SKIP
    """

    args: Any
    train_dataset: Any

    def __init_subclass__(cls, **options: Any) -> None:
        refuse_if_old("transformers")
        warn_if_old("accelerate")
        super().__init_subclass__(**options)

    def train(self, *args: Any, **options: Any) -> Any:
        if hasattr(super(), "get_resumed_dataloader") or not _is_loader(self.train_dataset):
            return super().train(*args, **options)  # type: ignore[misc]
        with _skipping_no_loader():
            return super().train(*args, **options)  # type: ignore[misc]

    def _get_dataloader(self, dataset: Any, *args: Any, **options: Any) -> Any:
        if not _is_loader(dataset):
            return super()._get_dataloader(dataset, *args, **options)  # type: ignore[misc]
        traits: Traits = dataset._ringfeed_traits()
        if options.get("is_training"):
            return dataset if traits.has_one_length else _EpochAfterEpoch(dataset)
        if not traits.has_equal_steps:
            raise ValueError(
                "The Trainer gathers every rank's results at each step of an evaluation, so "
                "uneven='allow' would hang. Use 'pad', whose repeats are left out of the results."
            )
        return _WithoutLength(dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        loop = super().evaluation_loop  # type: ignore[misc]
        if not isinstance(dataloader, _WithoutLength):
            return loop(dataloader, *args, **options)
        given = inspect.signature(loop).bind(dataloader, *args, **options).arguments
        prefix = given.get("metric_key_prefix", options.get("metric_key_prefix", "eval"))
        evaluation = Evaluation(self, dataloader.loader)
        return evaluation.run(lambda batches: loop(batches, *args, **options), prefix)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """A loader has no batches to skip: its state has been loaded."""
        if _is_loader(self.train_dataset):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]

    def _save_rng_state(self, output_dir: str) -> None:
        """Save the loader's state. Unlike the Trainer's other savers, this runs on every rank."""
        super()._save_rng_state(output_dir)  # type: ignore[misc]
        if _is_loader(self.train_dataset) and self.train_dataset._ringfeed_traits().can_resume:
            states = gather(self.train_dataset.state_dict())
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


@contextmanager
def _skipping_no_loader() -> Iterator[None]:
    """Stand in for `get_resumed_dataloader`, which only recent versions of transformers have.

    An older Trainer calls a function of its own module instead. That function takes only a
    DataLoader, so it is replaced for as long as the Trainer trains.
    """
    names = vars(sys.modules["transformers.trainer"])
    original = names["skip_first_batches"]

    def skip_first_batches(dataloader: Any, *args: Any, **options: Any) -> Any:
        if _is_loader(dataloader) or isinstance(dataloader, _EpochAfterEpoch):
            return dataloader
        return original(dataloader, *args, **options)

    names["skip_first_batches"] = skip_first_batches
    try:
        yield
    finally:
        names["skip_first_batches"] = original


def _is_loader(dataset: Any) -> bool:
    return hasattr(type(dataset), "_ringfeed_traits")


class _WithoutLength:
    """Hides a loader's length, from which the Trainer would guess a number of rows."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)


class _EpochAfterEpoch(_WithoutLength):
    """Chains a loader's epochs: given no length, the Trainer resumes as if there were just one."""

    def __iter__(self) -> Iterator[Any]:
        empty = 0
        while empty < 2:  # what a resume has left of an epoch can be empty
            empty += 1
            for batch in self.loader:
                empty = 0
                yield batch
