"""The number types of tensors, and how they meet NumPy's, Arrow's and torch's."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ringfeed_readers.memory import Bytes

from .. import _stack

Array: TypeAlias = npt.NDArray[Any]


class BFloat16(np.ndarray[Any, np.dtype[np.uint16]]):
    """The bits of bfloat16 values, for which NumPy has no type, as uint16."""


@dataclass(frozen=True)
class Number:
    """A type that the kernels can convert to and from."""

    name: str
    code: str  # the kernel's name for it
    dtype: np.dtype[Any]
    stored: pa.DataType  # in a prepared batch, where a bool is a byte so that it can be viewed

    def encode(self, fill: float, owner: str) -> bytes:
        """Return `fill` in this type. A float may be rounded; any other change is an error."""
        if (bits := self.bits_of(fill)) is None:
            raise ValueError(f"{owner}: {self.name} can't hold fill={fill!r}. Pass one that fits.")
        return bits

    def bits_of(self, value: float) -> bytes | None:
        """Return the value's bytes in this type, or None if the type can't hold it."""
        if isinstance(value, float):
            return _stack.convert(np.float64(value).tobytes(), "g", self.code)
        if -(2**63) <= value < 0:
            return _stack.convert(np.int64(value).tobytes(), "l", self.code)
        if 0 <= value < 2**64:
            return _stack.convert(np.uint64(value).tobytes(), "L", self.code)
        if self.code in "Efg" and math.log2(abs(value)) < 1024:
            return _stack.convert(np.float64(value).tobytes(), "g", self.code)
        return None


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
# NumPy's types that a tensor can view.
TENSOR_DTYPES = {number.dtype for number in NUMBERS.values()} | {np.dtype("c8"), np.dtype("c16")}


class Unwritten(NamedTuple):
    """An array that is made only once it has a place in its block, so that it is never copied."""

    dtype: str  # a name that NumPy knows, or "bfloat16"
    shape: tuple[int, ...]
    write: Callable[[Array], object]  # fills a C-contiguous array of that type and shape

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == BFLOAT16.name else np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


Output: TypeAlias = Array | Unwritten | list[Any]  # one entry of a batch; a list holds strings


def number_of(kind: pa.DataType) -> Number | None:
    """Return how a tensor holds an Arrow type, if it can. Times are their integers."""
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
    """Return the name of a NumPy, Arrow or torch type. Holding a name spares the workers torch."""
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
    """Return a fill as Python's own bool, int or float."""
    if getattr(fill, "ndim", None) == 0:
        fill = fill.item()
    for kind in (bool, int, float):
        if isinstance(fill, kind):
            return kind(fill)
    raise TypeError(f"{name} must be a number, not {fill!r}.")


def bytes_of(array: Array) -> Bytes:
    """View a C-contiguous array as the flat bytes that a kernel takes."""
    return np.asarray(array).reshape(-1).view(np.uint8)


def is_tensor(value: Any) -> bool:
    """Whether a value is a torch tensor. This never imports torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_dense(tensor: Any) -> bool:
    """Whether a tensor is plain numbers with strides, as a NumPy array is."""
    is_strided = tensor.layout is sys.modules["torch"].strided
    return is_strided and not (tensor.is_quantized or tensor.is_nested)


def array_of(tensor: Any) -> Array:
    """View a dense CPU tensor without its gradient. A type that NumPy lacks is a TypeError."""
    torch, tensor = sys.modules["torch"], tensor.detach().resolve_conj().resolve_neg()
    is_bfloat16 = tensor.dtype is torch.bfloat16
    array: Array = (tensor.view(torch.uint16) if is_bfloat16 else tensor).numpy()
    return array.view(BFloat16) if is_bfloat16 else array
