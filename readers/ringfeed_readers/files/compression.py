"""Files that are compressed whole: their names, their first bytes, and their streams."""

import bz2
import queue
import re
import threading
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import ReadError, is_shortage, read_error
from .local import LocalStream
from .streams import Leftover, Stream, read_fully

CODECS = ("gzip", "zlib", "zstd", "lz4", "bz2")
SUFFIXES = {
    **dict.fromkeys((".gz", ".gzip", ".tgz"), "gzip"),
    **dict.fromkeys((".zlib", ".zz", ".deflate"), "zlib"),
    **dict.fromkeys((".zst", ".zstd"), "zstd"),
    ".lz4": "lz4",
    ".bz2": "bz2",
    # Known only so that they are refused by name.
    ".xz": "xz",
    ".zip": "zip",
}
HEAD_BYTES = 4 << 10

_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zlib": re.compile(rb"\x78[\x01\x5e\x9c\xda]"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "lz4": re.compile(rb"\x04\x22\x4d\x18"),
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_BLOCK_BYTES = 256 << 10
_BZ2_READ_BYTES = 64 << 10
_UNWRITTEN = 0xF7  # in no UTF-8 text, and rare as a binary record's last byte
_POLL_SECONDS = 0.05


def codec_of(path: str, compression: str | None) -> str | None:
    """The codec that `compression=` means for a file.

    >>> codec_of("a.jsonl.ZST", "infer"), codec_of("a.gz", None), codec_of("a", "GZIP")
    ('zstd', None, 'gzip')
    """
    if compression is None:
        return None
    if compression == "infer":
        codec = SUFFIXES.get("." + path.rpartition(".")[2].lower()) if "." in path else None
        if codec and codec not in CODECS:
            raise ReadError(path, f"is compressed with {codec}", remedy=remedy_for(codec))
        return codec
    codec = SUFFIXES.get(f".{compression}".lower())
    if codec not in CODECS:
        known = ", ".join(map(repr, ("infer", None, *CODECS)))
        raise ValueError(f"compression must be one of {known}, not {compression!r}.")
    return codec


def recognize(head: bytes) -> str | None:
    """The codec of a file that starts with these `HEAD_BYTES`. It only ever words a refusal."""
    codec = next((codec for codec, magic in _MAGIC.items() if magic.match(head)), None)
    if codec not in ("gzip", "zlib"):
        return codec
    trial = zlib.decompressobj(32 + zlib.MAX_WBITS)  # a record's length can look like their magic
    try:
        trial.decompress(head)
    except zlib.error:
        return None
    return codec if trial.eof or len(head) >= HEAD_BYTES else None


def remedy_for(codec: str) -> str:
    """What to do about a file that turns out to have this codec."""
    if codec in CODECS:
        return f'Pass compression="{codec}".'
    return f"Unpack it first, or into a pipe: compression= takes {', '.join(CODECS)}."


class Decompressed:
    """A `Stream` of what `stored` expands to. The bytes before a cut come before its error."""

    def __init__(self, path: str, codec: str, stored: Stream, *, piped: bool = False) -> None:
        self._ready = Leftover()
        self._blocks: _Blocks | _Pump
        if piped and isinstance(stored, LocalStream):
            self._blocks = _Pump(path, codec, stored)
            # A thread must not be inside pyarrow when the interpreter ends.
            self._close: Callable[[], object] = weakref.finalize(self, self._blocks.close)
        else:
            self._blocks = _Blocks(path, codec, _Input(stored))
            self._close = self._blocks.close

    def readinto(self, buffer: Any, /) -> int:
        while not self._ready:
            if (piece := self._blocks.next()) is None:
                return 0
            self._ready = Leftover(piece)
        return self._ready.move_to(buffer)

    def close(self) -> None:
        self._close()


class _Input:
    """Stored bytes, as pyarrow asks for them. Only a pipe, which has `wait`, gives short reads."""

    closed = False

    def __init__(self, stream: Stream) -> None:
        self.stream, self.head = stream, b""
        self.wait: Callable[[], None] | None = None

    def read(self, size: int) -> memoryview:
        data = np.empty(size, np.uint8).data
        if self.wait:
            self.wait()
            count = self.stream.readinto(data)
        else:
            count = read_fully(self.stream, data)
        data = data[:count]
        if len(self.head) < HEAD_BYTES:
            self.head += data[: HEAD_BYTES - len(self.head)]
        return data

    def close(self) -> None:
        self.wait = None
        self.stream.close()


class _Bz2:
    """pyarrow's decoder fails on some member boundaries, and `bz2.open` drops damaged members."""

    def __init__(self, stored: _Input) -> None:
        self._stored = stored
        self._member: bz2.BZ2Decompressor | None = None
        self._unused = b""

    def readinto(self, buffer: Any, /) -> int:
        text, ended = b"", False
        while not text:
            if ended:
                raise OSError("Truncated")
            data, self._unused = self._unused, b""
            if not data and (not self._member or self._member.needs_input):
                data = self._stored.read(_BZ2_READ_BYTES).tobytes()
                if not data and not self._member:
                    return 0
                ended = not data
            self._member = self._member or bz2.BZ2Decompressor()
            text = self._member.decompress(data, len(buffer))
            if self._member.eof:
                self._unused, self._member = self._member.unused_data, None
        buffer[: len(text)] = text
        return len(text)

    def close(self) -> None:
        self._stored.close()


class _Blocks:
    """Decompresses a fixed amount at a time, so that no result depends on a caller's read sizes.

    pyarrow tells how much it wrote only when a read succeeds. So the block is first filled with a
    mark, and all that precedes the marks at its end is known to be data.
    """

    def __init__(self, path: str, codec: str, stored: _Input) -> None:
        self._path, self._codec, self._stored = path, codec, stored
        name = "gzip" if codec == "zlib" else codec  # it reads either header
        self._stream: Stream = (
            _Bz2(stored)
            if codec == "bz2"
            else pa.CompressedInputStream(pa.PythonFile(stored, "r"), name)
        )
        self._block = np.empty(_BLOCK_BYTES, np.uint8)
        self._offset = self._given = 0
        self._failure: ReadError | None = None

    def next(self) -> memoryview | None:
        """More bytes, valid until the next call, or None at the end."""
        if self._failure:
            raise self._failure
        self._block.fill(_UNWRITTEN)
        self._given = 0
        try:
            count = self._stream.readinto(self._block.data)
        except (ReadError, OSError, MemoryError, pa.ArrowException) as error:
            piece = self.written()
            self._failure = self._explain(error)
            return piece
        return self._give(count) if count else None

    def written(self) -> memoryview:
        """What an unfinished read has surely written, and no call has given yet."""
        rest = self._block[self._given :] != _UNWRITTEN
        count = len(rest) - int(rest[::-1].argmax()) if rest.any() else 0
        return self._give(self._given + count)

    def close(self) -> None:
        self._stream.close()

    def _give(self, stop: int) -> memoryview:
        piece = self._block.data[self._given : stop]
        self._offset += len(piece)
        self._given = stop
        return piece

    def _explain(self, error: Exception) -> ReadError:
        if isinstance(error, ReadError) or is_shortage(error):
            return read_error(error, self._path, "can't be decompressed", self._offset)
        codec, head, detail = self._codec, self._stored.head, str(error)
        if "too much memory" in detail:
            cause = "its zstd window is over 128 MiB, the most that pyarrow's decoder allows"
            remedy = "Compress it without --long, or read a pipe from `zstd -dc --long=31`."
        elif "Truncated" in detail:
            cause, remedy = f"the {codec} stream is cut short", "Copy it again."
        elif self._offset or _MAGIC[codec].match(head):
            cause, remedy = f"the {codec} stream is damaged ({detail})", "Copy it again."
        elif found := recognize(head):
            cause, remedy = f"is compressed with {found}, not {codec}", remedy_for(found)
        else:
            cause, remedy = f"is not {codec} data", "If it isn't compressed, pass compression=None."
        return ReadError(self._path, cause, self._offset, remedy=remedy)


class _Pump:
    """A pipe's blocks. pyarrow waits until a block is full, so it runs on a thread of its own.

    Whenever the pipe runs dry, that thread passes on what the block holds so far.
    """

    def __init__(self, path: str, codec: str, pipe: LocalStream) -> None:
        stored = _Input(pipe)
        stored.wait = self._wait
        self._pipe, self._blocks = pipe, _Blocks(path, codec, stored)
        self._pieces: queue.Queue[bytes | Exception | None] = queue.Queue(4)
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="ringfeed-decompress", daemon=True)
        self._thread.start()

    def next(self) -> memoryview | None:
        piece = self._pieces.get()
        if isinstance(piece, bytes):
            return memoryview(piece)
        self._pieces.put(piece)  # the end, and a failure, stay for any later call
        if piece:
            raise piece
        return None

    def close(self) -> None:
        self._closed = True
        if self._thread is not threading.current_thread():  # a collection may run on any thread
            self._thread.join()

    def _run(self) -> None:
        end = None
        try:
            while not self._closed and (piece := self._blocks.next()) is not None:
                self._put(piece.tobytes())
        except Exception as error:
            end = error
        self._blocks.close()
        self._put(end)

    def _wait(self) -> None:
        if not self._pipe.wait(0.001):
            self._put(self._blocks.written().tobytes())
            while not self._pipe.wait(_POLL_SECONDS):
                if self._closed:
                    raise OSError("closed")

    def _put(self, piece: bytes | Exception | None) -> None:
        while not self._closed:
            with suppress(queue.Full):
                return self._pieces.put(piece, timeout=_POLL_SECONDS)
