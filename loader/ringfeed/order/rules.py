"""The rules: one frozen value that holds all that decides which row comes when.

A state saves them, and a resume uses the saved ones. So the constants here order new runs alone,
and are free to change. The rules depend on the data and the settings, never on where the files are.
"""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from ringfeed_readers.reader import Split, Splitting

from .samplers import Sampling

SPLITTING = Splitting(cuts_unlisted=True, same_everywhere=True, cleans_text=True)

MIN_CHUNK_BYTES = 1 << 10
_CHUNK_BYTES = 2 << 20
_CHUNKS_OF_SMALL_DATA = 256
_LARGE_BYTES = 128 << 20  # data of over this size, with no steps, gets large chunks
_LARGE_CHUNK_BYTES = 4 << 20
_CHUNKS_OF_LARGE_DATA = 64
_PLACES_PER_WINDOW = 128  # the fewest chunks in a shuffle window
_VIEW_BYTES = 32 << 20  # the largest chunk that is only a view of a mapped file
_VIEWS_OF_SMALL_DATA = 16
_LEAST_PERMUTED_BYTES = 64 << 10  # rows that are permuted gain nothing by smaller chunks

_STEP_ROWS = 1024  # a chunk of small data still has this many, so that a call is worth making
_STEP_CALLS = 32  # a chunk of small data makes this many, as its last call is short
_ASSUMED_GROWTH = 4  # for a map that can't be tried in the training process
_PACKED_ROWS = 128  # with this many in a chunk, half a row of padding is 0.4%
_PACKED_BYTES = 32 << 20

_OPEN_BYTES = 128 << 20  # for all the splits that a shuffle holds open
_MOST_OPEN = 128
_ENOUGH_OPEN = 8  # a shuffle over fewer is poor enough to be worth that many times the memory

_FEW_CHUNKS = 8  # ranks share a split by rows if it has at most this many chunks, or _FEW_BYTES
_FEW_BYTES = 64 << 10
_COUNTED_BYTES = 64 << 20  # data of up to this size is counted, to give ranks equal rows
_COUNTED_FILES = 2048
_CYCLED_CHUNKS = 256
_NO_SLACK = 1 << 50  # a share of an indexed source loses nothing by ending inside a split

# A shuffle is poor if a window draws from fewer places, or if the correlation is higher.
_FEW_PLACES = 8
_HIGH_CORRELATION = 0.15


def derive(*parts: int | str) -> int:
    """A 64-bit seed from a path of names and numbers. Saved states rely on this never changing."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def digest(value: Any) -> str:
    """A short digest of anything that JSON can hold. Saved states hold these too."""
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=6).hexdigest()


class StepFacts(NamedTuple):
    """What one step asks of a chunk's size, and how it bears on the order."""

    growth: float | None = 1  # its output's bytes for each of its input's. None if unknown
    call_rows: int = 0  # the rows that it wants in each call
    packed_row_bytes: int = 0  # the size of each row that it packs
    shuffles: bool = False  # any seed but 0 changes what its rows hold, and never their number
    keeps_rows: bool = False  # it gives one row for each, whatever they hold
    uses: tuple[str, ...] | None = None  # the columns whose every member counts. None if any may
    needs: tuple[str, ...] | None = None  # the only columns that it looks at or passes on
    drops_others: bool = False  # no column that it doesn't name comes out of it


class RowSizes(NamedTuple):
    """The bytes of a source's typical row, as its splits count them and once it is decoded."""

    stored: float = 1
    decoded: float = 1


@dataclass(frozen=True, kw_only=True)
class SourceTraits:
    """What a source can do. The order and the engine go by these, and never by its reader."""

    files: int
    splitting: Splitting
    is_replayable: bool = True  # false for a pipe, whose rows are used up by reading them
    is_remote: bool = False
    is_seekable: bool = True  # no file is compressed or piped
    is_framed: bool = False  # one worker can find its records, and another decode them
    is_zero_copy: bool = False  # reading a run of its rows only makes a view of a mapped file
    uses_room: bool = False  # its chunks can be decoded straight into a block
    skips_damage: bool = False
    max_open: int | None = None  # its reader's own limit on the splits that a shuffle holds open
    is_indexed: bool = False  # it gives any rows by their numbers. The traits below need this one
    is_one_range: bool = False  # its one split is the range of all its positions
    views_runs: bool = False  # a run of its rows is far cheaper than single rows
    fills_blocks: bool = False  # it can write rows straight into a batch's block


class SourceFacts(Protocol):
    """What the rules need to know of a source."""

    @property
    def traits(self) -> SourceTraits: ...

    @property
    def splits(self) -> Sequence[Split]: ...

    @property
    def size(self) -> int: ...

    @property
    def rowwise(self) -> bool:
        """Whether its rows are the same wherever chunks are cut."""

    @property
    def step_facts(self) -> Sequence[StepFacts]: ...

    @property
    def row_sizes(self) -> RowSizes | None: ...

    def open_bytes(self, *, fetching: bool) -> int: ...


class OrderSettings(NamedTuple):
    """The loader's arguments that bear on the order. The defaults mean file order."""

    batch_size: int = 1
    shuffle: bool = False
    seed: int = 0
    buffer_bytes: int = 0
    weights: tuple[int, ...] = (1,)
    endless: bool = False
    bucket_by: str | None = None
    max_tokens: float | None = None
    aspect_edges: tuple[float, ...] = ()  # where one size of image gives way to another
    is_global: bool = False  # the shuffle permutes all rows, even where windows would be faster

    @property
    def reorders(self) -> bool:
        """Whether rows leave their files' order."""
        return self.shuffle or self.bucket_by is not None


@dataclass(frozen=True, kw_only=True)
class SourceRules:
    """One source's rules. A new rule is a new field, whose default is what older states meant."""

    number: int  # its seeds are derived from this, which stays if the mix changes
    splitting: Splitting
    chunk_bytes: int
    window_bytes: int  # 0 where a window is one chunk
    shuffles_splits: bool
    open_splits: int  # how many splits are read side by side
    small_split_bytes: int  # ranks share a split of up to this size by rows, and others by chunks
    eager_alone: bool  # where no ranks share the source, a chunk ends wherever a read does
    timed_turns: bool = False  # open splits give chunks by their sizes, and not one each
    cycled_chunks: int = 0  # ranks share a split of fewer chunks than this in runs of chunks
    dithers: bool = False  # chunks that ranks share by rows don't all round the same way
    equal_rows: bool = False  # shares are equal in counted rows, and not in bytes
    slots: int = 0  # a power of two, by which a share may end at any row of any split
    permutes_rows: bool = False  # its splits are ranges of positions in a permutation of all rows


@dataclass(frozen=True)
class Rules:
    """The rules of all of a loader's sources, and the seeds that follow from them."""

    settings: OrderSettings
    sources: tuple[SourceRules, ...]
    buckets_in_step: bool = False  # ranks take rows of like size in the same step
    window_splits: int = 2048  # at most, so that the first batch of many tiny files comes soon
    padding_divisor: int = 8  # padding needs few rows, and soon, so its windows are smaller
    pipe_padding_bytes: int = 32 << 20  # a pipe keeps this much of its last rows, to pad with
    slack_divisor: int = 400  # a share may be off by 1 part in this, to end where a split does
    weighed_splits: int = 1 << 21  # with more, equal counts of splits are equal in bytes too
    shares_draws: bool = False  # `Image`s of different columns get the same crop and flip
    former_defaults: bool = True  # the run began with a state of format 1 or 2: see `Plan.former`

    def splits_seed(self, source: int, epoch: int) -> int | None:
        if not self.sources[source].shuffles_splits:
            return None
        return derive(self.settings.seed, "splits", self.sources[source].number, epoch)

    def sampling(self, source: int, epoch: int) -> Sampling:
        rules = self.sources[source]
        seed = derive(self.settings.seed, "rows", rules.number, epoch)
        return Sampling(seed, rules.permutes_rows)

    def chunk_seed(self, source: int, epoch: int, split: int, chunk: int) -> int:
        return derive(self.settings.seed, "chunk", self.sources[source].number, epoch, split, chunk)

    def row_order_seed(self, source: int, epoch: int, split: int, chunk: int) -> int:
        """The seed by which a chunk's own rows are shuffled."""
        return self.chunk_seed(source, epoch, split, chunk) ^ 1

    def window_seed(self, source: int, key: str, padding: bool) -> int:
        if not self.settings.shuffle:  # unshuffled buckets are the same in each epoch
            return 0
        return derive(self.settings.seed, "window", self.sources[source].number, key, padding)

    def batches_seed(self, epoch: int, rank: Sequence[int]) -> int:
        """An endless stream's batches are numbered through, whatever the epoch is called."""
        return derive(self.settings.seed, "batch", -1 if self.settings.endless else epoch, *rank)

    def window_bytes(self, source: int, padding: bool) -> int:
        size = self.sources[source].window_bytes
        return size // self.padding_divisor if padding else size


def make_rules(sources: Sequence[SourceFacts], settings: OrderSettings) -> Rules:
    """The rules for a new run."""
    openings = [_opening(number, source, settings) for number, source in enumerate(sources)]
    # What the open splits hold past their limit is taken from the two windows, half from each.
    excess = max(0, sum(opening.size for opening in openings) - _OPEN_BYTES)
    buffer_bytes = settings.buffer_bytes - min(excess, settings.buffer_bytes) // 2
    made = (
        _source_rules(number, source, settings, openings[number].splits, buffer_bytes)
        for number, source in enumerate(sources)
    )
    rules = Rules(
        settings, tuple(made), shares_draws=True, buckets_in_step=True, former_defaults=False
    )
    is_indexed = all(source.traits.is_indexed for source in sources)
    return replace(rules, slack_divisor=_NO_SLACK) if is_indexed else rules


def _source_rules(
    number: int, source: SourceFacts, settings: OrderSettings, open_splits: int, buffer_bytes: int
) -> SourceRules:
    weight, weights = settings.weights[number], sum(settings.weights)
    window_bytes = max(1, settings.buffer_bytes * weight // weights) if settings.reorders else 0
    permutes_rows = _permutes_rows(source, settings)
    if permutes_rows and source.rowwise and settings.bucket_by is None:
        window_bytes = 0  # a map still needs one, to part the rows that it makes from one row
    indexed_bytes = source.traits.splitting.indexed_bytes
    chunk_bytes = indexed_bytes or _chunk_bytes(source, window_bytes, permutes_rows)
    if window_bytes:  # chunks keep their size, as smaller ones would cost time
        window_bytes = max(1, buffer_bytes * weight // weights)
    is_small = source.size <= _COUNTED_BYTES and source.traits.files <= _COUNTED_FILES
    is_pipe = not source.traits.is_replayable
    equal_rows = is_small and not (source.step_facts or is_pipe or settings.endless)
    small_split_bytes = max(_FEW_CHUNKS * chunk_bytes, _FEW_BYTES)
    has_few_chunks = _has_large_chunks(source) and source.size < _CYCLED_CHUNKS * chunk_bytes
    return SourceRules(
        number=number,
        splitting=source.traits.splitting,
        chunk_bytes=chunk_bytes,
        window_bytes=window_bytes,
        shuffles_splits=_shuffles_splits(source, settings),
        open_splits=open_splits,
        small_split_bytes=_COUNTED_BYTES if equal_rows else small_split_bytes,
        eager_alone=is_pipe and source.rowwise and not settings.reorders,
        timed_turns=open_splits > 1,
        cycled_chunks=_CYCLED_CHUNKS if has_few_chunks or not source.rowwise else 0,
        dithers=True,
        equal_rows=equal_rows,
        permutes_rows=permutes_rows,
    )


def _has_large_chunks(source: SourceFacts) -> bool:
    """With no step to run, a tenth of the time goes into what is done once for each chunk."""
    return source.size > _LARGE_BYTES and source.traits.is_replayable and not source.step_facts


def _chunk_bytes(source: SourceFacts, window_bytes: int, permutes_rows: bool) -> int:
    """Small data gets small chunks, and so does a small window, to draw from many places."""
    if source.traits.splitting.joined_bytes:
        return source.traits.splitting.joined_bytes
    size = _CHUNK_BYTES
    if _has_large_chunks(source):
        size = min(_LARGE_CHUNK_BYTES, source.size // _CHUNKS_OF_LARGE_DATA)
    elif source.traits.is_replayable:
        size = min(size, source.size // _CHUNKS_OF_SMALL_DATA)
    is_as_stored = not (source.step_facts or permutes_rows)
    if not source.rowwise:  # what a map or pack makes must not depend on a loader's settings
        size = _bytes_for_steps(source, size)
    elif window_bytes:
        size = min(size, window_bytes // _PLACES_PER_WINDOW)
    elif is_as_stored and all(split.viewable or split.mapped for split in source.splits):
        # Chunks that are left in their mapped files take no memory, so they can be large.
        size = max(size, min(_VIEW_BYTES, source.size // _VIEWS_OF_SMALL_DATA))
    elif permutes_rows and not source.step_facts:
        size = max(size, _LEAST_PERMUTED_BYTES)
    return max(size, MIN_CHUNK_BYTES)


def _bytes_for_steps(source: SourceFacts, usual: int) -> int:
    """A size that fills the steps' calls and, if it can, never grows past a usual chunk's."""
    row = source.row_sizes or RowSizes()
    growth = max(1, row.decoded / row.stored)
    peak, passed_on, least, wanted = growth, 1.0, 0.0, max(usual, _STEP_ROWS * row.stored)
    for step in source.step_facts:
        if step.call_rows:
            # Splits are cut evenly, so a chunk may have half the bytes that it is allowed.
            call_bytes = step.call_rows * row.stored / max(passed_on, 1)
            least, wanted = max(least, 2 * call_bytes), max(wanted, _STEP_CALLS * call_bytes)
        least = max(least, min(_PACKED_ROWS * step.packed_row_bytes, _PACKED_BYTES))
        passed_on *= _ASSUMED_GROWTH if step.growth is None else step.growth
        peak = max(peak, growth * passed_on)
    return math.ceil(max(least, min(wanted, _CHUNK_BYTES / peak)))


def _permutes_rows(source: SourceFacts, settings: OrderSettings) -> bool:
    if source.traits.views_runs:
        return settings.is_global
    return settings.shuffle and source.traits.is_indexed


def _shuffles_splits(source: SourceFacts, settings: OrderSettings) -> bool:
    return settings.shuffle and source.traits.is_replayable and not _permutes_rows(source, settings)


class _Opening(NamedTuple):
    """How many of a source's splits are open at once."""

    splits: int = 1
    size: int = 0  # about the bytes that they hold


def _opening(number: int, source: SourceFacts, settings: OrderSettings) -> _Opening:
    """Open as many splits as would fit if they were in a store, so a disk gives the same order."""
    if not _shuffles_splits(source, settings) or all(split.divisible for split in source.splits):
        return _Opening()
    weight, weights = settings.weights[number], sum(settings.weights)
    if source.traits.max_open is not None:
        return _Opening(max(1, source.traits.max_open * weight // weights))
    each = source.open_bytes(fetching=True)
    fitting = min(_MOST_OPEN, _OPEN_BYTES // each)
    stretched = min(_ENOUGH_OPEN, _ENOUGH_OPEN * _OPEN_BYTES // each)
    splits = max(1, max(2, fitting, stretched) * weight // weights)
    return _Opening(splits, splits * each)


def mixes_poorly(splits: Sequence[Split], rules: SourceRules, expansion: float) -> bool:
    """Whether one rank's windows would replay the files' order, or draw from very few places."""
    if not rules.window_bytes or all(split.divisible or not split.size for split in splits):
        return False
    windows = sum(split.size for split in splits) * expansion / rules.window_bytes
    if windows <= 1:
        return False
    # A window draws from the splits that are open, and from those that are opened while it fills.
    places = min(len(splits), rules.open_splits + len(splits) / windows)
    if places < _FEW_PLACES and windows > 2:
        return True
    return correlation(splits, rules, expansion) > _HIGH_CORRELATION


def correlation(
    splits: Sequence[Split], rules: SourceRules, expansion: float, ranks: int = 1
) -> float:
    """Estimate the correlation of a row's step in the epoch with its place in its file.

    A window holds `expansion` bytes of rows for each byte of a split's size.
    """
    share = sum(split.size for split in splits) / ranks
    walked = [split for split in splits if split.size and not split.divisible]
    if not walked:
        return 0
    windows, file_sizes = share * expansion / rules.window_bytes, Counter[str]()
    for split in walked:
        file_sizes[split.file.path] += split.size
    usual_life, total = min(1, rules.open_splits * ranks / len(walked)), 0.0
    for split in walked:
        # A split is open for this fraction of the epoch. One that is worth two slots always is.
        life = 1 if split.size * rules.open_splits > 2 * share else usual_life
        # A split that is a tenth of its file spreads its rows over a tenth of the file's places.
        spread = split.size / file_sizes[split.file.path]
        total += split.size * spread * life * max(0, 1 - 1 / (windows * life) ** 2)
    return total / (share * ranks)
