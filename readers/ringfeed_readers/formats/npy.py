"""The `npy` and `npz` formats: NumPy arrays, with a row for each index of the first axis."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ..errors import ReadError
from ..io.file import File, ZipMember, members_of
from ..io.streams import Stream, read_fully
from ..memory import Bytes, allocate, ceil_div, view_file
from ..places import counted
from ..reader import Reader, Source, Split
from .common import (
    FileCache,
    changed,
    fetch,
    for_each,
    map_bytes,
    no_columns,
    reading,
    sampled_schema,
)
from .npy_header import USUAL_HEADER_BYTES, NpyHeader, NpyRefusal, read_header, shaped, to_arrow

_COLUMN = "values"
_PICK = "Pass columns= with the arrays that belong together."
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
            self._type = _common_shape(self._type, headers)
        return pa.schema({_COLUMN: self._type})

    def splits(self) -> list[Split]:
        files = [file for file in self.source.files if file.size != 0]
        splitting = self.source.splitting
        if len(files) > splitting.listed_files:
            # The files are taken to be like the sound ones of the sample.
            sample = self.source.sample_files() if splitting.cuts_unlisted else []
            sound = [h for h in for_each(sample, self._whole_header) if isinstance(h, NpyHeader)]
            viewable = bool(sound) and all(map(self._is_viewable, sound))
            return [_whole(file, viewable and file.is_seekable) for file in files]
        return [  # Damage is raised, or skipped, when its turn comes.
            Split.whole(file) if isinstance(split, ReadError) else split
            for file, split in zip(files, for_each(files, self._split), strict=True)
        ]

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        batches = self._ranged(split, schema) if split.divisible else self._in_order(split, schema)
        if not self.source.numbers_rows:
            return batches
        header = self._seekable_header(split.file) if split.divisible else None
        return counted(batches, _rows_in(header, split, self.source).start if header else 0)

    def chunks(
        self, split: Split, schema: pa.Schema | None, first: int
    ) -> Iterator[pa.RecordBatch]:
        return islice(self.read(split, schema), first, None)

    def count(self, split: Split) -> list[int] | None:
        header, splitting = self._whole_header(split.file), self.source.splitting
        if header is None or not (split.divisible or splitting.same_everywhere):
            return None
        if split.divisible:
            return [len(_rows_in(header, split, self.source))]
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
        return _whole(file, header.end == file.size and self._is_viewable(header))

    def _is_viewable(self, header: NpyHeader) -> bool:
        """Whether the stored values are, as they stand, a buffer of the column's type."""
        plain = header.dtype.kind in "iuf" and header.dtype.isnative and not header.fortran
        return plain and header.start % header.dtype.itemsize == 0 and header.type == self._type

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
        rows, step = range(header.rows), _rows_per_chunk(header.row_bytes, split, self.source)
        return [rows[first : first + step] for first in rows[::step]]

    def _opened(self, file: File) -> _OpenArray:
        return self._files.get(file, self._load)

    def _load(self, file: File) -> _OpenArray:
        with closing(file.open(0, USUAL_HEADER_BYTES if file.is_seekable else None)) as stream:
            try:
                return _OpenArray(_read_header(stream, self.source, _COLUMN))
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
        if rows := _rows_in(header, split, self.source):
            yield _batch(file, header, _values(split, opened, header, rows), schema)
        if split.stop == file.size and file.size != header.end:
            raise _wrong_size(file, header, split.stop)

    def _in_order(self, split: Split, schema: pa.Schema | None) -> Iterator[pa.RecordBatch]:
        file, source = split.file, self.source
        if not file.is_remote and (header := self._whole_header(file)):
            for rows in self._steps(header, split):  # A stream would hold a Fortran array whole.
                yield _batch(file, header, _values(split, self._opened(file), header, rows), schema)
            return
        with closing(file.open()) as stream:
            try:
                header = _read_header(stream, source, _COLUMN)
            except NpyRefusal as refusal:
                raise refusal.error(file) from None
            if header is None:
                return
            step = _rows_per_chunk(header.row_bytes, split, source)
            eager = split.eager and source.splitting.row_multiple == 1
            for values in _streamed(file, header, stream, step, source.max_record_bytes, eager):
                yield _batch(file, header, values, schema)


class NpzFormat(Reader):
    """Arrays as `np.savez` and `np.savez_compressed` write them, each a column.

    >>> import numpy as np
    >>> import ringfeed
    >>> np.savez(tmp_path / "a.npz", x=np.eye(2), y=[7, 8])
    >>> ringfeed.read(tmp_path / "a.npz").head().to_pydict()
    {'x': [[1.0, 0.0], [0.0, 1.0]], 'y': [7, 8]}
    """

    suffixes = (".npz",)

    def schema(self) -> pa.Schema:
        headers: dict[str, dict[str, NpyHeader]] = {}  # by column, then by file

        def value_schema(file: File) -> pa.Schema:
            types, own = dict.fromkeys(_arrays_in(file), pa.null()), {}
            for name, member in self._selected(file).items():
                with closing(member.open()) as stream:
                    own[name] = self._header(name, member, stream)
            self._check(file, own)
            for name, header in own.items():
                headers.setdefault(name, {})[file.path] = header
                types[name] = header.value_type
            return pa.schema(types)

        fields = []
        for field in sampled_schema(self.source, value_schema):
            if field.name not in self.source.types:
                field = field.with_type(_common_shape(field.type, headers[field.name]))
            fields.append(field)
        return pa.schema(fields)

    def read(self, split: Split, schema: pa.Schema | None) -> Iterator[pa.RecordBatch]:
        arrays, limit = self._selected(split.file), self.source.max_record_bytes
        if not arrays:  # The first array tells how many rows the file has.
            for name, member in islice(_arrays_in(split.file).items(), 1):
                with closing(member.open()) as stream:
                    yield no_columns(self._header(name, member, stream).rows)
            return
        with ExitStack() as stack:
            streams = {name: stack.enter_context(closing(m.open())) for name, m in arrays.items()}
            headers = {name: self._header(name, arrays[name], streams[name]) for name in arrays}
            self._check(split.file, headers)
            step = _rows_per_chunk(sum(h.row_bytes for h in headers.values()), split, self.source)
            runs = [_streamed(arrays[n], headers[n], streams[n], step, limit) for n in arrays]
            wanted = {field.name: field.type for field in schema or ()}
            for values in zip(*runs, strict=True):
                rows = min(map(len, values))  # An array that is cut short raises on the next turn.
                columns = [
                    _column_of(arrays[name], headers[name], own[:rows], wanted.get(name))
                    for name, own in zip(arrays, values, strict=True)
                ]
                yield pa.RecordBatch.from_arrays(columns, list(arrays))

    def chunks(
        self, split: Split, schema: pa.Schema | None, first: int
    ) -> Iterator[pa.RecordBatch]:
        return islice(self.read(split, schema), first, None)

    def _selected(self, file: File) -> dict[str, ZipMember]:
        columns = self.source.columns
        return {n: m for n, m in _arrays_in(file).items() if columns is None or n in columns}

    def _header(self, name: str, member: ZipMember, stream: Stream) -> NpyHeader:
        try:
            header = _read_header(stream, self.source, name)
        except NpyRefusal as refusal:
            raise refusal.error(member, _PICK) from None
        if header is None:
            raise ReadError(member.path, "is empty", remedy=_PICK)
        return header

    def _check(self, file: File, headers: dict[str, NpyHeader]) -> None:
        if len({header.rows for header in headers.values()}) > 1:
            counts = [f"{name} has {header.rows:,}" for name, header in headers.items()]
            cause = f"its arrays differ in their numbers of rows: {', '.join(counts[:16])}"
            raise ReadError(file.path, cause, remedy=_PICK)
        limit = self.source.max_record_bytes
        held = (h.end - h.start if h.fortran else h.row_bytes for h in headers.values())
        if sum(held) > limit:
            cause = (
                "a row, with any arrays in Fortran order, is longer than max_record_bytes "
                f"({limit:,})"
            )
            raise ReadError(file.path, cause, remedy="Pass columns=, or raise max_record_bytes=.")


def _arrays_in(file: File) -> dict[str, ZipMember]:
    """A file's arrays by name, in the order in which they were saved."""
    members = sorted(members_of(file), key=lambda member: member.entry.header_offset)
    arrays = [member for member in members if member.entry.filename.endswith(".npy")]
    return {member.entry.filename.removesuffix(".npy"): member for member in arrays}


def _read_header(stream: Stream, source: Source, column: str) -> NpyHeader | None:
    return read_header(stream, source.max_record_bytes, column, source.types.get(column))


def _whole(file: File, viewable: bool) -> Split:
    split = Split.whole(file, divisible=True)
    return replace(split, mapped=not file.is_remote, viewable=True) if viewable else split


def _values(split: Split, opened: _OpenArray, header: NpyHeader, rows: range) -> npt.NDArray[Any]:
    file = split.file
    if opened.pages is None and not file.is_remote and (split.mapped or header.fortran):
        opened.pages = map_bytes(file, "its values") if header.end <= (file.size or 0) else None
    if opened.pages is not None:
        return _view_values(header, opened.pages[header.start : header.end])[rows.start : rows.stop]
    data = allocate(len(rows) * header.row_bytes)
    if header.fortran:  # Each value of a row lies in another column, as long as the array.
        size = header.dtype.itemsize
        starts = range(header.start, header.end, header.rows * size)
        ranges = [(start + rows.start * size, start + rows.stop * size) for start in starts]
        columns = fetch(file, ranges, what="its values")
        for part, column in zip(data.reshape(len(ranges), -1), columns, strict=True):
            part[:] = np.frombuffer(column, np.uint8)
    else:
        start = header.start + rows.start * header.row_bytes
        with closing(file.open(start, start + len(data))) as stream:
            if read_fully(stream, data) < len(data):
                raise changed(file)
    return _view_values(header, data)


def _rows_in(header: NpyHeader, split: Split, source: Source) -> range:
    """The split's rows, with both ends rounded up, less any that a truncated file lacks."""
    multiple = source.splitting.row_multiple
    stored = ((split.file.size or 0) - header.start) // header.row_bytes
    whole = 0 if header.fortran and stored < header.rows else min(stored, header.rows)
    first = ceil_div(split.start - header.start, header.row_bytes * multiple) * multiple
    stop = ceil_div(split.stop - header.start, header.row_bytes * multiple) * multiple
    return range(max(first, 0), min(stop, whole))


def _batch(
    file: File, header: NpyHeader, values: npt.NDArray[Any], schema: pa.Schema | None
) -> pa.RecordBatch:
    wanted = schema.types[0] if schema else None
    return pa.RecordBatch.from_arrays([_column_of(file, header, values, wanted)], [_COLUMN])


def _view_values(header: NpyHeader, data: Bytes) -> npt.NDArray[Any]:
    order: Any = "F" if header.fortran else "C"
    return data.view(header.dtype).reshape((-1, *header.row_shape), order=order)


def _rows_per_chunk(row_bytes: int, split: Split, source: Source) -> int:
    multiple = source.splitting.row_multiple
    return max(1, split.chunk_bytes // row_bytes // multiple) * multiple


def _streamed(
    file: File, header: NpyHeader, stream: Stream, step: int, limit: int, eager: bool = False
) -> Iterator[npt.NDArray[Any]]:
    """Yield the rows that follow a header, `step` at a time. Nothing may follow them."""
    if header.fortran and header.end - header.start > limit:
        raise ReadError(
            file.path,
            "a streamed array in Fortran order must be held whole, and this one is "
            f"longer than max_record_bytes ({limit:,})",
            remedy="Save it with np.ascontiguousarray, or raise max_record_bytes=.",
        )
    for values in _runs(file, header, stream, header.rows if header.fortran else step, eager):
        for first in range(0, len(values), step):
            yield values[first : first + step]
    if stream.readinto(bytearray(1)):
        raise _wrong_size(file, header, header.end + 1)


def _runs(
    file: File, header: NpyHeader, stream: Stream, step: int, eager: bool
) -> Iterator[npt.NDArray[Any]]:
    """Yield a stream's rows, `step` at a time, or as they come if `eager`."""
    size = header.row_bytes
    for first in range(0, header.rows, step):
        data = allocate(min(step, header.rows - first) * size)
        held, given, failure = 0, 0, None
        while held < len(data) and not failure:
            try:
                count = stream.readinto(data[held:])
                if not count:
                    raise _wrong_size(file, header, header.start + first * size + held)
                held += count
            except ReadError as error:  # It is raised after the whole rows before it.
                failure = error
            if held == len(data) or ((eager or failure) and not header.fortran):
                whole = held - held % size
                if whole > given:
                    yield _view_values(header, data[given:whole])
                given = whole
        if failure:
            raise failure


def _column_of(
    file: File, header: NpyHeader, values: npt.NDArray[Any], wanted: pa.DataType | None
) -> pa.Array:
    with reading(file, "its values"):
        column = to_arrow(values, header.type)
    retyped = isinstance(wanted, pa.FixedShapeTensorType) and wanted != header.type
    if wanted is not None and retyped and wanted == shaped(wanted.value_type, header.row_shape):
        return column.storage  # Only the values' type differs, and the caller casts them.
    return column


def _common_shape(value_type: pa.DataType, headers: dict[str, NpyHeader]) -> pa.DataType:
    """Rows of one axis may differ in length. Any other difference would change their meaning."""
    (first, shape), *rest = sorted((path, header.row_shape) for path, header in headers.items())
    others = {path: other for path, other in rest if other != shape}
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
