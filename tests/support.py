"""Data with row ids, and ways to look at loaders and processes from outside."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def write_lines(folder, sizes, width=0):
    """Shards of lines that each start with the row's number."""
    folder.mkdir(exist_ok=True)
    first = 0
    for shard, size in enumerate(sizes):
        lines = (f"{i} {'x' * (width + i % 7)}\n" for i in range(first, first + size))
        (folder / f"part-{shard:03}.txt").write_text("".join(lines))
        first += size
    return folder


def write_parquet(folder, sizes, group=100):
    folder.mkdir(exist_ok=True)
    first = 0
    for shard, size in enumerate(sizes):
        numbers = np.arange(first, first + size)
        table = pa.table({"id": numbers, "x": numbers / 2, "name": [f"r{i}" for i in numbers]})
        pq.write_table(table, folder / f"part-{shard:03}.parquet", row_group_size=group)
        first += size
    return folder


def ids_of(batch):
    if isinstance(batch, dict):
        return batch["id"].tolist()
    if "id" in batch.schema.names:
        return [i[0] if isinstance(i, list) else i for i in batch["id"].to_pylist()]
    return [int(text.split()[0]) for text in batch["text"].to_pylist()]


def batches_of(loader):
    return [ids_of(batch) for batch in loader]


def flat(batches):
    return [i for batch in batches for i in batch]


def children(pid=None):
    """The live workers of a process."""
    found = []
    for task in Path(f"/proc/{pid or os.getpid()}/task").iterdir():
        found += map(int, (task / "children").read_text().split())
    return sorted(p for p in found if b"ringfeed.worker" in _read(f"/proc/{p}/cmdline"))


def is_alive(pid):
    stat = _read(f"/proc/{pid}/stat")
    return bool(stat) and stat.rsplit(b") ", 1)[1][:1] not in b"ZX"


def ring_bytes():
    """The memory behind this process's ring files."""
    files = {}
    for fd in os.listdir("/proc/self/fd"):
        path = f"/proc/self/fd/{fd}"
        if os.path.exists(path) and "memfd:ringfeed" in os.readlink(path):
            stat = os.stat(path)
            files[stat.st_ino] = stat.st_blocks * 512
    return sum(files.values())


def _read(path):
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def start_script(folder, source, *arguments, **options):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    command = [sys.executable, script, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
