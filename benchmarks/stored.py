"""What it costs to check a cache's checksums and a state's digest, and what sharing a build gains.

python -m benchmarks.stored [--rows 4000000] [--files 100000]
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import ringfeed
from ringfeed.records.cache_files import CacheFolder, CacheReader

from .harness.measure import measure

COLUMNS = [f"c{number}" for number in range(40)]
ROUNDS = 5


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def checksums(folder: Path, rows: int) -> None:
    """Time the check apart from an epoch, whose time varies by more than the check takes."""
    values = np.random.default_rng(0).integers(0, 1000, rows, np.int32)
    cached = ringfeed.read(pa.table(dict.fromkeys(COLUMNS, values))).cache(folder)
    tensors = {"x": ringfeed.Stack(COLUMNS, dtype="float32")}
    with ringfeed.Loader(cached, 4096, shuffle=True, tensors=tensors) as loader:
        lap = measure(loader.__iter__, seconds=3, memory=False, whole_epochs=True)
    epoch = lap.cpu_seconds_per_million_rows * rows / 1e6

    key, checks = next(folder.glob("ringfeed-*")).name.removeprefix("ringfeed-"), []
    for _ in range(ROUNDS):
        # Both copies map every page, as two workers would. Only the first has to check them.
        first = CacheReader(CacheFolder(folder, key))
        takes = [partial(one.take, np.arange(0, rows, 1000)) for one in (first, deepcopy(first))]
        checks.append(seconds_of(takes[0]) - seconds_of(takes[1]))
    check = statistics.median(checks)
    print(f"The check: {check:.3f} s of CPU. An epoch: {epoch:.2f} s ({check / epoch:.1%})")


def digest(folder: Path, files: int) -> None:
    for number in range(files):
        path = folder / str(number // 1000) / f"{number % 1000}.txt"
        if number % 1000:
            path.hardlink_to(path.with_name("0.txt"))
        else:
            path.parent.mkdir()
            path.write_text(f"{number}\n")
    loader = ringfeed.Loader(ringfeed.read(folder), 8, num_workers=0)
    state = loader.state_dict()
    seconds = seconds_of(lambda: loader.load_state_dict(state))
    print(f"Loading a state on {files:,} files: {seconds:.2f} s")


def waiting(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Stands for a step on a rank's own GPU, as ranks that share one host's cores gain nothing."""
    time.sleep(len(batch) / 50_000)
    return batch


def build(folder: Path) -> None:
    ringfeed.read(pa.table({"id": range(1_000_000)})).map_batches(waiting).cache(folder).count()


def sharing(folder: Path, count: int) -> None:
    context = multiprocessing.get_context("spawn")
    builders = [context.Process(target=build, args=(folder,)) for _ in range(count)]

    def run() -> None:
        for builder in builders:
            builder.start()
        for builder in builders:
            builder.join()

    print(f"A build by {count} process(es): {seconds_of(run):.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--files", type=int, default=100_000)
    options = parser.parse_args()
    for section, size in [
        (checksums, options.rows),
        (digest, options.files),
        (sharing, 1),
        (sharing, 2),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            section(Path(folder), size)


if __name__ == "__main__":
    main()
