"""Check that the workers and their rings stay under two shuffle buffers plus 150 MB a worker."""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

from .harness import report, trial
from .harness.measure import consume
from .harness.peak_memory import PeakMemory
from .harness.trial import TrialError
from .workloads import WORKLOADS
from .workloads.strains import STRAINS

WORKER_BYTES = 150_000_000
EPOCHS = 2

_MEASURE = [sys.executable, "-m", "benchmarks.memory", "--measure"]
_METHOD = """\
A peak is the greatest sum, at one moment, of the workers' private memory (resident or swapped, \
without mapped files) and the rings' resident pages. The bound is twice `shuffle_buffer_bytes` \
plus 150 MB a worker. Without a shuffle no setting allows more, so all that is read ahead counts \
against the 150 MB. "In use" is the most that blocks held at any moment. A MB is a million bytes.

| Case | Workers | Epochs | Buffer, MB | Private, MB | Rings, MB | In use, MB | Peak, MB \
| Bound, MB | Verdict |
|---|--:|--:|--:|--:|--:|--:|--:|--:|---|"""


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    setting = report.machine() | {"Data": f"scale {options.scale:g}"}
    print(*(f"- {key}: {value}" for key, value in setting.items()), "", _METHOD, sep="\n")
    failed = False
    for name in options.cases or [*WORKLOADS, *STRAINS]:
        if name in WORKLOADS and (reason := trial.missing(WORKLOADS[name].needs)):
            print(_row(name, [""] * 8, f"skipped: {reason}"), flush=True)
            continue
        try:
            outcome = _run(name, options.data.resolve(), options.scale)
        except TrialError as error:
            print(error, file=sys.stderr)
            print(_row(name, [""] * 8, "**FAILED**"), flush=True)
            failed = True
            continue
        print(_outcome_row(name, outcome), flush=True)
        failed = failed or _excess(outcome) > 0
    return 1 if failed else 0


def _run(name: str, data: Path, scale: float) -> dict[str, int]:
    """Each case has a fresh process, whose only children are the loader's workers."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if name in STRAINS:
            paths = STRAINS[name].write(scratch, scale)
            return trial.in_fresh_process(_MEASURE, [name, paths], {}, title=name)
        workload = WORKLOADS[name]
        workload.write(data, scale)
        with trial.offering(workload, workload.files(data), scratch) as (paths, variables):
            return trial.in_fresh_process(_MEASURE, [name, paths], variables, title=name)


def _measure(name: str, paths: list[str]) -> dict[str, int]:
    if name in STRAINS:
        loader, epochs = STRAINS[name].loader(paths), STRAINS[name].epochs
    else:
        loader, epochs = WORKLOADS[name].loader(paths), EPOCHS
    with loader, PeakMemory() as watch:
        for _ in range(epochs):
            for batch in loader:
                consume(batch)
        stats, settings = loader.stats(), loader._feeder.job.rules.settings
    return {
        "workers": stats.num_workers,
        "epochs": epochs,
        "buffer": settings.buffer_bytes if settings.shuffle else 0,
        "in_use": stats.peak_ring_bytes,
        **watch.peak._asdict(),
    }


def _bound(outcome: dict[str, int]) -> int:
    return 2 * outcome["buffer"] + outcome["workers"] * WORKER_BYTES


def _excess(outcome: dict[str, int]) -> int:
    return outcome["private"] + outcome["rings"] - _bound(outcome)


def _outcome_row(name: str, outcome: dict[str, int]) -> str:
    sizes = [outcome[key] for key in ("buffer", "private", "rings", "in_use")]
    sizes += [outcome["private"] + outcome["rings"], _bound(outcome)]
    cells = [outcome["workers"], outcome["epochs"], *(f"{size / 1e6:,.0f}" for size in sizes)]
    excess = _excess(outcome)
    return _row(name, cells, f"**over by {excess / 1e6:,.0f} MB**" if excess > 0 else "within")


def _row(name: str, cells: list[Any], verdict: str) -> str:
    return f"| `{name}` | {' | '.join(map(str, cells))} | {verdict} |"


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    known = [*WORKLOADS, *STRAINS]
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(known)}")
    add("--scale", type=float, default=1.0, help="size of the data (default: 1, about 12 GB)")
    add(
        "--data",
        type=Path,
        default=Path(__file__).parent / "data",
        metavar="DIR",
        help="where the data is kept (default: benchmarks/data)",
    )
    options = parser.parse_args(arguments)
    for name in options.cases:
        if name not in known:
            parser.error(f"unknown case {name!r}. Known: {', '.join(known)}")
    if not 0 < options.scale < math.inf:
        parser.error("--scale must be a positive number")
    return options


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        case, result = sys.argv[2:]
        Path(result).write_text(json.dumps(_measure(*json.loads(case))))
    else:
        sys.exit(main())
