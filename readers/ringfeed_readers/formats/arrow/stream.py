"""Arrow IPC data read in order, from any file or pipe."""

import warnings
from collections.abc import Iterator
from contextlib import closing

import pyarrow as pa

from ...errors import ReadError
from ...io.file import File
from ...io.streams import read_fully
from ...memory import allocate
from ...places import numbered
from ...reader import Source
from ..common import COPY_AGAIN, reading
from .checks import checked_columns, selected
from .footer import CONTINUATION, MAGIC, RECORD_BATCH, Message
from .limits import may_hold_too_much, states_too_much, too_long, within_limit

_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_DRAIN_BYTES = 64 << 10


class _Input:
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
    """An `_Input` that refuses a record batch whose metadata shows a row to be too long.

    pyarrow reads a message's length, its metadata and its body, each with one call.
    """

    closed = False

    def __init__(
        self, input: _Input, file: File, names: tuple[str, ...] | None, limit: int
    ) -> None:
        self._input, self._file, self._names, self._limit = input, file, names, limit
        self._length = self._metadata = pa.py_buffer(b"")  # the last two reads
        self.schema = pa.schema([])

    def read(self, size: int) -> pa.Buffer:
        if may_hold_too_much(size, self._limit) and (message := self._record_batch(size)):
            data = self._read_body(message, size)
        else:
            data = self._input.read(size)
        self._length, self._metadata = self._metadata, data
        return data

    def _record_batch(self, size: int) -> Message | None:
        """The record batch whose body is next, if one's is."""
        if len(self._length) != 4 or int.from_bytes(self._length, "little") != len(self._metadata):
            return None
        if len(self._metadata) <= 4:
            return None
        message = Message(self._metadata.to_pybytes())
        return message if message.kind == RECORD_BATCH and message.body_bytes() == size else None

    def _read_body(self, message: Message, size: int) -> pa.Buffer:
        offset = self._input.offset - len(self._metadata) - 8
        body = self._input.read(size) if message.header().compressed else None
        columns = selected(self.schema, self._names)
        read = pa.BufferReader(body or b"").read_at
        if states_too_much(message, self.schema, columns, self._limit, read):
            raise too_long(self._file, offset, self._limit)
        return self._input.read(size) if body is None else body


def stream_schema(file: File) -> pa.Schema:
    """The schema at the start of a file, which has no columns if the file is empty."""
    with closing(_Input(file)) as source, reading(file, "its Arrow schema"):
        _skip_magic(source, file)
        if not source.peek(1):
            return pa.schema([])
        return pa.ipc.open_stream(source, options=_OPTIONS).schema


def stream_rows(
    file: File, names: tuple[str, ...] | None, source: Source
) -> Iterator[pa.RecordBatch]:
    """The named columns of each record batch, which are valid and hold no row that is too long."""
    limit, first = source.max_record_bytes, 0
    for offset, batch in _stream_batches(file, names, limit):
        with reading(file, "a record batch", offset):
            batch = checked_columns(batch, names)
        if source.numbers_rows:
            batch = numbered(batch, first)
        first += len(batch)
        yield from within_limit(batch, file, offset, limit)


def _stream_batches(
    file: File, names: tuple[str, ...] | None, limit: int
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Each record batch, not yet validated, and its offset. One stream may follow another."""
    with closing(_Input(file)) as source:
        has_footer = _skip_magic(source, file)
        while source.peek(1):
            limited = _LimitedInput(source, file, names, limit)
            with reading(file, "an Arrow schema", source.offset):
                reader = pa.ipc.open_stream(limited, options=_OPTIONS)
            limited.schema = reader.schema
            while True:
                offset = source.offset
                with reading(file, "a record batch", offset):
                    batch = next(reader, None)
                if batch is None:
                    break
                yield offset, batch
            if has_footer:
                break
            if source.ended:
                warn_of_no_end(file)
                break
        if has_footer:
            _check_end(source, file)


def warn_of_no_end(file: File) -> None:
    """The format lets a writer leave the marker out, so that can't be refused."""
    warnings.warn(
        f"{file.path!r} has no end-of-stream marker: it is cut short, or its writer wasn't closed.",
        stacklevel=1,
    )


def _skip_magic(source: _Input, file: File) -> bool:
    """The file format is a stream between a padded magic and a footer."""
    start = source.peek(8)
    if start.startswith(b"FEA1"):
        remedy = "Write it again with pyarrow.feather.write_feather."
        raise ReadError(file.path, "is Feather version 1, which isn't Arrow IPC", remedy=remedy)
    if not start.startswith(MAGIC):
        # Streams from before Arrow 0.15 start with a length that pads the header to 8 bytes.
        if start and not start.startswith(CONTINUATION) and (start[0] % 4 or any(start[3:4])):
            raise ReadError(file.path, "is not Arrow IPC data", 0, remedy="Check format=.")
        return False
    source.read(8)
    while source.peek(8) == bytes(8):
        source.read(8)
    return True


def _check_end(source: _Input, file: File) -> None:
    offset, tail, magics = source.offset, b"", 0
    while data := source.read(_DRAIN_BYTES).to_pybytes():
        magics += (tail[-len(MAGIC) - 1 :] + data).count(MAGIC + bytes(2))
        tail = (tail + data)[-len(MAGIC) - 1 :]
    if magics:
        remedy = "Send the stream format, or one file at a time."
        raise ReadError(file.path, "another Arrow file follows the first", offset, remedy=remedy)
    if not tail.endswith(MAGIC):
        raise ReadError(file.path, "is cut short: its footer is missing", offset, remedy=COPY_AGAIN)
