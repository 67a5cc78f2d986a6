"""The `files` format: a row for each file below a folder, labelled by its top subfolder."""

import hashlib
import json
import os
import re
import stat
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ..errors import ReadError, Unavailable, damaged
from ..find.folders import AT_THE_TOP, Folder
from ..io.file import File
from ..io.streams import read_fully
from ..io.versions import opening_failed, resized
from ..memory import TEXT_TYPES, Indices, allocate, int64_array
from ..places import Places
from ..reader import IndexedReader, Source
from .common import no_columns, refused_rows

_OF_IMAGE_FOLDER = (".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_AUDIO = (".aac", ".aif", ".aiff", ".au", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".sph", ".wav")
_MEDIA = (*_OF_IMAGE_FOLDER, ".avif", ".gif", ".jfif", *_AUDIO)
_PAPERWORK = (
    r"(^|/)((readme|licen[cs]e)(\.\w+)?|_SUCCESS|_metadata|_common_metadata)$"
    r"|\.(crc|md5|sha256)$"
)
_HELD_OUT = {"dev", "eval", "test", "testing", "val", "valid", "validation"}
_TRAINED_ON = {"train", "training"}
_NAMES_SHOWN = 3
_FIXED_ROW_BYTES = 24  # a label, and two offsets
_AT_ONCE = 32  # objects that are fetched side by side
_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # a blocking open of a FIFO would wait for a writer

# The bytes of some files, and each one's index among those asked for. The others were `damaged`.
_Contents: TypeAlias = tuple[pa.Array, list[int]]


class FilesFormat(IndexedReader):
    """A row for each file: its `path`, its `bytes`, and the `label` of its top subfolder.

    >>> import ringfeed
    >>> for name in ("dog", "cat"):
    ...     (tmp_path / name).mkdir()
    ...     _ = (tmp_path / name / "0.jpg").write_bytes(name.encode())
    >>> ringfeed.read(tmp_path).head().to_pydict()
    {'path': ['cat/0.jpg', 'dog/0.jpg'], 'bytes': [b'cat', b'dog'], 'label': [0, 1]}
    """

    suffixes = _MEDIA

    def __init__(self, source: Source, suffixes: str | Iterable[str] | None = None) -> None:
        found = source.files[0] if source.files else None
        if not isinstance(found, Folder):
            raise ValueError("The files format needs a folder that holds files, and not a pipe.")
        endings = None if suffixes is None else _checked_suffixes(suffixes)
        self._folder = _select(found, endings).measured()
        super().__init__(replace(source, files=(self._folder,)))
        fields = [pa.field("path", pa.large_string()), pa.field("bytes", pa.large_binary())]
        if self._folder.subfolder_numbers().max() != AT_THE_TOP:
            names = json.dumps([_as_text(os.fsencode(name)) for name in found.subfolders])
            fields.append(pa.field("label", pa.int64(), metadata={"names": names}))
        self._schema = pa.schema(fields)
        wanted = self._schema.names if source.columns is None else source.columns
        self._taken = pa.schema([self._schema.field(n) for n in wanted if n in self._schema.names])
        if "label" in self._taken.names:
            _check_labels(self._folder)

    def schema(self) -> pa.Schema:
        return self._schema

    def __len__(self) -> int:
        return self._folder.count

    def row_bytes(self) -> int:
        offsets, _ = self._folder.name_buffers()
        contents = (self._folder.size or 0) if "bytes" in self._taken.names else 0
        return _FIXED_ROW_BYTES + (offsets[-1] + contents) // len(self)

    def identity(self) -> str:
        """Hash the names below the folder and the labels' names, which a move doesn't change."""
        offsets, data = self._folder.name_buffers()
        digest = hashlib.sha256(offsets)
        digest.update(data[: offsets[-1]])
        if "label" in self._taken.names:
            digest.update(os.fsencode("/".join(self._folder.subfolders)))
        return f"{len(self)}, {digest.hexdigest()[:16]}"

    def row_places(self, indices: Indices) -> Places:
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
            columns["path"] = _array_of(pa.large_string(), ends, b"".join(paths))
        if "label" in self._taken.names:
            labels = self._folder.subfolder_numbers()[indices]
            columns["label"] = int64_array(labels.astype(np.int64))
        if not columns:
            return no_columns(len(indices))
        arrays = [columns[name] for name in self._taken.names]
        return pa.RecordBatch.from_arrays(arrays, schema=self._taken)

    def _contents(self, indices: Indices, names: list[bytes]) -> _Contents:
        folder, limit = self._folder, self.source.max_record_bytes
        if folder.is_remote:
            values, kept = _from_store(folder, indices.tolist(), limit)
        else:
            values, kept = _from_disk(folder, names, limit)
        if self.source.types.get("bytes") not in TEXT_TYPES:
            return values, kept
        refused = set(refused_rows(values, _is_text))  # the caller's cast couldn't name the file
        for row in sorted(refused):
            remedy = 'Leave "bytes" out of schema=, or choose the files with suffixes=.'
            damaged(ReadError(folder.path_of(names[kept[row]]), "is not UTF-8", remedy=remedy))
        if not refused:
            return values, kept
        rows = [row for row in range(len(kept)) if row not in refused]
        return values.take(np.array(rows, np.int64)), [kept[row] for row in rows]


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


def _select(folder: Folder, suffixes: tuple[str, ...] | None) -> Folder:
    """Keep the files with these endings. By default, keep images and audio, or else all data."""
    import pyarrow.compute as pc  # workers are sent the result, and needn't load this

    if suffixes is None and not folder.searched:
        return folder
    names = folder.entries.column("name")
    endings = "|".join(map(re.escape, suffixes or _MEDIA))
    kept = pc.match_substring_regex(names, f"({endings})$", ignore_case=True)
    if suffixes is None and kept.false_count:
        is_data = pc.invert(pc.match_substring_regex(names, _PAPERWORK, ignore_case=True))
        if not kept.true_count:
            kept = is_data
        elif len(left := names.filter(pc.and_not(is_data, kept))):
            warnings.warn(
                f"Left out {len(left):,} file(s) whose names don't say image or audio, such as "
                f"{folder.path_of(left[0].as_py())!r}. "
                "To choose the files yourself, pass suffixes=.",
                stacklevel=1,
            )
    if not kept.true_count:
        wanted = f"whose name ends with {' or '.join(suffixes)}" if suffixes else "with data"
        raise ValueError(
            f"{folder.path!r} holds no file {wanted}, but {len(names):,} such as "
            f"{os.fsdecode(names[0].as_py())!r}. Check the path, and suffixes=."
        )
    return replace(folder, entries=folder.entries.filter(kept)) if kept.false_count else folder


def _check_labels(folder: Folder) -> None:
    """Refuse a file that has no label, and warn of subfolders that may not be classes."""
    numbers = folder.subfolder_numbers()
    if len(loose := np.flatnonzero(numbers == AT_THE_TOP)):
        (first,) = folder.names(loose[:1])
        raise ValueError(
            f"{len(loose):,} of the {folder.count:,} files lie beside the subfolders and so have "
            f"no label, such as {folder.path_of(first)!r}. To leave them out, as ImageFolder does, "
            f'read {folder.prefix + "*/*"!r}. For all files, pass columns=["path", "bytes"].'
        )
    counts = np.bincount(numbers, minlength=len(folder.subfolders))
    if empty := [folder.subfolders[number] for number in np.flatnonzero(counts == 0)]:
        warnings.warn(
            f"{len(empty):,} subfolder(s) of {folder.path!r} give no row, such as {_some(empty)}. "
            "Each still takes a label's number. If it is no class, move it away.",
            stacklevel=2,
        )
    lower = {name.lower(): name for name in folder.subfolders}
    trained_on = sorted(lower.keys() & _TRAINED_ON)
    if trained_on and (len(lower) == 1 or lower.keys() & _HELD_OUT):
        warnings.warn(
            f"The labels are the top subfolders, {_some(list(folder.subfolders))}, which look "
            f"like parts of a data set. For its classes, read "
            f"{folder.prefix + lower[trained_on[0]]!r}.",
            stacklevel=2,
        )


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (" …" if names[_NAMES_SHOWN:] else "")


def _from_disk(folder: Folder, names: list[bytes], limit: int) -> _Contents:
    """Read whole files straight into one Arrow array."""
    prefix = os.fsencode(folder.prefix)
    usual = min((folder.size or 0) // folder.count, limit)
    buffer = allocate(len(names) * usual * 5 // 4).data
    ends, kept = [0], []
    for number, name in enumerate(names):
        try:
            buffer, end = _read_file(prefix + name, buffer, ends[-1], limit)
        except OSError as error:
            path = folder.path_of(name)
            if isinstance(error, FileNotFoundError) and os.path.islink(path):
                remedy = "Mend the link, or delete it."
                raise Unavailable(path, "is a link to nothing", remedy=remedy) from error
            damaged(opening_failed(error, path))
        except ReadError as error:
            damaged(error)
        else:
            ends.append(end)
            kept.append(number)
    return _array_of(pa.large_binary(), ends, buffer), kept


def _read_file(path: bytes, buffer: memoryview, start: int, limit: int) -> tuple[memoryview, int]:
    """Read a file into the buffer at `start`. Return the buffer, grown if need be, and the end.

    Each read asks for one byte more than the file should have, which shows if it is growing.
    """
    descriptor = os.open(path, _FLAGS)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ReadError(os.fsdecode(path), "is not a regular file", remedy="Move it away.")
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
    for number, file in enumerate(map(folder.object, indices)):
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
    return ReadError(path, cause, remedy="Raise max_record_bytes=.")


def _array_of(type: pa.DataType, ends: list[int], data: Any) -> pa.Array:
    """Wrap bytes as a large binary or string array. `pa.array` would import pandas in workers."""
    buffers = [None, pa.py_buffer(np.array(ends, np.int64)), pa.py_buffer(data[: ends[-1]])]
    return pa.Array.from_buffers(type, len(ends) - 1, buffers)


def _is_text(values: pa.Array) -> bool:
    try:
        values.view(pa.large_string()).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _as_text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")
