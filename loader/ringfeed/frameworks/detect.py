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
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from packaging.version import InvalidVersion, Version

from ..engine.peers import wait_for_ranks
from ..runtime.ranks import Members, group_store, is_first_on_host, process_group, wait_for_keys

# Older versions lack what a loader relies on. pip holds to these only if an extra is named.
FLOORS = {
    "lightning": "2.5.3",
    "pytorch_lightning": "2.5.3",
    "transformers": "4.57.1",
}

_GO_BETWEENS = ("ringfeed", "torch", "torchdata")  # their frames lie between a loader and its host
_PATIENCE_SECONDS = 30.0
_ALL_STATES = "states"
_KEPT_SAVES = 16  # no process that reads is this many checkpoints behind


def detect(loader: object) -> "Host":
    """The host that is calling one of `loader`'s methods on this thread."""
    if os.environ.get("RINGFEED_DETECT_FRAMEWORKS") == "0":
        return Host()
    modules = {module for module, _ in _stack()}
    if any(module.startswith("torch.distributed.checkpoint.") for module in modules):
        return _DistributedCheckpoint("torch.distributed.checkpoint.state_dict_loader" in modules)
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

    def checkpointed(self, state: dict[str, Any], members: Members = None) -> Any:
        """What the host must save, given this rank's state."""
        return state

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

    def checkpointed(self, state: dict[str, Any], members: Members = None) -> Any:
        is_saving = any(module == "accelerate.checkpointing" for module, _ in _stack())
        return gather(state, members) if is_saving else state


class _DistributedCheckpoint(Host):
    """It flattens a state, loads only the keys that a new loader's has, and keeps one rank's value.

    So every rank gives it one key, whose text holds the states of all.
    """

    def __init__(self, is_loading: bool) -> None:
        self._is_loading = is_loading

    def checkpointed(self, state: dict[str, Any], members: Members = None) -> Any:
        if self._is_loading:  # it stays as it is if the checkpoint has no loader
            return {_ALL_STATES: json.dumps(state)}
        states = gather(state, members, everywhere=True)
        if states is state and state["world_size"] > 1 and process_group():
            raise ValueError("The other ranks' states can't be found from rank=. Pass group=.")
        return {_ALL_STATES: json.dumps(states)}


def unpacked(state: Any) -> Any:
    """The states in what `torch.distributed.checkpoint` was given. Any other stays as it is."""
    first = state[0] if isinstance(state, list | tuple) and state else state
    is_packed = isinstance(first, dict) and isinstance(first.get(_ALL_STATES), str)
    return json.loads(first[_ALL_STATES]) if is_packed else state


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

    def checkpointed(self, state: dict[str, Any], members: Members = None) -> Any:
        """What rank 0's checkpoint must hold. An empty dict says that the position is unknown."""
        if self.fit_loop is None:
            return state
        if not any(frame.f_code.co_name == "on_exception" for _, frame in _stack()):
            return gather(state, members)
        try:  # the other ranks may be anywhere, and the weights must be saved all the same
            states = gather(state, members, patient=False)
        except (TimeoutError, RuntimeError):
            return {}
        apart = isinstance(states, list) and len({(s["epoch"], s["batches"]) for s in states}) > 1
        return {} if apart else states


_HOSTS: dict[str, type[Host]] = {
    "accelerate": _Accelerate,
    "lightning": _Lightning,
    "lightning_fabric": _Lightning,
    "pytorch_lightning": _Lightning,
    "transformers": _Trainer,
}


def gather(
    state: dict[str, Any],
    members: Members = None,
    *,
    patient: bool = True,
    everywhere: bool = False,
) -> Any:
    """Return the list of every rank's state on each host's first process, and `state` elsewhere.

    This is for frameworks that save one process's checkpoint and load it on all. With `everywhere`,
    all get the list. With `patient=False`, the wait is short, and no collective is used.
    """
    if (world_size := state["world_size"]) == 1 or (dist := process_group()) is None:
        return state
    process, processes = dist.get_rank(), dist.get_world_size()
    if (store := group_store(world_size, members)) is None:
        if not patient or processes % world_size:
            return state
        states: list[Any] = [None] * processes  # MPI's group has no store
        dist.all_gather_object(states, state)
        return _one_for_each_rank(states)
    save = store.add(f"saves/{process}", 1)
    store.set(f"state/{save}/{process}", json.dumps(state))
    store.delete_key(f"state/{save - _KEPT_SAVES}/{process}")
    if process and not (everywhere or is_first_on_host()):
        return state
    keys = {other: f"state/{save}/{other}" for other in members or range(processes)}
    if not (patient or wait_for_keys(store, list(keys.values()), _PATIENCE_SECONDS)):
        raise TimeoutError("Some ranks have saved no state.")
    what = "save. Each rank has a position of its own, so save checkpoints on every rank"
    wait_for_ranks(members, keys, what)
    return _one_for_each_rank([json.loads(text) for text in store.multi_get(list(keys.values()))])


def _one_for_each_rank(states: list[Any]) -> list[Any]:
    """Several processes may be the same rank of a loader, as under tensor parallelism."""
    return list({state["rank"]: state for state in states}.values())


def check_version(package: str) -> None:
    """Raise if the imported package states a version below its floor."""
    version = str(getattr(sys.modules.get(package), "__version__", ""))
    floor = FLOORS.get(package, "0")
    try:
        if Version(version).release >= Version(floor).release:  # a pre-release of the floor passes
            return
    except InvalidVersion:
        return
    raise ImportError(
        f"ringfeed supports {package} {floor} and later, but this is {version}. "
        f"Run: pip install '{package}>={floor}'"
    )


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
