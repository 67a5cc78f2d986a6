"""The `npy` format: one NumPy array, with a row for each index of its first axis."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ..errors import ReadError
from ..io.fetch import GAP_BYTES
from ..io.file import File
from ..io.streams import Stream, read_fully
from ..memory import Bytes, allocate, ceil_div, view_file
from ..places import counted
from ..reader import Reader, Source, Split
from .common import FileCache, changed, for_each, map_bytes, reading, sampled_schema
from .npy_header import USUAL_HEADER_BYTES, NpyHeader, NpyRefusal, read_header, shaped, to_arrow

_COLUMN = "values"
_REQUEST_BYTES = 8 << 20  # The short columns of a remote Fortran array are fetched together.
# With columns this short, each chunk of a Fortran array would fetch most of the file, so the array
# is read whole. This decides splits, so it can't change.
_SHORT_COLUMN_BYTES = 512 << 10


@dataclass
class _OpenArray:
    header: NpyHeader | NpyRefusal | None  # None for a compressed file that is empty
    pages: Bytes | None = None


class NpyFormat(Reader):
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
    can_number_rows = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._files: FileCache[_OpenArray] = FileCache()
        self._type: pa.DataType | None = None  # the column's type, once `schema` has settled it

    def schema(self) -> pa.Schema:
        headers: dict[str, NpyHeader] = {}

        def value_schema(file: File) -> pa.Schema:
            if (header := self._header(file)) is None:
                return pa.schema({_COLUMN: pa.null()})
            headers[file.path] = header
            return pa.schema({_COLUMN: header.value_type})

        schema = sampled_schema(self.source, value_schema)
        if _COLUMN not in schema.names:
            return schema
        self._type = schema.field(_COLUMN).type
        if _COLUMN not in self.source.types and headers:
            self._type = common_shape(self._type, dict(sorted(headers.items())))
        return pa.schema({_COLUMN: self._type})

    def splits(self) -> list[Split]:
        files = [file for file in self.source.files if file.size != 0]
        splitting = self.source.splitting
        if len(files) > splitting.listed_files:
            viewable = splitting.cuts_unlisted and self._sample_is_viewable()
            return [_whole(file, viewable and file.is_seekable) for file in files]
        return [  # Damage is raised, or skipped, when its turn comes.
            Split.whole(file) if isinstance(split, ReadError) else split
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
        if (header := self._header(file)) is None:
            return []
        if header.end != file.size:
            raise _wrong_size(file, header, file.size or 0)
        return None if header.fortran else [header.rows]

    def mapped_piece(self, file: File, number: int) -> pa.RecordBatch:
        """View each row as bytes. The column's name tells apart arrays of other types or shapes."""
        if (header := self._whole_header(file)) is None:
            raise changed(file)
        with reading(file, "its values"), file.open_random() as stream:
            data = view_file(stream).slice(header.start)
        rows = pa.Array.from_buffers(pa.binary(header.row_bytes), header.rows, [None, data])
        return pa.record_batch([rows], [f"{header.dtype.descr} {header.row_shape}"])

    def checked_rows(self, file: File, rows: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        if (header := self._whole_header(file)) is None:
            raise changed(file)
        data = np.frombuffer(rows[0].buffers()[1], np.uint8, len(rows) * header.row_bytes)
        return _batch(file, header, _view_values(header, data), schema)

    def _first_row(self, split: Split) -> int:
        header = self._seekable_header(split.file) if split.divisible else None
        return _rows_in(header, split, self.source.splitting.row_multiple).start if header else 0

    def _split(self, file: File) -> Split:
        header = self._seekable_header(file)
        if header is None:
            return Split.whole(file)
        if header.fortran and header.end <= self.source.max_record_bytes:
            is_held_whole = file.is_remote  # This was the rule in states of format 1.
            if self.source.splitting.same_everywhere:
                is_held_whole = header.rows * header.dtype.itemsize <= _SHORT_COLUMN_BYTES
            if is_held_whole:
                return Split.whole(file)
        return _whole(file, self._is_viewable(file, header))

    def _is_viewable(self, file: File, header: NpyHeader) -> bool:
        return header.is_arrow_layout and header.type == self._type and header.end == file.size

    def _sample_is_viewable(self) -> bool:
        """The other files are taken to be like the sound ones of the sample."""
        files = self.source.sample_files()
        viewable = [
            self._is_viewable(file, header)
            for file, header in zip(files, for_each(files, self._whole_header), strict=True)
            if isinstance(header, NpyHeader)
        ]
        return bool(viewable) and all(viewable)

    def _header(self, file: File) -> NpyHeader | None:
        header = self._opened(file).header
        if isinstance(header, NpyRefusal):
            raise header.error(file)
        return header

    def _seekable_header(self, file: File) -> NpyHeader | None:
        header = self._opened(file).header if file.is_seekable else None
        return header if isinstance(header, NpyHeader) else None

    def _whole_header(self, file: File) -> NpyHeader | None:
        """The header of a seekable file that holds all of its array and no more, or else None."""
        header = self._seekable_header(file)
        return header if header and header.end == file.size else None

    def _steps(self, header: NpyHeader, split: Split) -> list[range]:
        """The rows of each chunk of a split that isn't divisible."""
        rows, step = range(header.rows), rows_per_chunk(header.row_bytes, split, self.source)
        return [rows[first : first + step] for first in rows[::step]]

    def _opened(self, file: File) -> _OpenArray:
        return self._files.get(file, self._load)

    def _read_header(self, stream: Stream) -> NpyHeader | None:
        source = self.source
        return read_header(stream, source.max_record_bytes, _COLUMN, source.types.get(_COLUMN))

    def _load(self, file: File) -> _OpenArray:
        with closing(file.open(0, USUAL_HEADER_BYTES if file.is_seekable else None)) as stream:
            try:
                return _OpenArray(self._read_header(stream))
            except NpyRefusal as refusal:
                return _OpenArray(refusal.with_traceback(None))

    def _ranged(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Of all the splits of a damaged file, one raises, so that the damage is counted once."""
        file, opened = split.file, self._opened(split.file)
        header = opened.header
        if not isinstance(header, NpyHeader):
            if split.start == 0:
                raise changed(file) if header is None else header.error(file)
            return
        if rows := _rows_in(header, split, self.source.splitting.row_multiple):
            yield _batch(file, header, _values(split, opened, header, rows), schema)
        if split.stop == file.size and file.size != header.end:
            raise _wrong_size(file, header, split.stop)

    def _in_steps(
        self, split: Split, header: NpyHeader, schema: pa.Schema
    ) -> Iterator[pa.RecordBatch]:
        """Yield the chunks that `_streamed` would, without holding a local array whole."""
        for rows in self._steps(header, split):
            values = _values(split, self._opened(split.file), header, rows)
            yield _batch(split.file, header, values, schema)

    def _streamed(self, split: Split, schema: pa.Schema | None) -> Iterator[pa.RecordBatch]:
        file = split.file
        with closing(file.open()) as stream:
            try:
                header = self._read_header(stream)
            except NpyRefusal as refusal:
                raise refusal.error(file) from None
            if header is None:
                return
            step = rows_per_chunk(header.row_bytes, split, self.source)
            if self.source.splitting.row_multiple > 1:
                split = replace(split, eager=False)
            for values in streamed_rows(split, header, stream, step, self.source.max_record_bytes):
                yield _batch(file, header, values, schema)


def _whole(file: File, viewable: bool) -> Split:
    split = Split.whole(file, divisible=True)
    return replace(split, mapped=not file.is_remote, viewable=True) if viewable else split


def _values(split: Split, opened: _OpenArray, header: NpyHeader, rows: range) -> npt.NDArray[Any]:
    file = split.file
    if opened.pages is None and not file.is_remote and (split.mapped or header.fortran):
        opened.pages = map_bytes(file, "its values") if header.end <= (file.size or 0) else None
    if opened.pages is not None:
        return _view_values(header, opened.pages[header.start : header.end])[rows.start : rows.stop]
    return (_read_columns if header.fortran else _read_rows)(file, header, rows)


def _rows_in(header: NpyHeader, split: Split, multiple: int) -> range:
    """The split's rows, with both ends rounded up, less any that a truncated file lacks."""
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


def _batch(
    file: File, header: NpyHeader, values: npt.NDArray[Any], schema: pa.Schema | None
) -> pa.RecordBatch:
    wanted = schema.types[0] if schema else None
    return pa.RecordBatch.from_arrays([column_of(file, header, values, wanted)], [_COLUMN])


def _view_values(header: NpyHeader, data: Bytes) -> npt.NDArray[Any]:
    order: Any = "F" if header.fortran else "C"
    return data.view(header.dtype).reshape((-1, *header.row_shape), order=order)


def _read_at(file: File, start: int, data: Bytes) -> None:
    with closing(file.open(start, start + len(data))) as stream:
        if read_fully(stream, data) < len(data):
            raise changed(file)


def _read_rows(file: File, header: NpyHeader, rows: range) -> npt.NDArray[Any]:
    data = allocate(len(rows) * header.row_bytes)
    _read_at(file, header.start + rows.start * header.row_bytes, data)
    return _view_values(header, data)


def _read_columns(file: File, header: NpyHeader, rows: range) -> npt.NDArray[Any]:
    """In Fortran order, each value of a row lies in another column as long as the array."""
    size, columns = header.dtype.itemsize, math.prod(header.row_shape)
    stride, wanted = header.rows * size, len(rows) * size
    data = allocate(columns * wanted)
    step = max(1, _REQUEST_BYTES // min(stride, wanted + GAP_BYTES))
    for first in range(0, columns, step):
        parts = data.reshape(columns, wanted)[first : first + step]
        start = header.start + first * stride + rows.start * size
        if stride > wanted + GAP_BYTES:
            _read_apart(file, start, stride, parts)
        else:
            span = allocate((len(parts) - 1) * stride + wanted)
            _read_at(file, start, span)
            parts[:] = np.ndarray(parts.shape, np.uint8, span, strides=(stride, 1))
    return _view_values(header, data)


def _read_apart(file: File, start: int, stride: int, parts: Bytes) -> None:
    count, size = parts.shape
    ranges = [(start + index * stride, start + index * stride + size) for index in range(count)]
    with reading(file, "its values"), file.open_random(ranges) as stream:
        for part, (offset, _) in zip(parts, ranges, strict=True):
            data = stream.read_at(size, offset)
            if len(data) < size:
                raise changed(file)
            part[:] = np.frombuffer(data, np.uint8)


def rows_per_chunk(row_bytes: int, split: Split, source: Source) -> int:
    multiple = source.splitting.row_multiple
    return max(1, split.chunk_bytes // row_bytes // multiple) * multiple


def streamed_rows(
    split: Split, header: NpyHeader, stream: Stream, step: int, limit: int
) -> Iterator[npt.NDArray[Any]]:
    """Yield the rows that follow a header, `step` at a time. Nothing may follow them."""
    if header.fortran and header.end - header.start > limit:
        raise ReadError(
            split.file.path,
            "a streamed array in Fortran order must be held whole, and this one is "
            f"longer than max_record_bytes ({limit:,})",
            remedy="Save it with np.ascontiguousarray, or raise max_record_bytes=.",
        )
    for values in _runs(split, header, stream, header.rows if header.fortran else step):
        for first in range(0, len(values), step):
            yield values[first : first + step]
    if stream.readinto(bytearray(1)):
        raise _wrong_size(split.file, header, header.end + 1)


def _runs(split: Split, header: NpyHeader, stream: Stream, step: int) -> Iterator[npt.NDArray[Any]]:
    """Yield a stream's rows, `step` at a time, or as they come if the split is eager."""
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
            except ReadError as error:  # It is raised after the whole rows before it.
                failure = error
            if held == len(data) or ((split.eager or failure) and not header.fortran):
                whole = held - held % size
                if whole > given:
                    yield _view_values(header, data[given:whole])
                given = whole
        if failure:
            raise failure


def column_of(
    file: File, header: NpyHeader, values: npt.NDArray[Any], wanted: pa.DataType | None
) -> pa.Array:
    with reading(file, "its values"):
        column = to_arrow(values, header.type)
    retyped = isinstance(wanted, pa.FixedShapeTensorType) and wanted != header.type
    if wanted is not None and retyped and wanted == shaped(wanted.value_type, header.row_shape):
        return column.storage  # Only the values' type differs, and the caller casts them.
    return column


def common_shape(value_type: pa.DataType, headers: dict[str, NpyHeader]) -> pa.DataType:
    """Rows of one axis may differ in length. Any other difference would change their meaning."""
    first, *_ = headers
    shape = headers[first].row_shape
    others = {path: h.row_shape for path, h in headers.items() if h.row_shape != shape}
    for path, other in others.items():
        if len(shape) != 1 or len(other) != 1:
            cause = f"a row has shape {other} here, and {shape} in {first}"
            raise ReadError(path, cause, remedy="Read files of each shape separately.")
    return pa.large_list(value_type) if others else shaped(value_type, shape)


def _wrong_size(file: File, header: NpyHeader, size: int) -> ReadError:
    if size > header.end:
        remedy = "Save each array to a file of its own."
        return ReadError(file.path, "data follows the array's last row", header.end, remedy=remedy)
    cause = f"the file ends early: its {header.rows:,} rows need {header.end:,} bytes"
    return ReadError(file.path, cause, size, remedy="Copy it again.")
