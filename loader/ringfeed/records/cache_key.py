"""A cache's key: a digest of any value, with the code of its functions and all that they capture.

Stored caches are found by it. So a value's digest never changes, or they would be built again.
A user's code is followed wherever it leads. A library's stands for its name and version.
"""

import copyreg
import hashlib
import os
import sys
import types
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from ringfeed_readers.find.folders import Folder
from ringfeed_readers.io.file import File
from ringfeed_readers.io.versions import LocalVersion, ObjectVersion
from ringfeed_readers.reader import REMOTE_THREADS
from ringfeed_readers.scan import Scan

from ..runtime.blocks import joined
from ..runtime.captures import (
    WRAPPERS,
    imports_of,
    instructions,
    is_installed,
    is_library,
    is_ours,
    written_members,
)
from .sources import TableReader

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...))
# Stored keys know our public classes by these modules' names, wherever the classes are defined.
_KEYED_MODULES = {
    name: module
    for module, names in {
        "ringfeed.errors": "WorkerError",
        "ringfeed.images.spec": "Image",
        "ringfeed.tensors.ids": "TensorId",
        "ringfeed.tensors.specs": "Hash Pad Stack",
        "ringfeed_readers.errors": "ReadError",
        "ringfeed_readers.files.file": "File",
        "ringfeed_readers.formats.lines": "TextLineRecordReader",
        "ringfeed_readers.formats.recordio.reader": "RecordIOReader",
        "ringfeed_readers.formats.tfrecord.reader": "TFRecordReader",
        "ringfeed_readers.indexed": "IndexedReader",
        "ringfeed_readers.reader": "Frame FramedReader Reader Source Split",
    }.items()
    for name in names.split()
}


def digest_of(value: Any) -> str:
    """A digest that is the same in every process, for values that are alike.

    >>> digest_of({"b", "a"}) == digest_of({"a", "b"}) != digest_of(["a", "b"])
    True
    """
    return hashlib.sha256(_Digester().of(value)).hexdigest()[:32]


class _Digester:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, bytes]] = {}  # it keeps each alive, so no id comes again

    def of(self, value: Any) -> bytes:
        if type(value) in _PLAIN:
            text = value if type(value) is bytes else ascii(value).encode()
            return b"%b %d %b" % (type(value).__name__.encode(), len(text), text)
        if id(value) not in self._known:
            self._known[id(value)] = value, b"cycle"
            digest = hashlib.sha256()
            for part in self._parts(value):
                digest.update(part if isinstance(part, memoryview) else self.of(part))
            self._known[id(value)] = value, digest.digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (list, tuple):
            return [kind.__name__, *value]
        if kind in (dict, types.MappingProxyType):
            return ["dict", *(part for item in list(value.items()) for part in item)]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(map(self.of, value))]
        if isinstance(value, PurePath):
            return ["path", str(value)]
        if isinstance(value, np.ndarray) and not (value.dtype.hasobject or np.ma.isMA(value)):
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return ["array", value.dtype.descr, value.shape, data.data]
        if torch is not None and isinstance(value, torch.Tensor):
            dense = value.detach().to_dense().cpu().contiguous().reshape(-1)
            return ["tensor", str(value.dtype), tuple(value.shape), dense.view(torch.uint8).numpy()]
        return _of_arrow(value) or _of_code(value) or _of_object(value)


class Mentions(_Digester):
    """The texts that some functions can reach, and the packages that they import as they run."""

    def __init__(self, functions: list[Any]) -> None:
        super().__init__()
        self.texts: set[str] = set()
        self.imported: set[str] = set()
        self._named: list[tuple[Any, str]] = []
        self.of(functions)
        # Of a program's settings, only those count whose names the code has.
        self.texts |= {text for name, text in self._named if name in self.texts}

    def _parts(self, value: Any) -> list[Any]:
        if type(value) is dict:
            self._named += [(k, str(v)) for k, v in value.items() if isinstance(v, str | PurePath)]
            return [part for part in value.values() if not isinstance(part, str | PurePath)]
        if isinstance(value, types.FunctionType):
            self.imported.update(name.partition(".")[0] for name in imports_of(value))
        is_code = isinstance(value, types.CodeType)  # whose local variables name no setting
        parts = [*value.co_consts, *value.co_names] if is_code else super()._parts(value)
        self.texts.update(part for part in parts if type(part) is str)
        return [part for part in parts if not isinstance(part, (*_PLAIN, memoryview))]


def _of_arrow(value: Any) -> list[Any] | None:
    if isinstance(value, pa.DataType):
        return ["type", str(value)]
    if isinstance(value, pa.Schema):
        return ["schema", [(f.name, f.type, f.metadata) for f in value], value.metadata]
    compute = sys.modules.get("pyarrow.compute")
    if compute and isinstance(value, compute.Expression):  # whatever pyarrow's version
        _, (serialized,) = value.__reduce__()
        return ["expression", bytes(serialized)]
    if not isinstance(value, pa.RecordBatch):
        return None
    parts = ["batch", value.schema, len(value)]
    for column in value.columns:
        if pa.types.is_primitive(column.type) or column.type in (pa.string(), pa.large_string()):
            parts += _buffers(column)
        else:  # it may have a dictionary, which only a stream holds
            with pa.ipc.new_stream(
                sink := pa.BufferOutputStream(), pa.schema({"": column.type})
            ) as out:
                out.write_batch(pa.record_batch([column], [""]))
            parts.append(hashlib.sha256(sink.getvalue()).digest())
    return parts


def _buffers(column: pa.Array) -> list[Any]:
    """The digests of the buffers of a compact copy of a column."""
    batch = pa.record_batch([column], [""])
    buffers = joined([batch], batch.schema).column(0).buffers()
    return [buffer and hashlib.sha256(buffer).digest() for buffer in buffers]


def _of_code(value: Any) -> list[Any] | None:
    if isinstance(value, types.CodeType):
        arguments = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
        handlers = getattr(value, "co_exceptiontable", b"")
        return ["code", value.co_code, handlers, value.co_consts, value.co_names, arguments]
    if isinstance(value, types.FunctionType):
        return ["function", *_of_function(value)]
    if isinstance(value, types.ModuleType):
        return ["module", value.__name__, _version(value.__name__)]
    if isinstance(value, WRAPPERS):
        names = ("__func__", "fget", "func")
        return [type(value).__name__, *(getattr(value, name, None) for name in names)]
    if not isinstance(value, type):
        return None
    if is_library(value.__module__):
        module = value.__module__
        if is_ours(module):
            module = _KEYED_MODULES.get(value.__qualname__, module)
        return ["class", module, value.__qualname__, _version(module)]
    return ["class", value.__name__, value.__bases__, written_members(value)]


def _of_function(function: types.FunctionType) -> Iterator[Any]:
    code, scope = function.__code__, function.__globals__
    yield from (code, function.__defaults__, function.__kwdefaults__, vars(function))
    for cell in function.__closure__ or ():
        try:
            yield from _with_attributes(cell.cell_contents, code)
        except ValueError:  # it isn't assigned yet
            yield "empty"
    if is_library(module := scope.get("__name__") or "__main__"):
        yield _version(module)
        return
    for instruction in instructions(code):
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in scope:
            yield from _with_attributes(scope[name], code)
        elif instruction.opname == "IMPORT_NAME":
            yield _imported_source(name, scope)


def _with_attributes(
    value: Any, code: types.CodeType, above: tuple[Any, ...] = ()
) -> Iterator[Any]:
    """A value and, if it is a user's module, what the code may take from it."""
    yield value
    if isinstance(value, types.ModuleType) and not (value in above or is_library(value.__name__)):
        names = (i.argval for i in instructions(code) if i.opname in ("LOAD_ATTR", "LOAD_METHOD"))
        for name in dict.fromkeys(names):
            if name in vars(value):
                yield from _with_attributes(vars(value)[name], code, (*above, value))


def _imported_source(name: str, scope: dict[str, Any]) -> bytes | None:
    """The source of a user's module that a function imports as it runs. This doesn't import it."""
    path, spec = None, None
    if package := scope.get("__package__"):  # the import may be relative
        path = getattr(sys.modules.get(package), "__path__", None)
        if not PathFinder.find_spec(name.partition(".")[0], path):
            path = None
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, path)) is None:
            return None
        path = list(spec.submodule_search_locations or ())
    if spec is None or not spec.origin or is_installed(spec.origin) or is_ours(name):
        return None
    return Path(spec.origin).read_bytes()


def _of_object(value: Any) -> list[Any]:
    """An object as pickle sees it, or only its attributes if it can't be pickled, as a lock."""
    kind = type(value)
    try:
        reducer = copyreg.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return ["opaque", kind, getattr(value, "__dict__", None)]
    if isinstance(reduced, str):
        module = getattr(value, "__module__", None) or ""
        return ["named", module, reduced, _version(module), getattr(value, "__wrapped__", None)]
    return ["object", *(list(part) if isinstance(part, Iterator) else part for part in reduced)]


def _version(module: str) -> str | None:
    if is_ours(module):
        return None
    package = sys.modules.get(module.partition(".")[0])
    version = vars(package).get("__version__") if package else None
    return str(version) if isinstance(version, str) else None


def table_recipe(table: TableReader, scan: Scan) -> Any:
    """All that decides a table's rows. Its form never changes."""
    return "table", _asked(scan), table.batches


def _asked(scan: Scan) -> Any:
    names = scan.schema.names if scan.schema else []
    return names, sorted(scan.source.types.items()), scan.source.skip_errors


def files_recipe(scan: Scan) -> Any:
    """All that decides the rows of some files. Its form never changes."""
    source, kind, options = scan.source, scan.reader_class, sorted(scan.options.items())
    code = None if is_ours(kind.__module__) else kind
    with ThreadPoolExecutor(REMOTE_THREADS) as threads:
        each = threads.map if any(file.is_remote for file in source.files) else map
        files = list(each(_file_recipe, source.files))
    return scan.format, code, options, _asked(scan), source.max_record_bytes, files


def _file_recipe(file: File) -> Any:
    version: Any = None
    if isinstance(file, Folder):
        return file.path, file.subfolders, file.entries, None if file.is_remote else _times(file)
    if isinstance(file.version, LocalVersion):
        version = file.version.modified_ns
    elif isinstance(file.version, ObjectVersion):
        file.filesystem.find_tag(file.path, file.size, file.version)  # times are coarse
        version = file.filesystem.address.identity, file.version.tag or file.version.modified_ns
    return file.path, file.size, file.compression, file.keys, version


def _times(folder: Folder) -> Any:
    """The size and time of each of a folder's files, which its listing doesn't have."""
    found = np.zeros((folder.count, 2), np.int64)
    for number in range(folder.count):
        with suppress(FileNotFoundError):  # whoever reads the file reports this
            status = os.stat(folder.path_of(*folder.names([number])))
            found[number] = status.st_size, status.st_mtime_ns
    return found
