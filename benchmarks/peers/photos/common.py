"""What the loaders of photos share."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import TypeAlias

import numpy as np

from ...workloads import Workload

Crop: TypeAlias = Callable[[bytes], np.ndarray]


def crop_of(workload: Workload, library: str) -> Crop:
    """The function that bears the job's name, in `pillow`, `wheels` or `spng`."""
    os.environ["RAYON_NUM_THREADS"] = "1"  # the loader's workers already fill the cores
    return getattr(import_module(f".{library}", __package__), workload.job)
