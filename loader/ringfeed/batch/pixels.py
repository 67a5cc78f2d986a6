"""`PixelSpec`: how `Image` and `Video` crop, resize, flip and normalise what they decode."""

import bisect
import functools
import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any, ClassVar, Literal, get_args

import numpy as np
import pyarrow as pa

from .. import _image
from ..errors import require_int
from ..runtime.dtypes import NUMBERS, Array, bytes_of
from .encoded import checked_root
from .specs import Spec, require_choice

Interpolation = Literal["bilinear", "bicubic", "nearest"]
Shape = tuple[int, int]  # a height and a width

_DTYPES = ("uint8", "float16", "bfloat16", "float32", "float64")
_SCALE = (0.08, 1.0)
_RATIO = (3 / 4, 4 / 3)


class _Sized(Spec):
    size: Any  # each subclass makes this a field, as its place among the arguments differs


@dataclass(frozen=True, repr=False)
class PixelSpec(_Sized):
    """A spec whose output is `[..., H, W, C]` in its block, and `[..., C, H, W]` in the loop."""

    decodes = True
    takes_sizes: ClassVar[bool] = False  # whether `size` may be a list of shapes

    column: str
    _: KW_ONLY
    crop: Literal["center", "random", "slide"] | None = "center"
    resize: int | Sequence[int] | None = None
    scale: Sequence[float] = _SCALE
    ratio: Sequence[float] = _RATIO
    flip: bool = False
    interpolation: Interpolation = "bilinear"
    mean: Any = None
    std: Any = None
    dtype: Any = None
    root: Any = None

    def __post_init__(self) -> None:
        owner, mean, std, channels = type(self).__name__, self.mean, self.std, self.channels
        if not isinstance(self.column, str):
            raise TypeError(f"{owner} takes a column's name, not {self.column!r}.")
        require_choice(f"{owner}'s crop", self.crop, "slide", "center", "random", None)
        require_choice(f"{owner}'s interpolation", self.interpolation, *get_args(Interpolation))
        if not isinstance(self.flip, (bool, np.bool_)):
            raise TypeError(f"{owner}'s flip must be True or False, not {self.flip!r}.")
        usual_dtype = "uint8" if mean is None else "float32"
        checked = {
            "column": self.column,
            "size": (_sizes if self.takes_sizes else _size)(f"{owner}'s size", self.size),
            "crop": self.crop,
            "resize": None if self.resize is None else _size(f"{owner}'s resize", self.resize),
            "scale": _bounds(f"{owner}'s scale", self.scale),
            "ratio": _bounds(f"{owner}'s ratio", self.ratio),
            "flip": bool(self.flip),
            "mean": None if mean is None else _channels(f"{owner}'s mean", mean, channels),
            "std": None if std is None else _channels(f"{owner}'s std", std, channels),
            "dtype": _dtype_name(owner, usual_dtype if self.dtype is None else self.dtype),
            "root": checked_root(owner, self.root),
        }
        # Stored cache keys hold just those attributes, in that order, of an `Image` that a step
        # refers to. So any other is set only if it differs from its default.
        for name, value in vars(self).items():
            if name not in checked and value != getattr(type(self), name, None):
                checked[name] = value
        object.__setattr__(self, "__dict__", checked)
        self._check_crop(owner)
        self._check_normalisation(owner)

    @property
    def channels(self) -> int:
        return 3

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """Each height and width that a batch may have, from tall to wide."""
        return tuple(self.size) if self._has_sizes else (_pair(self.size),)

    @property
    def shape(self) -> Shape:
        """The height and width of every picture delivered, given a single size."""
        (shape,) = self.shapes
        return shape

    @property
    def aspect_edges(self) -> tuple[float, ...]:
        """Each lies between two shapes, at the same ratio from both."""
        return tuple(math.sqrt(a[1] * b[1] / (a[0] * b[0])) for a, b in pairwise(self.shapes))

    def shape_for(self, aspect: float) -> Shape:
        return self.shapes[bisect.bisect_left(self.aspect_edges, aspect)]

    def finish(self, tensor: Any) -> Any:
        """Normalise pixels that travelled to a device as uint8, and put the channels first."""
        import torch

        if tensor.dtype is torch.uint8 and self.dtype != "uint8":
            shift, scale = _factors(*self._mean_and_std(), tensor.device)
            tensor = torch.addcmul(shift, tensor, scale).to(getattr(torch, self.dtype))
        return tensor.movedim(-1, -3)

    def cropping(self, shape: Shape) -> _image.Cropping:
        """The crop to one of the `shapes`. Among several, `ratio` is relative to each one's own."""
        if self.crop == "random":
            aspect = shape[1] / shape[0] if self._has_sizes else 1
            ratio = [aspect * bound for bound in self.ratio]
            return _image.Cropping.random(shape, self.flip, self.scale, ratio, self.interpolation)
        slides = self.crop == "slide"
        if self.resize is not None:
            resized, covers = _pair(self.resize), isinstance(self.resize, int)
        else:  # a centre crop to `(height, width)` stretches, as torchvision's Resize does
            keeps_shape = slides or self._has_sizes or isinstance(self.size, int)
            resized, covers = shape, keeps_shape and self.crop is not None
        return _image.Cropping.scaled(shape, self.flip, resized, covers, slides, self.interpolation)

    def levels_for(self, out: Array) -> Array | None:
        """The bytes of each channel's 256 levels, or None if `out` holds uint8."""
        if out.dtype == np.uint8:
            return None
        levels = np.arange(256, dtype=np.float32)[:, None] / np.float32(255)
        return bytes_of(np.ascontiguousarray(self.normalised(levels).T))

    def normalised(self, pixels: Array) -> Array:
        """Normalise float32 `[..., C]`, with the very bits that torchvision's Normalize gives."""
        mean, std = np.array(self._mean_and_std(), np.float32)
        values = (pixels - mean) / std
        if self.dtype == "bfloat16":
            bits = values.view(np.uint32)
            values = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16  # to the nearest, and a tie to even
        return np.asarray(values, NUMBERS[self.dtype].dtype)

    def store(self, pixels: Array, levels: Array | None, out: Array) -> None:
        """Copy uint8 pixels to `out`, or their entries of `levels`."""
        if levels is None:
            out[...] = pixels
        else:
            flat = bytes_of(np.ascontiguousarray(pixels))
            _image.look_up(flat, levels, self.channels, bytes_of(out))

    @property
    def _has_sizes(self) -> bool:
        return isinstance(self.size, tuple) and isinstance(self.size[0], tuple)

    def _mean_and_std(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """A float pixel is `(level / 255 - mean) / std` of its channel, in float32."""
        return self.mean or (0.0,) * self.channels, self.std or (1.0,) * self.channels

    def _check_crop(self, owner: str) -> None:
        if self.crop != "random" and (self.scale, self.ratio) != (_SCALE, _RATIO):
            raise ValueError(f'{owner}\'s scale and ratio shape a random crop. Pass crop="random".')
        if self.scale[0] > 1:
            raise ValueError(f"{owner}'s scale is a share of the area, up to 1, not {self.scale}.")
        if self.ratio[0] == 0:
            raise ValueError(f"{owner}'s ratio must be above 0, not {self.ratio}.")
        if self.resize is None:
            return
        if self.crop not in ("center", "slide"):
            raise ValueError(f'{owner}\'s resize precedes a crop. Pass crop="center" or "slide".')
        if self._has_sizes:
            raise ValueError(f"With a list of sizes, {owner} resizes to each. Leave out resize.")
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


def _pair(size: int | Sequence[int]) -> Shape:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _size(name: str, size: Any) -> int | Shape:
    if not isinstance(size, (tuple, list)):
        return _side(name, size)
    if len(size) != 2:
        raise ValueError(f"{name} must be a side or (height, width), not {size!r}.")
    return _side(name, size[0]), _side(name, size[1])


def _sizes(name: str, size: Any) -> int | Shape | tuple[Shape, ...]:
    """Check a size, or a list of shapes, which is put in order from tall to wide."""
    if not (isinstance(size, (tuple, list)) and size and isinstance(size[0], (tuple, list))):
        return _size(name, size)
    shapes = sorted((_pair(_size(name, one)) for one in size), key=lambda one: one[1] / one[0])
    for a, b in pairwise(shapes):
        if a[0] * b[1] == a[1] * b[0]:
            raise ValueError(f"{name} lists {a} and {b}, which have one shape. Leave one out.")
    return tuple(shapes)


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


def _channels(name: str, given: Any, count: int) -> tuple[float, ...]:
    values = _floats(name, given)
    if len(values) not in (1, count):
        raise ValueError(f"{name} must be one number, or one for each channel, not {given!r}.")
    return values * count if len(values) == 1 else values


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
