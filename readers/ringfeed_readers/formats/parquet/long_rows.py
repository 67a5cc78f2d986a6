"""Holding rows to `max_record_bytes`. A row's length is that of its selected columns' values.

A decoded row that is too long is left out alone. Where decoding it would take much memory, and the
footer or a page's header proves it, its row group is refused instead.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from ...errors import ReadError, damaged
from ...memory import Indices
from ..common import BYTES_TYPES, VIEW_TYPES, join, offsets_of, reading, row_too_long
from .footer import ParquetFooter, RowGroup

Peek: TypeAlias = Callable[[int, int], bytes]  # reads a file's bytes, given a count and an offset

_HEADER_BYTES = 16 << 10  # enough for a header with the longest statistics that writers store
# These numbers are from parquet.thrift.
_SIZE, _STORED, _DATA, _DICTIONARY, _DATA_V2 = 2, 3, 5, 7, 8  # the fields of a PageHeader
_VALUES = 1  # the field of a data or dictionary page's own header
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12  # Thrift's compact types
_MOST_DEPTH = 4

_LARGE_BYTES = 32 << 20  # Anything smaller is decoded, which spares a long row's neighbours.
# No encoding adds more to a page's strings, for their lengths and their levels.
_PAGE_OVERHEAD, _VALUE_OVERHEAD = 64 << 10, 16
_OFFSET_BYTES = 4


class PageHeader(NamedTuple):
    size: int  # decompressed
    stored: int
    values: int
    is_dictionary: bool


def must_hold_a_long_row(group: RowGroup, limit: int) -> bool:
    """Whether even a row group's average row is too long."""
    return group.rows > 0 and group.least_size > group.rows * limit


def check_footer(footer: ParquetFooter, group: RowGroup, limit: int) -> None:
    """Refuse a large row group whose footer entry proves that it holds a long row."""
    if group.least_size > _LARGE_BYTES and must_hold_a_long_row(group, limit):
        raise _too_long(footer, group, limit)


@dataclass
class _CheckedColumn:
    pages: Iterator[PageHeader]
    values: int
    checked: int = 0  # the values in the pages that have been checked


class PageCheck:
    """Reads page headers just ahead of the decoder, in columns large enough to hold a long row."""

    def __init__(self, footer: ParquetFooter, group: RowGroup, peek: Peek, limit: int) -> None:
        self._footer, self._group, self._limit = footer, group, limit
        self._columns = []
        for index in (leaf.index for leaf in footer.leaves if leaf.width is None):
            values, size, _ = footer.contents[group.index, index].tolist()
            if size > max(limit, _LARGE_BYTES):
                start, stop = footer.ranges[group.index, index].tolist()
                self._columns.append(_CheckedColumn(pages_in(peek, start, stop), values))

    def check_rows(self, rows: int) -> None:
        """Check the pages of the first `rows`. Lists are taken to be equally long."""
        for column in self._columns:
            while column.checked * self._group.rows < rows * column.values:
                if (page := next(column.pages, None)) is None:
                    break
                most = _PAGE_OVERHEAD + page.values * (self._limit + _VALUE_OVERHEAD)
                if page.size > max(most, _LARGE_BYTES):
                    raise _too_long(self._footer, self._group, self._limit)
                if not page.is_dictionary:
                    column.checked += page.values


def without_long_rows(
    chunk: pa.RecordBatch, footer: ParquetFooter, groups: Sequence[RowGroup], first: int, limit: int
) -> pa.RecordBatch:
    """Report a chunk's long rows, and leave them out. It starts at row `first` of `groups`."""
    if chunk.get_total_buffer_size() <= limit:
        return chunk
    lengths = sum(map(_lengths, chunk.columns))
    start, kept = 0, []
    for row in np.flatnonzero(lengths > limit).tolist():
        number = first + row
        for group in groups:
            if number < group.rows:
                break
            number -= group.rows
        damaged(_too_long(footer, group, limit, f"row {number} of "))
        kept.append(chunk[start:row])
        start = row + 1
    return join([*kept, chunk[start:]]) if kept else chunk


def _too_long(footer: ParquetFooter, group: RowGroup, limit: int, row: str = "") -> ReadError:
    return row_too_long(footer.file, group.offset, limit, f", in {row}row group {group.index}")


def _lengths(array: pa.Array) -> Indices:
    """The bytes of each row's values."""
    type, rows, types = array.type, len(array), pa.types
    if not rows or types.is_null(type):
        return np.zeros(rows, np.int64)
    if isinstance(type, pa.BaseExtensionType):
        return _lengths(array.storage)
    if types.is_dictionary(type):
        entries = np.append(_lengths(array.dictionary), 0)  # The last entry is for nulls.
        indices: Indices = array.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        return entries[indices]
    if types.is_struct(type):
        members = (_lengths(array.field(index)) for index in range(type.num_fields))
        return sum(members, np.zeros(rows, np.int64))
    if types.is_nested(type):
        return _list_lengths(array)
    if type in VIEW_TYPES:
        return _lengths(array.cast(pa.large_binary()))
    if type in BYTES_TYPES:
        offsets: Indices = offsets_of(array).astype(np.int64)
        return np.diff(offsets)
    return np.full(rows, type.bit_width // 8, np.int64)


def _list_lengths(array: pa.Array) -> Indices:
    starts: Indices
    stops: Indices
    if pa.types.is_fixed_size_list(array.type):
        starts = (array.offset + np.arange(len(array))) * array.type.list_size
        stops = starts + array.type.list_size
    elif isinstance(array.type, pa.ListViewType | pa.LargeListViewType):
        starts = array.offsets.to_numpy().astype(np.int64)
        stops = starts + array.sizes.to_numpy()
    else:
        offsets = offsets_of(array).astype(np.int64)
        starts, stops = offsets[:-1], offsets[1:]
    low, high = int(starts.min()), int(stops.max())
    items = array.values[low:high]
    if pa.types.is_primitive(items.type) and not pa.types.is_null(items.type):
        bits: int = items.type.bit_width
        return (stops - starts) * bits // 8  # This makes no array as long as the items.
    before: Indices = np.append(0, np.cumsum(_lengths(items) + _OFFSET_BYTES))
    return before[stops - low] - before[starts - low]


def pages_in(peek: Peek, start: int, stop: int) -> Iterator[PageHeader]:
    """Yield a column's pages, up to any unusual header, which is left for the decoder to judge."""
    while start < stop:
        header = _Thrift(peek(min(_HEADER_BYTES, stop - start), start))
        try:
            fields = header.struct()
            details = fields.get(_DATA) or fields.get(_DATA_V2) or fields[_DICTIONARY]
            size, stored, values = int(fields[_SIZE]), int(fields[_STORED]), int(details[_VALUES])
        except (LookupError, TypeError, ValueError):
            return
        if min(size, stored, values) < 0:
            return
        yield PageHeader(size, stored, values, _DICTIONARY in fields)
        start += header.at + stored


def first_pages(
    footer: ParquetFooter, group: RowGroup, columns: Sequence[int]
) -> dict[int, list[PageHeader]]:
    """The first two pages of these columns. A store is asked for all their headers at once."""
    ranges, contents = footer.ranges[group.index].tolist(), footer.contents[group.index].tolist()
    starts = [at for index in columns for at in (ranges[index][0], contents[index][2])]
    with (
        reading(footer.file, f"row group {group.index}", group.offset),
        footer.file.open_random([(at, at + _HEADER_BYTES) for at in starts]) as stream,
    ):
        return {i: list(islice(pages_in(stream.read_at, *ranges[i]), 2)) for i in columns}


class _Thrift:
    """Parses page headers, which neither pyarrow nor the kernel shows before it decodes a page."""

    def __init__(self, data: bytes) -> None:
        self._data, self.at = data, 0

    def struct(self, depth: int = 0) -> dict[int, Any]:
        """Read a struct, and return its integers and structs by their fields' numbers."""
        fields: dict[int, Any] = {}
        number = 0
        while head := self._byte():
            step, type = divmod(head, 16)
            number = number + step if step else self._integer()
            if type in _INTEGERS:
                fields[number] = self._integer()
            elif type == _STRUCT and depth < _MOST_DEPTH:
                fields[number] = self.struct(depth + 1)
            elif type == _BINARY:
                length = self._varint()
                self.at += length
            elif type not in _BOOLEANS:
                raise ValueError(f"a page header has no field of type {type}")
        return fields

    def _byte(self) -> int:
        self.at += 1
        return self._data[self.at - 1]

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self._byte()
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError("a number has over 64 bits")

    def _integer(self) -> int:
        half, is_negative = divmod(self._varint(), 2)
        return -half - 1 if is_negative else half
