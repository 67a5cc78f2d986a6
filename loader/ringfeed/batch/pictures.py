"""Decoding whatever the kernel declines, with libraries that load on first use.

libdeflate inflates plain PNGs. Pillow takes all else, and alone says that an image is damaged.
"""

import io
import os
import re
import struct
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, TypeAlias

import deflate
import numpy as np

from ringfeed_readers.errors import is_shortage, printable

from .. import _image
from ..runtime.dtypes import Array
from .encoded import BadMedia
from .pixels import PixelSpec

if TYPE_CHECKING:
    import PIL.Image

Picture: TypeAlias = "PIL.Image.Image"

_ORIENTATION, _SUBFILE_TYPE, _WIDTH, _HEIGHT, _BANDS = 274, 254, 256, 257, 277  # TIFF's tags
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # Pillow's method for each orientation
_DEEP_COLOUR = re.compile(r"(RGB|RGBA|RGBX|LA);16[BLN]")
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PLAIN_KINDS = {b"\x08\0\0\0\0": 1, b"\x08\x02\0\0\0": 3}  # grey and RGB, not interlaced
_PLAIN_CHUNKS = {b"IHDR", b"IDAT", b"bKGD", b"cHRM", b"gAMA", b"iCCP", b"pHYs", b"sRGB", b"tIME"}
_TURNING = re.compile(b"exif|xmp")  # in a PNG's text, which may then hold an orientation
_MOST_TEXT_BYTES = 64 << 20  # in a PNG, once inflated
_BY_A_TRANSFORM = "Decode it in a transform, with tifffile. One that is made null is skipped."
_TOO_LARGE = f"claims more than the limit of {_image.MAX_PIXELS:,} pixels"

_pillow_settings = threading.RLock()
if hasattr(os, "register_at_fork"):  # a fork would inherit the lock, and the settings it guards
    os.register_at_fork(
        before=_pillow_settings.acquire,
        after_in_parent=_pillow_settings.release,
        after_in_child=_pillow_settings.release,
    )


class WithPlugins:
    """Takes to a worker the openers that the program has registered with Pillow."""

    def __getstate__(self) -> dict[str, Any]:
        known = getattr(sys.modules.get("PIL.Image"), "OPEN", {})
        openers = {name: pair for name, pair in known.items() if pair[0].__module__[:4] != "PIL."}
        return {**vars(self), "openers": openers} if openers else vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name, (factory, accepts) in vars(self).pop("openers", {}).items():
            import PIL.Image

            PIL.Image.init()  # so that none of Pillow's own replaces it later
            PIL.Image.register_open(name, factory, accepts)


@dataclass(frozen=True, repr=False, kw_only=True)
class PictureSpec(PixelSpec, WithPlugins):
    """The options of `Image` that say what a file's pixels are."""

    mode: Literal["RGB", "L", "RGBA", "index"] = "RGB"
    exif: bool = True
    background: str | int | Sequence[int] | None = (255, 255, 255)
    page: int | None = None


def upright_shape(file: BinaryIO) -> tuple[int, int]:
    """The height and width after EXIF rotation, from the header alone."""
    with _decoding():
        picture = _open(file)
        width, height = picture.size
        if picture.format == "TIFF":  # whose size only some versions of Pillow have turned
            width, height = picture.tag_v2[_WIDTH], picture.tag_v2[_HEIGHT]
        return (width, height) if 5 <= _orientation(picture) <= 8 else (height, width)


def load(data: bytes, spec: PictureSpec, *, deep: bool) -> "Picture | Array":
    """Return an RGB or RGBA picture, or an array of a mask's ids, or raise `BadMedia`.

    If `deep`, 16-bit samples come as an array too: uint16 grey or RGB, and then any alpha.
    """
    import PIL.Image

    with _decoding():
        picture = _open_page(data, spec.page)
        raw_mode = _raw_mode(picture)
        is_16_bit = picture.mode == "I" and picture.format in ("PNG", "PPM")  # they have no more
        picture = _loaded(picture, spec.exif)
        key = picture.info.get("transparency")
        if spec.mode == "index":
            return _ids(picture, raw_mode)
        if picture.mode.startswith("I;16") or is_16_bit:
            samples = np.asarray(picture).astype(np.uint16)[:, :, None]
        elif _DEEP_COLOUR.fullmatch(raw_mode) and (deep or key is not None):
            samples = np.asarray(picture).astype(np.uint16) << 8 | _low_bytes(data, spec)
        elif picture.mode in ("I", "F"):
            raise BadMedia("has signed, 32-bit or float samples", _BY_A_TRANSFORM)
        else:
            return _in_colour(picture, spec)
        if key is not None:
            is_opaque = (samples != key).any(axis=2)
            samples = np.dstack([samples, is_opaque * np.uint16(0xFFFF)])
        if deep:
            return samples
        levels = (samples >> 8).astype(np.uint8)  # `convert` would clip deep grey to white
        picture = PIL.Image.fromarray(levels[:, :, 0] if levels.shape[2] == 1 else levels)
        return _in_colour(picture, spec)


def may_be_deep(start: bytes) -> bool:
    """Whether a file that begins with these 25 bytes may have 16-bit samples."""
    if start.startswith(b"\x89PNG"):
        return start[24:25] == b"\x10"
    return not start.startswith((b"\xff\xd8", b"RIFF", b"GIF", b"BM"))


def plain_png(data: bytes) -> "Array | None":
    """The RGB of a sound PNG of 8-bit grey or RGB, with no transparency or orientation."""
    if not data.startswith(_PNG_START) or (channels := _PLAIN_KINDS.get(data[24:29])) is None:
        return None
    width, height = struct.unpack_from(">II", data, 16)
    if not 0 < width * height <= _image.MAX_PIXELS or max(width, height) > _image.MAX_SIDE:
        return None
    at, parts = 8, []
    while (name := data[at + 4 : at + 8]) != b"IEND":
        end = at + 8 + int.from_bytes(data[at : at + 4], "big")
        chunk = data[at + 4 : end]
        is_plain = name in _PLAIN_CHUNKS or (name == b"tEXt" and not _TURNING.search(chunk))
        if not is_plain or deflate.crc32(chunk).to_bytes(4, "big") != data[end : end + 4]:
            return None
        if name == b"IDAT":
            parts.append(chunk[4:])
        at = end + 4
    pixels = np.empty((height, width, channels), np.uint8)
    try:
        rows = deflate.zlib_decompress(b"".join(parts), height + pixels.size)
    except deflate.DeflateError:
        return None
    if not _image.unfilter(rows, pixels):
        return None
    return pixels if channels == 3 else pixels.repeat(3, axis=2)


def lossy_webp_shape(data: bytes) -> tuple[int, int] | None:
    """The shape of a WebP that is one lossy frame and nothing else, and so has no orientation."""
    if data[:4] != b"RIFF" or data[8:16] != b"WEBPVP8 " or len(data) < 30:
        return None
    width, height = struct.unpack_from("<HH", data, 26)
    is_plain = max(width, height) < 1 << 14  # the higher bits ask for scaling
    return (height, width) if is_plain and 0 < width * height <= _image.MAX_PIXELS else None


def lossy_webp_rows(data: bytes, shape: tuple[int, int], rows: int) -> "Array | None":
    """Decode at least the first `rows` rows, as RGBX. After any failure, `load` must judge.

    Rows are coded from the top, so libwebp stops early if the header claims fewer. Its filters
    reach 8 rows up. This decoder is private to Pillow, whose plug-in copies the pixels three times.
    """
    height = min(shape[0], rows + 8)
    with suppress(Exception):
        from PIL._webp import WebPAnimDecoder

        pixels, _ = WebPAnimDecoder(data[:28] + struct.pack("<H", height) + data[30:]).get_next()
        return np.frombuffer(pixels, np.uint8).reshape(height, shape[1], 4)
    return None


def cropped(picture: Picture, box: tuple[int, int, int, int]) -> Picture:
    if box == (0, 0, *picture.size):
        return picture
    with _decoding():  # Pillow warns of a large crop too
        return picture.crop(box)


@contextmanager
def _decoding() -> Iterator[None]:
    """Report Pillow's errors as `BadMedia`, and keep its warnings.

    Workers don't see the program's settings of Pillow, so `num_workers=0` must not either.
    """
    import PIL.Image
    import PIL.ImageFile
    import PIL.PngImagePlugin

    settings = {
        (PIL.ImageFile, "LOAD_TRUNCATED_IMAGES"): False,
        # Pillow refuses twice this. Only its own check precedes what `open` allocates for an icon.
        (PIL.Image, "MAX_IMAGE_PIXELS"): _image.MAX_PIXELS // 2,
        (PIL.PngImagePlugin, "MAX_TEXT_CHUNK"): _MOST_TEXT_BYTES,
        (PIL.PngImagePlugin, "MAX_TEXT_MEMORY"): _MOST_TEXT_BYTES,
    }
    with _pillow_settings, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        programs = {place: getattr(*place) for place in settings}
        try:
            for place, value in settings.items():
                setattr(*place, value)
            yield
        except PIL.Image.DecompressionBombError:
            raise BadMedia(_TOO_LARGE) from None
        except Exception as error:  # Pillow's decoders raise errors of many kinds
            if isinstance(error, BadMedia) or is_shortage(error):
                raise
            if "MAX_TEXT" in str(error):
                raise BadMedia(f"has over {_MOST_TEXT_BYTES >> 20} MiB of metadata") from None
            detail = printable(str(error)[:200]) or type(error).__name__
            raise BadMedia(f"is cut or damaged: {detail}") from None
        finally:
            for place, value in programs.items():
                setattr(*place, value)


def _open(file: BinaryIO) -> Any:
    """Try the common formats first, and never EPS, which would run Ghostscript."""
    import PIL.Image

    PIL.Image.init()
    formats = ["JPEG", "PNG", *(name for name in PIL.Image.ID if name != "EPS")]
    try:
        picture = PIL.Image.open(file, formats=formats)
    except PIL.UnidentifiedImageError:
        raise _why_unknown(file) from None
    if 0 in picture.size:
        raise BadMedia("has no pixels")
    if max(picture.size) > _image.MAX_SIDE:
        raise BadMedia(f"claims a side of more than {_image.MAX_SIDE:,} pixels")
    return picture


def _why_unknown(file: BinaryIO) -> BadMedia:
    from PIL import TiffImagePlugin

    file.seek(0)
    if not (start := file.read(16)):
        return BadMedia("is empty")
    if start[4:12] in (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1"):
        remedy = "Run pip install pillow-heif, and call pillow_heif.register_heif_opener() first."
        return BadMedia("is HEIC, which Pillow decodes only with a plug-in", remedy)
    with suppress(Exception):  # it is no TIFF, or too damaged to say what it holds
        tags = TiffImagePlugin.ImageFileDirectory_v2(start if start[2] == 43 else start[:8])
        file.seek(tags.next)
        tags.load(file)
        bands, bits = tags.get(_BANDS, 1), tags[TiffImagePlugin.BITSPERSAMPLE][0]
        has_pixels = TiffImagePlugin.STRIPOFFSETS in tags or TiffImagePlugin.TILEOFFSETS in tags
        if has_pixels and (bands, bits) not in ((1, 8), (3, 8)):
            return BadMedia(f"is a TIFF with {bands} band(s) of {bits} bits", _BY_A_TRANSFORM)
    return BadMedia(f"is damaged, or in no known format: it starts with {start[:12]!r}")


def _open_page(data: bytes, page: int | None) -> Any:
    picture = _open(io.BytesIO(data))
    if page:
        if page >= getattr(picture, "n_frames", 1):
            raise BadMedia(f"has no page {page}")
        picture.seek(page)
    if picture.format != "TIFF":
        return picture
    if (bands := picture.tag_v2.get(_BANDS, 1)) > 1 and len(picture.getbands()) == 1:
        raise BadMedia(f"is a TIFF with {bands} bands", _BY_A_TRANSFORM)
    if page is None and picture.is_animated and _has_second_page(data):
        remedy = "Pass page=0 to Image for the first, or decode them all in a transform."
        raise BadMedia(f"is a TIFF of {picture.n_frames} pages", remedy)
    return picture


def _has_second_page(data: bytes) -> bool:
    """A TIFF may also hold its first page's mask, or small copies that it needn't mark as such."""
    picture = _open(io.BytesIO(data))
    area = picture.width * picture.height
    with suppress(SyntaxError):  # Pillow has no mode for a mask, but has read its tags by then
        picture.seek(1)
    tags = picture.tag_v2
    return not tags.get(_SUBFILE_TYPE, 0) & 0b101 and 2 * tags[_WIDTH] * tags[_HEIGHT] > area


def _orientation(picture: Picture) -> int:
    """A viewer ignores EXIF data that is damaged. A PNG's own `getexif` would decode it."""
    import PIL.Image

    with suppress(Exception):
        return int(PIL.Image.Image.getexif(picture).get(_ORIENTATION, 1))
    return 1


def _loaded(picture: Picture, exif: bool) -> Picture:
    """Decode a picture, upright or as it is stored."""
    import PIL.Image

    if picture.format == "TIFF":  # which Pillow turns unasked, so only turning back is left
        orientation = 1 if exif else _orientation(picture)
        orientation = {6: 8, 8: 6}.get(orientation, orientation)
        picture.load()
    else:
        picture.load()  # a PNG's EXIF data may follow its pixels
        orientation = _orientation(picture) if exif else 1
    method = _TRANSPOSES.get(orientation)
    return picture if method is None else picture.transpose(PIL.Image.Transpose(method))


def _raw_mode(picture: Any) -> str:
    """How a PNG's or a TIFF's samples are stored. Pillow forgets this once it has decoded them."""
    if picture.format not in ("PNG", "TIFF") or not picture.tile:
        return ""
    arguments = picture.tile[0][3]
    return str(arguments if picture.format == "PNG" else arguments[0])


def _low_bytes(data: bytes, spec: PictureSpec) -> Array:
    """Pillow keeps the high bytes of deep colour. Told the other byte order, it keeps the low."""
    picture = _open_page(data, spec.page)
    raw_mode = _raw_mode(picture)
    is_grey = raw_mode == "LA;16B"  # which has no other order, so its four bytes are read as RGBA
    other = "RGBA" if is_grey else raw_mode[:-1] + ("L" if raw_mode[-1] == "B" else "B")
    for number, tile in enumerate(picture.tile):
        arguments = other if picture.format == "PNG" else (other, *tile[3][1:])
        picture.tile[number] = getattr(tile, "_make", tuple)([*tile[:3], arguments])
    low = np.asarray(_loaded(picture, spec.exif))
    return low[:, :, [1, 1, 1, 3]] if is_grey else low


def _in_colour(picture: Picture, spec: PictureSpec) -> Picture:
    import PIL.Image

    background: Any = spec.background
    palette = picture.palette.mode if picture.palette else ""
    has_alpha = "transparency" in picture.info or {picture.mode, palette} & {"RGBA", "LA", "PA"}
    if spec.mode == "RGBA":
        return picture.convert("RGBA")
    if not has_alpha or background is None:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    ground, picture = PIL.Image.new("RGB", picture.size, background), picture.convert("RGBA")
    ground.paste(picture, mask=picture)
    return ground


def _ids(picture: Picture, raw_mode: str) -> Array:
    """Pillow stretches grey of under 8 bits to 255, which is undone here."""
    if picture.mode == "F":
        raise BadMedia("has float samples, which are no ids", _BY_A_TRANSFORM)
    ids = np.asarray(picture.convert("L") if picture.mode == "1" else picture)
    if picture.mode in ("LA", "PA"):
        return ids[:, :, 0]
    if ids.ndim == 3:
        if (ids[:, :, 1:3] != ids[:, :, :1]).any():
            remedy = (
                'Pass mode="RGB", interpolation="nearest" to Image, and map its colours to ids.'
            )
            raise BadMedia("is a mask of colours, and holds no ids", remedy)
        return ids[:, :, 0]
    step = 255 if picture.mode == "1" else {"L;2": 85, "L;4": 17}.get(raw_mode[:3])
    return np.floor_divide(ids, step) if step else ids
