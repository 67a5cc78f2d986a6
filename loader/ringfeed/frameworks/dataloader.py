"""A loader's copies in DataLoader's workers: what they share with it, and what they can't do."""

import mmap
import os
import warnings
import weakref
from multiprocessing import context, reduction
from typing import Any

from ..arguments import Settings
from ..job import Job
from ..runtime import system
from ..runtime.ranks import RankInfo

OUTSIDE = "Use DataLoader(loader, batch_size=None, num_workers=0), and ringfeed's own workers."

_EPOCH, _LAST_EPOCH, _USED = range(3)


class SharedEpoch:
    """Holds the epoch in shared memory, as a persistent worker's copy sees no other change."""

    def __init__(self, epoch: int = 0, handle: Any = None) -> None:
        self._fd = system.memory_file(mmap.PAGESIZE) if handle is None else handle.detach()
        weakref.finalize(self, os.close, self._fd)
        self._numbers = memoryview(mmap.mmap(self._fd, mmap.PAGESIZE)).cast("q")
        if handle is None:
            self.epoch = epoch

    def __reduce__(self) -> tuple[Any, ...]:
        starting_worker = context.get_spawning_popen() is not None
        return SharedEpoch, (self.epoch, reduction.DupFd(self._fd) if starting_worker else None)

    @property
    def epoch(self) -> int:
        return self._numbers[_EPOCH]

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._numbers[_EPOCH] = epoch

    @property
    def used_by_copies(self) -> bool:
        return bool(self._numbers[_USED])

    def begin_copy_pass(self) -> bool:
        """Note a pass of the copies, and say whether it repeats the epoch of the one before."""
        repeats = self.used_by_copies and self._numbers[_LAST_EPOCH] == self.epoch
        self._numbers[_LAST_EPOCH], self._numbers[_USED] = self.epoch, 1
        return repeats


def check_copy(
    job: Job, settings: Settings, rank: RankInfo, shared: SharedEpoch, *, has_state: bool
) -> None:
    """Refuse what a copy of a loader can't do. Only the first copy gives warnings."""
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
    if rank.copy:
        return
    if not shared.used_by_copies:
        warnings.warn(f"ringfeed's workers are faster than DataLoader's. {OUTSIDE}", stacklevel=3)
    if shared.begin_copy_pass() and job.rules.settings.shuffle:
        warnings.warn(
            "This pass repeats the last one's order. Under DataLoader's workers, call "
            "loader.set_epoch(epoch) before each pass.",
            stacklevel=3,
        )
