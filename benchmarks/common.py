"""What every contender's job shares. Workers import this, so it must not import torch."""

import io
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

WORKERS = 2
DENSE = [f"I{n + 1}" for n in range(13)]
SPARSE = [f"C{n + 1}" for n in range(26)]

Epoch: TypeAlias = Callable[[], Iterable[Any]]
"""Each call starts a pass over the data, which yields batches."""


def decode(jpeg: bytes) -> np.ndarray:
    """A JPEG as [224, 224, 3] pixels."""
    from PIL import Image

    photo = Image.open(io.BytesIO(jpeg))
    return np.array(photo.resize((224, 224), Image.Resampling.BILINEAR))
