import re
import sys
from importlib import import_module

import pytest

import ringfeed


@pytest.fixture
def against():
    return import_module("benchmarks.against")


@pytest.fixture
def other(tmp_path):
    """Another interpreter, which notes each of its starts."""
    path = tmp_path / "python"
    path.write_text(f'#!/bin/sh\necho start >> "$0.log"\nexec "{sys.executable}" "$@"\n')
    path.chmod(0o755)
    return str(path)


def test_it_times_and_checks_both_interpreters(against, other, tmp_path, monkeypatch, capsys):
    """Each process imports torch, so a side gets one turn, and one description serves both."""
    description = against.describe(other)
    assert f"ringfeed {ringfeed.__version__} in {ringfeed.__path__[0]}, torch " in description
    monkeypatch.setattr(against, "describe", lambda _: description)
    monkeypatch.setattr(against, "ABBA", (against.THIS, against.OTHER))
    options = ["clicks_csv", "--scale=0.001", "--seconds=0.01", f"--data={tmp_path}"]
    assert against.main([other, *options]) == 0
    output = capsys.readouterr().out
    assert re.search(r"^\| `clicks_csv` \| .* \| \d+\.\d\dx \|$", output, re.MULTILINE)
    assert "the same ringfeed" in output
    assert len((tmp_path / "python.log").read_text().split()) == 2  # its version, and its turn


@pytest.fixture
def run_with(against, other, tmp_path, monkeypatch):
    """Run the command with a stand-in for its trials."""

    def run(trial):
        monkeypatch.setattr(against, "describe", str)
        monkeypatch.setattr(against.Workload, "write", lambda *_: None)
        monkeypatch.setattr(against.trial, "run", trial)
        return against.main([other, "lines", "--repeats=2", f"--data={tmp_path}"])

    return run


def test_turns_go_in_abba_order_and_each_side_is_checked(run_with, other, capsys):
    turns = []

    def trial(*_, python, check, **__):
        side = "b" if python == other else "a"
        turns.append(side.upper() if check else side)
        return {"rows": 8, "epoch_rows": 8, "rows_per_second": {"a": 300, "b": 200}[side]}

    assert run_with(trial) == 0
    assert "".join(turns) == "ABbaabba"
    assert "| `lines` | 300 | 300 to 300 | 200 | 200 to 200 | 1.50x |" in capsys.readouterr().out


def test_a_side_that_loses_rows_fails_and_gets_no_ratio(run_with, other, capsys):
    def trial(*_, python, **__):
        return {"rows": 8, "epoch_rows": 7 if python == other else 8, "rows_per_second": 1}

    assert run_with(trial) == 1
    output = capsys.readouterr().out
    assert f"**FAILED** `lines` under {other}" in output and "| `lines` |" not in output
