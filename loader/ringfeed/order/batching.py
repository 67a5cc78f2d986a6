"""`Batcher`: where batches begin and end, and how a window's rows are arranged for them.

A state names a row by its place in a window's arrangement, so every number and draw here is frozen.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ringfeed_readers.memory import LIST_CLASSES, Indices

from .._gather import permute
from .cursors import GOLDEN, UNIT, OpenWindow
from .rules import OrderSettings, derive

Sizes: TypeAlias = npt.NDArray[np.float64]

_JITTER = 0.02  # sizes within this share of each other come in any order, so neighbours change


class Left(NamedTuple):
    """What a rank has left of an epoch, padding aside."""

    rows: int
    amount: int  # in its batcher's unit


class Arrangement(NamedTuple):
    """The order that `bucket_by` gives a window's rows."""

    rows: Indices  # in the order of delivery, each by its number in the window's chunks
    ends: list[int]  # with `max_tokens`, where each batch ends


class Cuts(NamedTuple):
    """Consecutive batches, by the row at which each starts. The last one ends at `rows`."""

    starts: Sequence[int]
    rows: int

    def bounds(self) -> Iterator[tuple[int, int]]:
        """Each batch's first row and its end."""
        return pairwise(chain(self.starts, [self.rows]))

    def batches_before(self, row: int) -> int:
        return bisect_left(self.starts, row)

    def within(self, start: int, stop: int) -> "Cuts":
        """The batches that lie wholly in rows `start..stop`. They keep their row numbers."""
        first = bisect_left(self.starts, start)
        if stop >= self.rows:
            return Cuts(self.starts[first:], self.rows)
        last = bisect_right(self.starts, stop) - 1
        return Cuts(self.starts[first:last], self.starts[last])


class Supply(Protocol):
    """The rows that are ready to be cut. `WindowStream` documents each member."""

    available: int

    def arranged_batches(self) -> int: ...

    def next_arranged(self, batches: int) -> Cuts: ...


class Batcher:
    """Cuts batches of a fixed number of rows. Its subclasses arrange each window's rows first.

    A batcher measures the stream in a unit of its own, so that equal *amounts* are equal steps.
    """

    counts_rows = True  # whether its unit is a row, so that a count of rows tells the steps
    arranges = False  # whether a batch's rows belong together, and so come from one source

    def __init__(self, settings: OrderSettings) -> None:
        self.batch_size = settings.batch_size
        self.step = settings.batch_size  # the amount in a full batch

    def sizes(self, chunk: list[pa.RecordBatch], path: str) -> Sizes | None:
        """The size of each of a chunk's rows, if `arrange` needs them. It runs in a worker."""
        return None

    def in_step(self, window: OpenWindow, amount_before: int) -> OpenWindow:
        """Have a planned window's batches follow an order of sizes that all ranks share."""
        return window

    def past_cut(self, rows: int) -> int:
        """The amount by which the first `rows` rows reach past the end of a batch."""
        return self.amount(rows, 0) % self.step

    def planned(self, window: OpenWindow, rows_before: int) -> OpenWindow:
        """Add to a new window what a state must save, to arrange it in the same way again."""
        return window

    def arrange(self, sizes: Sizes, seed: int, window: OpenWindow) -> Arrangement:
        """Order a window's rows. This is called only if `arranges` is true."""
        raise NotImplementedError

    def amount(self, rows: int, batches: int) -> int:
        """The amount of `batches` batches that hold `rows` rows in all."""
        return rows

    def ready(self, supply: Supply) -> int:
        """The amount that could be cut now."""
        return supply.available

    def cut(self, supply: Supply, amount: int) -> Cuts:
        """Cut the next amount into batches, of which the last may be short."""
        return Cuts(range(0, amount, self.step), amount)


class _Buckets(Batcher):
    """For `bucket_by`: each batch holds rows of similar size."""

    arranges = True

    def __init__(self, settings: OrderSettings, column: str) -> None:
        super().__init__(settings)
        self._column, self._settings = column, settings

    def sizes(self, chunk: list[pa.RecordBatch], path: str) -> Sizes:
        """A list's size is its number of items, and a null list has none."""
        import pyarrow.compute as pc

        name = self._column
        check_bucket_column(chunk[0].schema, name)
        column = pa.chunked_array([batch[name] for batch in chunk])
        if column.type.num_fields:
            column = pc.list_value_length(column).fill_null(0)
        sizes: Sizes = column.to_numpy().astype(np.float64)
        if not (np.isfinite(sizes) & (sizes >= 0)).all():
            raise ValueError(
                f'A row of {path} has a "{name}" that is null, negative or not finite, so '
                "bucket_by can't place it. Leave such rows out with filter."
            )
        return sizes

    def planned(self, window: OpenWindow, rows_before: int) -> OpenWindow:
        return window._replace(batch_size=self.batch_size, lead=-rows_before % self.batch_size)

    def in_step(self, window: OpenWindow, amount_before: int) -> OpenWindow:
        settings = self._settings  # an endless stream's ranks may be in different passes
        epoch = window.cursor.epoch if settings.shuffle and not settings.endless else 0
        start = derive(settings.seed, "steps", epoch) % UNIT if settings.shuffle else 0
        return window._replace(step=start + (amount_before + window.lead) // self.step)

    def arrange(self, sizes: Sizes, seed: int, window: OpenWindow) -> Arrangement:
        """Make full batches, between the window's lead and a tail that the next window completes.

        The batch size is the window's, so a rebuilt window keeps its order under another.
        """
        lead = min(window.lead, len(sizes))
        full, tail = divmod(len(sizes) - lead, window.batch_size)
        runs = np.array([lead, *[window.batch_size] * full, tail], np.int64)
        places = _permutation(derive(seed, "batches"), len(runs))
        if window.step is not None:  # the lead ends the step before
            places = _by_size(window.step - 1, len(runs))
        rows = _reordered(_largest_first(sizes, seed), runs[places], np.argsort(places))
        return Arrangement(rows, [])


class _TokenBudget(_Buckets):
    """For `max_tokens`: each window says where its batches end, and the unit is a batch."""

    counts_rows = False

    def __init__(self, settings: OrderSettings, column: str, max_tokens: float) -> None:
        super().__init__(settings, column)
        self.step, self._max_tokens = 1, max_tokens

    def sizes(self, chunk: list[pa.RecordBatch], path: str) -> Sizes:
        sizes = super().sizes(chunk, path)
        if sizes.max() > self._max_tokens:
            raise ValueError(
                f'A row of {path} has a "{self._column}" of {sizes.max():,.10g}, which is over '
                f"max_tokens={self._max_tokens}. Raise that, or cut such rows with map_batches, "
                "or filter them."
            )
        return sizes

    def planned(self, window: OpenWindow, rows_before: int) -> OpenWindow:
        return window._replace(batch_size=self.batch_size)

    def arrange(self, sizes: Sizes, seed: int, window: OpenWindow) -> Arrangement:
        """Make batches in which the rows times the largest size is at most `max_tokens`."""
        rows = _largest_first(sizes, seed)
        runs = self._batch_lengths(sizes[rows], seed, window.batch_size)
        order = _permutation(derive(seed, "batches"), len(runs))
        if window.step is not None:
            order = np.argsort(_by_size(window.step, len(runs)))
        ends: list[int] = []
        for start, stop in pairwise([0, *np.cumsum(runs[order]).tolist()]):
            # A resumed loader's batch size may be smaller than the window's.
            ends += [*range(start + self.batch_size, stop, self.batch_size), stop]
        return Arrangement(_reordered(rows, runs, order), ends)

    def _batch_lengths(self, sizes: Sizes, seed: int, most: int) -> Indices:
        """Cut sizes that are nearly in falling order into batches of at most `most` rows."""
        largest_left, budget = np.maximum.accumulate(sizes[::-1])[::-1], self._max_tokens
        lengths, start = [], 0
        while start < len(sizes):
            largest = float(largest_left[start])
            length = most if largest * most <= budget else int(budget // largest)
            length = min(length, len(sizes) - start)
            if not start and length < len(sizes):  # so that each seed gives other batches
                length = 1 + derive(seed, "first") % length
            lengths.append(length)
            start += length
        return np.array(lengths, np.int64)

    def amount(self, rows: int, batches: int) -> int:
        return batches

    def ready(self, supply: Supply) -> int:
        return supply.arranged_batches()

    def cut(self, supply: Supply, amount: int) -> Cuts:
        return supply.next_arranged(amount)


class _Shapes(_TokenBudget):
    """For an `Image` of several sizes: a batch's rows lie between the same two `aspect_edges`."""

    def __init__(self, settings: OrderSettings, column: str) -> None:
        super().__init__(settings, column, np.inf)
        self._edges = settings.aspect_edges

    def sizes(self, chunk: list[pa.RecordBatch], path: str) -> Sizes:
        """Each shape's size is twice the last one's, so that no jitter mixes them."""
        return np.exp2(np.searchsorted(self._edges, super().sizes(chunk, path)))

    def _batch_lengths(self, sizes: Sizes, seed: int, most: int) -> Indices:
        counts = np.unique(sizes, return_counts=True)[1][::-1].tolist()
        return np.array([min(most, n - at) for n in counts for at in range(0, n, most)], np.int64)


def batcher_of(settings: OrderSettings) -> Batcher:
    if settings.bucket_by is None:
        return Batcher(settings)
    if settings.aspect_edges:
        return _Shapes(settings, settings.bucket_by)
    if settings.max_tokens is None:
        return _Buckets(settings, settings.bucket_by)
    return _TokenBudget(settings, settings.bucket_by, settings.max_tokens)


def check_bucket_column(schema: pa.Schema, name: str) -> None:
    if name not in schema.names:
        raise ValueError(f'bucket_by finds no column "{name}" among {schema.names}.')
    kind = schema.field(name).type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    if not (is_number or isinstance(kind, (*LIST_CLASSES, pa.FixedSizeListType))):
        raise TypeError(
            f'bucket_by needs a column of lists or numbers, but "{name}" is {kind}. '
            "Add a column of lengths with map_batches."
        )


def _largest_first(sizes: Sizes, seed: int) -> Indices:
    shuffled = _permutation(derive(seed, "rows"), len(sizes))
    factors = 1 + np.arange(len(sizes)) * (_JITTER / len(sizes))
    return shuffled[np.argsort(-sizes[shuffled] * factors, kind="stable")]


def _by_size(first: int, steps: int) -> Indices:
    """Number the steps from `first` on, and sort them from the one of the largest rows down.

    Any run of the golden ratio's multiples is spread evenly. So a step gets about the same quantile
    of every rank's window, wherever those windows begin and end.
    """
    return np.argsort(np.arange(first, first + steps) % UNIT * GOLDEN % UNIT, kind="stable")


def _permutation(seed: int, size: int) -> Indices:
    numbers = np.arange(size, dtype=np.int64)
    permute(seed, size, numbers)
    return numbers


def _reordered(rows: Indices, runs: Indices, order: Indices) -> Indices:
    """Cut `rows` into runs of the lengths `runs`, and put those runs in `order`."""
    old_starts, lengths = (np.cumsum(runs) - runs)[order], runs[order]
    shifts = old_starts - (np.cumsum(lengths) - lengths)
    places: Indices = np.arange(len(rows)) + np.repeat(shifts, lengths)
    return rows[places]
