import gc
import re
import subprocess
import sys
from importlib import import_module

import pytest

from ringfeed.runtime.ring import Arena, Ring

MB = 1_000_000


@pytest.fixture
def memory():
    return import_module("benchmarks.memory")


def is_within(case, output):
    return re.search(rf"^\| `{case}` \| 2 \| 2( \| [\d,]+){{6}} \| within \|$", output, re.M)


def test_it_measures_a_workload_in_a_fresh_process(memory, tmp_path, capsys):
    assert memory.main(["clicks_s3", "--scale=0.0005", f"--data={tmp_path}"]) == 0
    assert is_within("clicks_s3", capsys.readouterr().out)


@pytest.mark.parametrize("case", ["mix_of_100", "expanding_map"])
def test_it_measures_a_strain(memory, case, tmp_path, monkeypatch, capsys):
    def measure_here(command, arguments, variables, title):
        """This process has torch loaded. What other tests left in it is not the case's memory."""
        gc.collect()
        with memory.PeakMemory() as others:
            pass
        outcome = memory._measure(*arguments)
        left = others.peak._asdict()
        return outcome | {key: max(0, outcome[key] - size) for key, size in left.items()}

    monkeypatch.setattr(memory.trial, "in_fresh_process", measure_here)
    monkeypatch.setattr("benchmarks.workloads.strains._SOURCES", 10)
    assert memory.main([case, "--scale=0.0005", f"--data={tmp_path}"]) == 0
    assert is_within(case, capsys.readouterr().out)


def test_a_case_over_its_bound_fails_the_run(memory, monkeypatch, capsys):
    sizes = {"buffer": 100 * MB, "private": 200 * MB, "rings": 307 * MB, "in_use": 250 * MB}
    monkeypatch.setattr(memory, "_run", lambda *_: {"workers": 2, "epochs": 2, **sizes})
    assert memory.main(["lines"]) == 1
    row = "| `lines` | 2 | 2 | 100 | 200 | 307 | 250 | 507 | 500 | **over by 7 MB** |"
    assert row in capsys.readouterr().out


def test_a_peak_has_childrens_memory_and_unmapped_rings_but_not_our_own():
    from benchmarks.harness.peak_memory import PeakMemory

    with PeakMemory() as before:
        pass
    ours, arena = b"1" * (200 * MB), Arena.create(1)
    Ring(arena, 0).take(20 * MB)[1][:] = 1
    arena.forget(0)
    script = f"theirs = b'1' * {60 * MB}; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        with PeakMemory() as watch:
            child.stdout.readline()
        child.communicate(b"\n")
    arena.close()
    assert 60 * MB < watch.peak.private - before.peak.private < 100 * MB < len(ours)
    assert watch.peak.rings - before.peak.rings == pytest.approx(20 * MB, rel=0.1)
