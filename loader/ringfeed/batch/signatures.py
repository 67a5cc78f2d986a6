"""Telling a media file's format by its first bytes, which decide the library that reads it."""

import os
import re
from itertools import takewhile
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

# An MP3's size in bytes, which comes after its number of frames if its flags say that it has one.
_XING = re.compile(
    rb"(?:Xing|Info)\0\0\0(?:[\x03\x07\x0b\x0f]....(....)|[\x02\x06\x0a\x0e](....))", re.DOTALL
)
_LAST_TAG_BYTES, _FEW_FRAMES_BYTES = 128, 4096
_FLAC_START, _SEARCHED_BYTES = b"fLaC\0\0\0\x22", 1 << 20
_OGG_PAGE = re.compile(rb"OggS\0(.).{8}(....)", re.DOTALL)  # its flags, and its stream
_OGG_PAGE_BYTES = 1 << 16  # at most

OF_IMAGES = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF")  # by Pillow's names
OF_LIBSNDFILE = ("WAV", "AIFF", "CAF", "AU", "SPHERE", "MP3", "FLAC", "Ogg")
OF_VIDEO = ("OGV", "MP4", "Matroska", "AVI", "ASF", "FLV", "MPEG")  # which may hold only sound


def format_of(file: BinaryIO) -> str | None:
    """The name of the file's format, or None if it is none of these. It rewinds.

    >>> from io import BytesIO
    >>> format_of(BytesIO(b"RIFF\\0\\0\\0\\0WAVEfmt ")), format_of(BytesIO(b"#EXTM3U"))
    ('WAV', None)
    """
    at, start = _after_tag(file, 0)
    if found := _SIGNATURE.match(start):
        return str(found.lastgroup).replace("_", " ")
    return "MPEG" if at else None


def is_joined(file: BinaryIO, format: str | None) -> bool:
    """Return whether the file holds several recordings, one after another, and rewind it."""
    if format == "MP3":
        return _goes_past_its_length(file)
    if format == "FLAC":  # nothing says where it ends, and a crop shouldn't read all of a long one
        own_start, _ = _after_tag(file, 0)
        return _read_end(file, _SEARCHED_BYTES, own_start + 1).rfind(_FLAC_START) >= 0
    return format in ("Ogg", "OGV") and _ends_in_another_stream(file)


def _goes_past_its_length(file: BinaryIO) -> bool:
    at, start = _after_tag(file, 0)
    stated = _XING.search(start)
    if stated is None:
        return False
    at += int.from_bytes(stated[1] or stated[2], "big")
    if _read_at(file, at, 3) == b"TAG":
        at += _LAST_TAG_BYTES
    at, start = _after_tag(file, at)
    found = _SIGNATURE.match(start)
    # Some writers leave a frame or two out of the size that they state.
    is_more = bool(_read_at(file, at + _FEW_FRAMES_BYTES, 1))
    return found is not None and (
        found.lastgroup == "MP3" or (found.lastgroup == "MPEG" and is_more)
    )


def _ends_in_another_stream(file: BinaryIO) -> bool:
    """The first page of each of a recording's streams comes before all others."""
    first_pages = takewhile(
        lambda page: page[0] == b"\2", _OGG_PAGE.findall(_read_at(file, 0, _OGG_PAGE_BYTES))
    )
    last_pages = _OGG_PAGE.findall(_read_end(file, _OGG_PAGE_BYTES))[-1:]
    return not {stream for _, stream in last_pages} <= {stream for _, stream in first_pages}


def _after_tag(file: BinaryIO, at: int) -> tuple[int, bytes]:
    """Pass over any ID3 tag at `at`, and return the place after it and the first bytes there."""
    start = _read_at(file, at, START_BYTES)
    if not start.startswith(b"ID3"):
        return at, start
    # A tag's size has seven bits in a byte.
    at += 10 + sum(byte << 7 * place for place, byte in enumerate(start[9:5:-1]))
    return at, _read_at(file, at, START_BYTES)


def _read_end(file: BinaryIO, size: int, earliest: int = 0) -> bytes:
    end = file.seek(0, os.SEEK_END)
    size = min(size, end - earliest)
    return _read_at(file, end - size, size)


def _read_at(file: BinaryIO, at: int, size: int) -> bytes:
    file.seek(at)
    data = file.read(size)
    file.seek(0)
    return data
