"""Telling a file's codec, and decompressing streams and blocks."""

import re
import sys
import threading
import zlib
from typing import Any

import pyarrow as pa

from ..errors import ReadError, is_shortage, read_error
from .streams import Leftover, Stream, read_fully

SUFFIXES = {
    **dict.fromkeys((".gz", ".gzip", ".tgz", ".bgz"), "gzip"),
    **dict.fromkeys((".zlib", ".zz", ".deflate"), "zlib"),
    **dict.fromkeys((".zst", ".zstd"), "zstd"),
    ".lz4": "lz4",
    ".bz2": "bz2",
    ".xz": "xz",
    ".zip": "zip",
}
HEAD_BYTES = 4 << 10  # how much of a file's start `recognize` needs

_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zlib": re.compile(rb"\x78[\x01\x5e\x9c\xda]"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "lz4": re.compile(rb"\x04\x22\x4d\x18"),
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "zip": re.compile(rb"PK\x03\x04[\x0a-\x3f]\x00..[\x00\x08]\x00", re.DOTALL),
}
_GZIP_FIRST_BYTE = 0x1F
_XZ_PADDING_UNIT = 4
_XZ_STATE_BYTES = 1 << 20  # its limit on memory counts more than the window

_MIN_WINDOW_LOG, _MAX_WINDOW_LOG = 20, 31
_MAX_WINDOW_BYTES = 1 << _MAX_WINDOW_LOG
_OVER_THE_WINDOW = ("too much memory", "memory usage limit")  # as zstd and xz put it

# Chunks of a format 1 state end where reads do, so neither size can change.
_BLOCK_BYTES = 256 << 10
_INPUT_BYTES = 64 << 10

_per_thread = threading.local()


def codec_of(path: str, compression: str | None) -> str | None:
    """The codec that `compression=` means for a file.

    >>> codec_of("a.jsonl.ZST", "infer"), codec_of("a.gz", None), codec_of("a", "GZIP")
    ('zstd', None, 'gzip')
    """
    if compression is None:
        return None
    if compression == "infer":
        return SUFFIXES.get("." + path.rpartition(".")[2].lower()) if "." in path else None
    codec = SUFFIXES.get(f".{compression}".lower())
    if codec is None:
        known = ", ".join(map(repr, ("infer", None, *_MAGIC)))
        raise ValueError(f"compression must be one of {known}, not {compression!r}.")
    return codec


def recognize(head: bytes) -> str | None:
    """The codec of a file that starts with `head`, if any.

    The answer only improves an error's advice. A file is never decompressed on a guess.
    """
    codec = next((codec for codec, magic in _MAGIC.items() if magic.match(head)), None)
    if codec not in ("gzip", "zlib"):
        return codec
    trial = zlib.decompressobj(32 + zlib.MAX_WBITS)  # a record's length can look like their magic
    try:
        trial.decompress(head)
    except zlib.error:
        return None
    return codec if trial.eof or len(head) >= HEAD_BYTES else None


def window_bytes(codec: str, head: bytes) -> int:
    """About the history that decoding a file keeps: the least limit that lets its `head` pass."""
    for window_log in range(_MIN_WINDOW_LOG, _MAX_WINDOW_LOG):
        try:
            _decompressor_for(codec, head[0], window_log).decompress(head, 1)
        except Exception as error:  # damage is met again when the file's turn comes
            if _is_over_the_window(error):
                continue
        return 1 << window_log
    return _MAX_WINDOW_BYTES


def _is_over_the_window(error: Exception) -> bool:
    return any(words in str(error).lower() for words in _OVER_THE_WINDOW)


def remedy_for(codec: str) -> str:
    """What to do about a file that turns out to have this codec."""
    return f'Pass compression="{codec}".'


class Decompressed:
    """A `Stream` of what a file's members or frames expand to, one after another.

    The bytes before any damage are delivered before its error is raised. The library is always
    asked for the same amounts, so no result depends on a caller's read sizes. A pipe's bytes are
    delivered as they come.
    """

    def __init__(self, path: str, codec: str, stored: Stream, *, piped: bool = False) -> None:
        self._path, self._codec, self._stored, self._piped = path, codec, stored, piped
        self._fills_blocks = not piped and codec != "bz2"
        self._member: Any = None  # the decompressor of the member that is being read
        self._input = memoryview(bytearray(_INPUT_BYTES))
        self._unused = b""  # what follows the last member's end
        self._head = b""
        self._ended_members = 0
        self._offset = 0  # counts decompressed bytes
        self._ready = Leftover()
        self._failure: ReadError | None = None

    def readinto(self, buffer: Any, /) -> int:
        room, count = memoryview(buffer).cast("B"), 0
        while count < len(room):
            if not self._ready:
                if count and not (self._fills_blocks and self._offset % _BLOCK_BYTES):
                    break
                self._ready = Leftover(self._next_piece())
                if not self._ready:
                    break
            count += self._ready.move_to(room[count:])
        if self._failure and not count:
            raise self._failure
        return count

    def close(self) -> None:
        self._stored.close()

    def _next_piece(self) -> bytes:
        """The next bytes, or none at the end. A failure is kept for `readinto` to raise."""
        if self._failure:
            return b""
        try:
            piece = self._decompress()
        except Exception as error:  # each library has exceptions of its own
            self._failure = self._explain(error)
            return b""
        self._offset += len(piece)
        return piece

    def _decompress(self) -> bytes:
        most = _BLOCK_BYTES - self._offset % _BLOCK_BYTES if self._fills_blocks else _BLOCK_BYTES
        while True:
            data, is_dry = b"", False
            if self._member is None:
                data, self._unused = self._unused or self._read(), b""
                if data and self._ended_members and not data[0]:
                    data = self._after_padding(data)
                if not data:
                    return b""
                self._member = _decompressor_for(self._codec, data[0])
            elif self._member.needs_input:
                data = self._read()
                is_dry = not data
            piece: bytes = self._member.decompress(data, most)
            if self._member.eof:
                self._unused, self._member = self._member.unused_data or b"", None
                self._ended_members += 1
            elif is_dry and not piece:
                raise EOFError
            if piece:
                return piece

    def _read(self) -> bytes:
        room = self._input
        count = self._stored.readinto(room) if self._piped else read_fully(self._stored, room)
        data = room[:count].tobytes()
        if len(self._head) < HEAD_BYTES:
            self._head += data[: HEAD_BYTES - len(self._head)]
        return data

    def _after_padding(self, data: bytes) -> bytes:
        """Pass over the zeros after a member. Before more data, they may stand for lost members.

        Only xz allows them there, in fours.
        """
        zeros = 0
        while data and not data.lstrip(b"\0"):
            zeros, data = zeros + len(data), self._read()
        rest = data.lstrip(b"\0")
        zeros += len(data) - len(rest)
        if rest and (self._codec != "xz" or zeros % _XZ_PADDING_UNIT):
            raise ValueError("zeros lie between its members")
        return rest

    def _explain(self, error: Exception) -> ReadError:
        if isinstance(error, ReadError) or is_shortage(error):
            return read_error(error, self._path, "can't be decompressed", self._offset)
        codec, head, detail = self._codec, self._head, str(error)
        may_be_codec = self._offset or self._ended_members or _MAGIC[codec].match(head)
        if _is_over_the_window(error):
            cause = f"its {codec} window is over {_MAX_WINDOW_BYTES >> 30} GiB, which is the limit"
            remedy = "Compress it again with a smaller one."
        elif codec == "zip":
            cause, remedy = detail, "Store it as a file, or unpack it into the pipe."
        elif isinstance(error, EOFError) and (may_be_codec or len(head) < 4):
            cause, remedy = f"the {codec} stream is cut short", "Copy it again."
        elif may_be_codec:
            cause, remedy = f"the {codec} stream is damaged ({detail})", "Copy it again."
        elif found := recognize(head):
            cause, remedy = f"is compressed with {found}, not {codec}", remedy_for(found)
        else:
            cause, remedy = f"is not {codec} data", "If it isn't compressed, pass compression=None."
        return ReadError(self._path, cause, self._offset, remedy=remedy)


def _decompressor_for(codec: str, first_byte: int, window_log: int = _MAX_WINDOW_LOG) -> Any:
    """A decompressor of one member or frame, with the interface of `bz2.BZ2Decompressor`.

    Each library is loaded when it is first needed. gzip and zlib are often mistaken for each other,
    so either name reads both headers.
    """
    if codec in ("gzip", "zlib"):
        from isal import igzip_lib

        is_gzip = first_byte == _GZIP_FIRST_BYTE
        return igzip_lib.IgzipDecompressor(
            igzip_lib.DECOMP_GZIP if is_gzip else igzip_lib.DECOMP_ZLIB
        )
    if codec == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        limit = zstd.DecompressionParameter.window_log_max
        return zstd.ZstdDecompressor(options={limit: window_log})
    if codec == "lz4":
        import lz4.frame

        return lz4.frame.LZ4FrameDecompressor()
    if codec == "bz2":
        import bz2

        return bz2.BZ2Decompressor()
    if codec == "xz":
        import lzma

        return lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=(1 << window_log) + _XZ_STATE_BYTES)
    raise ValueError(f"A {codec} archive is read from its end, so it can't be a stream.")


def from_snappy(data: memoryview, room: memoryview) -> memoryview:
    """Decompress a block, or give nothing for damage. On text, this is twice pyarrow's speed."""
    import cramjam

    try:
        return room[: cramjam.snappy.decompress_raw_into(data, room)]
    except cramjam.DecompressionError:
        return room[:0]


def from_brotli(data: memoryview, room: memoryview) -> memoryview:
    """Decompress as much of a block as fits, or give nothing for damage."""
    try:
        with pa.CompressedInputStream(pa.BufferReader(data), "brotli") as stream:
            return room[: stream.readinto(room)]
    except OSError:
        return room[:0]


def from_lz4(data: memoryview, room: memoryview) -> memoryview:
    """Decompress a block that has no frame, or give nothing if it is damaged or wouldn't fit."""
    import cramjam

    try:
        return room[: cramjam.lz4.decompress_block_into(data, room, output_len=len(room))]
    except cramjam.DecompressionError:
        return room[:0]


def from_gzip(data: memoryview, room: memoryview) -> bytearray:
    """Decompress a block's first member, or give nothing if it is damaged or wouldn't fit."""
    import deflate

    try:
        return deflate.gzip_decompress(data, len(room))
    except (deflate.DeflateError, ValueError):
        return bytearray()


def from_zstd(data: memoryview, room: memoryview) -> memoryview:
    """Decompress as much of a block as fits, or give nothing for damage.

    Only `zstandard` can keep its context from block to block, which saves 40% on small blocks.
    It can't read streams for us: it either doesn't bound its output, or doesn't notice a cut.
    """
    import zstandard

    if not hasattr(_per_thread, "zstd"):
        _per_thread.zstd = zstandard.ZstdDecompressor()
    try:
        return room[: _per_thread.zstd.stream_reader(data).readinto(room)]
    except zstandard.ZstdError:
        return room[:0]
