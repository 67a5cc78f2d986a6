"""Sources that are no format: a table, a Dataset, the rows of mapped files, and a `take`.

Most read *pieces*: record batches that view mapped memory, and from which any rows can be gathered.
"""

import hashlib
import os
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from ringfeed_readers.errors import ReadError, damaged, skipping
from ringfeed_readers.forks import cached_property
from ringfeed_readers.io.file import File
from ringfeed_readers.memory import BoundedCache, Indices, Mask, int64_array, map_file
from ringfeed_readers.places import Choice, Places, both
from ringfeed_readers.reader import IndexedReader, Reader, Split, overrides
from ringfeed_readers.reader import Source as ReaderSource
from ringfeed_readers.scan import Scan

from .._gather import CArray, Gather, Rows
from ..job import Job
from ..order.rules import digest
from ..runtime.blocks import copied, export, joined, plan_copy, wire_schema
from ..runtime.functions import generators_kept
from ..runtime.pickling import MemoryFile
from ..source import Source, source_of
from .split import GatheringChoice

_HELD_ARRAYS = 1 << 16  # each takes some hundred bytes, whatever its rows
_PIECE_BYTES = 32 << 20
_SAMPLE_ROWS = 64
_INDEX_SCHEMA = pa.schema({"index": pa.int64()})
_TABLE_LIBRARIES = {"pandas", "polars", "pyarrow"}
_MOST_RECORDS = 1 << 31  # in a chunk

_Chunk: TypeAlias = Callable[[Scan], list[pa.RecordBatch]]  # decodes one, as often as it is called


class _Piece(NamedTuple):
    batch: pa.RecordBatch
    exported: CArray


class PieceReader(IndexedReader):
    """Gives runs of rows as views of its pieces, and single rows by a gather."""

    views_runs = True

    def __init__(self, source: ReaderSource, lengths: Sequence[int]) -> None:
        super().__init__(source)
        self._starts = np.cumsum([0, *lengths], dtype=np.int64)
        self._held = BoundedCache[_Piece](max_weight=_HELD_ARRAYS)

    @abstractmethod
    def open_piece(self, number: int) -> pa.RecordBatch: ...

    def __len__(self) -> int:
        return int(self._starts[-1])

    def splits(self) -> list[Split]:
        return [
            Split(split.file, 0, split.stop, split.size, divisible=True, mapped=True)
            for split in super().splits()
        ]

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        first, last = self.owners(np.array([split.start, split.stop - 1])).tolist()
        for number in range(first, last + 1):
            start = int(self._starts[number])
            yield self.piece(number).batch[max(split.start - start, 0) : split.stop - start]

    def take(self, indices: Indices) -> pa.RecordBatch:
        return self.gathered(indices) if len(indices) else self.piece(0).batch[:0]

    def owners(self, indices: Indices) -> Indices:
        """The number of each row's piece."""
        return np.searchsorted(self._starts, indices, side="right") - 1

    def piece(self, number: int) -> _Piece:
        if (piece := self._held.get(number)) is None:
            batch = self.open_piece(number)
            self._held.put(number, piece := _Piece(batch, export(batch)), batch.num_columns)
        return piece

    def gathered(self, indices: Indices) -> pa.RecordBatch:
        """Copy one or more rows out of their pieces, which must all have one schema."""
        owners = self.owners(indices)
        counts = np.bincount(owners, minlength=len(self._starts) - 1)
        lengths = np.where(counts > 0, np.diff(self._starts), 0)
        unused_before = self._starts[1:] - np.cumsum(lengths)
        used = np.flatnonzero(counts)
        # Each process opens them in an order of its own, so that workers share a cache's checks.
        process, numbers = os.getpid(), used.tolist()
        opened = {n: self.piece(n) for n in sorted(numbers, key=lambda n: hash((process, n)))}
        pieces, rows = [opened[number] for number in numbers], Rows()
        rows.add_chosen(0, lengths[used].tolist(), indices - unused_before[owners])
        wire = wire_schema(pieces[0].batch.schema)
        return copied(Gather(wire.layout, [piece.exported for piece in pieces], rows), wire.schema)


class TableReader(PieceReader):
    """A table or frame. Its rows are copied once, into memory that all workers map."""

    def __init__(self, stream: pa.RecordBatchReader, source: ReaderSource) -> None:
        self._memory, self._schema = MemoryFile(), stream.schema
        names = self._schema.names
        wanted = [i for i, name in enumerate(names) if name in (source.columns or names)]
        self._stored = pa.schema([self._schema[i] for i in wanted], self._schema.metadata)
        lengths, size = [], 0
        with self._memory.writer() as file, pa.ipc.new_stream(file, self._stored) as writer:
            for batch in _pieces((batch.select(wanted) for batch in stream), self._stored):
                writer.write_batch(batch)
                lengths.append(len(batch))
                size += batch.get_total_buffer_size()
        super().__init__(replace(source, files=(File("a table", max(size, 1)),)), lengths)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "batches"}

    def schema(self) -> pa.Schema:
        return self._schema

    def open_piece(self, number: int) -> pa.RecordBatch:
        return self.batches[number]

    def row_places(self, indices: Indices) -> Places:
        return Places.within(None, indices)

    def identity(self) -> str:
        """As a state knows files by their names and sizes, it knows a table by a few rows."""
        count = min(len(self), _SAMPLE_ROWS)
        sample = self.take(np.arange(count) * len(self) // max(count, 1))
        texts = (column.to_string(window=count, container_window=8) for column in sample.columns)
        digest = hashlib.sha256(" ".join(texts).encode()).hexdigest()[:16]
        return f"a table of {len(self)} rows, {digest}"

    @cached_property
    def batches(self) -> list[pa.RecordBatch]:
        return list(pa.ipc.open_stream(pa.py_buffer(map_file(self._memory.descriptor))))


def _pieces(batches: Iterator[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Copy a table's rows into compact pieces of about one size, however the table was cut."""
    pending: list[pa.RecordBatch] = []
    held, wire = 0, wire_schema(schema)
    for batch in filter(len, batches):
        weight = plan_copy([batch], wire).weight
        step = max(1, len(batch) * _PIECE_BYTES // max(weight, 1))
        for start in range(0, len(batch), step):
            pending.append(batch[start : start + step])
            held += weight * len(pending[-1]) // len(batch)
            if 2 * held >= _PIECE_BYTES:
                yield joined(pending, schema)
                pending, held = [], 0
    yield joined(pending, schema)


def with_random_access(source: Source) -> Source:
    """Make an indexed source of files that are usually read in runs: plain Arrow, or npy."""
    if source.traits.is_indexed:
        return source
    plain = source.scan.without_places()
    if not overrides(plain.reader, "piece_rows"):
        raise no_random_access(f"this {plain.format} data can be read only in runs")
    lengths: list[list[int]] = []
    for file in plain.source.files:
        if file.is_remote:
            raise no_random_access(f"each row of {file.path} would take a request")
        if not file.size and not file.is_pipe:
            lengths.append([])
        elif not file.is_seekable or (rows := plain.reader.piece_rows(file)) is None:
            raise no_random_access(f"{file.path} is compressed, piped or in Fortran order")
        else:
            lengths.append(rows)
    reader = _MappedFiles(plain, lengths, source.size)
    scan = replace(source.scan, reader=reader, keys=None, stored=None)
    return source_of(scan, **source.settings())


def no_random_access(reason: str) -> ValueError:
    return ValueError(
        f"Drawing rows by weights=, balance= or a global shuffle needs random access, but {reason}."
        ' Put .cache("some/folder") after the last step.'
    )


class _MappedFiles(PieceReader):
    """Rows are copied out as they are stored, and only then checked and cast."""

    def __init__(self, scan: Scan, lengths: list[list[int]], size: int) -> None:
        super().__init__(scan.source, [rows for own in lengths for rows in own])
        self._scan, self._format, self._size = scan, scan.reader, size
        self._first_pieces = np.cumsum([0, *map(len, lengths)])  # of each file

    def schema(self) -> pa.Schema:
        return self._scan.schema

    def row_bytes(self) -> int:
        return self._size // max(len(self), 1)

    def splits(self) -> list[Split]:
        return IndexedReader.splits(self)

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        return IndexedReader.read(self, split, schema)

    def open_piece(self, number: int) -> pa.RecordBatch:
        file = int(self._file_numbers(np.array(number)))
        place = number - int(self._first_pieces[file])
        return self._format.mapped_piece(self.source.files[file], place)

    def row_places(self, indices: Indices) -> Places:
        files = self._file_numbers(self.owners(indices))
        used, owners = np.unique(files, return_inverse=True)
        paths = [self.source.files[number].path for number in used.tolist()]
        return Places(paths, owners, indices - self._starts[self._first_pieces[files]])

    def take(self, indices: Indices) -> pa.RecordBatch:
        with skipping(True) as damage:
            batch = self._in_order(indices)
        if not damage:
            return batch
        if len(indices) == 1:  # only now is it known which file is at fault
            damaged(damage[0])
            return joined([], self.schema())
        halves = np.array_split(indices, 2)
        return joined([self.take(half) for half in halves], self.schema())

    def _file_numbers(self, pieces: Indices) -> Indices:
        return np.searchsorted(self._first_pieces, pieces, side="right") - 1

    def _in_order(self, indices: Indices) -> pa.RecordBatch:
        groups = list(self._groups(indices))
        parts = [self._finished(file, indices[rows]) for file, rows in groups]
        if len(parts) < 2 or sum(map(len, parts)) < len(indices):
            return parts[0] if parts else joined([], self.schema())
        order, wire = Rows(), wire_schema(self.schema())
        places = np.argsort(np.concatenate([rows for _, rows in groups]))
        order.add_chosen(0, list(map(len, parts)), places)
        return copied(Gather(wire.layout, list(map(export, parts)), order), wire.schema)

    def _groups(self, indices: Indices) -> Iterator[tuple[File, Indices]]:
        """Group rows by their files' schema and Hive keys. Each group names one of its files."""
        owners = self.owners(indices)
        _, firsts, files = np.unique(
            self._file_numbers(owners), return_index=True, return_inverse=True
        )
        known: dict[object, tuple[int, File]] = {}
        groups = []
        for piece in owners[firsts].tolist():
            file = self.source.files[int(self._file_numbers(np.array(piece)))]
            file.check_version()
            kind = wire_schema(self.piece(piece).batch.schema).key, file.keys
            groups.append(known.setdefault(kind, (len(known), file))[0])
        of_rows = np.array(groups, np.int64)[files]
        return ((file, np.flatnonzero(of_rows == number)) for number, file in known.values())

    def _finished(self, file: File, indices: Indices) -> pa.RecordBatch:
        try:
            stored = self.gathered(indices)
        except ValueError as error:
            raise ReadError(file.path, f"a row can't be read: {error}") from error
        rows = self._format.checked_rows(file, stored, self._scan.stored or self._scan.schema)
        return self._scan.decode(rows, Split.whole(file))


class DatasetIndices(IndexedReader):
    """A map-style Dataset. Its rows are its indices, and the batch builder fetches the samples."""

    def __init__(self, dataset: Any) -> None:
        name, self._length = f"the Dataset {type(dataset).__name__}", len(dataset)
        super().__init__(ReaderSource((File(name, 8 * self._length),)))
        subsets = [crc32(_as_bytes(indices)) for indices in _subset_indices(dataset)]
        self.chosen = digest(subsets) if subsets else None  # which samples its `Subset`s have

    def schema(self) -> pa.Schema:
        return _INDEX_SCHEMA

    def __len__(self) -> int:
        return self._length

    def take(self, indices: Indices) -> pa.RecordBatch:
        return pa.record_batch([int64_array(indices)], _INDEX_SCHEMA)

    def identity(self) -> str:
        return f"a Dataset of {self._length} samples"


def scan_of_dataset(dataset: Any) -> Scan:
    kind = type(dataset)
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    is_table = bool(libraries & _TABLE_LIBRARIES) and hasattr(kind, "columns")
    is_indexed = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    if is_table or not is_indexed or isinstance(dataset, str | bytes | bytearray | Mapping):
        raise TypeError(
            "Expected what ringfeed.read() gives, or a Dataset with __len__ and __getitem__, "
            f"not {kind.__name__}."
        )
    return Scan("dataset", DatasetIndices(dataset), {}, _INDEX_SCHEMA)


def _as_bytes(indices: Any) -> bytes:
    """A `Subset` takes a list, an array or a tensor, and keys of any kind that its Dataset does."""
    if isinstance(indices, range):
        return repr(indices).encode()
    try:
        values = np.asarray(indices.tolist() if hasattr(indices, "tolist") else indices)
    except ValueError:  # lists of several lengths
        return b""
    return b"" if values.dtype.hasobject else values.tobytes()


def _subset_indices(dataset: Any) -> Iterator[Any]:
    from torch.utils.data import ConcatDataset, Subset

    if isinstance(dataset, Subset):
        yield dataset.indices
        yield from _subset_indices(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        yield from (indices for one in dataset.datasets for indices in _subset_indices(one))


@dataclass(frozen=True, kw_only=True)
class TakenSource(Source):
    """The first rows of a source, after its steps.

    It reads that source's chunks as an unshuffled first epoch does, whatever comes after it. So the
    steps always give the same rows, and the chunk in which they reach the number is found once.
    """

    taken: "_TakenReader"

    @classmethod
    def of(cls, source: Source, schema: pa.Schema, rows: int) -> Source:
        """The first rows of a source whose steps give this schema. Finding them reads it."""
        reader = _TakenReader(source, schema, rows)
        scan = Scan(source.scan.format, reader, source.scan.options, schema)
        source = replace(source, steps=(), row_sizes=None, narrowed_by=tuple(source.step_names))
        return cls(scan=scan, splits=scan.splits(), taken=reader, **source.settings())

    def listed_rows(self) -> int | None:
        return self.taken.rows if self.keeps_rows and self.taken.later is None else None

    def only(self, choice: Choice, *, keeps_few: bool) -> Source:
        taken, inner = self.taken, self.taken.inner
        if isinstance(inner, TakenSource):
            raise ValueError("split can't follow two takes. Pass by=, or split before them.")
        inner = inner.with_scan(inner.scan.telling_places())
        reader = _TakenReader(inner, taken.schema(), taken.wanted, both(taken.later, choice))
        return replace(self, taken=reader).with_scan(replace(self.scan, reader=reader))


class _TakenReader(Reader):
    def __init__(
        self, inner: Source, schema: pa.Schema, rows: int, later: Choice | None = None
    ) -> None:
        """With a `later` choice, it gives only the rows that come of the records that one keeps."""
        super().__init__(replace(inner.scan.source, columns=None, types={}, numbers_rows=False))
        self.inner, self.wanted, self.later = inner, rows, later
        self._schema, self._job = schema, Job.in_file_order(inner)
        self._sizes: list[int] = []  # of each split that has any of the rows
        self._last_chunk, self._last_rows = -1, 0  # of the last one, unless it is taken whole
        with generators_kept():
            self.rows = rows - self._find_end()

    def schema(self) -> pa.Schema:
        return self._schema

    def splits(self) -> list[Split]:
        table = self._job.table
        return [Split(table[n].file, n, n + 1, size) for n, size in enumerate(self._sizes)]

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        is_last = split.stop == len(self._sizes)
        for number, chunk in enumerate(self._chunks(split.start)):
            made = partial(self._made, chunk, split.start, number)
            if is_last and number == self._last_chunk:
                yield from self._last(made)
                return
            yield made(self.later)

    def _find_end(self) -> int:
        """Find the chunk in which the rows reach their number, and return how many are missing."""
        table, left = self._job.table, self.wanted
        for index in range(len(table)):
            if not left:
                break
            counts = self.inner.count(table[index])
            if counts is not None and sum(counts) < left:
                self._sizes.append(table[index].size)
                left -= sum(counts)
                continue
            self._sizes.append(1)
            with skipping(self.source.skip_errors):  # damage is counted in each pass
                for number, chunk in enumerate(self._chunks(index)):
                    batch = self._made(chunk, index, number, None)
                    rows = min(left, len(batch))
                    self._sizes[-1] += batch.get_total_buffer_size() * rows // max(len(batch), 1)
                    left -= rows
                    if not left:
                        self._last_chunk, self._last_rows = number, rows
                        break
        return left

    def _chunks(self, index: int) -> Iterator[_Chunk]:
        split = self._job.table[index]
        if split.divisible:
            sampling = self._job.rules.sampling(0, 0)
            yield lambda scan: list(replace(self.inner, scan=scan).read(split, sampling))
            return
        for content in self.inner.scan.chunks(split):
            yield partial(_decoded, content, split)

    def _made(
        self, chunk: _Chunk, index: int, number: int, choice: Choice | None
    ) -> pa.RecordBatch:
        scan, batches = self.inner.scan, []
        if choice is not None:
            scan = replace(scan, choice=both(scan.choice, copy(choice)))
        with skipping(self.source.skip_errors) as skipped:
            batches = [batch for batch in chunk(scan) if len(batch)]
        batch = joined([], self._schema)
        if batches:
            rows = batches[0] if len(batches) == 1 else joined(batches, batches[0].schema)
            seed, path = (
                self._job.rules.chunk_seed(0, 0, index, number),
                self._job.table.path(index),
            )
            inner = replace(self.inner, scan=scan)
            if len(rows := inner.apply_steps(rows, seed, path, skipped, chunk, shuffle=False)):
                batch = rows
        for error in skipped:
            damaged(error)
        return batch

    def _last(self, made: Callable[[Choice | None], pa.RecordBatch]) -> list[pa.RecordBatch]:
        """With a later choice, a search tells which records gave the chunk's first rows."""
        if self.later is None:
            return [made(None)[: self._last_rows]]

        def rows_of_first(records: int) -> int:
            return len(made(_RecordRange(0, records)))

        with skipping(self.source.skip_errors):
            most = 1
            while rows_of_first(most) < self._last_rows and most < _MOST_RECORDS:
                most *= 2
            whole = bisect_left(range(most), self._last_rows, most // 2, key=rows_of_first) - 1
            missing = self._last_rows - rows_of_first(whole)
        last = made(_RecordRange(whole, whole + 1, self.later))
        return [made(_RecordRange(0, whole, self.later)), last[:missing]]


def _decoded(content: object, split: Split, scan: Scan) -> list[pa.RecordBatch]:
    return [scan.decode(content, split)]


@dataclass
class _RecordRange(GatheringChoice):
    """Keeps records `start..stop` of all that it is asked about, if `also` keeps them too."""

    start: int
    stop: int
    also: Choice | None = None
    seen: int = 0

    def keeps(self, places: Places) -> Mask:
        numbers = np.arange(self.seen, self.seen + len(places.offsets))
        self.seen += len(numbers)
        mask = (numbers >= self.start) & (numbers < self.stop)
        return mask if self.also is None else mask & self.also.keeps(places)
