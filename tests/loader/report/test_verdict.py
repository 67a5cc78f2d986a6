import random
import re

import pytest

from ringfeed.report.stats import Period, Setup, judge


def period(workers=4, waited=40.0, read=0.0, map=0.0, collate=0.0, transform=0.0, **changes):
    """100 seconds in which, by default, all work is on a core and all waits are for it."""
    stages = {"read": read, "map": map, "collate": collate, "transform": transform}
    usual = {"batches": 1000, "seconds": 100.0, "blocked": waited, "on_core": sum(stages.values())}
    return Period(workers=workers, waited=waited, stage_seconds=stages, **usual | changes)


ROOMY = Setup(cores=32)
PIPED = Setup(cores=32, piped=True, sequential=True)
CASES = {
    "few batches": (period(read=400, batches=5), ROOMY, None, "10 batches"),
    "little time": (period(waited=0.1, read=0.4, seconds=0.2), ROOMY, None, "0.5 s"),
    "fed": (period(waited=1, read=390), ROOMY, "training", "keeps up"),
    # 400 s of work in the loop's own 60 s takes 6.7 workers, and a fifth more is 8.
    "spare cores": (period(transform=390, read=9), ROOMY, "transform", "num_workers=8."),
    "few spare cores": (period(transform=390), Setup(cores=7), "transform", "num_workers=6."),
    "no spare cores": (period(map=390), Setup(cores=4), "map", "4 cores are in use"),
    "more workers than cores": (
        period(workers=8, read=790, on_core=195, queued=590),
        Setup(cores=2),
        "read",
        "more workers won't help",
    ),
    "cores taken by others": (
        period(transform=390, on_core=150, queued=240),
        ROOMY,
        "transform",
        "waiting for a core",
    ),
    "a store, past the cores": (
        period(read=399, on_core=20),
        Setup(cores=4, remote=True),
        "read",
        "for the store, which needs no core. Try num_workers=8.",
    ),
    "a store, but decoding is the cost": (
        period(read=399),
        Setup(cores=4, remote=True),
        "read",
        "cores are in use",
    ),
    "a slow disk": (period(read=399, on_core=20), ROOMY, "read", "wait for storage"),
    "a function that waits": (period(map=399, on_core=9), ROOMY, "map", "inside your function"),
    "in-process": (period(workers=0, read=39, blocked=0), ROOMY, "read", "num_workers=1."),
    "a slow writer, though the transform takes more in all": (
        period(read=100, transform=150, on_core=155),
        PIPED,
        "read",
        "writer is slow",
    ),
    "a pipe that one worker can't unpack": (period(read=130), PIPED, "read", "all of a pipe"),
    "a pipe that keeps up": (period(read=5, transform=390), PIPED, "transform", "num_workers="),
    "one gzip file": (
        period(read=110, transform=120),
        Setup(cores=32, sequential=True),
        "read",
        "more and smaller",
    ),
    "stragglers": (period(transform=120), ROOMY, "transform", "in_order=False"),
    "short epochs": (
        period(read=120, first_waits=35),
        Setup(cores=32, shuffle=True),
        "read",
        "steps_per_epoch, which reads on across epochs, or a smaller shuffle_buffer_bytes",
    ),
    "tiny batches": (period(collate=9, blocked=1), ROOMY, "delivery", "39,000 µs"),
    "tiny batches in-process": (period(workers=0, read=3), ROOMY, "delivery", "batch_size"),
    "busy workers before dear delivery": (period(read=390, blocked=15), ROOMY, "read", "Try"),
    "a loop that loses its core": (
        period(transform=60, on_core=30, queued=30, blocked=10),
        ROOMY,
        "transform",
        "waiting for a core",
    ),
    "a slow rank": (period(read=20, for_ranks=35), ROOMY, "ranks", "other ranks"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_situation_gets_its_limit_and_advice(case):
    measured, setup, limit, advice = CASES[case]
    verdict = judge(measured, setup)
    assert verdict.limit == limit
    assert advice in verdict.advice


def test_advised_workers_are_more_than_now_and_fit_the_cores_if_they_need_them():
    rng, advised = random.Random(0), 0
    for _ in range(3000):
        workers, waited = rng.choice([0, 1, 2, 7, 40]), rng.choice([0, 100, rng.uniform(0, 100)])
        stages = [rng.choice([0, rng.uniform(0, 100 * max(workers, 1))]) for _ in range(4)]
        shares = {name: rng.random() * waited for name in ("blocked", "for_ranks", "first_waits")}
        shares |= {name: rng.random() * sum(stages) / 2 for name in ("on_core", "queued")}
        setup = Setup(rng.choice([1, 2, 8, 64]), *(rng.random() < 0.3 for _ in range(6)))
        advice = judge(period(workers, waited, *stages, **shares), setup).advice
        if found := re.search(r"num_workers=(\d+)", advice):
            advised += 1
            assert int(found[1]) > workers
            assert int(found[1]) <= setup.cores or "needs no core" in advice
    assert advised > 100
