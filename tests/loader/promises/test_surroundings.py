"""Workers under a process's limits, odd paths, stalls, and users' code that ends or forks."""

import copy
import io
import os
import signal
import sys
import tarfile
import threading
import time

import numpy as np
import pyarrow as pa
import pytest

from helpers.processes import children, is_alive, wait_until
from helpers.writers import write_lines
from ringfeed import Loader, WorkerError, read


@pytest.fixture
def records(tmp_path):
    return read(write_lines(tmp_path / "data", [3000]))


class Calls:
    """Unpickling it calls a function, as a worker starts."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_worker_that_hangs_as_it_starts_is_past_the_timeout(records):
    hung = Calls(time.sleep, 3600)
    loader = Loader(records, 10, transform=lambda b, _=hung: b, num_workers=1, timeout=0.3)
    with pytest.raises(WorkerError, match=r"s starting .* past timeout=0.3"):
        list(loader)
    assert children() == []


def test_a_worker_that_hangs_as_it_starts_is_warned_of(records, monkeypatch):
    monkeypatch.setattr("ringfeed.workers.processes.STALL_SECONDS", 0.1)
    slow = Calls(time.sleep, 1)
    with (
        Loader(records, 1000, transform=lambda b, _=slow: b, num_workers=1) as loader,
        pytest.warns(RuntimeWarning, match=r"s starting .* Pass timeout="),
    ):
        assert len(list(loader)) == 3


def test_slow_imports_are_no_stall(records):
    def compute():
        while time.process_time() < 1.5:
            pass

    slow = Calls(compute)
    with Loader(records, 1000, transform=lambda b, _=slow: b, num_workers=1, timeout=1) as loader:
        assert len(list(loader)) == 3


def test_a_worker_that_is_stopped_between_tasks_is_past_the_timeout(records):
    loader = Loader(records, 1000, num_workers=1, timeout=1)
    list(loader)
    pool = loader._feeder._workers.scheduler.pool
    wait_until(lambda: not pool.has_tasks)
    os.kill(children()[0], signal.SIGSTOP)
    loader.set_epoch(7)
    with pytest.raises(WorkerError, match="past timeout=1"):
        list(loader)
    assert children() == []


LIMITED = """
    import resource, sys
    import ringfeed

    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]), int(sys.argv[2])))
    loader = ringfeed.Loader(ringfeed.read(sys.argv[1]), 1000, shuffle=True, num_workers=1)
    try:
        print(len({text for batch in loader for text in batch["text"].to_pylist()}))
    except OSError as error:
        print(error)
"""


@pytest.mark.parametrize("limit", [1 << 40, (20 << 20) + 1000])
def test_workers_run_under_a_limit_on_file_size(scripts, tmp_path, limit):
    assert (
        scripts.output_of(tmp_path, LIMITED, write_lines(tmp_path / "data", [3000]), limit)
        == "3000"
    )


@pytest.mark.parametrize("limit", [100_000, 1 << 20])
def test_a_limit_on_file_size_that_leaves_no_room_is_named(scripts, tmp_path, limit):
    (tmp_path / "a.txt").write_text("".join(f"{i:0999}\n" for i in range(8000)))
    assert "Raise `ulimit -f`" in scripts.output_of(tmp_path, LIMITED, tmp_path / "a.txt", limit)


@pytest.mark.parametrize("suffix", ["npy", "arrow"])
def test_a_file_too_large_to_map_under_a_limit_on_data_is_read(scripts, tmp_path, suffix):
    """The files are sparse, so they cost no time."""
    rows, path = 1 << 30, tmp_path / f"x.{suffix}"
    values = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.int64, (rows,))
    values[:3] = 4, 5, 6
    if suffix == "arrow":
        batch = pa.record_batch({"x": values})
        with open(path, "wb") as file, pa.ipc.new_file(Sparse(file), batch.schema) as writer:
            writer.write_batch(batch)
    source = """
        import resource, sys
        import ringfeed

        resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
        for workers in 0, 1:
            with ringfeed.Loader(ringfeed.read(sys.argv[1]), 4, num_workers=workers) as loader:
                print(*next(iter(loader))[0].to_pylist())
    """
    assert scripts.output_of(tmp_path, source, path).split() == ["4", "5", "6", "0"] * 2


def test_the_training_process_keeps_no_pages_of_its_look_at_large_rows(scripts, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for row in range(8):
            member = tarfile.TarInfo(f"{row}.bin")
            member.size = 8 << 20
            archive.addfile(member, io.BytesIO(bytes(member.size)))
    source = """
        import sys
        from pathlib import Path
        import pyarrow
        import ringfeed

        def private_kib():
            return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])

        records = ringfeed.read(sys.argv[1])
        records.head(2)
        with ringfeed.Loader(records, 1, num_workers=1) as loader:
            next(iter(loader))
            before = private_kib()
            pyarrow.default_memory_pool().release_unused()
            print(before - private_kib())
    """
    assert int(scripts.output_of(tmp_path, source, tmp_path / "a.tar")) < 8 << 10


class Sparse(io.RawIOBase):
    """A file that takes all but the first page of a write for zeros."""

    def __init__(self, file):
        self.file = file

    def writable(self):
        return True

    def write(self, data):
        written = self.file.write(memoryview(data)[:4096])
        self.file.seek(len(data) - written, os.SEEK_CUR)
        return len(data)


@pytest.mark.parametrize("ending", ["close", "kill", "crash"])
def test_a_transforms_children_end_with_its_worker(scripts, tmp_path, ending):
    source = """
        import os, signal, subprocess, sys, time
        import ringfeed

        class Helped:
            def __init__(self):
                self.program = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
                self.fork = os.fork()
                if not self.fork:
                    os.close(1)
                    time.sleep(600)

            def __call__(self, batch):
                return {"pids": [os.getpid(), self.program.pid, self.fork]}

        records = ringfeed.read(sys.argv[1])
        with ringfeed.Loader(records, 1, transform=Helped, num_workers=1, max_restarts=0) as loader:
            batches = iter(loader)
            pids = next(batches)["pids"].tolist()
            print(*pids, flush=True)
            if sys.argv[2] == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if sys.argv[2] == "crash":
                os.kill(pids[0], signal.SIGKILL)
                list(batches)
    """
    data = write_lines(tmp_path / "data", [30_000])
    with scripts.start(tmp_path, source, data, ending) as script:
        pids = [int(pid) for pid in script.stdout.readline().split()]
        script.wait()
    assert len(pids) == 3
    wait_until(lambda: not any(map(is_alive, pids)))


def test_closing_from_another_thread_ends_the_pass(records, tmp_path):
    def hang(batch):
        (tmp_path / "begun").touch()
        time.sleep(3600)

    loader, errors = Loader(records, 10, transform=hang, num_workers=1), []

    def consume():
        try:
            list(loader)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=consume)
    thread.start()
    wait_until((tmp_path / "begun").exists)
    loader.close()
    thread.join()
    assert [type(error) for error in errors] == [RuntimeError] and "was closed" in str(errors[0])
    assert children() == []


def test_sys_exit_in_a_transform_is_named(records):
    loader = Loader(
        records, 10, transform=lambda _: sys.exit("no vocabulary"), num_workers=1, max_restarts=0
    )
    named = r"called sys.exit\('no vocabulary'\) in the transform stage.* is used up.$"
    with pytest.raises(WorkerError, match=named):
        list(loader)


def test_a_breakpoint_in_a_worker_says_how_to_debug(records, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    with pytest.raises(RuntimeError, match="num_workers=0"):
        list(Loader(records, 10, transform=lambda _: breakpoint(), num_workers=1))


def test_the_current_folder_shadows_no_module_in_a_worker(records, tmp_path, monkeypatch):
    for name in ("operator", "json", "marshal"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    assert sum(map(len, Loader(records, 1000, num_workers=1))) == 3000


def test_a_long_import_path_reaches_the_workers(records, monkeypatch):
    padding = [f"/no/such/folder/{number:080}" for number in range(3000)]
    monkeypatch.setattr(sys, "path", sys.path + padding)
    with Loader(records, 3000, transform=lambda _: {"n": len(sys.path)}, num_workers=1) as loader:
        assert next(iter(loader))["n"] == len(sys.path)


@pytest.mark.parametrize("workers", [0, 1])
def test_dropping_a_shallow_copy_leaves_the_original_running(records, workers):
    with Loader(records, 100, num_workers=workers) as loader:
        rows = 0
        for batch in loader:
            copy.copy(loader)
            rows += len(batch)
    assert rows == 3000


@pytest.mark.parametrize("workers", [0, 1])
def test_a_fork_is_refused_its_parents_pass_and_can_begin_its_own(scripts, tmp_path, workers):
    source = """
        import os, sys
        import ringfeed

        loader = ringfeed.Loader(ringfeed.read(sys.argv[1]), 10, num_workers=int(sys.argv[2]))
        batches = iter(loader)
        next(batches)
        if not os.fork():
            try:
                next(batches)
            except RuntimeError as error:
                print("parent's pass" in str(error), sum(map(len, loader)), flush=True)
            os._exit(0)
        os.wait()
        print(10 + sum(map(len, batches)))
    """
    data = write_lines(tmp_path / "data", [6000])
    assert scripts.output_of(tmp_path, source, data, workers).split() == ["True", "6000", "6000"]


def test_segments_for_batches_stay_small_whatever_the_shuffle_buffer(records):
    """Each is pinned whole."""
    options = {"shuffle": True, "shuffle_buffer_bytes": 8 << 30, "num_workers": 1}
    with Loader(records, 100, **options) as loader:
        batch = next(iter(loader))
        lent = loader._feeder._workers.scheduler.pool.ledger._lent
        assert len(batch) == 100 and {block.segment_size for block in lent} == {32 << 20}


def test_a_waking_worker_does_not_take_the_loops_core(records):
    def policy(batch):
        return {"policy": [os.sched_getscheduler(0), os.nice(0)]}

    with Loader(records, 10, transform=policy, num_workers=1) as loader:
        assert next(iter(loader))["policy"].tolist() == [3, os.nice(0)]  # SCHED_BATCH
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
