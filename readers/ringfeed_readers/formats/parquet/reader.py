"""The `parquet` format: splits of row groups, cut into chunks by arithmetic on the footer.

A split of a file that was opened to list it is a range of row groups. A split of an unlisted file
is a range of its bytes, over which its row groups are laid in proportion to their decoded sizes.
No offset in the footer takes part, so whatever a file holds, a row group is in exactly one range.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice, pairwise, repeat
from typing import NamedTuple

import pyarrow as pa

from ...errors import ReadError, Unavailable, ignoring_damage
from ...io.file import File
from ...memory import Room
from ...places import counted
from ...reader import SAMPLE_FILES, ChunkIndex, Reader, Source, Split, Splitting
from ...schemas import conform
from ..common import (
    FileCache,
    changed,
    chunk_rows,
    equal_counts,
    for_each,
    join,
    reading,
    sampled_schema,
)
from .decoding import DECODE_BYTES, decode, decode_together, held_bytes, without_first
from .long_rows import may_hold_long_rows, without_long_rows
from .metadata import ParquetFooter, RowGroup, load_footer
from .pages import PageIndex, page_index

_FOOTER_CACHE_BYTES = 16 << 20  # as stored
_MOST_WASTED_CHUNKS = 8  # Where one chunk costs this many more, a copy of the rows is better.
_LEAST_IN_ORDER_BYTES, _MOST_IN_ORDER_BYTES = 14 << 20, 24 << 20
_BATCHES_IN_A_CHUNK = 4
_SHORT_COLUMN_BYTES, _WIDE_BYTES = 64 << 10, 128 << 20

# Saved states depend on these numbers. To change one, make it a field of `Splitting`.
_EVERY_GROUP = 2**31  # the `stop` of a split that is a whole file
_ASSUMED_RATIO = 3
_ENOUGH_MULTIPLES = 8  # With this many in a split, at most one chunk in that many is short.
_MOST_CUTS = 1 << 15  # Each split of an unlisted file delays the first batch.
# Each split of an unlisted file may have to load the footer again. A cheap footer costs about what
# opening a split does, and each further byte of it must be spread over 128 decoded bytes.
_CHEAP_FOOTER_BYTES = 16 << 10
_BYTES_PER_FOOTER_BYTE = 128


class ParquetFormat(Reader):
    """Parquet files. Only the selected columns are read, and page checksums are verified.

    >>> ParquetFormat(Source(files=())).splits()
    []
    """

    suffixes = (".parquet", ".parq", ".pq")
    can_number_rows = can_leave_unread = uses_room = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        for file in source.files:
            if not file.is_seekable:
                cause = "Parquet is read from its end, so it can't be piped or compressed whole"
                raise ReadError(file.path, cause, remedy="Store it as a plain file.")
        self._footers: FileCache[ParquetFooter] = FileCache(max_weight=_FOOTER_CACHE_BYTES)
        self._file_count = len([file for file in source.files if file.size])

    def schema(self) -> pa.Schema:
        widened: dict[str, dict[str, pa.DataType]] = {}

        def schema_of(file: File) -> pa.Schema:
            footer = self._footer(file)
            widened[file.path] = self._int96_types(footer)
            return footer.schema

        schema = sampled_schema(self.source, schema_of)
        # Unifying would choose nanoseconds, which are what these columns overflow.
        types = {name: type for path in sorted(widened) for name, type in widened[path].items()}
        return pa.schema([f.with_type(types.get(f.name, f.type)) for f in schema], schema.metadata)

    def splits(self) -> list[Split]:
        files = [file for file in self.source.files if file.size]
        splitting = self.source.splitting
        if self._is_cut_by_bytes:
            sample = self.source.sample_files()  # Their footers were read to settle the schema.
            found = for_each(sample, lambda file: _FileSizes.of(self._footer(file), splitting))
            return _cut_unlisted(files, [own for own in found if not isinstance(own, ReadError)])
        if len(files) > splitting.listed_files:
            return [_whole(file) for file in files]
        splits = []
        listed = for_each(files, lambda file: self._footer(file).groups)
        for file, groups in zip(files, listed, strict=True):
            if isinstance(groups, ReadError):  # It is raised, or skipped, when its turn comes.
                splits.append(_whole(file))
                continue
            runs = _runs(groups, splitting)
            splits += [Split(file, run[0].index, run[-1].index + 1, _size(run)) for run in runs]
        return splits

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        return self.chunks(split, schema, 0)

    def chunks(
        self, split: Split, schema: pa.Schema | None, first: int
    ) -> Iterator[pa.RecordBatch]:
        for run in self._runs(split):
            yield from run.chunks(schema, first, split.room)
            first = max(0, first - len(run.counts))

    def chunk_index(self, split: Split) -> ChunkIndex | None:
        """Return None for damage too, so that reading from the start is what reports it."""
        if (counts := self.count(split)) is None:
            return None
        footer, pages = self._footer(split.file), {}
        for group in (group for run in self._runs(split) for group in run.groups if group.rows):
            index = None
            with ignoring_damage(), reading(split.file, "its pages"):
                index = page_index(footer, group, _MOST_WASTED_CHUNKS * split.chunk_bytes)
            if index is None:
                return None
            pages[group.index] = index
        return _PagedChunks(split, len(counts), pages)

    def count(self, split: Split) -> list[int] | None:
        """Return None where the footer foretells an error, so that reading is what reports it."""
        limit = self.source.max_record_bytes
        with ignoring_damage():
            runs = list(self._runs(split))
            groups = [group for run in runs for group in run.groups]
            if all(g.consistent and not g.must_hold_a_long_row(limit) for g in groups):
                return [rows for run in runs for rows in run.counts]
        return None

    def bytes_in_order(self, batch_rows: int, most: int) -> int:
        """A chunk costs time for each column, and a batch across two chunks costs a copy."""
        with ignoring_damage():
            for footer in map(self._footer, self.source.sample_files()[:1]):
                rows, size = sum(group.rows for group in footer.groups), _size(footer.groups)
                for_batches = _BATCHES_IN_A_CHUNK * batch_rows * size // (rows or 1)
                wanted = min(max(for_batches, _LEAST_IN_ORDER_BYTES), _MOST_IN_ORDER_BYTES, most)
                # Short columns are held whole, so cutting their row group would save no memory.
                largest = max((group.size for group in footer.groups), default=0)
                is_wide = largest <= min(_SHORT_COLUMN_BYTES * len(footer.leaves), _WIDE_BYTES)
                return max(wanted, largest) if is_wide else wanted
        return 0

    def open_bytes(self, *, fetching: bool) -> int:
        """Judge by one row group: the largest one in the largest sampled file."""
        files = self.source.sample_files()
        if not self.source.splitting.same_everywhere:
            return self._format_1_open_bytes(files[:1], fetching)
        if files:
            with ignoring_damage():
                footer = self._footer(max(files, key=lambda file: file.size or 0))
                if group := max(footer.groups, key=lambda group: group.size, default=None):
                    return held_bytes(footer, group, fetching=fetching)
        return super().open_bytes(fetching=fetching)

    def _format_1_open_bytes(self, files: list[File], fetching: bool) -> int:
        """This can't change: it decides how many splits are open, which format 1 doesn't save."""
        largest = 1
        with ignoring_damage():
            for footer in map(self._footer, files):
                selected = [leaf.index for leaf in footer.leaves]
                for group in footer.groups:
                    pages = int(footer.contents[group.index, selected, 1].clip(0, 2 << 20).sum())
                    fetched = min(group.stored, 256 << 20) if fetching else 0
                    largest = max(largest, pages + min(group.size, 2 << 20) + fetched)
        return largest

    @property
    def _is_cut_by_bytes(self) -> bool:
        splitting = self.source.splitting
        return splitting.cuts_unlisted and self._file_count > splitting.listed_files

    def _runs(self, split: Split) -> Iterator["_RowGroupRun"]:
        """Yield a split's row groups, in runs whose rows may share a chunk."""
        if not split.file.size:
            return
        try:
            footer, splitting = self._footer(split.file), self.source.splitting
        except ReadError as error:
            is_skipped = self.source.skip_errors and not isinstance(error, Unavailable)
            if is_skipped and self._is_cut_by_bytes and split.start:
                return  # An unlisted file's damaged footer is skipped once, by its first split.
            raise
        if self._is_cut_by_bytes:
            groups = _groups_in_range(split, footer.groups, splitting)
        elif len(footer.groups) < split.stop < _EVERY_GROUP:
            raise changed(split.file)
        else:
            groups = footer.groups[split.start : split.stop]
        for consistent, neighbours in groupby(groups, lambda group: group.consistent):
            if consistent and (splitting.row_multiple > 1 or splitting.joined_bytes):
                yield _RowGroupRun(self.source, footer, list(neighbours), split.chunk_bytes)
            else:
                for group in neighbours:
                    yield _RowGroupRun(self.source, footer, [group], split.chunk_bytes)

    def _footer(self, file: File) -> ParquetFooter:
        return self._footers.get(
            file,
            lambda file: load_footer(file, self.source.columns),
            lambda footer: footer.metadata.serialized_size,
        )

    def _int96_types(self, footer: ParquetFooter) -> dict[str, pa.DataType]:
        """The INT96 columns whose first values already need microseconds."""
        names = {leaf.column for leaf in footer.leaves if leaf.is_int96} - set(self.source.types)
        if not names:
            return {}
        sample = replace(footer, leaves=[x for x in footer.leaves if x.column in names])
        share = self.source.sample_bytes // min(len(self.source.files), SAMPLE_FILES)
        stored = {(f.name, f.type) for f in footer.schema}
        types: dict[str, pa.DataType] = {}
        with ignoring_damage(), reading(footer.file, "a sample"):
            for group in footer.groups:
                for batch in decode(sample, group, 8192, self.source.max_record_bytes):
                    types |= {
                        f.name: f.type for f in batch.schema if (f.name, f.type) not in stored
                    }
                    share -= batch.get_total_buffer_size()
                    if share <= 0:
                        return types
        return types


@dataclass
class _PagedChunks:
    """The `ChunkIndex` of a split whose row groups can be entered at their pages."""

    split: Split
    chunks: int
    pages: dict[int, PageIndex]  # by row group

    def __len__(self) -> int:
        return self.chunks

    def read(
        self, reader: ParquetFormat, number: int, schema: pa.Schema | None
    ) -> Iterator[pa.RecordBatch]:
        for run in reader._runs(self.split):
            if number < len(run.counts):
                run.use_pages(self.pages)
                return islice(run.chunks(schema, number), 1)
            number -= len(run.counts)
        raise changed(self.split.file)


def _whole(file: File) -> Split:
    """A split for all of a file of which nothing is known."""
    return Split(file, 0, _EVERY_GROUP, (file.size or 0) * _ASSUMED_RATIO)


class _FileSizes(NamedTuple):
    """A sampled file's sizes, which stand for those of other files of about its size."""

    stored: int
    decoded: int
    run_bytes: int  # the decoded bytes of the run that an average byte is in
    footer_bytes: int

    @classmethod
    def of(cls, footer: ParquetFooter, splitting: Splitting) -> "_FileSizes":
        sizes = [_size(run) for run in _runs(footer.groups, splitting)]
        decoded = sum(sizes)
        run_bytes = sum(size * size for size in sizes) // max(1, decoded)
        return cls(footer.file.size or 1, decoded, run_bytes, footer.metadata.serialized_size)

    @classmethod
    def likely(cls, stored: int, known: Sequence["_FileSizes"]) -> "_FileSizes":
        """Scale the sampled file that is nearest in size, as if it had more or fewer row groups."""
        if not known:
            return cls(stored, stored * _ASSUMED_RATIO, stored * _ASSUMED_RATIO, 0)
        place = bisect_left(known, stored, key=lambda sizes: sizes.stored)
        like = min(known[max(0, place - 1) : place + 1], key=lambda own: abs(own.stored - stored))
        decoded = max(1, like.decoded * stored // like.stored)
        return cls(stored, decoded, like.run_bytes, like.footer_bytes * stored // like.stored)


def _cut_unlisted(files: Sequence[File], sampled: Sequence[_FileSizes]) -> list[Split]:
    """Cut each file into equal ranges of bytes, about as many as it likely has row groups."""
    known = sorted(sizes for sizes in sampled if sizes.decoded)
    likely = [_FileSizes.likely(file.size or 0, known) for file in files]
    least = sum(sizes.decoded for sizes in likely) // _MOST_CUTS + 1
    splits = []
    for file, (stored, decoded, run_bytes, footer_bytes) in zip(files, likely, strict=True):
        each = max(run_bytes, least, (footer_bytes - _CHEAP_FOOTER_BYTES) * _BYTES_PER_FOOTER_BYTE)
        parts = max(1, min(stored, (decoded + each // 2) // each))
        ends = [stored * part // parts for part in range(parts + 1)]
        splits += [Split(file, start, stop, decoded // parts) for start, stop in pairwise(ends)]
    return splits


def _groups_in_range(
    split: Split, groups: Sequence[RowGroup], splitting: Splitting
) -> list[RowGroup]:
    """The row groups of an unlisted file's split: the runs whose middles lie in its range."""
    runs = _runs(groups, splitting)
    sizes = [_size(run) for run in runs]
    total, before, found = sum(sizes), 0, []
    for run, size in zip(runs, sizes, strict=True):
        middle = (split.file.size or 0) * (before + size // 2) // total
        if split.start <= middle < split.stop:
            found += run
        before += size
    return found


def _runs(groups: Sequence[RowGroup], splitting: Splitting) -> list[list[RowGroup]]:
    """Join neighbouring row groups until their rows are a multiple of `row_multiple`, or many.

    With `joined_bytes`, join them for as long as they make about one chunk instead. A damaged row
    group stays alone, so that it takes no other with it.
    """
    if splitting.joined_bytes:
        return _runs_by_size(groups, splitting.joined_bytes)
    row_multiple = splitting.row_multiple
    runs: list[list[RowGroup]] = []
    run: list[RowGroup] = []
    rows = 0
    for group in groups:
        if not group.consistent:
            runs += [run, [group]] if run else [[group]]
            run, rows = [], 0
        elif group.rows:
            run.append(group)
            rows += group.rows
            if rows % row_multiple == 0 or rows >= _ENOUGH_MULTIPLES * row_multiple:
                runs.append(run)
                run, rows = [], 0
    if run and runs and runs[-1][-1].consistent:
        runs[-1] += run
    elif run:
        runs.append(run)
    return runs


def _runs_by_size(groups: Sequence[RowGroup], wanted: int) -> list[list[RowGroup]]:
    runs: list[list[RowGroup]] = []
    size = 0
    for group in (group for group in groups if group.rows or not group.consistent):
        size += group.size
        if runs and runs[-1][-1].consistent and group.consistent and size <= wanted * 5 // 4:
            runs[-1].append(group)
        else:
            runs.append([group])
            size = group.size
    return runs


def _size(run: Sequence[RowGroup]) -> int:
    return sum(group.size for group in run)


class _RowGroupRun:
    """Neighbouring row groups that are cut into chunks as one. Usually a run has only one."""

    def __init__(
        self, source: Source, footer: ParquetFooter, groups: Sequence[RowGroup], chunk_bytes: int
    ) -> None:
        self._source, self._footer, self.groups = source, footer.without(source.unread), groups
        rows, size = sum(group.rows for group in groups), _size(groups)
        self.counts = chunk_rows(rows, size, chunk_bytes)
        multiple = source.splitting.row_multiple
        if multiple > 1 and rows:
            each = max(1, (self.counts[0] + multiple // 2) // multiple) * multiple
            self.counts = equal_counts(rows, each)
            chunk_bytes = max(chunk_bytes, size * each // rows)
        chunks_at_once = max(1, min(DECODE_BYTES // chunk_bytes, len(self.counts)))
        self._step = self.counts[0] * chunks_at_once if rows else 0  # the rows decoded in one call
        self._pages: dict[int, PageIndex] = {}

    def use_pages(self, pages: dict[int, PageIndex]) -> None:
        """From now on, decode one chunk at a time, and only the pages that it needs."""
        self._pages, self._step = pages, self.counts[0]

    def chunks(
        self, schema: pa.Schema | None, first: int, room: Room | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Yield the chunks from number `first` on. Row groups that end before it aren't read."""
        for group in self.groups:
            if not group.consistent:
                with reading(self._footer.file, f"row group {group.index}", group.offset):
                    raise pa.ArrowInvalid("its columns disagree with its number of rows")
        counts = self.counts[first:]
        if not counts:
            return
        row, limit = first * self.counts[0], self._source.max_record_bytes
        chunks = self._chunks_from(row, counts, schema, room)
        if self._source.numbers_rows:
            earlier = self._footer.groups[: self.groups[0].index]
            chunks = counted(chunks, sum(group.rows for group in earlier) + row)
        for chunk in chunks:
            yield without_long_rows(chunk, self._footer, self.groups, row, limit)
            row += len(chunk)

    def _chunks_from(
        self, row: int, counts: list[int], schema: pa.Schema | None, room: Room | None
    ) -> Iterator[pa.RecordBatch]:
        for chunk in () if row else self._usual_chunks(room):
            row, counts = row + len(chunk), counts[1:]
            yield chunk
        if not counts:
            return
        if len(self.groups) == 1:
            yield from self._decode(self.groups[0], row, counts)
            return
        groups = list(self.groups)
        while groups[0].rows <= row:
            row -= groups.pop(0).rows
        batches = (
            batch
            for group, first in zip(groups, chain([row], repeat(0)), strict=False)
            for batch in self._decode(group, first, equal_counts(group.rows - first, self._step))
        )
        for parts in _gathered(batches, counts):
            yield self._joined(parts, schema)

    def _usual_chunks(self, room: Room | None) -> Iterator[pa.RecordBatch]:
        """The first chunks, for as long as one call of the kernel makes each."""
        footer, limit = self._footer, self._source.max_record_bytes
        groups = [group for group in self.groups if group.rows]
        if self._pages or self._step != self.counts[0]:
            return
        if not any(may_hold_long_rows(footer, group, limit) for group in groups):
            with ignoring_damage(), reading(footer.file, "its pages"):
                yield from decode_together(footer, groups, self.counts, room)

    def _decode(self, group: RowGroup, first: int, counts: list[int]) -> Iterator[pa.RecordBatch]:
        """A row group's rows from number `first` on, in batches of these lengths."""
        footer, limit = self._footer, self._source.max_record_bytes
        if group.rows:
            with reading(footer.file, f"row group {group.index}", group.offset):
                if self._pages and footer.leaves:
                    batches = self._pages[group.index].decode(footer, group, first, self._step)
                else:
                    batches = without_first(decode(footer, group, self._step, limit), first)
                yield from map(join, _gathered(batches, counts))

    def _joined(self, parts: list[pa.RecordBatch], schema: pa.Schema | None) -> pa.RecordBatch:
        """Parts can differ in their INT96 columns' unit, and in their dictionaries."""
        try:
            return join(parts)
        except pa.ArrowInvalid:
            file, source, stored = self._footer.file, self._source, parts[0].schema
        settled = pa.schema(field for field in schema or stored if field.name in stored.names)
        parts = [conform(x, settled, file, source) for x in parts]
        try:
            return join(parts)
        except pa.ArrowInvalid as error:
            cause = f"its row groups can't be joined for a map's batch_size: {error}"
            remedy = "Pass schema= with a wider type, such as pa.string() for a dictionary."
            raise ReadError(file.path, cause, self.groups[0].offset, remedy=remedy) from error


def _gathered(
    batches: Iterable[pa.RecordBatch], counts: Iterable[int]
) -> Iterator[list[pa.RecordBatch]]:
    """For each of `counts`, yield slices that hold that many rows. No row may be left over."""
    left, batch = filter(len, batches), None
    for count in counts:
        parts = []
        while count:
            if not (batch := batch or next(left, None)):
                raise pa.ArrowInvalid("it holds fewer rows than the footer says")
            part, batch = (batch, None) if len(batch) <= count else (batch[:count], batch[count:])
            parts.append(part)
            count -= len(part)
        yield parts
    if batch or next(left, None):
        raise pa.ArrowInvalid("it holds more rows than the footer says")
