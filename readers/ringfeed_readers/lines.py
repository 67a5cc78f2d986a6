"""Text with a record on each line."""

import codecs
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from . import _lines
from .errors import ReadError, damaged
from .files import File
from .framing import READ_SIZE, cut_frames
from .line_framing import LF, LineCut, line_frames, line_number, without_bom
from .memory import Bytes, allocate
from .reader import MAX_RECORD_BYTES, Frame, FramedReader, Source, Split
from .transcoding import Transcoded

_MAX_COLUMN_BYTES = 2**31 - 1  # Arrow's string offsets are int32
_SAMPLE_BYTES = 16 << 10


class TextLineRecordReader:
    r"""The records of a file or FIFO, without their delimiters and otherwise untouched.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "a.txt")
    ...     _ = path.write_bytes(b"one\r\n\nthree")
    ...     with TextLineRecordReader(path) as reader:
    ...         reader.read_record(), list(reader), reader.read_record()
    (b'one\r', [b'', b'three'], None)

    It reads `read_size` bytes at a time into a buffer of `buffer_capacity`, which grows for a
    longer record. A FIFO's records come as soon as they are whole. The first read opens the
    file, and waits up to `file_creation_timeout` seconds for it to appear.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        delimiter: bytes | str = b"\n",
        buffer_capacity: int = 1 << 20,
        read_size: int = READ_SIZE,
        file_creation_timeout: float = 120,
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> None:
        _check_sizes(
            buffer_capacity=buffer_capacity, read_size=read_size, max_record_bytes=max_record_bytes
        )
        self._delimiter = _one_byte(delimiter)
        self._file = File(os.fspath(path), None, creation_timeout=file_creation_timeout)
        self._frames = cut_frames(
            self._file,
            LineCut(self._delimiter, max_record_bytes),
            buffer_capacity,
            max_record_bytes,
            eager=not os.path.isfile(path),
            read_size=read_size,
        )
        self._records: Iterator[bytes] = iter(())
        self._failure: BaseException | None = None

    def read_record(self) -> bytes | None:
        """The next record, or None at the end."""
        while (record := next(self._records, None)) is None:
            if self._failure:
                raise self._failure
            try:
                frame = next(self._frames, None)
            except BaseException as error:  # or a later call would take it for the file's end
                self._failure = error
                raise
            if frame is None:
                return None
            records = frame.data.tobytes().split(bytes([self._delimiter]))
            self._records = iter(records if records[-1] else records[:-1])
        return record

    def close(self) -> None:
        """Close the file. Reading is an error from then on."""
        self._frames.close()
        self._records = iter(())
        self._failure = ValueError(f"The reader of {self._file.path} is closed.")

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.read_record, None)

    def __enter__(self) -> "TextLineRecordReader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class LinesFormat(FramedReader):
    r"""A row for each line, in the column `text`.

    >>> reader = LinesFormat(Source(()))
    >>> frame = Frame(File("a.txt", 10), 0, np.frombuffer(b"one\r\n\ntwo\n", np.uint8))
    >>> reader.decode(frame, reader.schema()).to_pydict()
    {'text': ['one', '', 'two']}
    """

    suffixes = (".txt", ".text", ".log", ".lines")

    def __init__(
        self,
        source: Source,
        *,
        delimiter: bytes | str = b"\n",
        encoding: str | None = "utf-8",
        buffer_capacity: int | None = None,
        read_size: int | None = None,
    ) -> None:
        super().__init__(source)
        _check_sizes(buffer_capacity=buffer_capacity, read_size=read_size)
        self.delimiter, self.encoding = _one_byte(delimiter), _codec_name(encoding)
        self.buffer_capacity, self.read_size = buffer_capacity, read_size
        self._transcodes = self.encoding not in (None, "utf-8", "utf-8-sig")
        self._strips_cr = self.encoding is not None and self.delimiter == LF
        self._strips_bom = self._strips_cr or self.encoding == "utf-8-sig"
        self._type = pa.binary() if encoding is None else pa.string()
        self._schema = pa.schema({"text": self._type})
        if self._transcodes and self.delimiter > 0x7F:
            raise ValueError(
                f"With encoding={encoding!r} the delimiter must be an ASCII character, not "
                f"{delimiter!r}. Pass encoding=None to split the bytes."
            )

    def infer(self, frames: Iterable[Frame]) -> pa.Schema:
        return self._schema

    def splits(self) -> list[Split]:
        # In other encodings a byte's meaning can depend on the bytes before it.
        return [Split.whole(file, divisible=not self._transcodes) for file in self.source.files]

    def frames(self, split: Split) -> Iterator[Frame]:
        if self.buffer_capacity:
            split = replace(split, chunk_bytes=min(split.chunk_bytes, self.buffer_capacity))
        open_stream = None
        if self.encoding and self._transcodes:
            open_stream = partial(Transcoded, split.file, self.encoding, self.read_size)
        limit = self.source.max_record_bytes
        return line_frames(
            split, self.delimiter, limit, read_size=self.read_size, open_stream=open_stream
        )

    def decode(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        if self._strips_bom:
            frame = without_bom(frame)
        if len(frame.data) > _MAX_COLUMN_BYTES:
            cause = "a line is too long for an Arrow column, which holds 2 GiB"
            raise ReadError(frame.file.path, cause, frame.offset, remedy="Check delimiter=.")
        try:
            column, invalid = self._split(frame.data, _likely_rows(frame.data, self.delimiter))
        except _lines.TooManyLines:
            column, invalid = self._split(frame.data, _lines.count(frame.data, self.delimiter) + 1)
        for index, position in invalid:
            damaged(self._undecodable(frame, index, position))
        return pa.RecordBatch.from_arrays([column], schema=self._schema)

    def _split(self, data: Bytes, max_rows: int) -> tuple[pa.Array, list[tuple[int, int]]]:
        """The column, its offsets and values aligned in one allocation, and the lines left out."""
        head = -(-4 * (max_rows + 1) // 64) * 64
        memory = allocate(head + len(data))
        offsets, values = memory[:head].view(np.int32), memory[head:]
        validate = self.encoding is not None
        rows, invalid = _lines.split(
            data, self.delimiter, self._strips_cr, validate, offsets, values
        )
        buffers = [None, pa.py_buffer(offsets[: rows + 1]), pa.py_buffer(values[: offsets[rows]])]
        return pa.Array.from_buffers(self._type, rows, buffers, null_count=0), invalid

    def _undecodable(self, frame: Frame, index: int, position: int) -> ReadError:
        line = None
        if frame.line is not None:
            line = frame.line + index
        elif not self.source.skip_errors:
            line = line_number(frame, position, self.delimiter)
        remedy = "Pass the file's encoding=, or encoding=None for bytes."
        if self._transcodes:  # the frame's offsets and bytes aren't the file's
            return ReadError(
                frame.file.path, f"the text is not {self.encoding}", None, line, remedy
            )
        cause = f"the text is not UTF-8 at byte 0x{frame.data[position]:02x}"
        return ReadError(frame.file.path, cause, frame.offset + position, line, remedy)


def _likely_rows(data: Bytes, delimiter: int) -> int:
    """Half as many again as the first lines suggest. Slack costs less than a full count."""
    sample = data[:_SAMPLE_BYTES]
    return 64 + 3 * _lines.count(sample, delimiter) * len(data) // (2 * len(sample) or 1)


def _one_byte(delimiter: bytes | str) -> int:
    encoded = delimiter.encode() if isinstance(delimiter, str) else delimiter
    if not isinstance(encoded, bytes) or len(encoded) != 1:
        raise ValueError(f"delimiter must be one byte or one ASCII character, not {delimiter!r}.")
    return encoded[0]


def _codec_name(encoding: str | None) -> str | None:
    if encoding is None:
        return None
    try:
        "".encode(encoding)  # refuses codecs that aren't for text, such as "hex"
    except LookupError as error:
        remedy = "Pass a Python codec's name, or None for bytes."
        raise ValueError(f"encoding={encoding!r} is not a text encoding. {remedy}") from error
    return codecs.lookup(encoding).name


def _check_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and (not isinstance(size, int) or size < 1):
            raise ValueError(f"{name} must be a whole number of bytes, 1 or more, not {size!r}.")
