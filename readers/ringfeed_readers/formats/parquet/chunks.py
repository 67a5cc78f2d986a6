"""Cutting row groups into chunks. The footer alone decides where."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from ...errors import ReadError
from ...places import counted
from ...reader import Source
from ...schemas.unify import conform
from ..common import chunk_rows, join, reading, recut
from .decoding import DECODE_BYTES, decode
from .footer import Footer, Group
from .long_rows import without_long_rows


class Run:
    """Neighbouring row groups that are cut into chunks as one. Usually there is only one."""

    def __init__(
        self, source: Source, footer: Footer, groups: Sequence[Group], chunk_bytes: int
    ) -> None:
        self._source, self._footer, self.groups = source, footer, groups
        rows, size = sum(group.rows for group in groups), sum(group.size for group in groups)
        self.counts = chunk_rows(rows, size, chunk_bytes)
        multiple = source.splitting.row_multiple
        if multiple > 1 and rows:
            each = max(1, (self.counts[0] + multiple // 2) // multiple) * multiple
            self.counts = _steps(rows, each)
            chunk_bytes = max(chunk_bytes, size * each // rows)
        self._chunks_at_once = max(1, DECODE_BYTES // chunk_bytes)

    def chunks(self, schema: pa.Schema | None, first: int) -> Iterator[pa.RecordBatch]:
        """The chunks from number `first` on. Row groups that end before it aren't read."""
        for group in self.groups:
            if not group.consistent:
                with reading(self._footer.file, f"row group {group.index}", group.offset):
                    raise pa.ArrowInvalid("its columns disagree with its number of rows")
        counts = self.counts[first:]
        if not counts:
            return
        row = first * self.counts[0]
        chunks = self._chunks_from(row, counts, schema)
        if self._source.numbers_rows:
            earlier = self._footer.groups[: self.groups[0].index]
            chunks = counted(chunks, sum(group.rows for group in earlier) + row)
        for chunk in chunks:
            yield without_long_rows(chunk, self._source.max_record_bytes, self._place, row)
            row += len(chunk)

    def _chunks_from(
        self, row: int, counts: list[int], schema: pa.Schema | None
    ) -> Iterator[pa.RecordBatch]:
        if len(self.groups) == 1:
            yield from _without_first(self._decode(self.groups[0], self.counts), row)
            return
        groups = list(self.groups)
        while groups[0].rows <= row:
            row -= groups.pop(0).rows
        batches = (
            batch
            for group in groups
            for batch in self._decode(group, _steps(group.rows, self._step))
        )
        for parts in _gathered(_without_first(batches, row), counts):
            yield self._joined(parts, schema)

    @property
    def _step(self) -> int:
        return self.counts[0] * self._chunks_at_once

    def _decode(self, group: Group, counts: list[int]) -> Iterator[pa.RecordBatch]:
        if group.rows:
            with reading(self._footer.file, f"row group {group.index}", group.offset):
                batches = decode(self._footer, group, self._step, self._source.max_record_bytes)
                yield from recut(batches, counts)

    def _joined(self, parts: list[pa.RecordBatch], schema: pa.Schema | None) -> pa.RecordBatch:
        """Parts can differ in their INT96 columns' unit, and in their dictionaries."""
        try:
            return join(parts)
        except pa.ArrowInvalid:
            file, source, stored = self._footer.file, self._source, parts[0].schema
        settled = pa.schema(field for field in schema or stored if field.name in stored.names)
        selected = source.columns is not None
        parts = [conform(x, settled, file, selected=selected, named=source.types) for x in parts]
        try:
            return join(parts)
        except pa.ArrowInvalid as error:
            cause = f"its row groups can't be joined for a map's batch_size: {error}"
            remedy = "Pass schema= with a wider type, such as pa.string() for a dictionary."
            raise ReadError(file.path, cause, self.groups[0].offset, remedy=remedy) from error

    def _place(self, row: int) -> tuple[Footer, Group, int]:
        """Where a row of the run is: its row group, and its number there."""
        for group in self.groups:
            if row < group.rows:
                break
            row -= group.rows
        return self._footer, group, row


def _steps(rows: int, step: int) -> list[int]:
    return [min(step, rows - start) for start in range(0, rows, step)]


def _without_first(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if rows < len(batch):
            yield batch.slice(rows) if rows else batch
        rows = max(0, rows - len(batch))


def _gathered(
    batches: Iterable[pa.RecordBatch], counts: Iterable[int]
) -> Iterator[list[pa.RecordBatch]]:
    """For each of `counts`, slices that hold that many rows."""
    wanted, parts = iter(counts), []
    missing = next(wanted)
    for batch in batches:
        used = 0
        while missing and used < len(batch):
            parts.append(batch.slice(used, missing))
            used += len(parts[-1])
            missing -= len(parts[-1])
            if not missing:
                yield parts
                parts, missing = [], next(wanted, 0)
