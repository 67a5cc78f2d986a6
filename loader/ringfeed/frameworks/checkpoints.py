"""All ranks' states, for frameworks that save one process's checkpoint and load it on all.

They travel through the process group's store. If only some ranks were saving, a collective would
meet the others' all-reduce, and hang or crash with no word of why.
"""

import json
import time
import warnings
from typing import Any

from ..engine.equal_steps import group_store
from ..runtime.ranks import RankInfo, is_first_on_host, process_group

PATIENCE_SECONDS = 30.0
_KEPT_TURNS = 16  # no process that reads is this many checkpoints behind
_ASK_SECONDS = 0.005


def gather(state: dict[str, Any], *, patient: bool = True) -> Any:
    """The list of every rank's state on each host's first process, and `state` on the others."""
    rank = RankInfo(state["rank"], state["world_size"])
    if rank.world_size == 1 or (dist := process_group()) is None:
        return state
    process, processes = dist.get_rank(), dist.get_world_size()
    if (store := group_store(rank)) is None:
        if not patient or processes % rank.world_size:
            return state
        states: list[Any] = [None] * processes  # MPI's group has no store
        dist.all_gather_object(states, state)
        return _one_for_each_rank(states)
    turn = store.add(f"saves/{process}", 1)
    store.set(f"state/{turn}/{process}", json.dumps(state))
    store.delete_key(f"state/{turn - _KEPT_TURNS}/{process}")
    if process and not is_first_on_host():
        return state
    keys = [f"state/{turn}/{other}" for other in range(processes)]
    _wait(store, keys, store.timeout.total_seconds() if patient else PATIENCE_SECONDS)
    return _one_for_each_rank([json.loads(text) for text in store.multi_get(keys)])


def _one_for_each_rank(states: list[Any]) -> list[Any]:
    return list({state["rank"]: state for state in states}.values())


def _wait(store: Any, keys: list[str], limit: float) -> None:
    began, warned = time.monotonic(), False
    while not store.check(keys):
        waited = time.monotonic() - began
        if waited > limit or (waited > PATIENCE_SECONDS and not warned):
            late = [number for number, key in enumerate(keys) if not store.check([key])]
            message = (
                f"A checkpoint has waited {waited:.0f} s for the loaders of ranks {late[:8]}. "
                "Each rank has a position of its own, so save checkpoints on every rank."
            )
            if waited > limit:
                raise TimeoutError(message)
            warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        time.sleep(_ASK_SECONDS)
