"""A JPEG as `[224, 224, 3]` pixels, by Pillow alone, which is quicker than through torchvision."""

import io
import random

import numpy as np
from PIL import Image

from ...workloads.common import SIDE
from .boxes import centre_box, random_box


def random_crop(jpeg: bytes) -> np.ndarray:
    photo = _open(jpeg)
    photo = photo.crop(random_box(*photo.size)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    if random.random() < 0.5:
        photo = photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.array(photo)


def centre_crop(jpeg: bytes) -> np.ndarray:
    photo = _open(jpeg)
    return np.array(photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR, centre_box(*photo.size)))


def _open(jpeg: bytes) -> Image.Image:
    photo = Image.open(io.BytesIO(jpeg))
    return photo if photo.mode == "RGB" else photo.convert("RGB")
