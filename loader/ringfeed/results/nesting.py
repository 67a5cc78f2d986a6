"""Taking the arrays and tensors out of any result, and putting tensors back in their places.

Pickle walks the result, so it may hold any picklable object. What is left of it is its *skeleton*,
which travels in a message while the arrays travel in a ring.
"""

import io
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from ringfeed_readers.errors import ReadError

from ..memory import definitions
from ..tensors.types import NUMBERS, BFloat16, Output

DTYPES = {number.dtype for number in NUMBERS.values()} | {np.dtype("c8"), np.dtype("c16")}


class Packed(NamedTuple):
    """A batch that is ready for its block. With no skeleton, it is the dict of its arrays."""

    arrays: dict[str, Any]  # each an `Output`, or `Unwritten`
    skeleton: bytes | None = None
    skipped: Sequence[tuple[int, ReadError]] = ()  # each row that it lacks, and why


def pack(result: Any, *, keeps_numpy: bool = False) -> Packed:
    """NumPy arrays will arrive as tensors, unless it `keeps_numpy`."""
    if type(result) is dict and not keeps_numpy and all(map(_is_flat, result.items())):
        return Packed(result)
    skeleton = io.BytesIO()
    packer = _Packer(skeleton, keeps_numpy)
    try:
        packer.dump(result)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"A batch can't be sent to the training loop: {error}") from error
    return Packed(packer.arrays, skeleton.getvalue())


def _is_flat(item: tuple[Any, Any]) -> bool:
    key, value = item
    if type(value) is list:
        return type(key) is str and set(map(type, value)) <= {str, bytes}
    return type(key) is str and _is_plain_array(value)


def _is_plain_array(value: Any) -> bool:
    return type(value) in (np.ndarray, BFloat16) and value.dtype in DTYPES


def unpack(skeleton: bytes | None, tensors: Mapping[str, Any]) -> Any:
    """The result again, around the tensors that its arrays have become."""
    if skeleton is None:
        return tensors
    unpacker = _Unpacker(io.BytesIO(skeleton))
    unpacker.tensors = tensors
    return unpacker.load()


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, keeps_numpy: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.arrays: dict[str, Output] = {}
        self._keeps_numpy = keeps_numpy

    def reducer_override(self, value: Any) -> Any:
        if _is_plain_array(value):
            return (_array if self._keeps_numpy else _tensor), (self._take(value),)
        if (torch := sys.modules.get("torch")) is not None:
            if isinstance(value, torch.Tensor):
                return self._reduce_tensor(value, torch)
            if type(value) is torch.nn.utils.rnn.PackedSequence:  # whose sizes stay on the CPU
                return _packed_sequence, (value.data, value.batch_sizes.tolist(), *value[2:])
        reduced = super().reducer_override(value)
        is_by_value = isinstance(value, type) and reduced is not NotImplemented
        if is_by_value and (token := definitions.token_of(value)) is not None:
            return definitions.class_of, (token,)
        return reduced

    def _take(self, array: Any) -> str:
        name = str(len(self.arrays))
        self.arrays[name] = array
        return name

    def _reduce_tensor(self, tensor: Any, torch: Any) -> Any:
        if not tensor.is_cpu:
            raise TypeError(
                f"it has a tensor on {tensor.device}. Return CPU tensors, and pass device=."
            )
        kind = type(tensor)
        is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
        if not is_dense or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return NotImplemented
        if kind is not torch.Tensor:
            return _as_subclass, (tensor.as_subclass(torch.Tensor), kind, vars(tensor))
        if not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last):
            return channels_first, (tensor.permute(0, 2, 3, 1),)
        try:
            return _tensor, (self._take(tensor.numpy(force=True)),)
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
    """A tensor's place in a skeleton, which `_Unpacker` fills."""


def _array(name: str) -> None:
    """A NumPy array's."""


def channels_first(tensor: Any) -> Any:
    return tensor.permute(0, 3, 1, 2)


def _viewed_as(tensor: Any, dtype: Any) -> Any:
    return tensor.view(dtype)


def _as_subclass(tensor: Any, kind: type, attributes: dict[str, Any]) -> Any:
    tensor = tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def _packed_sequence(data: Any, sizes: list[int], *orders: Any) -> Any:
    import torch

    return torch.nn.utils.rnn.PackedSequence(data, torch.tensor(sizes), *orders)
