"""Where batches begin and end, and how buckets arrange a window."""

import random
from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest

from ringfeed.order.batching import Batcher, Cuts, batcher_of
from ringfeed.order.cursors import Cursor, OpenWindow
from ringfeed.order.rules import OrderSettings

WINDOW = OpenWindow(Cursor(0, (), ()), 1, 0, 0)


def buckets(batch_size, max_tokens=None):
    return batcher_of(OrderSettings(batch_size, bucket_by="n", max_tokens=max_tokens))


def draw_sizes(r):
    return np.array([r.randrange(r.choice([3, 100])) for _ in range(r.randrange(1, 200))], float)


def are_sorted_apart(batches):
    """Whether the batches' ranges of sizes overlap by no more than the jitter."""
    ranges = [(min(sizes), max(sizes)) for sizes in batches if len(sizes)]
    return all(a[1] <= 1.02 * b[0] or b[1] <= 1.02 * a[0] for a, b in combinations(ranges, 2))


def test_a_fixed_size_cuts_full_batches_and_then_a_short_one():
    assert list(Batcher(OrderSettings(batch_size=4)).cut(None, 8).bounds()) == [(0, 4), (4, 8)]
    assert list(Batcher(OrderSettings(batch_size=4)).cut(None, 4).bounds()) == [(0, 4)]
    assert not Batcher(OrderSettings(batch_size=4)).cut(None, 0).rows
    assert list(Batcher(OrderSettings(batch_size=4)).cut(None, 3).bounds()) == [(0, 3)]


def test_cuts_of_any_sizes_find_the_batches_within_some_rows():
    r = random.Random(0)
    for _ in range(500):
        rows = r.randrange(1, 40)
        starts = sorted({0, *(r.randrange(rows) for _ in range(r.randrange(8)))})
        batches = list(zip(starts, [*starts[1:], rows], strict=True))
        low, high = sorted(r.sample(range(rows + 1), 2))
        inside = [(start, stop) for start, stop in batches if low <= start and stop <= high]
        assert list(Cuts(starts, rows).within(low, high).bounds()) == inside


def test_buckets_hold_similar_sizes_and_line_up_with_the_windows_before():
    r = random.Random(0)
    for seed in range(200):
        sizes, batch_size, before = draw_sizes(r), r.randrange(1, 20), r.randrange(50)
        window = buckets(batch_size).planned(WINDOW, before)
        rows = buckets(batch_size).arrange(sizes, seed, window).rows
        assert sorted(rows) == list(range(len(sizes)))
        starts = [at for at in range(len(sizes)) if (before + at) % batch_size == 0]
        assert are_sorted_apart(np.split(sizes[rows], starts))
        assert buckets(batch_size + 1).arrange(sizes, seed, window).rows.tolist() == rows.tolist()


def test_a_token_budget_is_kept_and_nearly_filled():
    r = random.Random(0)
    for seed in range(200):
        sizes, most, budget = draw_sizes(r), r.randrange(1, 40), r.randrange(100, 900)
        window = buckets(most, budget).planned(WINDOW, 0)
        rows, ends = buckets(most, budget).arrange(sizes, seed, window)
        assert sorted(rows) == list(range(len(sizes))) and ends[-1] == len(sizes)
        batches = np.split(sizes[rows], ends[:-1])
        assert all(0 < len(one) <= most and len(one) * max(one) <= budget for one in batches)
        assert are_sorted_apart(batches)
        roomy = [len(one) < most and (len(one) + 1) * max(one) * 1.02 <= budget for one in batches]
        assert sum(roomy) <= 2  # the batches of the largest and of the smallest rows

        same_rows, more_ends = buckets(3, budget).arrange(sizes, seed, window)
        assert same_rows.tolist() == rows.tolist()
        assert set(ends) <= set(more_ends) and max(np.diff([0, *more_ends])) <= 3


@pytest.mark.parametrize("max_tokens", [None, 20_000])
def test_another_seed_gives_other_neighbours_and_batches_come_in_no_order_of_size(max_tokens):
    sizes, batcher, found = np.arange(1000.0, 2000), buckets(10, max_tokens), []
    for seed in (0, 1):
        rows, ends = batcher.arrange(sizes, seed, batcher.planned(WINDOW, 0))
        found.append({frozenset(one) for one in np.split(rows, ends[:-1] or 100)})
        assert abs(np.corrcoef(rows, sizes)[0, 1]) < 0.3
    assert len(found[0] & found[1]) < 5


def test_a_rows_size_is_its_number_or_its_lists_length():
    def sizes(*columns, max_tokens=None):
        chunk = [pa.record_batch({"n": column}) for column in columns]
        return buckets(1, max_tokens).sizes(chunk, "a.csv").tolist()

    assert sizes([[1, 2], None], [[], [3]]) == [2, 0, 0, 1]
    assert sizes([0.5, 7], max_tokens=7) == [0.5, 7]
    for bad in (None, -1, float("inf")):
        with pytest.raises(ValueError, match=r"a\.csv.*null, negative or not finite"):
            sizes([1, bad])
    with pytest.raises(ValueError, match="of 8, which is over max_tokens=7"):
        sizes([8], max_tokens=7)
    with pytest.raises(TypeError, match="lists or numbers"):
        sizes(["text"])
