"""The `tokens` format."""

import operator
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from ... import _tokens
from ...errors import ReadError
from ...indexed import FillingReader, Indices
from ...memory import Bytes
from ...places import PlacedReader, Places
from ...reader import Source, Split
from ..common import for_each
from .arrays import IdArray, array_in, refuse_strangers
from .windows import Windows

COLUMN = "input_ids"
_KERNELS: dict[np.dtype[Any], Callable[..., None]] = {
    np.dtype(np.uint16): _tokens.widen_uint16,
    np.dtype(np.uint32): _tokens.widen_uint32,
    np.dtype(np.int32): _tokens.widen_int32,
}


class TokensFormat(FillingReader, PlacedReader):
    """A row for each window of `length` ids. Neighbours share `overlap` of them.

    >>> import ringfeed
    >>> np.arange(8, dtype="uint16").tofile(path := tmp_path / "train.bin")
    >>> ringfeed.read(path, "tokens", dtype="uint16", length=3, overlap=1).head().to_pydict()
    {'input_ids': [[0, 1, 2], [2, 3, 4], [4, 5, 6]]}
    """

    def __init__(
        self,
        source: Source,
        length: int | None = None,
        dtype: Any = None,
        overlap: int = 0,
        offset: int = 0,
    ) -> None:
        if length is None:
            raise ValueError("The tokens format needs length=, the number of ids in a row.")
        self._length = _at_least("length", length, 1)
        overlap, offset = _at_least("overlap", overlap, 0), _at_least("offset", offset, 0)
        if overlap >= self._length:
            raise ValueError(f"overlap must be under length={length}, not {overlap}.")
        self._id_type = _id_type(source.types.get(COLUMN, pa.int64()))
        self._dtype = _integer_dtype(self._id_type)
        if self.row_bytes() > source.max_record_bytes:
            raise ValueError(f"A row of {length:,} ids is longer than max_record_bytes.")
        if source.types.get(COLUMN) == self._id_type:  # the type of an id stands for a row's
            source = replace(source, types={**source.types, COLUMN: self.schema().field(0).type})
        super().__init__(source)
        self._arrays = _arrays_of(source, None if dtype is None else _integer_dtype(dtype), offset)
        self._windows = Windows(self._arrays, self._length, self._length - overlap)
        self._firsts = np.array([0, *accumulate(map(self._windows.count, self._arrays))], np.int64)

    def schema(self) -> pa.Schema:
        return pa.schema({COLUMN: pa.list_(self._id_type, self._length)})

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def row_bytes(self) -> int:
        return self._length * self._dtype.itemsize

    def splits(self) -> list[Split]:
        """Sized by the stored ids, as chunks of few rows would cost more than reading them does."""
        size = len(self) * self._length * max(array.dtype.itemsize for array in self._arrays)
        return [replace(split, size=size) for split in super().splits()]

    def places(self, indices: Indices) -> Places:
        owners = np.searchsorted(self._firsts, indices, side="right") - 1
        used, among_used = np.unique(owners, return_inverse=True)
        paths = [self._arrays[number].file.path for number in used.tolist()]
        return Places(paths, among_used, indices - self._firsts[owners])

    def fill(self, indices: Indices, data: Bytes) -> pa.RecordBatch:
        rows = data.view(self._dtype).reshape(-1, self._length)
        owners = np.searchsorted(self._firsts, indices, side="right") - 1
        by_owner = np.argsort(owners, kind="stable")
        numbers, starts = np.unique(owners[by_owner], return_index=True)
        bounds = pairwise([*starts.tolist(), len(indices)])
        for number, (start, stop) in zip(numbers.tolist(), bounds, strict=True):
            places = by_owner[start:stop]
            self._copy(self._arrays[number], indices[places] - self._firsts[number], rows, places)
        ids = pa.Array.from_buffers(self._id_type, rows.size, [None, pa.py_buffer(data)])
        return pa.record_batch([pa.FixedSizeListArray.from_arrays(ids, self._length)], [COLUMN])

    def _copy(
        self, array: IdArray, numbers: Indices, rows: npt.NDArray[Any], places: Indices
    ) -> None:
        data, starts = self._windows.locate(array, numbers)
        if rows.dtype == np.int64 and array.dtype in _KERNELS:
            _KERNELS[array.dtype](data, starts, places, rows)
            return
        windows = sliding_window_view(data.view(array.dtype), self._length)[starts]
        self._check_fit(windows, array)
        rows[places] = windows

    def _check_fit(self, ids: npt.NDArray[Any], array: IdArray) -> None:
        if np.can_cast(ids.dtype, self._dtype):
            return
        limits = np.iinfo(self._dtype)
        for extreme in (int(ids.min()), int(ids.max())):
            if not limits.min <= extreme <= limits.max:
                cause = f"holds the id {extreme}, which does not fit {self._dtype}"
                raise ReadError(array.file.path, cause, remedy="Check dtype= and schema=.")


def _arrays_of(source: Source, dtype: np.dtype[Any] | None, offset: int) -> list[IdArray]:
    """A file that can't be read is never skipped, as every row's number depends on it."""
    refuse_strangers(source.files)
    arrays = []
    for found in for_each(source.files, lambda file: array_in(file, dtype, offset)):
        if isinstance(found, ReadError):
            raise found
        arrays.append(found)
    return arrays


def _at_least(name: str, value: int, least: int) -> int:
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number


def _id_type(kind: pa.DataType) -> pa.DataType:
    kind = getattr(kind, "value_type", kind)
    if not pa.types.is_integer(kind):
        raise ValueError(f'schema= can give "{COLUMN}" an integer type, and not {kind}.')
    return kind


def _integer_dtype(dtype: Any) -> np.dtype[Any]:
    """From NumPy's, Arrow's or torch's type, or its name."""
    is_foreign = type(dtype).__module__.partition(".")[0] in ("pyarrow", "torch")
    found = np.dtype(str(dtype).removeprefix("torch.") if is_foreign else dtype)
    if found.kind not in "iu":
        raise ValueError(f'dtype must be an integer type, such as "uint16", not {dtype!r}.')
    return found
