"""The seed of a loader that was given none: it follows torch's, and rank 0's holds for all ranks.

Ranks talk through the process group's store, never a collective. Rank 0 never waits, and publishes
as soon as it has a group, so another rank may ask for a length while rank 0 is at a barrier.

With `group=`, the groups must agree too, and process 0 may be in none that loads. So its seed holds
if it comes soon, and otherwise that of the first group to give up waiting for it.
"""

from collections import Counter
from typing import Any

import torch
from torch.utils.data import get_worker_info

from .engine.peers import wait_for_ranks
from .job import Job
from .order.rules import digest
from .runtime.ranks import Members, RankInfo, group_store, process_group, wait_for_keys

_FIRST_PROCESS_SECONDS = 5.0

_made: Counter[str] = Counter()  # this process's loaders, by their data and settings
_begun: Counter[Members] = Counter()  # those that have begun a pass with other ranks, by group


def torch_seed(*, is_dataset: bool) -> int:
    """The seed that torch gives a loader that is made now."""
    if (worker := get_worker_info()) is not None:  # a DataLoader's workers must share one order
        return worker.seed - worker.id
    if is_dataset:
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    return torch.initial_seed()


class Seed:
    """Settles a loader's seed when it is used, as the process group may be made after it."""

    def __init__(self, job: Job, members: Members, *, is_fixed: bool, matters: bool) -> None:
        self._own, self._members, self._matters = job.rules.settings.seed, members, matters
        self._leader = members[0] if members else 0  # the process that is rank 0
        self._fixed = self._own if is_fixed else None
        self._agreed: int | None = None
        self._last_pass: tuple[int, int] | None = None  # its number of ranks, and its seed
        self._has_turn = False
        self._key = "" if is_fixed else _key_of(job, members)
        self._publish()

    def loaded(self, seed: int) -> None:
        self._fixed = seed

    def settle(self, rank: RankInfo, *, begins_pass: bool = False) -> int:
        """The seed to use. This may wait until rank 0 has made the same loader."""
        self._publish()
        seed = self._choose(rank)
        if begins_pass:
            self._last_pass = rank.world_size, seed
            if not self._has_turn and (store := self._store(rank.world_size)) is not None:
                if process_group().get_rank() == self._leader:
                    store.set(f"seed/begun/{_begun[self._members]}", str(seed))
                self._has_turn = True
                _begun[self._members] += 1
        return seed

    def _choose(self, rank: RankInfo) -> int:
        if self._fixed is not None:
            return self._fixed
        is_alone = rank.world_size == 1 and self._members is None
        if not is_alone and get_worker_info() is not None:
            return 0  # only some of the ranks may have conferred before their workers started
        if self._last_pass is not None and self._last_pass[0] == rank.world_size:
            return self._last_pass[1]
        if is_alone:
            return self._own
        if self._agreed is None and self._matters and (store := self._store(rank.world_size)):
            seed = self._own if rank.rank == 0 else self._ask(store, rank.rank)
            if self._members is not None:
                wait_for_keys(world := group_store(), [self._key], _FIRST_PROCESS_SECONDS)
                seed = int(world.compare_set(self._key, "", str(seed)))
            self._agreed = seed
        return self._agreed or 0

    def _publish(self) -> None:
        dist = process_group()
        is_open = self._fixed is None and self._agreed is None
        if is_open and dist and dist.get_rank() == self._leader:
            if store := self._store(dist.get_world_size()):
                store.set(self._key, str(self._own))
            if store and self._members and self._leader == 0:
                group_store().compare_set(self._key, "", str(self._own))

    def _ask(self, store: Any, rank: int) -> int:
        """Wait for rank 0's seed.

        If rank 0 begins another loader in this one's turn, the two differ. That loader's seed is
        taken then, so that the ranks' comparison can say how.
        """
        keys = self._key, f"seed/begun/{_begun[self._members]}"
        try:
            what = "make this loader, whose seed it needs"
            wait_for_ranks(self._members, {self._leader: keys[0]}, what, unless=keys[1])
            return int(store.get(next(key for key in keys if store.check([key]))))
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {rank} needs rank 0's seed, but the process group's store has gone. Pass "
                "seed=, or end the program with torch.distributed.barrier()."
            ) from error

    def _store(self, world_size: int) -> Any:
        """The store, if there are ranks to confer with. A worker shares its parent's connection."""
        if (world_size > 1 or self._members) and get_worker_info() is None:
            return group_store(world_size, self._members)
        return None


def _key_of(job: Job, members: Members) -> str:
    """A name that all ranks give the same loader, whatever other loaders some of them make."""
    sources = [
        (source.scan.format, source.step_names, source.size if source.scope == "world" else None)
        for source in job.sources
    ]
    kind = digest([job.rules.settings._replace(seed=0), sources, len(members or ())])
    _made[kind] += 1
    return f"seed/{kind}/{_made[kind]}"
