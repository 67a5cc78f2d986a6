"""A reader with its schema settled: the way to read a data set in any format."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from .errors import ReadError, ignoring_damage, skipping
from .files.compression import HEAD_BYTES, recognize, remedy_for
from .files.file import File
from .files.streams import read_fully
from .framing.bookmarks import is_resumable, takes_bookmarks
from .indexed import IndexedReader, Indices
from .paths.find import find_files
from .paths.hive import Keys, key_types
from .reader import (
    MAX_RECORD_BYTES,
    SAMPLE_BYTES,
    Bookmark,
    Frame,
    FramedReader,
    Reader,
    Source,
    Split,
    Splitting,
)
from .registry import registry
from .schemas.unify import conform, settle

_PROBE_BYTES = 64 << 10

_Chunk = TypeVar("_Chunk")


@dataclass(frozen=True)
class Scan:
    """Files, their reader, and the one schema that every batch of theirs is given."""

    format: str
    reader: Reader
    options: Mapping[str, Any]  # the format's own
    schema: pa.Schema | None  # None until a pipe's first chunk has come
    keys: Keys | None = None  # of Hive partitions
    stored: pa.Schema | None = None  # with keys: `schema`, less the columns that only folders give

    @property
    def source(self) -> Source:
        return self.reader.source

    @property
    def _reader_schema(self) -> pa.Schema | None:
        return self.stored if self.keys else self.schema

    def with_splitting(self, splitting: Splitting) -> "Scan":
        """The same files, whose reader lists and cuts its splits under other choices."""
        if splitting == self.source.splitting:
            return self
        reader = copy(self.reader)
        reader.source = replace(self.source, splitting=splitting)
        return replace(self, reader=reader)

    def chunks(
        self, split: Split, first: int = 0, bookmark: Bookmark = ()
    ) -> Iterator[pa.RecordBatch | Frame]:
        """The chunks of a split that isn't divisible, each to be given to `decode`.

        The `bookmark` of the frame before number `first` spares reading up to it.
        """
        reader, schema = self.reader, self._reader_schema
        if bookmark and takes_bookmarks(split) and is_resumable(reader):
            return _as_listed(split.file, partial(reader.chunks_after, split, schema, bookmark))
        return _as_listed(split.file, partial(reader.chunks, split, schema, first))

    def decode(self, chunk: pa.RecordBatch | Frame, split: Split) -> pa.RecordBatch:
        """A chunk's rows, in the settled schema."""
        if isinstance(chunk, Frame):
            assert isinstance(self.reader, FramedReader)
            chunk = self.reader.decode(chunk, self._reader_schema)
        if self.keys:
            chunk = self.keys.add_to(chunk, split.file)
        selected = self.source.columns is not None
        return conform(chunk, self.schema, split.file, selected=selected, named=self.source.types)

    def read(self, split: Split) -> Iterator[pa.RecordBatch]:
        """All the rows of any split, in the settled schema."""
        batches = _as_listed(split.file, partial(self.reader.read, split, self._reader_schema))
        return (self.decode(batch, split) for batch in batches)

    def take(self, split: Split, indices: Indices) -> Iterator[pa.RecordBatch]:
        """Any rows of an indexed source, in place of those of one of its splits."""
        reader = self.reader
        assert isinstance(reader, IndexedReader)
        batches = _as_listed(split.file, lambda: [reader.take(indices)])
        return (self.decode(batch, split) for batch in batches)

    def infer(self, chunk: pa.RecordBatch | Frame) -> pa.Schema:
        """A pipe's schema, from its first chunk."""
        if not isinstance(chunk, Frame):
            return settle(chunk.schema, self.source)
        assert isinstance(self.reader, FramedReader)
        with skipping(self.source.skip_errors):  # the chunk's damage is counted when it is decoded
            return settle(self.reader.infer([chunk]), self.source)
        return settle(self.reader.infer([]), self.source)


def _as_listed(file: File, read: Callable[[], Iterable[_Chunk]]) -> Iterator[_Chunk]:
    """What `read` gives, each part once the file is known not to have changed while it was read.

    A change can also look like damage or like an early end, so those are checked too.
    """

    def checked(chunk: _Chunk) -> _Chunk:
        file.check_version()
        return chunk

    try:
        yield from map(checked, read())  # unlike a loop, this holds no chunk while it is suspended
    except ReadError:
        file.check_version()
        raise
    file.check_version()


def open_scan(
    paths: Any,
    format: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    schema: pa.Schema | Mapping[str, Any] | None = None,
    skip_errors: bool = False,
    compression: str | None = "infer",
    filesystem: Any = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
    file_creation_timeout: float = 0,
    max_record_bytes: int = MAX_RECORD_BYTES,
    sample_bytes: int = SAMPLE_BYTES,
    **options: Any,
) -> Scan:
    """Find the files, make their reader and settle the schema. A pipe is not opened."""
    format, files = find_files(
        paths,
        format,
        compression=compression,
        filesystem=filesystem,
        creation_timeout=file_creation_timeout,
        cache_dir=cache_dir,
        cache_bytes=cache_bytes,
    )
    source = source_for(files, columns, schema, skip_errors, max_record_bytes, sample_bytes)
    if compression == "infer" and format != "parquet":
        sample = source.sample_files()
        for file in sample[:1] + [file for file in sample[1:] if not file.is_remote]:
            _refuse_if_compressed(file)
    return scan_source(format, source, options)


def source_for(
    files: Iterable[File],
    columns: Sequence[str] | None = None,
    schema: pa.Schema | Mapping[str, Any] | None = None,
    skip_errors: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    sample_bytes: int = SAMPLE_BYTES,
) -> Source:
    """A `Source`, from arguments as users give them.

    >>> source_for([], ["x"], {"x": "int8"}).types
    {'x': DataType(int8)}
    """
    return Source(
        files=tuple(files),
        columns=None if columns is None else tuple(columns),
        types={} if schema is None else {field.name: field.type for field in pa.schema(schema)},
        skip_errors=skip_errors,
        max_record_bytes=max_record_bytes,
        sample_bytes=sample_bytes,
    )


def _refuse_if_compressed(file: File) -> None:
    """A plain name on compressed bytes could pass for rows, in a format that takes any bytes."""
    codec = None
    if file.is_seekable:  # and a damaged file says so when its turn comes
        with ignoring_damage(), closing(file.open(0, HEAD_BYTES)) as stream:
            head = bytearray(HEAD_BYTES)
            count = read_fully(stream, head)
            codec = recognize(bytes(head[:count]))
    if codec:
        cause = f"is compressed with {codec}, though its name doesn't say so"
        remedy = f"{remedy_for(codec)} To read its bytes as they are, pass compression=None."
        raise ReadError(file.path, cause, remedy=remedy)


def scan_source(format: str, source: Source, options: Mapping[str, Any]) -> Scan:
    """As `open_scan`, for files that are already found."""
    types = key_types(source.files)
    if types and source.sample_files():
        return _scan_partitions(format, source, options, types)
    return _scan(format, source, options)


def _scan_partitions(
    format: str, source: Source, options: Mapping[str, Any], types: Mapping[str, pa.DataType]
) -> Scan:
    """The reader is asked only for what the files store, and the keys go after that."""
    own = set(types)
    if own & {*(source.columns or ()), *source.types}:
        first = tuple(source.sample_files()[:1])
        probe = replace(source, files=first, columns=None, types={}, sample_bytes=_PROBE_BYTES)
        with ignoring_damage():  # it is met again below
            own -= set(registry.create(format, probe, **options).schema().names)
    columns = source.columns and tuple(name for name in source.columns if name not in own)
    named = {name: type for name, type in source.types.items() if name not in own}
    scan = _scan(format, replace(source, columns=columns, types=named), options)
    assert scan.schema is not None
    keys = [pa.field(name, type) for name, type in types.items() if name not in scan.schema.names]
    schema = settle(pa.schema([*scan.schema, *keys], scan.schema.metadata), source)
    return replace(scan, schema=schema, keys=Keys.parse(source.files, schema), stored=scan.schema)


def _scan(format: str, source: Source, options: Mapping[str, Any]) -> Scan:
    reader = registry.create(format, source, **options)
    if any(file.is_pipe for file in source.files) and not source.sample_files():
        return Scan(format, reader, options, None)
    with skipping(source.skip_errors) as skipped:  # damage is counted when its turn comes
        return Scan(format, reader, options, settle(reader.schema(), reader.source))
    raise skipped[-1]
