"""Turning leased blocks into the user's batches. These are views, unless too many are kept."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ringfeed_readers.memory import Bytes

from .._gather import unpack
from ..memory.arrow_blocks import BFLOAT16, Field, array_in, as_batch, form_named, joined
from ..memory.ring import Lease, Ledger


class Load(NamedTuple):
    """A leased block that holds one batch or, if `stop` is set, several in rows `start..stop`."""

    lease: Lease
    content: bytes | dict[str, Field]
    start: int = 0
    stop: int | None = None


class Unloader:
    """Delivers on the CPU."""

    def __init__(self, ledger: Ledger, batch_size: int, *, always_copy: bool = False) -> None:
        self._ledger, self._size, self._always_copy = ledger, batch_size, always_copy

    def __call__(self, load: Load) -> Iterator[Any]:
        lease, content, start, stop = load
        copy = self._always_copy or not self._ledger.lend(lease)
        if isinstance(content, bytes):
            schema = form_named(content).schema
            whole = as_batch(unpack(lease, lease.address, lease.size), schema)
            if stop is None:
                yield joined([whole], schema) if copy else whole
                return
            for at in range(start, stop, self._size):
                batch = whole.slice(at, min(self._size, stop - at))
                yield joined([batch], schema) if copy else batch
            return
        arrays = _arrays(np.asarray(lease), content)
        for rows in (
            [...]
            if stop is None
            else (slice(at, at + self._size) for at in range(0, stop, self._size))
        ):
            tensors: dict[str, Any] = {}
            for name, array, is_bfloat16 in arrays:
                if isinstance(array, list):
                    tensors[name] = array if rows is ... else array[rows]
                    continue
                # Each gets a storage of its own, so saving or sending one takes no other along.
                tensor = torch.from_numpy(array[rows].copy() if copy else array[rows])
                tensors[name] = tensor.view(torch.bfloat16) if is_bfloat16 else tensor
            yield tensors


def _arrays(data: Bytes, fields: dict[str, Field]) -> list[tuple[str, Any, bool]]:
    return [
        (name, field, False)
        if isinstance(field, list)
        else (name, array_in(data, field), field[0] == BFLOAT16)
        for name, field in fields.items()
    ]
