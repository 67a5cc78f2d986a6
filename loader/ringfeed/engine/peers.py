"""How the ranks of a loader tell each other things, and check that they read the same data.

Ranks talk through the process group's store, never a collective. If only some ranks were calling,
a collective would meet the others' all-reduce, and hang or crash with no word of why.
"""

import json
import time
import warnings
from collections.abc import Callable
from typing import Any

from ..order.state import differences
from ..runtime.ranks import Members, RankInfo, group_store, process_group

WARN_SECONDS = 30.0
ASK_SECONDS = 0.002
SOME_RANKS = (
    "If only some ranks use this loader, pass their group=, or for one rank=0, world_size=1."
)
_LOOK_SECONDS = 1.0  # after which a rank first looks for one that waits in another group
_NO_WAIT = json.dumps([None, {}])


class NeedsCount(ValueError):
    """Raised on all ranks alike. A new run then has each count all the rows, and begins again."""


class Patience:
    """Warns once of a long wait for the `late` ranks to do `what`, and raises at the timeout."""

    def __init__(self, store: Any, late: Callable[[], list[int]], what: str) -> None:
        self._store, self._late, self._what, self._has_warned = store, late, what, False

    def waited(self, seconds: float) -> None:
        is_over = seconds > self._store.timeout.total_seconds()
        if is_over or (seconds > WARN_SECONDS and not self._has_warned):
            waiting = f"Rank {process_group().get_rank()} has waited {seconds:.0f} s for ranks"
            message = f"{waiting} {self._late()[:8]} to {self._what}. {SOME_RANKS}"
            if is_over:
                raise TimeoutError(message)
            self._has_warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def wait_for_ranks(members: Members, keys: dict[int, str], what: str, *, unless: str = "") -> None:
    """Wait until each of these processes has set its key in the group's store, or `unless` is."""

    def late() -> list[int]:
        return [process for process, key in keys.items() if not store.check([key])]

    store, began, look = group_store(members=members), time.monotonic(), _LOOK_SECONDS
    patience, own = Patience(store, late, what), f"waits/{process_group().get_rank()}"
    while not (store.check(list(keys.values())) or (unless and store.check([unless]))):
        patience.waited(seconds := time.monotonic() - began)
        if seconds > look:
            look *= 2
            group_store().set(own, json.dumps([members, keys]))
            for other in late()[:8]:
                _refuse_deadlock(members, other, keys[other])
        time.sleep(ASK_SECONDS)
    if look > _LOOK_SECONDS:
        group_store().set(own, _NO_WAIT)


def _refuse_deadlock(members: Members, other: int, key: str) -> None:
    """Raise if the process that owes this one `key` waits for it too, in another group."""
    theirs, awaited = json.loads(group_store().compare_set(f"waits/{other}", "", _NO_WAIT))
    theirs, owed = theirs and tuple(theirs), awaited.get(str(process_group().get_rank()))
    if theirs == members or owed is None or group_store(members=theirs).check([owed]):
        return
    if not group_store(members=members).check([key]):
        raise ValueError(
            f"The ranks wait for each other: group is {members} here, but {theirs} on rank "
            f"{other}. Give all of a group's members that group=, and begin their loaders in the "
            "same order."
        )


class Meeting:
    """The ranks that begin one pass. As with collectives, all must begin passes in one order."""

    def __init__(self, rank: RankInfo, members: Members) -> None:
        self.store, self.rank, self._members = group_store(members=members), rank, members
        self.processes = members or range(rank.world_size)
        self._process = process_group().get_rank()
        self._pass = self.store.add(f"turn/{self._process}", 1)

    def keys(self, name: str) -> list[str]:
        """Each rank's key for one thing that it tells in this pass."""
        return [f"{self._pass}/{name}/{rank}" for rank in range(self.rank.world_size)]

    def exchange(self, facts: dict[str, Any], news: Any = None) -> list[Any]:
        """Wait for all ranks, check that their facts are these, and return each one's news."""
        keys = self.keys("facts")
        self.store.set(keys[self.rank.rank], json.dumps([facts, news]))
        wait_for_ranks(self._members, dict(zip(self.processes, keys, strict=True)), "iterate")
        told = [json.loads(text) for text in self.store.multi_get(keys)]
        self.reach("met")
        self.outstay("met")
        if len({theirs["counted"] for theirs, _ in told}) > 1:
            raise NeedsCount(
                "Only some ranks share out the rows by their count. Give every rank the same "
                "files, and load a state on all or none."
            )
        for other, (theirs, _) in zip(self.processes, told, strict=True):
            compare(facts, theirs, f"rank {other}")
        return [theirs for _, theirs in told]

    def reach(self, point: str) -> None:
        """Note that this rank has read all that it needs from the store, up to some point."""
        self.store.add(f"{self._pass}/{point}", 1)

    def outstay(self, point: str) -> None:
        """The store may live in the first process, which must not exit while others need it."""
        deadline = time.monotonic() + WARN_SECONDS
        while self._process == 0 and time.monotonic() < deadline:
            if self.store.add(f"{self._pass}/{point}", 0) >= self.rank.world_size:
                return
            time.sleep(ASK_SECONDS)


def compare(ours: dict[str, Any], theirs: dict[str, Any], who: str) -> None:
    if found := differences(ours, theirs, "here", f"on {who}"):
        raise RuntimeError(
            f"The ranks disagree, so they would repeat and lose rows: {found}. Give every rank the "
            f"same files, seed and epoch, and begin their loaders in the same order. {SOME_RANKS}"
        )
