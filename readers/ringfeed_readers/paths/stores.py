"""From a URI, or a path in a given filesystem, to the store that has it."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from pyarrow import fs

from ..errors import ReadError
from ..files.caching.folder import CacheFolder
from ..files.remote import Address, Store
from ..files.stores import arrow_client, fsspec_client
from ..files.stores.client import Client
from ..files.stores.hub_client import HubClient
from ..files.stores.retries import described, retrying
from ..files.stores.secrets import identity_of, secrets_in_options, secrets_in_uri, unsigned
from ..files.stores.web.spool import Spool
from .listing import Listing
from .names import Finder
from .uris import Uri

_Make = Callable[[], Any]


class Stores:
    """Gives each name its store, and its path as messages show it: with no password or query."""

    def __init__(
        self, filesystem: Any, cache_dir: str | os.PathLike[str] | None, cache_bytes: int | None
    ) -> None:
        self._make: _Make | None = None
        if callable(filesystem) and (isinstance(filesystem, type) or not _is_fsspec(filesystem)):
            self._make, filesystem = filesystem, filesystem()
        if not isinstance(filesystem, fs.FileSystem | None) and not _is_fsspec(filesystem):
            kind = type(filesystem).__name__
            raise TypeError(f"filesystem must be a pyarrow or fsspec filesystem, not {kind}.")
        self._filesystem = _unwrapped(filesystem)
        self._cache_dir, self._cache_bytes = cache_dir, cache_bytes
        self._listings: dict[tuple[str, ...], Listing] = {}
        self._spool = Spool()

    def resolve(self, name: str) -> tuple[Finder | None, str]:
        """No finder means that the path is a local one."""
        filesystem, uri = self._filesystem, Uri.parse(name)
        if isinstance(filesystem, fs.LocalFileSystem) and not (uri and uri.is_web):
            return None, name.removeprefix("file://")
        if uri and uri.is_web and not _is_fsspec(filesystem) and "+" not in uri.scheme:
            from .urls import Urls

            return Urls(uri, self._spool, self._cache), uri.label + uri.rest
        if filesystem is not None:
            return self._in_filesystem(name, uri)
        assert uri
        if uri.scheme == "file://":
            return None, fs.FileSystem.from_uri(name)[1] if "%" in name else uri.rest or "/"
        if (uri.origin, uri.query) not in self._listings:
            self._listings[uri.origin, uri.query] = self._from_uri(uri)
        return self._listings[uri.origin, uri.query], (uri.label + uri.rest).rstrip("/")

    @cached_property
    def _cache(self) -> CacheFolder | None:
        if self._cache_dir is None:
            return None
        return CacheFolder.open(self._cache_dir, self._cache_bytes)

    def _in_filesystem(self, name: str, uri: Uri | None) -> tuple[Listing, str]:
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
        if (label, root, query) not in self._listings:
            secrets = secrets_in_uri(uri.user, query) if uri else ()
            listing = self._listing(filesystem, self._make, label, root, query, secrets)
            self._listings[label, root, query] = listing
        return self._listings[label, root, query], label + inner

    def _from_uri(self, uri: Uri) -> Listing:
        # The path stays out of it: pyarrow would refuse braces, and decode what Hive has escaped.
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
        filesystem, root = _unwrapped(filesystem), inner[:-1].rstrip("/")
        make = None if _is_fsspec(filesystem) else partial(arrow_client.from_uri, probe)
        return self._listing(filesystem, make, uri.label, root, query, secrets)

    def _listing(
        self,
        filesystem: Any,
        make: _Make | None,
        label: str,
        root: str,
        query: str,
        secrets: tuple[str, ...],
    ) -> Listing:
        module = fsspec_client if _is_fsspec(filesystem) else arrow_client
        options = module.options_of(filesystem)
        secrets = (*secrets, *secrets_in_options(options))
        identity = identity_of(options, label, unsigned(query))
        connect = partial(_client_for, filesystem, make)
        client = retrying(label or type(filesystem).__name__, None, connect, secrets)
        return Listing(Store(client, Address(identity, label, root, query, secrets), self._cache))


def _client_for(filesystem: Any, make: _Make | None) -> Client:
    if not _is_fsspec(filesystem):
        return arrow_client.ArrowClient(filesystem, make)
    make = make and partial(_made_unwrapped, make)
    if "hf" in fsspec_client.protocols_of(filesystem) and hasattr(filesystem, "resolve_path"):
        return HubClient(filesystem, make)
    return fsspec_client.FsspecClient(filesystem, make)


def _is_fsspec(filesystem: Any) -> bool:
    return hasattr(filesystem, "cat_file")


def _unwrapped(filesystem: Any) -> Any:
    """pyarrow's wrapper of an fsspec filesystem reads too much, and takes failures for absence."""
    if isinstance(filesystem, fs.PyFileSystem) and isinstance(filesystem.handler, fs.FSSpecHandler):
        return filesystem.handler.fs
    return filesystem


def _made_unwrapped(make: _Make) -> Any:
    return _unwrapped(make())
