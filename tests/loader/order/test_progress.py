"""The progress after any batch, and where a tracker begins the next pass."""

import random
from dataclasses import replace

import numpy as np
import pytest

from ringfeed.order.batching import Cuts
from ringfeed.order.cursors import FINISHED, Cursor, OpenWindow, Position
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
)
from ringfeed.runtime.ranks import RankInfo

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
