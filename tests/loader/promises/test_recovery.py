"""Workers that die or stall. RINGFEED_KILLS=100 makes the chaos run long."""

import os
import random
import signal
import threading
import time
import warnings
from contextlib import suppress

import pytest

import ringfeed
from helpers.processes import children
from helpers.writers import batches_of, flat, ids_of, write_gzip, write_lines
from ringfeed import Loader, WorkerError, read
from ringfeed_readers.formats.lines import LinesFormat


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
    @ringfeed.register("slow lines")
    class SlowLines(LinesFormat):
        suffixes = ()

        def decode(self, frame, schema):
            time.sleep(0.002)
            return super().decode(frame, schema)

    def transform(batch, rng):
        time.sleep(0.002)
        return {"text": batch["text"].to_pylist(), "noise": rng.random(1)}

    def chaos():
        r = random.Random(0)
        while not over.wait(r.uniform(0.05, 1)):
            with suppress(IndexError, OSError):
                os.kill(r.choice(children()), signal.SIGKILL)

    write_gzip(tmp_path / "a", [3000] * 3), write_lines(tmp_path / "b", [9000])
    options = {"shuffle": True, "shuffle_buffer_bytes": 20_000, "transform": transform}
    records, over, kills = (
        read(tmp_path, "slow lines"),
        threading.Event(),
        os.getenv("RINGFEED_KILLS", 8),
    )
    thread, epochs = threading.Thread(target=chaos), []
    loader = Loader(records, 50, num_workers=3, max_restarts=20, **options)
    with loader, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        thread.start()
        try:
            while (
                len(caught) < int(kills)
                or len({"read stage" in str(w.message) for w in caught}) < 2
            ):
                epochs.append([(b["text"], b["noise"].item()) for b in loader])
        finally:
            over.set()
            thread.join()
    print(
        len(caught),
        "kills:",
        {s: sum(s in str(w.message) for w in caught) for s in ("read st", "transform st")},
    )
    calm = Loader(records, 50, num_workers=0, **options)
    for epoch in epochs:
        assert epoch == [(b["text"], b["noise"].item()) for b in calm]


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
def test_out_of_order_a_slow_file_holds_nothing_up(tmp_path, shuffle):
    flag = str(tmp_path / "go")

    @ringfeed.register("late lines")
    class LateLines(LinesFormat):
        suffixes = ()

        def decode(self, frame, schema):
            while b"\n5 " in bytes(frame.data) and not os.path.exists(flag):
                time.sleep(0.01)
            return super().decode(frame, schema)

    records, seen = read(write_lines(tmp_path / "data", [100] * 400), "late lines"), []
    options = {"shuffle": shuffle, "shuffle_buffer_bytes": 9000, "in_order": False}
    for batch in Loader(records, 100, num_workers=2, **options):
        seen += ids_of(batch)
        if len(seen) == 30_000:
            os.mkdir(flag)
    assert sorted(seen) == list(range(40_000))
