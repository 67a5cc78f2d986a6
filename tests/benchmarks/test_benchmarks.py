import json
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest


def test_the_harness_checks_and_runs_ringfeed(repository, tmp_path):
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
    done = subprocess.run(command, cwd=repository, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| ringfeed |" in done.stdout
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["checked_rows"] == 16_000
    assert len(result["rounds"]["ringfeed"]) == 1


def test_the_check_allows_a_shuffle_but_no_changed_lost_or_repeated_row(tmp_path):
    from benchmarks.harness.trial import TrialError, verify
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
    from benchmarks.harness.checksum import checksum

    def digest(*batches):
        return checksum([{"text": texts} for texts in batches], ordered=True)

    assert digest(["a", "é", ""]) == digest(["a"], ["é", ""])
    assert digest(["a", "é", ""]) != digest(["é", "a", ""])
    assert digest(["a", "é", ""]) != digest(["a", "e", ""])


def test_the_checksum_tells_a_null_from_a_zero():
    from benchmarks.harness.checksum import checksum

    def digest(*batches):
        return checksum(
            [pa.record_batch([pa.array(b, "f4")], ["x"]) for b in batches], ordered=True
        )

    assert digest([1, None, 3]) == digest([1], [None, 3])
    assert digest([1, None, 3]) != digest([1, 0, 3])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.mark.parametrize(
    ("name", "shard_rows"),
    [
        ("messy_csv", 96),
        ("ragged_tfrecord", 100),
        ("ragged_parquet", 250),
        ("docs_zstd", 32),
        ("messy_hashed", 96),
        ("clicks_cache", 1000),
        ("mixed_parquet", 1000),
        ("clicks_s3", 1000),
        ("tokens_bin", 32),
        ("chats_parquet", 25),
    ],
)
def test_a_job_matches_its_oracle(data, tmp_path, monkeypatch, name, shard_rows):
    from benchmarks.harness import trial
    from benchmarks.workloads import WORKLOADS

    workload = replace(WORKLOADS[name], shards=3)  # one for each writer of `mixed_parquet`
    workload.write(data, 0.001)
    files = workload.files(data)
    with trial.offering(workload, files, tmp_path) as (paths, variables):
        for key, value in (trial.OFFLINE | variables).items():
            monkeypatch.setenv(key, value)
        with workload.loader(paths, num_workers=0) as loader:
            assert trial.verify(workload, loader, files) == 3 * shard_rows


def test_a_kept_checksum_does_not_outlive_its_files(tmp_path):
    from benchmarks.harness.trial import verify
    from benchmarks.workloads import WORKLOADS

    workload = WORKLOADS["clicks_parquet"]
    files = workload.files(tmp_path)
    for scale, rows in [(0.00001, 80), (0.00002, 160)]:
        workload.write(tmp_path, scale)
        assert verify(workload, workload.expected(files), files) == rows


def test_the_fifo_gives_each_reader_one_whole_pass(tmp_path):
    from benchmarks.harness.fifo import feeding

    (tmp_path / "a").write_bytes(b"first\n")
    (tmp_path / "b").write_bytes(b"second\n")
    with feeding(tmp_path / "pipe", [tmp_path / "a", tmp_path / "b"]):
        assert {(tmp_path / "pipe").read_bytes() for _ in range(200)} == {b"first\nsecond\n"}


def rounds(**rates):
    figures = {"cpu_seconds_per_million_rows": 2, "whole_epochs": True}
    return {
        name: [
            figures
            | {"rows_per_second": rate}
            | dict.fromkeys(["peak_bytes", "peak_bytes_without_files"], None if n else 5e8)
            for n, rate in enumerate(each)
        ]
        for name, each in rates.items()
    }


def test_pruning_spares_the_best_loader_however_fast_the_others_are():
    from benchmarks.harness.report import Result

    rates = {"ringfeed": [1], "torch_plain": [49], "tf_data": [50], "torch_tuned": [100]}
    result = Result("lines", rounds=rounds(**rates, arrow_inline=[400], polars_stream=[1000]))
    assert result.outclassed() == ["torch_plain", "arrow_inline"]


def test_the_summary_takes_each_workload_from_its_last_run(tmp_path, capsys):
    from benchmarks import summary

    runs = {
        "old": rounds(ringfeed=[1], tf_data=[9e9]),
        "new": rounds(ringfeed=[9e6, 24e6, 30e6], torch_tuned=[2e6], polars_stream=[20e6]),
    }
    for name, figures in runs.items():
        result = {"workload": "lines", "rounds": figures, "failed": {"hf_streaming": "no"}}
        (tmp_path / name).write_text(json.dumps({"setting": {"Run": name}, "results": [result]}))
    summary.main([*(str(tmp_path / name) for name in runs), "--chart", str(tmp_path / "c.svg")])
    output = capsys.readouterr().out
    assert "| `lines` | 24M | Tuned DataLoader 2M | 12.00x | Polars 20M | 1.20x |" in output
    assert "| `lines` | ringfeed | 24M | 2 | 500 | 500 |" in output
    assert "**failed**: hf_streaming" in output and "Run: old" not in output
    assert {"lines", "12.0x", "1.20x"} <= set(
        ElementTree.parse(tmp_path / "c.svg").getroot().itertext()
    )
