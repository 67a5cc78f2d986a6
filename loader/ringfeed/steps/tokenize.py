"""`tokenize`: replacing a column of text by its token ids."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..order.rules import StepFacts
from ..tensors.types import Array
from .tokenizer import Tokenizer

_IDS = pa.list_(pa.int32())
_TEXT = (pa.string(), pa.large_string(), pa.string_view(), pa.null())


@dataclass(frozen=True)
class Tokenize:
    column: str
    into: str
    tokenizer: Tokenizer

    rowwise, random = True, False
    facts = StepFacts(keeps_rows=True)
    values = ()

    @property
    def name(self) -> str:
        return f"tokenize({self.column}, {self.into}, tokenizer {self.tokenizer.digest})"

    @property
    def contents(self) -> object:
        return self.tokenizer.saved, self.tokenizer.adds_special_tokens

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        self._check(batch.schema)
        texts = batch[self.column].to_pylist()
        present = [text for text in texts if text is not None]
        ids = self.tokenizer.encode(present) if present else []
        is_present = np.array([text is not None for text in texts], bool)
        place = batch.schema.get_field_index(self.column)
        return batch.set_column(place, pa.field(self.into, _IDS), _lists(ids, is_present))

    def _check(self, schema: pa.Schema) -> None:
        if self.column not in schema.names:
            raise ValueError(f'tokenize finds no column "{self.column}" among {schema.names}.')
        if self.into != self.column and self.into in schema.names:
            raise ValueError(
                f'There is a column "{self.into}" already. Pass tokenize another into=.'
            )
        kind = schema.field(self.column).type
        if (kind.value_type if pa.types.is_dictionary(kind) else kind) not in _TEXT:
            raise TypeError(
                f'tokenize needs text, but "{self.column}" is {kind}. Make it a string, with '
                "schema= or map_batches."
            )


def _lists(ids: list[Array], is_present: Array) -> pa.Array:
    """From buffers, as `pa.array` would make each worker import pandas."""
    sizes = np.zeros(len(is_present) + 1, np.int32)
    sizes[1:][is_present] = np.fromiter(map(len, ids), np.int32, len(ids))
    flat = np.concatenate(ids, dtype=np.int32) if ids else np.zeros(0, np.int32)
    values = pa.Array.from_buffers(pa.int32(), len(flat), [None, pa.py_buffer(flat)])
    valid = None if is_present.all() else pa.py_buffer(np.packbits(is_present, bitorder="little"))
    offsets = pa.py_buffer(np.cumsum(sizes, dtype=np.int32))
    return pa.Array.from_buffers(_IDS, len(is_present), [valid, offsets], children=[values])
