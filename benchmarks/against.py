"""Time this interpreter's ringfeed against another's, such as the last release, in turns.

A shared machine's speed drifts by a quarter within seconds. So both sides stay alive, take short
turns, and are compared within each round of four turns.
"""

import argparse
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .harness import report, trial
from .harness.measure import consume
from .harness.trial import TrialError
from .workloads import WORKLOADS, Workload
from .workloads.common import WORKERS

THIS, OTHER = "This", "Other"
ABBA = (THIS, OTHER, OTHER, THIS)  # a steady drift in the machine's speed then favours neither

_TURN_SECONDS = 0.1  # at least, and always whole epochs

_DESCRIBE = """
import ringfeed
from importlib.metadata import version
print(f"ringfeed {version('ringfeed')} in {ringfeed.__path__[0]}", end=", ")
print(*(f"{name} {version(name)}" for name in ("torch", "pyarrow", "numpy")), sep=", ")
"""


def describe(python: str) -> str:
    """Which ringfeed a trial under this interpreter imports, and with which libraries."""
    done = subprocess.run([python, "-c", _DESCRIBE], cwd=trial.ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{python} can't import ringfeed. Install it there.\n{done.stderr}")
    return done.stdout.strip()


def serve_turns(name: str, files: list[str], paths: list[str]) -> None:
    """One side's process: check an epoch, then time a turn for each line of standard input."""
    workload = WORKLOADS[name]
    with workload.loader(paths) as loader:
        epoch_rows = trial.verify(workload, loader, files)
        print("ready", flush=True)
        for _ in sys.stdin:
            began, rows = time.perf_counter(), 0
            while time.perf_counter() - began < _TURN_SECONDS:
                if (delivered := sum(map(consume, loader))) != epoch_rows:
                    raise SystemExit(f"An epoch has {delivered:,} rows, not {epoch_rows:,}.")
                rows += delivered
            print(rows / (time.perf_counter() - began), flush=True)


@contextmanager
def started(python: str, workload: Workload, data: Path) -> Iterator[Callable[[], float]]:
    """Start one side, and yield the function that times a turn of it."""
    files = workload.files(data.resolve())
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryFile("w+") as log,
        trial.offering(workload, files, Path(scratch)) as (paths, variables),
    ):
        code = f"import benchmarks.against as a; a.serve_turns(*{[workload.name, files, paths]!r})"
        with subprocess.Popen(
            [python, "-c", code],
            cwd=trial.ROOT,
            env=trial.environment(variables, scratch),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process:

            def answer() -> str:
                if line := process.stdout.readline():
                    return line
                log.seek(0)
                print(output := log.read(), file=sys.stderr)
                *_, reason = output.strip().splitlines() or ["it ended in silence"]
                raise TrialError(f"under {python}: {reason}")

            def take_turn() -> float:
                print(file=process.stdin, flush=True)
                return float(answer())

            answer()
            yield take_turn


def take_turns(
    workload: Workload, pythons: dict[str, str], options: argparse.Namespace
) -> list[dict[str, float]]:
    """Each side's mean rate in each round."""
    with ExitStack() as stack:
        turns = {
            side: stack.enter_context(started(python, workload, options.data))
            for side, python in pythons.items()
        }
        rounds, began = [], time.perf_counter()
        while len(rounds) < options.repeats or time.perf_counter() - began < options.seconds:
            rates = dict.fromkeys(turns, 0.0)
            for side in ABBA:
                rates[side] += turns[side]() / 2
            rounds.append(rates)
    return rounds


def _cells(rounds: list[dict[str, float]]) -> list[str]:
    medians = [statistics.median(rates[side] for rates in rounds) for side in (THIS, OTHER)]
    ratios = sorted(rates[THIS] / rates[OTHER] for rates in rounds)
    quarter = len(ratios) // 4
    middle = f"{ratios[quarter]:.2f} to {ratios[-1 - quarter]:.2f}"
    ratio = f"{statistics.median(ratios):.2f}x"
    return [*map(report.compact, medians), str(len(rounds)), middle, ratio]


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    pythons = {THIS: sys.executable, OTHER: options.python}
    setting = {
        "Hardware": report.machine()["Hardware"],
        **{side: describe(python) for side, python in pythons.items()},
        "Method": f"{WORKERS} workers, data at scale {options.scale:g}, medians of "
        f"rounds in ABBA order, for at least {options.seconds:g} s",
    }
    print(*(f"- {key}: {value}" for key, value in setting.items()), "", sep="\n")
    header = ["Workload", "This, rows/s", "Other, rows/s", "Rounds", "Middle half", "This / other"]
    print(report.table(header, []), flush=True)

    notes = []
    failed = False
    if setting[THIS] == setting[OTHER]:
        notes.append("Both sides import the same ringfeed, so the ratios show only noise.")
    for name in options.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        if reason := trial.missing(workload.needs):
            notes.append(f"Skipped `{name}`: {reason}.")
            continue
        workload.write(options.data, options.scale)
        try:
            rounds = take_turns(workload, pythons, options)
        except TrialError as error:
            notes.append(f"**FAILED** `{name}` {error}")
            failed = True
        else:
            print(report.row([f"`{name}`", *_cells(rounds)]), flush=True)
    notes.append("In every row, both sides' checksums match an independent reading.")
    print("", *(f"- {note}" for note in notes), sep="\n")
    return 1 if failed else 0


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    add = parser.add_argument
    add("python", metavar="PYTHON", help="an interpreter that has the other ringfeed installed")
    add("workloads", nargs="*", metavar="WORKLOAD", help="default: all of them")
    add("--scale", type=float, default=0.5, help="size of the data (default: 0.5, about 4 GB)")
    add("--repeats", type=int, default=2, help="least number of rounds (default: 2)")
    add("--seconds", type=float, default=10.0, help="least time for a workload (default: 10)")
    add(
        "--data",
        type=Path,
        default=Path(__file__).parent / "data",
        metavar="DIR",
        help="where the data is kept (default: benchmarks/data)",
    )
    options = parser.parse_intermixed_args(arguments)
    if not (python := shutil.which(options.python)):
        parser.error(f"{options.python!r} is no program. Pass one such as VENV/bin/python")
    options.python = os.path.abspath(python)  # following a venv's link would leave the venv
    for name in options.workloads:
        if name not in WORKLOADS:
            parser.error(f"unknown workload {name!r}. Known: {', '.join(WORKLOADS)}")
    for name in ("scale", "repeats", "seconds"):
        if not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name} must be a positive number")
    return options


if __name__ == "__main__":
    sys.exit(main())
