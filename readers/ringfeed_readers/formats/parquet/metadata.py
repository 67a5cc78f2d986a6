"""What a Parquet file's footer and page headers say about its selected columns, with none decoded.

A kernel reads the footer's sizes. pyarrow's accessors for them abort the process on damage.
"""

import math
import struct
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

# pyarrow.parquet exports these same classes, but loads every cloud filesystem into each worker.
from pyarrow._parquet import FileMetaData, ParquetReader

from ... import _parquet
from ...forks import cached_property
from ...io.file import File
from ...memory import Indices
from ..common import ReadAt, reading
from .columns import Columns, KernelPlan, LeafColumn

_TAIL = struct.Struct("<I4s")
_FIRST_READ_BYTES = 64 << 10  # This holds most footers whole.
VALUES, CODEC = 2, 5  # among the members of parquet_sizes.h's `StoredChunk`
_WIDEST_NUMBER_BYTES = 32

_HEADER_BYTES = 16 << 10  # enough for a header with the longest statistics that writers store
# These numbers are from parquet.thrift.
_SIZE, _STORED, _DATA, _DICTIONARY, _DATA_V2 = 2, 3, 5, 7, 8  # the fields of a PageHeader
_COUNT = 1  # the field of a data or dictionary page's own header
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12  # Thrift's compact types
_MOST_DEPTH = 4


@dataclass(frozen=True, slots=True)
class RowGroup:
    """The selected columns of a row group."""

    index: int
    rows: int
    offset: int
    size: int  # an estimate of its decoded bytes
    stored: int
    least_size: int  # the decoded bytes that the footer is sure of
    consistent: bool  # Its columns agree on its number of rows. If they don't, `rows` is 0.

    def must_hold_a_long_row(self, limit: int) -> bool:
        """Whether even its average row is too long."""
        return self.rows > 0 and self.least_size > self.rows * limit


class PageHeader(NamedTuple):
    size: int  # decompressed
    stored: int
    values: int
    is_dictionary: bool


@dataclass(frozen=True)
class ParquetFooter:
    """All that is needed to split a file and to decode any of its row groups."""

    file: File
    metadata: FileMetaData
    schema: pa.Schema
    columns: Columns
    leaves: list[LeafColumn]  # those of them that are read
    groups: list[RowGroup]
    chunks: Indices  # a `StoredChunk` for each row group and stored column
    _narrowed: dict[frozenset[str], "ParquetFooter"] = field(default_factory=dict, init=False)

    @property
    def ranges(self) -> Indices:
        """The first byte and the end, by row group and stored column."""
        return self.chunks[..., :VALUES]

    @property
    def contents(self) -> Indices:
        """The values, the decompressed bytes and the first data page, indexed as `ranges` is."""
        return self.chunks[..., VALUES:CODEC]

    @cached_property
    def whole_plan(self) -> KernelPlan | None:
        """The plan for all the selected columns, if the kernel knows all their types."""
        names = {leaf.column for leaf in self.leaves}
        return self.columns.plan(names) if names and names <= self.columns.shapes.keys() else None

    @cached_property
    def longest_row(self) -> float:
        """The most bytes that a row's values can have, with room for any Arrow type of them."""
        if any(leaf.width is None or leaf.repeated for leaf in self.leaves):
            return math.inf
        return sum(max(leaf.width or 0, _WIDEST_NUMBER_BYTES) for leaf in self.leaves)

    def without(self, unread: frozenset[str]) -> "ParquetFooter":
        """The footer for reading fewer columns. It is kept, and so is its plan."""
        if unread and unread not in self._narrowed:
            leaves = [leaf for leaf in self.leaves if leaf.column not in unread]
            self._narrowed[unread] = replace(self, leaves=leaves)
        return self._narrowed.get(unread, self)


def load_footer(file: File, names: Collection[str] | None) -> ParquetFooter:
    """Read a file's footer, in one request if it is small and two if not."""
    with reading(file, "its Parquet footer"):
        data = _read_tail(file)
        reader = ParquetReader()
        reader.open(pa.BufferReader(data), pre_buffer=False, arrow_extensions_enabled=True)
        metadata, schema = reader.metadata, reader.schema_arrow
        columns = Columns.of(reader, schema, names)
        shape, sizes = (metadata.num_row_groups, metadata.num_columns), None
        if math.prod(shape) <= len(data):
            chunks = np.empty((*shape, CODEC + 1), np.int64)
            sizes = _parquet.read_footer(data, columns.selected_leaves, chunks)
        if sizes is None:
            raise pa.ArrowInvalid("its row groups don't match its schema")
        groups = [RowGroup(index, *own) for index, own in enumerate(sizes)]
        return ParquetFooter(file, metadata, schema, columns, columns.leaves, groups, chunks)


def _read_tail(file: File) -> bytes:
    size = file.size or 0
    with file.open_random() as stream:
        start = max(0, size - _FIRST_READ_BYTES)
        data: bytes = stream.read_at(size - start, start)
        length, magic = _TAIL.unpack(data[-_TAIL.size :].rjust(_TAIL.size))
        length += _TAIL.size
        if magic == b"PARE":
            raise pa.ArrowInvalid("it is encrypted")
        if magic != b"PAR1" or length > size:
            raise pa.ArrowInvalid("it is missing, so the file is cut short or isn't Parquet")
        if length > len(data):
            data = stream.read_at(length, size - length)
    return data[-length:]


def pages_in(peek: ReadAt, start: int, stop: int) -> Iterator[PageHeader]:
    """Yield a column's pages, up to any unusual header, which is left for the decoder to judge."""
    while start < stop:
        header = _Thrift(peek(min(_HEADER_BYTES, stop - start), start))
        try:
            fields = header.struct()
            details = fields.get(_DATA) or fields.get(_DATA_V2) or fields[_DICTIONARY]
            size, stored, values = int(fields[_SIZE]), int(fields[_STORED]), int(details[_COUNT])
        except (LookupError, TypeError, ValueError):
            return
        if min(size, stored, values) < 0:
            return
        yield PageHeader(size, stored, values, _DICTIONARY in fields)
        start += header.at + stored


def first_pages(
    footer: ParquetFooter, group: RowGroup, columns: Sequence[int]
) -> dict[int, list[PageHeader]]:
    """The first two pages of these columns. A store is asked for all their headers at once."""
    ranges, contents = footer.ranges[group.index].tolist(), footer.contents[group.index].tolist()
    starts = [at for index in columns for at in (ranges[index][0], contents[index][2])]
    with (
        reading(footer.file, f"row group {group.index}", group.offset),
        footer.file.open_random([(at, at + _HEADER_BYTES) for at in starts]) as stream,
    ):
        return {i: list(islice(pages_in(stream.read_at, *ranges[i]), 2)) for i in columns}


class _Thrift:
    """Parses page headers, which neither pyarrow nor the kernel shows before it decodes a page."""

    def __init__(self, data: bytes) -> None:
        self._data, self.at = data, 0

    def struct(self, depth: int = 0) -> dict[int, Any]:
        """Read a struct, and return its integers and structs by their fields' numbers."""
        fields: dict[int, Any] = {}
        number = 0
        while head := self._byte():
            step, type = divmod(head, 16)
            number = number + step if step else self._integer()
            if type in _INTEGERS:
                fields[number] = self._integer()
            elif type == _STRUCT and depth < _MOST_DEPTH:
                fields[number] = self.struct(depth + 1)
            elif type == _BINARY:
                length = self._varint()
                self.at += length
            elif type not in _BOOLEANS:
                raise ValueError(f"a page header has no field of type {type}")
        return fields

    def _byte(self) -> int:
        self.at += 1
        return self._data[self.at - 1]

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self._byte()
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError("a number has over 64 bits")

    def _integer(self) -> int:
        half, is_negative = divmod(self._varint(), 2)
        return -half - 1 if is_negative else half
