"""Reading any range of an Arrow file's rows: as views of a map, or fetched without the rest.

Which rows a range has depends on the file's bytes, and never on where the file lies.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from ...errors import ReadError, damaged
from ...io.fetch import GAP_BYTES
from ...io.file import File
from ...memory import BoundedCache, blank_pages, can_map, ceil_div, map_file
from ...places import survivors, with_numbers
from ...reader import Source, Split
from ..common import (
    BYTES_TYPES,
    VIEW_TYPES,
    FileCache,
    changed,
    join,
    offset_width,
    offsets_of,
    reading,
)
from .batches import READ_OPTIONS, BatchesByIndex, stream_rows, warn_of_no_end
from .checks import (
    OFFSET_LISTS,
    RowLimit,
    check_buffers,
    check_values,
    children_of,
    column_indices,
    needs_scan,
    select,
    views_of,
    within_limit,
)
from .metadata import (
    CACHED_EXTENTS,
    FETCH_BYTES,
    ByteRange,
    IpcDamage,
    IpcLayout,
    Validated,
    fetch,
    parsing,
    read_layout,
)

_CACHED_LAYOUTS = 4096
_CACHED_DICTIONARY_BYTES = 32 << 20
_CHECK_BYTES = 2 << 20  # A map's values are validated in runs of this size, when first read.
_HELD_ARRAYS = 2048  # A mapped file keeps this many, of a few hundred bytes each.
_UNCHECKED, _SOUND, _HAS_LONG_ROW = 0, 1, 2  # what was found in a run
_FETCHED_BATCHES = 1024  # the most that are fetched at once
_MANY_BATCHES = 8  # in a range that isn't short
_TINY_BYTES = 16 << 10
_LEAST_GAP_BYTES = 1 << 10  # Padding and headers are read through, to spare requests.
_INLINE_BYTES = 12  # A view holds a value of up to this size itself.

_Take = Callable[[int, range], Iterable[pa.RecordBatch]]  # gives some rows of a record batch


class _RowSelection(NamedTuple):
    """The rows of a range of a divisible split."""

    layout: IpcLayout
    batches: range  # the record batches that may hold some of the rows
    owned: range  # the record batches that start in the range, which reports their headers' damage
    rows_in: Callable[[int], range]  # the rows in one of `batches`, whose header has been read


@dataclass
class _OpenFile:
    layout: IpcLayout
    mapped: "MappedFile | None" = None


class RangeReader:
    """Reads and counts ranges, and keeps layouts and maps from one range to the next."""

    def __init__(self) -> None:
        self._layouts: FileCache[IpcLayout] = FileCache(_CACHED_LAYOUTS, CACHED_EXTENTS)
        self._files: FileCache[_OpenFile] = FileCache(max_weight=CACHED_EXTENTS)
        self._dictionaries: FileCache[list[pa.Buffer]] = FileCache(
            max_weight=_CACHED_DICTIONARY_BYTES
        )
        self._decoded: BoundedCache[pa.RecordBatch] = BoundedCache(1)

    def layout(self, file: File) -> IpcLayout:
        return self._layouts.get(file, read_layout, IpcLayout.weight)

    def read_rows(self, split: Split, source: Source) -> Iterator[pa.RecordBatch]:
        """Read a range that counts rows, as states of format 1 do. Any damage ends the range."""
        opened = self._open(split.file)
        selection = _select_rows(opened.layout, split, source.splitting.row_multiple)
        for indices, take in self._takers(opened, selection, split, source):
            for index in indices:
                if rows := selection.rows_in(index):
                    yield from take(index, rows)

    def read_bytes(self, split: Split, source: Source) -> Iterator[pa.RecordBatch]:
        """Read a range that counts bytes. Of the ranges that meet some damage, one reports it."""
        opened = self._open(split.file)
        layout = opened.layout
        selection = _select_bytes(layout, split, source.splitting.row_multiple)
        if layout.schema is not None and not layout.extents and split.start == 0 < split.stop:
            # A footer that lists nothing may be damaged, and is cheap to check.
            yield from stream_rows(split.file, source.columns, source)
        for indices, take in self._takers(opened, selection, split, source):
            for index in indices:
                if isinstance(header := layout.headers[index], IpcDamage):
                    if index in selection.owned:
                        damaged(header.again())
                elif rows := selection.rows_in(index):
                    try:
                        yield from take(index, rows)
                    except IpcDamage as damage:
                        if rows.start == 0:
                            damaged(damage.again())
                    except ReadError as error:
                        damaged(error)
        if split.start < split.stop == split.file.size:
            if layout.damage:
                damaged(layout.damage.again())
            elif not layout.has_end:
                warn_of_no_end(split.file)

    def count(self, split: Split, source: Source, *, counts_rows: bool) -> int | None:
        """Return None if the metadata is damaged or lists nothing, so that the range is read."""
        layout = self._open(split.file).layout
        choose = _select_rows if counts_rows else _select_bytes
        _, batches, _, rows_in = choose(layout, split, source.splitting.row_multiple)
        layout.read_headers(batches)
        has_bad_header = any(isinstance(layout.headers[index], IpcDamage) for index in batches)
        if has_bad_header or layout.damage or not layout.extents:
            return None
        return sum(len(rows_in(index)) for index in batches)

    def _open(self, file: File) -> _OpenFile:
        return self._files.get(
            file, lambda _: _OpenFile(self.layout(file).walked()), lambda own: own.layout.weight()
        )

    def _takers(
        self, opened: _OpenFile, selection: _RowSelection, split: Split, source: Source
    ) -> Iterator[tuple[range, _Take]]:
        """Yield runs of record batches, with their headers read, and what gives their rows."""
        layout, batches = selection.layout, selection.batches
        if batches and not split.file.is_remote and layout.are_viewable(batches):
            if opened.mapped is None or opened.mapped.source is not source:
                has_room = can_map(split.file.size or 0)
                opened.mapped = MappedFile(layout, source) if has_room else None
            if opened.mapped is not None:
                yield batches, _numbering(opened.mapped.take, layout, source)
                return
        for indices in _fetched_runs(selection, source):
            take: _Take
            if split.mapped and len(indices) == 1 and indices[0] not in layout.viewable:
                take = partial(self._take_decoded, selection, source)
            else:
                take = self._fetch(selection, source, indices).take
            yield indices, _numbering(take, layout, source)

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


def _numbering(take: _Take, layout: IpcLayout, source: Source) -> _Take:
    """Make `take` add the rows' numbers in their file, if the source asks for them."""
    if not source.numbers_rows:
        return take

    def numbered_take(index: int, rows: range) -> list[pa.RecordBatch]:
        if not (parts := list(take(index, rows))):
            return []
        batch = join(parts)
        kept = survivors(len(batch), len(rows), lambda a, b: sum(map(len, take(index, rows[a:b]))))
        return [with_numbers(batch, layout.starts[index] + rows.start + kept)]

    return numbered_take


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
    if byte >= extent.end or index not in layout.viewable:
        return rows
    return ceil_div(rows * (byte - extent.offset), extent.header + extent.body)


def _round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


class MappedFile:
    """The selected columns of a local file, as views. The map lasts as long as any view of it."""

    def __init__(self, layout: IpcLayout, source: Source) -> None:
        self._layout, self.source, self._file = layout, source, layout.file
        # A store's reader sees only the rows asked for, so damage near them can't count.
        self._blames_runs = not source.splitting.same_everywhere
        self._held: BoundedCache[pa.RecordBatch] = BoundedCache(_HELD_ARRAYS, _HELD_ARRAYS)
        with reading(self._file, "its Arrow footer"), self._file.open_random() as stream:
            pages = pa.py_buffer(map_file(stream.fileno()))
            self._reader = pa.ipc.open_file(pages, options=READ_OPTIONS)
        self._columns = column_indices(layout.schema, source.columns)
        self._limit = RowLimit.of_columns(layout, self._columns, source.max_record_bytes)

    def take(self, index: int, rows: range) -> Iterable[pa.RecordBatch]:
        """Return some rows of a record batch, as one slice unless a row is too long."""
        if (batch := self._held.get(index)) is None:
            batch = self._load(index)
        part = batch if len(rows) == len(batch) else batch.slice(rows.start, len(rows))
        done = self._layout.validated[index]
        if done.is_sound:
            return (part,)
        first, stop = rows.start // done.step, ceil_div(rows.stop, done.step)
        if done.runs.count(_SOUND, first, stop) == stop - first:
            return (part,)
        try:
            self._check_runs(index, batch, first, stop)
        except ReadError:
            if self._blames_runs:
                raise
            self._check_values(index, part)
        done.is_sound = done.runs.count(_SOUND) == len(done.runs)
        if not self._limit.must_measure(self._layout, index):
            return (part,)
        return self._limit.kept(part, self._layout.extents[index].offset)

    def size_of(self, index: int) -> int:
        """The bytes of one record batch's selected columns."""
        with reading(self._file, f"record batch {index}", self._layout.extents[index].offset):
            size: int = self._reader.get_batch(index).select(self._columns).get_total_buffer_size()
        return size

    def _load(self, index: int) -> pa.RecordBatch:
        layout, extent = self._layout, self._layout.extents[index]
        with parsing(self._file, f"record batch {index}", extent.offset):
            batch = self._reader.get_batch(index)
            if (rows := len(batch)) != layout.rows(index):
                raise changed(self._file)
            batch = select(batch, self._columns)
            if index not in layout.validated:
                check_buffers(batch)
                step = max(1, rows * _CHECK_BYTES // max(extent.body, 1))
                is_sound = not (self._limit.varying or self._limit.must_measure(layout, index))
                layout.validated[index] = Validated(step, bytearray(ceil_div(rows, step)), is_sound)
        self._held.put(index, batch, batch.num_columns)
        return batch

    def _check_runs(self, index: int, batch: pa.RecordBatch, first: int, stop: int) -> None:
        done, limit = self._layout.validated[index], self._limit
        while (run := done.runs.find(_UNCHECKED, first, stop)) >= 0:
            part = batch if done.step >= len(batch) else batch.slice(run * done.step, done.step)
            self._check_values(index, part)
            has_long_row = limit.must_measure(self._layout, index) and limit.long_rows(part)
            done.runs[run] = _HAS_LONG_ROW if has_long_row else _SOUND

    def _check_values(self, index: int, part: pa.RecordBatch) -> None:
        with reading(self._file, f"record batch {index}", self._layout.extents[index].offset):
            for column in self._limit.varying:
                check_values(part.column(column))


def _fetched_runs(selection: _RowSelection, source: Source) -> Iterator[range]:
    """Divide a selection's record batches into runs whose first requests can be held at once."""
    first, held = selection.batches.start, 0
    for index in selection.batches:
        start, stop = _first_request(selection, source, index)
        held += stop - start
        if index > first and (held > FETCH_BYTES or index - first == _FETCHED_BATCHES):
            yield range(first, index)
            first, held = index, stop - start
    if selection.batches:
        yield range(first, selection.batches.stop)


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
        self._filled: set[ByteRange] = set()
        self._batches: dict[int, pa.RecordBatch] = {}
        self._reader: pa.ipc.RecordBatchFileReader | None = None
        self._decoder = BatchesByIndex(layout, pa.BufferReader(self._image), source)
        self._pages[slice(*layout.footer_range)] = layout.footer
        for extent, data in zip(layout.dictionaries, dictionaries, strict=True):
            self._pages[extent.offset : extent.end] = data
        self._fill(_first_request(selection, source, index) for index in indices)
        for index in indices:
            if index not in layout.headers:
                layout.add_header(index, self._pages[slice(*layout.extents[index].header_range)])
        wanted = {index: rows for index in indices if (rows := selection.rows_in(index))}
        encoded = wanted.keys() - layout.viewable
        self._fill(extent.whole_range for index in encoded for extent in layout.messages(index))
        if viewable := {index: rows for index, rows in wanted.items() if index not in encoded}:
            self._columns = column_indices(layout.schema, source.columns)
            self._limit = RowLimit.of_columns(layout, self._columns, source.max_record_bytes)
            self._fetch_side_by_side(viewable)

    def take(self, index: int, rows: range) -> Iterator[pa.RecordBatch]:
        """Yield some rows of a record batch, as one part unless a row is too long."""
        layout, offset = self._layout, self._layout.extents[index].offset
        if index not in layout.viewable:
            yield from _decoded_rows(self.decode(index), rows, layout, index, self._source)
            return
        wanted, is_whole = self._batch(index).slice(rows.start, len(rows)), self._is_whole(index)
        with reading(self._file, f"record batch {index}", offset):
            parts: Iterable[pa.RecordBatch] = [wanted]
            if self._limit.must_measure(layout, index):  # A long row's values are never fetched.
                if not is_whole:
                    self._fetch_rows(wanted.columns, with_values=False)
                parts = self._limit.kept(wanted, offset)
            for part in parts:
                if not is_whole:
                    self._fetch_rows(part.columns, with_values=True)
                for column in part.columns:
                    check_values(column)
                yield part if is_whole and self._columns is None else _without_blanks(part)

    def decode(self, index: int) -> pa.RecordBatch | None:
        with parsing(self._file, f"record batch {index}", self._layout.extents[index].offset):
            return self._decoder.decode(index)

    def _is_whole(self, index: int) -> bool:
        return self._layout.extents[index].whole_range in self._filled

    def _batch(self, index: int) -> pa.RecordBatch:
        """The selected columns of a viewable record batch, whose rows may still be blank."""
        if index in self._batches:
            return self._batches[index]
        with parsing(self._file, f"record batch {index}", self._layout.extents[index].offset):
            self._reader = self._reader or pa.ipc.open_file(self._image, options=READ_OPTIONS)
            batch = self._reader.get_batch(index)
            if self._is_whole(index):
                batch = select(batch, self._columns)
                check_buffers(batch)
            else:  # This comes first, as blank offsets are valid and partly fetched ones are not.
                sliced = [i for i, type in enumerate(batch.schema.types) if _has_slices(type)]
                batch.select(sliced).validate()
                batch = batch if self._columns is None else batch.select(self._columns)
                for column in (c for c in batch.columns if not _has_slices(c.type)):
                    self._fill(self._range_of(b, 0, b.size) for b in column.buffers() if b)
                    column.validate()
        self._batches[index] = batch
        return batch

    def _fetch_side_by_side(self, wanted: dict[int, range]) -> None:
        """Fetch ahead of `take`, which meets any damage again and reports it in its turn."""
        columns = []
        with suppress(IpcDamage, pa.ArrowInvalid):
            for index, rows in wanted.items():
                if not (self._is_whole(index) or self._limit.must_measure(self._layout, index)):
                    columns += self._batch(index).slice(rows.start, len(rows)).columns
            self._fetch_rows(columns, with_values=True)

    def _fetch_rows(self, columns: list[pa.Array], *, with_values: bool) -> None:
        """Fetch each level of offsets in turn, and then the values that they point to."""
        columns = [column for column in columns if _has_slices(column.type)]
        while self._fill(self._ranges_of(columns, with_values=False)):
            pass  # Blank offsets point to nothing, so each round reveals the next level.
        if with_values:
            self._fill(self._ranges_of(columns, with_values=True))

    def _ranges_of(self, arrays: list[pa.Array], *, with_values: bool) -> Iterator[ByteRange]:
        for array in arrays:
            type = array.type
            if len(array) and not types.is_null(type) and (with_values or needs_scan(type)):
                if not isinstance(type, pa.BaseExtensionType):
                    yield from starmap(self._range_of, _own_bytes(array))
                if with_values and type in BYTES_TYPES:
                    yield from starmap(self._range_of, _text_bytes(array))
                yield from self._ranges_of(children_of(array) or [], with_values=with_values)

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


def _own_bytes(array: pa.Array) -> Iterator[tuple[pa.Buffer | None, int, int]]:
    """The buffer, start and stop of a slice's validity, and of its offsets or fixed-size items."""
    type, buffers = array.type, array.buffers()
    start, stop = array.offset, array.offset + len(array)
    yield buffers[0], start // 8, ceil_div(stop, 8)
    if type in VIEW_TYPES:
        yield buffers[1], start * 16, stop * 16
    elif type in BYTES_TYPES or isinstance(type, OFFSET_LISTS):
        yield buffers[1], start * offset_width(type), (stop + 1) * offset_width(type)
    elif not (types.is_struct(type) or types.is_fixed_size_list(type)):
        yield buffers[1], start * type.bit_width // 8, ceil_div(stop * type.bit_width, 8)


def _text_bytes(array: pa.Array) -> Iterator[tuple[pa.Buffer | None, int, int]]:
    """The buffer, start and stop of what the offsets or views of a string or binary point to."""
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


def _without_blanks(part: pa.RecordBatch) -> pa.RecordBatch:
    """Copy some rows out of the image, so that their buffers hold nothing else."""
    if not part.num_columns:
        return part
    columns = [pa.concat_arrays([c]) if _has_slices(c.type) else c for c in part.columns]
    return pa.RecordBatch.from_arrays(columns, schema=part.schema)
