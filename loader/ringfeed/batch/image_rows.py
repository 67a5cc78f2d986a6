"""`ImageWriter`: decoding one `Image`'s rows of a batch, each by the fastest path that is right.

The kernel decodes common JPEGs, and resizes all 8-bit RGB and grey. Pillow resizes alpha and
16-bit samples. Every path asks the kernel for the crop, so that all of them agree.
"""

import numpy as np
import pyarrow as pa

from .. import _image
from ..runtime.dtypes import Array, bytes_of
from . import pictures
from .columns import offsets_of
from .encoded import BadMedia
from .pixels import Shape

_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # as Pillow's


class ImageWriter:
    """Fills `out`: a C-contiguous `[B, H, W, C]` of uint8 or the spec's type, or `[B, H, W]` ids.

    A row's crop and flip depend only on `seed`, its index, and its shape in `leaders`.
    """

    def __init__(self, spec: pictures.PictureSpec, seed: int, out: Array, leaders: Array) -> None:
        self._spec, self._out = spec, out
        self._is_plain = spec.mode in ("RGB", "L")
        cropping = spec.cropping((out.shape[1], out.shape[2]))
        self._levels = None if spec.mode == "index" else spec.levels_for(out)
        if self._is_plain:
            target, levels, channels = bytes_of(out), self._levels, spec.channels
        else:
            target, levels, channels = np.empty(0, np.uint8), None, 3
        self._batch = _image.Batch(cropping, seed, target, levels, False, channels, leaders)

    def write_common(self, data: pa.Array) -> dict[int, bytes | None]:
        """Write the rows of a large binary array that a fast path takes, and return the others."""
        if not self._is_plain or self._spec.page or not len(data):
            return dict(enumerate(data.to_pylist()))
        files = np.frombuffer(data.buffers()[2] or b"", np.uint8)
        left = set(self._batch.decode(offsets_of(data), files, bool(self._spec.exif)))
        if data.null_count:  # a null may lie over the bytes of a sound image
            left.update(np.flatnonzero(data.is_null()).tolist())
        others: dict[int, bytes | None] = {}
        for row in sorted(left):
            if not ((file := data[row].as_py()) and self._write_plain(row, file)):
                others[row] = file
        return others

    def write(self, row: int, data: bytes | None) -> Shape:
        """Write any row, and return its image's shape, or raise `BadMedia`."""
        if data is None:
            raise BadMedia("is null")
        batch, picture = self._batch, pictures.load(data, self._spec, deep=self._levels is not None)
        if isinstance(picture, np.ndarray):
            shape = picture.shape[0], picture.shape[1]
            if self._spec.mode == "index":
                self._out[row] = self._picked(row, picture)
            else:
                self._out[row] = self._spec.normalised(self._deep(row, picture))
            return shape
        shape = picture.height, picture.width
        if self._is_plain:
            batch.resize(row, shape, np.asarray(pictures.cropped(picture, batch.box(row, shape))))
        else:
            self._spec.store(self._resized(row, picture), self._levels, self._out[row])
        return shape

    def _write_plain(self, row: int, data: bytes) -> bool:
        """Write a PNG or a WebP that holds nothing but opaque pixels, and decline any other."""
        pixels = pictures.plain_png(data)
        shape = pictures.lossy_webp_shape(data) if pixels is None else pixels.shape[:2]
        if shape is None:
            return False
        left, top, right, bottom = self._batch.box(row, shape)
        if pixels is None and (pixels := pictures.lossy_webp_rows(data, shape, bottom)) is None:
            return False
        self._batch.resize(row, shape, pixels[top:bottom, left:right])
        return True

    def _picked(self, row: int, pixels: Array) -> Array:
        """Crop, resize by nearest, and flip."""
        rows, columns = self._batch.nearest(row, (pixels.shape[0], pixels.shape[1]))
        return pixels.take(rows, axis=0).take(columns, axis=1)

    def _resized(self, row: int, picture: pictures.Picture) -> Array:
        """Crop, resize and flip with Pillow, which is spared the pixels that aren't kept."""
        import PIL.Image

        shape, name = (picture.height, picture.width), self._spec.interpolation
        (height, width), (left, top, right, bottom), flips = self._batch.kept(row, shape)
        part = pictures.cropped(picture, self._batch.box(row, shape))
        if name == "nearest" or part.size == (width, height):
            return self._picked(row, np.asarray(picture))
        x, y = part.width, part.height
        box = left * x / width, top * y / height, right * x / width, bottom * y / height
        part = part.resize((right - left, bottom - top), PIL.Image.Resampling[name.upper()], box)
        return np.asarray(part)[:, :: -1 if flips else 1]

    def _deep(self, row: int, samples: Array) -> Array:
        """A row's pixels from 0 to 1, given 16-bit grey or RGB and then any alpha."""
        import PIL.Image

        def resized(plane: Array) -> Array:
            return self._resized(row, PIL.Image.fromarray(plane)).clip(0, 1)[:, :, None]

        mode, background = self._spec.mode, self._spec.background
        planes = [samples[:, :, band] / np.float32(0xFFFF) for band in range(samples.shape[2])]
        stored = planes.pop() if len(planes) % 2 == 0 else None
        alpha = np.ones((*self._out.shape[1:3], 1), np.float32)
        if stored is not None and (mode == "RGBA" or background is not None):
            planes, alpha = [plane * stored for plane in planes], resized(stored)
        colour = np.dstack([resized(plane) for plane in planes] * (3 // len(planes)))
        if mode == "RGBA":
            return np.dstack([(colour / np.maximum(alpha, 1e-9)).clip(0, 1), alpha])
        colour += (1 - alpha) * np.array(background or 0, np.float32) / 255
        return colour @ _LUMA if mode == "L" else colour
