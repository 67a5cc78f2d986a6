"""`ringfeed run`, with `python` as the oracle."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from ringfeed.cli import main

RUN = [sys.executable, "-m", "ringfeed", "run"]
SHOWING = """
    import sys, warnings
    print(__name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path, sorted(globals()))
    print({"torch", "numpy", "ringfeed"} & set(sys.modules), sys.modules["sitecustomize"].NAME)
    print(sys.stdout.write_through, sys.flags.optimize, input())
    warnings.warn("careful")
"""
LOADING = """
    import os, subprocess, sys
    import torch

    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return index * index

    if __name__ == "__main__":
        if sys.argv[1:]:  # the script has been run again, as Lightning does for each rank
            from ringfeed import DataLoader
            list(DataLoader(range(3))), list(torch.utils.data.DataLoader(range(4)))
            sys.exit()
        again = subprocess.Popen([sys.executable, sys.argv[0], "again"])
        for epoch in range(2):
            context = "fork" if epoch else "spawn"
            options = {"num_workers": 1, "multiprocessing_context": context}
            loader = torch.utils.data.DataLoader(Squares(), 4, **options)
            print([batch.tolist() for batch in loader])
        sys.exit(again.wait() + 3)
"""


def outcome(command, folder, **variables):
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | variables,
        input="typed",
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("flags", "program", "ending", "status"),
    [
        ([], ["jobs/job.py", "--help", "-m", "--", "--version"], "sys.exit(7)", 7),
        (["-u", "-O"], ["-m", "jobs.job", "-h"], "1 / 0", 1),
        ([], ["jobs/job.py"], "import signal; signal.raise_signal(2)", -signal.SIGINT),
        ([], ["missing.py"], "", 2),
    ],
)
def test_a_program_runs_as_under_python(tmp_path, flags, program, ending, status):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs" / "job.py").write_text(textwrap.dedent(SHOWING) + ending)
    (tmp_path / "sitecustomize.py").write_text("NAME = 1")
    python, path = [sys.executable, *flags], str(tmp_path)
    found = outcome([*python, *RUN[1:], *program], tmp_path, PYTHONPATH=path)
    assert found == outcome([*python, *program], tmp_path, PYTHONPATH=path)
    assert found[0] == status


def test_the_loaders_of_a_program_and_of_its_ranks_are_patched_and_judged(tmp_path):
    (tmp_path / "job.py").write_text(textwrap.dedent(LOADING))
    status, out, err = outcome([*RUN, "job.py"], tmp_path)
    assert (status, out) == (3, "[[0, 1, 4, 9], [16, 25]]\n" * 2), err
    assert sorted(re.findall(r"^ringfeed: (.*) batches\. Too short a run", err, re.MULTILINE)) == [
        "DataLoader(Squares of 6, batch_size=4, num_workers=1) gave 4",
        "DataLoader(range of 3, batch_size=1, num_workers=0) gave 3",
        "DataLoader(range of 4, batch_size=1, num_workers=0) gave 4",
    ]


@pytest.mark.parametrize("words", [[], ["-m"], ["--epochs", "3"]])
def test_a_missing_program_is_a_wrong_argument(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words])
    assert "expected SCRIPT or -m MODULE" in capsys.readouterr().err
