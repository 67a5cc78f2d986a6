"""The rules: one frozen value that holds all that decides which row comes when.

Every number in this module changes the order of rows. No number outside it may.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ringfeed_readers.reader import Reader, Split, Splitting

from .seeds import derive

SPLITTING = Splitting(listed_files=128, run_bytes=16 << 20, runs=128)
MIN_CHUNK_BYTES = 1 << 10
_CHUNK_BYTES = 2 << 20
_CHUNKS_OF_SMALL_DATA = 256
_PLACES_PER_WINDOW = 128
_VIEW_BYTES = 32 << 20
_VIEWS_OF_SMALL_DATA = 16
_PACKED_ROWS = 128  # in a chunk: half a row of padding on average is then 0.4%
_PACKED_BYTES = 32 << 20
_OPEN_BYTES = 128 << 20  # for all the splits that a shuffle holds open
_MOST_OPEN = 128
_ENOUGH_OPEN = 8  # a shuffle over fewer is poor enough to be worth that many times the memory
_FEW_CHUNKS = 8
_FEW_BYTES = 64 << 10


class SourceFacts(Protocol):
    """What the rules need to know of a source."""

    @property
    def reader(self) -> Reader: ...

    @property
    def splits(self) -> Sequence[Split]: ...

    @property
    def has_pipe(self) -> bool: ...

    @property
    def is_remote(self) -> bool: ...

    @property
    def has_steps(self) -> bool: ...

    @property
    def rowwise(self) -> bool:
        """Whether its rows are the same wherever chunks are cut."""

    @property
    def packed_row_bytes(self) -> int:
        """The size of the rows that a step fills from a chunk, or 0."""


class OrderSettings(NamedTuple):
    """The loader's arguments that bear on the order. The defaults mean file order."""

    batch_size: int = 1
    shuffle: bool = False
    seed: int = 0
    buffer_bytes: int = 0
    weights: tuple[int, ...] = (1,)
    endless: bool = False


@dataclass(frozen=True)
class SourceRules:
    splitting: Splitting
    chunk_bytes: int
    window_bytes: int  # 0 where a window is one chunk
    shuffles_splits: bool
    open_splits: int  # that give chunks in turn
    small_split_bytes: int  # ranks share a split of up to this size by rows, and others by chunks
    eager_alone: bool  # where no ranks share the source, a chunk ends wherever a read does


@dataclass(frozen=True)
class Rules:
    settings: OrderSettings
    sources: tuple[SourceRules, ...]
    window_splits: int = 2048  # at most, so that the first batch of many tiny files comes soon
    padding_divisor: int = 8  # of a window's size, as padding needs few rows, and soon
    pipe_padding_bytes: int = 32 << 20  # of a pipe's last rows, which it repeats as padding
    slack_divisor: int = 400  # a share ends at a split's end if that is within 1 in this
    weighed_splits: int = 1 << 21  # past this many, equal counts of splits are equal in bytes too

    def splits_seed(self, source: int, epoch: int) -> int | None:
        if not self.sources[source].shuffles_splits:
            return None
        return derive(self.settings.seed, "splits", source, epoch)

    def chunk_seed(self, source: int, epoch: int, split: int, chunk: int) -> int:
        return derive(self.settings.seed, "chunk", source, epoch, split, chunk)

    def window_seed(self, source: int, place: str, padding: bool) -> int:
        return derive(self.settings.seed, "window", source, place, padding)

    def batches_seed(self, epoch: int, rank: Sequence[int]) -> int:
        """An endless stream's batches are numbered through, whatever the epoch is called."""
        return derive(self.settings.seed, "batch", -1 if self.settings.endless else epoch, *rank)

    def window_bytes(self, source: int, padding: bool) -> int:
        size = self.sources[source].window_bytes
        return size // self.padding_divisor if padding else size


def make_rules(sources: Sequence[SourceFacts], settings: OrderSettings) -> Rules:
    """The rules for a new run."""
    made = []
    for source, weight in zip(sources, settings.weights, strict=True):
        window = 0
        if settings.shuffle:
            window = max(1, settings.buffer_bytes * weight // sum(settings.weights))
        chunk_bytes = _chunk_bytes(source, window)
        shuffles_splits = settings.shuffle and not source.has_pipe
        made.append(
            SourceRules(
                splitting=SPLITTING,
                chunk_bytes=chunk_bytes,
                window_bytes=window,
                shuffles_splits=shuffles_splits,
                open_splits=_open_splits(source) if shuffles_splits else 1,
                small_split_bytes=max(_FEW_CHUNKS * chunk_bytes, _FEW_BYTES),
                eager_alone=source.rowwise and not settings.shuffle,
            )
        )
    return Rules(settings, tuple(made))


def _chunk_bytes(source: SourceFacts, window_bytes: int) -> int:
    """Small data gets small chunks, and so does a small window, to draw from many places."""
    size, total = _CHUNK_BYTES, sum(split.size for split in source.splits)
    if not source.has_pipe:
        size = min(size, total // _CHUNKS_OF_SMALL_DATA)
    # What a map or pack makes of a chunk must not depend on a loader's settings.
    if window_bytes and source.rowwise:
        size = min(size, window_bytes // _PLACES_PER_WINDOW)
    # Chunks that are left in their mapped files take no memory, so they can be large.
    if not window_bytes and not source.has_steps and all(s.mapped for s in source.splits):
        size = max(size, min(_VIEW_BYTES, total // _VIEWS_OF_SMALL_DATA))
    return max(size, MIN_CHUNK_BYTES, min(_PACKED_ROWS * source.packed_row_bytes, _PACKED_BYTES))


def _open_splits(source: SourceFacts) -> int:
    reader = source.reader
    if type(reader).max_open is not Reader.max_open:
        return reader.max_open()
    each = reader.open_bytes(fetching=source.is_remote)
    fitting = min(_MOST_OPEN, _OPEN_BYTES // each)
    stretched = min(_ENOUGH_OPEN, _ENOUGH_OPEN * _OPEN_BYTES // each)
    return max(2, fitting, stretched)
