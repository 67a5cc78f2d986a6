"""Many small files as one `Folder`, listed in the order of torchvision's ImageFolder.

A disk is searched by names alone, with no `stat`, and a million files cost no Python object each.
"""

import fnmatch
import os
import re
import stat
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ..errors import ReadError, read_error
from ..io.file import File
from ..io.versions import LocalVersion, ObjectVersion, rewritten, vanished
from ..reader import SAMPLE_FILES
from .listing import CACHE_FOLDER, Finder, Found, absolute, glob_below, split_pattern

AT_THE_TOP = -1  # the subfolder number of a file that is in no subfolder

# What desktops and file servers leave among photos, apart from hidden names.
_CLUTTER = {
    *("$RECYCLE.BIN", "System Volume Information", "Desktop.ini", "desktop.ini"),
    *("Thumbs.db", "thumbs.db", "ehthumbs.db"),
    *("Icon\r", "__MACOSX", "@eaDir", "__pycache__", "lost+found"),
}
_FOLDER_MARKER = "_$folder$"  # ends the empty object that Hadoop writes for each folder
_FOLDER_CHECKS = 16  # about how many of a `Folder`'s files are checked
_FRESH_NS = 10**9
_TICK_SECONDS = 0.01  # the longest that the clock which stamps files lags behind the true one


@dataclass(frozen=True, slots=True, kw_only=True)
class Folder(File):
    """The files below `path`, in order. Its `size` is estimated from a sample of them.

    `entries` has a row for each file: its `name` below the folder as bytes, and the number of its
    `subfolder`, which is its top one until classes are settled. In a store, a row also has the
    `size`, `modified_ns`, `tag` and number of the `store`.
    """

    entries: pa.RecordBatch = field(compare=False, repr=False)
    subfolders: tuple[str, ...] = field(default=(), repr=False)  # sorted, and with empty ones
    stores: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    # The time after which no local file may change. It stands for the versions of them all.
    listed_ns: int | None = field(default=None, compare=False, repr=False)

    @property
    def is_seekable(self) -> bool:
        return False

    @property
    def count(self) -> int:
        return len(self.entries)

    @property
    def prefix(self) -> str:
        """What goes before a name to make its full path."""
        return self.path if not self.path or self.path.endswith("/") else self.path + "/"

    def names(self, indices: Iterable[int]) -> list[bytes]:
        offsets, data = self.name_buffers()
        return [bytes(data[offsets[index] : offsets[index + 1]]) for index in indices]

    def name_buffers(self) -> tuple[memoryview, memoryview]:
        """The Arrow buffers of the names: their offsets, and their bytes."""
        column = self.entries.column("name")
        _, offsets, data = column.buffers()
        return memoryview(offsets).cast("q")[: len(column) + 1], memoryview(data)

    def subfolder_numbers(self) -> npt.NDArray[np.int32]:
        return np.frombuffer(self.entries.column("subfolder").buffers()[1], np.int32, self.count)

    def path_of(self, name: bytes) -> str:
        return self.prefix + os.fsdecode(name)

    def file(self, index: int) -> File:
        """The `File` of one entry. In a store, it has the version that was listed."""
        (entry,) = self.entries[index : index + 1].to_pylist()
        path = self.path_of(entry["name"])
        if self.is_remote:
            version = ObjectVersion(entry["modified_ns"], entry["tag"])
            return File(path, entry["size"], None, self.stores[entry["store"]], version=version)
        if (status := _status(path)) is None:
            raise vanished(path)
        return File(path, status.st_size, version=LocalVersion.of(status))

    def matching(self, pattern: str) -> pa.Array:
        """A mask of the files whose names hold a regular expression, in any letter case."""
        import pyarrow.compute as pc  # workers are sent a folder, and needn't load this

        return pc.match_substring_regex(self.entries.column("name"), pattern, ignore_case=True)

    def only(self, rows: Any) -> "Folder":
        """The files at some indices, or where a mask is true."""
        is_mask = pa.types.is_boolean((rows := pa.array(rows)).type)
        if is_mask and not rows.false_count:
            return self
        entries = self.entries.filter(rows) if is_mask else self.entries.take(rows)
        return replace(self, entries=entries)

    def measured(self) -> "Folder":
        """This folder with its `size` estimated, which is the same for any copy, and never 0."""
        count = min(self.count, SAMPLE_FILES)
        sample = [number * self.count // count for number in range(count)]
        listed_ns = None
        if self.is_remote:
            sizes = [self.file(index).size or 0 for index in sample]
        else:
            found = list(filter(None, (_status(self.path_of(name)) for name in self.names(sample))))
            sizes = [status.st_size for status in found]
            listed_ns = _time_after(max((status.st_ctime_ns for status in found), default=0))
        size = max(1, sum(sizes) * self.count // max(1, count))
        return replace(self, size=size, listed_ns=listed_ns)

    def check_file(self, path: bytes, status: os.stat_result) -> None:
        """Raise if a local file is no regular one, or was written or replaced after the listing.

        A change moves its ctime. So do chmod and a new hard link, but those move neither the file's
        mtime, as a write does, nor its folder's, as a rename does.
        """
        if not stat.S_ISREG(status.st_mode):
            raise ReadError(os.fsdecode(path), "is not a regular file", remedy="Move it away.")
        if self.listed_ns is None or status.st_ctime_ns <= self.listed_ns:
            return
        if max(status.st_mtime_ns, os.stat(os.path.dirname(path)).st_mtime_ns) > self.listed_ns:
            raise rewritten(os.fsdecode(path))


@dataclass(frozen=True, slots=True, kw_only=True)
class Listing(Folder):
    """A `Folder` of all that was found, with how it was searched. Its paths are relative."""

    roots: tuple[str, ...] = ()  # where each search began. Files that the user named have none
    walked: tuple[str, ...] = ()  # the folders that were searched whole, even the empty ones
    is_list: bool = False  # several paths or patterns were searched
    is_guessed: bool = False  # the user named no format
    column: str | None = None  # its key in the dict that the user passed


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:  # whoever reads the file reports this
        return None
    except OSError as error:
        raise read_error(error, path, "can't be read") from error


def _time_after(newest_ns: int) -> int | None:
    """A time that only later changes pass, or None if a file server's clock is ahead."""
    now = time.time_ns()
    if now - newest_ns < _FRESH_NS:  # their writer may still be at work
        time.sleep(_TICK_SECONDS)
    return now if newest_ns <= now else None


def count_files(files: Sequence[File]) -> int:
    return sum(file.count if isinstance(file, Folder) else 1 for file in files)


def is_size_estimated(files: Sequence[File]) -> bool:
    return any(isinstance(file, Folder) and file.count > SAMPLE_FILES for file in files)


def common_folder(files: Sequence[File]) -> str:
    """The longest start, up to a slash, that all the files' paths share.

    >>> common_folder([File("s3://data/day=1/a.csv", 1), File("s3://data/day=2/a.csv", 1)])
    's3://data/'
    """
    paths = [file.path for file in files]
    if files and isinstance(folder := files[0], Folder):
        import pyarrow.compute as pc

        ends = pc.min_max(folder.entries.column("name")).as_py().values()
        paths = [folder.path_of(name) for name in ends]
    return _common_start(paths)


def _common_start(paths: list[str]) -> str:
    start = os.path.commonprefix(paths)  # noqa: RUF071  (`commonpath` would spoil a URI)
    return start[: start.rfind("/") + 1]


class _FileGroup(NamedTuple):
    """The files that a search found in one folder."""

    folder: str  # relative to the search's root
    names: bytes  # joined by slashes, which no name holds
    objects: list[Found]  # empty on a disk, where only names are kept


class FolderSearch(NamedTuple):
    """The files that one path or pattern names, folder by folder."""

    root: str
    groups: list[_FileGroup]
    walked: list[str]  # the root and every folder below it, if all of the root was searched
    named: bool = False  # whether the search is of one file, which the user named

    def names(self) -> Iterator[str]:
        return (name for group in self.groups for name in os.fsdecode(group.names).split("/"))


def match_any(pattern: str, finder: Finder | None) -> list[FolderSearch]:
    """Search a pattern for files of any kind, as `format="files"` does."""
    search = _search_store(pattern, finder) if finder else _search_disk(pattern)
    return [search] if search else []


def entries_of(path: str, store: Any) -> tuple[list[str], list[str]]:
    """The files and the subfolders of a folder, which may lie outside of what was searched."""
    if store is not None:
        name = store.address.name_of(path)
        listed = store.ask(path, lambda client: client.entries(name, False))
        kinds = {own: info.kind for own, info in listed.items() if own and _is_shown(own)}
        folders = [own for own, kind in kinds.items() if kind == "folder"]
        return [own for own, kind in kinds.items() if kind != "folder"], folders
    try:
        return _entries(path or "/", _is_shown) if os.path.isdir(path or "/") else ([], [])
    except OSError as error:
        raise read_error(error, path, "can't be read") from error


def _search_disk(pattern: str) -> FolderSearch | None:
    try:
        if os.path.isdir(pattern):
            root = absolute(pattern)
            groups = list(_walk(root, ""))
            return _sorted_search(root, groups, [group.folder for group in groups])
        if os.path.exists(pattern):
            root, name = os.path.split(absolute(pattern))
            return FolderSearch(root, [_FileGroup("", os.fsencode(name), [])], [], named=True)
        fixed, rest = split_pattern(pattern, os.path.isdir)
        root = absolute(fixed)
        if not rest or not os.path.isdir(root):
            return None
        return _sorted_search(root, _matches(root, rest), [])
    except OSError as error:
        raise read_error(error, error.filename or pattern, "can't be read") from error


def _search_store(pattern: str, finder: Finder) -> FolderSearch | None:
    found = finder.match(pattern, _is_wanted)
    if not found:
        return None
    root = found[0].root
    if root is None:
        root, _, name = found[0].path.rpartition("/")
        return FolderSearch(root, [_FileGroup("", os.fsencode(name), found)], [], named=True)
    folders: dict[str, dict[str, Found]] = {}
    for item in found:
        folder, _, name = item.path[len(root) :].lstrip("/").rpartition("/")
        if not name.endswith(_FOLDER_MARKER):
            folders.setdefault(folder, {})[name] = item
    groups = []
    for folder, objects in folders.items():
        names = sorted(objects)
        groups.append(_group(folder, names)._replace(objects=[objects[n] for n in names]))
    walked = ["", *finder.folders_below(root)] if root == pattern else []
    return _sorted_search(root, groups, [name for name in walked if _is_wanted(name.split("/"))])


def _sorted_search(
    root: str, groups: Iterable[_FileGroup], walked: list[str]
) -> FolderSearch | None:
    """Sort by top subfolder, and then by a folder's whole path, so a/b-c comes before a/b/c."""
    filled = [group for group in groups if group.names]
    filled.sort(key=lambda group: (group.folder.partition("/")[0], group.folder))
    return FolderSearch(root, filled, walked) if filled else None


def _walk(root: str, folder: str, above: tuple[tuple[int, int], ...] = ()) -> Iterator[_FileGroup]:
    """The files of a folder and of each below it, even an empty one. Links are followed."""
    path = os.path.join(root, folder)
    status = os.stat(path)
    identity = (status.st_dev, status.st_ino)
    if identity in above:  # a link back to a parent
        return
    names, subfolders = _entries(path, _is_shown)
    yield _group(folder, names)
    del names
    for name in subfolders:
        yield from _walk(root, os.path.join(folder, name), (*above, identity))


def _matches(root: str, pattern: str) -> Iterable[_FileGroup]:
    """A glob's files, and those in its folders. Its last part is matched as a folder is listed."""
    above, _, last = pattern.rpartition("/")
    last = last or "*"
    parents = {name.rstrip("/") for name in glob_below(root, above + "/")} if above else set()
    if set(above.split("/")) <= {"", "**"}:
        parents.add("")
    shows_hidden = last.startswith(".")
    fits = re.compile(fnmatch.translate(last)).match

    def takes(name: str) -> bool:
        is_allowed = name not in _CLUTTER if shows_hidden else _is_shown(name)
        return is_allowed and fits(name) is not None

    groups: dict[str, _FileGroup] = {}
    for parent in sorted(parents):
        if parent in groups or not _CLUTTER.isdisjoint(parent.split("/")):
            continue  # ** matches a folder and its files alike
        files, subfolders = _entries(os.path.join(root, parent), takes)
        groups[parent] = _group(parent, files)
        for name in subfolders:
            walked = _walk(root, os.path.join(parent, name))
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


def _group(folder: str, names: list[str]) -> _FileGroup:
    names.sort()
    return _FileGroup(folder, os.fsencode("/".join(names)), [])


def _is_shown(name: str) -> bool:
    if name.startswith((".", "ringfeed-")):
        return name[0] != "." and not CACHE_FOLDER.fullmatch(name)
    return name not in _CLUTTER


def _is_wanted(parts: Iterable[str]) -> bool:
    return all(map(_is_shown, parts))


def pack(searches: Sequence[FolderSearch]) -> Listing:
    """Join searches into one `Listing`, below the folder that they have in common."""
    start = _common_start([each.root and each.root.removesuffix("/") + "/" for each in searches])
    root = start.removesuffix("/") or start
    groups, roots, walked = [], [], list[str]()
    for search in searches:
        between = search.root[len(root) :].lstrip("/")
        for group in search.groups:
            groups.append(group._replace(folder=f"{between}/{group.folder}".strip("/")))
        walked += (f"{between}/{folder}".strip("/") for folder in search.walked)
        if not search.named:
            roots.append(between)
    tops = {folder.partition("/")[0] for folder in (*walked, *(group.folder for group in groups))}
    subfolders = tuple(sorted(tops - {""}))
    columns = _name_columns(groups, subfolders)
    objects = [item for group in groups for item in group.objects]
    stores = tuple(dict.fromkeys(item.store for item in objects))
    if objects:
        if len(objects) < len(columns["name"]):
            raise ValueError(
                "Some of the files are on a disk and some in a store, so they have no common "
                "folder. Read each kind by itself, and mix() them."
            )
        columns |= _object_columns(objects, stores)
    return Listing(
        root,
        1,  # the size, which is measured once it is known which files are rows
        filesystem=stores[0] if stores else None,
        entries=pa.RecordBatch.from_arrays(list(columns.values()), list(columns)),
        subfolders=subfolders,
        stores=stores,
        roots=tuple(roots),
        walked=tuple(walked),
        is_list=len(searches) > 1,
    )


def _name_columns(groups: list[_FileGroup], subfolders: tuple[str, ...]) -> dict[str, pa.Array]:
    number_of = {"": AT_THE_TOP} | {name: number for number, name in enumerate(subfolders)}
    data, lengths, numbers = bytearray(), array("q", [0]), array("i")
    for group in groups:
        prefix = os.fsencode(group.folder + "/") if group.folder else b""
        names = group.names.split(b"/")
        data += prefix
        data += group.names.replace(b"/", prefix)
        lengths.extend([len(prefix) + len(name) for name in names])
        numbers += array("i", [number_of[group.folder.partition("/")[0]]]) * len(names)
    offsets, count = pa.py_buffer(np.cumsum(lengths)), len(numbers)
    return {
        "name": pa.Array.from_buffers(
            pa.large_binary(), count, [None, offsets, pa.py_buffer(data)]
        ),
        "subfolder": pa.Array.from_buffers(pa.int32(), count, [None, pa.py_buffer(numbers)]),
    }


def _object_columns(objects: list[Found], stores: tuple[Any, ...]) -> dict[str, pa.Array]:
    number_of = {store: number for number, store in enumerate(stores)}
    versions = [item.version for item in objects if isinstance(item.version, ObjectVersion)]
    return {
        "size": pa.array([item.size for item in objects], pa.int64()),
        "modified_ns": pa.array([version.modified_ns for version in versions], pa.int64()),
        "tag": pa.array([version.tag for version in versions], pa.large_string()),
        "store": pa.array([number_of[item.store] for item in objects], pa.int32()),
    }


def sample_of(folder: Folder) -> list[Found]:
    """A few files from all over a local folder, for `refuse_lfs_pointers`."""
    step = max(1, folder.count // _FOLDER_CHECKS)
    found = []
    for name in [] if folder.is_remote else folder.names(range(0, folder.count, step)):
        with suppress(OSError):  # whoever reads the file reports this
            found.append(Found(folder.path_of(name), os.path.getsize(folder.path_of(name)), None))
    return found
