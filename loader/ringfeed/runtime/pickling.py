"""Pickling a job so that all workers share its large buffers: NumPy's, Arrow's and torch's.

Large buffers are copied once, into a memory file that each worker maps copy-on-write. An array that
is a map of a file isn't copied at all, but mapped again.

A class or function that a worker can't import is sent by value. It may come from a script, from a
notebook, or from a module that was loaded by its path. A batch names such a class by a token:
sent back by value, the class would replace the original's methods at every batch.
"""

import io
import mmap
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle
import numpy as np
from numpy.lib.stride_tricks import as_strided

from ringfeed_readers.memory import map_file

from . import system
from .ring import aligned

_SHARED_BYTES = 64 << 10  # a smaller buffer stays in the pickle

_classes: WeakValueDictionary[int, type] = WeakValueDictionary()  # by token, in the sender
_tokens: WeakKeyDictionary[type, int] | None = None  # set in a worker, once it has loaded its job
_shares_modules = False


def share(value: Any) -> "Shared":
    """Pickle `value` for workers. The caller must close the result."""
    buffers: list[memoryview] = []
    spans: list[tuple[int, int]] = []
    room = system.largest_file()

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        data, start = buffer.raw(), aligned(spans[-1][1]) if spans else 0
        if len(data) < _SHARED_BYTES or start + len(data) > room:
            return True
        buffers.append(data)
        spans.append((start, start + len(data)))
        return False

    pickled = io.BytesIO()
    pickler = _Pickler(pickled, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_in_pickle)
    try:
        pickler.dump(value)
        pickler.dump({kind: _token_of(kind) for kind in pickler.sent_classes})
    finally:
        for module in pickler.modules_by_value:  # cloudpickle's registry is global
            cloudpickle.unregister_pickle_by_value(module)
    if not spans:
        return Shared(pickled.getvalue(), None, [], tuple(pickler.inherited))
    descriptor = system.memory_file(spans[-1][1])
    try:
        with open(descriptor, "wb", closefd=False) as file:
            for (start, _), data in zip(spans, buffers, strict=True):
                file.seek(start)
                file.write(data)
    except BaseException:
        os.close(descriptor)
        raise
    return Shared(pickled.getvalue(), descriptor, spans, tuple(pickler.inherited))


class Shared(NamedTuple):
    """A pickle whose large buffers lie in a memory file."""

    pickled: bytes
    file: int | None  # the memory file's descriptor, if there are any large buffers
    spans: list[tuple[int, int]]  # where each buffer starts and stops in the file
    inherited: tuple[int, ...]  # the descriptors of the `MemoryFile`s in the pickle

    def load(self) -> Any:
        """Unpickle the value in a worker, and note the tokens of the classes that came with it."""
        global _tokens
        pages = memoryview(b"" if self.file is None else map_file(self.file))
        buffers = [pages[start:stop] for start, stop in self.spans]
        unpickler = pickle.Unpickler(io.BytesIO(self.pickled), buffers=buffers)
        value = unpickler.load()
        _tokens = WeakKeyDictionary(unpickler.load())
        _classes.update({token: kind for kind, token in _tokens.items()})
        return value

    def close(self) -> None:
        if self.file is not None:
            os.close(self.file)


class MemoryFile:
    """Shared memory that workers inherit. A pickle that `share` didn't make holds a copy."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = system.memory_file(0) if descriptor is None else descriptor
        os.set_inheritable(self.descriptor, False)
        weakref.finalize(self, os.close, self.descriptor)

    def writer(self) -> io.BufferedWriter:
        return open(self.descriptor, "wb", closefd=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryFile, (), bytes(map_file(self.descriptor))

    def __setstate__(self, data: bytes) -> None:
        with self.writer() as file:
            file.write(data)


def share_modules() -> None:
    """Say that this worker has the training process's modules, `__main__` among them."""
    global _shares_modules
    _shares_modules = True


class ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles what a worker has made, so that its classes are the training process's own."""

    def reducer_override(self, value: Any) -> Any:
        if _shares_modules and isinstance(value, type | FunctionType):
            return NotImplemented if _has_its_name(value) else super().reducer_override(value)
        reduced = super().reducer_override(value)
        is_by_value = isinstance(value, type) and reduced is not NotImplemented
        if is_by_value and (token := _token_of(value)) is not None:
            return _class_of, (token,)
        return reduced


def dumps_result(value: Any) -> bytes:
    ResultPickler(pickled := io.BytesIO()).dump(value)
    return pickled.getvalue()


def _has_its_name(value: Any) -> bool:
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _token_of(kind: type) -> int | None:
    """The token that names a class in a batch. In a worker, None if it wasn't sent the class."""
    if _tokens is not None:
        return _tokens.get(kind)
    _classes[id(kind)] = kind
    return id(kind)


def _class_of(token: int) -> type:
    return _classes[token]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.modules_by_value: list[ModuleType] = []  # registered with cloudpickle by this pickler
        self.sent_classes: list[type] = []  # pickled by value
        self.inherited: list[int] = []
        self._seen_modules = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self._storages: dict[tuple[int, int], _Call] = {}  # so that tensors go on sharing storage
        self._maps: dict[int, _Call | None] = {}  # by the id of the array that owns the mapping

    def reducer_override(self, value: Any) -> Any:
        if type(value) is MemoryFile:
            self.inherited.append(value.descriptor)
            return MemoryFile, (value.descriptor,)
        if type(value) in (np.ndarray, np.memmap):
            return self._reduce_array(value)
        torch = sys.modules.get("torch")
        if torch is not None and type(value) is torch.Tensor:
            return self._reduce_tensor(value, torch)
        if isinstance(value, type | FunctionType):
            self._register_if_unimportable(getattr(value, "__module__", None))
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.sent_classes.append(value)
        return reduced

    def _register_if_unimportable(self, name: Any) -> None:
        """Have cloudpickle take the module `name` by value, if a worker couldn't import it."""
        if not isinstance(name, str) or name in self._seen_modules:
            return
        self._seen_modules.add(name)
        module: Any = sys.modules.get(name)
        is_source = str(getattr(module, "__file__", "")).endswith(".py")
        if not is_source or getattr(module, "__name__", None) != name:
            return
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        if all(finder.find_spec(name.partition(".")[0], None) is None for finder in finders):
            cloudpickle.register_pickle_by_value(module)
            self.modules_by_value.append(module)

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        """Share the large arrays that NumPy's own pickling would copy for each worker."""
        if array.nbytes < _SHARED_BYTES or array.dtype.hasobject or not array.ndim:
            return NotImplemented
        whole: Any = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if id(whole) not in self._maps:
            self._maps[id(whole)] = _map_of(whole)
        if (pages := self._maps[id(whole)]) is not None:
            start = whole.offset + array.ctypes.data - whole.ctypes.data
            return np.ndarray, (array.shape, array.dtype, pages, start, array.strides)
        if (span := _span_of(array)) is not None:
            return np.ndarray, (array.shape, array.dtype, span, 0, array.strides)
        if array.dtype.kind in "Mm":  # an array of times offers no buffer
            return np.ndarray.view, (np.asarray(array).view(np.int64), array.dtype)
        if type(array) is np.memmap or not array.flags.forc:
            return np.asarray, (np.ascontiguousarray(array),)
        return NotImplemented

    def _reduce_tensor(self, tensor: Any, torch: Any) -> Any:
        """Pickle a plain CPU tensor's storage as a NumPy array, which can be shared."""
        is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
        is_plain = not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or vars(tensor))
        if not (is_dense and is_plain and tensor.is_cpu and tensor.numel()):
            return NotImplemented
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), storage.nbytes()
        if key not in self._storages:
            data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            self._storages[key] = _Call(_storage_of, (data,))
        view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _tensor_on, (self._storages[key], tensor.dtype, view)


class _Call(NamedTuple):
    """Unpickles as a function's result. However often a pickle names it, the call is made once."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def _storage_of(data: np.ndarray[Any, Any]) -> Any:
    import torch

    return torch.from_numpy(data).untyped_storage()


def _tensor_on(storage: Any, dtype: Any, view: tuple[Any, ...]) -> Any:
    import torch

    return torch.empty(0, dtype=dtype).set_(storage, *view)


def _span_of(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any] | None:
    """The bytes under an array whose items overlap, as sliding windows do."""
    steps = zip(array.shape, array.strides, strict=True)
    size = array.itemsize + sum((count - 1) * stride for count, stride in steps)
    if min(array.strides) < 0 or size >= array.nbytes:
        return None
    first = np.asarray(array[(slice(1),) * array.ndim]).reshape(1).view(np.uint8)
    return as_strided(first, (size,), (1,), writeable=False)


def _map_of(array: Any) -> _Call | None:
    """How a worker can map a memmap's file again. None unless the file holds the same data."""
    if not (isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)):
        return None
    if array.mode == "c" or array.filename is None:
        return None
    path = os.path.realpath(array.filename)
    if system.mapped_path(array.ctypes.data) != path:
        return None
    return _Call(_mapped_again, (path, array.mode != "r"))


def _mapped_again(path: str, is_writeable: bool) -> mmap.mmap:
    with open(path, "rb") as file:
        if is_writeable:
            return map_file(file.fileno())
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
