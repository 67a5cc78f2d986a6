"""`PixelSpec`: how `Image` and `Video` crop, resize, flip and normalise what they decode."""

import functools
import math
import numbers
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np
import pyarrow as pa

from .. import _image
from ..errors import require_int
from ..runtime.dtypes import NUMBERS, Array, bytes_of
from .encoded import checked_root
from .specs import Spec

Crop = Literal["center", "random"] | None
Shape = tuple[int, int]  # a height and a width

_DTYPES = ("uint8", "float16", "bfloat16", "float32", "float64")
_SCALE = (0.08, 1.0)
_RATIO = (3 / 4, 4 / 3)


class PixelOptions(TypedDict, total=False):
    """The keyword arguments of `PixelSpec`, for a subclass that passes them on."""

    crop: Crop
    resize: int | Sequence[int] | None
    scale: Sequence[float]
    ratio: Sequence[float]
    flip: bool
    mean: float | Iterable[float] | None
    std: float | Iterable[float] | None
    dtype: Any
    root: str | os.PathLike[str] | None


@dataclass(frozen=True, init=False)
class PixelSpec(Spec):
    """A spec whose output is `[..., H, W, C]` in its block, and `[..., C, H, W]` in the loop."""

    decodes = True

    column: str
    size: int | Shape
    crop: Crop
    resize: int | Shape | None
    scale: tuple[float, ...]
    ratio: tuple[float, ...]
    flip: bool
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    dtype: str
    root: str | None

    def __init__(
        self,
        column: str,
        size: int | Sequence[int],
        *,
        crop: Crop = "center",
        resize: int | Sequence[int] | None = None,
        scale: Sequence[float] = _SCALE,
        ratio: Sequence[float] = _RATIO,
        flip: bool = False,
        mean: float | Iterable[float] | None = None,
        std: float | Iterable[float] | None = None,
        dtype: Any = None,
        root: str | os.PathLike[str] | None = None,
    ) -> None:
        owner = type(self).__name__
        if not isinstance(column, str):
            raise TypeError(f"{owner} takes a column's name, not {column!r}.")
        if crop not in ("center", "random", None):
            raise ValueError(f'{owner}\'s crop must be "center", "random" or None, not {crop!r}.')
        if not isinstance(flip, (bool, np.bool_)):
            raise TypeError(f"{owner}'s flip must be True or False, not {flip!r}.")
        if dtype is None:
            dtype = "uint8" if mean is None else "float32"
        vars(self).update(
            column=column,
            size=_size(f"{owner}'s size", size),
            crop=crop,
            resize=None if resize is None else _size(f"{owner}'s resize", resize),
            scale=_bounds(f"{owner}'s scale", scale),
            ratio=_bounds(f"{owner}'s ratio", ratio),
            flip=bool(flip),
            mean=None if mean is None else _channels(f"{owner}'s mean", mean),
            std=None if std is None else _channels(f"{owner}'s std", std),
            dtype=_dtype_name(owner, dtype),
            root=checked_root(owner, root),
        )
        self._check_crop(owner)
        self._check_normalisation(owner)

    @property
    def shape(self) -> Shape:
        """The height and width of every picture delivered."""
        return _pair(self.size)

    def block_dtype(self, goes_to_device: bool) -> str:
        """The output's type in its block. Pixels travel to a device as uint8."""
        return "uint8" if goes_to_device else self.dtype

    def write_frames(self, frames: Iterable[Array], seed: int, out: Array) -> None:
        """Fill `out`, a C-contiguous `[F, H, W, 3]`, from RGB frames with one crop and flip."""
        cropping, levels = self.cropping(), self.levels_for(out)
        for frame, target in zip(frames, out, strict=True):
            batch = _image.Batch(cropping, seed, bytes_of(target), levels)
            shape = frame.shape[0], frame.shape[1]
            left, top, right, bottom = batch.box(0, shape)
            batch.resize(0, shape, np.ascontiguousarray(frame[top:bottom, left:right]))

    def finish(self, tensor: Any) -> Any:
        """Normalise pixels that travelled to a device as uint8, and put the channels first."""
        import torch

        if tensor.dtype is torch.uint8 and self.dtype != "uint8":
            shift, scale = _factors(*self._mean_and_std(), tensor.device)
            tensor = torch.addcmul(shift, tensor, scale).to(getattr(torch, self.dtype))
        return tensor.movedim(-1, -3)

    def cropping(self) -> _image.Cropping:
        if self.crop == "random":
            return _image.Cropping.random(self.shape, self.flip, self.scale, self.ratio)
        size = self.shape if self.crop is None else self.resize or self.size
        if isinstance(size, int):
            return _image.Cropping.centre(self.shape, self.flip, shorter=size)
        return _image.Cropping.centre(self.shape, self.flip, resized=size)

    def levels_for(self, out: Array) -> Array | None:
        """Each channel's 256 levels, with the very bits that torchvision's Normalize gives."""
        if out.dtype == np.uint8:
            return None
        mean, std = np.array(self._mean_and_std(), np.float32)[:, :, None]
        values = (np.arange(256, dtype=np.float32) / np.float32(255) - mean) / std
        if self.dtype == "bfloat16":
            bits = values.view(np.uint32)
            values = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16  # to the nearest, and a tie to even
        return bytes_of(np.asarray(values, NUMBERS[self.dtype].dtype))

    def _mean_and_std(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """A float pixel is `(level / 255 - mean) / std` of its channel, in float32."""
        return self.mean or (0.0, 0.0, 0.0), self.std or (1.0, 1.0, 1.0)

    def _check_crop(self, owner: str) -> None:
        if self.crop != "random" and (self.scale, self.ratio) != (_SCALE, _RATIO):
            raise ValueError(f'{owner}\'s scale and ratio shape a random crop. Pass crop="random".')
        if self.scale[0] > 1:
            raise ValueError(f"{owner}'s scale is a share of the area, up to 1, not {self.scale}.")
        if self.ratio[0] == 0:
            raise ValueError(f"{owner}'s ratio must be above 0, not {self.ratio}.")
        if self.resize is None:
            return
        if self.crop != "center":
            raise ValueError(f'{owner}\'s resize comes before a centre crop. Pass crop="center".')
        height, width = _pair(self.resize)
        if height < self.shape[0] or width < self.shape[1]:
            raise ValueError(
                f"{owner} can't crop size={self.size} out of resize={self.resize}. "
                "Pass a larger resize."
            )

    def _check_normalisation(self, owner: str) -> None:
        if (self.mean is None) != (self.std is None):
            raise ValueError(f"{owner}'s mean and std go together. Pass both, or neither.")
        if self.std is None:
            return
        if min(self.std) <= 0:
            raise ValueError(f"{owner}'s std must be above 0, not {self.std}.")
        if self.dtype == "uint8":
            raise ValueError(f"{owner} can't hold normalised pixels as uint8. Pass a float dtype.")


@functools.lru_cache(64)
def _factors(mean: tuple[float, ...], std: tuple[float, ...], device: Any) -> Any:
    """Return a shift and a scale. They are cached, as sending them makes the host wait."""
    import torch

    means, stds = np.array(mean), np.array(std)
    factors = np.array([-means / stds, 1 / (255 * stds)], np.float32)
    with torch.inference_mode(False):
        return torch.from_numpy(factors).to(device).unbind()


def _pair(size: int | Shape) -> Shape:
    return (size, size) if isinstance(size, int) else size


def _size(name: str, size: Any) -> int | Shape:
    if not isinstance(size, (tuple, list)):
        return _side(name, size)
    if len(size) != 2:
        raise ValueError(f"{name} must be a side or (height, width), not {size!r}.")
    return _side(name, size[0]), _side(name, size[1])


def _side(name: str, side: Any) -> int:
    pixels = require_int(name, side, 1)
    if pixels > _image.LONGEST_SIDE:
        raise ValueError(f"{name} must be at most {_image.LONGEST_SIDE}, not {pixels}.")
    return pixels


def _floats(name: str, given: Any) -> tuple[float, ...]:
    values = given.tolist() if hasattr(given, "tolist") else given
    values = list(values) if isinstance(values, Iterable) else [values]
    if not all(isinstance(value, numbers.Real) for value in values):
        raise TypeError(f"{name} must hold numbers, not {given!r}.")
    if not all(map(math.isfinite, values)):
        raise ValueError(f"{name} must be finite, not {given!r}.")
    return tuple(map(float, values))


def _bounds(name: str, given: Any) -> tuple[float, ...]:
    values = _floats(name, given)
    if len(values) != 2 or not 0 <= values[0] <= values[1] or values[1] == 0:
        raise ValueError(f"{name} must be (least, most), both positive, not {given!r}.")
    return values


def _channels(name: str, given: Any) -> tuple[float, ...]:
    values = _floats(name, given)
    if len(values) not in (1, 3):
        raise ValueError(f"{name} must be one number, or three for RGB, not {given!r}.")
    return values * 3 if len(values) == 1 else values


def _dtype_name(owner: str, dtype: Any) -> str:
    """Return the name of a NumPy, Arrow or torch type. Holding a name spares the workers torch."""
    name = str(dtype).removeprefix("torch.")
    if isinstance(dtype, pa.DataType) and pa.types.is_floating(dtype):
        name = f"float{dtype.bit_width}"
    elif isinstance(dtype, type):
        name = np.dtype(dtype).name
    if name not in _DTYPES:
        raise TypeError(f"{owner} can't give dtype={dtype!r}. Pass one of {', '.join(_DTYPES)}.")
    return name
