"""Which framework is calling a loader, what it assumes, and what it must save in a checkpoint.

Frameworks use the same methods as a plain loop, but assume other things of them: that a length
never changes, that rank 0's state is every rank's, or that every rank sees all rows. They don't
announce themselves, so the call stack is the only place to learn of them. The stack is never read
per batch, and not at all with RINGFEED_DETECT_FRAMEWORKS=0.
"""

import inspect
import json
import os
import sys
import time
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from packaging.version import InvalidVersion, Version

from ..runtime.ranks import RankInfo, group_store, is_first_on_host, process_group, wait_for_keys

# The oldest versions that loaders work with. pip holds to these only if an extra is named.
FLOORS = {
    "accelerate": "1.1",
    "lightning": "2.5.3",
    "pytorch_lightning": "2.5.3",
    "torchdata": "0.11",
    "transformers": "4.57.1",
}
# Older versions of these are only untested. The others' lack something that a loader relies on.
_MAY_BE_OLDER = {"accelerate", "torchdata"}

_GO_BETWEENS = ("ringfeed", "torch", "torchdata")  # their frames lie between a loader and its host
_PATIENCE_SECONDS = 30.0
_KEPT_SAVES = 16  # no process that reads is this many checkpoints behind


def detect(loader: object) -> "Host":
    """The host that is calling one of `loader`'s methods on this thread."""
    if os.environ.get("RINGFEED_DETECT_FRAMEWORKS") == "0":
        return Host()
    for package in _MAY_BE_OLDER & {module.partition(".")[0] for module, _ in _stack()}:
        check_version(package)
    host = _HOSTS.get(_caller(type(loader)), Host)()
    frames = (frame for module, frame in _stack() if module == "accelerate.data_loader")
    wrappers = {type(frame.f_locals.get("self")).__name__ for frame in frames}
    host.shares_out_again = bool(wrappers & {"DataLoaderDispatcher", "IterableDatasetShard"})
    return host


class Host:
    """The caller of one of a loader's methods. The base class is a plain loop, with no demands."""

    keeps_first_length = False  # it cuts every epoch to the first length that it is told
    names_epochs_on_all_ranks = False  # it calls `set_epoch` even on ranks that won't iterate
    shares_out_again = False  # it reads on rank 0 alone, or keeps a part of what each rank reads
    fit_loop: Any = None  # Lightning's fit loop, if it is calling for training data

    def checkpointed(self, state: dict[str, Any]) -> Any:
        """What the host must save, given this rank's state."""
        return state

    def lacks_position(self, state: Any) -> bool:
        """Whether `state` is the placeholder that was saved when the position was unknown."""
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
        is_saving = any(module == "accelerate.checkpointing" for module, _ in _stack())
        return gather(state) if is_saving else state


class _Lightning(Host):
    keeps_first_length = True

    def __init__(self) -> None:
        for module, frame in _stack():
            if module.endswith(".loops.evaluation_loop"):  # the fit loop also runs validation
                break
            if module.endswith(".loops.fit_loop"):
                self.fit_loop = frame.f_locals["self"]
                check_version(module.partition(".")[0])
                break

    def checkpointed(self, state: dict[str, Any]) -> Any:
        """What rank 0's checkpoint must hold. An empty dict says that the position is unknown."""
        if self.fit_loop is None:
            return state
        if not any(frame.f_code.co_name == "on_exception" for _, frame in _stack()):
            return gather(state)
        try:  # the other ranks may be anywhere, and the weights must be saved all the same
            states = gather(state, patient=False)
        except (TimeoutError, RuntimeError):
            return {}
        apart = isinstance(states, list) and len({(s["epoch"], s["batches"]) for s in states}) > 1
        return {} if apart else states

    def lacks_position(self, state: Any) -> bool:
        if state != {}:
            return False
        warnings.warn(
            "This checkpoint has no position in the data, so the epoch, or an endless stream, "
            "begins again and repeats rows. An exact resume needs files rather than a pipe, "
            "in_order=True, and a checkpoint that all ranks saved at the same step.",
            stacklevel=2,
        )
        return True


_HOSTS: dict[str, type[Host]] = {
    "accelerate": _Accelerate,
    "lightning": _Lightning,
    "lightning_fabric": _Lightning,
    "pytorch_lightning": _Lightning,
    "transformers": _Trainer,
}


def gather(state: dict[str, Any], *, patient: bool = True) -> Any:
    """Return the list of every rank's state on each host's first process, and `state` elsewhere.

    This is for frameworks that save one process's checkpoint and load it on all. The states travel
    through the process group's store: if only some ranks were saving, a collective would meet the
    others' all-reduce, and hang or crash with no word of why.

    With `patient=False`, the wait for the other ranks is short, and no collective is used.
    """
    rank = RankInfo(state["rank"], state["world_size"])
    if rank.world_size == 1 or (dist := process_group()) is None:
        return state
    process, processes = dist.get_rank(), dist.get_world_size()
    if (store := group_store(rank)) is None:
        if not patient or processes % rank.world_size:
            return state
        states: list[Any] = [None] * processes  # MPI's group has no store
        dist.all_gather_object(states, state)
        return _one_for_each_rank(states)
    save = store.add(f"saves/{process}", 1)
    store.set(f"state/{save}/{process}", json.dumps(state))
    store.delete_key(f"state/{save - _KEPT_SAVES}/{process}")
    if process and not is_first_on_host():
        return state
    keys = [f"state/{save}/{other}" for other in range(processes)]
    began = time.monotonic()
    limit = store.timeout.total_seconds() if patient else _PATIENCE_SECONDS
    if limit > _PATIENCE_SECONDS and not wait_for_keys(store, keys, _PATIENCE_SECONDS):
        warnings.warn(_who_is_late(store, keys, _PATIENCE_SECONDS), RuntimeWarning, stacklevel=2)
    if not wait_for_keys(store, keys, began + limit - time.monotonic()):
        raise TimeoutError(_who_is_late(store, keys, limit))
    return _one_for_each_rank([json.loads(text) for text in store.multi_get(keys)])


def _one_for_each_rank(states: list[Any]) -> list[Any]:
    """Several processes may be the same rank of a loader, as under tensor parallelism."""
    return list({state["rank"]: state for state in states}.values())


def _who_is_late(store: Any, keys: list[str], waited: float) -> str:
    late = [number for number, key in enumerate(keys) if not store.check([key])]
    return (
        f"A checkpoint has waited {waited:.0f} s for the loaders of ranks {late[:8]}. "
        "Each rank has a position of its own, so save checkpoints on every rank."
    )


def check_version(package: str) -> None:
    """Raise or warn if the imported package states a version below its floor."""
    version = str(getattr(sys.modules.get(package), "__version__", ""))
    floor = FLOORS.get(package, "0")
    try:
        if Version(version).release >= Version(floor).release:  # a pre-release of the floor passes
            return
    except InvalidVersion:
        return
    message = (
        f"ringfeed supports {package} {floor} and later, but this is {version}. "
        f"Run: pip install '{package}>={floor}'"
    )
    if package not in _MAY_BE_OLDER:
        raise ImportError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _stack() -> Iterator[tuple[str, FrameType]]:
    """The frames of this thread with their modules' names, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def _caller(loader_type: type) -> str:
    """The package that is calling a loader: directly, or through a DataLoader or an override."""
    methods = _code_of(loader_type)
    for module, frame in _stack():
        package = module.partition(".")[0]
        if package not in _GO_BETWEENS and id(frame.f_code) not in methods:
            return package
    return ""


@lru_cache(maxsize=64)
def _code_of(kind: type) -> dict[int, CodeType]:
    """The code objects of a class's methods, their decorators and their inner functions, by id."""
    found: dict[int, CodeType] = {}
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    while members:
        member = members.pop()
        if inspect.isfunction(member):
            members += [member.__code__, getattr(member, "__wrapped__", None)]
        elif isinstance(member, CodeType):
            found[id(member)] = member
            members += member.co_consts
    return found
