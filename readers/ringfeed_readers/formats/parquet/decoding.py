"""A Parquet row group as batches. A kernel decodes the usual columns, and pyarrow all the rest."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyarrow._parquet import ParquetReader

from ... import _parquet
from ...files.compression import blocks
from ..common import no_columns
from .columns import int96
from .fetching import Opened, fetched_bytes, open_group
from .footer import Footer, Group, Leaf
from .long_rows import PageCheck, check_footer
from .pages import first_pages

DECODE_BYTES = 2 << 20  # decoded in one call
_USUAL_PAGE_BYTES = 1 << 20
_SMALL_COLUMN_BYTES = 512 << 10  # taken to be held whole, with no look at its pages
_MOST_LOOKS = 64  # at columns' pages, as each may be two requests

# By their numbers in parquet.thrift. Other codecs don't tell when a page inflates to too little.
_UNCOMPRESSED, _CODECS = 0, {1: blocks.from_snappy, 6: blocks.from_zstd}
# PLAIN, PLAIN_DICTIONARY, RLE, BIT_PACKED (listed for levels that aren't stored), RLE_DICTIONARY
_ENCODINGS = sum(1 << number for number in (0, 2, 3, 4, 8))


def decode(footer: Footer, group: Group, step: int, limit: int) -> Iterator[pa.RecordBatch]:
    """A row group, about `step` rows at a time.

    It ends with an error rather than make a large allocation for a row of over `limit` bytes.
    """
    if not footer.leaves:
        yield no_columns(group.rows)
        return
    check_footer(footer, group, limit)
    with open_group(footer, group) as opened:
        pages = PageCheck(footer, group, opened.peek, limit)
        pages.check_rows(step)
        done = 0
        for batch in _Decoder(footer, group, step, opened).batches():
            yield batch
            done += len(batch)
            pages.check_rows(done + step)


def held_bytes(footer: Footer, group: Group, *, fetching: bool) -> int:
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
        if pages := seen.get(leaf.index):
            stored_page = max(page.stored for page in pages)
            dictionary = sum(page.size for page in pages if page.is_dictionary)
            held += stored_page + max(page.size for page in pages) + dictionary
        else:
            stored_page = min(stop - start, _USUAL_PAGE_BYTES)
            held += stored_page + min(sizes[leaf.index], 2 * _USUAL_PAGE_BYTES)
        if fetching:
            held += fetched_bytes(leaf, stop - start, stored_page)
    return held


class _Decoder:
    def __init__(self, footer: Footer, group: Group, step: int, opened: Opened) -> None:
        self._footer, self._group, self._step, self._opened = footer, group, step, opened

    def batches(self) -> Iterator[pa.RecordBatch]:
        leaves, storage = self._footer.leaves, self._footer.storage[self._group.index].tolist()
        own = {leaf.column for leaf in leaves} & self._footer.shapes.keys()
        for leaf in leaves:
            codec, encodings = storage[leaf.index]
            if codec not in (_UNCOMPRESSED, *_CODECS) or encodings & ~_ENCODINGS:
                own.discard(leaf.column)
        done = 0
        if own:
            for batch in self.with_kernel(own):
                if batch is None:
                    break
                done += len(batch)
                yield batch
            else:
                return
        # Where the kernel declines, pyarrow either goes on or says what is wrong.
        for batch in self.with_pyarrow(leaves):
            if done < len(batch):
                yield batch.slice(done) if done else batch
            done = max(0, done - len(batch))

    def with_kernel(self, own: set[str]) -> Iterator[pa.RecordBatch | None]:
        """All the selected columns, with its `own` from the kernel. None once it declines."""
        footer, rows = self._footer, self._group.rows
        kernel, schema = _kernel_for(footer, self._group, own)

        def imported(address: int) -> pa.RecordBatch:
            return pa.RecordBatch._import_from_c(address, schema)

        def take(count: int) -> pa.RecordBatch | None:
            return kernel.take(count, self._opened.read, _decompress, imported)

        others = [leaf for leaf in footer.leaves if leaf.column not in own]
        if not others:
            yield from (take(min(self._step, rows - at)) for at in range(0, rows, self._step))
            return
        names = dict.fromkeys(leaf.column for leaf in footer.leaves)
        places = [place for place, name in enumerate(names) if name not in own]
        for rest in self.with_pyarrow(others):
            if (batch := take(len(rest))) is not None:
                for place, field, column in zip(places, rest.schema, rest.columns, strict=True):
                    batch = batch.add_column(place, field, column)
            yield batch

    def with_pyarrow(self, leaves: list[Leaf]) -> Iterator[pa.RecordBatch]:
        timed = {leaf.column for leaf in leaves if leaf.is_int96}
        seconds = self._batches([leaf for leaf in leaves if leaf.column in timed], "s")
        unchecked = {leaf.column for leaf in leaves if leaf.width is None}
        for batch in self._batches(leaves, "ns"):
            names = batch.schema.names if unchecked or timed else ()
            for index, name in enumerate(names):
                if name in unchecked:  # the decoder takes any bytes for UTF-8
                    batch.column(index).validate(full=True)
            if timed:
                places = [index for index, name in enumerate(names) if name in timed]
                for index, coarse in zip(places, next(seconds).columns, strict=True):
                    column = int96.exact(batch.column(index), coarse)
                    timestamps = batch.schema.field(index).with_type(column.type)
                    batch = batch.set_column(index, timestamps, column)
            yield batch

    def _batches(self, leaves: list[Leaf], int96_unit: str) -> Iterator[pa.RecordBatch]:
        reader = ParquetReader()
        reader.open(
            self._opened.stream,
            metadata=self._footer.metadata,
            pre_buffer=False,
            buffer_size=self._opened.buffer_size,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
        )
        indices = [leaf.index for leaf in leaves]
        yield from reader.iter_batches(self._step, [self._group.index], indices, use_threads=False)


def _kernel_for(footer: Footer, group: Group, own: set[str]) -> tuple[_parquet.Columns, pa.Schema]:
    shapes = [shape for name, shape in footer.shapes.items() if name in own]
    ranges, contents = footer.ranges[group.index].tolist(), footer.contents[group.index].tolist()
    codecs = footer.storage[group.index, :, 0].tolist()
    indices = [leaf.index for leaf in footer.leaves if leaf.column in own]
    stored = [(*ranges[index], contents[index][0], codecs[index]) for index in indices]
    leaves = list(zip(stored, (leaf for shape in shapes for leaf in shape.leaves), strict=True))
    nodes = [(_parquet.Kind.STRUCT, 0, len(shapes)), *(n for shape in shapes for n in shape.nodes)]
    return _parquet.Columns(nodes, leaves, group.rows), pa.schema(s.column for s in shapes)


def _decompress(codec: int, data: memoryview, size: int) -> Any:
    return _CODECS[codec](data, size)
