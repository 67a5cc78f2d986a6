"""Encoding and decoding states. tests/golden holds the states that releases wrote."""

import json
import random
from dataclasses import replace

import pytest

from helpers.orders import draw_job, job_of
from ringfeed.order import format1
from ringfeed.order.cursors import UNIT, Cursor, OpenWindow, Position, Span, SplitCursor
from ringfeed.order.shares import Shares
from ringfeed.order.state import (
    Progress,
    RankProgress,
    check_facts,
    decode,
    encode,
    is_same_window,
    saved_rules,
)
from ringfeed.runtime.ranks import RankInfo

SHARES = Shares(job_of([], eager_alone=True), RankInfo(0, 1))


def draw_state(r):
    def numbers(count):
        return [r.randrange(1 << 40) for _ in range(count)]

    def some(make):
        return tuple(make() for _ in range(r.randrange(3)))

    def split():
        portion, times = r.choice([(0, UNIT), numbers(2)]), r.choice([(0, 0), numbers(2)])
        return SplitCursor(*numbers(2), *portion, *times, tuple(numbers(r.randrange(2))))

    def cursor():
        spans = some(lambda: Span(*numbers(2)))
        return Cursor(*numbers(1), some(split), spans, r.random() < 0.5, *numbers(1))

    def position():
        windows = some(lambda: OpenWindow(cursor(), *numbers(3), "digest", *numbers(2)))
        return Position(windows, some(cursor), *numbers(1), r.random() < 0.5)

    limit, drawn = r.choice([None, 5]), tuple(numbers(r.randrange(3)))
    progress = Progress(*numbers(3), some(position) or None, 7, limit, r.random() < 0.5, drawn)
    return RankProgress(*numbers(2), progress)


def test_any_progress_and_rules_come_back_through_json():
    r = random.Random(0)
    for _ in range(200):
        saved, rules = draw_state(r), replace(draw_job(r).rules, window_splits=r.randrange(99))
        state = encode(saved, {"steps": ("a",)}, rules)
        assert json.loads(json.dumps(state)) == state
        assert decode(state, SHARES) == saved
        assert saved_rules(state, rules.settings) == rules


def test_a_rule_that_a_state_lacks_takes_its_default():
    rules = job_of([], dithers=True).rules
    state = encode(RankProgress(0, 1, Progress()), {}, rules)
    del state["rules"]["sources"][0]["dithers"]
    assert saved_rules(state, rules.settings) == job_of([]).rules


def test_what_is_no_state_or_is_damaged_says_so():
    state = encode(RankProgress(0, 1, Progress()), {}, SHARES.sources.rules)
    for bad, message in [
        ("text", "not a state"),
        ({}, "not a state"),
        (state | {"version": 3}, "Upgrade"),
        ({"version": 2}, "damaged"),
        (state | {"sources": [{"windows": [[]]}]}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            decode(bad, SHARES)


def test_another_fingerprint_is_refused_with_what_differs():
    facts = {"seed": 1, "weights": [1, 3], "given weights": [0.25, 0.75]}
    check_facts({"fingerprint": facts | {"given weights": [1, 3]}}, facts)
    with pytest.raises(ValueError, match=r"loader: seed is 1 now, but 2 in the state\. "):
        check_facts({"fingerprint": facts | {"seed": 2}}, facts)
    with pytest.raises(ValueError, match=r"is \[0.25, 0.75\] now, but \[0.5, 0.5\] in"):
        check_facts({"fingerprint": {"seed": 1, "weights": [2, 2]}}, facts)


def test_a_rebuilt_window_must_match_its_digest_and_have_the_saved_rows():
    after = Cursor(0, (), ())
    rebuilt = OpenWindow(after, 2, 0, 9, "abc")
    assert is_same_window(rebuilt._replace(start=3, stop=5), rebuilt, after)
    assert not is_same_window(rebuilt._replace(stop=10), rebuilt, after)
    assert not is_same_window(rebuilt._replace(digest="abd"), rebuilt, after)


@pytest.mark.parametrize("resized", [False, True])
def test_format_1_knows_a_window_by_its_rows_and_the_cursor_after_it(resized):
    position = {"windows": [[[0, [], [[0, 9]]], 2, 3, 8]], "cursors": [[0, [[0, 2]], []]]}
    state = encode(RankProgress(0, 1, Progress(resized=resized)), {}, SHARES.sources.rules)
    state |= {"version": 1, "sources": [position | {"next_pass": 0, "padding": False}]}
    assert saved_rules(state, SHARES.sources.rules.settings) is None
    (((saved,), (after,), _, _),) = decode(state, SHARES).progress.positions
    assert saved.cursor.eager and after == Cursor(0, (SplitCursor(0, 2),), (), eager=True)
    assert format1.describes_window(saved.digest, 8, after)
    assert format1.describes_window(saved.digest, 9, after) == resized
    assert format1.describes_window(saved.digest, 8, after._replace(begun=())) == resized
