"""Checks of an epoch that no checksum can make, as contenders may rightly differ in its values.

Each is given the epoch's batches and what the oracle yields. It returns the number of rows, or
raises `Mismatch`.
"""

import functools
import io
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .common import IGNORED, RESIZED, SIDE, SMALL_SIDE

MOST_MEAN_ERROR = 2  # of 255, in any one image
_LEAST_DISTINCT = 0.9  # two random crops of one photo are seldom the same


class Mismatch(Exception):
    """An epoch is not what its job asks for."""


def random_crops(
    batches: Iterable[Any], photos: Iterable[dict[str, Any]], may_be_blank: bool = False
) -> int:
    """Each label comes as often as the files have it, and a photo is cropped anew each time."""
    due = Counter(photo["label"] for photo in photos)
    delivered: Counter[int] = Counter()
    crops = set()
    for pixels, label in _images(batches):
        if np.ptp(pixels) == 0 and not may_be_blank:
            raise Mismatch(f"An image of label {label} is blank.")
        delivered[label] += 1
        crops.add(zlib.crc32(pixels))
    if delivered != due:
        lost, extra = (due - delivered).total(), (delivered - due).total()
        raise Mismatch(f"The epoch lacks {lost:,} labels, and has {extra:,} too many.")
    if len(crops) < _LEAST_DISTINCT * due.total():
        raise Mismatch(f"Only {len(crops):,} of {due.total():,} random crops differ.")
    return due.total()


augmented_crops = functools.partial(random_crops, may_be_blank=True)  # contrast can go to nothing


def whole_pngs(batches: Iterable[Any], pngs: Iterable[dict[str, Any]]) -> int:
    """Each image comes once with its label, and has exactly Pillow's pixels."""
    from PIL import Image

    decoded = functools.cache(lambda png: zlib.crc32(Image.open(io.BytesIO(png)).tobytes()))
    due = Counter((decoded(row["png"]), row["label"]) for row in pngs)
    delivered = Counter((zlib.crc32(one), label) for one, label in _images(batches, SMALL_SIDE))
    if delivered != due:
        lost, extra = (due - delivered).total(), (delivered - due).total()
        raise Mismatch(f"The epoch lacks {lost:,} images, and has {extra:,} too many.")
    return due.total()


def centre_crops(batches: Iterable[Any], photos: Iterable[dict[str, Any]]) -> int:
    """Each photo comes once with its label, and is close to what Pillow makes of it."""
    reference = functools.cache(_centre_crop)
    due = defaultdict(list)
    for photo in photos:
        due[photo["label"]].append(reference(photo["jpeg"]))
    rows = 0
    for pixels, label in _images(batches):
        if not (candidates := due[label]):
            raise Mismatch(f"Label {label} comes too often.")
        rough = [_mean_error(pixels[::16], one[::16]) for one in candidates]
        error = _mean_error(pixels, candidates.pop(np.argmin(rough)))
        if error > MOST_MEAN_ERROR:
            raise Mismatch(f"An image of label {label} is off by {error:.1f} of 255 on average.")
        rows += 1
    if lost := sum(map(len, due.values())):
        raise Mismatch(f"The epoch lacks {lost:,} photos.")
    return rows


def padded_chats(batches: Iterable[Any], chats: Iterable[dict[str, Any]]) -> int:
    """Each chat comes once as int64, with its labels, and then only padding."""

    def key(ids: np.ndarray, labels: np.ndarray) -> int:
        return zlib.crc32(np.array([ids, labels], np.int64))

    delivered: Counter[int] = Counter()
    for batch in batches:
        ids, labels = np.asarray(batch["input_ids"]), np.asarray(batch["labels"])
        if ids.dtype != np.int64 or labels.dtype != np.int64 or (labels[ids == 0] != IGNORED).any():
            raise Mismatch("A batch isn't int64, or has labels on its padding.")
        for row, size in enumerate(np.count_nonzero(ids, axis=1)):
            delivered[key(ids[row, :size], labels[row, :size])] += 1
    due = Counter(key(chat["input_ids"], chat["labels"]) for chat in chats)
    if delivered != due:
        lost, extra = (due - delivered).total(), (delivered - due).total()
        raise Mismatch(f"The epoch lacks {lost:,} chats, and has {extra:,} too many.")
    return due.total()


def _images(batches: Iterable[Any], side: int = SIDE) -> Iterator[tuple[np.ndarray, int]]:
    """`[B, 3, H, W]` in channels-last memory and `[B, H, W, 3]` are the same bytes. Both pass."""
    for batch in batches:
        images, labels = np.asarray(batch["image"]), np.asarray(batch["label"])
        if images.ndim == 4 and not images.flags.c_contiguous:
            images = images.transpose(0, 2, 3, 1)
        found = images.shape, images.dtype.name, labels.dtype.name
        if found != (due := ((len(labels), side, side, 3), "uint8", "int64")):
            raise Mismatch(f"A batch's shape and types are {found}, not {due}.")
        yield from zip(images, labels.tolist(), strict=True)


def _centre_crop(jpeg: bytes) -> np.ndarray:
    """In two steps, as torchvision's Resize and CenterCrop do it."""
    from PIL import Image

    photo = Image.open(io.BytesIO(jpeg)).convert("RGB")
    width, height = (RESIZED * side // min(photo.size) for side in photo.size)
    pixels = np.asarray(photo.resize((width, height), Image.Resampling.BILINEAR))
    left, top = round((width - SIDE) / 2), round((height - SIDE) / 2)
    return pixels[top : top + SIDE, left : left + SIDE]


def _mean_error(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.abs(one.astype(np.int16) - other).mean())
