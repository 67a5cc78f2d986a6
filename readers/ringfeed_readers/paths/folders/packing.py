"""From searches to one `Folder`, below the folder that they have in common."""

import os
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...files.versions import ObjectVersion
from ...folder import AT_THE_TOP, Folder
from ..names import Found
from .search import Group, Search


def pack(searches: Sequence[Search]) -> Folder:
    root = _common_folder({search.root for search in searches})
    groups = list(_groups_below(root, searches))
    tops = {group.folder.partition("/")[0] for group in groups}
    for search in searches:
        if search.root == root:
            tops.update(search.subfolders)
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
    return Folder(
        root,
        1,  # until it is known which files are rows
        filesystem=stores[0] if stores else None,
        entries=pa.RecordBatch.from_arrays(list(columns.values()), list(columns)),
        subfolders=subfolders,
        stores=stores,
        searched=not all(search.named for search in searches),
    )


def _common_folder(roots: set[str]) -> str:
    """They may be URIs, which `os.path.commonpath` would spoil.

    >>> _common_folder({"s3://b/train/cat", "s3://b/train/cow"}), _common_folder({"/a", "/b"})
    ('s3://b/train', '/')
    """
    common = os.path.commonprefix([root and root.removesuffix("/") + "/" for root in roots])  # noqa: RUF071
    folder, slash, _ = common.rpartition("/")
    return folder or slash


def _groups_below(root: str, searches: Sequence[Search]) -> Iterator[Group]:
    for search in searches:
        between = search.root[len(root) :].lstrip("/")
        for group in search.groups:
            yield group._replace(folder=f"{between}/{group.folder}".strip("/"))


def _name_columns(groups: list[Group], subfolders: tuple[str, ...]) -> dict[str, pa.Array]:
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
