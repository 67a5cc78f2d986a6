"""Pillow's decoders, for whatever the kernel declines. They alone say that an image is damaged."""

import functools
import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import numpy.typing as npt
import PIL.Image
import PIL.ImageFile

from ringfeed_readers.errors import is_shortage, printable

from .encoded import Refused

_SETTINGS = threading.Lock()


def load_rgb(data: bytes, max_pixels: int) -> PIL.Image.Image:
    """The first frame, as `convert("RGB")` gives it. Raises `Refused` if the image is bad."""
    if not data:
        raise Refused("is empty")
    try:
        with _strict_and_quiet():
            picture = PIL.Image.open(io.BytesIO(data), formats=_formats())
            _check_size(*picture.size, max_pixels)
            picture.load()
            return picture if picture.mode == "RGB" else picture.convert("RGB")
    except Refused:
        raise
    except PIL.Image.DecompressionBombError:
        limit = min(max_pixels, 2 * (PIL.Image.MAX_IMAGE_PIXELS or max_pixels))
        raise Refused(f"claims more than the limit of {limit:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise Refused(f"is damaged, or in no known format: it starts with {data[:12]!r}") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        if is_shortage(error):
            raise
        detail = printable(str(error)[:200]) or type(error).__name__
        raise Refused(f"is cut or damaged: {detail}") from None


def pixels_in(picture: PIL.Image.Image, box: tuple[int, int, int, int]) -> npt.NDArray[np.uint8]:
    if box != (0, 0, *picture.size):
        with _strict_and_quiet():  # Pillow warns of a large crop too
            picture = picture.crop(box)
    return np.asarray(picture)


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise Refused(f"claims {width}x{height} pixels, more than the limit of {max_pixels:,}")
    if width * height == 0:
        raise Refused("has no pixels")


@functools.cache
def _formats() -> list[str]:
    """All that Pillow knows, the common ones first, but EPS, which it gives to Ghostscript."""
    PIL.Image.init()
    common = ["JPEG", "PNG"]
    return common + [name for name in PIL.Image.ID if name not in (*common, "EPS")]


@contextmanager
def _strict_and_quiet() -> Iterator[None]:
    """Workers don't see the program's settings of Pillow, so `num_workers=0` must not either."""
    with _SETTINGS, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lenient = PIL.ImageFile.LOAD_TRUNCATED_IMAGES
        PIL.ImageFile.LOAD_TRUNCATED_IMAGES = False
        try:
            yield
        finally:
            PIL.ImageFile.LOAD_TRUNCATED_IMAGES = lenient
