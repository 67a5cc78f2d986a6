import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def test_the_harness_checks_and_runs_ringfeed(tmp_path):
    options = [
        "clicks_parquet",
        "--scale",
        "0.002",
        "--rounds",
        "1",
        "--seconds",
        "0.05",
        "--peers",
    ]
    places = ["--data", tmp_path, "--json", tmp_path / "out.json"]
    command = [sys.executable, "-m", "benchmarks", *options, *places]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| ringfeed |" in done.stdout
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["checked_rows"] == 16_000
    assert len(result["rounds"]["ringfeed"]) == 1


def test_the_check_allows_a_shuffle_but_no_changed_lost_or_repeated_row(tmp_path):
    from benchmarks.trial import TrialError, verify
    from benchmarks.workloads import WORKLOADS

    workload = WORKLOADS["clicks_parquet"]
    workload.write(tmp_path, 0.0001)
    files = workload.files(tmp_path)
    chunks = list(workload.expected(files))
    order = np.random.default_rng(0).permutation(800)

    def rows(picks):
        return {name: np.concatenate([c[name] for c in chunks])[picks] for name in chunks[0]}

    assert verify(workload, [rows(order[:33]), rows(order[33:])], files) == 800

    changed, swapped, widened = rows(order), rows(order), rows(order)
    changed["sparse"][417, 25] ^= 1
    swapped["dense"][[0, 1]] = swapped["dense"][[1, 0]]
    widened["label"] = widened["label"].astype(np.uint64)
    repeated = rows(np.append(order[1:], order[1]))
    for wrong in (changed, swapped, widened, repeated, rows(order[1:])):
        with pytest.raises(TrialError, match="Checksum mismatch"):
            verify(workload, [wrong], files)


def test_an_ordered_checksum_sees_order_and_text_but_not_batch_ends():
    from benchmarks.checksum import checksum

    def digest(*batches):
        return checksum([{"text": texts} for texts in batches], ordered=True)

    assert digest(["a", "é", ""]) == digest(["a"], ["é", ""])
    assert digest(["a", "é", ""]) != digest(["é", "a", ""])
    assert digest(["a", "é", ""]) != digest(["a", "e", ""])
