"""The calls that only Linux has. `num_workers=0` needs none of them.

A Python that was built for an old glibc, such as conda-forge's or uv's, lacks the newer calls and
constants whatever system it runs on. So the calls come from libc, and constants are numbers.
"""

import ctypes
import mmap
import os
import select
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ringfeed_readers.forks import in_each_fork

AVAILABLE = sys.platform == "linux"

if AVAILABLE:
    import fcntl
    import resource

_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_SETSIG, _F_ADD_SEALS, _F_SEAL_SHRINK = 10, 1033, 2
_SYS_PIDFD_OPEN = 434
_SCHED_BATCH = 3
_MALLOC_THRESHOLDS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 64 << 20),
    "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20),
}

_lifelines: set[int] = set()  # this process's ends, which each fork closes


def memory_file(size: int) -> int:
    """Open sparse shared memory. It has no name, so it is freed when its last user ends."""
    if not AVAILABLE:
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            return os.dup(file.fileno())
    fd = _call_libc("memfd_create", b"ringfeed", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK)  # so that no view meets SIGBUS
    except BaseException:
        os.close(fd)
        raise
    return fd


def largest_file() -> int:
    """The size in bytes that `ulimit -f` allows any file, even a memory file."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def give_back(fd: int, start: int, stop: int) -> None:
    """Free the whole pages in a range of a memory file, for every process."""
    start += -start % mmap.PAGESIZE
    stop -= stop % mmap.PAGESIZE
    if start < stop:
        with suppress(OSError):  # the pages then go with the file
            _call_libc("fallocate", fd, _PUNCH_HOLE, *map(ctypes.c_int64, (start, stop - start)))


def mapped_path(address: int) -> str | None:
    """The path of the file mapped at `address`, plus "(deleted)" if it was removed or replaced."""
    with suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            span, *_, path = line.rstrip("\n").split(maxsplit=5)
            start, stop = (int(end, 16) for end in span.split("-"))
            if start <= address < stop:
                return path
    return None


def lifeline() -> tuple[int, int]:
    """Open a pipe that ties a child's life to this process's. Returns its end, then ours."""
    theirs, ours = os.pipe()
    _lifelines.add(ours)
    return theirs, ours


def arm(theirs: int, group: int) -> None:
    """Have the kernel kill a process group when a lifeline closes, however this process ends."""
    fcntl.fcntl(theirs, fcntl.F_SETOWN, -group)
    fcntl.fcntl(theirs, _F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)


def cut(ours: int) -> None:
    """Close our end of a lifeline."""
    _lifelines.discard(ours)
    os.close(ours)


def exit_watch(pid: int) -> int | None:
    """A descriptor that is readable once `pid` has ended. None if the kernel has no pidfds."""
    with suppress(OSError):  # libc has had a function for it only since glibc 2.36
        return _call_libc("syscall", *map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
    return None


def wait_readable(fd: int, seconds: float) -> bool:
    """Wait until a descriptor can be read or its writers have gone, and say whether it came."""
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(1000 * seconds))


def keep_freed_pages() -> None:
    """Stop glibc from giving back each batch's memory, only to fault it in for the next."""
    with suppress(AttributeError):  # another libc
        mallopt = ctypes.CDLL(None).mallopt
        for name, (option, size) in _MALLOC_THRESHOLDS.items():
            if name not in os.environ:
                mallopt(option, size)


def wake_without_preempting() -> None:
    """Keep this process's share of the cores, but let whoever wakes it go on running.

    The kernel would give a worker the core of the training loop that has just sent it a task.
    """
    with suppress(OSError):  # a sandbox may refuse
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, _SCHED_BATCH, os.sched_param(0))


def process_seconds(pid: int) -> tuple[float, float]:
    """How long a process has run, and how long it has waited for a core."""
    on_core = queued = 0.0
    with suppress(OSError):  # the process has gone, or this kernel keeps no `schedstat`
        # `stat` covers all of its threads, and `schedstat` only the main one.
        user, system = Path(f"/proc/{pid}/stat").read_bytes().rsplit(b")", 1)[1].split()[11:13]
        on_core = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
        queued = int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e9
    return on_core, queued


def _call_libc(name: str, *arguments: object) -> int:
    """Call a libc function that returns an int, and raise OSError if it fails."""
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def _close_in_fork() -> None:
    while _lifelines:
        os.close(_lifelines.pop())


in_each_fork(_close_in_fork)
