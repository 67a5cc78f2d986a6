"""How ranks settle on one number of rows, and check that they read the same data.

Ranks talk through the process group's store, never a collective. A rank publishes how many rows
it has, at least, before it delivers any of them. So whatever another rank needs to know for a
step is there before this one can block in that step's all-reduce.
"""

import json
import time
import warnings
from typing import Any, NamedTuple

from ...order.ranks import RankInfo
from ...order.state.encoding import differences
from ...system.group import default_store, process_group
from .agreements import Agreement, Unsettled

WARN_SECONDS = 30.0
_ASK_SECONDS = 0.002
_ONE_RANK = "If only one rank uses this loader, give it rank=0, world_size=1."


def group_store(rank: RankInfo) -> Any:
    """The default group's store, if that group holds every rank."""
    dist = process_group()
    if dist is None or dist.get_world_size() % rank.world_size:
        return None
    return default_store()


class _Rows(NamedTuple):
    rows: int  # that a rank has at least
    final: bool  # and just that many


class ThroughStore:
    """One pass's agreement. As with collectives, all ranks must begin their passes in one order."""

    is_saved = True

    def __init__(self, store: Any, rank: RankInfo, pad: bool, facts: dict[str, Any]) -> None:
        self._store, self._rank, self._pad, self._facts = store, rank.rank, pad, facts
        self._process = process_group().get_rank()
        self._turn = store.add(f"turn/{self._process}", 1)
        self._keys = [f"{self._turn}/rows/{other}" for other in range(rank.world_size)]
        self._published = _Rows(0, False)
        self._known: list[_Rows] = []  # empty until every rank has begun
        self._ask_after, self._warned, self._settled = 0.0, False, False
        store.set(f"{self._turn}/facts/{self._rank}", json.dumps(facts))
        store.compare_set(self._keys[self._rank], "", json.dumps(self._published))

    def unsettled(self) -> Agreement:
        return Unsettled(self._pad)

    def limit(self, own: int, final: bool, wanted: int) -> tuple[int, bool]:
        rows, ended = self._published
        if final != ended or rows < min(own, wanted):
            self._published = _Rows(own, final)
            self._store.set(self._keys[self._rank], json.dumps(self._published))
        limit, settled = self._decide()
        may_ask = not self._known or final or not self._pad
        if limit < wanted and not settled and may_ask and time.monotonic() >= self._ask_after:
            self._ask()
            limit, settled = self._decide()
        if settled and not self._settled:
            self._settled = True
            self._store.add(f"{self._turn}/settled", 1)
        return limit, settled

    def _decide(self) -> tuple[int, bool]:
        if not self._known:
            return 0, False
        self._known[self._rank] = self._published
        if self._pad:
            return max(self._known).rows, all(final for _, final in self._known)
        fewest = min(self._known).rows
        return fewest, (fewest, True) in self._known

    def _ask(self) -> None:
        began = time.monotonic()
        if not self._known and self._store.check(self._keys):
            keys = [key.replace("/rows/", "/facts/") for key in self._keys]
            for other, facts in enumerate(self._store.multi_get(keys)):
                _compare(self._facts, json.loads(facts), f"rank {other}")
            self._known = [_Rows(0, False)] * len(keys)
        if self._known:
            self._known = [_Rows(*json.loads(value)) for value in self._store.multi_get(self._keys)]
        self._ask_after = time.monotonic() + max(_ASK_SECONDS, 4 * (time.monotonic() - began))

    def waited(self, seconds: float) -> None:
        timeout = self._store.timeout.total_seconds()
        if seconds > timeout or (seconds > WARN_SECONDS and not self._warned):
            if self._known:
                late = [r for r, (rows, final) in enumerate(self._known) if not final]
            else:
                late = [r for r, key in enumerate(self._keys) if not self._store.check([key])]
            others = [rank for rank in late if rank != self._rank][:8]
            what = f"Rank {self._rank} has waited {seconds:.0f} s for ranks {others} to iterate."
            if seconds > timeout:
                raise TimeoutError(f"{what} {_ONE_RANK}")
            self._warned = True
            warnings.warn(f"{what} {_ONE_RANK}", RuntimeWarning, stacklevel=2)

    def leave(self) -> None:
        """The store may live in the first process, which must not exit while others need it."""
        deadline = time.monotonic() + WARN_SECONDS
        while self._process == 0 and time.monotonic() < deadline:
            if self._store.add(f"{self._turn}/settled", 0) >= len(self._keys):
                return
            time.sleep(_ASK_SECONDS)


def compare_without_waiting(store: Any, key: str, facts: dict[str, Any]) -> None:
    """Check this rank against whichever came first."""
    try:
        first = store.compare_set(f"first/{key}", "", json.dumps(facts))
    except RuntimeError:  # the store went with a rank that has finished
        return
    _compare(facts, json.loads(first), "another rank")


def _compare(ours: dict[str, Any], theirs: dict[str, Any], who: str) -> None:
    if found := differences(ours, theirs, "here", f"on {who}"):
        raise RuntimeError(
            f"The ranks disagree, so they would repeat and lose rows: {found}. Give every rank the "
            f"same files, seed and epoch, and begin their loaders in the same order. {_ONE_RANK}"
        )
