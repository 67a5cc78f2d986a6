"""Measure how long a training loop waits for batches when its workers have time to spare.

The workers need under half a step for a step's batches, so a loader that always works ahead hides
them all: between windows and between epochs too.
"""

import argparse
import gc
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import ringfeed

from .harness import report
from .harness.trial import OFFLINE
from .workloads import costly_rows
from .workloads.common import WORKERS

BATCH_SIZE = 64
WORK_PER_STEP = 0.45  # of a step, which leaves a loader a little of the half for its own work
MOST_WAITING = 0.01
MOST_SECONDS_PER_BATCH = 0.0005

PLACES = ("map_batches", "transform")
LOADERS = ("ringfeed", "dataloader")

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Case:
    """A training loop. Its step sleeps, or is busy in Python and holds the GIL."""

    step_seconds: float
    steps_per_epoch: int
    steps_per_window: int
    batches_per_step: int = 1
    busy: bool = False

    @property
    def rows_per_step(self) -> int:
        return self.batches_per_step * BATCH_SIZE

    @property
    def rows(self) -> int:
        return self.steps_per_epoch * self.rows_per_step

    def cpu_seconds_per_row(self, workers: int, cores: int) -> float:
        """The work that takes the workers `WORK_PER_STEP`, on the cores that a step leaves them."""
        free_cores = cores - 1 if self.busy else cores
        at_once = max(1, min(workers, free_cores))
        return WORK_PER_STEP * self.step_seconds * at_once / self.rows_per_step

    def step(self) -> None:
        if not self.busy:
            time.sleep(self.step_seconds)
            return
        end = time.perf_counter() + self.step_seconds
        while time.perf_counter() < end:
            pass


_LOOPS = {
    "5ms": Case(0.005, steps_per_epoch=192, steps_per_window=48),
    "100ms": Case(0.1, steps_per_epoch=16, steps_per_window=4),
    "1s": Case(1.0, steps_per_epoch=6, steps_per_window=2),
    "burst": Case(0.1, steps_per_epoch=8, steps_per_window=2, batches_per_step=16),
}
CASES = {
    f"{name}_{kind}": replace(case, busy=kind == "busy")
    for name, case in _LOOPS.items()
    for kind in ("sleep", "busy")
}


@dataclass(frozen=True)
class Waiting:
    """What a loop saw, from the start of its first step to the end of its last epoch."""

    waits: list[float]
    """The seconds that followed each step, until the next one began or the loop ended."""
    loop_seconds: float
    batches: int

    @property
    def share(self) -> float:
        return sum(self.waits) / self.loop_seconds

    @property
    def seconds_per_batch(self) -> float:
        return sum(self.waits) / self.batches

    @property
    def within_target(self) -> bool:
        return self.share < MOST_WAITING or self.seconds_per_batch < MOST_SECONDS_PER_BATCH


class WrongRowsError(Exception):
    """An epoch lost or repeated a row."""


def train(loader: Iterable[Batch], case: Case, epochs: int) -> Waiting:
    """Run a plain training loop, in which all the time between two steps counts as waiting."""
    starts: list[float] = []
    ends: list[float] = []
    ids: list[list[int]] = [[] for _ in range(epochs)]
    taken: list[Batch] = []
    for epoch in range(epochs):
        for batch in loader:
            taken.append(batch)
            if len(taken) == case.batches_per_step:
                starts.append(time.perf_counter())
                for each in taken:
                    ids[epoch] += each["id"].tolist()
                case.step()
                ends.append(time.perf_counter())
                taken.clear()
    finish = time.perf_counter()

    for epoch, seen in enumerate(ids):
        if taken or sorted(seen) != list(range(case.rows)):
            raise WrongRowsError(f"Epoch {epoch} didn't deliver each of {case.rows:,} rows once.")
    first_start, *later_starts = starts
    return Waiting(
        waits=[start - end for end, start in zip(ends, [*later_starts, finish], strict=True)],
        loop_seconds=finish - first_start,
        batches=len(later_starts) * case.batches_per_step,
    )


@contextmanager
def _ringfeed(case: Case, cost: float, workers: int, *, place: str) -> Iterator[Iterable[Batch]]:
    prepare = partial(costly_rows.prepare, cpu_seconds_per_row=cost)
    with tempfile.TemporaryDirectory() as folder:
        records = ringfeed.read(costly_rows.write(Path(folder), case.rows))
        if place == "map_batches":
            records = records.map_batches(prepare, schema=costly_rows.SCHEMA)
        with ringfeed.Loader(
            records,
            BATCH_SIZE,
            shuffle=True,
            seed=0,
            shuffle_buffer_bytes=case.steps_per_window * case.rows_per_step * costly_rows.ROW_BYTES,
            num_workers=workers,
            transform=prepare if place == "transform" else None,
            tensors={"id": "id", "tokens": ringfeed.Pad("tokens", fill=0)},
        ) as loader:
            yield loader


class _Rows(Dataset[Batch]):
    """The same rows at the same cost, but from memory and a whole batch at a time."""

    def __init__(self, rows: int, cpu_seconds_per_row: float) -> None:
        self._tokens = torch.from_numpy(costly_rows.tokens(rows))
        self._cpu_seconds_per_row = cpu_seconds_per_row

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitems__(self, indices: list[int]) -> Batch:
        costly_rows.spend(len(indices) * self._cpu_seconds_per_row)
        ids = torch.tensor(indices)
        return {"id": ids, "tokens": self._tokens[ids]}


@contextmanager
def _dataloader(case: Case, cost: float, workers: int) -> Iterator[Iterable[Batch]]:
    yield DataLoader(
        _Rows(case.rows, cost),
        BATCH_SIZE,
        shuffle=True,
        num_workers=workers,
        persistent_workers=True,
        collate_fn=dict,
    )


def _measure(case: Case, options: argparse.Namespace) -> Iterator[tuple[str, Waiting]]:
    """Each chosen loader's title and result."""
    openers = {}
    if "ringfeed" in options.loaders:
        for place in options.work:
            openers[f"ringfeed, `{place}`"] = partial(_ringfeed, place=place)
    if "dataloader" in options.loaders:
        openers["DataLoader"] = partial(_dataloader)
    cost = case.cpu_seconds_per_row(options.workers, cores=len(os.sched_getaffinity(0)))
    for title, opener in openers.items():
        with opener(case, cost, options.workers) as loader:
            gc.collect()  # so that no loader pays for an earlier one's garbage
            waiting = train(loader, case, options.epochs)
        del loader  # only this ends a DataLoader's persistent workers
        yield title, waiting


def _cells(waiting: Waiting) -> list[str]:
    return [
        f"{waiting.share:.2%}",
        f"{waiting.seconds_per_batch * 1000:,.2f}",
        f"{max(waiting.waits) * 1000:,.1f}",
        "met" if waiting.within_target else "**missed**",
    ]


def main(arguments: list[str] | None = None) -> None:
    options = _parse(arguments)
    os.environ.update(OFFLINE)
    setting = report.machine() | {
        "Method": f"{options.workers} workers, {options.epochs} shuffled epochs, "
        f"{WORK_PER_STEP:.0%} of a step's time to make its batches",
        "Target": f"waiting under {MOST_WAITING:.0%} of the loop's time, "
        f"or {MOST_SECONDS_PER_BATCH * 1000:g} ms a batch if that is more",
    }
    print(*(f"- {key}: {value}" for key, value in setting.items()), "", sep="\n")
    header = ["Case", "Loader", "Waiting", "Mean ms per batch", "Longest wait, ms", "Target"]
    print(report.table(header, [], left=(0, 1)), flush=True)
    for name in options.cases or CASES:
        case = CASES[name]
        if options.steps:
            case = replace(case, steps_per_epoch=options.steps)
        for title, waiting in _measure(case, options):
            print(report.row([f"`{name}`", title, *_cells(waiting)]), flush=True)
    print("\n- Every row arrived once in every epoch.")


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.waiting", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    add("--loaders", nargs="+", choices=LOADERS, default=LOADERS, help="default: both")
    add(
        "--work",
        nargs="+",
        choices=PLACES,
        default=PLACES,
        help="where ringfeed does the work: before the shuffle or after it (default: each)",
    )
    add("--workers", type=int, default=WORKERS, help=f"for each loader (default: {WORKERS})")
    add("--epochs", type=int, default=3, help="in each run (default: 3)")
    add("--steps", type=int, help="in an epoch (default: three or four windows' worth)")
    options = parser.parse_args(arguments)
    for name in options.cases:
        if name not in CASES:
            parser.error(f"unknown case {name!r}. Known: {', '.join(CASES)}")
    for name, least in {"workers": 1, "epochs": 1, "steps": 2}.items():
        value = getattr(options, name)
        if value is not None and value < least:
            parser.error(f"--{name} must be at least {least}")
    return options


if __name__ == "__main__":
    main()
