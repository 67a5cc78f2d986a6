"""How far a rank has got after any batch, and the plain data that this is saved as."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from helpers.orders import draw_job, job_of
from ringfeed.order import format1
from ringfeed.order.batching import Cuts
from ringfeed.order.cursors import FINISHED, UNIT, Cursor, OpenWindow, Position, Span, SplitCursor
from ringfeed.order.shares import Shares
from ringfeed.order.state import (
    BatchOrigins,
    EndlessTracker,
    MarkedRows,
    Progress,
    RankProgress,
    Tracker,
    WindowMark,
    WindowPlaces,
    check_complete,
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
        (state | {"version": 99}, "Upgrade"),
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


ALONE = RankInfo(0, 1)


def window(name, start, stop):
    return OpenWindow(Cursor(0, (), ()), name, start, stop)


def rows_in(position):
    return [(one.chunks, row) for one in position.windows for row in range(one.start, one.stop)]


def underway(epoch, rows=4, **others):
    return Progress(epoch, rows // 2, rows, (Position((window(0, rows, 99),), (), 0),), **others)


def run_pass(tracker, batches):
    """Begin a pass, and deliver some batches of two rows. Returns where it began."""
    start, _ = tracker.begin_pass(ALONE)
    tracker.begun(start)
    rows = MarkedRows(0, WindowMark(window(0, 0, 99), FINISHED), None, start.rows, 98)
    origins = BatchOrigins(replace(start, positions=(FINISHED,)), [rows], Cuts(range(0, 50, 2), 50))
    tracker.delivered = origins, 2 * batches
    return start


def loaded(kind, *progresses):
    tracker = kind()
    tracker.load([RankProgress(rank, len(progresses), one) for rank, one in enumerate(progresses)])
    return tracker


def test_the_progress_after_any_batch_holds_just_the_undelivered_rows():
    r = random.Random(0)
    for _ in range(200):
        sources, parts = r.randrange(1, 4), []
        windows = [window(name, r.randrange(3), r.randrange(3, 9)) for name in range(6)]
        owners = [r.randrange(sources) for _ in windows]

        def position(source, first, windows=windows, owners=owners):
            return Position(tuple(w for w in windows[first:] if owners[w.chunks] == source), (), 0)

        for name, (one, source) in enumerate(zip(windows, owners, strict=True)):
            mark = WindowMark(one, position(source, name + 1))
            parts.append(MarkedRows(source, mark, None, one.start, one.stop))
        rows = rows_in(Position(tuple(windows), (), 0))
        starts = sorted({0, *r.choices(range(len(rows)), k=5)})
        positions = tuple(position(source, 0) for source in range(sources))
        before = Progress(1, 10, 100, positions, drawn=(7,) * sources)
        origins = BatchOrigins(before, parts, Cuts(starts, len(rows)))
        for batches, (start, stop) in enumerate(origins.cuts.bounds(), 1):
            inside = origins.within(start, stop)
            found = [(p.mark.window.chunks, n) for p in inside for n in range(p.start, p.stop)]
            assert found == rows[start:stop]
            after = origins.progress(stop)
            assert (after.batches, after.rows) == (10 + batches, 100 + stop)
            for source, left in enumerate(after.positions):
                assert rows_in(left) == [row for row in rows[stop:] if owners[row[0]] == source]
                assert all(one.rows for one in left.windows)
                assert after.drawn[source] == 7 + sum(owners[n] == source for n, _ in rows[:stop])


def test_places_follow_a_windows_arrangement():
    places = WindowPlaces([(4, 0, 10), (5, 2, 0)], [2, 3], None)
    assert places.of(1, 4).tolist() == [[4, 0, 11], [5, 2, 0], [5, 2, 1]]
    arranged = places._replace(order=np.array([4, 0, 2, 1, 3]))
    assert arranged.of(0, 2).tolist() == [[5, 2, 2], [4, 0, 10]]


def test_each_pass_is_the_next_epoch_unless_one_is_set():
    tracker = Tracker()
    assert [run_pass(tracker, 3) for _ in range(2)] == [Progress(0), Progress(1)]
    assert (tracker.progress.epoch, tracker.progress.rows) == (1, 6)
    assert run_pass(tracker.unbegun(), 1) == tracker.progress
    tracker.set_epoch(1)
    assert run_pass(tracker, 1) == Progress(1)
    tracker.end_pass()
    tracker.end_pass()
    assert tracker.progress == Progress(2)


def test_a_loaded_state_survives_setting_its_own_epoch_only():
    for epoch, expected in [(3, underway(3)), (4, Progress(4))]:
        tracker = loaded(Tracker, underway(3))
        tracker.set_epoch(epoch)
        assert tracker.is_mid_epoch == (epoch == 3)
        assert run_pass(tracker, 1) == expected
        assert run_pass(tracker, 1) == Progress(epoch + 1)


def test_an_endless_stream_keeps_its_position_under_any_epoch():
    tracker = EndlessTracker()
    run_pass(tracker, 2)
    assert run_pass(tracker, 3) == underway(1, 4, epoch_start=2)
    tracker.set_epoch(9)
    assert run_pass(tracker, 1) == underway(9, 10, epoch_start=5)
    tracker = loaded(EndlessTracker, underway(0))
    tracker.set_epoch(9)
    assert run_pass(tracker, 1) == underway(9, epoch_start=2)


def test_a_rank_takes_its_own_state_or_inherits_from_all():
    tracker = loaded(Tracker, underway(3, 4), underway(3, 6), Progress(4))
    assert tracker.resolve(RankInfo(0, 3)) == (underway(3, 4), None)
    done, _ = tracker.resolve(RankInfo(2, 3))
    assert (done.epoch, done.positions) == (3, (FINISHED,))
    furthest, states = tracker.resolve(RankInfo(0, 2))
    assert (furthest, len(states)) == (underway(3, 6), 3)
    tracker.load(states[:1])
    with pytest.raises(ValueError, match="from rank 0 of 3, but this is rank 1 of 3"):
        tracker.resolve(RankInfo(1, 3))


def test_a_list_of_states_must_be_of_every_rank_of_one_moment():
    first, second = (RankProgress(rank, 2, underway(3)) for rank in (0, 1))
    assert check_complete([second, first, second]) == [first, second]
    assert check_complete([first, replace(second, progress=Progress(4))])
    for states, message in [
        ([second], r"lacks the states of ranks \[0\]"),
        ([first, replace(second, world_size=3)], "one run"),
        ([first, second, replace(second, progress=underway(3, 6))], "one run"),
        ([first, replace(second, progress=underway(4))], "different epochs"),
        ([first, replace(second, progress=Progress(5))], "different epochs"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_complete(states)
