"""Some windows of one file's ids, from a map or by ranged reads."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...files.file import File
from ...indexed import Indices
from ...memory import Bytes, can_map, map_file
from ...reader import SAMPLE_FILES
from ..common import FileCache, changed, reading
from .arrays import IdArray

_MAPPED_SHARE = 4  # data of up to 1 in this of the machine's memory is mapped


class Located(NamedTuple):
    data: Bytes  # ids, as they are stored
    starts: Indices  # of each window among those


class Windows:
    """A map reads far ahead of each window, which is a waste unless the data stays in memory."""

    def __init__(self, arrays: Sequence[IdArray], length: int, step: int) -> None:
        self._length, self._step = length, step
        self._maps: FileCache[Bytes | None] = FileCache(SAMPLE_FILES)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        size = sum(array.file.size or 0 for array in arrays)
        self._may_map = len(arrays) <= SAMPLE_FILES and size <= memory // _MAPPED_SHARE

    def count(self, array: IdArray) -> int:
        return max(0, (array.ids - self._length) // self._step + 1)

    def locate(self, array: IdArray, numbers: Indices) -> Located:
        if self._may_map and not array.file.is_remote:
            mapped = self._maps.get(array.file, _mapped, lambda _: 1)
            if mapped is not None:
                return Located(mapped[array.start :], numbers * self._step)
        return Located(self._read(array, numbers), np.arange(len(numbers)) * self._length)

    def _read(self, array: IdArray, numbers: Indices) -> Bytes:
        file, size = array.file, self._length * array.dtype.itemsize
        starts = (array.start + numbers * (self._step * array.dtype.itemsize)).tolist()
        ranges = [(start, start + size) for start in starts]
        with reading(file, "its ids"), file.open_random(ranges, gap=size) as stream:
            data = b"".join([stream.read_at(size, start) for start in starts])
        if len(data) != len(starts) * size:
            raise changed(file)
        return np.frombuffer(data, np.uint8)


def _mapped(file: File) -> Bytes | None:
    if not can_map(file.size or 0):
        return None
    with reading(file, "its ids"), file.open_random() as stream:
        pages = np.frombuffer(map_file(stream.fileno()), np.uint8)
    if len(pages) != file.size:
        raise changed(file)
    return pages
