"""Decoding a Parquet row group. A kernel takes the usual columns, and pyarrow the rest.

All columns are read side by side, each from its start to its end. Nothing here decides where a
chunk ends.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyarrow._parquet import ParquetReader

from ... import _parquet
from ...io import compression
from ...memory import Indices, Room
from ..common import no_columns
from .columns import KernelPlan, LeafColumn
from .fetching import OpenRowGroup, are_fetched_whole, least_fetched, open_row_groups
from .int96 import exact_int96
from .long_rows import LARGE_BYTES, PageCheck, check_footer
from .metadata import CODEC, VALUES, ParquetFooter, RowGroup, first_pages, pages_in

DECODE_BYTES = 2 << 20  # about what is decoded in one call
_USUAL_PAGE_BYTES = 1 << 20
_SMALL_COLUMN_BYTES = 512 << 10  # Such a column is taken to be held whole.
_MOST_LOOKS = 64  # the columns whose page headers are read, as each may take two requests

# Codecs, by their numbers in parquet.thrift.
_UNCOMPRESSED = 0
_CODECS = {
    1: compression.from_snappy,
    2: compression.from_gzip,
    4: compression.from_brotli,
    6: compression.from_zstd,
    7: compression.from_lz4,
}

_ROOM_FACTOR, _ROOM_PER_LEAF = 1.25, 512  # beyond the footer's estimate, and for alignment


def decode(
    footer: ParquetFooter, group: RowGroup, step: int, limit: int
) -> Iterator[pa.RecordBatch]:
    """Decode a row group, about `step` rows at a time.

    It ends with an error rather than make a large allocation for a row of over `limit` bytes.
    """
    if not footer.leaves:
        yield no_columns(group.rows)
        return
    check_footer(footer, group, limit)
    with open_row_groups(footer, [group]) as opened:
        pages = PageCheck(footer, group, opened.peek, limit)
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
    if (plan := footer.whole_plan) is None:
        return
    stored, lengths = _stored(footer, groups, plan), [group.rows for group in groups]
    if not all(map(_is_known, set(stored[..., CODEC].ravel().tolist()))):
        return
    if len(groups) > 1 and footer.file.is_remote and not are_fetched_whole(groups):
        return
    kernel, rows = _parquet.Columns(plan.nodes, plan.leaves, stored, lengths), sum(lengths)
    growth = sum((stored[..., VALUES] @ plan.growth).tolist())
    size = sum(group.size for group in groups) * _ROOM_FACTOR + growth
    with open_row_groups(footer, groups) as opened:
        for count in counts:
            lent = room and room(int(size * count / rows) + _ROOM_PER_LEAF * len(plan.leaves))
            batch = kernel.take(count, opened.source, decompress, _importer(plan.schema), lent)
            if batch is None:
                return
            yield batch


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
        if fetching:
            held += least_fetched(leaf, stored, stored_page)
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
        plan = footer.columns.plan(own)
        kernel, imported = kernel_for(footer, self._group, plan), _importer(plan.schema)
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
                    column = exact_int96(batch.column(index), coarse)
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
                most = max(stop - start, LARGE_BYTES)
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
    codecs = footer.chunks[group.index, :, CODEC].tolist()
    unknown = {leaf.column for leaf in footer.leaves if not _is_known(codecs[leaf.index])}
    return ({leaf.column for leaf in footer.leaves} & footer.columns.shapes.keys()) - unknown


def _is_known(codec: int) -> bool:
    return codec == _UNCOMPRESSED or codec in _CODECS


def kernel_for(footer: ParquetFooter, group: RowGroup, plan: KernelPlan) -> _parquet.Columns:
    return _parquet.Columns(plan.nodes, plan.leaves, _stored(footer, [group], plan), [group.rows])


def _stored(footer: ParquetFooter, groups: Sequence[RowGroup], plan: KernelPlan) -> Indices:
    return footer.chunks.take([group.index for group in groups], 0).take(plan.indices, 1)


def _importer(schema: pa.Schema) -> Callable[[int], pa.RecordBatch]:
    return lambda address: pa.RecordBatch._import_from_c(address, schema)


def decompress(codec: int, data: memoryview, room: memoryview) -> Any:
    return _CODECS[codec](data, room)
