"""A blank image of a file, and the bytes that must be fetched into it for some rows.

Pages that are never filled take no memory. pyarrow opens the image, and the addresses of an array's
buffers then say which bytes it needs: first its offsets, and then the values that those point to.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pyarrow import types

from ....io.fetch import GAP_BYTES
from ....io.file import File
from ....memory import blank_pages, ceil_div
from ...common import reading
from ..checks import is_bytes, is_list, is_view, needs_scan, offset_width, offsets_of, views_of
from ..layout import Span, fetch

SMALL_BYTES = 16 << 10  # are worth fetching in vain, to spare a request
_SPARE_DIVISOR = 4
_INLINE_BYTES = 12  # a view holds a value of up to this size itself


class Image:
    """A file's bytes at their own offsets. Those that were never fetched read as zeros."""

    def __init__(self, file: File) -> None:
        self._file = file
        with reading(self._file, "its record batches"):
            self._pages = blank_pages(file.size or 0)
        self.buffer = pa.py_buffer(self._pages)
        self._filled: set[Span] = set()

    def put(self, offset: int, data: bytes | pa.Buffer) -> None:
        self._pages[offset : offset + len(data)] = data

    def get(self, span: Span) -> bytes:
        return self._pages[span[0] : span[1]]

    def has(self, span: Span) -> bool:
        return span in self._filled

    def fill(self, spans: Iterable[Span]) -> None:
        missing = sorted({(start, stop) for start, stop in spans if start < stop} - self._filled)
        fetched = fetch(self._file, missing, _affordable_gap(missing))
        for (start, _), data in zip(missing, fetched, strict=True):
            self.put(start, data)
        self._filled.update(missing)

    def span_of(self, buffer: pa.Buffer | None, start: int, stop: int) -> Span:
        """Where some bytes of a buffer in the image are."""
        if buffer is None or start == stop:
            return 0, 0
        if not 0 <= start < stop <= buffer.size:
            raise pa.ArrowInvalid("an offset is out of order or out of bounds")
        offset = buffer.address - self.buffer.address
        if not 0 <= offset <= self.buffer.size - buffer.size:
            raise RuntimeError("pyarrow has copied a buffer that was not yet fetched.")
        return offset + start, offset + stop


def _affordable_gap(spans: list[Span]) -> int:
    """The widest gap to read through. Other ranges fetch those bytes too, so they must be few."""
    spare = max(sum(stop - start for start, stop in spans) // _SPARE_DIVISOR, SMALL_BYTES)
    gaps = Counter(start - stop for (_, stop), (start, _) in pairwise(spans) if start > stop)
    widest = 0
    for gap, count in sorted(gaps.items()):
        spare -= gap * count
        if spare < 0 or gap > GAP_BYTES:
            break
        widest = gap
    return widest


def has_slices(type: pa.DataType) -> bool:
    """Whether some of a column's rows can be fetched without the rest."""
    if isinstance(type, pa.BaseExtensionType):
        return has_slices(type.storage_type)
    if types.is_struct(type) or types.is_fixed_size_list(type) or is_list(type):
        return all(has_slices(type.field(index).type) for index in range(type.num_fields))
    return is_bytes(type) or is_view(type) or types.is_dictionary(type) or not needs_scan(type)


def span_rounds(
    image: Image, columns: list[pa.Array], *, with_values: bool
) -> Iterator[list[Span]]:
    """The spans of sliced columns, with a round for each level of offsets."""
    arrays = [column for column in columns if has_slices(column.type)]
    spans: list[Span] = []
    while arrays or spans:
        arrays = [member for array in arrays for member in _members(array)]
        if not with_values:
            arrays = [array for array in arrays if needs_scan(array.type)]
        yield spans + [span for array in arrays for span in _own_spans(image, array)]
        spans = []
        if with_values:
            spans = [span for array in arrays for span in _text_spans(image, array)]
        arrays = [_listed_values(array) for array in arrays if is_list(array.type)]


def _members(array: pa.Array) -> Iterator[pa.Array]:
    """An array, and those within it that are found without reading offsets."""
    type = array.type
    if not len(array) or types.is_null(type):
        return
    if isinstance(type, pa.BaseExtensionType):
        yield from _members(array.storage)
        return
    yield array
    if types.is_struct(type):
        for index in range(type.num_fields):
            yield from _members(array.field(index))
    elif types.is_fixed_size_list(type):
        size = type.list_size
        yield from _members(array.values.slice(array.offset * size, len(array) * size))


def _own_spans(image: Image, array: pa.Array) -> Iterator[Span]:
    """Its validity, and its offsets, views, indices or values of a fixed size."""
    type, buffers = array.type, array.buffers()
    start, stop = array.offset, array.offset + len(array)
    yield image.span_of(buffers[0], start // 8, ceil_div(stop, 8))
    if is_list(type) or is_bytes(type):
        width = offset_width(type)
        yield image.span_of(buffers[1], start * width, (stop + 1) * width)
    elif not (types.is_struct(type) or types.is_fixed_size_list(type)):
        bits = 128 if is_view(type) else type.bit_width
        yield image.span_of(buffers[1], start * bits // 8, ceil_div(stop * bits, 8))


def _text_spans(image: Image, array: pa.Array) -> Iterator[Span]:
    """What the offsets or views of a string or binary point to."""
    if is_bytes(array.type):
        offsets = offsets_of(array)
        yield image.span_of(array.buffers()[2], int(offsets[0]), int(offsets[-1]))
    elif is_view(array.type):
        views, buffers = views_of(array).astype(np.int64), array.buffers()[2:]
        lengths, _, numbers, starts = views[views[:, 0] > _INLINE_BYTES].T
        for number in np.unique(numbers).tolist():
            if not 0 <= number < len(buffers):
                raise pa.ArrowInvalid("a view names a buffer that doesn't exist")
            own = numbers == number
            start, stop = starts[own].min(), (starts[own] + lengths[own]).max()
            yield image.span_of(buffers[number], int(start), int(stop))


def _listed_values(array: pa.Array) -> pa.Array:
    offsets, values = offsets_of(array), array.values
    start, stop = int(offsets[0]), int(offsets[-1])
    if not 0 <= start <= stop <= len(values):
        raise pa.ArrowInvalid("a list's offsets are out of order or out of bounds")
    return values.slice(start, stop - start)
