"""Ranges of an Arrow file's rows where there is no map of it, as on a store."""

from collections.abc import Iterator
from functools import cached_property
from itertools import zip_longest

import pyarrow as pa

from ....errors import ReadError, Unavailable
from ....io.fetch import GAP_BYTES
from ....reader import Source
from ...common import reading
from ..checks import check_layout, check_values, checked_columns, selected
from ..footer import Message
from ..layout import FETCH_BYTES, Span, header_span, parsing
from ..limits import RowLimit, states_too_much, too_long, within_limit
from .image import SMALL_BYTES, Image, has_slices, span_rounds
from .selection import Selection

_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_GROUP_BATCHES = 1024
_MANY_BATCHES = 8  # of which a range shares only two with its neighbours


def groups(selection: Selection, source: Source) -> Iterator[range]:
    """A selection's record batches, in runs whose first fetch can be held at once."""
    first, held = selection.batches.start, 0
    for index in selection.batches:
        start, stop = _first_span(selection, source, index)
        held += stop - start
        if index > first and (held > FETCH_BYTES or index - first == _GROUP_BATCHES):
            yield range(first, index)
            first, held = index, stop - start
    if selection.batches:
        yield range(first, selection.batches.stop)


def _first_span(selection: Selection, source: Source, index: int) -> Span:
    """All of a record batch that is small or all wanted. Of any other, the header."""
    layout, extent = selection.layout, selection.layout.extents[index]
    if index in layout.headers and not selection.rows_in(index):
        return extent.offset, extent.offset
    is_inside = selection.batches.start < index < selection.batches.stop - 1
    is_wanted = is_inside and source.columns is None and extent.body <= source.max_record_bytes
    small = GAP_BYTES if is_inside or len(selection.batches) >= _MANY_BATCHES else SMALL_BYTES
    if is_wanted or extent.body <= small:
        return extent.offset, extent.end
    return header_span(extent)


class FetchedBatches:
    """A selection's rows in a run of record batches, all fetched side by side."""

    def __init__(
        self, selection: Selection, indices: range, source: Source, dictionaries: list[pa.Buffer]
    ) -> None:
        layout = self._layout = selection.layout
        self._source, self._file = source, layout.file
        self._image = Image(layout.file)
        self._reader: pa.ipc.RecordBatchFileReader | None = None
        self._image.put(layout.footer_span[0], layout.footer)
        for extent, data in zip(layout.dictionaries, dictionaries, strict=True):
            self._image.put(extent.offset, data)
        self._image.fill([_first_span(selection, source, index) for index in indices])
        for index in indices:
            if index not in layout.headers:
                layout.add_header(index, self._image.get(header_span(layout.extents[index])))
        wanted = {index: rows for index in indices if (rows := selection.rows_in(index))}
        self._fetch_encoded([index for index in wanted if index not in layout.viewable])
        self._parts: dict[int, pa.RecordBatch] = {}
        self._errors: dict[int, ReadError] = {}
        self._fetch_viewable({i: rows for i, rows in wanted.items() if i in layout.viewable})

    def take(self, index: int, rows: range) -> Iterator[pa.RecordBatch]:
        """The selection's rows in one record batch, as one part unless a row is too long."""
        if index in self._errors:
            raise self._errors[index]
        offset, limit = self._layout.extents[index].offset, self._source.max_record_bytes
        if index not in self._parts:
            batch = self.decode(index).slice(rows.start, len(rows))
            yield from within_limit(batch, self._file, offset, limit)
            return
        part = self._parts[index]
        parts = self._limit.kept(part, offset) if self._must_measure(index) else [part]
        for part in parts:
            with reading(self._file, f"record batch {index}", offset):
                for column in part.columns:
                    check_values(column)
                if self._source.columns is not None or not self._is_whole(index):
                    part = _copied(part)
            yield part

    def decode(self, index: int) -> pa.RecordBatch:
        """The selected columns of all of a record batch that can't be viewed."""
        layout, image, source = self._layout, self._image, self._source
        extent = layout.extents[index]
        with parsing(self._file, f"record batch {index}", extent.offset):
            if layout.preludes:
                messages = [image.get((m.offset, m.end)) for m in (*layout.preludes[index], extent)]
                reader = pa.ipc.open_stream(b"".join(messages), options=_OPTIONS)
            else:
                reader = self._opened()
            message = Message.framed(image.get(header_span(extent)))
            body = pa.BufferReader(image.buffer.slice(extent.offset + extent.header, extent.body))
            columns, limit = selected(reader.schema, source.columns), source.max_record_bytes
            if states_too_much(message, reader.schema, columns, limit, body.read_at):
                raise too_long(self._file, extent.offset, limit)
            batch = reader.read_next_batch() if layout.preludes else reader.get_batch(index)
            return checked_columns(batch, source.columns)

    @cached_property
    def _limit(self) -> RowLimit:
        return RowLimit.of_columns(self._file, self._layout.schema, self._source)

    def _opened(self) -> pa.ipc.RecordBatchFileReader:
        if self._reader is None:
            self._reader = pa.ipc.open_file(self._image.buffer, options=_OPTIONS)
        return self._reader

    def _is_whole(self, index: int) -> bool:
        extent = self._layout.extents[index]
        return self._image.has((extent.offset, extent.end))

    def _must_measure(self, index: int) -> bool:
        layout = self._layout
        return self._limit.could_be_passed(layout.extents[index].body + layout.dictionary_bytes)

    def _fetch_encoded(self, indices: list[int]) -> None:
        extents = [self._layout.extents[index] for index in indices]
        if self._layout.preludes:
            extents += [extent for index in indices for extent in self._layout.preludes[index]]
        self._image.fill((extent.offset, extent.end) for extent in extents)

    def _fetch_viewable(self, wanted: dict[int, range]) -> None:
        if not wanted:
            return
        columns = selected(self._layout.schema, self._source.columns)
        plans = [self._plan(index, rows, columns) for index, rows in wanted.items()]
        for spans in zip_longest(*plans, fillvalue=()):
            self._image.fill(span for own in spans for span in own)

    def _plan(self, index: int, rows: range, columns: list[int] | None) -> Iterator[list[Span]]:
        """The spans that some rows need, in rounds. Each must be filled before the next is made."""
        what, offset = f"record batch {index}", self._layout.extents[index].offset
        try:
            with parsing(self._file, what, offset):
                batch = self._opened().get_batch(index)
                if self._is_whole(index):
                    batch.validate()
                else:  # blank offsets are valid, and partly fetched ones are not
                    all_types = enumerate(batch.schema.types)
                    batch.select([i for i, type in all_types if has_slices(type)]).validate()
                if columns is not None:
                    batch = batch.select(columns)
                if self._is_whole(index):
                    check_layout(batch)
                elif others := [c for c in batch.columns if not has_slices(c.type)]:
                    buffers = [buffer for column in others for buffer in column.buffers() if buffer]
                    yield [self._image.span_of(buffer, 0, buffer.size) for buffer in buffers]
                    for column in others:
                        column.validate()
            part = self._parts[index] = batch.slice(rows.start, len(rows))
            if not self._is_whole(index):
                with reading(self._file, what, offset):
                    yield from self._plan_part(index, part)
        except Unavailable:
            raise
        except ReadError as error:
            self._errors[index] = error

    def _plan_part(self, index: int, part: pa.RecordBatch) -> Iterator[list[Span]]:
        parts = [part]
        if self._must_measure(index):  # the values of a long row are never fetched
            yield from span_rounds(self._image, part.columns, with_values=False)
            parts = [kept for kept in self._limit.parts(part) if kept is not None]
        columns = [column for kept in parts for column in kept.columns]
        yield from span_rounds(self._image, columns, with_values=True)


def _copied(part: pa.RecordBatch) -> pa.RecordBatch:
    """The rows, without the blanks around them."""
    if not part.num_columns:
        return part
    columns = [pa.concat_arrays([c]) if has_slices(c.type) else c for c in part.columns]
    return pa.RecordBatch.from_arrays(columns, schema=part.schema)
