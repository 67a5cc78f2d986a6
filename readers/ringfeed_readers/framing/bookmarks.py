"""Going on in a plain file from a frame's end, without reading up to it.

A cut begins anew at each frame's end, so the frames that follow depend only on the bytes that do.
A bookmark is a `Place`, and then whatever else the format carries from frame to frame.
"""

import zlib
from abc import abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple, TypeGuard

import pyarrow as pa

from ..errors import Unavailable
from ..files.file import File
from ..files.streams import Stream, read_fully
from ..memory import Bytes
from ..reader import Bookmark, Frame, FramedReader, Reader, Split
from .frames import Cut, cut_frames

_CHECKED_BYTES = 2 << 10  # more than the zeros that pad a tar's member


class Place(NamedTuple):
    """The end of a frame, with a checksum of its last bytes."""

    offset: int
    checked: int
    checksum: int

    @classmethod
    def after(cls, offset: int, data: Bytes) -> "Place":
        """The end of `data`, which starts at `offset`."""
        last = data[-_CHECKED_BYTES:]
        return cls(offset + len(data), len(last), zlib.crc32(last.data))

    def open(self, file: File) -> Stream:
        """The file from here on, if it still has the same bytes before this place."""
        if self.offset > (file.size or 0):
            raise self.changed(file)
        stream, last = file.open(self.offset - self.checked), bytearray(self.checked)
        try:
            if read_fully(stream, last) < len(last) or zlib.crc32(last) != self.checksum:
                raise self.changed(file)
        except BaseException:
            stream.close()
            raise
        return stream

    def changed(self, file: File) -> Unavailable:
        cause = "the file has changed since it was read up to here"
        remedy = "Put back the file as it was, or begin a new run without the saved state."
        return Unavailable(file.path, cause, self.offset, remedy=remedy)


class ResumableReader(FramedReader):
    """A format whose frames have bookmarks."""

    @abstractmethod
    def chunks_after(
        self, split: Split, schema: pa.Schema | None, bookmark: Bookmark
    ) -> Iterator[Frame]:
        """What `chunks` gives after the frame that has this bookmark."""


def is_resumable(reader: Reader) -> TypeGuard[ResumableReader]:
    """Whether `chunks_after` holds: it knows nothing of a subclass's own frames or chunks."""
    if not isinstance(reader, ResumableReader):
        return False
    home = next(cls for cls in type(reader).__mro__ if "chunks_after" in vars(cls))
    return all(getattr(type(reader), name) is getattr(home, name) for name in ("frames", "chunks"))


def takes_bookmarks(split: Split) -> bool:
    """Whether its file can be opened at an offset, and its frames end where the data says."""
    return split.file.is_seekable and not split.eager


def marked_frames(
    split: Split, cut: Cut, max_record_bytes: int, after: Bookmark = ()
) -> Generator[Frame, None, None]:
    """A file's frames, from its start or `after` a place. Each one's bookmark is its own place."""
    file, start, open_stream = split.file, 0, None
    if after:
        place = Place(*after)
        start, open_stream = place.offset, partial(place.open, file)
    frames = cut_frames(
        file,
        cut,
        split.chunk_bytes,
        max_record_bytes,
        eager=split.eager,
        open_stream=open_stream,
        start=start,
    )
    with closing(frames):  # unlike a loop, `map` holds no frame while it is suspended
        yield from map(_marked, frames) if takes_bookmarks(split) else frames


def _marked(frame: Frame) -> Frame:
    bookmark = tuple(Place.after(frame.offset, frame.data))
    return Frame(frame.file, frame.offset, frame.data, bookmark=bookmark)
