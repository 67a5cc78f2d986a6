"""From what a user names (files, folders, globs, braces) to an ordered list of files."""

import heapq
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from braceexpand import UnbalancedBracesError, braceexpand

from ..errors import ReadError
from ..io.compression import codec_of
from ..io.file import File
from ..io.versions import LocalVersion
from ..places import keys_of
from ..reader import REMOTE_THREADS
from ..registry import registry
from .choosing import (
    FILES,
    refuse_lfs_pointers,
    refuse_stale_tables,
    settle_format,
    warn_of_held_out,
    without_underscored,
)
from .folders import Folder, MediaMatcher, NotMedia, match_any, pack, sample_of
from .listing import (
    URI_SCHEME,
    WILDCARD,
    Finder,
    Found,
    absolute,
    descriptor_of,
    match_on_disk,
    may_be_data,
)

_PARTITIONED = ("parquet", "arrow")  # these also take Hive keys from above the searched folder
_ENDS_WITH_FOOTER = ("parquet", "arrow")  # so nothing can be appended to their files
_GROWING_FILES = 128  # how many of the newest files may be appended to

_T = TypeVar("_T")
_Match = Callable[[str, Finder | None], list[_T]]
_Located = tuple[Finder | None, str]  # a name, with its store's finder unless it is local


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
    """Find the format and the files. Lists and braces keep their order, and searches are sorted.

    >>> find_files(__file__, "lines")[1][0].path == __file__
    True
    """
    if format is not None:
        registry[format]  # an unknown name fails before any wait
        if isinstance(paths, list) and paths and all(isinstance(path, File) for path in paths):
            return format, paths  # they were found earlier, and their paths lack their queries
    located = list(_locate(paths, filesystem, cache_dir, cache_bytes))
    if not located:
        raise ValueError("paths is empty. Name a file, a folder or a pattern.")
    if folder := _find_folder(located, format, creation_timeout):
        if compression not in ("infer", None):
            raise ValueError("The files format gives bytes as stored. Leave compression= out.")
        refuse_lfs_pointers(sample_of(folder))
        return FILES, [folder]
    found = _find(located, creation_timeout, partial(_match_data, format))
    refuse_lfs_pointers(found)
    if format is None or format.lower() == "parquet":
        refuse_stale_tables(found)
    format, found = settle_format(found, format and format.lower(), compression)
    if format == "parquet" and compression == "infer":
        compression = None  # in a.parquet.gzip, the suffix tells how the pages are compressed
    files = [_file_of(item, format, compression, creation_timeout) for item in found]
    if format not in _ENDS_WITH_FOOTER:
        _allow_appends(files)
    _number_namesakes(files)
    return format, files


def _locate(
    paths: Any, filesystem: Any, cache_dir: str | os.PathLike[str] | None, cache_bytes: int | None
) -> Iterator[_Located]:
    """Each name, with the finder of its store if it isn't local."""
    finders = None
    for name in _names(paths):
        if not name:
            raise ValueError('A path is empty. For the current folder, pass ".".')
        if filesystem is None and (not URI_SCHEME.match(name) or os.path.lexists(name)):
            yield None, name
            continue
        from .remote import Finders

        finders = finders or Finders(filesystem, cache_dir, cache_bytes)
        yield finders.resolve(name)


def _names(paths: Any) -> Iterator[str]:
    if isinstance(paths, str | bytes | os.PathLike):
        yield os.fsdecode(paths)
    elif isinstance(paths, set | frozenset):  # whose order differs from process to process
        yield from sorted(name for path in paths for name in _names(path))
    elif isinstance(paths, Iterable) and not hasattr(paths, "read"):
        yield from (name for path in paths for name in _names(path))
    else:
        raise TypeError(f"paths must be a path or a list of paths, not {type(paths).__name__}.")


def _find_folder(located: list[_Located], format: str | None, timeout: float) -> Folder | None:
    """A `Folder` with a row for each file, if that format is named or all the files are media."""
    if format is not None:
        return pack(_find(located, timeout, match_any)) if format.lower() == FILES else None
    matcher = MediaMatcher()
    with suppress(NotMedia):
        searches = _find(located, 0, matcher.match)
        if matcher.has_found_media:
            return pack(searches)
    return None


def _find(located: list[_Located], timeout: float, match: _Match[_T]) -> list[_T]:
    """Expand each name's braces, and match each pattern, waiting up to `timeout` for them all."""
    deadline = time.monotonic() + timeout

    def wait_for(pattern: str, finder: Finder | None) -> list[_T]:
        while not (found := match(pattern, finder)):
            if time.monotonic() >= deadline:
                raise _not_found(pattern, finder, timeout)
            time.sleep(min(1, timeout / 4) if finder else 0.01)
        return found

    patterns = ((each, finder) for finder, name in located for each in _expand_braces(name, finder))
    with ThreadPoolExecutor(REMOTE_THREADS) as threads:
        is_thread_safe = all(finder and finder.is_thread_safe for finder, _ in located)
        each = threads.map if is_thread_safe else map
        return [item for items in each(lambda pair: wait_for(*pair), patterns) for item in items]


def _expand_braces(name: str, finder: Finder | None) -> list[str]:
    if not finder and not os.path.lexists(name):
        name = os.path.expanduser(name)
    exists = finder.exists if finder else os.path.lexists
    if "{" not in name or exists(name):
        return [name]
    folder, slash, _ = name[: name.index("{")].rpartition("/")
    fixed = folder + slash
    for part in name[len(fixed) :].split("/")[:-1]:  # a folder that exists is no pattern
        if not exists(fixed + part):
            break
        fixed += part + "/"
    try:
        return [fixed + rest for rest in braceexpand(name[len(fixed) :], escape=False)]
    except UnbalancedBracesError:
        return [name]


def _not_found(pattern: str, finder: Finder | None, timeout: float) -> ReadError:
    is_folder = finder.exists(pattern) if finder else os.path.isdir(pattern)
    if is_folder:
        cause = "holds no data files"
    else:
        cause = "matches no files" if WILDCARD.search(pattern) else "does not exist"
    if timeout:
        cause += f" after a wait of {timeout:g} s"
    remedy = "Check the path, or raise file_creation_timeout= to wait for it."
    return ReadError(pattern if finder else absolute(pattern), cause, remedy=remedy)


def _match_data(format: str | None, pattern: str, finder: Finder | None) -> list[Found]:
    found = finder.match(pattern, may_be_data) if finder else match_on_disk(pattern, may_be_data)
    found = without_underscored(found, format)
    warn_of_held_out(found)
    return found


def _file_of(item: Found, format: str, compression: str | None, timeout: float) -> File:
    keys = keys_of(item.path, item.root, above=format in _PARTITIONED)
    if item.member:
        return replace(item.member, keys=keys, inner_codec=codec_of(item.path, "infer"))
    codec = codec_of(item.path, compression)
    if codec == "zip" and item.size is not None:
        codec = None  # a user's own format reads this archive
    descriptor = descriptor_of(item.path) if item.size is None else None
    return File(
        item.path, item.size, codec, item.store, timeout, descriptor, keys, version=item.version
    )


def _allow_appends(files: list[File]) -> None:
    """Let the newest files grow. Telling an append from a rewrite costs a read of each now."""
    plain = [
        (file.version.modified_ns, number, file.version)
        for number, file in enumerate(files)
        if file.is_seekable and isinstance(file.version, LocalVersion)
    ]
    for _, number, version in heapq.nlargest(_GROWING_FILES, plain):
        files[number] = replace(files[number], version=version.with_ends(files[number].path))


def _number_namesakes(files: list[File]) -> None:
    """Give URLs that differ only in their queries paths that differ: `x`, `x#2`, `x#3`."""
    numbers: dict[str, dict[str, int]] = {}
    for index, file in enumerate(files):
        if file.is_remote and file.filesystem.address.label is None:
            known = numbers.setdefault(file.path, {})
            number = known.setdefault(file.filesystem.address.identity, len(known) + 1)
            if number > 1:
                files[index] = replace(file, path=f"{file.path}#{number}")
