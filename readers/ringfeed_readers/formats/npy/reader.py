"""The `npy` format: one NumPy array, with a row for each index of its first axis."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ...errors import ReadError
from ...files.file import File
from ...files.streams import Stream
from ...mappable import MappableReader
from ...memory import Bytes, allocate, can_map, ceil_div, view_file
from ...places import NumberingReader, counted
from ...reader import SAMPLE_FILES, Source, Split
from ..common import FileCache, changed, for_each, reading, sampled_schema
from ..npy_header import Header, Refusal, read_header, shaped, to_arrow
from .values import has_short_columns, map_pages, read_columns, read_rows, view_values

COLUMN = "values"
_USUAL_HEADER_BYTES = 4096


@dataclass
class _Opened:
    header: Header | Refusal | None  # None for a compressed file of nothing
    pages: Bytes | None = None


class NpyFormat(NumberingReader, MappableReader):
    """Arrays as `np.save` writes them. Rows with a shape of their own are tensors.

    >>> import numpy as np
    >>> import ringfeed
    >>> np.save(tmp_path / "x.npy", np.arange(6).reshape(3, 2))
    >>> ringfeed.read(tmp_path / "x.npy").head(2).to_pydict()
    {'values': [[0, 1], [2, 3]]}

    A split counts bytes, so that it can be cut before its header is read. It has the rows that
    would start in those bytes if the array were in C order.
    """

    suffixes = (".npy",)

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._files: FileCache[_Opened] = FileCache(SAMPLE_FILES)
        self._type: pa.DataType | None = None  # the column's, once it is settled

    def schema(self) -> pa.Schema:
        headers: dict[str, Header] = {}

        def value_schema(file: File) -> pa.Schema:
            header = self._opened(file).header
            if isinstance(header, Refusal):
                raise _refused(file, header)
            if header is None:
                return pa.schema({COLUMN: pa.null()})
            headers[file.path] = header
            return pa.schema({COLUMN: header.type.value_type if header.row_shape else header.type})

        schema = sampled_schema(self.source, value_schema)
        if COLUMN not in schema.names:
            return schema
        self._type = schema.field(COLUMN).type
        if COLUMN not in self.source.types and headers:
            self._type = _common_shape(self._type, dict(sorted(headers.items())))
        return pa.schema({COLUMN: self._type})

    def splits(self) -> list[Split]:
        files = [file for file in self.source.files if file.size != 0]
        splitting = self.source.splitting
        if len(files) > splitting.listed_files:
            viewable = splitting.cuts_unlisted and self._sample_is_viewable()
            return [_whole(file, viewable and file.is_seekable) for file in files]
        return [
            Split.whole(file) if isinstance(split, ReadError) else split  # raised in its turn
            for file, split in zip(files, for_each(files, self._split), strict=True)
        ]

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        if split.divisible:
            batches = self._ranged(split, schema)
        elif not split.file.is_remote and (header := self._whole_header(split.file)):
            batches = self._in_steps(split, header, schema)
        else:
            batches = self._streamed(split, schema)
        return counted(batches, self._first_row(split)) if self.source.numbers_rows else batches

    def chunks(
        self, split: Split, schema: pa.Schema | None, first: int
    ) -> Iterator[pa.RecordBatch]:
        return islice(self.read(split, schema), first, None)

    def count(self, split: Split) -> list[int] | None:
        header, splitting = self._whole_header(split.file), self.source.splitting
        if header is None or not (split.divisible or splitting.same_everywhere):
            return None
        if split.divisible:
            return [len(_rows_in(header, split, splitting.row_multiple))]
        return list(map(len, self._steps(header, split)))

    def piece_rows(self, file: File) -> list[int] | None:
        header = self._opened(file).header
        if isinstance(header, Refusal):
            raise _refused(file, header)
        if header is None:
            return []
        if header.end != file.size:
            raise _wrong_size(file, header, file.size or 0)
        return None if header.fortran else [header.rows]

    def piece(self, file: File, number: int) -> pa.RecordBatch:
        """Each row's bytes. The column's name tells those of other arrays apart."""
        if (header := self._whole_header(file)) is None:
            raise changed(file)
        with reading(file, "its values"), file.open_random() as stream:
            data = view_file(stream).slice(header.start)
        rows = pa.Array.from_buffers(pa.binary(header.row_bytes), header.rows, [None, data])
        return pa.record_batch([rows], [f"{header.dtype.descr} {header.row_shape}"])

    def checked(self, file: File, rows: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        if (header := self._whole_header(file)) is None:
            raise changed(file)
        data = np.frombuffer(rows[0].buffers()[1], np.uint8, len(rows) * header.row_bytes)
        return _batch(file, header, view_values(header, data), schema)

    def _first_row(self, split: Split) -> int:
        header = self._seekable_header(split.file) if split.divisible else None
        return _rows_in(header, split, self.source.splitting.row_multiple).start if header else 0

    def _split(self, file: File) -> Split:
        header = self._seekable_header(file)
        if header is None:
            return Split.whole(file)
        if header.fortran and header.end <= self.source.max_record_bytes:
            is_held_whole = file.is_remote  # one request, not one for each column of each chunk
            if self.source.splitting.same_everywhere:
                is_held_whole = has_short_columns(header)
            if is_held_whole:
                return Split.whole(file)
        return _whole(file, self._is_viewable(file, header))

    def _is_viewable(self, file: File, header: Header) -> bool:
        return header.is_arrow_layout and header.type == self._type and header.end == file.size

    def _sample_is_viewable(self) -> bool:
        """The other files are taken to be like the sound ones of the sample."""
        files = self.source.sample_files()
        viewable = [
            self._is_viewable(file, header)
            for file, header in zip(files, for_each(files, self._whole_header), strict=True)
            if isinstance(header, Header)
        ]
        return bool(viewable) and all(viewable)

    def _seekable_header(self, file: File) -> Header | None:
        header = self._opened(file).header if file.is_seekable else None
        return header if isinstance(header, Header) else None

    def _whole_header(self, file: File) -> Header | None:
        """That of a seekable file that holds its array and no more."""
        header = self._seekable_header(file)
        return header if header and header.end == file.size else None

    def _steps(self, header: Header, split: Split) -> list[range]:
        """The rows of each chunk of a split that isn't divisible."""
        rows, step = range(header.rows), self._chunk_rows(header, split)
        return [rows[first : first + step] for first in rows[::step]]

    def _chunk_rows(self, header: Header, split: Split) -> int:
        multiple = self.source.splitting.row_multiple
        return max(1, split.chunk_bytes // header.row_bytes // multiple) * multiple

    def _opened(self, file: File) -> _Opened:
        return self._files.get(file, self._load, lambda _: 1)

    def _load(self, file: File) -> _Opened:
        with closing(file.open(0, _USUAL_HEADER_BYTES if file.is_seekable else None)) as stream:
            try:
                return _Opened(read_header(stream, self.source.max_record_bytes))
            except Refusal as refusal:
                return _Opened(refusal.with_traceback(None))

    def _ranged(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Of all the splits of a damaged file, one raises, so that the damage is counted once."""
        file, opened = split.file, self._opened(split.file)
        header = opened.header
        if not isinstance(header, Header):
            if split.start == 0:
                raise changed(file) if header is None else _refused(file, header)
            return
        if rows := _rows_in(header, split, self.source.splitting.row_multiple):
            yield _batch(file, header, _values(split, opened, header, rows), schema)
        if split.stop == file.size and file.size != header.end:
            raise _wrong_size(file, header, split.stop)

    def _in_steps(
        self, split: Split, header: Header, schema: pa.Schema
    ) -> Iterator[pa.RecordBatch]:
        """The chunks that `_streamed` would give, without holding a local array whole."""
        for rows in self._steps(header, split):
            values = _values(split, self._opened(split.file), header, rows)
            yield _batch(split.file, header, values, schema)

    def _streamed(self, split: Split, schema: pa.Schema | None) -> Iterator[pa.RecordBatch]:
        file, limit = split.file, self.source.max_record_bytes
        with closing(file.open()) as stream:
            try:
                header = read_header(stream, limit)
            except Refusal as refusal:
                raise _refused(file, refusal) from None
            if header is None:
                return
            if header.fortran and header.end - header.start > limit:
                raise ReadError(
                    file.path,
                    "a streamed array in Fortran order must be held whole, and this one is "
                    f"longer than max_record_bytes ({limit:,})",
                    remedy="Save it with np.ascontiguousarray, or raise max_record_bytes=.",
                )
            step = self._chunk_rows(header, split)
            if self.source.splitting.row_multiple > 1:
                split = replace(split, eager=False)
            for values in _runs(split, header, stream, header.rows if header.fortran else step):
                for first in range(0, len(values), step):
                    yield _batch(file, header, values[first : first + step], schema)
            if stream.readinto(bytearray(1)):
                raise _wrong_size(file, header, header.end + 1)


def _whole(file: File, viewable: bool) -> Split:
    split = Split.whole(file, divisible=True)
    return replace(split, mapped=not file.is_remote, viewable=True) if viewable else split


def _values(split: Split, opened: _Opened, header: Header, rows: range) -> npt.NDArray[Any]:
    file = split.file
    if opened.pages is None and not file.is_remote and (split.mapped or header.fortran):
        is_whole = header.end <= (file.size or 0)
        opened.pages = map_pages(file) if is_whole and can_map(file.size or 0) else None
    if opened.pages is not None:
        return view_values(header, opened.pages[header.start : header.end])[rows.start : rows.stop]
    return (read_columns if header.fortran else read_rows)(file, header, rows)


def _common_shape(value_type: pa.DataType, headers: dict[str, Header]) -> pa.DataType:
    """Rows of one axis may differ in length. Any other difference would change their meaning."""
    first, *_ = headers
    shape = headers[first].row_shape
    others = {path: h.row_shape for path, h in headers.items() if h.row_shape != shape}
    for path, other in others.items():
        if len(shape) != 1 or len(other) != 1:
            cause = f"a row has shape {other} here, and {shape} in {first}"
            raise ReadError(path, cause, remedy="Read files of each shape separately.")
    return pa.large_list(value_type) if others else shaped(value_type, shape)


def _rows_in(header: Header, split: Split, multiple: int) -> range:
    """The split's rows, less any that a cut has taken values from. Its ends are rounded up."""
    stored = ((split.file.size or 0) - header.start) // header.row_bytes
    if stored >= header.rows:
        whole = header.rows
    elif header.fortran:
        whole = 0
    else:
        whole = stored
    first = ceil_div(split.start - header.start, header.row_bytes * multiple) * multiple
    stop = ceil_div(split.stop - header.start, header.row_bytes * multiple) * multiple
    return range(max(first, 0), min(stop, whole))


def _runs(split: Split, header: Header, stream: Stream, step: int) -> Iterator[npt.NDArray[Any]]:
    """A stream's rows, `step` at a time, or as they come if the split is eager."""
    size = header.row_bytes
    for first in range(0, header.rows, step):
        data = allocate(min(step, header.rows - first) * size)
        held, given, failure = 0, 0, None
        while held < len(data) and not failure:
            try:
                count = stream.readinto(data[held:])
                if not count:
                    raise _wrong_size(split.file, header, header.start + first * size + held)
                held += count
            except ReadError as error:  # raised after the whole rows before it
                failure = error
            if held == len(data) or ((split.eager or failure) and not header.fortran):
                whole = held - held % size
                if whole > given:
                    yield view_values(header, data[given:whole])
                given = whole
        if failure:
            raise failure


def _batch(
    file: File, header: Header, values: npt.NDArray[Any], schema: pa.Schema | None
) -> pa.RecordBatch:
    with reading(file, "its values"):
        column = to_arrow(values, header.type)
    for wanted in () if schema is None else schema.types:
        retyped = isinstance(wanted, pa.FixedShapeTensorType) and wanted != header.type
        if retyped and wanted == shaped(wanted.value_type, header.row_shape):
            column = column.storage  # only the values' type differs, and the caller casts that
    return pa.RecordBatch.from_arrays([column], [COLUMN])


def _refused(file: File, refusal: Refusal) -> ReadError:
    cause, remedy = refusal.args
    return ReadError(file.path, cause, remedy=remedy)


def _wrong_size(file: File, header: Header, size: int) -> ReadError:
    if size > header.end:
        remedy = "Save each array to a file of its own."
        return ReadError(file.path, "data follows the array's last row", header.end, remedy=remedy)
    cause = f"the file ends early: its {header.rows:,} rows need {header.end:,} bytes"
    return ReadError(file.path, cause, size, remedy="Copy it again.")
