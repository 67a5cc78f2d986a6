"""Real processes: their lives, their deaths, and the memory that they share."""

import gc
import os
import signal
import threading
import time

import numpy as np
import pytest

from helpers.processes import children, is_alive, ring_bytes, wait_until
from helpers.writers import batches_of, flat, write_lines, write_parquet
from ringfeed import Loader, ReadError, WorkerError, read
from ringfeed.engine.timing import TASK_BYTES


@pytest.fixture
def records(tmp_path):
    if children():  # an earlier test's loader may be garbage that is not yet collected
        gc.collect()
    return read(write_lines(tmp_path / "data", [3000]))


def pid_of_worker():
    def transform(batch):
        time.sleep(0.005)
        return {"pid": os.getpid()}

    return transform


def test_one_file_keeps_every_worker_busy_and_they_persist(records):
    with Loader(records, 10, transform=pid_of_worker(), num_workers=2) as loader:
        assert children() == []
        epochs = [{int(batch["pid"]) for batch in loader} for _ in range(2)]
        assert epochs[0] | epochs[1] == set(children()) and len(children()) == 2
    assert children() == []
    assert len(list(loader)) == 300


def test_dropping_the_loader_stops_its_workers(records):
    gc.disable()
    try:
        batches = iter(Loader(records, 10, num_workers=2))
        batch = next(batches)
        assert len(children()) == 2
        del batches
        assert children() == []
    finally:
        gc.enable()
    assert batch["text"][1].as_py() == "1 x"


def test_workers_outlive_the_thread_that_started_them(records):
    with Loader(records, 100, num_workers=1) as loader:
        thread = threading.Thread(target=lambda: next(iter(loader)))
        thread.start()
        thread.join()
        workers = children()
        assert len(list(loader)) == 30 and children() == workers


def test_batches_in_the_training_process_are_views_of_the_ring(records):
    with Loader(records, 100, num_workers=1) as loader:
        address = next(iter(loader))["text"].buffers()[2].address
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "memfd:ringfeed" in line]
    assert any(int(start, 16) <= address < int(stop, 16) for start, stop in spans)


def test_a_list_of_more_than_the_rings_hold_is_intact(records):
    def widen(batch):
        return {"x": np.full(1 << 18, int(batch["text"][0].as_py().split()[0]), np.int32)}

    before = ring_bytes()
    with Loader(records, 6, transform=widen, num_workers=2) as loader:
        kept = list(loader)
        # Six groups are queued and one is being delivered. Either worker may have made all seven.
        lent, in_flight = 128 << 20, 7 * (TASK_BYTES + (1 << 20))
        assert ring_bytes() - before < lent + 2 * in_flight  # of 500 MiB: the rest came as copies
    assert all((batch["x"] == 6 * number).all() for number, batch in enumerate(kept))
    assert len(kept) == 500


def test_a_batch_larger_than_a_ring(records):
    def huge(batch):
        return {"x": np.full(40 << 20, len(batch) % 251, np.uint8)}

    with Loader(records, 1100, transform=huge, num_workers=1) as loader:
        kept = [batch["x"] for batch in loader]
    assert [(int(x.min()), int(x.max()), len(x)) for x in kept] == [
        (n % 251, n % 251, 40 << 20) for n in (1100, 1100, 800)
    ]


def test_early_breaks_leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr("ringfeed.order.rules.MIN_CHUNK_BYTES", 1 << 17)

    def usage():
        pids = [os.getpid(), *children()]
        resident = 0
        for pid in pids:
            with open(f"/proc/{pid}/statm") as statm:
                total, shared = map(int, statm.read().split()[1:3])
                resident += (total - shared) * 4096
        return pids, sum(len(os.listdir(f"/proc/{p}/fd")) for p in pids), resident + ring_bytes()

    records = read(write_parquet(tmp_path, [200_000], group=50_000), columns=["id", "x"])
    with Loader(
        records, 10_000, shuffle=True, shuffle_buffer_bytes=1 << 20, num_workers=2
    ) as loader:
        list(loader)
        for number in range(100):
            for _ in loader:
                break
            if number == 19:
                pids, descriptors, memory = usage()
        list(loader)
        after = usage()
    assert after[0] == pids and after[1] <= descriptors
    assert after[2] < memory + (16 << 20)  # leaking each pass's window would add 80 MiB


SCRIPT = """
    import os, signal, sys, ringfeed

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it

    def transform(batch):
        if batch["text"][0].as_py() != "0 ":
            sum(range(1 << 60))  # holds the GIL
        return batch

    loader = ringfeed.Loader(ringfeed.read(sys.argv[1]), 10, transform=transform, num_workers=2)
    batches = iter(loader)
    next(batches)
    fork = os.fork()
    if not fork:
        sys.stdin.read()
        os._exit(0)
    try:
        print("ready", flush=True)
        next(batches)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
        sys.stdin.read()
"""


def test_killing_the_parent_kills_busy_workers_though_a_fork_lives_on(scripts, records, tmp_path):
    with scripts.start(tmp_path, SCRIPT, tmp_path / "data") as script:
        assert script.stdout.readline() == "ready\n"
        workers = children(script.pid)
        script.kill()
        assert len(workers) == 2
        wait_until(lambda: not any(map(is_alive, workers)))


def test_ctrl_c_stops_the_workers(scripts, records, tmp_path):
    with scripts.start(tmp_path, SCRIPT, tmp_path / "data") as script:
        assert script.stdout.readline() == "ready\n"
        workers = children(script.pid)
        with open(f"/proc/{script.pid}/stat") as stat:  # it sleeps only inside next()
            wait_until(lambda: stat.seek(0) == 0 and ") S" in stat.read())
        os.kill(script.pid, signal.SIGINT)
        assert script.stdout.readline() == "interrupted\n"
        assert len(workers) == 2 and not any(map(is_alive, workers))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failing_transform_arrives_as_itself_in_its_turn(records, workers):
    class Odd(Exception):
        def __init__(self, row, reason):
            super().__init__(f"{row}: {reason}")
            self.row = row

    def fussy(batch):
        if batch["text"][0].as_py().startswith("1500 "):
            raise Odd(1500, "no")
        return batch

    seen = []
    with pytest.raises(Odd, match="1500: no") as caught:
        for batch in Loader(records, 10, transform=fussy, num_workers=workers):
            seen.append(batch)
    assert flat(batches_of(seen)) == list(range(1500)) and caught.value.row == 1500
    assert not workers or "in fussy" in str(caught.value.__cause__)
    assert children() == []


def test_stop_iteration_in_a_transform_does_not_end_the_epoch_in_silence(records):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Loader(records, 10, transform=lambda batch: next(iter(())), num_workers=0))


def test_a_read_error_comes_after_the_rows_before_it(tmp_path):
    write_lines(tmp_path, [2000])
    (tmp_path / "part-001.txt").write_bytes(b"\xff\n")
    seen = []
    with pytest.raises(ReadError, match=r"part-001\.txt, line 1"):
        for batch in Loader(read(tmp_path), 10, num_workers=2):
            seen.append(batch)
    assert flat(batches_of(seen)) == list(range(2000))


def test_a_killed_worker_is_an_error_when_restarts_are_off(records):
    def die(batch):
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(WorkerError, match=r"SIGKILL in the transform stage.*part-000\.txt, offset"):
        list(Loader(records, 10, transform=die, num_workers=1, max_restarts=0))
    assert children() == []


def test_a_function_that_cannot_be_sent_says_so(records):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="num_workers=0"):
        list(Loader(records, 10, transform=lambda batch: lock and batch, num_workers=1))
