"""Taking the arrays out of what a `transform` or a `collate_fn` returns, and putting them back.

Pickle walks the result, so it may hold any picklable object. What is left of it is its *skeleton*,
which travels in a message while the arrays travel in a ring. The values directly under a
transform's dict are first converted, to arrays or else to columns for `tensors=`.
"""

import io
import numbers
import pickle
import sys
from array import ArrayType
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import pyarrow as pa

from ..runtime import pickling
from ..runtime.dtypes import (
    TENSOR_DTYPES,
    Array,
    BFloat16,
    Output,
    Unwritten,
    array_of,
    is_dense,
    is_tensor,
)
from .arrays import to_arrow
from .plan import TensorPlan

_SEQUENCES = (range, memoryview, bytearray, ArrayType, deque)  # NumPy reads these as numbers
_NUMBERS = (numbers.Number, np.generic, type(None))
LIST, TENSOR = b"list", b"tensor"  # the skeletons of the usual batches, which are no pickles


class Packed(NamedTuple):
    """A batch that is ready for its block. With no skeleton, it is the dict of its arrays."""

    arrays: dict[str, Output]
    skeleton: bytes | None = None


def pack(result: Any, *, keeps_numpy: bool = False) -> Packed:
    """Take a result apart. Its NumPy arrays will arrive as tensors, unless `keeps_numpy`."""
    if type(result) is dict and not keeps_numpy and all(map(_is_flat, result.items())):
        return Packed(result)
    if type(result) is list and (arrays := _plain_tensors(result)):
        return Packed({str(number): array for number, array in enumerate(arrays)}, LIST)
    if arrays := _plain_tensors([result]):
        return Packed({"0": arrays[0]}, TENSOR)
    has_names = type(result) is dict and set(map(type, result)) == {str}
    if has_names and (arrays := _plain_tensors(result.values())):
        return Packed(dict(zip(result, arrays, strict=True)))
    skeleton = io.BytesIO()
    packer = _Packer(skeleton, keeps_numpy)
    try:
        packer.dump(result)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"A batch can't be sent to the training loop: {error}") from error
    return Packed(packer.arrays, skeleton.getvalue())


def unpack(skeleton: bytes | None, tensors: Mapping[str, Any]) -> Any:
    """Rebuild a result around the tensors that its arrays have become."""
    if skeleton is None:
        return tensors
    if skeleton == LIST:
        return list(tensors.values())
    if skeleton == TENSOR:
        return tensors["0"]
    unpacker = _Unpacker(io.BytesIO(skeleton))
    unpacker.tensors = tensors
    return unpacker.load()


def _is_flat(item: tuple[Any, Any]) -> bool:
    """Whether an item of a dict can travel with no skeleton."""
    key, value = item
    if type(value) is list:
        return type(key) is str and set(map(type, value)) <= {str, bytes}
    return type(key) is str and _is_plain_array(value)


def _plain_tensors(values: Collection[Any]) -> list[Output]:
    """The arrays of what torch's default collation usually gives. Empty if pickle must judge."""
    arrays: list[Output] = []
    for value in values:
        if type(value) is Unwritten:
            arrays.append(value)
        elif is_tensor(value) and type(value) is sys.modules["torch"].Tensor:
            with suppress(TypeError, RuntimeError):  # a gradient, a GPU, or a type that NumPy lacks
                if value.is_contiguous():
                    arrays.append(value.numpy())
    return arrays if len(arrays) == len(values) == len(set(map(id, values))) else []


def _is_plain_array(value: Any) -> TypeGuard[Array]:
    return type(value) in (np.ndarray, BFloat16) and value.dtype in TENSOR_DTYPES


class _Packer(pickling.ResultPickler):
    def __init__(self, file: io.BytesIO, keeps_numpy: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.arrays: dict[str, Output] = {}
        self._keeps_numpy = keeps_numpy

    def reducer_override(self, value: Any) -> Any:
        if _is_plain_array(value):
            return (_array if self._keeps_numpy else _tensor), (self._take(value),)
        if type(value) is Unwritten:
            return _tensor, (self._take(value),)
        if (torch := sys.modules.get("torch")) is not None:
            if isinstance(value, torch.Tensor):
                return self._reduce_tensor(value, torch)
            if type(value) is torch.nn.utils.rnn.PackedSequence:  # whose sizes stay on the CPU
                return _packed_sequence, (value.data, value.batch_sizes.tolist(), *value[2:])
        return super().reducer_override(value)

    def _take(self, array: Any) -> str:
        name = str(len(self.arrays))
        self.arrays[name] = array
        return name

    def _reduce_tensor(self, tensor: Any, torch: Any) -> Any:
        kind = type(tensor)
        is_wrapper = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_wrapper or tensor.is_meta or not is_dense(tensor):
            return NotImplemented
        if kind is not torch.Tensor:
            return _as_subclass, (tensor.as_subclass(torch.Tensor), kind, vars(tensor))
        if tensor.requires_grad and tensor.is_leaf:
            return torch.Tensor.requires_grad_, (tensor.detach(),)
        if not tensor.is_cpu:  # a copy, unlike a handle to the GPU's memory, outlives its worker
            return _back_on, (tensor.cpu(), tensor.device)
        if not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last):
            return _channels_first, (tensor.permute(0, 2, 3, 1),)
        try:
            return _tensor, (self._take(array_of(tensor)),)
        except TypeError:  # NumPy has no such type
            bits = getattr(torch, f"int{8 * tensor.element_size()}")
            return _viewed_as, (tensor.detach().view(bits), tensor.dtype)


class _Unpacker(pickle.Unpickler):
    tensors: Mapping[str, Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "_tensor"):
            return self.tensors.__getitem__
        if (module, name) == (__name__, "_array"):
            tensors = self.tensors  # a closure over this object would be a cycle that held them
            return lambda key: tensors[key].numpy()
        return super().find_class(module, name)


def _tensor(name: str) -> None:
    """Stand for a tensor in a skeleton, until `_Unpacker` replaces it."""


def _array(name: str) -> None:
    """Stand for a NumPy array in a skeleton, until `_Unpacker` replaces it."""


def _channels_first(tensor: Any) -> Any:
    return tensor.permute(0, 3, 1, 2)


def _back_on(tensor: Any, device: Any) -> Any:
    """Return a tensor to the device that it was made on, unless `device=` has placed it."""
    return tensor.to(device) if tensor.is_cpu else tensor


def _viewed_as(tensor: Any, dtype: Any) -> Any:
    return tensor.view(dtype)


def _as_subclass(tensor: Any, kind: type, attributes: dict[str, Any]) -> Any:
    tensor = tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def _packed_sequence(data: Any, sizes: list[int], *orders: Any) -> Any:
    import torch

    return torch.nn.utils.rnn.PackedSequence(data, torch.tensor(sizes), *orders)


def arrays_of(result: Mapping[Any, Any]) -> dict[Any, Any]:
    """Make each value of a transform's dict a NumPy array, or a list of strings or bytes.

    Arrays keep their strides. What can be neither, such as None or a list of dicts, stays as it is.
    An Arrow array gives what `tensors=True` would, so a ragged one adds `key:1`.

    >>> arrays_of({"ids": [1, 2], "names": ["a", "b"], "weight": 0.5})
    {'ids': array([1, 2]), 'names': ['a', 'b'], 'weight': array(0.5)}
    """
    out: dict[Any, Any] = {}
    for key, value in result.items():
        if not isinstance(value, (pa.Array, pa.ChunkedArray)):
            out[key] = _convert(key, value) if _is_numeric(value) or _is_text(value) else value
            continue
        for name, array in _from_arrow(str(key), value).items():
            if name != key and name in result:
                raise ValueError(_problem(key, f"also makes {name!r}. Rename one of them"))
            out[name] = array
    return out


def batch_of(result: Mapping[Any, Any]) -> pa.RecordBatch:
    """Make a transform's dict into columns for `tensors=`, converting them as `map` does."""
    columns = {}
    for key, values in result.items():
        if isinstance(values, (str, bytes, Mapping)) or not np.iterable(values):
            problem = f"is a {type(values).__name__}, but with tensors= it must be a column"
            raise TypeError(_problem(key, f"{problem}. Give a value for each row, or leave it out"))
        try:
            columns[str(key)] = to_arrow(values, None)
        except (pa.ArrowException, OverflowError) as error:
            cause = str(error).removesuffix(".")
            raise TypeError(_problem(key, f"can't be a column for tensors=: {cause}")) from error
    lengths = {key: len(column) for key, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"The transform's columns have {lengths} rows. With tensors=, give each as many."
        )
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


def _is_numeric(value: Any) -> bool:
    """Whether a value is meant as a tensor: an array, a number, or lists of those with any None."""
    if not isinstance(value, (list, tuple)):
        is_scalar = isinstance(value, (numbers.Number, pa.Scalar, *_SEQUENCES))
        is_array = hasattr(value, "__array__") or hasattr(value, "__array_interface__")
        return (is_scalar or is_array) and not isinstance(value, (str, bytes))
    if all(issubclass(kind, _NUMBERS) for kind in set(map(type, value))):
        return True
    return all(item is None or _is_numeric(item) for item in value)


def _is_text(value: Any) -> bool:
    is_list = isinstance(value, (list, tuple))
    return is_list and all(issubclass(kind, (str, bytes)) for kind in set(map(type, value)))


def _problem(key: str, text: str) -> str:
    return f"The transform's result {key!r} {text}."


def _from_arrow(key: str, array: pa.Array | pa.ChunkedArray) -> dict[str, Output]:
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if array.null_count:
        raise ValueError(_problem(key, "has a null. Fill it, and return a mask if you need one"))
    batch, plan = pa.RecordBatch.from_arrays([array], [key]), TensorPlan(True)
    return plan.build(plan.prepare(batch), batch.schema, plan.context())


def _convert(key: str, value: Any) -> Output:
    if _is_plain_array(value):
        return value
    if is_tensor(value):
        return _from_torch(key, value)
    if isinstance(value, (list, tuple, range)):
        return _from_list(key, list(value))
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    if np.ma.is_masked(value):
        raise ValueError(_problem(key, "has masked values. Fill them, or return the mask apart"))
    array = np.asarray(value)
    if array.dtype.kind in "OSUT" and array.ndim:
        return _from_list(key, array.tolist())
    return _checked(key, array, type(value).__name__)


def _checked(key: str, array: Array, source: str) -> Array:
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind in "Mm":
        if np.isnat(array).any():
            raise ValueError(_problem(key, "has a NaT. Fill it, and return a mask if you need one"))
        array = array.view(np.int64)
    if array.dtype not in TENSOR_DTYPES:
        raise TypeError(
            _problem(key, f"is a {source} ({array.dtype}), which a tensor can't hold")
            + " Return numbers of at most 64 bits with no None, or a list of strings or bytes."
        )
    return array


def _from_torch(key: str, tensor: Any) -> Array:
    if tensor.device.type != "cpu":
        raise TypeError(
            _problem(key, f"is on {tensor.device}. Return a CPU tensor, and pass Loader a device=")
        )
    try:
        return array_of(tensor)
    except (TypeError, RuntimeError, NotImplementedError) as error:
        kind = f"{tensor.dtype}, {tensor.layout}"
        raise TypeError(_problem(key, f"({kind}) must be dense, and of a NumPy type")) from error


def _from_list(key: str, values: list[Any]) -> Output:
    kinds = set(map(type, values))
    if kinds and all(issubclass(kind, (str, bytes)) for kind in kinds):
        return values
    if any(kind.__module__.startswith("torch") for kind in kinds):
        values = [_convert(key, value) for value in values]
        kinds = set(map(type, values))
        if BFloat16 in kinds and len(kinds) > 1:
            raise TypeError(_problem(key, "mixes bfloat16 with other types. Give it one type"))
    try:
        array = np.array(values)
    except ValueError as error:
        raise ValueError(
            _problem(key, "has rows of different shapes")
            + " Name it in tensors= with a Pad, or return a list of dicts with a row in each."
        ) from error
    if array.dtype == np.float64 and (np.abs(array) >= 2**53).any():
        array = _exactly(key, values, array)
    return array.view(BFloat16) if kinds == {BFloat16} else _checked(key, array, "list")


def _exactly(key: str, values: list[Any], floats: Array) -> Array:
    """NumPy falls back on float64 for integers of mixed types, which rounds the large ones."""
    cells = np.array(values, object).ravel()
    whole = [isinstance(cell, (int, np.integer)) for cell in cells]
    integers = [int(cell) for cell in cells[whole]]
    if all(whole) and min(integers) >= 0:
        return np.array(integers, np.uint64).reshape(floats.shape)
    if integers != floats.ravel()[whole].tolist():
        raise ValueError(
            _problem(key, "mixes numbers that no one type holds exactly. Return a NumPy array")
        )
    return floats
