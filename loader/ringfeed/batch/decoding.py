"""Decodes a column of images into one array: by the kernel, and what that declines by Pillow."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from .. import _image
from .encoded import Refused, encoded
from .image import Image, level_table, stored_dtype


class BadImage(NamedTuple):
    row: int
    cause: str  # a clause, such as "the image is null"


def decode(image: Image, column: Any, seed: int, out: npt.NDArray[Any]) -> list[BadImage]:
    """Fill `out`, a C-contiguous `[B, H, W, 3]`, and list the rows that are bad, which hold zeros.

    `column` is an Arrow array or a list of bytes. `out` is uint8, which is never normalised, or has
    the image's `stored_dtype`. A row's crop and flip depend only on `seed` and its index.
    """
    data, causes = encoded(image, column)
    _check_output(image, len(data), out)
    if not len(data):
        return []
    levels = None if out.dtype == np.uint8 else _bytes_of(level_table(image))
    batch = _image.Batch(cropping(image), int(seed) % 2**64, _bytes_of(out), levels)
    pending = set(batch.decode(*_buffers(data)))
    if data.null_count:  # a null may lie over the bytes of a sound image
        pending.update(np.flatnonzero(data.is_null()).tolist())
    bad = []
    for row in sorted(pending):
        try:
            if not data[row].is_valid:
                raise Refused(causes.get(row, "is null"))
            _decode_with_pillow(batch, row, data[row].as_py())
        except Refused as refusal:
            bad.append(BadImage(row, f"the image {refusal}"))
            out[row] = 0
    return bad


def cropping(image: Image) -> _image.Cropping:
    if image.crop == "random":
        return _image.Cropping.random(image.shape, image.flip, image.scale, image.ratio)
    size = image.shape if image.crop is None else image.resize or image.size
    if isinstance(size, int):
        return _image.Cropping.centre(image.shape, image.flip, shorter=size)
    return _image.Cropping.centre(image.shape, image.flip, resized=size)


def _decode_with_pillow(batch: _image.Batch, row: int, data: bytes) -> None:
    from .fallback import load_rgb, pixels_in

    picture = load_rgb(data)
    shape = picture.height, picture.width
    batch.resize(row, shape, pixels_in(picture, batch.box(row, shape)))


def _check_output(image: Image, rows: int, out: npt.NDArray[Any]) -> None:
    shape, dtype = (rows, *image.shape, 3), stored_dtype(image)
    if out.shape != shape or out.dtype not in (np.uint8, dtype) or not out.flags.c_contiguous:
        raise ValueError(f"The output must be a C-contiguous {shape} array of uint8 or {dtype}.")


def _bytes_of(array: npt.NDArray[Any]) -> npt.NDArray[np.uint8]:
    return np.asarray(array).reshape(-1).view(np.uint8)


def _buffers(data: pa.LargeBinaryArray) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.uint8]]:
    _, offsets, values = data.buffers()
    return (
        np.frombuffer(offsets, np.int64, len(data) + 1, 8 * data.offset),
        np.frombuffer(values or b"", np.uint8),
    )
