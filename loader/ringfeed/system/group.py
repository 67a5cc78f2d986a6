"""torch's default process group, where there is one. torch is never imported here."""

import os
import socket
import sys
import time
from typing import Any
from weakref import WeakKeyDictionary

_ASK_SECONDS = 0.005

_neighbours: "WeakKeyDictionary[Any, list[int]]" = WeakKeyDictionary()  # by group


def process_group() -> Any:
    """`torch.distributed`, if it is initialised."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def default_store() -> Any:
    """Our part of the group's store. None with no group, or with MPI's, whose store is a dummy."""
    dist = process_group()
    if dist is None or dist.get_backend() == "mpi":
        return None
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # a store may outlive a restart
    return dist.PrefixStore(f"ringfeed/{attempt}", dist.distributed_c10d._get_default_store())


def neighbours(patience: float | None) -> list[int] | None:
    """The group's processes on this host, once each has called this to name its own.

    None if that takes over `patience` seconds, which defaults to the store's timeout.
    """
    if (dist := process_group()) is None:
        return None
    if dist.group.WORLD not in _neighbours:
        if (hosts := _exchange_hosts(dist, patience)) is None:
            return None
        ours = hosts[dist.get_rank()]
        _neighbours[dist.group.WORLD] = [rank for rank, host in enumerate(hosts) if host == ours]
    return _neighbours[dist.group.WORLD]


def _exchange_hosts(dist: Any, patience: float | None) -> list[bytes] | None:
    is_fork = sys.modules["torch.utils.data"].get_worker_info() is not None
    if is_fork or (store := default_store()) is None:  # a fork shares its parent's connection
        return None
    keys = [f"host/{rank}" for rank in range(dist.get_world_size())]
    deadline = time.monotonic() + (store.timeout.total_seconds() if patience is None else patience)
    store.set(keys[dist.get_rank()], socket.gethostname())
    while not store.check(keys):
        if time.monotonic() >= deadline:
            return None
        time.sleep(_ASK_SECONDS)
    return list(store.multi_get(keys))
