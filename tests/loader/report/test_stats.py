import json
import os
import pickle
import sys
import threading
import time
from contextlib import suppress
from xml.etree import ElementTree

import numpy as np
import pytest

from helpers.writers import write_lines, write_parquet
from ringfeed import DataLoader, Loader, read


def run(loader, step=0.0):
    """Train until there is enough for a verdict, however slow the machine is."""
    with loader:
        for _ in loader:
            time.sleep(step)
            if loader.stats().limit is not None:
                break
    return loader.stats()


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return read(write_parquet(tmp_path_factory.mktemp("stats"), [2000], group=2000))


@pytest.fixture(scope="module")
def slow_transform(records):
    def augment(batch):
        time.sleep(0.06)
        return batch

    return run(Loader(records, 10, shuffle=True, transform=augment, num_workers=1))


def test_a_slow_source_is_named(tmp_path):
    os.mkfifo(path := tmp_path / "slow.txt")

    def write():
        with suppress(BrokenPipeError), open(path, "wb", buffering=0) as pipe:
            while True:
                pipe.write(b"row\n")
                time.sleep(0.1)

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    stats = run(Loader(read(path), 1, num_workers=1))
    writer.join()
    assert stats.limit == "read"
    assert "read is the limit" in stats.verdict


def test_a_slow_transform_is_named(slow_transform):
    assert slow_transform.limit == "transform"
    assert "transform is the limit" in slow_transform.verdict


def test_a_slow_training_step_is_named_whatever_start_up_took(records):
    class SlowToStart:
        def __init__(self):
            time.sleep(0.3)

        def __call__(self, batch):
            return batch

    stats = run(Loader(records, 10, shuffle=True, transform=SlowToStart, num_workers=1), step=0.15)
    assert stats.limit == "training"
    assert stats.verdict.endswith("the training step is the limit. The loader keeps up.")
    assert stats.waited_seconds >= stats.startup_seconds >= 0.3


def test_a_slow_map_in_process_gets_workers_advised(tmp_path):
    def tokenize(batch):
        time.sleep(0.06)
        return batch

    lines = read(write_lines(tmp_path, [40])).map_batches(tokenize, batch_size=20)
    loader = Loader(lines, 10, num_workers=0)
    # A chunk is mapped all at once, so a verdict within an epoch might have seen no map at all.
    while (stats := loader.stats()).limit is None:
        list(loader)
    assert stats.limit == "map"
    assert "Try num_workers=" in stats.verdict


def test_the_slowest_of_several_steps_is_named(tmp_path):
    def slow(batch):
        time.sleep(0.06)
        return batch

    slow.__name__ = "<b>$\x1b"
    lines = read(write_lines(tmp_path, [40])).select("text").map_batches(slow, batch_size=20)
    loader = Loader(lines.select("text"), 10, num_workers=0)
    while (stats := loader.stats()).limit is None:
        list(loader)
    assert r"% of it is step 2, map_batches(<b>$\x1b, 20)." in stats.verdict
    assert "<b>$" not in stats._repr_html_() and len(stats.step_seconds) == 3
    assert 0 < sum(stats.step_seconds.values()) <= stats.stage_seconds["map"]


@pytest.mark.parametrize(("kind", "workers"), [(Loader, 0), (DataLoader, 0), (DataLoader, 1)])
def test_a_datasets_work_has_that_name(kind, workers):
    class Slow(list):
        def __getitem__(self, index):
            time.sleep(0.06)
            return index

    loader = kind(Slow(range(1000)), 1, num_workers=workers)
    stats = next(loader.stats() for _ in loader if loader.stats().limit)
    assert stats.limit == "dataset" and "the Dataset is the limit" in stats.verdict
    assert stats.as_dict()["dataset_seconds"] > stats.stage_seconds["transform"] == 0


def test_the_kernels_account_of_a_worker_outlives_it(records):
    def spin(batch):
        until = time.process_time() + 0.1
        while time.process_time() < until:
            pass
        return batch

    with Loader(records, 500, transform=spin, num_workers=1) as loader:
        list(loader)
        live = loader.stats()._period.on_core
    counters = loader._feeder.counters
    assert counters.on_core >= 0.38  # four batches, less the ticks' rounding
    assert loader.stats()._period.on_core >= live
    assert not counters.pids


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "tensors": True}], ids=str)
def test_bytes_are_those_delivered_and_not_those_made_ahead(tmp_path, options):
    np.save(tmp_path / "a.npy", np.zeros((4000, 100)))
    loader = Loader(read(tmp_path), 10, num_workers=0, **options)
    for _ in zip(range(30), loader, strict=False):
        pass
    stats = loader.stats()
    assert (stats.batches, stats.rows) == (30, 300)
    assert stats.bytes == pytest.approx(300 * 800, rel=0.1)


def test_before_the_first_batch_every_form_works(records, slow_transform):
    stats = Loader(records, 10).stats()
    assert stats.limit is None
    assert str(stats) == stats.verdict == "No batch has been delivered in this process yet."
    assert stats.verdict in stats._repr_html_()
    assert stats.as_dict() == dict.fromkeys(slow_transform.as_dict(), 0)


def test_the_dict_is_flat_numbers(slow_transform):
    flat = slow_transform.as_dict("data/")
    assert json.loads(json.dumps(flat, allow_nan=False)) == flat
    assert all(key.startswith("data/") and type(v) in (int, float) for key, v in flat.items())
    assert flat["data/transform_seconds"] == slow_transform.stage_seconds["transform"]
    assert flat["data/rows"] == 10 * flat["data/batches"] >= 100
    assert pickle.loads(pickle.dumps(slow_transform)).verdict == slow_transform.verdict


def test_text_and_html_show_the_stages_and_end_in_the_verdict(slow_transform):
    text = str(slow_transform)
    assert text.isascii() and max(map(len, text.splitlines())) <= 100
    page = ElementTree.fromstring(slow_transform._repr_html_().replace("&nbsp;", " "))
    for shown in (text, " ".join(page.itertext())):
        shown = " ".join(shown.split())
        assert shown.startswith(f"{slow_transform.rows} rows in {slow_transform.batches} batches")
        assert "1 worker" in shown and "waiting" in shown
        assert shown.endswith(slow_transform.verdict)


def test_the_plot_has_a_full_bar_for_the_loop_and_one_for_the_workers(slow_transform):
    from matplotlib.figure import Figure

    ax = slow_transform.plot(Figure().subplots())
    widths = {bars.get_label(): bars[0].get_width() for bars in ax.containers}
    assert widths["waiting"] == pytest.approx(slow_transform.waited_share)
    assert "transform" in widths
    assert sum(widths.values()) == pytest.approx(2)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["the loop", "1 worker"]


def test_without_matplotlib_plot_says_what_to_install(slow_transform, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        slow_transform.plot()
