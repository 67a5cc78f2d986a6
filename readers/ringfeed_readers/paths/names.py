"""What a search for files finds, and which names it passes over, on any filesystem."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from ..files.file import File
from ..files.versions import LocalVersion, ObjectVersion
from ..files.zips import ZipMember

WILDCARD = re.compile(r"[*?[]")
# What writers leave beside their data. A name such as _day=3 is a partition, not a marker.
_NOT_DATA = re.compile(
    r"\..*|_[^=]*|.*(\.(crc|idx|index|lock|md|md5|sha256)|_\$folder\$)|(readme|licen[cs]e)(\.\w+)?"
    r"|(state|dataset_info|dataset_infos|dataset_dict)\.json"
    r"|ringfeed-[0-9a-f]{32}"  # a cache of the rows
    r"|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow",  # Hugging Face's mapped copies of the rows
    re.IGNORECASE,
)
_UNDERSCORED = re.compile(r"_(?!(manifest|metadata|success|committed|started)\b).*\.\w+", re.I)


class Found(NamedTuple):
    """A file, before its format and its compression are settled."""

    path: str
    size: int | None
    root: str | None  # the folder in which a search found it; None if it was named
    store: Any = None
    version: LocalVersion | ObjectVersion | None = None
    member: ZipMember | None = None  # if it is in an archive

    @property
    def parts(self) -> list[str]:
        """Its path below the folder that was searched."""
        return self.path[len(self.root or "") :].lstrip("/").split("/")

    def stored(self) -> File:
        """Its bytes as they are."""
        return self.member or File(self.path, self.size, None, self.store, version=self.version)


def is_data(parts: Iterable[str]) -> bool:
    """Whether a search takes a path with these parts.

    >>> is_data(["day=1", "a.parquet"]), is_data(["_temporary", "a.parquet"])
    (True, False)
    """
    return not any(map(_NOT_DATA.fullmatch, parts))


def may_be_data(parts: Iterable[str]) -> bool:
    """As `is_data`, but a file's name may start with an underscore, if it is no known marker.

    >>> may_be_data(["_DSC0001.txt"]), may_be_data(["_SUCCESS"]), may_be_data(["_SUCCESS.crc"])
    (True, False, False)
    """
    names = list(parts)
    if names and _UNDERSCORED.fullmatch(names[-1]):
        names[-1] = names[-1].lstrip("_")
    return is_data(names)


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


Takes = Callable[[Iterable[str]], bool]  # as `is_data`


class Finder(Protocol):
    """What finds the files of one store. Its paths hold no password or query."""

    is_thread_safe: bool

    def exists(self, path: str) -> bool:
        """Whether the path is to be taken as written, and not as a pattern."""

    def match(self, pattern: str, takes: Takes = is_data) -> list[Found]: ...

    def subfolders(self, folder: str) -> list[str]:
        """The names of the folders directly in one that was matched, empty ones too."""


def matched_data(names: list[str], pattern: str, takes: Takes = is_data) -> list[str]:
    """A glob's data files. One that matches nothing else does mean those that are passed over."""
    data = [name for name in names if takes(name.replace(os.sep, "/").split("/"))]
    return data if data or not os.path.basename(pattern).strip("*") else names
