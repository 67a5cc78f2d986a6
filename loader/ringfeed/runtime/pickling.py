"""Pickling a job so that all workers share its large buffers: NumPy's, Arrow's and torch's.

Large buffers are copied once, however they overlap, into a memory file that each worker maps
copy-on-write. An array that is a map of a file isn't copied at all, but mapped again.

A class or function that a worker can't import is sent by value. It may come from a script, from a
notebook, or from a module that was loaded by its path. A batch names such a class by a token:
sent back by value, the class would replace the original's methods at every batch.

One that a worker imports comes without what it refers to, so each attribute that it uses is sent in
a pickle of its own. An attribute that fails to pickle or to load stays as the import makes it.
"""

import hashlib
import io
import mmap
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle
import numpy as np
from numpy.lib.stride_tricks import as_strided

from ringfeed_readers.memory import map_file

from . import system
from .captures import Uses, global_generators
from .ring import aligned

_SHARED_BYTES = 64 << 10  # a smaller buffer stays in the pickle
_ALIGNMENT = 64
_CACHED_FUNCTION = type(cache(len))

_classes: WeakValueDictionary[int, type] = WeakValueDictionary()  # by token, in the sender
_tokens: WeakKeyDictionary[type, int] | None = None  # set in a worker, once it has loaded its job
_shares_modules = False


def share(value: Any) -> "Shared":
    """Pickle `value` for workers. The caller must close the result."""
    buffers, uses = _Buffers(), Uses()
    pickles, inherited = [], []

    def add(part: Any) -> None:
        pickler = _Pickler(pickled := io.BytesIO(), buffers, uses)
        pickler.dump_with_tokens(part)
        pickles.append((pickled.getvalue(), pickler.buffers))
        inherited.extend(pickler.inherited)

    add(value)
    for owner, name, used in uses:
        if _is_imported(owner):
            with suppress(Exception):
                uses.follow(used)  # the worker may keep the one that its import makes
                add((owner, name, used))
    file, spans = buffers.write([key for _, keys in pickles for key in keys])
    placed = [(pickled, [spans[key] for key in keys]) for pickled, keys in pickles]
    return Shared(placed, file, tuple(inherited))


class Shared(NamedTuple):
    """Pickles whose large buffers lie in a memory file."""

    # The value, then the attributes that it uses, each with where its buffers start and stop.
    pickles: list[tuple[bytes, list[tuple[int, int]]]]
    file: int | None  # the memory file's descriptor, if there are any large buffers
    inherited: tuple[int, ...]  # the descriptors of the `MemoryFile`s in the pickles

    def load(self) -> Any:
        """Unpickle the value in a worker, and note the tokens of the classes that came with it."""
        global _tokens
        pages = memoryview(b"" if self.file is None else map_file(self.file))
        _tokens = tokens = WeakKeyDictionary[type, int]()

        def loaded(pickled: bytes, spans: list[tuple[int, int]]) -> Any:
            buffers = [pages[start:stop] for start, stop in spans]
            unpickler = pickle.Unpickler(io.BytesIO(pickled), buffers=buffers)
            part = unpickler.load()
            tokens.update(unpickler.load())
            return part

        value, *attributes = self.pickles
        for attribute in attributes:
            with suppress(Exception):
                _assign(*loaded(*attribute))
        result = loaded(*value)
        _classes.update({token: kind for kind, token in tokens.items()})
        return result

    def close(self) -> None:
        if self.file is not None:
            os.close(self.file)


class MemoryFile:
    """Shared memory that workers inherit. A pickle that `share` didn't make holds a copy."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = system.memory_file(0) if descriptor is None else descriptor
        os.set_inheritable(self.descriptor, False)
        if descriptor is None:  # a worker's may be in several pickles, and lasts as long as it does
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


def _is_imported(value: Any) -> bool:
    """Whether a worker can get a module, a class or a function by its name."""
    is_module = isinstance(value, ModuleType)
    name = value.__name__ if is_module else value.__module__
    if name == "__main__" or name in cloudpickle.list_registry_pickle_by_value():
        return False
    return not _is_unimportable(name) and (
        sys.modules.get(name) is value if is_module else _has_its_name(value)
    )


def _is_unimportable(name: str) -> bool:
    """Whether a module was loaded by its path, from where no import would find it."""
    module = sys.modules.get(name)
    is_source = str(getattr(module, "__file__", "")).endswith(".py")
    if not is_source or getattr(module, "__name__", None) != name:
        return False
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return all(finder.find_spec(name.partition(".")[0], None) is None for finder in finders)


def _assign(owner: Any, name: str, value: Any) -> None:
    """Set an attribute, unless the import made its like: other objects may refer to that one."""
    with suppress(Exception):
        own = vars(owner)[name] if name in vars(owner) else getattr(owner, name)
        if own is value or _pickle_digest(own) == _pickle_digest(value):
            return
    setattr(owner, name, value)


def _pickle_digest(value: Any) -> bytes:
    digest = hashlib.sha256()
    _SmallPickler(SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL).dump(value)
    return digest.digest()


class _SmallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Refuses a large array, which is better shared than compared, as it may map a huge file."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(size := getattr(value, "nbytes", 0), int) and size >= _SHARED_BYTES:
            raise OverflowError
        return super().reducer_override(value)


class _Buffers:
    """The large buffers of some pickles. Each is known by its address and its size."""

    def __init__(self) -> None:
        self._data: dict[tuple[int, int], memoryview] = {}
        self._room = system.largest_file()

    def add(self, data: memoryview) -> tuple[int, int] | None:
        """Return a buffer's key, or None if it must stay in its pickle."""
        if len(data) < _SHARED_BYTES:
            return None
        key = np.frombuffer(data, np.uint8).ctypes.data, len(data)
        if key not in self._data:
            if (size := len(data) + 2 * _ALIGNMENT) > self._room:
                return None
            self._data[key], self._room = data, self._room - size
        return key

    def write(self, keys: list[tuple[int, int]]) -> tuple[int | None, dict[Any, tuple[int, int]]]:
        """Copy buffers into a memory file, and return it, with where each starts and stops."""
        spans, pieces = {}, []
        covered = shift = 0  # the last address that is placed, and the way from there to the file
        for key in sorted(set(keys)):
            address, size = key
            if address >= covered:
                shift = aligned(covered + shift) + address % _ALIGNMENT - address
                covered = address
            spans[key] = address + shift, address + shift + size
            pieces.append((covered + shift, self._data[key][covered - address :]))
            covered = max(covered, address + size)
        if not spans:
            return None, {}
        descriptor = system.memory_file(covered + shift)
        try:
            with open(descriptor, "wb", closefd=False) as file:
                for start, data in pieces:
                    file.seek(start)
                    file.write(data)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor, spans


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, buffers: _Buffers, uses: Uses) -> None:
        keys: list[tuple[int, int]] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if (key := buffers.add(buffer.raw())) is not None:
                keys.append(key)
            return key is None

        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_in_pickle)
        self.buffers, self._uses = keys, uses
        self.inherited: list[int] = []
        self._modules_by_value: list[ModuleType] = []  # registered with cloudpickle by this pickler
        self._sent_classes: list[type] = []  # pickled by value
        self._seen_modules = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self._generators = {id(one): number for number, one in enumerate(global_generators())}
        self._storages: dict[tuple[int, int], _Call] = {}  # so that tensors go on sharing storage
        self._maps: dict[int, _Call | None] = {}  # by the id of the array that owns the mapping

    def dump_with_tokens(self, value: Any) -> None:
        try:
            self.dump(value)
            self.dump({kind: _token_of(kind) for kind in self._sent_classes})
        finally:
            for module in self._modules_by_value:  # cloudpickle's registry is global
                cloudpickle.unregister_pickle_by_value(module)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is MemoryFile:
            self.inherited.append(value.descriptor)
            return MemoryFile, (value.descriptor,)
        if type(value) in (np.ndarray, np.memmap):
            return self._reduce_array(value)
        torch = sys.modules.get("torch")
        if torch is not None and type(value) is torch.Tensor:
            return self._reduce_tensor(value, torch)
        if id(value) in self._generators:  # a copy would not be seeded
            return _global_generator, (self._generators[id(value)],)
        if isinstance(value, type | FunctionType):
            return self._reduce_code(value)
        self._uses.note(value)
        if type(value) is _CACHED_FUNCTION:  # it is pickled by its name
            self._uses.follow(value)
        return super().reducer_override(value)

    def _reduce_code(self, value: Any) -> Any:
        name = getattr(value, "__module__", None)
        if isinstance(name, str) and name not in self._seen_modules:
            self._seen_modules.add(name)
            if _is_unimportable(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self._modules_by_value.append(sys.modules[name])
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            self._uses.follow(value)
        elif isinstance(value, type):
            self._sent_classes.append(value)
        else:
            self._uses.note(value)
            self._uses.add_submodules(value)
        return reduced

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        """NumPy would copy a mapped file, and each of an array's overlapping windows."""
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
        return NotImplemented

    def _reduce_tensor(self, tensor: Any, torch: Any) -> Any:
        """Pickle a plain CPU tensor's storage as a NumPy array. torch copies it for each view."""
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


def _global_generator(number: int) -> Any:
    return global_generators()[number]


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
