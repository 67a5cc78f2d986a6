"""Which rank this process is, and of how many."""

import os
import sys
from typing import Any, Literal, NamedTuple, TypeAlias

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
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            rank = int(os.environ.get("LOCAL_RANK", rank % ranks))
        return rank * self.copies + self.copy, ranks * self.copies


def process_group() -> Any:
    """`torch.distributed`, if it is initialised."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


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
