"""Results as Markdown."""

import os
import platform
import statistics
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from .peers import PEERS
from .trial import RINGFEED

PACKAGES = [
    *("ringfeed", "torch", "pyarrow", "numpy", "datasets", "polars"),
    *("tensorflow", "tensorflow-cpu", "tfrecord", "webdataset", "pillow"),
]


@dataclass
class Result:
    """One workload's outcome. The dicts are keyed by contender."""

    workload: str
    checked_rows: int | None = None
    rounds: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def median(self, contender: str, figure: str = "rows_per_second") -> float:
        return statistics.median(trial[figure] for trial in self.rounds[contender])


def machine() -> dict[str, str]:
    """The hardware, and the versions that are installed."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        versions += [f"{package} {d.version}" for d in metadata.distributions(name=package)][:1]
    return {
        "Hardware": f"{next(models, platform.machine())}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory / 2**30:.0f} GiB, {platform.system()} {platform.release()}",
        "Versions": ", ".join(versions),
    }


def section(result: Result) -> str:
    ranking = sorted(result.rounds, key=result.median, reverse=True)
    lines = [f"## {result.workload}", ""]
    if ranking:
        lines += [
            "| | rows/s | range | CPU s per million rows | peak MB | without mapped files |",
            "|---|--:|--:|--:|--:|--:|",
            *(_row(result, contender) for contender in ranking),
            "",
        ]
    notes = _ringfeed_notes(result, ranking) if RINGFEED in ranking else []
    if partial := [c for c in ranking if not all(t["whole_epochs"] for t in result.rounds[c])]:
        notes.append(f"Timed on part of the first epoch: {', '.join(partial)}.")
    notes += [f"Skipped {name}: {reason}." for name, reason in result.skipped.items()]
    notes += [f"**FAILED** {name}: {reason}" for name, reason in result.failed.items()]
    return "\n".join([*lines, *(f"- {note}" for note in notes), ""])


def _row(result: Result, contender: str) -> str:
    rates = [trial["rows_per_second"] for trial in result.rounds[contender]]
    is_loader = contender == RINGFEED or PEERS[contender].is_loader
    cells = [
        contender if is_loader else f"{contender} (not a loader)",
        f"{result.median(contender):,.0f}",
        f"{min(rates):,.0f} to {max(rates):,.0f}",
        f"{result.median(contender, 'cpu_seconds_per_million_rows'):,.2f}",
        f"{result.median(contender, 'peak_bytes') / 1e6:,.0f}",
        f"{result.median(contender, 'peak_bytes_without_files') / 1e6:,.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def _ringfeed_notes(result: Result, ranking: list[str]) -> list[str]:
    peers = [name for name in ranking if name != RINGFEED]
    loaders = [name for name in peers if PEERS[name].is_loader]
    notes = [
        f"ringfeed is **{result.median(RINGFEED) / result.median(rivals[0]):.2f}x** "
        f"the fastest {kind} ({rivals[0]})."
        for kind, rivals in [("loader", loaders), ("of any kind", peers)]
        if rivals
    ]
    own_cpu = result.median(RINGFEED, "own_cpu_microseconds_per_batch")
    first_batch = result.median(RINGFEED, "first_batch_seconds")
    return [
        *notes,
        f"ringfeed's training process spends {own_cpu:,.0f} µs of CPU per batch, "
        f"and has its first batch after {first_batch:.2f} s.",
        f"ringfeed's checksum of {result.checked_rows:,} rows matches an independent reading.",
    ]
