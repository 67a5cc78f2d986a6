"""A SageMaker channel in Pipe mode: a FIFO for each epoch, and the stored index of the next."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import Unavailable
from .file import POLL_SECONDS, File, LocalStream, appears, locked
from .streams import Stream, owner

_MIN_WRITER_WAIT_SECONDS = 1


@dataclass(frozen=True, slots=True)
class ChannelPipe(File):
    """Each `open` gives the channel's next FIFO. `path` only names the channel in errors."""

    channel: str = ""
    pipe_dir: str = ""
    state_dir: str = ""

    def _open_stored(self, start: int, stop: int | None) -> Stream:
        try:
            os.makedirs(self.state_dir, exist_ok=True)
            self._claim()
            with locked(self._state_file("lock")):
                return self._open_next()
        except OSError as error:
            cause = f"the channel's state can't be kept: {error.strerror}"
            remedy = "Pass a state_dir= that can be written."
            raise Unavailable(error.filename or self.state_dir, cause, remedy=remedy) from error

    def _state_file(self, role: str) -> Path:
        return Path(self.state_dir, f".{self.channel}-pipe_mode-{role}")

    def _open_next(self) -> LocalStream:
        """Open the FIFO that the stored index names, and advance the index.

        The index advances only once SageMaker's agent has connected, so a pass that is given up
        before then doesn't use up a FIFO.
        """
        state, upcoming = self._state_file("state"), self._state_file("next")
        text = state.read_bytes().strip() if state.exists() else b"0"
        if not text.isdigit():
            cause = f"the next pipe's index should be a number, but is {text[:40]!r}"
            raise Unavailable(str(state), cause, remedy="Write the next FIFO's number there.")
        fifo = os.path.join(self.pipe_dir, f"{self.channel}_{int(text)}")
        upcoming.write_text(str(int(text) + 1))
        deadline = time.monotonic() + self.creation_timeout
        if not appears(fifo, self.creation_timeout):
            raise self._late(fifo, "did not appear")
        writer_wait = max(deadline - time.monotonic(), _MIN_WRITER_WAIT_SECONDS)
        with _released_after(fifo, writer_wait) as expired:
            stream = LocalStream(fifo, None)
            try:
                if expired.is_set():
                    raise self._late(fifo, "got no writer")
                upcoming.replace(state)  # in one step and at once, as a kill can end this process
            except BaseException:
                stream.close()
                raise
        return stream

    def _late(self, fifo: str, what: str) -> Unavailable:
        remedy = (
            f"Check pipe_dir= and the index in {self._state_file('state')}, "
            "or raise file_creation_timeout=."
        )
        return Unavailable(fifo, f"{what} within {self.creation_timeout:g} s", remedy=remedy)

    def _claim(self) -> None:
        """Reserve the channel for `owner()`. Only a restart of the same rank may take it over."""
        pid, rank = owner(), os.environ.get("LOCAL_RANK", "0")
        ours = [str(pid), _start_time(pid), rank]
        with locked(self._state_file("owner")) as descriptor:
            theirs = os.read(descriptor, 256).decode(errors="replace").split()
            if theirs == ours:
                return
            if len(theirs) == len(ours):
                their_pid, their_start, their_rank = theirs
                is_alive = their_start != "-" and _start_time(their_pid) == their_start
                if their_rank != rank or is_alive:
                    cause = (
                        f"process {their_pid} (local rank {their_rank}) reads this channel, and a "
                        "second one would split its FIFO or take its next epoch"
                    )
                    remedy = "Give each process of a host its own channel, or use FastFile mode."
                    raise Unavailable(self.path, cause, remedy=remedy)
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, " ".join(ours).encode(), 0)


def _start_time(pid: int | str) -> str:
    """When a process started, which tells it from a later one with its pid. "-" if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    except OSError:
        return "-"
    state, start_time = fields[0], fields[19]
    return "-" if state in (b"Z", b"X") else start_time.decode()


@contextmanager
def _released_after(fifo: str, seconds: float) -> Iterator[threading.Event]:
    """Put a time limit on opening a FIFO, which blocks until the FIFO has a writer.

    When time is up, a thread sets the event and opens the FIFO for writing, which ends the wait.
    """
    done, expired = threading.Event(), threading.Event()

    def release() -> None:
        wait = min(seconds, threading.TIMEOUT_MAX)
        while not done.wait(wait):
            expired.set()
            with suppress(OSError):
                os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))
            wait = POLL_SECONDS

    thread = threading.Thread(target=release, daemon=True)
    thread.start()
    try:
        yield expired
    finally:
        done.set()
        thread.join()
