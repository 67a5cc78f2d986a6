"""A whole cache as a source."""

import hashlib

import pyarrow as pa

from ringfeed_readers.files import File
from ringfeed_readers.files.versions import LocalVersion
from ringfeed_readers.indexed import Indices
from ringfeed_readers.memory import view_file
from ringfeed_readers.places import PlacedReader, Places
from ringfeed_readers.reader import Source

from ..sources.pieces import PieceReader
from .store import PartFile, Store, part_name


class CacheReader(PieceReader, PlacedReader):
    def __init__(self, store: Store) -> None:
        self._store, self._parts = store, store.parts()
        files = tuple(self._file(number, part) for number, part in enumerate(self._parts))
        super().__init__(Source(files), [part.rows for part in self._parts])

    def schema(self) -> pa.Schema:
        return self.piece(0).batch.schema

    def identity(self) -> str:
        """Its contents, and not its key: each host may have built its own, from its own copy."""
        digest = hashlib.sha256(repr([tuple(part) for part in self._parts]).encode())
        return f"a cache of {len(self)} rows, {digest.hexdigest()[:16]}"

    def places(self, indices: Indices) -> Places:
        return Places.within(None, indices)

    def open_piece(self, number: int) -> pa.RecordBatch:
        with self.source.files[number].open_random() as stream:
            pages = view_file(stream)
        try:
            batch = pa.ipc.open_file(pages).get_batch(0)
            batch.validate()
            if len(batch) != self._parts[number].rows:
                raise pa.ArrowInvalid("it has other rows than the manifest says")
        except (pa.ArrowException, OSError) as error:
            path = self._store.path / part_name(number)
            raise self._store.damaged(path, f"is damaged: {error}") from error
        return batch

    def _file(self, number: int, part: PartFile) -> File:
        path = self._store.path / part_name(number)
        try:
            status = path.stat()
        except FileNotFoundError:
            raise self._store.damaged(path, "is missing from its cache") from None
        if status.st_size != part.size:
            raise self._store.damaged(path, f"has {status.st_size:,} bytes, not {part.size:,}")
        return File(str(path), part.size, version=LocalVersion.of(status))
