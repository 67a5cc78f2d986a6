"""Starting and ending one worker process."""

import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from ..system import linux
from .channel import Channel

# `-c` puts the current folder on the path, so only built-in modules come before the path is set.
_START = (
    "import marshal, sys; sys.path[:] = marshal.load(open(int(sys.argv.pop()), 'rb')); "
    "from ringfeed.worker import main; main(int(sys.argv.pop()))"
)
_ONE_THREAD = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")
# glibc would hand each batch's memory back to the kernel, and fault it in again for the next.
_KEEP_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# It would also keep that much for each thread that waits for a store, in a heap of its own.
_ONE_HEAP = {"MALLOC_ARENA_MAX": "1"}


class WorkerProcess:
    """A fresh interpreter, not a fork: it needs no `__main__` guard and doesn't load torch."""

    def __init__(self, inherit: Sequence[int]) -> None:
        threads = {f"{name}_NUM_THREADS": "1" for name in _ONE_THREAD}
        with ExitStack() as always, ExitStack() as on_failure:
            path = _import_path_file()
            always.callback(os.close, path)
            ours, theirs = socket.socketpair()
            always.enter_context(theirs)
            on_failure.enter_context(ours)
            lifeline, self._lifeline = linux.lifeline()
            always.callback(os.close, lifeline)
            on_failure.callback(linux.cut, self._lifeline)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), str(path)],
                stdin=None if 0 in inherit else subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), path, lifeline, *inherit],
                env={**_KEEP_PAGES, **_ONE_HEAP, **os.environ, **threads},
                start_new_session=True,  # Ctrl-C is for the training process to handle
            )
            linux.arm(lifeline, self._process.pid)
            on_failure.pop_all()
        ours.setblocking(False)
        self.pid = self._process.pid
        self.channel = Channel(ours)
        # A fork inside the worker can hold its socket open after it has died.
        self.exit_watch = linux.exit_watch(self.pid)

    def kill(self) -> None:
        """Its children too. Until it is waited for, no other group can have its number."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> str:
        """End the process if it lives, and say how it ended."""
        self.kill()
        code = self._process.wait()
        self.channel.socket.close()
        linux.cut(self._lifeline)
        if self.exit_watch is not None:
            os.close(self.exit_watch)
        if code >= 0:
            return f"exited with code {code}"
        name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
        return f"was killed by {name}"


def _import_path_file() -> int:
    """A descriptor of `sys.path`, which may be too long for an argument."""
    path = marshal.dumps([str(entry) for entry in sys.path if isinstance(entry, str)])
    file = linux.memory_file(len(path))
    os.pwrite(file, path, 0)
    return file
