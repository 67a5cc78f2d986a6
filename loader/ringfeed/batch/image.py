"""The spec `Image`: encoded images, decoded straight into their batch's block.

The kernel decodes common JPEGs. Pillow, which loads on first use, takes whatever the kernel
declines, and it alone says that an image is damaged.
"""

import errno
import functools
import io
import math
import numbers
import os
import stat
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import ReadError, is_shortage, printable, read_error
from ringfeed_readers.memory import BINARY_TYPES, TEXT_TYPES

from .. import _image
from ..errors import require_int
from ..order.rules import derive
from ..runtime.dtypes import NUMBERS, Array, Output, Unwritten, bytes_of
from .columns import SchemaColumns, offsets_of, plain, plain_type, wrap
from .specs import BoundSpec, BuildContext, Provenance, Spec

if TYPE_CHECKING:
    import PIL.Image

Crop = Literal["center", "random"] | None

_DTYPES = ("uint8", "float16", "bfloat16", "float32", "float64")
_SCALE = (0.08, 1.0)
_RATIO = (3 / 4, 4 / 3)
_NAMING_COLUMNS = ("__key__", "path")  # an error quotes the first of them that holds text
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)

_pillow_settings = threading.RLock()
if hasattr(
    os, "register_at_fork"
):  # a fork would inherit the lock, and the settings that it guards
    os.register_at_fork(
        before=_pillow_settings.acquire,
        after_in_parent=_pillow_settings.release,
        after_in_child=_pillow_settings.release,
    )


@dataclass(frozen=True, init=False)
class Image(Spec):
    """Encoded images, cropped and resized, as one `[B, 3, H, W]` tensor in channels-last memory.

    `size` is a side, or `(height, width)`. `crop="random"` is torchvision's RandomResizedCrop,
    `"center"` is Resize(`resize` or `size`) then CenterCrop, and `None` stretches the whole image.
    `flip` mirrors half of the images. Pixels are uint8, or floats with `mean` and `std` (on a scale
    of 0 to 1) or a float `dtype`. A column of paths needs `root`, the folder that they lie in.

    >>> image = Image("bytes", 224, crop="random", flip=True, mean=0.5, std=0.25)
    >>> image.shape, image.dtype
    ((224, 224), 'float32')
    """

    decodes = True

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

    def bind(self, key: str, columns: SchemaColumns) -> BoundSpec:
        return _BoundImage(self, key, columns)

    def finish(self, tensor: Any) -> Any:
        """Normalise pixels that travelled to a device as uint8, and put the channels first."""
        import torch

        if tensor.dtype is torch.uint8 and self.dtype != "uint8":
            shift, scale = _factors(*_mean_and_std(self), tensor.device)
            tensor = torch.addcmul(shift, tensor, scale).to(getattr(torch, self.dtype))
        return tensor.permute(0, 3, 1, 2)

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


class _BoundImage(BoundSpec):
    """Images are shuffled while still encoded, each in a struct with what would name it if bad."""

    def __init__(self, image: Image, key: str, columns: SchemaColumns) -> None:
        self._image, self._key = image, key
        column, _ = columns.find(image.column)
        self._path, kind = column.path, column.type
        for index in column.path[1:]:
            if pa.types.is_struct(kind):  # a list of structs holds no images, and is refused
                kind = kind.field(index).type
        _check_type(image, kind)
        texts = [field.name for field in columns.schema if field.type in TEXT_TYPES]
        self._naming = next((name for name in _NAMING_COLUMNS if name in texts), None)
        self.shares = _BoundImage, column.path

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.Array:
        encoded, rows = chunk.column(self._path[0]), len(chunk)
        for index in self._path[1:]:
            encoded = encoded.flatten()[index]
        members = {
            "encoded": encoded,
            "file": _repeated(os.fsencode(provenance.file), rows),
            "skips": wrap(np.full(rows, provenance.skips), pa.uint8()),
            "name": chunk.column(self._naming) if self._naming else pa.nulls(rows),
        }
        return pa.StructArray.from_arrays(list(members.values()), list(members))

    def build(self, prepared: pa.Array, context: BuildContext) -> Output:
        image, seed = self._image, derive(context.seed, "image", self._key)

        def write(out: Array) -> None:
            for row, cause in decode(image, prepared.field("encoded"), seed, out).items():
                members = prepared[row].as_py()
                error = self._error(members, cause)
                if not members["skips"]:
                    raise error
                context.skipped.setdefault(row, error)

        dtype = "uint8" if context.goes_to_device else image.dtype
        return Unwritten(dtype, (len(prepared), *image.shape, 3), write)

    def _error(self, members: dict[str, Any], cause: str) -> ReadError:
        file, name, value = os.fsdecode(members["file"]), members["name"], members["encoded"]
        if name is not None and file.endswith("/") and self._naming == "path":
            file, where = file + name, "its row"
        elif name is not None:
            where = f'the row whose {self._naming} is "{name}"'
        elif isinstance(value, dict) and value.get("path"):
            where = f'the row whose path is "{value["path"]}"'
        else:
            where = "a row"
        remedy = "" if members["skips"] else 'To leave it out, pass on_error="skip".'
        problem = f'in column "{self._image.column}" of {where}, {cause}'
        return ReadError(file, problem, remedy=remedy)


def _repeated(value: bytes, rows: int) -> pa.Array:
    """`pa.repeat` would make each worker import pandas."""
    offsets = pa.py_buffer(np.arange(rows + 1) * len(value))
    return pa.Array.from_buffers(
        pa.large_binary(), rows, [None, offsets, pa.py_buffer(value * rows)]
    )


class _BadImage(Exception):
    """One image is at fault, and not the machine. The text completes "the image ..."."""


def decode(image: Image, column: pa.Array, seed: int, out: Array) -> dict[int, str]:
    """Fill `out`, a C-contiguous `[B, H, W, 3]`, and return each bad row with what is wrong.

    `out` is uint8, which is never normalised, or has the image's type. A bad row holds zeros.
    A row's crop and flip depend only on `seed` and its index.
    """
    data, causes = _encoded(image, column)
    if not len(data):
        return {}
    levels = None if out.dtype == np.uint8 else bytes_of(_level_table(image))
    batch = _image.Batch(cropping(image), seed % 2**64, bytes_of(out), levels)
    pending = set(batch.decode(offsets_of(data), np.frombuffer(data.buffers()[2] or b"", np.uint8)))
    if data.null_count:  # a null may lie over the bytes of a sound image
        pending.update(np.flatnonzero(data.is_null()).tolist())
    bad = {}
    for row in sorted(pending):
        try:
            if not data[row].is_valid:
                raise _BadImage(causes.get(row, "is null"))
            _decode_with_pillow(batch, row, data[row].as_py())
        except _BadImage as problem:
            bad[row] = f"the image {problem}"
            out[row] = 0
    return bad


def cropping(image: Image) -> _image.Cropping:
    if image.crop == "random":
        return _image.Cropping.random(image.shape, image.flip, image.scale, image.ratio)
    size = image.shape if image.crop is None else image.resize or image.size
    if isinstance(size, int):
        return _image.Cropping.centre(image.shape, image.flip, shorter=size)
    return _image.Cropping.centre(image.shape, image.flip, resized=size)


def _mean_and_std(image: Image) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """A float pixel is `(level / 255 - mean) / std` of its channel, in float32."""
    return image.mean or (0.0, 0.0, 0.0), image.std or (1.0, 1.0, 1.0)


def _level_table(image: Image) -> Array:
    """Return each channel's 256 levels, with the very bits that torchvision's Normalize gives."""
    mean, std = np.array(_mean_and_std(image), np.float32)[:, :, None]
    values = (np.arange(256, dtype=np.float32) / np.float32(255) - mean) / std
    if image.dtype == "bfloat16":
        bits = values.view(np.uint32)
        values = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16  # to the nearest, and a tie to even
    return np.asarray(values, NUMBERS[image.dtype].dtype)


@functools.lru_cache(64)
def _factors(mean: tuple[float, ...], std: tuple[float, ...], device: Any) -> Any:
    """Return a shift and a scale. They are cached, as sending them makes the host wait."""
    import torch

    means, stds = np.array(mean), np.array(std)
    factors = np.array([-means / stds, 1 / (255 * stds)], np.float32)
    with torch.inference_mode(False):
        return torch.from_numpy(factors).to(device).unbind()


def _check_type(image: Image, kind: pa.DataType) -> None:
    """Raise a TypeError unless `image` can decode a column of this type."""
    kind = plain_type(kind)
    if kind in TEXT_TYPES and image.root is None:
        raise TypeError(
            f"Image: column {image.column!r} holds text. If those are paths, pass root= with "
            "the folder that they lie in."
        )
    if not (_is_bytes(kind) or kind in TEXT_TYPES or _is_bytes_or_path(kind)):
        raise TypeError(
            f"Image: column {image.column!r} is {printable(str(kind))}. Name a column of encoded "
            "bytes, of struct<bytes, path>, or of paths below root=."
        )


def _is_bytes(kind: pa.DataType) -> bool:
    return kind in (*BINARY_TYPES, pa.null()) or bool(pa.types.is_fixed_size_binary(kind))


def _is_bytes_or_path(kind: pa.DataType) -> bool:
    if not pa.types.is_struct(kind):
        return False
    members = {field.name: plain_type(field.type) for field in kind}
    has_bytes = "bytes" in members and _is_bytes(members["bytes"])
    return has_bytes and members.get("path", pa.null()) in (*TEXT_TYPES, pa.null())


def _encoded(image: Image, column: pa.Array) -> tuple[pa.Array, dict[int, str]]:
    """Return the images as large binary, and why each file that can't be read is null there."""
    data, paths = plain(column), None
    if data.type in TEXT_TYPES:
        data, paths = pa.nulls(len(data)), data
    elif pa.types.is_struct(data.type):
        members = dict(zip(data.type.names, data.flatten(), strict=True))
        data, paths = plain(members["bytes"]), members.get("path")
    if paths is None or not data.null_count:
        return data.cast(pa.large_binary()), {}
    values, causes = data.to_pylist(), {}
    for row, path in enumerate(paths.to_pylist()):
        if values[row] is not None or path is None:
            continue
        if image.root is None:
            raise ValueError(
                f"Image: a row of column {image.column!r} has no bytes, only the path {path!r}. "
                "Pass root= with the folder that the files lie in."
            )
        try:
            values[row] = _read_below(image.root, path)
        except _BadImage as problem:
            causes[row] = str(problem)
    return pa.array(values, pa.large_binary()), causes


def _read_below(root: str, path: str) -> bytes:
    # The path that is checked is the one that is opened, so ".." never follows a link.
    full = os.path.normpath(os.path.join(root, path))
    if "\0" in full or not full.startswith(os.path.join(root, "")):
        raise _BadImage(f"has the path {path!r}, which is not below root={root!r}")
    try:
        if not stat.S_ISREG(os.stat(full).st_mode):
            raise _BadImage(f"has the path {full!r}, which is not a file")
        with open(full, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        if error.errno in _NO_SUCH_FILE and os.path.isdir(root):
            raise _BadImage(f"has the path {full!r}, which does not exist") from None
        raise read_error(error, full, "can't be read") from error


def _decode_with_pillow(batch: _image.Batch, row: int, data: bytes) -> None:
    picture = _load_rgb(data)
    shape = picture.height, picture.width
    if (box := batch.box(row, shape)) != (0, 0, *picture.size):
        with _strict_and_quiet():  # Pillow warns of a large crop too
            picture = picture.crop(box)
    batch.resize(row, shape, np.asarray(picture))


def _load_rgb(data: bytes) -> "PIL.Image.Image":
    """Return the first frame in 8-bit RGB, or raise `_BadImage`."""
    import PIL.Image

    if not data:
        raise _BadImage("is empty")
    try:
        with _strict_and_quiet():
            picture = PIL.Image.open(io.BytesIO(data), formats=_formats())
            if 0 in picture.size:
                raise _BadImage("has no pixels")
            picture.load()
            return _as_rgb(picture)
    except _BadImage:
        raise
    except PIL.Image.DecompressionBombError:
        raise _BadImage(f"claims more than the limit of {_image.MAX_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise _BadImage(
            f"is damaged, or in no known format: it starts with {data[:12]!r}"
        ) from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        if is_shortage(error):
            raise
        detail = printable(str(error)[:200]) or type(error).__name__
        raise _BadImage(f"is cut or damaged: {detail}") from None


def _as_rgb(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """`convert` takes the high byte of deep colour, but would clip deep grey to white."""
    import PIL.Image

    holds_16_bits = picture.mode == "I" and picture.format in ("PNG", "PPM")
    if holds_16_bits or picture.mode.startswith("I;16"):
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    elif picture.mode in ("I", "F"):
        raise _BadImage("has signed, 32-bit or float samples, which only a transform can scale")
    return picture if picture.mode == "RGB" else picture.convert("RGB")


@functools.cache
def _formats() -> list[str]:
    """List Pillow's formats, the common ones first, without EPS, which would run Ghostscript."""
    import PIL.Image

    PIL.Image.init()
    common = ["JPEG", "PNG"]
    return common + [name for name in PIL.Image.ID if name not in (*common, "EPS")]


@contextmanager
def _strict_and_quiet() -> Iterator[None]:
    """Workers don't see the program's settings of Pillow, so `num_workers=0` must not either."""
    import PIL.Image
    import PIL.ImageFile

    with _pillow_settings, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        settings = PIL.ImageFile.LOAD_TRUNCATED_IMAGES, PIL.Image.MAX_IMAGE_PIXELS
        PIL.ImageFile.LOAD_TRUNCATED_IMAGES = False
        # Pillow refuses twice this. Only its own check precedes what `open` allocates for an icon.
        PIL.Image.MAX_IMAGE_PIXELS = _image.MAX_PIXELS // 2
        try:
            yield
        finally:
            PIL.ImageFile.LOAD_TRUNCATED_IMAGES, PIL.Image.MAX_IMAGE_PIXELS = settings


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
    if pixels > _image.LONGEST_SIDE:
        raise ValueError(f"Image's {name} must be at most {_image.LONGEST_SIDE}, not {pixels}.")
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
    """Return the name of a NumPy, Arrow or torch type. Holding a name spares the workers torch."""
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
