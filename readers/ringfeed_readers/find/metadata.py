"""A media folder's `metadata.csv`, `.jsonl` or `.parquet`, as on the Hugging Face Hub."""

import os
import posixpath
import re
from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa

from ..errors import Doubt, ReadError
from ..io.file import File
from ..reader import Source
from ..registry import registry
from ..schemas import conform, settle

NAMES = r"(^|/)metadata\.(csv|jsonl|parquet)$"
_FILE_NAME = "file_name"
_LINE_BYTES = 1 << 20


class Metadata(NamedTuple):
    files: tuple[File, ...]
    names: pa.Array  # the file that each entry is about, as a `Folder` names it
    entries: dict[str, pa.Array]  # the other columns


def read_metadata(
    found: list[File], prefix: str, types: Mapping[str, pa.DataType]
) -> Metadata | None:
    """The entries of those tables that have a `file_name`. All of them lie below `prefix`."""
    headings = {file: _heading(file) for file in found if file.size}
    files = tuple(file for file, heading in headings.items() if _FILE_NAME in heading)
    if not files:
        return None
    format, *others = {_format_of(file) for file in files}
    if others:
        cause = f"holds metadata both as {format} and as {others[0]}"
        raise Doubt(prefix, cause, remedy="Keep one of them.")
    own = {name: type for name, type in types.items() if name in headings[files[0]]}
    own[_FILE_NAME] = pa.large_string()
    source = Source(
        files, types=own, sample_bytes=sum(file.size or 0 for file in files) * len(files)
    )
    reader = registry.create(format, source, **({"header": True} if format == "csv" else {}))
    schema = settle(reader.schema(), source)
    names, batches = [], [pa.RecordBatch.from_pylist([], schema)]
    for split in reader.splits():
        folder = posixpath.dirname(split.file.path.removeprefix(prefix))
        for batch in reader.read(split, schema):
            batches.append(conform(batch, schema, split.file, source))
            column = batches[-1].column(_FILE_NAME)
            if column.null_count:
                raise ReadError(split.file.path, "an entry has no file_name", remedy="Remove it.")
            names.append(
                pa.array([_below(folder, n) for n in column.to_pylist()], pa.large_binary())
            )
    entries = dict(zip(schema.names, pa.concat_batches(batches).columns, strict=True))
    del entries[_FILE_NAME]
    return Metadata(files, pa.chunked_array(names, pa.large_binary()).combine_chunks(), entries)


def _format_of(file: File) -> str:
    return file.path.rpartition(".")[2].lower()


def _heading(file: File) -> list[str]:
    """A table's column names. Text is only split, as another table may need options."""
    if _format_of(file) == "parquet":
        names: list[str] = registry.create("parquet", Source((file,))).schema().names
        return names
    with file.open_binary(0, _LINE_BYTES) as opened:
        line = opened.readline(_LINE_BYTES).decode("utf-8-sig", "replace")
    words = re.findall(r'"([^"]*)"\s*:' if _format_of(file) == "jsonl" else r'[^",;|\t]+', line)
    return [word.strip() for word in words]


def _below(folder: str, name: str) -> bytes:
    return os.fsencode(posixpath.normpath(posixpath.join(folder, name.replace("\\", "/"))))
