"""From URIs, or paths in a given filesystem, to the files there, in few requests."""

import re
from collections import Counter
from fnmatch import fnmatchcase
from typing import Any

import pyarrow as pa
from pyarrow import fs

from ..errors import ReadError
from ..files.remote import Store, retrying
from ..files.versions import ObjectVersion
from .names import WILDCARD, Found, is_data, matched_data

_URI = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]*://)(?P<authority>[^/?]*)/?(?P<rest>.*?)(?P<query>\?\w+=[^?]*)?"
)
_LOOKUPS = 8  # after this many names in one folder, the folder is listed


class Stores:
    """Gives each name its store, and its path as messages show it: with no password or query."""

    def __init__(self, filesystem: Any) -> None:
        if isinstance(filesystem, fs.PyFileSystem) and isinstance(
            filesystem.handler, fs.FSSpecHandler
        ):
            filesystem = filesystem.handler.fs  # whose ranged reads can run side by side
        if not isinstance(filesystem, fs.FileSystem | None) and not hasattr(filesystem, "cat_file"):
            kind = type(filesystem).__name__
            raise TypeError(f"filesystem must be a pyarrow or fsspec filesystem, not {kind}.")
        self._filesystem = filesystem
        self._listings: dict[str, Listing] = {}

    def resolve(self, name: str) -> tuple["Listing | None", str]:
        """No listing means that the path is a local one."""
        filesystem, uri = self._filesystem, _URI.fullmatch(name)
        if uri and uri["scheme"] == "file://" and filesystem is None:
            return None, fs.FileSystem.from_uri(name)[1] if "%" in name else f"/{uri['rest']}"
        if isinstance(filesystem, fs.LocalFileSystem):
            return None, name.removeprefix("file://")
        if filesystem is None:
            assert uri
            return self._from_uri(uri)
        if isinstance(filesystem, fs.FileSystem):
            label = uri["scheme"] if uri else ""
            inner = name[len(label) :].rstrip("/")
        else:
            inner = filesystem._strip_protocol(name)
            label = name.rstrip("/").removesuffix(inner) if name.rstrip("/").endswith(inner) else ""
        if label not in self._listings:
            self._listings[label] = Listing(Store(filesystem, label))
        return self._listings[label], label + inner

    def _from_uri(self, uri: re.Match[str]) -> tuple["Listing", str]:
        label = uri["scheme"] + re.sub(r"^[^@]*:[^@]*@", "", uri["authority"])
        # The path stays out of it: pyarrow would refuse braces, and decode what Hive has escaped.
        probe = f"{uri['scheme']}{uri['authority']}/x{uri['query'] or ''}"
        if probe not in self._listings:
            try:
                filesystem, inner = fs.FileSystem.from_uri(probe)
            except (OSError, ImportError, pa.ArrowException) as error:
                cause = f"can't be opened: {str(error).replace(probe, label)}"
                remedy = "Check the URI, or pass a pyarrow or fsspec filesystem=."
                raise ReadError(label, cause, remedy=remedy) from None
            self._listings[probe] = Listing(Store(filesystem, label, inner[:-1].rstrip("/")))
        return self._listings[probe], f"{label}/{uri['rest']}".rstrip("/")


class _Handler(fs.FSSpecHandler):  # type: ignore[misc]
    """Keeps what an fsspec filesystem says of each file's version, which pyarrow would drop."""

    def __init__(self, filesystem: Any, versions: dict[str, ObjectVersion]) -> None:
        super().__init__(filesystem)
        self._versions = versions

    def _create_file_info(self, path: str, info: dict[str, Any]) -> fs.FileInfo:
        self._versions[path] = ObjectVersion.of(info)
        return super()._create_file_info(path, info)


class Listing:
    """What a store holds. It remembers folders, so that braces cost no request for each name."""

    def __init__(self, store: Store) -> None:
        self.store = store
        own = store.filesystem
        self._versions: dict[str, ObjectVersion] = {}
        if not isinstance(own, fs.FileSystem):
            own.invalidate_cache()  # a listing that it remembers may be of older versions
            own = fs.PyFileSystem(_Handler(own, self._versions))
        self._fs = own
        self._lookups: Counter[str] = Counter()
        self._folders: dict[str, dict[str, fs.FileInfo]] = {}

    def exists(self, path: str) -> bool:
        return bool(self._info(path).type != fs.FileType.NotFound)

    def match(self, pattern: str) -> list[Found]:
        """The files that a path or a glob names, as for local ones."""
        info = self._info(pattern)
        if info.is_file:
            return [self._found(pattern, info, None)]
        if info.type == fs.FileType.Directory:
            return self._visit(pattern, pattern)
        wildcard = WILDCARD.search(pattern)
        if not wildcard:
            return []
        root = pattern[: wildcard.start()].rpartition("/")[0]
        rest = pattern[len(root) :].lstrip("/")
        parts, deep = rest.split("/"), "/" in rest or rest == "**"
        listed = self._list(root, deep)
        names = matched_data([name for name in listed if _matches(name.split("/"), parts)], rest)
        chosen, found = set(names), []
        for name, info in listed.items():
            path, own = _join(root, name), name.split("/")
            reached = (n for n in range(1, len(own) + 1) if "/".join(own[:n]) in chosen)
            if info.is_file and any(is_data(own[n:]) for n in reached):
                found.append(self._found(path, info, root))
            elif name in chosen and not deep:
                found += self._visit(path, root)
        return found

    def _visit(self, folder: str, root: str) -> list[Found]:
        return [
            self._found(_join(folder, name), info, root)
            for name, info in self._list(folder, True).items()
            if info.is_file and is_data(name.split("/"))
        ]

    def _found(self, path: str, info: fs.FileInfo, root: str | None) -> Found:
        if info.size is None:
            raise ReadError(path, "has no known size", remedy="Copy it, or read it from a pipe.")
        version = self._versions.get(info.path) or ObjectVersion(info.mtime_ns)
        return Found(path, info.size, root, self.store, version)

    def _info(self, path: str) -> fs.FileInfo:
        folder, _, name = path.rpartition("/")
        self._lookups[folder] += 1
        if self._lookups[folder] == _LOOKUPS and len(folder) >= len(self.store.label):
            self._folders[folder] = self._list(folder, False, patient=False)
        known = self._folders.get(folder, {}).get(name)
        return known or retrying(path, None, lambda: self._fs.get_file_info(self.store.inner(path)))

    def _list(self, folder: str, deep: bool, *, patient: bool = True) -> dict[str, fs.FileInfo]:
        """A folder's entries by relative path, sorted. It may be readable and yet not listable."""
        inner = self.store.inner(folder)
        selector = fs.FileSelector(inner, allow_not_found=True, recursive=deep)
        if patient:
            infos = retrying(folder, None, lambda: self._fs.get_file_info(selector))
        else:
            try:
                infos = self._fs.get_file_info(selector)
            except Exception:
                return {}
        skip = len(inner.strip("/"))
        named = {info.path.strip("/")[skip:].lstrip("/"): info for info in infos}
        return {name: named[name] for name in sorted(named, key=lambda n: n.split("/")) if name}


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _matches(name: list[str], pattern: list[str]) -> bool:
    """As `glob` would, where only a pattern that starts with a dot matches a hidden name.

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
    return shown and fnmatchcase(name[0], pattern[0]) and _matches(name[1:], pattern[1:])
