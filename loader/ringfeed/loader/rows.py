"""What is known of each row of a delivered batch: whether it is a repeat, and its place."""

from collections.abc import MutableMapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..order.batches.buckets import Numbers
from ..order.state.progress import BatchOrigins
from .batches import Batches, Delivery


def rows_of(origins: BatchOrigins, start: int, stop: int) -> tuple[int, int]:
    """How many rows the batch of a group's rows `start..stop` has, and how many aren't repeats.

    The repeats come last.
    """
    first_repeat = min(max(origins.cuts.rows - origins.repeats, start), stop)

    def kept_before(end: int) -> int:
        return end - start - sum(start <= row < end for row in origins.left_out)

    return kept_before(stop), kept_before(first_repeat)


def places_of(origins: BatchOrigins, start: int, stop: int) -> Numbers | None:
    """Three numbers for each of its rows, which sort into the data's order. None if shuffled."""
    places = []
    for part in origins.within(start, stop):
        if part.places is None:
            return None
        places.append(part.places.of(part.start, part.stop))
    left_out = [row - start for row in origins.left_out if start <= row < stop]
    return np.delete(np.concatenate(places), left_out, axis=0)


class Marking:
    """Adds `valid_column` to each batch."""

    def __init__(self, batches: Batches, keys: tuple[str, ...], device: Any) -> None:
        self._batches, self._keys, self._device = batches, keys, device

    def next(self) -> Delivery | None:
        if (delivery := self._batches.next()) is None:
            return None
        batch, origins, start, stop = delivery
        for key in self._keys:
            batch = self._marked(batch, key, *rows_of(origins, start, stop))
        return batch, origins, start, stop

    def close(self) -> None:
        self._batches.close()

    def _marked(self, batch: Any, key: str, rows: int, own: int) -> Any:
        if not isinstance(batch, pa.RecordBatch | MutableMapping):
            raise TypeError(
                f"valid_column can't be added to a {type(batch).__name__}. Return a dict."
            )
        if key in (batch.schema.names if isinstance(batch, pa.RecordBatch) else batch):
            raise ValueError(f'The batch has a "{key}" already. Give valid_column another name.')
        if isinstance(batch, MutableMapping):
            batch[key] = torch.arange(rows, device=self._device) < own
            return batch
        if len(batch) != rows:
            raise ValueError(
                f"The transform made {len(batch)} rows of {rows}, so valid_column can't tell "
                "which are repeats. Change the number of rows in map_batches or filter."
            )
        return batch.append_column(key, pa.array(np.arange(rows) < own))
