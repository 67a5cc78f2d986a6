"""`Image`'s decoding with no loader around it, and Pillow's crop and resize to compare it with."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import pyarrow as pa

from ringfeed import _image
from ringfeed.batch.plan import TensorPlan
from ringfeed.batch.specs import Provenance
from ringfeed.order.rules import derive
from ringfeed.runtime.dtypes import NUMBERS

BILINEAR = PIL.Image.Resampling.BILINEAR


def decoded(image, column, seed=0):
    """`[B, H, W, C]`, and the causes of the rows that are skipped."""
    plan = TensorPlan({"x": image})
    chunk, context = pa.record_batch({image.column: column}), plan.context(seed)
    prepared = plan.prepare(chunk, Provenance("file", skips=True))
    dtype, shape, write = plan.build(prepared, chunk.schema, context)["x"]
    write(out := np.zeros(shape, NUMBERS[dtype].dtype))
    return out, {
        row: error.cause.rpartition(", the image ")[2]
        for row, error in sorted(context.skipped.items())
    }


def kernel(image, out, seed=0, portable=False):
    """The kernel's batch, with the draws that `decoded` has."""
    cropping = image.cropping(image.shape)
    return _image.Batch(cropping, derive(seed, "image", "x"), out.reshape(-1), None, portable)


def by_kernel(image, files, seed=0, *, portable=False):
    """The JPEGs' pixels that the kernel writes without Pillow, and the rows that it declines."""
    out = np.zeros((len(files), *image.shape, 3), np.uint8)
    offsets, data = np.cumsum([0, *map(len, files)]), np.frombuffer(b"".join(files), np.uint8)
    return out, kernel(image, out, seed, portable).decode(offsets, data, image.exif)


def boxes(image, shape, count, seed=0):
    """The left, top, right and bottom of the first rows' random crops."""
    batch = kernel(image, np.empty(0, np.uint8), seed)
    return [batch.box(row, shape) for row in range(count)]


def png(width, height, depth, colour_type, rows, *more, filters=(0,)):
    """A PNG that Pillow couldn't write. `more` are chunks, each a name and a body."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBB3x", width, height, depth, colour_type)
    rows = (bytes([filters[y % len(filters)]]) + bytes(row) for y, row in enumerate(rows))
    stream = zlib.compress(b"".join(rows))
    chunks = [header, *more, b"IDAT" + stream[:9], b"IDAT" + stream[9:], b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def opened(data):
    return PIL.Image.open(io.BytesIO(data)).convert("RGB")


def resized(picture, shape):
    return np.asarray(picture.resize(shape[::-1], BILINEAR))


def errors(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    return np.abs(np.asarray(ours, int) - theirs)
