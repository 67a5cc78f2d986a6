"""Split tables, the line, and how portions share a split."""

import random
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest

from helpers.orders import CHUNK, PLAIN, job_of, splits_of
from ringfeed.order.cursors import (
    UNIT,
    WHOLE,
    Cursor,
    Portion,
    Span,
    SplitCursor,
    SplitOrder,
    SplitTable,
    kept,
    splits_in,
)


def order_of(sizes, seed, **rules):
    job = job_of(splits_of(sizes))
    return SplitOrder(job.tables[0], seed, replace(job.rules, **rules))


def test_a_divisible_split_is_tiled_by_even_chunks_and_others_stay_whole():
    r = random.Random(0)
    for _ in range(200):
        size, start = r.randrange(1, 20 * CHUNK), r.randrange(9)
        stop = start + r.choice([1, 3, size])
        first, empty, cut = splits_of([5 * CHUNK, 0, size])
        table = SplitTable(
            [first, empty, replace(cut, start=start, stop=stop, divisible=True)], CHUNK
        )
        whole, *pieces = (table[index] for index in range(len(table)))
        assert whole == replace(first, chunk_bytes=CHUNK)
        assert [n for one in pieces for n in range(one.start, one.stop)] == [*range(start, stop)]
        lengths = [one.stop - one.start for one in pieces]
        assert 0 < min(lengths) >= max(lengths) - 1
        assert len(pieces) == min(len(range(0, size, CHUNK)), stop - start)
        assert size - len(pieces) < sum(one.size for one in pieces) <= max(size, len(pieces))
        assert [table.shape(0), table.shape(1)] == [(5 * CHUNK, False), (pieces[0].size, True)]
        assert [table.path(0), table.path(len(pieces))] == ["file-0", "file-2"]
        joined = table.join(1, len(table))
        assert (joined.start, joined.stop) == (start, stop)


def test_a_range_of_rows_is_kept_though_its_first_file_is_empty():
    (split,) = splits_of([0], divisible=True)
    assert len(SplitTable([split], CHUNK)) == 0
    assert len(SplitTable([replace(split, stop=9, size=90)], CHUNK)) == 1


@pytest.mark.parametrize("count", [1, 2, 256, 700])
def test_an_order_is_a_permutation_however_it_is_looked_up(count):
    order, numbers = order_of([1] * count, 5), list(range(count))
    forwards = [order[ordinal] for ordinal in numbers]
    assert sorted(forwards) == numbers
    assert [order[ordinal] for ordinal in numbers[::-1]] == forwards[::-1]
    unshuffled, other = order_of([1] * count, None), order_of([1] * count, 6)
    assert [unshuffled[ordinal] for ordinal in numbers] == numbers
    assert count <= 2 or numbers != forwards != [other[ordinal] for ordinal in numbers]


def test_a_trillion_splits_are_ordered_without_being_listed():
    job = job_of(splits_of([10**12 * CHUNK], divisible=True))
    order = SplitOrder(job.tables[0], 1, job.rules)
    assert len({order[ordinal] for ordinal in range(10**12 - 9, 10**12)}) == 9
    assert order.point_at(order.weight_before(order.length) // 2) == order.length // 2


def test_weights_are_the_bytes_along_the_line():
    r = random.Random(0)
    for seed in range(100):
        sizes = [r.randrange(1, 9999) for _ in range(r.randrange(1, 9))]
        order = order_of(sizes, seed)
        laid = [sizes[order[ordinal]] for ordinal in range(len(sizes))]
        for ordinal, before in enumerate(accumulate(laid, initial=0)):
            inside = r.randrange(UNIT) if ordinal < len(laid) else 0
            weight = before * UNIT + (inside and inside * laid[ordinal])
            assert order.weight_before(ordinal * UNIT + inside) == weight
            assert order.point_at(weight) == ordinal * UNIT + inside
        span, least = Span(*sorted(r.sample(range(order.length), 2))), r.choice(sizes)
        touched = range(span.start // UNIT, (span.stop - 1) // UNIT + 1)
        assert order.heavier_than(least, span) == [n for n in touched if laid[n] > least]


def test_spans_are_cut_where_splits_end():
    found = splits_in([Span(5, 2 * UNIT + 7), Span(4 * UNIT, 5 * UNIT)])
    assert [(one.ordinal, *one.portion) for one in found] == [
        (0, 5, UNIT),
        (1, 0, UNIT),
        (2, 0, 7),
        (4, 0, UNIT),
    ]


def test_portions_that_tile_a_split_keep_each_row_of_each_chunk_once():
    r = random.Random(0)
    for _ in range(1500):
        rules = replace(
            PLAIN,
            small_split_bytes=r.choice([0, 8 * CHUNK]),
            cycled_chunks=r.choice([0, 256]),
            dithers=r.random() < 0.5,
        )
        size = r.choice([None, r.randrange(9 * CHUNK), r.randrange(400 * CHUNK)])
        chunk, rows = r.choice([0, r.randrange(500)]), r.randrange(30)
        ends = [0, *sorted(r.sample(range(1, UNIT), r.randrange(6))), UNIT]
        ours = [kept(chunk, Portion(*pair), size, rules) for pair in pairwise(ends)]
        found = [row for one in ours if one for row in one.rows_of(rows, chunk, rules)]
        assert found == list(range(rows))


@pytest.mark.parametrize(
    ("rules", "decoded"),
    [({"small_split_bytes": 200 * CHUNK}, 200), ({"cycled_chunks": 256}, 64), ({}, 60)],
)
def test_a_portion_gets_its_fraction_of_the_rows_from_few_chunks(rules, decoded):
    rules, portion = replace(PLAIN, dithers=True, **rules), Portion(UNIT // 10, UNIT * 4 // 10)
    ours = {n: one for n in range(200) if (one := kept(n, portion, 200 * CHUNK, rules))}
    rows = sum(len(one.rows_of(5, chunk, rules)) for chunk, one in ours.items())
    assert rows == pytest.approx(300, abs=10)
    assert len(ours) == pytest.approx(decoded, abs=2)
    assert kept(7, WHOLE, 200 * CHUNK, rules) == WHOLE


def test_a_cursors_key_names_its_chunks_and_nothing_else():
    """Seeds are derived from this text, so it is frozen."""
    cursor = Cursor(3, (SplitCursor(1, 2, 4, 5, 6, 7, (8,)),), (Span(9, 10),), True, 11)
    assert cursor.key == "[3, [[1, 2, 4, 5]], [[9, 10]]]"
