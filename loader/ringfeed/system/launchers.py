"""Which of a job's processes share this host, by what launchers and the process group tell."""

import json
import os
import re
from typing import NamedTuple

from .group import neighbours, process_group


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
