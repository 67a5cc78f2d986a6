"""An image as `[H, W, 3]` pixels, by Pillow alone, which is quicker than through torchvision."""

import functools
import io
import random
from collections.abc import Callable

import numpy as np
from PIL import Image

from ...workloads.common import SIDE
from .boxes import centre_box, random_box


def random_crop(jpeg: bytes) -> np.ndarray:
    return np.array(_random_crop(jpeg))


def centre_crop(jpeg: bytes) -> np.ndarray:
    photo = _open(jpeg)
    return np.array(photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR, centre_box(*photo.size)))


def augmented_crop(jpeg: bytes) -> np.ndarray:
    return np.array(_trivial_augment()(_random_crop(jpeg)))


def whole_png(png: bytes) -> np.ndarray:
    return np.array(_open(png))


@functools.cache
def _trivial_augment() -> Callable[[Image.Image], Image.Image]:
    from torchvision.transforms import v2

    return v2.TrivialAugmentWide()


def _random_crop(jpeg: bytes) -> Image.Image:
    photo = _open(jpeg)
    photo = photo.crop(random_box(*photo.size)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    if random.random() < 0.5:
        photo = photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return photo


def _open(jpeg: bytes) -> Image.Image:
    photo = Image.open(io.BytesIO(jpeg))
    return photo if photo.mode == "RGB" else photo.convert("RGB")
