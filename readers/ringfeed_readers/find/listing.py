"""Listing the files that a path or a pattern names: the rules for any store, and the local disk."""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..errors import ReadError, read_error
from ..io.file import File, ZipMember
from ..io.versions import LocalVersion, ObjectVersion

# Tells from a path's parts whether a search takes the path, as `is_data` does.
Takes = Callable[[Iterable[str]], bool]

URI_SCHEME = re.compile(r"[A-Za-z][\w+.-]*://")
WILDCARD = re.compile(r"[*?[]")
CACHE_FOLDER = re.compile(r"ringfeed-[0-9a-f]{32}")  # as `Records.cache` names it
# What writers are known to leave beside their data. Any other name may be data, such as _2023.
_NOT_DATA = re.compile(
    r"\..*|.*(\.(crc|idx|index|lock|md|md5|sha256|_COPYING_)|_\$folder\$)"
    r"|_(success|started|committed|(common_)?metadata|manifest|temporary|tmp)([-_.][^=]*)?"
    r"|_(change_data|delta_index|delta_log|logs|spark_metadata|symlink_format_manifest)"
    r"|_impala_insert_staging|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini"
    r"|(dataset_info|dataset_infos|dataset_dict)\.json"
    rf"|{CACHE_FOLDER.pattern}"
    r"|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow",  # Hugging Face's mapped copies of the rows
    re.IGNORECASE,
)
# The names of a pipe that the process has inherited.
_INHERITED = re.compile(r"-|/dev/stdin|/(?:dev|proc/self)/fd/(\d+)")
_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES)


class Found(NamedTuple):
    """A file, before its format and its compression are settled."""

    path: str
    size: int | None
    root: str | None  # the folder in which a search found it; None if it was named
    store: Any = None
    version: LocalVersion | ObjectVersion | None = None
    member: ZipMember | None = None  # set if the file is in a zip archive
    pattern: str | None = None  # the one of the user's paths that led to it

    @property
    def parts(self) -> list[str]:
        """The parts of the file's path below the folder that was searched."""
        return self.path[len(self.root or "") :].lstrip("/").split("/")

    def stored(self) -> File:
        """A `File` that gives the bytes as they are stored, without decompressing them."""
        return self.member or File(self.path, self.size, None, self.store, version=self.version)


class Finder(Protocol):
    """Finds the files of one store. Its paths hold no password or query."""

    is_thread_safe: bool

    def exists(self, path: str) -> bool:
        """Whether the path is to be taken as written, and not as a pattern."""

    def match(self, pattern: str, takes: Takes) -> list[Found]:
        """The files that a path or a glob names, as `match_on_disk` finds local ones."""

    def folders_below(self, folder: str) -> list[str]:
        """The relative paths of the folders below a folder that was matched, even empty ones."""


def is_data(parts: Iterable[str]) -> bool:
    """Whether a path with these parts is data, and not something that a writer left beside it.

    >>> is_data(["day=1", "a.parquet"]), is_data(["_temporary", "a.parquet"])
    (True, False)
    """
    return not any(map(_NOT_DATA.fullmatch, parts))


def split_pattern(pattern: str, is_folder: Callable[[str], bool]) -> tuple[str, str]:
    """The folder to search, and the glob below it, if any. A folder that exists is no pattern.

    >>> split_pattern("/[v2] set/*/a.csv", lambda folder: folder == "/[v2] set")
    ('/[v2] set', '*/a.csv')
    """
    start = 0
    while wildcard := WILDCARD.search(pattern, start):
        start = pattern.find("/", wildcard.start())
        if start < 0 or wildcard[0] == "*" or not is_folder(pattern[:start]):
            folder, slash, _ = pattern[: wildcard.start()].rpartition("/")
            folder = folder.rstrip("/") or slash
            return folder, pattern[len(folder) :].lstrip("/")
    return pattern, ""


def matched_data(names: list[str], pattern: str, takes: Takes) -> list[str]:
    """The data files among a glob's matches.

    If a glob such as `*.idx` matches only names that are passed over, it does mean those.
    """
    data = [name for name in names if takes(name.replace(os.sep, "/").split("/"))]
    return data if data or not os.path.basename(pattern).strip("*") else names


def match_on_disk(pattern: str, takes: Takes) -> list[Found]:
    """The files that a local path, folder or glob names, sorted."""
    try:
        if (descriptor := descriptor_of(pattern)) is not None:
            os.fstat(descriptor)
            return [Found("/dev/stdin" if pattern == "-" else pattern, None, None)]
        if os.path.exists(pattern):
            path = absolute(pattern)
            return list(_visit(path, path if os.path.isdir(path) else None, takes))
        fixed, rest = split_pattern(pattern, os.path.isdir)
        if not rest:
            return []
        root = absolute(fixed)
        names = sorted(glob_below(root, rest), key=lambda name: name.split(os.sep))
        data = matched_data(names, rest, takes)
        found = (item for name in data for item in _visit(os.path.join(root, name), root, takes))
        by_path = {item.path: item for item in found}  # ** matches a folder and its files alike
        return list(by_path.values())
    except OSError as error:
        raise read_error(error, error.filename or pattern, "can't be read") from error


def descriptor_of(path: str) -> int | None:
    inherited = _INHERITED.fullmatch(path)
    return int(inherited[1] or 0) if inherited else None


def absolute(path: str) -> str:
    return str(Path(path).absolute())  # abspath would resolve ".." wrongly past a link


def _visit(
    path: str, root: str | None, takes: Takes, above: tuple[Any, ...] = ()
) -> Iterator[Found]:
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
            if takes([name]):
                yield from _visit(os.path.join(path, name), root, takes, (*above, identity))
    elif root is None:
        raise ReadError(path, "is not a file, a folder or a FIFO")


def glob_below(root: str, pattern: str) -> list[str]:
    """What `glob.glob(pattern, root_dir=root, recursive=True)` matches, in no order.

    `glob` takes any failure for an empty folder, so a shortage would drop files.
    """
    return [name for name in _glob_matches(root, "", pattern.split(os.sep)) if name]


def _glob_matches(root: str, name: str, parts: list[str]) -> Iterator[str]:
    if not parts:
        yield name
        return
    part, rest, path = parts[0], parts[1:], os.path.join(root, name)
    if not WILDCARD.search(part) or ("[" in part and _exists(os.path.join(path, part))):
        if _exists(os.path.join(path, part)):
            yield from _glob_matches(root, os.path.join(name, part), rest)
    elif part == "**" and not rest:  # the folder itself, and everything below it
        yield from _glob_matches(root, name, [""])
        yield from _glob_matches(root, name, ["**", "*"])
    elif part == "**":
        yield from _glob_matches(root, name, rest)
        for child in _names_in(path, "*", folders_only=True):
            yield from _glob_matches(root, os.path.join(name, child), parts)
    else:
        for child in _names_in(path, part, folders_only=bool(rest)):
            yield from _glob_matches(root, os.path.join(name, child), rest)


def _names_in(folder: str, part: str, *, folders_only: bool) -> list[str]:
    """The names in a folder that match `part`. Only a leading dot matches a hidden name."""
    shown = []
    with _unless_absent(), os.scandir(folder) as entries:
        shown = [e for e in entries if part.startswith(".") or not e.name.startswith(".")]
    matching = [entry for entry in shown if fnmatchcase(entry.name, part)]
    return [e.name for e in matching if not folders_only or e.is_symlink() or e.is_dir()]


def _exists(path: str) -> bool:
    with _unless_absent():
        os.lstat(path)
        return True
    return False


@contextmanager
def _unless_absent() -> Iterator[None]:
    """End the block quietly if a path leads nowhere. Any other failure is raised."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NOTHING_THERE:
            raise
