"""Checking that a recording ends where its file does, as the libraries give a part in silence.

Nothing says where a FLAC or Ogg recording ends, so the start of another must be searched for. A
crop shouldn't read all of a long file. But frames are numbered, and a join starts the numbers
again, so the rest is searched only if they fail to rise from one probe to the next.
"""

import io
import os
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

from .encoded import BadMedia
from .signatures import after_tag, format_starting, read_at

# An MP3's size in bytes, which comes after its number of frames if its flags say that it has one.
_XING = re.compile(
    rb"(?:Xing|Info)\0\0\0(?:[\x03\x07\x0b\x0f]....(....)|[\x02\x06\x0a\x0e](....))", re.DOTALL
)
_LAST_TAG_BYTES, _FEW_FRAMES_BYTES = 128, 4096
_FLAC_STARTS = b"fLaC\0\0\0\x22", b"fLaC\x80\0\0\x22"
_OGG_START = b"OggS\0\2" + bytes(8)
_OGG_PAGE = re.compile(rb"OggS\0(.).{8}(....)(....)", re.DOTALL)  # its flags, stream and number
_OGG_HEADER_BYTES = 23  # after a page's mark. The last counts the sizes that follow
_SEARCHED_BYTES = 1 << 20  # at once, and from the start of any file
_PROBE_BYTES = 1 << 16  # which hold the start of any page, and of any usual frame

# The stream and the number of the first frame in some bytes, if they hold one.
_Probe = Callable[[bytes], tuple[bytes, bytes] | None]


def sole_recording(file: BinaryIO, format: str | None) -> BinaryIO:
    """Return the file to decode, rewound. Raises if it holds several recordings, or a cut page."""
    is_joined = _CHECKS.get(format or "")
    if is_joined is not None and is_joined(file):
        remedy = "Encode them again as one, or give each a file of its own."
        raise BadMedia("is several recordings, joined end to end", remedy)
    if is_joined is not _is_joined_ogg:
        return file
    size = file.seek(0, os.SEEK_END)
    extra = _bytes_after_pages(read_at(file, max(0, size - _PROBE_BYTES), _PROBE_BYTES))
    if extra < 0:
        raise BadMedia("is cut")
    # With a tag after the last page, an older libsndfile finds no length.
    return io.BytesIO(read_at(file, 0, size - extra)) if extra and format == "Ogg" else file


def _bytes_after_pages(end: bytes) -> int:
    """It is negative if the last page is cut. Not every writer marks that page as the last."""
    _, mark, page = end.rpartition(b"OggS")
    if not mark or len(page) < _OGG_HEADER_BYTES:
        return -len(mark)
    body = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]
    is_page = page[0] == 0 and page[1] < 8  # by its version and its flags
    return len(page) - body - sum(page[_OGG_HEADER_BYTES:body]) if is_page else 0


def _is_joined_mp3(file: BinaryIO) -> bool:
    at, start = after_tag(file, 0)
    if (stated := _XING.search(start)) is None:
        return False
    at += int.from_bytes(stated[1] or stated[2], "big")
    if read_at(file, at, 3) == b"TAG":
        at += _LAST_TAG_BYTES
    at, start = after_tag(file, at)
    # Some writers leave a frame or two out of the size that they state.
    is_more = bool(read_at(file, at + _FEW_FRAMES_BYTES, 1))
    return format_starting(start) in (("MP3", "MPEG") if is_more else ("MP3",))


def _is_joined_flac(file: BinaryIO) -> bool:
    def probe(data: bytes) -> tuple[bytes, bytes] | None:
        place = data.find(sync)  # a number is coded as UTF-8 is, so its bytes sort as it does
        return None if place < 0 else (b"", data[place + 4 : place + 11])

    at, is_last = after_tag(file, 0)[0] + len(b"fLaC"), False
    while not is_last and len(block := read_at(file, at, 4)) == 4:
        at, is_last = at + 4 + int.from_bytes(block[1:], "big"), block[0] >= 0x80
    sync = read_at(file, at, 3)  # with the frames' size and rate
    return _starts_again(file, at, _FLAC_STARTS, probe)


def _is_joined_ogg(file: BinaryIO) -> bool:
    def probe(data: bytes) -> tuple[bytes, bytes] | None:
        page = _OGG_PAGE.search(data)
        return (page[2], page[3][::-1]) if page and page[2] in streams else None

    streams = set()  # the first page of each of a recording's streams comes before all others
    for page in _OGG_PAGE.finditer(read_at(file, 0, _PROBE_BYTES)):
        if page[1] != b"\2":
            return _starts_again(file, page.start(), (_OGG_START,), probe)
        streams.add(page[2])
    return False


def _starts_again(file: BinaryIO, at: int, starts: tuple[bytes, ...], probe: _Probe) -> bool:
    """Whether any of `starts` comes after the recording's first frame, which is at `at`."""
    size = file.seek(0, os.SEEK_END)
    places = list(_probed_places(at, size))
    if places and _numbers_rise(file, places, probe):
        stretches = [(at, places[0]), (places[-1], size)]
    else:
        stretches = [(at, size)]
    parts = (
        read_at(file, place, min(_SEARCHED_BYTES, stop - place) + len(starts[0]))
        for start, stop in stretches
        for place in range(start, stop, _SEARCHED_BYTES)
    )
    is_found = any(start in part for part in parts for start in starts)
    file.seek(0)
    return is_found


def _probed_places(start: int, size: int) -> Iterator[int]:
    """Each is an eighth further on, which is too little for a new count to pass the old one."""
    distance, last = _SEARCHED_BYTES, size - 2 * _PROBE_BYTES
    while start + distance < last - _PROBE_BYTES:
        yield start + distance
        distance += distance // 8
    if distance > _SEARCHED_BYTES:
        yield last


def _numbers_rise(file: BinaryIO, places: list[int], probe: _Probe) -> bool:
    latest: dict[bytes, bytes] = {}
    for place in places:
        found = probe(read_at(file, place, _PROBE_BYTES))
        if found is None or found[1] <= latest.get(found[0], b""):
            return False
        latest[found[0]] = found[1]
    return True


_CHECKS = {
    "MP3": _is_joined_mp3,
    "FLAC": _is_joined_flac,
    "Ogg": _is_joined_ogg,
    "OGV": _is_joined_ogg,
}
