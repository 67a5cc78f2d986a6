"""A JPEG as `[224, 224, 3]` pixels, by the fastest released wheels that antialias.

simplejpeg decodes, at a half, a quarter or an eighth of the size where the crop is large enough.
cykooz.resizer resizes, and OpenCV flips.
"""

import random

import cv2
import numpy as np
import simplejpeg
from cykooz_resizer import (
    CropBox,
    FilterType,
    ImageData,
    PixelType,
    ResizeAlg,
    ResizeOptions,
    Resizer,
)

from ...workloads.common import SIDE
from .boxes import centre_box, random_box

cv2.setNumThreads(1)  # the loader's workers already fill the cores


def random_crop(jpeg: bytes) -> np.ndarray:
    height, width, _, _ = simplejpeg.decode_jpeg_header(jpeg, strict=False)
    left, top, right, bottom = random_box(width, height)
    shrink = 1
    while shrink < 8 and min(right - left, bottom - top) >= 2 * shrink * SIDE:
        shrink *= 2
    least = {"min_width": width // shrink, "min_height": height // shrink} if shrink > 1 else {}
    photo = simplejpeg.decode_jpeg(jpeg, strict=False, **least)
    pixels = _resized(photo[top // shrink : bottom // shrink, left // shrink : right // shrink])
    return cv2.flip(pixels, 1) if random.random() < 0.5 else pixels


def centre_crop(jpeg: bytes) -> np.ndarray:
    """The job's photos are too small to shrink while they are decoded."""
    photo = simplejpeg.decode_jpeg(jpeg, strict=False)
    height, width, _ = photo.shape
    left, top, right, bottom = centre_box(width, height)
    return _resized(photo, CropBox(left, top, right - left, bottom - top))


def _resized(pixels: np.ndarray, box: CropBox | None = None) -> np.ndarray:
    height, width, _ = pixels.shape
    source = ImageData(width, height, PixelType.U8x3, pixels.tobytes())
    target = ImageData(SIDE, SIDE, PixelType.U8x3)
    bilinear = ResizeAlg.convolution(FilterType.bilinear)
    Resizer().resize(source, target, ResizeOptions(bilinear, use_alpha=False, crop_box=box))
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(SIDE, SIDE, 3)
