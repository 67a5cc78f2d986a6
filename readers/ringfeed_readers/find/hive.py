"""Hive partition keys: `key=value` folders, as columns."""

import os
import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import unquote

import pyarrow as pa

from ..errors import ReadError
from ..io.file import File

_KEY = re.compile(r"([^=]+)=(.*)", re.DOTALL)
_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")  # only what prints back as it was written


def keys_of(path: str, root: str | None, *, above: bool) -> tuple[tuple[str, str | None], ...]:
    """The partition keys in the folders of `path` below `root`, the folder that was searched.

    With `above`, the unbroken run of `key=value` folders that ends at `root` counts too.

    >>> keys_of("/lr=3/logs/year=2024/city=S%C3%A3o/a.parquet", "/lr=3/logs/year=2024", above=True)
    (('year', '2024'), ('city', 'São'))
    """
    if "=" not in path:
        return ()
    folders = path.replace(os.sep, "/").split("/")[:-1]
    if root is None:
        start = len(folders)
    elif root:
        start = len(root.rstrip("/").split("/"))
    else:
        start = 0
    while above and start and _KEY.fullmatch(folders[start - 1]):
        start -= 1
    keys: dict[str, str | None] = {}
    for key in filter(None, map(_KEY.fullmatch, folders[start:])):
        try:
            name, value = (unquote(text, errors="strict") for text in key.groups())
            (name + value).encode()
        except UnicodeError:
            cause = f"the partition folder {key[0]!r} is not UTF-8"
            raise ReadError(path, cause, remedy="Rename it.") from None
        keys[name] = None if value == _NULL else value
    return tuple(keys.items())


def key_types(files: Iterable[File]) -> dict[str, pa.DataType]:
    """Each key's type: int64 if every value is written as one, and string otherwise."""
    types: dict[str, pa.DataType] = {}
    for name, text in dict.fromkeys(key for file in files for key in file.keys):
        types.setdefault(name, pa.int64())
        if text is not None and not (_INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63):
            types[name] = pa.string()
    return types


@dataclass(frozen=True)
class PartitionKeys:
    """Adds partition columns to batches. It keeps each key's value as a typed array of one."""

    values: Mapping[tuple[str, str | None], pa.Array]

    @classmethod
    def parse(cls, files: Iterable[File], schema: pa.Schema) -> "PartitionKeys":
        types, values = {field.name: field.type for field in schema}, {}
        for key, path in {key: file.path for file in files for key in file.keys}.items():
            name, text = key
            if name in types and text is not None:
                try:
                    values[key] = _parse(text, types[name])
                except pa.ArrowException:
                    cause = f'column "{name}" is {types[name]}, but its folder says {text!r}'
                    remedy = f'Pass schema={{"{name}": pa.string()}}.'
                    raise ReadError(path, cause, remedy=remedy) from None
        return cls(values)

    def add_to(self, batch: pa.RecordBatch, file: File) -> pa.RecordBatch:
        """The batch with its file's keys. Values that the file itself stores are kept."""
        for key in file.keys:
            if (value := self.values.get(key)) is not None:
                name, _ = key
                index = batch.schema.get_field_index(name)
                if index < 0:
                    batch = batch.append_column(name, pa.repeat(value[0], len(batch)))
                elif batch.column(index).null_count == len(batch):
                    batch = batch.set_column(index, name, pa.repeat(value[0], len(batch)))
        return batch


def _parse(text: str, type: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(type):
        return _parse(text, type.value_type).dictionary_encode().cast(type)
    data = text.encode()
    offsets = pa.py_buffer(struct.pack("=ii", 0, len(data)))
    array = pa.Array.from_buffers(pa.string(), 1, [None, offsets, pa.py_buffer(data)])
    return array if type == pa.string() else array.cast(type)
