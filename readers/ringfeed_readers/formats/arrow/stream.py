"""Arrow IPC data read in order, from any file or pipe."""

import warnings
from collections.abc import Iterator
from contextlib import closing

import pyarrow as pa

from ...errors import ReadError
from ...files.file import File
from ...files.streams import read_fully
from ...memory import allocate
from ..common import COPY_AGAIN, reading
from .footer import CONTINUATION, MAGIC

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


def stream_schema(file: File) -> pa.Schema:
    """The schema at the start of a file, which has no columns if the file is empty."""
    with closing(_Input(file)) as source, reading(file, "its Arrow schema"):
        _skip_magic(source, file)
        if not source.peek(1):
            return pa.schema([])
        return pa.ipc.open_stream(source, options=_OPTIONS).schema


def stream_batches(file: File) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Each record batch, not yet validated, and its offset. One stream may follow another."""
    with closing(_Input(file)) as source:
        has_footer = _skip_magic(source, file)
        while source.peek(1):
            with reading(file, "an Arrow schema", source.offset):
                reader = pa.ipc.open_stream(source, options=_OPTIONS)
            while True:
                offset = source.offset
                with reading(file, "a record batch", offset):
                    batch = next(reader, None)
                if batch is None:
                    break
                yield offset, batch
            if has_footer:
                break
            if source.ended:  # the format lets a writer end this way, so it can't be refused
                warnings.warn(
                    f"{file.path!r} has no end-of-stream marker: it is cut short, or its writer "
                    "wasn't closed.",
                    stacklevel=1,
                )
                break
        if has_footer:
            _check_end(source, file)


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
