"""Workers that die or stall. RINGFEED_KILLS=100 makes the chaos run long."""

import os
import random
import signal
import time
from contextlib import suppress

import pytest

import ringfeed
from helpers.datasets import plain
from helpers.processes import children
from helpers.writers import batches_of, flat, ids_of, write_gzip, write_lines
from ringfeed import Loader, WorkerError, read
from ringfeed_readers.formats.lines import LinesFormat

KILLS_PER_EPOCH = 3


def test_a_dead_worker_is_replaced_and_kept_batches_stay_whole(tmp_path):
    records, flag = read(write_gzip(tmp_path, [9000, 9000])), str(tmp_path / "died")
    options = {"shuffle": True, "shuffle_buffer_bytes": 20_000}
    expected = batches_of(Loader(records, 100, num_workers=0, **options))
    fatal = expected[90][0]

    def die_once(batch):
        if batch["text"][0].as_py().split()[0] == str(fatal) and not os.path.exists(flag):
            os.mkdir(flag)
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    loader = Loader(records, 100, num_workers=2, transform=die_once, **options)
    with loader, pytest.warns(RuntimeWarning, match="SIGKILL") as caught:
        kept = list(loader)
        assert len(children()) == 2
    assert batches_of(kept) == expected and len(caught) == 1


def test_chaos_leaves_the_stream_unchanged(tmp_path):
    """Workers are killed at random steps, and once each as they read and as they transform."""
    trainer = os.getpid()

    def die_once(stage):
        if os.getpid() != trainer:
            with suppress(FileExistsError):
                os.mkdir(tmp_path / stage)
                os.kill(os.getpid(), signal.SIGKILL)

    @ringfeed.register("risky lines")
    class RiskyLines(LinesFormat):
        suffixes = ()

        def decode(self, frame, schema):
            if b"\n1500 " in bytes(frame.data):
                die_once("read")
            return super().decode(frame, schema)

    def transform(batch, rng):
        if (noise := rng.random(1)) < 0.05:
            die_once("transform")
        return {"text": batch["text"].to_pylist(), "noise": noise}

    (data := tmp_path / "data").mkdir()
    write_gzip(data / "a", [3000] * 3), write_lines(data / "b", [9000])
    options = {"shuffle": True, "shuffle_buffer_bytes": 20_000, "transform": transform}
    records, r = read(data, "risky lines"), random.Random(0)
    calm = Loader(records, 50, num_workers=0, **options)
    loader = Loader(records, 50, num_workers=2, max_restarts=20, **options)
    with loader, pytest.warns(RuntimeWarning, match="SIGKILL") as caught:
        for _ in range(0, int(os.getenv("RINGFEED_KILLS", KILLS_PER_EPOCH)), KILLS_PER_EPOCH):
            fatal_steps = r.sample(range(300), KILLS_PER_EPOCH)
            for step, (batch, expected) in enumerate(zip(loader, calm, strict=True)):
                assert plain(batch) == plain(expected)
                if step in fatal_steps:
                    with suppress(IndexError, ProcessLookupError):
                        os.kill(r.choice(children()), signal.SIGKILL)
    for stage in ("read stage", "transform stage"):
        assert any(stage in str(warning.message) for warning in caught)


@pytest.mark.filterwarnings("ignore:Worker")
def test_a_task_that_keeps_killing_workers_names_the_signal_file_and_offset(tmp_path):
    @ringfeed.register("fatal lines")
    class FatalLines(LinesFormat):
        suffixes = ()

        def read(self, split, schema):
            if split.start <= 5000 < split.stop:
                os.kill(os.getpid(), signal.SIGSEGV)
            return super().read(split, schema)

    records = read(write_lines(tmp_path, [2000]), "fatal lines")
    with pytest.raises(
        WorkerError, match=r"SIGSEGV in the read stage.*000\.txt, offset 4\d{3}\b.*=2"
    ):
        list(Loader(records, 10, num_workers=1, max_restarts=2))


def test_a_stall_warns_and_timeout_makes_it_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("ringfeed.workers.processes.STALL_SECONDS", 0.1)
    records = read(write_lines(tmp_path, [20]))
    loader = Loader(records, 10, num_workers=1, transform=lambda _: time.sleep(999), timeout=1.5)
    where = r"Worker 0 has spent .* transform stage.*part-000\.txt"
    with pytest.warns(RuntimeWarning, match=where), pytest.raises(WorkerError, match=where):
        list(loader)
    assert children() == []


def test_out_of_order_a_slow_task_holds_nothing_up(tmp_path):
    records, flag = read(write_lines(tmp_path / "data", [5003])), str(tmp_path / "go")

    def transform(batch):
        with suppress(FileExistsError):  # only the first call gets past this
            os.symlink(batch["text"][0].as_py(), f"{flag}-slow")
            while not os.path.exists(flag):
                time.sleep(0.01)
        return batch

    loader, seen = Loader(records, 10, num_workers=2, transform=transform, in_order=False), []
    for batch in loader:
        seen.append(ids_of(batch))
        if len(seen) == 499:
            os.mkdir(flag)
    assert seen[499][0] == int(os.readlink(f"{flag}-slow").split()[0])
    assert [len(ids) for ids in seen[499:]] == [10, 3]
    assert sorted(flat(seen)) == list(range(5003))
    with pytest.raises(RuntimeError, match="in_order=False"):
        loader.state_dict()


@pytest.mark.parametrize("shuffle", [False, True])
def test_out_of_order_a_slow_file_holds_nothing_up(tmp_path, monkeypatch, shuffle):
    # The files that share a task with the slow one do wait, and timing decides how many they are.
    monkeypatch.setattr("ringfeed.engine.timing._MAX_UNITS", 8)
    flag = str(tmp_path / "go")

    @ringfeed.register("late lines")
    class LateLines(LinesFormat):
        suffixes = ()

        def decode(self, frame, schema):
            while b"\n5 " in bytes(frame.data) and not os.path.exists(flag):
                time.sleep(0.01)
            return super().decode(frame, schema)

    records, seen = read(write_lines(tmp_path / "data", [100] * 200), "late lines"), []
    options = {"shuffle": shuffle, "shuffle_buffer_bytes": 9000, "in_order": False}
    for batch in Loader(records, 100, num_workers=2, **options):
        seen += ids_of(batch)
        if len(seen) == 15_000:
            os.mkdir(flag)
    assert sorted(seen) == list(range(20_000))
