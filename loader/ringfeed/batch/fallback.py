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

from .._image import MAX_PIXELS
from .encoded import Refused

_SETTINGS = threading.Lock()


def load_rgb(data: bytes) -> PIL.Image.Image:
    """The first frame, in 8-bit RGB. Raises `Refused` if the image is bad."""
    if not data:
        raise Refused("is empty")
    try:
        with _strict_and_quiet():
            picture = PIL.Image.open(io.BytesIO(data), formats=_formats())
            if 0 in picture.size:
                raise Refused("has no pixels")
            picture.load()
            return _as_rgb(picture)
    except Refused:
        raise
    except PIL.Image.DecompressionBombError:
        raise Refused(f"claims more than the limit of {MAX_PIXELS:,} pixels") from None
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


def _as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """`convert` takes the high byte of deep colour, but would clip deep grey to white."""
    holds_16_bits = picture.mode == "I" and picture.format in ("PNG", "PPM")
    if holds_16_bits or picture.mode.startswith("I;16"):
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    elif picture.mode in ("I", "F"):
        raise Refused("has signed, 32-bit or float samples, which only a transform can scale")
    return picture if picture.mode == "RGB" else picture.convert("RGB")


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
        settings = PIL.ImageFile.LOAD_TRUNCATED_IMAGES, PIL.Image.MAX_IMAGE_PIXELS
        PIL.ImageFile.LOAD_TRUNCATED_IMAGES = False
        # Pillow refuses twice this. Only its own check precedes what `open` allocates for an icon.
        PIL.Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
        try:
            yield
        finally:
            PIL.ImageFile.LOAD_TRUNCATED_IMAGES, PIL.Image.MAX_IMAGE_PIXELS = settings
