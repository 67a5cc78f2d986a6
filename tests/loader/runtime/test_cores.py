"""The default number of workers, on made-up machines."""

import os

import pytest

from ringfeed.runtime import ranks as cores
from ringfeed.workers.processes import default_workers


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(own, launchers=None, ranks=1, cgroups="", files=None):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(own))
        monkeypatch.setattr(cores, "_launchers_cores", lambda: set(launchers or own))
        monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
        monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        for name, text in {"own": cgroups, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return make


@pytest.mark.parametrize(
    ("own", "launchers", "expected"),
    [(16, 16, 2), (8, 64, 8), (32, 64, 8), (4, 128, 4), (4, 4, 1)],
    ids=["one cpuset", "pinned apart", "pinned by socket", "pinned to few", "fewer than ranks"],
)
def test_eight_ranks_divide_the_cores_that_they_share(machine, own, launchers, expected):
    machine(range(own), range(launchers), ranks=8)
    assert cores.rank_cores() == expected


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/a/b\n", {"a/cpu.max": "600000 100000", "a/b/cpu.max": "max 100000"}, 6),
        ("0::/a/b\n", {"a/cpu.max": "600000 100000", "a/b/cpu.max": "400000 100000"}, 4),
        (
            "5:cpuset:/x\n3:cpu,cpuacct:/docker/f00\n",
            {"cpu/cpu.cfs_quota_us": "500000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            5,
        ),
        ("3:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_the_lowest_quota_holds(machine, cgroups, files, expected):
    machine(range(64), cgroups=cgroups, files=files)
    assert cores.rank_cores() == expected


def test_ranks_share_a_quota_and_each_keeps_a_core_for_training(machine):
    machine(range(64), ranks=4, cgroups="0::/\n", files={"cpu.max": "1600000 100000"})
    assert default_workers() == 3


def test_looking_at_the_launchers_cores_leaves_this_process_pinned():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(before)])
    try:
        assert cores._launchers_cores() == os.sched_getaffinity(os.getppid())
        assert os.sched_getaffinity(0) == {min(before)}
    finally:
        os.sched_setaffinity(0, before)
