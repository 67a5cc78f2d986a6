"""The `lines` format and `TextLineRecordReader`: text with a record on each line."""

import codecs
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from .. import _lines
from ..errors import ReadError, damaged
from ..framing import (
    LF,
    READ_SIZE,
    LineCut,
    RecordReader,
    byte_ranges,
    cut_frames,
    error_in,
    line_frames,
    line_number,
    read_exactly,
    without_bom,
)
from ..io.file import Transcoded
from ..memory import Bytes, Indices, allocate, ceil_div
from ..reader import MAX_RECORD_BYTES, Frame, FramedReader, Source, Split

_MAX_COLUMN_BYTES = 2**31 - 1  # Arrow's string offsets are int32
_SAMPLE_BYTES = 16 << 10
_PIECE_BYTES = 512 << 10
_PIECE_OVERHANG = 16 << 10


class LinesFormat(FramedReader):
    r"""A row for each line, in the column `text`.

    >>> from ringfeed_readers import File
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
        self._schema = pa.schema({"text": pa.binary() if encoding is None else pa.string()})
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
        capacity, read_size = self.buffer_capacity, self.read_size
        if capacity and (split.eager or not self.source.splitting.same_everywhere):
            split = replace(split, chunk_bytes=min(split.chunk_bytes, capacity))
        elif capacity:  # a resume may change the capacity, so it must move no frame's end
            read_size = min(capacity, read_size or capacity)
        open_stream = None
        if self.encoding and self._transcodes:
            open_stream = partial(Transcoded, split.file, self.encoding, self.read_size)
        limit = self.source.max_record_bytes
        frames = line_frames(
            split, self.delimiter, limit, read_size=read_size, open_stream=open_stream
        )
        converts = self._strips_cr and self.source.splitting.cleans_text
        return map(_with_feeds, frames) if converts else frames

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        local = split.file.is_seekable and not split.file.is_remote
        if not local or self._transcodes or self.buffer_capacity or self.read_size:
            yield from super().read(split, schema)
            return
        for part in byte_ranges(split):
            batch = self._read_in_pieces(part)
            if batch is None:
                yield from super().read(part, schema)
            else:
                yield batch

    def _read_in_pieces(self, split: Split) -> pa.RecordBatch | None:
        """Decode a byte range with no frame in between. None leaves an unusual range to frames."""
        room = split.stop - split.start + _PIECE_OVERHANG
        if not 2 * _PIECE_BYTES < room < _MAX_COLUMN_BYTES:
            return None
        if self.source.max_record_bytes < _PIECE_BYTES:
            return None
        column = None
        for piece in _line_pieces(split, self.delimiter):
            if piece is None:
                return None
            if column is None:
                column = _TextColumn(_likely_rows(piece, self.delimiter, room), room)
                if self._strips_bom and not split.start:
                    piece = without_bom(Frame(split.file, 0, piece)).data
            try:
                if self._append(column, piece):
                    return None
            except _lines.TooManyLines:
                return None
        return column.batch(self._schema) if column else None

    def record_starts(self, frame: Frame) -> Indices:
        first = without_bom(frame).offset - frame.offset if self._strips_bom else 0
        ends = np.frombuffer(_lines.ends(frame.data, self.delimiter), np.int64)
        starts: Indices = np.concatenate([[first], ends])
        return starts[starts < len(frame.data)]

    def decode(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        if self._strips_bom:
            frame = without_bom(frame)
        if len(frame.data) > _MAX_COLUMN_BYTES:
            cause = "a line is too long for an Arrow column, which holds 2 GiB"
            raise error_in(frame, 0, cause, "Check delimiter=.")
        data = frame.data
        try:
            column = _TextColumn(_likely_rows(data, self.delimiter, len(data)), len(data))
            invalid = self._append(column, data)
        except _lines.TooManyLines:
            column = _TextColumn(_lines.count(data, self.delimiter) + 1, len(data))
            invalid = self._append(column, data)
        for index, position in invalid:
            damaged(self._undecodable(frame, index, position))
        return column.batch(self._schema)

    def _append(self, column: "_TextColumn", data: Bytes) -> list[tuple[int, int]]:
        """Append the valid lines. Return each other line's index, and its bad byte's offset."""
        rules = self.delimiter, self._strips_cr, self.encoding is not None
        column.rows, invalid = _lines.split(
            data, *rules, column.offsets, column.values, column.rows
        )
        return invalid

    def _undecodable(self, frame: Frame, index: int, position: int) -> ReadError:
        recount = not self.source.skip_errors
        line = line_number(frame, index, recount=recount, delimiter=self.delimiter)
        remedy = "Pass the file's encoding=, or encoding=None for bytes."
        if self._transcodes:  # the frame's offsets and bytes aren't the file's
            cause = f"the text is not {self.encoding}"
            return ReadError(frame.file.path, cause, line=line, remedy=remedy)
        cause = f"the text is not UTF-8 at byte 0x{frame.data[position]:02x}"
        return error_in(frame, position, cause, remedy, line)


class TextLineRecordReader(RecordReader):
    r"""The records of a file or FIFO, without their delimiters and otherwise untouched.

    >>> path = tmp_path / "a.txt"
    >>> _ = path.write_bytes(b"one\r\n\nthree")
    >>> with TextLineRecordReader(path) as reader:
    ...     reader.read_record(), list(reader), reader.read_record()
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
        super().__init__(
            path, file_creation_timeout=file_creation_timeout, max_record_bytes=max_record_bytes
        )
        self._delimiter = _one_byte(delimiter)
        self._capacity, self._read_size = buffer_capacity, read_size

    def _open(self, split: Split) -> Generator[Frame, None, None]:
        limit, eager = self.max_record_bytes, not os.path.isfile(split.file.path)
        split = replace(split, chunk_bytes=self._capacity, eager=eager)
        return cut_frames(split, LineCut(self._delimiter, limit), limit, read_size=self._read_size)

    def _unpack(self, frame: Frame) -> list[bytes]:
        records = frame.data.tobytes().split(bytes([self._delimiter]))
        return records if records[-1] else records[:-1]


class _TextColumn:
    """A string column being filled. Its offsets and values are aligned, in one allocation."""

    def __init__(self, max_rows: int, max_bytes: int) -> None:
        head = 64 * ceil_div(4 * (max_rows + 1), 64)
        memory = allocate(head + max_bytes)
        self.offsets = memory[:head].view(np.int32)
        self.values = memory[head:]
        self.rows = 0

    def batch(self, schema: pa.Schema) -> pa.RecordBatch:
        offsets = self.offsets[: self.rows + 1]
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.values[: offsets[-1]])]
        column = pa.Array.from_buffers(schema.types[0], self.rows, buffers, null_count=0)
        return pa.RecordBatch.from_arrays([column], schema=schema)


def _with_feeds(frame: Frame) -> Frame:
    """End the lines of a file that has no LF at its CRs. Such a file is always one frame."""
    if frame.offset or _lines.find(frame.data, LF) < len(frame.data):
        return frame
    return replace(frame, data=np.frombuffer(frame.data.tobytes().replace(b"\r", b"\n"), np.uint8))


def _line_pieces(split: Split, delimiter: int) -> Iterator[Bytes | None]:
    """Read a byte range's lines a few at a time, through one buffer that stays in the CPU's cache.

    Each piece is overwritten by the next. The range must be larger than `_PIECE_BYTES`, and the
    pieces take at most `_PIECE_OVERHANG` more than the range. None means that a line is too long.
    """
    file, buffer = split.file, allocate(_PIECE_BYTES)
    assert file.size is not None
    base, held = max(0, split.start - 1), 0  # the buffer holds the file's bytes from `base`
    reach = min(split.stop + _PIECE_OVERHANG, file.size)
    with closing(file.open(base, reach)) as stream:
        while True:
            data = buffer[: reach - base]
            read_exactly(file, stream, base + held, data[held:], None)
            first = _lines.find(data, delimiter) + 1 if base < split.start else 0
            last = _lines.find(data, delimiter, split.stop - 1 - base)
            if last < len(data) or base + len(data) == file.size:
                yield data[first : last + 1]
                return
            end = _lines.last_end(data, delimiter)
            held = len(data) - end
            if base + len(data) == reach or max(first, held) > _PIECE_OVERHANG:
                yield None
                return
            yield data[first:end]
            buffer[:held] = data[end:]
            base += end


def _likely_rows(data: Bytes, delimiter: int, size: int) -> int:
    """Estimate the lines in `size` bytes like `data`, plus half. A full count would cost more."""
    sample = data[:_SAMPLE_BYTES]
    return 64 + 3 * _lines.count(sample, delimiter) * size // (2 * len(sample) or 1)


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
