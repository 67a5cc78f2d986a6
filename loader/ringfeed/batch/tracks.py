"""`Track`: one stream of a file that FFmpeg reads, opened safely, and sought into by time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import chain, dropwhile
from typing import Any, BinaryIO, Literal

import numpy as np

from ringfeed_readers.errors import is_shortage, printable, read_error

from ..order.rules import derive
from .encoded import BadMedia
from .ends import sole_recording
from .signatures import format_of
from .specs import BuildContext

_MAX_PIXELS = 1 << 26  # of a frame, which is about twice those of 8K

# A file may not lead FFmpeg to another file or to a URL. So playlists and lists of files are not
# among the formats, and no protocol is allowed: the bytes come from a Python object.
_CONFINED = {
    "format_whitelist": "aac,amr,asf,avi,flac,flv,gif,matroska,mov,mp3,mpeg,mpegts,ogg,wav",
    "protocol_whitelist": "none",
}
_DECODING = {"threads": "1", "max_pixels": str(_MAX_PIXELS)}
_LARGEST_ALLOCATION = 1 << 31  # that FFmpeg ever asks for
_FAR_SECONDS = 1 << 24
# A whole file may end this much before its header says, as a last frame's duration is often vague.
_SLACK_SECONDS, _LEAST_SHARE = 0.25, 0.9


def library(name: str, purpose: str) -> Any:
    """Import a package of the extra `audio` or `video`."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        wanted = "'av>=17.1' soxr" if name == "av" else "soundfile soxr"
        raise ImportError(f"{purpose} needs {name}. Run: pip install {wanted}") from error


def view_seed(context: BuildContext, kind: str, column: str, *, begins_view: bool = True) -> int:
    """Columns share a batch's draws, and a column that is named again gets the next ones."""
    number: int = context.shared.get(key := (view_seed, kind, column), 0)
    context.shared[key] = number + begins_view
    return derive(context.seed, "recording", number if begins_view else 0)


class NoTrack(BadMedia):
    """The file has no stream of the kind that was asked for."""


class Track:
    """Times are in ticks of the stream's time base, of which `second` make a second."""

    def __init__(self, av: Any, file: BinaryIO, kind: str) -> None:
        self._av, self._file, self._kind = av, file, kind
        self._container: Any = None

    def rewind(self) -> None:
        """Open the file afresh, as not every format can be sought back to its first packet."""
        self.close()
        self._file.seek(0)
        self._container = self._av.open(
            self._file, "r", options=_CONFINED | _DECODING, metadata_errors="replace"
        )
        self.stream = stream = self._container.streams.best(self._kind)
        if stream is None or stream.disposition & self._av.stream.Disposition.attached_pic:
            raise NoTrack(f"has no {self._kind} stream")
        if stream.codec_context is None:
            raise BadMedia("has a codec that FFmpeg can't decode")
        if self._kind == "video" and stream.width * stream.height > _MAX_PIXELS:
            raise BadMedia(f"claims frames of more than the limit of {_MAX_PIXELS:,} pixels")
        stream.codec_context.options = dict(_DECODING)
        self.second = 1 / float(stream.time_base)
        self.start: int = stream.start_time or 0
        # These formats state their duration, and each of their packets is a whole frame.
        self.is_indexed = self._container.format.name.startswith(("mov", "matroska"))
        # After a seek in an MPEG program stream, frames may be given their neighbours' times.
        self.can_seek = self._container.format.name != "mpeg"
        self._other: Any = None  # the latest packet that was read of another stream

    def close(self) -> None:
        if self._container is not None:
            self._container.close()

    def packets_from(self, moment: float) -> Iterator[Any]:
        """The packets from a key frame at or before a moment, and then an empty one."""
        back = 0.0
        while self.can_seek and moment - back >= self.start:  # a seek may fail, or land too late
            with suppress(self._av.FFmpegError):
                self._container.seek(int(moment - back), stream=self.stream)
                packets = dropwhile(lambda packet: not packet.is_keyframe, self._packets())
                if (key := next(packets, None)) is not None and _is_by(key, moment):
                    return chain([key], packets)
            back = 2 * back + self.second
        self.rewind()
        return self._packets()

    def end(self) -> int:
        """When the last packet ends. A header's duration may be missing, a guess, or false."""
        stated = (self.stream.duration or 0) / self.second or (self._container.duration or 0) / 1e6
        moment = self.start + min(stated or _FAR_SECONDS, _FAR_SECONDS) * self.second
        end = max(map(_end_of, self.packets_from(moment)), default=0)
        held = end / self.second
        if self._other is not None:  # Matroska states only the duration of its longest stream
            held = max(held, float(_end_of(self._other) * self._other.time_base))
        if self.is_indexed and held + _SLACK_SECONDS < stated * _LEAST_SHARE:
            raise BadMedia(f"is cut: it claims {stated:,.1f} seconds, and holds {held:,.1f}")
        return end

    def _packets(self) -> Iterator[Any]:
        for packet in self._container.demux():
            if packet.is_corrupt and self.is_indexed:
                raise BadMedia("is cut")
            if packet.stream is self.stream:
                yield packet
            elif packet.pts is not None:
                self._other = packet


def _end_of(packet: Any) -> int:
    return (packet.pts or 0) + (packet.duration or 0)


def _is_by(packet: Any, moment: float) -> bool:
    return packet.pts is not None and packet.pts <= moment


@contextmanager
def open_track(file: BinaryIO, kind: Literal["audio", "video"], purpose: str) -> Iterator[Track]:
    """Within the context, what FFmpeg finds wrong with the file is raised as `BadMedia`."""
    av = library("av", purpose)
    track = Track(av, sole_recording(file, format_of(file)), kind)
    try:
        track.rewind()
        yield track
    except (av.FFmpegError, OSError, ValueError, OverflowError) as error:
        if isinstance(error, MemoryError):  # FFmpeg says so of an absurd size too
            np.empty(_LARGEST_ALLOCATION, np.uint8)  # this raises if memory is really short
        elif not isinstance(error, av.FFmpegError) and is_shortage(error):
            raise read_error(error, file.name, "can't be read") from error
        detail = printable(getattr(error, "strerror", None) or str(error))
        raise BadMedia(f"is damaged, or in no known format: {detail}") from None
    finally:
        track.close()
