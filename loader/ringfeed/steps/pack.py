"""Packing token lists into rows of one length."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ringfeed_readers.memory import ceil_div

from ..order.rules import StepFacts

_ADDED = ("position_ids", "attention_mask")
_TOKEN_BYTES = 8


@dataclass(frozen=True)
class Pack:
    column: str
    length: int
    eos: int | None
    pad: int

    rowwise = random = False
    values = ()

    def __post_init__(self) -> None:
        if self.column in _ADDED:
            raise ValueError(f"pack makes the columns {_ADDED}, so it can't pack {self.column!r}.")

    @property
    def name(self) -> str:
        return f"pack({self.column}, {self.length}, {self.eos}, {self.pad})"

    @property
    def facts(self) -> StepFacts:
        return StepFacts(packed_row_bytes=_TOKEN_BYTES * self.length)

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        tokens, sizes = self._documents(batch)
        if self.eos is not None:
            tokens, sizes = np.insert(tokens, np.cumsum(sizes), self.eos), sizes + 1
        count, total = len(tokens), ceil_div(len(tokens), self.length) * self.length
        packed = np.full(total, self.pad, tokens.dtype)
        packed[:count] = tokens
        # A position counts from its document's start or, if that is in an earlier row, from its
        # row's: the model sees nothing before it, and no position reaches `length`.
        starts = np.zeros(total + 1, np.int64)
        ends = np.cumsum(sizes)
        starts[ends] = ends
        starts[:: self.length] = np.arange(0, total + 1, self.length)
        positions = np.arange(total) - np.maximum.accumulate(starts[:total])
        positions[count:] = 0
        mask = np.arange(total) < count
        columns = [self._rows(values) for values in (packed, positions, mask.astype(np.int64))]
        return pa.RecordBatch.from_arrays(columns, [self.column, *_ADDED])

    def _documents(
        self, batch: pa.RecordBatch
    ) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
        """All tokens, and how many each document has. A null row is no document."""
        if self.column not in batch.schema.names:
            raise ValueError(f'pack finds no column "{self.column}" among {batch.schema.names}.')
        column = batch[self.column]
        item = getattr(column.type, "value_type", pa.null())
        if pa.types.is_dictionary(column.type) or not pa.types.is_integer(item):
            raise TypeError(f'pack needs lists of integers, but "{self.column}" is {column.type}.')
        tokens = column.flatten()
        if tokens.null_count:
            raise ValueError(f'A token in "{self.column}" is null. Remove it with map_batches.')
        values = tokens.to_numpy()
        limits = np.iinfo(values.dtype)
        for name, value in (("eos", self.eos), ("pad", self.pad)):
            if value is not None and not limits.min <= value <= limits.max:
                raise ValueError(
                    f'{name}={value} does not fit the {item} tokens of "{self.column}".'
                )
        return values, column.value_lengths().drop_null().to_numpy().astype(np.int64)

    def _rows(self, values: np.ndarray[Any, Any]) -> pa.Array:
        kind = pa.from_numpy_dtype(values.dtype)
        flat = pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])
        return pa.FixedSizeListArray.from_arrays(flat, self.length)
