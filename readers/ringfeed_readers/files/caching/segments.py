"""A segment: the file that holds the cached pages of 8 MiB of an object.

It starts with a slot for each page: where the page lies in the file, and its checksum. Pages are
appended in the order that they come, and never moved. A page counts only if it has its checksum,
so a reader needs no lock, and whatever a kill or a power cut has torn is only a miss.
"""

import os
import time
import zlib
from contextlib import suppress
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from ...memory import Bytes, ceil_div
from .folder import PAGE_BYTES, CacheFolder, on_disk

SEGMENT_BYTES = 8 << 20

_SLOT = np.dtype([("place", "<u4"), ("checksum", "<u4")])  # place 0 is a page that isn't there


class Segment:
    """Its methods take whole pages, of which the object's last may be short."""

    def __init__(self, folder: CacheFolder, name: str, size: int) -> None:
        self._folder, self._path = folder, os.path.join(folder.path, name)
        self._slots_bytes = ceil_div(size, PAGE_BYTES) * _SLOT.itemsize

    def read(self, start: int, room: Bytes) -> npt.NDArray[np.bool_]:
        """Fill `room` with the pages that are there, and tell which those are."""
        first, found = start // PAGE_BYTES, np.zeros(ceil_div(len(room), PAGE_BYTES), bool)
        with suppress(OSError), open(self._path, "rb", 0) as file:
            slots = np.zeros(len(found), _SLOT)
            os.preadv(file.fileno(), [slots.view(np.uint8).data], first * _SLOT.itemsize)
            places, expected = slots["place"].astype(np.int64), slots["checksum"]
            for low, high in _runs(places):
                run = room[low * PAGE_BYTES : high * PAGE_BYTES]
                if os.preadv(file.fileno(), [run.data], int(places[low])) == len(run):
                    found[low:high] = expected[low:high] == _checksums(run, first + low)
            _mark_used(file.fileno())
        return found

    def write(self, start: int, data: Bytes) -> None:
        """Add the pages that aren't there, if the folder has room."""
        first = start // PAGE_BYTES
        checksums = _checksums(data, first)
        with self._folder.ledger() as ledger:
            missing = ~self.read(start, np.empty_like(data))
            for low, high in _runs(missing * np.arange(1, len(missing) + 1) * PAGE_BYTES):
                run = data[low * PAGE_BYTES : high * PAGE_BYTES]
                size = os.path.getsize(self._path) if os.path.exists(self._path) else 0
                place = max(size, self._slots_bytes)
                if not ledger.reserve(on_disk(place + len(run)) - on_disk(size), self._path):
                    return
                slots = np.empty(high - low, _SLOT)
                slots["place"] = place + PAGE_BYTES * np.arange(high - low)
                slots["checksum"] = checksums[low:high]
                with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
                    file.seek(place)
                    file.write(run.data)
                    file.seek((first + low) * _SLOT.itemsize)
                    file.write(slots.tobytes())
                    file.flush()
                    _mark_used(file.fileno())


def _mark_used(descriptor: int) -> None:
    """Eviction goes by this time. The kernel's own is too coarse to put files in order."""
    now = time.time_ns()
    with suppress(PermissionError):  # the file is another user's
        os.utime(descriptor, ns=(now, now))


def _runs(places: npt.NDArray[np.int64]) -> list[tuple[int, int]]:
    """The ranges of pages that lie one after another.

    >>> _runs(np.array([0, 8, 8 + PAGE_BYTES, 99, 0]))
    [(1, 3), (3, 4)]
    """
    is_absent = places == 0
    follows = (np.diff(places) == PAGE_BYTES) & ~is_absent[:-1]
    breaks = np.flatnonzero(~(follows | (is_absent[:-1] & is_absent[1:]))) + 1
    bounds = pairwise([0, *breaks.tolist(), len(places)])
    return [(low, high) for low, high in bounds if places[low]]


def _checksums(data: Bytes, first: int) -> npt.NDArray[np.uint32]:
    """Each starts from its page's number, so a sound page in the wrong place fails too."""
    view, starts = data.data, enumerate(range(0, len(data), PAGE_BYTES), first)
    return np.array([zlib.crc32(view[at : at + PAGE_BYTES], n) for n, at in starts], np.uint32)
