"""What every contender's job shares. Workers import this, so it must not import torch."""

import io
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

WORKERS = 2
SHARDS = 8
DENSE = [f"I{n + 1}" for n in range(13)]
SPARSE = [f"C{n + 1}" for n in range(26)]
MOST_TAGS = 16
BUCKETS = 1_000_000  # of a hashed id
SIDE = 224  # of a cropped photo
SMALL_SIDE = 32  # of a PNG, as CIFAR's
RESIZED = 256  # a photo's shorter side, before a centre crop
VOCABULARY = 50_257
WINDOW = 1024  # of a token file's ids, in a row
MAX_TOKENS = 16_384  # in a batch of chats, padding included
IGNORED = -100  # a label that is not trained on
SAMPLE_REPEATS = 8  # how often a Dataset has each of its file's rows

S3_ENDPOINT = "BENCHMARK_S3_ENDPOINT"  # the environment variable that holds it
S3_REGION = "us-east-1"
S3_KEY = S3_SECRET = "dummy"

Epoch: TypeAlias = Callable[[], Iterable[Any]]
"""Each call starts a pass over the data, which yields batches."""


def copy_folder(files: list[str], kind: str) -> Path:
    """Where a contender keeps its converted copy of these shards."""
    first = Path(files[0])
    return first.with_name(f".{kind}-{first.stat().st_mtime_ns}")


def s3_filesystem() -> Any:
    """pyarrow's client for the bucket on loopback."""
    from pyarrow.fs import S3FileSystem

    return S3FileSystem(
        endpoint_override=os.environ[S3_ENDPOINT],
        scheme="http",
        region=S3_REGION,
        access_key=S3_KEY,
        secret_key=S3_SECRET,
    )


def decode(jpeg: bytes) -> np.ndarray:
    """A JPEG as [224, 224, 3] pixels."""
    from PIL import Image

    photo = Image.open(io.BytesIO(jpeg))
    return np.array(photo.resize((224, 224), Image.Resampling.BILINEAR))
