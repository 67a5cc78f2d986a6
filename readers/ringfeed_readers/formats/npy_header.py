"""What a `.npy` file's header says, and its values as Arrow arrays."""

import io
import math
import struct
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from numpy.lib.format import MAGIC_PREFIX, read_array_header_2_0

from ..errors import ReadError
from ..io.file import File
from ..io.streams import Stream, read_fully

USUAL_HEADER_BYTES = 4096
_MAX_HEADER_BYTES = 1 << 16


class NpyRefusal(Exception):
    """A header that can't be used, with the cause and the remedy as its arguments."""

    def error(self, file: File, advice: str = "") -> ReadError:
        cause, remedy = self.args
        return ReadError(file.path, cause, remedy=f"{remedy} {advice}".rstrip())


@dataclass(frozen=True)
class NpyHeader:
    dtype: np.dtype[Any]
    rows: int
    row_shape: tuple[int, ...]
    fortran: bool  # The array is in Fortran order, so a row's values lie apart.
    start: int  # the offset of the values in the file
    type: pa.DataType  # the type of a row

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.start + self.rows * self.row_bytes

    @property
    def value_type(self) -> pa.DataType:
        return self.type.value_type if self.row_shape else self.type


def read_header(
    stream: Stream, max_row_bytes: int, column: str = "values", declared: pa.DataType | None = None
) -> NpyHeader | None:
    """Read the header at a stream's start. The result is None if the stream is empty."""
    lead = bytearray(8)
    held = read_fully(stream, lead)
    if not held:
        return None
    version = lead[len(MAGIC_PREFIX)]
    if held < 8 or not lead.startswith(MAGIC_PREFIX) or version not in (1, 2, 3):
        raise NpyRefusal(
            "doesn't start as a .npy file of version 1 to 3 does",
            'Check format= and compression=. An .npz file has format="npz".',
        )
    width = 2 if version == 1 else 4
    size = int.from_bytes(_take(stream, width), "little")
    if size > _MAX_HEADER_BYTES:
        raise NpyRefusal(f"the header is longer than {_MAX_HEADER_BYTES:,} bytes", "Copy it again.")
    shape, fortran, dtype = _parse(_take(stream, size), "utf-8" if version == 3 else "latin-1")
    if not shape:
        raise NpyRefusal("holds a 0-d array, which has no rows", "Save it with np.atleast_1d.")
    row_shape = shape[1:]
    if dtype == np.dtype("V2"):
        dtype = _bfloat16_bits(row_shape, column, declared)
    type = _checked_type(dtype, row_shape, max_row_bytes)
    fortran = fortran and shape[0] > 1 and math.prod(row_shape) > 1
    return NpyHeader(dtype, shape[0], row_shape, fortran, 8 + width + size, type)


def _bfloat16_bits(
    shape: tuple[int, ...], column: str, declared: pa.DataType | None
) -> np.dtype[Any]:
    if declared is not None and getattr(declared, "value_type", declared) == pa.uint16():
        return np.dtype("<u2")
    type = f"pa.fixed_shape_tensor(pa.uint16(), {list(shape)})" if shape else "pa.uint16()"
    raise NpyRefusal(
        "holds V2, which is how NumPy saves bfloat16, and Arrow has no such type",
        f'Pass schema={{"{column}": {type}}} for its bits, and call .view(torch.bfloat16) on them.',
    )


def _take(stream: Stream, size: int) -> bytearray:
    data = bytearray(size)
    if read_fully(stream, data) < size:
        raise NpyRefusal("the file ends inside its header", "Copy it again.")
    return data


def _parse(text: bytearray, encoding: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The header is a Python literal, so with its names escaped any version reads as version 2."""
    try:
        plain = text.decode(encoding).encode("ascii", "backslashreplace")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy warns of a header that Python 2 wrote.
            stream = io.BytesIO(struct.pack("<I", len(plain)) + plain)
            shape, fortran, dtype = read_array_header_2_0(stream, len(plain))
    except Exception as error:  # A bad literal can raise nearly anything.
        cause = f"the header can't be read: {str(error)[:200]}"
        raise NpyRefusal(cause, "Copy it again.") from None
    if dtype.shape or not all(0 <= length < 2**63 for length in shape):
        raise NpyRefusal("the header's shape is impossible", "Copy it again.")
    return tuple(map(int, shape)), fortran, dtype


def _checked_type(dtype: np.dtype[Any], shape: tuple[int, ...], max_row_bytes: int) -> pa.DataType:
    if dtype.hasobject:
        raise NpyRefusal(
            "holds Python objects, which are never unpickled",
            "Save an array of numbers or strings, or use Parquet for ragged rows.",
        )
    values = math.prod(shape)
    if values * dtype.itemsize > max_row_bytes:
        cause = f"a row is longer than max_record_bytes ({max_row_bytes:,})"
        raise NpyRefusal(cause, "Check the array's shape, or raise max_record_bytes=.")
    if not 0 < values < 2**31 or not dtype.itemsize:
        cause = f"a row of {dtype} with shape {shape} is empty, or has 2^31 values or more"
        raise NpyRefusal(cause, "Save it in another shape.")
    return shaped(_value_type(dtype), shape)


def shaped(value_type: pa.DataType, shape: tuple[int, ...]) -> pa.DataType:
    return pa.fixed_shape_tensor(value_type, shape) if shape else value_type


def _value_type(dtype: np.dtype[Any]) -> pa.DataType:
    if dtype.names:
        members = {name: dtype[name] for name in dtype.names}
        return pa.struct({n: shaped(_value_type(m.base), m.shape) for n, m in members.items()})
    if dtype.kind in "SU":
        return pa.large_binary() if dtype.kind == "S" else pa.large_string()
    try:
        return pa.from_numpy_dtype(dtype.newbyteorder("="))
    except pa.ArrowException:
        remedy = "Save it as another dtype, with astype or view."
        raise NpyRefusal(f"holds {dtype}, which Arrow has no type for", remedy) from None


def to_arrow(values: npt.NDArray[Any], type: pa.DataType) -> pa.Array:
    """Make a row of each index of the first axis. Numbers in Arrow's layout aren't copied."""
    if isinstance(type, pa.FixedShapeTensorType):
        flat = to_arrow(values.reshape(-1), type.value_type)
        lists = pa.Array.from_buffers(type.storage_type, len(values), [None], children=[flat])
        return pa.ExtensionArray.from_storage(type, lists)
    if values.dtype.names:
        members = [to_arrow(values[field.name], field.type) for field in type]
        return pa.Array.from_buffers(type, len(values), [None], children=members)
    values = np.require(values, values.dtype.newbyteorder("="), ["C", "A"])
    if values.dtype.kind in "SU":
        if values.dtype.kind == "U" and (values.view(np.uint32) > 0x10FFFF).any():
            raise UnicodeError("a character is past U+10FFFF")
        return pa.array(values.tolist(), type)  # Given the array, pyarrow would stop at any NUL.
    if values.dtype.kind in "Mm":
        return pa.array(values, type)
    data = np.packbits(values, bitorder="little") if values.dtype.kind == "b" else values
    return pa.Array.from_buffers(type, len(values), [None, pa.py_buffer(data)])
