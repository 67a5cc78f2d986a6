"""From what a user names (files, folders, globs, braces) to an ordered list of files."""

import glob
import os
import re
import stat
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from braceexpand import UnbalancedBracesError, braceexpand

from .compression import SUFFIXES, codec_of
from .errors import ReadError
from .files import File
from .registry import registry

_COMPRESSED = tuple(SUFFIXES)
_INHERITED = re.compile(r"-|/dev/stdin|/(?:dev|proc/self)/fd/(\d+)")
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_WILDCARD = re.compile(r"[*?[]")
_SHARD_NUMBER = re.compile(r"[-_.]\d+(-of-\d+)?$")
_LAST_WORD = re.compile(r"[-_]([a-z]+)$")
# What writers leave beside their data. A name such as _day=3 is a partition, not a marker.
_NOT_DATA = re.compile(
    r"\..*|_[^=]*|.*(\.(crc|idx|index|lock|md|md5|sha256)|_\$folder\$)|(readme|licen[cs]e)(\.\w+)?"
    r"|(state|dataset_info|dataset_infos|dataset_dict)\.json"
    r"|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow",  # Hugging Face's mapped copies of the rows
    re.IGNORECASE,
)

# A file's path and size, and the folder in which a search found it (None if it was named).
_Found = tuple[str, int | None, str | None]


def find_files(
    paths: Any,
    format: str | None = None,
    *,
    compression: str | None = "infer",
    filesystem: Any = None,
    creation_timeout: float = 0,
) -> tuple[str, list[File]]:
    """The format and the files. Lists and braces keep their order; folders and globs are sorted.

    >>> find_files(__file__, "lines")[1][0].path == __file__
    True
    """
    if format is not None:
        registry[format]  # an unknown name fails before any wait
    if filesystem is not None:
        raise NotImplementedError("filesystem= isn't supported. Copy the files to a local disk.")
    deadline = time.monotonic() + creation_timeout
    found = [
        item
        for name in _names(paths)
        for pattern in _expand_braces(name)
        for item in _await(pattern, deadline, creation_timeout)
    ]
    if not found:
        raise ValueError("paths is empty. Name a file, a folder or a pattern.")
    format, found = _settle_format(found, format and format.lower())
    return format, [
        File(path, size, codec_of(path, compression), None, creation_timeout, _descriptor(path))
        for path, size, _ in found
    ]


def _names(paths: Any) -> Iterator[str]:
    if isinstance(paths, str | bytes | os.PathLike):
        yield os.fsdecode(paths)
    elif isinstance(paths, set | frozenset):  # whose order differs from process to process
        yield from sorted(name for path in paths for name in _names(path))
    elif isinstance(paths, Iterable) and not hasattr(paths, "read"):
        yield from (name for path in paths for name in _names(path))
    else:
        raise TypeError(f"paths must be a path or a list of paths, not {type(paths).__name__}.")


def _expand_braces(name: str) -> list[str]:
    if not name:
        raise ValueError('A path is empty. For the current folder, pass ".".')
    if os.path.lexists(name) or _INHERITED.fullmatch(name):
        return [name]
    if _URI.match(name):
        raise NotImplementedError(f"{name}: URIs aren't supported. Pass a local path.")
    name = os.path.expanduser(name)
    try:
        return [name] if os.path.lexists(name) else list(braceexpand(name, escape=False))
    except UnbalancedBracesError:
        return [name]


def _await(pattern: str, deadline: float, timeout: float) -> list[_Found]:
    while not (found := _match(pattern)):
        if time.monotonic() >= deadline:
            if os.path.isdir(pattern):
                cause = "holds no data files"
            else:
                cause = "matches no files" if _WILDCARD.search(pattern) else "does not exist"
            if timeout:
                cause += f" after a wait of {timeout:g} s"
            remedy = "Check the path, or raise file_creation_timeout= to wait for it."
            raise ReadError(_absolute(pattern), cause, remedy=remedy)
        time.sleep(0.01)
    return found


def _descriptor(path: str) -> int | None:
    inherited = _INHERITED.fullmatch(path)
    return int(inherited[1] or 0) if inherited else None


def _match(pattern: str) -> list[_Found]:
    try:
        if (descriptor := _descriptor(pattern)) is not None:
            os.fstat(descriptor)
            return [("/dev/stdin" if pattern == "-" else pattern, None, None)]
        if os.path.exists(pattern):
            path = _absolute(pattern)
            return list(_visit(path, path if os.path.isdir(path) else None))
        wildcard = _WILDCARD.search(pattern)
        if not wildcard:
            return []
        fixed = os.path.dirname(pattern[: wildcard.start()])
        root, rest = _absolute(fixed), pattern[len(fixed) :].lstrip(os.sep)
        names = sorted(glob.glob(rest, root_dir=root, recursive=True), key=_parts)
        # A pattern that matches nothing else does mean the files that a folder would pass over.
        data = [n for n in names if not any(map(_NOT_DATA.fullmatch, _parts(n)))]
        if not data and os.path.basename(rest).strip("*"):
            data = names
        found = (item for name in data for item in _visit(os.path.join(root, name), root))
        return list(dict.fromkeys(found))  # ** matches a folder and its files alike
    except OSError as error:
        raise ReadError(error.filename or pattern, f"can't be read: {error.strerror}") from error


def _visit(path: str, root: str | None, above: tuple[Any, ...] = ()) -> Iterator[_Found]:
    status = os.stat(path)
    if stat.S_ISREG(status.st_mode):
        yield path, status.st_size, root
    elif stat.S_ISFIFO(status.st_mode):
        yield path, None, root
    elif stat.S_ISDIR(status.st_mode):
        identity = (status.st_dev, status.st_ino)
        if identity in above:  # a link back to a parent
            return
        for name in sorted(os.listdir(path)):
            if not _NOT_DATA.fullmatch(name):
                yield from _visit(os.path.join(path, name), root, (*above, identity))
    elif root is None:
        raise ReadError(path, "is not a file, a folder or a FIFO")


def _absolute(path: str) -> str:
    return str(Path(path).absolute())  # abspath would resolve ".." wrongly past a link


def _parts(path: str) -> list[str]:
    return path.split(os.sep)


def _settle_format(found: list[_Found], format: str | None) -> tuple[str, list[_Found]]:
    """The one format, and the files less those of another kind that a search came across."""
    if format and all(root is None for _, _, root in found):
        return format, found
    suffixes = {s: name for name in reversed(registry.names()) for s in registry.suffixes(name)}
    if format:
        suffixes |= dict.fromkeys(registry.suffixes(format), format)
    endings = tuple(sorted(suffixes, key=len, reverse=True))
    kinds = [suffixes.get(_suffix(path, endings)) for path, _, _ in found]
    if format:
        wanted = {format, None} if format in kinds else set(kinds)
    else:
        format = _only_format(found, kinds)
        wanted = {format}
    kept, left = [], []
    for item, kind in zip(found, kinds, strict=True):
        if kind in wanted or item[2] is None:
            kept.append(item)
        else:
            left.append(item[0])
    if left:
        warnings.warn(
            f"Left out {len(left)} file(s) whose names don't say {format}, such as {left[0]!r}. "
            "To read them too, list the files and pass format=.",
            stacklevel=2,
        )
    return format, kept


def _only_format(found: list[_Found], kinds: list[str | None]) -> str:
    examples: dict[str, str] = {}
    for (path, _, root), kind in zip(found, kinds, strict=True):
        if kind:
            examples.setdefault(kind, path)
        elif root is None:
            raise _unsettled(path)
    if not examples:
        raise _unsettled(found[0][0])
    if len(examples) > 1:
        listing = ", ".join(f"{kind} ({path!r})" for kind, path in examples.items())
        raise ValueError(f"The files are of several formats: {listing}. Pass format=.")
    return next(iter(examples))


def _unsettled(path: str) -> ValueError:
    known = ", ".join(registry.names())
    return ValueError(f"The name {path!r} doesn't tell its format. Pass format=, one of: {known}.")


def _suffix(path: str, endings: tuple[str, ...]) -> str:
    """The longest known ending, looking past compression and a shard's number."""
    name = os.path.basename(path).lower()
    if name.endswith(_COMPRESSED) and not name.endswith(endings):
        name = name.rpartition(".")[0]
    if not name.endswith(endings):
        name, numbered = _SHARD_NUMBER.subn("", name)
        if numbered and not name.endswith(endings):
            name = _LAST_WORD.sub(r".\1", name)
    return next((ending for ending in endings if name.endswith(ending)), "")
