"""A column of encoded images, decoded into one array."""

import math
import random
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .encoded import Refused, encoded
from .levels import level_table
from .spec import Image

MAX_PIXELS = 1 << 27


class BadImage(NamedTuple):
    row: int
    cause: str  # a clause, such as "the image is null"


def decode(image: Image, column: Any, seed: int, out: npt.NDArray[Any]) -> list[BadImage]:
    """Fill `out`, a C-contiguous `[B, H, W, 3]`, and list the rows that are bad, which hold zeros.

    `column` is an Arrow array or a list of bytes. `out` is uint8, which is never normalised, or has
    the image's `stored_dtype`. A row's crop and flip depend only on `seed` and its index.
    """
    from .fallback import load_rgb

    data, causes = encoded(image, column)
    bad = []
    for row, value in enumerate(data.to_pylist()):
        try:
            if value is None:
                raise Refused(causes.get(row, "is null"))
            picture = load_rgb(value, MAX_PIXELS)
        except Refused as refusal:
            bad.append(BadImage(row, f"the image {refusal}"))
            out[row] = 0
            continue
        pixels = _cropped(image, picture, random.Random(f"{seed} {row}"))
        out[row] = pixels if out.dtype == np.uint8 else level_table(image)[np.arange(3), pixels]
    return bad


def _cropped(image: Image, picture: Any, rng: random.Random) -> npt.NDArray[np.uint8]:
    height, width = scaled = image.shape
    if image.crop == "random":
        for _ in range(10):
            area = picture.width * picture.height * rng.uniform(*image.scale)
            ratio = math.exp(rng.uniform(*map(math.log, image.ratio)))
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= picture.width and 0 < h <= picture.height:
                x, y = rng.randint(0, picture.width - w), rng.randint(0, picture.height - h)
                picture = picture.crop((x, y, x + w, y + h))
                break
    elif image.crop == "center":
        side, short = image.resize or image.size, min(picture.size)
        if isinstance(side, int):
            scaled = side * picture.height // short, side * picture.width // short
        else:
            scaled = side
    top, left = round((scaled[0] - height) / 2), round((scaled[1] - width) / 2)
    pixels = np.asarray(picture.resize(scaled[::-1], 2))[top : top + height, left : left + width]
    return pixels[:, ::-1] if image.flip and rng.random() < 0.5 else pixels
