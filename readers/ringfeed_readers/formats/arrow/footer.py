"""Where an Arrow IPC file's record batches lie, and their rows, read without decoding any.

pyarrow tells neither. Field numbers are those of the format's File.fbs, Schema.fbs and Message.fbs.
"""

import struct
from dataclasses import dataclass

import pyarrow as pa

MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"
_TAIL = struct.Struct("<i6s")
_BLOCK = struct.Struct("<qi4xq")
_RECORD_BATCH = 3


@dataclass(frozen=True, slots=True)
class Extent:
    """The bytes of one record batch."""

    offset: int
    header: int
    body: int

    @property
    def end(self) -> int:
        return self.offset + self.header + self.body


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


def _unpack(format: str, data: bytes, place: int) -> int:
    if not 0 <= place <= len(data) - struct.calcsize(format):
        raise pa.ArrowInvalid("its metadata points outside itself")
    value: int = struct.unpack_from(format, data, place)[0]
    return value


def read_footer(stream: pa.NativeFile) -> tuple[list[Extent], bool]:
    """The record batches, and whether their values are little-endian."""
    end = stream.size() - _TAIL.size
    length, magic = _TAIL.unpack(stream.read_at(_TAIL.size, end)) if end > 0 else (0, b"")
    if magic != MAGIC or not 0 < length < end:
        raise pa.ArrowInvalid("it is missing, so the file is cut short or unfinished")
    end -= length
    footer = _Table.root(stream.read_at(length, end))
    extents = []
    if footer.find(3) is not None:
        vector = footer.child(3).place
        size = _unpack("<I", footer.data, vector) * _BLOCK.size
        blocks = footer.data[vector + 4 : vector + 4 + size]
        if len(blocks) != size:
            raise pa.ArrowInvalid("its list of record batches is cut short")
        extents = [Extent(*block) for block in _BLOCK.iter_unpack(blocks)]
    reached = len(MAGIC)
    for extent in extents:
        if extent.offset < reached or extent.header < 8 or extent.body < 0:
            raise pa.ArrowInvalid("its record batches overlap")
        reached = extent.end
    if reached > end:
        raise pa.ArrowInvalid("its record batches pass the end of the file")
    if extents and _is_record_batch(stream.read_at(min(end - reached, 1 << 20), reached)):
        raise pa.ArrowInvalid("it leaves out a record batch")
    return extents, footer.child(1).scalar(0, "<h") == 0


def read_header(stream: pa.NativeFile, extent: Extent) -> tuple[int, bool]:
    """A record batch's rows, and whether its buffers are compressed."""
    message = _message(stream.read_at(extent.header, extent.offset))
    if message.scalar(1, "B") != _RECORD_BATCH:
        raise pa.ArrowInvalid("the footer points at something other than a record batch")
    batch = message.child(2)
    rows = batch.scalar(0, "<q")
    nodes = batch.child(1).place  # each column's length and null count
    has_columns = _unpack("<I", batch.data, nodes) > 0
    if rows < 0 or (has_columns and rows != _unpack("<q", batch.data, nodes + 4)):
        raise pa.ArrowInvalid("a record batch's length isn't that of its columns")
    # Before version 1.0 of the format, the codec was named in the message's custom metadata.
    old_codec = b"ARROW:experimental_compression" in message.data
    return rows, batch.find(3) is not None or old_codec


def _message(data: bytes) -> _Table:
    return _Table.root(data[8:] if data.startswith(CONTINUATION) else data[4:])


def _is_record_batch(data: bytes) -> bool:
    if not data.startswith(CONTINUATION) or not any(data[4:8]):
        return False
    return _message(data).scalar(1, "B") == _RECORD_BATCH
