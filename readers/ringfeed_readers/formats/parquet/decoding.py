"""Fetching and decoding a Parquet row group. A kernel takes the usual columns, pyarrow the rest.

The decoder reads all columns side by side, each from its start to its end. From a store, a large
row group's bytes arrive ahead of it and are dropped behind it. Nothing here decides where a chunk
ends.

A decoded row that passes `max_record_bytes` is left out alone. Where decoding it would take much
memory, and the footer or a page's header proves it, its row group is refused instead.
"""

import os
import sys
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from pyarrow._parquet import ParquetReader

from ... import _parquet
from ...errors import ReadError, damaged
from ...io import compression
from ...io.file import File
from ...io.streams import in_each_fork, owner
from ...memory import Indices, Mask, Room
from ..common import BYTES_TYPES, VIEW_TYPES, ReadAt, join, no_columns, offsets_of, row_too_long
from .metadata import (
    KernelPlan,
    LeafColumn,
    PageHeader,
    ParquetFooter,
    RowGroup,
    first_pages,
    pages_in,
)

DECODE_BYTES = 2 << 20  # about what is decoded in one call
_USUAL_PAGE_BYTES = 1 << 20
_SMALL_COLUMN_BYTES = 512 << 10  # Such a column is taken to be held whole.
_MOST_LOOKS = 64  # the columns whose page headers are read, as each may take two requests

# Codecs, by their numbers in parquet.thrift. Others don't tell when a page inflates to too little.
_UNCOMPRESSED = 0
_CODECS = {1: compression.from_snappy, 2: compression.from_gzip, 6: compression.from_zstd}
# PLAIN, PLAIN_DICTIONARY, RLE, BIT_PACKED (listed for levels that aren't stored), RLE_DICTIONARY
_ENCODINGS = sum(1 << number for number in (0, 2, 3, 4, 8))

_AHEAD_BYTES = 128 << 20  # shared by the row groups that a process has open
_SMALLEST_PIECE_BYTES = 256 << 10
_LARGEST_PIECE_BYTES = 2 << 20
_REREAD_BYTES = 1 << 10  # The kernel reads on into the next header, and later goes back to it.
_BUFFER_BYTES = 64 << 10
_MAPPED_BYTES = 1 << 20  # A smaller page is quicker to copy.

_ROOM_FACTOR, _ROOM_PER_LEAF = 1.25, 512  # beyond the footer's estimate, and for alignment

_LARGE_BYTES = 32 << 20  # Anything smaller is decoded, which spares a long row's neighbours.
# No encoding adds more to a page's strings, for their lengths and their levels.
_PAGE_OVERHEAD, _VALUE_OVERHEAD = 64 << 10, 16
_OFFSET_BYTES = 4

# For INT96 timestamps.
_GIGA = 10**9
_DAY = 86_400
_UNIX_EPOCH_DAY = 2_440_588
_NEGATIVE_DAYS = (2**31 - _UNIX_EPOCH_DAY) * _DAY  # pyarrow reads the day as unsigned.
_WRAP_SECONDS, _WRAP_NANOS = divmod(2**64, _GIGA)

_open_groups: set[object] = set()
in_each_fork(_open_groups.clear)


def decode(
    footer: ParquetFooter, group: RowGroup, step: int, limit: int
) -> Iterator[pa.RecordBatch]:
    """Decode a row group, about `step` rows at a time.

    It ends with an error rather than make a large allocation for a row of over `limit` bytes.
    """
    if not footer.leaves:
        yield no_columns(group.rows)
        return
    if group.least_size > _LARGE_BYTES and group.must_hold_a_long_row(limit):
        raise _too_long(footer, group, limit)
    with open_row_groups(footer, [group]) as opened:
        pages = _PageCheck(footer, group, opened.peek, limit)
        pages.check_rows(step)
        done = 0
        for batch in RowGroupDecoder(footer, group, step, opened).batches():
            yield batch
            done += len(batch)
            pages.check_rows(done + step)


def decode_together(
    footer: ParquetFooter, groups: Sequence[RowGroup], counts: list[int], room: Room | None
) -> Iterator[pa.RecordBatch]:
    """The usual case: the kernel decodes row groups as one, in batches of these lengths.

    It stops at the first batch that is unusual in any way, and leaves the rest to `decode`.
    """
    plan, numbers = footer.whole_plan, np.array([group.index for group in groups])
    if plan is None or not _is_known(footer.storage[np.ix_(numbers, plan.indices)]).all():
        return
    if len(groups) > 1 and footer.file.is_remote and sum(g.stored for g in groups) > _share():
        return
    kernel, rows = kernel_for(footer, groups, plan), sum(group.rows for group in groups)
    size = sum(group.size for group in groups) * _ROOM_FACTOR
    with open_row_groups(footer, groups) as opened:
        for count in counts:
            lent = room and room(int(size * count / rows) + _ROOM_PER_LEAF * len(plan.leaves))
            batch = kernel.take(count, opened.source, decompress, _importer(plan.schema), lent)
            if batch is None:
                return
            yield batch


def may_hold_long_rows(footer: ParquetFooter, group: RowGroup, limit: int) -> bool:
    """Whether `decode` looks for a row of over `limit` bytes before it decodes the row group."""
    largest = footer.contents[group.index, :, 1].max(initial=0)
    return bool(max(group.least_size, largest) > max(limit, _LARGE_BYTES))


def without_first(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if rows < len(batch):
            yield batch.slice(rows) if rows else batch
        rows = max(0, rows - len(batch))


def held_bytes(footer: ParquetFooter, group: RowGroup, *, fetching: bool) -> int:
    """About the memory that `decode` holds between two batches.

    It looks at page headers, as one writer makes pages of 100 KiB and another of 100 MiB.
    """
    sizes = footer.contents[group.index, :, 1].tolist()
    large = [leaf.index for leaf in footer.leaves if sizes[leaf.index] > _SMALL_COLUMN_BYTES]
    large.sort(key=lambda index: -sizes[index])
    seen = first_pages(footer, group, large[:_MOST_LOOKS]) if large else {}
    held = min(group.size, DECODE_BYTES)
    for leaf in footer.leaves:
        start, stop = footer.ranges[group.index, leaf.index].tolist()
        stored = stop - start
        if pages := seen.get(leaf.index):
            stored_page = max(page.stored for page in pages)
            dictionary = sum(page.size for page in pages if page.is_dictionary)
            held += stored_page + max(page.size for page in pages) + dictionary
        else:
            stored_page = min(stored, _USUAL_PAGE_BYTES)
            held += stored_page + min(sizes[leaf.index], 2 * _USUAL_PAGE_BYTES)
        if fetching:  # This much is held however small the column's share of the read-ahead is.
            pieces = min(stored_page, _LARGEST_PIECE_BYTES) + _SMALLEST_PIECE_BYTES
            held += stored if _is_fetched_whole(leaf, stored) else min(stored, pieces)
    return held


class RowGroupDecoder:
    def __init__(
        self, footer: ParquetFooter, group: RowGroup, step: int, opened: "OpenRowGroup"
    ) -> None:
        self._footer, self._group, self._step, self._opened = footer, group, step, opened

    def batches(
        self, first: int = 0, starts: Sequence[Sequence[int]] = ()
    ) -> Iterator[pa.RecordBatch]:
        """The rows from number `first` on. The kernel gets there by its leaves' page `starts`."""
        done = first
        if own := kernel_columns(self._footer, self._group):
            for batch in self.with_kernel(own, first, starts):
                if batch is None:
                    break
                done += len(batch)
                yield batch
            else:
                return
        # Where the kernel declines, pyarrow either goes on or says what is wrong.
        yield from without_first(self.with_pyarrow(self._footer.leaves), done)

    def with_kernel(
        self, own: set[str], first: int, starts: Sequence[Sequence[int]]
    ) -> Iterator[pa.RecordBatch | None]:
        """Decode the columns in `own` with the kernel, and yield None once the kernel declines."""
        footer, rows = self._footer, self._group.rows
        plan = footer.plan(own)
        kernel, imported = kernel_for(footer, [self._group], plan), _importer(plan.schema)
        if starts:
            kernel.enter(first, starts, self._opened.source, decompress)

        def take(count: int) -> pa.RecordBatch | None:
            return kernel.take(count, self._opened.source, decompress, imported)

        others = [leaf for leaf in footer.leaves if leaf.column not in own]
        if not others:
            yield from (take(min(self._step, rows - at)) for at in range(first, rows, self._step))
            return
        names = dict.fromkeys(leaf.column for leaf in footer.leaves)
        places = [place for place, name in enumerate(names) if name not in own]
        for rest in without_first(self.with_pyarrow(others), first):
            if (batch := take(len(rest))) is not None:
                for place, field, column in zip(places, rest.schema, rest.columns, strict=True):
                    batch = batch.add_column(place, field, column)
            yield batch

    def with_pyarrow(self, leaves: list[LeafColumn]) -> Iterator[pa.RecordBatch]:
        timed = {leaf.column for leaf in leaves if leaf.is_int96}
        buffer_size = self._buffer_size(leaves)
        seconds = self._batches([leaf for leaf in leaves if leaf.column in timed], "s", buffer_size)
        unchecked = {leaf.column for leaf in leaves if leaf.width is None}
        for batch in self._batches(leaves, "ns", buffer_size):
            names = batch.schema.names if unchecked or timed else ()
            for index, name in enumerate(names):
                if name in unchecked:  # pyarrow takes any bytes for UTF-8.
                    batch.column(index).validate(full=True)
            if timed:
                places = [index for index, name in enumerate(names) if name in timed]
                for index, coarse in zip(places, next(seconds).columns, strict=True):
                    column = _exact_int96(batch.column(index), coarse)
                    timestamps = batch.schema.field(index).with_type(column.type)
                    batch = batch.set_column(index, timestamps, column)
            yield batch

    def _buffer_size(self, leaves: list[LeafColumn]) -> int:
        """With a buffer, pyarrow fills as much memory as a page claims, so claims are checked."""
        ranges = self._footer.ranges[self._group.index, [leaf.index for leaf in leaves]].tolist()
        if all(stop - start <= _SMALL_COLUMN_BYTES for start, stop in ranges):
            return 0
        if not self._footer.file.is_remote:  # From a store, each header would take a request.
            for start, stop in ranges:
                most = max(stop - start, _LARGE_BYTES)
                if any(page.stored > most for page in pages_in(self._opened.peek, start, stop)):
                    raise pa.ArrowInvalid("a page claims more bytes than its column has")
        return self._opened.buffer_size

    def _batches(
        self, leaves: list[LeafColumn], int96_unit: str, buffer_size: int
    ) -> Iterator[pa.RecordBatch]:
        reader = ParquetReader()
        reader.open(
            self._opened.stream,
            metadata=self._footer.metadata,
            pre_buffer=False,
            buffer_size=buffer_size,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
        )
        indices = [leaf.index for leaf in leaves]
        yield from reader.iter_batches(self._step, [self._group.index], indices, use_threads=False)


def kernel_columns(footer: ParquetFooter, group: RowGroup) -> set[str]:
    """The selected columns whose types, codecs and encodings the kernel knows."""
    is_known = _is_known(footer.storage[group.index]).tolist()
    unknown = {leaf.column for leaf in footer.leaves if not is_known[leaf.index]}
    return ({leaf.column for leaf in footer.leaves} & footer.shapes.keys()) - unknown


def _is_known(storage: npt.NDArray[np.int64]) -> Mask:
    has_known_codec = (storage[..., :1] == (_UNCOMPRESSED, *_CODECS)).any(axis=-1)
    is_known: Mask = has_known_codec & (storage[..., 1] & ~_ENCODINGS == 0)
    return is_known


def kernel_for(
    footer: ParquetFooter, groups: Sequence[RowGroup], plan: KernelPlan
) -> _parquet.Columns:
    own = np.ix_(np.array([group.index for group in groups]), plan.indices)
    facts = footer.ranges[own], footer.contents[own][..., :1], footer.storage[own][..., :1]
    stored = np.concatenate(facts, axis=2)
    return _parquet.Columns(plan.nodes, plan.leaves, stored, [group.rows for group in groups])


def _importer(schema: pa.Schema) -> Callable[[int], pa.RecordBatch]:
    return lambda address: pa.RecordBatch._import_from_c(address, schema)


def decompress(codec: int, data: memoryview, room: memoryview) -> Any:
    return _CODECS[codec](data, room)


class OpenRowGroup(NamedTuple):
    """The stored bytes of a row group's selected columns."""

    stream: pa.NativeFile
    buffer_size: int  # With 0, pyarrow reads each column whole.
    peek: ReadAt  # A peek, unlike a read, doesn't move the read-ahead on.

    @property
    def source(self) -> Any:
        """What the kernel reads from. Only a worker maps pages, as a file's cut would kill it."""
        if not isinstance(self.stream, pa.OSFile):
            return self.stream.read_at
        return self.stream.fileno(), sys.maxsize if owner() == os.getpid() else _MAPPED_BYTES


@contextmanager
def open_row_groups(footer: ParquetFooter, groups: Sequence[RowGroup]) -> Iterator[OpenRowGroup]:
    file = footer.file
    if not file.is_remote:
        with file.open_random() as stream:
            yield OpenRowGroup(stream, _BUFFER_BYTES, stream.read_at)
        return
    own = np.ix_([group.index for group in groups], [leaf.index for leaf in footer.leaves])
    ranges, stored = footer.ranges[own].reshape(-1, 2).tolist(), sum(g.stored for g in groups)
    with ExitStack() as stack:
        _open_groups.add(stack)
        stack.callback(_open_groups.discard, stack)
        fits, whole, columns = stored <= _share(), [], []
        for leaf, (start, stop) in zip(footer.leaves * len(groups), ranges, strict=True):
            if fits or _is_fetched_whole(leaf, stop - start):
                whole.append((start, stop))
            else:
                column = _FetchedColumn(file, start, stop, (stop - start) / stored)
                columns.append(stack.enter_context(closing(column)))
        rest = stack.enter_context(file.open_random(whole))
        if not columns:
            yield OpenRowGroup(rest, 0, rest.read_at)
            return
        pieces = _FetchedFile(file, columns, rest)
        yield OpenRowGroup(pa.PythonFile(pieces, "r"), _BUFFER_BYTES, pieces.peek)


def _is_fetched_whole(leaf: LeafColumn, stored: int) -> bool:
    """Small neighbours share a request, and an INT96 column is decoded twice."""
    return stored <= 2 * _SMALLEST_PIECE_BYTES or leaf.is_int96


def _share() -> int:
    return _AHEAD_BYTES // max(1, len(_open_groups))


class _ColumnRequest(NamedTuple):
    start: int
    stop: int
    stream: pa.NativeFile


class _FetchedColumn:
    """A column that is fetched ahead by up to its `part` of the share, or by one page."""

    def __init__(self, file: File, start: int, stop: int, part: float) -> None:
        self.start, self.stop = start, min(stop, file.size or 0)
        self._file, self._part = file, part
        self._pieces: deque[_ColumnRequest] = deque()  # adjacent
        self._ask(start, start)

    def holds(self, start: int, stop: int) -> bool:
        pieces = self._pieces
        return bool(pieces) and pieces[0].start <= start and stop <= pieces[-1].stop

    def peek(self, start: int, stop: int) -> bytes:
        """Return bytes that the column already `holds`."""
        return b"".join(
            piece.stream.read_at(min(stop, piece.stop) - low, low)
            for piece in self._pieces
            if (low := max(start, piece.start)) < min(stop, piece.stop)
        )

    def read(self, start: int, stop: int) -> bytes:
        if not self.holds(start, start):  # pyarrow starts over if the kernel declines.
            self.close()
        self._ask(start, stop)
        data = self.peek(start, stop)
        while self._pieces and self._pieces[0].stop <= stop - _REREAD_BYTES:
            self._pieces.popleft().stream.close()
        return data

    def close(self) -> None:
        while self._pieces:
            self._pieces.pop().stream.close()

    def _ask(self, start: int, stop: int) -> None:
        """Request the bytes of a read, and some ahead, but never more than were read before it.

        A shuffle's first row group isn't alone for long, and a dictionary is no typical page.
        """
        before, page = start - self.start, min(stop - start, _LARGEST_PIECE_BYTES)
        ahead = min(max(int(_share() * self._part) // 2, page), before)
        step = min(max(ahead, _SMALLEST_PIECE_BYTES), _LARGEST_PIECE_BYTES)
        wanted = min(stop + ahead + 1, self.stop)
        at = self._pieces[-1].stop if self._pieces else start
        while at < wanted:
            end = min(at + step, self.stop)
            self._pieces.append(_ColumnRequest(at, end, self._file.open_random([(at, end)])))
            at = end


class _FetchedFile:
    """A file as pyarrow wants it. `rest` answers any read that isn't within one of `columns`."""

    closed = False

    def __init__(self, file: File, columns: Sequence[_FetchedColumn], rest: pa.NativeFile) -> None:
        self._size, self._position, self._rest = file.size or 0, 0, rest
        self._columns = sorted(columns, key=lambda column: column.start)
        self._starts = [column.start for column in self._columns]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, count: int) -> bytes:
        start, stop = self._position, self._position + count
        column = self._nearest(start)
        is_within = column.start <= start and stop <= column.stop
        data = column.read(start, stop) if is_within else self.peek(count, start)
        self._position += len(data)
        return data

    def peek(self, count: int, start: int) -> bytes:
        column = self._nearest(start)
        if column.holds(start, start + count):
            return column.peek(start, start + count)
        return bytes(self._rest.read_at(count, start))

    def close(self) -> None:
        self.closed = True

    def _nearest(self, offset: int) -> _FetchedColumn:
        return self._columns[max(0, bisect_right(self._starts, offset) - 1)]


class _PageCheck:
    """Reads page headers just ahead of the decoder, in columns large enough to hold a long row."""

    def __init__(self, footer: ParquetFooter, group: RowGroup, peek: ReadAt, limit: int) -> None:
        self._footer, self._group, self._limit = footer, group, limit
        self._columns: dict[int, tuple[Iterator[PageHeader], int]] = {}  # its pages and its values
        self._checked: Counter[int] = Counter()  # the values in each column's checked pages
        for index in (leaf.index for leaf in footer.leaves if leaf.width is None):
            values, size, _ = footer.contents[group.index, index].tolist()
            if size > max(limit, _LARGE_BYTES):
                start, stop = footer.ranges[group.index, index].tolist()
                self._columns[index] = pages_in(peek, start, stop), values

    def check_rows(self, rows: int) -> None:
        """Check the pages of the first `rows`. Lists are taken to be equally long."""
        for index, (pages, values) in self._columns.items():
            while self._checked[index] * self._group.rows < rows * values:
                if (page := next(pages, None)) is None:
                    break
                most = _PAGE_OVERHEAD + page.values * (self._limit + _VALUE_OVERHEAD)
                if page.size > max(most, _LARGE_BYTES):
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


def _exact_int96(nanos: pa.Array, seconds: pa.Array) -> pa.Array:
    """An INT96 column's true values: in nanoseconds if all of them fit, else in microseconds.

    INT96 holds more years than 64 bits of nanoseconds do, and pyarrow wraps such values in silence.
    Decoding it twice, as nanoseconds and as seconds, gives the low and the high digits.
    """
    type = nanos.type
    if type == seconds.type:
        return nanos
    if pa.types.is_timestamp(type):
        return _timestamps(nanos, seconds)
    if isinstance(type, pa.BaseExtensionType):
        storage = _exact_int96(nanos.storage, getattr(seconds, "storage", seconds))
        return nanos if storage.type == type.storage_type else storage
    if pa.types.is_struct(type):
        members = [_exact_int96(nanos.field(i), seconds.field(i)) for i in range(type.num_fields)]
        fields = [field.with_type(m.type) for field, m in zip(type, members, strict=True)]
        if pa.struct(fields) == type:
            return nanos
        # pyarrow 25 aborts on a map whose entries have a validity buffer.
        mask = nanos.is_null() if nanos.null_count else None
        return pa.StructArray.from_arrays(members, fields=fields, mask=mask)
    values = _exact_int96(nanos.values, seconds.values)
    if values.type == nanos.values.type:
        return nanos
    buffers = nanos.buffers()[: type.num_buffers]
    return pa.Array.from_buffers(
        _holding(type, values.type), len(nanos), buffers, offset=nanos.offset, children=[values]
    )


def _holding(type: pa.DataType, values: pa.DataType) -> pa.DataType:
    """The same kind of list or map, with another type of values."""
    if pa.types.is_map(type):
        return pa.map_(values.field(0), values.field(1))
    item = type.value_field.with_type(values)
    if pa.types.is_fixed_size_list(type):
        return pa.list_(item, type.list_size)
    if pa.types.is_list_view(type):
        return pa.list_view(item)
    if pa.types.is_large_list_view(type):
        return pa.large_list_view(item)
    return pa.large_list(item) if pa.types.is_large_list(type) else pa.list_(item)


def _timestamps(nanos: pa.Array, seconds: pa.Array) -> pa.Array:
    low, whole = _integers(nanos), _integers(seconds)
    if np.array_equal(low // _GIGA, whole):
        return nanos
    fraction = low - whole * _GIGA  # Both sides wrap alike.
    # Spark's own sum overflows in its last years. It then writes a negative day and time of day,
    # which wrap back to the right microsecond.
    negative_day = whole >= _NEGATIVE_DAYS
    negative_time = negative_day & (fraction % 1000 == _WRAP_NANOS % 1000)
    whole = np.where(negative_day, whole - 2**32 * _DAY, whole)
    whole = np.where(negative_time, whole - _WRAP_SECONDS, whole)
    fraction = np.where(negative_time, fraction - _WRAP_NANOS, fraction)
    too_far = (whole >= 2**63 // 10**6) | (whole < -(2**63 // 10**6) - _UNIX_EPOCH_DAY * _DAY)
    if too_far.any() or (fraction % 1000).any():
        raise pa.ArrowInvalid("its INT96 timestamps fit neither nanoseconds nor microseconds")
    buffers = [nanos.is_valid().buffers()[1], pa.py_buffer(whole * 10**6 + fraction // 1000)]
    return pa.Array.from_buffers(pa.timestamp("us", nanos.type.tz), len(nanos), buffers)


def _integers(array: pa.Array) -> npt.NDArray[np.int64]:
    """The values, with 0 for a null."""
    if not len(array):
        return np.zeros(0, np.int64)
    validity, data = array.buffers()
    stop = array.offset + len(array)
    values = np.frombuffer(data, np.int64, stop)
    if array.null_count:
        valid = np.unpackbits(np.frombuffer(validity, np.uint8), count=stop, bitorder="little")
        values = np.where(valid, values, 0)
    return values[array.offset :]
