"""The `files` format: a row for each sample in a folder, with the bytes of its files."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ..errors import ReadError, Unavailable, damaged, ignoring_damage
from ..find.folders import Folder, Listing
from ..find.media import ABSENT, MEDIA, VIDEO, Choices, ends_with, find_samples
from ..io.file import File
from ..io.streams import read_fully
from ..io.versions import opening_failed, resized
from ..memory import BINARY_TYPES, TEXT_TYPES, Indices, Mask, allocate, int64_array
from ..places import Places
from ..reader import IndexedReader, Source
from ..schemas import conform
from .common import no_columns, refused_rows
from .json_types import is_json, parse_cells

_REFERENCE = pa.struct({"bytes": pa.large_binary(), "path": pa.large_string()})
_FIXED_ROW_BYTES = 24  # a label, and two offsets
_AT_ONCE = 32  # objects that are fetched side by side
_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # a blocking open of a FIFO would wait for a writer

# The bytes of some files, and each one's index among those asked for. The others were `damaged`.
_Contents: TypeAlias = tuple[pa.Array, list[int]]


class FilesFormat(IndexedReader):
    """A row for each sample: its `path`, its `bytes`, its `label`, its sidecars and its metadata.

    >>> import ringfeed
    >>> for name in ("dog", "cat"):
    ...     (tmp_path / name).mkdir()
    ...     _ = (tmp_path / name / "0.jpg").write_bytes(name.encode())
    >>> ringfeed.read(tmp_path).head().to_pydict()
    {'path': ['cat/0.jpg', 'dog/0.jpg'], 'bytes': [b'cat', b'dog'], 'label': [0, 1]}

    Without `load`, a file is a struct of null `bytes` and its `path`, in which a decoder can seek.
    """

    suffixes = MEDIA

    def __init__(
        self,
        source: Source,
        suffixes: str | Iterable[str] | None = None,
        classes: Sequence[str] | None = None,
        skip_unmatched: bool = False,
        load: bool | None = None,
    ) -> None:
        endings = None if suffixes is None else _checked_suffixes(suffixes)
        names = None if classes is None else _checked_classes(classes)
        samples = find_samples(source, Choices(endings, names, bool(skip_unmatched)))
        self._folder, self._stems = samples.rows.measured(), samples.stems
        fields = {"path": pa.field("path", pa.large_string())}
        for name, column in samples.columns.items():
            loads = _loads_by_default(column.files) if load is None else load
            is_bytes = loads or source.types.get(name, _REFERENCE) != _REFERENCE
            fields[name] = pa.field(name, pa.large_binary() if is_bytes else _REFERENCE)
        if samples.has_labels:
            texts = json.dumps([_as_text(os.fsencode(name)) for name in self._folder.subfolders])
            fields["label"] = pa.field("label", pa.int64(), metadata={"names": texts})
        columns, self._entries = dict(samples.columns), {}
        for name, column in samples.sidecars.items():
            own = f"sidecar.{name}" if name in fields else name
            fields[own], columns[own] = pa.field(own, pa.large_binary()), column
        for name, values in samples.entries.items():
            own = f"metadata.{name}" if name in fields else name
            fields[own], self._entries[own] = pa.field(own, values.type), values
        self._schema = pa.schema(fields.values())
        wanted = fields if source.columns is None else source.columns
        self._taken = [name for name in wanted if name in fields]
        self._entries = {name: self._entries[name] for name in self._taken if name in self._entries}
        self._columns = {
            name: column._replace(
                files=self._folder if column.files is samples.rows else column.files.measured()
            )
            for name, column in columns.items()
            if name in self._taken
        }
        self._is_labelled = samples.has_labels and "label" in self._taken
        # A cache's key covers the source's files, so every file that a row draws on is among them.
        others = [own.files for own in self._columns.values() if own.files is not self._folder]
        super().__init__(replace(source, files=(self._folder, *others, *samples.tables)))

    def schema(self) -> pa.Schema:
        return self._schema

    def __len__(self) -> int:
        return self._folder.count

    def row_bytes(self) -> int:
        offsets, _ = self._folder.name_buffers()
        size = offsets[-1] + sum(values.nbytes for values in self._entries.values())
        # A file that isn't loaded counts too, so that a disk and a store give the same order.
        size += sum(column.files.size or 0 for column in self._columns.values())
        return _FIXED_ROW_BYTES + size // len(self)

    def identity(self) -> str:
        """Hash the names below the folder and the labels' names, which a move doesn't change."""
        offsets, data = self._folder.name_buffers()
        digest = hashlib.sha256(offsets)
        digest.update(data[: offsets[-1]])
        if self._is_labelled:
            digest.update(os.fsencode("/".join(self._folder.subfolders)))
        return f"{len(self)}, {digest.hexdigest()[:16]}"

    def row_places(self, indices: Indices) -> Places:
        paths = list(map(self._folder.path_of, self._folder.names(indices.tolist())))
        return Places(paths, np.arange(len(indices)), np.zeros_like(indices))

    def take(self, indices: Indices) -> pa.RecordBatch:
        arrays, is_sound = {}, np.ones(len(indices), bool)
        for name in self._taken:
            if name in self._columns:
                arrays[name] = self._file_column(name, indices, is_sound)
            elif name in self._entries:
                arrays[name] = self._entries[name].take(int64_array(indices))
            elif name == "label":
                arrays[name] = int64_array(
                    self._folder.subfolder_numbers()[indices].astype(np.int64)
                )
            elif self._stems is None:
                arrays[name] = _texts(self._folder.names(indices.tolist()))
            else:
                arrays[name] = _texts([self._stems[index].as_py() for index in indices.tolist()])
        if not arrays:
            return no_columns(len(indices))
        fields = [self._schema.field(name).with_type(array.type) for name, array in arrays.items()]
        batch = pa.RecordBatch.from_arrays(list(arrays.values()), schema=pa.schema(fields))
        return batch if is_sound.all() else batch.take(int64_array(np.flatnonzero(is_sound)))

    def _file_column(self, name: str, indices: Indices, is_sound: Mask) -> pa.Array:
        """A column with a value for each index. A row whose file is damaged stops being sound."""
        files, numbers = self._columns[name]
        numbers = indices if numbers is None else numbers[indices]
        rows = np.flatnonzero(is_sound & (numbers != ABSENT))
        is_sound[rows] = False
        is_reference = self._schema.field(name).type == _REFERENCE
        read = _references if is_reference else _from_store if files.is_remote else _from_disk
        values, kept = read(files, numbers[rows].tolist(), self.source.max_record_bytes)
        rows = rows[kept]
        if not is_reference and (type := self.source.types.get(name)) is not None:
            values, kept = _converted(values, pa.field(name, type), files, numbers[rows])
            rows = rows[kept]
        is_sound[rows] = True
        if len(rows) == len(indices):
            return values
        places = np.full(len(indices), len(rows))
        places[rows] = np.arange(len(rows))
        return pa.concat_arrays([values, pa.nulls(1, values.type)]).take(int64_array(places))


def _loads_by_default(files: Folder) -> bool:
    """Videos aren't loaded, except by `format="files"`, which gives files as they are stored."""
    is_asked = isinstance(files, Listing) and not files.is_guessed and files.column is None
    return is_asked or not ends_with(files, VIDEO).true_count


def _checked_classes(classes: Iterable[str]) -> list[str]:
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, str | set | frozenset)
    names = list(classes) if is_ordered else []
    if not (names and all(isinstance(n, str) for n in names) and len({*names}) == len(names)):
        raise ValueError(f"classes must be a list of different folders' names, not {classes!r}.")
    return names


def _checked_suffixes(suffixes: str | Iterable[str]) -> tuple[str, ...]:
    """Check the option `suffixes=`, and return its endings in lower case.

    >>> _checked_suffixes(".JPG"), _checked_suffixes(["png", "_mask.tif"])
    (('.jpg',), ('png', '_mask.tif'))
    """
    given = [suffixes] if isinstance(suffixes, str) else suffixes
    endings = list(given) if isinstance(given, Iterable) else []
    if not endings or not all(isinstance(ending, str) for ending in endings):
        raise ValueError(f'suffixes must be like ".jpg" or [".jpg", ".png"], not {suffixes!r}.')
    return tuple(ending.lower() for ending in endings)


def _references(folder: Folder, indices: list[int], limit: int) -> _Contents:
    """The paths of local files, which stay unread. A store's objects come with their bytes."""
    paths = [os.fsencode(folder.prefix) + name for name in folder.names(indices)]
    if folder.is_remote:
        values, kept = _from_store(folder, indices, limit)
    else:
        kept = []
        for number, path in enumerate(paths):
            try:
                folder.check_file(path, os.stat(path))
                if _as_text(path).encode() != path:
                    cause = "has a name that isn't UTF-8"
                    raise ReadError(os.fsdecode(path), cause, remedy="Pass load=True.")
                kept.append(number)
            except (OSError, ReadError) as error:
                _report(error, path)
        values = pa.nulls(len(kept), pa.large_binary())
    members = [values, _texts([paths[number] for number in kept])]
    return pa.StructArray.from_arrays(members, fields=list(_REFERENCE)), kept


def _converted(values: pa.Array, field: pa.Field, folder: Folder, indices: Indices) -> _Contents:
    """Give files' bytes a type from `schema=`. The caller's cast couldn't name a bad file."""
    convert, kept = partial(_as_type, field), list(range(len(values)))
    if (result := convert(values)) is not None:
        return result, kept
    refused = list(refused_rows(values, convert))
    cause = "is not UTF-8" if field.type in TEXT_TYPES else f"doesn't hold exactly one {field.type}"
    for name in folder.names(indices[refused].tolist()):
        remedy = f'Mend it, or change the type of "{field.name}" in schema=.'
        damaged(ReadError(folder.path_of(name), cause, remedy=remedy))
    kept = np.delete(kept, refused).tolist()
    return convert(values.take(int64_array(np.array(kept)))), kept


def _as_type(field: pa.Field, values: pa.Array) -> pa.Array | None:
    """Bytes as JSON, a number or text, as a tar's members are read, or None if that fails."""
    if is_json(field.type):
        return parse_cells(values, field.type)
    with suppress(pa.ArrowInvalid), ignoring_damage():
        if field.type not in BINARY_TYPES:
            values = values.cast(pa.large_string())
        batch = pa.RecordBatch.from_arrays([values], [field.name])
        source = Source((), types={field.name: field.type})
        return conform(batch, pa.schema([field]), File("", 0), source).column(0)
    return None


def _from_disk(folder: Folder, indices: list[int], limit: int) -> _Contents:
    """Read whole files straight into one Arrow array."""
    prefix = os.fsencode(folder.prefix)
    usual = min((folder.size or 0) // folder.count, limit)
    buffer = allocate(len(indices) * usual * 5 // 4).data
    ends, kept = [0], []
    for number, name in enumerate(folder.names(indices)):
        try:
            buffer, end = _read_file(folder, prefix + name, buffer, ends[-1], limit)
        except (OSError, ReadError) as error:
            _report(error, prefix + name)
        else:
            ends.append(end)
            kept.append(number)
    return _array_of(pa.large_binary(), ends, buffer), kept


def _report(error: OSError | ReadError, path: bytes) -> None:
    if isinstance(error, FileNotFoundError) and os.path.islink(path):
        remedy = "Mend the link, or delete it."
        raise Unavailable(os.fsdecode(path), "is a link to nothing", remedy=remedy) from error
    damaged(error if isinstance(error, ReadError) else opening_failed(error, os.fsdecode(path)))


def _read_file(
    folder: Folder, path: bytes, buffer: memoryview, start: int, limit: int
) -> tuple[memoryview, int]:
    """Read a file into the buffer at `start`. Return the buffer, grown if need be, and the end.

    Each read asks for one byte more than the file should have, which shows if it is growing.
    """
    descriptor = os.open(path, _FLAGS)
    try:
        status = os.fstat(descriptor)
        folder.check_file(path, status)
        if status.st_size > limit:
            raise _too_large(os.fsdecode(path), status.st_size, limit)
        stop = start + status.st_size
        if stop >= len(buffer):
            larger = allocate(max(stop + 1, 2 * len(buffer))).data
            larger[:start] = buffer[:start]
            buffer = larger
        end = start + os.readv(descriptor, [buffer[start : stop + 1]])
        while end < stop and (count := os.readv(descriptor, [buffer[end : stop + 1]])):
            end += count
        if end != stop:
            raise resized(os.fsdecode(path), status.st_size, os.fstat(descriptor).st_size)
        return buffer, end
    finally:
        os.close(descriptor)


def _from_store(folder: Folder, indices: list[int], limit: int) -> _Contents:
    """Fetch whole objects side by side, straight into one Arrow array."""
    objects, kept = [], []
    for number, file in enumerate(map(folder.file, indices)):
        if (file.size or 0) > limit:
            damaged(_too_large(file.path, file.size or 0, limit))
        else:
            objects.append(file)
            kept.append(number)
    ends = [0, *accumulate(file.size or 0 for file in objects)]
    data = allocate(ends[-1]).data
    places = [data[start:stop] for start, stop in pairwise(ends)]
    with ThreadPoolExecutor(_AT_ONCE, "ringfeed-files") as threads:
        try:
            fetches = threads.map(_fetch, objects, places)
        except RuntimeError as error:  # no thread could be started
            raise Unavailable(folder.path, f"can't be fetched: {error}") from error
        list(fetches)
    return _array_of(pa.large_binary(), ends, data), kept


def _fetch(file: File, place: memoryview) -> None:
    with closing(file.open(0, file.size)) as stream:
        read_fully(stream, place)


def _too_large(path: str, size: int, limit: int) -> ReadError:
    cause = f"has {size:,} bytes, which is more than max_record_bytes ({limit:,})"
    remedy = "Raise max_record_bytes=. For long audio or video on a disk, pass load=False."
    return ReadError(path, cause, remedy=remedy)


def _array_of(type: pa.DataType, ends: list[int], data: Any) -> pa.Array:
    """Wrap bytes as a large binary or string array. `pa.array` would import pandas in workers."""
    buffers = [None, pa.py_buffer(np.array(ends, np.int64)), pa.py_buffer(data[: ends[-1]])]
    return pa.Array.from_buffers(type, len(ends) - 1, buffers)


def _texts(names: list[bytes]) -> pa.Array:
    texts = [name if name.isascii() else _as_text(name).encode() for name in names]
    return _array_of(pa.large_string(), [0, *accumulate(map(len, texts))], b"".join(texts))


def _as_text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")
