"""Some rows of a seekable array, from a map or by ranged reads."""

import math
from contextlib import closing
from typing import Any

import numpy as np
import numpy.typing as npt

from ...files.fetching.random_access import GAP_BYTES
from ...files.file import File
from ...files.streams import read_fully
from ...memory import Bytes, allocate, map_file
from ..common import changed, reading
from ..npy_header import Header

_REQUEST_BYTES = 8 << 20  # the short columns of a remote Fortran array are fetched together
_SHORT_COLUMN_BYTES = 512 << 10  # it decides splits, so it can't change


def has_short_columns(header: Header) -> bool:
    """Whether each chunk of a Fortran array would fetch most of the file, between its columns."""
    return header.rows * header.dtype.itemsize <= _SHORT_COLUMN_BYTES


def view_values(header: Header, data: Bytes) -> npt.NDArray[Any]:
    order: Any = "F" if header.fortran else "C"
    return data.view(header.dtype).reshape((-1, *header.row_shape), order=order)


def map_pages(file: File) -> Bytes:
    with reading(file, "its values"), file.open_random() as stream:
        pages = np.frombuffer(map_file(stream.fileno()), np.uint8)
    if len(pages) != file.size:
        raise changed(file)
    return pages


def _read_at(file: File, start: int, data: Bytes) -> None:
    with closing(file.open(start, start + len(data))) as stream:
        if read_fully(stream, data) < len(data):
            raise changed(file)


def read_rows(file: File, header: Header, rows: range) -> npt.NDArray[Any]:
    data = allocate(len(rows) * header.row_bytes)
    _read_at(file, header.start + rows.start * header.row_bytes, data)
    return view_values(header, data)


def read_columns(file: File, header: Header, rows: range) -> npt.NDArray[Any]:
    """In Fortran order, each value of a row lies in another column as long as the array."""
    size, columns = header.dtype.itemsize, math.prod(header.row_shape)
    stride, wanted = header.rows * size, len(rows) * size
    data = allocate(columns * wanted)
    step = max(1, _REQUEST_BYTES // min(stride, wanted + GAP_BYTES))
    for first in range(0, columns, step):
        parts = data.reshape(columns, wanted)[first : first + step]
        start = header.start + first * stride + rows.start * size
        if stride > wanted + GAP_BYTES:
            _read_apart(file, start, stride, parts)
        else:
            span = allocate((len(parts) - 1) * stride + wanted)
            _read_at(file, start, span)
            parts[:] = np.ndarray(parts.shape, np.uint8, span, strides=(stride, 1))
    return view_values(header, data)


def _read_apart(file: File, start: int, stride: int, parts: Bytes) -> None:
    count, size = parts.shape
    ranges = [(start + index * stride, start + index * stride + size) for index in range(count)]
    with reading(file, "its values"), file.open_random(ranges) as stream:
        for part, (offset, _) in zip(parts, ranges, strict=True):
            data = stream.read_at(size, offset)
            if len(data) < size:
                raise changed(file)
            part[:] = np.frombuffer(data, np.uint8)
