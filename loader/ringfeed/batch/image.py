"""The spec `Image`: encoded images, decoded straight into their batch's block."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import Doubt
from ringfeed_readers.memory import BINARY_TYPES

from .. import _image
from ..errors import require_int
from ..order.rules import derive
from ..runtime.dtypes import Array, Output, Unwritten, is_tensor
from ..runtime.functions import UserFunction
from . import pictures
from .columns import SchemaColumns, offsets_of
from .encoded import BadMedia, EncodedColumn, EncodedRows
from .image_rows import ImageWriter
from .pixels import Shape
from .specs import BoundSpec, BuildContext, Provenance, Spec, require_choice

_CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4, "index": 1}
_SUFFIXES = {"jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "ppm"}


@dataclass(frozen=True, repr=False)
class Image(pictures.PictureSpec):
    """Encoded images, cropped and resized, as one `[B, C, H, W]` tensor in channels-last memory.

    >>> image = Image("bytes", 224, crop="random", flip=True, mean=0.5, std=0.25)
    >>> image.shape, image.dtype
    ((224, 224), 'float32')

    Images of different columns share each row's crop and flip. A column that is named twice gives
    independent views.

    Args:
        column: Of encoded bytes, of `struct<bytes, path>`, or of paths below `root`.
        size: A side, `(height, width)`, or a list of those pairs for `bucket_by="aspect"`.
        mode: "RGB", "L", "RGBA", or "index" for a mask's stored ids, as int64 `[B, H, W]`.
        augment: A function of one PIL image, which runs between the crop and the normalising.
        exif: Whether to turn a photo upright by its EXIF orientation.
        background: The colour that transparency is laid over. None drops the alpha.
        page: The page of a TIFF that has several, or the frame of an animation.
        crop: "center" is torchvision's Resize(`resize` or `size`) then CenterCrop, and "slide" has
            RandomCrop instead. "random" is RandomResizedCrop, with its `scale` and `ratio`. None
            stretches the whole image.
        flip: Mirrors half of the images.
        interpolation: "bilinear", "bicubic" or "nearest".
        mean, std, dtype: Pixels are uint8, or floats that are normalised on a scale of 0 to 1.
    """

    takes_sizes = True

    size: int | Sequence[int] | Sequence[Sequence[int]]
    _: KW_ONLY
    augment: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        require_choice("Image's mode", self.mode, *_CHANNELS)
        if not (self.augment is None or callable(self.augment)):
            raise TypeError(f"augment must be a function of a PIL image, not {self.augment!r}.")
        if self.page is not None:
            require_int("Image's page", self.page, 0)
        if self.background is not None:
            vars(self).update(background=_colour(self.background))
        if self.mode == "index":
            if self.mean is not None or not (self.dtype is None or "int64" in str(self.dtype)):
                raise ValueError('mode="index" gives int64 ids. Leave out mean, std and dtype.')
            vars(self).update(interpolation="nearest", dtype=None)
        super().__post_init__()
        if self.mode == "index":
            vars(self).update(dtype="int64")

    @property
    def channels(self) -> int:
        return _CHANNELS[self.mode]

    @property
    def function(self) -> Any:
        return self.augment

    def check_among(self, specs: Iterable[Spec]) -> None:
        """Refuse a mask whose options would keep it from following any photo."""
        others = [spec for spec in specs if isinstance(spec, Image) and spec.column != self.column]
        photos = [other for other in others if other.mode != "index"]
        if self.mode == "index" and photos and _framing(self) not in map(_framing, photos):
            raise ValueError(
                f"The mask in column {self.column!r} wouldn't line up with {photos[0].column!r}. "
                "Give both Images the same crop, flip, scale and ratio, and a size and a resize in "
                "the same proportions."
            )

    def bind(self, key: str, columns: SchemaColumns) -> BoundSpec:
        return _BoundImage(self, key, columns)

    def finish(self, tensor: Any) -> Any:
        return tensor if self.mode == "index" else super().finish(tensor)


@dataclass
class _View:
    """Images of different columns, which share one batch's draws."""

    seed: int
    leaders: Array  # each row's shape, in the first of the images that is decoded
    images: list[Image] = field(default_factory=list)
    _fills: list[tuple[bool, Callable[[], None]]] = field(default_factory=list)

    @property
    def has_mask(self) -> bool:
        return any(image.mode == "index" for image in self.images)

    def write(self, image: Image, fill: Callable[[], None]) -> None:
        """Fill the outputs once all have their places, and masks last, so that a photo leads."""
        self._fills.append((image.mode == "index", fill))
        if len(self._fills) == len(self.images):
            fills, self._fills = self._fills, []  # they refer to this view, and to the block
            for _, fill in sorted(fills, key=lambda pair: pair[0]):
                fill()

    def check_mask(self, row: int, shape: Shape, is_stretched: bool) -> None:
        """Stretching lines up a mask of any shape, but not one that lies on its side."""
        height, width = self.leaders[row].tolist()
        if _image.are_alike((height, width), shape):
            return
        cause = f"is a mask of {shape[1]}x{shape[0]} pixels, for a photo of {width}x{height}"
        if _image.are_alike((width, height), shape) and any(image.exif for image in self.images):
            remedy = "If masks were drawn on photos as stored, pass exif=False to both Images."
            raise BadMedia(cause, remedy)
        if not is_stretched:
            raise BadMedia(cause)


class _BoundImage(EncodedColumn, BoundSpec):
    def __init__(self, image: Image, key: str, columns: SchemaColumns) -> None:
        super().__init__("Image", image.column, image.root, columns)
        self._image, self._key = image, key
        self._augment = None if image.augment is None else UserFunction(image.augment)
        self._has_sizes = len(image.shapes) > 1
        if self._has_sizes and "aspect" not in columns.schema.names:
            raise ValueError(
                'An Image with several sizes chooses by the column "aspect", which these rows '
                f"lack. Add it with records.probe({image.column!r}), and keep it in any transform."
            )
        self.shares = self.shares, self._has_sizes
        binary = {field.name for field in columns.schema if field.type in BINARY_TYPES}
        is_suffix = image.column in binary & _SUFFIXES
        self._other_suffixes = sorted(binary & _SUFFIXES - {image.column}) if is_suffix else []

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.Array:
        for other in self._other_suffixes:
            _check_one_suffix(chunk, self._image.column, other, provenance.file)
        prepared = super().prepare(chunk, provenance)
        if not self._has_sizes:
            return prepared
        return pa.StructArray.from_arrays(
            [*prepared.flatten(), chunk["aspect"]], [*prepared.type.names, "aspect"]
        )

    def build(self, prepared: pa.Array, context: BuildContext) -> Output:
        image, rows = self._image, EncodedRows(self, prepared)
        data, view = rows.read_all(context.skipped), self._view(context, len(rows))
        shape = image.shapes[0]
        if self._has_sizes and len(rows):
            shape = image.shape_for(prepared.field("aspect")[0].as_py())

        def fill(out: Array) -> None:
            augments = self._augment is not None and image.mode != "index"
            pixels = np.zeros(out.shape, np.uint8) if augments else out
            writer = ImageWriter(image, view.seed, pixels, view.leaders)
            for row, file in writer.write_common(data).items():
                with rows.blaming(row, context.skipped):
                    found = writer.write(row, file)
                    if image.mode == "index":
                        view.check_mask(row, found, is_stretched=image.crop is None)
            if self._augment is not None:
                with context.calling_user():
                    for row in range(len(rows)):
                        if row not in context.skipped:
                            pixels[row] = self._augmented(pixels[row], derive(view.seed, row))
            if augments:
                image.store(pixels, image.levels_for(out), out)

        def write(out: Array) -> None:
            view.write(image, lambda: fill(out))

        if image.mode == "index":
            return Unwritten(image.dtype, (len(rows), *shape), write)
        as_bytes = context.goes_to_device and (image.augment is not None or not _may_be_deep(data))
        dtype = "uint8" if as_bytes else image.dtype  # `finish` normalises them on the device
        return Unwritten(dtype, (len(rows), *shape, image.channels), write)

    def _view(self, context: BuildContext, rows: int) -> _View:
        """Join the batch's first view that lacks this column, or begin one."""
        image, views = self._image, context.shared.setdefault(_View, [])
        lacking = [
            view
            for view in views
            if all(other.column != image.column for other in view.images)
            and (context.shares_draws or view.has_mask or image.mode == "index")
        ]
        fitting = [view for view in lacking if _draw_alike(view.images[0], image)]
        if image.flip and image.mode != "index":  # with another kind of crop, the flip is shared
            fitting += [view for view in lacking if view.images[0].flip]
        if fitting:
            view: _View = fitting[0]
        else:
            view = _View(derive(context.seed, "image", self._key), np.zeros((rows, 2), np.int64))
            views.append(view)
        view.images.append(image)
        return view

    def _augmented(self, pixels: Array, seed: int) -> Array:
        """Each row has its own seed, so that a mask's augmentation draws what its photo's does."""
        import PIL.Image

        assert self._augment is not None
        given = pixels[:, :, 0] if self._image.mode == "L" else pixels
        if self._image.mode == "index":
            given = given.astype(np.uint8 if 0 <= given.min() <= given.max() < 256 else np.int32)
        result = self._augment(PIL.Image.fromarray(given), seed)
        found = np.asarray(result.movedim(0, -1) if is_tensor(result) else result)
        if found.shape not in (given.shape, (*given.shape, 1)) or found.dtype != given.dtype:
            raise ValueError(
                f"Image's augment was given {given.dtype} pixels of shape {given.shape}, and "
                f"returned {found.dtype} of shape {found.shape}. It must keep both, so leave "
                "cropping, resizing, ToTensor and Normalize to Image's own options."
            )
        return found.reshape(pixels.shape)


def _draw_alike(a: Image, b: Image) -> bool:
    return (a.crop, a.flip, a.scale, a.ratio) == (b.crop, b.flip, b.scale, b.ratio)


def _framing(image: Image) -> list[Any]:
    """What decides the part of a picture that is shown, whatever its resolution."""
    sizes = (image.size, image.resize or image.size) if image.crop in ("center", "slide") else ()
    proportions = [np.divide(size, image.shapes[0][0]).tolist() for size in sizes]
    return [image.crop, image.flip, image.scale, image.ratio, proportions]


def _may_be_deep(data: pa.Array) -> bool:
    files = memoryview(data.buffers()[2] or b"")
    return any(pictures.may_be_deep(bytes(files[at : at + 25])) for at in offsets_of(data)[:-1])


def _check_one_suffix(chunk: pa.RecordBatch, name: str, other: str, file: str) -> None:
    """Refuse samples, as a tar's are, whose image is in one column or another by its format."""
    if not chunk[name].null_count:
        return
    has_own, has_other = (np.array(chunk[one].is_valid().to_pylist()) for one in (name, other))
    if has_other.any() and not (has_own & has_other).any():
        raise Doubt(
            file,
            f'a sample has no "{name}", but has a "{other}"',
            remedy=f'To decode either, add .map_batches(lambda b: {{"{name}": '
            f'pc.coalesce(b["{name}"], b["{other}"])}}, keep=True). To leave such samples out, '
            f'add .filter(pc.field("{name}").is_valid()). A saved run that skipped them goes '
            f'on with transform=lambda b: b.drop_columns("{other}").',
        )


def _colour(given: Any) -> tuple[int, ...]:
    if isinstance(given, str):
        import PIL.ImageColor

        return PIL.ImageColor.getrgb(given)[:3]
    levels = tuple(given) if isinstance(given, Iterable) else (given,) * 3
    if len(levels) != 3 or max(require_int("Image's background", one, 0) for one in levels) > 255:
        raise ValueError(f"Image's background must be RGB levels from 0 to 255, not {given!r}.")
    return tuple(map(int, levels))
