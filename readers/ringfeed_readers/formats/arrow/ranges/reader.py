"""Reading and counting the ranges of divisible splits."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from ....errors import ReadError, damaged
from ....io.file import File
from ....memory import can_map
from ....places import survivors, with_numbers
from ....reader import Source, Split
from ...common import FileCache, join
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
    layout: Layout
    mapped: MappedFile | None = None


class RangeReader:
    """It holds what a process keeps of its files from one range to the next."""

    def __init__(self, layouts: Layouts) -> None:
        self._layouts = layouts
        self._files: FileCache[_Open] = FileCache(CACHED_EXTENTS)
        self._dictionaries: FileCache[list[pa.Buffer]] = FileCache(_CACHED_DICTIONARY_BYTES)
        self._decoded: FileCache[dict[int, pa.RecordBatch]] = FileCache(1)

    def read_rows(self, split: Split, source: Source) -> Iterator[pa.RecordBatch]:
        """A range that counts rows. Any damage ends it."""
        opened = self._open(split.file)
        selection = select_rows(opened.layout, split, source.splitting.row_multiple)
        for indices, take in self._takers(opened, selection, split, source):
            for index in indices:
                if rows := selection.rows_in(index):
                    yield from take(index, rows)

    def read_bytes(self, split: Split, source: Source) -> Iterator[pa.RecordBatch]:
        """A range that counts bytes. Of all that meet the same damage, only one reports it."""
        opened = self._open(split.file)
        layout = opened.layout
        selection = select_bytes(layout, split, source.splitting.row_multiple)
        if layout.schema is not None and not layout.extents and split.start == 0 < split.stop:
            # A footer that lists nothing is cheap to doubt.
            yield from stream_rows(split.file, source.columns, source)
        for indices, take in self._takers(opened, selection, split, source):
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

    def count(self, split: Split, source: Source, *, counts_rows: bool) -> int | None:
        """None where reading would find damage in the metadata, or doubt it."""
        layout = self._open(split.file).layout
        select = select_rows if counts_rows else select_bytes
        _, batches, _, rows_in = select(layout, split, source.splitting.row_multiple)
        layout.read_headers(batches)
        has_bad_header = any(isinstance(layout.headers[index], Damage) for index in batches)
        if has_bad_header or layout.damage or not layout.extents:
            return None
        return sum(len(rows_in(index)) for index in batches)

    def _open(self, file: File) -> _Open:
        return self._files.get(file, self._load, lambda opened: opened.layout.weight())

    def _load(self, file: File) -> _Open:
        layout = self._layouts.of(file)
        is_stream = layout.schema is None and not layout.damage
        return _Open(walk_stream(file) if is_stream else layout)

    def _takers(
        self, opened: _Open, selection: Selection, split: Split, source: Source
    ) -> Iterator[tuple[range, _Take]]:
        """Runs of the record batches, with their headers read, and what gives their rows."""
        for indices, take in self._plain_takers(opened, selection, split, source):
            yield indices, partial(_numbered, opened.layout, take) if source.numbers_rows else take

    def _plain_takers(
        self, opened: _Open, selection: Selection, split: Split, source: Source
    ) -> Iterator[tuple[range, _Take]]:
        layout, batches = selection.layout, selection.batches
        if batches and not split.file.is_remote and layout.are_viewable(batches):
            if opened.mapped is None or opened.mapped.source is not source:
                has_room = can_map(split.file.size or 0)
                opened.mapped = MappedFile(layout, source) if has_room else None
            if opened.mapped is not None:
                yield batches, opened.mapped.take
                return
        for indices in groups(selection, source):
            if split.mapped and len(indices) == 1 and indices[0] not in layout.viewable:
                yield indices, partial(self._take_decoded, selection, source)
            else:
                yield indices, self._fetched(selection, source, indices).take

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


def _numbered(layout: Layout, take: _Take, index: int, rows: range) -> list[pa.RecordBatch]:
    if not (parts := list(take(index, rows))):
        return []
    batch = join(parts)
    kept = survivors(len(batch), len(rows), lambda a, b: sum(map(len, take(index, rows[a:b]))))
    return [with_numbers(batch, layout.starts[index] + rows.start + kept)]
