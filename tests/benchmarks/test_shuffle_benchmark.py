from importlib import import_module

import numpy as np
import pytest


@pytest.fixture
def shuffle():
    return import_module("benchmarks.shuffle")


def test_file_order_and_a_uniform_shuffle_get_their_known_figures(shuffle):
    rows = 1000 * 256
    assert shuffle.quality_of(np.arange(rows), 1) == (1, pytest.approx(1))
    classes, correlation = shuffle.quality_of(np.random.default_rng(0).permutation(rows), 4)
    assert classes == pytest.approx(1000 * (1 - 0.999**256), abs=2) and abs(correlation) < 0.01


def test_it_prints_a_row_for_each_layout(shuffle, no_workers, monkeypatch, capsys):
    smaller = [layout._replace(files=min(layout.files, 8)) for layout in shuffle.LAYOUTS]
    monkeypatch.setattr(shuffle, "LAYOUTS", smaller)
    shuffle.main(["--mebibytes=1"])
    output = capsys.readouterr().out
    assert all(f"| {layout.name} | " in output for layout in shuffle.LAYOUTS)
