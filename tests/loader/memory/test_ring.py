import random

import numpy as np

from helpers.processes import ring_bytes
from ringfeed.memory.leases import Ledger
from ringfeed.memory.ring import Arena, Ring


def test_kept_views_are_never_overwritten_in_a_tiny_ring():
    r, arena = random.Random(0), Arena()
    ring, ledger = Ring(arena, 2, segment_bytes=1 << 14), Ledger(arena)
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


def test_gaps_join_up_again():
    arena = Arena()
    ring = Ring(arena, 2, segment_bytes=1 << 16)
    blocks = [ring.take(1024)[0] for _ in range(64)]
    random.Random(1).shuffle(blocks)
    for block in blocks:
        ring.free(block)
    assert ring.take(1 << 16)[0][0] == blocks[0][0]
    arena.close()


def test_closing_frees_all_but_the_lent_blocks():
    before, arena = ring_bytes(), Arena()
    ring, ledger = Ring(arena, 2), Ledger(arena)
    leases = []
    for _ in range(8):
        block, data = ring.take((1 << 20) + 64)
        data[:] = 9
        leases.append(ledger.lease(block))
    assert ledger.lend(leases[3])
    ledger.close()
    assert (np.asarray(leases[3]) == 9).all()
    assert 1 << 20 <= ring_bytes() - before < 1.1 * (1 << 20)
