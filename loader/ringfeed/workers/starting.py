"""The two ways to start a worker process, and how each is ended.

A worker is a fresh interpreter or, for a Dataset, a process of a `multiprocessing` context. Either
way it leads a process group of its own, which the kernel kills when the training process ends.
"""

import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import current_process, reduction
from typing import Any

import numpy.random  # noqa: F401  (every fork would otherwise import it, to seed it)

from ..job import Job
from ..runtime import pickling, system
from .tasks import Channel
from .worker import serve

# `-c` puts the current folder on the path, so only built-in modules come before the path is set.
_START = (
    "import marshal, sys; sys.path[:] = marshal.load(open(int(sys.argv.pop()), 'rb')); "
    "from ringfeed.workers.worker import main; main(int(sys.argv.pop()))"
)
_ONE_THREAD = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")
# glibc would keep freed pages for each thread that waits for a store, in a heap of its own.
_ONE_HEAP = {"MALLOC_ARENA_MAX": "1"}

_held_handlers: dict[int, Any] = {}  # the program's signal handlers, while `uninterrupted` lasts


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C, and every other signal that Python handles, until the block has ended.

    An exception between a process's start and its entry in the pool would leave it behind.
    """
    if threading.current_thread() is not threading.main_thread() or _held_handlers:
        yield
        return
    arrived: list[tuple[int, Any]] = []
    try:
        for number in range(1, signal.NSIG):
            if callable(handler := signal.getsignal(number)):
                _held_handlers[number] = handler
                signal.signal(number, lambda *arguments: arrived.append(arguments))
        yield
    finally:
        handlers = dict(_held_handlers)
        _restore_handlers()
        with ExitStack() as calls:  # one handler's exception must not cancel the others
            for number, frame in reversed(arrived):
                calls.callback(handlers[number], number, frame)


def _restore_handlers() -> None:
    handlers = list(_held_handlers.items())
    with ExitStack() as restoring:  # a handler that is back in place may raise at once
        restoring.callback(_held_handlers.clear)
        for number, handler in handlers:
            restoring.callback(signal.signal, number, handler)


class WorkerProcess(ABC):
    """A running worker, with the training process's end of its socket."""

    def __init__(self) -> None:
        with ExitStack() as always, ExitStack() as on_failure:
            ours, theirs = socket.socketpair()
            always.enter_context(theirs)
            on_failure.enter_context(ours)
            self.channel = Channel(ours)
            lifeline, self._lifeline = system.lifeline()
            always.callback(os.close, lifeline)
            on_failure.callback(system.cut, self._lifeline)
            self.pid = self._start(theirs.fileno(), lifeline)
            system.arm(lifeline, self.pid)
            on_failure.pop_all()
        ours.setblocking(False)
        # A fork inside the worker can hold its socket open after it has died.
        self.exit_watch = system.exit_watch(self.pid)

    @abstractmethod
    def _start(self, connection: int, lifeline: int) -> int:
        """Start the process with these descriptors, and return its id."""

    @abstractmethod
    def dismiss(self) -> None:
        """Begin to end the worker, without waiting for it."""

    @abstractmethod
    def _reap(self, deadline: float) -> int:
        """Kill the worker if it outlives the deadline, and return its exit code."""

    def close(self, deadline: float = 0) -> str:
        """End the process if it lives, and say how it ended."""
        code = self._reap(deadline)
        self.channel.socket.close()
        system.cut(self._lifeline)
        if self.exit_watch is not None:
            os.close(self.exit_watch)
        if code >= 0:
            return f"exited with code {code}"
        name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
        return f"was killed by {name}"


class FreshInterpreter(WorkerProcess):
    """It needs no `__main__` guard, doesn't load torch, and inherits no thread's locks."""

    def __init__(self, inherit: Sequence[int]) -> None:
        self._inherit = inherit
        super().__init__()

    def _start(self, connection: int, lifeline: int) -> int:
        # `sys.path` goes in a file, as it may be too long for an argument.
        entries = marshal.dumps([str(entry) for entry in sys.path if isinstance(entry, str)])
        threads = {f"{name}_NUM_THREADS": "1" for name in _ONE_THREAD}
        path = system.memory_file(len(entries))
        try:
            os.pwrite(path, entries, 0)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(connection), str(path)],
                stdin=None if 0 in self._inherit else subprocess.DEVNULL,
                pass_fds=[connection, path, lifeline, *self._inherit],
                env={**_ONE_HEAP, **os.environ, **threads},
                start_new_session=True,  # Ctrl-C is for the training process to handle
            )
        finally:
            os.close(path)
        return self._process.pid

    def dismiss(self) -> None:
        """Kill the worker and its children. No other group has its number until it is reaped."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def _reap(self, deadline: float) -> int:
        self.dismiss()
        return self._process.wait()


class ContextProcess(WorkerProcess):
    """It starts as DataLoader's workers do, so a Dataset may hold locks, queues and shared values.

    It is asked to end before it is killed, as a kill could leave such a lock held for good.
    """

    def __init__(self, context: Any, job: Job, files: Sequence[int]) -> None:
        self._context, self._job, self._files = context, job, files
        super().__init__()

    def _start(self, connection: int, lifeline: int) -> int:
        descriptors = [_Descriptor(one) for one in (connection, lifeline, *self._files)]
        self.process = self._context.Process(
            target=_serve_started, args=(self._job, *descriptors), daemon=True
        )
        self.process.start()
        return int(self.process.pid)

    def dismiss(self) -> None:
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)

    def _reap(self, deadline: float) -> int:
        seconds = max(0, deadline - time.monotonic())
        if self.exit_watch is None:
            self.process.join(seconds)
        else:  # `join` would also wait for any fork that the Dataset has made
            system.wait_readable(self.exit_watch, seconds)
        self.process.kill()
        self.process.join()
        return int(self.process.exitcode or 0)


class _Descriptor(int):
    """A descriptor that a fork inherits, and that `multiprocessing` passes to any other process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (reduction.DupFd(int(self)),)


def _received(duplicate: Any) -> Any:
    return duplicate.detach()


def _serve_started(job: Job, connection: int, lifeline: int, *files: int) -> None:
    os.setsid()  # Ctrl-C is for the training process to handle
    _restore_handlers()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # by which `multiprocessing` ends it at exit
    signal.set_wakeup_fd(-1)
    current_process().daemon = False  # so that a Dataset may start processes of its own
    pickling.share_modules()
    serve(int(connection), job, list(files))
