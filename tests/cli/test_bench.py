import json
import os
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from helpers.processes import children
from helpers.writers import write_parquet
from ringfeed import Loader, read
from ringfeed.cli import main
from ringfeed.cli.bench import _conclude, _worker_counts
from ringfeed.report.stats import Verdict


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_parquet(tmp_path_factory.mktemp("bench"), [300, 200])


def bench(*arguments):
    return main(["bench", "--seconds", "0.05", *map(str, arguments)])


def test_json_and_the_plot_have_each_number_of_workers(folder, tmp_path, capsys):
    before, plot = children(), tmp_path / "sweep.svg"
    options = "-w", "1,0", "-b", 50, "-c", "id,x", "--shuffle", "--tensors"
    assert bench(folder, *options, "--json", "--plot", plot) == 0
    report = json.loads(capsys.readouterr().out)
    assert [trial["num_workers"] for trial in report["trials"]] == [0, 1]
    for trial in report["trials"]:
        assert trial["rows"] == 50 * trial["batches"] > 50
        timed = trial["seconds"] - trial["startup_seconds"]
        assert trial["rows_per_second"] == pytest.approx((trial["rows"] - 50) / timed)
    assert report["verdict"].startswith(f"num_workers={report['num_workers']} gives")
    assert ElementTree.parse(plot).getroot().tag.endswith("svg")
    assert children() == before


def test_the_table_has_a_line_for_each_trial_even_under_a_launcher(folder, capsys, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert bench(folder, "--workers", "0") == 0
    header, line, _, verdict, *_ = capsys.readouterr().out.splitlines()
    assert header.split()[:2] == ["workers", "rows/s"]
    assert verdict.startswith(f"num_workers=0 gives {line.split()[1]} rows/s")


@pytest.mark.parametrize(("default", "counts"), [(0, [0]), (2, [0, 1, 2]), (7, [0, 1, 2, 4, 7])])
def test_the_sweep_ends_at_the_loaders_default(monkeypatch, default, counts):
    monkeypatch.setattr("ringfeed.cli.bench.default_workers", lambda: default)
    assert _worker_counts() == counts


def test_more_workers_must_be_clearly_faster_and_are_not_advised_once_tried(folder):
    verdict = Verdict("read", "read is the limit", "Try num_workers=8.")
    blank = replace(Loader(read(folder), 1).stats(), _verdict=verdict)
    rates = {0: 500, 2: 1000, 4: 1020}
    trials = [replace(blank, num_workers=n, rows_per_second=rate) for n, rate in rates.items()]
    start = "num_workers=2 gives 1,000 rows/s; read is the limit."
    assert _conclude(trials) == (trials[1], f"{start} Up to 4 workers did no better.")
    assert _conclude(trials[:2]) == (trials[1], f"{start} Try num_workers=8.")


def test_what_cannot_be_timed_is_refused(folder, tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe.txt")
    (tmp_path / "empty.csv").write_text("a,b\n")
    refusals = {
        "A pipe can be read only once": [tmp_path / "pipe.txt"],
        "no rows": [tmp_path / "empty.csv"],
        "must end in one of .png": [folder, "--plot", tmp_path / "sweep.doc"],
        "there is no folder": [folder, "--plot", tmp_path / "absent" / "sweep.png"],
    }
    for message, arguments in refusals.items():
        assert bench(*arguments) == 2
        out, err = capsys.readouterr()
        assert message in err and not out


@pytest.mark.parametrize("option", ["--workers=1,,2", "--workers=-1", "--seconds=nan", "-b0"])
def test_a_bad_number_is_a_usage_error(folder, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        bench(folder, option)
    assert "expected a" in capsys.readouterr().err
