import math
import os
import re
import subprocess
import sys

import pytest


def ringfeed(*arguments, python_options=(), **environment):
    command = [sys.executable, *python_options, "-m", "ringfeed", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_the_demo_learns_and_removes_its_files(tmp_path):
    done = ringfeed("demo", "--rows", "150001", "--epochs", "3", TMPDIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    first, second, third = map(float, re.findall(r"loss (\S+)", done.stdout))
    assert first > second > third
    assert third < 0.85 * math.log(2)  # far better than a coin, so labels stayed with their rows
    assert "150,001 shuffled rows" in done.stdout
    assert not list(tmp_path.glob("ringfeed-demo-*"))


@pytest.mark.parametrize(("argument", "listed"), [("--help", "demo"), ("formats", "parquet")])
def test_help_and_formats_start_without_importing_torch(argument, listed):
    done = ringfeed(argument, python_options=["-X", "importtime"])
    assert done.returncode == 0
    assert listed in done.stdout
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_a_bad_size_is_a_usage_error():
    done = ringfeed("demo", "--rows", "0")
    assert done.returncode == 2
    assert "--rows: expected a whole number above 0" in done.stderr
