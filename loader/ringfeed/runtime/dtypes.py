"""The number types of tensors, and how they meet NumPy's, Arrow's and torch's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ringfeed_readers.memory import Bytes, allocate

from .. import _stack

Array: TypeAlias = npt.NDArray[Any]
Output: TypeAlias = Array | list[Any]


class BFloat16(np.ndarray[Any, np.dtype[np.uint16]]):
    """The bits of bfloat16 values, for which NumPy has no type, as uint16."""


@dataclass(frozen=True)
class Number:
    name: str
    code: str  # the kernel's name for it
    dtype: np.dtype[Any]
    stored: pa.DataType  # in a prepared batch, where a bool is a byte so that it can be viewed

    def encode(self, fill: float, owner: str) -> bytes:
        """`fill` in this type. A float type may round it; any other change is an error."""
        if (bits := self.bits_of(fill)) is None:
            raise ValueError(f"{owner}: {self.name} can't hold fill={fill!r}. Pass one that fits.")
        return bits

    def bits_of(self, value: float) -> bytes | None:
        """None if this type can't hold it."""
        if isinstance(value, float):
            return _stack.convert(np.float64(value).tobytes(), "g", self.code)
        if -(2**63) <= value < 0:
            return _stack.convert(np.int64(value).tobytes(), "l", self.code)
        if 0 <= value < 2**64:
            return _stack.convert(np.uint64(value).tobytes(), "L", self.code)
        if self.code in "Efg" and math.log2(abs(value)) < 1024:
            return _stack.convert(np.float64(value).tobytes(), "g", self.code)
        return None


class Unwritten(NamedTuple):
    """An output that is made only once it has a place, so that it is never copied."""

    number: Number
    shape: tuple[int, ...]
    write: Callable[[Bytes], None]  # into exactly its bytes

    @property
    def itemsize(self) -> int:
        return self.number.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def written(self) -> Array:
        """In private memory."""
        self.write(data := allocate(self.nbytes))
        array: Array = data.view(self.number.dtype).reshape(self.shape)
        return array.view(BFloat16) if self.number is BFLOAT16 else array


Outline: TypeAlias = dict[str, Output | Unwritten]


NUMBERS = {
    name: Number(name, code, np.dtype(name), pa.type_for_alias(name))
    for name, code in {
        "int8": "c",
        "uint8": "C",
        "int16": "s",
        "uint16": "S",
        "int32": "i",
        "uint32": "I",
        "int64": "l",
        "uint64": "L",
        "float16": "e",
        "float32": "f",
        "float64": "g",
    }.items()
}
NUMBERS["bool"] = BOOL = Number("bool", "b", np.dtype(bool), pa.uint8())
NUMBERS["bfloat16"] = BFLOAT16 = Number("bfloat16", "E", np.dtype(np.uint16), pa.uint16())
BYTE = NUMBERS["uint8"]


def number_of(kind: pa.DataType) -> Number | None:
    """How a tensor holds values of an Arrow type, if it can. Times are their integers."""
    if pa.types.is_boolean(kind):
        return BOOL
    if pa.types.is_floating(kind):
        return NUMBERS[f"float{kind.bit_width}"]
    if pa.types.is_integer(kind):
        return NUMBERS[str(kind)]
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        return NUMBERS[f"int{kind.bit_width}"]
    return None


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy, Arrow or torch type. Holding a name spares the workers torch."""
    if isinstance(dtype, pa.DataType):
        number = None if pa.types.is_temporal(dtype) else number_of(dtype)
        name = number.name if number else ""
    elif type(dtype).__module__ == "torch" or (isinstance(dtype, str) and dtype in NUMBERS):
        name = str(dtype).removeprefix("torch.")
    else:
        try:
            name = np.dtype(dtype).name
        except TypeError:
            name = ""
    if name not in NUMBERS:
        raise TypeError(f"dtype={dtype!r} is not supported. Pass one of {', '.join(NUMBERS)}.")
    return name


def plain_number(fill: Any, name: str = "fill") -> float:
    """A fill as Python's own bool, int or float."""
    if getattr(fill, "ndim", None) == 0:
        fill = fill.item()
    for kind in (bool, int, float):
        if isinstance(fill, kind):
            return kind(fill)
    raise TypeError(f"{name} must be a number, not {fill!r}.")
