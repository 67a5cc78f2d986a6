"""From a path or a pattern in a store to the files there, in few requests."""

from collections import Counter
from contextlib import suppress
from fnmatch import fnmatchcase

from ..errors import ReadError
from ..files.remote import Store
from ..files.stores.client import Info
from .names import Found, Takes, is_data, matched_data, split_pattern

_LOOKUPS = 8  # after this many names in one folder, the folder is listed


class Listing:
    """A `Finder` that remembers folders, so that braces cost no request for each name."""

    is_thread_safe = False

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lookups: Counter[str] = Counter()
        self._folders: dict[str, dict[str, Info]] = {}
        self._listed: dict[tuple[str, bool], dict[str, Info]] = {}

    def exists(self, path: str) -> bool:
        return self._info(path) is not None

    def subfolders(self, folder: str) -> list[str]:
        listed = self._list(folder, True).items()
        return [name for name, info in listed if info.kind == "folder" and "/" not in name]

    def match(self, pattern: str, takes: Takes = is_data) -> list[Found]:
        """The files that a path or a glob names, as for local ones."""
        found = self._match(pattern, takes)
        if not found:
            self._listed.clear()  # the caller may wait for them
        return found

    def _match(self, pattern: str, takes: Takes) -> list[Found]:
        info = self._info(pattern)
        if info and info.kind == "file":
            return [self._found(pattern, info, None)]
        if info and info.kind == "folder":
            return self._visit(pattern, pattern, takes)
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

    def _found(self, path: str, info: Info, root: str | None) -> Found:
        if info.size is None:  # a page of links tells none
            info = self._look_up(path) or info
        if info.size is None:
            raise ReadError(path, "has no known size", remedy="Copy it, or read it from a pipe.")
        return Found(path, info.size, root, self._store, info.version)

    def _info(self, path: str) -> Info | None:
        folder, _, name = path.rpartition("/")
        self._lookups[folder] += 1
        address = self._store.address
        if self._lookups[folder] == _LOOKUPS and len(folder) >= len(address.label or ""):
            with suppress(Exception):  # a folder may be readable and yet not listable
                self._folders[folder] = self._store.client.entries(address.name_of(folder), False)
        known = self._folders.get(folder, {}).get(name)
        return known if known and known.kind != "other" else self._look_up(path)

    def _look_up(self, path: str) -> Info | None:
        name = self._store.address.name_of(path)
        return self._store.ask(path, lambda client: client.info(name))

    def _list(self, folder: str, deep: bool) -> dict[str, Info]:
        if (folder, deep) not in self._listed:
            self._listed[folder, deep] = self._ask_for_list(folder, deep)
        return self._listed[folder, deep]

    def _ask_for_list(self, folder: str, deep: bool) -> dict[str, Info]:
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
    fits = name[0] == pattern[0] or fnmatchcase(name[0], pattern[0])
    return shown and fits and _matches(name[1:], pattern[1:])
