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
from .cursors import OpenWindow
from .rules import OrderSettings, derive

Sizes: TypeAlias = npt.NDArray[np.float64]

_JITTER = 0.02  # sizes within this share of each other come in any order, so neighbours change


class Arrangement(NamedTuple):
    """The order of a window's rows, where that is decided by their sizes."""

    rows: Indices  # the window's, numbered through its chunks, in the order of delivery
    ends: list[int]  # of the batches, where their sizes vary


class Cuts(NamedTuple):
    """Consecutive batches of some `rows`, by the row at which each starts."""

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
        self.step = settings.batch_size  # the amount in a full batch

    def sizes(self, chunk: list[pa.RecordBatch], path: str) -> Sizes | None:
        """The size of each of a chunk's rows, if `arrange` needs them. It runs in a worker."""
        return None

    def planned(self, window: OpenWindow, rows_before: int) -> OpenWindow:
        """Add to a new window whatever a state must save to arrange it in the same way again."""
        return window

    def arrange(self, sizes: Sizes, seed: int, window: OpenWindow) -> Arrangement:
        raise NotImplementedError

    def amount(self, rows: int, batches: int) -> int:
        """The amount that so many rows in so many batches make."""
        return rows

    def ready(self, supply: Supply) -> int:
        """The amount that could be cut now."""
        return supply.available

    def cut(self, supply: Supply, amount: int) -> Cuts:
        """Cut the next amount into batches, of which the last may be short."""
        return Cuts(range(0, amount, self.step), amount)


class Buckets(Batcher):
    """For `bucket_by`: each batch holds rows of similar size."""

    arranges = True

    def __init__(self, settings: OrderSettings, column: str) -> None:
        super().__init__(settings)
        self._column, self._batch_size = column, settings.batch_size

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
        return window._replace(batch_size=self._batch_size, lead=-rows_before % self._batch_size)

    def arrange(self, sizes: Sizes, seed: int, window: OpenWindow) -> Arrangement:
        """A window that is rebuilt keeps its order, though the batch size may have changed."""
        return in_fixed_batches(sizes, seed, window.batch_size, window.lead)


class TokenBudget(Buckets):
    """For `max_tokens`: each window says where its batches end, and the unit is a batch."""

    counts_rows = False

    def __init__(self, settings: OrderSettings, column: str, max_tokens: int) -> None:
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
        return window._replace(batch_size=self._batch_size)

    def arrange(self, sizes: Sizes, seed: int, window: OpenWindow) -> Arrangement:
        arrangement = within_budget(sizes, seed, window.batch_size, self._max_tokens)
        return capped(arrangement, self._batch_size)

    def amount(self, rows: int, batches: int) -> int:
        return batches

    def ready(self, supply: Supply) -> int:
        return supply.arranged_batches()

    def cut(self, supply: Supply, amount: int) -> Cuts:
        return supply.next_arranged(amount)


def batcher_of(settings: OrderSettings) -> Batcher:
    if settings.bucket_by is None:
        return Batcher(settings)
    if settings.max_tokens is None:
        return Buckets(settings, settings.bucket_by)
    return TokenBudget(settings, settings.bucket_by, settings.max_tokens)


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


def in_fixed_batches(sizes: Sizes, seed: int, batch_size: int, lead: int) -> Arrangement:
    """Arrange rows into equal batches. The first `lead` complete an earlier window's batch."""
    lead = min(lead, len(sizes))
    full, tail = divmod(len(sizes) - lead, batch_size)
    runs = np.array([lead, *[batch_size] * full, tail], np.int64)
    places = _permutation(derive(seed, "batches"), len(runs))
    rows = _reordered(_largest_first(sizes, seed), runs[places], np.argsort(places))
    return Arrangement(rows, [])


def within_budget(sizes: Sizes, seed: int, batch_size: int, max_tokens: int) -> Arrangement:
    """Arrange rows so that a batch's rows times its largest size is at most `max_tokens`."""
    rows = _largest_first(sizes, seed)
    largest_left = np.maximum.accumulate(sizes[rows[::-1]])[::-1]
    counts: list[int] = []
    start = 0
    while start < len(rows):
        largest = float(largest_left[start])
        count = batch_size if largest * batch_size <= max_tokens else int(max_tokens // largest)
        count = min(count, len(rows) - start)
        if not start and count < len(rows):  # all later batches then begin at other rows
            count = 1 + derive(seed, "first") % count
        counts.append(count)
        start += count
    runs, turns = np.array(counts, np.int64), _permutation(derive(seed, "batches"), len(counts))
    return Arrangement(_reordered(rows, runs, turns), np.cumsum(runs[turns]).tolist())


def capped(arrangement: Arrangement, batch_size: int) -> Arrangement:
    """Cut up any batch of more than `batch_size` rows, and keep the order."""
    ends: list[int] = []
    for start, stop in pairwise([0, *arrangement.ends]):
        ends += [*range(start + batch_size, stop, batch_size), stop]
    return arrangement._replace(ends=ends)


def _largest_first(sizes: Sizes, seed: int) -> Indices:
    shuffled = _permutation(derive(seed, "rows"), len(sizes))
    factors = 1 + np.arange(len(sizes)) * (_JITTER / len(sizes))
    return shuffled[np.argsort(-sizes[shuffled] * factors, kind="stable")]


def _permutation(seed: int, size: int) -> Indices:
    numbers = np.arange(size, dtype=np.int64)
    permute(seed, size, numbers)
    return numbers


def _reordered(rows: Indices, runs: Indices, turns: Indices) -> Indices:
    """`rows` lie in runs of the lengths `runs`, and `turns` says which run comes when."""
    old_starts, lengths = (np.cumsum(runs) - runs)[turns], runs[turns]
    shifts = old_starts - (np.cumsum(lengths) - lengths)
    places: Indices = np.arange(len(rows)) + np.repeat(shifts, lengths)
    return rows[places]
