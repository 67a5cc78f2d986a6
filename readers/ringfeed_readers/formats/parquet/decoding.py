"""A Parquet row group as batches. A kernel decodes the plain numbers, and pyarrow all the rest."""

from collections.abc import Iterator
from functools import cache

import pyarrow as pa
from pyarrow._parquet import ParquetReader

from ... import _parquet
from ..common import no_columns
from . import int96
from .footer import Footer, Group, Leaf

PREFETCH_BYTES = 256 << 20  # a larger remote row group is fetched piece by piece
_LOCAL_READ_BYTES = 64 << 10
_REMOTE_READ_BYTES = 4 << 20

# By their numbers in parquet.thrift. Other codecs don't tell when a page inflates to too little.
_CODECS = {0: None, 1: "snappy", 6: "zstd"}
# PLAIN, PLAIN_DICTIONARY, RLE, BIT_PACKED (listed for levels that aren't stored), RLE_DICTIONARY
_ENCODINGS = sum(1 << number for number in (0, 2, 3, 4, 8))


def decode(footer: Footer, group: Group, step: int) -> Iterator[pa.RecordBatch]:
    """A row group, about `step` rows at a time."""
    if not footer.leaves:
        yield no_columns(group.rows)
        return
    remote = footer.file.is_remote
    numbers = []
    prefetch = remote and group.stored <= PREFETCH_BYTES
    if prefetch or not remote:  # the kernel asks for each page alone
        storage = footer.storage[group.index].tolist()
        numbers = [leaf for leaf in footer.leaves if _suits_kernel(leaf, *storage[leaf.index])]
    if prefetch:
        buffer_size = 0
        ranges = footer.ranges[group.index, [leaf.index for leaf in footer.leaves]].tolist()
    else:
        buffer_size = _REMOTE_READ_BYTES if remote else _LOCAL_READ_BYTES
        ranges = []
    with footer.file.open_random(ranges) as stream:
        decoder = _Decoder(footer, group, step, stream, buffer_size)
        done = 0
        if numbers:
            for batch in decoder.with_kernel(numbers):
                if batch is None:
                    break
                done += len(batch)
                yield batch
            else:
                return
        # Where the kernel declines, pyarrow either goes on or says what is wrong.
        for batch in decoder.with_pyarrow(footer.leaves):
            if done < len(batch):
                yield batch.slice(done) if done else batch
            done = max(0, done - len(batch))


def _suits_kernel(leaf: Leaf, codec: int, encodings: int) -> bool:
    return leaf.number is not None and codec in _CODECS and not encodings & ~_ENCODINGS


class _Decoder:
    def __init__(
        self, footer: Footer, group: Group, step: int, stream: pa.NativeFile, buffer_size: int
    ) -> None:
        self._footer, self._group, self._step = footer, group, step
        self._stream, self._buffer_size = stream, buffer_size

    def with_kernel(self, numbers: list[Leaf]) -> Iterator[pa.RecordBatch | None]:
        """All the selected columns, with `numbers` from the kernel. None once it declines."""
        footer, rows = self._footer, self._group.rows
        starts, stops = footer.ranges[self._group.index].T.tolist()
        codecs = footer.storage[self._group.index, :, 0].tolist()
        columns = [
            (starts[x.index], stops[x.index], codecs[x.index], x.width == 8, x.optional)
            for x in numbers
        ]
        kernel, schema = _parquet.Numbers(columns, rows), pa.schema(x.number for x in numbers)

        def imported(address: int) -> pa.RecordBatch:
            return pa.RecordBatch._import_from_c(address, schema)

        def take(count: int) -> pa.RecordBatch | None:
            return kernel.take(count, self._stream.read_at, _decompress, imported)

        own = {leaf.column for leaf in numbers}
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
            self._stream,
            metadata=self._footer.metadata,
            pre_buffer=False,
            buffer_size=self._buffer_size,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
        )
        indices = [leaf.index for leaf in leaves]
        yield from reader.iter_batches(self._step, [self._group.index], indices, use_threads=False)


@cache
def _codec(number: int) -> pa.Codec:
    return pa.Codec(_CODECS[number])


def _decompress(codec: int, data: bytes, size: int) -> bytes:
    inflated: bytes = _codec(codec).decompress(data, size, asbytes=True)
    return inflated
