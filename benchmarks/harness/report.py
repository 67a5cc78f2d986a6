"""Results as Markdown."""

import os
import platform
import statistics
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from ..peers import PEERS
from ..workloads import WORKLOADS
from .trial import RINGFEED

PACKAGES = [
    *("ringfeed", "torch", "pyarrow", "numpy", "datasets", "polars"),
    *("tensorflow", "tensorflow-cpu", "tfrecord", "webdataset", "pillow", "s3fs", "zstandard"),
    *("spdl", "grain", "simplejpeg", "cykooz.resizer", "opencv-python-headless", "litdata"),
    *("daft", "pylance", "isal", "pyspng-seunglab", "torchvision"),
]


@dataclass
class Result:
    """One workload's outcome. The dicts are keyed by contender."""

    workload: str
    checked_rows: int | None = None
    rounds: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    pruned: list[str] = field(default_factory=list)

    def median(self, contender: str, figure: str = "rows_per_second") -> float:
        """Over the rounds that measured it."""
        figures = [trial[figure] for trial in self.rounds[contender]]
        return statistics.median(value for value in figures if value is not None)

    def fastest(self, *, loader: bool) -> str | None:
        """The fastest peer among loaders, or of any kind."""
        peers = [p for p in self.rounds if p != RINGFEED and (PEERS[p].is_loader or not loader)]
        return max(peers, key=self.median, default=None)

    def title(self, contender: str) -> str:
        if contender == "torch_plain" and self.workload == "images_tar":
            return "WebDataset"
        return contender if contender == RINGFEED else PEERS[contender].title

    def ratio(self, peer: str) -> float:
        return self.median(RINGFEED) / self.median(peer)

    def baseline(self) -> str | None:
        """The peer that most people use for the workload, if that was timed."""
        peer = WORKLOADS[self.workload].baseline
        return peer if peer in self.rounds else None

    def outclassed(self) -> list[str]:
        """Loaders under half the best loader's rate, and other peers under half the best's."""
        return [
            name
            for name in self.rounds
            if name not in (RINGFEED, self.baseline())
            and 2 * self.median(name) < self.median(self.fastest(loader=PEERS[name].is_loader))
        ]

    def partly_timed(self) -> list[str]:
        return [c for c in self.rounds if not all(t["whole_epochs"] for t in self.rounds[c])]


def machine() -> dict[str, str]:
    """The hardware, and the versions that are installed."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = (line.partition(":") for line in lines)
    models = (value.strip() for key, _, value in fields if key.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return {
        "Hardware": f"{next(models, platform.machine())}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory / 2**30:.0f} GiB, {platform.system()} {platform.release()}",
        "Versions": ", ".join(versions),
    }


def table(header: list[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """The columns in `left` hold names, and the rest figures."""
    rule = ["---" if n in left else "--:" for n in range(len(header))]
    return "\n".join(map(row, [header, rule, *rows]))


def row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def compact(number: float) -> str:
    """To three figures, as in 638, 10.2k and 1.65M."""
    number = float(f"{number:.3g}")
    if number >= 1e6:
        return f"{number / 1e6:g}M"
    if number >= 1e3:
        return f"{number / 1e3:g}k"
    return f"{number:g}"


def section(result: Result) -> str:
    ranking = sorted(result.rounds, key=result.median, reverse=True)
    lines = [f"## {result.workload}", ""]
    if ranking:
        header = ["", "rows/s", "range", "CPU s per million rows", "peak MB", "without files"]
        lines += [table(header, (_row(result, contender) for contender in ranking)), ""]
    notes = _ringfeed_notes(result) if RINGFEED in ranking else []
    if partial := result.partly_timed():
        notes.append(f"Timed on part of the first epoch: {', '.join(partial)}.")
    if result.pruned:
        notes.append(f"One round only, being under half the best: {', '.join(result.pruned)}.")
    notes += [f"Skipped {name}: {reason}." for name, reason in result.skipped.items()]
    notes += [f"**FAILED** {name}: {reason}" for name, reason in result.failed.items()]
    return "\n".join([*lines, *(f"- {note}" for note in notes), ""])


def _row(result: Result, contender: str) -> list[str]:
    rates = [trial["rows_per_second"] for trial in result.rounds[contender]]
    is_loader = contender == RINGFEED or PEERS[contender].is_loader
    return [
        contender if is_loader else f"{contender} (not a loader)",
        f"{result.median(contender):,.0f}",
        f"{min(rates):,.0f} to {max(rates):,.0f}",
        f"{result.median(contender, 'cpu_seconds_per_million_rows'):,.2f}",
        f"{result.median(contender, 'peak_bytes') / 1e6:,.0f}",
        f"{result.median(contender, 'peak_bytes_without_files') / 1e6:,.0f}",
    ]


def _ringfeed_notes(result: Result) -> list[str]:
    notes = [
        f"ringfeed is **{result.ratio(rival):.2f}x** the fastest {kind} ({rival})."
        for kind in ("loader", "of any kind")
        if (rival := result.fastest(loader=kind == "loader"))
    ]
    if baseline := result.baseline():
        notes.append(f"ringfeed is **{result.ratio(baseline):.2f}x** {baseline}.")
    checked = [name for name, rounds in result.rounds.items() if "rows" in rounds[0]]
    own_cpu = result.median(RINGFEED, "own_cpu_microseconds_per_batch")
    first_batch = result.median(RINGFEED, "first_batch_seconds")
    return [
        *notes,
        f"ringfeed's training process spends {own_cpu:,.0f} µs of CPU per batch, "
        f"and has its first batch after {first_batch:.2f} s.",
        f"An epoch of {result.checked_rows:,} rows matches an independent reading: "
        f"{', '.join([RINGFEED, *checked])}.",
    ]
