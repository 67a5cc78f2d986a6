"""A job that restarts under a later release goes on with the FIFO that was next."""

import json

import pytest

import ringfeed
from golden.inputs import HERE
from golden.pipes import read_pass, stored

INDEX = ".train-pipe_mode-state"


@pytest.fixture(params=sorted(HERE.glob("pipe_v*.json")), ids=lambda path: path.stem)
def then(request, tmp_path, monkeypatch):
    """The files of a process of local rank 0, which has ended."""
    fixture = json.loads(request.param.read_text())
    (tmp_path / "state").mkdir()
    for name, text in fixture["files"].items():
        (tmp_path / "state" / name).write_text(text)
    monkeypatch.setenv("LOCAL_RANK", "0")
    return fixture


def test_a_restart_reads_the_next_fifo_and_stores_the_index_as_before(then, tmp_path):
    for index in (then["next"], then["next"] + 1):
        assert read_pass(tmp_path, index) == [f"pass {index}"]
        assert stored(tmp_path)[INDEX] == str(index + 1)


def test_the_channel_still_belongs_to_its_local_rank(then, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(ringfeed.ReadError, match="local rank 0"):
        read_pass(tmp_path, then["next"])
    assert stored(tmp_path)[INDEX] == then["files"][INDEX]
