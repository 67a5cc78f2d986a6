"""Launching a real framework on two gloo ranks, and checking what its scenarios found.

Each script in jobs/ is launched once, and runs all its scenarios. A scenario gives, for each rank,
the row ids of the batches that reached the model.
"""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from helpers.launch import run_ranks
from helpers.writers import flat, write_parquet

ROWS, STEPS = 200, 5
KINDS = ["plain", "counted", "endless", "alone"]

_JOBS = Path(__file__).parent / "jobs"


def launch(folders, script, *packages):
    for package in packages:
        if find_spec(package) is None:  # importing it here too would double the cost
            pytest.skip(f"{package} is not installed")
    folder = folders.mktemp(packages[0])
    write_parquet(folder / "data", [120, 7, 73], group=30)
    run_ranks(folder, _JOBS / script)
    ranks = [json.loads((folder / f"found{rank}.json").read_text()) for rank in range(2)]
    return {name: [rank.get(name) for rank in ranks] for name in ranks[0]}


def audit(found, name, kind):
    """Three epochs of each rank: whole, equal in steps, each in a new order, and a plain loop's."""
    first, second = found[name]
    assert [len(epoch) for epoch in first] == [len(epoch) for epoch in second]
    assert len({tuple(flat(epoch)) for epoch in first}) == 3
    if kind == "endless":
        assert [len(epoch) for epoch in first] == [STEPS] * 3
        assert set(flat(flat(first + second))) == set(range(ROWS))
    elif kind == "alone":
        assert all(sorted(flat(epoch)) == list(range(ROWS)) for epoch in first)
    else:
        for ours, theirs in zip(map(flat, first), map(flat, second), strict=True):
            assert sorted([*set(ours), *set(theirs)]) == list(range(ROWS))
            assert len(ours) == len(theirs) == max(len(set(ours)), len(set(theirs)))
    assert found[name] == found[f"loop {kind}"]


def assert_resumed(found, name, kind):
    """What was trained on after a checkpoint is just what the unbroken run had left."""
    for (step, rest), epochs in zip(found[name], found[f"loop {kind}"], strict=True):
        assert rest == flat(epochs)[step:]


def assert_refused_to_share_twice(errors):
    assert all("loses rows" in error and "TrainerMixin" in error for error in errors)
