"""Every row is in exactly one rank's share, however often the number of ranks changes."""

import random
from itertools import islice

import pytest

from helpers.orders import CHUNK, all_rows, draw_job, job_of, rows_read, splits_of, walk
from ringfeed.order.cursors import FINISHED, UNIT, Cursor, OpenWindow, Position, splits_in
from ringfeed.order.rules import OrderSettings
from ringfeed.order.shares import Shares, divide
from ringfeed.runtime.ranks import RankInfo


def ranks_of(job, world, counts=None):
    return [Shares(job, RankInfo(rank, world), counts) for rank in range(world)]


def test_shares_partition_the_rows_and_know_their_own_number():
    for seed in range(200):
        r = random.Random(seed)
        job, epoch, found = draw_job(r), r.randrange(5), []
        for shares in ranks_of(job, r.choice([1, 2, 3, 7, 40])):
            (position,) = shares.start(epoch)
            rows = rows_read(job, shares.order(0, epoch), *position.cursors)
            assert shares.rows_left(position, job.counts) == len(rows), seed
            assert shares.rows_left(position._replace(padding=True), job.counts) == 0
            found += rows
        assert sorted(found) == all_rows(job), seed


def test_shares_are_equal_in_bytes():
    r = random.Random(0)
    for _ in range(100):
        sizes = [r.randrange(1, 10 ** r.randrange(1, 9)) for _ in range(r.randrange(1, 30))]
        world = r.randrange(2, 9)
        for shares in ranks_of(job_of(splits_of(sizes)), world):
            splits = splits_in(shares.cursor(0, 0).spans)
            size = sum(sizes[one.ordinal] * (one.high - one.low) / UNIT for one in splits)
            assert size == pytest.approx(sum(sizes) / world, rel=2.01 / 400)


def test_a_share_ends_with_a_split_that_ends_near_enough():
    for other, is_cut in [(1004, False), (1006, True)]:
        first, _ = ranks_of(job_of(splits_of([1000, other])), 2)
        assert (first.cursor(0, 0).spans != ((0, UNIT),)) == is_cut


def test_counted_shares_are_equal_in_rows():
    for seed in range(40):
        r = random.Random(seed)
        job = draw_job(r, small_split_bytes=99 * CHUNK, dithers=True)
        ranks = ranks_of(job, r.choice([2, 3, 7]), job.counts)
        for epoch in (0, 1):
            found = [rows_read(job, one.order(0, epoch), one.cursor(0, epoch)) for one in ranks]
            assert sorted(row for rows in found for row in rows) == all_rows(job), seed
            even = len(all_rows(job)) / len(ranks)  # a cut may pass a row of two chunks at once
            assert all(abs(len(rows) - even) < 2 for rows in found), seed


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_shuffle_gives_a_rank_each_part_of_a_single_file_in_turn(shuffle):
    shares, _, _ = ranks_of(job_of(splits_of([9 * CHUNK]), OrderSettings(shuffle=shuffle)), 3)
    assert len({shares.cursor(0, epoch).spans for epoch in range(3)}) == (3 if shuffle else 1)


def test_only_a_source_that_is_not_shared_is_eager():
    for scope, world, is_eager in [("world", 1, True), ("world", 2, False), ("rank", 2, True)]:
        job = job_of(splits_of([CHUNK]), scope=scope, eager_alone=True)
        assert Shares(job, RankInfo(0, world)).cursor(0, 0).eager == is_eager


def test_resizing_again_and_again_loses_and_repeats_no_row():
    for seed in range(100):
        r = random.Random(seed)
        job, found = draw_job(r), []
        positions = [shares.start(0) for shares in ranks_of(job, r.randrange(1, 5))]
        for chunks in (r.randrange(9), r.randrange(9), r.randrange(3), None):
            old, positions = positions, []
            for rank, shares in enumerate(ranks_of(job, r.randrange(1, 6))):
                (position,) = shares.inherit(old, rank)
                for cursor in position.cursors:
                    for rows, now in islice(walk(job, shares.order(0, 0), cursor), chunks):
                        found += rows
                        position = position._replace(cursors=(now.cursor,))
                positions.append((position,))
            left = sum(shares.rows_left(position, job.counts) for (position,) in positions)
            assert len(found) + left == len(all_rows(job)), seed
        assert sorted(found) == all_rows(job), seed


def test_a_split_that_is_mostly_read_counts_for_what_is_left_of_it():
    shares = Shares(job_of(splits_of([100 * CHUNK, 20 * CHUNK])), RankInfo(0, 1))
    first, second = splits_in(shares.cursor(0, 0).spans)
    left = Cursor(0, (first._replace(chunk=80), second), ())
    halves = [divide(shares.order(0, 0), [left], part, 2).begun for part in (0, 1)]
    assert halves == [left.begun[:1], left.begun[1:]]


def test_the_rows_of_open_windows_are_shared_out_evenly_and_padding_is_not():
    def rows_in(position):
        return [(one.chunks, n) for one in position.windows for n in range(one.start, one.stop)]

    r, job = random.Random(0), job_of(splits_of([CHUNK]))
    for _ in range(100):
        old = []
        for number in range(r.randrange(1, 5)):
            window = OpenWindow(Cursor(0, (), ()), number, *sorted(r.sample(range(30), 2)))
            old.append(Position((window,), (), 0, padding=r.random() < 0.2))
        ranks = enumerate(ranks_of(job, r.randrange(1, 9)))
        found = [rows_in(*shares.inherit([(one,) for one in old], rank)) for rank, shares in ranks]
        expected = [row for one in old if not one.padding for row in rows_in(one)]
        assert [row for rows in found for row in rows] == expected
        assert max(map(len, found)) - min(map(len, found)) <= 1


def test_an_endless_stream_inherits_the_passes_that_slower_ranks_had_not_begun():
    for seed in range(30):
        job = draw_job(random.Random(seed), endless=True)
        _, slow = ranks_of(job, 2)
        old, found = [(FINISHED._replace(next_pass=3),), (FINISHED._replace(next_pass=1),)], []
        for rank, shares in enumerate(ranks_of(job, 3)):
            (position,) = shares.inherit(old, rank)
            assert position.next_pass == 3
            for cursor in position.cursors:
                rows = rows_read(job, shares.order(0, cursor.epoch), cursor)
                found += [(cursor.epoch, row) for row in rows]
        owed = [
            (e, row) for e in (1, 2) for row in rows_read(job, slow.order(0, e), slow.cursor(0, e))
        ]
        assert sorted(found) == sorted(owed), seed


def test_data_of_a_ranks_own_cannot_be_inherited():
    shares = Shares(job_of(splits_of([CHUNK]), scope="rank"), RankInfo(0, 1))
    with pytest.raises(ValueError, match="can't resume on other ranks"):
        shares.inherit([(FINISHED,), (FINISHED,)], 0)
