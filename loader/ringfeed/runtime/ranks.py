"""Which of a job's processes share this host, by what launchers and the process group tell."""

import json
import os
import re
import socket
import sys
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from ringfeed_readers.memory import ceil_div

from . import system

# torch's default process group, where there is one. torch is never imported here.

_ASK_SECONDS = 0.005

_neighbours: "WeakKeyDictionary[Any, list[int]]" = WeakKeyDictionary()  # by group


def process_group() -> Any:
    """`torch.distributed`, if it is initialised."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def default_store() -> Any:
    """Our part of the group's store. None with no group, or with MPI's, whose store is a dummy."""
    dist = process_group()
    if dist is None or dist.get_backend() == "mpi":
        return None
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # a store may outlive a restart
    return dist.PrefixStore(f"ringfeed/{attempt}", dist.distributed_c10d._get_default_store())


def wait_for_keys(store: Any, keys: list[str], seconds: float) -> bool:
    """Poll the store, and say whether all the keys were set within `seconds`."""
    deadline = time.monotonic() + seconds
    while not store.check(keys):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_ASK_SECONDS)
    return True


def neighbours(patience: float | None) -> list[int] | None:
    """The group's processes on this host, once each has called this to name its own.

    None if that takes over `patience` seconds, which defaults to the store's timeout.
    """
    if (dist := process_group()) is None:
        return None
    if dist.group.WORLD not in _neighbours:
        if (hosts := _exchange_hosts(dist, patience)) is None:
            return None
        ours = hosts[dist.get_rank()]
        _neighbours[dist.group.WORLD] = [rank for rank, host in enumerate(hosts) if host == ours]
    return _neighbours[dist.group.WORLD]


def _exchange_hosts(dist: Any, patience: float | None) -> list[bytes] | None:
    is_fork = sys.modules["torch.utils.data"].get_worker_info() is not None
    if is_fork or (store := default_store()) is None:  # a fork shares its parent's connection
        return None
    keys = [f"host/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], socket.gethostname())
    seconds = store.timeout.total_seconds() if patience is None else patience
    return list(store.multi_get(keys)) if wait_for_keys(store, keys, seconds) else None


class OnHost(NamedTuple):
    """This process among those of its host."""

    rank: int
    size: int


class Launch(NamedTuple):
    variable: str  # that holds the number of tasks
    tasks: int
    on_host: OnHost | None


# The variables for all tasks, for a task's number on its host, and for that host's tasks.
_MPI = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)


def launches() -> list[Launch]:
    """What mpirun and srun say that they started. A task may have started processes of its own."""
    found = []
    for tasks, rank, size in _MPI:
        if tasks in os.environ:
            is_placed = rank in os.environ and size in os.environ
            place = OnHost(int(os.environ[rank]), int(os.environ[size])) if is_placed else None
            found.append(Launch(tasks, int(os.environ[tasks]), place))
    if slurm := _slurm():
        found.append(slurm)
    return found


def on_host(rank: int, world_size: int, patience: float | None) -> OnHost | None:
    """None if nothing tells. `patience` is for the group's other processes, as in `neighbours`."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        size = int(os.environ["LOCAL_WORLD_SIZE"])
        return OnHost(int(os.environ.get("LOCAL_RANK", rank % size)), size)
    for launch in launches():
        if launch.tasks == world_size and launch.on_host:
            return launch.on_host
    hosts = len(json.loads(os.environ.get("SM_HOSTS", "[]")))  # of a SageMaker job
    if world_size in (1, hosts):
        return OnHost(0, 1)
    if hosts == 1:
        return OnHost(rank, world_size)
    dist = process_group()
    if dist and dist.get_world_size() == world_size and (ranks := neighbours(patience)):
        return OnHost(ranks.index(dist.get_rank()), len(ranks))
    return None


def is_first_on_host() -> bool:
    """Whether the launcher says so."""
    if "LOCAL_RANK" in os.environ:
        return os.environ["LOCAL_RANK"] == "0"
    return any(launch.on_host and launch.on_host.rank == 0 for launch in launches()[:1])


def _slurm() -> Launch | None:
    """A batch script has the job's variables though it is one process, but has no step's."""
    variable = "SLURM_STEP_NUM_TASKS"
    if variable not in os.environ and os.environ.get("SLURM_PROCID", "0") != "0":
        variable = "SLURM_NTASKS"
    if variable not in os.environ:
        return None
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE")
    sizes: list[int] = []
    for size, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed or ""):  # as in "4(x3),2"
        sizes += [int(size)] * int(repeats or 1)
    node, place = int(os.environ.get("SLURM_NODEID", 0)), None
    if node < len(sizes) and "SLURM_LOCALID" in os.environ:
        place = OnHost(int(os.environ["SLURM_LOCALID"]), sizes[node])
    return Launch(variable, int(os.environ[variable]), place)


# How many cores this rank may use.

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_PATIENCE_SECONDS = 2.0  # for the other ranks, which may never use a loader


def rank_cores(*, ask_others: bool = True) -> int:
    """Those that it is pinned to, and at most an even part of what the host's ranks draw on."""
    ranks = _ranks_on_host(_PATIENCE_SECONDS if ask_others else 0)
    if not system.AVAILABLE:
        return max((os.cpu_count() or 1) // ranks, 1)
    own = os.sched_getaffinity(0)
    common = own if ranks == 1 else own | _launchers_cores()
    return max(min(len(own), min([len(common), *_quotas()]) // ranks), 1)


def own_cores() -> int:
    """All that this process may use, for work that the other ranks wait for."""
    if not system.AVAILABLE:
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *_quotas()])


def spare_cores(cores: int) -> int:
    """Those for workers: all but one for training, where there are plenty."""
    return cores - 1 if cores > 2 else cores


def _ranks_on_host(patience: float) -> int:
    if dist := process_group():
        processes = dist.get_world_size()
    elif "WORLD_SIZE" in os.environ:
        processes = int(os.environ["WORLD_SIZE"])
    else:
        processes = max((launch.tasks for launch in launches()), default=1)
    if place := on_host(0, processes, patience):
        return place.size
    torch = sys.modules.get("torch")
    gpus: int = torch.cuda.device_count() if torch else 0
    return min(processes, gpus or processes)


def _launchers_cores() -> set[int]:
    """Those of the parent process that this one's cpuset allows too."""
    with suppress(OSError), ThreadPoolExecutor(1) as thread:
        return os.sched_getaffinity(os.getppid()) & thread.submit(_unpin_thread).result()
    return set()


def _unpin_thread() -> set[int]:
    """The kernel cuts the calling thread's cores down to the cpuset."""
    os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    return os.sched_getaffinity(0)


def _quotas() -> Iterator[int]:
    """In cores: the limits on this process's cgroup and those above it, in version 1 or 2."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        # A container may see only its own cgroup, mounted as the root.
        for folder in (group, *group.parents):
            files = (_CGROUPS / ("cpu" if controllers else "") / folder / name for name in names)
            with suppress(OSError, ValueError):  # it has none, or its quota is "max"
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    yield ceil_div(quota, period)


# Which rank this process is, and of how many.

# Who sees the same data, and so must share it out: all ranks, a host's, or (a pipe) just this one.
Scope: TypeAlias = Literal["world", "host", "rank"]


class RankInfo(NamedTuple):
    rank: int
    world_size: int
    copy: int = 0  # which of the rank's DataLoader workers this is
    copies: int = 1

    def within(self, scope: Scope) -> tuple[int, int]:
        """Its number among those that share a source, and how many they are."""
        rank, ranks = self.rank, self.world_size
        if scope == "rank":
            rank, ranks = 0, 1
        elif scope == "host" and ranks > 1:
            rank, ranks = self._on_host()
        return rank * self.copies + self.copy, ranks * self.copies

    def _on_host(self) -> OnHost:
        if (place := on_host(self.rank, self.world_size, patience=None)) is None:
            raise RuntimeError(
                "This host has data of its own, which its ranks must share out, but nothing tells "
                f"which of the {self.world_size} ranks are here. Set LOCAL_RANK and "
                "LOCAL_WORLD_SIZE, or call torch.distributed.init_process_group() first."
            )
        return place


def find_rank(rank: int | None, world_size: int | None) -> RankInfo:
    """What was given, else the process group's, else the launcher's variables."""
    if rank is None or world_size is None:
        if dist := process_group():
            return RankInfo(dist.get_rank(), dist.get_world_size())
        world_size = int(os.environ.get("WORLD_SIZE", 1))
        if world_size > 1 and "RANK" not in os.environ:
            raise RuntimeError(
                f"WORLD_SIZE is {world_size}, but RANK isn't set. Call "
                "torch.distributed.init_process_group() first, or pass rank= and world_size=."
            )
        rank = int(os.environ["RANK"]) if world_size > 1 else 0
    if not 0 <= rank < world_size:
        raise ValueError(
            f"rank is {rank}, but must be from 0 to world_size - 1 ({world_size - 1})."
        )
    return RankInfo(rank, world_size)


def warn_of_unranked_tasks() -> None:
    """For a loader that was given no rank. Its tasks may be separate jobs, so it's no error."""
    if process_group() or "WORLD_SIZE" in os.environ:
        return
    if launch := next((launch for launch in launches() if launch.tasks > 1), None):
        warnings.warn(
            f"{launch.variable} is {launch.tasks}, but no rank is set, so every task reads all the "
            "rows. Call torch.distributed.init_process_group() first, or pass rank= and "
            "world_size=. If the tasks are separate jobs, pass rank=0, world_size=1.",
            stacklevel=2,
        )
