"""Time ringfeed's DataLoader against torch's, with the same arguments, start-up included."""

import argparse
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import TensorDataset

from .harness import process_usage, report

ROOT = Path(__file__).parents[1]
TORCH, RINGFEED = "torch", "ringfeed"
ABBA = (TORCH, RINGFEED, RINGFEED, TORCH)
_SAMPLE_SECONDS = 0.002


class Rows:
    """A row of a tensor in memory and its label, which cost next to nothing to fetch."""

    def __init__(self, length: int, shape: tuple[int, ...]) -> None:
        self.length, self.values = length, torch.rand(min(length, 256), *shape)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.values[index % len(self.values)], index % 10


class Heavy(Rows):
    """Each sample takes about a millisecond of sorting."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        values, label = super().__getitem__(index)
        return torch.from_numpy(np.sort(values.numpy(), kind="stable")[:32].copy()), label


class Strings:
    """Python objects, whose reference counts make a fork copy every page that it reads."""

    def __init__(self, length: int) -> None:
        self.paths = [f"photos/{index:09}.jpg" for index in range(length)]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[str, int]:
        return self.paths[index], len(self.paths[index])


def tensors(length: int) -> TensorDataset:
    return TensorDataset(torch.rand(length, 784), torch.arange(length) % 10)


class Case(NamedTuple):
    about: str
    dataset: Callable[[int], Any]  # of a length
    length: int
    batch_size: int
    workers: int = 2


CASES = {
    "ten_batches": Case("Ten batches", lambda n: Rows(n, (32,)), 640, 64),
    "heavy": Case("A heavy `__getitem__`", lambda n: Heavy(n, (12_000,)), 3200, 32),
    "strings": Case("Five million strings", Strings, 5_000_000, 1024),
    "small": Case("Small samples", lambda n: Rows(n, (32,)), 128_000, 64),
    "large": Case("Large tensors", lambda n: Rows(n, (3, 224, 224)), 12_800, 64),
    "tensors": Case("A `TensorDataset`", tensors, 60_000, 64),
    "small_inline": Case("Small samples, no workers", lambda n: Rows(n, (32,)), 128_000, 64, 0),
    "tensors_inline": Case("A `TensorDataset`, no workers", tensors, 60_000, 64, 0),
}


IN_MEMORY = {
    "a `TensorDataset`": tensors,
    "a Dataset of one's own": lambda n: Rows(n, (784,)),
    "a list of samples": lambda n: [(torch.rand(32), index % 10) for index in range(n)],
}


def epoch(kind: Any, dataset: Any, **options: Any) -> tuple[float, float, int]:
    """The seconds to the first batch and to the end of an epoch of a new loader, and a checksum.

    The loop reads a number from every page of a batch, as a copy to a GPU would.
    """
    torch.manual_seed(0)
    gc.collect()  # a full collection takes as long as a short epoch, and would fall on one side
    began, first, checksum = time.perf_counter(), 0.0, 0
    for inputs, labels in kind(dataset, shuffle=True, **options):
        first = first or time.perf_counter() - began
        if isinstance(inputs, torch.Tensor):
            inputs.numpy().reshape(-1)[::1024].sum()
        checksum = hash((checksum, labels.numpy().tobytes()))
    return first, time.perf_counter() - began, checksum


def kind_of(side: str) -> Any:
    if side == TORCH:
        return torch.utils.data.DataLoader
    import ringfeed

    return ringfeed.DataLoader


def seconds(case: Case, scale: float, repeats: int) -> dict[str, float]:
    """Each side's median time, from turns in one process."""
    dataset, kinds = case.dataset(_length(case, scale)), {side: kind_of(side) for side in ABBA}
    times: dict[str, list[float]] = {side: [] for side in ABBA}
    checksums = set()
    while len(times[TORCH]) < 2 * repeats or sum(times[TORCH]) < repeats * scale:
        for side in ABBA:
            _, whole, checksum = epoch(
                kinds[side], dataset, batch_size=case.batch_size, num_workers=case.workers
            )
            times[side].append(whole)
            checksums.add(checksum)
    if len(checksums) > 1:
        raise SystemExit("The two loaders gave different batches.")
    return {side: statistics.median(each) for side, each in times.items()}


def peak_bytes(case: Case, scale: float, side: str) -> int:
    """The most that this process and its workers hold, with each shared page counted once.

    Shared memory is the whole machine's, as torch's queued batches are mapped by no process.
    """
    dataset, kind, peak = case.dataset(_length(case, scale)), kind_of(side), 0
    options = {"batch_size": case.batch_size, "num_workers": case.workers}
    shared_before = _bytes_in("/proc/meminfo", "Shmem")
    running = threading.Thread(target=epoch, args=(kind, dataset), kwargs=options)
    running.start()
    while running.is_alive():
        pids = [os.getpid(), *process_usage.descendants()]
        with suppress(OSError):  # a worker has just ended
            private = sum(process_usage.rollup(pid).get("Pss_Anon", 0) for pid in pids)
            shared = _bytes_in("/proc/meminfo", "Shmem") - shared_before
            peak = max(peak, private + shared + _bytes_in("/proc/self/status", "RssFile"))
        running.join(_SAMPLE_SECONDS)
    return peak


def _bytes_in(path: str, name: str) -> int:
    return 1024 * int(re.findall(rf"^{name}:\s+(\d+)", Path(path).read_text(), re.MULTILINE)[0])


def loader_seconds(name: str, scale: float, repeats: int) -> dict[str, float]:
    """`Loader` and torch's DataLoader on rows in memory, each with its default workers."""
    import ringfeed

    dataset = IN_MEMORY[name](max(64, int(60_000 * scale)))
    kinds = {TORCH: torch.utils.data.DataLoader, RINGFEED: ringfeed.Loader}
    runs = [(side, epoch(kinds[side], dataset, batch_size=64)) for side in ABBA * repeats]
    figures = {
        side: statistics.median(whole for who, (_, whole, _) in runs if who == side)
        for side in ABBA
    }
    _, with_workers, _ = epoch(kinds[TORCH], dataset, batch_size=64, num_workers=2)
    first = max(first for who, (first, _, _) in runs if who == RINGFEED)
    return figures | {"first": first, "with workers": with_workers}


def _length(case: Case, scale: float) -> int:
    return max(10 * case.batch_size, int(case.length * scale))


def _in_new_process(call: str) -> Any:
    code = f"import json; from benchmarks.dataloader import *; print(json.dumps({call}))"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dataloader", description=__doc__)
    every = [*CASES, "loader"]
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(every)}")
    parser.add_argument("--scale", type=float, default=1.0, help="size of the data (default: 1)")
    parser.add_argument("--repeats", type=int, default=2, help="of ABBA, at least (default: 2)")
    options = parser.parse_args(arguments)
    if unknown := set(options.cases) - set(every):
        parser.error(f"unknown case {unknown.pop()!r}. Known: {', '.join(every)}")
    names, scale, repeats = options.cases or every, options.scale, options.repeats
    print(f"- Hardware: {report.machine()['Hardware']}\n- torch {torch.__version__}\n")
    header = ["Dataset", "torch, s", "ringfeed, s", "Ratio", "torch, MB", "ringfeed, MB"]
    print(report.table(header, []), flush=True)
    for name in (name for name in names if name in CASES):
        times = _in_new_process(f"seconds(CASES[{name!r}], {scale}, {repeats})")
        sides = TORCH, RINGFEED
        peaks = [_in_new_process(f"peak_bytes(CASES[{name!r}], {scale}, {s!r})") for s in sides]
        cells = [
            *(f"{times[side]:.3g}" for side in sides),
            f"{times[TORCH] / times[RINGFEED]:.2f}x",
        ]
        print(
            report.row([CASES[name].about, *cells, *(f"{p / 1e6:,.0f}" for p in peaks)]), flush=True
        )
    for name in IN_MEMORY if "loader" in names else ():
        times = _in_new_process(f"loader_seconds({name!r}, {scale}, {repeats})")
        print(
            f"\nOn {name}, `Loader` gives its first batch within {times['first']:.2f} s. An epoch "
            f"takes it {times[RINGFEED]:.2f} s, and torch's DataLoader {times[TORCH]:.2f} s with "
            f"no workers or {times['with workers']:.2f} s with two."
        )


if __name__ == "__main__":
    main()
