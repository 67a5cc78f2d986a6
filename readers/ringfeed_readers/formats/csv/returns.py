"""Files whose lines end with CR alone, as Excel's "CSV (Macintosh)" does."""

import re
from typing import Any

import numpy as np

from ...files.streams import Stream
from ...framing.lines import LF

_CR, _QUOTE = ord("\r"), ord('"')


class ReturnsAsFeeds:
    """A `Stream`. If its first read has such lines and no others, each of those CRs becomes LF."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._in_quotes = stream, False
        self.converts: bool | None = None  # until the first read

    def readinto(self, buffer: Any, /) -> int:
        count = self._stream.readinto(buffer)
        if self.converts is None:
            unquoted = re.sub(rb'"[^"]*("|$)', b"x", bytes(memoryview(buffer)[:count]))
            self.converts = b"\n" not in unquoted and b"\r" in unquoted.rstrip(b"\r")
        if self.converts and count:
            data = np.frombuffer(buffer, np.uint8, count)
            in_quotes = np.logical_xor.accumulate(data == _QUOTE) ^ self._in_quotes
            data[(data == _CR) & ~in_quotes] = LF
            self._in_quotes = bool(in_quotes[-1])
        return count

    def close(self) -> None:
        self._stream.close()
