"""Reading whole Arrow record batches: in order from any file or pipe, or by their indices."""

import warnings
from collections.abc import Iterator
from contextlib import closing

import pyarrow as pa

from ...errors import ReadError, damaged
from ...io.file import File
from ...io.streams import read_fully
from ...memory import allocate
from ...places import numbered
from ...reader import Source
from ..common import COPY_AGAIN, reading, row_too_long
from .checks import (
    check_batch,
    check_buffers,
    column_indices,
    may_hold_too_much,
    select,
    states_too_much,
    within_limit,
)
from .metadata import CONTINUATION, MAGIC, RECORD_BATCH, IpcLayout, IpcMessage

READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_DRAIN_BYTES = 64 << 10


def stream_schema(file: File) -> pa.Schema:
    """The schema at the start of a file, which has no columns if the file is empty."""
    with closing(_IpcInput(file)) as input, reading(file, "its Arrow schema"):
        _skip_magic(input, file)
        if not input.peek(1):
            return pa.schema([])
        return pa.ipc.open_stream(input, options=READ_OPTIONS).schema


def stream_rows(
    file: File, names: tuple[str, ...] | None, source: Source
) -> Iterator[pa.RecordBatch]:
    """Yield the named columns of each record batch, validated and without their long rows."""
    limit, first = source.max_record_bytes, 0
    for offset, batch in _stream_batches(file, names, limit):
        with reading(file, "a record batch", offset):
            batch = select(batch, column_indices(batch.schema, names))
            check_batch(batch)
        if source.numbers_rows:
            batch = numbered(batch, first)
        first += len(batch)
        yield from within_limit(batch, file, offset, limit)


def warn_of_no_end(file: File) -> None:
    """The format lets a writer leave the end marker out, so its absence can't be an error."""
    warnings.warn(
        f"{file.path!r} has no end-of-stream marker: it is cut short, or its writer wasn't closed.",
        stacklevel=1,
    )


def _stream_batches(
    file: File, names: tuple[str, ...] | None, limit: int
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield each record batch, not yet validated, after its offset. Streams may be concatenated."""
    with closing(_IpcInput(file)) as input:
        has_footer = _skip_magic(input, file)
        while input.peek(1):
            limited = _LimitedInput(input, file, names, limit)
            with reading(file, "an Arrow schema", input.offset):
                reader = pa.ipc.open_stream(limited, options=READ_OPTIONS)
            limited.schema = reader.schema
            while True:
                offset = input.offset
                with reading(file, "a record batch", offset):
                    batch = next(reader, None)
                if batch is None:
                    break
                yield offset, batch
            if has_footer:
                break
            if input.ended:
                warn_of_no_end(file)
                break
        if has_footer:
            _check_end(input, file)


class _IpcInput:
    """A file's bytes as pyarrow wants them: a read comes short only at the end."""

    closed = False

    def __init__(self, file: File) -> None:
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


class _LimitedInput:
    """An `_IpcInput` that refuses a record batch whose header shows a row to be too long.

    pyarrow reads a message's length, its header and its body, each with one call.
    """

    closed = False

    def __init__(
        self, input: _IpcInput, file: File, names: tuple[str, ...] | None, limit: int
    ) -> None:
        self._input, self._file, self._names, self._limit = input, file, names, limit
        self._length = self._header = pa.py_buffer(b"")  # the two most recent reads
        self.schema = pa.schema([])

    def read(self, size: int) -> pa.Buffer:
        if may_hold_too_much(size, self._limit) and (message := self._record_batch(size)):
            data = self._read_body(message, size)
        else:
            data = self._input.read(size)
        self._length, self._header = self._header, data
        return data

    def _record_batch(self, size: int) -> IpcMessage | None:
        """If a read of `size` bytes is for a record batch's body, return that batch's header."""
        if len(self._length) != 4 or int.from_bytes(self._length, "little") != len(self._header):
            return None
        if len(self._header) <= 4:
            return None
        message = IpcMessage(self._header.to_pybytes())
        return message if message.kind == RECORD_BATCH and message.body_bytes() == size else None

    def _read_body(self, message: IpcMessage, size: int) -> pa.Buffer:
        offset = self._input.offset - len(self._header) - 8
        body = self._input.read(size) if message.header().compressed else None
        read = pa.BufferReader(body or b"").read_at
        if states_too_much(message, self.schema, self._names, self._limit, read):
            raise row_too_long(self._file, offset, self._limit)
        return self._input.read(size) if body is None else body


def _skip_magic(input: _IpcInput, file: File) -> bool:
    """Return whether this is the file format, which is a stream between a magic and a footer."""
    start = input.peek(8)
    if start.startswith(b"FEA1"):
        remedy = "Write it again with pyarrow.feather.write_feather."
        raise ReadError(file.path, "is Feather version 1, which isn't Arrow IPC", remedy=remedy)
    if not start.startswith(MAGIC):
        # Streams from before Arrow 0.15 start with a length that pads the header to 8 bytes.
        if start and not start.startswith(CONTINUATION) and (start[0] % 4 or any(start[3:4])):
            raise ReadError(file.path, "is not Arrow IPC data", 0, remedy="Check format=.")
        return False
    input.read(8)
    while input.peek(8) == bytes(8):
        input.read(8)
    return True


def _check_end(input: _IpcInput, file: File) -> None:
    offset, tail, magics = input.offset, b"", 0
    while data := input.read(_DRAIN_BYTES).to_pybytes():
        magics += (tail[-len(MAGIC) - 1 :] + data).count(MAGIC + bytes(2))
        tail = (tail + data)[-len(MAGIC) - 1 :]
    if magics:
        remedy = "Send the stream format, or one file at a time."
        raise ReadError(file.path, "another Arrow file follows the first", offset, remedy=remedy)
    if not tail.endswith(MAGIC):
        raise ReadError(file.path, "is cut short: its footer is missing", offset, remedy=COPY_AGAIN)


class BatchesByIndex:
    """The selected columns of any record batch that a layout lists. It raises pyarrow's errors."""

    def __init__(self, layout: IpcLayout, stream: pa.NativeFile, source: Source) -> None:
        self._layout, self._stream = layout, stream
        self._names, self._limit = source.columns, source.max_record_bytes
        self._columns = None if layout.preludes else column_indices(layout.schema, self._names)
        self._file_reader: pa.ipc.RecordBatchFileReader | None = None

    def view(self, index: int) -> pa.RecordBatch:
        """Return an uncompressed record batch whose buffers are checked, but not its values."""
        if self._layout.preludes:
            batch = self._open_stream_at(index).read_next_batch()
        else:
            batch = pa.ipc.open_file(self._stream, options=READ_OPTIONS).get_batch(index)
        batch = select(batch, column_indices(batch.schema, self._names))
        check_buffers(batch)
        return batch

    def decode(self, index: int) -> pa.RecordBatch | None:
        """Return a valid record batch, or None after reporting that its rows must be too long."""
        layout = self._layout
        reader = self._open_stream_at(index) if layout.preludes else None
        if self._states_too_much(index, layout.schema if reader is None else reader.schema):
            damaged(row_too_long(layout.file, layout.extents[index].offset, self._limit))
            return None
        if reader is not None:
            batch = select(reader.read_next_batch(), column_indices(reader.schema, self._names))
            check_batch(batch)
            return batch
        self._file_reader = self._file_reader or self._open_file()
        batch = self._file_reader.get_batch(index)
        check_batch(batch)
        return batch.select([]) if self._columns == [] else batch

    def _open_file(self) -> pa.ipc.RecordBatchFileReader:
        fields = self._columns
        if fields == [] and self._layout.schema:
            fields = [0]  # To pyarrow no fields means all, so one is read for the number of rows.
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        return pa.ipc.open_file(self._stream, options=options)

    def _states_too_much(self, index: int, schema: pa.Schema) -> bool:
        extent, read_at = self._layout.extents[index], self._stream.read_at
        if not may_hold_too_much(extent.body, self._limit):
            return False
        message = IpcMessage.framed(read_at(extent.header, extent.offset))
        body = extent.offset + extent.header
        return states_too_much(
            message, schema, self._names, self._limit, lambda size, at: read_at(size, body + at)
        )

    def _open_stream_at(self, index: int) -> pa.ipc.RecordBatchStreamReader:
        """Open a stream of one record batch, after the schema and dictionaries that it needs."""
        messages = []
        for extent in self._layout.messages(index):
            self._stream.seek(extent.offset)
            messages.append(self._stream.read_buffer(extent.header + extent.body))
        return pa.ipc.open_stream(_JoinedMessages(messages), options=READ_OPTIONS)


class _JoinedMessages:
    """Messages as one file, with no copy: pyarrow views whatever buffers a file object gives it."""

    closed = False

    def __init__(self, messages: list[pa.Buffer]) -> None:
        self._left = messages

    def read(self, size: int) -> pa.Buffer:
        if not self._left:
            return pa.py_buffer(b"")
        first = self._left.pop(0)
        if size < len(first):
            self._left.insert(0, first[size:])
        return first[:size]
