"""Small copies of images, to put in a page. The data's own bytes never get there."""

import base64
import io
import warnings
from typing import NamedTuple

from .cells import Image

_SIDE = 80
_MAX_PIXELS = 1 << 25  # decoded; a small file can claim far more


class Size(NamedTuple):
    width: int
    height: int


class Thumbnail(NamedTuple):
    uri: str
    shown: Size
    original: Size


def thumbnail(image: Image) -> Thumbnail | None:
    """None if the image can't be decoded."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _thumbnail(image)
    except Exception:  # Pillow's decoders raise errors of many kinds
        return None


def _thumbnail(image: Image) -> Thumbnail | None:
    import PIL.Image

    with PIL.Image.open(io.BytesIO(image.data), formats=[image.format]) as opened:
        original = Size(*opened.size)
        opened.draft("RGB", (2 * _SIDE, 2 * _SIDE))
        if opened.width * opened.height > _MAX_PIXELS:
            return None
        # Converting would clip 16-bit values.
        source = opened.point(lambda value: value / 257) if opened.mode == "I;16" else opened
        clear = "A" in opened.getbands() or "transparency" in opened.info
        small = source.convert("RGBA" if clear else "RGB")
    small.thumbnail((_SIDE, _SIDE))
    small.info.clear()  # a colour profile can outweigh the pixels
    kind = "png" if clear or max(original) <= _SIDE else "jpeg"
    out = io.BytesIO()
    small.save(out, kind)
    zoom = max(1, min(2, _SIDE // max(small.size)))
    uri = f"data:image/{kind};base64,{base64.b64encode(out.getvalue()).decode()}"
    return Thumbnail(uri, Size(small.width * zoom, small.height * zoom), original)
