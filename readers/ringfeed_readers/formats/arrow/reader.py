"""The `arrow` format: IPC files, which are mapped where they can be, and IPC streams."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from ...errors import ReadError
from ...files.file import File
from ...reader import Reader, Source, Split
from ..common import FileCache, chunk_rows, for_each, join, reading, sampled_schema
from .checks import check_batch
from .footer import MAGIC, Extent, read_footer, read_header
from .mapped import MappedFile
from .stream import stream_batches, stream_schema

_CACHED_EXTENTS = 1 << 18
_FETCH_BYTES = 16 << 20  # held at once from a store
_TAIL_BYTES = 64 << 10  # holds most footers whole
_ASSUMED_RATIO = 3


@dataclass
class _Layout:
    """What the start and the footer of a seekable file say."""

    schema: pa.Schema
    extents: list[Extent] | None  # None if it is read as a stream
    native: bool = False  # in this machine's byte order
    rows: list[int] | None = None  # of each record batch, once a local file's headers are read
    compressed: bool = False
    mapped: MappedFile | None = None


class ArrowFormat(Reader):
    """Arrow IPC data in the file format (Feather) or the stream format, whatever its name.

    >>> ArrowFormat(Source(files=())).splits()
    []
    """

    suffixes = (".arrow", ".arrows", ".feather", ".ipc", ".arrow_file", ".stream")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._layouts: FileCache[_Layout] = FileCache(_CACHED_EXTENTS)

    def schema(self) -> pa.Schema:
        return sampled_schema(
            self.source, lambda f: self._layout(f).schema if f.is_seekable else stream_schema(f)
        )

    def splits(self) -> list[Split]:
        """A mapped split counts rows. Any other has the record batches that start in its bytes."""
        files = [file for file in self.source.files if file.size != 0]
        splitting = self.source.splitting
        if len(files) > splitting.listed_files:
            return [Split.whole(file) for file in files]
        stored = sum(file.size or 0 for file in files)
        target = min(splitting.run_bytes, stored // splitting.runs)
        splits = []
        for file, own in zip(files, for_each(files, lambda f: self._cut(f, target)), strict=True):
            # Damage is raised, or skipped, when its turn comes.
            splits += [Split.whole(file)] if isinstance(own, ReadError) else own
        return splits

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        if split.mapped:
            return self._mapped(split.file).slices(split.start, split.stop)
        return self.chunks(split, schema, 0)

    def chunks(
        self, split: Split, schema: pa.Schema | None, first: int
    ) -> Iterator[pa.RecordBatch]:
        if split.mapped:
            batches = self.read(split, schema)
        elif split.file.is_seekable and self._layout(split.file).extents is not None:
            batches = self._indexed(split)
        else:
            batches = self._streamed(split.file, select=schema is not None)
        yield from islice(_resized(batches, split), first, None)

    def count(self, split: Split) -> list[int] | None:
        return [split.stop - split.start] if split.mapped else None

    def _cut(self, file: File, target: int) -> list[Split]:
        layout = self._layout(file) if file.is_seekable else None
        if layout is None or layout.extents is None:
            return [Split.whole(file)]
        if not file.is_remote:
            rows = sum(self._rows(file, layout))
            if not rows:
                return []
            if layout.native and not layout.compressed and not file.keys:  # keys aren't views
                size = self._selected_bytes(file, layout.extents, rows)
                return [Split(file, 0, rows, size, divisible=True, mapped=True)]
        ratio = _ASSUMED_RATIO if layout.compressed else 1
        if file.is_remote:  # each split fetches the footer again
            target = self.source.splitting.run_bytes
        splits, start = [], 0
        for extent in layout.extents:
            stop = extent.end
            if stop - start >= target or extent is layout.extents[-1]:
                splits.append(Split(file, start, stop, (stop - start) * ratio))
                start = stop
        return splits

    def _selected_bytes(self, file: File, extents: list[Extent], rows: int) -> int:
        """The selected columns are taken to have the share that they have in the largest batch."""
        size = sum(extent.body for extent in extents)
        if self.source.columns is not None:
            index = max(range(len(extents)), key=lambda index: extents[index].body)
            size = size * self._mapped(file).size_of(index) // max(1, extents[index].body)
        return max(size, rows)

    def _indexed(self, split: Split) -> Iterator[pa.RecordBatch]:
        file, layout = split.file, self._layout(split.file)
        columns = self._columns(layout.schema)
        fields = columns
        if columns == [] and len(layout.schema):
            fields = [0]  # to pyarrow no fields means all, so one is read for the number of rows
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        extents = layout.extents or []
        for run in _runs(extents, split):
            ranges = [(extents[run[0]].offset, extents[run[-1]].end), _tail(file)]
            with reading(file, "its Arrow footer"), file.open_random(ranges) as stream:
                reader = pa.ipc.open_file(stream, options=options)
                for index in run:
                    with reading(file, f"record batch {index}", extents[index].offset):
                        batch = reader.get_batch(index)
                        check_batch(batch)
                    yield batch.select([]) if columns == [] else batch

    def _streamed(self, file: File, *, select: bool) -> Iterator[pa.RecordBatch]:
        for offset, batch in stream_batches(file):
            with reading(file, "a record batch", offset):
                if select and self.source.columns is not None:
                    batch.validate()  # with no column left, nothing would vouch for its length
                    batch = batch.select(self._columns(batch.schema))
                check_batch(batch)
            yield batch

    def _columns(self, schema: pa.Schema) -> list[int] | None:
        """Where the selected columns are in a file, in the order asked."""
        if self.source.columns is None:
            return None
        names = dict.fromkeys(self.source.columns)
        return [index for name in names for index in sorted(schema.get_all_field_indices(name))]

    def _layout(self, file: File) -> _Layout:
        return self._layouts.get(file, _load, lambda layout: len(layout.extents or ()))

    def _rows(self, file: File, layout: _Layout) -> list[int]:
        if layout.rows is None:
            with reading(file, "a record batch's header"), file.open_random() as stream:
                headers = [read_header(stream, extent) for extent in layout.extents or ()]
            layout.compressed = any(compressed for _, compressed in headers)
            layout.rows = [rows for rows, _ in headers]
        return layout.rows

    def _mapped(self, file: File) -> MappedFile:
        layout = self._layout(file)
        if layout.mapped is None:
            rows, columns = self._rows(file, layout), self._columns(layout.schema)
            layout.mapped = MappedFile(file, layout.extents or [], rows, columns)
        return layout.mapped


def _runs(extents: list[Extent], split: Split) -> list[list[int]]:
    """The indices of a split's record batches, in runs that a store can fetch and hold at once."""
    runs: list[list[int]] = []
    run_offset = 0
    for index, extent in enumerate(extents):
        if split.start <= extent.offset < split.stop:
            is_full = split.file.is_remote and extent.offset - run_offset >= _FETCH_BYTES
            if not runs or is_full:
                runs.append([])
                run_offset = extent.offset
            runs[-1].append(index)
    return runs


def _tail(file: File) -> tuple[int, int]:
    return (file.size or 0) - _TAIL_BYTES, file.size or 0


def _load(file: File) -> _Layout:
    ends = [(0, len(MAGIC)), _tail(file)]
    with reading(file, "its Arrow footer"), file.open_random(ends) as stream:
        if stream.read(len(MAGIC)) != MAGIC:
            layout = _Layout(stream_schema(file), None)
        else:
            extents, little = read_footer(stream)
            native = little == (sys.byteorder == "little")
            # A footer that lists nothing is cheap to doubt: the file is read as a stream.
            layout = _Layout(pa.ipc.open_file(stream).schema, extents or None, native)
        layout.schema.names  # noqa: B018 (a name that isn't UTF-8 fails here, and not later)
        return layout


def _resized(batches: Iterable[pa.RecordBatch], split: Split) -> Iterator[pa.RecordBatch]:
    """Small record batches joined and large ones sliced, to about `split.chunk_bytes`."""
    pending: list[pa.RecordBatch] = []
    held = 0
    try:
        for batch in filter(len, batches):
            size = _size(batch)
            if pending and (held + size > split.chunk_bytes or batch.schema != pending[0].schema):
                yield from _joined(pending)
                pending, held = [], 0
            if 2 * size > split.chunk_bytes or split.eager:
                yield from _joined(pending)
                pending, held, start = [], 0, 0
                for rows in chunk_rows(len(batch), size, split.chunk_bytes):
                    yield batch.slice(start, rows)
                    start += rows
            else:
                pending.append(batch)
                held += size
    except ReadError:
        yield from _joined(pending)  # the rows before the damage are still delivered
        raise
    yield from _joined(pending)


def _joined(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    try:
        return [join(batches)] if batches else []
    except pa.ArrowException:  # their dictionaries can't be merged under the index type
        return batches


def _size(batch: pa.RecordBatch) -> int:
    """A dictionary is shared by many record batches, and no slice makes it smaller."""
    columns = (c.indices if pa.types.is_dictionary(c.type) else c for c in batch.columns)
    return max(len(batch), sum(column.get_total_buffer_size() for column in columns))
