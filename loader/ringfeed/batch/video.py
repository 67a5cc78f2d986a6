"""The spec `Video`: a clip of each video, decoded by PyAV into its batch's block."""

import heapq
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import groupby
from typing import Any, BinaryIO, Literal

import numpy as np
import pyarrow as pa

from .. import _image
from ..errors import require_int, require_positive
from ..order.rules import derive
from ..runtime.dtypes import Array, Output, Unwritten, bytes_of
from .columns import SchemaColumns
from .encoded import BadMedia, EncodedColumn, EncodedRows
from .pixels import PixelSpec
from .specs import BoundSpec, BuildContext, require_choice
from .tracks import Track, open_track, view_seed

_MOST_REORDERED = 32  # no codec stores more frames ahead of one that is shown before them
_ROUNDING_SECONDS = 0.001  # Matroska rounds times to this


@dataclass(frozen=True, repr=False)
class Video(PixelSpec):
    """A clip of each video, upright, as one `[B, frames, 3, H, W]` tensor.

    A clip holds consecutive frames, or those that are on screen every `1 / fps` seconds. It lies in
    the video's `"center"` or at a `"random"` place, or is spread `"even"` over all of it. A short
    video repeats its last frame. The other options are `Image`'s, with one draw for a clip.

    >>> video = Video("bytes", 16, 224, fps=8, clip="random", flip=True)
    >>> video.frames, video.shape
    (16, (224, 224))
    """

    frames: int
    size: int | Sequence[int]
    _: KW_ONLY
    fps: float | None = None
    clip: Literal["center", "random", "even"] = "center"

    def __post_init__(self) -> None:
        require_int("Video's frames", self.frames, 1)
        require_choice("Video's clip", self.clip, "center", "random", "even")
        if self.fps is not None:
            vars(self).update(fps=require_positive("Video's fps", self.fps))
            if self.clip == "even":
                raise ValueError('With clip="even", the length sets the rate. Leave out fps=.')
        super().__post_init__()

    def bind(self, key: str, columns: SchemaColumns) -> BoundSpec:
        return _BoundVideo(self, columns)


class _BoundVideo(EncodedColumn, BoundSpec):
    def __init__(self, video: Video, columns: SchemaColumns) -> None:
        super().__init__("Video", video.column, video.root, columns)
        self._video = video

    def build(self, prepared: pa.Array, context: BuildContext) -> Output:
        video, rows = self._video, EncodedRows(self, prepared)
        seed = view_seed(context, "video", video.column)

        def write(out: Array) -> None:
            for row in range(len(rows)):
                with rows.blaming(row, context.skipped), rows.open(row) as file:
                    write_clip(video, file, derive(seed, row), out[row])

        dtype = "uint8" if context.goes_to_device else video.dtype  # `finish` normalises those
        return Unwritten(dtype, (len(rows), video.frames, *video.shape, 3), write)


def write_clip(video: Video, file: BinaryIO, seed: int, out: Array) -> None:
    """Fill `out`, a C-contiguous `[frames, H, W, 3]`, or raise `BadMedia`."""
    cropping, levels = video.cropping(video.shape), video.levels_for(out)

    def write(timeline: _Timeline) -> None:
        frames = timeline.frames(_chosen(video, timeline, seed / 2**64))
        for pixels, target in zip(_pixels(frames), out, strict=True):
            batch = _image.Batch(cropping, seed, bytes_of(target), levels)  # with the same draws
            left, top, right, bottom = batch.box(0, shape := pixels.shape[:2])
            batch.resize(0, shape, np.ascontiguousarray(pixels)[top:bottom, left:right])

    with open_track(file, "video", "Video") as track:
        try:
            write(_Timeline(track) if track.can_seek else _CountedTimeline(track))
        except _Unusual:
            write(_CountedTimeline(track))


def upright_frame(track: Track) -> Array:
    """The first frame as shown. PyAV tells a video's rotation only with a frame."""
    packets = track.packets_from(-np.inf)
    for pixels in _pixels(frame for packet in packets for frame in packet.decode()):
        return pixels
    raise BadMedia("has no frames")


class _Unusual(Exception):
    """The packets' times don't tell the frames, or a frame did not come whole after a seek."""


class _Timeline:
    """Tells when frames are shown from their packets, and seeks to those that are wanted."""

    def __init__(self, track: Track) -> None:
        self._track, self._keys = track, set[int]()
        self.second, self.start, self.end = track.second, track.start, track.end()
        self._ending = list(self._times_from(self.end))  # which is often all of a short video

    def times(self, start: float, stop: float, least: int = 1) -> list[int]:
        """The frame on screen at `start`, and those after it until `stop`, or `least` in all."""
        times: list[int] = []
        is_known = self._ending and self._ending[0] <= start
        for time in self._ending if is_known else self._times_from(start):
            if time <= start:
                times.clear()
            elif time > stop and len(times) >= least:
                break
            times.append(time)
        if not times:
            raise BadMedia("has no frames")
        return times

    def _times_from(self, moment: float) -> Iterator[int]:
        waiting: list[int] = []
        first_key = None
        for packet in filter(lambda packet: packet.size, self._track.packets_from(moment)):
            if packet.pts is None:
                raise _Unusual
            if packet.is_keyframe:
                self._keys.add(packet.pts)
                first_key = packet.pts if first_key is None else first_key
            # A frame that is shown before the first key frame needs those of an earlier one.
            if first_key is not None and packet.pts >= first_key and not packet.is_discard:
                heapq.heappush(waiting, packet.pts)
            if len(waiting) > _MOST_REORDERED:
                yield heapq.heappop(waiting)
        yield from sorted(waiting)

    def frames(self, wanted: list[int]) -> Iterator[Any]:
        """The frame of each of some times, which `times` gave and which don't decrease."""
        keys = sorted(self._keys)
        for key, times in groupby(wanted, lambda time: keys[bisect_right(keys, time) - 1]):
            frames, frame = self._decoded_from(key, set(wanted)), None
            for time in times:
                while frame is None or frame.pts != time:
                    frame = next(frames)
                yield frame

    def _decoded_from(self, key: int, wanted: set[int]) -> Iterator[Any]:
        packets = self._track.packets_from(key)
        codec = self._track.stream.codec_context
        # In HEVC, a frame that is marked as no reference may be one for another layer.
        may_skip = codec.name == "h264" and self._track.is_indexed
        latest, due = key, set[int]()
        for packet in packets:
            if (time := packet.pts) is not None:
                is_spare = may_skip and time < latest and time not in wanted
                codec.skip_frame = "NONREF" if is_spare else "DEFAULT"
                latest = max(latest, time)
                if time >= key and not (is_spare or packet.is_discard):
                    due.add(time)
            for frame in packet.decode():
                if frame.pts is None or frame.pts > min(due, default=latest):
                    raise _Unusual
                if frame.is_corrupt and frame.pts >= key:
                    raise _Unusual
                due.discard(frame.pts)
                yield frame
        raise _Unusual


class _CountedTimeline(_Timeline):
    """Decodes from the start, and knows each frame by its number."""

    def __init__(self, track: Track) -> None:
        self._track, self.second = track, track.second
        track.end()  # it raises for a cut file
        packets = track.packets_from(-np.inf)
        times = [packet.pts for packet in packets if packet.size and not packet.is_discard]
        if None in times or len(set(times)) < len(times):
            rate = track.stream.guessed_rate or 25  # which FFmpeg assumes too
            times = [number * self.second / rate for number in range(len(times))]
        self._ending = sorted(times)
        self.start, self.end = min(times, default=0), max(times, default=0)

    def _times_from(self, moment: float) -> Iterator[int]:
        return iter(self._ending)

    def frames(self, wanted: list[int]) -> Iterator[Any]:
        packets = self._track.packets_from(-np.inf)
        frames = (frame for packet in packets for frame in packet.decode())
        frame, decoded = None, 0
        for time in wanted:
            for _ in range(decoded, decoded := bisect_right(self._ending, time)):
                frame = next(frames, frame)  # not every packet is a frame
                if frame is None or frame.is_corrupt:
                    raise BadMedia("is cut or damaged")
            yield frame


def _chosen(video: Video, timeline: _Timeline, draw: float) -> list[int]:
    """The time of each of a clip's frames. `draw` is a random share, from 0 to 1."""
    count, second = video.frames, timeline.second
    rounding = _ROUNDING_SECONDS * second
    first = timeline.times(timeline.start, timeline.start)[0]
    reach = 1.0
    while True:  # look back from the end for more than a clip's frames, if there are that many
        ending = timeline.times(timeline.end - reach, np.inf)
        if len(ending) > count or timeline.end - reach <= first:
            break
        reach = max(2 * reach, (timeline.end - ending[0]) * (count + 1) / len(ending))
    last = ending[-1]
    if video.clip == "even" and len(ending) > count:
        return [timeline.times(at, at)[0] for at in np.linspace(first, last, count) + rounding]

    step = second / video.fps if video.fps else 0
    latest = max(first, last - step * (count - 1)) if step else ending[-count:][0]
    if video.clip == "random":  # the latest start must be as likely as any other
        usual = (last - ending[0]) / max(len(ending) - 1, 1)
        moment = min(latest, first + draw * (latest + usual - first))
    else:
        moment = (first + latest) / 2
    moment += rounding
    times = timeline.times(moment, moment + step * count, least=1 if step else count)
    if not step:
        return [times[min(number, len(times) - 1)] for number in range(count)]
    moments = times[0] + rounding + step * np.arange(count)
    return [times[bisect_right(times, at) - 1] for at in moments]


def _pixels(frames: Iterator[Any]) -> Iterator[Array]:
    """Each frame in RGB, turned and mirrored as its display matrix says."""
    from av.sidedata.sidedata import SideDataContainer, Type
    from av.video.reformatter import VideoReformatter

    reformatter = VideoReformatter()
    for frame in frames:
        pixels = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        # `frame.side_data` would keep the frame alive in a cycle.
        side_data = SideDataContainer(frame)  # type: ignore[call-arg]
        if (matrix := side_data.get(Type.DISPLAYMATRIX)) is not None:
            x_to_x, x_to_y, _, y_to_x, y_to_y = np.frombuffer(matrix, np.int32, 5).tolist()
            across, down = x_to_x, y_to_y
            if abs(x_to_y) > abs(x_to_x):
                pixels, across, down = pixels.swapaxes(0, 1), y_to_x, x_to_y
            pixels = pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
        yield pixels
