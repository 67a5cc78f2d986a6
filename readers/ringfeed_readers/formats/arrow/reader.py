"""The `arrow` format: IPC files, which are mapped where they can be, and IPC streams."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter

import pyarrow as pa

from ...errors import damaged
from ...io.file import File
from ...places import numbered
from ...reader import Reader, Source, Split
from ..common import join, reading, sampled_schema
from .checks import check_batch, selected
from .chunks import resized
from .footer import Extent, Message
from .layout import FETCH_BYTES, Layout, Layouts
from .limits import may_hold_too_much, states_too_much, too_long, within_limit
from .ranges.pieces import Pieces
from .ranges.reader import RangeReader
from .splits import counts_rows, list_splits
from .stream import stream_rows, stream_schema


class ArrowFormat(Reader):
    """Arrow IPC data in the file format (Feather) or the stream format, whatever its name.

    >>> ArrowFormat(Source(files=())).splits()
    []
    """

    suffixes = (".arrow", ".arrows", ".feather", ".ipc", ".arrow_file", ".stream")
    can_number_rows = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._file_count = sum(file.size != 0 for file in source.files)
        self._layouts = Layouts()
        self._ranges = RangeReader(self._layouts)
        self._pieces = Pieces(self._layouts)

    def schema(self) -> pa.Schema:
        return sampled_schema(self.source, self._schema_of)

    def splits(self) -> list[Split]:
        return list_splits(self.source, self._layouts)

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        if not split.divisible:
            return self.chunks(split, schema, 0)
        if counts_rows(self.source, self._file_count):
            return self._ranges.read_rows(split, self.source)
        return self._ranges.read_bytes(split, self.source)

    def chunks(
        self, split: Split, schema: pa.Schema | None, first: int
    ) -> Iterator[pa.RecordBatch]:
        batches = self.read(split, schema) if split.divisible else self._whole(split, schema)
        yield from islice(resized(batches, split, self.source.splitting.row_multiple), first, None)

    def count(self, split: Split) -> list[int] | None:
        """None where chunks end by their decoded size, or reading could leave rows out."""
        if not split.divisible or self.source.skip_errors:
            return None
        in_rows = counts_rows(self.source, self._file_count)
        rows = self._ranges.count(split, self.source, counts_rows=in_rows)
        return None if rows is None else [rows]

    def piece_rows(self, file: File) -> list[int] | None:
        return self._pieces.rows(file)

    def mapped_piece(self, file: File, number: int) -> pa.RecordBatch:
        return self._pieces.view(file, number, self.source.columns)

    def checked_rows(self, file: File, rows: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        with reading(file, "a row"):
            check_batch(rows)
        kept = within_limit(rows, file, 0, self.source.max_record_bytes)
        return join(list(kept) or [rows[:0]])

    def _schema_of(self, file: File) -> pa.Schema:
        if file.is_seekable and (schema := self._layouts.sound(file).schema) is not None:
            return schema
        return stream_schema(file)

    def _whole(self, split: Split, schema: pa.Schema | None) -> Iterable[pa.RecordBatch]:
        """The record batches of a split that isn't divisible."""
        file, source = split.file, self.source
        layout = self._layouts.of(file) if file.is_seekable else Layout(file)
        if layout.extents:
            return self._indexed(layout, split)
        if split.start > 0:  # it was cut unopened, and its first split stands for all of it
            return ()
        if layout.damage:
            raise layout.damage.again()
        # That includes a file whose footer lists nothing, which is cheap to doubt.
        names = None if schema is None else source.columns
        return stream_rows(file, names, source)

    def _indexed(self, layout: Layout, split: Split) -> Iterator[pa.RecordBatch]:
        file, extents, limit = split.file, layout.extents, self.source.max_record_bytes
        columns = fields = selected(layout.schema, self.source.columns)
        if columns == [] and layout.schema:
            fields = [0]  # to pyarrow no fields means all, so one is read for the number of rows
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        for run in _fetched_runs(extents, split):
            ranges = [(extents[run[0]].offset, extents[run[-1]].end), layout.footer_span]
            with reading(file, "its Arrow footer"), file.open_random(ranges) as stream:
                reader = pa.ipc.open_file(stream, options=options)
                for index in run:
                    offset = extents[index].offset
                    with reading(file, f"record batch {index}", offset):
                        if _states_too_much(stream, extents[index], layout.schema, fields, limit):
                            damaged(too_long(file, offset, limit))
                            continue
                        batch = reader.get_batch(index)
                        check_batch(batch)
                    batch = batch.select([]) if columns == [] else batch
                    if self.source.numbers_rows:
                        batch = numbered(batch, layout.starts[index])
                    yield from within_limit(batch, file, offset, limit)


def _fetched_runs(extents: list[Extent], split: Split) -> list[list[int]]:
    """The indices of a split's record batches, in runs that a store can fetch and hold at once."""
    runs: list[list[int]] = []
    run_offset = 0
    ends = (
        bisect_left(extents, end, key=attrgetter("offset")) for end in (split.start, split.stop)
    )
    for index in range(*ends):
        offset = extents[index].offset
        if not runs or (split.file.is_remote and offset - run_offset >= FETCH_BYTES):
            runs.append([])
            run_offset = offset
        runs[-1].append(index)
    return runs


def _states_too_much(
    stream: pa.NativeFile, extent: Extent, schema: pa.Schema, columns: list[int] | None, limit: int
) -> bool:
    if not may_hold_too_much(extent.body, limit):
        return False
    message = Message.framed(stream.read_at(extent.header, extent.offset))
    body = extent.offset + extent.header
    return states_too_much(
        message, schema, columns, limit, lambda size, at: stream.read_at(size, body + at)
    )
