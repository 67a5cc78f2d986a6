"""Which rank this process is, and of how many."""

import os
import warnings
from typing import Literal, NamedTuple, TypeAlias

from ..system.group import process_group
from ..system.launchers import OnHost, launches, on_host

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
