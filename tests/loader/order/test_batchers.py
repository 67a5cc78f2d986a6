import random

from ringfeed.order.batching import Batcher, Cuts
from ringfeed.order.rules import OrderSettings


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
