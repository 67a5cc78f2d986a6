"""The `files` format."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pyarrow as pa

from ...errors import ReadError, damaged
from ...folder import Folder
from ...indexed import Indices
from ...places import PlacedReader, Places
from ...reader import Source
from ..common import no_columns, refused_rows
from .contents import Contents, array_of, from_disk, from_store
from .selection import MEDIA, check_labels, checked_suffixes, has_labels, select

_FIXED_ROW_BYTES = 24  # a label, and two offsets
_TEXT = (pa.string(), pa.large_string(), pa.string_view())


class FilesFormat(PlacedReader):
    """A row for each file: its `path`, its `bytes`, and the `label` of its top subfolder.

    >>> import ringfeed
    >>> for name in ("dog", "cat"):
    ...     (tmp_path / name).mkdir()
    ...     _ = (tmp_path / name / "0.jpg").write_bytes(name.encode())
    >>> ringfeed.read(tmp_path).head().to_pydict()
    {'path': ['cat/0.jpg', 'dog/0.jpg'], 'bytes': [b'cat', b'dog'], 'label': [0, 1]}
    """

    suffixes = MEDIA
    takes_folder = True

    def __init__(self, source: Source, suffixes: str | Iterable[str] | None = None) -> None:
        found = source.files[0] if source.files else None
        if not isinstance(found, Folder):
            raise ValueError("The files format needs a folder that holds files, and not a pipe.")
        endings = None if suffixes is None else checked_suffixes(suffixes)
        self._folder = select(found, endings).measured()
        super().__init__(replace(source, files=(self._folder,)))
        fields = [pa.field("path", pa.large_string()), pa.field("bytes", pa.large_binary())]
        if has_labels(self._folder):
            names = json.dumps([_as_text(os.fsencode(name)) for name in found.subfolders])
            fields.append(pa.field("label", pa.int64(), metadata={"names": names}))
        self._schema = pa.schema(fields)
        wanted = self._schema.names if source.columns is None else source.columns
        self._taken = pa.schema([self._schema.field(n) for n in wanted if n in self._schema.names])
        if "label" in self._taken.names:
            check_labels(self._folder)

    def schema(self) -> pa.Schema:
        return self._schema

    def __len__(self) -> int:
        return self._folder.count

    def row_bytes(self) -> int:
        offsets, _ = self._folder.name_buffers()
        contents = (self._folder.size or 0) if "bytes" in self._taken.names else 0
        return _FIXED_ROW_BYTES + (offsets[-1] + contents) // len(self)

    def identity(self) -> str:
        """The names below the folder and the labels' names, which a move leaves as they are."""
        offsets, data = self._folder.name_buffers()
        digest = hashlib.sha256(offsets)
        digest.update(data[: offsets[-1]])
        if "label" in self._taken.names:
            digest.update(os.fsencode("/".join(self._folder.subfolders)))
        return f"{len(self)}, {digest.hexdigest()[:16]}"

    def places(self, indices: Indices) -> Places:
        paths = list(map(self._folder.path_of, self._folder.names(indices.tolist())))
        return Places(paths, np.arange(len(indices)), np.zeros_like(indices))

    def take(self, indices: Indices) -> pa.RecordBatch:
        names, columns = self._folder.names(indices.tolist()), {}
        if "bytes" in self._taken.names:
            columns["bytes"], kept = self._contents(indices, names)
            indices, names = indices[kept], [names[number] for number in kept]
        if "path" in self._taken.names:
            paths = [name if name.isascii() else _as_text(name).encode() for name in names]
            ends = [0, *accumulate(map(len, paths))]
            columns["path"] = array_of(pa.large_string(), ends, b"".join(paths))
        if "label" in self._taken.names:
            labels = pa.py_buffer(self._folder.subfolder_numbers()[indices].astype(np.int64))
            columns["label"] = pa.Array.from_buffers(pa.int64(), len(indices), [None, labels])
        if not columns:
            return no_columns(len(indices))
        arrays = [columns[name] for name in self._taken.names]
        return pa.RecordBatch.from_arrays(arrays, schema=self._taken)

    def _contents(self, indices: Indices, names: list[bytes]) -> Contents:
        folder, limit = self._folder, self.source.max_record_bytes
        if folder.is_remote:
            values, kept = from_store(folder, indices.tolist(), limit)
        else:
            values, kept = from_disk(folder, names, limit)
        if self.source.types.get("bytes") not in _TEXT:
            return Contents(values, kept)
        refused = set(refused_rows(values, _is_text))  # the caller's cast couldn't name the file
        for row in sorted(refused):
            remedy = 'Leave "bytes" out of schema=, or choose the files with suffixes=.'
            damaged(ReadError(folder.path_of(names[kept[row]]), "is not UTF-8", remedy=remedy))
        if not refused:
            return Contents(values, kept)
        rows = [row for row in range(len(kept)) if row not in refused]
        return Contents(values.take(np.array(rows, np.int64)), [kept[row] for row in rows])


def _is_text(values: pa.Array) -> bool:
    try:
        values.view(pa.large_string()).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _as_text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")
