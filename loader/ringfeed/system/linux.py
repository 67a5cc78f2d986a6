"""The calls that only Linux has. `num_workers=0` needs none of them."""

import ctypes
import fcntl
import mmap
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

AVAILABLE = sys.platform == "linux"

_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE

_private: set[int] = set()


def memory_file(size: int) -> int:
    """A descriptor of sparse shared memory with no name, which goes with its last user."""
    if not AVAILABLE:
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            return os.dup(file.fileno())
    fd = os.memfd_create("ringfeed", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # so that no view meets SIGBUS
    return fd


def give_back(fd: int, start: int, stop: int) -> None:
    """Free the whole pages in a range of a memory file, for every process."""
    start += -start % mmap.PAGESIZE
    stop -= stop % mmap.PAGESIZE
    if start < stop:
        _fallocate()(fd, _PUNCH_HOLE, start, stop - start)  # if it fails, they go with the file


@cache
def _fallocate() -> Callable[[int, int, int, int], int]:
    call = ctypes.CDLL(None).fallocate
    call.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
    return call


def lifeline() -> tuple[int, int]:
    """A pipe's two ends: one for a child, and one that no fork of this process keeps."""
    theirs, ours = os.pipe()
    _private.add(ours)
    return theirs, ours


def arm(theirs: int, pid: int) -> None:
    """Have the kernel kill `pid` when our end closes, however we end and whatever it is doing."""
    fcntl.fcntl(theirs, fcntl.F_SETOWN, pid)
    fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)


def cut(ours: int) -> None:
    """Close our end of a lifeline."""
    _private.discard(ours)
    os.close(ours)


def exit_watch(pid: int) -> int | None:
    """A descriptor that is readable once `pid` has ended, where the kernel has them."""
    with suppress(OSError, AttributeError):
        return os.pidfd_open(pid)
    return None


def process_seconds(pid: int) -> tuple[float, float]:
    """How long a process has run, and how long it has waited for a core."""
    on_core = queued = 0.0
    with suppress(OSError):  # it has gone, or this kernel keeps no `schedstat`
        # `stat` covers all of its threads, and `schedstat` only the main one.
        user, system = Path(f"/proc/{pid}/stat").read_bytes().rsplit(b")", 1)[1].split()[11:13]
        on_core = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
        queued = int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e9
    return on_core, queued


def _close_in_fork() -> None:
    while _private:
        os.close(_private.pop())


os.register_at_fork(after_in_child=_close_in_fork)
