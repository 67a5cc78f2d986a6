"""Which framework is calling a loader.

Frameworks use the same methods as a plain loop, but assume other things of them: that a length
never changes, that rank 0's state is every rank's, or that every rank sees all rows. They don't
announce themselves, so the call stack is the only place to learn of them. It is never read per
batch.
"""

import sys
from collections.abc import Iterator
from types import FrameType

from ..order.ranks import Place

LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_GO_BETWEENS = ("ringfeed", "torch", "torchdata")


def stack() -> Iterator[tuple[str, FrameType]]:
    """The frames of this thread with their modules' names, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def caller() -> str:
    """The package that is calling a loader, directly or through a DataLoader."""
    packages = (module.partition(".")[0] for module, _ in stack())
    return next((package for package in packages if package not in _GO_BETWEENS), "")


def keeps_first_length() -> bool:
    """Whether the caller cuts every epoch to the length that it is told now."""
    return caller() in (*LIGHTNING, "transformers")


def is_saving_for_accelerate() -> bool:
    return caller() == "accelerate" and any(m == "accelerate.checkpointing" for m, _ in stack())


def refuse_second_sharding(place: Place) -> None:
    """Accelerate reads on rank 0 alone, or keeps a part of what each rank reads."""
    if place.world_size == 1 or "accelerate" not in sys.modules:
        return
    for module, frame in stack():
        if module != "accelerate.data_loader":
            continue
        wrapper = type(frame.f_locals.get("self")).__name__
        if wrapper in ("DataLoaderDispatcher", "IterableDatasetShard"):
            raise RuntimeError(
                f"This loader gives each of {place.world_size} ranks its share, and Accelerate "
                "would share that out again, which loses rows. With Accelerate, iterate the loader "
                "itself, with no DataLoader around it. With the Hugging Face Trainer, use "
                "`class MyTrainer(ringfeed.frameworks.TrainerMixin, Trainer): pass`."
            )
