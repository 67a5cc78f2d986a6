"""Reading and counting the ranges of divisible splits."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from ....errors import ReadError, damaged
from ....memory import can_map
from ....reader import SAMPLE_FILES, Source, Split
from ...common import FileCache
from ..layout import CACHED_EXTENTS, Damage, Layout, Layouts, fetch
from ..limits import within_limit
from ..stream import stream_rows, warn_of_no_end
from .fetched import FetchedBatches, groups
from .mapped import MappedFile
from .selection import Selection, select_bytes, select_rows
from .walk import walk_stream

_CACHED_DICTIONARY_BYTES = 32 << 20

_Take = Callable[[int, range], Iterable[pa.RecordBatch]]  # some rows of a record batch


@dataclass
class _Open:
    mapped: MappedFile | None = None


class RangeReader:
    """It holds what a process keeps of its files from one range to the next."""

    def __init__(self, layouts: Layouts) -> None:
        self._layouts = layouts
        self._walks: FileCache[Layout] = FileCache(CACHED_EXTENTS)
        self._maps: FileCache[_Open] = FileCache(SAMPLE_FILES)
        self._dictionaries: FileCache[list[pa.Buffer]] = FileCache(_CACHED_DICTIONARY_BYTES)
        self._decoded: FileCache[dict[int, pa.RecordBatch]] = FileCache(1)

    def read_rows(self, split: Split, source: Source) -> Iterator[pa.RecordBatch]:
        """A range that counts rows. Any damage ends it."""
        selection = self.select(split, source, counts_rows=True)
        for indices, take in self._takers(selection, split, source):
            for index in indices:
                if rows := selection.rows_in(index):
                    yield from take(index, rows)

    def read_bytes(self, split: Split, source: Source) -> Iterator[pa.RecordBatch]:
        """A range that counts bytes. Of all that meet the same damage, only one reports it."""
        selection = self.select(split, source, counts_rows=False)
        layout = selection.layout
        if layout.schema is not None and not layout.extents and split.start == 0 < split.stop:
            # A footer that lists nothing is cheap to doubt.
            yield from stream_rows(split.file, source.columns, source.max_record_bytes)
        for indices, take in self._takers(selection, split, source):
            for index in indices:
                if isinstance(header := layout.headers[index], Damage):
                    if index in selection.owned:
                        damaged(header.again())
                elif rows := selection.rows_in(index):
                    try:
                        yield from take(index, rows)
                    except Damage as damage:
                        if rows.start == 0:
                            damaged(damage.again())
                    except ReadError as error:
                        damaged(error)
        if split.start < split.stop == split.file.size:
            if layout.damage:
                damaged(layout.damage.again())
            elif not layout.has_end:
                warn_of_no_end(split.file)

    def select(self, split: Split, source: Source, *, counts_rows: bool) -> Selection:
        layout = self._layouts.of(split.file)
        if layout.schema is None and not layout.damage:
            layout = self._walks.get(split.file, walk_stream, Layout.weight)
        select = select_rows if counts_rows else select_bytes
        return select(layout, split, source.splitting.row_multiple)

    def _takers(
        self, selection: Selection, split: Split, source: Source
    ) -> Iterator[tuple[range, _Take]]:
        """Runs of the record batches, with their headers read, and what gives their rows."""
        layout, batches = selection.layout, selection.batches
        if batches and not split.file.is_remote:
            layout.read_headers(batches)
            if all(map(layout.is_viewable, batches)) and (mapped := self._mapped(layout, source)):
                yield batches, mapped.take
                return
        for indices in groups(selection, source):
            if split.mapped and len(indices) == 1 and not layout.is_viewable(indices[0]):
                yield indices, partial(self._take_decoded, selection, source)
            else:
                yield indices, self._fetched(selection, source, indices).take

    def _mapped(self, layout: Layout, source: Source) -> MappedFile | None:
        opened = self._maps.get(layout.file, lambda _: _Open(), lambda _: 1)
        known = opened.mapped
        if known is None or known.layout is not layout or known.source is not source:
            opened.mapped = MappedFile(layout, source) if can_map() else None
        return opened.mapped

    def _fetched(self, selection: Selection, source: Source, indices: range) -> FetchedBatches:
        layout, dictionaries = selection.layout, []
        if layout.dictionaries:
            spans = [(extent.offset, extent.end) for extent in layout.dictionaries]
            dictionaries = self._dictionaries.get(
                layout.file,
                lambda file: list(fetch(file, spans)),
                lambda _: layout.dictionary_bytes,
            )
        return FetchedBatches(selection, indices, source, dictionaries)

    def _take_decoded(
        self, selection: Selection, source: Source, index: int, rows: range
    ) -> Iterator[pa.RecordBatch]:
        """A split that claims to be mapped is read again and again, so a large batch is kept."""
        file, offset = selection.layout.file, selection.layout.extents[index].offset
        held = self._decoded.get(file, lambda _: {}, lambda _: 1)
        batch = held.get(index)
        if batch is None:
            held.clear()
            fetched = self._fetched(selection, source, range(index, index + 1))
            batch = held[index] = fetched.decode(index)
        part = batch.slice(rows.start, len(rows))
        return within_limit(part, file, offset, source.max_record_bytes)
