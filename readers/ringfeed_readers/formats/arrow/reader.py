"""The `arrow` format: how IPC files and streams are cut into splits and chunks.

A split counts stored bytes. A divisible split has the rows that those bytes stand for, and any
other has the record batches that start in them. In states of format 1, a divisible split counts
rows instead.
"""

from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import pyarrow as pa

from ...errors import ReadError
from ...io.file import File
from ...memory import ceil_div, view_file
from ...places import numbered
from ...reader import Reader, Source, Split
from ..common import (
    FETCH_BYTES,
    FileCache,
    chunk_rows,
    fetch,
    for_each,
    join,
    reading,
    sampled_schema,
)
from .batches import (
    BatchesByIndex,
    check_batch,
    check_buffers,
    column_indices,
    select,
    stream_rows,
    stream_schema,
    within_limit,
)
from .metadata import IpcLayout, IpcMessage
from .ranges import RangeReader

_ASSUMED_RATIO = 3  # of decoded to stored bytes, where buffers may be compressed
_VIEWED_FILES = 4096  # the maps that a global shuffle keeps


class _FileSurvey(NamedTuple):
    """What a file's footer and its largest record batch suggest about the whole file."""

    viewable: bool
    size: int  # the bytes of its selected columns
    largest: int  # the stored bytes of its largest record batch


class ArrowFormat(Reader):
    """Arrow IPC data in the file format (Feather) or the stream format, whatever its name.

    With `end_marker=False`, a stream may end without its marker.

    >>> ArrowFormat(Source(files=())).splits()
    []
    """

    suffixes = (".arrow", ".arrows", ".feather", ".ipc", ".arrow_file", ".stream")
    can_number_rows = True

    def __init__(self, source: Source, *, end_marker: bool = True) -> None:
        super().__init__(source)
        self._needs_end = end_marker
        self._file_count = sum(file.size != 0 for file in source.files)
        self._ranges = RangeReader(needs_end=end_marker)
        self._viewed: FileCache[tuple[IpcLayout, pa.Buffer]] = FileCache(_VIEWED_FILES)

    def schema(self) -> pa.Schema:
        def schema_of(file: File) -> pa.Schema:
            schema = self._sound_layout(file).schema if file.is_seekable else None
            return stream_schema(file) if schema is None else schema

        return sampled_schema(self.source, schema_of)

    def splits(self) -> list[Split]:
        files = [file for file in self.source.files if file.size != 0]
        splitting = self.source.splitting
        target = splitting.run_bytes
        if splitting.row_multiple == 1:  # Otherwise each split's last chunk falls short.
            target = min(target, sum(file.size or 0 for file in files) // splitting.runs)
        if len(files) > splitting.listed_files:
            if splitting.cuts_unlisted:
                return self._cut_unlisted(files, target)
            return [Split.whole(file) for file in files]
        splits = []
        for file, own in zip(files, for_each(files, lambda f: self._cut(f, target)), strict=True):
            # Damage is raised, or skipped, when its turn comes.
            splits += [Split.whole(file)] if isinstance(own, ReadError) else own
        return splits

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        if not split.divisible:
            return self.chunks(split, schema, 0)
        return self._ranges.read(split, self.source, counts_rows=self._counts_rows)

    def chunks(
        self, split: Split, schema: pa.Schema | None, first: int
    ) -> Iterator[pa.RecordBatch]:
        batches = self.read(split, schema) if split.divisible else self._batches(split, schema)
        chunks = _by_size(batches, split)
        if (multiple := self.source.splitting.row_multiple) != 1:
            chunks = _in_multiples(chunks, multiple)
        yield from islice(chunks, first, None)

    def count(self, split: Split) -> list[int] | None:
        """Return None where chunks end by their decoded size, or reading could leave rows out."""
        if not split.divisible or self.source.skip_errors:
            return None
        rows = self._ranges.count(split, self.source, counts_rows=self._counts_rows)
        return None if rows is None else [rows]

    def piece_rows(self, file: File) -> list[int] | None:
        """Each record batch is a piece, unless any of them is compressed."""
        layout = self._sound_layout(file).walked().sound()
        return None if layout.any_compressed() else [b - a for a, b in pairwise(layout.starts)]

    def mapped_piece(self, file: File, number: int) -> pa.RecordBatch:
        def view(file: File) -> tuple[IpcLayout, pa.Buffer]:
            with reading(file, "its bytes"), file.open_random() as stream:
                return self._sound_layout(file).walked(), view_file(stream)

        layout, pages = self._viewed.get(file, view)
        with reading(file, f"record batch {number}", layout.extents[number].offset):
            batch = BatchesByIndex(layout, pa.BufferReader(pages), self.source).view(number)
            batch = select(batch, column_indices(batch.schema, self.source.columns))
            check_buffers(batch)
        return batch

    def checked_rows(self, file: File, rows: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        with reading(file, "a row"):
            check_batch(rows)
        kept = within_limit(rows, file, 0, self.source.max_record_bytes)
        return join(list(kept) or [rows[:0]])

    @property
    def _counts_rows(self) -> bool:
        """Whether divisible splits count rows. That takes every header, so it needs a disk."""
        splitting = self.source.splitting
        return self._file_count <= splitting.listed_files and not splitting.same_everywhere

    def _sound_layout(self, file: File) -> IpcLayout:
        return self._ranges.layout(file).sound()

    def _cut(self, file: File, target: int) -> list[Split]:
        """Cut a file by its footer. `target` is the stored size of a run of record batches."""
        layout = self._sound_layout(file) if file.is_seekable else None
        if layout is None or not layout.extents:
            return [Split.whole(file)]
        if not self.source.splitting.same_everywhere:
            return _format_1_splits(layout, self.source, target)
        survey = _survey(layout, self.source)
        if survey.viewable:
            return [_divisible(file, survey.size)]
        return _runs(layout, target, _ASSUMED_RATIO)

    def _cut_unlisted(self, files: list[File], target: int) -> list[Split]:
        """Cut files as if they were like the sample's sound ones. Any that isn't still reads."""

        def survey_of(file: File) -> _FileSurvey | None:
            layout = self._sound_layout(file)
            if layout.schema is None:
                stream_schema(file)  # This refuses what isn't Arrow data.
                return _FileSurvey(False, file.size or 0, file.size or 0)
            return _survey(layout, self.source) if layout.extents else None

        sample = [file for file in self.source.sample_files() if file.is_seekable]
        found = zip(sample, for_each(sample, survey_of), strict=True)
        surveys = {file: survey for file, survey in found if isinstance(survey, _FileSurvey)}
        if not surveys:
            return [Split.whole(file) for file in files]
        stored = sum(file.size or 0 for file in surveys)
        size = sum(survey.size for survey in surveys.values())
        viewable = all(survey.viewable for survey in surveys.values())
        step = max(target, *(survey.largest for survey in surveys.values()))
        splits = []
        for file in files:
            own = file.size or 0
            if not file.is_seekable:
                splits.append(Split.whole(file))
            elif viewable:
                splits.append(_divisible(file, ceil_div(own * size, stored)))
            else:
                parts = max(1, own // step)
                ends = [own * part // parts for part in range(parts + 1)]
                splits += [Split(file, a, b, (b - a) * _ASSUMED_RATIO) for a, b in pairwise(ends)]
        return splits

    def _batches(self, split: Split, schema: pa.Schema | None) -> Iterable[pa.RecordBatch]:
        """The record batches of a split that isn't divisible."""
        file, source = split.file, self.source
        layout = self._ranges.layout(file) if file.is_seekable else IpcLayout(file)
        if layout.extents:
            return _listed_batches(layout, split, source)
        if split.start > 0:  # The file was cut unopened, and its first split stands for all of it.
            return ()
        if layout.damage:
            raise layout.damage.again()
        # A file whose footer lists nothing is streamed too, in case the footer is wrong.
        names = None if schema is None else source.columns
        return stream_rows(file, names, source, needs_end=self._needs_end)


def _survey(layout: IpcLayout, source: Source) -> _FileSurvey:
    """This takes one request of a store, however many record batches there are."""
    largest = layout.extents[layout.largest]
    (data,) = fetch(layout.file, [largest.header_range])
    size = sum(extent.body for extent in layout.extents)
    with reading(layout.file, "a record batch's header", largest.offset):
        message = IpcMessage.framed(data.to_pybytes())
        rows, compressed = message.header()
        buffers = None if source.columns is None else message.buffers(layout.schema, source.columns)
    if buffers is not None:
        size = min(size, size * sum(buffer.size for buffer in buffers) // max(1, largest.body))
    size = max(size, rows * len(layout.extents), 1)
    return _FileSurvey(layout.native and not compressed, size, largest.header + largest.body)


def _divisible(file: File, size: int) -> Split:
    viewable = not file.keys  # The columns of a Hive partition aren't views.
    mapped = viewable and not file.is_remote
    return Split(file, 0, file.size or 0, size, divisible=True, mapped=mapped, viewable=viewable)


def _runs(layout: IpcLayout, target: int, ratio: int) -> list[Split]:
    """Cut a file into splits of whole record batches, of about `target` stored bytes."""
    splits, start = [], 0
    for extent in layout.extents:
        stop = extent.end
        if stop - start >= target or extent is layout.extents[-1]:
            splits.append(Split(layout.file, start, stop, (stop - start) * ratio))
            start = stop
    return splits


def _format_1_splits(layout: IpcLayout, source: Source, target: int) -> list[Split]:
    """States of format 1 cut a local file by all of its headers, and a store's file by none."""
    file = layout.file
    if file.is_remote:
        return _runs(layout, source.splitting.run_bytes, 1)
    compressed, rows = layout.any_compressed(), layout.starts[-1]
    if not rows:
        return []
    if compressed or file.keys or not layout.native:
        return _runs(layout, target, _ASSUMED_RATIO if compressed else 1)
    size = sum(extent.body for extent in layout.extents)
    if source.columns is not None:  # They are taken to have their share of the largest batch.
        index, largest = layout.largest, layout.extents[layout.largest]
        with reading(file, f"record batch {index}", largest.offset), file.open_random() as stream:
            batches = BatchesByIndex(layout, pa.BufferReader(view_file(stream)), source)
            share = batches.view(index).select(batches.columns).get_total_buffer_size()
        size = size * share // max(1, largest.body)
    return [Split(file, 0, rows, max(size, rows), divisible=True, mapped=True, viewable=True)]


def _listed_batches(layout: IpcLayout, split: Split, source: Source) -> Iterator[pa.RecordBatch]:
    """Decode the record batches that start in a split. A store is asked for many at once."""
    file, extents = split.file, layout.extents
    first, end = layout.batches_before(split.start), layout.batches_before(split.stop)
    while first < end:
        stop = min(end, layout.batches_before(extents[first].offset + FETCH_BYTES))
        stop = stop if file.is_remote else end
        ranges = [(extents[first].offset, extents[stop - 1].end), layout.footer_range]
        with reading(file, "its Arrow footer"), file.open_random(ranges) as stream:
            batches = BatchesByIndex(layout, stream, source)
            for index in range(first, stop):
                offset = extents[index].offset
                with reading(file, f"record batch {index}", offset):
                    batch = batches.decode(index)
                if batch is None:
                    continue
                if source.numbers_rows:
                    batch = numbered(batch, layout.starts[index])
                yield from within_limit(batch, file, offset, source.max_record_bytes)
        first = stop


def _by_size(batches: Iterable[pa.RecordBatch], split: Split) -> Iterator[pa.RecordBatch]:
    """Join small record batches and slice large ones, to about `split.chunk_bytes`."""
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
        yield from _joined(pending)  # The rows before the damage are still delivered.
        raise
    yield from _joined(pending)


def _in_multiples(chunks: Iterable[pa.RecordBatch], multiple: int) -> Iterator[pa.RecordBatch]:
    """Move rows to the following chunk, so that all but the last have a `multiple` of rows."""
    pending: list[pa.RecordBatch] = []
    held = 0
    try:
        for chunk in chunks:
            if pending and chunk.schema != pending[0].schema:
                yield from _joined(pending)
                pending, held = [], 0
            held += len(chunk)
            if held < multiple:
                pending.append(chunk)
                continue
            held %= multiple
            yield from _joined([*pending, chunk.slice(0, len(chunk) - held)])
            pending = [chunk.slice(len(chunk) - held)] if held else []
    except ReadError:
        yield from _joined(pending)
        raise
    yield from _joined(pending)


def _joined(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    try:
        return [join(batches)] if batches else []
    except pa.ArrowException:  # Their dictionaries can't be merged under the index type.
        return batches


def _size(batch: pa.RecordBatch) -> int:
    """Dictionaries don't count, as many record batches share one, and no slice makes it smaller."""
    columns = (c.indices if pa.types.is_dictionary(c.type) else c for c in batch.columns)
    return max(len(batch), sum(column.get_total_buffer_size() for column in columns))
