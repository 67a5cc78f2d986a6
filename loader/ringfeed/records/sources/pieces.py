"""Random access to rows that lie in mapped record batches, the *pieces*."""

import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ringfeed_readers.indexed import Indices, ViewingReader
from ringfeed_readers.reader import Source, Split

from ..._gather import CArray, Gather, Rows
from ...memory.arrow_blocks import copied, export, wire_schema

_HELD_ARRAYS = 1 << 16  # each takes some hundred bytes, whatever its rows


class Piece(NamedTuple):
    batch: pa.RecordBatch
    exported: CArray


class _Held:
    """The pieces that were opened last. It pickles as empty."""

    def __init__(self) -> None:
        self.pieces: dict[int, Piece] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, ()

    def add(self, number: int, batch: pa.RecordBatch) -> Piece:
        piece = Piece(batch, export(batch))
        with self._lock:
            if len(self.pieces) * batch.num_columns >= _HELD_ARRAYS:
                del self.pieces[next(iter(self.pieces))]
            self.pieces[number] = piece
        return piece


class PieceReader(ViewingReader):
    def __init__(self, source: Source, lengths: Sequence[int]) -> None:
        super().__init__(source)
        self._starts = np.cumsum([0, *lengths], dtype=np.int64)
        self._held = _Held()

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

    def piece(self, number: int) -> Piece:
        return self._held.pieces.get(number) or self._held.add(number, self.open_piece(number))

    def gathered(self, indices: Indices) -> pa.RecordBatch:
        """At least one row, from pieces that have one schema."""
        owners = self.owners(indices)
        counts = np.bincount(owners, minlength=len(self._starts) - 1)
        lengths = np.where(counts > 0, np.diff(self._starts), 0)
        unused_before = self._starts[1:] - np.cumsum(lengths)
        used = np.flatnonzero(counts)
        pieces, rows = [self.piece(number) for number in used.tolist()], Rows()
        rows.add_chosen(0, lengths[used].tolist(), indices - unused_before[owners])
        wire = wire_schema(pieces[0].batch.schema)
        return copied(Gather(wire.layout, [piece.exported for piece in pieces], rows), wire.schema)
