"""What a compressed stream expands to."""

from typing import Any

from ...errors import ReadError, is_shortage, read_error
from ..streams import Leftover, Stream, read_fully
from .decompressors import MAX_WINDOW_BYTES, Decompressor, decompressor_for
from .names import HEAD_BYTES, MAGIC, recognize, remedy_for

# Chunks of a format 1 state end where reads do, so neither size can change.
_BLOCK_BYTES = 256 << 10
_INPUT_BYTES = 64 << 10

_OVER_THE_WINDOW = ("too much memory", "memory usage limit")  # as zstd and xz put it


class Decompressed:
    """A `Stream` of one member or frame after another. The bytes before a cut precede its error.

    A library is always asked for the same amounts, so no result depends on a caller's read sizes.
    A pipe's bytes are given as they come.
    """

    def __init__(self, path: str, codec: str, stored: Stream, *, piped: bool = False) -> None:
        self._path, self._codec, self._stored, self._piped = path, codec, stored, piped
        self._fills_blocks = not piped and codec != "bz2"
        self._member: Decompressor | None = None
        self._input = memoryview(bytearray(_INPUT_BYTES))
        self._unused = b""  # what follows the last member's end
        self._head = b""
        self._members = 0  # that have ended
        self._offset = 0  # of the next byte to be decompressed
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
        """Nothing at the end, and after a failure."""
        if self._failure:
            return b""
        try:
            piece = self._decompress()
        except Exception as error:  # each library has its own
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
                if not data or (self._members and not data[0] and self._is_padding(data)):
                    return b""
                self._member = decompressor_for(self._codec, data[0])
            elif self._member.needs_input:
                data = self._read()
                is_dry = not data
            piece = self._member.decompress(data, most)
            if self._member.eof:
                self._unused, self._member = self._member.unused_data or b"", None
                self._members += 1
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

    def _is_padding(self, data: bytes) -> bool:
        """Zeros may fill a file's end. Before more data, they may stand for lost members."""
        while data:
            if data.count(0) < len(data):
                raise ValueError("zeros lie between its members")
            data = self._read()
        return True

    def _explain(self, error: Exception) -> ReadError:
        if isinstance(error, ReadError) or is_shortage(error):
            return read_error(error, self._path, "can't be decompressed", self._offset)
        codec, head, detail = self._codec, self._head, str(error)
        may_be_codec = self._offset or self._members or MAGIC[codec].match(head)
        if any(words in detail.lower() for words in _OVER_THE_WINDOW):
            cause = f"its {codec} window is over {MAX_WINDOW_BYTES >> 30} GiB, which is the limit"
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
