"""A column of encoded media: bytes, Hugging Face's `struct<bytes, path>`, or paths below a root.

Media are shuffled while still encoded, each in a struct with what would name it if it were bad.
A file that a path names is opened only when its batch is built. A struct's absolute path needs no
root, as a folder of videos gives those.
"""

import errno
import io
import os
import stat
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import Doubt, ReadError, printable, read_error
from ringfeed_readers.memory import BINARY_TYPES, TEXT_TYPES

from .columns import SchemaColumns, plain, plain_type, wrap
from .specs import Provenance

_NAMING_COLUMNS = ("__key__", "path")  # an error quotes the first of them that holds text
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class BadMedia(Exception):
    """One row's file is at fault, and not the machine. The cause completes "the image ...".

    With a `remedy` the file is sound, so it is never skipped.
    """

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.remedy = remedy


class EncodedColumn:
    """The column as `owner` finds it in one schema. It is the shared part of each bound spec."""

    def __init__(self, owner: str, name: str, root: str | None, columns: SchemaColumns) -> None:
        self.owner, self.name, self.root = owner, name, root
        column, _ = columns.find(name)
        self._path, kind = column.path, column.type
        for index in column.path[1:]:
            if pa.types.is_struct(kind):  # a list of structs holds no media, and is refused
                kind = kind.field(index).type
        self._check_type(plain_type(kind))
        texts = [field.name for field in columns.schema if field.type in TEXT_TYPES]
        self.naming = next((name for name in _NAMING_COLUMNS if name in texts), None)
        self.shares: Hashable = EncodedColumn, column.path

    def prepare(self, chunk: pa.RecordBatch, provenance: Provenance) -> pa.Array:
        """Return the array that `EncodedRows` takes, in any selection of its rows."""
        encoded, rows = chunk.column(self._path[0]), len(chunk)
        for index in self._path[1:]:
            encoded = encoded.flatten()[index]
        members = {
            "encoded": encoded,
            "file": _repeated(os.fsencode(provenance.file), rows),
            "skips": wrap(np.full(rows, provenance.skips), pa.uint8()),
            "name": chunk.column(self.naming) if self.naming else pa.nulls(rows),
        }
        return pa.StructArray.from_arrays(list(members.values()), list(members))

    def _check_type(self, kind: pa.DataType) -> None:
        if kind in TEXT_TYPES and self.root is None:
            raise TypeError(
                f"{self.owner}: column {self.name!r} holds text. If those are paths, pass root= "
                "with the folder that they lie in."
            )
        if not (_is_bytes(kind) or kind in TEXT_TYPES or _is_bytes_or_path(kind)):
            raise TypeError(
                f"{self.owner}: column {self.name!r} is {printable(str(kind))}. Name a column of "
                "encoded bytes, of struct<bytes, path>, or of paths below root=."
            )


class EncodedRows:
    """Some prepared rows, each of which can be opened. `data` is null where a row has no bytes."""

    def __init__(self, column: EncodedColumn, prepared: pa.Array) -> None:
        self._column, self._prepared = column, prepared
        data, paths = plain(prepared.field("encoded")), pa.nulls(len(prepared))
        if data.type in TEXT_TYPES:
            data, paths = paths, data
        elif pa.types.is_struct(data.type):
            members = dict(zip(data.type.names, data.flatten(), strict=True))
            data, paths = plain(members["bytes"]), members.get("path", paths)
        self.data = data if data.type == pa.large_binary() else data.cast(pa.large_binary())
        self._paths = paths

    def __len__(self) -> int:
        return len(self.data)

    def open(self, row: int) -> BinaryIO:
        """Return the row's file, which can seek, or raise `BadMedia`. The caller closes it."""
        if (data := self.data[row].as_py()) is not None:
            return io.BytesIO(data)
        if (path := self._full_path(row)) is None:
            raise BadMedia("is null")
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise BadMedia("is not a file")
            return open(path, "rb")
        except OSError as error:
            folder = self._column.root or os.path.dirname(path)  # if it is gone, no row is at fault
            if error.errno in _NO_SUCH_FILE and os.path.isdir(folder):
                raise BadMedia("does not exist") from None
            raise read_error(error, path, "can't be read") from error

    def read_all(self, skipped: dict[int, ReadError]) -> pa.Array:
        """Return every row's bytes. A row is null if it has none, or has been skipped."""
        if not self.data.null_count or self._paths.null_count == len(self):
            return self.data
        files: list[bytes | None] = [None] * len(self)
        for row in range(len(self)):
            with self.blaming(row, skipped), self.open(row) as file:
                try:
                    files[row] = file.read()
                except OSError as error:
                    raise read_error(error, file.name, "can't be read") from error
        return pa.array(files, pa.large_binary())

    @contextmanager
    def blaming(self, row: int, skipped: dict[int, ReadError]) -> Iterator[None]:
        """Raise `BadMedia` as the row's `ReadError`, or add that to `skipped` if it may be."""
        try:
            yield
        except BadMedia as bad:
            members = self._prepared[row].as_py()
            file, where = self._place(row, members)
            noun = "file" if self._column.owner == "probe" else self._column.owner.lower()
            cause = f'in column "{self._column.name}" of {where}, the {noun} {bad}'
            if bad.remedy is not None:
                raise Doubt(file, cause, remedy=bad.remedy) from None
            if not members["skips"]:
                remedy = 'To leave it out, pass on_error="skip".'
                raise ReadError(file, cause, remedy=remedy) from None
            skipped.setdefault(row, ReadError(file, cause))

    def _full_path(self, row: int) -> str | None:
        """The file of a row that has no bytes, or None if it has no path either."""
        column = self._column
        if (path := self._paths[row].as_py()) is None:
            return None
        if column.root is None and not os.path.isabs(path):
            raise ValueError(
                f"{column.owner}: a row of column {column.name!r} has no bytes, only the path "
                f"{path!r}. Pass root= with the folder that the files lie in."
            )
        # The path that is checked is the one that is opened, so ".." never follows a link.
        root = column.root or "/"
        full: str = os.path.normpath(os.path.join(root, path))
        if "\0" in full or not full.startswith(os.path.join(root, "")):
            raise BadMedia(f"has a path that is not below root={root!r}")
        return full

    def _place(self, row: int, members: dict[str, Any]) -> tuple[str, str]:
        """The nearest thing to a file of the row's own, and words for the row."""
        file, name, path = os.fsdecode(members["file"]), members["name"], self._paths[row].as_py()
        root, naming = self._column.root, self._column.naming
        if path is not None and not self.data[row].is_valid:
            return os.path.join(root or "", path), f"its row in {file}"
        if name is not None and file.endswith("/") and naming == "path":
            return file + name, "its row"
        if name is not None:
            return file, f'the row whose {naming} is "{name}"'
        return file, f'the row whose path is "{path}"' if path else "a row"


def checked_root(owner: str, root: Any) -> str | None:
    """Check `root=`, and return it as an absolute path."""
    if root is None:
        return None
    if not isinstance(root, (str, os.PathLike)):
        raise TypeError(f"{owner}'s root must be a folder's path, not {root!r}.")
    path = os.fsdecode(root)
    if "://" in path:
        raise ValueError(
            f"{owner}'s root must be on a local or mounted disk. For files in a store, "
            'read their folder with format="files".'
        )
    return os.path.abspath(os.path.expanduser(path))


def _repeated(value: bytes, rows: int) -> pa.Array:
    """`pa.repeat` would make each worker import pandas."""
    offsets = pa.py_buffer(np.arange(rows + 1) * len(value))
    return pa.Array.from_buffers(
        pa.large_binary(), rows, [None, offsets, pa.py_buffer(value * rows)]
    )


def _is_bytes(kind: pa.DataType) -> bool:
    return kind in (*BINARY_TYPES, pa.null()) or bool(pa.types.is_fixed_size_binary(kind))


def _is_bytes_or_path(kind: pa.DataType) -> bool:
    if not pa.types.is_struct(kind):
        return False
    members = {field.name: plain_type(field.type) for field in kind}
    has_bytes = "bytes" in members and _is_bytes(members["bytes"])
    return has_bytes and members.get("path", pa.null()) in (*TEXT_TYPES, pa.null())
