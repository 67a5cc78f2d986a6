"""A table or frame as a source. Its rows are copied once, into memory that all workers map."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ringfeed_readers.files import File
from ringfeed_readers.indexed import Indices
from ringfeed_readers.memory import map_file
from ringfeed_readers.places import PlacedReader, Places
from ringfeed_readers.reader import Source

from ...memory.arrow_blocks import joined, plan_copy, wire_schema
from ...memory.sharing import MemoryFile
from .pieces import PieceReader

_PIECE_BYTES = 32 << 20
_SAMPLE_ROWS = 64


class TableReader(PieceReader, PlacedReader):
    def __init__(self, stream: pa.RecordBatchReader, source: Source) -> None:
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

    def places(self, indices: Indices) -> Places:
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
    """Compact, and of about one size, however the table was cut."""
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
