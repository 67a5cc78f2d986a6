"""The spec `Audio`: recordings at one rate, decoded by soundfile or PyAV and resampled by soxr."""

import io
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import Unavailable, printable

from ..errors import require_int, require_positive
from ..order.rules import derive
from ..runtime.dtypes import Array, Output, Unwritten
from .columns import SchemaColumns
from .encoded import BadMedia, EncodedColumn, EncodedRows, checked_root
from .ends import sole_recording
from .signatures import OF_IMAGES, OF_LIBSNDFILE, format_of
from .specs import BoundSpec, BuildContext, Spec, require_choice
from .tracks import Track, library, open_track, view_seed

_MAX_SAMPLES = 1 << 28  # that one row may decode, or deliver: 1 GiB
_MAX_UPSAMPLING = 48  # a false rate would stretch a short row, and pad its whole batch to match
_SAMPLES_PER_BYTE = 1 << 13  # no codec packs even silence more tightly
_FILTER_REACH = 256  # how far soxr looks to either side, in samples of the lower rate
_SETTLING_SECONDS = 1  # after a seek, as a lossy codec's frames rest on earlier ones
_VORBIS_PAGE = 1 << 18  # the most samples in one
_HEADER_BYTES = 128
_SYSTEM_ERROR = 2  # libsndfile's code
# What libsndfile's log says of a cut file. A writer to a pipe states a size of 2 GB or more.
_CUT = re.compile(r"(?:data|SSND|Data Size) *: (1?\d{1,9}) \(should be (\d+)\)")


@dataclass(frozen=True, repr=False)
class Audio(Spec):
    """Recordings at `rate` samples a second, as float32 `[B, T]`, or `[B, C, T]` unless `mono`.

    Rows are padded with zeros to the longest, or to `seconds`. A longer one is cut to `seconds`,
    at the place that `crop` names. With `mask`, the tensor has 1 for each sample and 0 for padding.

    >>> Audio("bytes", 16_000, seconds=2.5, crop="random").length
    40000
    """

    decodes = True

    column: str
    rate: int
    _: KW_ONLY
    seconds: float | None = None
    crop: Literal["start", "center", "random"] = "start"
    mono: bool = True
    mask: bool = False
    root: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise TypeError(f"Audio takes a column's name, not {self.column!r}.")
        require_choice("Audio's crop", self.crop, "start", "center", "random")
        if self.seconds is not None:
            vars(self).update(seconds=require_positive("Audio's seconds", self.seconds))
        elif self.crop != "start":
            raise ValueError("Audio's crop needs a length to cut the rows to. Pass seconds=.")
        rate = require_int("Audio's rate", self.rate, 1)
        vars(self).update(rate=rate, root=checked_root("Audio", self.root))

    @property
    def length(self) -> int | None:
        """The samples in each row, if `seconds` fixes them."""
        return None if self.seconds is None else max(1, round(self.seconds * self.rate))

    def bind(self, key: str, columns: SchemaColumns) -> BoundSpec:
        return _BoundAudio(self, columns)


class _BoundAudio(EncodedColumn, BoundSpec):
    """A batch is decoded before it is laid out, as not every header tells the exact length."""

    def __init__(self, audio: Audio, columns: SchemaColumns) -> None:
        super().__init__("Audio", audio.column, audio.root, columns)
        self._audio = audio

    def build(self, prepared: pa.Array, context: BuildContext) -> Output:
        audio = self._audio
        seed = view_seed(context, "audio", audio.column, begins_view=not audio.mask)
        if (key := (replace(audio, mask=False), seed)) not in context.shared:
            context.shared[key] = self._waves(EncodedRows(self, prepared), seed, context)
        waves: list[Array] = context.shared[key]
        length = audio.length or max((wave.shape[1] for wave in waves), default=0)
        channels = 1 if audio.mask else max(map(len, waves), default=1)

        def write(out: Array) -> None:
            for wave, row in zip(waves, out.reshape(len(waves), channels, length), strict=True):
                # A mono recording goes to every channel, as in a player.
                used = channels if len(wave) == 1 else len(wave)
                if audio.mask:
                    row[:used, : wave.shape[1]] = 1
                else:
                    as_floats(wave, out=row[:used, : wave.shape[1]])
                row[:used, wave.shape[1] :] = row[used:] = 0

        shape = (length,) if audio.mono or audio.mask else (channels, length)
        return Unwritten("int64" if audio.mask else "float32", (len(waves), *shape), write)

    def _waves(self, rows: EncodedRows, seed: int, context: BuildContext) -> list[Array]:
        waves = [np.zeros((1, 0), np.float32)] * len(rows)
        for row in range(len(rows)):
            with rows.blaming(row, context.skipped), rows.open(row) as file:
                waves[row] = read_wave(self._audio, file, derive(seed, row) / 2**64)
        return waves


class Sound(NamedTuple):
    """An open recording. `read(start, stop)` gives those of its samples as `[channels, time]`.

    They may be int16, which NumPy turns into libsndfile's floats several times as fast as it does.
    """

    rate: int
    channels: int
    length: int
    read: Callable[[int, int], Array]


def read_wave(audio: Audio, file: BinaryIO, draw: float = 0) -> Array:
    """One row's samples, as a `Sound` gives them. `draw` is a random share, from 0 to 1."""
    with open_sound(file, "Audio") as sound:
        whole = (2 * sound.length * audio.rate + sound.rate) // (2 * sound.rate)  # as soxr rounds
        count = min(whole, audio.length or whole)
        spare = whole - count
        start = {"start": 0, "center": spare // 2, "random": int(draw * (spare + 1))}[audio.crop]
        # A part resamples as it would within the whole, if it has a margin for the filter and
        # begins on a beat: a moment at which both rates have a sample.
        beats = math.gcd(sound.rate, audio.rate)  # in a second
        reach = _FILTER_REACH / min(sound.rate, audio.rate) if sound.rate != audio.rate else 0
        beat = max(0, start * beats // audio.rate - math.ceil(reach * beats))
        first = beat * sound.rate // beats
        stop = -(-(start + count) * sound.rate // audio.rate) + math.ceil(reach * sound.rate)
        stop = min(stop, sound.length) if spare else sound.length
        if max(stop - first, count) * sound.channels > _MAX_SAMPLES:
            seconds = count / audio.rate
            raise BadMedia(f"claims {seconds:,.0f} seconds, too many to hold without seconds=")
        if audio.length is None and audio.rate > _MAX_UPSAMPLING * sound.rate:
            raise BadMedia(f"claims only {sound.rate} samples a second, so it needs seconds=")
        wave = sound.read(first, stop)
    if audio.mono and len(wave) > 1:
        first_channel, *others = as_floats(wave)  # `mean` is slow across channels
        wave = sum(others, first_channel[None]) / np.float32(len(wave))
    if sound.rate != audio.rate:
        wave = library("soxr", "Audio").resample(as_floats(wave).T, sound.rate, audio.rate).T
    return wave[:, start - beat * audio.rate // beats :][:, :count]


def as_floats(samples: Array, out: Array | None = None) -> Array:
    floats: Array = np.multiply(samples, np.float32(2**-15 if samples.dtype == "i2" else 1), out)
    return floats


def open_sound(file: BinaryIO, purpose: str) -> AbstractContextManager[Sound]:
    """Within the context, what is wrong with the file is raised as `BadMedia`."""
    format = format_of(file)
    if format in (*OF_LIBSNDFILE, *OF_IMAGES, None):
        return _with_soundfile(sole_recording(file, format), library("soundfile", purpose))
    return _with_pyav(file, f"{purpose} of {format}")


class _Bytes(io.BytesIO):
    """A false size may make libsndfile seek to nowhere. An error in its callback is printed."""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with suppress(ValueError, OverflowError):
            super().seek(offset, whence)
        return self.tell()


@contextmanager
def _with_soundfile(file: BinaryIO, soundfile: Any) -> Iterator[Sound]:
    size = file.seek(0, os.SEEK_END)
    if isinstance(file, io.BytesIO):
        source: _Bytes | int = _Bytes(file.getvalue())
    else:  # a failed read in a callback would pass for the end
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        source = os.dup(file.fileno())  # libsndfile closes it, even if it can't read it
    try:
        with soundfile.SoundFile(source) as opened:
            if opened.frames > size * _SAMPLES_PER_BYTE:
                raise BadMedia(f"claims {opened.frames:,} samples in only {size:,} bytes")
            # Some writers count a header of theirs in the size of the samples.
            cut = _CUT.search(opened.extra_info)
            if cut and int(cut[1]) - int(cut[2]) > _HEADER_BYTES:
                raise BadMedia("is cut")
            yield Sound(opened.samplerate, opened.channels, opened.frames, partial(_read, opened))
    except soundfile.LibsndfileError as error:
        if error.code == _SYSTEM_ERROR:
            raise Unavailable(file.name, "can't be read", remedy="Check the disk.") from error
        detail = printable(error.error_string)
        raise BadMedia(f"is damaged, or in no known format: {detail}") from None


def _read(opened: Any, start: int, stop: int) -> Array:
    first = start if opened.seekable() else 0
    if opened.format == "MP3" or opened.subtype == "OPUS":
        first = max(0, first - _SETTLING_SECONDS * opened.samplerate)
    elif opened.subtype == "VORBIS":  # libsndfile misplaces a seek into the last page
        first = max(0, min(first, opened.frames - _VORBIS_PAGE))
    if first:
        opened.seek(first)
    kind = "int16" if opened.subtype == "PCM_16" else "float32"
    samples: Array = opened.read(stop - first, kind, always_2d=True)
    if len(samples) < stop - first:
        raise BadMedia("is cut")
    return samples[start - first :].T


@contextmanager
def _with_pyav(file: BinaryIO, purpose: str) -> Iterator[Sound]:
    with open_track(file, "audio", purpose) as track:
        rate, channels = track.stream.rate, track.stream.channels
        if not (rate and channels):
            raise BadMedia("is damaged: it has no rate, or no channels")
        length = max(0, round((track.end() - track.start) / track.second * rate))
        yield Sound(rate, channels, length, partial(_decode, track, rate, channels))


def _decode(track: Track, rate: int, channels: int, start: int, stop: int) -> Array:
    import av

    passed = start / rate - _SETTLING_SECONDS
    moment = track.start + passed * track.second if passed > 0 else -math.inf
    converter = av.AudioResampler("fltp")
    parts: list[Array] = [np.zeros((channels, 0), np.float32)]
    position = None if passed > 0 else 0
    for frame in (frame for packet in track.packets_from(moment) for frame in packet.decode()):
        if position is None:
            position = round(((frame.pts or 0) - track.start) / track.second * rate)
        if position >= stop:
            break
        if position + frame.samples > start:
            (converted,) = converter.resample(frame)
            parts.append(converted.to_ndarray()[:, max(0, start - position) : stop - position])
        position += frame.samples
    return np.concatenate(parts, axis=1)
