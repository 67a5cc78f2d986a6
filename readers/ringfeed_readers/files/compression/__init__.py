"""Files that are compressed whole."""

from .names import CODECS, HEAD_BYTES, SUFFIXES, codec_of, recognize, remedy_for
from .stream import Decompressed

__all__ = [
    "CODECS",
    "HEAD_BYTES",
    "SUFFIXES",
    "Decompressed",
    "codec_of",
    "recognize",
    "remedy_for",
]
