"""Where an Arrow IPC file's record batches lie, and what their headers say, without decoding any.

pyarrow tells neither. Field numbers are those of the format's File.fbs, Schema.fbs and Message.fbs.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import types

MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"
_TAIL = struct.Struct("<i6s")
_BLOCK = struct.Struct("<qi4xq")
_BUFFER = struct.Struct("<qq")
_COUNT = struct.Struct("<q")
SCHEMA, DICTIONARY, RECORD_BATCH = 1, 2, 3  # the kinds of message


class Extent(NamedTuple):
    """The bytes of one message, such as a record batch."""

    offset: int
    header: int
    body: int

    @property
    def end(self) -> int:
        return self.offset + self.header + self.body


class Footer(NamedTuple):
    """The end of a file in the file format."""

    batches: list[Extent]
    dictionaries: list[Extent]
    is_little_endian: bool
    data: bytes  # the file's last bytes, from the footer's first


class Header(NamedTuple):
    """What a record batch says of itself."""

    rows: int
    compressed: bool


class BufferPlace(NamedTuple):
    """One buffer, in its record batch's body."""

    offset: int
    size: int  # as stored
    is_shared: bool  # the data of string views, which may hold more than this batch's rows


@dataclass(frozen=True, slots=True)
class _Table:
    """A table in a flatbuffer."""

    data: bytes
    place: int

    @classmethod
    def root(cls, data: bytes) -> "_Table":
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

    def child(self, field: int) -> "_Table":
        place = self.find(field)
        if place is None:
            raise pa.ArrowInvalid("its metadata is incomplete")
        return _Table(self.data, place + _unpack("<I", self.data, place))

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


def read_footer(stream: pa.NativeFile) -> Footer:
    """The footer of a file that starts with the magic."""
    end = stream.size() - _TAIL.size
    length, magic = _TAIL.unpack(stream.read_at(_TAIL.size, end)) if end > 0 else (0, b"")
    if magic != MAGIC or not 0 < length < end:
        raise pa.ArrowInvalid("it is missing, so the file is cut short or unfinished")
    end -= length
    data = stream.read_at(length + _TAIL.size, end)
    footer = _Table.root(data[:length])
    extents = list(map(Extent._make, footer.vector(3, _BLOCK)))
    reached = len(MAGIC)
    for offset, header, body in extents:
        if offset < reached or header < 8 or body < 0:
            raise pa.ArrowInvalid("its record batches overlap")
        reached = offset + header + body
    if reached > end:
        raise pa.ArrowInvalid("its record batches pass the end of the file")
    if extents and _is_record_batch(stream, reached, end):
        raise pa.ArrowInvalid("it leaves out a record batch")
    dictionaries = list(map(Extent._make, footer.vector(2, _BLOCK)))
    if any(min(extent) < 0 or extent.end > end for extent in dictionaries):
        raise pa.ArrowInvalid("its dictionaries lie outside the file")
    return Footer(extents, dictionaries, footer.child(1).scalar(0, "<h") == 0, data)


def _is_record_batch(stream: pa.NativeFile, start: int, end: int) -> bool:
    prefix = stream.read_at(min(end - start, 8), start)
    if not prefix.startswith(CONTINUATION) or not any(prefix[4:]):
        return False
    return Message.framed(stream.read_at(min(end - start, 1 << 20), start)).kind == RECORD_BATCH


class Message:
    """The metadata of a message. Its methods raise `ArrowInvalid` if that is damaged."""

    def __init__(self, data: bytes) -> None:
        self._table = _Table.root(data)
        self.kind = self._table.scalar(1, "B")

    @classmethod
    def framed(cls, data: bytes) -> "Message":
        """From bytes that start with the metadata's length, as stored."""
        return cls(data[8:] if data.startswith(CONTINUATION) else data[4:])

    def body_bytes(self) -> int:
        return self._table.scalar(3, "<q")

    def dictionary(self) -> tuple[int, bool]:
        """A dictionary's id, and whether it adds to the one before."""
        table = self._table.child(2)
        return table.scalar(0, "<q"), bool(table.scalar(2, "B"))

    def header(self) -> Header:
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
        return Header(rows, batch.find(3) is not None or old_codec)

    def buffers(self, schema: pa.Schema, columns: list[int] | None) -> list[BufferPlace] | None:
        """Those of a record batch's `columns`. None if they aren't laid out as version 1.0 says."""
        batch = self._table.child(2)
        stored = batch.vector(2, _BUFFER)
        counts = (max(0, min(count, len(stored))) for (count,) in batch.vector(4, _COUNT))
        shared = [_shared_buffers(type, counts) for type in schema.types]
        if sum(map(len, shared)) != len(stored):
            return None
        places, left = [], iter(stored)
        for column in shared:
            own = zip(islice(left, len(column)), column, strict=True)
            places.append([BufferPlace(at, size, is_shared) for (at, size), is_shared in own])
        selected = range(len(places)) if columns is None else columns
        return [place for column in selected for place in places[column]]


def _shared_buffers(type: pa.DataType, variadic_counts: Iterator[int]) -> list[bool]:
    """For each buffer that a column stores, whether it is the data of string views."""
    if isinstance(type, pa.BaseExtensionType):
        return _shared_buffers(type.storage_type, variadic_counts)
    if types.is_string_view(type) or types.is_binary_view(type):
        return [False, False] + [True] * next(variadic_counts, 0)
    own = type.num_buffers
    if types.is_null(type) or types.is_union(type) or types.is_run_end_encoded(type):
        own -= 1  # they store no validity bitmap
    shared = [False] * own
    for index in range(type.num_fields):
        shared += _shared_buffers(type.field(index).type, variadic_counts)
    return shared
