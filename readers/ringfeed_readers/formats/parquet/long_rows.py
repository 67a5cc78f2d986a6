"""Parquet rows that pass `max_record_bytes`.

Such a row is decoded, and left out alone. Where decoding it would take much memory, and the footer
or a page's header proves it, its row group is refused instead.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ...errors import ReadError, damaged
from ...memory import Indices
from ..common import BYTES_TYPES, VIEW_TYPES, ReadAt, join, offsets_of, row_too_long
from .metadata import PageHeader, ParquetFooter, RowGroup, pages_in

LARGE_BYTES = 32 << 20  # Anything smaller is decoded, which spares a long row's neighbours.
# No encoding adds more to a page's strings, for their lengths and their levels.
_PAGE_OVERHEAD, _VALUE_OVERHEAD = 64 << 10, 16
_OFFSET_BYTES = 4


def may_hold_long_rows(footer: ParquetFooter, group: RowGroup, limit: int) -> bool:
    """Whether `decode` looks for a row of over `limit` bytes before it decodes the row group."""
    sizes: list[int] = footer.contents[group.index, :, 1].tolist()
    return max([group.least_size, *sizes]) > max(limit, LARGE_BYTES)


def check_footer(footer: ParquetFooter, group: RowGroup, limit: int) -> None:
    if group.least_size > LARGE_BYTES and group.must_hold_a_long_row(limit):
        raise _too_long(footer, group, limit)


class PageCheck:
    """Reads page headers just ahead of the decoder, in columns large enough to hold a long row."""

    def __init__(self, footer: ParquetFooter, group: RowGroup, peek: ReadAt, limit: int) -> None:
        self._footer, self._group, self._limit = footer, group, limit
        self._columns: dict[int, tuple[Iterator[PageHeader], int]] = {}  # its pages and its values
        self._checked: Counter[int] = Counter()  # the values in each column's checked pages
        for index in (leaf.index for leaf in footer.leaves if leaf.width is None):
            values, size, _ = footer.contents[group.index, index].tolist()
            if size > max(limit, LARGE_BYTES):
                start, stop = footer.ranges[group.index, index].tolist()
                self._columns[index] = pages_in(peek, start, stop), values

    def check_rows(self, rows: int) -> None:
        """Check the pages of the first `rows`. Lists are taken to be equally long."""
        for index, (pages, values) in self._columns.items():
            while self._checked[index] * self._group.rows < rows * values:
                if (page := next(pages, None)) is None:
                    break
                most = _PAGE_OVERHEAD + page.values * (self._limit + _VALUE_OVERHEAD)
                if page.size > max(most, LARGE_BYTES):
                    raise _too_long(self._footer, self._group, self._limit)
                if not page.is_dictionary:
                    self._checked[index] += page.values


def without_long_rows(
    chunk: pa.RecordBatch, footer: ParquetFooter, groups: Sequence[RowGroup], first: int, limit: int
) -> pa.RecordBatch:
    """Report a chunk's long rows, and leave them out. It starts at row `first` of `groups`."""
    if footer.longest_row <= limit or chunk.get_total_buffer_size() <= limit:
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
