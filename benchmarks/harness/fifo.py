"""A FIFO that gives each reader all the shards, as `cat` in a loop would."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PIPE_BYTES = 1 << 20
_F_SETPIPE_SZ = 1031  # not every Python on Linux names it


@contextmanager
def feeding(fifo: Path, files: list[str]) -> Iterator[None]:
    """Every reader must have closed the FIFO, or ended, before the block does."""
    stopping = threading.Event()

    def feed() -> None:
        while not stopping.is_set():
            with open(fifo, "wb", buffering=0) as pipe, suppress(BrokenPipeError):
                try:
                    _send(files, pipe.fileno())
                finally:
                    # The next pass gets a new FIFO. Were this one reopened before its reader had
                    # seen the end, two passes would run together.
                    os.mkfifo(new := fifo.with_suffix(".new"))
                    new.replace(fifo)

    os.mkfifo(fifo)
    feeder = threading.Thread(target=feed, daemon=True)
    feeder.start()
    try:
        yield
    finally:
        stopping.set()
        while feeder.is_alive():  # it may be waiting for a reader
            os.close(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK))
            feeder.join(0.01)


def _send(files: list[str], pipe: int) -> None:
    """`sendfile` lends the page cache's pages, so feeding takes little from the reader's cores."""
    fcntl.fcntl(pipe, _F_SETPIPE_SZ, PIPE_BYTES)
    for path in files:
        with open(path, "rb") as file:
            while os.sendfile(pipe, file.fileno(), None, PIPE_BYTES):
                pass
