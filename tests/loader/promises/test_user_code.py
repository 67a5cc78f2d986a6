"""Users' functions give in workers what they give in-process, and forks and Ctrl-C do no harm."""

import importlib
import os
import re
import signal
import sys
import textwrap
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from helpers.processes import children, ring_bytes
from helpers.writers import write_lines
from ringfeed import Loader, read
from ringfeed.runtime.captures import Snapshot
from ringfeed.runtime.pickling import share
from ringfeed.workers.starting import uninterrupted

SETTINGS = "shift = 0\nlate = 0\nhanded = 0"
RECIPE = """
    import functools, threading
    from random import random
    from numpy.random import rand
    from . import settings

    scale, table, lock, MISSING = 1, {"a": 0}, threading.Lock(), object()
    is_set_up, connection, memo, decorated = False, None, {}, 0

    class Base:
        level = 0
        def get(self):
            return self.level + table["a"]

    class Locked(Base):
        def __init__(self):
            self.lock = threading.Lock()

    locked = Locked()

    @functools.lru_cache(0)
    def cached():
        return decorated

    def set_up():
        global is_set_up, connection
        if not is_set_up:
            is_set_up, connection = True, threading.Lock()

    def handed(module):
        return module.handed

    def transform(batch, absent=MISSING):
        from .settings import late
        set_up()
        with lock, connection:
            values = [scale, settings.shift, late, handed(settings), locked.get(), cached()]
        return str([*values, absent is MISSING, random(), rand()])
"""


def numbers(count):
    return read(pa.table({"x": np.arange(count)}))


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    (package := tmp_path / "own_package").mkdir()
    for name, source in {"__init__": "", "settings": SETTINGS, "recipe": RECIPE}.items():
        (package / f"{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("own_package.recipe")
    for name in ("", ".settings", ".recipe"):
        del sys.modules[f"own_package{name}"]


def test_the_globals_of_a_users_module_reach_the_workers(recipe):
    here = Loader(numbers(2), 1, transform=recipe.transform, num_workers=0)
    with Loader(numbers(2), 1, transform=recipe.transform, num_workers=1) as loader:
        assert list(here) == list(loader)
        recipe.scale, recipe.decorated, recipe.Base.level, recipe.table["a"] = 2, 7, 1, 5
        vars(recipe.settings).update(shift=3, late=4, handed=5)
        expected = list(here)
        assert expected[0].startswith("[2, 3, 4, 5, 6, 7, True,")
        assert list(loader) == expected


@pytest.mark.parametrize(
    "change",
    [
        "recipe.scale = 2",
        "recipe.decorated = 2",
        "recipe.Base.level = 2",
        "recipe.table['a'] = 2",
        "recipe.settings.shift = 2",
        "recipe.settings.late = 2",
        "recipe.settings.handed = 2",
        "recipe.handed = lambda module: 2",
    ],
)
def test_each_kind_of_global_is_watched(recipe, change):
    snapshot = Snapshot(recipe.transform)
    np.random.rand(), recipe.random()
    recipe.memo["unused"] = 1
    assert not snapshot.has_changed()
    exec(change, {"recipe": recipe})
    assert snapshot.has_changed()


@pytest.mark.parametrize("steps", [None, 2])
def test_workers_are_replaced_for_a_change_and_not_for_their_own_caches(steps):
    schedule, memo = {"step": 1, "collate": 0}, {}

    def step(batch):
        return {"x": batch["x"].to_numpy() * schedule["step"]}

    def collate(rows):
        return [memo.setdefault(row["x"], row["x"]) + schedule["collate"] for row in rows]

    def epochs(workers):
        schedule.update(step=1, collate=0)
        records, found, pids = numbers(4).map_batches(step), [], []
        options = {"collate_fn": collate, "num_workers": workers, "steps_per_epoch": steps}
        with Loader(records, 2, **options) as loader:
            for change in ({}, {"step": 1}, {"step": 2}, {"collate": 10}):
                schedule.update(change)
                found.append([x for batch in loader for x in batch])
                pids += children()
        return found, pids

    expected = [[0, 1, 2, 3], [0, 1, 2, 3], [0, 2, 4, 6], [10, 12, 14, 16]]
    found, pids = epochs(1)
    assert found == expected
    assert pids[0] == pids[1] and len(pids) == 4 and len(set(pids)) == 3
    assert epochs(0)[0] == expected


def test_an_endless_stream_that_cannot_move_to_new_workers_says_so():
    scale = [1]
    options = {"steps_per_epoch": 1, "in_order": False, "num_workers": 1}
    with Loader(numbers(4), 2, transform=lambda _: scale[0], **options) as loader:
        assert list(loader) == [1]
        scale[0] = 2
        with pytest.raises(RuntimeError, match="make a new Loader"):
            list(loader)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: [-1], "value[0] = -2"),
        (lambda: {str(i): i for i in range(50_000)}, "value['777'] = 0"),
        (lambda: np.zeros((1000, 1000))[:, ::2], "value[77, 7] = 1"),
        (lambda: np.zeros(1 << 24), "value[1 << 20 : 1 << 21] = 1"),
        (lambda: np.array(["a", None]), "value[0] = 'b'"),
        (lambda: torch.zeros(1 << 24), "value[77] = 1"),
        (lambda: torch.nn.Linear(3, 3).bfloat16(), "value.weight.data[1, 1] = 5"),
        (lambda: torch.nn.Dropout(), "value.eval()"),
        (lambda: pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}), "value.loc[1, 'b'] = 'z'"),
        (lambda: [pa.table({"a": [1]})], "value[0] = pa.table({'a': [2]})"),
        (lambda: [threading.Lock(), np.random.default_rng(0)], "value[1].random()"),
        (lambda: [[[i] for i in range(50_000)], {"a": [1]}], "value[1]['a'][0] = 2"),
    ],
)
def test_a_change_inside_a_captured_value_is_seen(make, change):
    value = make()
    snapshot = Snapshot(lambda: value)
    assert not snapshot.has_changed()
    exec(change, {"value": value, "pa": pa})
    assert snapshot.has_changed()


def test_the_check_reads_a_bounded_part_of_what_is_large():
    reads = []

    class Item:
        def __reduce__(self):
            reads.append(None)
            return int, ()

    chain = None
    for _ in range(5000):
        chain = [chain]
    Snapshot([np.broadcast_to(np.zeros(1), (1 << 40,)), [Item() for _ in range(100_000)], chain])
    assert 0 < len(reads) < 1000


def test_a_submodule_is_imported_wherever_a_function_names_it():
    import xml.dom.minidom

    def tags(batch):
        def inner():
            return [[xml.dom.minidom.parseString("<a/>").firstChild.tagName] for _ in "x"]

        return str(inner())

    with Loader(numbers(1), 1, transform=tags, num_workers=1) as loader:
        assert list(loader) == ["[['a']]"]


def note_of(records, size, **options):
    with pytest.raises(ZeroDivisionError) as caught:
        list(Loader(records, size, num_workers=0, **options))
    return " ".join(caught.value.__notes__)


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_errors_note_names_the_files_of_its_batch(tmp_path, shuffle):
    for number in range(64):
        (tmp_path / f"{number:02}.wav").write_bytes(b"1" if number != 37 else b"0")
    last = []

    def collate(rows):
        last[:] = sorted(row["path"] for row in rows)
        return [1 / int(row["bytes"]) for row in rows]

    note = note_of(read(tmp_path), 16, collate_fn=collate, shuffle=shuffle)
    assert re.findall(r"\d\d\.wav", note) == last and "37.wav" in last

    def step(batch):
        return {"x": [1 / int(value) for value in batch["bytes"].to_pylist()]}

    records = read(tmp_path).map_batches(step, schema={"x": pa.float64()})
    assert "37.wav" in note_of(records, 16, shuffle=shuffle)


def test_an_errors_note_singles_out_no_file_of_several(tmp_path):
    records = read(write_lines(tmp_path / "data", [3, 3, 3]))
    first, second, third = (path.name for path in sorted((tmp_path / "data").iterdir()))
    note = note_of(records, 5, transform=lambda _: 1 / 0)
    assert first in note and second in note and third not in note
    note = note_of(records, 5, transform=lambda _: 1 / 0, shuffle=True)
    assert "the 3 files" in note and not any(name in note for name in (first, second, third))
    assert "rows 0 to 4 of a table" in note_of(numbers(9), 5, transform=lambda _: 1 / 0)


def test_slices_of_a_buffer_share_one_copy_and_a_mapped_file_needs_none(tmp_path):
    values = np.arange(1 << 20)
    for name in ("kept", "replaced"):
        np.save(tmp_path / f"{name}.npy", values[: None if name == "kept" else 1 << 14])
    arrays = [
        *(values[start : start + 20_000] for start in range(1, 500_000, 999)),
        *(batch[0] for batch in pa.table({"x": values}).to_batches(max_chunksize=10_000)),
        np.lib.stride_tricks.sliding_window_view(values, 1000),
        np.load(tmp_path / "kept.npy", mmap_mode="r")[5:],
        np.load(tmp_path / "replaced.npy", mmap_mode="r"),
    ]
    np.save(tmp_path / "new.npy", np.zeros(1 << 14))
    os.replace(tmp_path / "new.npy", tmp_path / "replaced.npy")

    def ends(_):
        return str([int(np.asarray(array)[-1].max()) for array in arrays])

    before = ring_bytes()
    with Loader(numbers(1), 1, transform=ends, num_workers=1) as loader:
        assert list(loader) == [ends(None)]
        assert 7 <= (ring_bytes() - before) >> 20 < 12


def test_views_of_a_tensor_share_one_copy():
    shared = share(list(torch.arange(1 << 20).split(1000)))
    assert os.fstat(shared.file).st_size >> 20 == 8
    assert sum(len(pickled) for pickled, _ in shared.pickles) < 1 << 20
    shared.close()


def test_a_fork_beside_a_thread_that_decodes_has_the_programs_own_pillow(scripts, tmp_path):
    source = """
        import io, os, signal, threading
        import PIL.Image, PIL.ImageFile, pyarrow as pa
        from ringfeed import Image, Loader, read

        PIL.Image.new("RGB", (8, 8)).save(bmp := io.BytesIO(), "BMP")  # which Pillow decodes
        PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True
        decoding, forking, open_image = threading.Event(), threading.Event(), PIL.Image.open

        def open_slowly(*arguments, **options):
            decoding.set()
            forking.wait()
            return open_image(*arguments, **options)

        def epoch():
            records = read(pa.table({"image": [bmp.getvalue()]}))
            return list(Loader(records, 1, num_workers=0, tensors={"x": Image("image", 4)}))

        epoch()
        PIL.Image.open = open_slowly
        os.register_at_fork(before=forking.set)
        threading.Thread(target=epoch).start()
        decoding.wait()
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(not (epoch() and PIL.ImageFile.LOAD_TRUNCATED_IMAGES))
        print(os.waitpid(child, 0)[1])
    """
    assert scripts.output_of(tmp_path, source) == "0"


def test_a_batch_that_a_fork_holds_is_kept_until_the_fork_ends(scripts, tmp_path):
    source = """
        import os
        import numpy as np, pyarrow as pa
        from ringfeed import Loader, read

        records = read(pa.table({"x": np.arange(1 << 20)}))
        (ready, say_ready), (trained, say_trained) = os.pipe(), os.pipe()
        with Loader(records, 1 << 14, shuffle=True, tensors=True, num_workers=1) as loader:
            held = next(iter(loader))["x"].numpy()
            if not (child := os.fork()):
                expected = held.copy()
                if not os.fork():  # a fork of its own must not make it seem to have ended
                    os._exit(0)
                os.wait()
                os.write(say_ready, b".")
                os.read(trained, 1)
                os._exit(not np.array_equal(held, expected))
            os.read(ready, 1)
            del held
            for _ in range(3):
                for batch in loader:
                    pass
        os.write(say_trained, b".")
        print(os.waitpid(child, 0)[1])
    """
    assert scripts.output_of(tmp_path, source) == "0"


def test_ctrl_c_as_a_worker_starts_leaves_nothing_behind(scripts, tmp_path):
    source = """
        import gc, os, signal, subprocess
        import pyarrow as pa
        from ringfeed import Loader, read

        def interrupting(start):
            def call(*arguments, **options):
                if started := start(*arguments, **options):
                    signal.raise_signal(signal.SIGINT)
                return started
            return call

        signal.signal(signal.SIGINT, signal.default_int_handler)
        subprocess.Popen, os.fork = interrupting(subprocess.Popen), interrupting(os.fork)
        for data in (read(pa.table({"x": [1]})), [1]):
            list(Loader(data, 1, num_workers=0))
            gc.collect()
            before = len(os.listdir("/proc/self/fd"))
            try:
                next(iter(Loader(data, 1, num_workers=2)))
            except KeyboardInterrupt:
                print("stopped")
            gc.collect()
            try:
                os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                print("no child,", len(os.listdir("/proc/self/fd")) - before)
        print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert scripts.output_of(tmp_path, source) == "stopped\nno child, 0\n" * 2 + "True"


def test_every_signal_that_was_put_off_is_handled():
    handled = []
    old = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    other = signal.signal(signal.SIGUSR2, lambda *_: handled.append("signal"))
    try:
        with pytest.raises(KeyboardInterrupt), uninterrupted():
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGUSR2)
            handled.append("block")
    finally:
        signal.signal(signal.SIGUSR1, old)
        signal.signal(signal.SIGUSR2, other)
    assert handled == ["block", "signal"]
