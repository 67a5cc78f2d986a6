"""Where this process stands in a job: its rank, the ranks on its host, and its share of the cores.

The answers come from torch's default process group, from the launchers' variables and from the
kernel. torch is never imported here, and is asked only if something else has imported it.
"""

import json
import os
import re
import socket
import stat
import struct
import sys
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from ringfeed_readers.memory import ceil_div

from . import system

_ASK_SECONDS = 0.005
_PATIENCE_SECONDS = 2.0  # how long `rank_cores` waits for other ranks, which may never use a loader
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")

# Each MPI's variables for the number of tasks, a task's number on its host, and the host's tasks.
_MPI = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)

_places_by_group: WeakKeyDictionary[Any, "_OnHost"] = WeakKeyDictionary()

# Who sees the same data, and so must share it out: all ranks, a host's, or (a pipe) just this one.
Scope: TypeAlias = Literal["world", "host", "rank"]
# The processes in a loader's `group=`, by their ranks in the default group. None if it has none.
Members: TypeAlias = tuple[int, ...] | None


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
            if (place := _on_host(rank, ranks, patience=None)) is None:
                raise RuntimeError(
                    "This host has data of its own, which its ranks must share out, but nothing "
                    f"tells which of the {ranks} ranks are here. Set LOCAL_RANK and "
                    "LOCAL_WORLD_SIZE, or call torch.distributed.init_process_group() first."
                )
            rank, ranks = place
        return rank * self.copies + self.copy, ranks * self.copies


def find_rank(rank: int | None, world_size: int | None) -> RankInfo:
    """Take the given rank, or else the process group's, or else RANK and WORLD_SIZE."""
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


def refuse_unranked_tasks() -> None:
    """Raise if a launcher's tasks have no ranks. They may be one job, or separate ones."""
    if process_group() or "WORLD_SIZE" in os.environ:
        return
    if launch := next((launch for launch in _launches() if launch.tasks > 1), None):
        raise RuntimeError(
            f"{launch.variable} is {launch.tasks}, but no rank is set, so every task would read "
            "all the rows. Call torch.distributed.init_process_group() first, or pass rank= and "
            "world_size=. If the tasks are separate jobs, pass rank=0, world_size=1."
        )


def claim_input(descriptor: int) -> None:
    """Raise if another process has claimed an inherited pipe or file, which ranks can't share."""
    import fcntl

    # A record lock is the process's own, whereas `flock` holds for all who inherited a descriptor.
    # One that is open for reading takes only a shared lock, so this asks what would bar another.
    fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    barring = fcntl.fcntl(descriptor, fcntl.F_GETLK, struct.pack("h30x", fcntl.F_WRLCK))
    is_device = stat.S_ISCHR(os.fstat(descriptor).st_mode)  # mpirun gives most ranks /dev/null
    if struct.unpack_from("h", barring) != (fcntl.F_UNLCK,) and not is_device:
        raise RuntimeError(
            "Another rank reads the same standard input or inherited pipe, so each would get "
            "pieces of its rows. Give each rank a pipe or a FIFO of its own, or write the rows "
            "to a file and read that."
        )


def process_group() -> Any:
    """`torch.distributed`, if it is initialised."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def group_store(world_size: int = 1, members: Members = None) -> Any:
    """The default group's store, under a prefix for these members, if it holds that many ranks.

    None with no group, and MPI's group has no store.
    """
    dist = process_group()
    if dist is None or dist.get_backend() == "mpi":
        return None
    if members is None and dist.get_world_size() % world_size:
        return None
    name = "" if members is None else f"/group {members[0]} {zlib.crc32(repr(members).encode())}"
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # a store may outlive a restart
    return dist.PrefixStore(f"ringfeed/{attempt}{name}", dist.distributed_c10d._get_default_store())


def wait_for_keys(store: Any, keys: list[str], seconds: float) -> bool:
    """Poll the store, and say whether all the keys were set within `seconds`."""
    deadline = time.monotonic() + seconds
    while not store.check(keys):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_ASK_SECONDS)
    return True


def is_first_on_host() -> bool:
    """Whether the launcher's variables say that this is its host's first process."""
    if "LOCAL_RANK" in os.environ:
        return os.environ["LOCAL_RANK"] == "0"
    return any(launch.on_host and launch.on_host.rank == 0 for launch in _launches()[:1])


class _OnHost(NamedTuple):
    """This process's number on its host, and how many processes that host has."""

    rank: int
    size: int


def _on_host(rank: int, world_size: int, patience: float | None) -> _OnHost | None:
    """Find this process's place on its host, or return None if nothing tells."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        size = int(os.environ["LOCAL_WORLD_SIZE"])
        return _OnHost(int(os.environ.get("LOCAL_RANK", rank % size)), size)
    for launch in _launches():
        if launch.tasks == world_size and launch.on_host:
            return launch.on_host
    hosts = len(json.loads(os.environ.get("SM_HOSTS", "[]")))  # of a SageMaker job
    if world_size in (1, hosts):
        return _OnHost(0, 1)
    if hosts == 1:
        return _OnHost(rank, world_size)
    dist = process_group()
    return _ask_group(dist, patience) if dist and dist.get_world_size() == world_size else None


def _ask_group(dist: Any, patience: float | None) -> _OnHost | None:
    """Compare host names with the group's other processes, all of which must call this.

    None if they take over `patience` seconds, which defaults to the store's timeout.
    """
    if dist.group.WORLD in _places_by_group:
        return _places_by_group[dist.group.WORLD]
    me, host = RankInfo(dist.get_rank(), dist.get_world_size()), socket.gethostname().encode()
    is_fork = sys.modules["torch.utils.data"].get_worker_info() is not None
    if is_fork or (store := group_store()) is None:  # a fork shares its parent's connection
        return None
    keys = [f"host/{rank}" for rank in range(me.world_size)]
    store.set(keys[me.rank], host)
    seconds = store.timeout.total_seconds() if patience is None else patience
    if not wait_for_keys(store, keys, seconds):
        return None
    hosts = store.multi_get(keys)
    _places_by_group[dist.group.WORLD] = _OnHost(hosts[: me.rank].count(host), hosts.count(host))
    return _places_by_group[dist.group.WORLD]


class _Launch(NamedTuple):
    """What one launcher's variables say."""

    variable: str  # the name of the variable that holds `tasks`
    tasks: int
    on_host: _OnHost | None


def _launches() -> list[_Launch]:
    """What mpirun and srun say that they started. A task may have started processes of its own."""
    found = []
    for tasks, rank, size in _MPI:
        if tasks in os.environ:
            is_placed = rank in os.environ and size in os.environ
            place = _OnHost(int(os.environ[rank]), int(os.environ[size])) if is_placed else None
            found.append(_Launch(tasks, int(os.environ[tasks]), place))
    # Only srun's step counts. A batch script is one process, though it has the job's variables.
    tasks = "SLURM_STEP_NUM_TASKS"
    if tasks not in os.environ and os.environ.get("SLURM_PROCID", "0") != "0":
        tasks = "SLURM_NTASKS"
    if tasks in os.environ:
        found.append(_Launch(tasks, int(os.environ[tasks]), _on_slurm_node()))
    return found


def _on_slurm_node() -> _OnHost | None:
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE")
    sizes: list[int] = []
    for size, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed or ""):  # as in "4(x3),2"
        sizes += [int(size)] * int(repeats or 1)
    node = int(os.environ.get("SLURM_NODEID", 0))
    if node < len(sizes) and "SLURM_LOCALID" in os.environ:
        return _OnHost(int(os.environ["SLURM_LOCALID"]), sizes[node])
    return None


def rank_cores(*, ask_others: bool = True) -> int:
    """Count the cores that this rank is pinned to, up to an even share of its host's cores."""
    ranks = _ranks_on_host(_PATIENCE_SECONDS if ask_others else 0)
    if not system.AVAILABLE:
        return max((os.cpu_count() or 1) // ranks, 1)
    own = os.sched_getaffinity(0)
    common = own if ranks == 1 else own | _launchers_cores()
    return max(min(len(own), min([len(common), *_quotas()]) // ranks), 1)


def own_cores() -> int:
    """Count all the cores that this process may use, for work that the other ranks wait for."""
    if not system.AVAILABLE:
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *_quotas()])


def spare_cores(cores: int) -> int:
    """How many of `cores` go to workers. If there are plenty, one is kept for training."""
    return cores - 1 if cores > 2 else cores


def _ranks_on_host(patience: float) -> int:
    if dist := process_group():
        processes = dist.get_world_size()
    elif "WORLD_SIZE" in os.environ:
        processes = int(os.environ["WORLD_SIZE"])
    else:
        processes = max((launch.tasks for launch in _launches()), default=1)
    if place := _on_host(0, processes, patience):
        return place.size
    torch = sys.modules.get("torch")
    gpus: int = torch.cuda.device_count() if torch else 0
    return min(processes, gpus or processes)


def _launchers_cores() -> set[int]:
    """The parent process's cores, as far as this process's cpuset allows them."""
    with suppress(OSError), ThreadPoolExecutor(1) as thread:
        # A thread that asks for every core is given just the ones in the cpuset.
        thread.submit(os.sched_setaffinity, 0, range(os.sysconf("SC_NPROCESSORS_CONF"))).result()
        return os.sched_getaffinity(os.getppid()) & thread.submit(os.sched_getaffinity, 0).result()
    return set()


def _quotas() -> Iterator[int]:
    """The CPU quotas, in cores, of this process's cgroup and its parents, in cgroups v1 or v2."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        # A container may see only its own cgroup, mounted as the root.
        for folder in (group, *group.parents):
            files = (_CGROUPS / ("cpu" if controllers else "") / folder / name for name in names)
            with suppress(OSError, ValueError):  # the cgroup has no quota, or it is "max"
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    yield ceil_div(quota, period)
