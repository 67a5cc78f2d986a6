"""What each of a channel's 256 levels becomes in an image's tensor."""

from typing import Any

import numpy as np
import numpy.typing as npt

from .spec import Image


def stored_dtype(image: Image) -> np.dtype[Any]:
    """NumPy's type for the pixels. It has no bfloat16, whose bits are held as uint16."""
    return np.dtype("uint16" if image.dtype == "bfloat16" else image.dtype)


def normalisation(image: Image) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and std. A float pixel is `(level / 255 - mean) / std` in float32."""
    return image.mean or (0.0, 0.0, 0.0), image.std or (1.0, 1.0, 1.0)


def level_table(image: Image) -> npt.NDArray[Any]:
    """`[3, 256]` of a float image's `stored_dtype`: the bits that torchvision's Normalize gives."""
    mean, std = np.array(normalisation(image), np.float32)[:, :, None]
    values = (np.arange(256, dtype=np.float32) / np.float32(255) - mean) / std
    if image.dtype == "bfloat16":
        bits = values.view(np.uint32)
        values = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16  # to the nearest, and a tie to even
    return np.asarray(values, stored_dtype(image))
