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
    total = files = 0
    for pid in _members():
        with suppress(FileNotFoundError, ProcessLookupError):
            sizes = rollup(pid)
            total, files = total + sizes.get("Pss", 0), files + sizes.get("Pss_File", 0)
    return total, total - files


def descendants() -> list[int]:
    return list(_members())[1:]


def rollup(pid: int) -> dict[str, int]:
    """One process's bytes by kind: Pss, Pss_Anon, Pss_File and so on."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
    return {key.rstrip(":"): int(size) * 1024 for key, size, _ in map(str.split, lines)}


def run_seconds(pid: int) -> float:
    """The CPU time of one process's live threads, finer than a clock tick."""
    stats = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in stats) / 1e9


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
