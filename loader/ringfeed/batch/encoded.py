"""The encoded bytes of a column's images, whether it holds them or names their files."""

import errno
import os
import stat
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa

from ringfeed_readers.errors import ReadError, printable, read_error

from .columns import Columns
from .image import Image

_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class Refused(Exception):
    """One image is at fault, and not the machine. The text completes "the image ..."."""


class Encoded(NamedTuple):
    data: pa.LargeBinaryArray
    causes: dict[int, str]  # why some of its null rows are null


def check(image: Image, kind: pa.DataType) -> None:
    """Raise a TypeError unless `image` can decode a column of this type."""
    kind = _plain(kind)
    if _is_text(kind) and image.root is None:
        raise TypeError(
            f"Image: column {image.column!r} holds text. If those are paths, pass root= with "
            "the folder that they lie in."
        )
    if not (_is_bytes(kind) or _is_text(kind) or _is_bytes_or_path(kind)):
        raise TypeError(
            f"Image: column {image.column!r} is {printable(str(kind))}. Name a column of encoded "
            "bytes, of struct<bytes, path>, or of paths below root=."
        )


def encoded(image: Image, column: Any) -> Encoded:
    """`column` is an Arrow array, chunked or not, or a list of bytes or of paths."""
    if not isinstance(column, (pa.Array, pa.ChunkedArray)):
        column = pa.array(column)
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    check(image, column.type)
    column = _unwrapped(column)
    if _is_bytes(column.type):
        return Encoded(column.cast(pa.large_binary()), {})
    if _is_text(column.type):
        return _with_files(image, pa.nulls(len(column)), column)
    members = dict(zip(column.type.names, column.flatten(), strict=True))
    data = _unwrapped(members["bytes"]).cast(pa.large_binary())
    if data.null_count and "path" in members:
        return _with_files(image, data, members["path"])
    return Encoded(data, {})


def _with_files(image: Image, data: pa.Array, paths: pa.Array) -> Encoded:
    """`data`, with each null replaced by the file that its row names."""
    values, causes = data.to_pylist(), {}
    for row, path in enumerate(paths.to_pylist()):
        if values[row] is not None or path is None:
            continue
        if image.root is None:
            raise ValueError(
                f"Image: a row of column {image.column!r} has no bytes, only the path {path!r}. "
                "Pass root= with the folder that the files lie in."
            )
        try:
            values[row] = _read_below(image.root, path)
        except Refused as refusal:
            causes[row] = str(refusal)
    return Encoded(pa.array(values, pa.large_binary()), causes)


def _read_below(root: str, path: str) -> bytes:
    # The path that is checked is the one that is opened, so ".." never follows a link.
    full = os.path.normpath(os.path.join(root, path))
    if "\0" in full or not full.startswith(os.path.join(root, "")):
        raise Refused(f"has the path {path!r}, which is not below root={root!r}")
    try:
        if not stat.S_ISREG(os.stat(full).st_mode):
            raise Refused(f"has the path {full!r}, which is not a file")
        with open(full, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        if error.errno in _NO_SUCH_FILE and os.path.isdir(root):
            raise Refused(f"has the path {full!r}, which does not exist") from None
        raise read_error(error, full, "can't be read") from error


def _plain(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(kind.storage_type)
    return _plain(kind.value_type) if pa.types.is_dictionary(kind) else kind


def _unwrapped(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ExtensionArray):
        return _unwrapped(column.storage)
    if isinstance(column, pa.DictionaryArray):
        return _unwrapped(column.dictionary_decode())
    return column


def _is_bytes(kind: pa.DataType) -> bool:
    kinds = (pa.binary(), pa.large_binary(), pa.binary_view(), pa.null())
    return kind in kinds or bool(pa.types.is_fixed_size_binary(kind))


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_bytes_or_path(kind: pa.DataType) -> bool:
    if not pa.types.is_struct(kind):
        return False
    members = {field.name: _plain(field.type) for field in kind}
    path = members.get("path", pa.null())
    has_bytes = "bytes" in members and _is_bytes(members["bytes"])
    return has_bytes and (_is_text(path) or path == pa.null())


# What prepared rows carry for `Image`s: the encoded images, and what names a bad one.

_NAMING_COLUMNS = ("__key__", "path")
_FILE, _SKIPS, _NAME = range(-3, 0)  # the last columns


class Provenance(NamedTuple):
    """Where some rows were read, and whether their source skips damage."""

    file: str = ""  # or a folder, ending in "/", below which a row's `path` is its file
    skips: bool = False


class ImageColumns:
    """They come after all other prepared columns."""

    def __init__(self, schema: pa.Schema, columns: Columns, images: Iterable[Image]) -> None:
        self._paths: dict[str, tuple[int, ...]] = {}
        for image in images:
            column, _ = columns.find(image.column)
            self._paths[image.column] = column.path
            check(image, _member(pa.RecordBatch.from_pylist([], schema), column.path).type)
        texts = [field.name for field in schema if _holds_text(field.type)]
        self._naming = next((name for name in _NAMING_COLUMNS if name in texts), None)

    def added_to(
        self, others: pa.RecordBatch, batch: pa.RecordBatch, provenance: Provenance
    ) -> pa.RecordBatch:
        rows = len(batch)
        added = [_member(batch, path) for path in self._paths.values()]
        added += [pa.repeat(provenance.file, rows), pa.repeat(provenance.skips, rows)]
        added.append(batch.column(self._naming) if self._naming else pa.nulls(rows, pa.string()))
        names = [*others.schema.names, *self._paths, "file", "skips", "name"]
        return pa.RecordBatch.from_arrays([*others.columns, *added], names)

    def others(self, prepared: pa.RecordBatch) -> pa.RecordBatch:
        return prepared.select(range(self._first(prepared)))

    def encoded(self, prepared: pa.RecordBatch, image: Image) -> pa.Array:
        return prepared.column(self._first(prepared) + list(self._paths).index(image.column))

    def may_skip(self, prepared: pa.RecordBatch, row: int) -> bool:
        return bool(prepared.columns[_SKIPS][row].as_py())

    def error(self, prepared: pa.RecordBatch, image: Image, row: int, cause: str) -> ReadError:
        file, name = (prepared.columns[index][row].as_py() for index in (_FILE, _NAME))
        value = self.encoded(prepared, image)[row].as_py()
        if name is not None and file.endswith("/") and self._naming == "path":
            file, where = file + name, "its row"
        elif name is not None:
            where = f'the row whose {self._naming} is "{name}"'
        elif isinstance(value, dict) and value.get("path"):
            where = f'the row whose path is "{value["path"]}"'
        else:
            where = "a row"
        remedy = "" if self.may_skip(prepared, row) else 'To leave it out, pass on_error="skip".'
        return ReadError(file, f'in column "{image.column}" of {where}, {cause}', remedy=remedy)

    def _first(self, prepared: pa.RecordBatch) -> int:
        return int(prepared.num_columns) - len(self._paths) + _FILE


def _member(batch: pa.RecordBatch, path: tuple[int, ...]) -> pa.Array:
    column = batch.column(path[0])
    for index in path[1:]:
        column = column.flatten()[index]
    return column


def _holds_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())
