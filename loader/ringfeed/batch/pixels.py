"""A batch whose tensors include images: each is decoded straight into the batch's block."""

from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import ReadError

from ..order.rules import derive
from ..runtime.dtypes import Array, BFloat16
from .decoding import decode
from .image import Image, normalisation, stored_dtype
from .plan import TensorPlan
from .results import Packed, channels_first, pack
from .samples import Empty


def finish_with_images(
    plan: TensorPlan, prepared: pa.RecordBatch, schema: pa.Schema, seed: int, empty: Empty
) -> Packed:
    """A row with a bad image is an error or, if its source skips damage, left out."""
    columns = plan.image_columns(schema)
    decoded: dict[str, Array] = {}
    skipped: dict[int, ReadError] = {}
    for key, image in plan.images.items():
        dtype = np.uint8 if plan.normalises_on_device else stored_dtype(image)
        decoded[key] = empty((len(prepared), *image.shape, 3), dtype)
        encoded = columns.encoded(prepared, image)
        for row, cause in decode(image, encoded, derive(seed, "image", key), decoded[key]):
            error = columns.error(prepared, image, row, cause)
            if not columns.may_skip(prepared, row):
                raise error
            skipped.setdefault(row, error)
    if skipped:
        kept = [row for row in range(len(prepared)) if row not in skipped]
        prepared = columns.others(prepared).take(pa.array(kept, pa.int64()))
        decoded = {key: _closed_up(pixels, kept) for key, pixels in decoded.items()}
    tensors: dict[str, Any] = plan.finish(prepared, schema)
    tensors |= {key: _Pixels(pixels, plan.images[key]) for key, pixels in decoded.items()}
    return pack(tensors)._replace(skipped=list(skipped.items()))


def _closed_up(pixels: Array, kept: list[int]) -> Array:
    for place, row in enumerate(kept):
        if place != row:
            pixels[place] = pixels[row]
    return pixels[: len(kept)]


class _Pixels:
    """`[B, H, W, 3]`, which is unpickled as the tensor that an `Image` asks for."""

    def __init__(self, pixels: Array, image: Image) -> None:
        self._pixels, self._image = pixels, image

    def __reduce__(self) -> tuple[Any, ...]:
        pixels, image = self._pixels, self._image
        if pixels.dtype == np.uint8 and image.dtype != "uint8":
            return _normalised, (pixels, *normalisation(image), image.dtype)
        return channels_first, (pixels.view(BFloat16) if image.dtype == "bfloat16" else pixels,)


def _normalised(pixels: Any, mean: tuple[float, ...], std: tuple[float, ...], dtype: str) -> Any:
    """On the pixels' device, in one pass."""
    import torch

    shift, scale = _factors(mean, std, pixels.device)
    return channels_first(torch.addcmul(shift, pixels, scale).to(getattr(torch, dtype)))


@lru_cache(64)
def _factors(mean: tuple[float, ...], std: tuple[float, ...], device: Any) -> Any:
    """They are kept, as sending them would make the host wait for the device."""
    import torch

    means, stds = np.array(mean), np.array(std)
    factors = np.array([-means / stds, 1 / (255 * stds)], np.float32)
    with torch.inference_mode(False):
        return torch.from_numpy(factors).to(device).unbind()
