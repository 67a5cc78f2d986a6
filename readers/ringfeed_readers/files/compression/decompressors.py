"""Each codec's library. All have the interface of Python's `bz2.BZ2Decompressor`."""

import sys
from typing import Protocol

MAX_WINDOW_LOG = 31
MAX_WINDOW_BYTES = 1 << MAX_WINDOW_LOG
_GZIP_FIRST_BYTE = 0x1F


class Decompressor(Protocol):
    """Of one member or frame."""

    @property
    def eof(self) -> bool: ...

    @property
    def needs_input(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def decompressor_for(codec: str, first_byte: int) -> Decompressor:
    """A library is loaded when it is first needed. gzip and zlib each read the other's header."""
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
        return zstd.ZstdDecompressor(options={limit: MAX_WINDOW_LOG})
    if codec == "lz4":
        import lz4.frame

        frame: Decompressor = lz4.frame.LZ4FrameDecompressor()
        return frame
    if codec == "bz2":
        import bz2

        return bz2.BZ2Decompressor()
    if codec == "xz":
        import lzma

        return lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=MAX_WINDOW_BYTES)
    raise ValueError(f"A {codec} archive is read from its end, so it can't be a stream.")
