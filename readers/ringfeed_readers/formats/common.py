"""What formats share: caches, reading files with clear errors, and the arithmetic of batches."""

import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ..errors import ReadError, Unavailable, damaged, read_error
from ..forks import OwnLocks
from ..io.fetch import GAP_BYTES
from ..io.file import File
from ..memory import BINARY_TYPES, TEXT_TYPES, BoundedCache, Bytes, can_map, ceil_div, map_file
from ..reader import REMOTE_THREADS, SAMPLE_FILES, Source
from ..schemas import unify_files

COPY_AGAIN = "If the format is right, copy or write the file again."
PYARROW_ERRORS = (pa.ArrowException, OSError, UnicodeError, MemoryError)
BYTES_TYPES = (*TEXT_TYPES, *BINARY_TYPES)
VIEW_TYPES = (pa.string_view(), pa.binary_view())
FETCH_BYTES = 8 << 20  # the most that is asked of a store at once

_LARGE_IDS = {type.id for type in (pa.large_string(), pa.large_binary(), pa.large_list(pa.null()))}
_LOCKS = 251  # Paths share these, and there are enough that two loads seldom wait for each other.
_MAX_DECODERS = 256

ByteRange: TypeAlias = tuple[int, int]  # a start and a stop in a file
ReadAt: TypeAlias = Callable[[int, int], bytes]  # reads some bytes, given a count and an offset
_T = TypeVar("_T")


class FileCache(Generic[_T]):
    """What was loaded from the most recently used files, for as long as they don't change.

    It pickles as empty, so each process has its own.
    """

    def __init__(self, max_files: int = SAMPLE_FILES, max_weight: int = sys.maxsize) -> None:
        self._limits = max_files, max_weight
        self._entries: BoundedCache[tuple[object, _T]] = BoundedCache(max_files, max_weight)
        self._locks = OwnLocks()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._limits

    def get(
        self, file: File, load: Callable[[File], _T], weigh: Callable[[_T], int] = lambda _: 0
    ) -> _T:
        with self._locks.lock(hash(file.path) % _LOCKS):  # Threads that want a file load it once.
            entry, version = self._entries.get(file.path), _version(file)
            if entry is not None and entry[0] == version:
                return entry[1]
            value = load(file)
            self._entries.put(file.path, (version, value), weigh(value))
            return value


def _version(file: File) -> object:
    if file.is_remote:
        return file.size, file.filesystem.address.identity
    try:
        status = os.stat(file.path)
    except OSError as error:
        raise read_error(error, file.path, "can't be opened") from error
    if status.st_size != file.size:
        raise changed(file)
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns


class DecoderCache(Generic[_T]):
    """The decoder for the most recently used schema, under each of a few keys.

    It pickles as empty, because a decoder holds a kernel's plan, which can't be pickled.
    """

    def __init__(self, check_metadata: bool = False) -> None:
        self._check_metadata = check_metadata
        self._entries: BoundedCache[tuple[pa.Schema, _T]] = BoundedCache(_MAX_DECODERS)

    def get(self, schema: pa.Schema, make: Callable[[], _T], key: Hashable = None) -> _T:
        """`key` is whatever else the decoder depends on, such as a file's header."""
        if entry := self._entries.get(key):
            known, decoder = entry
            if known is schema or known.equals(schema, self._check_metadata):
                return decoder
        decoder = make()
        self._entries.put(key, (schema, decoder))
        return decoder


def changed(file: File) -> ReadError:
    """The error for a file that has changed, so that its splits don't describe it."""
    return Unavailable(file.path, "has changed since it was listed", remedy="Call read() again.")


def row_too_long(file: File, offset: int, limit: int, where: str = "") -> ReadError:
    """The error for a row of a columnar file that passes `max_record_bytes`."""
    cause = f"a record is longer than max_record_bytes ({limit:,}){where}"
    remedy = "Leave its column out of columns=, or raise max_record_bytes=."
    return ReadError(file.path, cause, offset, remedy=remedy)


@contextmanager
def reading(file: File, what: str, offset: int | None = None) -> Iterator[None]:
    """Turn what pyarrow raises into a `ReadError`, which is `Unavailable` for a shortage."""
    try:
        yield
    except PYARROW_ERRORS as error:
        raise read_error(error, file.path, f"{what} can't be read", offset, COPY_AGAIN) from error


def map_bytes(file: File, what: str) -> Bytes | None:
    """Map all of a local file. The result is None if the process has no room for another map."""
    if not can_map(file.size or 0):
        return None
    with reading(file, what), file.open_random() as stream:
        pages = np.frombuffer(map_file(stream.fileno()), np.uint8)
    if len(pages) != file.size:
        raise changed(file)
    return pages


def fetch(
    file: File, ranges: list[ByteRange], gap: int = GAP_BYTES, what: str = "its bytes"
) -> Iterator[pa.Buffer]:
    """Read the bytes of ranges that are in order. A store is asked for many at once."""
    for group in fetched_together(ranges, gap):
        with reading(file, what, group[0][0]), file.open_random(group, gap) as stream:
            for start, stop in group:
                stream.seek(start)
                data = stream.read_buffer(stop - start)
                if len(data) != stop - start:
                    raise changed(file)
                yield data


def fetched_together(
    ranges: list[ByteRange], gap: int, most: int = sys.maxsize
) -> Iterator[list[ByteRange]]:
    """Group up to `most` ranges that take `FETCH_BYTES`, with the gaps that are read through."""
    group: list[ByteRange] = []
    held = reached = 0
    for start, stop in ranges:
        held += stop - (reached if 0 < start - reached <= gap else start)
        if group and (held > FETCH_BYTES or len(group) == most):
            yield group
            group, held = [], stop - start
        group.append((start, stop))
        reached = stop
    if group:
        yield group


def for_each(files: Sequence[File], function: Callable[[File], _T]) -> list[_T | ReadError]:
    """Return each file's result or error, in order. Remote files are read side by side."""

    def attempt(file: File) -> _T | ReadError:
        try:
            return function(file)
        except Unavailable:
            raise
        except ReadError as error:
            return error

    if not any(file.is_remote for file in files):
        return [attempt(file) for file in files]
    with ThreadPoolExecutor(REMOTE_THREADS) as pool:
        return list(pool.map(attempt, files))


def sampled_schema(source: Source, schema_of: Callable[[File], pa.Schema]) -> pa.Schema:
    """Unify the schemas of the sampled files. It is an error if none of them can be read."""
    files, schemas = source.sample_files(), {}
    results = for_each(files, schema_of)
    for file, result in zip(files, results, strict=True):
        if isinstance(result, ReadError):
            damaged(result)
        else:
            schemas[file.path] = result
    if files and not schemas:
        raise results[0]
    return unify_files(schemas, source)


def chunk_rows(rows: int, size: int, chunk_bytes: int) -> list[int]:
    """The lengths of the chunks of `rows` that take `size` bytes. All but the last are equal.

    >>> chunk_rows(10, 3000, 1000)
    [4, 4, 2]
    """
    if rows <= 0:
        return []
    parts = max(1, (size + chunk_bytes // 2) // chunk_bytes)
    return equal_counts(rows, ceil_div(rows, parts))


def equal_counts(rows: int, step: int) -> list[int]:
    """Divide `rows` into counts of `step`, and a last count of what remains."""
    return [min(step, rows - start) for start in range(0, rows, step)]


def join(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    """Concatenate batches. A single batch isn't copied."""
    if len(batches) == 1:
        return batches[0]
    if not batches[0].num_columns:
        return no_columns(sum(map(len, batches)))
    return pa.concat_batches(batches)


def no_columns(rows: int) -> pa.RecordBatch:
    """A batch with a length only, for a file that has none of the selected columns."""
    return pa.RecordBatch.from_arrays([pa.nulls(rows)], [""]).select([])


def offset_width(type: pa.DataType) -> int:
    """The bytes of one offset of a list, string or binary."""
    return 8 if type.id in _LARGE_IDS else 4


def offsets_of(array: pa.Array) -> npt.NDArray[Any]:
    """The offsets of a list, string or binary array that has at least one row."""
    width = offset_width(array.type)
    return np.frombuffer(array.buffers()[1], f"i{width}", len(array) + 1, array.offset * width)


def refused_rows(
    array: pa.Array, convert: Callable[[pa.Array], pa.Array | None], first: int = 0
) -> Iterator[int]:
    """The rows for which `convert` gives None. Arrow doesn't say which, so this bisects.

    >>> list(refused_rows(pa.array([1, None, 3, None]), lambda a: None if a.null_count else a))
    [1, 3]
    """
    if convert(array) is not None:
        return
    if len(array) <= 1:
        yield first
        return
    half = len(array) // 2
    yield from refused_rows(array[:half], convert, first)
    yield from refused_rows(array[half:], convert, first + half)
