"""A local, uncompressed Arrow IPC file, read as views of its pages."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import pyarrow as pa

from ...files.file import File
from ...memory import ceil_div, map_file
from ..common import changed, reading
from .checks import check_layout, check_values, needs_scan
from .footer import Extent

_CHECK_BYTES = 2 << 20  # values are validated in runs of this size, each when it is first read
_HELD_ARRAYS = 2048  # per file: each takes a few hundred bytes, whatever its rows


@dataclass(slots=True)
class _Checked:
    """How much of a record batch has been validated."""

    step: int
    runs: bytearray


class MappedFile:
    """The selected columns of a file. The map lasts as long as any view of it."""

    def __init__(
        self, file: File, extents: list[Extent], rows: list[int], columns: list[int] | None
    ) -> None:
        self._file, self._extents, self._columns = file, extents, columns
        self._starts = [0, *accumulate(rows)]
        self._held: dict[int, pa.RecordBatch] = {}
        self._checked: dict[int, _Checked] = {}
        with reading(file, "its Arrow footer"), file.open_random() as stream:
            pages = pa.py_buffer(map_file(stream.fileno()))
            options = pa.ipc.IpcReadOptions(use_threads=False)
            self._reader = pa.ipc.open_file(pages, options=options)
        types = self._reader.schema.types
        types = types if columns is None else [types[index] for index in columns]
        self._scanned = [index for index, type in enumerate(types) if needs_scan(type)]

    def slices(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """Rows `start` to `stop`, as one slice of each record batch that they touch."""
        starts = self._starts
        if stop > starts[-1]:
            raise changed(self._file)
        while start < stop:
            index = bisect_right(starts, start) - 1
            batch = self._held.get(index)
            if batch is None:
                batch = self._load(index)
            low, high = start - starts[index], min(stop, starts[index + 1]) - starts[index]
            if self._scanned:
                self._check(index, batch, low, high)
            yield batch if high - low == len(batch) else batch.slice(low, high - low)
            start += high - low

    def size_of(self, index: int) -> int:
        """The bytes of one record batch's selected columns."""
        with reading(self._file, f"record batch {index}", self._extents[index].offset):
            size: int = self._reader.get_batch(index).select(self._columns).get_total_buffer_size()
        return size

    def _load(self, index: int) -> pa.RecordBatch:
        extent, rows = self._extents[index], self._starts[index + 1] - self._starts[index]
        with reading(self._file, f"record batch {index}", extent.offset):
            batch = self._reader.get_batch(index)
            if len(batch) != rows:
                raise changed(self._file)
            if self._columns is not None:
                batch.validate()  # with no column left, nothing would vouch for its length
                batch = batch.select(self._columns)
            if index not in self._checked:
                check_layout(batch)
                step = max(1, rows * _CHECK_BYTES // max(extent.body, 1))
                self._checked[index] = _Checked(step, bytearray(ceil_div(rows, step)))
        if len(self._held) * batch.num_columns >= _HELD_ARRAYS:
            self._held.pop(next(iter(self._held)), None)
        self._held[index] = batch
        return batch

    def _check(self, index: int, batch: pa.RecordBatch, low: int, high: int) -> None:
        step, runs = self._checked[index].step, self._checked[index].runs
        while (run := runs.find(0, low // step, ceil_div(high, step))) >= 0:
            with reading(self._file, f"record batch {index}", self._extents[index].offset):
                for column in self._scanned:
                    check_values(batch.column(column).slice(run * step, step))
            runs[run] = 1
