"""`make_rules` against the tables of docs/internals/order.md."""

import hashlib
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from helpers.orders import splits_of
from ringfeed.order.rules import (
    SPLITTING,
    OrderSettings,
    RowSizes,
    SourceTraits,
    StepFacts,
    make_rules,
    mixes_poorly,
)

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
IN_ORDER, SHUFFLED = OrderSettings(), OrderSettings(shuffle=True, buffer_bytes=256 * MIB)
MAP, FILTER = StepFacts(call_rows=1000), StepFacts()


def source(size, files=1, *, step=None, open_bytes=MIB, divisible=False, mapped=False, **traits):
    splits = splits_of([size // files] * files, divisible)
    return SimpleNamespace(
        traits=SourceTraits(files=files, splitting=SPLITTING, **traits),
        splits=[replace(split, mapped=mapped) for split in splits],
        size=size,
        rowwise=step in (None, FILTER),
        step_facts=[step] if step else [],
        row_sizes=RowSizes(100, 100),
        open_bytes=lambda fetching: open_bytes if fetching else 1,
    )


def rules_of(one, settings=SHUFFLED):
    (rules,) = make_rules([one], settings).sources
    return rules


@pytest.mark.parametrize(
    ("one", "settings", "expected"),
    [
        (source(100), IN_ORDER, KIB),
        (source(64 * MIB), IN_ORDER, 256 * KIB),
        (source(64 * GIB, step=FILTER), IN_ORDER, 2 * MIB),
        (source(192 * MIB), IN_ORDER, 3 * MIB),
        (source(64 * GIB), IN_ORDER, 4 * MIB),
        (source(64 * GIB), SHUFFLED._replace(buffer_bytes=MIB), 8 * KIB),
        (source(64 * GIB, mapped=True), IN_ORDER, 32 * MIB),
        (source(64 * GIB, mapped=True), SHUFFLED, 2 * MIB),
        (source(0, is_replayable=False), IN_ORDER, 2 * MIB),
        (source(MIB, step=StepFacts(call_rows=50_000)), IN_ORDER, 2 * 50_000 * 100),
        (source(64 * GIB, step=StepFacts(growth=16)), IN_ORDER, 128 * KIB),
        (source(MIB, step=StepFacts(packed_row_bytes=32 * KIB)), IN_ORDER, 4 * MIB),
    ],
)
def test_the_size_of_a_chunk(one, settings, expected):
    assert rules_of(one, settings).chunk_bytes == expected


def test_a_maps_chunks_ignore_the_settings_and_no_rule_depends_on_where_files_are():
    r = random.Random(0)
    for _ in range(200):
        size, step = 1 << r.randrange(8, 40), r.choice([None, FILTER, MAP])
        settings = OrderSettings(r.randrange(1, 99), r.random() < 0.5, 0, 1 << r.randrange(32))
        rules = rules_of(source(size, 4, step=step), settings)
        assert rules == rules_of(source(size, 4, step=step, is_remote=True), settings)
        assert rules.shuffles_splits == bool(rules.window_bytes) == settings.shuffle
        if step is MAP:
            assert rules.chunk_bytes == rules_of(source(size, 4, step=MAP), IN_ORDER).chunk_bytes


@pytest.mark.parametrize(
    ("options", "open_splits", "window_mib"),
    [
        ({"divisible": True}, 1, 256),
        ({"is_replayable": False}, 1, 256),
        ({"open_bytes": KIB}, 128, 256),
        ({"open_bytes": 4 * MIB}, 32, 256),
        ({"open_bytes": 32 * MIB}, 8, 192),
        ({"open_bytes": 4 * GIB}, 2, 128),
        ({"max_open": 3}, 3, 256),
    ],
)
def test_as_many_splits_are_open_as_fit_and_windows_pay_for_more(options, open_splits, window_mib):
    rules = rules_of(source(64 * GIB, 200, **options))
    assert (rules.open_splits, rules.window_bytes) == (open_splits, window_mib * MIB)
    assert rules.timed_turns == (open_splits > 1)


def test_a_mix_divides_the_buffer_and_the_open_splits_by_weight():
    rules = make_rules([source(GIB, 200)] * 3, SHUFFLED._replace(weights=(192, 63, 1)))
    assert [one.window_bytes // MIB for one in rules.sources] == [192, 63, 1]
    assert [one.open_splits for one in rules.sources] == [96, 31, 1]


def test_an_indexed_source_permutes_its_rows_and_needs_a_window_only_after_a_map_or_for_buckets():
    def plan(settings=SHUFFLED, **options):
        rules = rules_of(source(GIB, divisible=True, is_indexed=True, **options), settings)
        return rules.permutes_rows, rules.shuffles_splits, rules.window_bytes > 0

    assert plan(IN_ORDER) == (False, False, False)
    assert (
        plan() == plan(SHUFFLED._replace(is_global=True), views_runs=True) == (True, False, False)
    )
    assert plan(step=MAP) == plan(SHUFFLED._replace(bucket_by="n")) == (True, False, True)
    assert plan(views_runs=True) == (False, True, True)


def test_only_small_plain_data_is_shared_by_counted_rows():
    assert rules_of(source(64 * MIB)).equal_rows
    assert not rules_of(source(MIB), SHUFFLED._replace(endless=True)).equal_rows
    others = [source(65 * MIB), source(MIB, 2049), source(MIB, step=FILTER)]
    assert not any(rules_of(one).equal_rows for one in [*others, source(0, is_replayable=False)])


def test_seeds_are_hashes_of_frozen_paths():
    def hashed(path):
        return int.from_bytes(hashlib.blake2b(path.encode(), digest_size=8).digest(), "little")

    rules = make_rules([source(GIB)], SHUFFLED._replace(seed=7))
    rules = replace(rules, sources=(replace(rules.sources[0], number=5),))
    assert rules.splits_seed(0, 2) == hashed("7/splits/5/2")
    assert rules.sampling(0, 2).seed == hashed("7/rows/5/2")
    assert rules.chunk_seed(0, 2, 3, 4) == hashed("7/chunk/5/2/3/4")
    assert rules.row_order_seed(0, 2, 3, 4) == hashed("7/chunk/5/2/3/4") ^ 1
    assert rules.window_seed(0, "key", False) == hashed("7/window/5/key/False")
    assert rules.batches_seed(2, (1, 8)) == hashed("7/batch/2/1/8")
    endless = replace(rules, settings=rules.settings._replace(endless=True))
    assert endless.batches_seed(2, (1, 8)) == hashed("7/batch/-1/1/8")


def test_only_a_few_long_files_are_a_poor_shuffle():
    def is_poor(*arguments, expansion=1, **options):
        one = source(*arguments, **options)
        return mixes_poorly(one.splits, rules_of(one), expansion)

    assert is_poor(64 * GIB, 4) and is_poor(64 * GIB, 64, max_open=2)
    assert not is_poor(64 * GIB, 1024) and not is_poor(64 * GIB, 4, divisible=True)
    assert not is_poor(64 * MIB) and is_poor(64 * MIB, expansion=10)
