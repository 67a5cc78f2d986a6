"""How many cores this rank may use."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ringfeed_readers.memory import ceil_div

from . import linux
from .group import process_group
from .launchers import launches, on_host

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_PATIENCE_SECONDS = 2.0  # for the other ranks, which may never use a loader


def rank_cores(*, ask_others: bool = True) -> int:
    """Those that it is pinned to, and at most an even part of what the host's ranks draw on."""
    ranks = _ranks_on_host(_PATIENCE_SECONDS if ask_others else 0)
    if not linux.AVAILABLE:
        return max((os.cpu_count() or 1) // ranks, 1)
    own = os.sched_getaffinity(0)
    common = own if ranks == 1 else own | _launchers_cores()
    return max(min(len(own), min([len(common), *_quotas()]) // ranks), 1)


def own_cores() -> int:
    """All that this process may use, for work that the other ranks wait for."""
    if not linux.AVAILABLE:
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
