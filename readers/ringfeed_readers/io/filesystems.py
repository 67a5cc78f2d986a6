"""pyarrow's filesystems: S3, Google Cloud Storage, Azure, HDFS, and any written for pyarrow."""

import ftplib
import os
import pickle
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

import cloudpickle
import pyarrow as pa
from pyarrow import fs

from .stores import Client, Info, Listed, below, status_of, turn
from .versions import ObjectVersion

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
        return None if found.type == fs.FileType.NotFound else _arrow_info(found)

    def entries(self, folder: str, deep: bool) -> dict[str, Info]:
        selector = fs.FileSelector(folder, allow_not_found=True, recursive=deep)
        with turn(self._is_thread_safe):
            found = self._filesystem.get_file_info(selector)
        return {below(folder, each.path): _arrow_info(each) for each in found}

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


def arrow_options_of(filesystem: Any) -> Any:
    """What a filesystem was made from, as far as it tells."""
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return filesystem.base_path, arrow_options_of(filesystem.base_fs)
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


def _arrow_info(found: fs.FileInfo) -> Info:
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


# fsspec's filesystems. Many have one connection or file position, and take a failure for absence.
#
# So requests take turns unless the filesystem is known to be thread-safe, and nothing here calls
# `exists`, `isdir` or `walk`, which swallow errors.

_FLAT = {"abfs", "az", "gcs", "gs", "hf", "s3", "s3a"}  # whose `find` is a listing of its own
_THREAD_SAFE = _FLAT | {"file", "http", "https", "memory"}
_CONNECTED = {"ftp", "sftp", "smb"}


class FsspecClient(Client):
    """Another process gets its filesystem from `make`, if given, and otherwise by pickling."""

    def __init__(self, filesystem: Any, make: Callable[[], Any] | None = None) -> None:
        self._filesystem, self._make = filesystem, make
        layers = _layers(filesystem)
        self._classes: list[Any] = [type(layer) for layer in layers]
        self._protocols = protocols_of(layers[-1])
        self._is_thread_safe = _is_thread_safe(layers[-1])
        self.lists_deep = bool(self._protocols & _FLAT)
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
            with turn(self._is_thread_safe):
                self._filesystem = cloudpickle.loads(self._recipe)()

    def info(self, name: str) -> Info | None:
        with suppress(FileNotFoundError), self._using() as filesystem:
            return _fsspec_info(filesystem.info(name))
        return None

    def entries(self, folder: str, deep: bool) -> dict[str, Info]:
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
            return {below(base, each["name"]): _fsspec_info(each) for each in found if each}
        return {}

    def read(self, listed: Listed, start: int, stop: int) -> Any:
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

    def check(self, listed: Listed) -> None:
        with self._using() as filesystem:
            filesystem.invalidate_cache(listed.name)
            if "ftp" in self._protocols:  # which answers from its listing of the folder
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
        with turn(self._is_thread_safe):
            try:
                yield self._connection() if self._own_connection else self._filesystem
            except Exception as error:
                failure = _behind(error) or error
                if self._own_connection and not isinstance(failure, FileNotFoundError):
                    self._disconnect()
                raise failure from None

    def _connection(self) -> Any:
        connections = _connections(os.getpid())
        if self._recipe not in connections:
            self._forget_instances()  # or fsspec would give us the user's
            connections[self._recipe] = cloudpickle.loads(self._recipe)()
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
    """By recipe. They are keyed by process, because a fork shares no connection."""
    return {}


def protocols_of(filesystem: Any) -> set[str]:
    protocol = getattr(filesystem, "protocol", ())
    return {protocol} if isinstance(protocol, str) else set(protocol)


def fsspec_options_of(value: Any) -> Any:
    """What a filesystem was made from, with the same of any that it wraps."""
    if isinstance(value, dict):
        return {name: fsspec_options_of(option) for name, option in value.items()}
    if isinstance(value, list | tuple):
        return [fsspec_options_of(option) for option in value]
    if hasattr(value, "storage_options"):
        return type(value).__name__, fsspec_options_of([value.storage_args, value.storage_options])
    return value


def _layers(filesystem: Any) -> list[Any]:
    """A filesystem, and those that it only puts a folder's name in front of."""
    layers = [filesystem]
    while "dir" in protocols_of(layers[-1]):
        layers.append(layers[-1].fs)
    return layers


def _is_thread_safe(filesystem: Any) -> bool:
    """An asynchronous one runs on one thread of its own, but fsspec's wrappers only claim to be."""
    if type(filesystem).__module__.startswith("fsspec."):
        wraps = "fs" in vars(filesystem) or "sync_fs" in vars(filesystem)
        return not wraps and bool(protocols_of(filesystem) & _THREAD_SAFE)
    return bool(protocols_of(filesystem) & _THREAD_SAFE or getattr(filesystem, "async_impl", False))


def _behind(error: Exception) -> Exception | None:
    """The failure that a filesystem has reported as a missing file, if it has."""
    cause = error.__cause__
    if not isinstance(error, FileNotFoundError) or not isinstance(cause, Exception):
        return None
    if isinstance(cause, FileNotFoundError):
        return _behind(cause)
    if (status := status_of(cause)) is not None:
        return None if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE) else cause
    is_of_network = type(cause).__module__.startswith(("aiohttp", "asyncio"))
    return cause if is_of_network or isinstance(cause, OSError | ftplib.error_temp) else None


def _confirm_empty(filesystem: Any, folder: str) -> None:
    """FTP's `ls` gives nothing for a folder that it failed to list, and then doesn't note it."""
    *wrappers, ftp = _layers(filesystem)
    for wrapper in wrappers:
        folder = wrapper._join(folder)
    if ftp._strip_protocol(folder) not in ftp.dircache:
        raise OSError("the folder could not be listed")


def _fsspec_info(found: dict[str, Any]) -> Info:
    version = ObjectVersion.of(found)
    if found["type"] == "directory":
        return Info("folder", None, version)
    return Info("file" if found["type"] == "file" else "other", found["size"], version)


# The Hugging Face Hub. A repository is read at the commit that its branch had when it was listed.
#
# A commit never changes, so reading takes no lookups, which the Hub rations.


class HubClient(FsspecClient):
    def __init__(self, filesystem: Any, make: Callable[[], Any] | None = None) -> None:
        super().__init__(filesystem, make)
        self._commits: dict[tuple[str, str, str], str] = {}

    def info(self, name: str) -> Info | None:
        try:
            return super().info(self._pinned(name))
        except FileNotFoundError:
            return None

    def entries(self, folder: str, deep: bool) -> dict[str, Info]:
        try:
            return super().entries(self._pinned(folder), deep)
        except FileNotFoundError:
            return {}

    def read(self, listed: Listed, start: int, stop: int) -> Any:
        return super().read(listed._replace(name=self._pinned(listed.name)), start, stop)

    def check(self, listed: Listed) -> None:
        with self._using() as filesystem:
            place = filesystem.resolve_path(listed.name)
        if not _is_in_repository(place):
            super().check(listed)

    def _pinned(self, name: str) -> str:
        from huggingface_hub import HfApi

        with self._using() as filesystem:
            place = filesystem.resolve_path(name)
        if not _is_in_repository(place):
            return name
        key = kind, repository, revision = place.repo_type, place.repo_id, place.revision
        if key not in self._commits:
            api = HfApi(endpoint=filesystem.endpoint, token=filesystem.token)
            commit = api.repo_info(repository, repo_type=kind, revision=revision).sha
            self._commits[key] = commit or revision
        prefix = "" if kind == "model" else f"{kind}s/"
        return f"{prefix}{repository}@{self._commits[key]}/{place.path_in_repo}".rstrip("/")


def _is_in_repository(place: Any) -> bool:
    """The Hub's buckets have no commits."""
    return hasattr(place, "revision")
