"""Pythons and systems that lack some of what this one has, which the tests hide."""

import errno
import fcntl
import json
import os
import select
import subprocess
import sys

import pytest

from helpers.processes import start_script
from helpers.writers import write_parquet
from ringfeed.runtime import system

# As `sitecustomize`, this reaches the workers too.
BUILT_FOR_OLD_GLIBC = """
import fcntl, mmap, os, signal

for module, prefixes in {
    os: ("memfd_create", "MFD_", "pidfd_open", "P_PIDFD", "copy_file_range", "getrandom"),
    fcntl: ("F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_", "F_SETSIG", "F_SETPIPE_SZ", "F_OFD_"),
    mmap: ("MAP_NORESERVE", "MADV_FREE"),
    signal: ("pidfd_send_signal",),
}.items():
    for name in dir(module):
        if name.startswith(prefixes):
            delattr(module, name)
"""

WITH_WORKERS = """
    import json, os, ringfeed

    def mark(batch):
        return {"id": batch["id"], "has": [hasattr(os, "memfd_create")] * len(batch)}

    loader = ringfeed.Loader(ringfeed.read("data"), 16, transform=mark, num_workers=1)
    batches = list(loader)
    assert not any(batch["has"].any() for batch in batches)
    print(json.dumps([row for batch in batches for row in batch["id"].tolist()]))
"""

# The libraries load first, as they have builds of their own for each system.
NOT_LINUX = """
    import json, mmap, os, pkgutil, select, signal, socket, sys
    import torch, pyarrow.parquet

    sys.platform = "darwin"
    sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
    for module, prefixes in {
        os: ("memfd_", "MFD_", "pidfd_", "sched_", "posix_f", "register_at_fork"),
        mmap: ("MAP_NORESERVE", "MAP_POPULATE", "MADV_"),
        select: ("epoll", "EPOLL"),
        signal: ("pidfd_", "SIGRT"),
        socket: ("MSG_NOSIGNAL",),
    }.items():
        for name in dir(module):
            if name.startswith(prefixes):
                delattr(module, name)

    import ringfeed, ringfeed_readers

    for package in (ringfeed, ringfeed_readers):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not found.name.endswith("__main__"):
                __import__(found.name)

    records = ringfeed.read("data")
    try:
        list(ringfeed.Loader(records, 16, num_workers=1))
    except OSError as error:
        print(error)
    loader = ringfeed.Loader(records, 16, shuffle=True, tensors=["id"])
    print(json.dumps(sorted(row for batch in loader for row in batch["id"].tolist())))
    assert loader.stats().rows == records.count()
"""


def output_of(folder, source, **options):
    write_parquet(folder / "data", [70, 30])
    with start_script(folder, source, cwd=folder, **options) as script:
        lines = script.stdout.read().splitlines()
    assert script.returncode == 0
    return lines


def test_workers_run_on_a_python_that_was_built_for_an_old_glibc(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BUILT_FOR_OLD_GLIBC)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    (rows,) = output_of(tmp_path, WITH_WORKERS, env={**os.environ, "PYTHONPATH": path})
    assert json.loads(rows) == list(range(100))


def test_another_system_reads_and_loads_without_workers(tmp_path):
    refusal, rows = output_of(tmp_path, NOT_LINUX)
    assert "num_workers=0" in refusal
    assert json.loads(rows) == list(range(100))


def test_a_memory_file_cannot_shrink_and_is_not_inherited():
    with open(system.memory_file(8192), "r+b") as file:
        assert os.fstat(file.fileno()).st_size == 8192
        assert fcntl.fcntl(file, fcntl.F_GETFD) == fcntl.FD_CLOEXEC
        with pytest.raises(PermissionError):
            file.truncate(4096)


def test_a_memory_file_fails_with_the_systems_error():
    source = """
import resource
from ringfeed.runtime import system

resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
try:
    system.memory_file(4096)
except OSError as error:
    print(error.errno)
"""
    assert int(subprocess.check_output([sys.executable, "-c", source])) == errno.EMFILE


def test_an_exit_watch_is_readable_once_its_process_has_ended():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        if tuple(map(int, os.uname().release.split(".")[:2])) < (5, 3):
            pytest.skip("needs Linux 5.3")
        watch = system.exit_watch(process.pid)
        assert not select.select([watch], [], [], 0)[0]
        process.stdin.close()
        assert select.select([watch], [], [])[0]
        os.close(watch)
    assert system.exit_watch(process.pid) is None
