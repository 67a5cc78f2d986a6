"""From what a user names (files, folders, globs, braces) to an ordered list of files."""

import heapq
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from braceexpand import UnbalancedBracesError, braceexpand

from ..errors import ReadError, Unavailable
from ..io.compression import codec_of
from ..io.file import File
from ..io.versions import LocalVersion
from ..places import keys_of
from ..reader import REMOTE_THREADS
from ..registry import registry
from .choosing import FILES, Suffixes, refuse_lfs_pointers, settle_format, unzipped
from .folders import Listing, match_any, pack, sample_of
from .listing import (
    URI_SCHEME,
    WILDCARD,
    Finder,
    Found,
    absolute,
    descriptor_of,
    is_data,
    match_on_disk,
)
from .media import has_only_figures
from .tables import current_files

_PARTITIONED = ("parquet", "arrow")  # these also take Hive keys from above the searched folder
_ENDS_WITH_FOOTER = ("parquet", "arrow")  # so nothing can be appended to their files
_GROWING_FILES = 128  # how many of the newest files may be appended to
_PAIRS = '{"photo": "images/", "mask": "masks/"}'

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
    locate = partial(_locate, filesystem=filesystem, cache_dir=cache_dir, cache_bytes=cache_bytes)
    if isinstance(paths, Mapping):
        if not paths or (format or FILES).lower() != FILES:
            raise ValueError(f"A dict pairs the files of folders, as in {_PAIRS}, with no format=.")
        listings = [
            replace(pack(_find(locate(own), creation_timeout, match_any)), column=key)
            for key, own in paths.items()
        ]
        return FILES, _checked_listings(listings, compression)
    names = list(_names(paths))
    located = locate(names)
    if format is None and (listing := _find_media(located)):
        return FILES, _checked_listings([listing], compression)
    if format is not None and format.lower() == FILES:
        listing = pack(_find(located, creation_timeout, match_any))
        return FILES, _checked_listings([listing], compression)
    found = _find(located, creation_timeout, _match_data)
    # A finder remembers its listings, so another search needs new ones.
    found = current_files(found, lambda: _find(locate(names), creation_timeout, _match_data))
    refuse_lfs_pointers(found)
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
) -> list[_Located]:
    """Each name, with the finder of its store if it isn't local."""
    finders, located = None, list[_Located]()
    for name in _names(paths):
        if not name:
            raise ValueError('A path is empty. For the current folder, pass ".".')
        if filesystem is None and (not URI_SCHEME.match(name) or os.path.lexists(name)):
            located.append((None, name))
            continue
        from .remote import Finders

        finders = finders or Finders(filesystem, cache_dir, cache_bytes)
        located.append(finders.resolve(name))
    if not located:
        raise ValueError("paths is empty. Name a file, a folder or a pattern.")
    return located


def _names(paths: Any) -> Iterator[str]:
    if isinstance(paths, str | bytes | os.PathLike):
        yield os.fsdecode(paths)
    elif isinstance(paths, set | frozenset):  # whose order differs from process to process
        yield from sorted(name for path in paths for name in _names(path))
    elif isinstance(paths, Iterable) and not hasattr(paths, "read"):
        yield from (name for path in paths for name in _names(path))
    else:
        raise TypeError(f"paths must be a path or a list of paths, not {type(paths).__name__}.")


def _find_media(located: list[_Located]) -> Listing | None:
    """All that the paths name, if images, audio or video are among its data."""
    suffixes, searches = Suffixes(), []
    if any(suffixes.format_of(name) or _archives(name, finder) for finder, name in located):
        return None
    try:
        searches = _find(located, 0, match_any)
    except ReadError as error:
        # Another format may wait for a missing file, or pass over a folder that is closed.
        if isinstance(error, Unavailable) and not isinstance(error.__cause__, PermissionError):
            raise
    named = (name for search in searches if search.named for name in search.names())
    found = (name for search in searches for name in search.names())
    if all(map(suffixes.is_media, named)) and any(map(suffixes.is_media, found)):
        listing = replace(pack(searches), is_guessed=True)
        return None if listing.roots and has_only_figures(listing) else listing
    return None


def _checked_listings(listings: list[Listing], compression: str | None) -> list[File]:
    if compression not in ("infer", None):
        raise ValueError("The files format gives bytes as stored. Leave compression= out.")
    for listing in listings:
        refuse_lfs_pointers(sample_of(listing))
    return list(listings)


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


def _match_data(pattern: str, finder: Finder | None) -> list[Found]:
    """The data files that a path names. It may go on into an archive, as a.zip/train.csv does."""
    if archives := _archives(pattern, finder):
        inside = pattern.partition(".zip/")[2].rstrip("/") or "*"
        found = [member for archive in archives for member in unzipped(archive, inside)]
    else:
        found = finder.match(pattern, is_data) if finder else match_on_disk(pattern, is_data)
    return [item._replace(pattern=pattern) for item in found]


def _archives(pattern: str, finder: Finder | None) -> list[Found]:
    """The zip files that a path leads into. A folder may have such a name too."""
    start, is_inside, _ = pattern.partition(".zip/")
    match = finder.match if finder else match_on_disk
    found = match(start + ".zip", is_data) if is_inside else []
    return [item for item in found if ".zip/" not in item.path]


def _file_of(item: Found, format: str, compression: str | None, timeout: float) -> File:
    keys = keys_of(item.path, item.root, above=format in _PARTITIONED)
    if item.member:
        return replace(
            item.member, keys=keys, inner_codec=codec_of(item.path, "infer"), root=item.root
        )
    codec = codec_of(item.path, compression)
    if codec == "zip" and item.size is not None:
        codec = None  # a user's own format reads this archive
    descriptor = descriptor_of(item.path) if item.size is None else None
    return File(
        item.path,
        item.size,
        codec,
        item.store,
        timeout,
        descriptor,
        keys,
        version=item.version,
        root=item.root,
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
