"""Finding every chunk of a long split once, so that a shuffle can read each of them alone.

The chunks are those that the split gives from its start. A frame that its file stores as it is
stays there, and only its place is noted. Any other chunk is copied to a spool, unless its reader
has an index of its own. So how a chunk is kept has no bearing on the rows or on their order.
"""

import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .errors import ReadError, Unavailable, damaged, skipping
from .forks import cached_property
from .framing import read_exactly
from .io.compression import Decompressed
from .io.file import File, ZipMember
from .io.spool import NoRoom, Spool
from .memory import Bytes, allocate
from .reader import ChunkIndex, Frame, FramedReader, Reader, Split, has_shortcut

# Saved states depend on these two numbers.
_FEW_SPLITS = 64  # so few are all indexed, as a compressed one's size is only a guess
_LONG_CHUNKS = 2

_SPARED_SHARE = 0.2
_REPORT_SECONDS, _PAUSE_SECONDS = 0.1, 0.005
_STRIPE_BYTES, _AHEAD_BYTES = 16 << 20, 512 << 20
_SAMPLE_BYTES = 1 << 20  # as stored, so that it holds a whole block of any codec
_MOST_SAMPLED_BYTES = 32 << 20  # as unpacked


@dataclass(frozen=True, slots=True, kw_only=True)
class IndexedSplit(Split):
    """The chunks `start..stop` of another split."""

    within: Split
    index: ChunkIndex = field(compare=False, repr=False)
    counts: list[int] | None = field(compare=False, repr=False)  # of all chunks, if metadata tells

    def chunks(self, reader: Reader, schema: pa.Schema | None) -> Iterator[pa.RecordBatch | Frame]:
        for number in range(self.start, self.stop):
            yield from self.index.read(reader, number, schema)

    def count(self) -> list[int] | None:
        return None if self.counts is None else [sum(self.counts[self.start : self.stop])]

    @property
    def offset(self) -> int | None:
        """Where its first chunk starts in the decompressed file, if that is a frame."""
        place = self.index.places[self.start] if isinstance(self.index, _Places) else None
        return place.frame[0] if place and place.frame else None


class _Place(NamedTuple):
    """Where a chunk's bytes are."""

    size: int
    region: int | None  # in the spool, or None if they are in their file
    frame: tuple[int, int | None, Any] | None  # a frame's offset, line and context


@dataclass
class _Places:
    """The `ChunkIndex` of a split whose reader has none."""

    split: Split
    spool: Spool
    numbers_rows: bool  # whether the copies of batches have their rows' numbers
    places: list[_Place | None] = field(default_factory=list)  # None where damage ended the split
    skipped: dict[int, list[ReadError]] = field(default_factory=dict)  # by the chunk after it

    def __len__(self) -> int:
        return len(self.places)

    def read(
        self, reader: Reader, number: int, schema: pa.Schema | None
    ) -> Iterator[pa.RecordBatch | Frame]:
        for error in self.skipped.get(number, ()):
            damaged(error)
        if (place := self.places[number]) is None:
            return
        if place.frame is not None:
            file, (offset, line, context) = self.split.file, place.frame
            data = _stored(file, offset, place.size) if place.region is None else self._copy(place)
            yield Frame(file, offset, data, line, context)
        elif reader.source.numbers_rows != self.numbers_rows:  # an error is tracing a bad row
            yield from islice(reader.chunks(self.split, schema, number), 1)
        else:
            batch = pa.ipc.open_stream(pa.py_buffer(self._copy(place))).read_next_batch()
            yield batch.drop_columns(reader.source.unread.intersection(batch.schema.names))

    def _copy(self, place: _Place) -> Bytes:
        data = allocate(place.size)
        if place.region is None or not self.spool.fills(place.region, data):
            cause = "was unpacked for a shuffle by a process that this one can't reach"
            raise Unavailable(self.split.file.path, cause, remedy="Call read() in this process.")
        return data


def _stored(file: File, offset: int, size: int) -> Bytes:
    data = allocate(size)
    with closing(file.open(offset, offset + size)) as stream:
        read_exactly(file, stream, offset, data, None)
    return data


class Indexer:
    """Indexes the long ones of some splits, each on a thread. Kernels and codecs free the GIL.

    A file's bounds are found in order, and faster than most disks give its bytes. So the threads
    that have no split of their own share the reading.
    """

    def __init__(
        self,
        reader: Reader,
        chunks: Callable[[Split], Iterator[pa.RecordBatch | Frame]],
        splits: Sequence[Split],
        chunk_bytes: int,
    ) -> None:
        self._reader, self._chunks, self._splits = reader, chunks, splits
        self._has_index = has_shortcut(reader, "chunk_index")
        self._reads_in_place = self._has_index or isinstance(reader, FramedReader)
        self._trusts_bookmarks = has_shortcut(reader, "chunks_after")
        self.long = {  # by their places among the splits
            place: replace(split, chunk_bytes=chunk_bytes)
            for place, split in enumerate(splits)
            if not split.divisible
            and split.file.size
            and (len(splits) < _FEW_SPLITS or split.size > _LONG_CHUNKS * chunk_bytes)
        }
        self._spool, self._may_copy, self._is_stopped = Spool(), True, False
        self._done = dict.fromkeys(self.long, 0)  # the bytes of each that have been gone over

    def must_copy(self, split: Split) -> bool:
        """Whether it is known beforehand that a split's chunks can't be read from its file."""
        return not (split.file.is_seekable and self._reads_in_place)

    def run(
        self, threads: int = 1, report: Callable[[int], None] | None = None, may_copy: bool = True
    ) -> list[Split]:
        """Return all the splits, with the long ones indexed. `report` gets the bytes done.

        It raises `NoRoom` if a chunk has to be copied, and may not or can't be.
        """
        self._may_copy = may_copy
        # Any other reader may run a user's code, which could share state or draw random numbers.
        with ThreadPoolExecutor(threads if self._reads_in_place else 1) as pool:
            try:
                futures = {place: pool.submit(self._indexed, place) for place in self.long}
                self._share_reading(pool, threads, futures)
                waiting = set(futures.values())
                while waiting:
                    ended, waiting = wait(waiting, _REPORT_SECONDS, FIRST_EXCEPTION)
                    for future in ended:
                        future.result()
                    if report:
                        report(sum(self._done.values()))
            finally:
                self._is_stopped = True
                pool.shutdown(cancel_futures=True)
        splits = (futures[n].result() if n in futures else s for n, s in enumerate(self._splits))
        return [split for split in splits if split is not None]

    def _share_reading(self, pool: Executor, threads: int, futures: dict[int, Future[Any]]) -> None:
        if not isinstance(self._reader, FramedReader):
            return
        for place, split in self.long.items():
            if split.file.is_seekable and not split.file.is_remote:
                stripes = iter(range(0, split.size, _STRIPE_BYTES))
                for _ in range(threads // len(self.long) - 1):
                    pool.submit(self._read_ahead, place, stripes, futures[place])

    def _read_ahead(self, place: int, stripes: Iterator[int], indexing: Future[Any]) -> None:
        """Bring stripes of a file into the system's cache. Any failure is left for its reader."""
        with open(self.long[place].file.path, "rb") as file, open(os.devnull, "wb") as nowhere:
            for start in stripes:
                while start > self._done[place] + _AHEAD_BYTES and not indexing.done():
                    wait([indexing], _PAUSE_SECONDS)
                if start > self._done[place] and not indexing.done():
                    os.sendfile(nowhere.fileno(), file.fileno(), start, _STRIPE_BYTES)

    def _indexed(self, place: int) -> IndexedSplit | None:
        split = self.long[place]
        index = self._reader.chunk_index(split) if self._has_index else None
        if index is None:
            index = self._places(place)
        if not isinstance(self._reader, FramedReader):  # only frames tell a truer size
            self._done[place] = split.size
        if not len(index):
            return None
        # The caller cuts a divisible split by its size, and must get one piece for each chunk.
        size = max(self._done[place], (len(index) - 1) * split.chunk_bytes + 1)
        counts = self._reader.count(split)
        if counts is not None and len(counts) != len(index):
            counts = None
        return IndexedSplit(
            split.file,
            0,
            len(index),
            size,
            divisible=True,
            within=split,
            index=index,
            counts=counts,
        )

    def _places(self, place: int) -> _Places:
        split = self.long[place]
        index = _Places(split, self._spool, self._reader.source.numbers_rows)
        with skipping(self._reader.source.skip_errors) as skipped:
            for chunk in self._chunks(split):
                if self._is_stopped:
                    break
                if skipped:
                    index.skipped[len(index)] = skipped.copy()
                    skipped.clear()
                index.places.append(stored := self._place(chunk))
                self._done[place] += stored.size
        if skipped:
            index.skipped[len(index)] = skipped
            index.places.append(None)
        return index

    def _place(self, chunk: pa.RecordBatch | Frame) -> _Place:
        if isinstance(chunk, Frame):
            region = None if self._is_as_stored(chunk) else self._copied(chunk.data)
            return _Place(len(chunk.data), region, (chunk.offset, chunk.line, chunk.context))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, chunk.schema) as writer:
            writer.write_batch(chunk)
        data = sink.getvalue()
        return _Place(len(data), self._copied(data), None)

    def _is_as_stored(self, frame: Frame) -> bool:
        """A bookmark vouches for a frame. Any other might be transcoded, and so is compared."""
        file, size = frame.file, len(frame.data)
        if frame.bookmark and self._trusts_bookmarks:
            return True
        if not file.is_seekable or frame.offset + size > (file.size or 0):
            return False
        return np.array_equal(_stored(file, frame.offset, size), frame.data)

    def _copied(self, data: Any) -> int:
        if not self._may_copy or _free_bytes() - len(data) < self._spared_bytes:
            raise NoRoom(tempfile.gettempdir(), "has no room for the chunks of a shuffle")
        region = self._spool.reserve(len(data))
        self._spool.fill(region, [data])
        return region

    @cached_property
    def _spared_bytes(self) -> float:
        """The room that is left to other programs, even if other ranks are copying too."""
        return _free_bytes() * _SPARED_SHARE


def _free_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


def unpacked_size(file: File) -> int:
    """About the bytes that a compressed file holds, judged by its start."""
    if isinstance(file, ZipMember):
        return file.entry.file_size
    assert file.size and file.compression
    sample = _stored(replace(file, compression=None), 0, min(file.size, _SAMPLE_BYTES))
    head = io.BytesIO(sample.data)
    stream, room, size = Decompressed(file.path, file.compression, head), allocate(_SAMPLE_BYTES), 0
    with suppress(ReadError):  # the sample ends inside the stream
        while size < _MOST_SAMPLED_BYTES and (count := stream.readinto(room)):
            size += count
    return size * file.size // head.tell()
