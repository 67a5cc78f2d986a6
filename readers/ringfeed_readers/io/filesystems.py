"""Clients for pyarrow's and fsspec's filesystems: S3, GCS, Azure, HDFS, SFTP, the Hub and more."""

import ftplib
import os
import pickle
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

import cloudpickle
import pyarrow as pa
from pyarrow import fs

from ..forks import OwnLocks, cached_property
from ..memory import BoundedCache
from .stores import Client, ListedObject, ObjectInfo, status_of
from .versions import ObjectVersion

MakeFilesystem = Callable[[], Any]

_HANDLES = 128  # how many of pyarrow's files a process keeps open, over all stores
_S3_URI_OPTIONS = ("region", "scheme", "endpoint_override", "tls_ca_file_path")
_S3_URI_SWITCHES = ("allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open")

# fsspec's protocols: those whose `find` is one listing, those that threads may share, and those
# that hold one connection.
_LISTS_DEEP = {"abfs", "az", "gcs", "gs", "hf", "s3", "s3a"}
_THREAD_SAFE = _LISTS_DEEP | {"file", "http", "https", "memory"}
_CONNECTED = {"ftp", "sftp", "smb"}

_locks = OwnLocks(threading.RLock)


def client_for(filesystem: Any, make: MakeFilesystem | None) -> Client:
    """The client for a filesystem. Other processes call `make`, if given, to get their own."""
    if not is_fsspec(filesystem):
        return _ArrowClient(filesystem, make)
    if "hf" in _protocols_of(filesystem) and hasattr(filesystem, "resolve_path"):
        return _HubClient(filesystem, make)
    return _FsspecClient(filesystem, make)


def filesystem_options(filesystem: Any) -> Any:
    """The options that a filesystem was made with, which hold its identity and its secrets."""
    if is_fsspec(filesystem):
        return _fsspec_options(filesystem)
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return filesystem.base_path, filesystem_options(filesystem.base_fs)
    with suppress(TypeError):  # it can't be pickled
        return filesystem.type_name, filesystem.__reduce__()[1]
    return filesystem.type_name, id(filesystem)


def _fsspec_options(value: Any) -> Any:
    """The options that an fsspec filesystem was made with, and those of any that it wraps."""
    if isinstance(value, dict):
        return {name: _fsspec_options(option) for name, option in value.items()}
    if isinstance(value, list | tuple):
        return [_fsspec_options(option) for option in value]
    if hasattr(value, "storage_options"):
        return type(value).__name__, _fsspec_options([value.storage_args, value.storage_options])
    return value


def is_fsspec(filesystem: Any) -> bool:
    return hasattr(filesystem, "cat_file")


def unwrapped(filesystem: Any) -> Any:
    """Take off pyarrow's wrapper of fsspec, which reads too much and takes failures for absence."""
    if isinstance(filesystem, fs.PyFileSystem) and isinstance(filesystem.handler, fs.FSSpecHandler):
        return filesystem.handler.fs
    return filesystem


def from_uri(uri: str) -> Any:
    return fs.FileSystem.from_uri(uri)[0]


class _ArrowClient(Client):
    """Speaks through a pyarrow filesystem.

    Another process gets its filesystem by calling `make`, if given, as pickling drops some options.
    """

    lists_deep = True

    def __init__(self, filesystem: Any, make: MakeFilesystem | None) -> None:
        self._filesystem, self._make = filesystem, make
        while isinstance(filesystem, fs.SubTreeFileSystem):
            filesystem = filesystem.base_fs
        self._is_thread_safe = not isinstance(filesystem, fs.PyFileSystem)

    def __reduce__(self) -> tuple[Any, ...]:
        if make := self._make or _maker_of_unverified(self._filesystem):
            return (lambda: _ArrowClient(make(), make)), ()
        return _ArrowClient, (self._filesystem, None)

    def info(self, name: str) -> ObjectInfo | None:
        with _turn(self._is_thread_safe):
            found = self._filesystem.get_file_info(name)
        return None if found.type == fs.FileType.NotFound else _arrow_info(found)

    def entries(self, folder: str, deep: bool) -> dict[str, ObjectInfo]:
        selector = fs.FileSelector(folder, allow_not_found=True, recursive=deep)
        with _turn(self._is_thread_safe):
            found = self._filesystem.get_file_info(selector)
        return {_below(folder, each.path): _arrow_info(each) for each in found}

    def read(self, listed: ListedObject, start: int, stop: int) -> Any:
        """A handle that fails or reads short is dropped, so the next attempt opens another."""
        data = b""
        try:
            with _turn(self._is_thread_safe):
                data = self._handle(listed).read_at(stop - start, start)
        finally:
            if len(data) != stop - start:
                _handles(os.getpid()).pop(self._key(listed))
        return data

    def check(self, listed: ListedObject) -> None:
        if listed.version.tag is not None:  # pyarrow tells the tag only of an open file
            with _turn(self._is_thread_safe):
                self._open(listed).close()
            return
        found = self.info(listed.name)
        if found is None or found.kind != "file":
            raise FileNotFoundError(listed.path)
        listed.compare(found.size, found.version)

    def find_tag(self, listed: ListedObject) -> None:
        with _turn(self._is_thread_safe):
            self._compare(listed, self._handle(listed))

    def _key(self, listed: ListedObject) -> Hashable:
        return self, listed.name, listed.size, listed.version.modified_ns

    def _handle(self, listed: ListedObject) -> pa.NativeFile:
        handles, key = _handles(os.getpid()), self._key(listed)
        if (handle := handles.get(key)) is None:
            handle = self._open(listed)
            handles.put(key, handle)
        return handle

    def _open(self, listed: ListedObject) -> pa.NativeFile:
        handle = self._filesystem.open_input_file(listed.name)
        self._compare(listed, handle)
        return handle

    def _compare(self, listed: ListedObject, handle: pa.NativeFile) -> None:
        listed.compare(handle.size(), ObjectVersion.of(handle.metadata()))


@cache
def _handles(pid: int) -> BoundedCache[pa.NativeFile]:
    """The files that pyarrow has open, as opening costs a request. A fork must not use them.

    A file that is evicted closes once no request is using it.
    """
    return BoundedCache(_HANDLES)


def _arrow_info(found: fs.FileInfo) -> ObjectInfo:
    version = ObjectVersion(found.mtime_ns)
    if found.type == fs.FileType.Directory:
        return ObjectInfo("folder", None, version)
    return ObjectInfo("file" if found.is_file else "other", found.size, version)


def _maker_of_unverified(filesystem: Any) -> MakeFilesystem | None:
    """A function that remakes an S3 filesystem with `tls_verify_certificates=false`, or None.

    Pickling drops that option, and only a URI can set it. Nothing reads it back, but `equals`
    compares it.
    """
    if isinstance(filesystem, fs.SubTreeFileSystem):
        base_path, make_base = filesystem.base_path, _maker_of_unverified(filesystem.base_fs)
        return (lambda: fs.SubTreeFileSystem(base_path, make_base())) if make_base else None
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


class _FsspecClient(Client):
    """Speaks through an fsspec filesystem.

    Many of them have one connection or file position, and take a failure for absence. So requests
    take turns unless the filesystem is known to be thread-safe, and nothing here calls `exists`,
    `isdir` or `walk`, which swallow errors.

    Another process gets its filesystem by calling `make`, if given, and otherwise by unpickling.
    """

    def __init__(self, filesystem: Any, make: MakeFilesystem | None) -> None:
        self._filesystem, self._make = filesystem, make
        layers = _layers(filesystem)
        self._classes: list[Any] = [type(layer) for layer in layers]
        self._protocols = _protocols_of(layers[-1])
        self._is_thread_safe = _is_thread_safe(layers[-1])
        self.lists_deep = bool(self._protocols & _LISTS_DEEP)
        self._own_connection = False
        if self._protocols & _CONNECTED:  # the user may go on using theirs while we read ahead
            with suppress(TypeError, pickle.PicklingError):  # it can't be pickled
                self._own_connection = bool(self._recipe)
        with self._using() as own:
            own.invalidate_cache()  # a listing that it remembers may be of older versions

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recipe": self._recipe, "_filesystem": None, "_make": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self._own_connection:
            with _turn(self._is_thread_safe):
                self._filesystem = unwrapped(cloudpickle.loads(self._recipe)())

    def info(self, name: str) -> ObjectInfo | None:
        with suppress(FileNotFoundError), self._using() as filesystem:
            return _fsspec_info(filesystem.info(name))
        return None

    def entries(self, folder: str, deep: bool) -> dict[str, ObjectInfo]:
        if not folder and "sftp" in self._protocols:
            folder = "."  # or its entries would have no names
        with suppress(FileNotFoundError), self._using() as filesystem:
            if deep:
                found = filesystem.find(folder, withdirs=True, detail=True).values()
            else:
                found = filesystem.ls(folder, detail=True)
                if not found and "ftp" in self._protocols:
                    _confirm_empty(filesystem, folder)
            base = filesystem._strip_protocol(folder)
            return {_below(base, each["name"]): _fsspec_info(each) for each in found if each}
        return {}

    def read(self, listed: ListedObject, start: int, stop: int) -> Any:
        from fsspec import AbstractFileSystem
        from fsspec.caching import BaseCache
        from fsspec.spec import AbstractBufferedFile

        with self._using() as filesystem:
            if getattr(self._classes[-1], "cat_file", None) is not AbstractFileSystem.cat_file:
                return filesystem.cat_file(listed.name, start=start, end=stop)
            with filesystem.open(listed.name, "rb") as file:
                if isinstance(file, AbstractBufferedFile):  # it would read megabytes ahead
                    file.cache = BaseCache(file.blocksize, file.cache.fetcher, file.size)
                file.seek(start)
                return file.read(stop - start)

    def check(self, listed: ListedObject) -> None:
        with self._using() as filesystem:
            filesystem.invalidate_cache(listed.name)
            if "ftp" in self._protocols:  # FTP answers from its listing of the folder
                _layers(filesystem)[-1].invalidate_cache()
            found = _fsspec_info(filesystem.info(listed.name))
        listed.compare(found.size, found.version)

    @cached_property
    def _recipe(self) -> bytes:
        """A pickled function that gives the filesystem."""
        make = self._make or partial(cloudpickle.loads, cloudpickle.dumps(self._filesystem))
        return bytes(cloudpickle.dumps(make))

    @contextmanager
    def _using(self) -> Iterator[Any]:
        """Give the filesystem for one request, and raise the true cause of any failure."""
        with _turn(self._is_thread_safe):
            try:
                yield self._connection() if self._own_connection else self._filesystem
            except Exception as error:
                failure = _hidden_failure(error) or error
                if self._own_connection and not isinstance(failure, FileNotFoundError):
                    self._disconnect()
                raise failure from None

    def _connection(self) -> Any:
        connections = _connections(os.getpid())
        if self._recipe not in connections:
            self._forget_instances()  # or fsspec would give us the user's
            connections[self._recipe] = unwrapped(cloudpickle.loads(self._recipe)())
            self._forget_instances()  # or it would give the user ours
        return connections[self._recipe]

    def _disconnect(self) -> None:
        """A connection that has failed may be in any state, so the next attempt makes another."""
        broken = _connections(os.getpid()).pop(self._recipe, None)
        if broken is not None and "sftp" in self._protocols:
            _layers(broken)[-1].client.close()  # its thread would keep it open

    def _forget_instances(self) -> None:
        for kind in self._classes:
            kind.clear_instance_cache()


@cache
def _connections(pid: int) -> dict[bytes, Any]:
    """A process's own filesystems, by their recipes. A fork must not use its parent's."""
    return {}


def _fsspec_info(found: dict[str, Any]) -> ObjectInfo:
    version = ObjectVersion.of(found)
    if found["type"] == "directory":
        return ObjectInfo("folder", None, version)
    return ObjectInfo("file" if found["type"] == "file" else "other", found["size"], version)


def _protocols_of(filesystem: Any) -> set[str]:
    protocol = getattr(filesystem, "protocol", ())
    return {protocol} if isinstance(protocol, str) else set(protocol)


def _layers(filesystem: Any) -> list[Any]:
    """A filesystem, and each that it wraps only to put a folder in front of its names."""
    layers = [filesystem]
    while "dir" in _protocols_of(layers[-1]):
        layers.append(layers[-1].fs)
    return layers


def _is_thread_safe(filesystem: Any) -> bool:
    """An asynchronous filesystem is thread-safe, but fsspec's wrappers only claim to be one."""
    is_known = bool(_protocols_of(filesystem) & _THREAD_SAFE)
    if type(filesystem).__module__.startswith("fsspec."):
        return is_known and "fs" not in vars(filesystem) and "sync_fs" not in vars(filesystem)
    return is_known or getattr(filesystem, "async_impl", False)


def _hidden_failure(error: Exception) -> Exception | None:
    """The failure behind a `FileNotFoundError`, if the file isn't really missing."""
    cause = error.__cause__
    if not isinstance(error, FileNotFoundError) or not isinstance(cause, Exception):
        return None
    if isinstance(cause, FileNotFoundError):
        return _hidden_failure(cause)
    if (status := status_of(cause)) is not None:
        return None if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE) else cause
    is_of_network = type(cause).__module__.startswith(("aiohttp", "asyncio"))
    return cause if is_of_network or isinstance(cause, OSError | ftplib.error_temp) else None


def _confirm_empty(filesystem: Any, folder: str) -> None:
    """Raise if FTP's empty listing was really a failure, which only its cache shows."""
    *wrappers, ftp = _layers(filesystem)
    for wrapper in wrappers:
        folder = wrapper._join(folder)
    if ftp._strip_protocol(folder) not in ftp.dircache:
        raise OSError("the folder could not be listed")


class _HubClient(_FsspecClient):
    """Reads the Hugging Face Hub at the commit that a branch had when it was first listed.

    A commit never changes, so reading takes no lookups, which the Hub rations.
    """

    def __init__(self, filesystem: Any, make: MakeFilesystem | None) -> None:
        super().__init__(filesystem, make)
        self._commits: dict[tuple[str, str, str], str] = {}

    def info(self, name: str) -> ObjectInfo | None:
        with suppress(FileNotFoundError):
            return super().info(self._pinned(name))
        return None

    def entries(self, folder: str, deep: bool) -> dict[str, ObjectInfo]:
        with suppress(FileNotFoundError):
            return super().entries(self._pinned(folder), deep)
        return {}

    def read(self, listed: ListedObject, start: int, stop: int) -> Any:
        return super().read(listed._replace(name=self._pinned(listed.name)), start, stop)

    def check(self, listed: ListedObject) -> None:
        with self._using() as filesystem:
            place = filesystem.resolve_path(listed.name)
        if not hasattr(place, "revision"):  # it is in a bucket, which has no commits
            super().check(listed)

    def _pinned(self, name: str) -> str:
        """The name with its commit in place of its branch or tag."""
        from huggingface_hub import HfApi

        with self._using() as filesystem:
            place = filesystem.resolve_path(name)
        if not hasattr(place, "revision"):  # it is in a bucket
            return name
        key = kind, repository, revision = place.repo_type, place.repo_id, place.revision
        if key not in self._commits:
            api = HfApi(endpoint=filesystem.endpoint, token=filesystem.token)
            commit = api.repo_info(repository, repo_type=kind, revision=revision).sha
            self._commits[key] = commit or revision
        prefix = "" if kind == "model" else f"{kind}s/"
        return f"{prefix}{repository}@{self._commits[key]}/{place.path_in_repo}".rstrip("/")


def _turn(is_thread_safe: bool) -> AbstractContextManager[Any]:
    """The lock to hold during a request, which is none for a thread-safe filesystem.

    All filesystems that aren't thread-safe share one lock, as two may wrap the same connection.
    """
    return nullcontext() if is_thread_safe else _locks.lock()


def _below(folder: str, name: str) -> str:
    """A listed name, relative to its folder.

    >>> _below("/data/", "data/a/b.txt"), _below("", "/a"), _below("data", "data/")
    ('a/b.txt', 'a', '')
    """
    return name.strip("/")[len(folder.strip("/")) :].lstrip("/")
