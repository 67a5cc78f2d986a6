"""What one path or pattern holds, folder by folder, in the order of torchvision's ImageFolder."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import read_error
from ..names import Finder, Found, split_pattern
from ..wildcards import glob_below

# What desktops and file servers leave among photos, apart from hidden names.
_CLUTTER = frozenset(
    {
        "$RECYCLE.BIN",
        "@eaDir",
        "Desktop.ini",
        "Icon\r",
        "System Volume Information",
        "Thumbs.db",
        "__MACOSX",
        "__pycache__",
        "desktop.ini",
        "ehthumbs.db",
        "lost+found",
        "thumbs.db",
    }
)
_FOLDER_MARKER = re.compile(r".*_\$folder\$")

# It sees each folder, relative to the search's root, with its files' names. It may raise.
Inspect = Callable[[str, list[str]], None]


class Group(NamedTuple):
    """Files of one folder."""

    folder: str  # relative to the search's root
    names: bytes  # joined by slashes, which no name holds
    objects: list[Found]  # none on a disk


class Search(NamedTuple):
    root: str
    groups: list[Group]
    subfolders: list[str]  # the root's, if all of it was searched
    named: bool = False  # it is one file that the user named


def search_disk(pattern: str, inspect: Inspect) -> Search | None:
    try:
        if os.path.isdir(pattern):
            root = str(Path(pattern).absolute())
            walked = list(_walk(root, "", inspect))
            subfolders = [group.folder for group in walked if "/" not in group.folder]
            return _search(root, walked, subfolders)
        if os.path.exists(pattern):
            root, name = os.path.split(Path(pattern).absolute())
            return Search(root, [Group("", os.fsencode(name), [])], [], named=True)
        fixed, rest = split_pattern(pattern, os.path.isdir)
        if not rest:
            return None
        root = str(Path(fixed).absolute())
        return _search(root, _matches(root, rest, inspect), [])
    except OSError as error:
        raise read_error(error, error.filename or pattern, "can't be read") from error


def search_store(pattern: str, finder: Finder, inspect: Inspect) -> Search | None:
    found = finder.match(pattern, _is_wanted)
    if not found:
        return None
    root = found[0].root
    if root is None:
        root, _, name = found[0].path.rpartition("/")
        return Search(root, [Group("", os.fsencode(name), found)], [], named=True)
    folders: dict[str, dict[str, Found]] = {}
    for item in found:
        folder, _, name = item.path[len(root) :].lstrip("/").rpartition("/")
        if not _FOLDER_MARKER.fullmatch(name):
            folders.setdefault(folder, {})[name] = item
    groups = []
    for folder, objects in folders.items():
        names = sorted(objects)
        inspect(folder, names)
        groups.append(Group(folder, _joined(names), [objects[name] for name in names]))
    subfolders = finder.subfolders(root) if root == pattern else []
    return _search(root, groups, [name for name in subfolders if _is_wanted([name])])


def _search(root: str, groups: Iterable[Group], subfolders: list[str]) -> Search | None:
    """By top subfolder, and then by a folder's whole path: a/b-c comes before a/b/c."""
    filled = [group for group in groups if group.names]
    filled.sort(key=lambda group: (group.folder.partition("/")[0], group.folder))
    return Search(root, filled, [name for name in subfolders if name]) if filled else None


def _walk(
    root: str, folder: str, inspect: Inspect, above: tuple[tuple[int, int], ...] = ()
) -> Iterator[Group]:
    """A folder and all those below it, with or without files. Links are followed."""
    path = os.path.join(root, folder)
    status = os.stat(path)
    identity = (status.st_dev, status.st_ino)
    if identity in above:  # a link back to a parent
        return
    names, subfolders = _entries(path, _is_shown)
    yield _group(folder, names, inspect)
    del names
    for name in subfolders:
        yield from _walk(root, os.path.join(folder, name), inspect, (*above, identity))


def _matches(root: str, pattern: str, inspect: Inspect) -> Iterable[Group]:
    """A glob's files, and those in its folders. Its last part is matched as a folder is listed."""
    above, _, last = pattern.rpartition("/")
    last = last or "*"
    parents = {name.rstrip("/") for name in glob_below(root, above + "/")} if above else set()
    if set(above.split("/")) <= {"", "**"}:
        parents.add("")
    is_allowed = _is_tidy if last.startswith(".") else _is_shown
    fits = re.compile(fnmatch.translate(last)).match

    def takes(name: str) -> bool:
        return fits(name) is not None and is_allowed(name)

    groups: dict[str, Group] = {}
    for parent in sorted(parents):
        if parent in groups or not all(map(_is_tidy, parent.split("/"))):
            continue  # ** matches a folder and its files alike
        files, subfolders = _entries(os.path.join(root, parent), takes)
        groups[parent] = _group(parent, files, inspect)
        for name in subfolders:
            walked = _walk(root, os.path.join(parent, name), inspect)
            groups |= {group.folder: group for group in walked}
    return groups.values()


def _entries(path: str, takes: Callable[[str], bool]) -> tuple[list[str], list[str]]:
    """A folder's files and its subfolders. A listing tells which, so only links are looked up."""
    files: list[str] = []
    subfolders: list[str] = []
    with os.scandir(path) as entries:
        for entry in entries:
            if takes(entry.name):
                (subfolders if entry.is_dir() else files).append(entry.name)
    return files, subfolders


def _group(folder: str, names: list[str], inspect: Inspect) -> Group:
    inspect(folder, names)
    names.sort()
    return Group(folder, _joined(names), [])


def _joined(names: list[str]) -> bytes:
    return os.fsencode("/".join(names))


def _is_tidy(name: str) -> bool:
    return name not in _CLUTTER


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def _is_wanted(parts: Iterable[str]) -> bool:
    return all(map(_is_shown, parts))
