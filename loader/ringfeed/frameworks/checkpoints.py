"""All ranks' states, for frameworks that save one process's checkpoint and load it on all.

The states travel through the process group's store. If only some ranks were saving, a collective
would meet the others' all-reduce, and hang or crash with no word of why.
"""

import json
import warnings
from typing import Any

from ..runtime.ranks import RankInfo, group_store, is_first_on_host, process_group, wait_for_keys

_PATIENCE_SECONDS = 30.0
_KEPT_SAVES = 16  # no process that reads is this many checkpoints behind


def gather(state: dict[str, Any], *, patient: bool = True) -> Any:
    """Return the list of every rank's state on each host's first process, and `state` elsewhere.

    With `patient=False`, the wait for the other ranks is short, and no collective is used.
    """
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
    save = store.add(f"saves/{process}", 1)
    store.set(f"state/{save}/{process}", json.dumps(state))
    store.delete_key(f"state/{save - _KEPT_SAVES}/{process}")
    if process and not is_first_on_host():
        return state
    keys = [f"state/{save}/{other}" for other in range(processes)]
    _wait(store, keys, store.timeout.total_seconds() if patient else _PATIENCE_SECONDS)
    return _one_for_each_rank([json.loads(text) for text in store.multi_get(keys)])


def _one_for_each_rank(states: list[Any]) -> list[Any]:
    """Several processes may be the same rank of a loader, as under tensor parallelism."""
    return list({state["rank"]: state for state in states}.values())


def _wait(store: Any, keys: list[str], limit: float) -> None:
    """Wait for every process's key, with a warning if that takes long."""
    if wait_for_keys(store, keys, min(limit, _PATIENCE_SECONDS)):
        return
    if limit > _PATIENCE_SECONDS:
        warnings.warn(_who_is_late(store, keys, _PATIENCE_SECONDS), RuntimeWarning, stacklevel=2)
    if not wait_for_keys(store, keys, limit - _PATIENCE_SECONDS):
        raise TimeoutError(_who_is_late(store, keys, limit))


def _who_is_late(store: Any, keys: list[str], waited: float) -> str:
    late = [number for number, key in enumerate(keys) if not store.check([key])]
    return (
        f"A checkpoint has waited {waited:.0f} s for the loaders of ranks {late[:8]}. "
        "Each rank has a position of its own, so save checkpoints on every rank."
    )
