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
from ..memory import Bytes, allocate, can_map, ceil_div, map_file, view_file
from ..places import counted
from ..reader import SAMPLE_FILES, Reader, Source, Split
from .common import FileCache, changed, for_each, reading, sampled_schema
from .npy_header import Header, Refusal, read_header, shaped, to_arrow

# Some rows of a seekable array, from a map or by ranged reads.

_REQUEST_BYTES = 8 << 20  # the short columns of a remote Fortran array are fetched together
_SHORT_COLUMN_BYTES = 512 << 10  # it decides splits, so it can't change


def has_short_columns(header: Header) -> bool:
    """Whether each chunk of a Fortran array would fetch most of the file, between its columns."""
    return header.rows * header.dtype.itemsize <= _SHORT_COLUMN_BYTES


def view_values(header: Header, data: Bytes) -> npt.NDArray[Any]:
    order: Any = "F" if header.fortran else "C"
    return data.view(header.dtype).reshape((-1, *header.row_shape), order=order)


def map_pages(file: File) -> Bytes:
    with reading(file, "its values"), file.open_random() as stream:
        pages = np.frombuffer(map_file(stream.fileno()), np.uint8)
    if len(pages) != file.size:
        raise changed(file)
    return pages


def _read_at(file: File, start: int, data: Bytes) -> None:
    with closing(file.open(start, start + len(data))) as stream:
        if read_fully(stream, data) < len(data):
            raise changed(file)


def read_rows(file: File, header: Header, rows: range) -> npt.NDArray[Any]:
    data = allocate(len(rows) * header.row_bytes)
    _read_at(file, header.start + rows.start * header.row_bytes, data)
    return view_values(header, data)


def read_columns(file: File, header: Header, rows: range) -> npt.NDArray[Any]:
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
    return view_values(header, data)


def _read_apart(file: File, start: int, stride: int, parts: Bytes) -> None:
    count, size = parts.shape
    ranges = [(start + index * stride, start + index * stride + size) for index in range(count)]
    with reading(file, "its values"), file.open_random(ranges) as stream:
        for part, (offset, _) in zip(parts, ranges, strict=True):
            data = stream.read_at(size, offset)
            if len(data) < size:
                raise changed(file)
            part[:] = np.frombuffer(data, np.uint8)


# What `.npy` and `.npz` files share: an array's rows from a stream, and as an Arrow column.


def streamed_rows(
    split: Split, header: Header, stream: Stream, step: int, limit: int
) -> Iterator[npt.NDArray[Any]]:
    """The rows that follow a header, `step` at a time, and then nothing else."""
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
        raise wrong_size(split.file, header, header.end + 1)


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
                    raise wrong_size(split.file, header, header.start + first * size + held)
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


def column_of(
    file: File, header: Header, values: npt.NDArray[Any], wanted: pa.DataType | None
) -> pa.Array:
    with reading(file, "its values"):
        column = to_arrow(values, header.type)
    retyped = isinstance(wanted, pa.FixedShapeTensorType) and wanted != header.type
    if wanted is not None and retyped and wanted == shaped(wanted.value_type, header.row_shape):
        return column.storage  # only the values' type differs, and the caller casts that
    return column


def common_shape(value_type: pa.DataType, headers: dict[str, Header]) -> pa.DataType:
    """Rows of one axis may differ in length. Any other difference would change their meaning."""
    first, *_ = headers
    shape = headers[first].row_shape
    others = {path: h.row_shape for path, h in headers.items() if h.row_shape != shape}
    for path, other in others.items():
        if len(shape) != 1 or len(other) != 1:
            cause = f"a row has shape {other} here, and {shape} in {first}"
            raise ReadError(path, cause, remedy="Read files of each shape separately.")
    return pa.large_list(value_type) if others else shaped(value_type, shape)


def refused(file: File, refusal: Refusal) -> ReadError:
    cause, remedy = refusal.args
    return ReadError(file.path, cause, remedy=remedy)


def wrong_size(file: File, header: Header, size: int) -> ReadError:
    if size > header.end:
        remedy = "Save each array to a file of its own."
        return ReadError(file.path, "data follows the array's last row", header.end, remedy=remedy)
    cause = f"the file ends early: its {header.rows:,} rows need {header.end:,} bytes"
    return ReadError(file.path, cause, size, remedy="Copy it again.")


COLUMN = "values"
_USUAL_HEADER_BYTES = 4096


@dataclass
class _Opened:
    header: Header | Refusal | None  # None for a compressed file of nothing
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
        self._files: FileCache[_Opened] = FileCache(SAMPLE_FILES)
        self._type: pa.DataType | None = None  # the column's, once it is settled

    def schema(self) -> pa.Schema:
        headers: dict[str, Header] = {}

        def value_schema(file: File) -> pa.Schema:
            header = self._opened(file).header
            if isinstance(header, Refusal):
                raise refused(file, header)
            if header is None:
                return pa.schema({COLUMN: pa.null()})
            headers[file.path] = header
            return pa.schema({COLUMN: header.type.value_type if header.row_shape else header.type})

        schema = sampled_schema(self.source, value_schema)
        if COLUMN not in schema.names:
            return schema
        self._type = schema.field(COLUMN).type
        if COLUMN not in self.source.types and headers:
            self._type = common_shape(self._type, dict(sorted(headers.items())))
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
            raise refused(file, header)
        if header is None:
            return []
        if header.end != file.size:
            raise wrong_size(file, header, file.size or 0)
        return None if header.fortran else [header.rows]

    def mapped_piece(self, file: File, number: int) -> pa.RecordBatch:
        """Each row's bytes. The column's name tells those of other arrays apart."""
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

    def _read_header(self, stream: Stream) -> Header | None:
        source = self.source
        return read_header(stream, source.max_record_bytes, COLUMN, source.types.get(COLUMN))

    def _load(self, file: File) -> _Opened:
        with closing(file.open(0, _USUAL_HEADER_BYTES if file.is_seekable else None)) as stream:
            try:
                return _Opened(self._read_header(stream))
            except Refusal as refusal:
                return _Opened(refusal.with_traceback(None))

    def _ranged(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Of all the splits of a damaged file, one raises, so that the damage is counted once."""
        file, opened = split.file, self._opened(split.file)
        header = opened.header
        if not isinstance(header, Header):
            if split.start == 0:
                raise changed(file) if header is None else refused(file, header)
            return
        if rows := _rows_in(header, split, self.source.splitting.row_multiple):
            yield _batch(file, header, _values(split, opened, header, rows), schema)
        if split.stop == file.size and file.size != header.end:
            raise wrong_size(file, header, split.stop)

    def _in_steps(
        self, split: Split, header: Header, schema: pa.Schema
    ) -> Iterator[pa.RecordBatch]:
        """The chunks that `_streamed` would give, without holding a local array whole."""
        for rows in self._steps(header, split):
            values = _values(split, self._opened(split.file), header, rows)
            yield _batch(split.file, header, values, schema)

    def _streamed(self, split: Split, schema: pa.Schema | None) -> Iterator[pa.RecordBatch]:
        file = split.file
        with closing(file.open()) as stream:
            try:
                header = self._read_header(stream)
            except Refusal as refusal:
                raise refused(file, refusal) from None
            if header is None:
                return
            step = self._chunk_rows(header, split)
            if self.source.splitting.row_multiple > 1:
                split = replace(split, eager=False)
            for values in streamed_rows(split, header, stream, step, self.source.max_record_bytes):
                yield _batch(file, header, values, schema)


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


def _batch(
    file: File, header: Header, values: npt.NDArray[Any], schema: pa.Schema | None
) -> pa.RecordBatch:
    wanted = schema.types[0] if schema else None
    return pa.RecordBatch.from_arrays([column_of(file, header, values, wanted)], [COLUMN])
