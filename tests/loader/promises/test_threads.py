"""Loaders on several threads of one process disturb neither each other nor a fork."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from helpers.writers import write_lines
from ringfeed import Loader, read


def draw():
    return [random.random(), np.random.rand(), torch.rand(1).item()]


def seed_all():
    random.seed(1), np.random.seed(2), torch.manual_seed(3)


@pytest.mark.parametrize("as_step", [False, True])
def test_two_threads_draw_what_each_would_alone(tmp_path, as_step):
    write_lines(tmp_path, [10] * 20)
    pause = threading.Event()

    def augment(batch):
        before = draw()
        pause.wait(0.001)  # lets go of the GIL, as decoding an image does
        return {"noise": np.array([sum(before) + sum(draw())] * len(batch))}

    def epoch(seed):
        records = read(tmp_path).map_batches(augment) if as_step else read(tmp_path)
        loader = Loader(
            records, 10, seed=seed, num_workers=0, transform=None if as_step else augment
        )
        return [np.asarray(batch["noise"]).tolist() for batch in loader]

    alone = [epoch(0), epoch(1)]
    seed_all()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(epoch, [0, 1])) == alone
    after = draw()
    seed_all()
    assert after == draw()


def test_a_transform_can_run_a_loader_of_its_own(tmp_path):
    records = read(write_lines(tmp_path, [10]))

    def noise(batch):
        return {"noise": np.array(draw())}

    def nested(batch):
        list(Loader(records, 5, seed=9, num_workers=0, transform=noise))
        return noise(batch)

    def epoch(transform):
        return [b["noise"].tolist() for b in Loader(records, 5, num_workers=0, transform=transform)]

    assert epoch(nested) == epoch(noise)


@pytest.mark.parametrize("kind", ["table", "parquet"])
def test_a_fork_waits_for_nothing_that_another_thread_is_loading(scripts, tmp_path, kind):
    source = """
        import os, pickle, signal, sys, threading
        import pyarrow, pyarrow.parquet
        import ringfeed
        from ringfeed.records import sources
        from ringfeed_readers.formats.parquet import reader

        table = pyarrow.table({"id": range(6)})
        if sys.argv[1] == "table":
            records, module, name = ringfeed.read(table), sources, "map_file"
        else:
            pyarrow.parquet.write_table(table, sys.argv[2])
            records = pickle.loads(pickle.dumps(ringfeed.read(sys.argv[2])))  # it has no footer yet
            module, name = reader, "load_footer"
        load = getattr(module, name)
        is_loading, has_forked = threading.Event(), threading.Event()

        def load_slowly(*arguments):
            if threading.current_thread() is not threading.main_thread():
                is_loading.set()
                has_forked.wait()
            return load(*arguments)

        def rows():
            return sum(map(len, ringfeed.Loader(records, 2, num_workers=0)))

        setattr(module, name, load_slowly)
        (thread := threading.Thread(target=rows)).start()
        assert is_loading.wait(30)
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(rows())
        has_forked.set()
        thread.join()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert scripts.output_of(tmp_path, source, kind, tmp_path / "a.parquet") == "6"
