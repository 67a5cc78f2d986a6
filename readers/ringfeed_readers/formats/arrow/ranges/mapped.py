"""A local Arrow IPC file's uncompressed record batches, read as views of its pages."""

from collections.abc import Iterable

import pyarrow as pa

from ....errors import ReadError
from ....memory import ceil_div, map_file
from ....reader import Source
from ...common import changed, reading
from ..checks import check_layout, check_values, needs_scan, selected
from ..layout import Checked, Layout, parsing
from ..limits import RowLimit

_CHECK_BYTES = 2 << 20  # values are validated in runs of this size, each when it is first read
_HELD_ARRAYS = 2048  # per file: each takes a few hundred bytes, whatever its rows
_UNCHECKED, _SOUND, _HAS_LONG_ROW = 0, 1, 2  # a run


class MappedFile:
    """The selected columns of a file. The map lasts as long as any view of it."""

    def __init__(self, layout: Layout, source: Source) -> None:
        self.layout, self.source, self._file = layout, source, layout.file
        # A store's reader sees only the rows asked for, so damage near them can't count.
        self._blames_runs = not source.splitting.same_everywhere
        self._held: dict[int, pa.RecordBatch] = {}
        with reading(self._file, "its Arrow footer"), self._file.open_random() as stream:
            pages = map_file(stream.fileno())
            options = pa.ipc.IpcReadOptions(use_threads=False)
            self._reader = pa.ipc.open_file(pa.py_buffer(pages), options=options)
        schema = self._reader.schema
        self._columns = selected(schema, source.columns)
        if self._columns is not None:
            schema = pa.schema([schema.field(index) for index in self._columns])
        self._scanned = [index for index, type in enumerate(schema.types) if needs_scan(type)]
        self._limit = RowLimit(self._file, schema, source.max_record_bytes)

    def take(self, index: int, rows: range) -> Iterable[pa.RecordBatch]:
        """Some rows of a record batch, as one slice unless a row is too long."""
        batch = self._held.get(index)
        if batch is None:
            batch = self._load(index)
        part = batch if len(rows) == len(batch) else batch.slice(rows.start, len(rows))
        checked = self.layout.checked[index]
        if checked.is_sound:
            return (part,)
        first, stop = rows.start // checked.step, ceil_div(rows.stop, checked.step)
        if checked.runs.count(_SOUND, first, stop) == stop - first:
            return [part]
        try:
            self._check_runs(index, batch, first, stop)
        except ReadError:
            if self._blames_runs:
                raise
            self._check_values(index, part)
        checked.is_sound = checked.runs.count(_SOUND) == len(checked.runs)
        if not self._must_measure(index):
            return [part]
        return self._limit.kept(part, self.layout.extents[index].offset)

    def size_of(self, index: int) -> int:
        """The bytes of one record batch's selected columns."""
        with reading(self._file, f"record batch {index}", self.layout.extents[index].offset):
            size: int = self._reader.get_batch(index).select(self._columns).get_total_buffer_size()
        return size

    def _load(self, index: int) -> pa.RecordBatch:
        extent, checked = self.layout.extents[index], self.layout.checked
        with parsing(self._file, f"record batch {index}", extent.offset):
            batch = self._reader.get_batch(index)
            rows = len(batch)
            if rows != self.layout.rows(index):
                raise changed(self._file)
            if self._columns is not None:
                batch.validate()  # with no column left, nothing would vouch for its length
                batch = batch.select(self._columns)
            if index not in checked:
                check_layout(batch)
                step = max(1, rows * _CHECK_BYTES // max(extent.body, 1))
                is_sound = not (self._scanned or self._must_measure(index))
                checked[index] = Checked(step, bytearray(ceil_div(rows, step)), is_sound)
        if len(self._held) * batch.num_columns >= _HELD_ARRAYS:
            self._held.pop(next(iter(self._held)), None)
        self._held[index] = batch
        return batch

    def _must_measure(self, index: int) -> bool:
        layout = self.layout
        return self._limit.could_be_passed(layout.extents[index].body + layout.dictionary_bytes)

    def _check_runs(self, index: int, batch: pa.RecordBatch, first: int, stop: int) -> None:
        step, runs = self.layout.checked[index].step, self.layout.checked[index].runs
        while (run := runs.find(_UNCHECKED, first, stop)) >= 0:
            part = batch if step >= len(batch) else batch.slice(run * step, step)
            self._check_values(index, part)
            has_long_row = self._must_measure(index) and self._limit.long_rows(part)
            runs[run] = _HAS_LONG_ROW if has_long_row else _SOUND

    def _check_values(self, index: int, part: pa.RecordBatch) -> None:
        with reading(self._file, f"record batch {index}", self.layout.extents[index].offset):
            for column in self._scanned:
                check_values(part.column(column))
