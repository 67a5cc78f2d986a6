"""Which framework is calling a loader, and what it assumes.

Frameworks use the same methods as a plain loop, but assume other things of them: that a length
never changes, that rank 0's state is every rank's, or that every rank sees all rows. They don't
announce themselves, so the call stack is the only place to learn of them. It is never read per
batch, and not at all with RINGFEED_DETECT_FRAMEWORKS=0.
"""

import os
import sys
from typing import Any

from . import lightning, versions
from .checkpoints import gather
from .lightning import caller, stack

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


class Host:
    """The caller of one of a loader's methods. This one assumes nothing."""

    keeps_first_length = False  # it cuts every epoch to the length that it is told now
    names_epochs_on_all_ranks = False  # even where only one of them will iterate
    shares_out_again = False  # it reads on rank 0 alone, or keeps a part of what each rank reads
    fit_loop: Any = None  # Lightning's, if it is calling for training data

    def checkpointed(self, state: dict[str, Any]) -> Any:
        """What it must save, given this rank's state."""
        return state

    def lacks_position(self, state: Any) -> bool:
        """Whether a state is what it saved where there was none to save."""
        return False

    def refuse_second_sharding(self, world_size: int) -> None:
        if world_size > 1 and self.shares_out_again:
            raise RuntimeError(
                f"This loader gives each of {world_size} ranks its share, and Accelerate "
                "would share that out again, which loses rows. With Accelerate, iterate the loader "
                "itself, with no DataLoader around it. With the Hugging Face Trainer, use "
                "`class MyTrainer(ringfeed.frameworks.TrainerMixin, Trainer): pass`."
            )


class _Trainer(Host):
    keeps_first_length = True


class _Accelerate(Host):
    names_epochs_on_all_ranks = True

    def checkpointed(self, state: dict[str, Any]) -> Any:
        is_saving = any(module == "accelerate.checkpointing" for module, _ in stack())
        return gather(state) if is_saving else state


class _Lightning(Host):
    keeps_first_length = True

    def __init__(self) -> None:
        self.fit_loop = lightning.fit_loop()
        if self.fit_loop is not None:
            versions.require(type(self.fit_loop).__module__.partition(".")[0])

    def checkpointed(self, state: dict[str, Any]) -> Any:
        return state if self.fit_loop is None else lightning.checkpointed(state)

    def lacks_position(self, state: Any) -> bool:
        return lightning.is_unknown(state)


_HOSTS: dict[str, type[Host]] = {"accelerate": _Accelerate, "transformers": _Trainer}
_HOSTS |= dict.fromkeys(_LIGHTNING, _Lightning)


def detect(loader: object) -> Host:
    if os.environ.get("RINGFEED_DETECT_FRAMEWORKS") == "0":
        return Host()
    callers = {module.partition(".")[0] for module, _ in stack()}
    for package in callers & {"accelerate", "torchdata"}:
        versions.warn_if_old(package)
    host = _HOSTS.get(caller(type(loader)), Host)()
    host.shares_out_again = _is_under_accelerates_sharding()
    return host


def _is_under_accelerates_sharding() -> bool:
    if "accelerate" not in sys.modules:
        return False
    frames = (frame for module, frame in stack() if module == "accelerate.data_loader")
    wrappers = {type(frame.f_locals.get("self")).__name__ for frame in frames}
    return not wrappers.isdisjoint(("DataLoaderDispatcher", "IterableDatasetShard"))
