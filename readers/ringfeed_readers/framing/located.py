"""Decoding a frame so that each row's offset is known, and leaving unwanted records undecoded."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from .. import _lines
from ..errors import skipping
from ..indexed import Indices
from ..memory import Bytes
from ..places import Choice, Mask, Places, int64_array, survivors
from ..reader import Frame, FramedReader

_CR = ord("\r")


class LocatingReader(FramedReader):
    """Any run of its records is a frame, whatever lay between them."""

    @abstractmethod
    def starts(self, frame: Frame) -> Indices:
        """Where in `frame.data` each record starts."""


def line_starts(data: Bytes, delimiter: int, first: int, *, with_empty: bool) -> Indices:
    """Of the lines from offset `first` on.

    >>> line_starts(np.frombuffer(b"a\\n\\r\\nb", np.uint8), 10, 0, with_empty=False).tolist()
    [0, 4]
    """
    starts = np.concatenate([[first], np.frombuffer(_lines.ends(data, delimiter), np.int64)])
    starts = starts[starts < len(data)]
    if with_empty:
        return starts
    sizes = np.diff(starts, append=len(data))
    is_empty = (data[starts] == delimiter) | ((sizes == 2) & (data[starts] == _CR))
    kept: Indices = starts[~is_empty]
    return kept


def decode_located(
    reader: LocatingReader, frame: Frame, schema: pa.Schema, choice: Choice | None
) -> tuple[pa.RecordBatch, Places]:
    """The rows that are chosen, and their places."""
    starts = reader.starts(frame)
    bounds = np.append(starts, len(frame.data))
    places = Places.within(frame.file.path, frame.offset + starts)
    mask = np.ones(len(starts), bool) if choice is None else choice.keeps(places)
    if 2 * mask.sum() < len(mask):
        with skipping(True) as damage:
            batch = reader.decode(_compacted(frame, bounds, mask), schema)
        if not damage and len(batch) == mask.sum():
            return batch, places.only(mask)
    batch = reader.decode(frame, schema)  # only the whole frame can tell where its damage is
    records = survivors(len(batch), len(starts), _rows_between(reader, frame, schema, bounds))
    if choice is not None:
        batch = choice.kept(batch, mask[records])
    return batch, places.only(records[mask[records]])


def _rows_between(
    reader: LocatingReader, frame: Frame, schema: pa.Schema, bounds: Indices
) -> Callable[[int, int], int]:
    def count(start: int, stop: int) -> int:
        data = frame.data[bounds[start] : bounds[stop]]
        part = replace(frame, offset=frame.offset + int(bounds[start]), data=data)
        return len(reader.decode(part, schema))

    return count


def _compacted(frame: Frame, bounds: Indices, mask: Mask) -> Frame:
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(frame.data)]
    records = pa.Array.from_buffers(pa.large_binary(), len(mask), buffers)
    chosen = np.flatnonzero(mask)
    size = int((bounds[chosen + 1] - bounds[chosen]).sum())
    if not size:
        return replace(frame, data=frame.data[:0])
    data = np.frombuffer(records.take(int64_array(chosen)).buffers()[2], np.uint8, size)
    return replace(frame, offset=frame.offset + int(bounds[chosen[0]]), data=data, line=1)
