"""The seed of a loader that was given none: it follows torch's, and rank 0's holds for all ranks.

Ranks talk through the process group's store, never a collective. Rank 0 never waits, and publishes
as soon as it has a group, so another rank may ask for a length while rank 0 is at a barrier.
"""

import time
import warnings
from collections import Counter
from typing import Any

import torch
from torch.utils.data import get_worker_info

from .engine import equal_steps
from .job import Job
from .order.rules import digest
from .runtime.ranks import RankInfo, group_store, process_group

_ASK_SECONDS = 0.002

_made: Counter[str] = Counter()  # this process's loaders, by their data and settings
_begun = 0  # how many of this process's loaders have begun a pass with other ranks


def torch_seed(*, is_dataset: bool) -> int:
    """The seed that torch gives a loader that is made now."""
    if (worker := get_worker_info()) is not None:  # a DataLoader's workers must share one order
        return worker.seed - worker.id
    if is_dataset:
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    return torch.initial_seed()


class Seed:
    """Settles a loader's seed when it is used, as the process group may be made after it."""

    def __init__(self, job: Job, *, is_fixed: bool, matters: bool) -> None:
        self._own, self._matters = job.rules.settings.seed, matters
        self._fixed = self._own if is_fixed else None
        self._agreed: int | None = None
        self._last_pass: tuple[int, int] | None = None  # its number of ranks, and its seed
        self._has_turn = False
        self._key = "" if is_fixed else _key_of(job)
        self._publish()

    def loaded(self, seed: int) -> None:
        self._fixed = seed

    def settle(self, rank: RankInfo, *, begins_pass: bool = False) -> int:
        """The seed to use. This may wait until rank 0 has made the same loader."""
        global _begun
        self._publish()
        seed = self._choose(rank)
        if begins_pass:
            self._last_pass = rank.world_size, seed
            if not self._has_turn and (store := _store(rank)) is not None:
                if process_group().get_rank() == 0:
                    store.set(f"seed/begun/{_begun}", str(seed))
                self._has_turn, _begun = True, _begun + 1
        return seed

    def _choose(self, rank: RankInfo) -> int:
        if self._fixed is not None:
            return self._fixed
        if rank.world_size > 1 and get_worker_info() is not None:
            return 0  # only some of the ranks may have conferred before their workers started
        if self._last_pass is not None and self._last_pass[0] == rank.world_size:
            return self._last_pass[1]
        if rank.world_size == 1:
            return self._own
        if self._agreed is None and self._matters and (store := _store(rank)) is not None:
            self._agreed = self._own if rank.rank == 0 else self._ask(store, rank.rank)
        return self._agreed or 0

    def _publish(self) -> None:
        dist = process_group()
        if self._fixed is None and self._agreed is None and dist and dist.get_rank() == 0:
            store = _store(RankInfo(0, dist.get_world_size()))
            if store is not None:
                store.set(self._key, str(self._own))

    def _ask(self, store: Any, rank: int) -> int:
        """Wait for rank 0's seed.

        If rank 0 begins another loader in this one's turn, the two differ. That loader's seed is
        taken then, so that the ranks' comparison can say how.
        """
        keys, began, warned = (self._key, f"seed/begun/{_begun}"), time.monotonic(), False
        try:
            while not any(store.check([key]) for key in keys):
                seconds = time.monotonic() - began
                message = (
                    f"Rank {rank} has waited {seconds:.0f} s for rank 0 to make this loader, whose "
                    "seed it needs. If only one rank uses it, give it rank=0, world_size=1."
                )
                if seconds > store.timeout.total_seconds():
                    raise TimeoutError(message)
                if seconds > equal_steps.WARN_SECONDS and not warned:
                    warned = True
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
                time.sleep(_ASK_SECONDS)
            return int(store.get(next(key for key in keys if store.check([key]))))
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {rank} needs rank 0's seed, but the process group's store has gone. Pass "
                "seed=, or end the program with torch.distributed.barrier()."
            ) from error


def _key_of(job: Job) -> str:
    """A name that all ranks give the same loader, whatever other loaders some of them make."""
    sources = [
        (source.scan.format, source.step_names, source.size if source.scope == "world" else None)
        for source in job.sources
    ]
    kind = digest([job.rules.settings._replace(seed=0), sources])
    _made[kind] += 1
    return f"seed/{kind}/{_made[kind]}"


def _store(rank: RankInfo) -> Any:
    """The store, if there are ranks to confer with. A worker shares its parent's connection."""
    return group_store(rank) if rank.world_size > 1 and get_worker_info() is None else None
