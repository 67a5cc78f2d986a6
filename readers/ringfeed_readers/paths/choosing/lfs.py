"""The pointers that Git leaves in the place of large files that it hasn't fetched."""

import os
from contextlib import suppress

from ...errors import ReadError, ignoring_damage
from ...folder import Folder
from ..names import Found

_POINTER = b"version https://git-lfs"
_POINTER_BYTES = range(50, 200)
_REMOTE_CHECKS = 2  # each takes a request
_FOLDER_CHECKS = 16


def refuse_lfs_pointers(found: list[Found]) -> None:
    small = [item for item in found if item.size is not None and item.size in _POINTER_BYTES]
    local = [item for item in small if item.store is None]
    remote = [item for item in small if item.store is not None]
    for item in local + remote[:_REMOTE_CHECKS]:
        start = b""
        with ignoring_damage(), item.stored().open_binary() as file:
            start = file.read(len(_POINTER))
        if start == _POINTER:
            cause = "is a Git LFS pointer, and not the file itself"
            raise ReadError(item.path, cause, remedy="Run `git lfs pull` in its repository.")


def sample_of(folder: Folder) -> list[Found]:
    """A few of a local folder's files, spread over it."""
    step = max(1, folder.count // _FOLDER_CHECKS)
    found = []
    for name in [] if folder.is_remote else folder.names(range(0, folder.count, step)):
        with suppress(OSError):  # whoever reads the file reports this
            found.append(Found(folder.path_of(name), os.path.getsize(folder.path_of(name)), None))
    return found
