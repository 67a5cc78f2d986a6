"""What a user's code refers to: its globals, its modules' attributes and its classes' members.

A worker imports a user's module afresh, so it is sent those values (`pickling.share`). It keeps
them, so the training process looks at them again before each epoch (`Snapshot`).
"""

import copyreg
import dis
import hashlib
import marshal
import os
import random
import sys
import zlib
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache  # noqa: TID251 (users' classes have it)
from importlib.util import resolve_name
from itertools import islice
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

WRAPPERS = (staticmethod, classmethod, property, cached_property)
_WRAPPED = ("__func__", "fget", "func", "__wrapped__")
_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD = os.path.dirname(os.__file__) + os.sep
_TEXTS = {str, bytes}
_NUMBERS = {type(None), bool, int, float, complex}

# A snapshot reads this much in full, and takes samples of whatever is left.
_READ_BYTES = 32 << 20
_READ_OBJECTS = 10_000
_ITEM_BYTES = 64  # as dear to read as a number or a string in a container
_SAMPLED_ITEMS = 1024
_SAMPLED_OBJECTS = 64


def is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("ringfeed", "ringfeed_readers")


def is_library(module: str) -> bool:
    if is_ours(module) or module in sys.builtin_module_names:
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    return module != "__main__" and file is not None and is_installed(file)


def is_installed(file: str) -> bool:
    return file.startswith(_STANDARD) or bool(_INSTALLED & set(file.split(os.sep)))


def written_members(kind: type) -> dict[str, Any]:
    """The members that the user wrote. Python adds some once an instance is pickled."""
    return {
        name: member
        for name, member in vars(kind).items()
        if not name.startswith(("__", "_abc_")) or isinstance(member, FunctionType)
    }


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of a function, and of the comprehensions and functions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def global_generators() -> list[Any]:
    """The generators behind `random.random` and `np.random.rand`, which are seeded for a call."""
    return [vars(random)["_inst"], vars(np.random.mtrand)["_rand"]]


class _Names(NamedTuple):
    """The names in a function's code."""

    loaded: list[str]  # globals
    assigned: list[str]  # globals
    imported: list[str]  # modules. A relative name starts with its dots
    attributes: list[str]


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    names, constants = _Names([], [], [], []), [0, None]
    for instruction in instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.loaded.append(name)
        elif operation == "STORE_GLOBAL":
            names.assigned.append(name)
        elif operation == "IMPORT_NAME":  # its level and its list of names are loaded before it
            names.imported.append("." * (constants[-2] or 0) + name)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            names.attributes.append(name)
        elif operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(name)
            if isinstance(name, str) and name.isidentifier():  # it may be for `getattr`
                names.attributes.append(name)
    return names


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """The globals that a function reads, but for any flag that says it has set its process up."""
    names, scope = _names_in(function.__code__), function.__globals__
    return {
        name: scope[name]
        for name in names.loaded
        if name in scope and not (name in names.assigned and isinstance(scope[name], bool))
    }


def imports_of(function: FunctionType) -> list[str]:
    """The modules that a user's function imports as it runs."""
    return _names_in(function.__code__).imported if _is_users(function) else []


def _closure_of(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it isn't assigned yet
            yield cell.cell_contents


def _is_users(value: Any) -> bool:
    """Whether a module, a class or a function is the user's own."""
    if isinstance(value, FunctionType):
        module = value.__globals__.get("__name__") or "__main__"
    else:
        module = str(value.__name__ if isinstance(value, ModuleType) else value.__module__)
    return not (is_library(module) or is_library(module.partition(".")[0]))


class Uses:
    """The attributes that some code uses. Iterating also yields those that are found meanwhile.

    A module may be handed from function to function. So an attribute of a user's module counts if
    any of the user's functions has its name.
    """

    def __init__(self) -> None:
        self._modules: dict[int, ModuleType] = {}
        self._names: dict[str, None] = {}  # a set that keeps its order
        self._followed: dict[int, Any] = {}
        self._found: set[tuple[int, str]] = set()
        self._waiting: deque[tuple[Any, str, Any]] = deque()

    def __iter__(self) -> Iterator[tuple[Any, str, Any]]:
        """Yield each attribute's owner, name and value."""
        while True:
            for module in self._modules.values():
                for name in filter(vars(module).__contains__, self._names):
                    if not name.startswith("__"):
                        self._add(module, name, vars(module)[name])
            if not self._waiting:
                return
            while self._waiting:
                yield self._waiting.popleft()

    def note(self, value: Any) -> None:
        """Take in a function or a module that the code has reached."""
        if isinstance(value, ModuleType) and _is_users(value):
            self._modules[id(value)] = value
        elif isinstance(value, FunctionType) and _is_users(value):
            names = _names_in(value.__code__)
            self._names.update(dict.fromkeys(names.attributes))
            for name in names.imported:
                with suppress(ImportError):
                    name = resolve_name(name, value.__globals__.get("__package__"))
                    self.note(sys.modules.get(name))
                    self.note(sys.modules.get(name.partition(".")[0]))

    def add_submodules(self, function: FunctionType) -> None:
        """Add the submodules that a function names, as importing a package may not import them."""
        modules = [*_globals_of(function).values(), *_closure_of(function)]
        modules = [module for module in modules if isinstance(module, ModuleType)]
        for module in modules:  # it grows
            for name in dict.fromkeys(_names_in(function.__code__).attributes):
                inner = sys.modules.get(f"{module.__name__}.{name}")
                if inner is not None and vars(module).get(name) is inner and inner not in modules:
                    self._add(module, name, inner)
                    modules.append(inner)

    def follow(self, value: Any) -> None:
        """Take in something that a worker gets by an import, and so without what it refers to."""
        if id(value) in self._followed:
            return
        self._followed[id(value)] = value
        self.note(value)
        inner: list[Any] = []
        if isinstance(value, FunctionType):
            inner += _closure_of(value)  # a library's decorator may hold a user's function
            module = sys.modules.get(value.__globals__.get("__name__", ""))
            if module is not None and _is_users(value):
                self.add_submodules(value)
                for name, used in _globals_of(value).items():
                    self._add(module, name, used)
                for name in ("__defaults__", "__kwdefaults__", *vars(value)):
                    if name != "__wrapped__" and getattr(value, name) is not None:
                        self._add(value, name, getattr(value, name))
        elif isinstance(value, type):
            if _is_users(value):
                inner += value.__bases__
                for name, member in written_members(value).items():
                    self._add(value, name, member)
        elif not isinstance(value, ModuleType):
            inner.append(type(value))
            if callable(value) or isinstance(value, WRAPPERS):
                with suppress(Exception):  # from a `__getattr__`
                    inner += [getattr(value, name, None) for name in _WRAPPED]
        for one in inner:
            if isinstance(one, (FunctionType, ModuleType, type, *WRAPPERS)):
                self.follow(one)

    def _add(self, owner: Any, name: str, value: Any) -> None:
        if (id(owner), name) not in self._found:
            self._found.add((id(owner), name))
            self._waiting.append((owner, name, value))


class Snapshot:
    """Tells whether a value, or anything that it refers to, has changed since it was taken."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._too_large: dict[int, Any] = {}
        self._digest = _Walk(self._too_large).digest(value)

    def has_changed(self) -> bool:
        return _Walk(self._too_large).digest(self._value) != self._digest


class _Walk:
    """A digest that holds in one process, and whose cost is bounded, unlike a cache's key.

    It goes breadth first, so that a large value can't use up the budget of a setting beside it.
    """

    def __init__(self, too_large: dict[int, Any]) -> None:
        """`too_large` gathers the objects that pickle as huge strings, and are known by id."""
        self._too_large, self._uses = too_large, Uses()
        self._bytes_left, self._objects_left = _READ_BYTES, _READ_OBJECTS
        self._digest = hashlib.sha256()
        # It keeps each value alive, so no id comes again.
        self._seen = {id(value): (0, value) for value in global_generators()}

    def digest(self, root: Any) -> bytes:
        level, uses = [root], self._uses
        while level:
            level = [part for value in level for part in self._visit(value)]
            level += [value for _, _, value in islice(uses, _READ_OBJECTS)]
        return self._digest.digest()

    def _write(self, *facts: Any) -> None:
        self._digest.update(repr(facts).encode())

    def _visit(self, value: Any) -> list[Any]:
        """Write a value's own facts, and return its parts."""
        if type(value) in _TEXTS:
            self._write(hash(value))
        elif type(value) in _NUMBERS:
            self._digest.update(marshal.dumps(value, 2))
        elif id(value) in self._seen:
            self._write("seen", self._seen[id(value)][0])
        elif len(self._seen) < 3 * _READ_OBJECTS:
            self._seen[id(value)] = len(self._seen), value
            self._write(id(type(value)))
            with suppress(Exception):  # what can't be pickled isn't sent, as a lock
                return self._parts(value)
        return []

    def _parts(self, value: Any) -> list[Any]:
        torch = sys.modules.get("torch")
        if isinstance(value, dict | MappingProxyType | list | tuple | set | frozenset | deque):
            parts = self._items(value)
            if isinstance(value, dict | MappingProxyType):
                parts += self._items(value.values())
            return parts if type(value).__module__ == "builtins" else [*parts, *_attributes(value)]
        if isinstance(value, pa.Buffer | bytearray):
            return self._array(np.frombuffer(value, np.uint8))
        if isinstance(value, np.ndarray):
            return self._array(np.asarray(value)) + _attributes(value)
        if torch is not None and isinstance(value, torch.Tensor):
            return self._tensor(value.detach(), torch)
        self._uses.note(value)
        if isinstance(value, FunctionType):
            self._digest.update(marshal.dumps(value.__code__, 2))
            if not _is_users(value):  # a decorator's other values are its own caches and counts
                wrapped = getattr(value, "__wrapped__", None)
                return [*_closure_of(value)] if wrapped is None else [wrapped]
            own = value.__defaults__, value.__kwdefaults__, vars(value)
            return [*own, *_closure_of(value), *_globals_of(value).values()]
        if isinstance(value, type | ModuleType):
            self._write(id(value))
            if isinstance(value, type) and _is_users(value):
                return [*value.__bases__, *written_members(value).values()]
            return []
        if isinstance(value, WRAPPERS):
            return [getattr(value, name, None) for name in _WRAPPED]
        return self._object(value)

    def _items(self, items: Collection[Any]) -> list[Any]:
        self._write(len(items))
        if not items:
            return []
        fits = len(items) * _ITEM_BYTES <= self._bytes_left
        read = tuple(items) if fits else _sample(items, _SAMPLED_ITEMS)
        self._bytes_left -= len(read) * _ITEM_BYTES
        kinds = set(map(type, read))
        if kinds <= _TEXTS:
            self._write(hash(read))
            return []
        if kinds <= _NUMBERS:
            self._digest.update(marshal.dumps(read, 2))
            return []
        if len(read) > self._objects_left:
            read = _sample(read, _SAMPLED_OBJECTS)
        self._objects_left -= len(read)
        return list(read)

    def _places(self, count: int, size: int) -> Any:
        """The items to read of an array that takes `size` bytes. None means all of them."""
        if size <= self._bytes_left or count <= _SAMPLED_ITEMS:
            self._bytes_left -= size
            return None
        return np.linspace(0, count - 1, _SAMPLED_ITEMS).astype(np.int64)

    def _array(self, array: np.ndarray[Any, Any]) -> list[Any]:
        self._write(array.dtype.str, array.shape)
        places = self._places(array.size, array.nbytes)
        read = array.ravel() if places is None else array.flat[places]
        if array.dtype.hasobject:
            return self._items(read.tolist())
        self._write(zlib.crc32(read.view(np.uint8).data))
        return []

    def _tensor(self, tensor: Any, torch: Any) -> list[Any]:
        self._write(tensor.dtype, tuple(tensor.shape))
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
            return [tensor._version]  # reading one that is sharded would be a collective
        if (places := self._places(tensor.numel(), tensor.nbytes)) is not None:
            self._write(tensor.is_inference() or tensor._version)
            tensor = tensor.take(torch.from_numpy(places).to(tensor.device))
        self._write(zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()))
        return []

    def _object(self, value: Any) -> list[Any]:
        """An object as pickle sees it."""
        if id(value) not in self._too_large:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
            if isinstance(reduced, str):
                return [reduced, getattr(value, "__wrapped__", None)]
            parts = [*reduced[1], *reduced[2:3]]
            if all(type(part) not in _TEXTS or len(part) < _READ_BYTES for part in parts):
                return [type(value), reduced[0], *parts]
            self._too_large[id(value)] = value
        return [id(value)]


def _attributes(value: Any) -> list[Any]:
    return [type(value), getattr(value, "__dict__", None)]


def _sample(items: Collection[Any], count: int) -> tuple[Any, ...]:
    return tuple(islice(items, 0, None, -(-len(items) // count)))
