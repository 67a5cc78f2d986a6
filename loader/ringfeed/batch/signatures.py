"""Telling a media file's format by its first bytes, which decide the library that reads it."""

import re
from typing import BinaryIO

# The first that matches counts. libsndfile stops at the length that it is told, or guesses. So a
# file that states none goes to FFmpeg: MP3 that has no tag or lies in a WAV, and streamed ones.
_SIGNATURE = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<GIF>GIF8[79]a)|(?P<WEBP>RIFF....WEBP)"
    rb"|(?P<BMP>BM....\0\0\0\0)|(?P<TIFF>II\*\0|MM\0\*)|(?P<AVIF>....ftypavi[fs])"
    rb"|(?P<streamed_WAV>RIFF[\0$]\0\0\0WAVE.{64})|(?P<MP3_in_WAV>RIFF....WAVEfmt ....U\0)"
    rb"|(?P<WAV>(RIF[FX]|RF64)....WAVE|riff\.\x91)|(?P<AIFF>FORM....AIF)|(?P<CAF>caff)"
    rb"|(?P<AU>\.snd\0)|(?P<SPHERE>NIST_1A)|(?P<MP3>\xff[\xe2-\xfb].{11,36}(Xing|Info))"
    rb"|(?P<streamed_FLAC>fLaC.{18}\0{4})|(?P<FLAC>fLaC)"
    rb"|(?P<Ogg>OggS.{24}(\x01vorbis|OpusHead))|(?P<OGV>OggS\0)"
    rb"|(?P<MP4>....(ftyp(?!hei[cxms]|hev[cx]|m[is]f1)|moov|mdat|wide))"
    rb"|(?P<Matroska>\x1aE\xdf\xa3)|(?P<AVI>RIFF....AVI )|(?P<ASF>0&\xb2u)|(?P<FLV>FLV\x01)"
    rb"|(?P<AMR>#!AMR)|(?P<AAC>\xff[\xf0\xf1\xf8\xf9])"
    rb"|(?P<MPEG>\0*\xff[\xe2-\xfd]|\0\0\x01\xba|(G.{187}){2}G|(....G.{187}){2}....G)",
    re.DOTALL,
)
START_BYTES = 400

OF_IMAGES = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF")  # by Pillow's names
OF_LIBSNDFILE = ("WAV", "AIFF", "CAF", "AU", "SPHERE", "MP3", "FLAC", "Ogg")
OF_VIDEO = ("OGV", "MP4", "Matroska", "AVI", "ASF", "FLV", "MPEG")  # which may hold only sound


def format_of(file: BinaryIO) -> str | None:
    """The name of the file's format, or None if it is none of these. It rewinds.

    >>> from io import BytesIO
    >>> format_of(BytesIO(b"RIFF\\0\\0\\0\\0WAVEfmt ")), format_of(BytesIO(b"#EXTM3U"))
    ('WAV', None)
    """
    at, start = after_tag(file, 0)
    return format_starting(start) or ("MPEG" if at else None)


def format_starting(start: bytes) -> str | None:
    found = _SIGNATURE.match(start)
    return found and str(found.lastgroup).replace("_", " ")


def after_tag(file: BinaryIO, at: int) -> tuple[int, bytes]:
    """Pass over any ID3 tag at `at`, and return the place after it and the first bytes there."""
    start = read_at(file, at, START_BYTES)
    if not start.startswith(b"ID3"):
        return at, start
    # A tag's size has seven bits in a byte.
    at += 10 + sum(byte << 7 * place for place, byte in enumerate(start[9:5:-1]))
    return at, read_at(file, at, START_BYTES)


def read_at(file: BinaryIO, at: int, size: int) -> bytes:
    file.seek(at)
    data = file.read(size)
    file.seek(0)
    return data
