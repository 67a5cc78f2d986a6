"""Reading a file in any text encoding as a stream of UTF-8."""

import codecs
from typing import Any

from ..errors import ReadError
from .file import File
from .streams import Leftover, Stream

_READ_BYTES = 256 << 10
_MARK = "ringfeed.mark"  # the name under which `_mark` handles decoding errors


def open_utf8(file: File, encoding: str) -> Stream:
    return Transcoded(file, encoding) if needs_transcoding(encoding) else file.open()


def needs_transcoding(encoding: str) -> bool:
    """Whether `encoding=` names another text encoding than UTF-8.

    >>> needs_transcoding("UTF8"), needs_transcoding("cp1252")
    (False, True)
    """
    try:
        "".encode(encoding)  # refuses codecs that aren't for text, such as "hex"
    except (LookupError, TypeError):
        cause = f"encoding={encoding!r} is not a text encoding"
        raise ValueError(f"{cause}. Pass a Python codec's name.") from None
    return codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig")


class Transcoded:
    """A `Stream` of a file's text in UTF-8.

    Bytes that the encoding refuses come out as a surrogate, which isn't valid UTF-8. So the reader
    finds them later, in a record that it can name or skip.
    """

    def __init__(self, file: File, encoding: str, read_size: int | None = None) -> None:
        self._path, self._encoding = file.path, encoding
        self._size = file.size if file.is_seekable else None  # what is appended is not read
        self._decoder = codecs.getincrementaldecoder(encoding)(_MARK)
        self._raw = memoryview(bytearray(read_size or _READ_BYTES))
        self._ready = Leftover()
        self._offset, self._ended = 0, False
        self._stream = file.open()

    def readinto(self, buffer: Any, /) -> int:
        while not self._ready and not self._ended:
            self._ready = Leftover(self._read_text().encode("utf-8", "surrogatepass"))
        return self._ready.move_to(buffer)

    def close(self) -> None:
        self._stream.close()

    def _read_text(self) -> str:
        left = None if self._size is None else self._size - self._offset
        count = self._stream.readinto(self._raw[:left])
        try:
            text = self._decoder.decode(bytes(self._raw[:count]), final=not count)
        except UnicodeError as error:  # such as UTF-16 without a byte order mark
            cause = f"the text is not {self._encoding}: {error}"
            remedy = "Pass the file's encoding=."
            raise ReadError(self._path, cause, self._offset, remedy=remedy) from error
        self._offset += count
        self._ended = count == 0
        return text


def _mark(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


codecs.register_error(_MARK, _mark)
