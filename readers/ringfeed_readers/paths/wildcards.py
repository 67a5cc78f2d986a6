"""Local globs. `glob` takes any failure for an empty folder, so a shortage would drop files."""

import errno
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase

from .names import WILDCARD

_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES)


def glob_below(root: str, pattern: str) -> list[str]:
    """What `glob.glob(pattern, root_dir=root, recursive=True)` matches, in no order."""
    return [name for name in _matches(root, "", pattern.split(os.sep)) if name]


def _matches(root: str, name: str, parts: list[str]) -> Iterator[str]:
    if not parts:
        yield name
        return
    part, rest, path = parts[0], parts[1:], os.path.join(root, name)
    if not WILDCARD.search(part) or ("[" in part and _exists(os.path.join(path, part))):
        if _exists(os.path.join(path, part)):
            yield from _matches(root, os.path.join(name, part), rest)
    elif part == "**":
        yield from _matches(root, name, rest or [""])
        for below in _descendants(root, name, folders_only=bool(rest)):
            yield from _matches(root, below, rest)
    else:
        for entry in _entries(path, part):
            if not rest or _may_be_folder(entry):
                yield from _matches(root, os.path.join(name, entry.name), rest)


def _descendants(root: str, name: str, *, folders_only: bool) -> Iterator[str]:
    for entry in _entries(os.path.join(root, name), "*"):
        below, may_be_folder = os.path.join(name, entry.name), _may_be_folder(entry)
        if may_be_folder or not folders_only:
            yield below
        if may_be_folder:
            yield from _descendants(root, below, folders_only=folders_only)


def _entries(folder: str, part: str) -> list[os.DirEntry[str]]:
    """Only a pattern that starts with a dot matches a hidden name."""
    try:
        with os.scandir(folder) as entries:
            shown = [e for e in entries if part.startswith(".") or not e.name.startswith(".")]
    except OSError as error:
        if error.errno not in _NOTHING_THERE:
            raise
        return []
    return [entry for entry in shown if fnmatchcase(entry.name, part)]


def _may_be_folder(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() or entry.is_dir()


def _exists(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        if error.errno not in _NOTHING_THERE:
            raise
        return False
    return True
