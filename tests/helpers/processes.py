"""Ways to look at loaders' processes from outside."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path


def children(pid=None):
    """The live workers of a process. By parent, as a thread's list moves when it ends."""
    parent = b"%d" % (pid or os.getpid())
    found = (p for p in os.listdir("/proc") if p.isdigit() and _stat(p)[1:2] == [parent])
    return sorted(int(p) for p in found if b"ringfeed.worker" in _read(f"/proc/{p}/cmdline"))


def is_alive(pid):
    return _stat(pid)[:1] not in ([], [b"Z"], [b"X"])


def _stat(pid):
    """A process's state, parent and so on, or nothing if it has gone."""
    return _read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()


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
