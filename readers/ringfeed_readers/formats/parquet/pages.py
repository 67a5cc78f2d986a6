"""The sizes of a column's pages, from their headers. Numbers are those of parquet.thrift."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from ..common import reading
from .footer import Footer, Group

Peek: TypeAlias = Callable[[int, int], bytes]  # a file's bytes, given their count and offset

_HEADER_BYTES = 16 << 10  # enough for a header with the longest statistics that writers store
_SIZE, _STORED, _DATA, _DICTIONARY, _DATA_V2 = 2, 3, 5, 7, 8  # the fields of a PageHeader
_VALUES = 1  # and of each of the last three
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12  # Thrift's compact types
_MOST_DEPTH = 4


class Page(NamedTuple):
    size: int  # decompressed
    stored: int
    values: int
    is_dictionary: bool


def pages_in(peek: Peek, start: int, stop: int) -> Iterator[Page]:
    """They end early at a header that is unusual, which is left for the decoder to judge."""
    while start < stop:
        header = _Thrift(peek(min(_HEADER_BYTES, stop - start), start))
        try:
            fields = header.struct()
            details = fields.get(_DATA) or fields.get(_DATA_V2) or fields[_DICTIONARY]
            size, stored, values = int(fields[_SIZE]), int(fields[_STORED]), int(details[_VALUES])
        except (LookupError, TypeError, ValueError):
            return
        if min(size, stored, values) < 0:
            return
        yield Page(size, stored, values, _DICTIONARY in fields)
        start += header.at + stored


def first_pages(footer: Footer, group: Group, columns: Sequence[int]) -> dict[int, list[Page]]:
    """The first two pages of these columns. A store is asked for all their headers at once."""
    ranges, contents = footer.ranges[group.index].tolist(), footer.contents[group.index].tolist()
    starts = [at for index in columns for at in (ranges[index][0], contents[index][2])]
    with (
        reading(footer.file, f"row group {group.index}", group.offset),
        footer.file.open_random([(at, at + _HEADER_BYTES) for at in starts]) as stream,
    ):
        return {i: list(islice(pages_in(stream.read_at, *ranges[i]), 2)) for i in columns}


class _Thrift:
    """As much of the compact protocol as a page header uses."""

    def __init__(self, data: bytes) -> None:
        self._data, self.at = data, 0

    def struct(self, depth: int = 0) -> dict[int, Any]:
        """Its integers and structs, by their fields' numbers."""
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
