"""A loader's copies in DataLoader's workers: what they share with it, and what they can't do."""

import os
import pickle
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing import context, parent_process, reduction
from typing import Any

from torch.utils.data import get_worker_info

from ..arguments import Settings
from ..job import Job
from ..runtime import system
from ..runtime.ranks import RankInfo

OUTSIDE = "Use DataLoader(loader, batch_size=None, num_workers=0), and ringfeed's own workers."

_KEPT_PASSES = 64  # no worker is this many passes behind another


@dataclass
class _Passes:
    """The passes of one training process's copies."""

    next_epoch: int
    epochs: dict[tuple[int, ...], int] = field(default_factory=dict)  # of the latest passes
    has_warned: bool = False


class SharedEpoch:
    """Gives each pass of a loader's copies its epoch, which is the same in all of the workers.

    The epochs are in shared memory, as a worker's copy ends with it, or sees no later change. They
    are kept apart for each training process, as ranks that were forked or spawned share the file.
    """

    def __init__(self, epoch: int = 0, namings: int = 0, handle: Any = None) -> None:
        self._epoch, self._namings = epoch, namings  # the latest `set_epoch`, and their number
        self._passes = 0  # that this copy has begun
        self._is_named_here = False  # a worker has named its own next pass
        self._fd = system.memory_file(0) if handle is None else handle.detach()
        weakref.finalize(self, os.close, self._fd)

    def __reduce__(self) -> tuple[Any, ...]:
        starting_worker = context.get_spawning_popen() is not None
        handle = reduction.DupFd(self._fd) if starting_worker else None
        return SharedEpoch, (self._epoch, self._namings, handle)

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._namings = epoch, self._namings + 1
        self._is_named_here = get_worker_info() is not None
        if not self._is_named_here:
            with self._locked() as passes:
                passes.next_epoch = epoch

    @property
    def used_by_copies(self) -> bool:
        with self._locked() as passes:
            return bool(passes.epochs)

    def begin_copy_pass(self) -> int:
        """Return the epoch of this worker's next pass. The first worker to begin one moves on."""
        worker = get_worker_info()
        assert worker is not None
        # DataLoader draws a base seed whenever it starts workers.
        this_pass = worker.seed - worker.id, self._namings, self._passes
        is_named, self._is_named_here, self._passes = self._is_named_here, False, self._passes + 1
        with self._locked() as passes:
            if this_pass not in passes.epochs:
                epoch = self._epoch if is_named else passes.next_epoch
                passes.epochs = dict([*passes.epochs.items(), (this_pass, epoch)][-_KEPT_PASSES:])
                passes.next_epoch = epoch + 1
            return passes.epochs[this_pass]

    def warn_once(self, message: str) -> None:
        with self._locked() as passes:
            has_warned, passes.has_warned = passes.has_warned, True
        if not has_warned:
            warnings.warn(message, stacklevel=4)

    @contextmanager
    def _locked(self) -> Iterator[_Passes]:
        if not hasattr(os, "lockf"):  # on Windows, where no worker can be given the file
            yield _Passes(self._epoch)
            return
        parent = parent_process() if get_worker_info() is not None else None
        owner = os.getpid() if parent is None else parent.pid
        os.lockf(self._fd, os.F_LOCK, 0)
        try:
            stored = os.pread(self._fd, os.fstat(self._fd).st_size, 0)
            by_owner = pickle.loads(stored) if stored else {}
            yield by_owner.setdefault(owner, _Passes(self._epoch))
            os.pwrite(self._fd, pickle.dumps(by_owner), 0)
        finally:
            os.lockf(self._fd, os.F_ULOCK, 0)


def check_copy(
    job: Job, settings: Settings, rank: RankInfo, shared: SharedEpoch, *, has_state: bool
) -> None:
    """Refuse what a copy of a loader can't do."""
    impossible = {
        "device=": settings.device is not None,
        "A pipe": not job.is_replayable,
        "steps_per_epoch=": settings.steps_per_epoch is not None,
        "A loaded state": has_state,
        "Giving ranks equal steps": rank.world_size > 1 and settings.uneven != "allow",
    }
    for what, asked in impossible.items():
        if asked:
            raise RuntimeError(f"{what} can't work in DataLoader's workers. {OUTSIDE}")
    shared.warn_once(f"ringfeed's workers are faster than DataLoader's. {OUTSIDE}")
