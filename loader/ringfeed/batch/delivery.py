"""Turning leased blocks into the user's batches. These are views, unless too many are kept."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np
import torch

from .._gather import unpack
from ..runtime.blocks import (
    BFLOAT16,
    Field,
    Lease,
    Ledger,
    array_in,
    as_batch,
    joined,
    schema_from_key,
)
from .builders import BatchBlock, BatchBuilder

Unload: TypeAlias = Callable[[BatchBlock], Iterator[Any]]  # a block's batches, one for each cut


class Unloader:
    def __init__(
        self,
        ledger: Ledger,
        builder: BatchBuilder,
        device: torch.device | None = None,
        *,
        always_copy: bool = False,
    ) -> None:
        """`device` is any but CUDA."""
        self._ledger, self._builder = ledger, builder
        self._device, self._always_copy = device, always_copy

    def __call__(self, block: BatchBlock) -> Iterator[Any]:
        copy = self._always_copy or not self._ledger.lend(block.block)
        if isinstance(block.content, bytes):
            return _record_batches(block, block.content, copy)
        batches = _tensors(block, block.content, copy)
        if self._device is not None:
            batches = map(self._moved, batches)
        return map(self._builder.finish, batches, repeat(block.skeleton))

    def _moved(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {k: v if isinstance(v, list) else v.to(self._device) for k, v in batch.items()}


def _record_batches(block: BatchBlock, key: bytes, copy: bool) -> Iterator[Any]:
    lease: Lease = block.block
    schema, first = schema_from_key(key).schema, block.first_row
    whole = as_batch(unpack(lease, lease.address, lease.size), schema)
    for start, stop in block.cuts.bounds():
        batch = whole if first is None else whole.slice(start - first, stop - start)
        yield joined([batch], schema) if copy else batch


def _tensors(block: BatchBlock, fields: dict[str, Field], copy: bool) -> Iterator[Any]:
    data, first = np.asarray(block.block), block.first_row
    arrays: list[tuple[str, Any, bool]] = []
    for name, field in fields.items():
        if isinstance(field, list):
            arrays.append((name, field, False))
        else:
            arrays.append((name, array_in(data, field), field.dtype == BFLOAT16))
    for start, stop in block.cuts.bounds():
        rows = ... if first is None else slice(start - first, stop - first)
        tensors: dict[str, Any] = {}
        for name, array, is_bfloat16 in arrays:
            if isinstance(array, list):
                tensors[name] = array if rows is ... else array[rows]
                continue
            # Each gets a storage of its own, so saving or sending one takes no other along.
            tensor = torch.from_numpy(array[rows].copy() if copy else array[rows])
            tensors[name] = tensor.view(torch.bfloat16) if is_bfloat16 else tensor
        yield tensors
