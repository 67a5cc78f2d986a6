"""The encoded bytes of a column's images, whether it holds them or names their files."""

import errno
import os
import stat
from typing import Any, NamedTuple

import pyarrow as pa

from ringfeed_readers.errors import printable, read_error

from .spec import Image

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
