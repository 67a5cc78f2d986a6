"""Making a batch from a list of samples, as DataLoader does: a Dataset's, or rows as dicts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ..runtime.dtypes import Array
from ..runtime.functions import call_seeded
from .results import DTYPES

Empty: TypeAlias = Callable[[tuple[int, ...], Any], Array]  # as `np.empty`, in a batch's block

_IN_PLACE_BYTES = 64 << 10  # a smaller tensor is quicker to copy than to plan for


@dataclass(frozen=True)
class Collator:
    """With a `dataset`, a batch of rows is its one column of indices."""

    collate_fn: Callable[[Any], Any] | None  # None is torch's `default_collate`
    dataset: Any = None
    handlers: dict[Any, Any] | None = None  # that the user has added to `default_collate`'s
    keeps_numpy: bool = True

    def __call__(self, rows: pa.RecordBatch, seed: int, empty: Empty) -> Any:
        return call_seeded(seed, lambda: self._collate(self._samples(rows), empty))

    def _samples(self, rows: pa.RecordBatch) -> Any:
        if self.dataset is None:
            return rows.to_pylist()
        dataset, indices = self.dataset, rows.column(0).to_numpy().tolist()
        if fetch_together := getattr(dataset, "__getitems__", None):
            return fetch_together(indices)
        return [dataset[index] for index in indices]

    def _collate(self, samples: Any, empty: Empty) -> Any:
        if self.collate_fn is not None:
            return self.collate_fn(samples)
        import torch
        from torch.utils.data._utils.collate import collate, default_collate_fn_map

        in_place = {
            torch.Tensor: partial(_stack_tensors, empty),
            np.ndarray: partial(_stack_arrays, empty),
        }
        handlers: Any = default_collate_fn_map | in_place | (self.handlers or {})
        return collate(samples, collate_fn_map=handlers)


def added_handlers() -> dict[Any, Any]:
    """What this process has registered with `default_collate`, as a new one wouldn't have."""
    from torch.utils.data._utils import collate

    handlers = collate.default_collate_fn_map.items()
    return {k: h for k, h in handlers if getattr(h, "__module__", None) != collate.__name__}


def _stack_tensors(empty: Empty, samples: Any, *, collate_fn_map: Any) -> Any:
    import torch
    from torch.utils.data._utils.collate import collate_tensor_fn

    def is_like_first(sample: Any) -> bool:
        return type(sample) is torch.Tensor and sample.dtype is first.dtype

    first = samples[0]
    is_dense = first.layout is torch.strided and not (first.is_nested or first.is_quantized)
    size = len(samples) * first.nbytes if is_dense and first.is_cpu else 0
    if size < _IN_PLACE_BYTES or not all(map(is_like_first, samples)):
        return collate_tensor_fn(samples, collate_fn_map=collate_fn_map)
    out = torch.from_numpy(empty((size,), np.uint8)).view(first.dtype)
    with torch.no_grad():
        return torch.stack(samples, out=out.view(len(samples), *first.shape))


def _stack_arrays(empty: Empty, samples: Any, *, collate_fn_map: Any) -> Any:
    import torch
    from torch.utils.data._utils.collate import collate_numpy_array_fn

    def is_like_first(sample: Any) -> bool:
        is_plain = type(sample) in (np.ndarray, np.memmap)
        return is_plain and sample.dtype == dtype and sample.shape == shape

    dtype, shape = samples[0].dtype, samples[0].shape
    if dtype not in DTYPES or not all(map(is_like_first, samples)):
        return collate_numpy_array_fn(samples, collate_fn_map=collate_fn_map)
    if len(samples) * samples[0].nbytes < _IN_PLACE_BYTES:
        return torch.from_numpy(np.array(samples))
    return torch.from_numpy(np.stack(samples, out=empty((len(samples), *shape), dtype)))
