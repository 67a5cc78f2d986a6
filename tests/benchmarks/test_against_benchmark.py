import re
import sys
from contextlib import nullcontext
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
    description = against.describe(other)
    assert f"ringfeed {ringfeed.__version__} in {ringfeed.__path__[0]}, torch " in description
    monkeypatch.setattr(against, "describe", lambda _: description)
    options = ["clicks_csv", "--scale=0.001", "--seconds=0.01", "--repeats=1", f"--data={tmp_path}"]
    assert against.main([other, *options]) == 0
    output = capsys.readouterr().out
    assert re.search(r"^\| `clicks_csv` \| .* \| \d+\.\d\dx \|$", output, re.MULTILINE)
    assert "the same ringfeed" in output
    assert len((tmp_path / "python.log").read_text().split()) == 2  # its version, and its turns


def test_turns_go_in_abba_order_and_are_compared_by_round(against, other, monkeypatch, capsys):
    turns = []

    def started(python, *_):
        def take_turn():
            turns.append("b" if python == other else "a")
            drift = 1 + (len(turns) - 1) // 4
            return {"a": 300, "b": 200}[turns[-1]] * drift

        return nullcontext(take_turn)

    monkeypatch.setattr(against, "describe", str)
    monkeypatch.setattr(against.Workload, "write", lambda *_: None)
    monkeypatch.setattr(against, "started", started)
    assert against.main([other, "lines", "--repeats=3", "--seconds=1e-9"]) == 0
    assert "".join(turns) == "abba" * 3
    assert "| `lines` | 600 | 400 | 3 | 1.50 to 1.50 | 1.50x |" in capsys.readouterr().out


def test_a_side_that_loses_rows_ends_its_turns(against, monkeypatch):
    monkeypatch.setattr(against.Workload, "loader", lambda *_: nullcontext([[1] * 7]))
    monkeypatch.setattr(against.trial, "verify", lambda *_: 8)
    monkeypatch.setattr(sys, "stdin", ["\n"])
    with pytest.raises(SystemExit, match="7 rows, not 8"):
        against.serve_turns("lines", [], [])


def test_a_side_that_fails_gets_no_ratio(against, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(against, "describe", str)
    monkeypatch.setattr(sys, "executable", "/bin/false")
    assert against.main(["false", "lines", "--scale=0.001", f"--data={tmp_path}"]) == 1
    output = capsys.readouterr().out
    assert "**FAILED** `lines` under /bin/false" in output and "| `lines` |" not in output
