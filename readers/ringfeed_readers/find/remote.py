"""Finding files in stores: from a URI or a `filesystem=` to its store, listed in few requests.

Importing this module loads every cloud's client library, so local paths never do.
"""

import os
import re
from collections import Counter
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from pyarrow import fs

from ..errors import ReadError
from ..forks import cached_property
from ..io.disk_cache import DiskCache
from ..io.filesystems import (
    MakeFilesystem,
    client_for,
    filesystem_options,
    from_uri,
    is_fsspec,
    unwrapped,
)
from ..io.http import UrlClient
from ..io.spool import Spool
from ..io.stores import (
    ObjectInfo,
    ObjectStore,
    StoreAddress,
    described,
    identity_of,
    retrying,
    secrets_in_options,
    secrets_in_uri,
    unsigned,
)
from .listing import URI_SCHEME, Finder, Found, Takes, matched_data, split_pattern

_LOOKUPS = 8  # after this many names in one folder, the folder is listed
_WEB = ("http://", "https://")
_BUCKETS = ("s3://", "s3a://", "gs://", "gcs://")  # whose hosts have no port
_OPTIONS = re.compile(r"\?\w+=[^?]*\Z")  # the query that may end a store's URI


class _Uri:
    """A URI as `scheme + user@ + host + rest + query`, so that its secrets stay out of its path.

    >>> uri = _Uri("https://me:pw@host/a.csv?sig=1")
    >>> uri.label + uri.rest, uri.origin, uri.query
    ('https://host/a.csv', 'https://me:pw@host', '?sig=1')
    """

    def __init__(self, name: str) -> None:
        self.scheme = scheme = name.partition("://")[0] + "://"
        self.is_web = scheme.lower().removeprefix("fsspec+") in _WEB
        parts = _split_after_scheme(scheme, name.removeprefix(scheme))
        if parts is None:
            remedy = "In a password, write / as %2F and ? as %3F."
            raise ReadError(f"{scheme}…", "is not a valid URI", remedy=remedy)
        self.user, _, host = parts.netloc.rpartition("@")
        self.origin = f"{scheme}{self.user}@{host}" if self.user else scheme + host
        # The label has no secrets. A user with no password stays in it, as in Azure's container@.
        self.label = scheme + host if self.is_web or ":" in self.user else self.origin
        if self.is_web:
            self.rest, self.query = parts.path, parts.query and f"?{parts.query}"
        else:  # "#" is a letter like any other, and "?" may be a wildcard
            tail = name.removeprefix(scheme + parts.netloc)
            self.query = options[0] if (options := _OPTIONS.search(tail)) else ""
            self.rest = tail.removesuffix(self.query)


def _split_after_scheme(scheme: str, rest: str) -> SplitResult | None:
    """Split a URI, or return None if it is invalid. `urlsplit`'s error could show a password."""
    try:
        parts = urlsplit(f"//{rest}")
        if "@" in rest.removeprefix(parts.netloc):
            # A / in a password makes the password's start look like a port.
            has_port = parts.port is not None
            if parts.netloc.endswith(":") or (has_port and scheme.lower() in _BUCKETS):
                return None
    except ValueError:
        return None
    return parts


class Finders:
    """Makes a finder for each store that the paths of one `read` name."""

    def __init__(
        self, filesystem: Any, cache_dir: str | os.PathLike[str] | None, cache_bytes: int | None
    ) -> None:
        self._make: MakeFilesystem | None = None
        if callable(filesystem) and (isinstance(filesystem, type) or not is_fsspec(filesystem)):
            self._make, filesystem = filesystem, filesystem()
        if not isinstance(filesystem, fs.FileSystem | None) and not is_fsspec(filesystem):
            kind = type(filesystem).__name__
            raise TypeError(f"filesystem must be a pyarrow or fsspec filesystem, not {kind}.")
        self._filesystem = unwrapped(filesystem)
        self._cache_dir, self._cache_bytes = cache_dir, cache_bytes
        self._finders: dict[tuple[str, ...], Finder] = {}
        self._spool = Spool()

    def resolve(self, name: str) -> tuple[Finder | None, str]:
        """A name's finder, or None for a local path, and its path without password or query."""
        filesystem, uri = self._filesystem, _Uri(name) if URI_SCHEME.match(name) else None
        if isinstance(filesystem, fs.LocalFileSystem) and not (uri and uri.is_web):
            return None, name.removeprefix("file://")
        if uri and uri.is_web and not is_fsspec(filesystem) and "+" not in uri.scheme:
            return _UrlFinder(uri, self._spool, self._cache), uri.label + uri.rest
        if filesystem is not None:
            return self._in_filesystem(name, uri)
        assert uri
        if uri.scheme == "file://":
            return None, fs.FileSystem.from_uri(name)[1] if "%" in name else uri.rest or "/"
        if (uri.origin, uri.query) not in self._finders:
            self._finders[uri.origin, uri.query] = self._from_uri(uri)
        return self._finders[uri.origin, uri.query], (uri.label + uri.rest).rstrip("/")

    @cached_property
    def _cache(self) -> DiskCache | None:
        if self._cache_dir is None:
            return None
        return DiskCache.open(self._cache_dir, self._cache_bytes)

    def _in_filesystem(self, name: str, uri: _Uri | None) -> tuple[Finder, str]:
        filesystem, root, query = self._filesystem, "", ""
        if uri and uri.is_web:
            label, inner, root, query = uri.label, uri.rest, uri.origin, uri.query
        else:
            if uri:
                name = uri.label + name[len(uri.origin) :]
            if isinstance(filesystem, fs.FileSystem):
                label = uri.scheme if uri else ""
                inner = name[len(label) :].rstrip("/")
            else:
                inner, name = filesystem._strip_protocol(name), name.rstrip("/")
                label = name.removesuffix(inner) if name.endswith(inner) else ""
        if (label, root, query) not in self._finders:
            secrets = secrets_in_uri(uri.user, query) if uri else ()
            finder = self._finder(filesystem, self._make, label, root, query, secrets)
            self._finders[label, root, query] = finder
        return self._finders[label, root, query], label + inner

    def _from_uri(self, uri: _Uri) -> Finder:
        # pyarrow isn't given the path, as it would refuse braces, and decode Hive's escapes.
        options, query = ("", uri.query) if uri.is_web else (uri.query, "")
        probe, secrets = f"{uri.origin}/x{options}", secrets_in_uri(uri.user, uri.query)

        def connect() -> Any:
            try:
                return fs.FileSystem.from_uri(probe)
            except (ImportError, ValueError, NotImplementedError) as error:
                cause = f"can't be opened: {described(error, secrets)}"
                remedy = "Check the URI, or pass a pyarrow or fsspec filesystem=."
                raise ReadError(uri.label, cause, remedy=remedy) from None

        filesystem, inner = retrying(uri.label, None, connect, secrets)
        if filesystem.type_name == "s3" and "region=" not in options:  # or each worker would ask
            probe += f"{'&' if options else '?'}region={filesystem.region}"
        filesystem, root = unwrapped(filesystem), inner[:-1].rstrip("/")
        make = None if is_fsspec(filesystem) else partial(from_uri, probe)
        return self._finder(filesystem, make, uri.label, root, query, secrets)

    def _finder(
        self,
        filesystem: Any,
        make: MakeFilesystem | None,
        label: str,
        root: str,
        query: str,
        secrets: tuple[str, ...],
    ) -> Finder:
        options = filesystem_options(filesystem)
        secrets = (*secrets, *secrets_in_options(options))
        identity = identity_of(options, label, unsigned(query))
        connect = partial(client_for, filesystem, make)
        client = retrying(label or type(filesystem).__name__, None, connect, secrets)
        address = StoreAddress(identity, label, root, query, secrets)
        return StoreFinder(ObjectStore(client, address, self._cache))


class StoreFinder:
    """The `Finder` of a store. It remembers folders, so braces cost no request for each name."""

    is_thread_safe = False

    def __init__(self, store: ObjectStore) -> None:
        self._store = store
        self._lookups: Counter[str] = Counter()
        self._folders: dict[str, dict[str, ObjectInfo]] = {}
        self._listed: dict[tuple[str, bool], dict[str, ObjectInfo]] = {}

    def exists(self, path: str) -> bool:
        return self._info(path) is not None

    def folders_below(self, folder: str) -> list[str]:
        return [name for name, info in self._list(folder, True).items() if info.kind == "folder"]

    def match(self, pattern: str, takes: Takes) -> list[Found]:
        info = self._info(pattern)
        if info and info.kind == "file":
            return [self._found(pattern, info, None)]
        is_folder = info and info.kind == "folder"
        found = self._visit(pattern, pattern, takes) if is_folder else self._glob(pattern, takes)
        if not found:
            self._listed.clear()  # the caller may wait for the files, and ask again
        return found

    def _glob(self, pattern: str, takes: Takes) -> list[Found]:
        root, rest = split_pattern(pattern, self.exists)
        if not rest:
            return []
        parts, deep = rest.split("/"), "/" in rest or rest == "**"
        listed = self._list(root, deep)
        names = [name for name in listed if _matches(name.split("/"), parts)]
        chosen, found = set(matched_data(names, rest, takes)), []
        for name, info in listed.items():
            path, own = _join(root, name), name.split("/")
            reached = (n for n in range(1, len(own) + 1) if "/".join(own[:n]) in chosen)
            if info.kind == "file" and any(takes(own[n:]) for n in reached):
                found.append(self._found(path, info, root))
            elif name in chosen and info.kind == "folder" and not deep:
                found += self._visit(path, root, takes)
        return found

    def _visit(self, folder: str, root: str, takes: Takes) -> list[Found]:
        return [
            self._found(_join(folder, name), info, root)
            for name, info in self._list(folder, True).items()
            if info.kind == "file" and takes(name.split("/"))
        ]

    def _found(self, path: str, info: ObjectInfo, root: str | None) -> Found:
        if info.size is None:  # a page of links tells none
            info = self._look_up(path) or info
        if info.size is None:
            raise ReadError(path, "has no known size", remedy="Copy it, or read it from a pipe.")
        return Found(path, info.size, root, self._store, info.version)

    def _info(self, path: str) -> ObjectInfo | None:
        folder, _, name = path.rpartition("/")
        self._lookups[folder] += 1
        address = self._store.address
        if self._lookups[folder] == _LOOKUPS and len(folder) >= len(address.label or ""):
            with suppress(Exception):  # a folder may be readable and yet not listable
                self._folders[folder] = self._store.client.entries(address.name_of(folder), False)
        known = self._folders.get(folder, {}).get(name)
        return known if known and known.kind != "other" else self._look_up(path)

    def _look_up(self, path: str) -> ObjectInfo | None:
        name = self._store.address.name_of(path)
        return self._store.ask(path, lambda client: client.info(name))

    def _list(self, folder: str, deep: bool) -> dict[str, ObjectInfo]:
        if (folder, deep) not in self._listed:
            self._listed[folder, deep] = self._ask_for_list(folder, deep)
        return self._listed[folder, deep]

    def _ask_for_list(self, folder: str, deep: bool) -> dict[str, ObjectInfo]:
        """A folder's entries by relative path, sorted. Each request is retried alone."""
        name, at_once = self._store.address.name_of(folder), self._store.client.lists_deep
        listed = self._store.ask(folder, lambda client: client.entries(name, deep and at_once))
        listed.pop("", None)
        if deep and not at_once:
            for child in [child for child, info in listed.items() if info.kind == "folder"]:
                inside = self._ask_for_list(_join(folder, child), True)
                listed |= {f"{child}/{name}": info for name, info in inside.items()}
        return {name: listed[name] for name in sorted(listed, key=lambda name: name.split("/"))}


def _join(folder: str, name: str) -> str:
    return folder + name if folder in ("", "/") else f"{folder}/{name}"


def _matches(name: list[str], pattern: list[str]) -> bool:
    """Whether a path's parts match a glob's. Only a leading dot matches a hidden name.

    >>> _matches(["a", "b", "c.txt"], ["**", "*.txt"]), _matches(["a", "c.txt"], ["*.txt"])
    (True, False)
    """
    if not name or not pattern:
        return not name and not pattern
    shown = pattern[0].startswith(".") or not name[0].startswith(".")
    if pattern[0] == "**":
        both_end = len(name) == 1 and len(pattern) == 1
        deeper = shown and (both_end or _matches(name[1:], pattern))
        return deeper or _matches(name, pattern[1:])
    fits = name[0] == pattern[0] or fnmatchcase(name[0], pattern[0])
    return shown and fits and _matches(name[1:], pattern[1:])


class _UrlFinder:
    """The `Finder` for the URLs that braces make of `uri`.

    A web server can't be listed, so each URL is a store of one object.
    """

    is_thread_safe = True

    def __init__(self, uri: _Uri, spool: Spool, cache: DiskCache | None) -> None:
        self._uri, self._spool, self._cache = uri, spool, cache

    def exists(self, path: str) -> bool:
        """There are no folders, and a URL writes its own braces as %7B and %7D."""
        return False

    def folders_below(self, folder: str) -> list[str]:
        return []

    def match(self, pattern: str, takes: Takes) -> list[Found]:
        uri, path = self._uri, unquote(pattern)
        user = f"{quote(uri.user, safe='%:')}@" if uri.user else ""
        url = uri.scheme + user + pattern.removeprefix(uri.scheme) + uri.query
        identity = identity_of(path, unsigned(uri.query))
        password = uri.user if ":" in uri.user else f":{uri.user}"  # a name alone is a token
        address = StoreAddress(identity, None, secrets=secrets_in_uri(password, uri.query))
        store = ObjectStore(
            UrlClient(url, path, identity, self._spool, self._cache), address, self._cache
        )
        info = store.ask(path, lambda client: client.info(""))
        if info is not None:
            return [Found(path, info.size, None, store, info.version)]
        if "*" in pattern:
            remedy = "Name the files in a list, or with braces: part-{000..127}.parquet."
            raise ReadError(path, "is a pattern, but a web server can't be listed", remedy=remedy)
        return []
