"""A cache is built again when something that its steps read has changed, and only then."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ringfeed import read
from ringfeed.records import cache_build


@pytest.fixture(autouse=True)
def in_process_and_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_build, "all_workers", lambda: 0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AMOUNT", "0")


def set_everywhere(amount):
    os.environ["AMOUNT"] = str(amount)
    Path("amount.txt").write_text(str(amount))
    Path(".amount").write_text(str(amount))
    pq.write_table(pa.table({"amount": [amount]}), "amount.parquet")
    Path("listed").mkdir(exist_ok=True)
    Path("listed/b").touch() if amount == 2 else Path("listed/b").unlink(missing_ok=True)
    Path("optional.txt").touch() if amount == 2 else Path("optional.txt").unlink(missing_ok=True)


def from_a_computed_name():
    return int(Path(".".join(["amount", "txt"])).read_text())


def from_a_thread():
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(from_a_computed_name).result()


def from_a_file_that_may_be_missing():
    try:
        return len(Path(".".join(["optional", "txt"])).read_text()) + 2
    except FileNotFoundError:
        return 1


SETTINGS = argparse.Namespace(table="amount.parquet", log="train.log")
READERS = {
    "variable": lambda: int(os.environ["AMOUNT"]),
    "getenv": lambda: int(os.getenv("AMOUNT")),
    "file": from_a_computed_name,
    "hidden file": lambda: int(Path(".".join(["", "amount"])).read_text()),
    "memmap": lambda: int(np.memmap(".".join(["amount", "txt"])).tobytes()),
    "thread": from_a_thread,
    "missing file": from_a_file_that_may_be_missing,
    "listing": lambda: 1 + len(os.listdir("listed")),
    "native": lambda: pq.read_table("amount.parquet")[0][0].as_py(),
    "setting": lambda: pq.read_table(SETTINGS.table)[0][0].as_py(),
}


def amounts(reader, batch):
    return {"id": [reader()] * len(batch)}


def cached(step, then=lambda records: records):
    records = then(read(pa.table({"id": [0, 0]})).map_batches(step)).cache("cache")
    return records.head()["id"][0].as_py()


def builds():
    return len(list(Path("cache").glob("ringfeed-*")))


@pytest.mark.parametrize("reader", READERS)
def test_each_value_of_an_input_has_one_cache(reader):
    for amount in (1, 2, 1, 2):
        set_everywhere(amount)
        assert cached(partial(amounts, READERS[reader])) == amount
    assert builds() == 2


@pytest.mark.parametrize("then", [lambda r: r.take(1), lambda r: r.cache("inner").select(["id"])])
def test_the_inputs_behind_a_take_or_another_cache_count(then):
    for amount in (1, 2):
        set_everywhere(amount)
        assert cached(partial(amounts, from_a_computed_name), then) == amount


def test_what_decides_no_row_builds_nothing_and_no_value_is_stored(monkeypatch):
    def step(batch):
        with open("calls.log", "a") as log:
            print(os.environ["LOCAL_RANK"], os.environ["SECRET"], file=log)
        Path("calls.log").read_text()
        os.path.expanduser("~")  # a library's own look at a variable
        return amounts(READERS["setting"], batch)

    monkeypatch.setenv("SECRET", "hunter2")
    for turn in "01":
        set_everywhere(1)  # the same bytes, at a later time
        Path("train.log").write_text(turn)
        monkeypatch.setenv("LOCAL_RANK", turn)
        monkeypatch.setenv("HOME", turn)
        assert cached(step) == 1
    (manifest,) = Path("cache").glob("ringfeed-*/_manifest.json")
    assert "hunter2" not in manifest.read_text()


def test_a_broken_build_keeps_no_part_that_was_made_from_other_inputs(monkeypatch):
    def step(batch):
        if batch["id"][0].as_py() > 30_000 and os.environ["AMOUNT"] == "1":
            raise ZeroDivisionError
        return amounts(READERS["variable"], batch)

    records = read(pa.table({"id": range(40_000)})).map_batches(step)
    set_everywhere(1)
    with pytest.raises(ZeroDivisionError):
        records.cache("cache").count()
    assert list(Path("cache").glob("*.partial/*.arrow"))
    set_everywhere(2)
    assert pa.table(records.cache("cache"))["id"].to_pylist() == [2] * 40_000


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """Writes modules for a worker to import, and forgets them as a new program would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(cache_build, "all_workers", lambda: 1)

    def write(**sources):
        for name in ("my_steps", "my_helper", "my_amount"):
            sys.modules.pop(name, None)
        for name, source in sources.items():
            Path(f"{name}.py").write_text(source)

    yield write
    write()


def test_a_module_that_a_steps_import_leads_to_is_an_input(modules):
    def step(batch):
        from my_helper import AMOUNT

        return {"id": [AMOUNT]}

    for amount in (1, 2, 1):
        modules(my_helper="from my_amount import AMOUNT", my_amount=f"AMOUNT = {amount}")
        import_module("my_helper")  # so that the step's own import loads nothing here
        assert cached(step) == amount
    assert builds() == 2


def test_a_module_that_was_edited_after_its_import_spoils_no_cache(modules):
    source = "def step(batch): return {{'id': [{}]}}"
    modules(my_steps=source.format(1))
    step = import_module("my_steps").step
    Path("my_steps.py").write_text(source.format(2))
    cached(step)
    modules(my_steps=source.format(1))
    assert cached(import_module("my_steps").step) == 1
