import mmap
import os
import random

import numpy as np

from helpers.processes import ring_bytes
from ringfeed.runtime.blocks import Ledger
from ringfeed.runtime.ring import Arena, Ring


def test_kept_views_are_never_overwritten_in_a_tiny_ring():
    r, arena = random.Random(0), Arena.create(1)
    ring, ledger = Ring(arena, 0, segment_bytes=1 << 14), Ledger(arena)
    kept, segments = [], set()
    for number in range(10_000):
        size = r.choice([1, 64, r.randrange(1, 3000), r.randrange(1, 40_000)])
        block, data = ring.take(size)
        assert data.ctypes.data % 64 == 0
        data[:] = number % 251
        segments.add(block[:2])
        view = np.asarray(ledger.lease(block))[size // 2 : size]
        if r.random() < 0.3:
            kept.append((view, number % 251))
        del view
        if len(kept) > 12:
            view, value = kept.pop(r.randrange(len(kept)))
            assert (view == value).all()
            del view
        for freed in ledger.collect():
            ring.free(freed)
    assert all((view == value).all() for view, value in kept)
    assert sum(length for _, length in segments) < 1 << 20  # of 54 MB that went through
    ledger.close()


def test_giving_back_spares_held_blocks_and_counts_as_the_kernel_does():
    r, arena = random.Random(2), Arena.create(1)
    ring, held, given = Ring(arena, 0, segment_bytes=1 << 18), [], 0

    def resident():
        return os.fstat(arena.files[0]).st_blocks * 512

    for number in range(3000):
        block, data = ring.take(r.choice([r.randrange(1, 3000), r.randrange(1, 60_000)]))
        data[:] = value = number % 250 + 1
        held.append((block, data, value))
        while len(held) > r.randrange(60):
            block, data, value = held.pop(r.randrange(len(held)))
            assert (data == value).all()
            ring.free(block)
        before, asked = resident(), r.randrange(8) * mmap.PAGESIZE
        ring.give_back(asked)
        assert before - resident() <= asked
        given += before - resident()
        assert ring.spare_bytes == resident() - sum(block.size for block, _, _ in held)
    assert given > 10 << 20
    for block, _, _ in held:
        ring.free(block)
    ring.give_back(ring.spare_bytes)
    assert resident() == 0
    arena.close()


def test_the_pages_that_stay_are_those_that_are_taken_next():
    arena = Arena.create(1)
    ring = Ring(arena, 0, segment_bytes=1 << 18)
    blocks = [ring.take(1 << 16) for _ in range(12)]
    for block, data in blocks:
        data[:] = 1
        ring.free(block)
    ring.give_back(5 << 16)
    assert [int(ring.take(1 << 16)[1].mean()) for _ in range(12)] == [1] * 7 + [0] * 5
    arena.close()


def test_gaps_join_up_again():
    arena = Arena.create(1)
    ring = Ring(arena, 0, segment_bytes=1 << 16)
    blocks = [ring.take(1024)[0] for _ in range(64)]
    random.Random(1).shuffle(blocks)
    for block in blocks:
        ring.free(block)
    assert ring.take(1 << 16)[0][0] == blocks[0][0]
    arena.close()


def test_closing_frees_all_but_the_lent_blocks():
    before, arena = ring_bytes(), Arena.create(1)
    ring, ledger = Ring(arena, 0), Ledger(arena)
    leases = []
    for _ in range(8):
        block, data = ring.take((1 << 20) + 64)
        data[:] = 9
        leases.append(ledger.lease(block))
    assert ledger.lend(leases[3])
    ledger.close()
    assert (np.asarray(leases[3]) == 9).all()
    assert 1 << 20 <= ring_bytes() - before < 1.1 * (1 << 20)
