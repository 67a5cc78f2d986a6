"""Pictures and sounds as HTML. Each is encoded afresh, so the data's own bytes reach no page."""

import base64
import io
import os
import warnings
import wave
from contextlib import suppress
from html import escape
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from ..batch.audio import Audio, as_floats, read_wave
from ..batch.signatures import OF_IMAGES, OF_VIDEO, START_BYTES, format_of
from ..batch.tracks import NoTrack, open_track
from ..batch.video import upright_frame
from ..runtime.dtypes import Array
from . import size_text

_THUMBNAIL_SIDE = 80
_MAX_PIXELS = 1 << 25  # that are decoded for a thumbnail; a small file can claim far more
_PLAYED_SECONDS = 10
_PLAYED_RATE = 16_000


class MediaFile(NamedTuple):
    """A file that begins as an image, a sound or a video does."""

    format: str
    size: int
    source: pa.Buffer | str  # its bytes, or its path

    @classmethod
    def of(cls, source: pa.Buffer | str) -> "MediaFile | None":
        if isinstance(source, str) and not (os.path.isabs(source) and os.path.isfile(source)):
            return None
        with suppress(OSError), pa.input_stream(source, compression=None) as file:
            size, format, start = file.size(), format_of(file), file.read(START_BYTES)
            # MPEG's signatures are so short that a digest or some text may begin with one.
            is_text = start.isascii() and b"\0" not in start
            if format and (format in OF_IMAGES or (size >= START_BYTES and not is_text)):
                return cls(format, size, source)
        return None

    def __str__(self) -> str:
        return f"<{self.format}, {size_text(self.size)}>"

    def html(self) -> str:
        """A thumbnail, a video's first frame or a player. If none can be made, the file's text."""
        # Decoders raise errors of many kinds, and may not be installed.
        with suppress(Exception), warnings.catch_warnings(), self._opened() as file:
            warnings.simplefilter("ignore")
            if self.format in OF_IMAGES:
                return self._thumbnail(file)
            if self.format in OF_VIDEO:
                with suppress(NoTrack), open_track(file, "video", "A preview") as track:
                    return html_picture(upright_frame(track), str(self)[1:-1])
                file.seek(0)
            samples = read_wave(Audio("", _PLAYED_RATE, seconds=_PLAYED_SECONDS), file)
            return html_player(as_floats(samples), _PLAYED_RATE, str(self)[1:-1])
        return escape(str(self))

    def _opened(self) -> BinaryIO:
        return open(self.source, "rb") if isinstance(self.source, str) else io.BytesIO(self.source)

    def _thumbnail(self, file: BinaryIO) -> str:
        import PIL.Image
        import PIL.ImageOps

        with PIL.Image.open(file, formats=[self.format]) as opened:
            label = f"{str(self)[1:-1]}, {opened.width} x {opened.height}"
            opened.draft("RGB", (2 * _THUMBNAIL_SIDE, 2 * _THUMBNAIL_SIDE))
            if opened.width * opened.height > _MAX_PIXELS:
                return escape(str(self))
            picture = PIL.ImageOps.exif_transpose(opened)
        if picture.mode in ("I;16", "I"):  # converting would clip the values
            picture = picture.point(lambda value: value / 257)
        has_alpha = "A" in picture.getbands() or "transparency" in picture.info
        return html_picture(np.asarray(picture.convert("RGBA" if has_alpha else "RGB")), label)


def html_picture(pixels: Array, label: str, side: int = _THUMBNAIL_SIDE) -> str:
    """An image of uint8 `[H, W]` or `[H, W, C]`, which fits a square of that side."""
    import PIL.Image

    picture = PIL.Image.fromarray(pixels)
    kind = "png" if picture.mode == "RGBA" or max(picture.size) <= side else "jpeg"
    picture.thumbnail((side, side))
    picture.save(encoded := io.BytesIO(), kind)
    zoom, label = max(1, min(2, side // max(picture.size))), escape(label)
    size = f'width="{picture.width * zoom}" height="{picture.height * zoom}"'
    return f'<img src="{_uri(f"image/{kind}", encoded)}" {size} alt="{label}" title="{label}">'


def html_player(samples: Array, rate: int, label: str) -> str:
    """A player of the start of float `[channels, time]`, mixed to mono."""
    mono = np.nan_to_num(samples[:, : _PLAYED_SECONDS * rate].mean(0))
    with wave.open(encoded := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((mono * 2**15).clip(-(2**15), 2**15 - 1).astype("<i2").tobytes())
    return f'<audio controls src="{_uri("audio/wav", encoded)}" title="{escape(label)}"></audio>'


def _uri(kind: str, encoded: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
