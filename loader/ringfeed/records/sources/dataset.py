"""A map-style Dataset as a source. Its rows are its indices, and a stage fetches the samples."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from ringfeed_readers.files import File
from ringfeed_readers.indexed import IndexedReader, Indices
from ringfeed_readers.reader import Source
from ringfeed_readers.scan import Scan

_SCHEMA = pa.schema({"index": pa.int64()})
_TABLE_LIBRARIES = {"pandas", "polars", "pyarrow"}


class _Indices(IndexedReader):
    def __init__(self, name: str, length: int) -> None:
        super().__init__(Source((File(name, 8 * length),)))
        self._length = length

    def schema(self) -> pa.Schema:
        return _SCHEMA

    def __len__(self) -> int:
        return self._length

    def take(self, indices: Indices) -> pa.RecordBatch:
        return pa.record_batch([indices], _SCHEMA)

    def identity(self) -> str:
        return f"a Dataset of {self._length} samples"


def scan_of_dataset(dataset: Any) -> Scan:
    kind = type(dataset)
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    is_table = bool(libraries & _TABLE_LIBRARIES) and hasattr(kind, "columns")
    is_indexed = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    if is_table or not is_indexed or isinstance(dataset, str | bytes | bytearray | Mapping):
        raise TypeError(
            "Expected what ringfeed.read() gives, or a Dataset with __len__ and __getitem__, "
            f"not {kind.__name__}."
        )
    reader = _Indices(f"the Dataset {kind.__name__}", len(dataset))
    return Scan("dataset", reader, {}, _SCHEMA)
