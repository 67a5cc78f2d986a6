"""Measure how fast batches reach a GPU, and how long a training step waits for them."""

import argparse
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from .harness import report
from .harness.trial import OFFLINE, verify
from .peers import PEERS
from .workloads import WORKLOADS
from .workloads.common import DENSE, SPARSE

TENSORS, CLICKS = WORKLOADS["tensors_arrow"], WORKLOADS["clicks_parquet"]
LEAST_OF_BARE_COPY = 0.8
MOST_WAITING = 0.01
BUCKETS = 1 << 18
ENDLESS = 1 << 40

Batch = dict[str, torch.Tensor]


class Clock:
    """The device's time. A mark is taken when the device reaches it, not when it is queued."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"

    def mark(self) -> Any:
        if not self._is_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, start: Any, end: Any) -> float:
        """Seconds. It waits for the device to reach `end`."""
        if not self._is_cuda:
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000


def gigabytes_per_second(batches: Iterator[Batch], clock: Clock, seconds: float) -> float:
    """The clock stops when the last copy has ended. The first of two laps warms up."""
    next(batches)
    for _ in range(2):
        size, start, deadline = 0, clock.mark(), time.perf_counter() + seconds
        while not size or time.perf_counter() < deadline:
            size += next(batches)["image"].nbytes
        elapsed = clock.between(start, clock.mark())
    return size / elapsed / 1e9


def time_steps(
    batches: Iterator[Batch], step: Callable[[Batch], None], clock: Clock, seconds: float
) -> tuple[float, float]:
    """Seconds per step, and the share of them that the device stood idle for a batch.

    Marks are queued before and after each `next()`, and read only at the end. Where the device
    still has work they fall together, however long the host takes. A late copy parts them.
    """
    step(next(batches))
    for _ in range(2):
        waits, deadline = [], time.perf_counter() + seconds
        while not waits or time.perf_counter() < deadline:
            asked = clock.mark()
            batch = next(batches)
            waits.append((asked, clock.mark()))
            step(batch)
        first_asked, _ = waits[0]
        elapsed = clock.between(first_asked, clock.mark())
    return elapsed / len(waits), sum(clock.between(*wait) for wait in waits) / elapsed


class ClickModel(nn.Module):
    """In DLRM's shape: embeddings and an MLP, their pairwise products, and a second MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(BUCKETS, width)
        self.bottom = _mlp(len(DENSE), 4 * width, 2 * width, width)
        self.top = _mlp(width + (len(SPARSE) + 1) ** 2, *(n * width for n in (8, 8, 4, 2)), 1)

    def forward(self, batch: Batch) -> torch.Tensor:
        dense = self.bottom(batch["dense"].log1p())
        vectors = torch.cat([dense[:, None], self.table(batch["sparse"] % BUCKETS)], dim=1)
        products = (vectors @ vectors.mT).flatten(1) / dense.shape[1]
        logits = self.top(torch.cat([dense, products], dim=1)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, batch["label"].float())


def _mlp(*sizes: int) -> nn.Module:
    layers = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _bare_copies(like: torch.Tensor, device: torch.device) -> Iterator[Batch]:
    host = torch.ones(like.shape, dtype=like.dtype, pin_memory=device.type == "cuda")
    target = torch.empty_like(host, device=device)
    while True:
        yield {"image": target.copy_(host, non_blocking=True)}


def _dataloader(files: list[str], workers: int, device: torch.device) -> Iterator[Batch]:
    """The tuned peer. Its shards are listed many times, so that no worker lacks one or stops."""
    peer: Any = PEERS["torch_tuned"].build(TENSORS, files * workers * 1000)()
    loader = DataLoader(
        peer.dataset,
        batch_size=None,
        num_workers=workers,
        prefetch_factor=peer.prefetch_factor,
        pin_memory=device.type == "cuda",
    )
    while True:
        for batch in loader:
            yield {"image": batch["image"].to(device, non_blocking=True)}


def _delivery(options: argparse.Namespace, clock: Clock) -> Iterable[str]:
    TENSORS.write(options.data, options.scale)
    files, device, workers = TENSORS.files(options.data), options.device, options.workers
    make_loader = partial(TENSORS.loader, files, num_workers=workers, device=device)
    with make_loader() as loader:
        like = next(iter(loader))["image"]
        rows = verify(TENSORS, ({"image": batch["image"].cpu()} for batch in loader), files)

    def ours() -> Iterator[Batch]:
        with make_loader(steps_per_epoch=ENDLESS) as loader:
            yield from loader

    contenders: dict[str, Callable[[], Any]] = {
        "bare pinned copy": lambda: _bare_copies(like, device),
        "ringfeed": ours,
        "DataLoader(pin_memory=True)": lambda: _dataloader(files, workers, device),
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for name in list(contenders) * options.rounds:
        with closing(contenders[name]()) as batches:
            rates[name].append(gigabytes_per_second(batches, clock, options.seconds))

    yield f"## {TENSORS.name}\n"
    yield "| | GB/s | range | of the bare copy | target |\n|---|--:|--:|--:|---|"
    for name, rounds in rates.items():
        rate = statistics.median(rounds)
        share = rate / statistics.median(rates["bare pinned copy"])
        verdict = _verdict(share >= LEAST_OF_BARE_COPY, device)
        target = f"at least {LEAST_OF_BARE_COPY:.0%}: {verdict}" if name == "ringfeed" else ""
        spread = f"{min(rounds):.2f} to {max(rounds):.2f}"
        yield f"| {name} | {rate:.2f} | {spread} | {share:.0%} | {target} |"
    yield f"\n- ringfeed's checksum of {rows:,} rows, read back, matches an independent reading.\n"


def _waiting(options: argparse.Namespace, clock: Clock) -> Iterable[str]:
    CLICKS.write(options.data, options.scale)
    model = ClickModel(options.width).to(options.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch: Batch) -> None:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()

    loader = CLICKS.loader(
        CLICKS.files(options.data),
        steps_per_epoch=ENDLESS,
        num_workers=options.workers,
        device=options.device,
    )
    rounds = []
    for _ in range(options.rounds):
        with loader, closing(iter(loader)) as batches:
            kept = list(islice(batches, 8))
            fed, idle = time_steps(batches, step, clock, options.seconds)
        alone, _ = time_steps(cycle(kept), step, clock, options.seconds)
        rounds.append((fed, alone, idle, 1 - alone / fed))
    fed_steps, lone_steps, idles, losses = zip(*rounds, strict=True)

    yield f"## {CLICKS.name}\n"
    yield "| | share of a step | range | target |\n|---|--:|--:|---|"
    for name, shares in {"waiting for a batch": idles, "lost to loading in all": losses}.items():
        share = statistics.median(shares)
        target = f"under {MOST_WAITING:.0%}: {_verdict(share < MOST_WAITING, options.device)}"
        yield f"| {name} | {share:.2%} | {min(shares):.2%} to {max(shares):.2%} | {target} |"
    yield (
        f"\n- A step of {CLICKS.batch_size:,} rows at width {options.width} takes "
        f"{statistics.median(fed_steps) * 1000:.2f} ms from ringfeed, and "
        f"{statistics.median(lone_steps) * 1000:.2f} ms on batches that are already on the device."
    )


def _verdict(met: bool, device: torch.device) -> str:
    if device.type != "cuda":
        return "for a GPU only"
    return "met" if met else "**missed**"


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    if options.device.type == "cuda" and not torch.cuda.is_available():
        print("PyTorch finds no GPU. To try the code without one: --device cpu", file=sys.stderr)
        return 1
    os.environ.update(OFFLINE)
    is_cuda = options.device.type == "cuda"
    setting = report.machine() | {
        "Device": torch.cuda.get_device_name() if is_cuda else "the CPU, so nothing is pinned",
        "Method": f"{options.workers} workers, data at scale {options.scale:g}, "
        f"medians of {options.rounds} rounds of at least {options.seconds:g} s",
    }
    print(*(f"- {key}: {value}" for key, value in setting.items()), "", sep="\n", flush=True)
    for section in (_delivery, _waiting):
        print(*section(options, Clock(options.device)), sep="\n", flush=True)
    return 0


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--workers", type=int, default=14, help="for ringfeed and DataLoader alike")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the code")
    add("--scale", type=float, default=1.0, help="size of the data")
    add("--rounds", type=int, default=3, help="turns for each contender")
    add("--seconds", type=float, default=4.0, help="of warm-up in a turn, then of measuring")
    add("--width", type=int, default=128, help="of the click model's embeddings and layers")
    add("--data", type=Path, default=Path(__file__).parent / "data", help="where the data is kept")
    options = parser.parse_args(arguments)
    for name in ("workers", "scale", "rounds", "seconds", "width"):
        if not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name} must be a positive number")
    options.device = torch.device(options.device)
    return options


if __name__ == "__main__":
    sys.exit(main())
