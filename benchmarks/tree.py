"""CPU time and memory of this process and all its descendants, from Linux's /proc."""

import os
from contextlib import suppress
from pathlib import Path


def cpu_seconds() -> float:
    """User and system time, with that of descendants that have ended."""
    ticks = sum(int(field) for stat in _members().values() for field in stat[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def memory() -> tuple[int, int]:
    """Bytes of PSS, which counts a shared page once: in all, and without mapped files."""
    sizes = {"Pss:": 0, "Pss_File:": 0}
    for pid in _members():
        with suppress(FileNotFoundError, ProcessLookupError):
            for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
                key, kibibytes, *_ = line.split()
                if key in sizes:
                    sizes[key] += int(kibibytes) * 1024
    return sizes["Pss:"], sizes["Pss:"] - sizes["Pss_File:"]


def _members() -> dict[int, list[str]]:
    """For each process of the tree, the fields of its `stat` that follow the command's name."""
    stats = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
            stats[int(pid)] = fields.decode().split()
    members = [os.getpid()]
    for parent in members:
        members += [pid for pid, stat in stats.items() if int(stat[1]) == parent]
    return {pid: stats[pid] for pid in members}
