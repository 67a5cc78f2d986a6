"""fsspec's filesystems. Many have one connection or file position, and take a failure for absence.

So requests take turns unless the filesystem is known to be thread-safe, and nothing here calls
`exists`, `isdir` or `walk`, which swallow errors.
"""

import ftplib
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from http import HTTPStatus
from typing import Any

import cloudpickle

from ..versions import ObjectVersion
from .client import Client, Info, Listed, below, turn
from .retries import status_of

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
            return _info(filesystem.info(name))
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
            return {below(base, each["name"]): _info(each) for each in found if each}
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
            found = _info(filesystem.info(listed.name))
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


def options_of(value: Any) -> Any:
    """What a filesystem was made from, with the same of any that it wraps."""
    if isinstance(value, dict):
        return {name: options_of(option) for name, option in value.items()}
    if isinstance(value, list | tuple):
        return [options_of(option) for option in value]
    if hasattr(value, "storage_options"):
        return type(value).__name__, options_of([value.storage_args, value.storage_options])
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


def _info(found: dict[str, Any]) -> Info:
    version = ObjectVersion.of(found)
    if found["type"] == "directory":
        return Info("folder", None, version)
    return Info("file" if found["type"] == "file" else "other", found["size"], version)
