"""The `tokens` format: flat arrays of token ids, read as windows of a fixed length."""

import operator
import os
import struct
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from numpy.lib.format import MAGIC_PREFIX
from numpy.lib.stride_tricks import sliding_window_view

from .. import _tokens
from ..errors import Doubt, ReadError
from ..io.file import File
from ..io.streams import read_fully
from ..memory import Bytes, Indices, allocate
from ..places import Places
from ..reader import SAMPLE_FILES, IndexedReader, Source, Split
from .common import FileCache, changed, for_each, map_bytes, reading
from .npy_header import USUAL_HEADER_BYTES, NpyRefusal, read_header

_COLUMN = "input_ids"
_HEAD_BYTES = 12
_MEGATRON_INDEX = b"MMIDIDX\0"
_MEGATRON_TYPE_AT = 17  # the offset in an index of the code of the ids' type
_MEGATRON_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_SHORT_FILES_SHARE = 0.01  # of the ids, which files that give no window may hold
_LLM_C_TYPES = {20240520: "uint16", 20240801: "uint32"}  # by the header's first number
_LLM_C_HEADER_BYTES = 1024
_MAPPED_SHARE = 4  # Data is mapped if it fits this many times in the machine's memory.
_KERNELS: dict[np.dtype[Any], Callable[..., None]] = {
    np.dtype(np.uint16): _tokens.widen_uint16,
    np.dtype(np.uint32): _tokens.widen_uint32,
    np.dtype(np.int32): _tokens.widen_int32,
}


class _IdArray(NamedTuple):
    file: File
    dtype: np.dtype[Any]
    start: int  # the offset of the first id, in bytes
    ids: int


class TokensFormat(IndexedReader):
    """A row for each window of `length` ids. Neighbours share `overlap` of them.

    With `drop_short`, files that are too short for a window may hold any share of the ids.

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
        drop_short: bool = False,
    ) -> None:
        if length is None:
            raise ValueError("The tokens format needs length=, the number of ids in a row.")
        self._length = _at_least("length", length, 1)
        overlap, offset = _at_least("overlap", overlap, 0), _at_least("offset", offset, 0)
        if overlap >= self._length:
            raise ValueError(f"overlap must be under length={length}, not {overlap}.")
        declared = source.types.get(_COLUMN, pa.int64())
        kind = getattr(declared, "value_type", declared)
        if not pa.types.is_integer(kind):
            raise ValueError(f'schema= can give "{_COLUMN}" an integer type, and not {kind}.')
        self._id_type, self._dtype = kind, _integer_dtype(kind)
        if self.row_bytes() > source.max_record_bytes:
            raise ValueError(f"A row of {length:,} ids is longer than max_record_bytes.")
        if source.types.get(_COLUMN) == self._id_type:  # `schema=` gave an id's type, not a row's.
            source = replace(source, types={**source.types, _COLUMN: self.schema().field(0).type})
        super().__init__(source)
        stored = None if dtype is None else _integer_dtype(dtype)
        _refuse_mixed_suffixes(source.files)
        self._arrays: list[_IdArray] = []
        for found in for_each(source.files, lambda file: _array_in(file, stored, offset)):
            if isinstance(found, ReadError):
                raise found  # It is never skipped, as every row's number depends on it.
            self._arrays.append(found)
        self._step = self._length - overlap
        counts = [max(0, (array.ids - self._length) // self._step + 1) for array in self._arrays]
        in_windows = sum(count * self._step + overlap for count in counts if count)
        self.tail_ids = sum(array.ids for array in self._arrays) - in_windows
        if not drop_short:
            _refuse_short_files(self._arrays, self._length)
        self._firsts = np.array([0, *accumulate(counts)], np.int64)
        # A map reads far ahead of each window, which is a waste unless the data stays in memory.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        size = sum(file.size or 0 for file in source.files)
        self._may_map = len(source.files) <= SAMPLE_FILES and size <= memory // _MAPPED_SHARE
        self._maps: FileCache[Bytes | None] = FileCache()

    def schema(self) -> pa.Schema:
        return pa.schema({_COLUMN: pa.list_(self._id_type, self._length)})

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def row_bytes(self) -> int:
        return self._length * self._dtype.itemsize

    def splits(self) -> list[Split]:
        """Size the split by the stored ids, as chunks of few rows cost more than reading them."""
        size = len(self) * self._length * max(array.dtype.itemsize for array in self._arrays)
        return [replace(split, size=size) for split in super().splits()]

    def row_places(self, indices: Indices) -> Places:
        owners = np.searchsorted(self._firsts, indices, side="right") - 1
        used, among_used = np.unique(owners, return_inverse=True)
        paths = [self._arrays[number].file.path for number in used.tolist()]
        return Places(paths, among_used, indices - self._firsts[owners])

    def take(self, indices: Indices) -> pa.RecordBatch:
        return self.fill_rows(indices, allocate(len(indices) * self.row_bytes()))

    def fill_rows(self, indices: Indices, data: Bytes) -> pa.RecordBatch:
        rows = data.view(self._dtype).reshape(-1, self._length)
        owners = np.searchsorted(self._firsts, indices, side="right") - 1
        by_owner = np.argsort(owners, kind="stable")
        numbers, starts = np.unique(owners[by_owner], return_index=True)
        bounds = pairwise([*starts.tolist(), len(indices)])
        for number, (start, stop) in zip(numbers.tolist(), bounds, strict=True):
            places = by_owner[start:stop]
            self._copy(self._arrays[number], indices[places] - self._firsts[number], rows, places)
        ids = pa.Array.from_buffers(self._id_type, rows.size, [None, pa.py_buffer(data)])
        return pa.record_batch([pa.FixedSizeListArray.from_arrays(ids, self._length)], [_COLUMN])

    def _copy(
        self, array: _IdArray, numbers: Indices, rows: npt.NDArray[Any], places: Indices
    ) -> None:
        data, starts = self._locate(array, numbers)
        if rows.dtype == np.int64 and array.dtype in _KERNELS:
            _KERNELS[array.dtype](data, starts, places, rows)
            return
        windows = sliding_window_view(data.view(array.dtype), self._length)[starts]
        if not np.can_cast(array.dtype, self._dtype):
            limits = np.iinfo(self._dtype)
            for extreme in (int(windows.min()), int(windows.max())):
                if not limits.min <= extreme <= limits.max:
                    cause = f"holds the id {extreme}, which does not fit {self._dtype}"
                    raise ReadError(array.file.path, cause, remedy="Check dtype= and schema=.")
        rows[places] = windows

    def _locate(self, array: _IdArray, numbers: Indices) -> tuple[Bytes, Indices]:
        """Return stored ids that hold some windows of a file, and where each window starts."""
        file = array.file
        if self._may_map and not file.is_remote:
            pages = self._maps.get(file, lambda _: map_bytes(file, "its ids"))
            if pages is not None:
                return pages[array.start :], numbers * self._step
        size = self._length * array.dtype.itemsize
        starts = (array.start + numbers * (self._step * array.dtype.itemsize)).tolist()
        ranges = [(start, start + size) for start in starts]
        with reading(file, "its ids"), file.open_random(ranges, gap=size) as stream:
            data = b"".join([stream.read_at(size, start) for start in starts])
        if len(data) != len(starts) * size:
            raise changed(file)
        return np.frombuffer(data, np.uint8), np.arange(len(numbers)) * self._length


def _array_in(file: File, dtype: np.dtype[Any] | None, offset: int) -> _IdArray:
    """A file's first bytes tell whether it is a `.npy`, as headerless files bear that name too."""
    if file.size is None or file.compression:
        cause = "is compressed" if file.compression else "is a pipe"
        remedy = "Windows are read at random, so save the ids as a plain file."
        raise ReadError(file.path, cause, remedy=remedy)
    if not file.size:
        return _IdArray(file, np.dtype(np.uint8), 0, 0)
    head = bytearray(_HEAD_BYTES)
    with closing(file.open(0, _HEAD_BYTES)) as stream:
        read_fully(stream, head)
    if head.startswith(MAGIC_PREFIX):
        return _npy_array(file, dtype)
    _refuse_known_headers(file, head, dtype, offset)
    if indexed := _type_in_index(file):
        _check_stated_type(file, "its .idx file", indexed, dtype)
    if dtype is None:
        remedy = 'Pass the type that it was written with, such as dtype="uint16".'
        raise ReadError(file.path, "has no header that tells the type of its ids", remedy=remedy)
    ids, rest = divmod(file.size - offset, dtype.itemsize)
    if ids < 0 or rest:
        cause = f"its {file.size:,} bytes, less offset={offset}, are no whole number of {dtype} ids"
        raise ReadError(file.path, cause, remedy="Check dtype= and offset=, or copy it again.")
    return _IdArray(file, dtype, offset, ids)


def _npy_array(file: File, dtype: np.dtype[Any] | None) -> _IdArray:
    try:
        with closing(file.open(0, USUAL_HEADER_BYTES)) as stream:
            header = read_header(stream, file.size or 0)
    except NpyRefusal as refusal:
        raise refusal.error(file) from None
    assert header is not None
    if header.row_shape or header.dtype.kind not in "iu":
        cause = f"holds {header.dtype} of shape {(header.rows, *header.row_shape)}, not flat ids"
        raise ReadError(file.path, cause, remedy='To read its rows, pass format="npy".')
    if dtype is not None and dtype != header.dtype:
        cause = f"holds {header.dtype}, but dtype= says {dtype}"
        raise ReadError(file.path, cause, remedy="Leave dtype= out for .npy files.")
    if header.end != file.size:
        cause = f"has {file.size:,} bytes, but its {header.rows:,} ids need {header.end:,}"
        raise ReadError(file.path, cause, remedy="Copy it again.")
    return _IdArray(file, header.dtype, header.start, header.rows)


def _refuse_known_headers(
    file: File, head: bytearray, dtype: np.dtype[Any] | None, offset: int
) -> None:
    """Any bytes pass for ids, so other tools' headers would be trained on in silence."""
    if head.startswith(_MEGATRON_INDEX):
        remedy = "Read the .bin files alone, with a pattern such as 'data/*.bin'."
        raise ReadError(file.path, "is a Megatron index, and holds no ids", remedy=remedy)
    magic, _, ids = struct.unpack("<iiI", head)
    name = _LLM_C_TYPES.get(magic)
    if name is None or file.size != _LLM_C_HEADER_BYTES + ids * np.dtype(name).itemsize:
        return
    if offset < _LLM_C_HEADER_BYTES:
        remedy = f'Pass offset={_LLM_C_HEADER_BYTES} and dtype="{name}".'
        raise ReadError(file.path, "starts with llm.c's header", remedy=remedy)
    _check_stated_type(file, "its llm.c header", name, dtype)


def _type_in_index(file: File) -> str | None:
    """The type of a `.bin` file's ids, if Megatron's index lies beside it."""
    stem, suffix = os.path.splitext(file.path)
    index = file.beside(stem + ".idx") if suffix == ".bin" else None
    if index is None:
        return None
    head = bytearray(_MEGATRON_TYPE_AT + 1)
    with closing(index.open(0, len(head))) as stream:
        read_fully(stream, head)
    return _MEGATRON_TYPES.get(head[-1]) if head.startswith(_MEGATRON_INDEX) else None


def _check_stated_type(file: File, where: str, name: str, dtype: np.dtype[Any] | None) -> None:
    """No vocabulary reaches the sign bit of 32, so wider types may differ in their sign."""
    size = np.dtype(name).itemsize
    if dtype is None or not (dtype == name or dtype.itemsize == size >= 4):
        cause = f"{where} says that the ids are {name}"
        raise ReadError(file.path, cause, remedy=f'Pass dtype="{name}".')


def _refuse_short_files(arrays: list[_IdArray], length: int) -> None:
    short = [array for array in arrays if 0 < array.ids < length]
    lost, total = sum(array.ids for array in short), sum(array.ids for array in arrays)
    if lost > _SHORT_FILES_SHARE * total:
        cause = (
            f"has {short[0].ids:,} ids, too few for a window of {length:,}. Such files hold "
            f"{lost / total:.0%} of all the ids"
        )
        remedy = "Join the files, lower length=, or pass drop_short=True to leave them out."
        raise Doubt(short[0].file.path, cause, remedy=remedy)


def _refuse_mixed_suffixes(files: Sequence[File]) -> None:
    """A folder of ids often holds a script or a vocabulary too, which only names give away."""
    examples: dict[str, str] = {}
    for file in files:
        _, suffix = os.path.splitext(file.path.lower())
        examples.setdefault(suffix.rstrip("0123456789-_."), file.path)
    if len(examples) > 1:
        one, other, *_ = examples.values()
        raise ValueError(
            f"{one!r} and {other!r} end differently, so one of them may hold no ids. Name the "
            "files of ids alone, with a pattern such as 'data/*.bin'."
        )


def _at_least(name: str, value: int, least: int) -> int:
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number


def _integer_dtype(dtype: Any) -> np.dtype[Any]:
    """Accept a NumPy, Arrow or torch type, or its name."""
    is_foreign = type(dtype).__module__.partition(".")[0] in ("pyarrow", "torch")
    found = np.dtype(str(dtype).removeprefix("torch.") if is_foreign else dtype)
    if found.kind not in "iu":
        raise ValueError(f'dtype must be an integer type, such as "uint16", not {dtype!r}.')
    return found
