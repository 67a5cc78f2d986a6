"""No resume loses or repeats a row, whatever the data, the settings, and what the resume changes.

The oracle is the numbers that the test wrote into the rows. To run other cases, name their seeds:

    RINGFEED_SEEDS=0:2000 pytest -n 2 tests/loader/promises/test_exactly_once.py
"""

import os
import shutil
from collections import Counter
from contextlib import closing
from itertools import chain
from pprint import pprint

import pytest

from helpers.numbered_files import PACKED_LENGTH
from helpers.resume_cases import Leg, draw_case
from helpers.resume_runs import Run

SEEDS = range(*map(int, os.environ.get("RINGFEED_SEEDS", "0:24").split(":")))
NEXT_STEPS = 4  # that are compared in the epoch after the resumed one
SPARE_PASSES = 10  # that an endless stream gets to make up for ranks that were behind


@pytest.mark.filterwarnings("ignore:Worker", "ignore:.*[Ss]huffl")
@pytest.mark.parametrize("seed", SEEDS)
def test_every_row_comes_once(tmp_path, seed):
    case = draw_case(seed)
    pprint(case, compact=True, width=100)  # shown if it fails
    run, ranks = Run(case, tmp_path), case.legs[0].ranks
    next_steps = NEXT_STEPS if case.keeps_ranks or case.is_endless else None
    legs, following = run_with_stops(run, next_steps)
    if case.is_endless:
        check_whole_passes(run, [*legs, following])
    else:
        check_epoch(case, legs)
    if case.keeps_ranks:
        epoch, unbroken_following = run.leg(Leg(ranks, None), [], [None, next_steps])
        if not case.is_endless:
            check_epoch(case, [epoch])
        assert by_rank(legs) == by_rank([epoch])
        assert by_rank([following]) == by_rank([unbroken_following])
    elif not case.is_endless:
        check_epoch(case, [following])
    shutil.rmtree(tmp_path)


def run_with_stops(run, next_steps):
    """The ranks' parts in each leg of the epoch, and their parts of the next epoch."""
    *stopped, last = run.case.legs
    legs, before = [], []
    for leg in stopped:
        (before,) = run.leg(leg, before, [leg.steps])
        legs.append(before)
        if all(part.ended for part in before):
            return legs, run.leg(last, before, [next_steps])[0]
    rest, following = run.leg(last, before, [None, next_steps])
    return [*legs, rest], following


def by_rank(legs):
    """Each rank's batches, through all the legs."""
    return [[b for part in parts for b in part.batches] for parts in zip(*legs, strict=True)]


def rows_in(legs):
    return [row for part in chain(*legs) for batch in part.batches for row in batch]


def check_epoch(case, legs):
    (expected,), rows = case.expected(), rows_in(legs)
    uneven, drop_last = case.options["uneven"], case.options["drop_last"]
    padded = sum(part.padded for part in chain(*legs))
    dropped = sum(part.dropped for part in chain(*legs))
    assert uneven == "pad" or not padded
    assert uneven == "drop" or drop_last or not dropped
    if uneven != "allow":
        assert all(len({len(part.batches) for part in parts}) == 1 for parts in legs)

    distinct = set(rows)
    numbers = Counter(chain(*distinct))
    assert not numbers.keys() - expected, "These were never written."
    assert max(numbers.values(), default=1) == 1, "A number was packed into two rows."
    repeated, missing = len(rows) - len(distinct), len(expected) - len(numbers)
    assert repeated <= padded
    assert missing <= dropped * (PACKED_LENGTH if case.step == "pack" else 1)
    if len(legs) == 1 and case.step != "pack":  # a stopped loader has counted what it prefetched
        assert len(rows) == len(expected) + padded - dropped


def check_whole_passes(run, legs):
    """One rank takes over. Each source must then come to a point where all rows came as often."""
    expected, so_far = run.case.expected(), rows_in(legs)
    tallies, written = [Tally(numbers, so_far) for numbers in expected], set().union(*expected)
    assert written.issuperset(chain(*so_far))
    with closing(run.batches_on_one_rank(legs[-1])) as batches:
        while not all(tally.was_even for tally in tallies):
            batch = next(batches)
            assert written.issuperset(chain(*batch))
            # A mix shuffles a batch, so the end of a pass is no place within it.
            for rows in [batch] if len(tallies) > 1 else ([row] for row in batch):
                for tally in tallies:
                    tally.add(rows)


class Tally:
    """How often each of a source's numbers has come."""

    def __init__(self, numbers, rows):
        self.counts = dict.fromkeys(numbers, 0)
        self.total, self.was_even = 0, False
        self._count(self._own(rows))
        self.begun = max(self.counts.values())

    def add(self, rows):
        """Rows that come in any order. See if a pass that no rank had begun can end among them."""
        own = self._own(rows)
        passes = (self.total + len(own)) // len(self.counts)
        ends_one = not self.was_even and passes > max(self.begun, self.total // len(self.counts))
        most_before = max(self.counts.values()) if ends_one else None
        self._count(own)
        if ends_one:
            self.was_even = most_before <= passes <= min(self.counts.values())
            often = Counter(self.counts.values())
            assert self.was_even or passes < self.begun + SPARE_PASSES, f"Rows by count: {often}"

    def _own(self, rows):
        return [number for number in chain(*rows) if number in self.counts]

    def _count(self, numbers):
        self.total += len(numbers)
        for number in numbers:
            self.counts[number] += 1
