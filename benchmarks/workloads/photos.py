"""Synthetic JPEGs that cost as much to decode as ImageNet's.

They have its sizes and, at about 110 KB, its weight. Over three in four keep all their colour
samples (4:4:4), and the rest are 4:2:0.
"""

import functools
import io
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator
from PIL import Image

from .common import SMALL_SIDE

USUAL = [(375, 500), (333, 500), (500, 375)]  # heights and widths
LARGE = [(1500, 2000)]

_CLASSES = 1000
_CONTRASTS = np.array([50, 12, 12]).reshape(3, 1, 1)  # the deviations of Y, Cb and Cr


def labelled(
    rng: Generator, count: int, distinct: int, shapes: list[tuple[int, int]]
) -> Iterator[tuple[bytes, int]]:
    """A shard's photos with their classes. It repeats a run of `distinct` photos."""
    run = [_jpeg(rng, *shapes[rng.integers(len(shapes))]) for _ in range(min(count, distinct))]
    for number in range(count):
        yield run[number % distinct], number % _CLASSES


@functools.lru_cache(64)
def as_webp(jpeg: bytes) -> bytes:
    return _saved(Image.open(io.BytesIO(jpeg)), "WEBP", quality=80)


def small_png(rng: Generator) -> bytes:
    """A photo that is shrunk, as CIFAR's were."""
    photo = Image.open(io.BytesIO(_jpeg(rng, 4 * SMALL_SIDE, 4 * SMALL_SIDE)))
    return _saved(photo.reduce(4), "PNG")


def _jpeg(rng: Generator, height: int, width: int) -> bytes:
    """Noise that weakens as a power of its frequency, as the detail of a real scene does."""
    spectrum = np.fft.rfft2(rng.standard_normal((3, height, width)))
    frequency = np.hypot(np.fft.fftfreq(height).reshape(-1, 1), np.fft.rfftfreq(width))
    spectrum /= (frequency + 0.004) ** rng.uniform(1.15, 1.55)
    planes = np.fft.irfft2(spectrum, (height, width))
    planes *= _CONTRASTS / planes.std(axis=(1, 2), keepdims=True)
    bands = [Image.fromarray(plane) for plane in np.clip(planes + 128, 0, 255).astype(np.uint8)]
    subsampling = "4:4:4" if rng.random() < 0.78 else "4:2:0"
    photo = Image.merge("YCbCr", bands)
    return _saved(photo, "JPEG", quality=91, subsampling=subsampling, optimize=True)


def _saved(photo: Image.Image, format: str, **options: object) -> bytes:
    photo.save(file := io.BytesIO(), format, **options)
    return file.getvalue()
