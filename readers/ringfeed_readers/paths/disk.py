"""From a local path or pattern to the files there."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import ReadError, read_error
from ..files.versions import LocalVersion
from .names import Found, Takes, matched_data, split_pattern
from .wildcards import glob_below

_INHERITED = re.compile(r"-|/dev/stdin|/(?:dev|proc/self)/fd/(\d+)")


def descriptor_of(path: str) -> int | None:
    inherited = _INHERITED.fullmatch(path)
    return int(inherited[1] or 0) if inherited else None


def match_on_disk(pattern: str, takes: Takes) -> list[Found]:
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
        names = sorted(glob_below(root, rest), key=_parts)
        data = matched_data(names, rest, takes)
        found = (item for name in data for item in _visit(os.path.join(root, name), root, takes))
        by_path = {item.path: item for item in found}  # ** matches a folder and its files alike
        return list(by_path.values())
    except OSError as error:
        raise read_error(error, error.filename or pattern, "can't be read") from error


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


def absolute(path: str) -> str:
    return str(Path(path).absolute())  # abspath would resolve ".." wrongly past a link


def _parts(path: str) -> list[str]:
    return path.split(os.sep)
