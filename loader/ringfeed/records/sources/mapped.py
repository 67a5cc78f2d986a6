"""Files that are usually read in runs, as an indexed source: uncompressed Arrow, and npy."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import ReadError, damaged, skipping
from ringfeed_readers.files import File
from ringfeed_readers.indexed import IndexedReader, Indices
from ringfeed_readers.mappable import MappableReader
from ringfeed_readers.places import PlacedReader, Places
from ringfeed_readers.reader import Split
from ringfeed_readers.scan import Scan

from ..._gather import Gather, Rows
from ...job import Feed
from ...memory.arrow_blocks import copied, export, joined, wire_schema
from .pieces import PieceReader


def with_random_access(feed: Feed) -> Feed:
    if isinstance(feed.reader, IndexedReader):
        return feed
    plain = feed.scan.without_places()
    if not isinstance(plain.reader, MappableReader):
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
    reader = _MappedFiles(plain, lengths, feed.size)
    return feed.reading(replace(feed.scan, reader=reader, keys=None, stored=None))


def no_random_access(reason: str) -> ValueError:
    return ValueError(
        f'shuffle="global" needs random access, but {reason}. Put .cache("some/folder") after '
        "the last step, or pass shuffle=True."
    )


class _MappedFiles(PieceReader, PlacedReader):
    """Rows are copied out as they are stored, and only then checked and cast."""

    def __init__(self, scan: Scan, lengths: list[list[int]], size: int) -> None:
        super().__init__(scan.source, [rows for own in lengths for rows in own])
        assert isinstance(scan.reader, MappableReader)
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
        return self._format.piece(self.source.files[file], number - int(self._first_pieces[file]))

    def places(self, indices: Indices) -> Places:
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
        """Rows whose files have one schema and the same keys, with one of those files."""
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
        rows = self._format.checked(file, stored, self._scan.stored or self._scan.schema)
        return self._scan.decode(rows, Split.whole(file))
