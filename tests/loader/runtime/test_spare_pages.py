"""Real workers, told just what to fill. A block is a MiB, and the kernel counts the pages."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from helpers.processes import ring_bytes, wait_until
from helpers.ring_tasks import Fill
from helpers.writers import write_lines
from ringfeed import read
from ringfeed.job import Job
from ringfeed.records.records import plan_of
from ringfeed.runtime.ring import Account, ask_back_excess
from ringfeed.workers.pool import Assignment
from ringfeed.workers.processes import open_pool

MIB = 1 << 20
SLACK = 128 + 4  # MiB: the pool's allowance, and an excess too small to ask back


class Rig:
    def __init__(self, pool):
        self.pool, self._before, self.fresh = pool, ring_bytes(), 0

    def fill(self, worker, *task, **options):
        """Views of the blocks, which are freed with them."""
        views = []

        def done(result, _):
            blocks, fresh = result
            views.extend(np.asarray(self.pool.ledger.lease(block)) for block in blocks)
            self.fresh += fresh // MIB

        self.pool.submit(worker, Assignment(Fill(*task, **options), done, self.pool.reports))
        while self.pool.has_tasks:
            self.pool.poll(1)
        return views

    def resident(self):
        return (ring_bytes() - self._before) // MIB

    def settled(self):
        """A worker answers only after all that it was told before."""
        for worker in range(self.pool.size):
            self.fill(worker, 0)
        return self.resident()


@pytest.fixture
def rig_of(tmp_path):
    job = Job.in_file_order(*plan_of(read(write_lines(tmp_path, [1]))).ready)
    with ExitStack() as pools:
        yield lambda **changes: Rig(
            pools.enter_context(closing(open_pool(replace(job, **changes), 3)))
        )


@pytest.mark.parametrize("ring", ["chunks", "batches"])
def test_rings_do_not_each_keep_a_peak_that_moves_between_them(rig_of, ring):
    rig = rig_of()
    for worker in [0, 1, 2, 0]:
        rig.fill(worker, 120, ring=ring)
        assert 120 <= rig.settled() <= 120 + SLACK


def test_a_worker_that_gets_no_more_tasks_gives_its_pages_back(rig_of):
    rig = rig_of()
    rig.fill(0, 160)
    rig.fill(1, 160)
    wait_until(lambda: rig.resident() <= 160 + SLACK)


def test_a_window_that_is_freed_and_filled_again_keeps_its_pages(rig_of):
    rig = rig_of()
    for _ in range(3):
        window = [rig.fill(worker, 70) for worker in range(3)]
        del window
        assert rig.settled() == 210
    assert rig.fresh == 210


def test_a_load_that_swings_a_little_keeps_its_pages(rig_of):
    rig = rig_of()
    for loads in [(80, 20, 20), (20, 60, 40), (40, 20, 60)] * 2:
        window = [rig.fill(worker, blocks) for worker, blocks in enumerate(loads)]
        del window
    assert rig.fresh == 80 + 60 + 60


def test_kept_views_outlast_the_pages_around_them(rig_of):
    rig, kept = rig_of(), {}
    for worker in range(3):
        kept[worker + 1] = rig.fill(worker, 120, value=worker + 1)[5::20]
    assert rig.settled() <= 120 + 12 + SLACK
    assert all((view == value).all() for value, views in kept.items() for view in views)


def test_a_ring_that_may_be_pinned_keeps_every_page(rig_of):
    rig = rig_of(pins_batches=True)
    for worker in range(3):
        rig.fill(worker, 80, ring="batches")
        rig.fill(worker, 100, ring="chunks")
    assert rig.settled() <= 3 * 80 + 100 + SLACK  # the chunks' rings still give theirs back
    rig.fresh = 0
    for worker in range(3):
        rig.fill(worker, 80, ring="batches")
    assert rig.fresh == 0


def test_an_account_allows_for_what_a_result_could_not_know():
    account = Account()
    account.add(5)
    account.note_task()
    account.add(70)
    account.note_task()
    account.ask_back(30)
    account.note_result(surplus=2)
    assert account.surplus == 2 + 70 - 30
    account.note_result(surplus=60)
    assert (account.surplus, account.owed) == (60 - 30, 30)


def test_the_largest_surpluses_pay_and_none_more_than_it_has():
    accounts = [Account() for _ in range(6)]
    for account, surplus in zip(accounts, [20, -10, 50, 30, 0, 0], strict=True):
        account.add(surplus * MIB)
    ask_back_excess(accounts, room=25 * MIB)
    assert [account.owed // MIB for account in accounts] == [0, 0, 50, 15, 0, 0]
