"""What formats share: cached metadata and decoders, exact chunks, and pyarrow's errors."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pyarrow as pa

from ..errors import ReadError, Unavailable, damaged, read_error
from ..io.file import File
from ..memory import ceil_div
from ..reader import REMOTE_THREADS, SAMPLE_FILES, Source
from ..schemas import unify_files

COPY_AGAIN = "If the format is right, copy or write the file again."
_LOCKS = 251  # shared among paths, and enough that two loads seldom wait for each other
_MAX_DECODERS = 256

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Entry(Generic[_T]):
    version: object
    value: _T
    weight: int


class FileCache(Generic[_T]):
    """What was last loaded from a few files, for as long as they stay as they were.

    It pickles as empty, so each process has its own, and it goes when its reader does.
    """

    def __init__(self, budget: int, files: int = SAMPLE_FILES) -> None:
        self._budget, self._files = budget, files
        self._entries: dict[str, _Entry[_T]] = {}  # least recently used first
        self._locks = [threading.Lock() for _ in range(_LOCKS)]
        self._weight, self._keeping = 0, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._budget, self._files)

    def get(self, file: File, load: Callable[[File], _T], weigh: Callable[[_T], int]) -> _T:
        with self._locks[hash(file.path) % _LOCKS]:  # threads that want one file load it once
            return self._get(file, load, weigh)

    def _get(self, file: File, load: Callable[[File], _T], weigh: Callable[[_T], int]) -> _T:
        entry, version = self._entries.get(file.path), _version(file)
        if entry is None or entry.version != version:
            value = load(file)
            entry = _Entry(version, value, weigh(value))
        self._keep(file.path, entry)
        return entry.value

    def _keep(self, path: str, entry: _Entry[_T]) -> None:
        entries = self._entries
        with self._keeping:
            if (old := entries.pop(path, None)) is not None:
                self._weight -= old.weight
            self._weight += entry.weight
            while entries and (self._weight > self._budget or len(entries) >= self._files):
                self._weight -= entries.pop(next(iter(entries))).weight
            entries[path] = entry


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
    """The decoder for the schema that was last asked for, under each of a few keys.

    It pickles as empty, because a decoder holds a kernel's plan, which can't be pickled.
    """

    def __init__(self, check_metadata: bool = False) -> None:
        self._check_metadata = check_metadata
        self._entries: dict[Hashable, tuple[pa.Schema, _T]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._check_metadata,)

    def get(self, schema: pa.Schema, make: Callable[[], _T], key: Hashable = None) -> _T:
        """`key` is whatever else the decoder depends on, such as a file's header."""
        if entry := self._entries.get(key):
            known, decoder = entry
            if known is schema or known.equals(schema, self._check_metadata):
                return decoder
        if len(self._entries) >= _MAX_DECODERS:
            self._entries.clear()
        decoder = make()
        self._entries[key] = schema, decoder
        return decoder


def changed(file: File) -> ReadError:
    """The refusal of a file that its splits no longer describe."""
    return Unavailable(file.path, "has changed since it was listed", remedy="Call read() again.")


@contextmanager
def reading(file: File, what: str, offset: int | None = None) -> Iterator[None]:
    """Turn what pyarrow raises into a `ReadError`, which is `Unavailable` for a shortage."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, MemoryError) as error:
        raise read_error(error, file.path, f"{what} can't be read", offset, COPY_AGAIN) from error


def for_each(files: Sequence[File], function: Callable[[File], _T]) -> list[_T | ReadError]:
    """Each file's result or error, in order. Remote files wait for the network side by side."""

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
    """The sampled files' common schema."""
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
    """The rows in each chunk, for `rows` that take `size` bytes. Only the last can differ.

    >>> chunk_rows(10, 3000, 1000)
    [4, 4, 2]
    """
    if rows <= 0:
        return []
    parts = max(1, (size + chunk_bytes // 2) // chunk_bytes)
    step = ceil_div(rows, parts)
    return [min(step, rows - start) for start in range(0, rows, step)]


def recut(batches: Iterable[pa.RecordBatch], counts: Iterable[int]) -> Iterator[pa.RecordBatch]:
    """The same rows in batches of exactly `counts`, which must be all of them."""
    source = (batch for batch in batches if len(batch))
    batch, used = None, 0
    for count in counts:
        parts = []
        while count:
            if batch is None:
                batch, used = next(source, None), 0
                if batch is None:
                    raise pa.ArrowInvalid("it holds fewer rows than the footer says")
            part = batch.slice(used, count) if used or count < len(batch) else batch
            parts.append(part)
            used += len(part)
            count -= len(part)
            if used == len(batch):
                batch = None
        yield join(parts)
    if batch is not None or next(source, None) is not None:
        raise pa.ArrowInvalid("it holds more rows than the footer says")


def join(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    """One batch of them all. A single one isn't copied."""
    if len(batches) == 1:
        return batches[0]
    if not batches[0].num_columns:
        return no_columns(sum(map(len, batches)))
    return pa.concat_batches(batches)


def no_columns(rows: int) -> pa.RecordBatch:
    """The rows of a file that has none of the selected columns."""
    return pa.RecordBatch.from_arrays([pa.nulls(rows)], [""]).select([])


def refused_rows(
    array: pa.Array, accepts: Callable[[pa.Array], bool], first: int = 0
) -> Iterator[int]:
    """The rows that a cast refuses, in order. Arrow doesn't say which, so this bisects.

    >>> list(refused_rows(pa.array([1, None, 3, None]), lambda part: not part.null_count))
    [1, 3]
    """
    if accepts(array):
        return
    if len(array) <= 1:
        yield first
        return
    half = len(array) // 2
    yield from refused_rows(array[:half], accepts, first)
    yield from refused_rows(array[half:], accepts, first + half)
