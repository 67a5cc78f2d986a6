"""Reading any range of an Arrow file's rows: as views of a map, or fetched without the rest.

Which rows a range has depends on the file's bytes, and never on where the file lies.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import repeat, starmap
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from ...errors import ReadError, damaged
from ...io.fetch import GAP_BYTES
from ...io.file import File
from ...memory import BoundedCache, Bytes, blank_pages, ceil_div
from ...places import survivors, with_numbers
from ...reader import Source, Split
from ..common import (
    BYTES_TYPES,
    VIEW_TYPES,
    ByteRange,
    FileCache,
    changed,
    fetch,
    fetched_together,
    join,
    map_bytes,
    offset_width,
    offsets_of,
    reading,
)
from .batches import (
    OFFSET_LISTS,
    BatchesByIndex,
    check_buffers,
    check_values,
    children_of,
    needs_scan,
    no_end,
    select,
    stream_rows,
    views_of,
    within_limit,
)
from .metadata import IpcDamage, IpcLayout, parsing, read_layout

_CACHED_LAYOUTS = 4096
_CACHED_EXTENTS = 1 << 18  # the total weight of the layouts in a cache
_DICTIONARY_BYTES = 32 << 20  # A process keeps this many, of files that it fetches from.
_CHECK_BYTES = 2 << 20  # A map's values are validated in runs of this size, when first read.
_HELD_ARRAYS = 2048  # A mapped file keeps this many, of a few hundred bytes each.
_FETCHED_BATCHES = 1024  # the most that are fetched at once
_MANY_BATCHES = 8  # in a range that isn't short
_TINY_BYTES = 16 << 10
_LEAST_GAP_BYTES = 1 << 10  # Padding and headers are read through, to spare requests.
_INLINE_BYTES = 12  # A view holds a value of up to this size itself.

_Take = Callable[[int, range], Iterable[pa.RecordBatch]]  # gives some rows of a record batch
_BufferPart = tuple[pa.Buffer | None, int, int]  # a buffer, and a start and a stop in it


class _RowSelection(NamedTuple):
    """The rows of a range of a divisible split."""

    layout: IpcLayout
    batches: range  # the record batches that may hold some of the rows
    owned: range  # the record batches that start in the range, which reports their headers' damage
    rows_in: Callable[[int], range]  # the rows in one of `batches`, whose header has been read


@dataclass
class _OpenFile:
    layout: IpcLayout
    mapped: "_MappedFile | None" = None

    def map(self, source: Source) -> "_MappedFile | None":
        """Return None if the process has no room for another map."""
        if self.mapped is None or self.mapped.source is not source:
            pages = map_bytes(self.layout.file, "its Arrow footer")
            self.mapped = None if pages is None else _MappedFile(self.layout, source, pages)
        return self.mapped


class RangeReader:
    """Reads and counts ranges, and keeps layouts and maps from one range to the next.

    A range counts bytes, unless `counts_rows` is set for a state of format 1.
    """

    def __init__(self, *, needs_end: bool) -> None:
        self._needs_end = needs_end
        self._layouts: FileCache[IpcLayout] = FileCache(_CACHED_LAYOUTS, _CACHED_EXTENTS)
        self._files: FileCache[_OpenFile] = FileCache(max_weight=_CACHED_EXTENTS)
        self._dictionaries: FileCache[list[pa.Buffer]] = FileCache(max_weight=_DICTIONARY_BYTES)
        self._decoded: BoundedCache[pa.RecordBatch] = BoundedCache(1)

    def layout(self, file: File) -> IpcLayout:
        return self._layouts.get(file, read_layout, IpcLayout.weight)

    def read(self, split: Split, source: Source, *, counts_rows: bool) -> Iterator[pa.RecordBatch]:
        """Yield a range's rows. Of the ranges that meet some damage, one reports it."""
        opened, selection = self._select(split, source, counts_rows)
        layout = opened.layout
        if layout.schema is not None and not layout.extents and split.start == 0 < split.stop:
            # A footer that lists nothing may be damaged, and is cheap to check.
            yield from stream_rows(split.file, source.columns, source, needs_end=self._needs_end)
        for index, take in self._takers(opened, selection, split, source):
            if isinstance(header := layout.headers[index], IpcDamage):
                if index in selection.owned:
                    damaged(header.again())
            elif rows := selection.rows_in(index):
                try:
                    if source.numbers_rows:
                        yield from _numbered(take, index, rows, layout.starts[index])
                    else:
                        yield from take(index, rows)
                except ReadError as error:
                    if counts_rows:  # In states of format 1, any damage ends the range.
                        raise
                    if rows.start == 0 or not isinstance(error, IpcDamage):
                        damaged(error)
        if split.start < split.stop == split.file.size:
            if layout.damage:
                damaged(layout.damage.again())
            elif self._needs_end and not layout.has_end:
                damaged(no_end(split.file))

    def count(self, split: Split, source: Source, *, counts_rows: bool) -> int | None:
        """Return None if the metadata is damaged or lists nothing, so that the range is read."""
        _, (layout, batches, _, rows_in) = self._select(split, source, counts_rows)
        layout.read_headers(batches)
        has_bad_header = any(isinstance(layout.headers[index], IpcDamage) for index in batches)
        if has_bad_header or layout.damage or not layout.extents:
            return None
        return sum(len(rows_in(index)) for index in batches)

    def _select(
        self, split: Split, source: Source, counts_rows: bool
    ) -> tuple[_OpenFile, _RowSelection]:
        opened = self._files.get(
            split.file,
            lambda file: _OpenFile(self.layout(file).walked()),
            lambda own: own.layout.weight(),
        )
        choose = _select_rows if counts_rows else _select_bytes
        return opened, choose(opened.layout, split, source.splitting.row_multiple)

    def _takers(
        self, opened: _OpenFile, selection: _RowSelection, split: Split, source: Source
    ) -> Iterator[tuple[int, _Take]]:
        """Yield each record batch's index, once its header is read, and what gives its rows."""
        layout, batches = selection.layout, selection.batches
        if batches and not split.file.is_remote:
            layout.read_headers(batches)
            if all(map(layout.is_viewable, batches)) and (mapped := opened.map(source)):
                yield from zip(batches, repeat(mapped.take))
                return
        requests = [_first_request(selection, source, index) for index in batches]
        for group in fetched_together(requests, 0, _FETCHED_BATCHES):
            indices, batches = batches[: len(group)], batches[len(group) :]
            if split.mapped and len(indices) == 1 and not layout.is_viewable(indices[0]):
                yield indices[0], partial(self._take_decoded, selection, source)
            else:
                yield from zip(indices, repeat(self._fetch(selection, source, indices).take))

    def _fetch(self, selection: _RowSelection, source: Source, indices: range) -> "_FetchedBatches":
        layout, dictionaries = selection.layout, []
        if ranges := [extent.whole_range for extent in layout.dictionaries]:
            dictionaries = self._dictionaries.get(
                layout.file,
                lambda file: list(fetch(file, ranges)),
                lambda _: layout.dictionary_bytes,
            )
        return _FetchedBatches(selection, indices, source, dictionaries)

    def _take_decoded(
        self, selection: _RowSelection, source: Source, index: int, rows: range
    ) -> Iterable[pa.RecordBatch]:
        """A split that claims to be mapped is read again and again, so a large batch is kept."""
        layout = selection.layout
        if (batch := self._decoded.get((layout, index))) is None:
            batch = self._fetch(selection, source, range(index, index + 1)).decode(index)
            self._decoded.put((layout, index), batch)
        return _decoded_rows(batch, rows, layout, index, source)


def _numbered(take: _Take, index: int, rows: range, first: int) -> Iterator[pa.RecordBatch]:
    """Take rows with their numbers in the file. Their record batch starts at row `first`."""
    if parts := list(take(index, rows)):
        batch = join(parts)
        kept = survivors(len(batch), len(rows), lambda a, b: sum(map(len, take(index, rows[a:b]))))
        yield with_numbers(batch, first + rows.start + kept)


def _decoded_rows(
    batch: pa.RecordBatch | None, rows: range, layout: IpcLayout, index: int, source: Source
) -> Iterable[pa.RecordBatch]:
    if batch is None:
        return ()
    part = batch.slice(rows.start, len(rows))
    return within_limit(part, layout.file, layout.extents[index].offset, source.max_record_bytes)


def _select_rows(layout: IpcLayout, split: Split, multiple: int) -> _RowSelection:
    """Find the rows of a split that counts rows."""
    starts = layout.starts
    if split.stop > starts[-1]:
        raise changed(split.file)
    start, stop = (min(_round_up(end, multiple), starts[-1]) for end in (split.start, split.stop))

    def rows_in(index: int) -> range:
        return range(max(start - starts[index], 0), min(stop, starts[index + 1]) - starts[index])

    batches = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
    return _RowSelection(layout, batches, batches, rows_in)


def _select_bytes(layout: IpcLayout, split: Split, multiple: int) -> _RowSelection:
    """Find the rows of a split that counts bytes, by spreading the file's bytes over its rows."""
    extents, size = layout.extents, split.file.size or 1
    if not extents or split.start >= split.stop:
        return _RowSelection(layout, range(0), range(0), lambda _: range(0))
    base, length = extents[0].offset, extents[-1].end - extents[0].offset
    start, stop = base + length * split.start // size, base + length * split.stop // size
    if multiple > 1:
        return _select_slots(layout, start, stop, multiple)
    first, last = layout.batches_before(start), layout.batches_before(stop)

    def rows_in(index: int) -> range:
        if first <= index < last - 1:
            return range(layout.rows(index))
        return range(_rows_before(layout, index, start), _rows_before(layout, index, stop))

    starts_inside = first > 0 and extents[first - 1].end > start
    batches = range(first - 1 if starts_inside else first, last)
    return _RowSelection(layout, batches, range(first, last), rows_in)


def _select_slots(layout: IpcLayout, start: int, stop: int, multiple: int) -> _RowSelection:
    """Round a range of bytes to rows, without the headers of all the record batches before it.

    Each record batch is given the same number of slots, and a range's ends are rounded in slots.
    A slot is a row where the batches are equally long, but for a shorter last one. In a longer
    batch a slot is more than a row, and a shorter batch leaves its last slots empty.
    """
    edges = [max(layout.batches_before(byte) - 1, 0) for byte in (start, stop)]
    layout.read_headers(sorted({0, layout.largest, *edges}))
    slots = max(layout.rows(0), layout.rows(layout.largest), 1)

    def slot_at(index: int, byte: int) -> int:
        inside = _rows_before(layout, index, byte) * slots // max(layout.rows(index), slots)
        if byte >= layout.extents[index].end:
            inside = slots
        return min(_round_up(index * slots + inside, multiple), len(layout.extents) * slots)

    def row_at(index: int, slot: int) -> int:
        rows = layout.rows(index)
        return min(max(slot - index * slots, 0) * max(rows, slots) // slots, rows)

    low, high = slot_at(edges[0], start), slot_at(edges[1], stop)
    batches = range(low // slots, ceil_div(high, slots))
    owned = range(ceil_div(low, slots), batches.stop)
    return _RowSelection(layout, batches, owned, lambda i: range(row_at(i, low), row_at(i, high)))


def _rows_before(layout: IpcLayout, index: int, byte: int) -> int:
    """A record batch that must be decoded counts as lying at its first byte, to be decoded once."""
    extent, rows = layout.extents[index], layout.rows(index)
    if byte <= extent.offset:
        return 0
    if byte >= extent.end or not layout.is_viewable(index):
        return rows
    return ceil_div(rows * (byte - extent.offset), extent.header + extent.body)


def _round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


class _MappedFile:
    """The selected columns of a local file, as views. The map lasts as long as any view of it."""

    def __init__(self, layout: IpcLayout, source: Source, pages: Bytes) -> None:
        self._layout, self.source, self._file = layout, source, layout.file
        self._batches = BatchesByIndex(layout, pa.BufferReader(pa.py_buffer(pages)), source)
        self._limit = self._batches.row_limit
        self._held: BoundedCache[pa.RecordBatch] = BoundedCache(_HELD_ARRAYS, _HELD_ARRAYS)

    def take(self, index: int, rows: range) -> Iterable[pa.RecordBatch]:
        """Return some rows of a record batch, as one slice unless a row is too long."""
        if (batch := self._held.get(index)) is None:
            batch = self._load(index)
        part = batch if len(rows) == len(batch) else batch.slice(rows.start, len(rows))
        if self._layout.unchecked_runs[index]:
            try:
                self._check_runs(index, batch, rows)
            except ReadError:
                if not self.source.splitting.same_everywhere:
                    raise
                # A store's reader sees only the rows asked for, so damage near them can't count.
                self._check_values(index, part)
        if self._limit.must_measure(self._layout, index):
            return self._limit.kept(part, self._layout.extents[index].offset)
        return (part,)

    def _load(self, index: int) -> pa.RecordBatch:
        layout = self._layout
        with parsing(self._file, f"record batch {index}", layout.extents[index].offset):
            batch = self._batches.view(index)
            if len(batch) != layout.rows(index):
                raise changed(self._file)
            batch = select(batch, self._batches.columns)
            if index not in layout.unchecked_runs:
                check_buffers(batch)
                runs = ceil_div(len(batch), self._run_rows(index)) if self._limit.varying else 0
                layout.unchecked_runs[index] = set(range(runs))
        self._held.put(index, batch, batch.num_columns)
        return batch

    def _check_runs(self, index: int, batch: pa.RecordBatch, rows: range) -> None:
        """Validate the runs that hold some rows, once for each process."""
        step, unchecked = self._run_rows(index), self._layout.unchecked_runs[index]
        for run in range(rows.start // step, ceil_div(rows.stop, step)):
            if run in unchecked:
                self._check_values(index, batch.slice(run * step, step))
                unchecked.discard(run)

    def _run_rows(self, index: int) -> int:
        layout = self._layout
        return max(1, layout.rows(index) * _CHECK_BYTES // max(layout.extents[index].body, 1))

    def _check_values(self, index: int, part: pa.RecordBatch) -> None:
        with reading(self._file, f"record batch {index}", self._layout.extents[index].offset):
            for column in self._limit.varying:
                check_values(part.column(column))


def _first_request(selection: _RowSelection, source: Source, index: int) -> ByteRange:
    """A record batch is fetched whole if it is small or all wanted. Otherwise its header is."""
    extent = selection.layout.extents[index]
    is_inside = selection.batches.start < index < selection.batches.stop - 1
    is_wanted = is_inside and source.columns is None and extent.body <= source.max_record_bytes
    # The record batches at a range's ends are fetched by its neighbours too, so in a short range
    # they must be far smaller to be worth fetching whole.
    small = GAP_BYTES if is_inside or len(selection.batches) >= _MANY_BATCHES else _TINY_BYTES
    return extent.whole_range if is_wanted or extent.body <= small else extent.header_range


class _FetchedBatches:
    """A selection's rows in a run of record batches, where there is no map, as on a store.

    A record batch can be larger than memory, so it can't always be fetched whole. Instead pyarrow
    opens a blank image of the file, whose pages take memory only once they are filled. The
    addresses of a slice's buffers then say which bytes it needs.
    """

    def __init__(
        self,
        selection: _RowSelection,
        indices: range,
        source: Source,
        dictionaries: list[pa.Buffer],
    ) -> None:
        layout = self._layout = selection.layout
        self._source, self._file = source, layout.file
        with reading(self._file, "its record batches"):
            self._pages = blank_pages(self._file.size or 0)
        self._image = pa.py_buffer(self._pages)
        self._batches = BatchesByIndex(layout, pa.BufferReader(self._image), source)
        self._filled: set[ByteRange] = set()
        self._held: dict[int, pa.RecordBatch] = {}
        self._pages[slice(*layout.footer_range)] = layout.footer
        for extent, data in zip(layout.dictionaries, dictionaries, strict=True):
            self._pages[extent.offset : extent.end] = data
        self._fill(_first_request(selection, source, index) for index in indices)
        for index in indices:
            if index not in layout.headers:
                layout.add_header(index, self._pages[slice(*layout.extents[index].header_range)])
        wanted = {index: rows for index in indices if (rows := selection.rows_in(index))}
        encoded = [index for index in wanted if not layout.is_viewable(index)]
        self._fill(extent.whole_range for index in encoded for extent in layout.messages(index))
        # The other rows are fetched side by side. `take` meets any damage again, in its turn.
        columns = []
        with suppress(IpcDamage, pa.ArrowInvalid):
            for index, rows in wanted.items():
                if not (self._is_whole(index) or self._must_measure(index)):
                    columns += self._batch(index).slice(rows.start, len(rows)).columns
            self._fetch_rows(columns, with_values=True)

    def take(self, index: int, rows: range) -> Iterator[pa.RecordBatch]:
        """Yield some rows of a record batch, as one part unless a row is too long."""
        layout, offset = self._layout, self._layout.extents[index].offset
        if not layout.is_viewable(index):
            yield from _decoded_rows(self.decode(index), rows, layout, index, self._source)
            return
        wanted, is_whole = self._batch(index).slice(rows.start, len(rows)), self._is_whole(index)
        with reading(self._file, f"record batch {index}", offset):
            parts: Iterable[pa.RecordBatch] = [wanted]
            if self._must_measure(index):  # A long row's values are never fetched.
                if not is_whole:
                    self._fetch_rows(wanted.columns, with_values=False)
                parts = self._batches.row_limit.kept(wanted, offset)
            for part in parts:
                if not is_whole:
                    self._fetch_rows(part.columns, with_values=True)
                for column in part.columns:
                    check_values(column)
                if not part.num_columns or (is_whole and self._source.columns is None):
                    yield part
                    continue
                # The rows are copied out of the image, so that their buffers hold nothing else.
                own = [pa.concat_arrays([c]) if _has_slices(c.type) else c for c in part.columns]
                yield pa.RecordBatch.from_arrays(own, schema=part.schema)

    def decode(self, index: int) -> pa.RecordBatch | None:
        with parsing(self._file, f"record batch {index}", self._layout.extents[index].offset):
            return self._batches.decode(index)

    def _must_measure(self, index: int) -> bool:
        return self._batches.row_limit.must_measure(self._layout, index)

    def _is_whole(self, index: int) -> bool:
        return self._layout.extents[index].whole_range in self._filled

    def _batch(self, index: int) -> pa.RecordBatch:
        """The selected columns of a viewable record batch, whose rows may still be blank."""
        if index in self._held:
            return self._held[index]
        with parsing(self._file, f"record batch {index}", self._layout.extents[index].offset):
            batch, columns = self._batches.view(index), self._batches.columns
            if self._is_whole(index):
                batch = select(batch, columns)
                check_buffers(batch)
            else:  # This comes first, as blank offsets are valid and partly fetched ones are not.
                sliced = [i for i, type in enumerate(batch.schema.types) if _has_slices(type)]
                batch.select(sliced).validate()
                batch = batch if columns is None else batch.select(columns)
                for column in (c for c in batch.columns if not _has_slices(c.type)):
                    self._fill(self._range_of(b, 0, b.size) for b in column.buffers() if b)
                    column.validate()
        self._held[index] = batch
        return batch

    def _fetch_rows(self, columns: list[pa.Array], *, with_values: bool) -> None:
        """Fetch each level of offsets in turn, and then the values that they point to."""
        columns = [column for column in columns if _has_slices(column.type)]
        while self._fill(starmap(self._range_of, _used_bytes(columns, with_values=False))):
            pass  # Blank offsets point to nothing, so each round reveals the next level.
        if with_values:
            self._fill(starmap(self._range_of, _used_bytes(columns, with_values=True)))

    def _range_of(self, buffer: pa.Buffer | None, start: int, stop: int) -> ByteRange:
        """Where some bytes of a buffer in the image are in the file."""
        if buffer is None or start == stop:
            return 0, 0
        if not 0 <= start < stop <= buffer.size:
            raise pa.ArrowInvalid("an offset is out of order or out of bounds")
        offset = buffer.address - self._image.address
        if not 0 <= offset <= self._image.size - buffer.size:
            raise RuntimeError("pyarrow has copied a buffer that was not yet fetched.")
        return offset + start, offset + stop

    def _fill(self, ranges: Iterable[ByteRange]) -> bool:
        """Fetch ranges into the image, and return whether any was missing."""
        missing = sorted({(start, stop) for start, stop in ranges if start < stop} - self._filled)
        if not missing:
            return False
        # Reading through gaps of up to a quarter of the mean range wastes at most that share.
        gap = sum(stop - start for start, stop in missing) // (4 * len(missing))
        fetched = fetch(self._file, missing, min(max(gap, _LEAST_GAP_BYTES), GAP_BYTES))
        for (start, stop), data in zip(missing, fetched, strict=True):
            self._pages[start:stop] = data
        self._filled.update(missing)
        return True


def _has_slices(type: pa.DataType) -> bool:
    """Whether some of a column's rows can be fetched without the rest."""
    if isinstance(type, pa.BaseExtensionType):
        return _has_slices(type.storage_type)
    if types.is_struct(type) or types.is_fixed_size_list(type) or isinstance(type, OFFSET_LISTS):
        return all(_has_slices(type.field(index).type) for index in range(type.num_fields))
    return not needs_scan(type) or type in BYTES_TYPES or types.is_dictionary(type)


def _used_bytes(arrays: list[pa.Array], *, with_values: bool) -> Iterator[_BufferPart]:
    """The bytes that slices use. Without values, that is only their validity and offsets."""
    for array in arrays:
        type = array.type
        if not len(array) or types.is_null(type) or not (with_values or needs_scan(type)):
            continue
        yield from _used_bytes(children_of(array) or [], with_values=with_values)
        if isinstance(type, pa.BaseExtensionType):
            continue
        buffers, start, stop = array.buffers(), array.offset, array.offset + len(array)
        yield buffers[0], start // 8, ceil_div(stop, 8)
        if type in VIEW_TYPES:
            yield buffers[1], start * 16, stop * 16
        elif type in BYTES_TYPES or isinstance(type, OFFSET_LISTS):
            yield buffers[1], start * offset_width(type), (stop + 1) * offset_width(type)
        elif not (types.is_struct(type) or types.is_fixed_size_list(type)):
            yield buffers[1], start * type.bit_width // 8, ceil_div(stop * type.bit_width, 8)
        if with_values and type in BYTES_TYPES:
            yield from _text_bytes(array)


def _text_bytes(array: pa.Array) -> Iterator[_BufferPart]:
    """The bytes that the offsets or views of a string or binary point to."""
    buffers = array.buffers()[2:]
    if array.type not in VIEW_TYPES:
        offsets = offsets_of(array)
        yield buffers[0], int(offsets[0]), int(offsets[-1])
        return
    views = views_of(array).astype(np.int64)
    lengths, _, numbers, starts = views[views[:, 0] > _INLINE_BYTES].T
    for number in np.unique(numbers).tolist():
        if not 0 <= number < len(buffers):
            raise pa.ArrowInvalid("a view names a buffer that doesn't exist")
        own = numbers == number
        yield buffers[number], int(starts[own].min()), int((starts[own] + lengths[own]).max())
