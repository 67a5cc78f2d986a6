"""The peak of what a loader takes beyond the training process's own memory."""

import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from . import process_usage

SAMPLE_SECONDS = 0.005
_SEARCH_SECONDS = 0.1  # between searches for new workers, which cost far more than a sample
_PRIVATE = re.compile(rb"^(?:RssAnon|VmSwap):\s+(\d+) kB", re.MULTILINE)


class Sample(NamedTuple):
    private: int  # bytes, of all descendants
    rings: int


class PeakMemory:
    """Samples on a thread. It reads only the kernel's counters, so it slows no worker."""

    def __init__(self) -> None:
        self.peak = Sample(0, 0)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self._sample(process_usage.descendants(), _ring_files())

    def _watch(self) -> None:
        while not self._stop.is_set():
            pids, files = process_usage.descendants(), _ring_files()
            until = time.monotonic() + _SEARCH_SECONDS
            while time.monotonic() < until and not self._stop.wait(SAMPLE_SECONDS):
                self._sample(pids, files)

    def _sample(self, pids: list[int], files: list[str]) -> None:
        sample = Sample(sum(map(_private_bytes, pids)), sum(map(_resident_bytes, files)))
        self.peak = max(self.peak, sample, key=sum)


def _private_bytes(pid: int) -> int:
    with suppress(FileNotFoundError, ProcessLookupError):
        status = Path(f"/proc/{pid}/status").read_bytes()
        return 1024 * sum(map(int, _PRIVATE.findall(status)))
    return 0


def _resident_bytes(path: str) -> int:
    """The file's own count, which also has the pages that no process maps."""
    with suppress(FileNotFoundError):
        return 512 * os.stat(path).st_blocks
    return 0


def _ring_files() -> list[str]:
    """A path for each ring's file. Its first descriptor lasts as long as the pool."""
    files: dict[int, str] = {}
    for descriptor in sorted(map(int, os.listdir("/proc/self/fd"))):
        path = f"/proc/self/fd/{descriptor}"
        with suppress(FileNotFoundError):
            if "memfd:ringfeed" in os.readlink(path):
                files.setdefault(os.stat(path).st_ino, path)
    return list(files.values())
