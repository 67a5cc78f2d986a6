"""ringfeed's job on each workload: two workers, and default settings otherwise."""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

import ringfeed

from .common import (
    BUCKETS,
    DENSE,
    IGNORED,
    MAX_TOKENS,
    MOST_TAGS,
    RESIZED,
    SIDE,
    SMALL_SIDE,
    SPARSE,
    WINDOW,
    copy_folder,
    decode,
    s3_filesystem,
)

Job: TypeAlias = tuple[Any, dict[str, Any]]
"""The records, and the loader's options beside the workload's batch size and shuffle."""

_FLOATS = dict.fromkeys(DENSE, pa.float32())
_SCALARS = dict.fromkeys(["label", *SPARSE], pa.int64()) | _FLOATS
_CLICKS = {"label": "label", "dense": ringfeed.Stack(DENSE), "sparse": ringfeed.Stack(SPARSE)}
_RAGGED = {
    "label": "label",
    "dense": ringfeed.Stack(DENSE, fill=0),
    "sparse": ringfeed.Stack(SPARSE, fill=-1),
    "tags": ringfeed.Pad("tags", fill=-1, length=MOST_TAGS),
}


def text(files: list[str]) -> Job:
    return ringfeed.read(files), {}


def clicks_csv(files: list[str]) -> Job:
    return ringfeed.read(files, schema=_FLOATS), {"tensors": _CLICKS}


def clicks_parquet(files: list[str]) -> Job:
    return ringfeed.read(files), {"tensors": _CLICKS}


def clicks_tfrecord(files: list[str]) -> Job:
    return ringfeed.read(files, schema=_SCALARS), {"tensors": _CLICKS}


def tensors(files: list[str]) -> Job:
    return ringfeed.read(files), {"transform": _invert}


def images(files: list[str]) -> Job:
    return ringfeed.read(files), {"transform": _decode}


def messy_csv(files: list[str]) -> Job:
    return ringfeed.read(files, schema=_FLOATS | dict.fromkeys(SPARSE, pa.string())), {}


def messy_hashed(files: list[str]) -> Job:
    types = _FLOATS | dict.fromkeys(SPARSE, pa.string())
    dense, sparse = ringfeed.Stack(DENSE, fill=0), ringfeed.Hash(SPARSE, BUCKETS)
    records = ringfeed.read(files, columns=["label", *DENSE, *SPARSE], schema=types)
    return records, {"tensors": {"label": "label", "dense": dense, "sparse": sparse}}


def clicks_cache(files: list[str]) -> Job:
    """It is stored already stacked, as Lance's copy is."""
    records = ringfeed.read(files).map_batches(_stacked).cache(copy_folder(files, "ringfeed"))
    return records, {"tensors": True}


def ragged_tfrecord(files: list[str]) -> Job:
    return ringfeed.read(files, schema=_SCALARS), {"tensors": _RAGGED}


def ragged_parquet(files: list[str]) -> Job:
    return ringfeed.read(files), {"tensors": _RAGGED}


def clicks_s3(files: list[str]) -> Job:
    return ringfeed.read(files, filesystem=s3_filesystem()), {"tensors": _CLICKS}


def random_crop(files: list[str]) -> Job:
    return _photos(files, crop="random", flip=True)


def centre_crop(files: list[str]) -> Job:
    return _photos(files, crop="center", resize=RESIZED)


def augmented_crop(files: list[str]) -> Job:
    from torchvision.transforms import v2

    return _photos(files, crop="random", flip=True, augment=v2.TrivialAugmentWide())


def whole_png(files: list[str]) -> Job:
    image = ringfeed.Image("img", SMALL_SIDE)
    return ringfeed.read(files), {"tensors": {"image": image, "label": "label"}}


def samples(files: list[str]) -> Job:
    from .samples import Samples

    return Samples(*files), {}


def windows(files: list[str]) -> Job:
    return ringfeed.read(files, "tokens", dtype="uint16", length=WINDOW), {"tensors": True}


def chats(files: list[str]) -> Job:
    fills = {"input_ids": 0, "labels": IGNORED}
    padded = {name: ringfeed.Pad(name, fill=fill, dtype="int64") for name, fill in fills.items()}
    return ringfeed.read(files), {
        "tensors": padded,
        "bucket_by": "input_ids",
        "max_tokens": MAX_TOKENS,
    }


def _photos(files: list[str], **cropping: Any) -> Job:
    if files[0].endswith(".tar"):
        records, photo, label = ringfeed.read(files, schema={"cls": pa.int64()}), "jpg", "cls"
    else:
        records, photo, label = ringfeed.read(*files), "bytes", "label"
    image = ringfeed.Image(photo, SIDE, **cropping)
    return records, {"tensors": {"image": image, "label": label}}


def _stacked(batch: pa.RecordBatch) -> dict[str, Any]:
    dense, sparse = (batch.select(names).to_tensor().to_numpy() for names in (DENSE, SPARSE))
    return {"label": batch["label"], "dense": dense, "sparse": sparse}


def _invert(batch: pa.RecordBatch) -> dict[str, np.ndarray]:
    return {"image": ~batch["image"].to_numpy_ndarray()}


def _decode(batch: pa.RecordBatch) -> dict[str, np.ndarray]:
    return {
        "image": np.stack([decode(jpeg) for jpeg in batch["jpg"].to_pylist()]),
        "label": np.array([int(digits) for digits in batch["cls"].to_pylist()], np.int64),
    }
