"""Reading whole Arrow record batches, and checking that their rows are valid and not too long.

The IPC reader trusts offsets, indices and lengths, and a bad one would crash whoever used it. The
cost of each check follows the rows that were asked for, and not their record batch.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from pyarrow import types

from ...errors import ReadError, damaged
from ...forks import cached_property
from ...io.file import File
from ...io.streams import read_fully
from ...memory import LIST_CLASSES, Indices, allocate
from ...places import numbered
from ...reader import Source
from ..common import BYTES_TYPES, COPY_AGAIN, VIEW_TYPES, ReadAt, offsets_of, reading, row_too_long
from .metadata import CONTINUATION, MAGIC, RECORD_BATCH, SCHEMA, ColumnNames, IpcLayout, IpcMessage

OFFSET_LISTS = (pa.ListType, pa.LargeListType)  # and so maps, but not list views

_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_DRAIN_BYTES = 64 << 10
_LARGE_BYTES = 16 << 20  # A smaller buffer is decoded, so that only its long rows are lost.
_BEST_RATIO = 1 << 15  # In Zstandard, 4 bytes can stand for 128 KiB.


def stream_schema(file: File) -> pa.Schema:
    """The schema at the start of a file, which has no columns if the file is empty."""
    with closing(_IpcInput(file)) as input, reading(file, "its Arrow schema"):
        input.skip_magic()
        if not input.peek(1):
            return pa.schema([])
        return pa.ipc.open_stream(input, options=_READ_OPTIONS).schema


def stream_rows(
    file: File, names: ColumnNames, source: Source, *, needs_end: bool = True
) -> Iterator[pa.RecordBatch]:
    """Yield the named columns of any file or pipe, validated and without their long rows."""
    limit, first = source.max_record_bytes, 0
    with closing(_IpcInput(file)) as input:
        has_footer = input.skip_magic()
        while input.peek(1):  # Streams may be concatenated.
            for offset, batch in _stream_batches(input, names, limit):
                rows = numbered(batch, first) if source.numbers_rows else batch
                yield from within_limit(rows, file, offset, limit)
                first += len(batch)
            if has_footer:
                break
            if input.ended:
                if needs_end:
                    raise no_end(file)
                break
        if has_footer:
            input.skip_footer()


def no_end(file: File) -> ReadError:
    """The format lets a writer leave the end marker out, but the usual ones do only if they die."""
    cause = "has no end-of-stream marker, so it is cut short or its writer wasn't closed"
    remedy = "Write or copy it again. If it is whole, pass end_marker=False."
    return ReadError(file.path, cause, remedy=remedy)


def _stream_batches(
    input: "_IpcInput", names: ColumnNames, limit: int
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield the offset and the validated columns of each record batch, up to the stream's end."""
    with reading(input.file, "an Arrow schema", input.offset):
        reader = _open_stream(_message_parts(input, names, limit))
    while True:
        offset = input.offset
        with reading(input.file, "a record batch", offset):
            if (batch := next(reader, None)) is None:
                return
            batch = select(batch, column_indices(batch.schema, names))
            check_batch(batch)
        yield offset, batch


def _message_parts(input: "_IpcInput", names: ColumnNames, limit: int) -> Iterator[pa.Buffer]:
    """Yield each message's length, header and body, but refuse a body with a row that is too long.

    pyarrow checks each part before it asks for the next, and stops asking at the stream's end.
    """
    schema = pa.schema([])
    while True:
        offset, length = input.offset, input.read(4)
        if bytes(length) == CONTINUATION:
            yield length
            length = input.read(4)
        yield length
        header = input.read(int.from_bytes(length, "little"))
        yield header
        message = IpcMessage(bytes(header))
        size, body = message.body_bytes(), None
        if message.kind == SCHEMA:
            schema = pa.ipc.read_schema(pa.py_buffer(b"".join([CONTINUATION, length, header])))
        elif message.kind == RECORD_BATCH and _may_hold_too_much(size, limit):
            body = input.read(size) if message.header().compressed else None
            if _states_too_much(
                message, schema, names, limit, pa.BufferReader(body or b"").read_at
            ):
                raise row_too_long(input.file, offset, limit)
        if size:
            yield input.read(size) if body is None else body


def _open_stream(parts: Iterable[pa.Buffer]) -> pa.ipc.RecordBatchStreamReader:
    return pa.ipc.open_stream(_JoinedBuffers(parts), options=_READ_OPTIONS)


class _JoinedBuffers:
    """Buffers as one file, with no copy: pyarrow views whatever a file object gives it."""

    closed = False

    def __init__(self, parts: Iterable[pa.Buffer]) -> None:
        self._parts, self._left = iter(parts), pa.py_buffer(b"")

    def read(self, size: int) -> pa.Buffer:
        part = self._left or next(self._parts, self._left)
        self._left = part[size:]
        return part[:size]


class _IpcInput:
    """A file's bytes as pyarrow wants them: a read comes short only at the end."""

    closed = False

    def __init__(self, file: File) -> None:
        self.file = file
        self._size = file.size if file.is_seekable else None
        self._stream = file.open()
        self._ahead = b""
        self.offset = 0
        self.ended = False

    def read(self, size: int) -> pa.Buffer:
        wanted = size if self._size is None else max(0, min(size, self._size - self.offset))
        data = allocate(wanted).data
        filled = min(wanted, len(self._ahead))
        data[:filled], self._ahead = self._ahead[:filled], self._ahead[filled:]
        filled += read_fully(self._stream, data[filled:])
        self.offset += filled
        self.ended = filled < size
        return pa.py_buffer(data[:filled])

    def peek(self, size: int) -> bytes:
        data: bytes = self.read(size).to_pybytes()
        self._ahead, self.offset = data + self._ahead, self.offset - len(data)
        return data

    def close(self) -> None:
        self._stream.close()

    def skip_magic(self) -> bool:
        """Return whether this is the file format: a stream between a magic and a footer."""
        path, start = self.file.path, self.peek(8)
        if start.startswith(b"FEA1"):
            remedy = "Write it again with pyarrow.feather.write_feather."
            raise ReadError(path, "is Feather version 1, which isn't Arrow IPC", remedy=remedy)
        if not start.startswith(MAGIC):
            # Streams from before Arrow 0.15 start with a length that pads the header to 8 bytes.
            if start and not start.startswith(CONTINUATION) and (start[0] % 4 or any(start[3:4])):
                raise ReadError(path, "is not Arrow IPC data", 0, remedy="Check format=.")
            return False
        self.read(8)
        while self.peek(8) == bytes(8):
            self.read(8)
        return True

    def skip_footer(self) -> None:
        """Read to the end, and raise unless that is the end of the file's own footer."""
        path, offset, tail, magics = self.file.path, self.offset, b"", 0
        while data := self.read(_DRAIN_BYTES).to_pybytes():
            magics += (tail + data).count(MAGIC + bytes(2))
            tail = (tail + data)[-len(MAGIC) - 1 :]
        if magics:
            remedy = "Send the stream format, or one file at a time."
            raise ReadError(path, "another Arrow file follows the first", offset, remedy=remedy)
        if not tail.endswith(MAGIC):
            raise ReadError(path, "is cut short: its footer is missing", offset, remedy=COPY_AGAIN)


class BatchesByIndex:
    """Any record batch that a layout lists. Its methods raise pyarrow's errors."""

    def __init__(self, layout: IpcLayout, stream: pa.NativeFile, source: Source) -> None:
        self._layout, self._stream = layout, stream
        self._names, self._limit = source.columns, source.max_record_bytes
        # These are the selected columns' places. A stream has none, as its schema may change.
        self.columns = None if layout.preludes else column_indices(layout.schema, self._names)

    def view(self, index: int) -> pa.RecordBatch:
        """Return all the columns of an uncompressed record batch, with nothing checked."""
        if self._layout.preludes:
            return self._open_stream_at(index).read_next_batch()
        return self._viewer.get_batch(index)

    def decode(self, index: int) -> pa.RecordBatch | None:
        """Return the selected columns, validated, or None after reporting too long a row."""
        layout, extent = self._layout, self._layout.extents[index]
        reader = self._open_stream_at(index) if layout.preludes else None
        schema = layout.schema if reader is None else reader.schema
        if _may_hold_too_much(extent.body, self._limit):
            message = IpcMessage.framed(self._stream.read_at(extent.header, extent.offset))
            read_at, body = self._stream.read_at, extent.offset + extent.header
            if _states_too_much(
                message, schema, self._names, self._limit, lambda size, at: read_at(size, body + at)
            ):
                damaged(row_too_long(layout.file, extent.offset, self._limit))
                return None
        if reader is None:
            batch = self._decoder.get_batch(index)
        else:
            batch = select(reader.read_next_batch(), column_indices(schema, self._names))
        check_batch(batch)
        return batch.select([]) if self.columns == [] else batch

    @cached_property
    def row_limit(self) -> "RowLimit":
        schema: pa.Schema = self._layout.schema
        kinds = schema.types
        selected = kinds if self.columns is None else [kinds[index] for index in self.columns]
        return RowLimit(self._layout.file, selected, self._limit)

    @cached_property
    def _viewer(self) -> pa.ipc.RecordBatchFileReader:
        return pa.ipc.open_file(self._stream, options=_READ_OPTIONS)

    @cached_property
    def _decoder(self) -> pa.ipc.RecordBatchFileReader:
        fields = self.columns
        if fields == [] and self._layout.schema:
            fields = [0]  # To pyarrow no fields means all, so one is read for the number of rows.
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        return pa.ipc.open_file(self._stream, options=options)

    def _open_stream_at(self, index: int) -> pa.ipc.RecordBatchStreamReader:
        """Open a stream of one record batch, after the schema and dictionaries that it needs."""
        messages = []
        for extent in self._layout.messages(index):
            self._stream.seek(extent.offset)
            messages.append(self._stream.read_buffer(extent.header + extent.body))
        return _open_stream(messages)


def column_indices(schema: pa.Schema, names: ColumnNames) -> list[int] | None:
    """Where the named columns are in a file, in the order asked. None stands for all columns."""
    if names is None:
        return None
    found = (schema.get_all_field_indices(name) for name in dict.fromkeys(names))
    return [index for indices in found for index in sorted(indices)]


def select(batch: pa.RecordBatch, columns: list[int] | None) -> pa.RecordBatch:
    if columns is None:
        return batch
    batch.validate()  # If no column were left, nothing would vouch for the batch's length.
    return batch.select(columns)


def check_batch(batch: pa.RecordBatch) -> None:
    """Raise unless all of a record batch is valid."""
    check_buffers(batch)
    for column in batch.columns:
        check_values(column)


def check_buffers(batch: pa.RecordBatch) -> None:
    """Raise unless the buffers are large enough and the null counts true. No value is read."""
    batch.validate()
    for column in batch.columns:
        _check_nulls(column)


def _check_nulls(array: pa.Array) -> None:
    type = array.type
    if isinstance(type, pa.BaseExtensionType):
        return _check_nulls(array.storage)
    if array.null_count and not types.is_null(type):
        # An array made without a null count takes it from the bitmap.
        bitmap = array.buffers()[0]
        counted = pa.Array.from_buffers(pa.bool_(), len(array), [bitmap, bitmap], -1, array.offset)
        if counted.null_count != array.null_count:
            raise pa.ArrowInvalid("a null count disagrees with its validity bitmap")
    if types.is_struct(type):
        for index in range(type.num_fields):
            _check_nulls(array.field(index))
    elif types.is_fixed_size_list(type) or isinstance(type, OFFSET_LISTS):
        _check_nulls(array.values)


def check_values(array: pa.Array) -> None:
    """Raise unless these rows are valid. Their record batch must have passed `check_buffers`."""
    if not len(array) or not needs_scan(array.type):
        return
    children = children_of(array)  # Arrow's own check of a slice covers its children whole.
    if children is None:
        array.validate(full=True)
    for child in children or ():
        check_values(child)


def needs_scan(type: pa.DataType) -> bool:
    """Whether a column can be invalid though its buffers are large enough."""
    if isinstance(type, pa.BaseExtensionType):
        return needs_scan(type.storage_type)
    if types.is_struct(type) or types.is_fixed_size_list(type):
        return any(needs_scan(type.field(index).type) for index in range(type.num_fields))
    return not (
        types.is_primitive(type) or types.is_decimal(type) or types.is_fixed_size_binary(type)
    )


def children_of(array: pa.Array) -> list[pa.Array] | None:
    """The slices of its children that an extension, struct or list uses. Other types give None."""
    type = array.type
    if isinstance(type, pa.BaseExtensionType):
        return [array.storage]
    if types.is_struct(type):
        return [array.field(index) for index in range(type.num_fields)]
    if types.is_fixed_size_list(type):
        return [array.values.slice(array.offset * type.list_size, len(array) * type.list_size)]
    if not isinstance(type, OFFSET_LISTS):
        return None
    offsets = offsets_of(array)
    start, stop, values = int(offsets[0]), int(offsets[-1]), array.values
    if start < 0 or stop > len(values) or (offsets[1:] < offsets[:-1]).any():
        raise pa.ArrowInvalid("a list's offsets are out of order or out of bounds")
    return [values.slice(start, stop - start)]


def views_of(array: pa.Array) -> npt.NDArray[np.int32]:
    """Each view's length, prefix, buffer and offset. A null's view means nothing, and is zeroed."""
    views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
    if not array.null_count:
        return views.reshape(-1, 4)
    is_valid = array.is_valid().to_numpy(zero_copy_only=False)
    return np.where(is_valid[:, None], views.reshape(-1, 4), 0)


def _may_hold_too_much(body_bytes: int, limit: int) -> bool:
    """Whether a record batch's body is so large that `_states_too_much` is worth asking."""
    return body_bytes * _BEST_RATIO > max(limit, _LARGE_BYTES)


def _states_too_much(
    message: IpcMessage, schema: pa.Schema, names: ColumnNames, limit: int, read_body: ReadAt
) -> bool:
    """Whether a buffer is so large that some row must be too long. Nothing is decompressed.

    `read_body` is called only if the body is compressed, for the sizes that its buffers state.
    """
    rows, compressed = message.header()
    most, stored = max(rows * limit + 64, _LARGE_BYTES), message.body_bytes()  # 64 for padding
    ratio = _BEST_RATIO if compressed else 1
    if not rows or stored * ratio <= most:
        return False
    for offset, size, is_shared in message.buffers(schema, names) or ():
        if is_shared or size * ratio <= most or not 0 <= offset <= stored - size:
            continue
        stated = int.from_bytes(read_body(8, offset), "little", signed=True) if compressed else size
        if stated > most:
            return True
    return False


def within_limit(
    batch: pa.RecordBatch, file: File, offset: int, limit: int
) -> Iterable[pa.RecordBatch]:
    """Leave out the long rows of a whole record batch, and report each as damage."""
    if batch.get_total_buffer_size() <= limit:
        return [batch]
    return RowLimit(file, batch.schema.types, limit).kept(batch, offset)


class RowLimit:
    """Measures rows with columns of some types. A row's size is that of its selected values."""

    def __init__(self, file: File, kinds: list[pa.DataType], limit: int) -> None:
        self._file, self._limit = file, limit
        self._fixed_bytes = sum(_bits(type) for type in kinds if not needs_scan(type)) // 8
        # These columns' values may differ in size.
        self.varying = [index for index, type in enumerate(kinds) if needs_scan(type)]

    def must_measure(self, layout: IpcLayout, index: int) -> bool:
        """No row is larger than its record batch, so an ordinary batch is never measured."""
        if layout.extents[index].body + layout.dictionary_bytes <= self._limit:
            return False
        return bool(self.varying) or self._fixed_bytes > self._limit

    def kept(self, batch: pa.RecordBatch, offset: int) -> Iterator[pa.RecordBatch]:
        """Yield the runs of rows within the limit, and report each other row as damage.

        Only offsets, views and indices are read.
        """
        start = 0
        if self._sizes(batch, np.array([0, len(batch)]))[0] > self._limit:
            sizes = self._sizes(batch, np.arange(len(batch) + 1))
            for row in np.flatnonzero(sizes > self._limit).tolist():
                if row > start:
                    yield batch.slice(start, row - start)
                damaged(row_too_long(self._file, offset, self._limit))
                start = row + 1
        if start < len(batch):
            yield batch.slice(start)

    def _sizes(self, batch: pa.RecordBatch, bounds: Indices) -> Indices:
        """The bytes of the rows between each two bounds."""
        sizes = np.diff(bounds) * self._fixed_bytes
        for index in self.varying:
            sizes += _bytes_between(batch.column(index), bounds[:-1], bounds[1:])
        return sizes


def _bits(type: pa.DataType) -> int:
    """The bits of one value of a type with a fixed size."""
    if isinstance(type, pa.BaseExtensionType):
        return _bits(type.storage_type)
    if types.is_struct(type):
        return sum(_bits(field.type) for field in type)
    if types.is_fixed_size_list(type):
        return int(type.list_size) * _bits(type.value_type)
    return 0 if types.is_null(type) else int(type.bit_width)


def _bytes_between(array: pa.Array, starts: Indices, stops: Indices) -> Indices:
    """The bytes of the values from each start to its stop. Both may come from damaged offsets."""
    if not len(starts):
        return starts
    starts, stops = starts.clip(0, len(array)), stops.clip(0, len(array))
    first, last = int(min(starts.min(), stops.min())), int(max(starts.max(), stops.max()))
    if first == last:
        return np.zeros_like(starts)
    array, starts, stops = array.slice(first, last - first), starts - first, stops - first
    type = array.type
    if not needs_scan(type):
        return (stops - starts) * _bits(type) // 8
    if isinstance(type, pa.BaseExtensionType):
        return _bytes_between(array.storage, starts, stops)
    if types.is_struct(type):
        members = [_bytes_between(array.field(i), starts, stops) for i in range(type.num_fields)]
        return sum(members, np.zeros_like(starts))
    if types.is_fixed_size_list(type):
        size, skip = type.list_size, array.offset
        return _bytes_between(array.values, (starts + skip) * size, (stops + skip) * size)
    if isinstance(type, OFFSET_LISTS) or (type in BYTES_TYPES and type not in VIEW_TYPES):
        offsets = offsets_of(array)
        starts, stops = offsets[starts].astype(np.int64), offsets[stops].astype(np.int64)
        if type in BYTES_TYPES:
            return stops - starts
        return _bytes_between(array.values, starts, stops)
    ends = np.concatenate([[0], np.cumsum(_bytes_of_each(array), dtype=np.int64)])
    sizes: Indices = ends[stops] - ends[starts]
    return sizes


def _bytes_of_each(array: pa.Array) -> Indices:
    """The bytes of each value, for the types whose values don't lie in order."""
    type, rows = array.type, np.arange(len(array))
    if type in VIEW_TYPES:
        return views_of(array)[:, 0].astype(np.int64)
    if types.is_dictionary(type):
        indices = array.indices.cast(pa.int64(), safe=False).fill_null(-1).to_numpy()
        return _bytes_between(array.dictionary, indices, indices + 1)
    if types.is_run_end_encoded(type):
        runs = np.searchsorted(array.run_ends.to_numpy(), rows + array.offset, side="right")
        return _bytes_between(array.values, runs, runs + 1)
    if types.is_union(type):
        codes = np.frombuffer(array.buffers()[1], np.int8, len(array), array.offset)
        if type.mode == "dense":
            offsets = np.frombuffer(array.buffers()[2], np.int32, len(array), 4 * array.offset)
            rows = offsets.astype(np.int64)
        sizes = np.zeros(len(array), np.int64)
        for index, code in enumerate(type.type_codes):
            own = codes == code
            sizes[own] = _bytes_between(array.field(index), rows[own], rows[own] + 1)
        return sizes
    if isinstance(type, LIST_CLASSES):  # a list view
        starts = array.offsets.to_numpy().astype(np.int64)
        return _bytes_between(array.values, starts, starts + array.sizes.to_numpy())
    return np.zeros(len(array), np.int64)
