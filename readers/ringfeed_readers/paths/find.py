"""From what a user names (files, folders, globs, braces) to an ordered list of files."""

import heapq
import os
import re
import stat
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from braceexpand import UnbalancedBracesError, braceexpand

from ..errors import ReadError, read_error
from ..files.compression import SUFFIXES, codec_of
from ..files.file import File
from ..files.versions import LocalVersion
from ..folder import Folder
from ..reader import REMOTE_THREADS
from ..registry import registry
from .folders.matching import MediaMatcher, NotMedia, match_any
from .folders.packing import pack
from .hive import keys_of
from .names import WILDCARD, Finder, Found, is_data, matched_data
from .wildcards import glob_below

_COMPRESSED = tuple(SUFFIXES)
_INHERITED = re.compile(r"-|/dev/stdin|/(?:dev|proc/self)/fd/(\d+)")
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_PARTITIONED = ("parquet", "arrow")
_ENDS_WITH_FOOTER = ("parquet", "arrow")
_GROWING_FILES = 128
_SHARD_NUMBER = re.compile(r"[-_.]\d+(-of-\d+)?$")
_LAST_WORD = re.compile(r"[-_]([a-z]+)$")
_FILES = "files"

_T = TypeVar("_T")
_Match = Callable[[str, Finder | None], list[_T]]


def find_files(
    paths: Any,
    format: str | None = None,
    *,
    compression: str | None = "infer",
    filesystem: Any = None,
    creation_timeout: float = 0,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
) -> tuple[str, list[File]]:
    """The format and the files. Lists and braces keep their order; folders and globs are sorted.

    >>> find_files(__file__, "lines")[1][0].path == __file__
    True
    """
    if format is not None:
        registry[format]  # an unknown name fails before any wait
        if isinstance(paths, list) and paths and all(isinstance(path, File) for path in paths):
            return format, paths  # from an earlier call. A path alone may lack its URI's query
    places = list(_places(paths, filesystem, cache_dir, cache_bytes))
    if not places:
        raise ValueError("paths is empty. Name a file, a folder or a pattern.")
    if folder := _find_folder(places, format, creation_timeout):
        if compression not in ("infer", None):
            raise ValueError("The files format gives bytes as stored. Leave compression= out.")
        return _FILES, [folder]
    found = _find(places, creation_timeout, _match_anywhere)
    format, found = _settle_format(found, format and format.lower())
    if format == "parquet" and compression == "infer":
        compression = None  # in a.parquet.gzip, the suffix tells how the pages are compressed
    files = [
        File(
            path,
            size,
            codec_of(path, compression),
            store,
            creation_timeout,
            _descriptor(path) if size is None else None,
            keys_of(path, root, above=format in _PARTITIONED),
            version=version,
        )
        for path, size, root, store, version in found
    ]
    if format not in _ENDS_WITH_FOOTER:
        _allow_appends(files)
    _number_namesakes(files)
    return format, files


def _find_folder(
    places: list[tuple[Finder | None, str]], format: str | None, timeout: float
) -> Folder | None:
    """Files that are a row each: if that was asked for, or if they are media and nothing else."""
    if not _takes_folder(_FILES):
        return None
    if format is not None:
        return pack(_find(places, timeout, match_any)) if format.lower() == _FILES else None
    endings = tuple(_formats_by_suffix())
    matcher = MediaMatcher(registry.suffixes(_FILES), endings, lambda name: _suffix(name, endings))
    with suppress(NotMedia):
        searches = _find(places, 0, matcher.match)
        if matcher.has_found_media:
            return pack(searches)
    return None


def _takes_folder(format: str) -> bool:
    return all(getattr(creator, "takes_folder", False) for creator in registry[format])


def _find(
    places: list[tuple[Finder | None, str]], timeout: float, matching: _Match[_T]
) -> list[_T]:
    deadline = time.monotonic() + timeout
    patterns = ((each, finder) for finder, name in places for each in _expand_braces(name, finder))

    def match(pattern: tuple[str, Finder | None]) -> list[_T]:
        return _await(*pattern, deadline, timeout, matching)

    if all(finder and finder.is_thread_safe for finder, _ in places):
        with ThreadPoolExecutor(REMOTE_THREADS) as threads:
            return [item for items in threads.map(match, patterns) for item in items]
    return [item for items in map(match, patterns) for item in items]


def _number_namesakes(files: list[File]) -> None:
    """URLs that only their queries tell apart get paths that differ: `x`, `x#2`, `x#3`."""
    numbers: dict[str, dict[str, int]] = {}
    for index, file in enumerate(files):
        if file.is_remote and file.filesystem.address.label is None:
            known = numbers.setdefault(file.path, {})
            number = known.setdefault(file.filesystem.address.identity, len(known) + 1)
            if number > 1:
                files[index] = replace(file, path=f"{file.path}#{number}")


def _allow_appends(files: list[File]) -> None:
    """Telling an append from a rewrite costs a read now, so only the newest files get that."""
    plain = [
        (file.version.modified_ns, number, file.version)
        for number, file in enumerate(files)
        if file.is_seekable and isinstance(file.version, LocalVersion)
    ]
    for _, number, version in heapq.nlargest(_GROWING_FILES, plain):
        files[number] = replace(files[number], version=version.with_ends(files[number].path))


def _places(
    paths: Any, filesystem: Any, cache_dir: str | os.PathLike[str] | None, cache_bytes: int | None
) -> Iterator[tuple[Finder | None, str]]:
    """Each name, with the finder of its store if it isn't local."""
    stores = None
    for name in _names(paths):
        if not name:
            raise ValueError('A path is empty. For the current folder, pass ".".')
        if filesystem is None and (not _URI.match(name) or os.path.lexists(name)):
            yield None, name
            continue
        from .stores import Stores  # it loads every cloud's client library

        stores = stores or Stores(filesystem, cache_dir, cache_bytes)
        yield stores.resolve(name)


def _names(paths: Any) -> Iterator[str]:
    if isinstance(paths, str | bytes | os.PathLike):
        yield os.fsdecode(paths)
    elif isinstance(paths, set | frozenset):  # whose order differs from process to process
        yield from sorted(name for path in paths for name in _names(path))
    elif isinstance(paths, Iterable) and not hasattr(paths, "read"):
        yield from (name for path in paths for name in _names(path))
    else:
        raise TypeError(f"paths must be a path or a list of paths, not {type(paths).__name__}.")


def _expand_braces(name: str, finder: Finder | None) -> list[str]:
    if not finder and not os.path.lexists(name):
        name = os.path.expanduser(name)
    exists = finder.exists if finder else os.path.lexists
    if "{" not in name or exists(name):
        return [name]
    try:
        return list(braceexpand(name, escape=False))
    except UnbalancedBracesError:
        return [name]


def _match_anywhere(pattern: str, finder: Finder | None) -> list[Found]:
    return finder.match(pattern) if finder else _match(pattern)


def _await(
    pattern: str, finder: Finder | None, deadline: float, timeout: float, match: _Match[_T]
) -> list[_T]:
    while not (found := match(pattern, finder)):
        if time.monotonic() >= deadline:
            is_folder = finder.exists(pattern) if finder else os.path.isdir(pattern)
            if is_folder:
                cause = "holds no data files"
            else:
                cause = "matches no files" if WILDCARD.search(pattern) else "does not exist"
            if timeout:
                cause += f" after a wait of {timeout:g} s"
            remedy = "Check the path, or raise file_creation_timeout= to wait for it."
            raise ReadError(pattern if finder else _absolute(pattern), cause, remedy=remedy)
        time.sleep(min(1, timeout / 4) if finder else 0.01)
    return found


def _descriptor(path: str) -> int | None:
    inherited = _INHERITED.fullmatch(path)
    return int(inherited[1] or 0) if inherited else None


def _match(pattern: str) -> list[Found]:
    try:
        if (descriptor := _descriptor(pattern)) is not None:
            os.fstat(descriptor)
            return [Found("/dev/stdin" if pattern == "-" else pattern, None, None)]
        if os.path.exists(pattern):
            path = _absolute(pattern)
            return list(_visit(path, path if os.path.isdir(path) else None))
        wildcard = WILDCARD.search(pattern)
        if not wildcard:
            return []
        fixed = os.path.dirname(pattern[: wildcard.start()])
        root, rest = _absolute(fixed), pattern[len(fixed) :].lstrip(os.sep)
        names = sorted(glob_below(root, rest), key=_parts)
        data = matched_data(names, rest)
        found = (item for name in data for item in _visit(os.path.join(root, name), root))
        by_path = {item.path: item for item in found}  # ** matches a folder and its files alike
        return list(by_path.values())
    except OSError as error:
        raise read_error(error, error.filename or pattern, "can't be read") from error


def _visit(path: str, root: str | None, above: tuple[Any, ...] = ()) -> Iterator[Found]:
    status = os.stat(path)
    if stat.S_ISREG(status.st_mode):
        yield Found(path, status.st_size, root, version=LocalVersion.of(status))
    elif stat.S_ISFIFO(status.st_mode):
        yield Found(path, None, root)
    elif stat.S_ISDIR(status.st_mode):
        identity = (status.st_dev, status.st_ino)
        if identity in above:  # a link back to a parent
            return
        for name in sorted(os.listdir(path)):
            if is_data([name]):
                yield from _visit(os.path.join(path, name), root, (*above, identity))
    elif root is None:
        raise ReadError(path, "is not a file, a folder or a FIFO")


def _absolute(path: str) -> str:
    return str(Path(path).absolute())  # abspath would resolve ".." wrongly past a link


def _parts(path: str) -> list[str]:
    return path.split(os.sep)


def _settle_format(found: list[Found], format: str | None) -> tuple[str, list[Found]]:
    """The one format, and the files less those of another kind that a search came across."""
    if format and all(item.root is None for item in found):
        return format, found
    suffixes = _formats_by_suffix()
    if format:
        suffixes |= dict.fromkeys(registry.suffixes(format), format)
    endings = tuple(sorted(suffixes, key=len, reverse=True))
    kinds = [suffixes.get(_suffix(item.path, endings)) for item in found]
    if format:
        wanted = {format, None} if format in kinds else set(kinds)
    else:
        format = _only_format(found, kinds)
        wanted = {format}
    kept, left = [], []
    for item, kind in zip(found, kinds, strict=True):
        if kind in wanted or item.root is None:
            kept.append(item)
        else:
            left.append(item.path)
    if left:
        remedy = "To read them too, list the files and pass format=."
        media = registry.suffixes(_FILES) if _takes_folder(_FILES) else ()
        if any(path.lower().endswith(media) for path in left):
            remedy += ' For a row for each image or audio file, pass format="files".'
        warnings.warn(
            f"Left out {len(left)} file(s) whose names don't say {format}, such as {left[0]!r}. "
            + remedy,
            stacklevel=2,
        )
    return format, kept


def _formats_by_suffix() -> dict[str, str]:
    """Images and audio say nothing here: beside another format's files, they are left out."""
    names = [name for name in reversed(registry.names()) if not _takes_folder(name)]
    return {suffix: name for name in names for suffix in registry.suffixes(name)}


def _only_format(found: list[Found], kinds: list[str | None]) -> str:
    examples: dict[str, str] = {}
    for item, kind in zip(found, kinds, strict=True):
        if kind:
            examples.setdefault(kind, item.path)
        elif item.root is None:
            raise _unsettled(item.path)
    if not examples:
        raise _unsettled(found[0].path)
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
