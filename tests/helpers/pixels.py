"""`Image`'s decoding with no loader around it, and Pillow's crop and resize to compare it with."""

import io

import numpy as np
import PIL.Image
import pyarrow as pa

from ringfeed import _image
from ringfeed.batch.image import cropping, decode

BILINEAR = PIL.Image.Resampling.BILINEAR


def decoded(image, column, seed=0):
    """`[B, H, W, 3]` of uint8, and the bad rows' causes."""
    out = np.full((len(column), *image.shape, 3), 77, np.uint8)
    return out, decode(image, pa.array(column) if type(column) is list else column, seed, out)


def by_kernel(image, files, seed=0, *, portable=False):
    """The pixels that the kernel writes without Pillow, and the rows that it declines."""
    out = np.zeros((len(files), *image.shape, 3), np.uint8)
    batch = _image.Batch(cropping(image), seed, out.reshape(-1), None, portable)
    offsets = np.cumsum([0, *map(len, files)])
    return out, batch.decode(offsets, np.frombuffer(b"".join(files), np.uint8))


def boxes(image, shape, count, seed=0):
    """The left, top, right and bottom of the first rows' random crops."""
    batch = _image.Batch(cropping(image), seed, np.empty(0, np.uint8), None)
    return [batch.box(row, shape) for row in range(count)]


def opened(data):
    return PIL.Image.open(io.BytesIO(data)).convert("RGB")


def resized(picture, shape):
    return np.asarray(picture.resize(shape[::-1], BILINEAR))


def errors(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    return np.abs(np.asarray(ours, int) - theirs)
