"""Where an Arrow IPC file's record batches lie, and what their headers say, without decoding any.

pyarrow tells neither. Field numbers are those of the format's File.fbs, Schema.fbs and Message.fbs.
"""

import struct
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
from pyarrow import types

from ...errors import ReadError, Unavailable, read_error
from ...forks import cached_property
from ...io.file import File
from ..common import COPY_AGAIN, PYARROW_ERRORS, ByteRange, fetch, reading

MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"
SCHEMA, DICTIONARY, RECORD_BATCH = 1, 2, 3  # the kinds of message

_TAIL_BYTES = 64 << 10  # A first request of this size holds most footers whole.
_TAIL = struct.Struct("<i6s")
_BLOCK = struct.Struct("<qi4xq")
_BUFFER = struct.Struct("<qq")
_COUNT = struct.Struct("<q")

ColumnNames: TypeAlias = tuple[str, ...] | None  # None stands for all columns.


class IpcDamage(ReadError):
    """Bytes that were read, and are wrong. Every range meets them, so only one need report them."""

    def again(self) -> "IpcDamage":
        """Return a copy to raise, so that an error that is kept gathers no tracebacks."""
        return IpcDamage(self.file, self.cause, self.offset, self.line, self.remedy)


@contextmanager
def parsing(file: File, what: str, offset: int | None = None) -> Iterator[None]:
    """Like `reading`, but bad data raises `IpcDamage`, which a failure to fetch it does not."""
    try:
        yield
    except PYARROW_ERRORS as error:
        found = read_error(error, file.path, f"{what} can't be read", offset, COPY_AGAIN)
        if not isinstance(found, Unavailable):
            found = IpcDamage(found.file, found.cause, offset, None, found.remedy)
        raise found from error


class Extent(NamedTuple):
    """Where one message is, such as a record batch, and the sizes of its header and its body."""

    offset: int
    header: int
    body: int

    @property
    def end(self) -> int:
        return self.offset + self.header + self.body

    @property
    def whole_range(self) -> ByteRange:
        return self.offset, self.end

    @property
    def header_range(self) -> ByteRange:
        return self.offset, self.offset + self.header


class BatchHeader(NamedTuple):
    rows: int
    compressed: bool


@dataclass(eq=False)
class IpcLayout:
    """A seekable file's record batches, whose headers are read as they are needed.

    It holds nothing open, so it outlasts the file's map.
    """

    file: File
    schema: pa.Schema | None = None  # None unless there is a footer
    extents: list[Extent] = field(default_factory=list)
    dictionaries: list[Extent] = field(default_factory=list)
    footer: bytes = b""  # from the footer's first byte to the end of the file
    native: bool = False  # The file is in this machine's byte order.
    damage: IpcDamage | None = None  # in the footer, or after a stream's last sound message
    # In a stream that was walked, these are the schema and dictionaries of each record batch.
    preludes: list[tuple[Extent, ...]] = field(default_factory=list)
    has_end: bool = True  # A stream that was walked has its end marker.
    headers: dict[int, BatchHeader | IpcDamage] = field(default_factory=dict)
    # For each mapped record batch whose buffers have been checked, the runs whose values haven't.
    unchecked_runs: dict[int, set[int]] = field(default_factory=dict)

    def weight(self) -> int:
        """The layout's memory, in units of what one record batch's entry takes."""
        return len(self.extents) + len(self.footer) // 64

    def read_headers(self, indices: Iterable[int]) -> None:
        if missing := [index for index in indices if index not in self.headers]:
            ranges = [self.extents[index].header_range for index in missing]
            for index, data in zip(missing, fetch(self.file, ranges), strict=True):
                self.add_header(index, data.to_pybytes())

    def add_header(self, index: int, data: bytes) -> None:
        try:
            with parsing(self.file, "a record batch's header", self.extents[index].offset):
                self.headers[index] = IpcMessage.framed(data).header()
        except IpcDamage as damage:
            self.headers[index] = damage.again()

    def is_viewable(self, index: int) -> bool:
        """Whether a record batch, whose header has been read, needs no decoding."""
        header = self.headers[index]
        return self.native and isinstance(header, BatchHeader) and not header.compressed

    def any_compressed(self) -> bool:
        """Whether any record batch is compressed. This reads every header, and raises damage."""
        self.read_headers(range(len(self.extents)))
        compressed = False
        for header in self.headers.values():
            if isinstance(header, IpcDamage):
                raise header.again()
            compressed |= header.compressed
        return compressed

    def rows(self, index: int) -> int:
        """The rows of a record batch whose header has been read, or 0 if the header is damaged."""
        header = self.headers[index]
        return header.rows if isinstance(header, BatchHeader) else 0

    @cached_property
    def starts(self) -> list[int]:
        """The first row of each record batch, and then the total. This reads every header."""
        indices = range(len(self.extents))
        self.read_headers(indices)
        return [0, *accumulate(map(self.rows, indices))]

    @cached_property
    def largest(self) -> int:
        """The index of the record batch that has the most bytes."""
        return max(range(len(self.extents)), key=lambda index: self.extents[index].body)

    @cached_property
    def dictionary_bytes(self) -> int:
        return sum(extent.body for extent in self.dictionaries)

    @property
    def footer_range(self) -> ByteRange:
        return (self.file.size or 0) - len(self.footer), self.file.size or 0

    def batches_before(self, byte: int) -> int:
        """The number of record batches that start before a byte."""
        return bisect_left(self.extents, byte, key=attrgetter("offset"))

    def messages(self, index: int) -> tuple[Extent, ...]:
        """A record batch's extent. In a stream, its schema and dictionaries come first."""
        return (*(self.preludes[index] if self.preludes else ()), self.extents[index])

    def sound(self) -> "IpcLayout":
        """Return the layout, or raise its damage."""
        if self.damage:
            raise self.damage.again()
        return self

    def walked(self) -> "IpcLayout":
        """Return the layout, or for a stream, a new one that lists its record batches."""
        return _walk_stream(self.file) if self.schema is None and not self.damage else self


def read_layout(file: File) -> IpcLayout:
    """Read a file's footer. A stream has none, so its layout is empty."""
    size = file.size or 0
    ends = [(0, len(MAGIC)), (size - _TAIL_BYTES, size)]
    with reading(file, "its Arrow footer"), file.open_random(ends) as stream:
        if stream.read(len(MAGIC)) != MAGIC:
            return IpcLayout(file)
        try:
            with parsing(file, "its Arrow footer"):
                return _read_footer(file, stream)
        except IpcDamage as damage:
            return IpcLayout(file, damage=damage.again())


def _read_footer(file: File, stream: pa.NativeFile) -> IpcLayout:
    end = stream.size() - _TAIL.size
    length, magic = _TAIL.unpack(stream.read_at(_TAIL.size, end)) if end > 0 else (0, b"")
    if magic != MAGIC or not 0 < length < end:
        raise pa.ArrowInvalid("it is missing, so the file is cut short or unfinished")
    end -= length
    data = stream.read_at(length + _TAIL.size, end)
    footer = _FlatTable.root(data[:length])
    extents = list(map(Extent._make, footer.vector(3, _BLOCK)))
    reached = len(MAGIC)
    for offset, header, body in extents:
        if offset < reached or header < 8 or body < 0:
            raise pa.ArrowInvalid("its record batches overlap")
        reached = offset + header + body
    if reached > end:
        raise pa.ArrowInvalid("its record batches pass the end of the file")
    following = stream.read_at(min(end - reached, 8), reached)
    if extents and following.startswith(CONTINUATION) and any(following[4:]):  # not an end marker
        message = IpcMessage.framed(stream.read_at(min(end - reached, 1 << 20), reached))
        if message.kind == RECORD_BATCH:
            raise pa.ArrowInvalid("it leaves out a record batch")
    dictionaries = list(map(Extent._make, footer.vector(2, _BLOCK)))
    if any(min(extent) < 0 or extent.end > end for extent in dictionaries):
        raise pa.ArrowInvalid("its dictionaries lie outside the file")
    is_little_endian = footer.child(1).scalar(0, "<h") == 0
    schema = pa.ipc.open_file(stream).schema
    schema.names  # noqa: B018 (a name that isn't UTF-8 fails here, and not later)
    native = is_little_endian == (sys.byteorder == "little")
    return IpcLayout(file, schema, extents, dictionaries, data, native)


def _walk_stream(file: File) -> IpcLayout:
    """Find a stream's record batches, by stepping from each message's header to the next.

    A global shuffle needs this. So does a stream among many files that were taken to have footers,
    since its split was cut into ranges before it was opened.
    """
    layout, offset = IpcLayout(file), 0
    prelude: list[tuple[int | None, Extent]] = []  # the schema, then the dictionaries by their ids
    with reading(file, "its Arrow messages"), file.open_random() as stream:
        try:
            while offset < (file.size or 0):
                with parsing(file, "an Arrow message", offset):
                    extent, message = _message_at(stream, offset)
                    layout.has_end = message is None
                    if message is None:
                        prelude = []
                    elif message.kind == SCHEMA and not prelude:
                        prelude = [(None, extent)]
                    elif message.kind == DICTIONARY and prelude:
                        id, is_delta = message.dictionary()
                        prelude = [entry for entry in prelude if is_delta or entry[0] != id]
                        prelude.append((id, extent))
                    elif message.kind == RECORD_BATCH and prelude:
                        layout.headers[len(layout.extents)] = message.header()
                        layout.extents.append(extent)
                        layout.preludes.append(tuple(needed for _, needed in prelude))
                    else:
                        raise pa.ArrowInvalid("it is of a kind that doesn't belong there")
                offset = extent.end
        except IpcDamage as damage:
            layout.damage = damage.again()
    return layout


def _message_at(stream: pa.NativeFile, offset: int) -> tuple[Extent, "IpcMessage | None"]:
    """The message is None for the marker that ends a stream."""
    left = stream.size() - offset
    data = stream.read_at(min(left, 4096), offset)
    prefix = 8 if data.startswith(CONTINUATION) else 4
    header = prefix + int.from_bytes(data[prefix - 4 : prefix], "little")
    if header > left:
        raise pa.ArrowInvalid("the file is cut short, or is not Arrow IPC data")
    if header == prefix:
        return Extent(offset, header, 0), None
    data = data[:header] if header <= len(data) else stream.read_at(header, offset)
    message = IpcMessage.framed(data)
    if not 0 <= message.body_bytes() <= left - header:
        raise pa.ArrowInvalid("the file is cut short")
    return Extent(offset, header, message.body_bytes()), message


class StoredBuffer(NamedTuple):
    offset: int  # in its record batch's body
    size: int
    is_shared: bool  # It is the data of string views, which may hold other batches' rows too.


class IpcMessage:
    """The header of a message. Its methods raise `ArrowInvalid` if the header is damaged."""

    def __init__(self, data: bytes) -> None:
        self._table = _FlatTable.root(data)
        self.kind = self._table.scalar(1, "B")

    @classmethod
    def framed(cls, data: bytes) -> "IpcMessage":
        """Parse a header as it is stored, with its length in front."""
        return cls(data[8:] if data.startswith(CONTINUATION) else data[4:])

    def body_bytes(self) -> int:
        return self._table.scalar(3, "<q")

    def dictionary(self) -> tuple[int, bool]:
        """A dictionary's id, and whether it adds to the earlier dictionary with that id."""
        table = self._table.child(2)
        return table.scalar(0, "<q"), bool(table.scalar(2, "B"))

    def header(self) -> BatchHeader:
        if self.kind != RECORD_BATCH:
            raise pa.ArrowInvalid("the footer points at something other than a record batch")
        batch = self._table.child(2)
        rows = batch.scalar(0, "<q")
        nodes = batch.child(1).place  # each column's length and null count
        has_columns = _unpack("<I", batch.data, nodes) > 0
        if rows < 0 or (has_columns and rows != _unpack("<q", batch.data, nodes + 4)):
            raise pa.ArrowInvalid("a record batch's length isn't that of its columns")
        # Before version 1.0 of the format, the codec was named in the message's custom metadata.
        old_codec = b"ARROW:experimental_compression" in batch.data
        return BatchHeader(rows, batch.find(3) is not None or old_codec)

    def buffers(self, schema: pa.Schema, names: ColumnNames) -> list[StoredBuffer] | None:
        """The buffers of some columns, or None if they aren't laid out as version 1.0 says."""
        batch = self._table.child(2)
        stored = batch.vector(2, _BUFFER)
        counts = (max(0, min(count, len(stored))) for (count,) in batch.vector(4, _COUNT))
        uses = [
            (f.name, is_shared) for f in schema for is_shared in _shared_buffers(f.type, counts)
        ]
        if len(uses) != len(stored):
            return None
        selected = set(schema.names if names is None else names)
        return [
            StoredBuffer(offset, size, is_shared)
            for (offset, size), (name, is_shared) in zip(stored, uses, strict=True)
            if name in selected
        ]


def _shared_buffers(type: pa.DataType, variadic_counts: Iterator[int]) -> list[bool]:
    """For each buffer that a column stores, whether it is the data of string views."""
    if isinstance(type, pa.BaseExtensionType):
        return _shared_buffers(type.storage_type, variadic_counts)
    if types.is_string_view(type) or types.is_binary_view(type):
        return [False, False] + [True] * next(variadic_counts, 0)
    own = type.num_buffers
    if types.is_null(type) or types.is_union(type) or types.is_run_end_encoded(type):
        own -= 1  # These types store no validity bitmap.
    shared = [False] * own
    for index in range(type.num_fields):
        shared += _shared_buffers(type.field(index).type, variadic_counts)
    return shared


@dataclass(frozen=True, slots=True)
class _FlatTable:
    """A table in a flatbuffer."""

    data: bytes
    place: int

    @classmethod
    def root(cls, data: bytes) -> "_FlatTable":
        return cls(data, _unpack("<I", data, 0))

    def find(self, field: int) -> int | None:
        vtable, slot = self.place - _unpack("<i", self.data, self.place), 4 + 2 * field
        if slot >= _unpack("<H", self.data, vtable):
            return None
        distance = _unpack("<H", self.data, vtable + slot)
        return self.place + distance if distance else None

    def scalar(self, field: int, format: str) -> int:
        place = self.find(field)
        return 0 if place is None else _unpack(format, self.data, place)

    def child(self, field: int) -> "_FlatTable":
        place = self.find(field)
        if place is None:
            raise pa.ArrowInvalid("its metadata is incomplete")
        return _FlatTable(self.data, place + _unpack("<I", self.data, place))

    def vector(self, field: int, item: struct.Struct) -> list[tuple[Any, ...]]:
        if self.find(field) is None:
            return []
        place = self.child(field).place
        size = _unpack("<I", self.data, place) * item.size
        items = self.data[place + 4 : place + 4 + size]
        if len(items) != size:
            raise pa.ArrowInvalid("a list in its metadata is cut short")
        return list(item.iter_unpack(items))


def _unpack(format: str, data: bytes, place: int) -> int:
    if not 0 <= place <= len(data) - struct.calcsize(format):
        raise pa.ArrowInvalid("its metadata points outside itself")
    value: int = struct.unpack_from(format, data, place)[0]
    return value
