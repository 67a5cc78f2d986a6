"""CPU time and memory of this process and all its descendants, from Linux's /proc."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Memory(NamedTuple):
    """Bytes of PSS, which counts a shared page once."""

    total: int
    without_files: int


class _Stat(NamedTuple):
    parent: int
    cpu_ticks: int


def cpu_seconds() -> float:
    """User and system time, with that of descendants that have ended."""
    ticks = sum(stat.cpu_ticks for stat in _members().values())
    return ticks / os.sysconf("SC_CLK_TCK")


def memory() -> Memory:
    total = files = 0
    for pid in _members():
        with suppress(FileNotFoundError, ProcessLookupError):
            sizes = rollup(pid)
            total += sizes.get("Pss", 0)
            files += sizes.get("Pss_File", 0)
    return Memory(total, without_files=total - files)


def descendants() -> list[int]:
    return [pid for pid in _members() if pid != os.getpid()]


def rollup(pid: int) -> dict[str, int]:
    """One process's bytes by kind: Pss, Pss_Anon, Pss_File and so on."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
    return {key.rstrip(":"): int(size) * 1024 for key, size, _ in map(str.split, lines)}


def run_seconds(pid: int) -> float:
    """The CPU time of one process's live threads, finer than a clock tick."""
    nanoseconds = 0
    for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        running, _waiting, _timeslices = path.read_text().split()
        nanoseconds += int(running)
    return nanoseconds / 1e9


def _members() -> dict[int, _Stat]:
    """This process and its descendants, by id."""
    stats = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            stats[int(pid)] = _stat(int(pid))
    members = [os.getpid()]
    for parent in members:
        members += [pid for pid, stat in stats.items() if stat.parent == parent]
    return {pid: stats[pid] for pid in members}


def _stat(pid: int) -> _Stat:
    """The command's name may hold spaces and brackets, so fields are counted from its end."""
    _, _, after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
    _state, parent, *rest = after_name.split()
    user, system, children_user, children_system = map(int, rest[9:13])
    return _Stat(int(parent), cpu_ticks=user + system + children_user + children_system)
