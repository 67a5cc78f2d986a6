"""Time this interpreter's ringfeed against another's, such as the last release, in turns."""

import argparse
import math
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from .harness import report, trial
from .harness.trial import RINGFEED, TrialError
from .workloads import WORKLOADS, Workload
from .workloads.common import WORKERS

THIS, OTHER = "This", "Other"
ABBA = (THIS, OTHER, OTHER, THIS)  # a steady drift in the machine's speed then favours neither

_DESCRIBE = """
import numpy, pyarrow, torch, ringfeed
from importlib.metadata import version
print(f"ringfeed {version('ringfeed')} in {ringfeed.__path__[0]}", end=", ")
print(*(f"{module.__name__} {module.__version__}" for module in (torch, pyarrow, numpy)), sep=", ")
"""


def describe(python: str) -> str:
    """Which ringfeed a trial under this interpreter imports, and with which libraries."""
    done = subprocess.run([python, "-c", _DESCRIBE], cwd=trial.ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{python} can't import ringfeed. Install it there.\n{done.stderr}")
    return done.stdout.strip()


def take_turns(
    workload: Workload, pythons: dict[str, str], options: argparse.Namespace
) -> dict[str, list[float]]:
    """Each side's rates. A side's first turn ends with a checksummed epoch."""
    rates: dict[str, list[float]] = {side: [] for side in pythons}
    checked_rows = None
    for side in ABBA * options.repeats:
        is_first = not rates[side]
        try:
            outcome = trial.run(
                RINGFEED,
                workload,
                options.data,
                options.seconds,
                memory=False,
                whole_epochs=True,
                check=is_first,
                python=pythons[side],
            )
            if is_first:
                checked_rows = outcome["rows"]
            if (rows := outcome["epoch_rows"]) != checked_rows:
                raise TrialError(f"An epoch has {rows:,} rows, not {checked_rows:,}.")
        except TrialError as error:
            print(error, file=sys.stderr)
            *_, reason = str(error).strip().splitlines()
            raise TrialError(f"under {pythons[side]}: {reason}") from None
        rates[side].append(outcome["rows_per_second"])
    return rates


def _cells(rates: dict[str, list[float]]) -> list[str]:
    medians = {side: statistics.median(each) for side, each in rates.items()}
    cells = []
    for side, each in rates.items():
        spread = f"{report.compact(min(each))} to {report.compact(max(each))}"
        cells += [report.compact(medians[side]), spread]
    return [*cells, f"{medians[THIS] / medians[OTHER]:.2f}x"]


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    pythons = {THIS: sys.executable, OTHER: options.python}
    setting = {
        "Hardware": report.machine()["Hardware"],
        **{side: describe(python) for side, python in pythons.items()},
        "Method": f"{WORKERS} workers, data at scale {options.scale:g}, medians of "
        f"{2 * options.repeats} turns of at least {options.seconds:g} s, in ABBA order",
    }
    print(*(f"- {key}: {value}" for key, value in setting.items()), "", sep="\n")
    header = ["Workload", "This, rows/s", "Range", "Other, rows/s", "Range", "This / other"]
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
            rates = take_turns(workload, pythons, options)
        except TrialError as error:
            notes.append(f"**FAILED** `{name}` {error}")
            failed = True
        else:
            print(report.row([f"`{name}`", *_cells(rates)]), flush=True)
    notes.append("In every row, both sides' checksums match an independent reading.")
    print("", *(f"- {note}" for note in notes), sep="\n")
    return 1 if failed else 0


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    add = parser.add_argument
    add("python", metavar="PYTHON", help="an interpreter that has the other ringfeed installed")
    add("workloads", nargs="*", metavar="WORKLOAD", help="default: all of them")
    add("--scale", type=float, default=0.5, help="size of the data (default: 0.5, about 4 GB)")
    add("--repeats", type=int, default=1, help="of ABBA, which is two turns each (default: 1)")
    add("--seconds", type=float, default=1.0, help="least time measured in a turn (default: 1)")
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
