"""`Image`: what `tensors=` asks of a column of encoded images."""

import math
import numbers
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from .._image import LONGEST_SIDE
from ..errors import require_int

Crop = Literal["center", "random"] | None

_DTYPES = ("uint8", "float16", "bfloat16", "float32", "float64")
_SCALE = (0.08, 1.0)
_RATIO = (3 / 4, 4 / 3)


@dataclass(frozen=True, init=False)
class Image:
    """Encoded images, cropped and resized, as one `[B, 3, H, W]` tensor in channels-last memory.

    `size` is a side, or `(height, width)`. `crop="random"` is torchvision's RandomResizedCrop,
    `"center"` is Resize(`resize` or `size`) then CenterCrop, and `None` stretches the whole image.
    `flip` mirrors half of the images. Pixels are uint8, or floats with `mean` and `std` (on a scale
    of 0 to 1) or a float `dtype`. A column of paths needs `root`, the folder that they lie in.

    >>> image = Image("bytes", 224, crop="random", flip=True, mean=0.5, std=0.25)
    >>> image.shape, image.dtype
    ((224, 224), 'float32')
    """

    column: str
    size: int | tuple[int, int]
    crop: Crop
    resize: int | tuple[int, int] | None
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
        if not isinstance(column, str):
            raise TypeError(f"Image takes a column's name, not {column!r}.")
        if crop not in ("center", "random", None):
            raise ValueError(f'Image\'s crop must be "center", "random" or None, not {crop!r}.')
        if not isinstance(flip, (bool, np.bool_)):
            raise TypeError(f"Image's flip must be True or False, not {flip!r}.")
        if dtype is None:
            dtype = "uint8" if mean is None else "float32"
        values = {
            "column": column,
            "size": _size("size", size),
            "crop": crop,
            "resize": None if resize is None else _size("resize", resize),
            "scale": _bounds("scale", scale),
            "ratio": _bounds("ratio", ratio),
            "flip": bool(flip),
            "mean": None if mean is None else _channels("mean", mean),
            "std": None if std is None else _channels("std", std),
            "dtype": _dtype_name(dtype),
            "root": None if root is None else _folder(root),
        }
        for name, value in values.items():
            object.__setattr__(self, name, value)
        self._check_crop()
        self._check_normalisation()

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of every image delivered."""
        return _pair(self.size)

    def _check_crop(self) -> None:
        if self.crop != "random" and (self.scale, self.ratio) != (_SCALE, _RATIO):
            raise ValueError('Image\'s scale and ratio shape a random crop. Pass crop="random".')
        if self.scale[0] > 1:
            raise ValueError(f"Image's scale is a share of the area, up to 1, not {self.scale}.")
        if self.ratio[0] == 0:
            raise ValueError(f"Image's ratio must be above 0, not {self.ratio}.")
        if self.resize is None:
            return
        if self.crop != "center":
            raise ValueError('Image\'s resize comes before a centre crop. Pass crop="center".')
        height, width = _pair(self.resize)
        if height < self.shape[0] or width < self.shape[1]:
            raise ValueError(
                f"Image can't crop size={self.size} out of resize={self.resize}. "
                "Pass a larger resize."
            )

    def _check_normalisation(self) -> None:
        if (self.mean is None) != (self.std is None):
            raise ValueError("Image's mean and std go together. Pass both, or neither.")
        if self.std is None:
            return
        if min(self.std) <= 0:
            raise ValueError(f"Image's std must be above 0, not {self.std}.")
        if self.dtype == "uint8":
            raise ValueError("Image can't hold normalised pixels as uint8. Pass a float dtype.")


def _pair(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _size(name: str, size: Any) -> int | tuple[int, int]:
    if not isinstance(size, (tuple, list)):
        return _side(name, size)
    if len(size) != 2:
        raise ValueError(f"Image's {name} must be a side or (height, width), not {size!r}.")
    return _side(name, size[0]), _side(name, size[1])


def _side(name: str, side: Any) -> int:
    pixels = require_int(f"Image's {name}", side, 1)
    if pixels > LONGEST_SIDE:
        raise ValueError(f"Image's {name} must be at most {LONGEST_SIDE}, not {pixels}.")
    return pixels


def _floats(name: str, given: Any) -> tuple[float, ...]:
    values = given.tolist() if hasattr(given, "tolist") else given
    values = list(values) if isinstance(values, Iterable) else [values]
    if not all(isinstance(value, numbers.Real) for value in values):
        raise TypeError(f"Image's {name} must hold numbers, not {given!r}.")
    if not all(map(math.isfinite, values)):
        raise ValueError(f"Image's {name} must be finite, not {given!r}.")
    return tuple(map(float, values))


def _bounds(name: str, given: Any) -> tuple[float, ...]:
    values = _floats(name, given)
    if len(values) != 2 or not 0 <= values[0] <= values[1] or values[1] == 0:
        raise ValueError(f"Image's {name} must be (least, most), both positive, not {given!r}.")
    return values


def _channels(name: str, given: Any) -> tuple[float, ...]:
    values = _floats(name, given)
    if len(values) not in (1, 3):
        raise ValueError(f"Image's {name} must be one number, or three for RGB, not {given!r}.")
    return values * 3 if len(values) == 1 else values


def _dtype_name(dtype: Any) -> str:
    """The name of a NumPy, Arrow or torch type. Holding a name spares the workers torch."""
    name = str(dtype).removeprefix("torch.")
    if isinstance(dtype, pa.DataType) and pa.types.is_floating(dtype):
        name = f"float{dtype.bit_width}"
    elif isinstance(dtype, type):
        name = np.dtype(dtype).name
    if name not in _DTYPES:
        raise TypeError(f"Image can't give dtype={dtype!r}. Pass one of {', '.join(_DTYPES)}.")
    return name


def _folder(root: Any) -> str:
    if not isinstance(root, (str, os.PathLike)):
        raise TypeError(f"Image's root must be a folder's path, not {root!r}.")
    path = os.fsdecode(root)
    if "://" in path:
        raise ValueError(
            "Image's root must be on a local or mounted disk. For images in a store, "
            'read their folder with format="files".'
        )
    return os.path.abspath(os.path.expanduser(path))


# What each of a channel's 256 levels becomes in an image's tensor.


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
