"""A reader with its schema settled: the way to read a data set in any format."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from .errors import Doubt, ReadError, ignoring_damage, skipping
from .find.paths import find_files
from .forks import cached_property
from .framing import line_at, takes_bookmarks
from .indexing import IndexedSplit, Indexer
from .io.compression import HEAD_BYTES, recognize, remedy_for
from .io.file import File
from .io.streams import read_fully
from .memory import Indices
from .places import (
    PLACE_TYPES,
    Choice,
    PartitionKeys,
    Places,
    both,
    counted,
    key_types,
    survivors,
    without_numbers,
)
from .reader import (
    MAX_RECORD_BYTES,
    SAMPLE_BYTES,
    Bookmark,
    Frame,
    FramedReader,
    IndexedReader,
    Reader,
    Source,
    Split,
    Splitting,
    has_shortcut,
    overrides,
)
from .registry import registry
from .schemas import conform, declared_types, leftover_indexes, settle

_PROBE_BYTES = 64 << 10
_SELF_CONTAINED = ("parquet", "npz")  # they tell for themselves how they are compressed
_TEXT_FORMATS = ("csv", "json", "jsonl")

_Chunk = TypeVar("_Chunk")


@dataclass(frozen=True)
class Scan:
    """Files, their reader, and the one schema that every batch of theirs is given."""

    format: str
    reader: Reader
    options: Mapping[str, Any]  # the format's own
    schema: pa.Schema | None  # None until a pipe's first chunk has come
    keys: PartitionKeys | None = None  # of Hive partitions
    stored: pa.Schema | None = None  # with keys: `schema`, less the columns that files don't give
    placed: tuple[str, ...] = ()  # the columns that tell where a row is
    asked: Source | None = None  # for a pipe with `placed` columns, what is to settle its schema
    choice: Choice | None = None
    expansion: float = 1  # the bytes of rows for each byte of a split's size, where it was sampled

    @property
    def source(self) -> Source:
        return self.reader.source

    @property
    def reader_class(self) -> type[Reader]:
        """The class of the format's own reader."""
        return type(self.reader.reader if isinstance(self.reader, _Renumbered) else self.reader)

    @property
    def leftover_indexes(self) -> list[str]:
        return [] if self.schema is None else leftover_indexes(self.schema)

    @cached_property
    def _unplaced_schema(self) -> pa.Schema | None:
        return self._schema_without(self.placed)

    @cached_property
    def _delivered_schema(self) -> pa.Schema | None:
        return self._schema_without(self.source.unread)

    def _schema_without(self, names: Collection[str]) -> pa.Schema | None:
        if self.schema is None or not names:
            return self.schema
        fields = [field for field in self.schema if field.name not in names]
        return pa.schema(fields, self.schema.metadata)

    @property
    def _reader_schema(self) -> pa.Schema | None:
        return self.stored if self.keys else self._unplaced_schema

    @property
    def _needs_places(self) -> bool:
        return bool(self.placed) or self.choice is not None

    def with_splitting(self, splitting: Splitting) -> "Scan":
        """The same files, whose reader lists and cuts its splits under other choices."""
        if splitting == self.source.splitting:
            return self
        return self._with_source(replace(self.source, splitting=splitting))

    def with_used(self, used: frozenset[str]) -> "Scan":
        return self._with_source(replace(self.source, used=used))

    def leaving_unread(self, names: Iterable[str]) -> "Scan":
        """The same chunks, whose batches lack these columns."""
        return self._with_source(replace(self.source, unread=frozenset(names)))

    def with_choice(self, choice: Choice) -> "Scan":
        """The same files, of whose rows only those that the choice keeps are read."""
        return replace(self.telling_places(), choice=both(self.choice, choice))

    def telling_places(self) -> "Scan":
        """The same rows, from a reader that a choice can be applied to."""
        is_indexed = isinstance(self.reader, IndexedReader)
        if is_indexed or overrides(self.reader, "record_starts") or self.source.numbers_rows:
            return self
        if self.reader.can_number_rows:
            return self._with_source(replace(self.source, numbers_rows=True))
        return replace(self, reader=_Renumbered(self.reader))

    def with_places(self) -> "Scan":
        """The same rows and chunks, with the columns that tell where each row is."""
        scan = self.telling_places()
        if scan.schema is None or isinstance(scan.reader, _Renumbered):
            raise ValueError("This reader can't tell where the rows of its own chunks are.")
        added = [field for field in pa.schema(PLACE_TYPES) if field.name not in self.placed]
        schema = pa.schema([*scan.schema, *added], scan.schema.metadata)
        return replace(scan, schema=schema, placed=(*self.placed, *(f.name for f in added)))

    def line_at(self, path: str, offset: int) -> int | None:
        """The line at a row's place, if the files have lines and reading up to it is quick."""
        file = next((file for file in self.source.files if file.path == path), None)
        return line_at(file, offset) if file and self.format in _TEXT_FORMATS else None

    def with_types(self, types: Mapping[str, pa.DataType]) -> "Scan":
        """The same rows of a text format, as if these columns' types had been declared."""
        schema, stored = (
            one and pa.schema([f.with_type(types.get(f.name, f.type)) for f in one], one.metadata)
            for one in (self.schema, self.stored)
        )
        scan = self._with_source(replace(self.source, types={**self.source.types, **types}))
        return replace(scan, schema=schema, stored=stored)

    def without_places(self) -> "Scan":
        """All the rows, and only what the files and their folders hold."""
        scan = self._with_source(replace(self.source, numbers_rows=False))
        return replace(scan, schema=self._unplaced_schema, placed=(), choice=None)

    def splits(self) -> list[Split]:
        splits = self.reader.splits()
        if self._needs_places:
            splits = [replace(split, mapped=False, viewable=False) for split in splits]
        if chunk_bytes := self.source.splitting.indexed_bytes:  # as a loaded state may ask
            return Indexer(self.reader, self.chunks, splits, chunk_bytes).run()
        return splits

    @cached_property
    def indexed(self) -> dict[int, list[Split]]:
        """The splits that were indexed for a shuffle, by their chunks' size. Loaders share them."""
        return {}

    def count(self, split: Split) -> list[int] | None:
        """The rows in each of a split's chunks, if metadata tells."""
        if self.choice is not None:
            return None
        return split.count() if isinstance(split, IndexedSplit) else self.reader.count(split)

    def chunks(
        self, split: Split, first: int = 0, bookmark: Bookmark = ()
    ) -> Iterator[pa.RecordBatch | Frame]:
        """The chunks of a split that isn't divisible, each to be given to `decode`.

        The `bookmark` of the frame before number `first` spares reading up to it.
        """
        reader, schema = self.reader, self._reader_schema
        if bookmark and takes_bookmarks(split) and has_shortcut(reader, "chunks_after"):
            assert isinstance(reader, FramedReader)
            return _as_listed(split.file, partial(reader.chunks_after, split, schema, bookmark))
        return _as_listed(split.file, partial(reader.chunks, split, schema, first))

    def decode(self, chunk: pa.RecordBatch | Frame, split: Split) -> pa.RecordBatch:
        """A chunk's rows, in the settled schema."""
        if self._needs_places or self.source.numbers_rows:
            return self._decode_with_places(chunk, split.file)
        if isinstance(chunk, Frame):
            assert isinstance(self.reader, FramedReader)
            chunk = self.reader.decode(chunk, self._reader_schema)
        return self._settled(chunk, split.file, None)

    def read(self, split: Split) -> Iterator[pa.RecordBatch]:
        """All the rows of any split, in the settled schema."""
        reader = self.reader
        if self._needs_places and isinstance(reader, IndexedReader):
            return self.take(np.arange(split.start, split.stop))
        if isinstance(split, IndexedSplit):
            chunks = _as_listed(split.file, partial(split.chunks, reader, self._reader_schema))
        elif self._needs_places and overrides(reader, "record_starts"):
            chunks = self.chunks(split)
        else:
            chunks = _as_listed(split.file, partial(reader.read, split, self._reader_schema))
        return (self.decode(chunk, split) for chunk in chunks)

    def take(self, indices: Indices) -> Iterator[pa.RecordBatch]:
        """Any rows of an indexed reader, in the settled schema."""
        file = self.source.files[0]
        return _as_listed(file, lambda: [self._taken(file, indices)])

    def infer(self, chunk: pa.RecordBatch | Frame) -> pa.Schema:
        """A pipe's schema, from its first chunk."""
        if isinstance(chunk, Frame):
            assert isinstance(self.reader, FramedReader)
            with skipping(self.source.skip_errors):  # damage is counted when it is decoded
                return self._settle(self.reader.infer([chunk]))
            return self._settle(self.reader.infer([]))
        return self._settle((without_numbers(chunk)[0] if self.placed else chunk).schema)

    def _settle(self, schema: pa.Schema) -> pa.Schema:
        schema = settle(schema, self.source)
        return _with_columns(schema, PLACE_TYPES, self.asked) if self.asked else schema

    def _with_source(self, source: Source) -> "Scan":
        reader = copy(self.reader)
        reader.source = source
        return replace(self, reader=reader)

    def _decode_with_places(self, chunk: pa.RecordBatch | Frame, file: File) -> pa.RecordBatch:
        if isinstance(chunk, Frame):
            assert isinstance(self.reader, FramedReader)
            batch, offsets = _decode_with_offsets(self.reader, chunk, self._reader_schema)
        else:
            batch, offsets = without_numbers(chunk)
        places = Places.within(file.path, offsets)
        if self.choice is not None:
            mask = self.choice.keeps(places)
            batch, places = self.choice.kept(batch, mask), places.only(mask)
        return self._settled(batch, file, places)

    def _taken(self, file: File, indices: Indices) -> pa.RecordBatch:
        reader, places = self.reader, None
        assert isinstance(reader, IndexedReader)
        if self.choice is not None:
            indices = indices[self.choice.keeps(reader.row_places(indices))]
        batch = reader.take(indices)
        if self.placed:
            kept = survivors(len(batch), len(indices), lambda a, b: len(reader.take(indices[a:b])))
            places = reader.row_places(indices[kept])
        return self._settled(batch, file, places)

    def _settled(self, batch: pa.RecordBatch, file: File, places: Places | None) -> pa.RecordBatch:
        if self.keys:
            batch = self.keys.add_to(batch, file)
        for name in self.placed:
            assert places is not None
            batch = batch.append_column(name, places.column(name))
        return conform(batch, self._delivered_schema, file, self.source)


class _Renumbered(Reader):
    """Numbers the rows of a reader that can't do so, by counting from each file's start."""

    can_number_rows = True

    def __init__(self, reader: Reader) -> None:
        super().__init__(replace(reader.source, numbers_rows=True))
        self.reader = reader
        by_file = groupby(reader.splits(), lambda split: split.file)
        self._files = [list(splits) for _, splits in by_file]

    def schema(self) -> pa.Schema:
        return self.reader.schema()

    def splits(self) -> list[Split]:
        return [
            Split(splits[0].file, number, number + 1, sum(split.size for split in splits))
            for number, splits in enumerate(self._files)
        ]

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        parts = (self.reader.read(own, schema) for own in self._files[split.start])
        return counted(batch for batches in parts for batch in batches)

    def open_bytes(self, *, fetching: bool) -> int:
        return self.reader.open_bytes(fetching=fetching)


def _decode_with_offsets(
    reader: FramedReader, frame: Frame, schema: pa.Schema
) -> tuple[pa.RecordBatch, Indices]:
    """Decode a frame, and find the offset in its file of the record that gave each row."""
    starts = reader.record_starts(frame)
    bounds = np.append(starts, len(frame.data))

    def count_rows(start: int, stop: int) -> int:
        data = frame.data[bounds[start] : bounds[stop]]
        records = replace(frame, offset=frame.offset + int(bounds[start]), data=data)
        return len(reader.decode(records, schema))

    batch = reader.decode(frame, schema)
    return batch, frame.offset + starts[survivors(len(batch), len(starts), count_rows)]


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
    found_format, files = find_files(
        paths,
        format,
        compression=compression,
        filesystem=filesystem,
        creation_timeout=file_creation_timeout,
        cache_dir=cache_dir,
        cache_bytes=cache_bytes,
    )
    source = source_for(files, columns, schema, skip_errors, max_record_bytes, sample_bytes)
    if compression == "infer" and found_format not in _SELF_CONTAINED:
        sample = source.sample_files()
        for file in sample[:1] + [file for file in sample[1:] if not file.is_remote]:
            _refuse_if_compressed(file, found_format)
    if format is None:
        found_format = format_by_content(found_format, source, options)
    return scan_source(found_format, source, options)


def format_by_content(format: str, source: Source, options: Mapping[str, Any]) -> str:
    """The name `.json` is given to JSON Lines and to documents alike."""
    if format == "jsonl":
        from .formats.json import holds_documents

        if "field" in options or holds_documents(source, options.get("encoding", "utf-8")):
            return "json"
    return format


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
        types={} if schema is None else declared_types(schema),
        skip_errors=skip_errors,
        max_record_bytes=max_record_bytes,
        sample_bytes=sample_bytes,
    )


def _refuse_if_compressed(file: File, format: str) -> None:
    """A plain name on compressed bytes could pass for rows, in a format that takes any bytes."""
    codec = None
    if file.is_seekable:  # and a damaged file says so when its turn comes
        with ignoring_damage(), closing(file.open(0, HEAD_BYTES)) as stream:
            head = bytearray(HEAD_BYTES)
            count = read_fully(stream, head)
            codec = recognize(bytes(head[:count]))
    if codec and (codec != "zip" or format in _TEXT_FORMATS):  # a user's format may read a zip
        cause = f"is compressed with {codec}, though its name doesn't say so"
        remedy = f"{remedy_for(codec)} To read its bytes as they are, pass compression=None."
        raise ReadError(file.path, cause, remedy=remedy)


def scan_source(format: str, source: Source, options: Mapping[str, Any]) -> Scan:
    """Make the reader and settle the schema, for files that are already found.

    The reader is asked only for what the files store. Hive keys and places are appended.
    """
    keys = key_types(source.files) if source.sample_files() else {}
    added = keys | {name: PLACE_TYPES[name] for name in source.columns or () if name in PLACE_TYPES}
    if not added:
        return _scan(format, source, options)
    own = set(added)
    if own & {*(source.columns or ()), *source.types}:
        own -= _stored_names(format, source, options)
    columns = source.columns and tuple(name for name in source.columns if name not in own)
    named = {name: type for name, type in source.types.items() if name not in own}
    scan = _scan(format, replace(source, columns=columns, types=named), options)
    if placed := tuple(name for name in PLACE_TYPES if name in own):
        scan = replace(scan.telling_places(), placed=placed)
    if scan.schema is None:
        return replace(scan, asked=source)
    schema = _with_columns(scan.schema, added, source)
    if not keys:
        return replace(scan, schema=schema)
    return replace(
        scan, schema=schema, keys=PartitionKeys(source.files, schema), stored=scan.schema
    )


def scan_of(format: str, reader: IndexedReader) -> Scan:
    """A scan of rows that are in no file. The reader's source names the columns and types."""
    source, stored = reader.source, reader.schema()
    asked = [name for name in source.columns or () if name not in stored.names]
    placed = {name: PLACE_TYPES[name] for name in asked if name in PLACE_TYPES}
    return Scan(format, reader, {}, _with_columns(stored, placed, source), placed=tuple(placed))


def _with_columns(schema: pa.Schema, added: Mapping[str, pa.DataType], source: Source) -> pa.Schema:
    fields = [pa.field(name, type) for name, type in added.items() if name not in schema.names]
    return settle(pa.schema([*schema, *fields], schema.metadata), source)


def _stored_names(format: str, source: Source, options: Mapping[str, Any]) -> set[str]:
    """The columns that the first file stores. No key or place is added under such a name."""
    if first := tuple(source.sample_files()[:1]):
        probe = replace(source, files=first, columns=None, types={}, sample_bytes=_PROBE_BYTES)
        with ignoring_damage(), suppress(Doubt):  # both are met again, if they matter
            return set(registry.create(format, probe, **options).schema().names)
    return set()


def _scan(format: str, source: Source, options: Mapping[str, Any]) -> Scan:
    reader = registry.create(format, source, **options)
    if any(file.is_pipe for file in source.files) and not source.sample_files():
        return Scan(format, reader, options, None)
    with skipping(source.skip_errors) as skipped:  # damage is counted when its turn comes
        return Scan(format, reader, options, settle(reader.schema(), reader.source))
    raise skipped[-1]
