"""The bytes of many whole files, read straight into one Arrow array."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...errors import ReadError, Unavailable, damaged
from ...files.file import File
from ...files.streams import read_fully
from ...files.versions import opening_failed, resized
from ...folder import Folder
from ...memory import allocate

_AT_ONCE = 32  # objects that are fetched side by side
_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # or opening a FIFO would wait for a writer


class Contents(NamedTuple):
    values: pa.Array
    kept: list[int]  # which of the files they are. The others were reported as `damaged`


def from_disk(folder: Folder, names: list[bytes], limit: int) -> Contents:
    prefix = os.fsencode(folder.prefix)
    usual = min((folder.size or 0) // folder.count, limit)
    room = _Room(len(names) * usual * 5 // 4)
    ends, kept = [0], []
    for number, name in enumerate(names):
        try:
            ends.append(_read_file(prefix + name, room, ends[-1], limit))
        except OSError as error:
            damaged(_failure(error, folder.path_of(name)))
        except ReadError as error:
            damaged(error)
        else:
            kept.append(number)
    return Contents(array_of(pa.large_binary(), ends, room.bytes), kept)


class _Room:
    """A buffer for files whose sizes are only known once they are open."""

    def __init__(self, size: int) -> None:
        self.bytes = allocate(size).data

    def grow(self, used: int, needed: int) -> None:
        larger = allocate(max(needed, 2 * len(self.bytes))).data
        larger[:used] = self.bytes[:used]
        self.bytes = larger


def _read_file(path: bytes, room: _Room, start: int, limit: int) -> int:
    """Where its bytes end. Asking for one more than it should have shows a file that is growing."""
    descriptor = os.open(path, _FLAGS)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ReadError(os.fsdecode(path), "is not a regular file", remedy="Move it away.")
        if status.st_size > limit:
            raise _too_large(os.fsdecode(path), status.st_size, limit)
        stop = start + status.st_size
        if stop >= len(room.bytes):
            room.grow(start, stop + 1)
        end = start + os.readv(descriptor, [room.bytes[start : stop + 1]])
        while end < stop and (count := os.readv(descriptor, [room.bytes[end : stop + 1]])):
            end += count
        if end != stop:
            raise resized(os.fsdecode(path), status.st_size, os.fstat(descriptor).st_size)
        return end
    finally:
        os.close(descriptor)


def _failure(error: OSError, path: str) -> ReadError:
    if isinstance(error, FileNotFoundError) and os.path.islink(path):
        return Unavailable(path, "is a link to nothing", remedy="Mend the link, or delete it.")
    return opening_failed(error, path)


def from_store(folder: Folder, indices: list[int], limit: int) -> Contents:
    objects, kept = [], []
    for number, file in enumerate(map(folder.object, indices)):
        if (file.size or 0) > limit:
            damaged(_too_large(file.path, file.size or 0, limit))
        else:
            objects.append(file)
            kept.append(number)
    ends = [0, *accumulate(file.size or 0 for file in objects)]
    data = allocate(ends[-1]).data
    places = [data[ends[number] : ends[number + 1]] for number in range(len(objects))]
    with ThreadPoolExecutor(_AT_ONCE, "ringfeed-files") as threads:
        try:
            fetches = threads.map(_fetch, objects, places)
        except RuntimeError as error:  # no thread could be started
            raise Unavailable(folder.path, f"can't be fetched: {error}") from error
        list(fetches)
    return Contents(array_of(pa.large_binary(), ends, data), kept)


def _fetch(file: File, place: memoryview) -> None:
    with closing(file.open(0, file.size)) as stream:
        read_fully(stream, place)


def _too_large(path: str, size: int, limit: int) -> ReadError:
    cause = f"has {size:,} bytes, which is more than max_record_bytes ({limit:,})"
    return ReadError(path, cause, remedy="Raise max_record_bytes=.")


def array_of(type: pa.DataType, ends: list[int], data: Any) -> pa.Array:
    """A large binary or string array. `pa.array` would make each worker import pandas."""
    buffers = [None, pa.py_buffer(np.array(ends, np.int64)), pa.py_buffer(data[: ends[-1]])]
    return pa.Array.from_buffers(type, len(ends) - 1, buffers)
