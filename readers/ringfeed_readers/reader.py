"""What a format implements: give a schema, list splits, yield record batches from a split."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from .errors import Unavailable, ignoring_damage, skipping
from .io.compression import HEAD_BYTES, window_bytes
from .io.file import File
from .memory import Bytes, Indices, Room
from .places import Places

CHUNK_BYTES = 2 << 20
MAX_RECORD_BYTES = 256 << 20
SAMPLE_BYTES = 32 << 20
SAMPLE_FILES = 128
REMOTE_THREADS = 16  # files that wait for the network side by side
_ASSUMED_COMPRESSION_RATIO = 4
_STREAM_BYTES = 8 << 20  # held for an open file, where no more is known of its reader
# What framing holds between two frames, by codec: for zstd with its usual window of 2 MiB, and for
# lz4 with the blocks of 4 MiB that its command writes. Stores bound their read-ahead themselves.
_FRAMING_MIB = {None: 1, "gzip": 2, "zlib": 2, "zip": 2, "zstd": 4, "bz2": 4, "lz4": 9, "xz": 9}

# A place in a split, in numbers of the reader's choice. They depend on the data alone.
Bookmark: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Splitting:
    """The choices that a format has when it lists and cuts its splits. The caller makes them.

    Saved states hold them. So a new choice is a new field, whose default keeps the splits as they
    were.
    """

    listed_files: int = SAMPLE_FILES  # with more files than this, none is opened to list them
    run_bytes: int = 16 << 20  # a split of a file's own batches takes about this many at most,
    runs: int = 128  # and fewer where the data would otherwise have under this many splits
    cuts_unlisted: bool = False  # such files are still cut into splits, and not each taken whole
    same_everywhere: bool = False  # a store's files get the splits and chunks of a disk's
    row_multiple: int = 1  # a chunk's rows are a multiple of this, where the format can choose
    joined_bytes: int = 0  # a chunk's size, for which small parts of a file are joined
    indexed_bytes: int = 0  # long splits are indexed, so that each chunk of this size is read alone
    first_release: bool = False  # it is resuming a state of format 1
    cleans_text: bool = False  # text formats mend what they can, which changes the number of rows


@dataclass(frozen=True)
class Source:
    """What `read` was asked for, whatever the format."""

    files: tuple[File, ...]
    columns: tuple[str, ...] | None = None  # None is all of them
    types: Mapping[str, pa.DataType] = field(default_factory=dict)  # from `schema=`
    skip_errors: bool = False
    max_record_bytes: int = MAX_RECORD_BYTES
    sample_bytes: int = SAMPLE_BYTES
    splitting: Splitting = Splitting(cleans_text=True)
    numbers_rows: bool = False  # see `Reader.can_number_rows`
    used: frozenset[str] | None = None  # the columns that are delivered whole, if only some are
    unread: frozenset[str] = frozenset()  # columns that count in splits' sizes, but go nowhere

    @property
    def takes_new_columns(self) -> bool:
        """Whether a column would be delivered though nothing names it."""
        return self.columns is None and self.used is None

    def sample_files(self) -> list[File]:
        """The files that settle the schema: all, or an even spread. Never a pipe."""
        files = [file for file in self.files if file.size]
        if len(files) <= SAMPLE_FILES:
            return files
        return [files[i * (len(files) - 1) // (SAMPLE_FILES - 1)] for i in range(SAMPLE_FILES)]

    def note_correction(self, file: File, what: str) -> None:
        """Refuse a state of format 1 at rows that its release skipped differently."""
        if self.skip_errors and self.splitting.first_release:
            cause = f"{what}, so the version that saved this state skipped other rows"
            raise Unavailable(file.path, cause, remedy="Begin a new run, without the saved state.")


@dataclass(frozen=True, slots=True)
class Split:
    """A part of a file that can be read without the rest.

    `start` and `stop` are in a unit of the reader's choice: bytes, rows or row groups.
    """

    file: File
    start: int
    stop: int
    size: int  # about how many bytes its rows take; ranks are balanced by it
    # Any cut of start..stop into ranges gives the same rows. Each range becomes one chunk.
    divisible: bool = False
    # Divisible, and `read` only returns views of a mapped file, so reading twice costs nothing.
    mapped: bool = False
    # Set by the caller of `read`: how large a chunk should be, and whether a pipe that has run
    # dry should give what it has.
    chunk_bytes: int = CHUNK_BYTES
    eager: bool = False
    viewable: bool = False  # it is `mapped`, or would be if its file were on a disk
    # Memory for the next chunk's buffers, which is the caller's again once that chunk is yielded.
    room: Room | None = field(default=None, compare=False, repr=False)

    @classmethod
    def whole(cls, file: File, *, divisible: bool = False) -> "Split":
        """All of a file, in bytes. It is divisible only if the file is seekable too."""
        stored = file.size or 0
        size = stored * _ASSUMED_COMPRESSION_RATIO if file.compression else stored
        return cls(file, 0, stored, size, divisible and file.is_seekable)


@dataclass(frozen=True, slots=True)
class Frame:
    """Whole records, not yet decoded. Any worker can decode them."""

    file: File
    offset: int  # of `data`, in the decompressed file
    data: Bytes
    line: int | None = None  # of the first record, where known
    context: Any = None  # small and picklable, such as the file's header
    bookmark: Bookmark = ()  # from which the split's next frame can be read, if it can


class ChunkIndex(Protocol):
    """Gives any one of the chunks of a split that is otherwise read from its start."""

    def __len__(self) -> int: ...

    def read(
        self, reader: Any, number: int, schema: pa.Schema | None
    ) -> Iterator[pa.RecordBatch | Frame]:
        """Yield that chunk as this reader's `chunks` would. Its `source` may have been narrowed."""


class Reader(ABC):
    """A format. Its options are keyword arguments of `__init__`, and it must be picklable.

    >>> class Words(Reader):
    ...     def schema(self):
    ...         return pa.schema({"word": pa.string()})
    ...     def read(self, split, schema):
    ...         with split.file.open_binary() as file:
    ...             yield pa.record_batch({"word": file.read().decode().split()})

    The same split must always give the same batches: shuffling and resuming rely on it.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()  # lower case, with the dot
    # Whether each batch is `places.numbered` when `source.numbers_rows` is set. The files of any
    # other reader are read from their start, to count their rows.
    can_number_rows: ClassVar[bool] = False
    can_leave_unread: ClassVar[bool] = False  # it gains by leaving `source.unread` out
    uses_room: ClassVar[bool] = False  # it may be given `Split.room`. No subclass inherits this
    tail_ids = 0  # the ids at the ends of its files that fill no row, which `stats()` reports

    def __init__(self, source: Source) -> None:
        self.source = source

    @abstractmethod
    def schema(self) -> pa.Schema:
        """The files' columns. Those that `source.columns` doesn't name may be left out."""

    def splits(self) -> list[Split]:
        """The data's parts, in file order. With many files, this must not open them."""
        return [Split.whole(file) for file in self.source.files]

    @abstractmethod
    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """The split's rows. The caller picks, orders and casts the columns to match `schema`."""

    def chunks(
        self, split: Split, schema: pa.Schema | None, first: int
    ) -> Iterator[pa.RecordBatch | Frame]:
        """The chunks of a split that isn't divisible, from number `first` on."""
        parts = (part for batch in self.read(split, schema) for part in _cut(batch, split))
        return islice(parts, first, None)

    def count(self, split: Split) -> list[int] | None:
        """The rows in each of the split's chunks, if metadata tells."""
        return None

    def chunk_index(self, split: Split) -> ChunkIndex | None:
        """Find where the split's chunks are. None if reading one alone would be slow.

        Without this optional method, a shuffle copies the rows of a few large splits to a disk.
        """
        return None

    def bytes_in_order(self, batch_rows: int, most: int) -> int:
        """The best `Splitting.joined_bytes` for unshuffled batches of that many rows, or 0.

        Joining splits into more than `most` bytes would leave too few chunks to share out.
        """
        return 0

    def max_open(self) -> int:
        """Override it to limit how many splits a shuffle holds open at once."""
        return 16

    def open_bytes(self, *, fetching: bool) -> int:
        """About the memory that an open split holds, on a disk or while `fetching` from a store."""
        return _STREAM_BYTES

    # A global shuffle picks rows from a local file's map. It needs these three methods, for which
    # a file is some *pieces*: record batches that view its pages.

    def piece_rows(self, file: File) -> list[int] | None:
        """The number of rows in each of the file's pieces, or None if it can't be viewed."""
        return None

    def mapped_piece(self, file: File, number: int) -> pa.RecordBatch:
        """One piece. Its buffers are large enough, but its values are not validated."""
        raise NotImplementedError

    def checked_rows(self, file: File, rows: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        """Validate rows that were copied from pieces, and return them as `read` would."""
        raise NotImplementedError


def overrides(reader: Reader, method: str) -> bool:
    """Whether a reader has its own version of one of the optional methods of this module."""
    home = getattr(getattr(type(reader), method, None), "__module__", __name__)
    return home != __name__


def has_shortcut(reader: Reader, method: str) -> bool:
    """Whether a reader overrides this other way to its chunks.

    An inherited one doesn't count if a subclass has frames or chunks of its own.
    """
    if not overrides(reader, method):
        return False
    kind = type(reader)
    home = next(cls for cls in kind.__mro__ if method in vars(cls))
    return all(getattr(kind, name, 0) is getattr(home, name, 0) for name in ("frames", "chunks"))


def _cut(batch: pa.RecordBatch, split: Split) -> Iterator[pa.RecordBatch]:
    parts = max(1, min(len(batch), batch.nbytes // split.chunk_bytes))
    for part in range(parts):
        yield batch[len(batch) * part // parts : len(batch) * (part + 1) // parts]


class FramedReader(Reader):
    """A format whose records are cheap to find and dear to decode, so all workers share that."""

    @abstractmethod
    def frames(self, split: Split) -> Iterator[Frame]:
        """The split's records, about `split.chunk_bytes` at a time."""

    @abstractmethod
    def infer(self, frames: Iterable[Frame]) -> pa.Schema:
        """The schema of a sample. A format with fixed columns leaves `frames` unread."""

    @abstractmethod
    def decode(self, frame: Frame, schema: pa.Schema) -> pa.RecordBatch:
        """A frame's rows. The batch may be a view of `frame.data`."""

    def record_starts(self, frame: Frame) -> Indices:
        """Where in `frame.data` each record starts. Any run of records must be a valid frame.

        With this optional method, a row's place is its offset, which needs no counting.
        """
        raise NotImplementedError

    def chunks_after(
        self, split: Split, schema: pa.Schema | None, bookmark: Bookmark
    ) -> Iterator[Frame]:
        """What `chunks` gives after the frame that has this bookmark. It is optional."""
        raise NotImplementedError

    def schema(self) -> pa.Schema:
        return self.infer(self._sample())

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        return (self.decode(frame, schema) for frame in self.frames(split))

    def chunks(self, split: Split, schema: pa.Schema | None, first: int) -> Iterator[Frame]:
        return islice(self.frames(split), first, None)

    def open_bytes(self, *, fetching: bool) -> int:
        by_codec = {file.compression: file for file in self.source.files}
        return max(map(_framing_bytes, by_codec.values()), default=1 << 20)

    def _sample(self) -> Iterator[Frame]:
        """The start of each sampled file. Small files go first, and leave the rest their share."""
        files = self.source.sample_files()
        left = self.source.sample_bytes
        shares = {}
        for done, file in enumerate(sorted(files, key=lambda file: file.size or 0)):
            shares[file.path] = max(1, left // (len(files) - done))
            left -= min(shares[file.path], Split.whole(file).size)
        with ThreadPoolExecutor(REMOTE_THREADS) as threads:
            each = threads.map if any(file.is_remote for file in files) else map
            for frames in each(lambda file: self._first_frames(file, shares[file.path]), files):
                yield from frames

    def _first_frames(self, file: File, share: int) -> list[Frame]:
        split = replace(Split.whole(file), chunk_bytes=min(share, CHUNK_BYTES))
        frames = []
        with skipping(self.source.skip_errors):
            for frame in self.frames(split):
                frames.append(frame)
                if frame.offset + len(frame.data) >= share:
                    break
        return frames


def _framing_bytes(file: File) -> int:
    """What framing holds of a file. Only zstd and xz let their writer choose a large window."""
    size = _FRAMING_MIB[file.compression] << 20
    if file.size and file.compression in ("zstd", "xz"):
        with (
            ignoring_damage(),
            replace(file, compression=None).open_binary(0, HEAD_BYTES) as stream,
        ):
            window = window_bytes(file.compression, stream.read(HEAD_BYTES))
            size = max(size, window + (_FRAMING_MIB[None] << 20))
    return size


class IndexedReader(Reader):
    """A format that gives any row by its number, so that a shuffle is uniform over all rows.

    >>> class Squares(IndexedReader):
    ...     def schema(self):
    ...         return pa.schema({"square": pa.int64()})
    ...     def __len__(self):
    ...         return 1000
    ...     def take(self, indices):
    ...         return pa.record_batch({"square": indices**2})
    """

    # Whether a run of rows is a view, and far cheaper than `take`. If so, `shuffle=True` shuffles
    # runs in windows, and only `shuffle="global"` takes single rows.
    views_runs: ClassVar[bool] = False

    @abstractmethod
    def __len__(self) -> int:
        """The rows in all the files."""

    @abstractmethod
    def take(self, indices: Indices) -> pa.RecordBatch:
        """The rows at `indices`, in that order, less any that were reported as `damaged`."""

    def row_bytes(self) -> int:
        """About the bytes of a row, which decide how many are taken at a time."""
        return sum(file.size or 0 for file in self.source.files) // max(len(self), 1)

    def identity(self) -> str | None:
        """What a saved state knows the rows by, if the files' names and sizes don't tell."""
        return None

    def row_places(self, indices: Indices) -> Places:
        """The file and offset of each row at `indices`."""
        files = self.source.files
        return Places.within(files[0].path if len(files) == 1 else None, indices)

    def fill_rows(self, indices: Indices, data: Bytes) -> pa.RecordBatch:
        """Write the rows at `indices` into `data`, `row_bytes` for each, and return a view of it.

        With this optional method, rows of one size go straight into their batch's memory.
        """
        raise NotImplementedError

    def splits(self) -> list[Split]:
        """One range of positions. The caller cuts it, and maps positions to rows."""
        if not (rows := len(self)):
            return []
        size = rows * max(self.row_bytes(), 1)
        return [Split(self.source.files[0], 0, rows, size, divisible=True)]

    def read(self, split: Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        yield self.take(np.arange(split.start, split.stop, dtype=np.int64))

    def count(self, split: Split) -> list[int]:
        return [split.stop - split.start]
