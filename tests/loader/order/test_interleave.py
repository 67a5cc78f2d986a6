"""Which split gives the next chunk, and which source the next row."""

import random
from collections import Counter, deque
from fractions import Fraction
from itertools import pairwise

import pytest

from helpers.orders import CHUNK, draw_job, job_of, splits_of, walk
from ringfeed.order.cursors import splits_in
from ringfeed.order.interleave import apportion
from ringfeed.order.shares import Shares, divide
from ringfeed.runtime.ranks import RankInfo


def splits_in_turn(chunks, **rules):
    """The split that gives each chunk of a pass, where the splits have so many chunks."""
    job = job_of(splits_of([count * CHUNK for count in chunks]), **rules)
    job.counts = [[1] * count for count in chunks]
    shares = Shares(job, RankInfo(0, 1))
    return [split for ((split, _, _),), _ in walk(job, shares.order(0, 0), shares.cursor(0, 0))]


def test_a_cursor_restarts_an_interleaving_anywhere():
    for seed in range(150):
        r = random.Random(seed)
        job = draw_job(r)
        shares = Shares(job, RankInfo(r.randrange(2), 2))
        order, cursor = shares.order(0, 0), shares.cursor(0, 0)
        if seed % 2:  # as after a resize, with splits that have begun and are not open
            cursors = [cursor, *(now.cursor for _, now in walk(job, order, cursor))]
            cursor = divide(order, [cursors[len(cursors) // 3]], 0, 1)
        steps = [(rows, now.cursor) for rows, now in walk(job, order, cursor)]
        for step in r.sample(range(len(steps)), min(4, len(steps))):
            again = [(rows, now.cursor) for rows, now in walk(job, order, steps[step][1])]
            assert again == steps[step + 1 :], seed


def test_few_splits_are_open_and_the_forecast_lists_every_split_that_is_left():
    for seed in range(60):
        job = draw_job(random.Random(seed))
        shares = Shares(job, RankInfo(0, 1))
        for _, now in walk(job, shares.order(0, 0), shares.cursor(0, 0)):
            assert now.open <= job.rules.sources[0].open_splits
            if not now.ended:
                upcoming, fractions = zip(*now.upcoming(), strict=True)
                assert upcoming[0] == now.current()
                assert all(0 < fraction <= 1 for fraction in fractions)
                left = [*now.cursor.begun, *splits_in(now.cursor.spans)]
                assert sorted([*upcoming, *now.later()]) == sorted(left), seed


def test_splits_that_other_ranks_had_open_wait_for_a_slot():
    job = job_of(splits_of([9 * CHUNK] * 6), open_splits=2, timed_turns=True)
    job.counts, shares = [[1] * 9] * 6, Shares(job, RankInfo(0, 1))
    order = shares.order(0, 0)
    walks = (walk(job, order, shares.cursor(0, 0, RankInfo(rank, 3))) for rank in range(3))
    _, now = next(walk(job, order, divide(order, [next(one)[1].cursor for one in walks], 0, 1)))
    assert (now.open, len(list(now.later()))) == (2, 4)


def test_round_robin_gives_a_chunk_each_and_opens_a_split_when_one_has_no_more():
    r = random.Random(0)
    for _ in range(100):
        chunks, width = [r.randrange(1, 6) for _ in range(r.randrange(1, 9))], r.randrange(1, 5)
        unopened = deque(iter([split] * count) for split, count in enumerate(chunks))
        opened, expected = deque(), []
        while unopened or opened:
            reader = (unopened if unopened and len(opened) < width else opened).popleft()
            if (split := next(reader, None)) is not None:
                expected.append(split)
                opened.append(reader)
        assert splits_in_turn(chunks, open_splits=width) == expected


def test_timed_splits_that_are_all_open_advance_in_proportion():
    chunks, seen = [200, 50, 10, 40], Counter()
    for done, split in enumerate(splits_in_turn(chunks, open_splits=4, timed_turns=True), 1):
        seen[split] += 1
        assert all(abs(seen[n] - count * done / 300) < 3 for n, count in enumerate(chunks))
    assert done == 300


def test_a_very_large_split_lasts_the_whole_pass_wherever_it_lies():
    turns = splits_in_turn([10] * 30 + [300], open_splits=8, timed_turns=True)
    quarters = [turns[start : start + 150].count(30) for start in range(0, 600, 150)]
    assert quarters == pytest.approx([75] * 4, abs=10)


def test_timed_splits_replace_each_other_at_staggered_times():
    turns = splits_in_turn([32] * 40, open_splits=8, timed_turns=True)
    openings = sorted(map(turns.index, range(8, 40)))
    assert min(later - earlier for earlier, later in pairwise(openings)) > 16
    assert len(set(turns[:16])) == len(set(turns[-16:])) == 8


def test_a_mix_gains_one_row_at_a_time_and_stays_near_its_weights():
    r = random.Random(0)
    for _ in range(60):
        weights = [r.choice([1, r.randrange(1, 30)]) for _ in range(r.randrange(1, 6))]
        counts = [apportion(rows, weights) for rows in range(sum(weights) + 1)]
        assert counts[-1] == weights
        for rows, (before, after) in enumerate(pairwise(counts), 1):
            gains = sorted(new - old for old, new in zip(before, after, strict=True))
            assert gains == [0] * (len(weights) - 1) + [1]
            for place, (count, weight) in enumerate(zip(after, weights, strict=True), 1):
                assert abs(count - Fraction(rows * weight, sum(weights))) <= Fraction(place, 2)
