"""pyarrow's filesystems: S3, Google Cloud Storage, Azure, HDFS, and any written for pyarrow."""

import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from typing import Any
from urllib.parse import quote, urlencode

import pyarrow as pa
from pyarrow import fs

from ..versions import ObjectVersion
from .client import Client, Info, Listed, below, turn

HANDLES = 128  # that a process keeps open, over all stores

_S3_URI_OPTIONS = ("region", "scheme", "endpoint_override", "tls_ca_file_path")
_S3_URI_SWITCHES = ("allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open")


class ArrowClient(Client):
    """Another process gets its filesystem from `make`, if given, as pickling drops some options."""

    lists_deep = True

    def __init__(self, filesystem: Any, make: Callable[[], Any] | None = None) -> None:
        self._filesystem, self._make = filesystem, make
        self._is_thread_safe = not isinstance(_innermost(filesystem), fs.PyFileSystem)

    def __reduce__(self) -> tuple[Any, ...]:
        if make := self._make or _maker_of_unverified(self._filesystem):
            return _made, (make,)
        return ArrowClient, (self._filesystem,)

    def info(self, name: str) -> Info | None:
        with turn(self._is_thread_safe):
            found = self._filesystem.get_file_info(name)
        return None if found.type == fs.FileType.NotFound else _info(found)

    def entries(self, folder: str, deep: bool) -> dict[str, Info]:
        selector = fs.FileSelector(folder, allow_not_found=True, recursive=deep)
        with turn(self._is_thread_safe):
            found = self._filesystem.get_file_info(selector)
        return {below(folder, each.path): _info(each) for each in found}

    def read(self, listed: Listed, start: int, stop: int) -> Any:
        with turn(self._is_thread_safe):
            try:
                data = self._handle(listed).read_at(stop - start, start)
                if len(data) != stop - start:
                    _handles(os.getpid()).drop(self._key(listed))
            except Exception:
                _handles(os.getpid()).drop(self._key(listed))
                raise
        return data

    def check(self, listed: Listed) -> None:
        if listed.version.tag is not None:  # which pyarrow tells only of an open file
            with turn(self._is_thread_safe):
                self._open(listed).close()
            return
        found = self.info(listed.name)
        if found is None or found.kind != "file":
            raise FileNotFoundError(listed.path)
        listed.compare(found.size, found.version)

    def find_tag(self, listed: Listed) -> None:
        with turn(self._is_thread_safe):
            self._compare(listed, self._handle(listed))

    def _key(self, listed: Listed) -> Hashable:
        return self, listed.name, listed.size, listed.version.modified_ns

    def _handle(self, listed: Listed) -> pa.NativeFile:
        return _handles(os.getpid()).get(self._key(listed), partial(self._open, listed))

    def _open(self, listed: Listed) -> pa.NativeFile:
        handle = self._filesystem.open_input_file(listed.name)
        self._compare(listed, handle)
        return handle

    def _compare(self, listed: Listed, handle: pa.NativeFile) -> None:
        listed.compare(handle.size(), ObjectVersion.of(handle.metadata()))


def options_of(filesystem: Any) -> Any:
    """What a filesystem was made from, as far as it tells."""
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return filesystem.base_path, options_of(filesystem.base_fs)
    with suppress(TypeError):  # it can't be pickled
        return filesystem.type_name, filesystem.__reduce__()[1]
    return filesystem.type_name, id(filesystem)


def from_uri(uri: str) -> Any:
    return fs.FileSystem.from_uri(uri)[0]


def _made(make: Callable[[], Any]) -> ArrowClient:
    return ArrowClient(make(), make)


def _innermost(filesystem: Any) -> Any:
    while isinstance(filesystem, fs.SubTreeFileSystem):
        filesystem = filesystem.base_fs
    return filesystem


def _maker_of_unverified(filesystem: Any) -> Callable[[], Any] | None:
    """For an S3 filesystem with `tls_verify_certificates=false`, which only a URI can set.

    Nothing reads that option back, but `equals` compares it.
    """
    if isinstance(filesystem, fs.SubTreeFileSystem):
        make = _maker_of_unverified(filesystem.base_fs)
        return make and partial(_subtree, filesystem.base_path, make)
    if type(filesystem) is not fs.S3FileSystem:
        return None
    rebuild, (options,) = filesystem.__reduce__()
    if options["scheme"] != "https" or filesystem.equals(rebuild(options)):
        return None
    query = {name: options[name] for name in _S3_URI_OPTIONS if options.get(name)}
    query |= {name: "true" for name in _S3_URI_SWITCHES if options.get(name)}
    query["tls_verify_certificates"] = "false"
    user = ""
    if options["access_key"]:
        user = f"{quote(options['access_key'], '')}:{quote(options['secret_key'], '')}@"
    make = partial(from_uri, f"s3://{user}bucket?{urlencode(query, quote_via=quote)}")
    return make if filesystem.equals(make()) else None


def _subtree(base_path: str, make: Callable[[], Any]) -> Any:
    return fs.SubTreeFileSystem(base_path, make())


def _info(found: fs.FileInfo) -> Info:
    version = ObjectVersion(found.mtime_ns)
    if found.type == fs.FileType.Directory:
        return Info("folder", None, version)
    return Info("file" if found.is_file else "other", found.size, version)


class _Handles:
    """pyarrow's open files. Opening costs a request, so the latest are kept while they work."""

    def __init__(self) -> None:
        self._open: dict[Hashable, pa.NativeFile] = {}  # least recently used first
        self._lock = threading.Lock()

    def get(self, key: Hashable, open_file: Callable[[], pa.NativeFile]) -> pa.NativeFile:
        handle = self._open.get(key)
        if handle is None:
            handle = open_file()
        with self._lock:
            self._open.pop(key, None)
            self._open[key] = handle
            if len(self._open) > HANDLES:
                del self._open[next(iter(self._open))]  # it closes once no request is using it
        return handle

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._open.pop(key, None)


@cache
def _handles(pid: int) -> _Handles:
    """Keyed by process, because a fork shares no connection."""
    return _Handles()
