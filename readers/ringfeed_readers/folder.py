"""Many small files as one `File`, so that a million of them cost no Python object each."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from .errors import read_error
from .io.file import File
from .io.versions import ObjectVersion
from .reader import SAMPLE_FILES

AT_THE_TOP = -1  # the subfolder number of a file that is in no subfolder


@dataclass(frozen=True, slots=True, kw_only=True)
class Folder(File):
    """The files below `path`, in order. Its `size` is estimated from a sample of them.

    `entries` has a row for each file: its `name` below the folder as bytes, and the number of its
    top `subfolder`. In a store, a row also has the `size`, `modified_ns`, `tag` and number of the
    `store`.
    """

    entries: pa.RecordBatch = field(compare=False, repr=False)
    subfolders: tuple[str, ...] = field(default=(), repr=False)  # sorted, and with empty ones
    stores: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    searched: bool = True  # False if the user named every file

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

    def object(self, index: int) -> File:
        """The `File` of one entry of a folder in a store, with the version that was listed."""
        (entry,) = self.entries[index : index + 1].to_pylist()
        path, store = self.path_of(entry["name"]), self.stores[entry["store"]]
        version = ObjectVersion(entry["modified_ns"], entry["tag"])
        return File(path, entry["size"], filesystem=store, version=version)

    def measured(self) -> "Folder":
        """This folder with its `size` estimated, which is the same for any copy, and never 0."""
        count = min(self.count, SAMPLE_FILES)
        sample = [number * self.count // count for number in range(count)]
        if self.is_remote:
            sizes = [self.object(index).size or 0 for index in sample]
        else:
            sizes = [_size_on_disk(self.path_of(name)) for name in self.names(sample)]
        return replace(self, size=max(1, sum(sizes) * self.count // max(1, count)))


def _size_on_disk(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:  # whoever reads the file reports this
        return 0
    except OSError as error:
        raise read_error(error, path, "can't be read") from error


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
    start = os.path.commonprefix(paths)  # noqa: RUF071  (they may be URIs)
    return start[: start.rfind("/") + 1]
