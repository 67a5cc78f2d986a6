"""What a loader shares with its copies in DataLoader's workers."""

import mmap
import os
import weakref
from multiprocessing import context, reduction
from typing import Any

from ..system import linux

_EPOCH, _LAST_EPOCH, _USED = range(3)


class Noticeboard:
    """Three numbers in shared memory. A persistent worker's copy sees no other change."""

    def __init__(self, epoch: int = 0, handle: Any = None) -> None:
        self._fd = linux.memory_file(mmap.PAGESIZE) if handle is None else handle.detach()
        weakref.finalize(self, os.close, self._fd)
        self._numbers = memoryview(mmap.mmap(self._fd, mmap.PAGESIZE)).cast("q")
        if handle is None:
            self.epoch = epoch

    def __reduce__(self) -> tuple[Any, ...]:
        starting_worker = context.get_spawning_popen() is not None
        return Noticeboard, (self.epoch, reduction.DupFd(self._fd) if starting_worker else None)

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
