"""What is known of a seekable Arrow file's record batches. Headers are read as they are needed."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import TypeAlias

import pyarrow as pa

from ...errors import ReadError, Unavailable
from ...io.fetch import GAP_BYTES
from ...io.file import File
from ..common import COPY_AGAIN, FileCache, changed, reading
from .footer import MAGIC, Extent, Header, Message, read_footer

CACHED_EXTENTS = 1 << 18
FETCH_BYTES = 8 << 20  # held at once from a store
_TAIL_BYTES = 64 << 10  # holds most footers whole
_CACHED_FILES = 4096

Span: TypeAlias = tuple[int, int]  # a start and a stop, in a file's bytes


class Damage(ReadError):
    """The bytes were read, and are wrong. Every reading meets that, so only one need report it."""

    def again(self) -> "Damage":
        """A copy to raise, so that one that is kept gathers no tracebacks."""
        return Damage(self.file, self.cause, self.offset, self.line, self.remedy)


@contextmanager
def parsing(file: File, what: str, offset: int | None = None) -> Iterator[None]:
    """As `reading`, but bad data gives `Damage`. A file that can't be opened or fetched doesn't."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, MemoryError):
        try:
            with reading(file, what, offset):
                raise
        except Unavailable:
            raise
        except ReadError as error:
            raise Damage(error.file, error.cause, offset, None, error.remedy) from error.__cause__


@dataclass(slots=True)
class Checked:
    """How much of a mapped record batch has been validated."""

    step: int
    runs: bytearray
    is_sound: bool  # all of it


@dataclass
class Layout:
    """A file's record batches. It holds nothing open, so it outlasts the file's map."""

    file: File
    schema: pa.Schema | None = None  # None unless there is a footer
    extents: list[Extent] = field(default_factory=list)
    dictionaries: list[Extent] = field(default_factory=list)
    footer: bytes = b""
    native: bool = False  # in this machine's byte order, and so fit to be viewed
    damage: Damage | None = None  # of the footer, or after a stream's last sound message
    # Of a stream that was walked: the schema and the dictionaries that each record batch needs.
    preludes: list[tuple[Extent, ...]] = field(default_factory=list)
    has_end: bool = True  # a stream's marker
    headers: dict[int, Header | Damage] = field(default_factory=dict)
    viewable: set[int] = field(default_factory=set)  # those that hold values as Arrow does
    checked: dict[int, Checked] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.dictionary_bytes = sum(extent.body for extent in self.dictionaries)

    def weight(self) -> int:
        """Its memory, in units of what one record batch takes."""
        return len(self.extents) + len(self.footer) // 64

    def read_headers(self, indices: Iterable[int]) -> None:
        """Add these record batches' to `headers`."""
        missing = [index for index in indices if index not in self.headers]
        spans = [header_span(self.extents[index]) for index in missing]
        for index, data in zip(missing, fetch(self.file, spans), strict=True):
            self.add_header(index, data.to_pybytes())

    def add_header(self, index: int, data: bytes) -> None:
        try:
            header = self.headers[index] = Message.framed(data).header()
        except pa.ArrowInvalid as error:
            cause = f"a record batch's header can't be read: {error}"
            offset = self.extents[index].offset
            self.headers[index] = Damage(self.file.path, cause, offset, remedy=COPY_AGAIN)
        else:
            if self.native and not header.compressed:
                self.viewable.add(index)

    def rows(self, index: int) -> int:
        """Of a record batch whose header has been read. If that is damaged, it has none."""
        header = self.headers[index]
        return header.rows if isinstance(header, Header) else 0

    @cached_property
    def starts(self) -> list[int]:
        """The rows before each record batch, and then all. It reads every header."""
        indices = range(len(self.extents))
        self.read_headers(indices)
        return [0, *accumulate(map(self.rows, indices))]

    @cached_property
    def largest(self) -> int:
        """The index of the record batch that has the most bytes."""
        return max(range(len(self.extents)), key=lambda index: self.extents[index].body)

    @property
    def footer_span(self) -> Span:
        return (self.file.size or 0) - len(self.footer), self.file.size or 0

    def are_viewable(self, indices: range) -> bool:
        """It reads these record batches' headers."""
        if len(self.viewable) == len(self.extents):
            return True
        self.read_headers(indices)
        return self.viewable.issuperset(indices)


def header_span(extent: Extent) -> Span:
    """The bytes of a message's metadata."""
    return extent.offset, extent.offset + extent.header


def fetch(file: File, spans: list[Span], gap: int = GAP_BYTES) -> Iterator[pa.Buffer]:
    """The bytes of spans that are in order. A store is asked for many at once."""
    for group in _groups(spans, gap):
        with reading(file, "its bytes", group[0][0]), file.open_random(group, gap) as stream:
            for start, stop in group:
                stream.seek(start)
                data = stream.read_buffer(stop - start)
                if len(data) != stop - start:
                    raise changed(file)
                yield data


def _groups(spans: list[Span], gap: int) -> Iterator[list[Span]]:
    group: list[Span] = []
    held = reached = 0
    for start, stop in spans:
        held += stop - (reached if 0 < start - reached <= gap else start)
        if group and held > FETCH_BYTES:
            yield group
            group, held = [], stop - start
        group.append((start, stop))
        reached = stop
    if group:
        yield group


class Layouts:
    """The layouts of the files that were read last."""

    def __init__(self) -> None:
        self._cache: FileCache[Layout] = FileCache(CACHED_EXTENTS, _CACHED_FILES)

    def of(self, file: File) -> Layout:
        return self._cache.get(file, _load, Layout.weight)

    def sound(self, file: File) -> Layout:
        """As `of`, but a damaged footer is raised."""
        layout = self.of(file)
        if layout.damage:
            raise layout.damage.again()
        return layout


def _load(file: File) -> Layout:
    """What the footer says. A stream has none, and its layout is empty."""
    size = file.size or 0
    ends = [(0, len(MAGIC)), (size - _TAIL_BYTES, size)]
    with reading(file, "its Arrow footer"), file.open_random(ends) as stream:
        if stream.read(len(MAGIC)) != MAGIC:
            return Layout(file)
        try:
            with parsing(file, "its Arrow footer"):
                footer = read_footer(stream)
                schema = pa.ipc.open_file(stream).schema
                schema.names  # noqa: B018 (a name that isn't UTF-8 fails here, and not later)
        except Damage as damage:
            return Layout(file, damage=damage.again())
    native = footer.is_little_endian == (sys.byteorder == "little")
    return Layout(file, schema, footer.batches, footer.dictionaries, footer.data, native)
