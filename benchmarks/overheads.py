"""What ringfeed costs beside its rate: idle workers, starts, small batches, and scaling."""

import argparse
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import ringfeed

from .harness import process_usage, report
from .harness.measure import Measurement, consume, measure
from .harness.report import table
from .harness.trial import OFFLINE
from .workloads import WORKLOADS
from .workloads.common import WORKERS
from .workloads.costly_rows import SLEEP_PER_ROW, SleepyDataset, sleep_for_rows

WORKER_COUNTS = (1, 2, 4, 8, 14)
SCALED = ("lines", "docs_jsonl", "clicks_csv", "clicks_parquet", "tensors_arrow", "photos_tar")
SLEEPING_WORKERS = 32
WINDOW_BYTES = 256 << 20  # the default shuffle buffer
SETTLING_SECONDS = 1.0


@dataclass(frozen=True)
class Bench:
    data: Path
    scale: float
    rounds: int
    seconds: float

    def files(self, name: str) -> list[str]:
        WORKLOADS[name].write(self.data, self.scale)
        return WORKLOADS[name].files(self.data)

    def loader(self, name: str, **changes: Any) -> Any:
        return WORKLOADS[name].loader(self.files(name), **changes)

    def time(self, loader: Any) -> Measurement:
        """The round with the median rate."""
        with loader:
            laps = [
                measure(loader.__iter__, self.seconds, memory=False, whole_epochs=True)
                for _ in range(self.rounds)
            ]
        return sorted(laps, key=lambda lap: lap.rows_per_second)[len(laps) // 2]


def idle(bench: Bench) -> str:
    """The larger worker's figures, while the training loop pauses in mid-epoch."""
    rows = []
    for name in ("lines", "clicks_csv", "clicks_parquet", "tensors_arrow"):
        with bench.loader(name) as loader:
            count = sum(1 for _ in loader)
            batches = iter(loader)
            for _ in islice(batches, count // 3 + 1):
                pass
            time.sleep(SETTLING_SECONDS)  # the tasks in flight end, and fill the rings
            workers = process_usage.descendants()
            before = list(map(process_usage.run_seconds, workers))
            time.sleep(bench.seconds)
            after = list(map(process_usage.run_seconds, workers))
            cpu = max(now - was for now, was in zip(after, before, strict=True))
            sizes = list(map(process_usage.rollup, workers))
            rows.append(
                [
                    name,
                    f"{max(size['Pss_Anon'] for size in sizes) / 1e6:.0f}",
                    f"{max(size['Pss_File'] for size in sizes) / 1e6:.0f}",
                    f"{loader.stats().ring_bytes / 1e6:.0f}",
                    f"{cpu / bench.seconds * 1000:.2f}",
                ]
            )
    return table(["Workload", "Own MB", "Mapped files MB", "All rings MB", "CPU ms per s"], rows)


def first_batch(bench: Bench) -> str:
    """From the first `next()` to the first unshuffled batch, the start of the workers included."""

    def seconds(name: str) -> float:
        with bench.loader(name, shuffle=False) as loader:
            batches = iter(loader)
            start = time.perf_counter()
            next(batches)
            return time.perf_counter() - start

    names = [name for name, w in WORKLOADS.items() if not w.data_of]
    rows = [[n, f"{median(seconds(n) for _ in range(bench.rounds)):.2f}"] for n in names]
    return table(["Workload", "Seconds"], rows)


def boundary(bench: Bench) -> str:
    """From an epoch's last batch to the next one's first, against the time that a window takes."""
    rows = []
    for name in ("clicks_csv", "clicks_parquet", "clicks_tfrecord", "lines_shuffled"):
        with bench.loader(name) as loader:
            last = max(_arrivals(loader))
            epoch_bytes, gaps, epochs = loader.stats().bytes, [], []
            for _ in range(bench.rounds):
                first, *_, end = [*_arrivals(loader), time.perf_counter()]
                gaps.append(first - last)
                epochs.append(end - last)
                last = end
        gap, window = median(gaps), median(epochs) * min(1, WINDOW_BYTES / epoch_bytes)
        rows.append([name, f"{gap * 1000:.0f}", f"{window * 1000:.0f}", f"{gap / window:.2f}"])
    return table(["Workload", "Boundary ms", "Window ms", "Ratio"], rows)


def _arrivals(loader: Any) -> Iterator[float]:
    return (time.perf_counter() for _ in map(consume, loader))


def small_batches(bench: Bench) -> str:
    """Batches of 32 rows: lines as Arrow, and three columns of clicks as Arrow and as tensors."""
    lines = ringfeed.read(bench.files("lines")[0])
    clicks = ringfeed.read(bench.files("clicks_parquet")[0], columns=["label", "I1", "I2"])
    layout = {"label": "label", "dense": ringfeed.Stack(["I1", "I2"])}
    cases = {
        "lines, Arrow": (lines, None),
        "clicks, Arrow": (clicks, None),
        "clicks, tensors": (clicks, layout),
    }
    rows = []
    for name, (records, tensors) in cases.items():
        for shuffle in (False, True):
            options = {"shuffle": shuffle, "tensors": tensors, "num_workers": WORKERS}
            lap = bench.time(ringfeed.Loader(records, 32, **options))
            label = f"{name}, shuffled" if shuffle else name
            rows.append([label, f"{lap.rows_per_second / 32:,.0f}", *_own_cost(lap)])
    return table(["Batches of 32", "Batches/s", *_OWN_COST], rows)


def ceiling(bench: Bench) -> str:
    """The training process's CPU time bounds the rate, however many workers there are."""
    names = ("lines", "docs_jsonl", "clicks_csv", "clicks_parquet", "clicks_tfrecord")
    rows = [[name, *_own_cost(bench.time(bench.loader(name)))] for name in names]
    return table(["Workload", *_OWN_COST], rows)


_OWN_COST = ["Own CPU µs per batch", "Ceiling, batches/s"]


def _own_cost(lap: Measurement) -> list[str]:
    microseconds = lap.own_cpu_microseconds_per_batch
    return [f"{microseconds:.1f}", f"{1e6 / microseconds:,.0f}"]


def scaling(bench: Bench) -> str:
    """Rows/s by the number of workers, and how busy the most of them keep the training process."""
    counts = [count for count in WORKER_COUNTS if count <= len(os.sched_getaffinity(0))]
    rows = []
    for name in SCALED:
        laps = [bench.time(bench.loader(name, num_workers=count)) for count in counts]
        rates, cost = [lap.rows_per_second for lap in laps], laps[-1].own_cpu_microseconds_per_batch
        busy = cost / 1e6 * rates[-1] / WORKLOADS[name].batch_size
        cells = [f"{report.compact(rate)} ({rate / rates[0]:.1f}x)" for rate in rates]
        rows.append([f"`{name}`", *cells, f"{cost:.0f}", f"{busy:.0%}"])
    return table(["Workers", *map(str, counts), "Own µs per batch", "Of its core"], rows)


def many_workers(bench: Bench) -> str:
    """32 workers whose work is a sleep, so that two cores can show how the engine scales."""
    clicks = ringfeed.read(bench.files("clicks_parquet"), columns=["label", "I1", "I2"])
    cases = {
        "`transform`": (clicks, {"transform": sleep_for_rows}),
        "`map_batches`": (clicks.map_batches(sleep_for_rows), {}),
        "A Dataset": (SleepyDataset(clicks.count()), {"collate_fn": np.array}),
    }
    rows = []
    for name, (source, options) in cases.items():
        rows.append([name])
        for shuffle in (False, True):
            options |= {"shuffle": shuffle, "num_workers": SLEEPING_WORKERS}
            with ringfeed.Loader(source, 4096, **options) as loader:
                lap = measure(loader.__iter__, bench.seconds, memory=False, whole_epochs=True)
            rows[-1].append(f"{lap.rows_per_second * SLEEP_PER_ROW / SLEEPING_WORKERS:.0%}")
    return table(["The sleep is in", "Of the linear rate, in order", "Shuffled"], rows)


SECTIONS = {
    section.__name__: section
    for section in (idle, first_batch, boundary, small_batches, ceiling, scaling, many_workers)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overheads", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"default: {' '.join(SECTIONS)}")
    add("--scale", type=float, default=1.0, help="size of the data (default: 1)")
    add("--rounds", type=int, default=3, help="repeats of each timing (default: 3)")
    add("--seconds", type=float, default=1.0, help="least time measured in each (default: 1)")
    add("--data", type=Path, default=Path(__file__).parent / "data", help="where the data is kept")
    options = parser.parse_args()
    for name in options.sections:
        if name not in SECTIONS:
            parser.error(f"unknown section {name!r}. Known: {', '.join(SECTIONS)}")
    for name in ("scale", "rounds", "seconds"):
        if not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name} must be a positive number")
    os.environ.update(OFFLINE)
    bench = Bench(options.data, options.scale, options.rounds, options.seconds)
    print(*(f"- {key}: {value}" for key, value in report.machine().items()), sep="\n")
    for name in options.sections or SECTIONS:
        section = SECTIONS[name]
        print(f"\n## {name}", section.__doc__, section(bench), sep="\n\n", flush=True)


if __name__ == "__main__":
    main()
